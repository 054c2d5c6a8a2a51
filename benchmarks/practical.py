"""Define the U cases: application problems that are solved with the default options.

Each models a failure that users have reported for another solver.
"""

from argparse import Namespace
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp

import fnm_jax as fnm
from benchmarks.measurement import (
    compute_relative_error,
    format_in_baseline_units,
    format_target_status,
    print_header,
    print_row,
    run_in_fresh_process,
    time_call,
)
from benchmarks.published import Function, build_cube

UNIT_SQUARE = build_cube(2)
UNIT_INTERVAL = build_cube(1)
PI = jnp.pi


class ReferenceValue(NamedTuple):
    """A functional of the solution, with its expected value and a relative tolerance."""

    evaluate: Callable[[fnm.Solution], Any]
    expected: float
    rtol: float


class PracticalCase(NamedTuple):
    """An application problem with its targets for accuracy and time."""

    build_problem: Callable[[], Any]
    exact: Function | None = None
    reference_values: tuple[ReferenceValue, ...] = ()
    rtol: float = 1e-6
    time_limit_in_b: float = 1 / 4  # The time limit in units of B.
    norm: str = "L2"


def _expect_value_at(point: Any, expected: float, rtol: float = 1e-5) -> ReferenceValue:
    return ReferenceValue(lambda u: u(point), expected, rtol)


def _evaluate_plate_solution(x: Any) -> Any:
    return jnp.exp(x[0]) * jnp.sin(PI * x[1])


def _build_convection_problem() -> fnm.Elliptic:
    """Return the NAFEMS benchmark T4: heat conduction with convection on two faces."""
    boundary = [fnm.Dirichlet(100, where="x1-"), fnm.Robin(750, where=["x0+", "x1+"])]
    return fnm.Elliptic(fnm.Box([0, 0], [0.6, 1]), diffusion=52, boundary=boundary)


def _build_periodic_problem() -> fnm.Elliptic:
    source = lambda x: 1 + 5 * PI**2 * jnp.sin(2 * PI * x[0]) * jnp.sin(PI * x[1])
    return fnm.Elliptic(UNIT_SQUARE, source, boundary=[fnm.Periodic(0), fnm.Dirichlet(0)])


def _build_two_layer_case(diffusion: Any) -> PracticalCase:
    boundary = [fnm.Dirichlet(293.15, where="x1-"), fnm.Neumann(200, where="x1+")]
    return PracticalCase(
        lambda: fnm.Elliptic(UNIT_SQUARE, diffusion=diffusion, boundary=boundary),
        lambda x: 293.15 + 200 * (jnp.minimum(x[1], 0.5) / 1.38 + jnp.maximum(x[1] - 0.5, 0) / 400),
        (_expect_value_at([0.3, 0.5], 365.613768), _expect_value_at([0.3, 1.0], 365.863768)),
    )


def _evaluate_inclusion_solution(x: Any) -> Any:
    r = jnp.linalg.norm(x)
    return jnp.where(r < 0.5, r**3, r**3 / 1000 + 0.999 / 8)


def _build_inclusion_problem() -> fnm.Elliptic:
    diffusion = fnm.Piecewise([(fnm.Ball([0, 0], 0.5), 1)], 1000)
    source = lambda x: -9 * jnp.linalg.norm(x)
    return fnm.Elliptic(
        build_cube(2, -1), source, diffusion=diffusion, boundary=fnm.Dirichlet(_evaluate_inclusion_solution)
    )


def _build_annulus_problem() -> fnm.Elliptic:
    annulus = fnm.Ball([0, 0], 1, name="outer") - fnm.Ball([0, 0], 0.1, name="inner")
    return fnm.Elliptic(annulus, boundary=[fnm.Dirichlet(1, where="inner"), fnm.Dirichlet(0, where="outer")])


def _evaluate_corner_solution(x: Any) -> Any:
    angle = jnp.arctan2(-x[0] - x[1], x[1] - x[0]) + 3 * PI / 4
    return (x @ x) ** (1 / 3) * jnp.sin(2 * angle / 3)


