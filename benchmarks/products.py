"""Define the X cases, whose solutions on boxes are close to sums of a few products, and measure them."""

import functools
from argparse import Namespace
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

import fnm_jax as fnm
from benchmarks.manufactured_products import generate_product_case
from benchmarks.measurement import (
    format_target_status,
    is_selected,
    print_header,
    print_row,
    run_in_fresh_process,
    sample_points,
    time_call,
)
from benchmarks.published import Function, build_cosine_problem, build_cube
from benchmarks.tolerance_table import RepeatedSolve, print_tolerance_header, print_tolerance_row
from benchmarks.trust import TrialResult

# Maps points of shape (points, d) to the values of a solution.
Reference = Callable[[np.ndarray], np.ndarray]

GENERATED_PROBLEM_COUNT = 40
PROBLEMS_PER_PROCESS = 10
HEAT_TIME = 0.05
# A value at a point must agree to this multiple of `rtol`.
POINT_RTOL_RATIO = 10
# Feynman–Kac paths end once their mean discount is below this, which is about the relative error that causes.
MIN_DISCOUNT = 1e-4
# A sampled value agrees with a solution within this many standard errors.
MAX_STANDARD_ERRORS = 3


def compute_survival(time: float, points: np.ndarray) -> np.ndarray:
    """Return the solution of uₜ = Δu on (−1, 1)ᵈ from u = 1 with zero boundary values, at one time."""
    if time > 0.2:
        frequencies = np.pi * (np.arange(8) + 0.5)
        amplitudes = 2 * (-1.0) ** np.arange(8) / frequencies * np.exp(-(frequencies**2) * time)
        return (np.cos(points[..., None] * frequencies) @ amplitudes).prod(axis=-1)
    reflect = lambda distance: scipy.special.erfc(distance / (2 * np.sqrt(time)))
    images = sum((-1) ** k * (reflect(2 * k + 1 - points) + reflect(2 * k + 1 + points)) for k in range(3))
    return (1 - images).prod(axis=-1)


def compute_exit_time(points: np.ndarray) -> np.ndarray:
    """Return the solution of X1, as the integral of the survival probability over log time."""
    step = 0.2
    return sum(step * time * compute_survival(time, points) for time in np.exp(np.arange(-28, 3, step)))


def build_exit_time_problem(dimension: int) -> fnm.Elliptic:
    return fnm.Elliptic(build_cube(dimension, -1), 1, boundary=fnm.Dirichlet(0))


def build_sine_sum_problem(dimension: int) -> tuple[fnm.Elliptic, Function]:
    """Build X3, whose solution is Σₖ sin 2πxₖ ∏ᵢ≠ₖ sin πxᵢ, and return it with that solution."""
    u = lambda x: 2 * jnp.sum(jnp.cos(jnp.pi * x)) * jnp.prod(jnp.sin(jnp.pi * x))
    source = lambda x: (dimension + 3) * jnp.pi**2 * u(x)
    return fnm.Elliptic(build_cube(dimension, -1), source, boundary=fnm.Dirichlet(0)), u


def build_chain_problem(dimension: int) -> fnm.Elliptic:
    """Build X4, whose source couples each axis to the next."""
    return fnm.Elliptic(
        build_cube(dimension),
        lambda x: jnp.exp(-jnp.sum(jnp.diff(x) ** 2)),
        diffusion=lambda x: 1 + jnp.mean(jnp.sin(jnp.pi * x)) / 2,
        reaction=1,
        boundary=fnm.Robin(1),
    )


