"""This module integrates over charts of up to three dimensions by h-adaptive cubature.

Each box in a chart's reference cube gets a Gauss rule and a Lobatto rule, whose difference estimates the
error. Lobatto nodes reach the faces of the box, so no discontinuity or layer lies beyond all nodes.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.polynomial import legendre

from fnm_jax.domains.domain import Chart
from fnm_jax.problems.features.search import SmallFeature
from fnm_jax.quadrature.rule import Nodes, concatenate_nodes

MAX_CUBATURE_DIMENSION = 3
# The number of nodes per axis is the largest in this range for which the initial boxes are affordable.
NODE_COUNTS = range(7, 2, -1)
INITIAL_POINT_COUNT = 2**17
# The outer Lobatto nodes lie this fraction of a box inside its faces, where the integrand is defined.
FACE_OFFSET = 1e-6
MIN_BOX_EXTENT = 2.0**-42
# Each round bisects the boxes with the largest errors, which together hold this fraction of the error.
MARKING_FRACTION = 0.8
# An axis is bisected if its Legendre tail is at least this fraction of the box's largest.
MIN_TAIL_RATIO = 0.25
# The errors of the boxes are partly independent. Their root sum of squares is counted this many times.
RANDOM_ERROR_FACTOR = 3
# Near a small feature, an initial box is at most this fraction of its width.
MAX_BOX_WIDTH_RATIO = 0.75


class IntegralEstimate(NamedTuple):
    """An estimate holds an integral, a bound on its error, and the integral of the absolute value."""

    value: float
    error: float
    magnitude: float


class _Boxes(NamedTuple):
    chart_indices: np.ndarray
    cell_indices: np.ndarray
    lower: np.ndarray  # shape (boxes, axes), in the cell's reference cube
    extent: np.ndarray  # shape (boxes, axes)


class _BoxIntegrals(NamedTuple):
    values: np.ndarray
    differences: np.ndarray  # the Gauss value minus the Lobatto value
    errors: np.ndarray
    magnitudes: np.ndarray
    rough_axes: np.ndarray  # shape (boxes, axes): the axes to bisect


def iterate_cubature(
    charts: Sequence[tuple[int, Chart]],
    evaluate_integrand: Callable[[Nodes], np.ndarray],
    max_points: int,
    features: Sequence[SmallFeature] = (),
) -> Iterator[IntegralEstimate]:
    """Yield an estimate after each round of refinement.

    Args:
        charts: unmasked charts of one dimension, each with the index that its nodes are to carry.
        evaluate_integrand: maps nodes to the integrand's values, of shape (nodes,).
        max_points: the limit on the total number of evaluations.
        features: the initial boxes are bisected until they resolve these. If `max_points` does not allow
            that, nothing is yielded.
    """
    axis_count = len(charts[0][1].lengths)
    cell_count = sum(chart.cell_count for _, chart in charts)
    node_counts = [count for count in NODE_COUNTS if 2 * count**axis_count * cell_count <= max_points // 2]
    if not node_counts:
        return
    points_per_box = 2 * node_counts[0] ** axis_count
    integrate = functools.partial(_integrate_boxes, charts, evaluate_integrand, node_counts[0])
    boxes = _build_initial_boxes(charts, INITIAL_POINT_COUNT // points_per_box)
    for feature in features:
        boxes = _refine_toward(charts, boxes, feature, max_points // points_per_box)
    remaining_boxes = max_points // points_per_box - len(boxes.lower)
    if remaining_boxes < 0:
        return
    integrals = integrate(boxes)
    while True:
        error = abs(integrals.differences.sum()) + RANDOM_ERROR_FACTOR * np.hypot.reduce(integrals.errors)
        yield IntegralEstimate(integrals.values.sum(), error, integrals.magnitudes.sum())
        split_axes = integrals.rough_axes & (boxes.extent > MIN_BOX_EXTENT)
        order = np.argsort(-integrals.errors)
        cumulative_errors = np.cumsum(integrals.errors[order])
        marked = order[: 1 + np.searchsorted(cumulative_errors, MARKING_FRACTION * cumulative_errors[-1])]
        marked = marked[split_axes[marked].any(axis=1)]
        marked = marked[np.cumsum(2 ** split_axes[marked].sum(axis=1)) <= remaining_boxes]
        if not len(marked):
            return
        children = _bisect(_Boxes(*(field[marked] for field in boxes)), split_axes[marked])
        remaining_boxes -= len(children.lower)
        replace_marked = lambda old, new, marked=marked: np.concatenate([np.delete(old, marked, axis=0), new])
        boxes = _Boxes(*map(replace_marked, boxes, children))
        integrals = _BoxIntegrals(*map(replace_marked, integrals, integrate(children)))


def _build_initial_boxes(charts: Sequence[tuple[int, Chart]], max_boxes: int) -> _Boxes:
    """Start from the charts' cells, and bisect the longest sides while at most `max_boxes` result."""
    cell_counts = [chart.cell_count for _, chart in charts]
    spans = np.vstack([chart.get_cell_spans() for _, chart in charts])
    first_rows = np.cumsum([0, *cell_counts])
    chart_indices = np.repeat(np.arange(len(charts)), cell_counts)
    cell_indices = np.arange(len(spans)) - first_rows[chart_indices]
    boxes = _Boxes(chart_indices, cell_indices, np.zeros(spans.shape), np.ones(spans.shape))
    while True:
        sides = boxes.extent * spans[first_rows[boxes.chart_indices] + boxes.cell_indices]
        split_axes = sides > sides.max() / 2
        if (2 ** split_axes.sum(axis=1)).sum() > max_boxes:
            return boxes
        boxes = _bisect(boxes, split_axes)


