"""The planes, normal to the axes, at which a data function is not smooth.

They are read from the function's jaxpr. An interpolation or a comparison gives such planes if its argument
is an affine function of one coordinate, with concrete coefficients.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from fnm_jax.inputs.moving_jumps import (
    CALL_PRIMITIVES,
    count_grid_axes,
    describe_jump,
    get_grid_degree,
    has_trusted_derivative,
    is_continuous_interpolation,
    is_grid_evaluation,
)
from fnm_jax.runtime.arrays import is_traced
from fnm_jax.runtime.compiled import get_working_dtype
from fnm_jax.runtime.jaxpr import Literal, eval_context, get_open_jaxpr, jaxprs_in_params

# These primitives are affine in all of their operands together.
AFFINE_PRIMITIVES = {
    *("add", "sub", "neg", "reduce_sum", "convert_element_type", "copy", "stop_gradient"),
    *("slice", "dynamic_slice", "gather", "squeeze", "reshape", "broadcast_in_dim", "transpose", "rev"),
    *("concatenate", "split", "stack", "unstack"),
}
COMPARISON_PRIMITIVES = {"lt", "le", "gt", "ge"}
# One value of a spline has a large influence on at most this many cells along each axis.
MAX_INFLUENCED_CELLS = 3
# The largest number of cells that `map_coordinates` may span along one axis.
MAX_MAPPED_CELLS = 2**20


class Planes(NamedTuple):
    """The planes x[axis] = position, across which a function has `continuity` continuous derivatives.

    A `continuity` of −1 stands for a jump.
    """

    axis: int
    positions: np.ndarray
    continuity: int


@dataclasses.dataclass
class Breakpoints:
    """What is known about where one function is not smooth.

    Attributes:
        planes: those that were found.
        has_grid: whether the function evaluates a `GridField`.
        has_interpolation: whether it calls `jnp.interp` or a linear `map_coordinates`.
        has_other_jumps: whether it may be discontinuous away from `planes`.
        has_other_grids: whether it interpolates on a grid whose cells `planes` does not describe.
        reads_point: whether its value depends on x other than through grids and jumps at `planes`.
        cell_count: the largest ratio, in any grid, of its box to the extent of one value's influence.
    """

    planes: list[Planes] = dataclasses.field(default_factory=list)
    has_grid: bool = False
    has_interpolation: bool = False
    has_other_jumps: bool = False
    has_other_grids: bool = False
    reads_point: bool = False
    cell_count: float = 0.0


class _Kind(enum.IntEnum):
    """How a variable depends on the point."""

    CONSTANT = 0
    CELLWISE_CONSTANT = 1
    INTERPOLATED = 2
    AFFINE = 3
    GENERAL = 4


class _UnknownValueError(Exception):
    """The value of a variable is traced, or is not affine in the point."""


def _raise_unknown() -> Any:
    raise _UnknownValueError


class _Variable(NamedTuple):
    kind: _Kind
    # Returns the values at the lower corner and at its d neighbors. It runs only on demand, as it compiles.
    compute_values: Callable[[], list[np.ndarray]] = _raise_unknown


def find_breakpoints(program: Any, lower: np.ndarray, upper: np.ndarray) -> Breakpoints:
    """Analyze the closed jaxpr of a function of one point, on the box from `lower` to `upper`."""
    search = _BreakpointSearch(lower, upper)
    corners = list(np.vstack([lower, lower + np.diag(upper - lower)]).astype(get_working_dtype()))
    results = search.propagate(program, [_Variable(_Kind.AFFINE, lambda: corners)])
    search.found.reads_point = any(result.kind >= _Kind.AFFINE for result in results)
    return search.found


class _BreakpointSearch:
    """An abstract interpreter, which accumulates its findings in `found`."""

    def __init__(self, lower: np.ndarray, upper: np.ndarray) -> None:
        self._lower = lower
        self._widths = upper - lower
        self.found = Breakpoints()

    def propagate(self, program: Any, inputs: Sequence[_Variable]) -> list[_Variable]:
        """Return the outputs of an open or closed jaxpr."""
        jaxpr = get_open_jaxpr(program)
        constants = map(self._wrap_constant, getattr(program, "consts", ()))
        environment = dict(zip(jaxpr.constvars, constants, strict=False))
        environment.update(zip(jaxpr.invars, inputs, strict=True))

        def read(atom: Any) -> _Variable:
            if isinstance(atom, Literal):
                return self._wrap_constant(atom.val)
            return environment.get(atom, _Variable(_Kind.CONSTANT))

        for equation in jaxpr.eqns:
            results = self._propagate_equation(equation, [*map(read, equation.invars)])
            environment.update(zip(equation.outvars, results, strict=True))
        return [*map(read, jaxpr.outvars)]

    def _wrap_constant(self, value: Any) -> _Variable:
        if is_traced(value):
            return _Variable(_Kind.CONSTANT)
        return _Variable(_Kind.CONSTANT, lambda: [value] * (len(self._lower) + 1))

    def _propagate_equation(self, equation: Any, operands: list[_Variable]) -> list[_Variable]:
        primitive = equation.primitive.name
        kind = max((operand.kind for operand in operands), default=_Kind.CONSTANT)
        varies_in_cells = kind >= _Kind.INTERPOLATED
        subjaxprs = list(jaxprs_in_params(equation.params))
        if varies_in_cells and get_grid_degree(equation) is not None:
            return [_Variable(self._record_grid(equation, operands))] * len(equation.outvars)
        if varies_in_cells and is_continuous_interpolation(equation):
            return [_Variable(self._record_interpolation(equation, operands))]
        if primitive in CALL_PRIMITIVES and not has_trusted_derivative(equation):
            return self.propagate(equation.params.get("jaxpr", subjaxprs[0]), operands)
        if varies_in_cells and describe_jump(equation):
            kind = self._record_jump(equation, operands)
        elif subjaxprs:
            kind = _Kind.GENERAL if kind == _Kind.AFFINE else kind
            self._search_nested(equation, subjaxprs, kind)
        elif kind == _Kind.CONSTANT or (kind == _Kind.AFFINE and _is_affine(equation, operands)):
            return _defer_evaluation(equation, operands, kind, len(self._lower) + 1)
        elif kind == _Kind.AFFINE:
            kind = _Kind.GENERAL
        if varies_in_cells and "callback" in primitive:
            self.found.has_other_jumps = True
        return [_Variable(kind)] * len(equation.outvars)

    def _search_nested(self, equation: Any, subjaxprs: list[Any], kind: _Kind) -> None:
        """Search loops, branches and functions with custom derivatives, whose inputs count as unknown."""
        had_other_jumps = self.found.has_other_jumps
        for subjaxpr in subjaxprs:
            self.propagate(subjaxpr, [_Variable(kind)] * len(subjaxpr.invars))
        if has_trusted_derivative(equation):
            self.found.has_other_jumps = had_other_jumps

    def _record_jump(self, equation: Any, operands: list[_Variable]) -> _Kind:
        if equation.primitive.name in COMPARISON_PRIMITIVES:
            try:
                first, second = (operand.compute_values() for operand in operands)
                differences = [np.subtract(*pair, dtype=float) for pair in zip(first, second, strict=True)]
                for corner_values in np.reshape(differences, (len(differences), -1)).T:
                    self._record_level_sets(corner_values, np.zeros(1), -1)
                return _Kind.CELLWISE_CONSTANT
            except _UnknownValueError:
                pass
        self.found.has_other_jumps = True
        return _Kind.GENERAL

    def _record_grid(self, equation: Any, operands: list[_Variable]) -> _Kind:
        """Record a kernel of `GridField`, or a part of its derivative. Return the kind of the results."""
        self.found.has_grid = True
        degree, dimension = get_grid_degree(equation) or 0, count_grid_axes(equation)
        if not dimension:
            return _Kind.GENERAL  # the backward pass of a call that has been recorded
        self._record_cell_count(equation.invars[0].aval.shape[:dimension], degree)
        continuity = degree - 1 if is_grid_evaluation(equation) else -1
        kind = self._record_nodes(operands[0], operands[1:2], operands[2 : 2 + dimension], continuity)
        return max(kind, _Kind.INTERPOLATED if degree else _Kind.CELLWISE_CONSTANT)

    def _record_interpolation(self, equation: Any, operands: list[_Variable]) -> _Kind:
        """Record `jnp.interp` or `map_coordinates`. Return the kind of the result."""
        self.found.has_interpolation = True
        is_interp = equation.params["name"] == "_interp"
        table_index = 2 if is_interp else 0
        arguments, nodes = (operands[:1], operands[1:2]) if is_interp else (operands[1:], [])
        self._record_cell_count(equation.invars[table_index].aval.shape, 1)
        kind = self._record_nodes(operands[table_index], arguments, nodes, 0, may_repeat=False)
        return max(kind, _Kind.INTERPOLATED)

    def _record_cell_count(self, shape: tuple[int, ...], degree: int) -> None:
        cell_count = (np.array(shape) / min(degree + 1, MAX_INFLUENCED_CELLS)).clip(1).prod()
        self.found.cell_count = max(self.found.cell_count, cell_count)

    def _record_nodes(
        self,
        table: _Variable,
        arguments: list[_Variable],
        nodes: list[_Variable],
        continuity: int,
        *,
        may_repeat: bool = True,
    ) -> _Kind:
        """Record where `arguments` cross the `nodes` of an interpolation, which are the integers if absent.

        Unless the nodes `may_repeat`, a repeated one is a jump. The result is the kind that `table` implies.
        """
        try:
            rows = [np.array(argument.compute_values(), float) for argument in arguments]
            for index, corner_values in enumerate(np.hstack([row.reshape(len(row), -1) for row in rows]).T):
                levels = (
                    nodes[index % len(nodes)].compute_values()[0] if nodes else _list_integers(corner_values)
                )
                has_step = not may_repeat and (np.diff(levels) <= 0).any()
                self._record_level_sets(corner_values, np.unique(levels), -1 if has_step else continuity)
        except _UnknownValueError:
            self.found.has_other_grids = True
            return _Kind.GENERAL
        return _Kind.GENERAL if table.kind >= _Kind.AFFINE else table.kind

    def _record_level_sets(self, corner_values: np.ndarray, levels: np.ndarray, continuity: int) -> None:
        """Record where an affine function takes the values `levels`."""
        changes = corner_values[1:] - corner_values[0]
        axes = np.flatnonzero(changes)
        if len(axes) > 1:
            raise _UnknownValueError
        for axis in axes.tolist():
            fractions = (levels - corner_values[0]) / changes[axis]
            positions = self._lower[axis] + self._widths[axis] * fractions
            self.found.planes.append(Planes(axis, positions, continuity))


def _list_integers(values: np.ndarray) -> np.ndarray:
    """Return the integers that cover the range of `values`."""
    if not np.ptp(values) <= MAX_MAPPED_CELLS:
        raise _UnknownValueError
    return np.arange(np.floor(values.min()), np.ceil(values.max()) + 1)


def _is_affine(equation: Any, operands: Sequence[_Variable]) -> bool:
    primitive = equation.primitive.name
    is_constant = [operand.kind == _Kind.CONSTANT for operand in operands]
    if any(operand.kind not in (_Kind.CONSTANT, _Kind.AFFINE) for operand in operands):
        return False
    if not all(jnp.issubdtype(variable.aval.dtype, jnp.floating) for variable in equation.outvars):
        return False
    if primitive in ("mul", "dot_general"):
        return any(is_constant)
    return is_constant[1] if primitive == "div" else primitive in AFFINE_PRIMITIVES


def _defer_evaluation(
    equation: Any, operands: Sequence[_Variable], kind: _Kind, corner_count: int
) -> list[_Variable]:
    """Return the results of a primitive, which is applied only once their values are needed."""

    @functools.cache
    def compute_results() -> list[Any]:
        columns = [operand.compute_values() for operand in operands]
        results = []
        with eval_context():
            for corner in range(corner_count):
                inputs = zip(columns, equation.invars, strict=True)
                arrays = [jnp.asarray(column[corner], atom.aval.dtype) for column, atom in inputs]
                outputs = equation.primitive.bind(*arrays, **equation.params)
                results.append(outputs if equation.primitive.multiple_results else [outputs])
        return results

    return [
        _Variable(kind, lambda index=index: [outputs[index] for outputs in compute_results()])
        for index in range(len(equation.outvars))
    ]