def solve_chain_by_finite_elements(points: np.ndarray, cell_count: int = 8) -> np.ndarray:
    """Return the solution of X4 in 3D at `points`, by quadratic hexahedra."""
    import skfem  # This is in the `benchmarks` extra.
    from skfem.helpers import dot, grad

    mesh = skfem.MeshHex.init_tensor(*[np.linspace(0, 1, cell_count + 1)] * 3)
    basis, faces = (cls(mesh, skfem.ElementHex2(), intorder=5) for cls in (skfem.Basis, skfem.FacetBasis))
    diffusion = lambda x: 1 + np.sin(np.pi * x).mean(axis=0) / 2
    matrix = skfem.BilinearForm(lambda u, v, w: diffusion(w.x) * dot(grad(u), grad(v)) + u * v).assemble(
        basis
    )
    matrix += skfem.BilinearForm(lambda u, v, _: u * v).assemble(faces)
    load = skfem.LinearForm(lambda v, w: np.exp(-(np.diff(w.x, axis=0) ** 2).sum(axis=0)) * v).assemble(basis)
    return basis.probes(points.T) @ skfem.solve(matrix, load)


def sample_chain_by_feynman_kac(
    points: np.ndarray, path_count: int = 2**15, step: float = 1e-3
) -> tuple[np.ndarray, np.ndarray]:
    """Return the solution of X4 at `points` as means over reflected paths, and their standard errors.

    Paths follow dX = ∇a dt + √(2a) dW, and are discounted by the reaction and their local time on faces.
    Their Euler steps have a bias of first order. A coupled path with twice the `step` extrapolates it away.
    """
    rng, shape = np.random.default_rng(0), (len(points), path_count, points.shape[1])
    fine, coarse = (_ChainPaths(np.broadcast_to(points[:, None], shape).astype(np.float32)) for _ in range(2))
    while coarse.discounts.mean() > MIN_DISCOUNT:
        increments = step**0.5 * rng.standard_normal((2, *shape), np.float32)
        for increment in increments:
            fine.advance(increment, step)
        coarse.advance(increments.sum(axis=0), 2 * step)
    samples = 2 * fine.integrals - coarse.integrals
    return samples.mean(axis=1), samples.std(axis=1, ddof=1) / path_count**0.5


class _ChainPaths:
    """Paths of the diffusion of X4, with the integral of the discounted source along each."""

    def __init__(self, positions: np.ndarray) -> None:
        self._positions = positions
        self.discounts = np.ones(positions.shape[:-1])
        self.integrals = np.zeros(positions.shape[:-1])
        self._sources = self._evaluate_source()

    def advance(self, increments: np.ndarray, step: float) -> None:
        """Take one Euler step with the Brownian `increments`, and mirror it at the faces."""
        x = self._positions
        diffusion = 1 + np.sin(np.pi * x).mean(axis=-1) / 2
        drift = np.pi / (2 * x.shape[-1]) * np.cos(np.pi * x)
        moved = x + step * drift + np.sqrt(2 * diffusion)[..., None] * increments
        self._positions = 1 - abs(1 - abs(moved))
        # Mirroring moves a path by the mean of its local time. The condition is a ∂ₙu + u = 0.
        local_times = abs(self._positions - moved).sum(axis=-1)
        self.integrals += step / 2 * self.discounts * self._sources
        self.discounts = self.discounts * np.exp(-step - local_times / diffusion)
        self._sources = self._evaluate_source()
        self.integrals += step / 2 * self.discounts * self._sources

    def _evaluate_source(self) -> np.ndarray:
        return np.exp(-(np.diff(self._positions) ** 2).sum(axis=-1))


def build_oscillator_problem(dimension: int) -> tuple[fnm.Elliptic, np.ndarray]:
    """Build X5, and return it with its normal modes' frequencies. The lowest eigenvalue is their sum."""
    box = fnm.Box([-7] * dimension, [7] * dimension)
    problem = fnm.Elliptic(box, reaction=lambda x: x @ x - x[1:] @ x[:-1], boundary=fnm.Dirichlet(0))
    return problem, np.sqrt(1 - np.cos(np.arange(1, dimension + 1) * np.pi / (dimension + 1)))


