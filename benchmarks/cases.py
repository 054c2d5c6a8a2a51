"""Define the T cases, which are solved with a tolerance and no other option.

The solutions of T1 to T11 are sums of a few elements of some dictionary, which favors the method. T12 to T14
have no such structure, and T15 shows where the method fails.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import fnm_jax as fnm
from benchmarks.published import (
    Function,
    build_cosine_problem,
    build_cube,
    build_fourth_order_problem,
    build_gaussian_problem,
    build_laplacian,
)


class ToleranceCase(NamedTuple):
    """A problem with its targets for accuracy and time."""

    build_problem: Callable[
        [], tuple[Any, Function]
    ]  # Returns the problem and its solution as new functions.
    rtol: float
    time_limit_in_b: (
        float | None
    )  # The time limit in units of B, or None for a fraction of scikit-fem's time.


def build_poisson_problem(domain: Any, u: Function, source: Any = None) -> tuple[fnm.Elliptic, Function]:
    """Return the Dirichlet problem −Δu = `source` and its solution `u`. The default source is by autodiff."""
    source = (lambda x: -build_laplacian(u)(x)) if source is None else source
    return fnm.Elliptic(domain, source, boundary=fnm.Dirichlet(lambda x: u(x))), u


def _build_three_ridge_problem() -> tuple[fnm.Elliptic, Function]:
    gaussian_samples = np.random.default_rng(0).standard_normal((3, 20))
    directions = gaussian_samples / np.linalg.norm(gaussian_samples, axis=1, keepdims=True)
    return build_poisson_problem(
        fnm.Ball([0] * 20, 1),
        lambda x: jnp.tanh(directions[0] @ x) + jnp.exp(directions[1] @ x) + jnp.sin(3 * directions[2] @ x),
    )


def _build_sine_product_problem() -> tuple[fnm.Elliptic, Function]:
    u = lambda x: jnp.prod(jnp.sin(jnp.pi * x / 2))
    return fnm.Elliptic(build_cube(5, -1), lambda x: (1 + 5 * jnp.pi**2 / 4) * u(x), reaction=1), u


def _build_variable_diffusion_problem() -> tuple[fnm.Elliptic, Function]:
    u = lambda x: 1 / (1 + 4 * x[0] ** 2 + 9 * (x[1] - x[0]) ** 4)
    diffusion = lambda x: 2 + jnp.sin(3 * x[0] * x[1])
    source = lambda x: -jnp.trace(jax.jacfwd(lambda y: diffusion(y) * jax.grad(u)(y))(x))
    return fnm.Elliptic(build_cube(2), source, diffusion=diffusion, boundary=fnm.Dirichlet(u)), u


def _evaluate_unstructured_3d(x: jax.Array) -> jax.Array:
    return jnp.exp(jnp.sin(2 * x[0] * x[1]) + x[2]) / (2 + x[0] * x[2])


def _evaluate_unstructured_6d(x: jax.Array) -> jax.Array:
    return jnp.log(2 + x[0] * x[1] + x[2] * x[3] * x[4] + x[5] ** 2)


def _evaluate_front(x: jax.Array) -> jax.Array:
    return jnp.arctan(12 * (jnp.sqrt(x @ x + 0.1) - 0.8))


def _evaluate_kink(x: jax.Array) -> jax.Array:
    return jnp.abs(x[0] - 0.6 * x[1] - 0.13) ** 2.5 + x[1] ** 2


TOLERANCE_CASES = {
    "T1": ToleranceCase(
        lambda: build_poisson_problem(build_cube(2), lambda x: jnp.prod(jnp.sin(jnp.pi * x))), 1e-12, 1 / 50
    ),
    "T2": ToleranceCase(lambda: build_cosine_problem(2, 2), 1e-9, None),
    "T3": ToleranceCase(lambda: build_cosine_problem(3, 1), 1e-5, None),
    "T4": ToleranceCase(
        lambda: build_fourth_order_problem(build_cube(2, -1), lambda x: jnp.prod((x**2 - 1) ** 4)),
        1e-8,
        1 / 10,
    ),
    "T5": ToleranceCase(lambda: build_gaussian_problem(4), 1e-5, 1 / 4),
    "T6": ToleranceCase(
        lambda: build_poisson_problem(build_cube(5), lambda x: jnp.sum(jnp.cos(jnp.pi * x))), 1e-13, 1 / 10
    ),
    "T7": ToleranceCase(
        lambda: build_poisson_problem(build_cube(10), lambda x: x[::2] @ x[1::2], 0), 1e-12, 1 / 4
    ),
    "T8": ToleranceCase(lambda: build_poisson_problem(build_cube(100), lambda x: x @ x, -200), 1e-6, 2),
    "T9": ToleranceCase(_build_three_ridge_problem, 1e-6, 1),
    "T10": ToleranceCase(lambda: build_gaussian_problem(10), 1e-3, 2),
    "T11": ToleranceCase(_build_sine_product_problem, 1e-4, 1),
    "T12": ToleranceCase(_build_variable_diffusion_problem, 1e-8, 1 / 10),
    "T13": ToleranceCase(
        lambda: build_poisson_problem(fnm.Ball([0] * 3, 1), _evaluate_unstructured_3d), 1e-6, 1 / 4
    ),
    "T14": ToleranceCase(lambda: build_poisson_problem(build_cube(6), _evaluate_unstructured_6d), 1e-4, 1),
    "T15": ToleranceCase(lambda: build_cosine_problem(20, 1), 1e-4, 4),
}
# Solutions with an interior front and an interior kink, which need local neurons along a curve.
ROUGH_CASES = {
    "R8": ToleranceCase(lambda: build_poisson_problem(build_cube(2), _evaluate_front), 1e-6, 1 / 8),
    "R9": ToleranceCase(lambda: build_poisson_problem(build_cube(2), _evaluate_kink), 1e-5, 1 / 4),
}
