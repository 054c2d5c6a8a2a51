"""The parts of `jax.core` and `jax.extend` that the library uses. They change between JAX releases."""

from typing import Any

import jax.core
import jax.extend

Tracer = jax.core.Tracer
eval_context = jax.core.eval_context
eval_jaxpr = jax.core.eval_jaxpr
ClosedJaxpr = jax.extend.core.ClosedJaxpr
Jaxpr = jax.extend.core.Jaxpr
JaxprEqn = jax.extend.core.JaxprEqn
Literal = jax.extend.core.Literal
Var = jax.extend.core.Var
get_opaque_trace_state = jax.extend.core.get_opaque_trace_state
jaxpr_as_fun = jax.extend.core.jaxpr_as_fun
jaxprs_in_params = jax.extend.core.jaxprs_in_params


def get_open_jaxpr(program: Any) -> Any:
    """Return the jaxpr of a closed jaxpr, also in releases of JAX that have one class for both."""
    return getattr(program, "jaxpr", program)


def close_jaxpr(jaxpr: Any) -> Any:
    """Return a jaxpr that has no constants as a closed jaxpr."""
    return jaxpr if isinstance(jaxpr, ClosedJaxpr) else ClosedJaxpr(jaxpr, [])


def count_live_executables() -> int:
    """Return the number of compiled executables that the default backend holds."""
    return len(jax.extend.backend.get_backend().live_executables())
