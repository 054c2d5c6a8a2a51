"""This module holds the result of a solve under `jax.jit`, `vmap` or `grad`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from fnm_jax.dictionaries.families import get_family_name
from fnm_jax.domains.ball import Ball
from fnm_jax.domains.box import Box
from fnm_jax.domains.domain import Domain
from fnm_jax.domains.traced import TracedDomain, get_reference_domain
from fnm_jax.inputs import arguments
from fnm_jax.networks.chunked import ChunkedNetwork
from fnm_jax.networks.network import Network, Subdomains, join_networks, split_by_family
from fnm_jax.problems.plate import Plate
from fnm_jax.problems.problem import Problem
from fnm_jax.problems.systems.elasticity import list_materials
from fnm_jax.runtime.arrays import Array, is_traced, stop_gradient_if_traced
from fnm_jax.solution.evaluation import compute_moments, evaluate_derivative
from fnm_jax.solution.integrals import split_complex_density
from fnm_jax.solution.refinement import validate_rtol
from fnm_jax.solution.solution import History, HistoryEntry, Result, Solution
from fnm_jax.solution.statistics import SolveStatistics
from fnm_jax.solution.stress import evaluate_stress
from fnm_jax.solution.traced_integrals import Tolerances, TracedIntegrator

# These attributes are delegated to `as_solution()`.
DELEGATED_ATTRIBUTES = "parameters", "history", "domain", "error", "save", "plot", "export"


class TracedSolutionState(NamedTuple):
    """The state holds the arrays of a traced solution."""

    subnetworks: list[ChunkedNetwork]
    error_estimate: Array
    result: Array
    neurons: Array
    point_count: Array
    step_count: Array
    bounds: tuple[Array, Array] | None = None  # the lower and upper corners of a domain of traced size

    def invalidate_if(self, is_invalid: Array) -> "TracedSolutionState":
        """Return the state with the result `invalid_data` and a NaN estimate where `is_invalid` is True."""
        return self._replace(
            error_estimate=jnp.where(is_invalid, jnp.nan, self.error_estimate),
            result=jnp.where(is_invalid, int(Result.invalid_data), self.result),
        )


@dataclasses.dataclass(frozen=True, eq=False)
class _StaticData:
    """This is the pytree's auxiliary data. `vmap` does not stack it, so members share its neuron values."""

    state: TracedSolutionState  # only the NumPy leaves
    reference_domain: Domain
    is_isotropic: bool  # whether a domain of traced size is scaled equally along all axes
    subdomains: Subdomains | None
    throw: bool
    rtol: float | None  # the solve's
    formulation: str | None

    @functools.cached_property
    def _key(self) -> tuple[Any, ...]:
        arrays, structure = jax.tree.flatten(self.state)
        domain = self.reference_domain
        domain_key = (repr(domain), domain.name) if isinstance(domain, Box | Ball) else domain
        return (
            structure,
            tuple(array.tobytes() for array in arrays),
            domain_key,
            self.subdomains,
            self.throw,
            self.rtol,
            self.formulation,
        )

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _StaticData) and self._key == other._key


