"""The base classes `Domain` and `Chart`, and the records that their methods return."""

import abc
import functools
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from fnm_jax.inputs import arguments
from fnm_jax.runtime.arrays import Array, is_traced

MAX_DIMENSIONS = 1000
FLOAT64_EPSILON = float(np.finfo(float).eps)
# The minimum width of a domain on each axis, in units of the rounding error of its coordinates.
MIN_WIDTH_IN_ROUNDING_UNITS = 1000


class EmptyDomainError(ValueError):
    """The result of a difference or an intersection of domains is empty."""


class Image(NamedTuple):
    """An image holds n reference points as mapped by a chart.

    `points` and `normals` have shape (n, d). `jacobian` and `curvatures` have shape (n,).
    """

    points: np.ndarray
    jacobian: np.ndarray  # the Jacobian determinant: domain measure per unit of reference measure
    normals: np.ndarray  # outward unit normals; unspecified for an interior chart
    curvatures: np.ndarray  # 1/R on a ball, −1/R on a round hole; unspecified for an interior chart


class EdgePoints(NamedTuple):
    """This record holds points on edges, with the normal and the index of the adjacent boundary chart."""

    points: np.ndarray
    normals: np.ndarray
    charts: np.ndarray


class BoundaryCorners(NamedTuple):
    """This record holds the corners of a 2D domain.

    Axis 1 of `normals` and `charts` is the side before and after the corner, with the domain on the left.
    """

    points: np.ndarray  # (n, 2)
    normals: np.ndarray  # (n, 2, 2)
    charts: np.ndarray  # (n, 2)


class Chart(abc.ABC):
    """A chart maps a unit cube onto a subset of a domain or of its boundary.

    A subclass must define `smooth`, `measure` and `lengths`. The other members have defaults for a chart with
    one cell.
    """

    name = ""  # the name of the boundary part that the chart covers; see `Domain.parts`
    measure: float
    lengths: np.ndarray  # the approximate length of the image of each reference axis under `smooth`
    curved = False
    cell_count = 1  # the number of cells, each of which has a separate smooth map
    allocation_weight = 1.0  # the weight of this chart when a rule's points are divided among charts
    masked = False  # whether cells are partly removed, so that Gauss rules lose their order

    @abc.abstractmethod
    def smooth(self, reference: np.ndarray) -> Image:
        """Apply the smooth map that Gauss rules use.

        Args:
            reference: Points of the unit cube, shape (n, len(lengths)).

        Returns:
            The mapped points, with the Jacobian, normals and curvatures there.
        """

    def map_cells(self, reference: np.ndarray, cells: np.ndarray) -> Image:
        """Apply the smooth map of each point's cell.

        Args:
            reference: Points of the unit cube, shape (n, len(lengths)).
            cells: The cell index of each point, shape (n,).

        Returns:
            The image. Its Jacobian is zero at points that a mask removes.
        """
        return self.smooth(reference)

    def get_cell_spans(self) -> np.ndarray:
        """Return the extent of each cell on each axis relative to the domain's, shape (cells, axes).

        Rules subdivide a cell in proportion to these extents.
        """
        return np.ones((self.cell_count, len(self.lengths)))

    @property
    def uniform_dimension(self) -> int:
        """The number of reference coordinates that `map_uniform` takes."""
        return len(self.lengths)

    @property
    def bounded_axis_count(self) -> int:
        """The number of leading axes of `map_uniform` that end on a boundary."""
        return self.uniform_dimension

    def map_uniform(self, reference: np.ndarray) -> Image:
        """Apply a map whose Jacobian is nearly constant, for Monte Carlo and Sobol points.

        Args:
            reference: Points of the unit cube, shape (n, uniform_dimension).
        """
        return self.smooth(reference)

    def cluster_near_boundary(self, reference: np.ndarray, strength: float) -> tuple[np.ndarray, np.ndarray]:
        """Move reference points of `map_uniform` toward the boundary.

        Args:
            reference: Points of the unit cube, shape (n, uniform_dimension).
            strength: The fraction, in [0, 1), by which the spacing shrinks at the boundary.

        Returns:
            The transformed reference points, and the Jacobian of the transformation, shape (n,).
        """
        angles = 2 * np.pi * reference[:, : self.bounded_axis_count]
        clustered = reference.copy()
        clustered[:, : self.bounded_axis_count] -= strength * np.sin(angles) / (2 * np.pi)
        return clustered, (1 - strength * np.cos(angles)).prod(axis=1)


