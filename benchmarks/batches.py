"""Benchmark batched solves and gradients.

A warm time is that of a second call, with new parameter values and new data functions. Each measurement takes
`unit_seconds`, the value of B, and returns rows of the result table.
"""

import functools
import importlib.util
import math
from argparse import Namespace
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import fnm_jax as fnm
from benchmarks import batch_rivals, conductivities, published
from benchmarks.cases import TOLERANCE_CASES
from benchmarks.conductivities import (
    EVALUATION_POINTS,
    RTOL,
    VERIFIED_MEMBER_COUNT,
    compute_max_relative_error,
)
from benchmarks.families import FAMILIES, Family
from benchmarks.measurement import (
    compute_relative_error,
    format_in_baseline_units,
    format_target_status,
    is_selected,
    print_header,
    print_row,
    run_in_fresh_process,
    sample_points,
    time_call,
)

UNIT_SQUARE = published.build_cube(2)
ZERO_DIRICHLET = fnm.Dirichlet(0)


class ResultRow(NamedTuple):
    """One row of the result table. `is_met` is None for a row without a target."""

    description: str
    target: str
    result: str
    is_met: bool | None


Measurement = Callable[[float], list[ResultRow]]


def time_cold_and_warm(function: Callable[[int], Any]) -> tuple[Any, float, float]:
    """Call `function` with seeds 0 and 1, and return the second result and both times in seconds."""
    _, cold_seconds = time_call(lambda: function(0))
    result, warm_seconds = time_call(lambda: function(1))
    return result, cold_seconds, warm_seconds


def _format_times(cold_seconds: float, warm_seconds: float, unit_seconds: float) -> str:
    if math.isnan(unit_seconds):
        return f"{warm_seconds:.3g} s warm, {cold_seconds:.3g} s cold"
    warm_text = format_in_baseline_units(warm_seconds, unit_seconds)
    cold_text = format_in_baseline_units(cold_seconds, unit_seconds)
    return f"{warm_text} warm, {cold_text} cold"


def measure_inverse_problem(unit_seconds: float) -> list[ResultRow]:
    """Recover the reaction coefficient q = 4 from u(0.5) by gradient descent through `solve` (U16)."""

    def compute_loss(q: jax.Array) -> jax.Array:
        u = fnm.solve(fnm.Elliptic(fnm.Interval(0, 1), 1, reaction=q, boundary=ZERO_DIRICHLET), rtol=1e-6)
        return (u(0.5) - 0.0879864316) ** 2

    loss_gradient = jax.jit(jax.grad(compute_loss))
    optimizer = optax.sgd(8e3)

    def fit_reaction(seed: int) -> float:
        q = jnp.array(1.0 + seed)
        state = optimizer.init(q)
        for _ in range(40):
            step, state = optimizer.update(loss_gradient(q), state)
            q += step
        return float(q)

    q, cold_seconds, warm_seconds = time_cold_and_warm(fit_reaction)
    is_met = abs(q / 4 - 1) <= 1e-5 and warm_seconds <= unit_seconds / 4
    result = f"{q:.7f}; {_format_times(cold_seconds, warm_seconds, unit_seconds)}"
    return [ResultRow("U16: q by 40 steps of descent", "4 to 1e-5, in B/4", result, is_met)]


def measure_parameter_sweep(unit_seconds: float) -> list[ResultRow]:
    """Compute u(0) and ∂u(0)/∂k under `jax.vmap`, for 1000 diffusion and Robin coefficients (M8)."""

    def solve_at_center(k: jax.Array, h: jax.Array) -> jax.Array:
        u = fnm.solve(fnm.Elliptic(fnm.Ball([0, 0], 1), 1, diffusion=k, boundary=fnm.Robin(h)), rtol=1e-6)
        return u([0, 0])

    draw_parameters = lambda seed: 10 ** np.random.default_rng(seed).uniform(-1, 1, (2, 1000))
    k, h = draw_parameters(1)
    rows = []
    for name, function, exact in (
        ("u(0)", solve_at_center, 1 / 4 / k + 1 / 2 / h),
        ("∂u(0)/∂k", jax.grad(solve_at_center), -1 / 4 / k**2),
    ):
        values, cold_seconds, warm_seconds = time_cold_and_warm(
            lambda seed, function=function: jax.vmap(function)(*draw_parameters(seed))
        )
        error = float(abs(values / exact - 1).max())
        result = f"{error:.0e}; {_format_times(cold_seconds, warm_seconds, unit_seconds)}"
        is_met = error <= 1e-5 and warm_seconds <= unit_seconds / 30
        rows.append(ResultRow(f"M8: {name} for 1000 pairs", "1e-5, in B/30", result, is_met))
    return rows


