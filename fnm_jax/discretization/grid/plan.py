"""Whether a problem suits splines on a grid, and the nested levels on which it is solved."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fnm_jax.dictionaries.splines import SplineElements
from fnm_jax.discretization.grid.spaces import AxisSplines, build_axis_space
from fnm_jax.discretization.grid.system import Space
from fnm_jax.domains.box import Box
from fnm_jax.inputs.breakpoints import Breakpoints
from fnm_jax.inputs.data import Data
from fnm_jax.inputs.pointwise import trace_pointwise
from fnm_jax.problems.boundary import NAMED_PART_RULE, PREDICATE_RULE
from fnm_jax.problems.conditions import Clamped, Condition, Dirichlet, Neumann, Robin
from fnm_jax.problems.elliptic import Elliptic
from fnm_jax.problems.features.search import SmallFeature
from fnm_jax.problems.fit import Fit
from fnm_jax.problems.grid_analysis import analyze_data, calls_interpolation, reads_tracers
from fnm_jax.problems.problem import Problem
from fnm_jax.runtime.compiled import get_machine_epsilon
from fnm_jax.runtime.jaxpr import eval_context

# By how much the continuity of the solution exceeds that of each kind of data.
CONTINUITY_GAINS = {"target": 0, "value": 0, "source": 2, "reaction": 2, "advection": 2}
DEFAULT_CONTINUITY_GAIN = 1
# A small feature is resolved if it is this many gaps between quadrature nodes wide.
GAPS_PER_FEATURE = 2


@dataclasses.dataclass(frozen=True)
class GridSettings:
    """The sizes of the levels.

    Attributes:
        min_cell_counts: by dimension, the least number of cells along each axis.
        max_continuity: the splines have at most this many continuous derivatives.
        degree_step: each level raises the degree by this much. A step of 1 would add nothing to a solution
            that is even or odd in each cell, and so would pass for convergence.
        max_degree: beyond this, each level halves the cells instead.
        grading: at a jump of the diffusion, the k-th subcell from a face ends at about k to this power.
        max_axis_size: the limit on the B-splines along one axis, whose tables are dense.
        max_points: the limit on the quadrature nodes.
        min_cell_fraction: planes that are closer than this fraction of the box are merged.
    """

    min_cell_counts: tuple[int, ...] = 32, 16, 6
    max_continuity: int = 3
    degree_step: int = 2
    max_degree: int = 8
    grading: float = 2.0
    max_axis_size: int = 4200
    max_points: int = 2**24
    min_cell_fraction: float = 1e-8


class Level(NamedTuple):
    """One trial space, whose cells divide those of the coarsest into `subdivision` parts along each axis."""

    axes: tuple[AxisSplines, ...]
    subdivision: int

    @property
    def point_count(self) -> int:
        return math.prod((len(axis.breakpoints) - 1) * (axis.degree + 1) for axis in self.axes)

    @property
    def resolution(self) -> float:
        """The smallest length that the level resolves at the face of a cell, up to a constant."""
        return 1 / (self.subdivision * (self.axes[0].degree + 0.5) ** 2)


class DataEntry(NamedTuple):
    """One argument of a problem or of a condition, with its analysis."""

    name: str
    data: Data
    breakpoints: Breakpoints
    is_boundary: bool


@dataclasses.dataclass(frozen=True)
class GridPlan:
    """What is static in the solve of one problem.

    Attributes:
        problem: an `Elliptic` of order 2 or a `Fit`, on a box.
        entries: its data.
        face_conditions: the condition on face 2 · axis + side, or None.
        levels: the nested trial spaces. The first serves only to estimate the error of the second.
    """

    problem: Any
    entries: list[DataEntry]
    face_conditions: list[Condition | None]
    levels: list[Level]

    @property
    def is_traced(self) -> bool:
        return any(reads_tracers(entry.data, self.problem.domain.dimension) for entry in self.entries)

    def build_space(self, index: int) -> Space:
        """Tabulate the level at `index`."""
        axes = self.levels[index].axes
        coarse_axes = self.levels[index - 1].axes if index else [None] * len(axes)
        spaces = {pair: build_axis_space(*pair) for pair in set(zip(axes, coarse_axes, strict=True))}
        return tuple(spaces[pair] for pair in zip(axes, coarse_axes, strict=True))

    def build_elements(self, index: int) -> SplineElements:
        """Return the neurons of the level at `index`."""
        axes = self.levels[index].axes
        return SplineElements.from_knots(self.map_to_domain([axis.knots for axis in axes]), axes[0].degree)

    def resolves_feature(self, index: int, feature: SmallFeature) -> bool:
        """Return whether the level at `index` has quadrature nodes all over a small `feature` of the data."""
        analyses = [entry.breakpoints for entry in self.entries if entry.name == feature.name]
        is_aligned = feature.is_jump and not any(analysis.has_other_jumps for analysis in analyses)
        if is_aligned or not any(analysis.reads_point for analysis in analyses):
            return True
        nodes = self.map_to_domain([axis.rule[0] for axis in self.levels[index].axes])
        # A feature may be oblique, so its least width must span the largest gap on any axis.
        return feature.widths.min() >= GAPS_PER_FEATURE * max(np.diff(axis).max() for axis in nodes)

    def map_to_domain(self, fractions: list[np.ndarray]) -> list[np.ndarray]:
        """Map coordinates on (0, 1), with one array per axis, into the problem's box."""
        box = self.problem.domain
        return [
            np.where(axis_fractions == 1, upper, lower + (upper - lower) * axis_fractions)
            for axis_fractions, lower, upper in zip(fractions, box.lower, box.upper, strict=True)
        ]


