"""Validation of the problems and options that a traced or sharded solve supports."""

import numpy as np

from fnm_jax.context.methods import RelaxedGreedy
from fnm_jax.context.solve_context import MIN_JUMP_ROUGHNESS
from fnm_jax.dictionaries.dictionary import AbstractDictionary
from fnm_jax.dictionaries.elements import Elements, RidgeElements
from fnm_jax.domains.ball import Ball
from fnm_jax.domains.box import Box
from fnm_jax.domains.samples import Samples
from fnm_jax.forms.null_space import find_null_space
from fnm_jax.problems.boundary import sample_traces
from fnm_jax.problems.elliptic import Elliptic
from fnm_jax.problems.features.search import MIN_POINTS_IN_FEATURE
from fnm_jax.problems.systems.problem import SystemProblem
from fnm_jax.quadrature.automatic import PROBE_RULE
from fnm_jax.runtime.compiled import get_machine_epsilon
from fnm_jax.solvers.options import SolveOptions
from fnm_jax.solvers.traced import systems
from fnm_jax.solvers.traced.partitioning import PartitionedProblem
from fnm_jax.strong_form.analysis import (
    MIN_VALIDATION_POINTS,
    CollocationUnavailableError,
    StrongFormAnalysis,
    analyze_strong_form,
)
from fnm_jax.strong_form.operators import is_anisotropic
from fnm_jax.strong_form.systems.analysis import analyze_system

WHEN_TRACED = "under `jax.jit`, `jax.vmap` or `jax.grad`, or with `devices`"
# With at most this many cells, the validation points sample the influence of each value of a traced grid.
MAX_GRID_CELLS = MIN_VALIDATION_POINTS // MIN_POINTS_IN_FEATURE


def validate_traced_options(options: SolveOptions) -> None:
    """Raise a ValueError that names an option which a traced solve does not support."""
    if options.start is not None:
        raise ValueError(f"`start` must be None {WHEN_TRACED}; got a solution.")
    if options.time_limit is not None:
        raise ValueError(
            f"`time_limit` must be None {WHEN_TRACED}; got {options.time_limit}. "
            "Use `neurons` to bound the cost."
        )
    if options.criteria.norm != "L2":
        raise ValueError(f"`norm` must be 'L2' {WHEN_TRACED}; got {options.criteria.norm!r}.")
    method = options.method
    if method and (isinstance(method, RelaxedGreedy) or method.form == "weak"):
        raise ValueError(f"`method` must use the residual form {WHEN_TRACED}; got {method}. Omit `method`.")


def analyze_placeholder(
    partitioned: PartitionedProblem, rtol: float, rng: np.random.Generator
) -> StrongFormAnalysis:
    """Return the strong form of the placeholder problem, or raise an error that says why it has none."""
    problem = partitioned.placeholder_problem
    domain = problem.domain
    if isinstance(domain, Samples):
        raise TypeError(f"`domain` cannot be Samples {WHEN_TRACED}. Use `solve_batch` for many problems.")
    _reject_unresolved_grids(partitioned)
    if {"diffusion", "density"} & partitioned.branching_fields:
        raise ValueError(
            "A traced `diffusion`, `rigidity` or `density` must not compare or round numbers, because "
            "collocation would miss a discontinuity. Use Piecewise, whose values may be traced."
        )
    if isinstance(problem, SystemProblem):
        systems.validate_traced_system(problem, partitioned.traced, partitioned.branching_fields)
    if "where" not in partitioned.traced:
        problem.validate_boundary()
    elif problem.half_order > 1 or not isinstance(domain, Box | Ball):
        raise ValueError(
            "A `where` that depends on traced values needs order 2 on a Box or a Ball; "
            f"got order {2 * problem.half_order} on a {type(domain).__name__}."
        )
    domain.validate_resolution(get_machine_epsilon())
    if isinstance(problem, SystemProblem):
        return systems.remove_constraint_nodes(analyze_system(problem, rtol, is_placeholder=True))
    roughness = problem.measure_roughness()
    has_jumps = roughness > MIN_JUMP_ROUGHNESS and problem.has_jumps()
    try:
        analysis = analyze_strong_form(problem, roughness, has_jumps, rtol)
    except CollocationUnavailableError as error:
        raise ValueError(f"A solve {WHEN_TRACED} needs the residual form, but {error}.") from None
    if isinstance(problem, Elliptic) and "diffusion" in partitioned.traced:
        points = PROBE_RULE.interior(domain, rng).points
        return analysis._replace(anisotropic=is_anisotropic(problem, points))
    return analysis


def _reject_unresolved_grids(partitioned: PartitionedProblem) -> None:
    """Raise a ValueError for traced grid data in which collocation could miss a cell, a jump or a kink."""
    for name, analysis in partitioned.interpolations:
        is_diffusion = name == "diffusion"
        if analysis.has_grid and is_diffusion and name in partitioned.branching_fields:
            cause = "may have a jump or a kink. Use 'cubic' `interpolation`"
        elif (analysis.has_grid or is_diffusion) and analysis.cell_count > MAX_GRID_CELLS:
            cause = "has so many cells that one could fall between the points. Use a coarser grid"
        else:
            continue
        raise ValueError(
            f"The traced grid in `{name}` {cause}, or use `solve_batch`. Any grid may be traced in a Fit, or "
            "in an Elliptic of order 2 with a scalar `diffusion` and no PointLoad, on a concrete Box "
            "whose conditions each cover whole faces, without `dictionary`, `method` and `quadrature`."
        )


def may_have_null_space(partitioned: PartitionedProblem, rng: np.random.Generator) -> bool:
    """Return whether constants are in the null space for some values of the traced data.

    Raises:
        ValueError: the null space has more than one dimension.
    """
    problem, traced = partitioned.placeholder_problem, partitioned.traced
    domain, m = problem.domain, problem.half_order
    nodes = PROBE_RULE.boundary(domain, rng)
    null_space = find_null_space(problem.sample(PROBE_RULE, rng), domain) if m > 1 else None
    if null_space:
        if len(null_space.coefficients) > 1:
            raise ValueError(
                f"The null space may contain only constants {WHEN_TRACED}; got dimension "
                f"{len(null_space.coefficients)}. Add a Dirichlet or Clamped condition to `boundary`."
            )
        return True
    if not m or "where" in traced:
        return bool(m)
    traces = sample_traces(problem.boundary, domain, nodes, m)
    has_robin = "coefficient" not in traced and traces.robin_coefficients[0].any()
    has_reaction = (
        isinstance(problem, Elliptic) and not callable(problem.reaction) and np.any(problem.reaction)
    )
    return not (traces.essential[0].any() or has_robin or (has_reaction and m == 1))


def build_traced_elements(partitioned: PartitionedProblem, dictionary: AbstractDictionary) -> Elements:
    """Return the elements of `dictionary` on the reference domain, if they suit a traced solve."""
    problem = partitioned.placeholder_problem
    order = 2 * problem.half_order
    try:
        elements = dictionary.build_elements(problem.domain, order, bounded=False)
    except ValueError as error:
        raise ValueError(
            f"`dictionary` must have derivatives of order {order} {WHEN_TRACED}, where the residual form is "
            f"used; got {dictionary}."
        ) from error
    is_rescalable = isinstance(elements, RidgeElements) and getattr(dictionary, "bounds", None) is None
    if partitioned.traced_domain and not is_rescalable:
        raise ValueError(
            "On a `domain` of traced size, `dictionary` must consist of ridge functions without `bounds`; "
            f"got {dictionary}."
        )
    return elements
