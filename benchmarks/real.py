"""Problems that follow public reports about other solvers, solved with defaults and checked at a point."""

import functools
from argparse import Namespace
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

import fnm_jax as fnm
from benchmarks.measurement import (
    format_in_baseline_units,
    format_target_status,
    is_selected,
    print_header,
    print_row,
    run_in_fresh_process,
    time_call,
)
from benchmarks.published import build_cube

UNIT_SQUARE = build_cube(2)
ZERO_DIRICHLET = fnm.Dirichlet(0)


class RealCase(NamedTuple):
    """The value at `point` must match `expected` to ten times `rtol`, within `time_fraction` · B."""

    build_problem: Callable[[], Any]
    point: Any
    expected: float
    rtol: float = 1e-4
    time_fraction: float = 0.25


def build_axisymmetric() -> fnm.Elliptic:
    boundary = fnm.Dirichlet(0, where=["x0+", "x1-", "x1+"])
    return fnm.Elliptic(UNIT_SQUARE, lambda x: x[0], diffusion=lambda x: x[0], boundary=boundary)


def build_wires() -> fnm.Elliptic:
    """Return the magnetic potential of twenty wires around an iron ring."""
    angles = np.arange(20) * np.pi / 10
    centers = np.tile([0.8, 1.4], 10)[:, None] * np.column_stack([np.cos(angles), np.sin(angles)])
    currents = fnm.Piecewise([(fnm.Ball(center, 0.1), (-1) ** i) for i, center in enumerate(centers)], 0)
    ring = fnm.Ball([0, 0], 1.2) - fnm.Ball([0, 0], 1)
    reluctivity = fnm.Piecewise([(ring, 1e5)], 1 / (4e-7 * np.pi))
    return fnm.Elliptic(fnm.Ball([0, 0], 5), currents, diffusion=reluctivity, boundary=ZERO_DIRICHLET)


def build_minimal_surface() -> fnm.Energy:
    boundary = fnm.Dirichlet(lambda x: jnp.sin(np.pi * x[0]))
    return fnm.Energy(UNIT_SQUARE, lambda x, u, du: jnp.sqrt(1 + du @ du), boundary=boundary)


def build_checkerboard() -> fnm.Elliptic:
    cells = [
        (fnm.Box(np.array([i, j]) / 5, np.array([i + 1, j + 1]) / 5), 10 ** ((2 * i + 3 * j) % 5 / 2))
        for i, j in np.ndindex(5, 5)
    ]
    return fnm.Elliptic(UNIT_SQUARE, 1, diffusion=fnm.Piecewise(cells[1:], 1), boundary=ZERO_DIRICHLET)


def build_electrode() -> fnm.Elliptic:
    points = [[-0.5, -0.5], [0.5, -0.5], [0.5, 0.5], [-0.5, 0.5], [0.1, 0.1], [0.4, 0.4]]
    cells = [[0, 1, 4], [1, 5, 4], [1, 2, 5], [2, 3, 5], [3, 4, 5], [3, 0, 4]]
    mesh = fnm.Mesh(points, cells, boundaries={"electrode": [[4, 5]]})
    return fnm.Elliptic(mesh, boundary=[ZERO_DIRICHLET, fnm.Dirichlet(1, where="electrode")])


def build_helmholtz() -> fnm.Elliptic:
    source = lambda x: -jnp.exp(-jnp.sum((x - 0.5) ** 2) / (2 * 0.025**2)) / (2 * np.pi * 0.025**2)
    return fnm.Elliptic(UNIT_SQUARE, source, reaction=-((20.3 * np.pi) ** 2), boundary=ZERO_DIRICHLET)


def compute_helmholtz_center() -> float:
    """Sum the sine series of `build_helmholtz` at the center."""
    odd = np.arange(1, 400, 2) * np.pi
    squares = odd[:, None] ** 2 + odd[None] ** 2
    return float(np.sum(4 * np.exp(-squares * 0.025**2 / 2) / ((20.3 * np.pi) ** 2 - squares)))


