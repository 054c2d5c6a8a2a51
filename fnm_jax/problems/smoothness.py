"""Detection of discontinuities in data.

Autodiff misses the Dirac delta at a jump of a coefficient, so the strong form there is that of another
problem.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.polynomial import chebyshev

from fnm_jax.domains.domain import Domain
from fnm_jax.inputs import data
from fnm_jax.inputs.moving_jumps import get_grid_degree, is_continuous_interpolation
from fnm_jax.inputs.pointwise import DerivedFunction, evaluate_at_points, trace_pointwise
from fnm_jax.problems.piecewise import Piecewise
from fnm_jax.quadrature.monte_carlo import MonteCarlo
from fnm_jax.quadrature.rule import Nodes, build_chart_nodes
from fnm_jax.runtime.arrays import apply_optimization_barrier, stop_gradient_if_traced, xp
from fnm_jax.runtime.jaxpr import get_open_jaxpr, jaxprs_in_params

# Roughness is measured on random chords. Each is divided into cells, with Chebyshev nodes in each cell.
CHORD_COUNT = 256
TRACED_CHORD_COUNT = 32
CELLS_PER_CHORD = 8
NODES_PER_CELL = 16
# Jumps are located by bisection of random segments.
SEGMENT_COUNT = 4096
# This many segments are tried first. They suffice to detect all but small inclusions.
INITIAL_SEGMENT_COUNT = 16
BISECTION_COUNT = 56
BISECTIONS_PER_TEST = 4
# A jump retains this fraction of its height from one test to the next. A smooth slope retains 1/16.
MIN_RETAINED_FRACTION = 0.2
# The smallest height of a jump, relative to the adjacent values and to the largest value.
MIN_LOCAL_JUMP = 1e-6
MIN_GLOBAL_JUMP = 1e-13
# These primitives are discontinuous although their inputs and outputs are floats.
DISCONTINUOUS_PRIMITIVES = {"sign", "floor", "ceil", "round", "rem"}


def measure_roughness(function: data.Data, domain: Domain, order: int, *, may_branch: bool = False) -> float:
    """Measure the variation of `function` along random chords that its autodiff derivatives miss.

    Args:
        function: the data to examine.
        domain: the domain of the chords.
        order: each derivative below this order is compared with the integral of the next.
        may_branch: whether to accept comparisons in `function`, because its jumps lie outside `domain`.

    Returns:
        The largest discrepancy, relative to the largest value. It is infinite if `function` has branches
        or cannot be differentiated.
    """
    if not callable(function):
        return 0.0
    d = domain.dimension
    if not may_branch and has_branches(function, d):
        return np.inf
    rays = _sample_chords(domain).reshape(-1, 2 * d)
    try:
        derivatives = evaluate_at_points(
            DerivedFunction(_differentiate_along_ray, function, d, (order,)), rays
        )
    except (*data.UNTRACEABLE, ValueError):  # a ValueError here means that `function` has no derivative
        return np.inf
    if not np.isfinite(derivatives).all():
        return np.inf
    return float(_compute_integration_defect(derivatives.astype(float), order))


def measure_traced_roughness(function: Callable[[Any], Any], domain: Domain, order: int) -> jax.Array:
    """Measure the roughness of a function that reads tracers, as `measure_roughness` on fewer chords."""
    rays = _sample_chords(domain)[: TRACED_CHORD_COUNT * CELLS_PER_CHORD].reshape(-1, 2 * domain.dimension)
    differentiate = jax.vmap(lambda ray: _differentiate_along_ray(function, ray, order))
    derivatives = stop_gradient_if_traced(differentiate(apply_optimization_barrier(rays)))
    return _compute_integration_defect(derivatives, order)


def _compute_integration_defect(derivatives: Any, order: int) -> Any:
    """Compare the change of each derivative within a cell with the integral of the next derivative."""
    derivatives = derivatives.reshape(len(derivatives) // NODES_PER_CELL, NODES_PER_CELL, order + 1, -1)
    changes = derivatives[:, :, :-1] - derivatives[:, :1, :-1]
    integrals = xp.einsum("ij,cjok->ciok", _build_integration_matrix(), derivatives[:, :, 1:], optimize=True)
    return abs(changes - integrals).max() / abs(derivatives[:, :, 0]).max()


def measure_value_roughness(name: str, function: data.Data, domain: Domain) -> float:
    """Estimate the largest relative jump of an untraceable `function` from its Chebyshev coefficients."""
    points = _sample_chords(domain)[..., : domain.dimension]
    values = data.sample(name, function, points.reshape(-1, domain.dimension)).reshape(-1, NODES_PER_CELL)
    series = chebyshev.chebfit(chebyshev.chebpts2(NODES_PER_CELL), values.T, NODES_PER_CELL - 1)
    return float(NODES_PER_CELL * np.abs(series[-2:]).max() / np.abs(values).max())


def is_traceable(function: data.Data, dimension: int) -> bool:
    """Return whether the data is a constant or a function that JAX can trace."""
    return not callable(function) or trace_pointwise(function, dimension) is not None


def has_jumps(evaluate: Callable[[np.ndarray], np.ndarray], domain: Domain) -> bool:
    """Return whether `find_interior_jumps` detects a jump."""
    endpoints = _sample_segments(domain, SEGMENT_COUNT)
    subsets = (endpoints[:, :INITIAL_SEGMENT_COUNT], endpoints)
    return any(len(_bisect_jumps(evaluate, subset, domain.inside)) for subset in subsets)


def find_interior_jumps(
    evaluate: Callable[[np.ndarray], np.ndarray], domain: Domain, segment_count: int
) -> np.ndarray:
    """Find the points, of shape (jumps, d), where random segments in `domain` cross a jump.

    `evaluate` maps points of shape (points, d) to values of shape (points, entries).
    """
    return find_jumps_on_segments(evaluate, domain, _sample_segments(domain, segment_count))


def find_jumps_on_segments(
    evaluate: Callable[[np.ndarray], np.ndarray], domain: Domain, endpoints: np.ndarray
) -> np.ndarray:
    """Find the jumps on the segments with `endpoints` of shape (2, segments, d), as `find_interior_jumps`."""
    return _bisect_jumps(evaluate, endpoints, domain.inside)


def _sample_segments(domain: Domain, segment_count: int) -> np.ndarray:
    """Sample the endpoints of random segments, of shape (2, segments, d)."""
    rng = np.random.default_rng(0)
    rule = MonteCarlo(segment_count)
    return np.stack([rng.choice(rule.interior(domain, rng).points, segment_count) for _ in range(2)])


def find_boundary_jumps(evaluate: Callable[[Nodes], np.ndarray], domain: Domain) -> np.ndarray:
    """Find the points, of shape (jumps, 2), where values jump within a boundary cell of a 2D `domain`.

    `evaluate` maps boundary nodes to values of shape (points, entries).
    """
    charts = domain.boundary_charts()

    def build_nodes(locations: np.ndarray) -> Nodes:
        """Map rows of (reference coordinate, cell, chart), which are sorted by chart, to nodes."""
        images = []
        for index, chart in enumerate(charts):
            rows = locations[locations[:, 2] == index]
            images.append((chart.map_cells(rows[:, :1], rows[:, 1].astype(int)), 1))
        return build_chart_nodes(images)

    cells = [(cell, index) for index, chart in enumerate(charts) for cell in range(chart.cell_count)]
    grid = np.linspace(1e-4, 1 - 1e-4, max(4, SEGMENT_COUNT // len(cells)) + 1)
    segment_cells = np.repeat(cells, len(grid) - 1, axis=0)
    endpoints = np.array(
        [np.column_stack([np.tile(ends, len(cells)), segment_cells]) for ends in (grid[:-1], grid[1:])]
    )
    magnitudes = np.abs(evaluate(build_nodes(endpoints[0]))).max(axis=0)

    def evaluate_normalized(locations: np.ndarray) -> np.ndarray:
        values = evaluate(build_nodes(locations)) / np.where(magnitudes, magnitudes, 1)
        # The extra constant entry keeps a zero crossing from counting as a large relative jump.
        return np.insert(values, 0, 1, axis=1)

    jumps = _bisect_jumps(evaluate_normalized, endpoints, lambda locations: np.ones(len(locations), bool))
    return build_nodes(jumps).points


def _bisect_jumps(
    evaluate: Callable[[np.ndarray], np.ndarray],
    endpoints: np.ndarray,
    is_inside: Callable[[np.ndarray], np.ndarray],
) -> np.ndarray:
    """Locate jumps by bisection of the segments, whose `endpoints` have shape (2, segments, coordinates)."""

    def compute_height(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.abs(first - second).max(1) / np.maximum(1e-300, (np.abs(first) + np.abs(second)).max(1))

    values = np.stack([evaluate(points) for points in endpoints])
    previous_heights = np.zeros(endpoints.shape[1])
    # The relative height never shrinks at a zero crossing, so an absolute threshold is needed too.
    min_difference = MIN_GLOBAL_JUMP * np.abs(values).max(initial=0)
    for iteration in range(BISECTION_COUNT):
        is_active = is_inside(endpoints.mean(axis=0))
        # The first test is delayed, so that the midpoints can hit a small inclusion.
        if iteration and not iteration % BISECTIONS_PER_TEST:
            heights = compute_height(*values)
            is_active &= heights > np.maximum(MIN_LOCAL_JUMP, MIN_RETAINED_FRACTION * previous_heights)
            is_active &= np.abs(values[0] - values[1]).max(axis=1) > min_difference
            previous_heights = heights
        endpoints = endpoints[:, is_active]
        values = values[:, is_active]
        previous_heights = previous_heights[is_active]
        if not is_active.any():
            break
        midpoints = endpoints.mean(axis=0)
        midpoint_values = evaluate(midpoints)
        in_first_half = compute_height(values[0], midpoint_values) > compute_height(
            midpoint_values, values[1]
        )
        replaced = (in_first_half.astype(int), np.arange(len(midpoints)))
        endpoints[replaced] = midpoints
        values[replaced] = midpoint_values
    return endpoints.mean(axis=0)


def has_branches(function: data.Data, dimension: int, *, allow_interpolation: bool = False) -> bool:
    """Return whether `function` may compare or round floats. This detects inclusions of any size.

    With `allow_interpolation`, `jnp.interp` and a linear `map_coordinates` do not count.
    """
    if not callable(function):
        return False
    if isinstance(function, Piecewise) and function.regions:
        return True
    program = trace_pointwise(function, dimension)
    return program is None or _has_discontinuous_equation(get_open_jaxpr(program), allow_interpolation)


def _has_floats(variables: Any) -> bool:
    return any(jnp.issubdtype(variable.aval.dtype, jnp.floating) for variable in variables)


def _has_discontinuous_equation(jaxpr: Any, allow_interpolation: bool) -> bool:
    for equation in jaxpr.eqns:
        grid_degree = get_grid_degree(equation)
        if grid_degree is not None and grid_degree < 2:
            return True
        if grid_degree or (allow_interpolation and is_continuous_interpolation(equation)):
            continue
        if equation.primitive.name == "custom_jvp_call":
            continue  # such as softplus, whose branches only guard against overflow
        subjaxprs = list(jaxprs_in_params(equation.params))
        if any(_has_discontinuous_equation(subjaxpr, allow_interpolation) for subjaxpr in subjaxprs):
            return True
        if subjaxprs or not _has_floats(equation.invars):
            continue
        if equation.primitive.name in DISCONTINUOUS_PRIMITIVES or not _has_floats(equation.outvars):
            return True
    return False


def _sample_chords(domain: Domain) -> np.ndarray:
    """Sample random chords from the interior to the boundary.

    Returns:
        Rays of shape (cells, nodes, 2d). Each is a point, followed by half of its cell's extent.
    """
    rng = np.random.default_rng(0)
    rule = MonteCarlo(CHORD_COUNT)
    starts = rule.interior(domain, rng).points
    starts = starts[np.arange(CHORD_COUNT) % len(starts)]
    ends = rng.choice(rule.boundary(domain, rng).points, CHORD_COUNT)
    half_extents = np.broadcast_to(
        ((ends - starts) / (2.001 * CELLS_PER_CHORD))[:, None],
        (CHORD_COUNT, CELLS_PER_CHORD * NODES_PER_CELL, domain.dimension),
    )
    positions = (2 * np.arange(CELLS_PER_CHORD)[:, None] + 1 + chebyshev.chebpts2(NODES_PER_CELL)).ravel()
    points = starts[:, None] + positions[:, None] * half_extents
    # A chord may leave a nonconvex domain.
    is_inside = domain.inside(points.reshape(-1, domain.dimension)).reshape(-1, NODES_PER_CELL).all(axis=1)
    rays = np.concatenate([points, half_extents], axis=2)
    return rays.reshape(CHORD_COUNT * CELLS_PER_CHORD, NODES_PER_CELL, -1)[is_inside]


def _differentiate_along_ray(function: Callable[[Any], Any], ray: jax.Array, order: int) -> jax.Array:
    """Compute the directional derivatives up to `order`, of shape (order + 1, entries)."""
    x, direction = jnp.split(ray, 2)

    def differentiate(y: jax.Array, order: int) -> jax.Array:
        if not order:
            return jnp.asarray(function(y), float).reshape(1, -1)
        lower, higher = jax.jvp(functools.partial(differentiate, order=order - 1), (y,), (direction,))
        return jnp.concatenate([lower, higher[-1:]])

    return differentiate(x, order)


@functools.cache
def _build_integration_matrix() -> np.ndarray:
    """Build the matrix that maps values at a cell's nodes to their integrals from the cell's start."""
    nodes = chebyshev.chebpts2(NODES_PER_CELL)
    series = np.linalg.inv(chebyshev.chebvander(nodes, NODES_PER_CELL - 1))
    return chebyshev.chebvander(nodes, NODES_PER_CELL) @ chebyshev.chebint(series, lbnd=-1)
