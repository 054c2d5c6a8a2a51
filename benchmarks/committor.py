"""A committor function in high dimensions, known only through samples of its Boltzmann density."""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.integrate import cumulative_trapezoid
from scipy.stats import ortho_group

import fnm_jax as fnm


def build_committor_problem(
    dimension: int, sample_count: int, seed: int
) -> tuple[fnm.Elliptic, Callable[[Any], Any]]:
    """Return the committor problem of a randomly rotated double well, and its exact solution.

    The equation is ∇·(e^−V ∇q) = 0 for V = 3(x₁² − 1)² + ½Σᵢ₌₂ xᵢ², with q = 0 for x₁ < −1 and q = 1 for
    x₁ > 1.
    """
    rng = np.random.default_rng(seed)

    def integrate_exponential(sign: int, half_width: float) -> tuple[np.ndarray, np.ndarray]:
        """Return a grid in x₁, and the normalized antiderivative of exp(sign · potential) on it."""
        grid = np.linspace(-half_width, half_width, 4001)
        potential = 3 * (grid**2 - 1) ** 2
        integral = cumulative_trapezoid(np.exp(sign * potential), grid, initial=0)
        return grid, integral / integral[-1]

    grid, cumulative_distribution = integrate_exponential(-1, 2.0)
    points = rng.standard_normal((sample_count, dimension))
    points[:, 0] = np.interp(rng.random(sample_count), cumulative_distribution, grid)
    rotation = ortho_group.rvs(dimension, random_state=rng)
    axis = rotation[0]
    profile = integrate_exponential(1, 1.0)
    conditions = [
        fnm.Dirichlet(0, where=lambda x: x @ axis < -1),
        fnm.Dirichlet(1, where=lambda x: x @ axis > 1),
    ]
    problem = fnm.Elliptic(fnm.Samples(points @ rotation), boundary=conditions)
    return problem, lambda x: jnp.interp(x @ axis, *profile)


def main() -> None:
    """Solve on 10⁵ samples in 50 dimensions, and measure the error on 10⁵ independent samples."""
    jax.config.update("jax_enable_x64", True)
    print("seed  neurons  estimate    error  CPU seconds")
    for seed in range(3):
        problem, exact = build_committor_problem(50, 2 * 10**5, seed)
        training_points, test_points = np.split(problem.domain.points, 2)
        start_time = time.process_time()
        u = fnm.solve(fnm.Elliptic(fnm.Samples(training_points), boundary=problem.boundary), rtol=2e-2)
        seconds = time.process_time() - start_time
        expected = jax.vmap(exact)(test_points)
        error = np.sqrt(np.mean((u(test_points) - expected) ** 2)) / expected.std()
        print(f"{seed:4d}  {u.neurons:7d}  {u.error_estimate:8.1e}  {error:7.1e}  {seconds:11.0f}")


if __name__ == "__main__":
    main()
