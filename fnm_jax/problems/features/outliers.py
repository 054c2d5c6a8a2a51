"""The search for outliers: points at which a data function differs from its values nearby.

A function that JAX can trace is bounded on a tree of boxes, and a box is split while the bounds on it far
exceed the sampled values. Any other function is sampled densely, and so is one with approximate bounds.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fnm_jax.domains.box import Box
from fnm_jax.domains.domain import Chart, Domain, Image
from fnm_jax.domains.shape import Shape
from fnm_jax.inputs.interval_rules import UnsupportedProgramError
from fnm_jax.inputs.intervals import IntervalEvaluation, count_equations
from fnm_jax.inputs.pointwise import evaluate_at_points, trace_pointwise
from fnm_jax.runtime.compiled import get_machine_epsilon

# By the number of axes of a chart: the boxes per axis at the root, and the children per axis of a split.
ROOT_DIVISIONS = {1: 32, 2: 12, 3: 6}
SPLIT_DIVISIONS = {1: 16, 2: 4, 3: 2}
# With more axes the root is one box, and a split bisects this many of the longest sides.
MAX_SPLIT_AXES = 3
# The `max_variation` of an `IntervalEvaluation` on such a grid, and per axis on a single root box.
MAX_VARIATION = 8.0
MAX_VARIATION_PER_AXIS = 16.0
# Boxes are split down to this side in the reference cube.
MIN_BOX_SIDE = 2.0**-28
# A bound is consistent with the samples if it exceeds their range by at most this multiple of that range.
MAX_OVERESTIMATE = 2.0
# Infinite bounds on this many coarse levels may be overestimates, so those boxes are split.
POLE_LEVEL_COUNT = 2
# The most boxes that one level splits. It is lowered so that samples × variable entries stays below a limit.
MAX_SPLIT_BOXES = 128
MIN_SPLIT_BOXES = 4
MAX_ENTRIES_PER_LEVEL = 2**19
SMALL_LEVEL_BOXES = 512
# A sample is an outlier if it is this many median absolute deviations from the median.
MIN_OUTLIER_DEVIATION = 6.0
# A deviation below this fraction of the bounds on its box is rounding noise from a cancellation.
MIN_RELATIVE_DEVIATION = 1e-10
MAX_OUTLIERS = 256
# The number of samples of a function that cannot be bounded, if it takes arrays of points and if it does not.
VECTORIZED_SAMPLE_COUNT = 2**18
POINTWISE_SAMPLE_COUNT = 2**14
# Where all of those have one value, the count grows by this factor.
CONSTANT_SAMPLE_FACTOR = 16
# A jaxpr with more equations than this gets the smaller count.
MAX_FAST_EQUATIONS = 200
SAMPLES_PER_BOX = 16


@dataclasses.dataclass
class SearchedData:
    """One data function, on the interior or on the boundary of `domain`."""

    function: Callable[[Any], Any]
    domain: Domain
    is_boundary: bool
    chart_indices: Sequence[int] = ()  # of the boundary charts to search, if not all

    def __post_init__(self) -> None:
        self.program = trace_pointwise(self.function, self.domain.dimension)
        self.axis_count = self.domain.dimension - self.is_boundary

    @functools.cached_property
    def charts(self) -> list[Chart]:
        """The charts of the boundary, or that of the bounding box."""
        if self.is_boundary:
            charts = self.domain.boundary_charts()
            return [charts[index] for index in self.chart_indices] or charts
        return Box(self.domain.lower, self.domain.upper).interior_charts()

    @functools.cached_property
    def is_vectorized(self) -> bool:
        """Whether an untraceable function maps an array of shape (d, points) to its pointwise values."""
        domain = self.domain
        points = np.random.default_rng(0).uniform(domain.lower, domain.upper, (67, domain.dimension))
        # The function was written for one point, so it may fail on an array in any way.
        with contextlib.suppress(Exception), np.errstate(all="ignore"):
            values = np.asarray(self.function(points.T.copy()), float)
            expected = np.array([self.function(point) for point in points], float)
            return values.shape == expected.shape == (67,) and np.allclose(values, expected, 1e-12, 0, True)
        return False

    def contains(self, points: np.ndarray, normals: np.ndarray) -> np.ndarray:
        """Return which `points` lie in the domain, or on a part of its boundary that has these `normals`."""
        domain = self.domain
        if not self.is_boundary:
            return domain.inside(points)
        offsets = (1e-12 * domain.half_diagonal + 8 * domain.tolerance) * normals
        is_inside = domain.inside(np.vstack([points - offsets, points + offsets])).reshape(2, -1)
        return is_inside[0] & ~is_inside[1]

    def evaluate(self, points: np.ndarray, normals: np.ndarray) -> np.ndarray:
        """Return the values, of shape (..., entries), at `points` of shape (..., d), or NaN outside."""
        flat_points = points.reshape(-1, points.shape[-1])
        mask = self.contains(flat_points, np.broadcast_to(normals, points.shape).reshape(flat_points.shape))
        if not mask.any():
            return np.full((*points.shape[:-1], 1), np.nan)
        with np.errstate(all="ignore"):
            if self.program is not None:
                samples = evaluate_at_points(self.function, flat_points[mask])
            elif self.is_vectorized:
                samples = np.asarray(self.function(flat_points[mask].T.copy()))
            else:
                samples = np.array([self.function(point) for point in flat_points[mask]])
        samples = samples.reshape(len(samples), -1)
        values = np.full((len(mask), samples.shape[1]), np.nan)
        values[mask] = np.where(np.isfinite(samples), samples, np.nan)
        return values.reshape(*points.shape[:-1], -1)


class _Boxes(NamedTuple):
    """Boxes of one size, in the reference cubes of the cells of some charts. They are sorted by chart."""

    charts: np.ndarray
    cells: np.ndarray
    lower: np.ndarray  # shape (boxes, axes)
    sides: np.ndarray  # shape (axes,)

    def select(self, indices: np.ndarray) -> "_Boxes":
        return _Boxes(self.charts[indices], self.cells[indices], self.lower[indices], self.sides)

    def split(self, divisions: np.ndarray) -> "_Boxes":
        """Return the children of every box, with `divisions` of them along each axis."""
        count, sides = divisions.prod(), self.sides / divisions
        strides = np.cumprod(divisions) // divisions
        offsets = np.arange(count)[:, None] // strides % divisions * sides
        lower = (self.lower[:, None] + offsets).reshape(-1, len(sides))
        return _Boxes(self.charts.repeat(count), self.cells.repeat(count), lower, sides)

    def map_points(self, charts: list[Chart], local_points: np.ndarray) -> Image:
        """Map points of the unit cube into each box. The fields of the image start with (boxes, points)."""
        reference = (self.lower[:, None] + self.sides * local_points).clip(0, 1)
        count = reference.shape[1]
        images = []
        for index in np.unique(self.charts):
            mask = self.charts == index
            rows = reference[mask].reshape(-1, len(self.sides))
            images.append(charts[index].map_cells(rows, self.cells[mask].repeat(count)))
        fields = map(np.concatenate, zip(*images, strict=True))
        return Image(*(field.reshape(-1, count, *field.shape[1:]) for field in fields))


class _Outliers(NamedTuple):
    image: Image
    deviations: np.ndarray


def find_outliers(data: SearchedData) -> Image:
    """Return points at which `data` may have a small feature."""
    if data.program is not None:
        with contextlib.suppress(UnsupportedProgramError):
            outliers, is_approximate = _search_tree(data)
            if is_approximate:
                return Image(*map(np.concatenate, zip(outliers, _search_samples(data), strict=True)))
            return outliers
    return _search_samples(data)


def build_root_boxes(data: SearchedData, box_count: float) -> _Boxes:
    """Divide the cells of all charts into about `box_count` boxes, and at least one each."""
    cell_counts = [chart.cell_count for chart in data.charts]
    charts = np.repeat(np.arange(len(cell_counts)), cell_counts)
    cells = np.concatenate([*map(np.arange, cell_counts)])
    boxes = _Boxes(charts, cells, np.zeros((len(cells), data.axis_count)), np.ones(data.axis_count))
    divisions = max(1, int((box_count / len(cells)) ** (1 / data.axis_count) + 1e-9))
    return boxes.split(np.full(data.axis_count, divisions))


def _build_stencil(axis_count: int) -> np.ndarray:
    """Return the sample points of a box, in the unit cube. They include two opposite corners."""
    if axis_count in ROOT_DIVISIONS:
        nodes = np.linspace(0, 1, 5 if axis_count == 1 else 3)
        return nodes[np.indices([len(nodes)] * axis_count).reshape(axis_count, -1).T]
    corners = np.random.default_rng(0).integers(2, size=(3, axis_count))
    return np.vstack([np.full(axis_count, 0.5), corners, 1 - corners])


def _compute_bounding_boxes(data: SearchedData, image: Image) -> tuple[np.ndarray, np.ndarray]:
    """Return the corners, of shape (d, boxes), of axis-aligned boxes that contain the images of boxes."""
    lower, upper = image.points.min(axis=1), image.points.max(axis=1)
    if not data.is_boundary:
        return lower.T, upper.T
    sagittas = abs(image.curvatures).max(axis=1) * ((upper - lower) ** 2).sum(axis=1) / 16
    return lower.T - sagittas, upper.T + sagittas


def _search_tree(data: SearchedData) -> tuple[Image, bool]:
    """Return the outliers, and whether some of the bounds were only approximate."""
    axis_count, domain = data.axis_count, data.domain
    has_grid = axis_count in ROOT_DIVISIONS
    max_variation = MAX_VARIATION if has_grid else MAX_VARIATION_PER_AXIS * axis_count
    root_count = ROOT_DIVISIONS.get(axis_count, 1) ** axis_count * (4 if data.is_boundary and has_grid else 1)
    boxes, stencil = build_root_boxes(data, root_count), _build_stencil(axis_count)
    design = np.insert(stencil, 0, 1, axis=1)
    detrend = lambda values: (
        values - design @ (np.linalg.pinv(design) @ np.nan_to_num(values, posinf=0, neginf=0))
    )
    rng = np.random.default_rng(0)
    outliers, parent_values = list[_Outliers](), None
    for level in itertools.count():
        image = boxes.map_points(data.charts, stencil)
        lower, upper = _compute_bounding_boxes(data, image)
        bounds = IntervalEvaluation(data.program, lower, upper, max_variation)
        if bounds.output.sharpness is None:
            break
        with np.errstate(invalid="ignore"):
            ranges = (bounds.output.upper - bounds.output.lower).reshape(-1, len(boxes.cells)).max(axis=0)
        # Below the root every box is sampled, since all children of a box may be smooth on their own scale.
        is_active = (ranges != 0) & ((bounds.output.sharpness > 0) | (parent_values is not None))
        if parent_values is not None and not data.is_boundary and isinstance(domain, Shape):
            radius = float(np.linalg.norm(upper - lower, axis=0).max())
            is_active &= domain.contains_with_tolerance((lower + upper).T / 2, radius)
        active = np.flatnonzero(is_active)
        if not len(active):
            break
        image = Image(*(field[active] for field in image))
        points = image.points.reshape(-1, domain.dimension).T
        samples = IntervalEvaluation(data.program, points, points, max_variation)
        values = samples.output.lower.reshape(-1, len(active), len(stencil)).transpose(1, 2, 0)
        reference = values if parent_values is None else parent_values[active]
        noise_levels = MIN_RELATIVE_DEVIATION * np.nan_to_num(ranges[active], posinf=0)
        noise_levels += 1e-12 * np.nan_to_num(abs(values), posinf=0).max(axis=(1, 2))
        outliers.append(_find_deviating_samples(image, values, reference, noise_levels))
        if has_grid:
            # A weak peak on a steep background stands out only from the linear fit on its box.
            outliers.append(_find_deviating_samples(image, detrend(values), detrend(reference), noise_levels))
        excesses = _measure_excesses(bounds, samples, active, is_fine=level >= POLE_LEVEL_COUNT)
        if not excesses.any() or boxes.sides.max() <= max(MIN_BOX_SIDE, get_machine_epsilon()):
            break
        entry_count = len(stencil) * sum(variable.lower[..., 0].size for variable in bounds.intermediates)
        split_count, divisions = _plan_split(boxes, int(np.count_nonzero(excesses)), entry_count)
        # Ties are broken at random, so that the boxes along a film do not gather at one of its ends.
        selected = np.sort(np.argsort(-excesses * rng.uniform(1, 1.01, len(excesses)))[:split_count])
        boxes = boxes.select(active[selected]).split(divisions)
        max_variation = MAX_VARIATION
        parent_values = values[selected].repeat(divisions.prod(), axis=0)
    image = _select_largest(outliers) if outliers else Image(*(field[:0, 0] for field in image))
    return image, bounds.is_approximate


def _plan_split(boxes: _Boxes, candidate_count: int, entries_per_box: int) -> tuple[int, np.ndarray]:
    """Return how many of `candidate_count` boxes are split, and the number of children along each axis."""
    axis_count = len(boxes.sides)
    split_axes = np.argsort(-boxes.sides)[:MAX_SPLIT_AXES]
    affordable_count = MAX_ENTRIES_PER_LEVEL // entries_per_box
    division = SPLIT_DIVISIONS.get(axis_count, 2)
    split_count = np.clip(affordable_count // division ** len(split_axes), MIN_SPLIT_BOXES, MAX_SPLIT_BOXES)
    split_count = min(candidate_count, int(split_count))
    # A level of few boxes costs no less than one of SMALL_LEVEL_BOXES, so few boxes are split more finely.
    while split_count * (2 * division) ** len(split_axes) <= min(affordable_count, SMALL_LEVEL_BOXES):
        division *= 2
    divisions = np.ones(axis_count, int)
    divisions[split_axes] = division
    return split_count, divisions


def _measure_excesses(
    bounds: IntervalEvaluation, samples: IntervalEvaluation, active: np.ndarray, *, is_fine: bool
) -> np.ndarray:
    """Return for each `active` box how far its bounds exceed its samples, summed over the suspect variables.

    Each variable is compared separately, so that a large smooth term cannot mask a small peak. On boxes
    that are `is_fine`, an infinite bound is taken for a pole, which its tails reveal, and does not count.
    """
    excesses = np.zeros(len(active))
    for bounded, sampled in zip(bounds.intermediates, samples.intermediates, strict=True):
        is_suspect = bounded.is_suspect[active]
        if not is_suspect.any():
            continue
        lower, upper = (end[..., active].reshape(-1, len(active)).clip(-1e300, 1e300) for end in bounded[:2])
        # NumPy reduces a leading axis far faster than a short trailing one.
        values = sampled.lower.reshape(len(lower), len(active), -1).transpose(2, 0, 1).copy()
        smallest, largest = np.fmin.reduce(values), np.fmax.reduce(values)
        with np.errstate(all="ignore"):
            margin = MAX_OVERESTIMATE * (largest - smallest) + 1e-12 * abs(largest)
            excess = np.fmax(np.maximum(upper - largest, smallest - lower) - margin, 0) * is_suspect
            is_counted = (upper - lower < 1e300) | (not is_fine)
            scale = np.where(is_counted, upper - lower, 0).max(axis=1, keepdims=True)
            excesses += np.where(is_counted & (excess > 1e-14 * scale), np.fmin(excess / scale, 1), 0).sum(
                axis=0
            )
    return excesses


def _compute_medians(values: np.ndarray) -> np.ndarray:
    """Return the medians along axis 1, ignoring NaN. It keeps that axis."""
    middle = (~np.isnan(values)).sum(axis=1, keepdims=True) // 2
    return np.take_along_axis(np.sort(values, axis=1), middle.clip(max=values.shape[1] - 1), axis=1)


def _find_deviating_samples(
    image: Image, values: np.ndarray, reference: np.ndarray, noise_levels: np.ndarray
) -> _Outliers:
    """Return the sample of each box that deviates most from the `reference` values, if it is an outlier.

    Args:
        image: the sample points of the boxes.
        values, reference: of shape (boxes, samples, entries). The latter are the usual values near each box.
        noise_levels: for each box, the deviation that rounding may cause.
    """
    with np.errstate(invalid="ignore"):
        medians = _compute_medians(reference)
        deviations = abs(values - medians)
        thresholds = MIN_OUTLIER_DEVIATION * _compute_medians(abs(reference - medians))
        is_outlier = np.isfinite(deviations) & (deviations > thresholds + 1e-12 * abs(medians))
    deviations = np.where(is_outlier, deviations, 0).max(axis=2)
    boxes = np.flatnonzero(deviations.max(axis=1) > noise_levels)
    samples = deviations[boxes].argmax(axis=1)
    return _Outliers(Image(*(field[boxes, samples] for field in image)), deviations[boxes, samples])


def _select_largest(levels: Sequence[_Outliers]) -> Image:
    """Return the outliers with the largest deviations, in equal numbers from each level."""
    dimension = levels[0].image.points.shape[1]
    # The cost of measuring an outlier grows as the square of the dimension.
    max_count = math.ceil(MAX_OUTLIERS * min(1, (MAX_SPLIT_AXES / dimension) ** 2))
    ranks = np.concatenate([np.argsort(-level.deviations).argsort() for level in levels])
    selected = np.argsort(ranks, kind="stable")[:max_count]
    fields = zip(*(level.image for level in levels), strict=True)
    return Image(*(np.concatenate(field)[selected] for field in fields))


def _search_samples(data: SearchedData) -> Image:
    is_fast = (
        data.is_vectorized if data.program is None else count_equations(data.program) <= MAX_FAST_EQUATIONS
    )
    sample_count = (VECTORIZED_SAMPLE_COUNT if is_fast else POINTWISE_SAMPLE_COUNT) // 4**data.is_boundary
    sample_count //= math.ceil(data.axis_count / MAX_SPLIT_AXES)
    rng = np.random.default_rng(0)
    for factor in 1, CONSTANT_SAMPLE_FACTOR:
        boxes = build_root_boxes(data, factor * sample_count / SAMPLES_PER_BOX)
        count = max(4, factor * sample_count // len(boxes.cells))
        image = boxes.map_points(data.charts, rng.random((len(boxes.cells), count, data.axis_count)))
        values = data.evaluate(image.points, image.normals)
        rows = values.reshape(-1, values.shape[-1])
        if (np.fmin.reduce(rows) < np.fmax.reduce(rows)).any():
            break
    return _select_largest([_find_deviating_samples(image, values, values, np.zeros(len(values)))])
