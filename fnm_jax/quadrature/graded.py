"""Quadrature on subdivisions that are graded toward the centers of localized neurons."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.polynomial import legendre

from fnm_jax.domains.domain import Chart, Domain, Image
from fnm_jax.quadrature.monte_carlo import draw_shifted_sobol_points
from fnm_jax.quadrature.rule import Nodes, Rule

# A leaf is bisected until its sides are at most this fraction of the local length scale.
MAX_LOCAL_LENGTH_FRACTION = 0.8
# Its sides must also be at most this fraction of the domain's size.
MAX_DOMAIN_SIZE_FRACTION = 0.2
MAX_BISECTIONS = 48
# By the number of axes of a chart, how often one side may be bisected before the leaf is probed again.
BISECTIONS_PER_LEVEL = {1: 3, 2: 2}
# Above this dimension, cells are not bisected.
MAX_SUBDIVISION_DIMENSION = 3
# A leaf's estimated measure is at least this fraction of its box's, since the probes can miss a sliver.
MIN_MEASURE_FRACTION = 0.05
# The foci are subsampled so that there are at most about this many pairs of a focus and a leaf.
MAX_FOCUS_LEAF_PAIRS = 2**21
# Beyond this stride of the subsample, more of the points are distributed equally over the length scales.
MAX_FULL_STRIDE = 2
# The expected number of leaves per edge that are refined further at each level.
MAX_REFINED_LEAVES_PER_EDGE = 32
# This fraction of the points that are allocated to foci is distributed equally over the length scales.
SCALE_UNIFORM_FRACTION = 0.25


class RefinementEdges(NamedTuple):
    """This record holds the 3D edges toward which a subdivision is graded.

    Attributes:
        ends: The endpoints, shape (edges, 2, 3).
        widths: The smallest length scale that the neurons of each edge resolve.
        reaches: The largest such length scale.
        counts: The number of neurons of each edge.
    """

    ends: np.ndarray
    widths: np.ndarray
    reaches: np.ndarray
    counts: np.ndarray


def compute_segment_distances(segments: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the distances from `segments`, shape (m, 2, d), to `points`, shape (n, d), as an m × n array."""
    distances = np.empty((len(segments), len(points)))
    for row, (start, end) in zip(distances, segments, strict=True):
        offsets = points - start
        chord = end - start
        offsets -= np.clip(offsets @ chord / (chord @ chord), 0, 1)[:, None] * chord
        row[:] = np.sqrt(np.einsum("pi,pi->p", offsets, offsets))
    return distances


class RefinementCenters:
    """These are the foci toward which a subdivision is graded, one per localized neuron.

    Args:
        points: The centers, shape (n, d).
        widths: The length scale that each neuron resolves, shape (n,).
        edges: The 3D edges that are refined too, if any.
        weights: The number of neurons that each center stands for, shape (n,). The default is one.
    """

    def __init__(
        self,
        points: np.ndarray,
        widths: np.ndarray,
        edges: RefinementEdges | None = None,
        weights: np.ndarray | None = None,
    ) -> None:
        from scipy.spatial import KDTree  # slow to import, and not always needed

        self.points = points
        self.widths = widths
        self.weights = np.ones(len(widths)) if weights is None else weights
        self.edges = edges if edges and len(edges.ends) else None
        # With the width as an extra coordinate, a nearest-neighbor distance is hypot(distance, width).
        rows = [np.column_stack([points, widths])]
        if self.edges:
            rows += [np.insert(self.edges.ends[:, end], 3, self.edges.widths, axis=1) for end in (0, 1)]
        self._tree = KDTree(np.vstack(rows))

    def join(self, other: "RefinementCenters") -> "RefinementCenters":
        """Return these centers and edges, and the centers of `other`."""
        points, widths = np.vstack([self.points, other.points]), np.append(self.widths, other.widths)
        return RefinementCenters(points, widths, self.edges, np.append(self.weights, other.weights))

    def compute_length_scales(self, points: np.ndarray) -> np.ndarray:
        """Return the local length scale at `points`: the minimum of hypot(distance, width) over all foci."""
        lengths = self.compute_point_length_scales(points)
        return (
            lengths
            if self.edges is None
            else np.minimum(lengths, self.compute_edge_length_scales(points).min(axis=0))
        )

    def compute_point_length_scales(self, points: np.ndarray) -> np.ndarray:
        """Return the length scale due to the centers and the endpoints of edges, shape (n,)."""
        return self._tree.query(np.pad(points, [(0, 0), (0, 1)]))[0]

    def compute_edge_length_scales(self, points: np.ndarray) -> np.ndarray:
        """Return the length scale due to each edge, shape (edges, n)."""
        assert self.edges
        return np.hypot(compute_segment_distances(self.edges.ends, points), self.edges.widths[:, None])


