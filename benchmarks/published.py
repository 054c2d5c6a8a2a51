"""Define the P cases: published problems of the finite neuron method, with their absolute errors.

Each function that builds a problem returns it together with its exact solution.

[S] Siegel, Hong, Jin, Hao and Xu, J. Comput. Phys. 484 (2023) 112084.
[X] Xu and Xu, arXiv 2407.17763, from the logs in the authors' repository.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import fnm_jax as fnm

Function = Callable[[jax.Array], jax.Array]


class PublishedErrors(NamedTuple):
    """The published errors at one network width."""

    neurons: int
    l2_error: float
    seminorm_error: float | None = None  # The error in the Hᵐ seminorm, for a problem of order 2m.


class PublishedCase(NamedTuple):
    """A published problem with its errors. `source` is "S" or "X", as in the module docstring."""

    problem: Any
    exact: Function
    dictionary: Any
    source: str
    rows: list[PublishedErrors]


def build_cube(dimension: int, lower: float = 0) -> fnm.Box:
    """Return the box [lower, 1]ᵈ."""
    return fnm.Box([lower] * dimension, [1] * dimension)


def build_laplacian(u: Function) -> Function:
    """Return the function Δu, by automatic differentiation."""
    return lambda x: jnp.trace(jax.hessian(u)(x))


def build_cosine_problem(dimension: int, wavenumber: int, lower: float = 0) -> tuple[fnm.Elliptic, Function]:
    """Build −Δu + u = f on [lower, 1]ᵈ with zero Neumann data, for u = ∏ cos(wavenumber · πxᵢ)."""
    u = lambda x: jnp.prod(jnp.cos(wavenumber * jnp.pi * x))
    source = lambda x: (1 + dimension * (wavenumber * jnp.pi) ** 2) * u(x)
    return fnm.Elliptic(build_cube(dimension, lower), source, reaction=1), u


def build_penalized_problem(neurons: int) -> tuple[fnm.Elliptic, Function]:
    """Build −u″ + u = f on [−1, 1], with a Dirichlet penalty parameter of 0.1 / neurons²."""
    u = lambda x: jnp.cos(jnp.pi * x[0] / 2)
    boundary = fnm.Dirichlet(0, penalty=0.1 / neurons**2)
    return fnm.Elliptic(
        build_cube(1, -1), lambda x: (1 + jnp.pi**2 / 4) * u(x), reaction=1, boundary=boundary
    ), u


def build_fourth_order_problem(domain: fnm.Box, u: Function) -> tuple[fnm.Elliptic, Function]:
    """Build Δ²u + u = f on `domain` with natural boundary conditions, for the given solution."""
    return fnm.Elliptic(
        domain, jax.jit(lambda x: build_laplacian(build_laplacian(u))(x) + u(x)), order=4, reaction=1
    ), u


def build_cosine_sum_problem(dimension: int) -> tuple[fnm.Elliptic, Function]:
    """Build −∇·(a∇u) + u = f on the unit cube with a variable coefficient, for u = Σ cos(πxᵢ)."""
    u = lambda x: jnp.sum(jnp.cos(jnp.pi * x))
    diffusion = lambda x: jnp.sqrt(1 + jnp.sum((x - 0.5) ** 2))
    source = lambda x: (
        jnp.pi * (x - 0.5) @ jnp.sin(jnp.pi * x) / diffusion(x) + (jnp.pi**2 * diffusion(x) + 1) * u(x)
    )
    return fnm.Elliptic(build_cube(dimension), source, diffusion=diffusion, reaction=1), u


def build_gaussian_problem(dimension: int) -> tuple[fnm.Elliptic, Function]:
    """Build −Δu + u = f on the unit cube with Neumann data, for a Gaussian u."""
    decay_rate = (7.03 / dimension) ** 2
    u = lambda x: jnp.exp(-decay_rate * jnp.sum((x - 0.5) ** 2))
    source = lambda x: (1 + 2 * dimension * decay_rate - 4 * decay_rate**2 * jnp.sum((x - 0.5) ** 2)) * u(x)
    return fnm.Elliptic(build_cube(dimension), source, reaction=1, boundary=fnm.Neumann(field=jax.grad(u))), u


def build_sine_fit_problem(dimension: int) -> tuple[fnm.Fit, Function]:
    """Build the L² approximation problem for u = ∏ sin(πxᵢ) on the unit cube."""
    u = lambda x: jnp.prod(jnp.sin(jnp.pi * x))
    return fnm.Fit(build_cube(dimension), u), u


def build_wave_packet_problem() -> tuple[fnm.Energy, Function]:
    """Build −Δu + sinh u = f on the unit square with Neumann data, for a modulated Gaussian u."""
    u = lambda x: jnp.exp(-jnp.sum((x - 0.5) ** 2) / 0.045) * jnp.cos(8 * jnp.pi * x[0])
    source = lambda x: jnp.sinh(u(x)) - build_laplacian(u)(x)
    density = lambda x, v, dv: dv @ dv / 2 + jnp.cosh(v) - source(x) * v
    return fnm.Energy(build_cube(2), density, boundary=fnm.Neumann(field=jax.grad(u))), u


def build_indefinite_problem() -> tuple[fnm.Elliptic, Function]:
    """Build −Δu + 5(1, 1, 1)·∇u − 4u = f on the unit cube with zero Neumann data."""
    u = lambda x: jnp.prod(jnp.cos(2 * jnp.pi * x))
    source = jax.jit(lambda x: (12 * jnp.pi**2 - 4) * u(x) + 5 * jax.grad(u)(x).sum())
    return fnm.Elliptic(build_cube(3), source, advection=[5, 5, 5], reaction=-4), u


def build_published_cases() -> dict[str, PublishedCase]:
    """Return P1 to P12 by name, with new data functions on each call."""
    biharmonic_2d = build_fourth_order_problem(build_cube(2, -1), lambda x: jnp.prod((x**2 - 1) ** 4))
    biharmonic_3d = build_fourth_order_problem(build_cube(3), lambda x: jnp.prod((4 * x * (x - 1)) ** 4))
    relu = fnm.ReLU
    return {
        "P1": PublishedCase(
            *build_cosine_problem(1, 1, -1),
            relu(2),
            "S",
            [PublishedErrors(256, 1.18e-7, 7.81e-5), PublishedErrors(1024, 1.83e-9, 4.86e-6)],
        ),
        "P2": PublishedCase(*build_penalized_problem(256), relu(2), "S", [PublishedErrors(256, 2.63e-6)]),
        "P3": PublishedCase(
            *build_cosine_problem(2, 2),
            relu(2),
            "S",
            [PublishedErrors(128, 5.86e-4, 4.04e-2), PublishedErrors(356, 7.68e-5, 9.82e-3)],
        ),
        "P4": PublishedCase(*biharmonic_2d, relu(3), "S", [PublishedErrors(256, 8.25e-5, 8.19e-2)]),
        "P5": PublishedCase(
            *build_cosine_sum_problem(10),
            relu(2, directions="axes"),
            "S",
            [PublishedErrors(256, 5.41e-5, 5.19e-3)],
        ),
        "P6": PublishedCase(
            *build_cosine_problem(3, 1),
            relu(3),
            "X",
            [PublishedErrors(256, 2.73e-4, 8.05e-3), PublishedErrors(1024, 1.99e-5, 9.92e-4)],
        ),
        "P7": PublishedCase(
            *build_gaussian_problem(4), relu(4), "X", [PublishedErrors(512, 1.49e-4, 3.14e-3)]
        ),
        "P8": PublishedCase(
            *build_gaussian_problem(10), relu(4), "X", [PublishedErrors(1024, 1.45e-3, 1.36e-2)]
        ),
        "P9": PublishedCase(*biharmonic_3d, relu(3), "X", [PublishedErrors(512, 9.44e-4, 7.21e-1)]),
        "P10": PublishedCase(
            *build_wave_packet_problem(), relu(3), "X", [PublishedErrors(512, 1.41e-4, 1.83e-2)]
        ),
        "P11": PublishedCase(
            *build_indefinite_problem(), relu(3), "X", [PublishedErrors(512, 1.75e-3, 5.05e-2)]
        ),
        "P12": PublishedCase(*build_sine_fit_problem(4), relu(1), "X", [PublishedErrors(512, 6.06e-3)]),
    }


def compute_seminorm_error(u: fnm.Solution, exact: Function, order: int) -> float:
    """Return the absolute error of `u` in the Sobolev seminorm of the given order."""
    return math.sqrt(u.error(exact, f"H{order}") ** 2 - u.error(exact, f"H{order - 1}") ** 2)


# P13 [S]: the relative energy gap of the relaxed greedy algorithm, by neuron count.
RELAXED_ENERGY_GAPS = {512: 7.70e-2, 2048: 1.39e-2}


def build_poisson_boltzmann_problem() -> tuple[fnm.Energy, Function]:
    """Build −Δu + sinh u = f on the disc of radius 2, for u = cos(πr/2)."""
    u = lambda x: jnp.cos(jnp.pi * jnp.linalg.norm(x) / 2)
    source = lambda x: jnp.pi**2 / 4 * (u(x) + jnp.sinc(jnp.linalg.norm(x) / 2)) + jnp.sinh(u(x))
    density = lambda x, v, dv: dv @ dv / 2 + jnp.cosh(v) - source(x) * v
    return fnm.Energy(fnm.Ball([0, 0], 2), density), u


def get_relaxed_options(neurons: int) -> dict[str, Any]:
    """Return the options of `solve` that match the published relaxed greedy run of P13."""
    return {
        "neurons": neurons,
        "dictionary": fnm.Sigmoid(bounds=20),
        "method": fnm.RelaxedGreedy(bound=20),
        "quadrature": fnm.MonteCarlo(neurons**2 // 10),
    }


def compute_relative_energy_gap(problem: fnm.Energy, u: fnm.Solution, exact: Function) -> float:
    """Return the relative energy gap (J(u) − J(exact)) / (J(0) − J(exact))."""
    min_energy = problem.energy(exact)
    return (problem.energy(u) - min_energy) / (problem.energy(0) - min_energy)