def measure_source_batch(unit_seconds: float) -> list[ResultRow]:
    """Compare a batch of sources that share one operator with a single solve (M5)."""
    family = FAMILIES["M5"]
    batch, cold_seconds, warm_seconds = _time_family(family)
    parameters = family.draw_parameters(1)
    single_seconds = _time_single_solve(family.build_problem, parameters, family.rtol)
    error = _verify_members(family, batch)[0]
    times = _format_times(cold_seconds, warm_seconds, unit_seconds)
    result = f"{warm_seconds / single_seconds:.1f} solves, error {error:.0e}; {times}"
    is_met = warm_seconds <= 3 * single_seconds and error <= family.rtol
    solver = fnm.build_solver(family.build_problem, family.draw_parameters(0)[:32], rtol=family.rtol)
    solve_all = jax.jit(lambda solver, rows: jax.vmap(lambda row: solver(row).result)(rows))
    results, _, seconds = time_cold_and_warm(lambda _: solve_all(solver, parameters))
    is_gpu = jax.default_backend() == "gpu"
    built_result = f"{1e3 * seconds:.0f} ms, {int((results != 0).sum())} flagged"
    return [
        ResultRow("M5: 1024 sources, to 1e-6", "3 single solves", result, is_met),
        ResultRow(
            "the same by a built solver", "17 ms" * is_gpu, built_result, seconds <= 0.017 if is_gpu else None
        ),
    ]


def measure_family(name: str, max_time_ratio: float, unit_seconds: float) -> list[ResultRow]:
    """Compare a batch with the quickest loop of scikit-fem that meets its tolerance (M2 to M4)."""
    family = FAMILIES[name]
    batch, cold_seconds, warm_seconds = _time_family(family)
    error, references = _verify_members(family, batch)
    measure_error = lambda loop: max(loop.compute_error(*pair) for pair in references)
    measure_seconds = lambda loop: min(time_call(lambda p=p: loop.solve(p))[1] for p, _ in references)
    loops = []
    for sequence in batch_rivals.iterate_loops(name, family.field):
        for loop in sequence:
            loop_error = measure_error(loop)
            if loop_error <= family.rtol:
                break
        loops.append(
            (loop_error > family.rtol, family.member_count * measure_seconds(loop), loop_error, loop.name)
        )
    _, loop_seconds, loop_error, loop_name = min(loops)
    result = f"{error:.0e}; {_format_times(cold_seconds, warm_seconds, unit_seconds)}"
    is_met = error <= family.rtol and not batch.result.any() and warm_seconds <= max_time_ratio * loop_seconds
    loop_result = f"{loop_error:.0e}; we take {warm_seconds / loop_seconds:.2g} of its time"
    return [
        ResultRow(
            f"{name}: {family.member_count} members", f"{max_time_ratio:g} of scikit-fem", result, is_met
        ),
        ResultRow(f"the same by scikit-fem, {loop_name}", "", loop_result, None),
    ]


def _time_family(family: Family) -> tuple[fnm.Batch, float, float]:
    return time_cold_and_warm(
        lambda seed: fnm.solve_batch(family.build_problem, family.draw_parameters(seed), rtol=family.rtol)
    )