class _Leaves(NamedTuple):
    """The leaves of a subdivision are boxes in the reference cubes of a chart's cells."""

    chart_indices: np.ndarray
    cells: np.ndarray
    lower: np.ndarray
    extent: np.ndarray
    centers: np.ndarray  # in the coordinates of the domain
    measures: np.ndarray  # an estimate, multiplied by `multiplicities`
    multiplicities: np.ndarray  # the number of leaves that each represents after subsampling


class Subdivision:
    """A subdivision splits charts into leaves whose size decreases toward the foci.

    Args:
        charts: The charts to subdivide, all with the same number of axes.
        global_neuron_counts: For each chart, the number of neurons that are not localized. It weights the
            uniform component of the sampling density.
        foci: The centers and edges to refine toward.
        domain_size: The length that bounds the size of a leaf far from the foci.
    """

    def __init__(
        self,
        charts: Sequence[Chart],
        global_neuron_counts: np.ndarray,
        foci: RefinementCenters,
        domain_size: float,
    ) -> None:
        self.charts = charts
        self._global_neuron_counts = global_neuron_counts
        self._foci = foci
        self._leaves = _refine_charts(charts, foci, domain_size)
        self._chart_indices = self._leaves.chart_indices
        self.axes = self._leaves.lower.shape[1]

    def __len__(self) -> int:
        return len(self._chart_indices)

    @functools.cached_property
    def _probabilities(self) -> np.ndarray:
        """The sampling probability of each leaf. Each focus distributes its mass by a Poisson kernel."""
        foci = self._foci
        centers = self._leaves.centers
        measures = self._leaves.measures
        masses = (
            measures
            * (self._global_neuron_counts / np.bincount(self._chart_indices, measures))[self._chart_indices]
        )
        if len(foci.widths):
            from scipy.spatial.distance import cdist

            stride = 1 + len(foci.widths) * len(self) // MAX_FOCUS_LEAF_PAIRS
            subset = slice(None, None, stride)
            # A sparse subsample would starve the foci that it omits.
            poisson_fraction = (1 - SCALE_UNIFORM_FRACTION) * min(1, MAX_FULL_STRIDE / stride) ** 0.5
            squared_distances = (
                cdist(foci.points[subset], centers, "sqeuclidean") + foci.widths[subset, None] ** 2
            )
            # Repeated multiplication is several times faster than a fractional power.
            kernels: np.ndarray = functools.reduce(
                np.multiply, [1 / np.sqrt(squared_distances)] * (self.axes + 1)
            )
            poisson_masses = foci.weights[subset] / (kernels @ measures) @ kernels * measures
            scale_uniform_masses = measures / foci.compute_point_length_scales(centers) ** self.axes
            for fraction, component in (
                (poisson_fraction, poisson_masses),
                (1 - poisson_fraction, scale_uniform_masses),
            ):
                masses += fraction * foci.weights.sum() * component / component.sum()
        edges = foci.edges
        if edges:
            lengths = foci.compute_edge_length_scales(centers)
            kernels = measures / lengths ** (self.axes - 1) / (1 + (lengths / edges.reaches[:, None]) ** 2)
            masses += edges.counts / kernels.sum(axis=1) @ kernels
        return masses / masses.sum()

    def sample_nodes(self, point_count: int, rng: np.random.Generator) -> Nodes:
        """Return exactly `point_count` Sobol nodes. Any contiguous slice has the same distribution."""
        cumulative = np.cumsum(self._probabilities)
        sample_count = point_count
        while True:
            unit_points = draw_shifted_sobol_points(sample_count, 1 + self.axes, rng)
            leaves = np.minimum(np.searchsorted(cumulative, unit_points[:, 0]), len(self) - 1)
            nodes = self._map_to_nodes(leaves, unit_points[:, 1:], 1 / self._probabilities[leaves])
            accepted = np.flatnonzero(nodes.weights)[:point_count]
            if len(accepted) == point_count:
                nodes = nodes._replace(weights=nodes.weights / (accepted[-1] + 1))
                return nodes.select(accepted)
            sample_count *= 2

    def build_gauss_nodes(self, nodes: int) -> Nodes:
        """Return a tensor Gauss rule with `nodes` points per axis in each leaf."""
        roots, weights = legendre.leggauss(nodes)
        grid = np.indices([nodes] * self.axes).reshape(self.axes, nodes**self.axes).T
        leaves, grid_indices = np.divmod(np.arange(len(self) * len(grid)), len(grid))
        all_nodes = self._map_to_nodes(
            leaves, (roots[grid[grid_indices]] + 1) / 2, (weights[grid[grid_indices]] / 2).prod(axis=1)
        )
        return all_nodes.select(all_nodes.weights > 0)

    def _map_to_nodes(self, leaves: np.ndarray, local_points: np.ndarray, weights: np.ndarray) -> Nodes:
        """Map `local_points` of the unit cube, with `weights`, through the leaves with indices `leaves`."""
        chart_indices, cells, lower, extent = (field[leaves] for field in self._leaves[:4])
        image = _map_cells(self.charts, chart_indices, lower + extent * local_points, cells)
        weights = weights * image.jacobian * extent.prod(axis=1) * self._leaves.multiplicities[leaves]
        return Nodes(image.points, weights, image.normals, chart_indices, image.curvatures)


