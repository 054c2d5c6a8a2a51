"""Rejection of derivatives with respect to the location of a jump in a data function.

The derivative of `jnp.where(x < s, 1, 0)` in s is a Dirac delta, for which autodiff gives zero. A dependency
analysis of the jaxpr finds the tracers that reach such a comparison. Each is then passed through an identity
whose derivative rule raises, so that `jax.jit` and `jax.vmap` are unaffected.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from fnm_jax.inputs.fingerprint import CUSTOM_DERIVATIVE_PRIMITIVES
from fnm_jax.runtime.arrays import is_traced
from fnm_jax.runtime.compiled import get_working_dtype, with_full_precision
from fnm_jax.runtime.jaxpr import Literal, eval_jaxpr, get_open_jaxpr, jaxprs_in_params

# The primitives that jump, with their descriptions. `==` and `!=` change values only on a null set.
JUMP_DESCRIPTIONS = {
    "lt": "the comparison `<`",
    "le": "the comparison `<=`",
    "gt": "the comparison `>`",
    "ge": "the comparison `>=`",
    "lt_to": "a comparison in `searchsorted`",
    "le_to": "a comparison in `searchsorted`",
    "argmin": "the comparison in `argmin`",
    "argmax": "the comparison in `argmax`",
    "sign": "`sign`",
    "floor": "`floor`",
    "ceil": "`ceil`",
    "round": "`round`",
    "rem": "the remainder `%`",
}
# These JAX functions contain comparisons but are continuous, given at most this many operands.
CONTINUOUS_FUNCTION_OPERAND_COUNTS = {
    "celu": 2,
    "elu": 2,
    "hard_tanh": 1,
    "hypot": 2,
    "leaky_relu": 2,
    "selu": 1,
    "sinc": 1,
    "sparse_plus": 1,
    "squareplus": 2,
}
# The names of the jitted functions that evaluate a `GridField`, with the degrees of their splines.
GRID_KERNEL_DEGREES = {
    "interpolate_nearest_grid": 0,
    "interpolate_linear_grid": 1,
    "interpolate_cubic_grid": 3,
}
# The operands and results of these primitives correspond one to one with those of their jaxpr.
CALL_PRIMITIVES = {"jit", "closed_call", "remat2", "checkpoint"}
# The source that stands for the point x. The other sources are indices of the jaxpr's constants.
POINT_SOURCE = -1


class _Dependencies(NamedTuple):
    """What one variable of a jaxpr depends on."""

    varies_in_space: bool = False
    tangent_sources: frozenset[int] = frozenset()  # the inputs whose tangents reach the variable


def guard_moving_jumps(
    name: str, function: Callable[..., Any], *shapes: tuple[int, ...], has_jump: Any = True
) -> Any:
    """Return an equivalent of `function` whose jumps cannot be moved by a differentiated value.

    Args:
        name: the argument that `function` came from, for the error message.
        function: a traceable function whose first input is the point.
        shapes: the shape of each of its inputs.
        has_jump: whether a jump lies among the points that `function` is evaluated at. It may be traced.

    Raises:
        ValueError: now or once JAX differentiates the enclosing computation, if a value with a tangent
            reaches a discontinuous operation that also depends on the point.
    """
    program = _trace_function(function, shapes)
    jumps = _find_jumps(program)
    jumps.pop(POINT_SOURCE, None)
    if not jumps:
        return function
    constants = list(program.consts)
    for index, operation in jumps.items():
        constants[index] = forbid_derivative(
            constants[index],
            f"Cannot differentiate with respect to a value that moves a jump in `{name}`: it reaches "
            f"{operation} together with x, and autodiff would omit the jump's contribution. Smooth the jump "
            "(for example with `jax.nn.sigmoid`), write a continuous kink with `jnp.maximum`, or apply "
            "`jax.lax.stop_gradient` to the value if that contribution is zero.",
            has_jump,
        )
    return lambda *inputs: eval_jaxpr(get_open_jaxpr(program), constants, *inputs)[0]


def find_jump_in_point(function: Callable[[Any], Any], dimension: int) -> str | None:
    """Describe a discontinuous operation that the tangent of the point reaches. None if there is none."""
    return _find_jumps(_trace_function(function, [(dimension,)])).get(POINT_SOURCE)


def forbid_derivative(value: Any, message: str, is_forbidden: Any = True) -> Any:
    """Return `value`, through an identity that raises `ValueError(message)` if it is differentiated.

    If `is_forbidden` is traced, the derivative is NaN where it is True.
    """
    if not is_traced(value) or not (is_traced(is_forbidden) or is_forbidden):
        return value
    identity = jax.custom_jvp(lambda operand, _: operand)

    def differentiate(primals: Any, tangents: Any) -> Any:
        if isinstance(tangents[0], SymbolicZero):
            return identity(*primals), tangents[0]
        if not is_traced(is_forbidden):
            raise ValueError(message)
        return identity(*primals), tangents[0] * jnp.where(primals[1], jnp.nan, 1.0)

    identity.defjvp(differentiate, symbolic_zeros=True)
    return identity(value, is_forbidden)


def _trace_function(function: Callable[..., Any], shapes: Sequence[tuple[int, ...]]) -> Any:
    inputs = (np.zeros(shape, get_working_dtype()) for shape in shapes)
    return jax.make_jaxpr(with_full_precision(lambda *values: jnp.asarray(function(*values))))(*inputs)


def _find_jumps(program: Any) -> dict[int, str]:
    """Map each source whose tangent reaches a jump in space to a description of that operation."""
    constants = [
        _Dependencies(False, frozenset([index] if is_traced(value) and _is_float(variable) else []))
        for index, (variable, value) in enumerate(
            zip(get_open_jaxpr(program).constvars, program.consts, strict=True)
        )
    ]
    inputs = [_Dependencies() for _ in program.in_avals]
    inputs[0] = _Dependencies(True, frozenset([POINT_SOURCE]))
    jumps = dict[int, str]()
    _propagate_through_jaxpr(get_open_jaxpr(program), inputs, jumps, constants)
    return jumps


def _is_float(atom: Any) -> bool:
    return jnp.issubdtype(atom.aval.dtype, jnp.inexact)


def _merge_dependencies(dependencies: Sequence[_Dependencies]) -> _Dependencies:
    return _Dependencies(
        any(entry.varies_in_space for entry in dependencies),
        frozenset[int]().union(*(entry.tangent_sources for entry in dependencies)),
    )


def _propagate_through_jaxpr(
    jaxpr: Any,
    inputs: Sequence[_Dependencies],
    jumps: dict[int, str],
    constants: Sequence[_Dependencies] = (),
) -> list[_Dependencies]:
    """Compute the dependencies of the outputs of `jaxpr`, and record its jumps in `jumps`."""
    environment = dict(zip(jaxpr.constvars, constants, strict=False))
    environment.update(zip(jaxpr.invars, inputs, strict=True))

    def get_dependencies(atom: Any) -> _Dependencies:
        return _Dependencies() if isinstance(atom, Literal) else environment.get(atom, _Dependencies())

    for equation in jaxpr.eqns:
        results = _propagate_through_equation(equation, [*map(get_dependencies, equation.invars)], jumps)
        for variable, result in zip(equation.outvars, results, strict=True):
            environment[variable] = result if _is_float(variable) else _Dependencies(result.varies_in_space)
    return [*map(get_dependencies, jaxpr.outvars)]


def _propagate_through_equation(
    equation: Any, operands: list[_Dependencies], jumps: dict[int, str]
) -> list[_Dependencies]:
    primitive = equation.primitive.name
    merged = _merge_dependencies(operands)
    operation = describe_jump(equation)
    if operation and merged.varies_in_space:
        for source in merged.tangent_sources:
            jumps.setdefault(source, operation)
    if primitive == "stop_gradient" or (operation and primitive != "rem"):
        return [_Dependencies(merged.varies_in_space)] * len(equation.outvars)
    if has_trusted_derivative(equation):
        return [merged] * len(equation.outvars)
    subjaxprs = list(jaxprs_in_params(equation.params))
    if primitive in CALL_PRIMITIVES:
        return _propagate_through_jaxpr(subjaxprs[0], operands, jumps)
    if primitive == "cond":
        index, *operands = operands
        branches = [_propagate_through_jaxpr(branch, operands, jumps) for branch in subjaxprs]
        return [_merge_dependencies([index, *results]) for results in zip(*branches, strict=True)]
    if primitive == "scan":
        return _propagate_through_scan(equation, subjaxprs[0], operands, jumps)
    # For any other primitive, every input of its jaxprs is assumed to depend on every operand.
    for subjaxpr in subjaxprs:
        _propagate_through_jaxpr(subjaxpr, [merged] * len(subjaxpr.invars), jumps)
    return [merged] * len(equation.outvars)


def _propagate_through_scan(
    equation: Any, body: Any, operands: list[_Dependencies], jumps: dict[int, str]
) -> list[_Dependencies]:
    """Iterate the body to a fixed point. Its inputs are the constants, the carries and the slices."""
    # Scanned operands and stacked results have one more axis outside the body than inside it.
    count_unsliced = lambda outer, inner: sum(
        a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True)
    )
    carry_count = count_unsliced(equation.outvars, body.outvars)
    first_carry_index = count_unsliced(equation.invars, body.invars) - carry_count
    while True:
        results = _propagate_through_jaxpr(body, operands, jumps)
        updated = list(operands)
        for index, carry in enumerate(results[:carry_count], first_carry_index):
            updated[index] = _merge_dependencies([operands[index], carry])
        if updated == operands:
            return results
        operands = updated


def describe_jump(equation: Any) -> str | None:
    """Describe the operation of `equation` if it is discontinuous in a float operand."""
    if not any(map(_is_float, equation.invars)):
        return None
    if equation.primitive.name == "convert_element_type":
        is_truncation = jnp.issubdtype(equation.outvars[0].aval.dtype, jnp.integer)
        return "a conversion to an integer" if is_truncation else None
    return JUMP_DESCRIPTIONS.get(equation.primitive.name)


def has_trusted_derivative(equation: Any) -> bool:
    """Return whether `equation` calls a function with a custom derivative, or a known continuous one."""
    if equation.primitive.name == "jit":
        max_operand_count = CONTINUOUS_FUNCTION_OPERAND_COUNTS.get(equation.params["name"], -1)
        return len(equation.invars) <= max_operand_count or is_continuous_interpolation(equation)
    return equation.primitive.name in CUSTOM_DERIVATIVE_PRIMITIVES


def is_continuous_interpolation(equation: Any) -> bool:
    """Return whether `equation` calls `jnp.interp`, `map_coordinates` or a `GridField`, without jumps."""
    if get_grid_degree(equation) == 3:
        return True
    # A derivative has the same name and more results, and jumps at the nodes.
    name = (
        equation.params["name"] if equation.primitive.name == "jit" and len(equation.outvars) == 1 else None
    )
    if name == "_interp":
        return len(equation.invars) == 3  # it can jump if `left` or `right` is given
    if name == "_map_coordinates":
        # Order 0 rounds the coordinates, and an integer array rounds the result.
        body = next(iter(jaxprs_in_params(equation.params)))
        return _is_float(equation.outvars[0]) and any(inner.primitive.name == "floor" for inner in body.eqns)
    return get_grid_degree(equation) == 1 and is_grid_evaluation(equation)


def get_grid_degree(equation: Any) -> int | None:
    """Return the degree of the spline if `equation` is a `GridField` or its derivative, else None."""
    return GRID_KERNEL_DEGREES.get(equation.params["name"]) if equation.primitive.name == "jit" else None


def count_grid_axes(equation: Any) -> int:
    """Return d if the operands begin with a `GridField`'s coefficients, points and d knot arrays, else 0."""
    degree = get_grid_degree(equation)
    shapes = [atom.aval.shape for atom in equation.invars]
    if degree is None or len(shapes) < 3 or not shapes[1]:
        return 0
    dimension = shapes[1][-1]
    knot_shapes = [(count + degree + 1,) for count in shapes[0][:dimension]]
    return dimension if len(knot_shapes) == dimension and shapes[2 : 2 + dimension] == knot_shapes else 0


def is_grid_evaluation(equation: Any) -> bool:
    """Return whether `equation` evaluates a `GridField` itself, and not a derivative."""
    dimension = count_grid_axes(equation)
    return bool(dimension) and (len(equation.invars), len(equation.outvars)) == (2 + dimension, 1)
