"""The second and third derivatives of the spheroidal harmonics Qₙ(ξ) Pₙ(η), by the explicit chain rule.

Nested automatic differentiation of the Legendre recurrence is far slower to compile and to run.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.polynomial import legendre, polynomial

from fnm_jax import jets
from fnm_jax.runtime.arrays import Array

# (2r)ᵏ ∂ᵏ/∂(r²)ᵏ = Σⱼ entry [k][j] · r^(j − k) ∂ʲ/∂rʲ.
SQUARE_CHAIN_FACTORS = ({0: 1}, {1: 1}, {1: -1, 2: 1}, {1: 3, 2: -3, 3: 1})
MAX_ORDER = len(SQUARE_CHAIN_FACTORS) - 1


def compute_spheroidal_partials(
    offsets: Sequence[Sequence[Array]], length: Array, degrees: Array, max_degree: int, order: int
) -> list[Array]:
    """Return the distinct partials of `order` 2 or 3, each of shape (neurons, points).

    Args:
        offsets: for each of the two foci, the three coordinates of the points relative to it.
        length: the distance between the foci, of shape (neurons, 1).
        degrees: n, of shape (neurons, 1).
        max_degree: the bound on n.
        order: the order of the partials.
    """
    radii = [jnp.sqrt(sum(entry**2 for entry in offset)) for offset in offsets]
    second_kind = _differentiate_second_kind((radii[0] + radii[1]) / length, degrees, max_degree)
    first_kind = _differentiate_first_kind((radii[0] - radii[1]) / length, degrees, max_degree)
    inverses = [1 / radius for radius in radii]

    @functools.cache
    def differentiate_in_radii(first: int, second: int) -> Any:
        # This expands (∂ξ + ∂η)^first (∂ξ − ∂η)^second.
        factors = polynomial.polymul(polynomial.polypow([1, 1], first), polynomial.polypow([1, -1], second))
        total = first + second
        terms = (
            float(factor) * second_kind[total - k] * first_kind[k]
            for k, factor in enumerate(factors)
            if factor
        )
        return sum(terms) * (1 / length) ** total

    @functools.cache
    def differentiate_in_squares(first: int, second: int) -> Any:
        """Return the derivative in the two halved squared radii."""
        pairs = itertools.product(SQUARE_CHAIN_FACTORS[first].items(), SQUARE_CHAIN_FACTORS[second].items())
        return sum(
            a
            * b
            * inverses[0] ** (2 * first - i)
            * inverses[1] ** (2 * second - j)
            * differentiate_in_radii(i, j)
            for (i, a), (j, b) in pairs
        )

    def sum_over_foci(axes: Sequence[int], extra_count: int) -> Any:
        """Sum over the focus whose offset multiplies each of `axes`, and over `extra_count` more foci."""
        return sum(
            math.prod(
                (offsets[focus][axis] for focus, axis in zip(foci, axes, strict=False)),
                start=differentiate_in_squares(foci.count(0), foci.count(1)),
            )
            for foci in itertools.product(range(2), repeat=len(axes) + extra_count)
        )

    def compute_partial(axes: tuple[int, ...]) -> Any:
        repeats = ((i, j) for i, j in itertools.combinations(range(order), 2) if axes[i] == axes[j])
        remainders = ([axis for k, axis in enumerate(axes) if k not in pair] for pair in repeats)
        return sum((sum_over_foci(remainder, 1) for remainder in remainders), sum_over_foci(axes, 0))

    return [compute_partial(axes) for axes in jets.list_partials(3, order)]


def _differentiate_second_kind(z: Array, degrees: Array, max_degree: int) -> list[Array]:
    """Return Qₙ and its first three derivatives, the last two from Legendre's equation."""
    value = jnp.log((z + 1) / (z - 1)) / 2
    previous, current, slope = value, z * value - 1, -jnp.ones_like(z)
    for n in range(1, max_degree + 1):
        value = jnp.where(degrees == n, current, value)
        slope = jnp.where(degrees == n, n * (z * current - previous), slope)
        previous, current = current, ((2 * n + 1) * z * current - n * previous) * (1 / (n + 1))
    inverse, eigenvalue = 1 / ((z - 1) * (z + 1)), degrees * (degrees + 1)
    first = slope * inverse
    second = (eigenvalue * value - 2 * z * first) * inverse
    return [value, first, second, ((eigenvalue - 2) * first - 4 * z * second) * inverse]


def _differentiate_first_kind(z: Array, degrees: Array, max_degree: int) -> list[Array]:
    """Return Pₙ and its first three derivatives, by Horner's rule."""
    table = np.array(
        [np.pad(legendre.leg2poly(np.eye(n + 1)[n]), (0, max_degree - n)) for n in range(max_degree + 1)]
    )
    derivatives = []
    for order in range(MAX_ORDER + 1):
        coefficients = jnp.asarray(polynomial.polyder(table, order, axis=1))[degrees[:, 0].astype(int)]
        derivatives.append(
            functools.reduce(lambda total, term: total * z + term[:, None], coefficients.T[::-1], 0 * z)
        )
    return derivatives
