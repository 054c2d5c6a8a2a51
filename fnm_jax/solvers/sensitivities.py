"""Derivatives of an eager solve under `jax.grad`, with respect to the traced values that its data reads.

The solve runs on the concrete values. Its outputs are then differentiated by central differences of a cheap
function that keeps the solve's neurons, points and steps.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from fnm_jax.domains.traced import TracedDomain
from fnm_jax.inputs.moving_jumps import guard_moving_jumps
from fnm_jax.inputs.programs import UNTRACEABLE
from fnm_jax.problems.problem import Problem
from fnm_jax.problems.systems.residuals import list_residual_shapes
from fnm_jax.runtime.arrays import Array, is_traced
from fnm_jax.runtime.compiled import get_machine_epsilon, get_working_dtype
from fnm_jax.runtime.jaxpr import eval_context, eval_jaxpr, get_open_jaxpr
from fnm_jax.solvers.traced.partitioning import get_field_name, is_data_function

type Shapes = list[tuple[int, ...]]


@dataclasses.dataclass(frozen=True)
class _TracedLeaf:
    """A leaf of the data as a program of the time, and of its own arguments if it is a function."""

    program: Any
    is_function: bool
    traced_domain: TracedDomain | None = None

    def bind(self, values: dict[int, np.ndarray], t: float) -> Any:
        """Return the concrete leaf, with `values` in place of the tracers whose ids are their keys."""
        constants = [values.get(id(constant), constant) for constant in self.program.consts]
        time = np.asarray(t, get_working_dtype())
        evaluate = lambda *inputs: eval_jaxpr(get_open_jaxpr(self.program), constants, time, *inputs)[0]
        if self.is_function:
            return lambda *inputs: evaluate(*(jnp.asarray(each, float) for each in inputs))
        value = np.asarray(evaluate(), float)
        return value if self.traced_domain is None else self.traced_domain.reference.with_bounds(*value)


class TracedData:
    """The pytree `build(t)`, whose leaves are data, as a function of the tracers that those read.

    Attributes:
        tracers: those tracers. They are the parameters.
        has_traced_domain: whether a parameter moves a domain.
    """

    def __init__(self, build: Callable[[Any], Any], t: float, problem: Problem) -> None:
        """Find the tracers in `build(t)`, which contains `problem`. If any is found, `t` gets traced too."""
        self._build = build
        self._leaves = dict[int, _TracedLeaf]()
        pairs = jax.tree.leaves_with_path(build(t), is_leaf=is_data_function)
        self.has_traced_domain = isinstance(problem.domain, TracedDomain)
        for index, (path, leaf) in enumerate(pairs):
            name = get_field_name(path)
            shapes = list_argument_shapes(name, problem, is_interior=len(path) == 2) if callable(leaf) else []
            if _reads_tracers(name, leaf, shapes):
                domain = leaf if isinstance(leaf, TracedDomain) else None
                self._leaves[index] = _TracedLeaf(
                    self._trace_leaf(name, index, shapes), callable(leaf), domain
                )
        constants = (constant for leaf in self._leaves.values() for constant in leaf.program.consts)
        self.tracers = [*{id(constant): constant for constant in constants if is_traced(constant)}.values()]

    def bind(self, values: list[np.ndarray], t: float) -> Any:
        """Return `build(t)` with the concrete `values` in place of `tracers`."""
        leaves, structure = jax.tree.flatten(self._build(t), is_leaf=is_data_function)
        values_by_id = dict(zip(map(id, self.tracers), values, strict=True))
        for index, leaf in self._leaves.items():
            leaves[index] = leaf.bind(values_by_id, t)
        return jax.tree.unflatten(structure, leaves)

    def _trace_leaf(self, name: str, index: int, shapes: Shapes) -> Any:
        def evaluate_leaf(t: Any, *inputs: Any) -> Array:
            leaf = jax.tree.leaves(self._build(t), is_leaf=is_data_function)[index]
            if isinstance(leaf, TracedDomain):
                return jnp.stack([leaf.lower, leaf.upper])
            return jnp.asarray(leaf(*inputs) if callable(leaf) else leaf)

        try:
            return jax.make_jaxpr(evaluate_leaf)(*_build_zeros([(), *shapes]))
        except UNTRACEABLE as error:
            raise TypeError(f"`{name}` is differentiated, so its dependence on t needs jax.numpy.") from error


def solve_differentiably[Output](
    function_name: str,
    data: TracedData,
    solve: Callable[[list[np.ndarray]], tuple[Output, np.ndarray]],
    differentiate: Callable[[Output, list[np.ndarray], list[np.ndarray], float], np.ndarray],
    max_parameters: int,
) -> tuple[Output, Array]:
    """Solve for the concrete values of the tracers of `data`, and attach a derivative to an array.

    Args:
        function_name: the entry point, for error messages.
        data: the traced data.
        solve: takes values of the tracers. Returns any output, and the array.
        differentiate: takes that output, two values of the tracers that differ in one number, and the
            difference of that number. Returns the difference quotient of the array.
        max_parameters: the largest count of traced numbers.

    Returns:
        The output of `solve`, and its array as a tracer.
    """
    parameter_count = sum(map(np.size, data.tracers))
    if parameter_count > max_parameters:
        raise ValueError(
            f"`{function_name}` differentiates up to {max_parameters} numbers, not {parameter_count}."
        )
    outputs = list[Output]()

    def solve_concretely(parameters: list[Any]) -> Any:
        if is_traced(parameters):
            raise TypeError(
                f"`{function_name}` needs concrete data. It supports first derivatives by `jax.grad`, `jvp`, "
                "`jacfwd` and `jacrev`, but no data that `jit` or `vmap` traces, and no second derivative."
            )
        with eval_context():
            output, array = solve([*map(np.asarray, parameters)])
        outputs.append(output)
        return array.astype(get_working_dtype())

    def compute_jvp(primals: tuple[list[Any]], tangents: tuple[list[Any]]) -> tuple[Array, Array]:
        array = solve_concretely(*primals)
        with eval_context():
            flat, unravel = ravel_pytree(primals[0])
            flat, columns = np.asarray(flat), []
            for index, value in enumerate(flat):
                step = np.eye(1, len(flat), index)[0] * get_machine_epsilon() ** 0.3 * (abs(value) or 1)
                upper, lower = ((flat + sign * step).astype(flat.dtype) for sign in (1, -1))
                pair = ([*map(np.asarray, unravel(each))] for each in (upper, lower))
                columns.append(differentiate(outputs[-1], *pair, float(upper[index] - lower[index])))
        jacobian = np.asarray(columns, array.dtype)
        direction = jnp.concatenate([jnp.ravel(tangent) for tangent in tangents[0]])
        return jnp.asarray(array), jnp.tensordot(direction, jacobian, 1, precision="highest")

    solve_with_rule = jax.custom_jvp(solve_concretely)
    solve_with_rule.defjvp(compute_jvp)
    array = solve_with_rule(data.tracers)
    return outputs[-1], array


def list_argument_shapes(name: str, problem: Problem, *, is_interior: bool) -> Shapes:
    d = problem.domain.dimension
    if name == "residual":
        return list_residual_shapes(problem, is_interior=is_interior)
    if name != "density":
        return [(d,)]
    return [(d,), *((d,) * order for order in range(1 + is_interior * problem.half_order))]


def _build_zeros(shapes: Shapes) -> list[np.ndarray]:
    return [np.zeros(shape, get_working_dtype()) for shape in shapes]


def _reads_tracers(name: str, leaf: Any, shapes: Shapes) -> bool:
    """Return whether `leaf` depends on a tracer. It raises a ValueError if that moves a discontinuity."""
    if not callable(leaf):
        return isinstance(leaf, TracedDomain) or is_traced(leaf)
    try:
        program = jax.make_jaxpr(lambda *inputs: jnp.asarray(leaf(*inputs)))(*_build_zeros(shapes))
    except (*UNTRACEABLE, TypeError, ValueError):
        return False  # sampling it gives the specific error, if there is one
    if is_traced(program.consts):
        guard_moving_jumps("source" if name == "sources" else name, leaf, *shapes)
    return is_traced(program.consts)