def _build_beam_moment_case(length: float, start: float) -> PracticalCase:
    return PracticalCase(
        lambda: fnm.Elliptic(fnm.Interval(start, start + length), 1, boundary=fnm.Dirichlet(0)),
        lambda x: (x[0] - start) * (start + length - x[0]) / 2,
    )


def _evaluate_screened_potential(x: Any) -> Any:
    return 4 * jnp.arctanh(jnp.exp(-x[0]) * jnp.tanh(1))


def _build_poisson_boltzmann_problem() -> fnm.Energy:
    density = lambda x, u, du: du @ du / 2 + jnp.cosh(u)
    return fnm.Energy(fnm.Interval(0, 5), density, boundary=fnm.Dirichlet(_evaluate_screened_potential))


def _build_plate_case(poisson_ratio: float, expected_moment: float) -> PracticalCase:
    """Return a simply supported square plate. `expected_moment` is its center moment over load · side²."""
    side = 2000.0
    load = 5e-3
    domain = fnm.Box([0, 0], [side, side])
    center_moment = lambda u: u.moments(domain.center)[0, 0] / (load * side**2)
    return PracticalCase(
        lambda: fnm.Plate(domain, load, rigidity=2e7, poisson=poisson_ratio, boundary=fnm.Dirichlet(0)),
        reference_values=(ReferenceValue(center_moment, expected_moment, 5e-5 / expected_moment),),
        rtol=1e-4,
        norm="energy",
    )


PRACTICAL_CASES = {
    "U1": PracticalCase(
        lambda: fnm.Elliptic(UNIT_INTERVAL, 1, order=4, boundary=fnm.Clamped()),
        lambda x: (x[0] * (1 - x[0])) ** 2 / 24,
        (_expect_value_at(0.5, 1 / 384),),
    ),
    "U2": PracticalCase(
        lambda: fnm.Elliptic(UNIT_INTERVAL, fnm.PointLoad(0.5, 1), order=4, boundary=fnm.Dirichlet(0)),
        lambda x: (1 - 6 * (x[0] - 0.5) ** 2 + 4 * jnp.abs(x[0] - 0.5) ** 3) / 48,
        (_expect_value_at(0.5, 1 / 48),),
    ),
    "U3-clamped": PracticalCase(
        lambda: fnm.Elliptic(UNIT_SQUARE, 1, order=4, boundary=fnm.Clamped()),
        None,
        (_expect_value_at([0.5, 0.5], 0.00126532),),
    ),
    "U3-supported": PracticalCase(
        lambda: fnm.Elliptic(UNIT_SQUARE, lambda x: x[0] * x[1], order=4, boundary=fnm.Dirichlet(0)),
        reference_values=(_expect_value_at([0.5, 0.5], 0.00101558817),),
    ),
    "U4": PracticalCase(
        lambda: fnm.Elliptic(
            UNIT_SQUARE,
            lambda x: (1 - PI**2) ** 2 * _evaluate_plate_solution(x),
            order=4,
            boundary=fnm.Clamped(_evaluate_plate_solution),
        ),
        _evaluate_plate_solution,
    ),
    "U5": PracticalCase(
        lambda: fnm.Elliptic(UNIT_SQUARE, lambda x: 2 * PI**2 * jnp.prod(jnp.cos(PI * x))),
        lambda x: jnp.prod(jnp.cos(PI * x)),
    ),
    "U6": PracticalCase(
        _build_convection_problem, None, (_expect_value_at([0.6, 0.2], 18.253757, 1e-4 / 18.25),), rtol=1e-5
    ),
    "U7": PracticalCase(
        _build_periodic_problem, lambda x: x[1] * (1 - x[1]) / 2 + jnp.sin(2 * PI * x[0]) * jnp.sin(PI * x[1])
    ),
    "U8-Piecewise": _build_two_layer_case(fnm.Piecewise([(fnm.Box([0, 0], [1, 0.5]), 1.38)], 400)),
    "U8-where": _build_two_layer_case(lambda x: jnp.where(x[1] < 0.5, 1.38, 400.0)),
    "U9": PracticalCase(_build_inclusion_problem, _evaluate_inclusion_solution, rtol=1e-4, time_limit_in_b=1),
    "U10": PracticalCase(
        _build_annulus_problem,
        lambda x: jnp.log(x @ x) / jnp.log(0.01),
        (ReferenceValue(lambda u: u.flux("inner"), 2 * PI / 2.302585092994046, 1e-5),),
    ),
    "U11": PracticalCase(
        lambda: fnm.Elliptic(
            build_cube(2, -1) - fnm.Box([0, -1], [1, 0]), boundary=fnm.Dirichlet(_evaluate_corner_solution)
        ),
        _evaluate_corner_solution,
        rtol=1e-5,
        time_limit_in_b=1,
    ),
    "U12-small": _build_beam_moment_case(6e-9, 0),
    "U12": _build_beam_moment_case(6, 0),
    "U12-large": _build_beam_moment_case(6000, 0),
    "U12-shifted": _build_beam_moment_case(6e-9, 6e-6),
    "U13": PracticalCase(
        lambda: fnm.Elliptic(UNIT_INTERVAL, reaction=-400, boundary=fnm.Dirichlet(lambda x: x[0])),
        lambda x: jnp.sin(20 * x[0]) / jnp.sin(20),
    ),
    "U14": PracticalCase(
        lambda: fnm.Elliptic(UNIT_INTERVAL, 1, diffusion=0.01, advection=1, boundary=fnm.Dirichlet(0)),
        lambda x: x[0] - jnp.exp(100 * (x[0] - 1)),
        (_expect_value_at(0.99, 0.6221206),),
    ),
    "U15": PracticalCase(_build_poisson_boltzmann_problem, _evaluate_screened_potential),
    "U20": _build_plate_case(0.3, 0.0479),
    "U20-ratio-0": _build_plate_case(0.0, 0.0368),
}


