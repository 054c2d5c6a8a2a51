"""This module holds the result of an eager solve, and its convergence history."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.core
import numpy as np

from fnm_jax.domains.domain import Domain
from fnm_jax.domains.samples import Samples
from fnm_jax.inputs import arguments
from fnm_jax.inputs.data import Data, sample
from fnm_jax.inputs.pointwise import cache_traces
from fnm_jax.networks.network import Network, evaluate_network_jets, split_by_family
from fnm_jax.problems.conditions import BoundaryPart, Where
from fnm_jax.problems.plate import Plate
from fnm_jax.problems.problem import Problem
from fnm_jax.problems.smoothness import find_boundary_jumps
from fnm_jax.problems.systems.elasticity import Material, list_materials
from fnm_jax.problems.systems.problem import SystemProblem
from fnm_jax.quadrature.rule import Nodes
from fnm_jax.runtime.arrays import Array
from fnm_jax.runtime.compiled import put_on_device
from fnm_jax.solution.adapted_rule import SolutionAdaptedRule
from fnm_jax.solution.evaluation import compute_moments, evaluate_derivative
from fnm_jax.solution.failure import ConvergenceError
from fnm_jax.solution.integrals import split_complex_density
from fnm_jax.solution.norms import compute_energy_error, compute_sobolev_error, parse_norm_order
from fnm_jax.solution.product_integrals import integrate_products
from fnm_jax.solution.records import HistoryEntry, Result
from fnm_jax.solution.refinement import (
    DensityIntegral,
    FluxIntegral,
    QuadratureFunctional,
    get_default_rtol,
    validate_rtol,
)
from fnm_jax.solution.statistics import SolveStatistics, collect_stats
from fnm_jax.solution.stress import evaluate_stress


class PlateParameters(NamedTuple):
    """These parameters determine a plate's bending moments."""

    rigidity: Data | None  # None if it was a function, which a file does not store
    poisson: float


class History:
    """A history holds the recorded iterates of a solve, in order of their neuron counts.

    Args:
        subject: the problem, or only its domain.
        entries: the iterates.
        result: why the solve ended.
        bending: a plate's parameters, if `subject` is only the domain of that plate.
        statistics: what `Solution.stats` reports.
        materials: an elastic body's material in each subdomain, if `subject` is only its domain.

    Attributes:
        neurons, energy, error_estimate: arrays of shape (iterates,).
    """

    def __init__(
        self,
        subject: Problem | Domain,
        entries: Sequence[HistoryEntry],
        result: Result,
        bending: PlateParameters | None = None,
        statistics: SolveStatistics | None = None,
        materials: list[Material] | None = None,
    ) -> None:
        problem = subject if isinstance(subject, Problem) else None
        self.materials = materials or list_materials(problem, entries[0].network.subdomains)
        self._statistics = statistics or SolveStatistics()
        self._subject = subject
        self.entries = entries
        self._result = result
        self.plate_parameters = (
            PlateParameters(subject.diffusion, subject.poisson) if isinstance(subject, Plate) else bending
        )
        self.neurons = np.array([len(entry.network.coefficients) for entry in entries])
        self.energy = np.array([entry.energy for entry in entries])
        self.error_estimate = np.array([entry.error_estimate for entry in entries])

    def __repr__(self) -> str:
        return f"History({len(self.neurons)} iterates, of {self.neurons[0]} to {self.neurons[-1]} neurons)"

    def at(self, neurons: int) -> "Solution":
        """Return the widest recorded iterate with at most `neurons` neurons."""
        arguments.validate_integer("neurons", neurons, minimum=int(self.neurons[0]))
        return self.solution(int(np.flatnonzero(self.neurons <= neurons)[-1]))

    def solution(self, index: int) -> "Solution":
        """Return the iterate at this `index` of the arrays."""
        entry = self.entries[index]
        return Solution(self._subject, entry.network, entry.error_estimate, self._result, self)

    def __str__(self) -> str:
        rows = zip(self.neurons, self.energy, self.error_estimate, strict=True)
        header = f"{'neurons':>7}  {'energy':>18}  {'error estimate':>14}"
        lines = [f"{neurons:7d}  {energy:18.10e}  {error:14.2e}" for neurons, energy, error in rows]
        return "\n".join([header, *lines])


