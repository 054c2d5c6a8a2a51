"""Generate seeded problems with known solutions, on domains with corners, holes or several materials."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import fnm_jax as fnm
from benchmarks.manufactured import ManufacturedCase, build_divergence, draw_diffusion, draw_solution
from benchmarks.published import Function, build_cube

GEOMETRY_TYPES = ["polygon", "polygon", "holes", "notch", "box", "cavity", "step"]
PHYSICS_TYPES = [
    "plain",
    "plain",
    "variable",
    "advection",
    "helmholtz",
    "nonlinear",
    "layers",
    "inclusion",
    "plate",
]


class Geometry(NamedTuple):
    """A domain with coordinates of order 1, and a singular function on it."""

    domain: Any
    singular: Function  # It is singular at a corner or inside a hole.


def generate_shape_case(seed: int, index: int) -> ManufacturedCase:
    """Generate the problem at position `index` of the sequence with the given `seed`."""
    rng = np.random.default_rng([seed, index, 1])
    geometry_type = rng.choice(GEOMETRY_TYPES)
    physics = rng.choice(PHYSICS_TYPES)
    order = 4 if physics == "plate" else 2
    domain, singular = _draw_geometry(rng, geometry_type, rng.uniform(0.6, 1.4) + order / 2 - 1)
    dimension = domain.dimension
    smooth = draw_solution(rng, "smooth", dimension, order)
    singular_amplitude = rng.uniform(0.2, 1)
    exact = lambda x: smooth(x) + singular_amplitude * singular(x)
    diffusion_type = rng.choice(["scalar", "matrix"]) if physics == "variable" else "constant"
    coefficient = draw_diffusion(rng, diffusion_type, dimension)
    diffusion = coefficient if physics == "variable" else float(coefficient(None))
    if physics in ("layers", "inclusion"):
        exact, coefficient, diffusion = _draw_two_materials(rng, physics, dimension, smooth)
    velocity = rng.uniform(-5, 5, dimension) * (physics == "advection")
    reaction = -rng.uniform(5, 60) * (physics == "helmholtz")

    if order == 2:
        stress = lambda x: jnp.dot(coefficient(x), jax.grad(exact)(x))
        source = lambda x: -build_divergence(stress)(x) + velocity @ jax.grad(exact)(x) + reaction * exact(x)
        condition, boundary = _draw_boundary_conditions(rng, dimension, exact, stress)
    else:
        source = build_divergence(build_divergence(lambda x: diffusion * jax.hessian(exact)(x)))
        condition = "clamped"
        boundary = fnm.Clamped(exact)
    if physics == "nonlinear":
        forcing = lambda x: source(x) + jnp.sinh(exact(x))
        density = lambda x, u, du: diffusion * du @ du / 2 + jnp.cosh(u) - forcing(x) * u
        problem = fnm.Energy(domain, density, boundary=boundary)
    else:
        lower_order_terms = {"advection": velocity} if velocity.any() else {"reaction": reaction}
        problem = fnm.Elliptic(
            domain, jax.jit(source), order=order, diffusion=diffusion, boundary=boundary, **lower_order_terms
        )
    rtol = 10.0 ** -int(rng.integers(2, 9 if dimension == 2 else 6))
    return ManufacturedCase(problem, exact, rtol, f"d={dimension} {geometry_type} {physics} {condition}")


def _draw_geometry(rng: np.random.Generator, geometry_type: str, exponent: float) -> Geometry:
    """Draw a domain of `geometry_type`. A corner singularity behaves as r to the power `exponent`."""
    phase = rng.uniform(0, 2 * np.pi)

    def build_corner_singularity(corner: np.ndarray, inward: np.ndarray) -> Function:
        def evaluate_singularity(x: jax.Array) -> jax.Array:
            y = x[:2] - corner
            angle = jnp.arctan2(inward[0] * y[1] - inward[1] * y[0], inward @ y)
            return (y @ y) ** (exponent / 2) * jnp.cos(exponent * angle + phase)

        return evaluate_singularity

    if geometry_type == "polygon":
        vertex_count = rng.integers(4, 10)
        angles = 2 * np.pi * (np.arange(vertex_count) + rng.uniform(-0.3, 0.3, vertex_count)) / vertex_count
        vertices = rng.uniform(0.5, 1.3, (vertex_count, 1)) * np.column_stack(
            [np.cos(angles), np.sin(angles)]
        )
        innermost_vertex = vertices[np.linalg.norm(vertices, axis=1).argmin()]
        return Geometry(fnm.Polygon(vertices), build_corner_singularity(innermost_vertex, -innermost_vertex))
    if geometry_type == "holes":
        first_center, second_center = rng.uniform(0.3, 0.6, (2, 2)) * [[1], [-1]]
        first_hole = fnm.Ball(first_center, rng.uniform(0.05, 0.3))
        second_hole = fnm.Ball(second_center, rng.uniform(0.05, 0.3))
        holes = first_hole | second_hole
        return Geometry(build_cube(2, -1) - holes, lambda x: jnp.log(jnp.sum((x - first_center) ** 2)) / 4)
    if geometry_type == "box":
        return Geometry(
            build_cube(2, -1), build_corner_singularity(np.array([1.0, 1.0]), np.array([-1.0, -1.0]))
        )
    if geometry_type == "cavity":
        center = rng.uniform(-0.4, 0.4, 3)
        return Geometry(
            build_cube(3, -1) - fnm.Ball(center, 0.4), lambda x: 0.3 / jnp.linalg.norm(x - center)
        )
    corner = rng.uniform(-0.3, 0.4, 2)
    if geometry_type == "notch":
        base_domain = fnm.Ball([0, 0], 1)
        cutout_corner = corner
    else:
        base_domain = build_cube(3, -1)
        cutout_corner = np.append(corner, -2)
    return Geometry(
        base_domain - fnm.Box(cutout_corner, 2 + 0 * cutout_corner),
        build_corner_singularity(corner, np.array([-1.0, -1.0])),
    )


def _draw_two_materials(
    rng: np.random.Generator, physics: str, dimension: int, smooth: Function
) -> tuple[Function, Function, Any]:
    """Draw two materials, and a solution whose value and normal flux are continuous across their interface.

    Returns:
        The solution, the coefficient as a function, and the coefficient as the problem receives it: that
        function or a `Piecewise`.
    """
    inside_value, outside_value = rng.permutation([1, 10 ** rng.uniform(0.5, 6)])
    center = rng.uniform(-0.3, 0.3, dimension)
    radius = rng.uniform(0.5, 0.6)
    if physics == "layers":
        region = fnm.Box([-2] * dimension, [center[0]] + [2] * (dimension - 1))
        level_set = lambda x: x[0] - center[0]
        zero_flux_part = lambda x: jnp.sin(2 * x[1])
    else:
        region = fnm.Ball(center, radius)
        level_set = lambda x: jnp.sum((x - center) ** 2) - radius**2
        zero_flux_part = lambda x: (x - center)[1] * (1 - level_set(x) / (2 * radius**2))
    coefficient = lambda x: jnp.where(level_set(x) < 0, inside_value, outside_value)
    exact = lambda x: (
        zero_flux_part(x) / max(inside_value, outside_value) ** 0.5
        + level_set(x) * smooth(x) / coefficient(x)
    )
    diffusion = coefficient if rng.random() < 0.5 else fnm.Piecewise([(region, inside_value)], outside_value)
    return exact, coefficient, diffusion


def _draw_boundary_conditions(
    rng: np.random.Generator, dimension: int, exact: Function, stress: Function
) -> tuple[str, list[Any]]:
    """Draw Dirichlet or mixed boundary conditions, and return their label and the conditions."""
    if rng.random() < 0.5:
        return "dirichlet", [fnm.Dirichlet(exact)]
    normal = rng.standard_normal(dimension)
    is_dirichlet = lambda x: normal @ x < 0
    return "mixed", [
        fnm.Dirichlet(exact, where=is_dirichlet),
        fnm.Neumann(field=jax.jit(stress), where=lambda x: ~is_dirichlet(x)),
    ]
