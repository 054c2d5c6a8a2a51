"""Generate seeded problems whose data has one small feature, and whose solution has a closed form."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np

import fnm_jax as fnm
from benchmarks.manufactured import ManufacturedCase
from benchmarks.published import Function

FEATURE_TYPES = ["ball", "bump", "patch", "film"]
# The range of a feature's width as a fraction of the domain's, by dimension.
WIDTH_RANGES = {2: (1e-4, 3e-2), 3: (1e-2, 1e-1)}
# The exponent of 1 − r²/R² in a source of type "bump".
BUMP_EXPONENT = 4


def generate_feature_case(seed: int, index: int) -> ManufacturedCase:
    """Generate a Poisson problem with a small source, boundary patch or film that changes u by O(1).

    Args:
        seed: The seed of the sequence of problems.
        index: The position of the problem in that sequence.
    """
    rng = np.random.default_rng([seed, index])
    feature_type = FEATURE_TYPES[index % len(FEATURE_TYPES)]
    dimension = int(rng.choice([2, 2, 3]))
    length_scale = np.exp(rng.uniform(-1, 1))
    lower = rng.uniform(-2, 2, dimension)
    box = fnm.Box(lower, lower + length_scale)
    relative_width = np.exp(rng.uniform(*np.log(WIDTH_RANGES[dimension])))
    width = relative_width * length_scale
    position = lower + length_scale * rng.uniform(0.25, 0.75, dimension)
    if feature_type == "patch":
        problem, exact = build_patch_problem(box, position, width)
    elif feature_type == "film":
        problem, exact = build_film_problem(box, position[0], width)
    else:
        domain = fnm.Ball(box.center, 0.6 * length_scale) if rng.random() < 0.3 else box
        exponent = BUMP_EXPONENT if feature_type == "bump" else 0
        problem, exact = build_source_problem(domain, position, width / 2, exponent)
    rtol = 10.0 ** -int(rng.integers(2, 6 if dimension == 2 else 4))
    label = f"d={dimension} {type(problem.domain).__name__} {feature_type} of width {relative_width:.1e}"
    return ManufacturedCase(problem, exact, rtol, label)


def build_source_problem(
    domain: fnm.Box | fnm.Ball, center: np.ndarray, radius: float, exponent: int
) -> tuple[fnm.Elliptic, Function]:
    """Return the problem with a source c · (1 − r²/radius²)^exponent in a ball, and its solution."""
    d = domain.dimension
    terms = [(-1) ** j * math.comb(exponent, j) / (2 * j + d) for j in range(exponent + 1)]
    amplitude = 1 / (sum(terms) * radius**d)
    get_squared_radius = lambda x: jnp.sum((x - center) ** 2) / radius**2

    def compute_source(x: jax.Array) -> jax.Array:
        t = get_squared_radius(x)
        return jnp.where(t < 1, amplitude * (1 - t) ** exponent, 0.0)

    def compute_potential(x: jax.Array) -> jax.Array:
        t = get_squared_radius(x)
        inner, outer = jnp.minimum(t, 1), jnp.maximum(t, 1)
        polynomial = sum(term * inner ** (j + 1) / (2 * j + 2) for j, term in enumerate(terms))
        fundamental = -jnp.log(outer) / 2 if d == 2 else (outer**-0.5 - 1) / radius
        return fundamental - amplitude * radius**2 * polynomial

    boundary = fnm.Dirichlet(compute_potential)
    return fnm.Elliptic(domain, compute_source, boundary=boundary), compute_potential


def build_patch_problem(box: fnm.Box, center: np.ndarray, width: float) -> tuple[fnm.Elliptic, Function]:
    """Return the problem with unit power on a patch of the insulated face "x0-", and its solution."""
    d = box.dimension
    flux = width ** (1 - d)

    def compute_antiderivative(height: jax.Array, offsets: jax.Array) -> jax.Array:
        """Integrate the Green's function of the half-space along each axis of the face."""
        if d == 2:
            (s,) = offsets
            return (s - s * jnp.log(s**2 + height**2) / 2 - height * jnp.arctan2(s, height)) / jnp.pi
        s, t = offsets
        logarithms = s * jnp.arcsinh(t / jnp.hypot(s, height)) + t * jnp.arcsinh(s / jnp.hypot(t, height))
        distance = jnp.sqrt(s**2 + t**2 + height**2)
        return (logarithms - height * jnp.arctan2(s * t, height * distance)) / (2 * jnp.pi)

    def compute_potential(x: jax.Array) -> jax.Array:
        corners = map(np.array, itertools.product([-1, 1], repeat=d - 1))
        height, offsets = x[0] - box.lower[0], x[1:] - center[1:]
        return flux * sum(
            signs.prod() * compute_antiderivative(height, offsets + signs * width / 2) for signs in corners
        )

    compute_flux = lambda x: jnp.where(jnp.all(jnp.abs(x[1:] - center[1:]) < width / 2), flux, 0.0)
    other_faces = [name for name in box.parts() if name != "x0-"]
    boundary = [fnm.Neumann(compute_flux, where="x0-"), fnm.Dirichlet(compute_potential, where=other_faces)]
    return fnm.Elliptic(box, boundary=boundary), compute_potential


def build_film_problem(box: fnm.Box, start: float, width: float) -> tuple[fnm.Elliptic, Function]:
    """Return the problem with a film across axis 0 that has the resistance of the box, and its solution."""
    length = box.upper[0] - box.lower[0]
    conductivity = width / length
    diffusion = lambda x: jnp.where((start < x[0]) & (x[0] < start + width), conductivity, 1.0)

    def compute_resistance(x: jax.Array) -> jax.Array:
        film_depth = jnp.clip(x[0] - start, 0, width)
        return x[0] - box.lower[0] + film_depth * (1 / conductivity - 1)

    boundary = [fnm.Dirichlet(0, where="x0-"), fnm.Dirichlet(2 * length - width, where="x0+")]
    return fnm.Elliptic(box, diffusion=diffusion, boundary=boundary), compute_resistance