class Solution:
    """A solution is a callable shallow network. It works under `jax.jit`, `vmap` and `grad`.

    Args:
        subject: the problem, or only its domain. `problem` is then None, as it is after `load`.
        network: the neurons and their coefficients.
        error_estimate: the estimated relative error.
        result: why the solve ended.
        history: the recorded iterates. By default this network is the only one.
    """

    def __init__(
        self,
        subject: Problem | Domain,
        network: Network,
        error_estimate: float,
        result: Result = Result.successful,
        history: History | None = None,
    ) -> None:
        self.problem = subject if isinstance(subject, Problem) else None
        self.domain = subject.domain if isinstance(subject, Problem) else subject
        self.network = network
        self.parameters, self.coefficients = put_on_device((network.parameters, network.coefficients))
        self.error_estimate = error_estimate
        self.result = result
        self.history = history or History(subject, [HistoryEntry(network, np.nan, error_estimate)], result)
        self.neurons = len(network.coefficients)
        subnetworks = [
            dataclasses.replace(subnetwork, subdomains=None)
            for subnetwork in split_by_family(network)
            if len(subnetwork.coefficients)
        ]
        self._subnetworks = put_on_device(subnetworks)

    def __repr__(self) -> str:
        return (
            f"Solution({self.neurons} neurons, error estimate {self.error_estimate:.1e}, {self.result.name})"
        )

    @property
    def stats(self) -> dict[str, Any]:
        """Return the "formulation", the "neurons" of each family, and the numbers of "points" and "steps"."""
        return collect_stats(self.network, self.history._statistics)

    def __call__(self, x: Any, extrapolate: bool = False) -> Array:
        """Evaluate u at points of shape (..., d). The result has shape (...), or (..., k) for a vector."""
        return self.derivative(x, 0, extrapolate)

    def derivative(self, x: Any, order: int = 1, extrapolate: bool = False) -> Array:
        """Evaluate the full tensor of partial derivatives.

        Args:
            x: points of shape (..., d). In one dimension, also a number or an array of shape (N,).
            order: the order of the derivatives.
            extrapolate: whether to evaluate the network everywhere. By default the result is NaN more than
                1% outside the bounding box, and well outside the shape. `Samples` always extrapolates.

        Returns:
            An array of shape (...), or (..., k) for a vector, followed by `order` axes of length d. Those
            axes are omitted if `x` has no coordinate axis.
        """
        return evaluate_derivative(
            self._subnetworks, self.network.subdomains, self.domain, x, order, extrapolate
        )

    def moments(self, x: Any) -> Array:
        """Evaluate a plate's bending moments −D[(1 − ν)D²u + νΔu I].

        Args:
            x: points of shape (..., 2).

        Returns:
            An array of shape (..., 2, 2). Sagging toward positive u gives positive moments.
        """
        plate = self.history.plate_parameters
        if plate is None:
            problem_name = "another problem" if self.problem is None else type(self.problem).__name__
            raise TypeError(f"Only a Plate has `moments`, but this solves {problem_name}. Use `derivative`.")
        if plate.rigidity is None:
            raise _build_missing_problem_error("`moments` with a varying rigidity")
        x = arguments.validate_coordinates("x", x)
        hessians = self.derivative(x, 2)
        points = x.reshape(-1, 2)
        rigidity = plate.rigidity
        if not isinstance(x, jax.core.Tracer):
            rigidity = sample("rigidity", rigidity, np.asarray(points, float))
        elif callable(rigidity):
            rigidity = jax.vmap(rigidity)(points)
        return compute_moments(hessians, rigidity, plate.poisson)

    def stress(self, x: Any, extrapolate: bool = False) -> Array:
        """Evaluate the stress of an `Elasticity` at points of shape (..., d), with shape (..., d, d)."""
        partition, materials = self.network.subdomains, self.history.materials
        if materials is None and getattr(partition, "couplings", None) is not None:
            raise _build_missing_problem_error("`stress`")
        if materials is None:
            raise TypeError("Only the solution of an Elasticity has a `stress`. Use `derivative`.")
        return evaluate_stress(materials, partition, x, self.derivative(x, 1, extrapolate))

    def jets(self, points: Array, order: int) -> np.ndarray:
        """Return the distinct partials up to `order`, of shape (partials, points), at points (d, points).

        A vector has a first axis for its components, and a complex u for its real and imaginary part.
        """
        return evaluate_network_jets(self.network, points, order)

    def rule(self, jump_points: np.ndarray | None = None) -> SolutionAdaptedRule:
        """Return a quadrature rule for this solution, whose nodes are independent of those of any solve."""
        return SolutionAdaptedRule(self.network, jump_points)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the solution, its domain and its history to one .npz file at exactly `path`. See `load`."""
        from fnm_jax.storage.saving import save  # a higher layer

        save(self, path)

    def flux(self, where: Where = None, *, rtol: float | None = None) -> float:
        """Compute ∮ n·a∇u from the weak form. It has the sign of `Neumann`'s flux.

        Args:
            where: a part of the boundary, as a name, a list of names or a predicate. None is all of it.
            rtol: the tolerance of the quadrature, as in `integrate`. It excludes the error of u itself.

        Raises:
            ConvergenceError: the quadrature did not meet `rtol`.
        """
        if self.problem is None:
            raise _build_missing_problem_error("`flux`")
        if isinstance(self.problem, SystemProblem):
            raise TypeError(
                "`flux` needs a real scalar problem with an energy. Use `integrate` with `where`."
            )
        if not self.problem.half_order:
            raise TypeError("A Fit has no `flux`.")
        with cache_traces():
            part, rule = self._build_boundary_part_and_rule(where)
            functional = FluxIntegral(self.problem, self.network, self.domain, rule, part)
            return self._converge("flux", functional, rule, rtol)

    def integrate(
        self, density: Callable[..., Any], where: Where = None, *, rtol: float | None = None
    ) -> Any:
        """Compute ∫ density(x, u), with a quadrature error of at most `rtol` · ∫|density|.

        Args:
            density: a scalar function of (x, u). With more parameters it also receives du, d2u and so on.
                If u is complex, the density may be too.
            where: a part of the boundary to integrate over. None is the interior of the domain.
            rtol: by default the larger of the solve's `rtol` and 1e-8, or 1e-2 on a masked shape, and no
                less than the rounding noise of the density. On `Samples` the integral is an exact sum.

        Raises:
            ConvergenceError: the quadrature did not meet `rtol`.
        """
        parts = split_complex_density(density, self.domain.dimension, self.network.subdomains)
        if len(parts) > 1:
            return complex(*(self.integrate(part, where, rtol=rtol) for part in parts))
        with cache_traces():
            if where is None:
                default_rtol = get_default_rtol(
                    self.history._statistics.rtol, self.error_estimate, is_masked=False
                )
                value = integrate_products(density, self.network, validate_rtol(rtol) or default_rtol)
                if value is not None:
                    return value
            part, rule = (None, self.rule()) if where is None else self._build_boundary_part_and_rule(where)
            functional = DensityIntegral(density, self.network, self.domain, rule, part)
            if isinstance(self.domain, Samples):
                validate_rtol(rtol)
                return float(functional.compute_terms(rule, np.random.default_rng(0)).sum())
            return self._converge("integrate", functional, rule, rtol)

    def error(self, exact: Data, norm: str = "L2") -> float:
        """Compute the absolute error ‖u − exact‖.

        Args:
            exact: a function of one point, a number or another solution.
            norm: "L2", a full Sobolev norm "H1", "H2", ..., or "energy".
        """
        order = parse_norm_order(norm)
        if order is not None:
            return compute_sobolev_error(
                exact, self.jets, self.rule().interior(self.domain), order, self.network.subdomains
            )
        if self.problem is None:
            raise _build_missing_problem_error("`norm` 'energy'")
        return compute_energy_error(exact, self.jets, self.problem.build_reference_form(self.rule()))

    def plot(self, ax: Any = None, **options: Any) -> Any:
        """Plot the solution and return the matplotlib axes. `options` go to `fnm_jax.plots.solution`."""
        from fnm_jax import plots  # a higher layer, which also loads matplotlib

        return plots.solution(self, ax, **options)

    def export(self, path: Any, **options: Any) -> None:
        """Write a VTK file for ParaView. `options` are those of `fnm_jax.display.export.export`."""
        from fnm_jax.display.export import export

        export(self, path, **options)

    def _repr_html_(self) -> str:
        from fnm_jax.display.summaries import format_solution_html

        return format_solution_html(self)

    def _converge(
        self, method_name: str, functional: QuadratureFunctional, rule: SolutionAdaptedRule, rtol: Any
    ) -> float:
        """Return the value of `functional` to the user's `rtol`, or raise `ConvergenceError`."""
        user_rtol = validate_rtol(rtol)
        is_masked = rule.is_masked(self.domain)
        rtol = user_rtol or get_default_rtol(
            self.history._statistics.rtol, self.error_estimate, is_masked=is_masked
        )
        estimate, has_converged = functional.converge(rtol, allow_rounding=user_rtol is None)
        if not has_converged and functional.features and estimate.error == np.inf:
            raise ConvergenceError(
                f"The quadrature of `{method_name}` cannot be trusted: {functional.features[0]}, which falls "
                "between its points. Isolated features are resolved in up to 3 dimensions.",
                self,
            )
        if not has_converged:
            relative_error = estimate.error / (estimate.magnitude or 1)
            raise ConvergenceError(
                f"The quadrature of `{method_name}` did not converge to `rtol` = {rtol:.1e}: its best value, "
                f"{estimate.value:.10g}, has an estimated relative error of {relative_error:.1e}. "
                "The integrand may be discontinuous, singular or sharply peaked. "
                f"Pass a larger `rtol` to `{method_name}`.",
                self,
            )
        return float(estimate.value)

    def _build_boundary_part_and_rule(self, where: Where) -> tuple[BoundaryPart, SolutionAdaptedRule]:
        """Validate `where`, and grade the rule toward the ends of all parts that predicates select."""
        domain = self.domain
        part = BoundaryPart(where)
        conditions = () if self.problem is None else self.problem.boundary
        predicate_parts = [candidate for candidate in (part, *conditions) if callable(candidate.where)]

        def evaluate_indicators(nodes: Nodes) -> np.ndarray:
            return np.array([candidate.select_nodes(domain, nodes) for candidate in predicate_parts], float).T

        has_jumps = predicate_parts and domain.dimension == 2
        rule = self.rule(find_boundary_jumps(evaluate_indicators, domain) if has_jumps else None)
        if not part.select_nodes(domain, rule.boundary(domain)).any():
            raise ValueError("`where` selects no point of the boundary.")
        return part, rule


def _build_missing_problem_error(feature: str) -> ValueError:
    return ValueError(
        f"{feature} needs the problem's functions, which a loaded solution lacks. "
        "`solve(problem, start=u)` returns a solution that has them."
    )
