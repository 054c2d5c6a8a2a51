"""Measure time, memory and error, and print the results as Markdown tables."""

import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import numpy as np

import fnm_jax as fnm


def run_in_fresh_process(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """Call `function(*arguments)` in a new process with float64 enabled.

    Returns:
        The result, and the peak resident memory of the process in GB.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_call_and_measure_memory, function, *arguments).result()


def _call_and_measure_memory(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    jax.config.update("jax_enable_x64", True)
    result = function(*arguments)
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return result, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / 1e9


def get_device_name() -> str:
    """Return the kind of the default device.

    Call this in a fresh process: a process that has initialized an accelerator reserves most of its memory.
    """
    return jax.devices()[0].device_kind


def time_call(function: Callable[[], Any]) -> tuple[Any, float]:
    """Call `function`, wait for its arrays, and return the result and the wall time in seconds."""
    start = time.perf_counter()
    result = jax.block_until_ready(function())
    return result, time.perf_counter() - start


def format_in_baseline_units(seconds: float, unit_seconds: float) -> str:
    """Format `seconds` as a multiple or a fraction of B, which is `unit_seconds`."""
    return f"B/{unit_seconds / seconds:.3g}" if seconds < unit_seconds else f"{seconds / unit_seconds:.2g}B"


def print_header(*names: str) -> None:
    """Print the header of a Markdown table."""
    print()
    print_row(*names)
    print_row(*["---"] * len(names))


def print_row(*cells: Any) -> None:
    """Print one row of a Markdown table."""
    print(f"| {' | '.join(map(_format_cell, cells))} |", flush=True)


def _format_cell(cell: Any) -> str:
    if cell is None:
        return ""
    return f"{cell:.2e}" if isinstance(cell, float) else str(cell)


def is_selected(name: str, selected_names: list[str]) -> bool:
    """Return whether `--only` selects the case `name`. An empty list selects every case."""
    return not selected_names or name in selected_names


def format_target_status(is_met: bool) -> str:
    """Format whether a target is met."""
    return "yes" if is_met else "NO"


def sample_points(domain: Any, sample_count: int) -> np.ndarray:
    """Draw `sample_count` uniform points, and return those inside `domain`, of shape (points, d).

    The points are drawn in the bounding box, or in the domain itself if it is a ball. They are independent of
    the library's quadrature rules.
    """
    rng = np.random.default_rng(7)
    points = rng.uniform(domain.lower, domain.upper, (sample_count, domain.dimension))
    if isinstance(domain, fnm.Ball):
        gaussian_samples = rng.standard_normal(points.shape)
        radii = domain.radius * rng.random((len(points), 1)) ** (1 / domain.dimension)
        points = domain.center + radii * gaussian_samples / np.linalg.norm(
            gaussian_samples, axis=1, keepdims=True
        )
    return points[domain.inside(points)]


def compute_relative_error(
    u: fnm.Solution, exact: Callable[[jax.Array], jax.Array], norm: str = "L2"
) -> float:
    """Return ‖u − exact‖ / ‖exact − mean(exact)‖ in `norm`, which is "L2" or "energy".

    The L² norm is computed on the points of `sample_points`.
    """
    points = sample_points(u.domain, 2**14)
    exact_values = np.asarray(jax.jit(jax.vmap(exact))(points), float)
    if norm == "L2":
        return float(np.sqrt(np.mean((np.asarray(u(points)) - exact_values) ** 2)) / exact_values.std())
    return u.error(jax.jit(exact), "energy") / u.error(exact_values.mean(), "energy")
