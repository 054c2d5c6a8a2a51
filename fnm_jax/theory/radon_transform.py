"""The filtered Radon transform, computed by the Fourier slice theorem.

With F(ξ) = ∫f(y) e^(−iξ·y) dy, f(y) is the integral of φ(ω, ω·y) over half the sphere, where
φ(ω, t) = 2 (2π)^−d Re ∫ τ^(d−1) F(τω) e^(iτt) dτ, for τ from 0 to ∞. The lecture's formula omits the
powers of 2π, and the factor ½ that an integral over the whole sphere requires.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.polynomial import legendre

from fnm_jax.domains.domain import Domain
from fnm_jax.theory.spectrum import build_resolving_grid, compute_magnitudes

# The fraction of ∫|ω|^(k+1) |f̂| above the bandwidth, and of max|f| below which f counts as zero.
TRUNCATION_FRACTION = 1e-4
# These are added to the quadrature sizes that the bandwidth requires.
EXTRA_ANGULAR_DEGREE = 12
EXTRA_RADIAL_NODES = 12
# The limit on the number of wave vectors times the number of grid points.
MAX_TRANSFORM_OPERATIONS = 2**36
WAVE_VECTORS_PER_BATCH = 512


def compute_ridge_profiles(
    f: Callable[..., Any], domain: Domain, k: int, knots: np.ndarray, max_directions: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Compute the profiles φ(ω, t) and their derivatives in t.

    Args:
        f: a smooth function that decays away from `domain`.
        domain: a 2D or 3D region, which defines the normalized coordinates y.
        k: the highest derivative order.
        knots: the values of t, of shape (knots,).
        max_directions: the limit above which `ValueError` is raised.

    Returns:
        The directions, of shape (directions, d); their quadrature weights, of shape (directions,); and
        derivatives 0 to k of φ, of shape (k + 1, directions, knots).
    """
    d = domain.dimension
    grid = build_resolving_grid(f, domain, lambda frequencies: frequencies ** (k + 1))
    normalized_axes = [
        (axis - center) / scale
        for axis, center, scale in zip(grid.axes, domain.center, domain.scale, strict=True)
    ]
    grid = grid._replace(axes=normalized_axes)
    frequencies, amplitudes = grid.compute_spectrum()
    magnitudes = compute_magnitudes(frequencies)
    weights = amplitudes * magnitudes ** (k + 1)
    bandwidth = float(
        np.quantile(magnitudes, 1 - TRUNCATION_FRACTION, weights=weights, method="inverted_cdf")
    )
    in_support = np.abs(grid.values) >= TRUNCATION_FRACTION * np.abs(grid.values).max()
    max_distance = 1 + compute_magnitudes(list(np.ix_(*grid.axes)))[in_support].max()

    # This bounds the phase τω·(y − y′), and so its oscillation in τ and on the sphere.
    max_phase = bandwidth * max_distance
    angular_degree = math.ceil(max_phase / 2) + EXTRA_ANGULAR_DEGREE + 2 * k
    directions, direction_weights = _build_hemisphere_rule(d, angular_degree)
    gauss_points, gauss_weights = legendre.leggauss(math.ceil(max_phase / 4) + EXTRA_RADIAL_NODES)
    operation_count = len(directions) * len(gauss_points) * grid.values.size
    if len(directions) > max_directions or operation_count > MAX_TRANSFORM_OPERATIONS:
        raise ValueError(
            f"`f` requires {len(directions):,} directions, which exceeds the limit for this number of "
            "`knots` or for the size of its grid. Decrease `knots`, or use a smoother `f`."
        )
    taus = bandwidth * (gauss_points + 1) / 2
    tau_weights = bandwidth * gauss_weights / 2
    wave_vectors = (directions[:, None] * taus[:, None]).reshape(-1, d)
    batches = np.array_split(wave_vectors, -(-len(wave_vectors) // WAVE_VECTORS_PER_BATCH))
    transform = np.concatenate([_evaluate_transform(grid.axes, grid.values, batch) for batch in batches])
    filtered = transform.reshape(len(directions), -1) * tau_weights * taus ** (d - 1) * 2 / (2 * np.pi) ** d
    phases = np.exp(1j * np.outer(taus, knots))
    profiles = np.array([((filtered * (1j * taus) ** j) @ phases).real for j in range(k + 1)])
    return directions, direction_weights, profiles


def _build_hemisphere_rule(dimension: int, degree: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the points and weights of a rule on half the sphere, exact for even polynomials to `degree`."""
    angle_count = degree // 2 + 1 if dimension == 2 else degree + 1
    arc_length = np.pi * (dimension - 1)
    angles = arc_length * (np.arange(angle_count) + 0.5) / angle_count
    ring = np.column_stack([np.cos(angles), np.sin(angles)])
    if dimension == 2:
        return ring, np.full(angle_count, arc_length / angle_count)
    ring_count = degree // 4 + 1
    heights, weights = (array[ring_count:] for array in legendre.leggauss(2 * ring_count))
    rings = [np.column_stack([np.sqrt(1 - z**2) * ring, np.full(angle_count, z)]) for z in heights]
    return np.vstack(rings), np.repeat(weights, angle_count) * arc_length / angle_count


def _evaluate_transform(axes: list[np.ndarray], values: np.ndarray, wave_vectors: np.ndarray) -> np.ndarray:
    """Evaluate F at each row of `wave_vectors` by the trapezoidal rule, one axis at a time."""
    first_factors, *other_factors = (
        (axis[1] - axis[0]) * np.exp(-1j * np.outer(frequencies, axis))
        for frequencies, axis in zip(wave_vectors.T, axes, strict=True)
    )
    value_matrix = values.reshape(len(values), -1)
    real_part = np.ascontiguousarray(first_factors.real) @ value_matrix
    imaginary_part = np.ascontiguousarray(first_factors.imag) @ value_matrix
    partial_sums = real_part + 1j * imaginary_part
    for factors in other_factors:
        partial_sums = (factors[:, None] @ partial_sums.reshape(*factors.shape, -1))[:, 0]
    # Above the Nyquist frequency of an axis the sum is aliased, and F is negligible.
    nyquist_frequencies = np.pi / np.array([axis[1] - axis[0] for axis in axes])
    return partial_sums[:, 0] * (np.abs(wave_vectors) <= nyquist_frequencies).all(axis=1)
