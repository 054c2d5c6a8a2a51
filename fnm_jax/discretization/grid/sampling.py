"""The sampling of a problem's data on the levels of a plan, eagerly or under tracing."""

import functools
from typing import Any

import jax
import numpy as np

from fnm_jax.context.criteria import StoppingCriteria
from fnm_jax.dictionaries.splines import contract_axes
from fnm_jax.discretization.grid.contrast import Contrast, measure_contrast
from fnm_jax.discretization.grid.plan import DataEntry, GridPlan, is_essential
from fnm_jax.discretization.grid.refinement import GridTolerance
from fnm_jax.discretization.grid.spaces import build_oversampled_rule
from fnm_jax.discretization.grid.system import END_NAMES, GridSystem, build_trace
from fnm_jax.inputs import data
from fnm_jax.inputs.data import CompositeData, Data
from fnm_jax.inputs.moving_jumps import guard_moving_jumps
from fnm_jax.problems.conditions import Neumann, Robin
from fnm_jax.problems.fit import Fit
from fnm_jax.problems.grid_field import GridField, sample_function_on_axes
from fnm_jax.problems.smoothness import is_traceable
from fnm_jax.quadrature.cells import build_tensor_points
from fnm_jax.runtime.arrays import Array, apply_optimization_barrier, is_traced, is_under_jit, xp
from fnm_jax.runtime.compiled import get_machine_epsilon

# The contrast is measured this fraction of a cell inside its corners.
CORNER_OFFSET = 1e-3
# The error ratio grows by this factor if data may jump inside cells, where quadrature converges erratically.
UNALIGNED_JUMP_FACTOR = 4.0
# A source that jumps inside cells is sampled on up to this many subcells per axis, and this many points.
MAX_OVERSAMPLING = 8
MAX_OVERSAMPLED_POINTS = 2**22
# The relative tolerance of the iteration in a solve that has only a limit on the neurons.
UNLIMITED_RTOL = 1e-10


class GridSampler:
    """Builds the equations and the tolerance of each level, on the unit cube and in units of order 1.

    Attributes:
        norm_scale: the ratio of a norm on the problem's domain to that on the unit cube.
    """

    def __init__(self, plan: GridPlan, criteria: StoppingCriteria) -> None:
        self._plan = plan
        self._criteria = criteria
        problem = plan.problem
        widths = problem.domain.upper - problem.domain.lower
        self._length = widths.min()
        self._widths = widths / self._length
        self._modulus, self._contrast = 1.0, Contrast()
        self.norm_scale = np.sqrt(widths).prod()
        if isinstance(problem, Fit):
            return
        diffusion = self._sample_diffusion(self._build_corner_axes())
        diffusion = jax.lax.stop_gradient(diffusion) if is_traced(diffusion) else diffusion
        self._modulus = xp.exp(xp.log(diffusion).mean())
        if diffusion.size > 1:
            self._contrast = measure_contrast(diffusion / self._modulus, problem.periodic_axes)
        if criteria.norm == "energy":
            self.norm_scale *= np.sqrt(self._modulus) / self._length

    def build_tolerance(self, index: int) -> GridTolerance:
        """Return the tolerance of the level at `index`."""
        coarse, fine = self._plan.levels[max(index, 1) - 1 :][:2]
        error_ratio = self._contrast.compute_error_ratio(fine.resolution / coarse.resolution)
        if any(entry.breakpoints.has_other_jumps for entry in self._plan.entries):
            error_ratio *= UNALIGNED_JUMP_FACTOR
        rtol = self._criteria.rtol if self._criteria.has_tolerance else UNLIMITED_RTOL
        return GridTolerance(rtol, float(self._criteria.atol / self.norm_scale), error_ratio)

    def sample_system(self, index: int) -> GridSystem:
        """Sample the data on the level at `index`. Invalid data raises, or becomes NaN if it is traced."""
        problem = self._plan.problem
        axes = self._plan.map_to_domain([axis.rule[0] for axis in self._plan.levels[index].axes])
        d = len(axes)
        interior = build_trace(d)
        if isinstance(problem, Fit):
            target = _sample_on_axes("target", problem.target, axes)
            return GridSystem({interior: np.ones((1,) * d)}, {}, {interior: target}, {})
        system = GridSystem({}, {}, {}, {})
        diffusion = self._sample_diffusion(axes) / self._modulus
        scale = self._length / self._modulus
        for axis, width in enumerate(self._widths):
            system.coefficients[build_trace(d, axis, "slopes")] = diffusion / width**2
        if problem.advection is not None:
            velocity = _sample_on_axes("advection", problem.advection, axes, (d,))
            for axis, width in enumerate(self._widths):
                system.velocities[build_trace(d, axis, "slopes")] = velocity[..., axis] * scale / width
        if callable(problem.reaction) or is_traced(problem.reaction) or np.any(problem.reaction):
            reaction = _sample_on_axes("reaction", problem.reaction, axes)
            system.coefficients[interior] = reaction * scale * self._length
        sources = (
            self._sample_source(entry, index) for entry in self._plan.entries if entry.name == "source"
        )
        system.loads[interior] = sum(sources, np.zeros((1,) * d)) * scale * self._length
        for face, condition in enumerate(self._plan.face_conditions):
            if condition is not None:
                self._add_condition(system, condition, axes, *divmod(face, 2))
        return system

    def _sample_source(self, entry: DataEntry, index: int) -> Array:
        """Sample one source. One that jumps inside cells is projected from a finer rule."""
        level = self._plan.levels[index]
        d = len(level.axes)
        factor = min(MAX_OVERSAMPLING, int((MAX_OVERSAMPLED_POINTS / level.point_count) ** (1 / d)))
        if not entry.breakpoints.has_other_jumps or factor < 2:
            return _sample_on_axes(
                "source", entry.data, self._plan.map_to_domain([axis.rule[0] for axis in level.axes])
            )
        nodes, projections = zip(*(build_oversampled_rule(axis, factor) for axis in level.axes), strict=True)
        return contract_axes(
            projections, _sample_on_axes("source", entry.data, self._plan.map_to_domain([*nodes]))
        )

    def _add_condition(
        self, system: GridSystem, condition: Any, axes: list[np.ndarray], axis: int, side: int
    ) -> None:
        domain = self._plan.problem.domain
        trace = build_trace(len(axes), axis, END_NAMES[side])
        face_axes = list(axes)
        face_axes[axis] = (domain.lower, domain.upper)[side][[axis]]
        scale = self._length / self._modulus / self._widths[axis]
        sample = lambda name, shape=(): _sample_on_axes(name, getattr(condition, name), face_axes, shape)
        if is_essential(condition):
            system.boundary_values[trace] = sample("value")
        elif isinstance(condition, Neumann):
            has_field = condition.field is not None
            flux = (2 * side - 1) * sample("field", (len(axes),))[..., axis] if has_field else sample("flux")
            system.loads[trace] = scale * flux
        elif isinstance(condition, Robin):
            coefficient = sample("coefficient")
            coefficient = _require(
                "coefficient", coefficient, coefficient >= 0, "zero or positive", face_axes
            )
            system.coefficients[trace] = scale * coefficient
            system.loads[trace] = scale * sample("flux")
        else:
            system.coefficients[trace] = scale * xp.full((1,) * len(axes), condition.quadratic_weight)
            system.loads[trace] = system.coefficients[trace] * sample("value")

    def _sample_diffusion(self, axes: list[np.ndarray]) -> Array:
        diffusion = _sample_on_axes("diffusion", self._plan.problem.diffusion, axes)
        return _require("diffusion", diffusion, diffusion > 0, "positive", axes)

    def _build_corner_axes(self) -> list[np.ndarray]:
        """Return the coordinates just inside both ends of each cell of the coarsest level."""
        axes = []
        for faces in self._plan.map_to_domain(
            [np.array(axis.breakpoints) for axis in self._plan.levels[0].axes]
        ):
            widths = np.diff(faces)
            offsets = np.maximum(CORNER_OFFSET * widths, 4 * get_machine_epsilon() * abs(faces).max())
            offsets = np.minimum(offsets, widths / 2)
            axes.append(np.column_stack([faces[:-1] + offsets, faces[1:] - offsets]).ravel())
        return axes