def compute_sampled_error(u: fnm.Solution, reference: Reference, point_count: int = 2**12) -> float:
    """Return the relative L² error on uniform points."""
    points = sample_points(u.domain, point_count)
    expected = np.asarray(reference(points))
    return float(np.sqrt(np.mean((np.asarray(u(points)) - expected) ** 2)) / expected.std())


class ProductTarget(NamedTuple):
    """A case with its targets.

    Attributes:
        solve: builds the problem, and solves it with these options.
        compute_error: measures what `solve` has returned.
    """

    solve: Callable[..., Any]
    compute_error: Callable[[Any], float]
    rtol: float
    time_limit_in_b: float


def _build_source_target(
    build_problem: Callable[[], fnm.Elliptic], reference: Reference, *limits: float
) -> ProductTarget:
    solve = lambda **options: fnm.solve(build_problem(), **options)
    return ProductTarget(solve, lambda u: compute_sampled_error(u, reference), *limits)


def _build_manufactured_target(build: Callable[[], tuple[Any, Function]], *limits: float) -> ProductTarget:
    return _build_source_target(lambda: build()[0], lambda points: jax.vmap(build()[1])(points), *limits)


def _build_exit_time_target(dimension: int, *limits: float) -> ProductTarget:
    """Return X1, whose error is the larger of that in L² and that at the center over `POINT_RTOL_RATIO`."""
    target = _build_source_target(lambda: build_exit_time_problem(dimension), compute_exit_time, *limits)
    center = np.zeros(dimension)
    compute_center_error = lambda u: abs(float(u(center) / compute_exit_time(center)) - 1) / POINT_RTOL_RATIO
    return target._replace(compute_error=lambda u: max(target.compute_error(u), compute_center_error(u)))


def _build_oscillator_target(dimension: int, *limits: float) -> ProductTarget:
    solve = lambda **options: fnm.solve_eigenproblem(build_oscillator_problem(dimension)[0], 1, **options)
    compute_error = lambda pairs: abs(
        float(pairs.values[0]) / build_oscillator_problem(dimension)[1].sum() - 1
    )
    return ProductTarget(solve, compute_error, *limits)


def _solve_heat_equation(**options: Any) -> Any:
    problem = fnm.Elliptic(build_cube(50, -1), boundary=fnm.Dirichlet(0))
    return fnm.solve_transient(problem, 1, [0, HEAT_TIME], **options)


def _compute_heat_error(trajectory: Any) -> float:
    return compute_sampled_error(trajectory.at(HEAT_TIME), functools.partial(compute_survival, HEAT_TIME))


PRODUCT_TARGETS = {
    "X1-3": _build_exit_time_target(3, 1e-6, 1 / 10),
    "X1-6": _build_exit_time_target(6, 1e-4, 1 / 10),
    "X1-20": _build_exit_time_target(20, 1e-4, 1 / 2),
    "X1-100": _build_exit_time_target(100, 1e-3, 1),
    "X2": _build_manufactured_target(lambda: build_cosine_problem(20, 1), 1e-8, 1 / 10),
    "X3": _build_manufactured_target(lambda: build_sine_sum_problem(20), 1e-6, 1 / 2),
    "X4-3": _build_source_target(
        lambda: build_chain_problem(3),
        functools.partial(solve_chain_by_finite_elements, cell_count=12),
        1e-3,
        1,
    ),
    # No other method reaches this accuracy in 10 dimensions, so the reference is a solve to 1e-5.
    # Feynman–Kac sampling checks it at a few points.
    "X4-10": _build_source_target(
        lambda: build_chain_problem(10),
        lambda x: fnm.solve(build_chain_problem(10), rtol=1e-5, key=1)(x),
        1e-3,
        1,
    ),
    "X5-4": _build_oscillator_target(4, 1e-6, 1 / 2),
    "X5-10": _build_oscillator_target(10, 1e-4, 2),
    "X6": ProductTarget(_solve_heat_equation, _compute_heat_error, 1e-5, 1 / 2),
}


