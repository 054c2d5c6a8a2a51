"""Structural fingerprints of jaxprs: hashable values that are equal for equal computations."""

import hashlib
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnm_jax.runtime.arrays import is_traced
from fnm_jax.runtime.compiled import with_full_precision
from fnm_jax.runtime.jaxpr import (
    ClosedJaxpr,
    Jaxpr,
    JaxprEqn,
    Literal,
    Var,
    eval_jaxpr,
    get_open_jaxpr,
    jaxprs_in_params,
)

# The derivative rules of these primitives are new Python objects in every trace, so they are compared by
# their jaxprs.
CUSTOM_DERIVATIVE_PRIMITIVES = ("custom_jvp_call", "custom_vjp_call")


def compute_fingerprint(value: Any, derivative_order: int = 0) -> Hashable:
    """Compute the fingerprint of a jaxpr, or of a parameter of one of its equations.

    Equal fingerprints imply equal values, and equal derivatives up to `derivative_order`. The order is
    bounded because a custom derivative rule usually calls its function, whose rule does so again.
    """
    if isinstance(value, ClosedJaxpr):
        return _fingerprint_jaxpr(get_open_jaxpr(value), derivative_order), compute_fingerprint(value.consts)
    if isinstance(value, Jaxpr):
        return _fingerprint_jaxpr(value, derivative_order)
    if isinstance(value, tuple | list):
        return tuple(compute_fingerprint(entry, derivative_order) for entry in value)
    if is_traced(value):
        return object()  # its value is unknown, so it equals no other
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return value.dtype, compute_fingerprint(jax.random.key_data(value))
    if hasattr(value, "__array__") and not isinstance(value, type):
        array = np.asarray(value)
        return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
    return value


def _fingerprint_jaxpr(jaxpr: Jaxpr, derivative_order: int) -> Hashable:
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    intermediates = [variable for equation in jaxpr.eqns for variable in equation.outvars]
    indices = {variable: index for index, variable in enumerate([*inputs, *intermediates])}

    def identify_atoms(atoms: Sequence[Any]) -> Hashable:
        return tuple(
            (atom.aval, np.asarray(atom.val).tobytes()) if isinstance(atom, Literal) else indices[atom]
            for atom in atoms
        )

    equations = tuple(
        (
            equation.primitive,
            identify_atoms(equation.invars),
            _fingerprint_parameters(equation, derivative_order),
        )
        for equation in jaxpr.eqns
    )
    return tuple(variable.aval for variable in inputs), equations, identify_atoms(jaxpr.outvars)


def _fingerprint_parameters(equation: JaxprEqn, derivative_order: int) -> Hashable:
    parameters = equation.params
    if equation.primitive.name not in CUSTOM_DERIVATIVE_PRIMITIVES:
        return tuple(
            (name, compute_fingerprint(value, derivative_order)) for name, value in parameters.items()
        )
    primal = compute_fingerprint(parameters["call_jaxpr"])
    if not derivative_order:
        return primal
    try:
        rule = _trace_derivative_rule(equation)
    except Exception as error:  # a rule may raise, and must do so only if the derivative is taken
        return primal, str(get_open_jaxpr(parameters["call_jaxpr"]).debug_info), type(error), str(error)
    return primal, compute_fingerprint(rule, derivative_order - 1)


@with_full_precision
def _trace_derivative_rule(equation: Any) -> Any:
    """Trace the rule of a custom derivative call, with respect to all of the function's arguments."""
    constant_count = equation.params["num_consts"]
    if equation.primitive.name == "custom_jvp_call":
        has_zero_tangent = [False] * (len(equation.invars) - constant_count)
        return equation.params["jvp_jaxpr_fun"].call_wrapped(*has_zero_tangent)

    inputs = [Var(atom.aval) for atom in equation.invars]
    outputs = [Var(variable.aval) for variable in equation.outvars]
    call = get_open_jaxpr(equation.params["call_jaxpr"]).replace(
        constvars=[], invars=inputs, outvars=outputs, eqns=[equation.replace(invars=inputs, outvars=outputs)]
    )

    def apply_vjp(*values: Any) -> Any:
        def evaluate(*arguments: Any) -> list[Any]:
            results = eval_jaxpr(call, [], *values[:constant_count], *arguments)
            return [result for result in results if jnp.issubdtype(result.dtype, jnp.inexact)]

        results, pullback = jax.vjp(evaluate, *values[constant_count:])
        return results, pullback(results)

    shapes = [jax.ShapeDtypeStruct(atom.aval.shape, atom.aval.dtype) for atom in equation.invars]
    return jax.make_jaxpr(apply_vjp)(*shapes)


def has_custom_derivatives(jaxpr: Jaxpr) -> bool:
    """Return whether `jaxpr` calls a `custom_jvp` or `custom_vjp` function at any depth."""
    return any(
        equation.primitive.name in CUSTOM_DERIVATIVE_PRIMITIVES
        or any(map(has_custom_derivatives, jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )
