"""Jaxprs of user functions that run inside compiled kernels, such as densities and dictionary elements."""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from fnm_jax.inputs.fingerprint import compute_fingerprint
from fnm_jax.runtime.arrays import Array, is_traced, is_under_jit
from fnm_jax.runtime.compiled import (
    get_working_dtype,
    jit_arrays,
    jit_with_full_precision,
    with_full_precision,
)
from fnm_jax.runtime.jaxpr import Literal, Var, close_jaxpr, eval_jaxpr, get_open_jaxpr, jaxpr_as_fun

UNTRACEABLE = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)
# What tracing a whole problem may raise, since users' code and validation expect concrete values.
PROBLEM_TRACING_ERRORS = (*UNTRACEABLE, TypeError, ValueError, IndexError)
# The assumed number of simultaneous copies of each array, in memory estimates.
WORKING_COPY_COUNT = 3
# Custom derivative rules of densities and dictionary elements are compared to this depth of nesting.
MAX_RULE_DEPTH = 4


class Program:
    """A traced function that is hashed by its jaxpr, so that equal computations share compiled code.

    JAX hashes a function by identity, and would keep using stale values of the variables that it reads.
    Custom derivative rules enter the hash up to `derivative_order`.
    """

    def __init__(self, program: Any, derivative_order: int = 0) -> None:
        self.evaluate = jaxpr_as_fun(program)
        self._fingerprint = (
            object() if is_traced(program.consts) else compute_fingerprint(program, derivative_order)
        )
        self._hash = hash(self._fingerprint)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._fingerprint == other._fingerprint


class ScalarProgram(Program):
    """A `Program` with one scalar output."""

    def __call__(self, *inputs: Array) -> Array:
        return self.evaluate(*inputs)[0].reshape(())


def convert_closure[Result](function: Callable[[], Result]) -> tuple[Callable[..., Result], list[Array]]:
    """Make the tracers that `function` closes over explicit arguments.

    Returns:
        A function of those tracers that gives the result of `function()`, and the list of the tracers.
    """
    program, structure, concrete_outputs = _trace_partially(function)
    constants = program.consts
    evaluate = functools.partial(_interpret_jaxpr, get_open_jaxpr(program))
    if not is_under_jit():
        # Outside `jax.jit`, the interpreter would compile each operation separately.
        generic_program, constants = hoist_constants(program)
        evaluate = functools.partial(_evaluate_compiled, Program(generic_program, derivative_order=1))
    tracers = [constant for constant in constants if is_traced(constant)]
    concrete_constants = [None if is_traced(constant) else constant for constant in constants]

    def evaluate_converted(*inputs: Array) -> Result:
        remaining = iter(inputs)
        outputs = evaluate(*(next(remaining) if value is None else value for value in concrete_constants))
        return eqx.combine(jax.tree.unflatten(structure, outputs), concrete_outputs)

    return evaluate_converted, tracers


class MemberKernel(eqx.Module):
    """A function of one batch member, traced once, that maps over a leading axis of members.

    Its compiled code is keyed by what it computes, so new lambdas and new constants compile nothing.

    Attributes:
        constants: what the function reads, or computes without its arguments. That is computed only once.
        concrete_outputs: the leaves of its result that were not traced. They get no axis of members.
        structure: that of the other leaves.
    """

    program: Program = eqx.field(static=True)
    constants: list[Array]
    concrete_outputs: Any
    structure: Any = eqx.field(static=True)

    @staticmethod
    def trace(function: Callable[..., Any], *examples: Any) -> "MemberKernel":
        """Trace `function` on arguments that are shaped like `examples`."""
        program, structure, concrete_outputs = _trace_partially(function, *examples)
        generic_program, constants = hoist_constants(program)
        prelude, remainder = _split_program(get_open_jaxpr(generic_program), len(constants))
        with jax.core.eval_context():
            constants = _evaluate_prelude(Program(prelude), constants)
        return MemberKernel(Program(remainder, derivative_order=1), constants, concrete_outputs, structure)

    def __call__(self, *inputs: Any) -> Any:
        """Return the stacked results, as NumPy arrays unless they are traced."""
        outputs = map_program(self.program, self.constants, jax.tree.leaves(inputs))
        outputs = outputs if is_traced(outputs) else jax.device_get(outputs)
        return eqx.combine(jax.tree.unflatten(self.structure, outputs), self.concrete_outputs)


def _trace_partially(function: Callable[..., Any], *examples: Any) -> tuple[Any, Any, Any]:
    """Return the jaxpr and the structure of the traced leaves of the result, and then its other leaves."""
    concrete_outputs = []

    def compute_traced_outputs(*inputs: Any) -> Any:
        traced, concrete = eqx.partition(function(*inputs), is_traced)
        concrete_outputs.append(concrete)
        return traced

    program, shapes = jax.make_jaxpr(with_full_precision(compute_traced_outputs), return_shape=True)(
        *examples
    )
    return program, jax.tree.structure(shapes), concrete_outputs[0]


