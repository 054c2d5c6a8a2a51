"""Simple polygons in 2D."""

from typing import Any

import numpy as np

from fnm_jax.domains.curves import build_segments
from fnm_jax.domains.domain import validate_boundary_name
from fnm_jax.domains.names import get_shape_names
from fnm_jax.domains.plane.region import PlanarRegion
from fnm_jax.domains.shape import compute_tolerance
from fnm_jax.inputs import arguments


class Polygon(PlanarRegion):
    """A polygon is the interior of a closed chain of segments that does not intersect itself.

    Args:
        vertices: The vertices in clockwise or counterclockwise order, shape (n, 2).
        name: The name of the boundary, for the `where` of a boundary condition.
    """

    def __init__(self, vertices: Any, name: str | None = None) -> None:
        vertices = arguments.validate_real_array("vertices", vertices, "a list of points (x, y)")
        self.vertices = _validate_simple_polygon(vertices)
        names = [get_shape_names(validate_boundary_name(name))] * len(self.vertices)
        outline = build_segments(self.vertices, np.roll(self.vertices, -1, axis=0), names)
        summary = self.vertices.tolist() if len(names) <= 8 else f"{len(names)} vertices"
        super().__init__(outline if outline.area > 0 else outline.reversed(), f"Polygon({summary})", name)


def _validate_simple_polygon(vertices: np.ndarray) -> np.ndarray:
    """Return `vertices` without consecutive duplicates. Raise ValueError unless the polygon is simple."""
    import shapely

    if vertices.ndim != 2 or vertices.shape[1] != 2 or len(vertices) < 3:
        raise ValueError(f"`vertices` must have shape (n, 2) with n at least 3, not {vertices.shape}.")
    tolerance = compute_tolerance(vertices)
    centered = vertices - vertices.mean(axis=0)
    minor_axis = np.linalg.svd(centered, full_matrices=False).Vh[1]
    if abs(centered @ minor_axis).max() <= tolerance:
        raise ValueError(f"`vertices` enclose no area: they are collinear to within {tolerance:.1g}.")
    vertices = vertices[np.linalg.norm(np.roll(vertices, -1, axis=0) - vertices, axis=1) > tolerance]
    polygon = shapely.Polygon(vertices)
    if not shapely.is_valid(polygon):
        location = shapely.is_valid_reason(polygon).partition("[")[2].rstrip("]").replace(" ", ", ")
        raise ValueError(
            f"`vertices` make a self-intersecting polygon: it crosses or touches itself at ({location}). "
            "List them in their order along the boundary, and make holes with `-`."
        )
    return vertices