def run_suite(options: Namespace) -> None:
    """Print the results of the X cases. The time is that of a second call, with new data functions."""
    print_tolerance_header()
    for name, target in PRODUCT_TARGETS.items():
        if not (is_selected(name, options.only) or name.split("-")[0] in options.only):
            continue
        result, memory_gb = run_in_fresh_process(_solve_twice, name, options.seed)
        successful, error, _, _, _, warm_seconds = result
        time_limit = target.time_limit_in_b * options.unit
        is_met = successful and error <= target.rtol and warm_seconds <= time_limit
        print_tolerance_row(
            name, target.rtol, result, memory_gb, time_limit=time_limit, unit=options.unit, is_met=is_met
        )
    if is_selected("X4-10", options.only) or "X4" in options.only:
        print_header("X4-10 at", "fnm_jax", "Feynman–Kac", "standard error", "agrees")
        for row in run_in_fresh_process(_compare_with_feynman_kac, options.seed)[0]:
            print_row(*row)


def _compare_with_feynman_kac(key: int) -> list[tuple[Any, ...]]:
    points = {
        "the center": np.full(10, 0.5),
        "a corner": np.zeros(10),
        "(0.1, 0.9, …)": np.tile([0.1, 0.9], 5),
    }
    u = fnm.solve(build_chain_problem(10), rtol=PRODUCT_TARGETS["X4-10"].rtol, key=key)
    means, standard_errors = sample_chain_by_feynman_kac(np.array([*points.values()]))
    rows = zip(points, map(u, points.values()), means, standard_errors, strict=True)
    return [
        (
            label,
            f"{value:.6f}",
            f"{mean:.6f}",
            float(error),
            format_target_status(abs(value - mean) <= MAX_STANDARD_ERRORS * error),
        )
        for label, value, mean, error in rows
    ]


def _solve_twice(name: str, key: int) -> RepeatedSolve:
    """Return the success flag, error, estimate and neuron count of the second solve, and both times."""
    target = PRODUCT_TARGETS[name]
    solve = functools.partial(target.solve, rtol=target.rtol, key=key, throw=False)
    _, cold_seconds = time_call(solve)
    u, warm_seconds = time_call(solve)
    successful = u.result == fnm.Result.successful
    return successful, target.compute_error(u), u.error_estimate, u.neurons, cold_seconds, warm_seconds


def run_trust_suite(options: Namespace) -> None:
    """Solve up to 40 generated problems with default options, each within B, and count false successes."""
    print_header("problem", "rtol", "success", "error", "estimate", "seconds")
    indices, trials = range(min(options.count, GENERATED_PROBLEM_COUNT)), []
    for start in indices[::PROBLEMS_PER_PROCESS]:
        chunk = indices[start : start + PROBLEMS_PER_PROCESS]
        trials += run_in_fresh_process(_run_trials, options.seed, chunk, options.unit)[0]
    success_count = sum(trial.successful for trial in trials)
    false_count = sum(trial.successful and not trial.error <= trial.rtol for trial in trials)
    print(f"\n{success_count} of {len(trials)} succeeded, and {false_count} of those missed `rtol`.")


def _run_trials(seed: int, indices: range, time_limit: float) -> list[TrialResult]:
    trials = []
    for index in indices:
        case = generate_product_case(seed, index)
        u, seconds = time_call(
            functools.partial(fnm.solve, case.problem, rtol=case.rtol, time_limit=time_limit, throw=False)
        )
        outcome = u.result == fnm.Result.successful, case.compute_relative_error(u), u.error_estimate
        trials.append(TrialResult(case.label, case.problem.domain.dimension, case.rtol, *outcome, seconds))
        print_row(f"{case.label}, by {u.stats['formulation']}", case.rtol, *outcome, f"{seconds:.1f}")
    return trials