def _split_program(jaxpr: Any, constant_count: int) -> tuple[Any, Any]:
    """Split off the equations that read only the leading inputs. Their results feed the others."""
    constant_inputs, other_inputs = jaxpr.invars[:constant_count], jaxpr.invars[constant_count:]
    known, early, late = set(constant_inputs), [], []
    for equation in jaxpr.eqns:
        if not equation.effects and all(atom in known for atom in equation.invars if isinstance(atom, Var)):
            known.update(equation.outvars)
            early.append(equation)
        else:
            late.append(equation)
    reads = [*(atom for equation in late for atom in equation.invars), *jaxpr.outvars]
    shared = [*dict.fromkeys(atom for atom in reads if isinstance(atom, Var) and atom in known)]
    prelude = jaxpr.replace(invars=constant_inputs, outvars=shared, eqns=early, effects=frozenset())
    return close_jaxpr(prelude), close_jaxpr(jaxpr.replace(invars=[*shared, *other_inputs], eqns=late))


@jit_arrays(static_argnames="program")
def _evaluate_prelude(program: Program, constants: list[Array]) -> list[Array]:
    return program.evaluate(*constants)


@jit_arrays(static_argnames="program")
def map_program(program: Program, constants: list[Array], inputs: list[Array]) -> list[Array]:
    """Run `program` on `constants` followed by each row of `inputs`."""
    return jax.vmap(functools.partial(program.evaluate, *constants))(*inputs)


def run_staged[Result](function: Callable[[], Result]) -> Result:
    """Trace `function()` to a jaxpr, and evaluate that as one computation."""
    converted, tracers = convert_closure(function)
    return converted(*tracers)


def estimate_memory(function: Callable[[], Any]) -> int:
    """Estimate the peak size in bytes of the arrays that `function` computes from traced values."""
    program = jax.make_jaxpr(lambda: eqx.filter(function(), is_traced))()
    dependents = set(itertools.compress(get_open_jaxpr(program).constvars, map(is_traced, program.consts)))

    def is_dependent(atom: Any) -> bool:
        return isinstance(atom, Var) and atom in dependents

    def list_byte_counts(atoms: Iterable[Any]) -> list[int]:
        return [atom.aval.size * atom.aval.dtype.itemsize for atom in atoms if is_dependent(atom)]

    for equation in get_open_jaxpr(program).eqns:
        if any(map(is_dependent, equation.invars)):
            dependents.update(equation.outvars)
    output_bytes = sum(list_byte_counts(get_open_jaxpr(program).outvars))
    largest_array_bytes = max(list_byte_counts(dependents), default=0)
    return WORKING_COPY_COUNT * (output_bytes + largest_array_bytes)


def _interpret_jaxpr(jaxpr: Any, *constants: Array) -> list[Array]:
    return eval_jaxpr(jaxpr, constants)


@jit_with_full_precision
def _evaluate_compiled(program: Program, *inputs: Array) -> list[Array]:
    return program.evaluate(*inputs)


def _is_float_literal(atom: Any) -> bool:
    return type(atom) is Literal and np.asarray(atom.val).dtype.kind == "f"


def hoist_constants(program: Any) -> tuple[Any, list[Any]]:
    """Turn the constants and float literals of a closed jaxpr into its leading inputs.

    Returns:
        The new closed jaxpr, whose fingerprint does not depend on those values, and the values.
    """
    inputs = list(get_open_jaxpr(program).constvars)
    values = list(program.consts)

    def hoist_literal(atom: Any) -> Any:
        if not _is_float_literal(atom):
            return atom
        inputs.append(Var(atom.aval))
        values.append(np.asarray(atom.val, atom.aval.dtype))
        return inputs[-1]

    equations = [
        equation.replace(invars=list(map(hoist_literal, equation.invars)))
        for equation in get_open_jaxpr(program).eqns
    ]
    jaxpr = get_open_jaxpr(program).replace(
        constvars=[], invars=[*inputs, *get_open_jaxpr(program).invars], eqns=equations
    )
    return close_jaxpr(jaxpr), values


def trace_scalar_function(
    name: str, function: Callable[..., Any], signature: str, *shapes: tuple[int, ...]
) -> ScalarProgram:
    """Return the result of `trace_scalar_jaxpr` as a program."""
    return ScalarProgram(trace_scalar_jaxpr(name, function, signature, *shapes), MAX_RULE_DEPTH)


def trace_scalar_jaxpr(
    name: str, function: Callable[..., Any], signature: str, *shapes: tuple[int, ...]
) -> Any:
    """Return the closed jaxpr of `function`, which must return one real number.

    Args:
        name: the argument that `function` came from, for error messages.
        function: a function written with jax.numpy.
        signature: its expected parameters, such as "(x, u)", for error messages.
        shapes: the shape of each of its inputs.
    """
    try:
        # The new lambda keeps JAX from reusing an earlier trace.
        program = jax.make_jaxpr(with_full_precision(lambda *inputs: jnp.asarray(function(*inputs)) * 1.0))(
            *(np.zeros(shape, get_working_dtype()) for shape in shapes)
        )
    except UNTRACEABLE as error:
        raise TypeError(
            f"`{name}` must be written with jax.numpy, with `jnp.where` in place of `if`."
        ) from error
    except (TypeError, ValueError, IndexError) as error:
        shape_list = ", ".join(map(str, shapes))
        raise TypeError(
            f"`{name}` must take {signature}, of shapes {shape_list}, but failed: {error}"
        ) from error
    (result,) = program.out_avals
    if result.size != 1 or result.dtype.kind != "f":
        raise ValueError(f"`{name}` must give one real number, not {result.dtype} of shape {result.shape}.")
    return program
