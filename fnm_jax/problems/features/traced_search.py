"""The search for a small feature inside a trace, where its width and position are not known on the host.

A variable of the data's jaxpr is hidden where it leaves the range that uniform samples show. A beam search
splits the boxes on which interval bounds allow that. Where it finds such a point, the data is sampled along
rays, to see whether it has a narrow peak, patch or film there.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fnm_jax.inputs.interval_rules import UnsupportedProgramError
from fnm_jax.inputs.intervals import IntervalEvaluation, may_be_sharp
from fnm_jax.inputs.programs import Program, hoist_constants
from fnm_jax.problems.features.extents import MAX_PLATEAU_VARIATION, MIN_ALGEBRAIC_DECAY
from fnm_jax.problems.features.outliers import (
    MAX_OVERESTIMATE,
    MAX_SPLIT_AXES,
    MAX_VARIATION,
    MAX_VARIATION_PER_AXIS,
    MIN_BOX_SIDE,
    SearchedData,
)
from fnm_jax.problems.features.patches import Patches, build_patches
from fnm_jax.quadrature.monte_carlo import Sobol
from fnm_jax.runtime.arrays import Array, is_traced, stop_gradient_if_traced
from fnm_jax.runtime.batching import run_if_any_active
from fnm_jax.runtime.compiled import get_machine_epsilon, get_working_dtype, jit_with_full_precision
from fnm_jax.runtime.jaxpr import eval_context


@dataclasses.dataclass(frozen=True)
class TracedSearchSettings:
    """The tuning values of `TracedSearch`.

    Attributes:
        group_size, group_count: a value is visible if it occurs in each of so many groups of samples. So a
            feature is hidden if it covers less than about 1 / `group_size` of the domain.
        root_bisection_count: the first level has 2 to this power boxes.
        bisection_count: each further level bisects the selected boxes this many times.
        max_level_count: the limit on the levels, which applies above about 18 dimensions.
        candidate_count: rays start from so many boxes of each level.
        min_ray_length: the rays span at least this fraction of the domain's width.
        max_masked_width: a box that spans a larger fraction is kept even if its center is outside the domain.
        min_relative_height: a feature that is lower than this many roundings of the data is noise.
    """

    group_size: int = 512
    group_count: int = 4
    root_bisection_count: int = 8
    bisection_count: int = 4
    max_level_count: int = 128
    candidate_count: int = 4
    min_ray_length: float = 1 / 32
    max_masked_width: float = 0.02
    min_relative_height: float = 1e3


class _Tree(NamedTuple):
    """The part of a search that does not depend on the data.

    Attributes:
        indices, centers: the patch and the center of each box of the first level.
        half_sides: those of the boxes of each level, of shape (levels, k).
        offsets: from the center of a box on each level to those of its children: (levels, children, k).
        widths: those of the domain's bounding box.
    """

    patches: Patches
    indices: Array
    centers: Array
    half_sides: Array
    offsets: Array
    widths: Array


class TracedSearch:
    """Searches `data`, whose function may read tracers, in pure JAX.

    Attributes:
        is_steep: whether a primitive is not smooth on the scale of the first level. Otherwise there is no
            small feature. It is a tracer only if a traced value reaches such a primitive.
    """

    def __init__(self, data: SearchedData, settings: TracedSearchSettings | None = None) -> None:
        self._data, self._settings = data, settings or TracedSearchSettings()
        self.is_steep: Any = False
        if not data.axis_count or data.program is None or not may_be_sharp(data.program):
            return
        self._program = data.program.replace(consts=[*map(stop_gradient_if_traced, data.program.consts)])
        self._tree = tree = _build_tree(data, self._settings)
        lower, upper = tree.patches.bound_boxes(tree.indices, tree.centers, tree.half_sides[0])
        axis_count = data.axis_count
        max_variation = MAX_VARIATION if axis_count <= MAX_SPLIT_AXES else MAX_VARIATION_PER_AXIS * axis_count
        try:
            sharpness = IntervalEvaluation(self._program, lower, upper, max_variation).output.sharpness
        except UnsupportedProgramError:
            return
        self.is_steep = sharpness is not None and (sharpness > 0).any()

    def detect_feature(self, mask: Any) -> Any:
        """Return whether the data has a hidden feature. `mask` is the domain's `DomainMask`."""
        if not (is_traced(self.is_steep) or self.is_steep):
            return False
        program, constants = hoist_constants(self._program)
        with eval_context():
            samples = _draw_samples(self._data, self._tree.patches, self._settings)
        return _detect_feature(
            self._settings, Program(program), constants, self._tree, samples, mask, jnp.asarray(self.is_steep)
        )


