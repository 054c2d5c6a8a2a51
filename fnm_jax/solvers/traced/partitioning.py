"""Partitioning of a traced problem into a concrete placeholder for planning, and a problem for sampling."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from fnm_jax.domains.domain import Domain
from fnm_jax.domains.traced import TracedDomain, get_reference_domain
from fnm_jax.inputs import data
from fnm_jax.inputs.breakpoints import Breakpoints
from fnm_jax.inputs.moving_jumps import guard_moving_jumps
from fnm_jax.problems.features.problem_search import fix_density_state
from fnm_jax.problems.features.substitution import reject_hidden_features
from fnm_jax.problems.grid_analysis import analyze_data, calls_interpolation
from fnm_jax.problems.moving_domains import guard_domain_size
from fnm_jax.problems.piecewise import Piecewise
from fnm_jax.problems.problem import Problem
from fnm_jax.problems.smoothness import has_branches
from fnm_jax.problems.systems.problem import SystemProblem
from fnm_jax.runtime.arrays import apply_optimization_barrier, is_traced
from fnm_jax.runtime.compiled import get_working_dtype
from fnm_jax.solvers.traced import systems

# The placeholder for traced data is 1 in these fields, and 0 in the others.
UNIT_PLACEHOLDER_FIELDS = {"diffusion", "coefficient", "where", "strength", "young", "mass_density"}
# An interpolated diffusion is tested for hidden transitions if a cell is a smaller fraction of the domain.
MIN_CELL_FRACTION = 1 / 128
PIECEWISE_VALUES_KEY = jax.tree_util.GetAttrKey("values")
BOUNDARY_PARTS_KEY = jax.tree_util.GetAttrKey("boundary_parts")

type KeyPath = tuple[Any, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class TracedCoefficient:
    """A function that reads traced values, or is sampled on a domain of traced size."""

    function: Callable[[Any], Any]
    domain: TracedDomain | None

    def __call__(self, x: Any) -> Any:
        return self.function(x)

    def evaluate_on_reference(self, point: Any) -> Any:
        """Evaluate the function at the image of a `point` of the reference domain."""
        return self.function(point if self.domain is None else self.domain.map_points(point[None])[0])

    def sample_components(self, name: str, sampler: Callable[[Any, Any], Any], points: np.ndarray) -> Any:
        """Call `sampler` on the function at the images of the reference `points`, as tracers."""
        points = apply_optimization_barrier(points)
        return sampler(self.function, points if self.domain is None else self.domain.map_points(points))


class PartitionedProblem:
    """A problem, with two copies on its concrete reference domain.

    One copy keeps the traced data, for sampling. The other has concrete placeholders, for planning.
    """

    def __init__(self, problem: Problem) -> None:
        self.traced_domain = problem.domain if isinstance(problem.domain, TracedDomain) else None
        if self.traced_domain and isinstance(problem, SystemProblem):
            raise TypeError("The size of `domain` must be concrete for a system or for complex data.")
        self.traced = set[str]()  # the fields that depend on tracers
        self.branching_fields = set[str]()  # those of them that compare or round floats
        self.interpolations = list[tuple[str, Breakpoints]]()  # the traced data that interpolates, by name
        self.traced_diffusions = list[TracedCoefficient]()
        self.problem = problem
        self._dimension = problem.domain.dimension
        self.traced_problem = jax.tree.map_with_path(self._wrap_leaf, problem, is_leaf=is_data_function)
        self.placeholder_problem = jax.tree.map_with_path(
            self._build_placeholder, self.traced_problem, is_leaf=is_data_function
        )

    @property
    def is_traced(self) -> bool:
        return bool(self.traced or self.traced_domain)

    def _wrap_leaf(self, path: KeyPath, leaf: Any) -> Any:
        """Record whether `leaf` depends on tracers, and return its counterpart on the reference domain."""
        name = get_field_name(path)
        if isinstance(leaf, TracedDomain):
            return get_reference_domain(leaf)
        if self.traced_domain and PIECEWISE_VALUES_KEY in path:
            raise TypeError(f"`{name}` cannot be Piecewise on a `domain` of traced size.")
        if not callable(leaf):
            if is_traced(leaf):
                self.traced.add(name)
            return leaf
        if name == "density":
            return self._wrap_density(leaf, self._get_boundary_charts(path))
        if name == "residual":
            if systems.build_residual_placeholder(leaf, self.problem, is_interior=len(path) == 1) is None:
                return leaf
            self.traced.add(name)
            return systems.guard_residual(leaf, self.problem, is_interior=len(path) == 1)
        if not self._depends_on_tracers(name, leaf):
            return leaf
        self.traced.add(name)
        if has_branches(leaf, self._dimension, allow_interpolation=True):
            self.branching_fields.add(name)
        is_resolved = False
        if calls_interpolation(leaf, self._dimension):
            reference_domain = get_reference_domain(self.problem.domain)
            analysis = analyze_data(leaf, reference_domain)
            self.interpolations.append((name.removesuffix("s"), analysis))
            is_second_order = self.problem.half_order == 1 and self.traced_domain is None
            is_resolved = is_second_order and _has_wide_cells(analysis, reference_domain)
        function = guard_moving_jumps(name.removesuffix("s"), leaf, (self._dimension,))
        domain = self.traced_domain
        if domain is None:
            is_boundary = path[0] == BOUNDARY_PARTS_KEY
            reject_hidden_features(name.removesuffix("s"), leaf, self.problem.domain, is_boundary=is_boundary)
        else:
            domain = guard_domain_size(name.removesuffix("s"), leaf, domain, self._get_boundary_charts(path))
        coefficient = TracedCoefficient(function, domain)
        if name in ("diffusion", "young", "poisson") and not is_resolved:
            self.traced_diffusions.append(coefficient)
        return coefficient

    def _get_boundary_charts(self, path: KeyPath) -> Sequence[int] | None:
        """Return the named charts of the condition that `path` lies in, or None for interior data."""
        if path[0] != BOUNDARY_PARTS_KEY:
            return None
        return self.problem.boundary_parts[path[1].idx].get_named_charts(self.problem.domain)

    def _wrap_density(self, density: Callable[..., Any], boundary_charts: Sequence[int] | None) -> Any:
        d = self._dimension
        domain = self.traced_domain
        derivative_order = self.problem.half_order if boundary_charts is None else 0
        shapes = [(d,), *((d,) * order for order in range(derivative_order + 1))]
        if domain or _closes_over_tracers(density, *shapes):
            self.traced.add("density")
            if derivative_order == 1 and has_branches(lambda x: density(x, x[0], x), d):
                self.branching_fields.add("density")
            if domain:
                fixed_density = fix_density_state(density, d, derivative_order)
                domain = guard_domain_size("density", fixed_density, domain, boundary_charts)
            density = guard_moving_jumps("density", density, *shapes)
        return (lambda x, *jets: density(domain.map_points(x[None])[0], *jets)) if domain else density

    def _depends_on_tracers(self, name: str, function: Callable[[Any], Any]) -> bool:
        name = name.removesuffix("s")
        point = get_reference_domain(self.problem.domain).center
        try:
            traced = _closes_over_tracers(function, point.shape) or bool(self.traced_domain)
        except data.UNTRACEABLE as error:
            if self.traced_domain or not _runs_on_host(function, point):
                raise TypeError(
                    f"`{name}` depends on traced values, so it must be written with jax.numpy, "
                    "with `jnp.where` in place of `if`."
                ) from error
            return False
        except (TypeError, ValueError) as error:
            raise type(error)(f"`{name}` failed on a point of shape {point.shape}: {error}") from error
        if traced:
            data.require_indices(name, function, point)
        return traced

    def _build_placeholder(self, path: KeyPath, leaf: Any) -> Any:
        """Return `leaf` if it is concrete, and otherwise a concrete value or function of the same shape."""
        name = get_field_name(path)
        if name == "density":
            return _compute_quadratic_density if name in self.traced else leaf
        if name == "residual":
            return systems.build_residual_placeholder(leaf, self.problem, is_interior=len(path) == 1) or leaf
        if isinstance(leaf, TracedCoefficient):
            shape = jax.eval_shape(lambda x: jnp.asarray(leaf(x)), np.zeros(self._dimension)).shape
        elif isinstance(leaf, jax.core.Tracer):
            shape = leaf.shape
        else:
            return leaf
        # At order 2, a reaction would add boundary layer elements. Above it, coercivity may depend on one.
        is_one = name in UNIT_PLACEHOLDER_FIELDS or (
            name == "reaction" and (self.problem.half_order > 1 or isinstance(self.problem, SystemProblem))
        )
        value = np.eye(*shape) if len(shape) == 2 else np.full(shape, float(is_one))
        value = value + systems.PLACEHOLDER_POISSON * (name == "poisson")
        return (lambda x: value) if callable(leaf) else value


def _has_wide_cells(analysis: Breakpoints, domain: Domain) -> bool:
    """Return whether a function only interpolates, continuously, between planes that are not close.

    Its kinks leave the strong form of order 2 valid, and no transition in it falls between the points.
    """
    min_widths = MIN_CELL_FRACTION * (domain.upper - domain.lower)
    return not (analysis.reads_point or analysis.has_other_grids or analysis.has_other_jumps) and all(
        continuity >= 0 and (abs(np.diff(positions)) >= min_widths[axis]).all()
        for axis, positions, continuity in analysis.planes
    )


def is_data_function(node: Any) -> bool:
    """Return whether `node` is a user's function. One that is a pytree, such as a module, stays whole."""
    return callable(node) and not isinstance(node, Piecewise)


def get_field_name(path: KeyPath) -> str:
    """Return the innermost attribute name in `path`, other than that of a `Piecewise`."""
    attribute_keys = [key for key in path if isinstance(key, jax.tree_util.GetAttrKey)]
    return [key.name for key in attribute_keys if key != PIECEWISE_VALUES_KEY][-1]


def _compute_quadratic_density(x: Any, *jets: Any) -> Any:
    return jnp.sum(jets[-1] ** 2) / 2


def _closes_over_tracers(function: Callable[..., Any], *shapes: tuple[int, ...]) -> bool:
    inputs = (np.zeros(shape, get_working_dtype()) for shape in shapes)
    return is_traced(jax.make_jaxpr(lambda *values: jnp.asarray(function(*values)) * 1.0)(*inputs).consts)


def _runs_on_host(function: Callable[[Any], Any], point: np.ndarray) -> bool:
    try:
        with jax.core.eval_context(), np.errstate(all="ignore"):
            return not is_traced(function(point.copy()))
    except (*data.UNTRACEABLE, jax.errors.UnexpectedTracerError):
        return False
