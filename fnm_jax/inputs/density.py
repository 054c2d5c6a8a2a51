"""A traced energy density whose numbers are data, so that new ones compile nothing."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np

from fnm_jax.inputs.programs import MAX_RULE_DEPTH, ScalarProgram, hoist_constants, trace_scalar_jaxpr
from fnm_jax.runtime.arrays import Array, is_traced
from fnm_jax.runtime.compiled import get_working_dtype
from fnm_jax.runtime.jaxpr import jaxpr_as_fun

# A form stores each scalar once for each point. Any further ones stay in the program.
MAX_SCALAR_COUNT = 16


class Density(eqx.Module):
    """A real function of one point. `program` takes the array `scalars` before the function's own inputs."""

    program: ScalarProgram = eqx.field(static=True)
    scalars: Array

    @staticmethod
    def trace(function: Callable[..., Any], signature: str, *shapes: tuple[int, ...]) -> "Density":
        """Trace the argument `density`. For the parameters, see `trace_scalar_jaxpr`."""
        dtype = get_working_dtype()
        generic_program, constants = hoist_constants(
            trace_scalar_jaxpr("density", function, signature, *shapes)
        )
        is_scalar = lambda value: not is_traced(value) and value.shape == () and value.dtype == dtype
        indices = [index for index, value in enumerate(constants) if is_scalar(value)][:MAX_SCALAR_COUNT]

        def evaluate(scalars: Array, *inputs: Array) -> Array:
            replaced = dict(enumerate(constants)) | dict(zip(indices, scalars, strict=True))
            return jaxpr_as_fun(generic_program)(*replaced.values(), *inputs)[0]

        scalars = np.array([constants[index] for index in indices], dtype)
        program = jax.make_jaxpr(evaluate)(scalars, *(np.zeros(shape, dtype) for shape in shapes))
        return Density(ScalarProgram(program, MAX_RULE_DEPTH), scalars)

    def __call__(self, *inputs: Array) -> Array:
        return self.program(self.scalars, *inputs)