def build_double_layer() -> fnm.Energy:
    boundary = [fnm.Dirichlet(20, where="x0-"), fnm.Dirichlet(0, where="x0+")]
    return fnm.Energy(fnm.Interval(0, 20), lambda x, u, du: du @ du / 2 + jnp.cosh(u), boundary=boundary)


CASES: dict[str, Callable[[], RealCase]] = {
    "R1": lambda: RealCase(build_axisymmetric, [0, 0.5], 0.1014524),
    "R2": lambda: RealCase(build_wires, [0, 0], 1.14867e-7, time_fraction=0.5),
    "R4": lambda: RealCase(build_minimal_surface, [0.5, 0.5], 0.2739, 1e-3, 0.5),
    "R5": lambda: RealCase(build_electrode, [0, 0], 0.39730),
    # The value is that of biquadratic finite elements on 120² cells, graded toward every corner.
    "R6": lambda: RealCase(build_checkerboard, [0.5, 0.5], 0.007298, 1e-3, 0.5),
    "R7": lambda: RealCase(build_helmholtz, [0.5, 0.5], compute_helmholtz_center(), time_fraction=1),
    "R11": lambda: RealCase(build_double_layer, 1.0, 1.54372, time_fraction=0.1),
}


def measure_case(name: str, unit_seconds: float) -> tuple[Any, ...]:
    """Solve one case twice, each time for at most 2B, and return its row of the table."""
    case = CASES[name]()
    solve = lambda: fnm.solve(case.build_problem(), rtol=case.rtol, throw=False, time_limit=2 * unit_seconds)
    u, seconds = time_call(solve)
    if u.result == fnm.Result.successful:
        u, seconds = time_call(solve)
    error = abs(float(u(case.point)) / case.expected - 1)
    is_met = not u.result and error <= 10 * case.rtol and seconds <= case.time_fraction * unit_seconds
    times = (format_in_baseline_units(t, unit_seconds) for t in (seconds, case.time_fraction * unit_seconds))
    return (
        name,
        case.rtol,
        u.result.name,
        u.neurons,
        u.error_estimate,
        error,
        *times,
        format_target_status(is_met),
    )


def measure_random_materials(unit_seconds: float) -> list[tuple[Any, ...]]:
    """Return a row for each grid of square cells with random diffusions from 1 to 100, solved to 1e-3."""

    def solve(count: int) -> fnm.Solution:
        diffusions = 10 ** np.random.default_rng(count).uniform(0, 2, (count, count))
        boxes = (
            fnm.Box(np.array(index) / count, (np.array(index) + 1) / count)
            for index in np.ndindex(count, count)
        )
        diffusion = fnm.Piecewise(list(zip(boxes, diffusions.flat, strict=True))[1:], diffusions[0, 0])
        problem = fnm.Elliptic(UNIT_SQUARE, 1, diffusion=diffusion, boundary=ZERO_DIRICHLET)
        return fnm.solve(problem, rtol=1e-3, throw=False, time_limit=2 * unit_seconds)

    solve(3)
    rows = []
    for count in 4, 8, 16:
        u, seconds = time_call(functools.partial(solve, count))
        rows.append(
            (
                count**2,
                u.result.name,
                u.neurons,
                u.error_estimate,
                format_in_baseline_units(seconds, unit_seconds),
            )
        )
    return rows


def run_suite(options: Namespace) -> None:
    """Run the `real` suite."""
    print_header(
        "case", "rtol", "result", "neurons", "estimate", "error at the point", "warm", "allowed", "met"
    )
    for name in CASES:
        if is_selected(name, options.only):
            print_row(*run_in_fresh_process(measure_case, name, options.unit)[0])
    if is_selected("materials", options.only):
        print_header("materials", "result", "neurons", "estimate", "warm")
        for row in run_in_fresh_process(measure_random_materials, options.unit)[0]:
            print_row(*row)
