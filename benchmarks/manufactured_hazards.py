"""Generate seeded problems on which a small residual can hide a large error."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import fnm_jax as fnm
from benchmarks.manufactured import ManufacturedCase, generate_case
from benchmarks.manufactured_features import generate_feature_case

HAZARDS = ["feature", "resonance", "degenerate", "float32", "traced", "batched"]
# The highest mode number of a resonance, by dimension.
MAX_MODE_NUMBERS = {1: 40, 2: 12, 3: 3}


def generate_hazard_case(seed: int, index: int) -> ManufacturedCase:
    """Generate a problem of each of `HAZARDS` in turn."""
    rng = np.random.default_rng([seed, index])
    hazard = HAZARDS[index % len(HAZARDS)]
    if hazard == "feature":
        return generate_feature_case(seed, index // len(HAZARDS))
    if hazard == "degenerate":
        return _draw_p_laplacian(rng)
    if hazard == "float32":
        build_case = functools.partial(generate_case, seed, index, [1, 2, 3])
        case, solve = build_case(), functools.partial(_solve_in_float32, build_case)
        rtol = max(case.rtol, 1e-4)
        return case._replace(rtol=rtol, label=f"float32, {case.label}", solve=solve)
    return _draw_resonance(rng, hazard)


def _draw_resonance(rng: np.random.Generator, hazard: str) -> ManufacturedCase:
    """Draw −Δu + cu = f on a box, where f barely excites a mode whose eigenvalue is close to −c."""
    dimension = int(rng.choice([1, 2, 2, 3]))
    sides = rng.uniform(0.7, 1.4, dimension)
    modes = np.array([rng.integers(1, 3, dimension), rng.integers(1, MAX_MODE_NUMBERS[dimension], dimension)])
    modes[1, 0] = max(modes[1, 0], 3)
    wavenumbers = np.pi * modes / sides
    eigenvalues = (wavenumbers**2).sum(axis=1)
    relative_gap = rng.choice([-1, 1]) * 10 ** rng.uniform(-5, -1)
    reaction = -eigenvalues[1] * (1 + relative_gap)
    amplitudes = np.array([1, 10 ** rng.uniform(-6, 0)])
    compute_terms = lambda x: amplitudes * jnp.sin(wavenumbers * x[None]).prod(axis=1)
    domain = fnm.Box(0 * sides, sides)

    def build_problem(reaction: Any) -> fnm.Elliptic:
        source = lambda x: compute_terms(x).sum()
        return fnm.Elliptic(domain, source, reaction=reaction, boundary=fnm.Dirichlet(0))

    solvers = {
        "resonance": _solve_eagerly,
        "traced": functools.partial(_solve_under_jit, build_problem, reaction),
        "batched": functools.partial(_solve_in_batch, build_problem, reaction),
    }
    return ManufacturedCase(
        build_problem(reaction),
        lambda x: (compute_terms(x) / (eigenvalues + reaction)).sum(),
        1e-4,
        f"{hazard}, mode {modes[1].tolist()}, gap {relative_gap:.0e}",
        solvers[hazard],
    )


def _draw_p_laplacian(rng: np.random.Generator) -> ManufacturedCase:
    """Draw the p-Laplacian with a constant source on a ball, whose gradient vanishes at the center."""
    dimension = int(rng.choice([1, 1, 2]))
    p = rng.uniform(1.5, 8)
    q = p / (p - 1)
    source = 10 ** rng.uniform(-2, 2)
    radius = rng.uniform(0.5, 2)
    density = lambda x, u, du: (du @ du) ** (p / 2) / p - source * u
    problem = fnm.Energy(fnm.Ball(np.zeros(dimension), radius), density, boundary=fnm.Dirichlet(0))
    exact = lambda x: (source / dimension) ** (q - 1) * (radius**q - jnp.linalg.norm(x) ** q) / q
    return ManufacturedCase(problem, exact, 1e-3, f"p-Laplacian, d = {dimension}, p = {p:.1f}")


def _solve_eagerly(problem: fnm.Elliptic, **options: Any) -> Any:
    with contextlib.suppress(ValueError):  # a nearly singular problem may be refused
        return fnm.solve(problem, **options)
    return None


def _solve_in_float32(build_case: Callable[[], ManufacturedCase], _: fnm.Elliptic, **options: Any) -> Any:
    """Solve a new copy of the problem, since JAX keeps the dtype of a constant that it has traced before."""
    with jax.enable_x64(False):
        return fnm.solve(build_case().problem, **options)


def _solve_under_jit(
    build_problem: Callable[[Any], fnm.Elliptic], parameter: float, problem: fnm.Elliptic, **options: Any
) -> Any:
    u = jax.jit(lambda value: fnm.solve(build_problem(value), rtol=options["rtol"], throw=False))(parameter)
    return None if u.result == fnm.Result.invalid_data else u.as_solution(problem)


def _solve_in_batch(
    build_problem: Callable[[Any], fnm.Elliptic], parameter: float, problem: fnm.Elliptic, **options: Any
) -> Any:
    batch = fnm.solve_batch(build_problem, np.array([parameter, 1.0]), **options)
    return None if batch.result[0] == fnm.Result.invalid_data else batch[0]
