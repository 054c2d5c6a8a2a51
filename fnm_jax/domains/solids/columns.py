"""Charts on the cells of a cylindrical decomposition."""

import numpy as np

from fnm_jax.domains.cell_chart import CellChart
from fnm_jax.domains.domain import Image
from fnm_jax.domains.solids.decomposition import CellTable, CylindricalDecomposition
from fnm_jax.domains.substitution import SPAN_PER_RADIAN, CosineSubstitution

# A cell is bisected while Gauss rules with these two node counts differ on its measure by more than
# MEASURE_RTOL times the measure of the chart.
COARSE_NODE_COUNT = 10
FINE_NODE_COUNT = 16
MEASURE_RTOL = 1e-10
MAX_BISECTIONS = 12
# The number of points per axis from which the extent of a cell is estimated.
SPAN_SAMPLE_COUNT = 5


class ColumnChart(CellChart):
    """This chart covers columns between two surfaces, or boundary patches on single surfaces.

    Args:
        decomposition: The decomposition that `cells` refers to.
        cells: The cells to cover.
        widths: The widths of the domain's bounding box, shape (3,).
        orientations: None for an interior chart. For a boundary chart, +1 for each cell whose outward normal
            points up and −1 for the others.
    """

    curved = True
    node_count_factor = 2  # the cosine substitutions raise the degree of an integrand

    def __init__(
        self,
        decomposition: CylindricalDecomposition,
        cells: CellTable,
        widths: np.ndarray,
        orientations: np.ndarray | None = None,
    ) -> None:
        self.decomposition = decomposition
        self.table = cells
        self.orientations = orientations
        self.axis_count = 3 if orientations is None else 2
        # Each cell of the chart is a rectangle in the first two reference coordinates of a table cell.
        self.table_indices = np.arange(cells.x_bounds.shape[1])
        self.starts = np.zeros((len(self.table_indices), 2))
        self.side_lengths = np.ones((len(self.table_indices), 2))
        for _ in range(MAX_BISECTIONS):
            if not self._bisect_inaccurate_cells():
                break
        super().__init__(
            self._compute_spans(widths),
            widths.max(),
            float(self._compute_measures(FINE_NODE_COUNT, FINE_NODE_COUNT).sum()),
        )

    def _bisect_inaccurate_cells(self) -> bool:
        """Bisect the cells whose measure has not converged, and return whether there were any.

        The substitutions remove only the nearest branch points. Others nearby slow the convergence.
        """
        measures = self._compute_measures(FINE_NODE_COUNT, FINE_NODE_COUNT)
        errors = abs(
            np.array(
                [
                    self._compute_measures(COARSE_NODE_COUNT, FINE_NODE_COUNT),
                    self._compute_measures(FINE_NODE_COUNT, COARSE_NODE_COUNT),
                ]
            )
            - measures
        )
        inaccurate = np.flatnonzero(errors.max(axis=0) > MEASURE_RTOL * measures.sum())
        shifts = np.eye(2)[errors.argmax(axis=0)[inaccurate]] * self.side_lengths[inaccurate] / 2
        self.side_lengths[inaccurate] -= shifts
        self.table_indices = np.concatenate([self.table_indices, self.table_indices[inaccurate]])
        self.starts = np.concatenate([self.starts, self.starts[inaccurate] + shifts])
        self.side_lengths = np.concatenate([self.side_lengths, self.side_lengths[inaccurate]])
        return len(inaccurate) > 0

    def _compute_measures(self, *node_counts: int) -> np.ndarray:
        """Return the measure of each cell by a Gauss rule with `node_counts` nodes in x and in y."""
        (x, x_weights), (y, y_weights) = map(np.polynomial.legendre.leggauss, node_counts)
        jacobians = self._map_grid([(x + 1) / 2, (y + 1) / 2, np.array([0.5])]).jacobian
        return jacobians.reshape(-1, *node_counts) @ y_weights @ x_weights / 4

    def _map_grid(self, axis_coordinates: list[np.ndarray]) -> Image:
        """Map a tensor grid of reference points in every cell."""
        grid = np.stack(np.meshgrid(*axis_coordinates[: self.axis_count], indexing="ij"), axis=-1).reshape(
            -1, self.axis_count
        )
        return self.map_cells(
            np.tile(grid, (len(self.table_indices), 1)),
            np.repeat(np.arange(len(self.table_indices)), len(grid)),
        )

    def _compute_spans(self, widths: np.ndarray) -> np.ndarray:
        """Estimate each cell's extent on each reference axis, relative to `widths`."""
        points = self._map_grid([np.linspace(0, 1, SPAN_SAMPLE_COUNT)] * 3).points / widths
        points = points.reshape(-1, *[SPAN_SAMPLE_COUNT] * self.axis_count, 3)
        path_lengths = (
            np.linalg.norm(np.diff(points, axis=axis), axis=-1).sum(axis)
            for axis in range(1, self.axis_count + 1)
        )
        spans = np.column_stack([path.reshape(len(points), -1).max(axis=1) for path in path_lengths])
        y_substitution = self._build_y_substitution(self.table, self.table.x_bounds.mean(axis=0))[0]
        angles = np.column_stack(
            [self._build_x_substitution(self.table).compute_angles()[1], y_substitution.compute_angles()[1]]
        )
        spans[:, :2] += SPAN_PER_RADIAN * angles[self.table_indices] * self.side_lengths
        return spans

    def _build_x_substitution(self, cells: CellTable) -> CosineSubstitution:
        return CosineSubstitution(cells.x_bounds[1] - cells.x_bounds[0], *cells.gaps)

    def _build_y_substitution(
        self, cells: CellTable, x: np.ndarray
    ) -> tuple[CosineSubstitution, np.ndarray, np.ndarray]:
        """Parametrize each cell's interval of y at the abscissa `x`.

        Returns:
            The substitution, the lower end of the interval, and the distances from both ends to the
            silhouettes of both surfaces, shape (2 ends, 2 surfaces, cells).
        """
        decomposition = self.decomposition
        y_lower, y_upper = decomposition.curves.compute_heights(cells.branches, x)
        silhouette_branches = 2 * decomposition.silhouettes[cells.surfaces]
        gaps = np.maximum(
            0,
            [
                y_lower - decomposition.curves.compute_heights(silhouette_branches, x),
                decomposition.curves.compute_heights(silhouette_branches + 1, x) - y_upper,
            ],
        )
        nearest_gaps = np.where(decomposition.signs[cells.surfaces] == 0, np.inf, gaps).min(axis=1)
        return (
            CosineSubstitution(np.maximum(y_upper - y_lower, decomposition.tolerance / 1000), *nearest_gaps),
            y_lower,
            gaps,
        )

    def map_cells(self, reference: np.ndarray, cells: np.ndarray) -> Image:
        reference = reference.copy()
        side_lengths = self.side_lengths[cells]
        reference[:, :2] = self.starts[cells] + side_lengths * reference[:, :2]
        image = self._map_table_cells(reference, self.table_indices[cells])
        return image._replace(jacobian=image.jacobian * side_lengths.prod(axis=1))

    def _map_table_cells(self, reference: np.ndarray, cells: np.ndarray) -> Image:
        decomposition = self.decomposition
        table = CellTable(*(field[:, cells] for field in self.table))
        from_start, _, x_derivatives = self._build_x_substitution(table).evaluate(reference[:, 0])
        x = table.x_bounds[0] + from_start
        y_substitution, y_lower, gaps = self._build_y_substitution(table, x)
        from_start, to_end, y_derivatives = y_substitution.evaluate(reference[:, 1])
        y = y_lower + from_start
        signs = decomposition.signs[table.surfaces]
        sphere_offsets = signs * np.sqrt((gaps[0] + from_start) * (gaps[1] + to_end))
        bottoms, tops = decomposition.levels[table.surfaces] + sphere_offsets
        if self.orientations is None:
            points = decomposition.origin + decomposition.to_domain_axes(
                x, y, bottoms + reference[:, 2] * (tops - bottoms)
            )
            jacobian = (
                x_derivatives * y_derivatives * np.maximum(tops - bottoms, decomposition.tolerance / 1000)
            )
            return Image(points, jacobian, np.zeros_like(points), np.zeros(len(x)))
        balls = decomposition.balls[table.surfaces[0]]
        orientations = self.orientations[cells]
        is_plane = signs[0] == 0
        curvatures = orientations * signs[0] / balls[:, 3]
        normals = curvatures * np.array([x - balls[:, 0], y - balls[:, 1], sphere_offsets[0]])
        normals[2] += orientations * is_plane
        # By Archimedes' theorem, the area element of a sphere is radius · dx · d(angle around the x axis).
        jacobian = x_derivatives * np.where(
            is_plane, y_derivatives, balls[:, 3] * y_substitution.compute_angles()[1]
        )
        return Image(
            decomposition.origin + decomposition.to_domain_axes(x, y, tops),
            jacobian,
            decomposition.to_domain_axes(*normals),
            curvatures,
        )
