"""Families of problems with random coefficients or sources: the cases M2 to M5 of the batches suite.

Each field is a sum of plane waves with standard normal amplitudes, and has unit variance.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

import fnm_jax as fnm
from benchmarks.published import build_cube

HOLE_CENTER = np.array([1.0, 0.5])
HOLE_RADIUS = 0.25
UNIT_SQUARE = build_cube(2)
PERFORATED_RECTANGLE = fnm.Box([0, 0], [2, 1]) - fnm.Ball(HOLE_CENTER, HOLE_RADIUS)
UNIT_BALL = fnm.Ball([0, 0, 0], 1)


class RandomField(NamedTuple):
    """A random Fourier approximation of a Gaussian field with covariance exp(−r² / 2 length²)."""

    wave_vectors: np.ndarray
    phases: np.ndarray

    @staticmethod
    def draw(dimension: int, term_count: int, correlation_length: float) -> "RandomField":
        rng = np.random.default_rng(term_count)
        wave_vectors = rng.standard_normal((term_count, dimension)) / correlation_length
        return RandomField(wave_vectors, rng.uniform(0, 2 * np.pi, term_count))

    def evaluate(self, amplitudes: Any, x: Any) -> Any:
        """Return the field with these `amplitudes` at one point."""
        return np.sqrt(2 / len(self.phases)) * amplitudes @ jnp.cos(self.wave_vectors @ x + self.phases)

    def tabulate_modes(self, points: np.ndarray) -> np.ndarray:
        """Return each term at `points` of shape (d, ...), as an array of shape (..., terms)."""
        phases = np.tensordot(points, self.wave_vectors, (0, 1)) + self.phases
        return np.sqrt(2 / len(self.phases)) * np.cos(phases)


class Family(NamedTuple):
    """The problems `build_problem(p)`, for the amplitudes p of `field`."""

    field: RandomField
    build_from_field: Callable[[Callable[[Any], Any]], Any]
    member_count: int = 256
    rtol: float = 1e-4

    def build_problem(self, amplitudes: Any) -> Any:
        return self.build_from_field(lambda x: self.field.evaluate(amplitudes, x))

    def draw_parameters(self, seed: int) -> np.ndarray:
        return np.random.default_rng(seed).standard_normal((self.member_count, len(self.field.phases)))


def _build_perforated(field: Callable[[Any], Any]) -> fnm.Elliptic:
    boundary = [fnm.Dirichlet(1, where="x0-"), fnm.Dirichlet(0, where="x0+")]
    return fnm.Elliptic(PERFORATED_RECTANGLE, diffusion=lambda x: jnp.exp(field(x)), boundary=boundary)


def _build_ball(field: Callable[[Any], Any]) -> fnm.Elliptic:
    return fnm.Elliptic(UNIT_BALL, 1, diffusion=lambda x: jnp.exp(field(x)), boundary=fnm.Dirichlet(0))


def _build_plate(field: Callable[[Any], Any]) -> fnm.Plate:
    rigidity = lambda x: jnp.exp(field(x) / 2)
    return fnm.Plate(UNIT_SQUARE, 1, rigidity=rigidity, poisson=0.3, boundary=fnm.Clamped())


def _build_semilinear(field: Callable[[Any], Any]) -> fnm.Energy:
    density = lambda x, u, du: jnp.exp(field(x) / 2) * du @ du / 2 + jnp.cosh(u) - 30 * u
    return fnm.Energy(UNIT_SQUARE, density, boundary=fnm.Dirichlet(0))


def _build_sources(field: Callable[[Any], Any]) -> fnm.Elliptic:
    return fnm.Elliptic(UNIT_SQUARE, field, boundary=fnm.Dirichlet(0))


FAMILIES = {
    "M2": Family(RandomField.draw(2, 8, 0.5), _build_perforated),
    "M3": Family(RandomField.draw(3, 32, 1.0), _build_ball),
    "M4-plate": Family(RandomField.draw(2, 16, 0.4), _build_plate),
    "M4-sinh": Family(RandomField.draw(2, 16, 0.4), _build_semilinear),
    "M5": Family(RandomField.draw(2, 64, 0.25), _build_sources, 1024, 1e-6),
}
