"""A polynomial implementation of the cosine that XLA vectorizes.

On a CPU, `jnp.cos` calls the C library for each element, and would dominate the time of a solve.
"""

import functools
import math

import jax
import jax.numpy as jnp

from fnm_jax.runtime.arrays import Array

# Cody–Waite splitting of π: PI_HEAD has so few bits that its multiples are exact, also in float32.
PI_HEAD = 3.140625
PI_TAIL = 9.67653589793238462643e-4
# Taylor coefficients of the sine from degree 3 on, accurate to rounding error on [−π/2, π/2].
SINE_COEFFICIENTS = tuple((-1) ** j / math.factorial(2 * j + 1) for j in range(1, 11))


def cos(z: Array) -> Array:
    return _compute_shifted_sine(1, z)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _compute_shifted_sine(quarter_turns: int, z: Array) -> Array:
    """Return sin(z + quarter_turns · π/2)."""
    half_turns = jnp.round(z * (1 / math.pi) + quarter_turns / 2)
    pi_multiple = half_turns - quarter_turns / 2
    remainder = z - pi_multiple * PI_HEAD - pi_multiple * PI_TAIL
    square = remainder * remainder
    tail = functools.reduce(
        lambda total, term: (total + term) * square, reversed(SINE_COEFFICIENTS), jnp.zeros(())
    )
    return (remainder + remainder * tail) * (1 - 2 * half_turns + 4 * jnp.floor(half_turns / 2))


@_compute_shifted_sine.defjvp
def _compute_shifted_sine_jvp(
    quarter_turns: int, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    """Differentiate by a phase shift. Differentiating the series would lose accuracy at each order."""
    return _compute_shifted_sine(quarter_turns, *primals), _compute_shifted_sine(
        quarter_turns + 1, *primals
    ) * tangents[0]
