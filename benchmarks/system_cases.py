"""The reference problems for systems, V1 to V6, with their exact solutions."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

import fnm_jax as fnm


class SystemCase(NamedTuple):
    """A problem with what is known of its solution.

    Attributes:
        time_fraction: the target time, as a fraction of the baseline's.
        exact: maps points of shape (n, d) to values of shape (n, ...), or is None if it is unknown.
        probe: maps the solution to a number, whose true value is `expected`.
        free_components: those that are defined only up to a constant.
    """

    problem: Any
    rtol: float
    time_fraction: float
    exact: Callable[[np.ndarray], Any] | None
    probe: Callable[[Any], Any] | None = None
    expected: complex = 0.0
    free_components: tuple[int, ...] = ()


def measure_relative_error(u: fnm.Solution, exact: Callable, free_components: tuple[int, ...] = ()) -> float:
    """Return ‖u − exact‖ / ‖exact − mean‖ over all components, on points that no solve has seen."""
    nodes = fnm.Sobol(2**12).interior(u.domain, np.random.default_rng(2027))
    points, weights = nodes.points[nodes.weights > 0], nodes.weights[nodes.weights > 0]
    expected = np.asarray(exact(points)).reshape(len(points), -1)
    errors = np.asarray(u(points)).reshape(expected.shape) - expected
    center = lambda values: values - np.average(values, 0, weights)
    errors[:, list(free_components)] = center(errors)[:, list(free_components)]
    compute_norm = lambda values: np.sqrt(weights @ (abs(values) ** 2).sum(axis=1))
    return float(compute_norm(errors) / compute_norm(center(expected)))


def compute_stress(displacement: Callable, lame: float, shear: float, x: Any) -> Any:
    """Return the stress of the function `displacement` at the point `x`."""
    gradient = jax.jacfwd(displacement)(x)
    return lame * jnp.trace(gradient) * jnp.eye(len(x)) + shear * (gradient + gradient.T)


def build_kirsch_plate() -> SystemCase:
    """Return V1: a quarter of a plate with a hole, under unit tension along x."""
    young, poisson = 1000.0, 0.3
    shear, kolosov = young / (2 + 2 * poisson), (3 - poisson) / (1 + poisson)

    def displacement(x):
        z = x[0] + 1j * x[1]
        # Muskhelishvili's potentials are z/4 + 1/2z and −(z + 1/z − 1/z³)/2.
        w = kolosov * (z / 4 + 0.5 / z) - z * jnp.conj(0.25 - 0.5 / z**2) + jnp.conj(z + 1 / z - z**-3) / 2
        return jnp.array([w.real, w.imag]) / (2 * shear)

    stress = lambda x: compute_stress(displacement, young * poisson / (1 - poisson**2), shear, jnp.asarray(x))
    boundary = [
        fnm.Dirichlet(0, component=0, where="x0-"),
        fnm.Dirichlet(0, component=1, where="x1-"),
        fnm.Traction(lambda x: stress(x)[:, 0], where="x0+"),
        fnm.Traction(lambda x: stress(x)[:, 1], where="x1+"),
    ]
    domain = fnm.Box([0, 0], [5, 5]) - fnm.Ball([0, 0], 1)
    problem = fnm.Elasticity(domain, young=young, poisson=poisson, boundary=boundary)
    return SystemCase(problem, 1e-6, 1 / 4, jax.vmap(displacement), lambda u: u.stress([0, 1])[0, 0], 3.0)


def build_cook_membrane() -> SystemCase:
    """Return V2: a tapered panel, clamped on the left and sheared on the right."""
    domain = fnm.Polygon([[0, 0], [48, 44], [48, 60], [0, 44]])
    boundary = [
        fnm.Dirichlet(0, where=lambda x: x[0] < 1e-9),
        fnm.Traction([0, 1 / 16], where=lambda x: x[0] > 48 - 1e-9),
    ]
    problem = fnm.Elasticity(domain, young=1, poisson=1 / 3, boundary=boundary)
    return SystemCase(problem, 1e-4, 1 / 2, None, lambda u: u([48, 52])[1], 23.97)


def build_pressure_vessel(dimension: int) -> SystemCase:
    """Return V3: an unsupported annulus near incompressibility, or a shell, under unit inner pressure."""
    poisson = 0.4999 if dimension == 2 else 0.3
    lame, shear = poisson / (1 + poisson) / (1 - 2 * poisson), 1 / (2 + 2 * poisson)
    domain = fnm.Ball([0] * dimension, 2) - fnm.Ball([0] * dimension, 1, name="inner")
    boundary = fnm.Traction(pressure=1, where="inner")
    problem = fnm.Elasticity(domain, young=1, poisson=poisson, plane="strain", boundary=boundary)

    def compute_displacements(points):
        decay = (2 / np.linalg.norm(points, axis=1, keepdims=True)) ** dimension
        factor = 1 / (dimension * lame + 2 * shear) + decay / (2 * shear * (dimension - 1))
        return points * factor / (2**dimension - 1)

    return SystemCase(problem, *((1e-6, 1 / 4) if dimension == 2 else (1e-4, 1)), compute_displacements)


def build_kovasznay_flow() -> SystemCase:
    """Return V4: the steady Navier–Stokes equations behind a grid, at the Reynolds number 40."""
    decay = 20 - np.sqrt(400 + 4 * np.pi**2)

    def flow(x):
        wake, phase = jnp.exp(decay * x[0]), 2 * jnp.pi * x[1]
        return jnp.array(
            [1 - wake * jnp.cos(phase), decay / (2 * jnp.pi) * wake * jnp.sin(phase), -(wake**2) / 2]
        )

    def residual(x, u, du, d2u):
        momentum = du[:2] @ u[:2] + du[2] - jnp.trace(d2u[:2], axis1=1, axis2=2) / 40
        return jnp.append(momentum, jnp.trace(du[:2]))

    boundary = fnm.Dirichlet(lambda x: flow(x)[:2], component=[0, 1])
    problem = fnm.Equation(fnm.Box([-0.5, -0.5], [1, 1.5]), residual, components=3, boundary=boundary)
    return SystemCase(problem, 1e-8, 1 / 2, jax.vmap(flow), free_components=(2,))


def build_scattering_disc() -> SystemCase:
    """Return V5: the field that a sound-hard disc scatters from the wave exp(2ix₁)."""
    wavenumber, radius, orders = 2.0, np.pi / 4, np.arange(24)
    amplitudes = np.where(orders, -2, -1) * 1j**orders
    amplitudes *= special.jvp(orders, wavenumber * radius) / special.h1vp(orders, wavenumber * radius)

    def compute_field(points):
        r, angle = np.hypot(*points.T)[..., None], np.arctan2(*points.T[::-1])[..., None]
        return (special.hankel1(orders, wavenumber * r) * np.cos(orders * angle)) @ amplitudes

    def compute_robin_data(x):
        r, angle = np.hypot(*np.asarray(x)), np.arctan2(*np.asarray(x)[::-1])
        hankel = special.hankel1(np.arange(-1, len(orders) + 1), wavenumber * r)
        radial = wavenumber * (hankel[:-2] - hankel[2:]) / 2 * np.cos(orders * angle) @ amplitudes
        angular = -orders * hankel[1:-1] * np.sin(orders * angle) @ amplitudes / r
        gradient = (radial * x + angular * np.array([-x[1], x[0]])) / r
        axis = np.argmax(abs(x))
        return (
            np.sign(x[axis]) * gradient[axis]
            - 1j * wavenumber * hankel[1:-1] * np.cos(orders * angle) @ amplitudes
        )

    domain = fnm.Box([-np.pi] * 2, [np.pi] * 2) - fnm.Ball([0, 0], radius, name="disc")
    boundary = [
        fnm.Neumann(
            field=lambda x: jnp.array([-1j * wavenumber * jnp.exp(1j * wavenumber * x[0]), 0]), where="disc"
        ),
        fnm.Robin(-1j * wavenumber, compute_robin_data, where=["x0-", "x0+", "x1-", "x1+"]),
    ]
    problem = fnm.Elliptic(domain, reaction=-(wavenumber**2), boundary=boundary)
    return SystemCase(problem, 1e-6, 1 / 4, compute_field, lambda u: u([2, 0]), 0.5598227210 - 0.1244717648j)


def build_nonlinear_conduction() -> SystemCase:
    """Return V6: the conductivity 1 + u² on an L-shape, with a singularity at the re-entrant corner."""

    def temperature(x):
        angle = jnp.arctan2(-x[1] - x[0], x[1] - x[0]) + 0.75 * jnp.pi
        potential = (x @ x) ** (1 / 3) * jnp.sin(2 * angle / 3)
        return 2 * jnp.sinh(jnp.arcsinh(1.5 * potential) / 3)  # the root of u + u³/3 = potential

    residual = lambda x, u, du, d2u: -(1 + u**2) * jnp.trace(d2u) - 2 * u * du @ du
    domain = fnm.Box([-1, -1], [1, 1]) - fnm.Box([0, -1], [1, 0])
    problem = fnm.Equation(domain, residual, boundary=fnm.Dirichlet(temperature))
    return SystemCase(problem, 1e-5, 1 / 4, jax.vmap(temperature))


CASES: dict[str, Callable[[], SystemCase]] = {
    "V1": build_kirsch_plate,
    "V2": build_cook_membrane,
    "V3 annulus": lambda: build_pressure_vessel(2),
    "V3 shell": lambda: build_pressure_vessel(3),
    "V4": build_kovasznay_flow,
    "V5": build_scattering_disc,
    "V6": build_nonlinear_conduction,
}
