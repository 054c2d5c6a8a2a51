"""Composite Gauss–Legendre rules."""

import functools

import numpy as np
from numpy.polynomial import legendre

from fnm_jax.domains.domain import Chart, Domain, Image
from fnm_jax.domains.proximity import expand_ranges
from fnm_jax.inputs import arguments
from fnm_jax.quadrature.rule import MAX_POINTS, Nodes, Rule, build_chart_nodes

# A randomized rule uses the roots of Pₙ + c Pₙ₋₁, with this many values of c of each sign.
SKEW_COUNT = 64
# The largest |c|. At |c| = 1 a node lies on the boundary of the subcell, where data may be infinite.
MAX_SKEW = 0.8
# A randomized rule moves each interior breakpoint by up to this fraction of a subcell.
MAX_BREAKPOINT_JITTER = 0.25


class Gauss(Rule):
    """This is a composite tensor-product Gauss–Legendre rule. On a ball it uses spherical coordinates.

    Args:
        cells: The number of equal cells per axis. A composite shape or a mesh gets cells of about that size,
            and at least one in each cell of its charts.
        nodes: The number of points per axis in each cell, at most 100.
    """

    def __init__(self, cells: int, nodes: int) -> None:
        self.cells = arguments.validate_integer("cells", cells)
        self.nodes = arguments.validate_integer("nodes", nodes, maximum=100)

    def __repr__(self) -> str:
        return f"Gauss({self.cells}, {self.nodes})"

    def estimate_point_count(self, dimension: int) -> int:
        return (self.cells * self.nodes) ** dimension

    def interior(self, domain: Domain, rng: np.random.Generator) -> Nodes:
        return self._build_nodes(domain.interior_charts())

    def boundary(self, domain: Domain, rng: np.random.Generator) -> Nodes:
        return self._build_nodes(domain.boundary_charts())

    def _build_nodes(self, charts: list[Chart]) -> Nodes:
        subdivisions = [self._count_subdivisions(chart) for chart in charts]
        point_count = sum((counts * self.nodes).prod(axis=1, dtype=object).sum() for counts in subdivisions)
        if point_count > MAX_POINTS:
            raise ValueError(
                f"`quadrature` {self} has {point_count:,} points on this domain, "
                f"and the limit is {MAX_POINTS:,}. Lower `cells` or `nodes`, or use Sobol."
            )
        nodes = build_chart_nodes(
            [build_composite_rule(*pair, self.nodes) for pair in zip(charts, subdivisions, strict=True)]
        )
        if not any(chart.masked for chart in charts):
            return nodes
        if not nodes.weights.any():
            raise ValueError(f"`quadrature` {self} has no point on this domain. Raise `cells`, or use Sobol.")
        return nodes.select(nodes.weights > 0)

    def _count_subdivisions(self, chart: Chart) -> np.ndarray:
        # The factor below 1 prevents a rounding error from adding a subcell.
        return np.ceil(self.cells * chart.get_cell_spans() * (1 - 1e-9)).astype(int)


def build_composite_rule(
    chart: Chart, subdivisions: np.ndarray, nodes: int, rng: np.random.Generator | None = None
) -> tuple[Image, np.ndarray]:
    """Build a tensor-product rule in each subcell of the cells of `chart`.

    Args:
        chart: The chart to cover.
        subdivisions: The number of subcells per cell and axis, shape (cells, axes).
        nodes: The number of nodes per axis in a subcell.
        rng: If given, the breakpoints are jittered and each subcell gets random quasi-Gauss nodes, which
            lowers the degree of exactness by one. Without that, an axis-aligned ridge function is sampled at
            only as many distinct values as one axis has nodes.

    Returns:
        The image of the nodes, and their weights in the reference cube.
    """
    cells, starts, widths = _build_subcells(subdivisions, rng)
    subcell_count, axis_count = starts.shape
    all_roots, all_weights = _build_quasi_gauss_rules(nodes, 0 if rng is None else SKEW_COUNT)
    points = np.empty((subcell_count, *[nodes] * axis_count, axis_count))
    weights = np.ones((subcell_count, *[nodes] * axis_count))
    for axis in range(axis_count):
        rule_indices = (
            np.zeros(subcell_count, int) if rng is None else rng.integers(len(all_roots), size=subcell_count)
        )
        width = widths[:, axis, None]
        shape = (subcell_count, *np.where(np.arange(axis_count) == axis, nodes, 1))
        points[..., axis] = (starts[:, axis, None] + width * all_roots[rule_indices]).reshape(shape)
        weights *= (width * all_weights[rule_indices]).reshape(shape)
    image = chart.map_cells(points.reshape(weights.size, axis_count), np.repeat(cells, nodes**axis_count))
    return image, weights.ravel()


def _build_subcells(subdivisions: np.ndarray, rng: np.random.Generator | None) -> tuple[np.ndarray, ...]:
    """Return each subcell's cell index, and its lower corner and widths in the reference cube."""
    cells, offsets = expand_ranges(subdivisions.prod(axis=1))
    starts, widths = np.empty((2, len(cells), subdivisions.shape[1]))
    for axis, counts in enumerate(subdivisions.T):
        breakpoints = _build_breakpoints(counts, rng)
        strides = subdivisions[:, axis + 1 :].prod(axis=1)
        left_indices = (np.cumsum(counts + 1) - counts - 1)[cells] + offsets // strides[cells] % counts[cells]
        starts[:, axis] = breakpoints[left_indices]
        widths[:, axis] = np.diff(breakpoints)[left_indices]
    return cells, starts, widths


def _build_breakpoints(counts: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
    """Return the concatenated breakpoints of partitions of [0, 1] into `counts[i]` subintervals."""
    partition_indices, offsets = expand_ranges(counts + 1)
    is_interior = (offsets > 0) & (offsets < counts[partition_indices])
    breakpoints = np.sign(offsets).astype(float)
    offsets = offsets[is_interior]
    counts = counts[partition_indices[is_interior]]
    breakpoints[is_interior] = (
        offsets * (1 / counts)
        if rng is None
        else (offsets + rng.uniform(-MAX_BREAKPOINT_JITTER, MAX_BREAKPOINT_JITTER, len(offsets))) / counts
    )
    return breakpoints


@functools.cache
def _build_quasi_gauss_rules(nodes: int, skew_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the nodes and weights on (0, 1) of the rules at the roots of Pₙ + c Pₙ₋₁, with n = `nodes`.

    Both have shape (2 · skew_count + 1, nodes), with one row per value of c. The Gauss rule has c = 0.
    """
    skews = MAX_SKEW * np.arange(-skew_count, skew_count + 1) / max(skew_count, 1)
    roots = np.array([legendre.legroots([*[0] * (nodes - 1), skew, 1]).real for skew in skews])
    weights = 1 / (legendre.legvander(roots, nodes - 1) ** 2 @ (2 * np.arange(nodes) + 1))
    return (roots + 1) / 2, weights
