"""Manufactured problems, and errors measured without the library's quadrature rules."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np

import fnm_jax as fnm
from benchmarks.published import build_cube, build_laplacian

LINE, SQUARE = build_cube(1), build_cube(2)


def evaluate_smooth_solution(x):
    return jnp.exp(jnp.sin(2 * x.sum() / len(x) + x[0])) / (2 + x[0] * x[-1])


def build_screened_problem(domain, boundary, exact=evaluate_smooth_solution):
    """Return the problem −Δu + u = f whose solution is `exact`."""
    return fnm.Elliptic(
        domain, jax.jit(lambda x: exact(x) - build_laplacian(exact)(x)), reaction=1, boundary=boundary
    )


def build_neumann_problem(domain, exact=evaluate_smooth_solution):
    return build_screened_problem(domain, fnm.Neumann(field=jax.grad(exact)), exact)


def sample_test_points(domain, count=4096):
    points = np.random.default_rng(7).uniform(domain.lower, domain.upper, (count, domain.dimension))
    return points[np.asarray(domain.contains(points))]


def compute_relative_error(u, exact=evaluate_smooth_solution):
    points = sample_test_points(u.problem.domain)
    expected = np.asarray(jax.vmap(exact)(points))
    return np.sqrt(np.mean((np.asarray(u(points)) - expected) ** 2)) / expected.std()


def assert_solved(u, exact=evaluate_smooth_solution, *, below):
    error = compute_relative_error(u, exact)
    assert error < below
    assert error / 3 < u.error_estimate < 5 * error + 1e-13


@contextlib.contextmanager
def record_compilations():
    """Yield a list that gains an entry for each compilation."""
    events = []
    record_event = lambda event, seconds, **_: (
        events.append(event) if event.endswith("backend_compile_duration") else None
    )
    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)


def fit_convergence_order(sizes, errors):
    return -np.polyfit(np.log(sizes), np.log(errors), 1)[0]
