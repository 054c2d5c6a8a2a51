"""The interval rule of each primitive, on NumPy arrays or tracers.

Every array has the shape of its jaxpr variable, followed by one axis of boxes. Booleans and integers are
stored as floats. Rounding is not directed, since the bounds only guide a search.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from fnm_jax.runtime.arrays import is_traced, xp


class UnsupportedProgramError(Exception):
    """The jaxpr has a primitive without an interval rule, or too many equations."""


class Bounds(NamedTuple):
    """The range of one variable on each box.

    Attributes:
        lower, upper: the same object if the value is known exactly.
        sharpness: for each box, 0 if the variable is smooth on its scale, or else ALGEBRAIC or LOCALIZED. It
            is None for a variable that does not depend on the point.
    """

    lower: np.ndarray
    upper: np.ndarray
    sharpness: np.ndarray | None = None

    @property
    def is_exact(self) -> bool:
        return self.lower is self.upper


type Range = tuple[np.ndarray, np.ndarray]


def _compute_erf(x: Any) -> Any:
    if is_traced(x):
        return jax.lax.erf(x)
    from scipy.special import erf  # slow to import, and not always needed

    return erf(x)


def _compare(function: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    return lambda a, b, **_: function(a, b).astype(float)


def _apply(function: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    return lambda *arrays, **_: function(*arrays)


def _reduce(function: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    return lambda x, axes, **_: function(x, tuple(axes))


def _broadcast_in_dim(x: np.ndarray, shape: Any, broadcast_dimensions: Any, **_: Any) -> np.ndarray:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=False))
    expanded = x.reshape(*(sizes.get(axis, 1) for axis in range(len(shape))), x.shape[-1])
    return xp.broadcast_to(expanded, (*shape, x.shape[-1]))


def _slice(x: np.ndarray, start_indices: Any, limit_indices: Any, strides: Any, **_: Any) -> np.ndarray:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * len(start_indices)))]


def concatenate_boxes(*arrays: np.ndarray, dimension: int, **_: Any) -> np.ndarray:
    box_count = max(array.shape[-1] for array in arrays)
    return xp.concatenate([xp.broadcast_to(a, (*a.shape[:-1], box_count)) for a in arrays], dimension)


def convert_type(x: np.ndarray, new_dtype: Any, **_: Any) -> np.ndarray:
    return xp.trunc(x) if np.dtype(new_dtype).kind in "iu" else x


def _select(index: np.ndarray, *cases: np.ndarray, **_: Any) -> np.ndarray:
    result = cases[0]
    for position, case in enumerate(cases[1:], 1):
        result = xp.where(index == position, case, result)
    return result


# These primitives only move entries.
MOVEMENTS: dict[str, Callable[..., np.ndarray]] = {
    "broadcast_in_dim": _broadcast_in_dim,
    "concatenate": concatenate_boxes,
    "convert_element_type": convert_type,
    "copy": lambda x, **_: x,
    "reshape": lambda x, new_sizes, **_: x.reshape(*new_sizes, x.shape[-1]),
    "slice": _slice,
    "squeeze": lambda x, dimensions, **_: x.squeeze(tuple(dimensions)),
    "stop_gradient": lambda x, **_: x,
    "transpose": lambda x, permutation, **_: x.transpose(*permutation, -1),
}
# So do these, and JAX itself computes where to. The value is the number of operands that are no indices.
INDEXED_MOVEMENTS: dict[str, int | None] = {
    "dynamic_slice": 1,
    "dynamic_update_slice": 2,
    "gather": 1,
    **dict.fromkeys(["pad", "rev", "split", "stack", "tile", "unstack"]),
}
# These are nondecreasing in every operand.
INCREASING_RULES: dict[str, Callable[..., np.ndarray]] = {
    "add": _apply(xp.add),
    "add_any": _apply(xp.add),
    "and": _apply(xp.minimum),
    "asin": _apply(lambda x: xp.arcsin(x.clip(-1, 1))),
    "asinh": _apply(xp.arcsinh),
    "atan": _apply(xp.arctan),
    "cbrt": _apply(xp.cbrt),
    "ceil": _apply(xp.ceil),
    "clamp": _apply(lambda lower, x, upper: xp.clip(x, lower, upper)),
    "cumsum": lambda x, axis, reverse, **_: (
        xp.flip(xp.flip(x, axis).cumsum(axis), axis) if reverse else x.cumsum(axis)
    ),
    "erf": _apply(_compute_erf),
    "exp": _apply(xp.exp),
    "exp2": _apply(xp.exp2),
    "expm1": _apply(xp.expm1),
    "floor": _apply(xp.floor),
    "log": _apply(lambda x: xp.log(x.clip(0))),
    "log1p": _apply(lambda x: xp.log1p(x.clip(-1))),
    "logistic": _apply(lambda x: 1 / (1 + xp.exp(-x))),
    "max": _apply(xp.maximum),
    "min": _apply(xp.minimum),
    "or": _apply(xp.maximum),
    "reduce_and": _reduce(xp.min),
    "reduce_max": _reduce(xp.max),
    "reduce_min": _reduce(xp.min),
    "reduce_or": _reduce(xp.max),
    "reduce_sum": _reduce(xp.sum),
    "round": _apply(xp.round),
    "sign": _apply(xp.sign),
    "sinh": _apply(xp.sinh),
    "sqrt": _apply(lambda x: xp.sqrt(x.clip(0))),
    "tanh": _apply(xp.tanh),
}
# These are nonincreasing in the last operand, and nondecreasing in any other.
DECREASING_RULES: dict[str, Callable[..., np.ndarray]] = {
    "acos": _apply(lambda x: xp.arccos(x.clip(-1, 1))),
    "erfc": _apply(lambda x: 1 - _compute_erf(x)),
    "ge": _compare(xp.greater_equal),
    "gt": _compare(xp.greater),
    "neg": _apply(xp.negative),
    "not": _apply(lambda x: 1 - x),
    "rsqrt": _apply(lambda x: x.clip(0) ** -0.5),
    "sub": _apply(xp.subtract),
}
MIRRORED_COMPARISONS = {"lt": "gt", "le": "ge"}


def compute_hull(*candidates: np.ndarray) -> Range:
    """Return the range of `candidates`. A NaN, as from 0 · ∞, is ignored."""
    return functools.reduce(xp.fmin, candidates), functools.reduce(xp.fmax, candidates)


def bound_abs(x: Bounds, **_: Any) -> Range:
    return xp.maximum(xp.maximum(x.lower, -x.upper), 0), xp.maximum(-x.lower, x.upper)


def _bound_product(a: Bounds, b: Bounds, **_: Any) -> Range:
    if a is b:
        return _bound_integer_power(a, y=2)
    if a.is_exact or b.is_exact:
        return compute_hull(a.lower * b.lower, a.upper * b.upper)
    return compute_hull(a.lower * b.lower, a.lower * b.upper, a.upper * b.lower, a.upper * b.upper)


def _bound_reciprocal(x: Bounds) -> Range:
    has_pole = (x.lower < 0) & (x.upper >= 0)
    return xp.where(has_pole, -np.inf, 1 / x.upper), xp.where(has_pole, np.inf, 1 / (x.lower + 0.0))


def _bound_integer_power(x: Bounds, y: int, **_: Any) -> Range:
    lower, upper = (x.lower, x.upper) if y % 2 else bound_abs(x)
    power = Bounds(lower ** abs(y), upper ** abs(y))
    return _bound_reciprocal(power) if y < 0 else (power.lower, power.upper)


def _bound_one_minus_square(x: Bounds, **_: Any) -> Range:
    lower, upper = _bound_integer_power(x, y=2)
    return 1 - upper, 1 - lower


def _bound_power(x: Bounds, y: Bounds, **_: Any) -> Range:
    bases = x.lower, xp.clip(0, x.lower, x.upper), x.upper
    return compute_hull(*(base**exponent for base in bases for exponent in (y.lower, y.upper)))


def _bound_cosine(x: Bounds, phase: float = 0.0, **_: Any) -> Range:
    start, stop = (x.lower - phase) / (2 * np.pi), (x.upper - phase) / (2 * np.pi)
    lower, upper = compute_hull(xp.cos(x.lower - phase), xp.cos(x.upper - phase))
    has_minimum, has_maximum = xp.floor(stop - 0.5) >= start - 0.5, xp.floor(stop) >= start
    return xp.where(has_minimum, -1.0, lower), xp.where(has_maximum, 1.0, upper)


def _bound_hyperbolic_cosine(x: Bounds, **_: Any) -> Range:
    return compute_hull(*map(xp.cosh, bound_abs(x)))


def _bound_finiteness(x: Bounds, **_: Any) -> Range:
    """Assume a finite value. JAX tests for one only to guard against overflow."""
    return np.ones(x.lower.shape), np.ones(x.lower.shape)


def _bound_tangent(x: Bounds, **_: Any) -> Range:
    has_pole = xp.round(x.lower / np.pi) != xp.round(x.upper / np.pi)
    return xp.where(has_pole, -np.inf, xp.tan(x.lower)), xp.where(has_pole, np.inf, xp.tan(x.upper))


def _bound_argmax(x: Bounds, axes: Any, **_: Any) -> Range:
    (axis,) = axes
    is_possible = x.upper >= x.lower.max(axis, keepdims=True)
    return 1.0 * is_possible.argmax(axis), x.lower.shape[axis] - 1.0 - xp.flip(is_possible, axis).argmax(axis)


def _bound_argmin(x: Bounds, axes: Any, **_: Any) -> Range:
    return _bound_argmax(Bounds(-x.upper, -x.lower), axes)


def _bound_angle(y: Bounds, x: Bounds, **_: Any) -> Range:
    lower, upper = compute_hull(*(xp.arctan2(b, a) for b in y[:2] for a in x[:2]))
    crosses_cut = (x.lower < 0) & (y.lower < 0) & (y.upper >= 0)
    return xp.where(crosses_cut, -np.pi, lower), xp.where(crosses_cut, np.pi, upper)


def _bound_remainder(x: Bounds, y: Bounds, **_: Any) -> Range:
    if not y.is_exact:
        raise UnsupportedProgramError("rem")
    wraps = xp.trunc(x.lower / y.lower) != xp.trunc(x.upper / y.lower)
    lower = xp.where(wraps, -abs(y.lower) * (x.lower < 0), xp.fmod(x.lower, y.lower))
    return lower, xp.where(wraps, abs(y.lower) * (x.upper > 0), xp.fmod(x.upper, y.lower))


def _bound_equality(a: Bounds, b: Bounds, **_: Any) -> Range:
    is_certain = (a.lower == b.upper) & (a.upper == b.lower)
    return 1.0 * is_certain, 1.0 * ((a.lower <= b.upper) & (b.lower <= a.upper))


def _bound_inequality(a: Bounds, b: Bounds, **_: Any) -> Range:
    lower, upper = _bound_equality(a, b)
    return 1 - upper, 1 - lower


def bound_selection(index: Bounds, *cases: Bounds, **_: Any) -> Range:
    is_possible = [(index.lower <= position) & (position <= index.upper) for position in range(len(cases))]
    pairs = list(zip(is_possible, cases, strict=True))
    lower = functools.reduce(xp.fmin, (xp.where(mask, case.lower, np.nan) for mask, case in pairs))
    return lower, functools.reduce(xp.fmax, (xp.where(mask, case.upper, np.nan) for mask, case in pairs))


def _align_for_contraction(a: np.ndarray, b: np.ndarray, dimension_numbers: Any) -> Range:
    """Return both operands with the axes (contracted, batch, free of `a`, free of `b`, boxes)."""
    aligned = []
    shared_count = len(dimension_numbers[0][0]) + len(dimension_numbers[1][0])
    for side, (x, other) in enumerate([(a, b), (b, a)]):
        shared = [*dimension_numbers[0][side], *dimension_numbers[1][side]]
        moved = x.transpose(*shared, *(axis for axis in range(x.ndim) if axis not in shared))
        start = shared_count if side else x.ndim - 1
        aligned.append(xp.expand_dims(moved, tuple(range(start, start + other.ndim - 1 - shared_count))))
    return aligned[0], aligned[1]


def _contract(a: np.ndarray, b: np.ndarray, dimension_numbers: Any, **_: Any) -> np.ndarray:
    terms = xp.multiply(*_align_for_contraction(a, b, dimension_numbers))
    return terms.sum(tuple(range(len(dimension_numbers[0][0]))))


def _bound_linear_map(matrix: np.ndarray, x: Bounds, axes: Any) -> Range:
    """Contract a constant `matrix` with `x`, by matrix products. The free axes of `matrix` come first."""
    limit = np.finfo(np.float32).max ** 0.75  # 0 · ∞ would be NaN
    lower, upper = (xp.clip(end, -limit, limit) for end in x[:2])
    positive, negative = xp.maximum(matrix, 0), xp.minimum(matrix, 0)
    contract = lambda a, b: xp.tensordot(positive, a, axes) + xp.tensordot(negative, b, axes)
    return contract(lower, upper), contract(upper, lower)


def _bound_contraction(a: Bounds, b: Bounds, dimension_numbers: Any, **_: Any) -> Range:
    contracted_axes, batch_axes = dimension_numbers[0], dimension_numbers[1][0]
    if a.sharpness is None and not batch_axes:
        return _bound_linear_map(a.lower[..., 0], b, contracted_axes)
    if b.sharpness is None and b.lower.ndim == 1 + len(contracted_axes[1]):
        return _bound_linear_map(b.lower[..., 0], a, contracted_axes[::-1])
    lower, upper = (_align_for_contraction(a[end], b[end], dimension_numbers) for end in (0, 1))
    first = Bounds(lower[0], upper[0])
    second = first if a is b and a.lower.ndim == 2 == lower[0].ndim else Bounds(lower[1], upper[1])
    lower_terms, upper_terms = _bound_product(first, second)
    axes = tuple(range(len(dimension_numbers[0][0])))
    return lower_terms.sum(axes), upper_terms.sum(axes)


def _bound_reduced_product(x: Bounds, axes: Any, **_: Any) -> Range:
    lower, upper = (xp.moveaxis(end, axes, tuple(range(len(axes)))) for end in x[:2])
    factors = (Bounds(lower[index], upper[index]) for index in np.ndindex(lower.shape[: len(axes)]))
    return functools.reduce(lambda a, b: Bounds(*_bound_product(a, b)), factors)[:2]


# The other primitives, each with its function on exact values and its rule on bounds.
GENERAL_RULES: dict[str, tuple[Callable[..., np.ndarray], Callable[..., Range]]] = {
    "abs": (_apply(xp.abs), bound_abs),
    "argmax": (lambda x, axes, **_: 1.0 * x.argmax(axes[0]), _bound_argmax),
    "argmin": (lambda x, axes, **_: 1.0 * x.argmin(axes[0]), _bound_argmin),
    "atan2": (_apply(xp.arctan2), _bound_angle),
    "cos": (_apply(xp.cos), _bound_cosine),
    "cosh": (_apply(xp.cosh), _bound_hyperbolic_cosine),
    "div": (_apply(xp.divide), lambda a, b, **_: _bound_product(a, Bounds(*_bound_reciprocal(b)))),
    "dot_general": (_contract, _bound_contraction),
    "eq": (_compare(xp.equal), _bound_equality),
    "integer_pow": (lambda x, y, **_: x**y, _bound_integer_power),
    "is_finite": (_apply(lambda x: 1.0 * xp.isfinite(x)), _bound_finiteness),
    "mul": (_apply(xp.multiply), _bound_product),
    "ne": (_compare(xp.not_equal), _bound_inequality),
    "one_minus_square": (_apply(lambda x: 1 - x * x), _bound_one_minus_square),
    "pow": (_apply(xp.power), _bound_power),
    "reduce_prod": (_reduce(xp.prod), _bound_reduced_product),
    "rem": (_apply(xp.fmod), _bound_remainder),
    "select_n": (_select, bound_selection),
    "sin": (_apply(xp.sin), functools.partial(_bound_cosine, phase=np.pi / 2)),
    "square": (_apply(xp.square), lambda x, **_: _bound_integer_power(x, y=2)),
    "tan": (_apply(xp.tan), _bound_tangent),
}