def build_plan(problem: Problem, max_neurons: int | None) -> GridPlan | None:
    """Return the plan for `problem`, or None if it has no grid data or does not suit these splines."""
    settings, domain = GridSettings(), problem.domain
    if not isinstance(domain, Box) or domain.dimension > len(settings.min_cell_counts):
        return None
    is_elliptic = type(problem) is Elliptic and problem.half_order == 1
    if not (is_elliptic or type(problem) is Fit) or problem.point_loads:
        return None
    if not all(map(_is_supported_condition, problem.boundary_parts)):
        return None
    if not any(calls_interpolation(data, domain.dimension) for _, data, _ in _iterate_data(problem)):
        return None
    entries = [
        DataEntry(name, data, analyze_data(data, domain), is_boundary)
        for name, data, is_boundary in _iterate_data(problem)
    ]
    has_grid = any(
        entry.breakpoints.has_grid or (entry.name == "diffusion" and entry.breakpoints.has_interpolation)
        for entry in entries
    )
    if not has_grid or not all(_is_supported_data(entry, domain.dimension) for entry in entries):
        return None
    face_conditions = _assign_faces(problem)
    if face_conditions is None:
        return None
    levels = []
    for level in _iterate_levels(problem, entries, face_conditions, settings):
        sizes = [axis.size for axis in level.axes]
        is_too_large = level.point_count > settings.max_points or max(sizes) > settings.max_axis_size
        if is_too_large or sizes[0] > (max_neurons or np.inf):
            break
        levels.append(level)
    return GridPlan(problem, entries, face_conditions, levels) if len(levels) > 1 else None


def _iterate_data(problem: Any) -> Iterator[tuple[str, Data, bool]]:
    """Yield the name and value of all data, and whether it belongs to the boundary."""
    if isinstance(problem, Fit):
        yield "target", problem.target, False
        return
    yield from (("source", source, False) for source in problem.sources)
    yield from ((name, getattr(problem, name), False) for name in ("diffusion", "reaction", "advection"))
    for condition in problem.boundary:
        yield from ((name, getattr(condition, name), True) for name in condition._data_fields)


def _is_supported_condition(condition: Any) -> bool:
    has_options = getattr(condition, "slope", None) is not None or getattr(condition, "derivative", 0)
    return type(condition) in (Dirichlet, Clamped, Neumann, Robin) and not has_options


def _is_supported_data(entry: DataEntry, dimension: int) -> bool:
    if isinstance(entry.data, dict) or entry.breakpoints.has_other_grids:
        return False
    program = trace_pointwise(entry.data, dimension) if callable(entry.data) else None
    value = entry.data if program is None else program.out_avals[0]
    if np.dtype(getattr(value, "dtype", float)).kind == "c":
        return False
    is_matrix = getattr(value, "size", 1) > 1
    return entry.name != "diffusion" or not (is_matrix or entry.breakpoints.has_other_jumps)