def _require(name: str, values: Array, is_valid: Array, requirement: str, axes: list[np.ndarray]) -> Array:
    """Apply `require_or_nan` to values on a tensor product of coordinates."""
    if is_traced(is_valid):
        return xp.where(is_valid, values, np.nan)
    index = np.unravel_index(is_valid.argmin(), is_valid.shape)
    point = np.array([[coordinates[position] for coordinates, position in zip(axes, index, strict=True)]])
    data.require_at_points(name, np.array([is_valid[index]]), requirement, point)
    return values


def _sample_on_axes(name: str, value: Data, axes: list[np.ndarray], shape: tuple[int, ...] = ()) -> Array:
    """Sample data whose values have `shape` on a tensor product. A constant gets axes of length 1."""
    d = len(axes)
    if not callable(value):
        return data.sample(name, value, np.zeros((1, d)), shape).reshape((1,) * d + shape)
    grid_shape = (*map(len, axes), *shape)
    if _is_staged(value, d):
        data.require_indices(name, value, np.zeros(d))
        function = guard_moving_jumps(name, value, (d,))
        # One sample validates the shape and the type of the values.
        data.sample(name, function, apply_optimization_barrier(np.zeros((1, d))), shape)
        return sample_function_on_axes(function, axes).astype(float).reshape(grid_shape)
    if isinstance(value, GridField) and np.shape(value.values)[d:] == shape:
        return value.sample_on_axes(axes)
    return _sample_at_points(name, shape, value, build_tensor_points(axes)).reshape(grid_shape)


def _is_staged(value: Data, dimension: int) -> bool:
    """Return whether `value` is a function that is sampled by the compiled program, and not on the host."""
    is_function = callable(value) and not isinstance(value, CompositeData)
    return is_function and is_under_jit() and is_traceable(value, dimension)


def _sample_at_points(name: str, shape: tuple[int, ...], value: Data, points: Any) -> Any:
    d = points.shape[1]
    if isinstance(value, CompositeData):
        return value.sample_components(name, functools.partial(_sample_at_points, name, shape), points)
    if _is_staged(value, d):
        return data.sample(
            name, guard_moving_jumps(name, value, (d,)), apply_optimization_barrier(points), shape
        )
    return data.sample(name, value, points, shape)