def _bisect_box(half_sides: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Bisect the longest side `count` times. Return the offsets and the half sides of the children."""
    offsets, half_sides = np.zeros((1, len(half_sides))), half_sides.copy()
    for _ in range(count):
        axis = half_sides.argmax()
        half_sides[axis] /= 2
        step = half_sides * (np.arange(len(half_sides)) == axis)
        offsets = np.vstack([offsets - step, offsets + step])
    return offsets, half_sides


def _get_min_side() -> float:
    return max(MIN_BOX_SIDE, get_machine_epsilon())


def _build_tree(data: SearchedData, settings: TracedSearchSettings) -> _Tree:
    patches = build_patches(data, 2**settings.root_bisection_count)
    patch_count, axis_count, _ = patches.frames.shape
    root_bisection_count = max(0, settings.root_bisection_count - math.ceil(math.log2(patch_count)))
    root_offsets, root_half_sides = _bisect_box(np.ones(axis_count), root_bisection_count)
    box_count = max(patch_count * len(root_offsets), 2**settings.root_bisection_count)
    boxes = np.arange(box_count + -box_count % 2**settings.bisection_count)
    half_sides, offsets = [root_half_sides], []
    level_count = math.ceil(-math.log2(_get_min_side()) * axis_count / settings.bisection_count)
    for _ in range(min(level_count, settings.max_level_count)):
        level_offsets, child_half_sides = _bisect_box(half_sides[-1], settings.bisection_count)
        offsets.append(level_offsets)
        half_sides.append(child_half_sides)
    centers = root_offsets[boxes // patch_count % len(root_offsets)]
    widths = data.domain.upper - data.domain.lower
    return _Tree(patches, boxes % patch_count, centers, np.array(half_sides[:-1]), np.array(offsets), widths)


def _draw_samples(data: SearchedData, patches: Patches, settings: TracedSearchSettings) -> np.ndarray:
    """Return groups of uniform points, one after another, of shape (d, points)."""
    rng, rule = np.random.default_rng(0), Sobol(settings.group_size)
    groups = []
    for _ in range(settings.group_count):
        nodes = (rule.boundary if data.is_boundary else rule.interior)(data.domain, rng)
        is_searched = np.isin(nodes.charts, data.chart_indices) if len(data.chart_indices) else True
        weights = nodes.weights * is_searched
        if not weights.any():
            groups.append(np.resize(patches.origins, (settings.group_size, data.domain.dimension)))
            continue
        # Systematic resampling gives equal weights, and keeps every node if they are equal already.
        quantiles = (np.arange(settings.group_size) + 0.5) / settings.group_size
        groups.append(nodes.points[np.searchsorted(weights.cumsum(), quantiles * weights.sum())])
    return np.vstack(groups).T


@jit_with_full_precision
def _detect_feature(
    settings: TracedSearchSettings,
    program: Program,
    constants: list[Array],
    tree: _Tree,
    samples: Array,
    mask: Any,
    is_steep: Array,
) -> Array:
    function = lambda x: program.evaluate(*constants, x)[0]
    search = _BeamSearch(settings, function, tree, lambda points: mask.is_outside(points, 0.0))
    return is_steep & run_if_any_active(is_steep, lambda: search.run(samples))


class _Level(NamedTuple):
    index: Array
    indices: Array
    centers: Array
    has_excess: Any
    has_feature: Any


@dataclasses.dataclass
class _BeamSearch:
    settings: TracedSearchSettings
    function: Callable[[Any], Any]
    tree: _Tree
    is_outside: Callable[[Array], Array]

    def run(self, samples: Array) -> Array:
        tree = self.tree
        program = jax.make_jaxpr(self.function)(np.zeros(len(samples), get_working_dtype()))
        self._evaluate = functools.partial(IntervalEvaluation, program, max_variation=MAX_VARIATION)
        first = _Level(np.zeros((), int), tree.indices, tree.centers, np.ones((), bool), np.zeros((), bool))
        self._references = self._evaluate(samples, samples)
        is_unfinished = lambda level: (
            level.has_excess & ~level.has_feature & (level.index < len(tree.offsets))
        )
        return jax.lax.while_loop(is_unfinished, self._search_level, first).has_feature

    def _search_level(self, level: _Level) -> _Level:
        tree, settings = self.tree, self.settings
        lower, upper = tree.patches.bound_boxes(level.indices, level.centers, tree.half_sides[level.index])
        points = (lower + upper) / 2
        bounds = self._evaluate(lower, upper)
        suspects = [index for index, entry in enumerate(bounds.intermediates) if is_traced(entry.is_suspect)]

        def stack_entries(evaluation: IntervalEvaluation, field: int) -> Array:
            """Return one field of the suspect intermediates, of shape (entries, boxes)."""
            entries = [evaluation.intermediates[index] for index in suspects]
            arrays = [jnp.broadcast_to(entry[field], entry.lower.shape) for entry in entries]
            return jnp.vstack([array.reshape(-1, array.shape[-1]) for array in arrays])

        groups = stack_entries(self._references, 0).reshape(-1, settings.group_count, settings.group_size)
        smallest = jnp.nanmin(groups, axis=2).max(axis=1, keepdims=True)
        largest = jnp.nanmax(groups, axis=2).min(axis=1, keepdims=True)
        margin = MAX_OVERESTIMATE * abs(largest - smallest) + self._noise_ratio * abs(largest)

        def score_boxes(lower: Array, upper: Array, is_counted: Array) -> Array:
            excesses = jnp.fmax(jnp.maximum(upper - largest, smallest - lower) - margin, 0)
            excesses = jnp.where(is_counted, jnp.minimum(excesses, np.finfo(excesses.dtype).max ** 0.5), 0)
            scales = excesses.max(axis=1, keepdims=True)
            return (excesses / jnp.where(scales > 0, scales, 1)).sum(axis=0)

        is_inside = ~self.is_outside(points.T)
        values = stack_entries(self._evaluate(points, points), 0)
        scores, candidates = jax.lax.top_k(
            score_boxes(values, values, is_inside[None]), settings.candidate_count
        )
        is_narrow = self._test_rays(level.indices[candidates], points.T[candidates])
        is_wide = jnp.linalg.norm((upper - lower) / tree.widths[:, None], axis=0) > settings.max_masked_width
        is_counted = stack_entries(bounds, 2) & (is_inside | is_wide)[None]
        box_scores = score_boxes(stack_entries(bounds, 0), stack_entries(bounds, 1), is_counted)
        offsets = tree.offsets[level.index]
        parents = jax.lax.top_k(box_scores, len(box_scores) // len(offsets))[1]
        return _Level(
            level.index + 1,
            jnp.repeat(level.indices[parents], len(offsets)),
            (level.centers[parents][:, None] + offsets[None]).reshape(level.centers.shape),
            (box_scores > 0).any(),
            (is_narrow & (scores > 0)).any(),
        )

    @property
    def _noise_ratio(self) -> float:
        return self.settings.min_relative_height * get_machine_epsilon()

    def _test_rays(self, indices: Array, centers: Array) -> Array:
        """Return for each of `centers` whether the data levels off nearby, both ways along some axis."""
        tree, settings = self.tree, self.settings
        directions = tree.patches.frames[indices]
        axis_count, dimension = directions.shape[1:]
        directions /= jnp.linalg.norm(directions / tree.widths[None, None], axis=2, keepdims=True)
        length = max(settings.min_ray_length, settings.group_size ** (-1 / axis_count))
        # There are two radii to an octave, up to one octave beyond `length`.
        radii = np.append(0, length * 2 ** (np.arange(round(2 * math.log2(_get_min_side())), 3) / 2))
        steps = np.multiply.outer([-1, 1], radii)[None, None, ..., None] * directions[:, :, None, None]
        points = (centers[:, None, None, None] + steps).reshape(-1, dimension)
        points = tree.patches.project_points(jnp.repeat(indices, len(points) // len(indices)), points)
        values = jax.vmap(self.function)(points).astype(float).reshape(*steps.shape[:-1], -1)
        is_outside = self.is_outside(points).reshape(steps.shape[:-1])[..., 3:-2]
        get_values = lambda shift: values[..., 3 + shift : len(radii) - 2 + shift, :]
        measure_change = lambda other: abs(other - get_values(0)).max(axis=-1)
        heights, drops = measure_change(values[..., :1, :]), measure_change(get_values(-2))
        variations = jnp.maximum(measure_change(get_values(1)), measure_change(get_values(2)))
        noise = self._noise_ratio * jnp.nanmax(abs(self._references.output.lower))
        is_plateau = variations < jnp.minimum(MAX_PLATEAU_VARIATION * heights, MIN_ALGEBRAIC_DECAY * drops)
        is_closed = (is_plateau & (drops > noise) & ~is_outside).any(axis=-1)
        # A feature may touch the boundary on one side.
        has_ended = is_closed | is_outside.any(axis=-1)
        return (has_ended.all(axis=-1) & is_closed.any(axis=-1)).any(axis=-1)
