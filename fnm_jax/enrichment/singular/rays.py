"""Rays that leave a subdomain at a corner in 2D, or at an edge in 3D, and the source points on them.

Sources cluster toward the corner with the tapered exponential spacing of the lightning solver (Gopal and
Trefethen, 2019), so that the error falls as exp(−c√n) whatever the exponents of the singularity are.
"""

import dataclasses

import numpy as np

from fnm_jax.domains.domain import Domain

# The subdomain's opening angle is probed in so many directions, at this fraction of the corner's clearance.
PROBE_ANGLE_COUNT = 256
PROBE_RADIUS_FRACTION = 1e-4
# A ray is at most this many times as long as the distance to the neighboring corners.
LENGTH_PER_SPACING = 1.5


@dataclasses.dataclass(frozen=True)
class Ray:
    """The bisector of the exterior angle of a subdomain.

    Attributes:
        origin: the corner, or the midpoint of the edge.
        plane: two orthonormal vectors that span the plane of the angle.
        label: the subdomain's index.
        direction: the ray's angle in `plane`.
        half_angle: the angle between the ray and the boundary.
        length: how far the ray stays outside the subdomain.
    """

    origin: np.ndarray
    plane: np.ndarray
    label: int
    direction: float
    half_angle: float
    length: float

    @property
    def is_reentrant(self) -> bool:
        return self.half_angle < 0.45 * np.pi

    @property
    def ends(self) -> np.ndarray:
        """The origin and the far end, of shape (2, d)."""
        far_end = self.origin + self.length * _build_directions(np.array([self.direction]), self.plane)[0]
        return np.array([self.origin, far_end])

    def place_sources(
        self, log_depth: float, quantiles: np.ndarray, deflections: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the positions of sources, and about their distances from the subdomain.

        Args:
            log_depth: the logarithm of the ratio of `length` to the smallest distance from the origin.
            quantiles: each source's place in the tapered distribution, from 0 at the origin to 1.
            deflections: each source's angle from the ray, as a fraction of `half_angle`.
        """
        distances = self.length * np.exp(-log_depth * (1 - np.sqrt(quantiles)))
        directions = _build_directions(self.direction + self.half_angle * deflections, self.plane)
        positions = self.origin + distances[:, None] * directions
        return positions, distances * np.sin(min(self.half_angle, np.pi / 2))


def find_ray(
    origin: np.ndarray, plane: np.ndarray, clearance: float, spacing: float, subdomain: Domain, label: int
) -> Ray | None:
    """Return the ray of `subdomain` at `origin`, or None if that is not on its boundary.

    The nearest other corner is `clearance` away, and the ray's length is about `spacing`.
    """
    angles = 2 * np.pi * (np.arange(PROBE_ANGLE_COUNT) + 0.37) / PROBE_ANGLE_COUNT
    probes = origin + PROBE_RADIUS_FRACTION * clearance * _build_directions(angles, plane)
    inside = np.flatnonzero(subdomain.inside(probes))
    if not 0 < len(inside) < PROBE_ANGLE_COUNT:
        return None
    gaps = np.diff(inside, append=inside[0] + PROBE_ANGLE_COUNT)
    half_angle = np.pi * (gaps.max() - 1) / PROBE_ANGLE_COUNT
    direction = angles[inside[gaps.argmax()]] + np.pi * gaps.max() / PROBE_ANGLE_COUNT
    # The ray ends at two thirds of the way to the next obstacle.
    distances = 1.5 * LENGTH_PER_SPACING * spacing * 0.85 ** np.arange(60)
    fan = _build_directions(direction + min(half_angle, np.pi / 2) * np.linspace(-0.5, 0.5, 5), plane)
    probes = origin + (distances[:, None, None] * fan).reshape(-1, len(origin))
    is_blocked = subdomain.inside(probes).reshape(-1, len(fan)).any(axis=1)
    clear = distances[np.flatnonzero(is_blocked).max(initial=-1) + 1 :]
    return Ray(origin, plane, label, direction, half_angle, clear[0] / 1.5) if len(clear) else None


def place_segments(
    edge: np.ndarray, midpoints: np.ndarray, distances: np.ndarray, overshoots: np.ndarray, subdomain: Domain
) -> tuple[np.ndarray, np.ndarray]:
    """Return segments parallel to `edge`, of shape (count, 2, 3), and which of them avoid `subdomain`.

    Each end passes the edge's by its distance from the edge plus `overshoots` half lengths, or stops short
    of the subdomain.
    """
    half_edge, sides = (edge[1] - edge[0]) / 2, np.array([[-1.0], [1.0]])
    margins = distances / np.linalg.norm(half_edge)
    is_blocked = lambda start, stop: is_segment_inside(midpoints, half_edge, start, stop, subdomain)
    extents = sides * np.maximum(0.2, 1 - margins)
    for extension in margins, margins + overshoots:
        is_stopped = is_blocked(sides * (1 + margins / 2), sides * (1 + margins + extension))
        extents = np.where(is_stopped, extents, sides * (1 + extension))
    return (midpoints + extents[..., None] * half_edge).swapaxes(0, 1), ~is_blocked(*extents)


def is_segment_inside(
    midpoints: np.ndarray, half_edge: np.ndarray, start: np.ndarray, stop: np.ndarray, subdomain: Domain
) -> np.ndarray:
    """Return whether `subdomain` has a point `midpoints` + t · `half_edge`, for t from `start` to `stop`."""
    fractions = np.linspace(start, stop, 32)
    probes = (midpoints + fractions[..., None] * half_edge).reshape(-1, 3)
    return np.asarray(subdomain.inside(probes).reshape(fractions.shape).any(axis=0))


def _build_directions(angles: np.ndarray, plane: np.ndarray) -> np.ndarray:
    return np.column_stack([np.cos(angles), np.sin(angles)]) @ plane
