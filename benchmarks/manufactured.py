"""Generate seeded problems with known solutions. Their data is derived by automatic differentiation."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import fnm_jax as fnm
from benchmarks.published import Function

DIMENSIONS = [1, 1, 2, 2, 2, 2, 3, 3, 3, 4, 4, 5, 6, 8, 10]
SOLUTION_TYPES = ["smooth", "oscillating", "peaked", "limited"]
CONDITIONS_BY_ORDER = {
    2: ["dirichlet", "neumann", "robin", "mixed"],
    4: ["clamped", "supported", "free", "mixed"],
}


class ManufacturedCase(NamedTuple):
    """A generated problem with its exact solution, its tolerance and a description.

    `solve` takes the problem and the options of `fnm.solve`, and returns a `Solution`, or None if the data is refused.
    """

    problem: fnm.Elliptic | fnm.Energy
    exact: Function
    rtol: float
    label: str
    solve: Callable[..., Any] = fnm.solve


def generate_case(seed: int, index: int, dimensions: list[int] = DIMENSIONS) -> ManufacturedCase:
    """Generate a linear problem of order 2 or 4 on a box or a ball.

    Args:
        seed: The seed of the sequence of problems.
        index: The position of the problem in that sequence.
        dimensions: The dimensions to choose from, repeated to weight the choice.
    """
    rng = np.random.default_rng([seed, index])
    dimension = int(rng.choice(dimensions))
    order = int(rng.choice([2, 2, 4]))
    solution_type = rng.choice(SOLUTION_TYPES)
    condition = rng.choice(CONDITIONS_BY_ORDER[order])
    center = rng.uniform(-2, 2, dimension)
    length_scale = np.exp(rng.uniform(-1, 1))
    half_widths = length_scale * rng.uniform(0.7, 1.3, dimension)
    # A free plate is always a ball, since a box would need edge forces where two free faces meet.
    is_ball = dimension > 1 and condition != "mixed" and (condition == "free" or rng.random() < 0.3)
    domain = (
        fnm.Ball(center, length_scale) if is_ball else fnm.Box(center - half_widths, center + half_widths)
    )
    map_to_domain = lambda function: lambda x: function((x - domain.center) / domain.half_widths)
    exact = map_to_domain(draw_solution(rng, solution_type, dimension, order))
    diffusion_type = rng.choice(["constant", "scalar", "matrix"][: 3 if order == 2 else 2])
    diffusion = map_to_domain(draw_diffusion(rng, diffusion_type, dimension))
    has_only_natural_conditions = condition in ("neumann", "free")
    reaction_scale = (
        np.exp(rng.uniform(-2, 3)) / length_scale**order * (has_only_natural_conditions or rng.random() < 0.5)
    )
    reaction = map_to_domain(lambda y: reaction_scale * (1.5 + jnp.sin(y[0])))

    if order == 2:
        stress = lambda x: jnp.dot(diffusion(x), jax.grad(exact)(x))
        principal_part = lambda x: -build_divergence(stress)(x)
    else:
        stress = lambda x: diffusion(x) * jax.hessian(exact)(x)
        principal_part = build_divergence(build_divergence(stress))
    boundary = _draw_boundary_conditions(rng, condition, domain, exact, stress, order)
    source = jax.jit(lambda x: principal_part(x) + reaction(x) * exact(x))
    problem = fnm.Elliptic(
        domain, source, order=order, diffusion=diffusion, reaction=reaction, boundary=boundary
    )
    label = (
        f"d={dimension} {type(domain).__name__} order {order} {condition} {diffusion_type} {solution_type}"
    )
    return ManufacturedCase(problem, exact, 10.0 ** -int(rng.integers(2, 11)), label)


def draw_solution(rng: np.random.Generator, solution_type: str, dimension: int, order: int) -> Function:
    """Draw a function on [−1, 1]ᵈ that is not a short sum of ridge or radial functions.

    It is a smooth function plus a feature of `solution_type`. The type "limited" has limited regularity: a
    fractional power of a distance, with an exponent above `order`.
    """
    directions = rng.standard_normal((5, dimension)) / np.sqrt(dimension)
    feature_center = rng.uniform(-0.5, 0.5, dimension) / np.sqrt(dimension)
    smooth = lambda y: (
        jnp.exp(0.5 * jnp.sin(directions[0] @ y + 1) * (directions[1] @ y))
        + jnp.sin(directions[2] @ y) / (3 + y[0] * y[-1])
    )
    squared_distance = lambda y: jnp.sum((y - feature_center) ** 2)
    frequency = rng.uniform(4, 8) * max(1, 4 / dimension**2)
    steepness = rng.uniform(10, 40) / dimension
    exponent = order + rng.uniform(0.6, 2.4)
    variant = rng.integers(2)
    unit_direction = directions[3] / np.linalg.norm(directions[3])
    feature = {
        "smooth": lambda y: 0.0,
        "oscillating": lambda y: (
            jnp.sin(frequency * unit_direction @ y + variant * (directions[4] @ y) ** 2)
            * (1 + directions[4] @ y / 3)
        ),
        "peaked": lambda y: (
            jnp.exp(-steepness * squared_distance(y))
            if variant
            else 1 / (1 + steepness * squared_distance(y))
        ),
        "limited": lambda y: (
            (squared_distance(y) / dimension if variant else (unit_direction @ (y - feature_center)) ** 2 / 2)
            ** (exponent / 2)
        ),
    }[solution_type]
    return lambda y: smooth(y) + feature(y)


def draw_diffusion(rng: np.random.Generator, diffusion_type: str, dimension: int) -> Function:
    """Draw a diffusion coefficient on [−1, 1]ᵈ of type "constant", "scalar" or "matrix"."""
    directions = rng.standard_normal((2, dimension)) / np.sqrt(dimension)
    magnitude = np.exp(rng.uniform(-1, 1))
    scalar = lambda y: magnitude * jnp.exp(0.7 * jnp.sin(2 * directions[0] @ y))
    matrix = lambda y: (
        scalar(y) * jnp.eye(dimension)
        + magnitude * jnp.outer(directions[1] + y / dimension, directions[1] + y / dimension)
    )
    return {"constant": lambda y: magnitude, "scalar": scalar, "matrix": matrix}[diffusion_type]


def build_divergence(field: Function) -> Function:
    """Return the divergence of `field` over its first axis, computed term by term to limit memory."""

    def evaluate_divergence(x: jax.Array) -> jax.Array:
        term = lambda basis_vector: jnp.tensordot(basis_vector, jax.jvp(field, (x,), (basis_vector,))[1], 1)
        return jax.lax.map(term, jnp.eye(len(x))).sum(axis=0)

    return evaluate_divergence


def _build_normal(domain: Any) -> Function:
    """Return the function from a boundary point of a box or a ball to the outward unit normal."""
    if isinstance(domain, fnm.Ball):
        return lambda x: (x - domain.center) / jnp.linalg.norm(x - domain.center)

    def compute_nearest_face_normal(x: jax.Array) -> jax.Array:
        y = (x - domain.center) / domain.half_widths
        return jnp.sign(y) * jax.nn.one_hot(jnp.abs(y).argmax(), len(y))

    return compute_nearest_face_normal


def _draw_boundary_conditions(
    rng: np.random.Generator, condition: str, domain: Any, exact: Function, stress: Function, order: int
) -> list[Any]:
    """Return boundary conditions of type `condition` that `exact` satisfies."""
    normal = _build_normal(domain)
    robin_coefficient = np.exp(rng.uniform(-1, 3))

    def compute_shear(x: jax.Array) -> jax.Array:
        tangential_projection = lambda y: jnp.eye(len(y)) - jnp.outer(normal(y), normal(y))
        twisting_moment_jacobian = jax.jacfwd(lambda y: tangential_projection(y) @ stress(y) @ normal(y))(x)
        return -normal(x) @ build_divergence(stress)(x) - jnp.sum(
            tangential_projection(x) * twisting_moment_jacobian
        )

    moment = jax.jit(lambda x: normal(x) @ stress(x) @ normal(x))
    robin_data = jax.jit(lambda x: normal(x) @ stress(x) + robin_coefficient * exact(x))
    condition_builders: dict[str, Callable[[Any], list[Any]]] = {
        "dirichlet": lambda where: [fnm.Dirichlet(exact, where=where)],
        "neumann": lambda where: [fnm.Neumann(field=jax.jit(stress), where=where)],
        "robin": lambda where: [fnm.Robin(robin_coefficient, robin_data, where=where)],
        "clamped": lambda where: [fnm.Clamped(exact, where=where)],
        "supported": lambda where: [
            fnm.Dirichlet(exact, where=where),
            fnm.Neumann(moment, derivative=1, where=where),
        ],
        "free": lambda where: [
            fnm.Neumann(jax.jit(compute_shear), where=where),
            fnm.Neumann(moment, derivative=1, where=where),
        ],
    }
    if condition != "mixed":
        return condition_builders[condition](None)
    first, second, third = CONDITIONS_BY_ORDER[order][:3]
    remaining_faces = [name for name in domain.parts() if not name.startswith("x0")]
    return (
        condition_builders[first]("x0-")
        + condition_builders[third]("x0+")
        + (condition_builders[second](remaining_faces) if remaining_faces else [])
    )
