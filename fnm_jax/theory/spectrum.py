"""The Fourier transform of a decaying function, and the spectral Barron norm."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fnm_jax.dictionaries.cosine import cos
from fnm_jax.dictionaries.elements import RidgeElements
from fnm_jax.domains.domain import Domain
from fnm_jax.inputs import arguments
from fnm_jax.inputs.data import sample
from fnm_jax.networks.network import Network, split_by_family
from fnm_jax.runtime.compiled import get_machine_epsilon
from fnm_jax.solution.solution import Solution
from fnm_jax.theory.networks import get_function, get_network, resolve_region

MAX_DIMENSIONS = 3
MIN_GRID_POINTS = 2**15
MAX_GRID_POINTS = 2**21
# Values and amplitudes below this fraction of their maximum are treated as zero.
ZERO_THRESHOLD = 1e-9
# The box around the domain is expanded until f is negligible outside it.
BOX_EXPANSION_FACTOR = 1.25
MAX_BOX_EXPANSIONS = 50
# The tolerance for the unresolved fraction of the integral, and for the relative interpolation error.
RESOLUTION_TOLERANCE = 1e-3
# The offset of the grid that detects aliasing, in grid spacings. It is far from any simple fraction, so that
# no frequency has the same alias on both grids.
ALIASING_TEST_SHIFT = 0.382


class Grid(NamedTuple):
    """A function sampled on a uniform tensor grid, outside which it is negligible.

    Attributes:
        axes: d coordinate arrays, each of shape (n,).
        values: shape (n,) * d.
    """

    axes: list[np.ndarray]
    values: np.ndarray

    def compute_spectrum(self, padding_factor: int = 1) -> tuple[list[np.ndarray], np.ndarray]:
        """Compute the amplitude spectrum, with the convention f = ∫f̂ e^(iω·x).

        Args:
            padding_factor: the values are zero-padded to this multiple of their length along each axis.

        Returns:
            The angular frequencies along each axis, as an open mesh; and ∫|f̂| over each frequency's cell,
            which is set to zero below the noise floor.
        """
        fft_length = padding_factor * len(self.axes[0])
        d = len(self.axes)
        amplitudes = np.abs(np.fft.fftn(self.values, (fft_length,) * d, range(d))) / fft_length**d
        frequencies = [2 * np.pi * np.fft.fftfreq(fft_length, axis[1] - axis[0]) for axis in self.axes]
        return list(np.ix_(*frequencies)), amplitudes * (amplitudes > _compute_noise_floor(amplitudes))

    def is_resolved(self, weight: Callable[[np.ndarray], np.ndarray]) -> bool:
        """Return whether ∫weight(|ω|) |f̂| is negligible near the Nyquist frequency and the noise floor."""
        frequencies, amplitudes = self.compute_spectrum()
        near_nyquist = functools.reduce(np.logical_or, (abs(axis) > 0.7 * axis.max() for axis in frequencies))
        near_noise_floor = amplitudes < 10 * _compute_noise_floor(amplitudes)
        integrand = amplitudes * weight(compute_magnitudes(frequencies))
        unresolved_integral = integrand[near_nyquist | near_noise_floor].sum()
        return bool(unresolved_integral <= RESOLUTION_TOLERANCE * integrand.sum())

    def is_alias_free(self, f: Callable[..., Any]) -> bool:
        """Return whether the trigonometric interpolant matches `f` on a shifted grid."""
        shifts = [ALIASING_TEST_SHIFT * (axis[1] - axis[0]) for axis in self.axes]
        frequencies, _ = self.compute_spectrum()
        phases = sum(axis * shift for axis, shift in zip(frequencies, shifts, strict=True))
        interpolated = np.fft.ifftn(np.fft.fftn(self.values) * np.exp(1j * phases)).real
        shifted_axes = [axis + shift for axis, shift in zip(self.axes, shifts, strict=True)]
        exact = _sample_grid(f, shifted_axes).values
        return bool(abs(interpolated - exact).max() <= RESOLUTION_TOLERANCE * abs(exact).max())


def _sample_grid(f: Callable[..., Any], axes: list[np.ndarray]) -> Grid:
    points = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)
    return Grid(axes, sample("f", f, points.reshape(-1, len(axes))).reshape(points.shape[:-1]))


def _compute_noise_floor(amplitudes: np.ndarray) -> float:
    return max(ZERO_THRESHOLD, get_machine_epsilon()) * amplitudes.max()


def compute_magnitudes(components: list[np.ndarray]) -> np.ndarray:
    """Compute the Euclidean norms of vectors whose components are broadcastable arrays."""
    return np.sqrt(sum(component**2 for component in components))


def build_resolving_grid(
    f: Callable[..., Any], domain: Domain, weight: Callable[[np.ndarray], np.ndarray]
) -> Grid:
    """Sample `f` on successively finer grids, and return the first that resolves ∫weight(|ω|) |f̂|."""
    d = domain.dimension
    if d > MAX_DIMENSIONS:
        raise ValueError(
            f"`domain` has {d} dimensions; the Fourier transform supports at most {MAX_DIMENSIONS}."
        )
    half_widths = _find_support_half_widths(f, domain)
    points_per_axis = round(MIN_GRID_POINTS ** (1 / d))
    while points_per_axis**d <= MAX_GRID_POINTS:
        axes = np.linspace(domain.center - half_widths, domain.center + half_widths, points_per_axis).T
        grid = _sample_grid(f, list(axes))
        if grid.values.any() and grid.is_resolved(weight) and grid.is_alias_free(f):
            return grid
        points_per_axis = points_per_axis * 3 // 2
    raise ValueError(
        f"The Fourier transform of `f` decays too slowly for a grid of {MAX_GRID_POINTS:,} points. Either "
        "`f` is not smooth enough for this norm to be finite, or its bandwidth is too large for its support."
    )


def _find_support_half_widths(f: Callable[..., Any], domain: Domain) -> np.ndarray:
    """Find a box around `domain` such that `f` is negligible between it and a box twice as large."""
    rng = np.random.default_rng(0)
    interior_points = rng.uniform(-1, 1, (2**12, domain.dimension))
    surface_points = interior_points / abs(interior_points).max(axis=1, keepdims=True)
    exterior_points = surface_points * (1 + rng.random((len(interior_points), 1)) ** 4)
    compute_max_value = lambda offsets: abs(sample("f", f, domain.center + offsets)).max()
    half_widths = domain.half_widths
    interior_max = compute_max_value(half_widths * interior_points)
    if not interior_max:
        raise ValueError(
            "`f` is zero at every point sampled in `domain`. Give a `domain` around its support."
        )
    for _ in range(MAX_BOX_EXPANSIONS):
        exterior_max = compute_max_value(half_widths * exterior_points)
        if exterior_max <= ZERO_THRESHOLD * interior_max:
            return half_widths
        if exterior_max > interior_max / ZERO_THRESHOLD:
            break
        half_widths = BOX_EXPANSION_FACTOR * half_widths
    raise ValueError(
        "`f` must decay away from `domain`, since its Fourier transform is taken over ℝᵈ. Multiply "
        "it by a smooth window function, or use `variation_norm`, which evaluates `f` only on `domain`."
    )


def barron_norm(f: Any, domain: Domain | None = None, s: float = 1, *, convention: str = "angular") -> float:
    """Compute the spectral Barron norm over ℝᵈ, in physical coordinates.

    Args:
        f: a function in up to three dimensions that decays away from `domain`, or a network of cosines in
            any dimension.
        domain: the region around which f is sampled. The default is the domain of the network f.
        s: the smoothness.
        convention: "angular" for f(x) = ∫f̂(ω) e^(iω·x) dω, or "cycles" for f(x) = ∫f̂(ω) e^(2πiω·x) dω.

    Returns:
        ∫(1 + |ω|)ˢ |f̂(ω)| dω. This is an upper bound on the norm on `domain`, which is the infimum over all
        extensions.
    """
    s = arguments.validate_number("s", s, minimum=0)
    region = resolve_region(f, domain)
    convention = arguments.validate_choice("convention", convention, ("angular", "cycles"))
    frequency_unit = 1 if convention == "angular" else 2 * np.pi
    weight = lambda frequencies: (1 + frequencies / frequency_unit) ** s
    function = get_function(f)
    if isinstance(function, Solution):
        subnetworks = split_by_family(get_network(function))
        return sum(_compute_cosine_network_norm(subnetwork, weight) for subnetwork in subnetworks)
    grid = build_resolving_grid(function, region, weight)
    # |ω| and |f̂| are not differentiable at their zeros, so the sum needs closely spaced frequencies.
    padding_factor = max(2, math.floor((MAX_GRID_POINTS / 2 / grid.values.size) ** (1 / region.dimension)))
    frequencies, amplitudes = grid.compute_spectrum(padding_factor)
    return float((weight(compute_magnitudes(frequencies)) * amplitudes).sum())


def _compute_cosine_network_norm(network: Network, weight: Callable[[np.ndarray], np.ndarray]) -> float:
    """Compute Σ amplitude · weight(|ω|) over the neurons, with ω in physical coordinates."""
    elements = network.elements
    omega = np.asarray(network.parameters)[:, :-1]
    if not isinstance(elements, RidgeElements) or elements.activation is not cos or network.subdomains:
        raise ValueError(
            "`f` is a network, but not of cosines, so it has no Fourier transform to integrate. Use "
            "`variation_norm` with the dictionary Fourier(smoothness=s)."
        )
    amplitudes = np.abs(network.coefficients) * (1 + np.linalg.norm(omega, axis=1)) ** -elements.decay
    return float(amplitudes @ weight(np.linalg.norm(omega / np.asarray(elements.scale), axis=1)))