def _assign_faces(problem: Problem) -> list[Condition | None] | None:
    """Return the condition of each face, or None unless the conditions cover distinct, whole faces."""
    domain = problem.domain
    predicates = [condition.where for condition in problem.boundary if callable(condition.where)]
    if any(reads_tracers(predicate, domain.dimension) for predicate in predicates):
        return None
    conditions: list[Condition | None] = [None] * (2 * domain.dimension)
    with eval_context():
        nodes = (PREDICATE_RULE if predicates else NAMED_PART_RULE).boundary(domain, np.random.default_rng(0))
        for condition in problem.boundary:
            mask = condition.select_nodes(domain, nodes)
            faces = np.unique(nodes.charts[mask]).tolist()
            if not faces or (np.isin(nodes.charts, faces) != mask).any():
                return None
            for face in faces:
                if conditions[face] is not None:
                    return None
                conditions[face] = condition
    return conditions


def is_essential(condition: Condition | None) -> bool:
    """Return whether `condition` prescribes u exactly, without a penalty."""
    return isinstance(condition, Dirichlet | Clamped) and condition.quadratic_weight is None


def _iterate_levels(
    problem: Problem,
    entries: list[DataEntry],
    face_conditions: list[Condition | None],
    settings: GridSettings,
) -> Iterator[Level]:
    domain, d = problem.domain, problem.domain.dimension
    continuity, grading = settings.max_continuity, 1.0
    # Knots that were computed in the working precision may differ by this fraction of the box.
    rounding = (
        4
        * get_machine_epsilon()
        * np.maximum(abs(domain.lower), abs(domain.upper))
        / (domain.upper - domain.lower)
    )
    gaps = np.maximum(rounding, settings.min_cell_fraction)
    fractions = [[np.zeros(0)] for _ in range(d)]
    for entry in entries:
        for axis, positions, data_continuity in entry.breakpoints.planes:
            inner = (positions - domain.lower[axis]) / (domain.upper[axis] - domain.lower[axis])
            inner = inner[(inner > gaps[axis]) & (inner < 1 - gaps[axis])]
            if not len(inner):
                continue
            fractions[axis].append(inner)
            gain = CONTINUITY_GAINS.get(entry.name, DEFAULT_CONTINUITY_GAIN)
            continuity = max(min(continuity, data_continuity + gain), problem.half_order - 1)
            if entry.name == "diffusion" and data_continuity < 0 and d > 1:
                grading = settings.grading
    breakpoints = [
        _build_breakpoints(np.concatenate(fractions[axis]), gaps[axis], settings.min_cell_counts[d - 1])
        for axis in range(d)
    ]
    degree, subdivision = continuity + 1, 1
    while True:
        uniform = np.arange(subdivision) / subdivision
        offsets = uniform**grading / (uniform**grading + (1 - uniform) ** grading)
        axes = []
        for axis, coarse in enumerate(breakpoints):
            fine = (coarse[:-1, None] + np.diff(coarse)[:, None] * offsets).ravel().tolist()
            is_fixed = is_essential(face_conditions[2 * axis]), is_essential(face_conditions[2 * axis + 1])
            axes.append(
                AxisSplines((*fine, 1.0), degree, continuity, is_fixed, axis in problem.periodic_axes)
            )
        yield Level(tuple(axes), subdivision)
        if degree + settings.degree_step <= settings.max_degree:
            degree += settings.degree_step
        else:
            subdivision *= 2


def _build_breakpoints(fractions: np.ndarray, min_gap: float, min_cell_count: int) -> np.ndarray:
    """Return 0, the distinct `fractions` and 1, with cells wider than 1 / `min_cell_count` split evenly."""
    positions = np.sort(np.concatenate([[0.0, 1.0], fractions]))
    positions = positions[np.diff(positions, prepend=-1) > min_gap]
    counts = np.ceil(np.diff(positions) * min_cell_count * (1 - 1e-4)).astype(int)
    cells = zip(positions[:-1], positions[1:], counts, strict=True)
    return np.concatenate([*(np.linspace(*cell, endpoint=False) for cell in cells), [1.0]])
