"""Line segments and circular arcs in 2D. Points are represented as complex numbers."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from fnm_jax.domains.names import Names
from fnm_jax.domains.proximity import expand_ranges


def as_complex(points: np.ndarray) -> np.ndarray:
    """Convert points of shape (..., 2) to complex numbers of shape (...)."""
    return points[..., 0] + 1j * points[..., 1]


def as_points(complex_points: np.ndarray) -> np.ndarray:
    """Convert complex numbers of shape (...) to points of shape (..., 2)."""
    return np.stack([complex_points.real, complex_points.imag], axis=-1)


@dataclasses.dataclass(frozen=True)
class Curves:
    """This record holds a batch of oriented boundary curves, with the domain on their left.

    Each field has one entry per curve, and so does each array argument of a method, except in `encloses`. An
    arc stays in one quadrant of its circle, so every curve is monotone in both coordinates.
    """

    starts: np.ndarray
    ends: np.ndarray
    centers: np.ndarray
    radii: np.ndarray  # positive for a counterclockwise arc, negative for a clockwise arc, 0 for a segment
    names: np.ndarray

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: Any) -> "Curves":
        return Curves(*(field[index] for field in vars(self).values()))

    def __add__(self, other: "Curves") -> "Curves":
        return Curves(*map(np.concatenate, zip(vars(self).values(), vars(other).values(), strict=True)))

    def reversed(self) -> "Curves":
        return Curves(self.ends, self.starts, self.centers, -self.radii, self.names)

    @property
    def chords(self) -> np.ndarray:
        return self.ends - self.starts

    @property
    def chord_midpoint_offsets(self) -> np.ndarray:
        """The vector from each arc's center to the midpoint of its chord."""
        return (self.starts + self.ends) / 2 - self.centers

    @property
    def turning_angles(self) -> np.ndarray:
        """The signed angle by which the tangent turns along each curve."""
        angles = np.angle((self.ends - self.centers) * (self.starts - self.centers).conj())
        return np.where(self.radii == 0, 0, angles)

    @property
    def lengths(self) -> np.ndarray:
        if not self.radii.any():
            return abs(self.chords)
        return np.where(self.radii == 0, abs(self.chords), self.turning_angles * self.radii)

    @property
    def curvatures(self) -> np.ndarray:
        return np.divide(1, self.radii, out=np.zeros(len(self)), where=self.radii != 0)

    @property
    def area(self) -> float:
        """The signed area of closed loops: that of their polygon plus a circular segment per arc."""
        doubled_areas = ((self.starts - self.starts[0]).conj() * self.chords).imag
        return float(
            (doubled_areas + self.radii**2 * (self.turning_angles - np.sin(self.turning_angles))).sum() / 2
        )

    def compute_bounds(self, margin: float = 0) -> tuple[np.ndarray, np.ndarray]:
        """Return the corners of each curve's bounding box, enlarged by `margin`. Both have shape (n, 2)."""
        starts = as_points(self.starts)
        ends = as_points(self.ends)
        return np.minimum(starts, ends) - margin, np.maximum(starts, ends) + margin

    def compute_tangents(self, points: np.ndarray) -> np.ndarray:
        """Return the unit tangents at `points`, which lie on the curves."""
        return np.sign(np.where(self.radii == 0, self.chords, 1j * self.radii * (points - self.centers)))

    def evaluate(self, fractions: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
        """Return the points and the unit tangents at `fractions` of the arc length.

        Each point is computed from the nearer endpoint, so that both endpoints are exact.
        """
        is_nearer_end = np.greater(fractions, 0.5)
        anchors = np.where(is_nearer_end, self.ends, self.starts)
        steps = fractions - 1.0 * is_nearer_end
        tangents = self.compute_tangents(anchors)
        if not self.radii.any():
            return anchors + steps * self.lengths * tangents, tangents
        half_angles = steps * self.turning_angles / 2
        chords = steps * self.lengths * np.sinc(half_angles / np.pi) * np.exp(1j * half_angles) * tangents
        return anchors + chords, tangents * np.exp(2j * half_angles)

    def to_chord_frame(self, points: np.ndarray) -> np.ndarray:
        """Return `points` in the coordinates in which each chord runs from 0 to 1."""
        return (points - self.starts) / self.chords

    def compute_distances(self, points: np.ndarray) -> np.ndarray:
        """Return the distance from each point to its curve."""
        chord_coordinates = self.to_chord_frame(points)
        is_segment = self.radii == 0
        radial = points - self.centers
        is_on_arc_side = (radial * self.chord_midpoint_offsets.conj()).real > 0
        projects_onto_curve = (
            (chord_coordinates.real >= 0) & (chord_coordinates.real <= 1) & (is_segment | is_on_arc_side)
        )
        normal_distances = abs(
            np.where(is_segment, chord_coordinates.imag * abs(self.chords), abs(radial) - abs(self.radii))
        )
        return np.where(
            projects_onto_curve,
            normal_distances,
            np.minimum(abs(points - self.starts), abs(points - self.ends)),
        )

    def compute_heights(self, x: np.ndarray) -> np.ndarray:
        """Return the y coordinate of each curve at the abscissa `x`. No curve may be vertical."""
        offsets = x - self.centers.real
        fractions = np.clip((x - self.starts.real) / self.chords.real, 0, 1)
        half_chords = np.sqrt(np.maximum(0, (self.radii - offsets) * (self.radii + offsets)))
        arcs = self.centers.imag + np.sign(self.chord_midpoint_offsets.imag) * half_chords
        return np.where(self.radii == 0, self.starts.imag + fractions * self.chords.imag, arcs)

    def encloses(self, points: np.ndarray) -> np.ndarray:
        """Return whether the closed curves enclose each of any number of `points`, by the even-odd rule."""
        order = points.real.argsort()
        first, last = np.sort(np.searchsorted(points.real[order], [self.starts.real, self.ends.real]), axis=0)
        curve_indices, range_offsets = expand_ranges(last - first)
        point_indices = order[first[curve_indices] + range_offsets]
        y = points.imag[point_indices]
        # A curve is monotone, so its endpoints decide for all points outside its bounding box.
        is_below = np.minimum(self.starts.imag, self.ends.imag)[curve_indices] < y
        undecided = np.flatnonzero(
            is_below & (y <= np.maximum(self.starts.imag, self.ends.imag)[curve_indices])
        )
        if len(undecided):
            heights = self[curve_indices[undecided]].compute_heights(points.real[point_indices[undecided]])
            is_below[undecided] = heights < y[undecided]
        return np.bincount(point_indices[is_below], minlength=len(points)) % 2 == 1


def build_segments(starts: np.ndarray, ends: np.ndarray, names: Sequence[Names] | np.ndarray) -> Curves:
    """Build segments from `starts` to `ends`, both of shape (n, 2), with one set of `names` each."""
    zeros = np.zeros(len(starts))
    return Curves(as_complex(starts), as_complex(ends), zeros + 0j, zeros, np.array(names, object))


def build_circle(center: np.ndarray, radius: float, names: Names) -> Curves:
    """Build a counterclockwise circle from four quarter arcs."""
    centers = np.full(4, as_complex(center))
    starts = centers + radius * np.array([1, 1j, -1, -1j])
    return Curves(starts, np.roll(starts, -1), centers, np.full(4, radius), np.array([names] * 4, object))
