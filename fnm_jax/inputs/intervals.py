"""Interval arithmetic over the jaxpr of a data function, on many boxes at once.

It runs in NumPy, except for the variables that depend on a tracer.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from fnm_jax.inputs.equation_binding import bind_constants, bind_on_boxes, convert_to_float
from fnm_jax.inputs.interval_rules import (
    DECREASING_RULES,
    GENERAL_RULES,
    INCREASING_RULES,
    INDEXED_MOVEMENTS,
    MIRRORED_COMPARISONS,
    MOVEMENTS,
    Bounds,
    Range,
    UnsupportedProgramError,
    bound_abs,
    bound_selection,
    compute_hull,
    concatenate_boxes,
    convert_type,
)
from fnm_jax.inputs.moving_jumps import get_grid_degree, is_continuous_interpolation
from fnm_jax.runtime.arrays import is_traced, xp
from fnm_jax.runtime.jaxpr import Literal, get_open_jaxpr

# A jaxpr that executes more equations than this is not bounded.
MAX_EQUATIONS = 20000
# Under tracing every step of a `scan` is compiled, so one that executes more equations is only sampled.
MAX_TRACED_SCAN_EQUATIONS = 500
# An exponential is negligible where its argument is this far below the largest one.
NEGLIGIBLE_EXPONENT = 40.0
# Powers up to this exponent are polynomials of low degree, which form no narrow peak.
MAX_SMOOTH_EXPONENT = 12
# The sharpness of a variable that depends on a steep root, logarithm or reciprocal, whose tails are long.
ALGEBRAIC = 1
# That of one that depends on an undecided comparison, a kink, or a steep exponential or sigmoid.
LOCALIZED = 2


class Intermediate(NamedTuple):
    """The range of a computed variable, and for each box whether a narrow feature may originate in it."""

    lower: np.ndarray
    upper: np.ndarray
    is_suspect: np.ndarray


_CALLS = {"jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"}
# A jaxpr of only these primitives and of movements is a trigonometric polynomial, or close to one.
_NEVER_SHARP = {
    *("add", "add_any", "sub", "neg", "mul", "square", "dot_general", "reduce_sum", "reduce_prod"),
    *("sin", "cos", "iota", "one_minus_square"),
}
_STEPS = {"gt", "ge", "eq", "ne", "sign", "floor", "ceil", "round", "argmax", "argmin"}
_EXPONENTIALS = {"exp", "exp2", "expm1"}
_SIGMOIDS = {"tanh", "logistic", "erf", "erfc"}
# The index of the operand at whose zero each of these primitives is singular.
_SINGULAR_OPERANDS = {"div": 1, "log": 0, "sqrt": 0, "rsqrt": 0, "cbrt": 0, "pow": 0, "integer_pow": 0}


def _get_subprogram(equation: Any) -> Any:
    return equation.params.get("jaxpr", equation.params.get("call_jaxpr"))


def _iterate_equations(program: Any) -> Iterator[Any]:
    for equation in get_open_jaxpr(program).eqns:
        if equation.primitive.name in _CALLS or equation.primitive.name == "scan":
            yield from _iterate_equations(_get_subprogram(equation))
        else:
            yield equation


def count_equations(program: Any) -> int:
    """Return the number of equations of `program`, including those of nested calls."""
    return sum(1 for _ in _iterate_equations(program))


def may_be_sharp(program: Any) -> bool:
    """Return whether the closed jaxpr `program` has a primitive that can form a narrow feature."""

    def is_harmless(equation: Any) -> bool:
        name = equation.primitive.name
        if name == "integer_pow":
            return 0 <= equation.params["y"] <= MAX_SMOOTH_EXPONENT
        if name == "div":
            return isinstance(equation.invars[1], Literal)
        if name == "convert_element_type":
            return np.dtype(equation.params["new_dtype"]).kind == "f"
        return name in _NEVER_SHARP or name in MOVEMENTS or name in ("pad", "split", "stack", "unstack")

    return not all(map(is_harmless, _iterate_equations(program)))


def _build_constant(value: Any) -> Bounds:
    if not isinstance(getattr(value, "dtype", np.dtype(float)), np.dtype):
        raise UnsupportedProgramError("a constant that is not a number")
    array = convert_to_float(xp.asarray(value))[..., None]
    return Bounds(array, array)


def _map_ends(function: Callable[..., np.ndarray], inputs: Sequence[Bounds], **parameters: Any) -> Range:
    lower = function(*(x.lower for x in inputs), **parameters)
    if all(x.is_exact for x in inputs):
        return lower, lower
    return lower, function(*(x.upper for x in inputs), **parameters)


def _merge_sharpness(inputs: Sequence[Bounds]) -> np.ndarray | None:
    levels = [x.sharpness for x in inputs if x.sharpness is not None]
    return functools.reduce(xp.maximum, levels) if levels else None


class IntervalEvaluation:
    """The bounds of a data function, and of its intermediate variables, on a set of boxes.

    Args:
        program: the closed jaxpr of a function of one point.
        lower, upper: the corners of the boxes, of shape (d, boxes). Pass one object twice for points.
        max_variation: a nonlinearity is steep on a box where the argument of an exponential or a sigmoid
            varies by more than this, or that of a root, a logarithm or a reciprocal by more than this factor.

    Attributes:
        output: the bounds of the function.
        intermediates: those of each computed variable that depends on the point, in the order of execution.
        may_jump: for each box, whether a comparison or a rounding is undecided on it.
        is_approximate: whether a primitive without a rule was only evaluated at two corners of each box.

    Raises:
        UnsupportedProgramError: `program` cannot be bounded.
    """

    def __init__(self, program: Any, lower: np.ndarray, upper: np.ndarray, max_variation: float) -> None:
        self._max_variation = max_variation
        self._equation_count = 0
        self.intermediates = list[Intermediate]()
        self.may_jump = np.zeros(lower.shape[-1], bool)
        self.is_approximate = False
        self._is_traced = is_traced(lower, getattr(program, "consts", ()))
        with np.errstate(all="ignore"), jax.numpy_rank_promotion("allow"):
            (self.output,) = self._run(program, [Bounds(lower, upper, np.zeros(lower.shape[-1], int))])

    def _run(self, program: Any, inputs: Sequence[Bounds]) -> list[Bounds]:
        jaxpr = get_open_jaxpr(program)
        constants = map(_build_constant, getattr(program, "consts", ()))
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))
        read = lambda atom: _build_constant(atom.val) if isinstance(atom, Literal) else values[atom]
        self._equation_count += len(jaxpr.eqns)
        if self._equation_count > MAX_EQUATIONS:
            raise UnsupportedProgramError(f"more than {MAX_EQUATIONS} equations")
        for equation in jaxpr.eqns:
            outputs = self._run_equation(equation, [*map(read, equation.invars)])
            values.update(zip(equation.outvars, outputs, strict=True))
        return [*map(read, jaxpr.outvars)]

    def _run_equation(self, equation: Any, inputs: list[Bounds]) -> list[Bounds]:
        name, parameters = equation.primitive.name, equation.params
        if _is_opaque(equation, is_traced=self._is_traced):
            return self._run_opaque(equation, inputs)
        if name in _CALLS:
            return self._run(_get_subprogram(equation), inputs)
        if name == "scan":
            return self._run_scan(equation, inputs)
        if name == "cond":
            return self._run_branches(equation, inputs)
        if name in MIRRORED_COMPARISONS:
            name, inputs = MIRRORED_COMPARISONS[name], inputs[::-1]
        sharpness = _merge_sharpness(inputs)
        output_type = equation.outvars[0].aval.dtype.kind
        if name == "convert_element_type" and output_type == "b":
            name, inputs, parameters = "ne", [inputs[0], _build_constant(0)], {}
        is_integer_operation = output_type in "iu" and name in ("div", "and", "or", "not")
        if is_integer_operation or (name == "reshape" and parameters.get("dimensions")):
            name = ""
        is_truncation = name == "convert_element_type" and output_type in "iu"
        if name in MOVEMENTS and not is_truncation:
            return [Bounds(*_map_ends(MOVEMENTS[name], inputs, **parameters), sharpness)]
        if name in INCREASING_RULES or is_truncation:
            ends = _map_ends(INCREASING_RULES.get(name, convert_type), inputs, **parameters)
        elif name in DECREASING_RULES:
            ends = _map_ends(DECREASING_RULES[name], [*inputs[:-1], Bounds(*inputs[-1][1::-1])], **parameters)
        elif name in GENERAL_RULES and all(x.is_exact for x in inputs):
            ends = _map_ends(GENERAL_RULES[name][0], inputs, **parameters)
        elif name in GENERAL_RULES:
            ends = GENERAL_RULES[name][1](*inputs, **parameters)
        elif sharpness is not None and _has_fixed_indices(equation, inputs):
            return _move_entries(equation, inputs)
        else:
            return self._run_opaque(equation, inputs)
        if sharpness is None:
            return [Bounds(*ends)]
        result = Bounds(*ends)
        is_suspect = sharpness == LOCALIZED
        name = "floor" if is_truncation else name
        is_steep = None if result.is_exact else self._find_steep_entries(name, inputs, result, parameters)
        if is_steep is not None:
            is_steep = is_steep.reshape(-1, is_steep.shape[-1]).any(axis=0)
            is_suspect = is_suspect | is_steep
            if name in _STEPS or name == "rem":
                self.may_jump = self.may_jump | is_steep
            is_algebraic = name == "atan2" or name in _SINGULAR_OPERANDS
            sharpness = xp.maximum(sharpness, is_steep * (ALGEBRAIC if is_algebraic else LOCALIZED))
        self.intermediates.append(Intermediate(*ends, is_suspect))
        return [Bounds(*ends, sharpness)]

    def _find_steep_entries(
        self, name: str, inputs: list[Bounds], result: Bounds, parameters: dict[str, Any]
    ) -> np.ndarray | None:
        """Return where this primitive is not smooth on the scale of the box, or None if it always is."""
        x, limit = inputs[0], self._max_variation
        if name in _STEPS:
            return result.lower != result.upper
        if name in ("max", "min"):
            return (x.lower < inputs[1].upper) & (inputs[1].lower < x.upper)
        if name == "abs":
            return (x.lower < 0) & (x.upper > 0)
        if name in ("clamp", "reduce_max", "reduce_min"):
            return result.lower < result.upper
        if name in ("rem", "atan2"):
            return result.upper - result.lower >= (abs(inputs[1].lower) if name == "rem" else np.pi / 2)
        if name in _EXPONENTIALS:
            largest = xp.where(xp.isnan(x.upper), -np.inf, x.upper).max(axis=-1, keepdims=True).clip(max=0)
            return (x.upper - x.lower > limit) & (x.upper > largest - NEGLIGIBLE_EXPONENT)
        if name in _SIGMOIDS:
            return (x.upper - x.lower > limit) & (bound_abs(x)[0] < NEGLIGIBLE_EXPONENT)
        if name in ("atan", "asinh", "log1p"):
            return x.upper - x.lower > limit * (1 + bound_abs(x)[0])
        if name not in _SINGULAR_OPERANDS:
            return None
        exponent = parameters["y"] if name == "integer_pow" else 1.0
        if name == "integer_pow" and 0 <= exponent <= MAX_SMOOTH_EXPONENT:
            return None
        smallest, largest = bound_abs(inputs[_SINGULAR_OPERANDS[name]])
        if name == "pow":
            smallest, largest = bound_abs(result)
        return (largest / smallest) ** abs(exponent) > limit

    def _run_branches(self, equation: Any, inputs: list[Bounds]) -> list[Bounds]:
        index, *operands = inputs
        branches = [self._run(branch, operands) for branch in equation.params["branches"]]
        outputs = []
        for cases in zip(*branches, strict=True):
            if index.is_exact and all(case.is_exact for case in cases):
                ends = _map_ends(GENERAL_RULES["select_n"][0], [index, *cases])
            else:
                ends = bound_selection(index, *cases)
            outputs.append(Bounds(*ends, _merge_sharpness([index, *cases])))
        return outputs

    def _run_opaque(self, equation: Any, inputs: list[Bounds]) -> list[Bounds]:
        """Evaluate at the lower and at the upper ends of `inputs`. That bounds a monotone primitive."""
        sharpness = _merge_sharpness(inputs)
        if sharpness is None or not equation.outvars:
            arrays = bind_constants(equation, [x.lower[..., 0] for x in inputs]) if equation.outvars else []
            return [*map(_build_constant, arrays)]
        self.is_approximate = True
        lowers = bind_on_boxes(equation, inputs, 0)
        if all(x.is_exact for x in inputs):
            return [Bounds(values, values, sharpness) for values in lowers]
        pairs = zip(lowers, bind_on_boxes(equation, inputs, 1), strict=True)
        return [
            Bounds(*(pair if pair[0].dtype.kind == "c" else compute_hull(*pair)), sharpness) for pair in pairs
        ]

    def _run_scan(self, equation: Any, inputs: list[Bounds]) -> list[Bounds]:
        body, length = equation.params["jaxpr"], equation.params["length"]
        jaxpr = get_open_jaxpr(body)
        # The scanned inputs and the stacked outputs have one more axis outside the body than inside it.
        count_unstacked = lambda outer, inner: sum(
            a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True)
        )
        scanned_start = count_unstacked(equation.invars, jaxpr.invars)
        carry_count = count_unstacked(equation.outvars, jaxpr.outvars)
        constants = inputs[: scanned_start - carry_count]
        carry = inputs[len(constants) : scanned_start]
        order = slice(None, None, -1 if equation.params["reverse"] else 1)
        steps = []
        for index in range(length)[order]:
            get_entry = lambda array, index=index: array[index]
            entries = [Bounds(*_map_ends(get_entry, [x]), x.sharpness) for x in inputs[scanned_start:]]
            outputs = self._run(body, [*constants, *carry, *entries])
            carry = outputs[:carry_count]
            steps.append(outputs[carry_count:])
        stack = lambda *arrays: xp.stack(xp.broadcast_arrays(*arrays))
        columns = zip(*steps[order], strict=True)
        return carry + [Bounds(*_map_ends(stack, column), _merge_sharpness(column)) for column in columns]


def _is_opaque(equation: Any, *, is_traced: bool) -> bool:
    """Return whether `equation` is evaluated as a whole, whatever its primitive is."""
    kinds = {getattr(atom.aval.dtype, "kind", "") for atom in (*equation.invars, *equation.outvars)}
    name = equation.primitive.name
    if name == "scan" and is_traced:
        step_equation_count = count_equations(equation.params["jaxpr"])
        return equation.params["length"] * step_equation_count > MAX_TRACED_SCAN_EQUATIONS
    if name in _CALLS:
        return get_grid_degree(equation) is not None or is_continuous_interpolation(equation)
    return "c" in kinds or not equation.outvars


def _has_fixed_indices(equation: Any, inputs: list[Bounds]) -> bool:
    """Return whether `equation` moves entries of floats to positions that do not depend on the point."""
    if equation.primitive.name not in INDEXED_MOVEMENTS:
        return False
    operand_count = INDEXED_MOVEMENTS[equation.primitive.name] or len(inputs)
    is_float = all(atom.aval.dtype.kind == "f" for atom in equation.invars[:operand_count])
    return is_float and _merge_sharpness(inputs[operand_count:]) is None


def _move_entries(equation: Any, inputs: list[Bounds]) -> list[Bounds]:
    """Apply a primitive of `INDEXED_MOVEMENTS`, by running it on the positions of the entries."""
    operands = inputs[: INDEXED_MOVEMENTS[equation.primitive.name]]
    indices = inputs[len(operands) :]
    shapes = [x.lower.shape[:-1] for x in operands]
    offsets = np.cumsum([0, *map(math.prod, shapes)])
    positions = [np.arange(*offsets[i : i + 2]).reshape(shape) for i, shape in enumerate(shapes)]
    sources = bind_constants(equation, [*positions, *(x.lower[..., 0] for x in indices)])
    flatten = lambda *arrays: concatenate_boxes(*(a.reshape(-1, a.shape[-1]) for a in arrays), dimension=0)
    entries = [Bounds(*_map_ends(flatten, operands))]
    sharpness = _merge_sharpness(operands)
    take_entries = lambda array, source: xp.take(array, xp.nan_to_num(source).astype(int), 0)
    return [Bounds(*_map_ends(take_entries, entries, source=source), sharpness) for source in sources]