def _map_cells(
    charts: Sequence[Chart], chart_indices: np.ndarray, reference: np.ndarray, cells: np.ndarray
) -> Image:
    """Apply `Chart.map_cells` of each point's chart."""
    order = chart_indices.argsort(kind="stable")
    indices, starts = np.unique(chart_indices[order], return_index=True)
    parts = zip(
        indices, np.split(reference[order], starts[1:]), np.split(cells[order], starts[1:]), strict=True
    )
    images = [charts[index].map_cells(*arguments) for index, *arguments in parts]
    positions = np.empty_like(order)
    positions[order] = np.arange(len(order))
    return Image(*(np.concatenate(field)[positions] for field in zip(*images, strict=True)))


def _refine_charts(charts: Sequence[Chart], foci: RefinementCenters, domain_size: float) -> _Leaves:
    """Bisect the cells of `charts` until every leaf resolves the local length scale of `foci`."""
    axis_count = len(charts[0].lengths)
    chart_indices = np.repeat(np.arange(len(charts)), [chart.cell_count for chart in charts])
    cells = np.concatenate([np.arange(chart.cell_count) for chart in charts])
    multiplicities = np.ones(len(cells))
    finished = []
    rng = np.random.default_rng(0 if foci.edges is None else foci.edges.counts)
    lower = np.zeros((len(cells), axis_count))
    extent = np.ones((len(cells), axis_count))
    # The probes are the center of a leaf and one point toward each of its faces.
    probes = 0.5 + 0.4 * np.vstack([np.zeros(axis_count), np.eye(axis_count), -np.eye(axis_count)])
    for level in range(MAX_BISECTIONS + 1):
        leaf_count = len(cells)
        reference = lower + extent * probes[:, None]
        reference = reference.reshape(len(probes) * leaf_count, axis_count)
        image = _map_cells(
            charts, np.tile(chart_indices, len(probes)), reference, np.tile(cells, len(probes))
        )
        points = image.points.reshape(len(probes), leaf_count, -1)
        jacobians = image.jacobian.reshape(-1, leaf_count)
        probe_distances = np.linalg.norm(points[1:] - points[0], axis=2).reshape(2, axis_count, leaf_count)
        side_lengths = probe_distances.sum(axis=0).T / 0.8
        max_lengths = np.minimum(
            MAX_LOCAL_LENGTH_FRACTION * foci.compute_length_scales(points[0]),
            MAX_DOMAIN_SIZE_FRACTION * domain_size,
        )
        should_bisect = (side_lengths > max_lengths[:, None]) & (extent > 0.5**MAX_BISECTIONS)
        should_bisect &= level < MAX_BISECTIONS and points.shape[2] <= MAX_SUBDIVISION_DIMENSION
        measures = np.maximum(
            jacobians.mean(axis=0) * extent.prod(axis=1), MIN_MEASURE_FRACTION * side_lengths.prod(axis=1)
        )
        is_final = ~should_bisect.any(axis=1)
        leaves = _Leaves(
            chart_indices, cells, lower, extent, points[0], measures * multiplicities, multiplicities
        )
        finished.append(_Leaves(*(field[is_final] for field in leaves)))
        if is_final.all():
            break
        if foci.edges:
            # Along an edge the leaf count would double at each level, so refine only a random subset and
            # increase its multiplicities.
            point_length_scales = foci.compute_point_length_scales(points[0])
            is_along_edge = ~is_final & (point_length_scales > 3 * side_lengths.max(axis=1))
            max_refined_count = MAX_REFINED_LEAVES_PER_EDGE * len(foci.edges.ends)
            counts = np.bincount(chart_indices, is_along_edge)[chart_indices]
            keep_probability = np.minimum(1, max_refined_count / np.maximum(1, counts))
            is_final = is_final | is_along_edge & (rng.random(leaf_count) > keep_probability)
            multiplicities = np.where(is_along_edge, multiplicities / keep_probability, multiplicities)
            if is_final.all():
                break
        # The number of levels dominates the cost where the leaves are few, so bisect a long side again.
        repeat_count = BISECTIONS_PER_LEVEL.get(axis_count, 1) if foci.edges is None else 1
        is_long = lambda repeat: side_lengths > 2**repeat * max_lengths[:, None]  # noqa: B023
        should_bisect = np.hstack([should_bisect & is_long(repeat) for repeat in range(repeat_count)])
        chart_indices, cells, lower, extent, should_bisect, multiplicities = (
            field[~is_final] for field in (chart_indices, cells, lower, extent, should_bisect, multiplicities)
        )
        for column in range(should_bisect.shape[1]):
            axis = column % axis_count
            extent[should_bisect[:, column], axis] /= 2
            parent_indices = np.concatenate([np.arange(len(cells)), np.flatnonzero(should_bisect[:, column])])
            is_upper_half = np.arange(len(parent_indices)) >= len(cells)
            shifts = np.outer(is_upper_half, np.eye(axis_count)[axis]) * extent[parent_indices]
            chart_indices, cells, extent, should_bisect, multiplicities = (
                field[parent_indices]
                for field in (chart_indices, cells, extent, should_bisect, multiplicities)
            )
            lower = lower[parent_indices] + shifts
    leaves = _Leaves(*map(np.concatenate, zip(*finished, strict=True)))
    order = leaves.chart_indices.argsort(kind="stable")
    return _Leaves(*(field[order] for field in leaves))


class GradedRule(Rule):
    """This rule samples its nodes from a subdivision of the interior and one of the boundary."""

    def __init__(self, inner: Subdivision, outer: Subdivision, points: int, boundary_points: int) -> None:
        self.inner = inner
        self.outer = outer
        self.points = points
        self.boundary_points = boundary_points

    def interior(self, domain: Domain, rng: np.random.Generator) -> Nodes:
        return self.inner.sample_nodes(self.points, rng)

    def boundary(self, domain: Domain, rng: np.random.Generator) -> Nodes:
        return self.outer.sample_nodes(self.boundary_points, rng)