def _refine_toward(
    charts: Sequence[tuple[int, Chart]], boxes: _Boxes, feature: SmallFeature, max_boxes: int
) -> _Boxes:
    """Bisect the boxes near `feature` until they are no wider than it, or more than `max_boxes` result."""
    axis_count = boxes.lower.shape[1]
    stencil = np.indices([3] * axis_count).reshape(axis_count, -1).T / 2
    # The widths of a boundary feature are along tangents, and not along the coordinate axes.
    target_widths, reach = feature.widths, feature.widths
    if feature.is_boundary:
        target_widths, reach = feature.widths.min(keepdims=True), feature.widths.max(keepdims=True)
    finished = list[_Boxes]()
    while len(boxes.lower) and sum(len(part.lower) for part in (*finished, boxes)) <= max_boxes:
        points = _map_boxes(charts, boxes, stencil).points.reshape(len(boxes.lower), len(stencil), -1)
        lower, upper = points.min(axis=1), points.max(axis=1)
        # The margin covers curved boxes, and grades the boxes toward the tails of a peak.
        distances = np.maximum(lower - feature.center, feature.center - upper)
        is_near = (distances <= reach + (upper - lower) / 2).all(axis=1)
        grid = (points / target_widths).reshape(len(points), *[3] * axis_count, -1)
        spans = [np.ptp(grid, axis=1 + axis).reshape(len(grid), -1).max(axis=1) for axis in range(axis_count)]
        split_axes = is_near[:, None] & (np.transpose(spans) > MAX_BOX_WIDTH_RATIO)
        split_axes &= boxes.extent > MIN_BOX_EXTENT
        is_split = split_axes.any(axis=1)
        finished.append(_Boxes(*(field[~is_split] for field in boxes)))
        boxes = _bisect(_Boxes(*(field[is_split] for field in boxes)), split_axes[is_split])
    return _Boxes(*map(np.concatenate, zip(*finished, boxes, strict=True)))