class Domain(abc.ABC):
    """A domain is a bounded region. `lower` and `upper` are the corners of its bounding box."""

    lower: np.ndarray
    upper: np.ndarray
    name: str | None = None
    tolerance = 0.0  # the distance within which two points are treated as coincident
    slit_charts: tuple[int, ...] = ()  # the indices of the boundary charts with the domain on both sides

    @property
    def dimension(self) -> int:
        return len(self.lower)

    @property
    def center(self) -> np.ndarray:
        return (self.lower + self.upper) / 2

    @property
    def half_widths(self) -> np.ndarray:
        return (self.upper - self.lower) / 2

    @property
    def half_diagonal(self) -> float:
        return float(np.linalg.norm(self.half_widths))

    @property
    def scale(self) -> np.ndarray:
        """The lengths, one per axis, for which (x − center) / scale lies in the unit ball."""
        return self.half_widths * np.sqrt(self.dimension)

    @property
    def volume(self) -> float:
        return sum(chart.measure for chart in self.interior_charts())

    def contains(self, x: Any) -> Array:
        """Return whether the points `x`, of shape (..., d), lie in the closed domain. `x` may be traced."""
        coordinates = jnp.asarray(arguments.validate_coordinates("x", x), float)
        return self._contains(arguments.validate_points("x", coordinates, self.dimension))

    def _contains(self, x: Array) -> Array:
        # Accept points that were computed on the boundary and have a rounding error.
        rounding_error = float(jnp.finfo(x.dtype).eps) * np.abs([self.lower, self.upper]).max()
        tolerance = 2 * (self.tolerance + rounding_error)

        def contains_on_host(x: Array) -> np.ndarray:
            points = np.asarray(x, float).reshape(-1, self.dimension)
            return self.contains_with_tolerance(points, tolerance).reshape(x.shape[:-1])

        if not is_traced(x):
            return jnp.asarray(contains_on_host(x))
        result_type = jax.ShapeDtypeStruct(x.shape[:-1], bool)
        return jax.pure_callback(
            contains_on_host, result_type, jax.lax.stop_gradient(x), vmap_method="expand_dims"
        )

    @abc.abstractmethod
    def inside(self, points: np.ndarray) -> np.ndarray:
        """Return whether NumPy `points` of shape (n, d) lie inside. On the boundary it is unspecified."""

    def contains_with_tolerance(self, points: np.ndarray, tolerance: float) -> np.ndarray:
        """Return whether `points` lie inside or within about `tolerance` of the boundary.

        The default ignores `tolerance`, because a general domain has no distance function.
        """
        return self.inside(points)

    def with_bounds(self, lower: np.ndarray, upper: np.ndarray) -> "Domain":
        """Return the same box or ball, translated and scaled to the bounding box from `lower` to `upper`."""
        raise TypeError(f"{self} cannot be resized: only a Box or a Ball can.")

    def validate_resolution(self, epsilon: float) -> None:
        """Raise ValueError if the domain is too narrow for coordinates with machine epsilon `epsilon`."""
        widths = self.upper - self.lower
        magnitudes = np.maximum(abs(self.lower), abs(self.upper))
        is_resolved = widths > MIN_WIDTH_IN_ROUNDING_UNITS * epsilon * magnitudes
        if is_resolved.all():
            return
        axis = is_resolved.argmin()
        suggestion = "Move the origin closer to it"
        if epsilon > FLOAT64_EPSILON:
            suggestion += ', or call jax.config.update("jax_enable_x64", True)'
        raise ValueError(
            f"The floating-point precision cannot resolve the `domain`: its width on axis {axis} is "
            f"{widths[axis]:.3g}, but coordinates near {magnitudes[axis]:.3g} have a rounding error of "
            f"{epsilon * magnitudes[axis]:.3g}. {suggestion}."
        )

    @abc.abstractmethod
    def interior_charts(self) -> list[Chart]:
        """Return charts that cover the interior exactly once."""

    @abc.abstractmethod
    def boundary_charts(self) -> list[Chart]:
        """Return charts that cover the boundary exactly once."""

    def project_to_edges(
        self, points: np.ndarray, charts: np.ndarray, rng: np.random.Generator
    ) -> EdgePoints | None:
        """Project boundary points onto randomly chosen edges at which two charts meet at a right angle.

        Args:
            points: Boundary points, shape (n, d).
            charts: The boundary chart index of each point, shape (n,).
            rng: The generator that chooses the edges.

        Returns:
            The projected points, or None if the domain provides no such edges.
        """
        return None

    def find_corners(self) -> BoundaryCorners:
        """Return the points at which a 2D boundary changes its direction, curvature or chart.

        The result is empty in other dimensions.
        """
        return BoundaryCorners(np.empty((0, 2)), np.empty((0, 2, 2)), np.empty((0, 2), int))

    def parts(self) -> dict[str, list[int]]:
        """Return a mapping from each boundary name to its indices into `boundary_charts()`."""
        charts = self.boundary_charts()
        parts = {chart.name: [index] for index, chart in enumerate(charts) if chart.name}
        return parts if self.name is None else {**parts, self.name: list(range(len(charts)))}

    def __sub__(self, other: "Domain") -> "Domain":
        return combine_domains(self, "-", other)

    def __or__(self, other: "Domain") -> "Domain":
        return combine_domains(self, "|", other)

    def __and__(self, other: "Domain") -> "Domain":
        return combine_domains(self, "&", other)


@functools.singledispatch
def combine_domains(first: Domain, operator: str, second: Any) -> Domain:
    """Apply the operator "-", "|" or "&", dispatching on the type of `first`.

    The results are subclasses of `Domain`, so the implementations are registered by the modules above this
    one: `operations` for shapes, and `samples` for point sets.
    """
    raise_unsupported_operand(operator, first)


def raise_unsupported_operand(operator: str, operand: Any) -> NoReturn:
    raise TypeError(f"`{operator}` needs two shapes, such as boxes, balls or meshes, not {operand!r}.")


def validate_domain(domain: Any) -> Domain:
    return arguments.validate_instance("domain", domain, Domain, "a domain such as Box([0, 0], [1, 1])")


def validate_boundary_name(name: Any) -> str | None:
    return None if name is None else arguments.validate_instance("name", name, str, "a string")
