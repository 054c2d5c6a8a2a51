"""What a traced solve does differently for an `Equation`, an `Elasticity` or complex data."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnm_jax import jets
from fnm_jax.forms.equations import Tile
from fnm_jax.inputs.moving_jumps import guard_moving_jumps
from fnm_jax.problems.systems.elasticity import Elasticity
from fnm_jax.problems.systems.equation import Equation
from fnm_jax.problems.systems.problem import SystemProblem
from fnm_jax.problems.systems.residuals import list_residual_shapes
from fnm_jax.quadrature.rule import Nodes
from fnm_jax.runtime.arrays import is_traced
from fnm_jax.runtime.compiled import get_working_dtype
from fnm_jax.runtime.jaxpr import eval_jaxpr, get_open_jaxpr
from fnm_jax.strong_form.analysis import StrongFormAnalysis
from fnm_jax.strong_form.systems.structure import build_constant_jets

# A placeholder has values from this range for what a residual reads of the tracers. No term then vanishes.
PLACEHOLDER_RANGE = 0.3, 0.9
# The placeholder for a traced Poisson ratio, to which the elements are adapted.
PLACEHOLDER_POISSON = 0.3


def build_residual_placeholder(
    residual: Callable[..., Any], problem: Any, *, is_interior: bool
) -> Callable[..., Any] | None:
    """Return `residual` of an `Equation` with generic numbers for its tracers, or None if it has none."""
    shapes = list_residual_shapes(problem, is_interior=is_interior)
    inputs = (np.zeros(shape, get_working_dtype()) for shape in shapes)
    program = jax.make_jaxpr(lambda *values: jnp.asarray(residual(*values)) * 1.0)(*inputs)
    if not is_traced(program.consts):
        return None
    rng = np.random.default_rng(0)
    constants = [
        rng.uniform(*PLACEHOLDER_RANGE, value.shape).astype(value.dtype) if is_traced(value) else value
        for value in program.consts
    ]
    return lambda *values: eval_jaxpr(get_open_jaxpr(program), constants, *map(jnp.asarray, values))[0]


def guard_residual(residual: Callable[..., Any], problem: Any, *, is_interior: bool) -> Callable[..., Any]:
    """Return `residual`, with an error for a derivative in which one of its jumps would move."""
    return guard_moving_jumps("residual", residual, *list_residual_shapes(problem, is_interior=is_interior))


def validate_traced_system(problem: SystemProblem, traced: set[str], branching_fields: set[str]) -> None:
    """Raise a ValueError for `traced` fields that a system does not support, or that have branches."""
    if "where" in traced:
        raise ValueError(
            "For an Equation, an Elasticity or complex data, `where` must not depend on tracers."
        )
    if problem.point_loads:
        raise ValueError("With complex data, a PointLoad in `source` needs a solve that is not traced.")
    for name in sorted(branching_fields & {"young", "poisson"}):
        raise ValueError(
            f"A traced `{name}` must not compare or round numbers, because collocation would miss a "
            "discontinuity. Use Piecewise, whose values may be traced."
        )


def needs_stability_probes(analysis: StrongFormAnalysis) -> bool:
    """Return whether `analysis` is of complex data, or of a linear `Equation` of order 2 with a reaction."""
    structure, problem = analysis.structure, analysis.problem
    if structure is None or isinstance(problem, Elasticity) or structure.component_orders.max() < 2:
        return False
    if isinstance(problem, Equation) and problem.component_count > 1:
        state = [jnp.ones(shape) for shape in list_residual_shapes(problem, is_interior=True)[1:]]
        program = jax.make_jaxpr(problem.residual)(problem.domain.center, *state)
        jaxpr = get_open_jaxpr(program)
        reads = [*(atom for equation in jaxpr.eqns for atom in equation.invars), *jaxpr.outvars]
        return structure.is_linear and any(atom is jaxpr.invars[1] for atom in reads)
    return structure.is_linear


def can_share_basis(analysis: StrongFormAnalysis) -> bool:
    """Return False for a system that may be singular, which the estimates of a shared basis do not cover."""
    structure = analysis.structure
    return structure is None or (isinstance(analysis.problem, Elasticity) and structure.null_modes is None)


def remove_constraint_nodes(analysis: StrongFormAnalysis) -> StrongFormAnalysis:
    """Return `analysis` without its null-space constraints, which `build_null_constraints` replaces."""
    structure: Any = analysis.structure
    if structure.null_modes is None:
        return analysis
    modes = structure.null_modes._replace(
        constraint_nodes=structure.null_modes.constraint_nodes.select(slice(0))
    )
    return analysis._replace(structure=structure._replace(null_modes=modes))


def build_null_constraints(analysis: Any, node_sets: list[Nodes]) -> Tile:
    """Return, for each of `node_sets`, the equations that make u orthogonal to the null space on it."""
    modes, scales = analysis.structure.null_modes, np.ones(analysis.problem.component_count)
    return [modes.build_constraints(nodes, analysis.partition, scales) for nodes in node_sets]


def build_initial_jets(analysis: StrongFormAnalysis, points: np.ndarray, order: int) -> Any:
    """Return the jets at which Newton's method starts, for `points` of shape (d, points)."""
    if analysis.structure is None:
        return jnp.zeros((jets.get_order_slice(len(points), order).stop, points.shape[1]))
    return jnp.asarray(build_constant_jets(analysis.structure.initial_values, points, order))
