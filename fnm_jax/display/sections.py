"""The part of a domain that is displayed: all of it, or an axis-aligned slice through a point."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from fnm_jax.domains.domain import Domain
from fnm_jax.domains.samples import Samples
from fnm_jax.domains.shape import Shape
from fnm_jax.domains.solids.solid import CsgLeaf, collect_leaves
from fnm_jax.inputs import arguments
from fnm_jax.quadrature.monte_carlo import MonteCarlo

# The number of interior points that are candidates for the position of a default slice.
SLICE_CANDIDATE_COUNT = 256
# Their coordinates are rounded to this many digits of the bounding box's width.
SLICE_CANDIDATE_DIGITS = 2


class Section(NamedTuple):
    """The points of `domain` that differ from `at` only along `axes`, or the projection of `Samples`.

    In this package, `points` have all d coordinates of the domain, and `coordinates` only those along `axes`.
    """

    domain: Domain
    axes: list[int]
    at: np.ndarray  # (d,)

    @property
    def fixed_axes(self) -> np.ndarray:
        """The axes of the domain that are not in `axes`."""
        return np.setdiff1d(np.arange(self.domain.dimension), self.axes)

    def embed_coordinates(self, coordinates: np.ndarray) -> np.ndarray:
        """Map `coordinates` of shape (n, len(axes)) to points of shape (n, d)."""
        points = np.tile(self.at, (len(coordinates), 1))
        points[:, self.axes] = coordinates
        return points

    def contains(self, coordinates: np.ndarray) -> np.ndarray:
        """Return the mask of the rows of `coordinates` that lie in the domain."""
        return contains_points(self.domain, self.embed_coordinates(coordinates))

    def build_empty_slice_error(self) -> ValueError:
        """Build the error for a slice that does not intersect the domain."""
        return ValueError(f"The slice through `at` = {self.at.tolist()} does not intersect the domain.")


def build_section(domain: Domain, axes: Any, at: Any, max_axis_count: int = 2) -> Section:
    """Validate the user's `axes` and `at`, and build their section.

    Args:
        domain: a built-in shape or `Samples`.
        axes: an axis, several axes, or None for the first `max_axis_count`.
        at: a point of shape (d,) on the slice. None selects the center of the bounding box, or an interior
            point if the slice through the center does not intersect the domain.
        max_axis_count: the largest permitted number of axes.

    Returns:
        The section.
    """
    if not isinstance(domain, Shape | Samples):
        raise TypeError(f"`domain` must be a built-in shape or Samples to be displayed, not {domain}.")
    d = domain.dimension
    if axes is None:
        axes = range(min(d, max_axis_count))
    elif not np.iterable(axes):
        axes = [axes]
    axes = [arguments.validate_integer("axes", axis, minimum=0, maximum=d - 1) for axis in axes]
    if not 0 < len(set(axes)) == len(axes) <= max_axis_count:
        raise ValueError(f"`axes` must be 1 to {max_axis_count} distinct axes, not {axes}.")
    centered = Section(domain, axes, domain.center)
    is_slice = len(axes) < d and not isinstance(domain, Samples)
    if at is None:
        if not is_slice:
            return centered
        candidates = sample_slice_candidates(domain)
        if centered.contains(candidates[:, axes]).any():
            return centered
        return centered._replace(at=candidates[0])
    if not is_slice:
        raise ValueError(
            f"`at` must be None without a slice (on Samples, or if `axes` has all {d} axes); got {at!r}."
        )
    at = arguments.validate_vector("at", at)
    if len(at) != d:
        raise ValueError(f"`at` must be a point of {d} coordinates, not {len(at)}.")
    return centered._replace(at=at)


def sample_slice_candidates(domain: Domain) -> np.ndarray:
    """Sample interior points of shape (n, d), rounded for plot titles unless rounding leaves the domain."""
    points = MonteCarlo(SLICE_CANDIDATE_COUNT).interior(domain, np.random.default_rng(0)).points
    steps = 10 ** (np.round(np.log10(2 * domain.half_widths)) - SLICE_CANDIDATE_DIGITS)
    rounded = np.round(points / steps) * steps
    return np.where(domain.inside(rounded)[:, None], rounded, points)


def contains_points(shape: Domain, points: np.ndarray) -> np.ndarray:
    """Test membership in float64 without compiling. The boundary counts, since a slice may lie in a face."""
    return shape.contains_with_tolerance(points, 2 * shape.tolerance)


def collect_all_leaves(shapes: Sequence[Domain]) -> list[CsgLeaf]:
    """Collect the primitive operands of all `shapes`."""
    return [leaf for shape in shapes for leaf in collect_leaves(cast(Shape, shape))]
