"""Time P6 with 128 ReLU³ neurons, the baseline's problem: a cold solve, a warm solve and an evaluation."""

import statistics
import subprocess
import sys
from argparse import Namespace

import numpy as np

import fnm_jax as fnm
from benchmarks import published
from benchmarks.measurement import (
    format_in_baseline_units,
    format_target_status,
    print_header,
    print_row,
    run_in_fresh_process,
    time_call,
)

REPEAT_COUNT = 5
MAX_H1_ERROR = 2.4e-2
MAX_MEMORY_GB = 2
COLD_SOLVE_SCRIPT = """
import jax, fnm_jax as fnm
from benchmarks.published import build_cosine_problem
jax.config.update("jax_enable_x64", True)
fnm.solve(build_cosine_problem(3, 1)[0], neurons=128, dictionary=fnm.ReLU(3))
"""
README_SOLVE_SCRIPT = """
import jax, jax.numpy as jnp, fnm_jax as fnm
jax.config.update("jax_enable_x64", True)
problem = fnm.Elliptic(fnm.Ball([0, 0], 1), source=lambda x: jnp.exp(x[0]), boundary=fnm.Dirichlet(0))
fnm.solve(problem, rtol=1e-8)
"""


def run_suite(options: Namespace) -> None:
    """Print the error, the times and the peak memory next to their targets."""
    cold_seconds, readme_seconds = map(measure_script, (COLD_SOLVE_SCRIPT, README_SOLVE_SCRIPT))
    (error, warm_seconds, evaluation_seconds), memory_gb = run_in_fresh_process(
        measure_warm_solve, options.seed
    )
    print_header("P6, 128 neurons", "target", "ours", "met")
    print_row("H¹ error", MAX_H1_ERROR, error, format_target_status(error <= MAX_H1_ERROR))
    for name, seconds, speedup in (
        ("warm solve", warm_seconds, 30),
        ("fresh process, with imports and compilation", cold_seconds, 4),
        ("values at 10⁶ points", evaluation_seconds, 50),
        ("the README's first solve instead, in a fresh process", readme_seconds, 15),
    ):
        print_row(
            name,
            f"B/{speedup}",
            format_in_baseline_units(seconds, options.unit),
            format_target_status(seconds <= options.unit / speedup),
        )
    print_row(
        "peak memory, GB", MAX_MEMORY_GB, f"{memory_gb:.1f}", format_target_status(memory_gb <= MAX_MEMORY_GB)
    )


def measure_script(script: str) -> float:
    """Return the median seconds of a fresh process that runs `script`."""
    run_script = lambda: subprocess.run([sys.executable, "-c", script], check=True).returncode
    return statistics.median(time_call(run_script)[1] for _ in range(3))


def measure_warm_solve(key: int) -> tuple[float, float, float]:
    """Return the H¹ error, and the median seconds of a warm solve and of an evaluation at 10⁶ points."""
    solve = lambda: fnm.solve(
        published.build_cosine_problem(3, 1)[0], neurons=128, dictionary=fnm.ReLU(3), key=key
    )
    u = solve()
    points = np.random.default_rng(key).random((10**6, 3))
    measure_median = lambda function: statistics.median(time_call(function)[1] for _ in range(REPEAT_COUNT))
    error = u.error(published.build_cosine_problem(3, 1)[1], "H1")
    return error, measure_median(solve), measure_median(lambda: u(points))