@jax.tree_util.register_pytree_node_class
class TracedSolution:
    """`solve` returns this under a JAX transformation. It is a pytree, so `vmap` can stack it.

    A member that missed its tolerance evaluates to NaN, unless the solve had `throw=False`.
    """

    def __init__(
        self, static: _StaticData, dynamic: TracedSolutionState, problem: Problem | None = None
    ) -> None:
        self._static = static
        self._dynamic = dynamic
        self._problem = problem

    @classmethod
    def of(
        cls,
        state: TracedSolutionState,
        domain: Domain,
        subdomains: Subdomains | None,
        reference_problem: Problem,
        *,
        throw: bool,
        rtol: float | None = None,
        formulation: str | None = None,
    ) -> Self:
        """Partition `state` into JAX arrays, which become the pytree's leaves, and static data.

        Args:
            state: the arrays of one member.
            domain: the domain, whose size may be traced.
            subdomains: the partition that the neurons are restricted to, if any.
            reference_problem: the problem on the reference domain. Flattening the pytree drops it.
            throw: whether a missed tolerance makes the values NaN.
            rtol: the solve's tolerance, which is the default of `integrate` and `flux`.
            formulation: what `stats` reports.
        """
        is_isotropic = isinstance(domain, TracedDomain) and domain.is_isotropic
        if isinstance(domain, TracedDomain):
            state = state._replace(bounds=(jnp.asarray(domain.lower), jnp.asarray(domain.upper)))
        dynamic, static_state = eqx.partition(state, lambda leaf: isinstance(leaf, jax.Array))
        static = _StaticData(
            static_state, get_reference_domain(domain), is_isotropic, subdomains, throw, rtol, formulation
        )
        return cls(static, dynamic, reference_problem)

    @classmethod
    def from_solution(cls, u: Solution, problem: Problem, *, throw: bool) -> Self:
        """Convert an eager solution of `problem` to a pytree."""
        network = jax.tree.map(np.asarray, dataclasses.replace(u.network, subdomains=None))
        subnetworks = [
            ChunkedNetwork.from_parameters(
                subnetwork.elements, subnetwork.parameters, subnetwork.coefficients
            )
            for subnetwork in split_by_family(network)
            if len(subnetwork.coefficients)
        ]
        statistics = u.history._statistics
        state = TracedSolutionState(
            subnetworks,
            jnp.asarray(u.error_estimate),
            jnp.asarray(int(u.result)),
            jnp.asarray(u.neurons),
            jnp.asarray(statistics.point_count or 0),
            jnp.asarray(statistics.step_count or 0),
        )
        return cls.of(
            state,
            u.domain,
            u.network.subdomains,
            problem,
            throw=throw,
            rtol=statistics.rtol,
            formulation=statistics.formulation,
        )

    def tree_flatten(self) -> tuple[tuple[TracedSolutionState], _StaticData]:
        return (self._dynamic,), self._static

    @classmethod
    def tree_unflatten(cls, static: _StaticData, children: tuple[TracedSolutionState]) -> Self:
        return cls(static, *children)

    def __repr__(self) -> str:
        return f"TracedSolution(shape {np.shape(self.result)})"

    @property
    def error_estimate(self) -> Array:
        """Return each member's estimated relative error."""
        return self._dynamic.error_estimate

    @property
    def result(self) -> Array:
        """Return each member's `Result`, as an integer."""
        return self._dynamic.result

    @property
    def neurons(self) -> Array:
        """Return each member's neuron count."""
        return self._dynamic.neurons

    @property
    def stats(self) -> dict[str, Any]:
        """Return what `Solution.stats` does. While traced or stacked, the counts are arrays."""
        if not (is_traced(self) or np.ndim(self.result)):
            return self.as_solution().stats
        neuron_counts = dict[str, Any]()
        for subnetwork in self._subnetworks:
            name = get_family_name(subnetwork.elements)
            count = jnp.count_nonzero(subnetwork.coefficients, axis=(-2, -1))
            neuron_counts[name] = neuron_counts.get(name, jnp.zeros_like(self.neurons)) + count
        return {
            "formulation": self._static.formulation,
            "neurons": neuron_counts,
            "points": self._dynamic.point_count,
            "steps": self._dynamic.step_count,
        }

    @property
    def coefficients(self) -> Array:
        """Return the coefficients. While traced or stacked, they include a zero for each unused neuron."""
        if not (is_traced(self) or np.ndim(self.result)):
            return self.as_solution().coefficients

        def concatenate_coefficients(u: Self) -> Array:
            return jnp.concatenate([subnetwork.coefficients.ravel() for subnetwork in u._subnetworks])

        return stop_gradient_if_traced(self._map_members(concatenate_coefficients))

    def __call__(self, x: Any, extrapolate: bool = False) -> Array:
        """Evaluate u at points of shape (..., d). The axes of stacked members come first."""
        return self.derivative(x, 0, extrapolate)

    def derivative(self, x: Any, order: int = 1, extrapolate: bool = False) -> Array:
        """Evaluate derivatives as `Solution.derivative` does. The axes of stacked members come first."""
        subdomains = self._static.subdomains

        def evaluate_member(u: Self) -> Array:
            values = evaluate_derivative(u._subnetworks, subdomains, u._get_domain(), x, order, extrapolate)
            return u._mask_failure(values)

        return self._map_members(evaluate_member)

    def integrate(
        self, density: Callable[..., Any], where: Any = None, *, rtol: float | None = None
    ) -> Array:
        """Integrate each stacked member as `Solution.integrate` does. A missed `rtol` gives NaN."""
        parts = split_complex_density(
            density, self._static.reference_domain.dimension, self._static.subdomains
        )

        def integrate_member(u: Self) -> Array:
            integrate_part = lambda part: u._build_integrator(rtol).integrate(part, where)
            real, *imaginary = map(integrate_part, parts)
            return u._mask_failure(real + 1j * imaginary[0] if imaginary else real)

        return self._map_members(integrate_member)

    def flux(self, where: Any = None, *, rtol: float | None = None) -> Array:
        """Compute ∮ n·a∇u at order 2, from u's derivatives on the boundary. A missed `rtol` gives NaN."""
        problem = self._require_problem("flux")
        return self._mask_failure(self._build_integrator(rtol).compute_flux(problem, where))

    def moments(self, x: Any) -> Array:
        """Evaluate a plate's bending moments as `Solution.moments` does."""
        plate = self._require_problem("moments")
        if not isinstance(plate, Plate):
            raise TypeError(f"Only a Plate has `moments`, but this solves {type(plate).__name__}.")
        hessians = self.derivative(x, 2)
        rigidity = cast(Any, plate.diffusion)
        if callable(rigidity):
            points = jnp.asarray(arguments.validate_coordinates("x", x), float).reshape(-1, 2)
            rigidity = jax.vmap(rigidity)(points)
        return compute_moments(hessians, rigidity, plate.poisson)

    def stress(self, x: Any, extrapolate: bool = False) -> Array:
        """Evaluate the stress tensor as `Solution.stress` does."""
        partition = self._static.subdomains
        materials = list_materials(self._require_problem("stress"), partition)
        if materials is None:
            raise TypeError("Only the solution of an Elasticity has a `stress`. Use `derivative`.")
        return evaluate_stress(materials, partition, x, self.derivative(x, 1, extrapolate))

    def __getattr__(self, name: str) -> Any:
        if name not in DELEGATED_ATTRIBUTES:
            raise AttributeError(f"A TracedSolution has no attribute `{name}`.")
        return getattr(self.as_solution(), name)

    def __len__(self) -> int:
        return len(self.result)

    def __getitem__(self, index: Any) -> Self:
        # Unlike JAX, NumPy raises IndexError for an index that is out of range, which ends an iteration.
        index = index if is_traced(index) else np.arange(len(self))[index]
        return jax.tree.map(lambda leaf: leaf[index], self)

    def as_solution(self, problem: Problem | None = None) -> Solution:
        """Convert one member to a `Solution`, outside any transformation.

        Args:
            problem: the member's problem, which `flux`, `moments`, `stress` and the energy norm need.
        """
        if is_traced(self) or np.ndim(self.result):
            raise TypeError(
                "A `Solution` needs one member, such as `u[0]`, outside `jax.jit`, `vmap` and `grad`."
            )
        domain = self._get_domain()
        if isinstance(domain, TracedDomain):
            domain = domain.to_concrete()
        networks = []
        for subnetwork in jax.tree.map(np.asarray, self._subnetworks):
            is_used = subnetwork.coefficients != 0
            parameters = subnetwork.parameters[is_used]
            coefficients = subnetwork.coefficients[is_used]
            networks.append(Network(subnetwork.elements, parameters, coefficients, self._static.subdomains))
        network = join_networks([part for part in networks if len(part.coefficients)] or networks, domain)
        if self.result == Result.invalid_data:
            raise ValueError(
                "This member has invalid data: a value is NaN, a coefficient is out of range, the operator "
                "is singular, the compatibility condition is violated, or a small feature falls between the "
                "points. A `solve` that is not traced names the cause, or resolves the feature."
            )
        entries = [HistoryEntry(network, np.nan, float(self.error_estimate))]
        counts = int(self._dynamic.point_count), int(self._dynamic.step_count)
        statistics = SolveStatistics(self._static.formulation, *counts, self._static.rtol)
        history = History(problem or domain, entries, Result(int(self.result)), statistics=statistics)
        return history.solution(0)

    @property
    def _subnetworks(self) -> list[ChunkedNetwork]:
        return eqx.combine(self._dynamic.subnetworks, self._static.state.subnetworks)

    def _get_domain(self) -> Domain:
        reference_domain = self._static.reference_domain
        if self._dynamic.bounds is None:
            return reference_domain
        return TracedDomain(reference_domain, *self._dynamic.bounds, is_isotropic=self._static.is_isotropic)

    def _build_integrator(self, rtol: Any) -> TracedIntegrator:
        tolerances = Tolerances(validate_rtol(rtol), self._static.rtol, self.error_estimate)
        return TracedIntegrator(self._subnetworks, self._static.subdomains, self._get_domain(), tolerances)

    def _map_members(self, function: Callable[[Self], Array]) -> Array:
        """Apply a function of one member along all stacked axes."""
        for _ in range(np.ndim(self.result)):
            function = jax.vmap(function)
        return function(self)

    def _mask_failure(self, values: Array) -> Array:
        """Multiply a failed member's `values` by NaN. Unlike `where`, a product makes derivatives NaN too."""
        if self._static.throw:
            has_failed = self.result != Result.successful
        else:
            has_failed = self.result == Result.invalid_data
        return values * jnp.where(has_failed, jnp.nan, 1.0)

    def _require_problem(self, method_name: str) -> Problem:
        if self._problem is None:
            raise TypeError(
                f"`{method_name}` needs the problem, which exists only inside the transformed function. "
                "Call it there, or on `u.as_solution(problem)`."
            )
        return self._problem
