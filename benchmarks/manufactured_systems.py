"""Random systems with known solutions, on shapes of random size and position, in random units."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import fnm_jax as fnm
from benchmarks.system_cases import SystemCase, compute_stress


class Setting(NamedTuple):
    """A shape of about this `size`, whose face "x0+" has the normal e₀ unless it is a ball."""

    name: str
    domain: Any
    size: float
    other_faces: Callable[[Any], Any] | None  # selects the rest of the boundary; None on a ball

    def normalize(self, x: Any) -> Any:
        return (x - self.domain.center) / self.size


def generate_system_case(seed: int, index: int) -> tuple[str, SystemCase]:
    """Return the description and the problem number `index`. The kinds of system alternate."""
    rng = np.random.default_rng([seed, index])
    builder = BUILDERS[index % len(BUILDERS)]
    setting = _draw_setting(rng)
    problem, exact, free_components = builder(rng, setting)
    rtol = 10 ** rng.uniform(-4 if setting.domain.dimension == 3 else -7, -3)
    case = SystemCase(problem, rtol, 1.0, jax.jit(jax.vmap(exact)), free_components=free_components)
    return f"{builder.__name__.removeprefix('_build_')} on {setting.name}", case


def _draw_setting(rng: np.random.Generator) -> Setting:
    name = rng.choice(
        ["a rectangle", "a disc", "an L", "a holed square", "a brick"], p=[0.3, 0.2, 0.2, 0.2, 0.1]
    )
    dimension, size = 3 if name == "a brick" else 2, 10 ** rng.uniform(-3, 3)
    center = size * rng.uniform(-5, 5, dimension)
    half_widths = size * rng.uniform(0.5, 1, dimension)
    if name == "a disc":
        return Setting(name, fnm.Ball(center, size), size, None)
    domain = fnm.Box(center - half_widths, center + half_widths)
    if name == "an L":
        domain = domain - fnm.Box(center - 2 * half_widths, center)
    if name == "a holed square":
        domain = domain - fnm.Ball(center + 0.1 * size, 0.25 * size)
    return Setting(name, domain, size, lambda x: x[0] < center[0] + half_widths[0] * (1 - 1e-9))


def _draw_field(rng: np.random.Generator, setting: Setting, count: int) -> Callable[[Any], Any]:
    """Return a smooth function with `count` components of size about 1, none of which is a ridge."""
    first, second = rng.uniform(0.5, 1.5) * rng.standard_normal((2, count, setting.domain.dimension))
    phases = rng.uniform(0, 2 * np.pi, count)

    def evaluate(x: Any) -> Any:
        y = setting.normalize(x)
        return jnp.sin(first @ y + phases + 0.5 * y[0] * y[1]) * jnp.exp(0.3 * second @ y)

    return evaluate


def _subtract_source(operator: Callable, exact: Callable) -> Callable:
    """Return the residual `operator` − f, with the source f for which `exact` solves it."""
    compute_source = lambda x: operator(x, exact(x), jax.jacfwd(exact)(x), jax.jacfwd(jax.jacfwd(exact))(x))
    return lambda x, *jets: operator(x, *jets) - compute_source(x)


def _compute_laplacian(d2u: Any) -> Any:
    return jnp.trace(d2u, axis1=-2, axis2=-1)


def _build_elasticity(rng: np.random.Generator, setting: Setting) -> tuple:
    d, modulus, amplitude = setting.domain.dimension, 10 ** rng.uniform(-2, 11), 10 ** rng.uniform(-6, 2)
    poisson = rng.choice([rng.uniform(-0.3, 0.45), 0.4999])
    field, variation = _draw_field(rng, setting, d + 1), rng.choice([0, 0.5])
    young = lambda x: modulus * jnp.exp(variation * field(x)[d])
    lame_ratio = 2 * poisson / (1 - 2 * poisson)

    def displacement(x: Any) -> Any:
        # The dilatation is as small as the material makes it, so that the stress stays bounded.
        gradient = setting.size * jax.grad(lambda y: field(y)[0])(x)
        solenoidal = jnp.append(jnp.array([gradient[1], -gradient[0]]), jnp.zeros(d - 2))
        return amplitude * (solenoidal + field(x)[:d] / (1 + abs(lame_ratio)))

    stress = lambda x: young(x) / (2 + 2 * poisson) * compute_stress(displacement, lame_ratio, 1.0, x)
    force = lambda x: -jnp.trace(jax.jacfwd(stress)(x), axis1=1, axis2=2)
    boundary = [fnm.Dirichlet(displacement, where=setting.other_faces)]
    boundary += [fnm.Traction(lambda x: stress(x)[:, 0], where="x0+")] if setting.other_faces else []
    material = {"young": young if variation else modulus, "poisson": poisson, "plane": "strain"}
    return fnm.Elasticity(setting.domain, force, boundary=boundary, **material), displacement, ()


def _build_flow(rng: np.random.Generator, setting: Setting) -> tuple:
    d, size = setting.domain.dimension, setting.size
    viscosity, speed = 10 ** rng.uniform(-3, 3, 2)
    density = rng.choice([0, rng.uniform(1, 10)]) * viscosity / (speed * size)
    field, units = _draw_field(rng, setting, d + 1), np.append(np.full(d, speed), viscosity * speed / size)
    exact = lambda x: units * field(x)

    def operator(x: Any, u: Any, du: Any, d2u: Any) -> Any:
        momentum = du[d] - viscosity * _compute_laplacian(d2u[:d])
        return jnp.append(momentum + (density * du[:d] @ u[:d] if density else 0), jnp.trace(du[:d]))

    boundary = fnm.Dirichlet(lambda x: exact(x)[:d], component=list(range(d)))
    residual = _subtract_source(operator, exact)
    return fnm.Equation(setting.domain, residual, components=d + 1, boundary=boundary), exact, (d,)


def _build_reactions(rng: np.random.Generator, setting: Setting) -> tuple:
    units, rate = 10 ** rng.uniform(-3, 3, 2), rng.uniform(0.5, 10)
    field, diffusivities = _draw_field(rng, setting, 2), setting.size**2 * 10 ** rng.uniform(-1, 0, 2)
    exact = lambda x: units * (2.5 + field(x))

    def operator(x: Any, u: Any, du: Any, d2u: Any) -> Any:
        return rate * units * jnp.prod(u / units) - diffusivities * _compute_laplacian(d2u)

    boundary = [fnm.Dirichlet(exact, where=setting.other_faces)]
    if setting.other_faces:
        flux = lambda x, normal, u, du: (du - jax.jacfwd(exact)(x)) @ normal
        boundary.append(fnm.BoundaryEquation(flux, where="x0+"))
    residual = _subtract_source(operator, exact)
    return fnm.Equation(setting.domain, residual, components=2, boundary=boundary), exact, ()


def _build_conduction(rng: np.random.Generator, setting: Setting) -> tuple:
    field, temperature, exponent = _draw_field(rng, setting, 1), 10 ** rng.uniform(0, 3), rng.uniform(-1, 2.5)
    exact = lambda x: temperature * (1 + 0.2 * field(x)[0])
    operator = lambda x, u, du, d2u: -(u**exponent) * (jnp.trace(d2u) + exponent * du @ du / u)
    boundary = [fnm.Dirichlet(exact, where=setting.other_faces)]
    if setting.other_faces:
        radiate = lambda normal, u, du: du @ normal + u**4 / temperature**3 / setting.size
        balance = lambda x, normal, u, du: (
            radiate(normal, u, du) - radiate(normal, exact(x), jax.grad(exact)(x))
        )
        boundary.append(fnm.BoundaryEquation(balance, where="x0+"))
    return fnm.Equation(setting.domain, _subtract_source(operator, exact), boundary=boundary), exact, ()


def _build_helmholtz(rng: np.random.Generator, setting: Setting) -> tuple:
    field, d = _draw_field(rng, setting, 2), setting.domain.dimension
    wavenumber = rng.uniform(1, 4 if d == 3 else 8) / setting.size
    diffusion, loss = 1 + 0.3j * rng.integers(2), rng.choice([0, 0.2])
    exact = lambda x: (
        (field(x) @ np.array([1, 1j])) * jnp.exp(1j * wavenumber * (x - setting.domain.center)[1])
    )
    reaction = -(wavenumber**2) * diffusion * (1 + 1j * loss)
    source = lambda x: reaction * exact(x) - diffusion * jnp.trace(jax.jacfwd(jax.jacfwd(exact))(x))
    boundary = [fnm.Dirichlet(exact, where=setting.other_faces)]
    if setting.other_faces:
        flux = lambda x: diffusion * (jax.jacfwd(exact)(x)[0] - 1j * wavenumber * exact(x))
        boundary.append(fnm.Robin(-1j * wavenumber * diffusion, flux, where="x0+"))
    problem = fnm.Elliptic(setting.domain, source, diffusion=diffusion, reaction=reaction, boundary=boundary)
    return problem, exact, ()


BUILDERS = _build_elasticity, _build_flow, _build_reactions, _build_conduction, _build_helmholtz
