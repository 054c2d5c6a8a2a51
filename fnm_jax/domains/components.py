"""Connected components of a domain."""

import numpy as np

from fnm_jax.domains.box import Box
from fnm_jax.domains.curves import Curves
from fnm_jax.domains.domain import Domain
from fnm_jax.domains.loops import label_loops
from fnm_jax.domains.plane.region import PlanarRegion

# The number of random points that test whether a hyperplane intersects a shape.
HYPERPLANE_SAMPLE_COUNT = 4096


def find_connected_components(shape: Domain, separator: np.ndarray) -> list[Domain]:
    """Split `shape` into subdomains that are not connected to each other.

    Args:
        shape: The domain. A `PlanarRegion` is split into all of its components.
        separator: A point, shape (d,). Any other domain is split in two if an axis-aligned hyperplane through
            this point separates it.

    Returns:
        The subdomains, or `[shape]` if no split is found.
    """
    if isinstance(shape, PlanarRegion):
        outlines = _group_loops(shape.outline)
        return [shape] if len(outlines) < 2 else _build_regions(outlines, repr(shape), shape.tolerance)
    for axis in np.flatnonzero((shape.lower < separator) & (separator < shape.upper)):
        plane_points = np.random.default_rng(0).uniform(
            shape.lower, shape.upper, (HYPERPLANE_SAMPLE_COUNT, shape.dimension)
        )
        plane_points[:, axis] = separator[axis]
        if not shape.inside(plane_points).any():
            upper = np.where(np.arange(shape.dimension) == axis, separator, shape.upper + shape.half_widths)
            half_space = Box(shape.lower - shape.half_widths, upper)
            return [shape & half_space, shape - half_space]
    return [shape]


def split_outline_by_loops(outline: Curves, description: str, tolerance: float) -> list[Domain]:
    """Return one region for each face of `outline`, which may contain a segment in both directions."""
    return _build_regions(_group_loops(outline), description, tolerance)


def _build_regions(outlines: list[Curves], description: str, tolerance: float) -> list[Domain]:
    return [PlanarRegion(outline, description, tolerance=tolerance) for outline in outlines]


def _group_loops(outline: Curves) -> list[Curves]:
    """Return one outline for each outer boundary loop, together with its holes."""
    loop_labels = label_loops(outline)
    loop_count = loop_labels.max() + 1
    if loop_count == 1:
        return [outline]
    lengths = outline.lengths
    longest_curves = np.array([np.argmax(lengths * (loop_labels == loop)) for loop in range(loop_count)])
    midpoints, tangents = outline[longest_curves].evaluate(np.full(loop_count, 0.5))
    interior_points = midpoints + 1e-7j * tangents * lengths[longest_curves]
    # Entry (i, j) is whether loop i encloses the point just inside the region next to loop j.
    encloses = np.array(
        [outline[loop_labels == loop].encloses(interior_points) for loop in range(loop_count)]
    )
    outer_loops = np.flatnonzero(encloses.diagonal())
    if len(outer_loops) < 2:
        return [outline]
    nesting_depths = encloses[outer_loops].sum(axis=0)[outer_loops]
    # Assign each loop to the innermost outer loop that encloses it.
    parent_loops = outer_loops[(encloses[outer_loops] * nesting_depths[:, None]).argmax(axis=0)]
    component_labels = parent_loops[loop_labels]
    return [outline[component_labels == loop] for loop in outer_loops]