def _verify_members(family: Family, batch: fnm.Batch) -> tuple[float, list[tuple[np.ndarray, fnm.Solution]]]:
    """Check the members with the median and the largest estimate. Return the error and the references."""
    parameters, errors, references = family.draw_parameters(1), [], []
    for member in np.argsort(batch.error_estimate)[[len(batch) // 2, -1]]:
        reference = fnm.solve(family.build_problem(parameters[member]), rtol=family.rtol / 30, throw=False)
        points = sample_points(reference.domain, 2**12)
        values, expected = (np.asarray(u(points))[None] for u in (batch[member], reference))
        errors.append(compute_max_relative_error(values, expected))
        references.append((parameters[member], reference))
    return max(errors), references


def measure_coefficient_batch(unit_seconds: float) -> list[ResultRow]:
    """Compare the time per member of 64 diffusion coefficients under `jax.vmap` with a single solve."""
    build_problem = lambda p: fnm.Elliptic(
        UNIT_SQUARE, 1, diffusion=lambda x: jnp.exp(p[0] * x[0] + p[1] * x[1] ** 2), boundary=ZERO_DIRICHLET
    )
    draw_parameters = lambda seed: np.random.default_rng(seed).uniform(-1, 1, (64, 2))
    results, cold_seconds, warm_seconds = time_cold_and_warm(
        lambda seed: jax.vmap(lambda p: fnm.solve(build_problem(p)).result)(draw_parameters(seed))
    )
    time_ratio = warm_seconds / 64 / _time_single_solve(build_problem, draw_parameters(1), RTOL)
    result = f"{time_ratio:.2f} solves each; {_format_times(cold_seconds, warm_seconds, unit_seconds)}"
    is_met = time_ratio <= 1 and not results.any()
    return [ResultRow("64 coefficients under vmap", "1 single solve each", result, is_met)]


def _time_single_solve(
    build_problem: Callable[[np.ndarray], Any], parameters: np.ndarray, rtol: float
) -> float:
    """Return the median warm time in seconds of unbatched solves for the first five `parameters`."""
    time_solves = lambda: [
        time_call(lambda p=p: fnm.solve(build_problem(p), rtol=rtol))[1] for p in parameters[:5]
    ]
    time_solves()  # The first pass compiles.
    return float(np.median(time_solves()))


def measure_lognormal_batch(unit_seconds: float) -> list[ResultRow]:
    """Compare 1000 log-normal conductivities with each rival at its quickest accurate setting (M1)."""
    draw_parameters = functools.partial(conductivities.draw_fourier_coefficients, 1000)
    batch, cold_seconds, warm_seconds = time_cold_and_warm(
        lambda seed: fnm.solve_batch(conductivities.build_problem, draw_parameters(seed), rtol=RTOL)
    )
    parameters = draw_parameters(1)
    contrasts = np.ptp(conductivities.evaluate_logarithms(parameters), axis=1)
    members = np.union1d(
        np.argsort(-contrasts)[: VERIFIED_MEMBER_COUNT // 2], range(VERIFIED_MEMBER_COUNT // 2)
    )
    reference_values = conductivities.compute_reference_values(parameters[members])
    error = compute_max_relative_error(np.asarray(batch(EVALUATION_POINTS))[members], reference_values)
    is_gpu = jax.default_backend() == "gpu"
    is_met = error <= RTOL and not batch.result.any() and warm_seconds <= (0.1 if is_gpu else np.inf)
    result = f"{error:.0e}; {_format_times(cold_seconds, warm_seconds, unit_seconds)}"
    rows = [ResultRow("M1: 1000 log-normal conductivities", "1e-4" + is_gpu * ", in 0.1 s", result, is_met)]

    def compare(name: str, rival_seconds: float, max_ratio: float) -> ResultRow:
        ratio = warm_seconds / rival_seconds
        return ResultRow(
            f"the same by {name}", f"{max_ratio:g}", f"we take {ratio:.2g} of its time", ratio <= max_ratio
        )

    fem = conductivities.find_fastest_fem_solver(parameters[members], reference_values)
    rows.append(
        compare(f"scikit-fem, {fem.name}", 20 * time_call(lambda: fem.solve_members(parameters[:50]))[1], 0.1)
    )
    if importlib.util.find_spec("jaxhps"):
        for degree in range(11, 24, 2):
            spectral = batch_rivals.SpectralElementSolver(degree, 1)
            values = spectral.evaluate(np.asarray(spectral.solve_members(parameters[members])))
            if compute_max_relative_error(values, reference_values) <= RTOL:
                break
        seconds = time_cold_and_warm(lambda _: spectral.solve_members(parameters))[2]
        rows.append(compare(f"jaxhps, {spectral.name}", seconds, 0.5))
    return rows


def measure_large_lognormal_batch(unit_seconds: float) -> list[ResultRow]:
    """Measure the time per member of many conductivities with `output`: 10⁵ on a GPU, and otherwise 10⁴."""
    is_gpu = jax.default_backend() == "gpu"
    member_count = 10**5 if is_gpu else 10**4
    solve = lambda count: fnm.solve_batch(
        conductivities.build_problem,
        conductivities.draw_fourier_coefficients(count, 1),
        output=lambda u: u([0.5, 0.5]),
    )
    solve(member_count if is_gpu else 1000)
    batch, seconds = time_call(lambda: solve(member_count))
    result = f"{1e3 * seconds / member_count:.2g} ms each, {np.count_nonzero(batch.result)} flagged"
    return [
        ResultRow(f"M1: {member_count} members", is_gpu * "2 s", result, seconds <= 2 if is_gpu else None)
    ]


def measure_large_quadrature() -> str:
    """Solve on 10⁷ quadrature points, and return the error and the time as text."""
    problem, exact = published.build_cosine_problem(2, 1)
    rule = fnm.MonteCarlo(10**7, 10**5)
    u, seconds = time_call(lambda: fnm.solve(problem, rtol=1e-2, neurons=64, quadrature=rule))
    return f"error {compute_relative_error(u, exact):.0e}, {seconds:.0f} s"


def measure_wide_solve(unit_seconds: float) -> list[ResultRow]:
    """Measure P6 at 1024 neurons."""
    run_solve = lambda seed: fnm.solve(
        published.build_cosine_problem(3, 1)[0], neurons=1024, dictionary=fnm.ReLU(3), key=seed
    )
    u, cold_seconds, warm_seconds = time_cold_and_warm(run_solve)
    error = u.error(published.build_cosine_problem(3, 1)[1], "H1")
    result = f"H¹ error {error:.1e}; {warm_seconds:.2f} s warm, {cold_seconds:.0f} s cold"
    return [ResultRow("P6, 1024 neurons", "9.9e-4, in 1 s", result, warm_seconds <= 1 and error <= 9.92e-4)]


def measure_six_dimensional_solve(unit_seconds: float) -> list[ResultRow]:
    """Measure T14, a Poisson problem in six dimensions without structure."""
    case = TOLERANCE_CASES["T14"]
    u, cold_seconds, warm_seconds = time_cold_and_warm(
        lambda _: fnm.solve(case.build_problem()[0], rtol=case.rtol, throw=False)
    )
    error = compute_relative_error(u, case.build_problem()[1])
    result = f"{error:.0e}; {warm_seconds:.2f} s warm, {cold_seconds:.0f} s cold"
    return [ResultRow("T14", "1e-4, in 0.5 s", result, warm_seconds <= 0.5 and error <= case.rtol)]


def run_suite(options: Namespace) -> None:
    """Run the `batches` suite."""
    measurements: dict[str, Measurement] = {
        "inverse_problem": measure_inverse_problem,
        "coefficients": measure_coefficient_batch,
        "M1": measure_lognormal_batch,
        "M1-large": measure_large_lognormal_batch,
        "M2": functools.partial(measure_family, "M2", 0.25),
        "M3": functools.partial(measure_family, "M3", 0.05),
        "M4-plate": functools.partial(measure_family, "M4-plate", 0.5),
        "M4-sinh": functools.partial(measure_family, "M4-sinh", 0.5),
        "M5": measure_source_batch,
        "M8": measure_parameter_sweep,
    }
    _run_measurements(options, measurements)
    if is_selected("many_points", options.only):
        result, memory_gb = run_in_fresh_process(measure_large_quadrature)
        print_row(
            "P6 in the plane, on 10⁷ points, to 1e-2",
            "4 GB",
            f"{memory_gb:.1f} GB; {result}",
            format_target_status(memory_gb <= 4),
        )


def run_accelerator_suite(options: Namespace) -> None:
    """Run the `accelerator` suite, whose targets are for an H100, in seconds."""
    measurements: dict[str, Measurement] = {
        "M1": measure_lognormal_batch,
        "M1-large": measure_large_lognormal_batch,
        "M5": measure_source_batch,
        "P6": measure_wide_solve,
        "T14": measure_six_dimensional_solve,
    }
    _run_measurements(Namespace(**vars(options) | {"unit": math.nan}), measurements)


def _run_measurements(options: Namespace, measurements: dict[str, Measurement]) -> None:
    """Run each measurement whose key `--only` selects in a fresh process, and print its rows."""
    print_header("case", "target", "ours", "met")
    for name, measure in measurements.items():
        if is_selected(name, options.only):
            rows, _ = run_in_fresh_process(measure, options.unit)
            for *cells, is_met in rows:
                print_row(*cells, None if is_met is None else format_target_status(is_met))
