"""The default quadrature rule, which adapts to the dimension and the charts of a domain."""

import numpy as np

from fnm_jax.domains.cell_chart import CellChart
from fnm_jax.domains.domain import Chart, Domain, Image
from fnm_jax.domains.samples import Samples
from fnm_jax.quadrature.gauss import build_composite_rule
from fnm_jax.quadrature.monte_carlo import Sobol
from fnm_jax.quadrature.rule import Nodes, Rule, allocate_points, build_chart_nodes, get_sample_nodes

# Above this dimension, Sobol points replace tensor Gauss rules.
MAX_GAUSS_DIMENSIONS = 4
# The reference rule grows, up to MAX_REFERENCE_POINTS, to fit this many full tensor rules in each cell.
REFERENCE_SUBCELLS_PER_CELL = 4
MAX_REFERENCE_POINTS = 2**18


class AutomaticRule(Rule):
    """This rule is a randomized composite Gauss rule, with Sobol points as the fallback.

    Sobol points are used above MAX_GAUSS_DIMENSIONS, on masked charts, and on charts with too many cells.
    Every draw has the same size but different points, so that two draws validate each other and share
    compiled code.

    Args:
        points: The approximate number of interior points. The boundary gets about half as many.
        nodes: The maximum number of Gauss nodes per axis in a subcell of a box.
    """

    def __init__(self, points: int, nodes: int = 4) -> None:
        self.points = points
        self.nodes = nodes

    def interior(self, domain: Domain, rng: np.random.Generator) -> Nodes:
        if isinstance(domain, Samples):
            return get_sample_nodes(domain)
        if domain.dimension > MAX_GAUSS_DIMENSIONS:
            return Sobol(_round_to_power_of_two(self.points)).interior(domain, rng)
        return self._build_nodes(domain.interior_charts(), self.points, rng)

    def boundary(self, domain: Domain, rng: np.random.Generator) -> Nodes:
        charts = domain.boundary_charts()
        if domain.dimension > MAX_GAUSS_DIMENSIONS:
            points_per_chart = _round_to_power_of_two(self.points / len(charts) / 2)
            return Sobol(1, boundary_points=points_per_chart * len(charts)).boundary(domain, rng)
        return self._build_nodes(charts, self.points // 2, rng)

    def _build_nodes(self, charts: list[Chart], point_count: int, rng: np.random.Generator) -> Nodes:
        allocations = zip(charts, allocate_points(point_count, charts), strict=True)
        return build_chart_nodes(
            [self._build_chart_rule(chart, points, rng) for chart, points in allocations]
        )

    def _build_chart_rule(
        self, chart: Chart, points: float, rng: np.random.Generator
    ) -> tuple[Image, np.ndarray | float]:
        """Return the image and the reference weights of about `points` points on `chart`."""
        axis_count = len(chart.lengths)
        if not axis_count:
            return build_composite_rule(chart, np.ones((1, 0), int), 1)
        nodes = int(np.clip(round(points ** (1 / axis_count) / 2), 2, self.nodes))
        if not (chart.masked or isinstance(chart, CellChart)):
            return build_composite_rule(chart, _choose_subdivisions(chart, points, nodes), nodes, rng)
        if isinstance(chart, CellChart):
            max_nodes_per_axis = int((points / chart.cell_count) ** (1 / axis_count))
            if max_nodes_per_axis >= 2:
                nodes = min(max_nodes_per_axis, chart.node_count_factor * nodes)
                return build_composite_rule(
                    chart, _choose_cell_subdivisions(chart.spans, points / nodes**axis_count), nodes, rng
                )
        return Sobol(1).sample_chart(chart, _round_to_power_of_two(points), rng)


class _ReferenceRule(AutomaticRule):
    """This variant adds points on charts with many cells, so that each cell keeps the full order."""

    def _build_nodes(self, charts: list[Chart], point_count: int, rng: np.random.Generator) -> Nodes:
        cell_charts = [chart for chart in charts if isinstance(chart, CellChart)]
        full_point_count = sum(
            chart.cell_count * (chart.node_count_factor * self.nodes) ** len(chart.lengths)
            for chart in cell_charts
        )
        min_point_count = min(MAX_REFERENCE_POINTS, REFERENCE_SUBCELLS_PER_CELL * full_point_count)
        return super()._build_nodes(charts, max(point_count, min_point_count), rng)


# A coarse rule for validating a problem's data and classifying the problem.
PROBE_RULE = AutomaticRule(2**12)


def _choose_subdivisions(chart: Chart, points: float, nodes: int) -> np.ndarray:
    """Return the number of subcells per axis, shape (1, axes), for about `points` points in total."""
    axis_count = len(chart.lengths)
    # Dictionaries rescale a box to a cube, so only curved charts need more subcells on long axes.
    relative_lengths = (
        chart.lengths / np.exp(np.log(chart.lengths).mean()) if chart.curved else np.ones(axis_count)
    )
    subdivisions = np.maximum(2, relative_lengths * points ** (1 / axis_count) // nodes).astype(int)
    while subdivisions.prod() * nodes**axis_count < 0.85 * points:
        subdivisions[(subdivisions / relative_lengths).argmin()] += 1
    return subdivisions[None]


def _choose_cell_subdivisions(spans: np.ndarray, subcell_count: float) -> np.ndarray:
    """Return the number of subcells per cell and axis, about `subcell_count` in total.

    The density of subcells per unit of `spans` is found by geometric bisection.
    """
    # Perturb the spans, or equal cells would all subdivide at the same density and overshoot the count.
    spans = spans * np.linspace(1, 1.01, spans.size).reshape(spans.shape)
    min_density = 0.5 / spans.max()
    max_density = subcell_count / spans.max()
    for _ in range(24):
        density = np.sqrt(min_density * max_density)
        is_sufficient = np.ceil(density * spans).prod(axis=1).sum() >= 0.9 * subcell_count
        min_density, max_density = (min_density, density) if is_sufficient else (density, max_density)
    return np.ceil(max_density * spans).astype(int)


def build_reference_rule(width: int) -> tuple[Rule, np.random.Generator]:
    """Return a fine rule, and a generator with a fixed seed, to integrate a network of `width` neurons."""
    point_count = max(2**16, 32 * _round_to_power_of_two(width + 1))
    return _ReferenceRule(point_count, nodes=5), np.random.default_rng([0, 0, 1])


def _round_to_power_of_two(count: float) -> int:
    return 2 ** max(0, round(np.log2(count)))