def run_suite(options: Namespace) -> None:
    """Print the results of the U cases. The time limit applies to the second call."""
    print_header(
        "case",
        "rtol",
        "error",
        "estimate",
        "readings off by",
        "neurons",
        "allowed",
        "time",
        "first call",
        "met",
    )
    for name in options.only or PRACTICAL_CASES:
        case = PRACTICAL_CASES[name]
        (cells, is_accurate, seconds), _ = run_in_fresh_process(_solve_twice, name, options.seed)
        cold_seconds, warm_seconds = seconds
        time_limit = case.time_limit_in_b * options.unit
        times = (
            format_in_baseline_units(duration, options.unit)
            for duration in (time_limit, warm_seconds, cold_seconds)
        )
        print_row(
            name, case.rtol, *cells, *times, format_target_status(is_accurate and warm_seconds <= time_limit)
        )


def _solve_twice(name: str, key: int) -> tuple[tuple[Any, ...], bool, list[float]]:
    """Solve the case `name` twice.

    Returns:
        The table cells of the second solve, whether it meets the accuracy targets, and both times in seconds.
    """
    case = PRACTICAL_CASES[name]
    seconds = []
    for _ in range(2):
        u, duration = time_call(
            lambda: fnm.solve(case.build_problem(), rtol=case.rtol, norm=case.norm, key=key, throw=False)
        )
        seconds.append(duration)
    error = case.exact and compute_relative_error(u, case.exact)
    deviations = [
        (abs(float(evaluate(u)) / expected - 1), rtol) for evaluate, expected, rtol in case.reference_values
    ]
    is_accurate = (
        u.result == fnm.Result.successful
        and (error or 0) <= case.rtol
        and all(deviation <= rtol for deviation, rtol in deviations)
    )
    max_deviation = max(deviations, default=[None])[0]
    return (error, u.error_estimate, max_deviation, u.neurons), is_accurate, seconds
