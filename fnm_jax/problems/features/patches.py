"""A domain's interior or boundary as patches that can be evaluated at traced coordinates, unlike charts."""

from typing import Any, NamedTuple

import numpy as np

from fnm_jax.problems.features.outliers import SearchedData, build_root_boxes
from fnm_jax.runtime.arrays import Array, xp

# Above this dimension the frames of the boundary take too much memory, so the bounding box stands for it.
MAX_BOUNDARY_DIMENSION = 64
# Curved patches are enlarged by this factor, since parallelograms leave gaps on a sphere.
CURVED_OVERLAP_RATIO = 1.5


class Patches(NamedTuple):
    """Images of [−1, 1]ᵏ: bilinear maps, followed by a projection onto a sphere if the patch is curved.

    Attributes:
        origins: shape (patches, d).
        frames: the derivatives at the origins, of shape (patches, k, d).
        twists: the mixed derivatives along the first and the last axis, of shape (patches, d).
        normals, curvatures: those of an `Image` at the origins.
    """

    origins: Array
    frames: Array
    twists: Array
    normals: Array
    curvatures: Array

    def map_points(self, indices: Any, coordinates: Any) -> Any:
        """Map `coordinates` of shape (n, k), on the patches with these `indices`, to shape (n, d)."""
        offsets = self._combine_rows(self.frames, indices, coordinates)
        offsets = offsets + coordinates[:, :1] * coordinates[:, -1:] * self.twists[indices]
        return self.project_points(indices, self.origins[indices] + offsets)

    def project_points(self, indices: Any, points: Any) -> Any:
        """Move `points` of shape (n, d) onto the spheres of curved patches, and leave others as they are."""
        curvatures, normals = self.curvatures[indices][:, None], self.normals[indices]
        # Relative to the origin of a patch, this is finite for a curvature of zero.
        offsets = points - self.origins[indices]
        radials = normals + curvatures * offsets
        lengths = xp.compute_row_norms(radials)[:, None]
        heights = (offsets * (radials + normals)).sum(axis=1, keepdims=True) / (1 + lengths)
        return xp.where(curvatures != 0, points - heights * radials / lengths, points)

    def bound_boxes(self, indices: Any, centers: Any, half_sides: Any) -> tuple[Any, Any]:
        """Return the corners, of shape (d, n), of the bounding boxes of the images of boxes."""
        extents = self._combine_rows(abs(self.frames), indices, xp.broadcast_to(half_sides, centers.shape))
        products = (abs(centers[:, 0]) + half_sides[0]) * (abs(centers[:, -1]) + half_sides[-1])
        twist_ranges = products - abs(centers[:, 0] * centers[:, -1])
        extents = extents + twist_ranges[:, None] * abs(self.twists[indices])
        # On a sphere, the tangents turn in proportion to the distance from the origin.
        points = self.map_points(indices, centers)
        sizes = xp.compute_row_norms(extents)
        angles = abs(self.curvatures[indices]) * (
            xp.compute_row_norms(points - self.origins[indices]) + sizes
        )
        extents = extents + (angles * sizes)[:, None]
        return (points - extents).T, (points + extents).T

    @staticmethod
    def _combine_rows(frames: Any, indices: Any, weights: Any) -> Any:
        if len(frames) == 1:
            return weights @ frames[0]
        return (weights[:, :, None] * frames[indices]).sum(axis=1)


def build_patches(data: SearchedData, boundary_patch_count: int) -> Patches:
    """Return about `boundary_patch_count` patches of the boundary, or the bounding box as one patch."""
    domain, k = data.domain, data.axis_count
    if not data.is_boundary or domain.dimension > MAX_BOUNDARY_DIMENSION:
        zero = np.zeros((1, domain.dimension))
        return Patches(domain.center[None], np.diag(domain.half_widths)[None], zero, zero + 1, np.zeros(1))
    steps = np.eye(k) / 2
    diagonal = steps[0] + steps[-1] if k > 1 else 0 * steps[0]
    stencil = 0.5 + np.vstack([0 * diagonal, diagonal, -diagonal, steps, -steps])
    image = build_root_boxes(data, boundary_patch_count).map_points(data.charts, stencil)
    points = image.points
    frames = (points[:, 3 : 3 + k] - points[:, 3 + k :]) / 2
    is_flat = image.curvatures[:, :1] == 0
    # Curved patches become squares. The bounding boxes of slender ones would overlap too much.
    lengths = np.linalg.norm(frames, axis=2).clip(np.finfo(float).tiny ** 0.5)
    factors = CURVED_OVERLAP_RATIO * lengths.max(axis=1, keepdims=True) / lengths
    frames = frames * np.where(is_flat, 1, factors)[..., None]
    twists = is_flat * ((points[:, 1] + points[:, 2]) / 2 - points[:, 0])
    return Patches(points[:, 0], frames, twists, image.normals[:, 0], image.curvatures[:, 0])
