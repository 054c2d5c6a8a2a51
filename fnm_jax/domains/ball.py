"""Balls in any dimension, and their charts."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from fnm_jax.domains.box import Box
from fnm_jax.domains.curves import Curves, build_circle
from fnm_jax.domains.domain import Chart, Image
from fnm_jax.domains.names import get_shape_names
from fnm_jax.domains.shape import Shape
from fnm_jax.domains.traced import TracedDomain
from fnm_jax.inputs import arguments
from fnm_jax.runtime.arrays import Array, is_traced
from fnm_jax.runtime.compiled import get_machine_epsilon


class Ball(Shape):
    """A ball is the set of points within `radius` of `center`.

    Args:
        center: The center, shape (d,).
        radius: A positive number.
        name: The name of the boundary, for the `where` of a boundary condition.
    """

    def __new__(cls, center: Any = None, radius: Any = None, name: str | None = None) -> Any:
        if not is_traced(center, radius):
            return super().__new__(cls)
        center = arguments.validate_traceable("center", center, arguments.validate_vector)
        radius = arguments.validate_traceable("radius", radius, arguments.validate_positive)
        reference = Ball(np.zeros(len(center)), 1, name)
        return TracedDomain(reference, center - radius, center + radius, is_isotropic=True)

    def __init__(self, center: Any, radius: float, name: str | None = None) -> None:
        center = arguments.validate_vector("center", center)
        self.radius = arguments.validate_positive("radius", radius)
        super().__init__(center - self.radius, center + self.radius, name)
        if self.dimension == 1:
            self.chart_names = Box(self.lower, self.upper, name).chart_names
        else:
            self.chart_names = [get_shape_names(self.name)]

    def __repr__(self) -> str:
        return f"Ball({self.center.tolist()}, {self.radius})"

    @property
    def scale(self) -> np.ndarray:
        return self.half_widths

    def with_bounds(self, lower: np.ndarray, upper: np.ndarray) -> "Ball":
        return Ball((lower + upper) / 2, (upper - lower)[0] / 2, self.name)

    def _contains(self, x: Array) -> Array:
        # Accept points that were computed on the sphere and have a rounding error.
        tolerance = 4 * get_machine_epsilon() * (self.radius + np.linalg.norm(self.center))
        distances = jnp.linalg.norm(x - jnp.broadcast_to(self.center, x.shape), axis=-1)
        return distances <= self.radius + tolerance

    def inside(self, points: np.ndarray) -> np.ndarray:
        return np.linalg.norm(points - self.center, axis=1) < self.radius

    def is_near_boundary(self, points: np.ndarray, tolerance: float) -> np.ndarray:
        return abs(np.linalg.norm(points - self.center, axis=1) - self.radius) <= tolerance

    @functools.cached_property
    def outline(self) -> Curves:
        return build_circle(self.center, self.radius, *self.chart_names)

    def _interior_charts(self) -> list[Chart]:
        if self.dimension == 1:
            return Box(self.lower, self.upper).interior_charts()
        return [_BallChart(_SphereChart(self.center, self.radius))]

    def _boundary_charts(self) -> list[Chart]:
        if self.dimension == 1:
            return Box(self.lower, self.upper).boundary_charts()
        return [_SphereChart(self.center, self.radius)]


class _SphereChart(Chart):
    """This chart covers a sphere in d ≥ 2 dimensions."""

    curved = True

    def __init__(self, center: np.ndarray, radius: float) -> None:
        d = len(center)
        self.center = center
        self.radius = radius
        self.lengths = radius * np.array([2 * np.pi] + [np.pi] * (d - 2))
        # Use logarithms: in high dimensions a factor can overflow although the product does not.
        log_half_measure = d / 2 * math.log(math.pi) - math.lgamma(d / 2) + (d - 1) * math.log(radius)
        with np.errstate(over="ignore"):
            self.measure = float(2 * np.exp(log_half_measure))

    def smooth(self, reference: np.ndarray) -> Image:
        """Apply spherical coordinates: an azimuth, then one polar angle per further dimension."""
        azimuth, *polar = (reference * self.lengths / self.radius).T
        normals = np.stack([np.cos(azimuth), np.sin(azimuth)], axis=1)
        jacobian = np.full(len(reference), self.lengths.prod())
        for power, angle in enumerate(polar, 1):
            normals = np.column_stack([normals * np.sin(angle)[:, None], np.cos(angle)])
            jacobian *= np.sin(angle) ** power
        return self._build_image(normals, jacobian)

    def _build_image(self, normals: np.ndarray, jacobian: np.ndarray) -> Image:
        curvatures = np.full(len(normals), 1 / self.radius)
        return Image(self.center + self.radius * normals, jacobian, normals, curvatures)

    @property
    def uniform_dimension(self) -> int:
        return 1 if len(self.center) == 2 else len(self.center)

    @property
    def bounded_axis_count(self) -> int:
        return 0

    def map_uniform(self, reference: np.ndarray) -> Image:
        """Sample the sphere uniformly. For d > 2, normalize Gaussian vectors."""
        if len(self.center) == 2:
            return self.smooth(reference)
        from scipy.special import ndtri  # slow to import, and rarely needed

        normals = ndtri(np.clip(reference, 1e-16, 1 - 1e-16))
        normals /= np.linalg.norm(normals, axis=1, keepdims=True)
        return self._build_image(normals, np.full(len(reference), self.measure))


class _BallChart(Chart):
    """This chart covers the interior of a ball. The first reference coordinate is radial."""

    curved = True

    def __init__(self, sphere: _SphereChart) -> None:
        self.sphere = sphere
        self.dimension = len(sphere.center)
        self.lengths = np.concatenate([[sphere.radius], sphere.lengths])
        self.measure = sphere.measure * sphere.radius / self.dimension

    def smooth(self, reference: np.ndarray) -> Image:
        relative_radii = reference[:, 0]
        return self._scale_radially(
            self.sphere.smooth(reference[:, 1:]), relative_radii, relative_radii ** (self.dimension - 1)
        )

    @property
    def uniform_dimension(self) -> int:
        return 1 + self.sphere.uniform_dimension

    @property
    def bounded_axis_count(self) -> int:
        return 1

    def map_uniform(self, reference: np.ndarray) -> Image:
        relative_radii = reference[:, 0] ** (1 / self.dimension)
        return self._scale_radially(
            self.sphere.map_uniform(reference[:, 1:]), relative_radii, 1 / self.dimension
        )

    def _scale_radially(
        self, surface: Image, relative_radii: np.ndarray, radial_jacobian: np.ndarray | float
    ) -> Image:
        points = self.sphere.center + self.sphere.radius * relative_radii[:, None] * surface.normals
        return surface._replace(
            points=points, jacobian=surface.jacobian * self.sphere.radius * radial_jacobian
        )
