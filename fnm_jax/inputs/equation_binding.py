"""Evaluation by JAX itself of one jaxpr equation that has no interval rule."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from fnm_jax.inputs.interval_rules import Bounds
from fnm_jax.inputs.programs import Program, map_program
from fnm_jax.runtime.arrays import is_traced, xp
from fnm_jax.runtime.jaxpr import eval_context

# A primitive without a rule is compiled for this many boxes times a power of 4.
MIN_PADDED_BOX_COUNT = 1024


def convert_to_float(array: Any) -> Any:
    """Return `array` as floats, unless it is complex."""
    return array if array.dtype.kind == "c" else array.astype(float)


def _bind_equation(equation: Any, arrays: Sequence[Any]) -> list[Any]:
    """Run one equation in JAX, on `arrays` converted to the types of its operands."""
    operands = [array.astype(atom.aval.dtype) for array, atom in zip(arrays, equation.invars, strict=True)]
    outputs = equation.primitive.bind(*operands, **equation.primitive.get_bind_params(equation.params))
    return outputs if equation.primitive.multiple_results else [outputs]


def bind_constants(equation: Any, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Run one equation whose operands do not depend on the point."""
    with contextlib.nullcontext() if is_traced(arrays) else eval_context():
        return _bind_equation(equation, arrays)


def bind_on_boxes(equation: Any, inputs: list[Bounds], end: int) -> list[np.ndarray]:
    """Run one equation on the lower (0) or upper (1) `end` of `inputs`, for each box."""
    order = sorted(range(len(inputs)), key=lambda index: inputs[index].sharpness is not None)
    arrays = [xp.moveaxis(inputs[index].upper if end else inputs[index].lower, -1, 0) for index in order]
    constant_count = sum(x.sharpness is None for x in inputs)
    box_count = padded_count = max(map(len, arrays))
    if not is_traced(arrays):
        padded_count = MIN_PADDED_BOX_COUNT * 4 ** max(
            0, math.ceil(math.log(box_count / MIN_PADDED_BOX_COUNT, 4))
        )
    constants = [array[0] for array in arrays[:constant_count]]
    rows = [array[np.arange(padded_count) % len(array)] for array in arrays[constant_count:]]
    with contextlib.nullcontext() if is_traced(arrays) else eval_context():
        bind = lambda *values: _bind_equation(equation, [values[order.index(i)] for i in range(len(order))])
        program = jax.make_jaxpr(bind)(*constants, *(row[0] for row in rows))
        outputs = map_program(Program(program), constants, rows)
    return [convert_to_float(xp.moveaxis(xp.asarray(output)[:box_count], 0, -1)) for output in outputs]