def _map_boxes(charts: Sequence[tuple[int, Chart]], boxes: _Boxes, offsets: np.ndarray) -> Nodes:
    """Map `offsets` of the unit cube into one box after another. The weights are the Jacobians."""
    chart_nodes = []
    for chart_index in np.unique(boxes.chart_indices):
        node_label, chart = charts[chart_index]
        selected = boxes.chart_indices == chart_index
        reference = boxes.lower[selected, None] + boxes.extent[selected, None] * offsets
        # Rounding must not move a node onto the boundary, where the integrand may be infinite.
        reference = np.clip(reference.reshape(-1, offsets.shape[1]), 1e-15, 1 - 1e-15)
        image = chart.map_cells(reference, np.repeat(boxes.cell_indices[selected], len(offsets)))
        labels = np.full(len(reference), node_label)
        chart_nodes.append(Nodes(image.points, image.jacobian, image.normals, labels, image.curvatures))
    ranks = np.argsort(boxes.chart_indices, kind="stable").argsort()
    return concatenate_nodes(chart_nodes).select(
        (len(offsets) * ranks[:, None] + np.arange(len(offsets))).ravel()
    )


def _bisect(boxes: _Boxes, split_axes: np.ndarray) -> _Boxes:
    """Bisect each box along the axes that `split_axes`, of shape (boxes, axes), marks."""
    for axis in range(split_axes.shape[1]):
        box_count = len(split_axes)
        parents = np.concatenate([np.arange(box_count), np.flatnonzero(split_axes[:, axis])])
        boxes = _Boxes(*(field[parents] for field in boxes))
        split_axes = split_axes[parents]
        boxes.extent[split_axes[:, axis], axis] /= 2
        boxes.lower[box_count:, axis] += boxes.extent[box_count:, axis]
    return boxes


@functools.cache
def _build_rule_pair(node_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the Gauss and Lobatto nodes on (0, 1), and their maps from values to Legendre coefficients."""
    inner_roots = legendre.legroots(legendre.legder([*[0] * (node_count - 1), 1])).real
    lobatto_roots = np.array([2 * FACE_OFFSET - 1, *inner_roots, 1 - 2 * FACE_OFFSET])
    roots = np.array([legendre.leggauss(node_count)[0], lobatto_roots])
    return (roots + 1) / 2, np.linalg.inv(legendre.legvander(roots, node_count - 1))


def _integrate_boxes(
    charts: Sequence[tuple[int, Chart]],
    evaluate_integrand: Callable[[Nodes], np.ndarray],
    node_count: int,
    boxes: _Boxes,
) -> _BoxIntegrals:
    box_count, axis_count = boxes.lower.shape
    roots, transforms = _build_rule_pair(node_count)
    grid = np.indices([node_count] * axis_count).reshape(axis_count, -1).T
    # The coefficient of degree zero is the mean, so the first row of a transform holds the weights.
    weights = transforms[:, 0][:, grid].prod(axis=2)
    nodes = _map_boxes(charts, boxes, roots[:, grid].reshape(-1, axis_count))
    samples = (evaluate_integrand(nodes) * nodes.weights).reshape(box_count, 2, len(grid))
    samples *= boxes.extent.prod(axis=1)[:, None, None]

    gauss_values, lobatto_values = np.einsum("brp,rp->rb", samples, weights)
    differences = gauss_values - lobatto_values
    # At a kink the two values may agree by chance, so the first moments are compared too.
    moment_weights = weights[:, :, None] * (2 * roots[:, grid] - 1)
    moment_differences = samples[:, 0] @ moment_weights[0] - samples[:, 1] @ moment_weights[1]
    errors = np.hypot.reduce(np.column_stack([differences, moment_differences]), axis=1)
    lobatto_samples = samples[:, 1].reshape(box_count, *[node_count] * axis_count)
    tails = np.empty((box_count, axis_count))
    for axis in range(axis_count):
        coefficients = np.tensordot(lobatto_samples, transforms[1, -2:], (1 + axis, 1))
        tails[:, axis] = abs(coefficients).reshape(box_count, -1).sum(axis=1)
    rough_axes = tails >= MIN_TAIL_RATIO * tails.max(axis=1, keepdims=True)
    magnitudes = abs(samples[:, 0]) @ weights[0]
    return _BoxIntegrals(gauss_values, differences, errors, magnitudes, rough_axes)
