"""Results of Boolean operations on boxes and balls in 3D."""

import numpy as np

from fnm_jax.domains.ball import Ball
from fnm_jax.domains.domain import Chart, EmptyDomainError
from fnm_jax.domains.names import Names, group_by_name
from fnm_jax.domains.proximity import find_runs
from fnm_jax.domains.solids.columns import ColumnChart
from fnm_jax.domains.solids.decomposition import CellTable, CylindricalDecomposition, find_layers
from fnm_jax.domains.solids.solid import CsgOperation, CsgSolid

# The limit on the operands of a `BoxBallSolid`. Every operation intersects all pairs of them again.
MAX_EXACT_LEAF_COUNT = 32
# A boundary patch whose area is that of a strip fewer than this many tolerances wide is discarded.
MIN_PATCH_WIDTH_IN_TOLERANCES = 10


class BoxBallSolid(CsgSolid):
    """This solid is made of boxes and at least one ball, and has exact charts.

    It has one cylindrical decomposition along each axis, which gives the box faces normal to that axis. The
    first decomposition also gives the spherical patches and the interior.
    """

    def __init__(self, operation: CsgOperation) -> None:
        shapes = [leaf.shape for leaf in operation.collect_leaves()]
        boxes = np.array([[shape.lower, shape.upper] for shape in shapes if not isinstance(shape, Ball)])
        balls = np.array([[*shape.center, shape.radius] for shape in shapes if isinstance(shape, Ball)])
        self._decomposition_arguments = [
            (boxes.reshape(-1, 2, 3), balls, np.roll(np.arange(3), -axis), operation.tolerance)
            for axis in range(3)
        ]
        extents = []
        for decomposition in self._build_decompositions():
            slabs = decomposition.slabs[_find_interior_columns(decomposition, operation)[0]]
            if not len(slabs):
                raise EmptyDomainError
            x_bounds = decomposition.breakpoints[[slabs.min(), slabs.max() + 1]]
            extents.append(decomposition.origin[decomposition.axes[0]] + x_bounds)
        super().__init__(operation, *np.array(extents).T)

    def _build_decompositions(self) -> list[CylindricalDecomposition]:
        """Build the decompositions. They are not cached, because most solids are intermediate results."""
        return [CylindricalDecomposition(*arguments) for arguments in self._decomposition_arguments]

    def _interior_charts(self) -> list[Chart]:
        decomposition = CylindricalDecomposition(*self._decomposition_arguments[0])
        cells = decomposition.build_cells(*_find_interior_columns(decomposition, self.operation))
        return [ColumnChart(decomposition, cells, self.upper - self.lower)]

    def _build_named_charts(self) -> list[tuple[Names, Chart]]:
        # Where surfaces are tangent, rounding errors can leave a spurious sliver.
        min_area = MIN_PATCH_WIDTH_IN_TOLERANCES * self.tolerance * (self.upper - self.lower).max()
        patches = (
            patch
            for decomposition in self._build_decompositions()
            for patch in self._build_patches(decomposition)
        )
        return [(names, chart) for names, chart in patches if chart.measure > min_area]

    def _build_patches(self, decomposition: CylindricalDecomposition) -> list[tuple[Names, Chart]]:
        """Return the boundary charts that `decomposition` contributes, each with its names."""
        # Every decomposition contributes its horizontal planes, and only the first contributes the spheres.
        strips, surfaces = np.nonzero(
            np.isfinite(decomposition.heights) & ((decomposition.signs == 0) | (decomposition.axes[0] == 0))
        )
        midpoints = np.array([*decomposition.midpoints[strips].T, decomposition.heights[strips, surfaces]])
        signs = decomposition.signs[surfaces]
        balls = decomposition.balls[surfaces].T
        sphere_normals = signs * (midpoints - balls[:3]) / balls[3]
        upward_normals = decomposition.to_domain_axes(*(sphere_normals + np.outer([0, 0, 1], signs == 0)))
        points = decomposition.origin + decomposition.to_domain_axes(*midpoints)
        cells_by_names: dict[Names, list[tuple[CellTable, np.ndarray]]] = {}
        for orientation in -1, 1:
            bounding_leaves, names = self._find_bounding_leaves(points, orientation * upward_normals)
            boundary_indices = np.flatnonzero(bounding_leaves >= 0)
            for name_set, indices in group_by_name(names[boundary_indices]).items():
                selected = boundary_indices[indices]
                cells = decomposition.build_cells(strips[selected], np.tile(surfaces[selected], (2, 1)))
                cell_orientations = np.full(cells.x_bounds.shape[1], orientation)
                cells_by_names.setdefault(name_set, []).append((cells, cell_orientations))
        charts: list[tuple[Names, Chart]] = []
        for name_set, oriented_cells in cells_by_names.items():
            tables, orientations = zip(*oriented_cells, strict=True)
            cells = CellTable(*map(np.hstack, zip(*tables, strict=True)))
            chart = ColumnChart(decomposition, cells, self.upper - self.lower, np.hstack(orientations))
            charts.append((name_set, chart))
        return charts


def _find_interior_columns(
    decomposition: CylindricalDecomposition, operation: CsgOperation
) -> tuple[np.ndarray, np.ndarray]:
    """Return the strip index, and the bottom and top surface index, of each maximal interior column."""
    strips, surfaces, z = find_layers(decomposition.heights, decomposition.tolerance)
    midpoints = decomposition.origin + decomposition.to_domain_axes(*decomposition.midpoints[strips].T, z)
    interior_layers = np.flatnonzero(operation.inside(midpoints))
    run_starts, run_ends = find_runs(strips[interior_layers][None], interior_layers)
    first_layers = interior_layers[run_starts]
    last_layers = interior_layers[run_ends]
    return strips[first_layers], np.array([surfaces[0, first_layers], surfaces[1, last_layers]])
