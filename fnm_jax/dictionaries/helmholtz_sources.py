"""Real fundamental solutions of the Helmholtz equation in two and three dimensions."""

import functools
import math

import jax.numpy as jnp
import numpy as np

from fnm_jax.dictionaries.cosine import cos
from fnm_jax.dictionaries.fundamental_solutions import FundamentalSolutions
from fnm_jax.dictionaries.profiles import compute_radial_partials
from fnm_jax.runtime.arrays import Array

# Y₀(z) is a power series up to this value of z², and a slowly modulated wave above it.
SERIES_LIMIT = 64.0
SERIES_TERM_COUNT = 24
MODULATION_DEGREE = 10


class HelmholtzSources(FundamentalSolutions):
    """The elements π Y₀(k√t) in 2D and cos(k√t) / √t in 3D, for t = |y − c|² + ε².

    The parameters are (c, ε, k). Each has the singularity of the Laplacian's fundamental solution.
    """

    def _compute_mapped_partials(
        self, parameters: Array, mapped: Array, order: int, laplacians: int
    ) -> list[Array]:
        d = len(mapped)
        softening, wavenumber = parameters[:, d, None], parameters[:, d + 1, None]

        def profile(squared: Array) -> Array:
            squared = squared + softening**2
            if d == 2:
                return evaluate_bessel_y0(wavenumber**2 * squared)
            return cos(wavenumber * jnp.sqrt(squared)) / jnp.sqrt(squared)

        return compute_radial_partials(profile, self._compute_offsets(parameters, mapped), order, laplacians)


def evaluate_bessel_y0(square: Array) -> Array:
    """Return π Y₀(z) for `square` = z² > 0."""
    bessel_j0, remainder, amplitude, quadrature = _compute_coefficients()
    evaluate = lambda coefficients, x: functools.reduce(
        lambda total, term: total * x + term, coefficients[::-1]
    )
    is_near = square < SERIES_LIMIT
    near, far = jnp.where(is_near, square, 1.0), jnp.where(is_near, SERIES_LIMIT, square)
    series = evaluate(bessel_j0, near / SERIES_LIMIT) * jnp.log(near) + evaluate(
        remainder, near / SERIES_LIMIT
    )
    z, inverse = jnp.sqrt(far), SERIES_LIMIT / far
    wave = evaluate(amplitude, inverse) * cos(z - 0.75 * math.pi)
    wave += evaluate(quadrature, inverse) / z * cos(z - 0.25 * math.pi)
    return jnp.where(is_near, series, wave * jnp.sqrt(2 * math.pi / z))


@functools.cache
def _compute_coefficients() -> tuple[list[float], ...]:
    """Return the series of J₀ and of π Y₀ − J₀ log z², and fits of Hankel's P and zQ in the inverse square."""
    from scipy.special import hankel1e  # slow to import, and not always needed

    powers = range(SERIES_TERM_COUNT)
    bessel_j0 = np.array([(-SERIES_LIMIT / 4) ** m / math.factorial(m) ** 2 for m in powers])
    harmonic_numbers = np.array([sum(1 / n for n in range(1, m + 1)) for m in powers])
    remainder = 2 * (np.euler_gamma - math.log(2) - harmonic_numbers) * bessel_j0
    inverses = (1 + np.polynomial.chebyshev.chebpts1(64)) / 2
    z = np.sqrt(SERIES_LIMIT / inverses)
    modulation = hankel1e(0, z) * np.sqrt(np.pi * z / 2) * np.exp(0.25j * np.pi)
    amplitude = np.polynomial.polynomial.polyfit(inverses, modulation.real, MODULATION_DEGREE)
    quadrature = np.polynomial.polynomial.polyfit(inverses, modulation.imag * z, MODULATION_DEGREE, w=1 / z)
    return tuple(array.tolist() for array in (bessel_j0, remainder, amplitude, quadrature))
