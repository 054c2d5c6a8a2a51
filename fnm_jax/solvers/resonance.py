"""The stability margin of an operator whose waves are too short for polynomials, from a random source.

The method is that of `traced/stability.py`. A source with a component along every mode near the operator's
wavenumber shows the closest resonance, whether or not the problem's own data excites it.
"""

import copy
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnm_jax.context.criteria import StoppingCriteria
from fnm_jax.context.solve_context import SolveContext
from fnm_jax.discretization.auxiliary import run_auxiliary_collocation
from fnm_jax.discretization.collocation.discretization import CollocationState
from fnm_jax.forms.stability import SINGULAR_MARGIN, sample_wavenumbers
from fnm_jax.problems.elliptic import Elliptic
from fnm_jax.problems.problem import Problem
from fnm_jax.problems.systems.complex_elliptic import ComplexElliptic
from fnm_jax.problems.systems.equation import Equation
from fnm_jax.problems.systems.residuals import list_residual_shapes
from fnm_jax.quadrature.automatic import PROBE_RULE
from fnm_jax.solvers.traced.stability import StabilityProbes

# These fields of a condition are right-hand sides.
LOAD_FIELDS = "value", "slope", "flux", "field"


@dataclasses.dataclass(frozen=True)
class ResonanceProbe:
    """Measures the stability margin by a collocation solve for a random source.

    Attributes:
        residual_fraction: the solve ends once its residual is this fraction of one mode's component.
        safety_factor: multiplies the amplification, since the source may have a small component along a mode.
        neurons_per_mode_and_axis: a solve needs about this to the power d neurons for each mode.
        max_neurons: no solve is tried that would need more, and one that is tried may take twice as many.
    """

    residual_fraction: float = 0.03
    safety_factor: float = 2.0
    neurons_per_mode_and_axis: float = 2.0
    max_neurons: int = 2048

    def measure_margin(self, context: SolveContext) -> SolveContext:
        """Return `context`, with a measured margin instead of an assumed one where that is affordable."""
        stability, problem, analysis = context.stability, context.problem, context.system_analysis
        is_assumed = stability.mode_count and not stability.lower_bound
        if not (is_assumed and context.criteria.has_tolerance and _can_probe(problem)):
            return context
        probe_context = context.reseed(1)
        structure: Any = analysis and analysis.structure
        wavenumbers = (
            structure.wavenumbers if structure else sample_wavenumbers(probe_context.sample(PROBE_RULE))
        )
        if wavenumbers is None or not len(wavenumbers):
            return context
        count, d = problem.component_count, problem.domain.dimension
        probes = StabilityProbes.draw(
            problem.domain, probe_context.rng, has_advection=False, probe_count=count
        )
        band = np.full(d, wavenumbers.max())
        mode_count = count * float(probes.count_modes(band))
        if mode_count * self.neurons_per_mode_and_axis**d > self.max_neurons:
            return context
        probe_problem = _replace_loads(problem, lambda x: probes.evaluate_sources(band, x))
        probe_analysis = analysis and analysis._replace(problem=probe_problem)
        probe_context = dataclasses.replace(
            probe_context, problem=probe_problem, system_analysis=probe_analysis
        )
        margin = self._solve_probe(probe_context, mode_count)
        if margin is None:
            return context
        return dataclasses.replace(context, stability=stability._replace(probed_margin=margin))

    def _solve_probe(self, context: SolveContext, mode_count: float) -> float | None:
        """Return the margin, which is tiny if the source has no solution. None means that it is unknown."""
        max_residual_ratio = self.residual_fraction / math.sqrt(mode_count)

        def is_resolved(state: CollocationState) -> bool:
            estimator = state.estimator
            return estimator.best.residual_norm <= max_residual_ratio * estimator.initial_residual_norm

        criteria = StoppingCriteria(max_residual_ratio, 0.0, "L2", 2 * self.max_neurons)
        state = run_auxiliary_collocation(context, criteria, is_resolved)
        if state is None or state.report is None:
            return None
        if not is_resolved(state):
            return SINGULAR_MARGIN if state.report.is_final else None
        amplification = state.report.centered_norm / state.estimator.initial_residual_norm
        return 0.5 / (self.safety_factor * math.sqrt(mode_count) * amplification)


def _can_probe(problem: Problem) -> bool:
    """Return False for complex coefficients, whose losses damp the resonances."""
    if not isinstance(problem, ComplexElliptic):
        return isinstance(problem, Elliptic | Equation)
    coefficients = [getattr(condition, "coefficient", 0) for condition in problem.imaginary_conditions]
    imaginary_parts = problem.diffusion[1], problem.reaction[1], *coefficients
    return not any(callable(part) or np.any(part) for part in imaginary_parts)


def _remove_load(condition: Any, point: np.ndarray) -> Any:
    """Return the homogeneous counterpart of a linear `condition`. `point` shows the shapes of its data."""
    variant = copy.copy(condition)
    for name in condition._data_fields:
        data = getattr(condition, name)
        if name == "residual":
            setattr(variant, name, _subtract_constant_term(data, geometry_count=2))
        elif name in LOAD_FIELDS and data is not None:
            setattr(variant, name, np.zeros(np.shape(data(point) if callable(data) else data)))
    return variant


def _replace_loads(problem: Any, evaluate_sources: Callable[[Any], Any]) -> Problem:
    """Return a linear `problem` with homogeneous conditions, and one of the sources for each component."""
    remove_loads = lambda parts: tuple(_remove_load(part, problem.domain.center) for part in parts)
    variant = copy.copy(problem)
    variant.boundary_parts = remove_loads(problem.boundary_parts)
    if not isinstance(problem, Equation):
        variant.sources, variant.point_loads = (lambda x: evaluate_sources(x)[0],), ()
        if isinstance(problem, ComplexElliptic):
            variant.sources = variant.sources, (lambda x: evaluate_sources(x)[1],)
            variant.imaginary_conditions = remove_loads(problem.imaginary_conditions)
        return variant
    apply_operator = _subtract_constant_term(problem.residual, geometry_count=1)
    # Each source is scaled as its equation is.
    _, *state = (jnp.zeros(shape) for shape in list_residual_shapes(problem, is_interior=True))
    weights = jax.jacfwd(apply_operator, 1)(jnp.asarray(problem.domain.center), *state)
    scales = np.abs(weights).reshape(problem.component_count, -1).sum(axis=1)
    variant.residual = lambda x, *state: apply_operator(x, *state) - (scales * evaluate_sources(x)).squeeze()
    return variant


def _subtract_constant_term(residual: Callable[..., Any], geometry_count: int) -> Callable[..., Any]:
    """Return the linear part of a `residual` whose first `geometry_count` inputs are not part of u."""

    def apply_linear_part(*inputs: Any) -> Any:
        zeros = map(jnp.zeros_like, inputs[geometry_count:])
        return jnp.asarray(residual(*inputs)) - jnp.asarray(residual(*inputs[:geometry_count], *zeros))

    return apply_linear_part
