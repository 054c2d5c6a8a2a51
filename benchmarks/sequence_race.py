"""Race eigenvalues, time and systems against NGSolve, scikit-fem and DeepXDE, and check published values."""

import contextlib
import functools
import importlib.util
import io
import math
from argparse import Namespace
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

import fnm_jax as fnm
from benchmarks import eigenvalue_cases, sequence_rivals, system_cases, transient_cases
from benchmarks.high_order import OrderSolver, find_quickest_setting
from benchmarks.measurement import (
    format_target_status,
    is_selected,
    print_header,
    print_row,
    run_in_fresh_process,
    time_call,
)

# The module of each case's rival, and the largest ratio of times that meets the target, if there is one.
ELEMENT_RACES = {
    "E1": ("ngsolve", None),
    "E3": ("ngsolve", 0.5),
    "D4": ("skfem", None),
    "V1": ("ngsolve", None),
    "V4": ("ngsolve", 0.5),
}
PINN_TIME_LIMIT = 30.0
PINN_TIME_RATIO = 0.01
# Against a network with a larger error, fnm_jax still solves to this tolerance.
MAX_PINN_RTOL = 0.1
# The tolerance of ARPACK where a published value is checked.
CONFIRMATION_RTOL = 1e-14
# Takes the count of eigenvalues, ARPACK's tolerance and the order.
CONFIRMATION_SOLVERS = {
    "E1": lambda count, rtol, order: sequence_rivals.solve_membrane(".*", count, rtol, 0.5, 16, order),
    "E3": lambda count, rtol, order: sequence_rivals.solve_plate(count, rtol, 6, order),
    "E4": lambda count, rtol, order: sequence_rivals.solve_membrane("", count, rtol, 0.5, 16, order),
}
CONFIRMATION_ORDERS = 12, 14


class Race(NamedTuple):
    """One case for both sides.

    Attributes:
        solve: builds the problem with new data functions, and solves it to a tolerance with a key.
        measure_error: takes the output of `solve`, or a rival's that can be used in the same way.
        rival_solvers: for each mesh, the function of the polynomial order that returns such an output.
    """

    rtol: float
    solve: Callable[[float, int], Any]
    measure_error: Callable[[Any], float]
    rival_solvers: dict[str, Callable[[int], Any]]


def _attach(function: Callable[..., Any], **attributes: Any) -> Any:
    """Return `function` with the `attributes` of a solution that the measures of error read."""
    wrapper = functools.partial(function)
    vars(wrapper).update(attributes)
    return wrapper


def _build_eigenvalue_race(name: str) -> Race:
    build_case = lambda: eigenvalue_cases.build_listed_cases()[name][0]
    case = build_case()
    if name == "E1":
        solve_membrane = functools.partial(sequence_rivals.solve_membrane, ".*", case.count, case.rtol)
        meshes = [(size, count) for size in (1.0, 0.5) for count in (10, 8)]
        solvers = {f"size {s:g}, {n} layers": functools.partial(solve_membrane, s, n) for s, n in meshes}
    else:
        solve_plate = functools.partial(sequence_rivals.solve_plate, case.count, case.rtol)
        solvers = {f"{n} × {n} cells": functools.partial(solve_plate, n) for n in (2, 1, 4)}
    measure_error = lambda output: case.measure_error(
        SimpleNamespace(values=getattr(output, "values", output))
    )
    return Race(case.rtol, lambda rtol, key: build_case().solve(rtol=rtol, key=key), measure_error, solvers)


def _build_transient_race(name: str) -> Race:
    build_case = lambda: transient_cases.build_listed_cases()[name][0]
    case, references = build_case(), {}

    def compute_reference(t: float, points: np.ndarray) -> np.ndarray:
        if t not in references:  # the points are always the same
            references[t] = case.exact(t, points)
        return references[t]

    measure_error = lambda u: case._replace(exact=compute_reference).measure_error(
        _attach(u, snapshots=[case.problem])
    )
    solve_burgers = functools.partial(sequence_rivals.solve_burgers, case.times, case.rtol)
    solvers = {f"{2 * n} graded cells": functools.partial(solve_burgers, n) for n in (7, 5, 10)}
    return Race(
        case.rtol,
        lambda rtol, key: build_case().solve(rtol=rtol, key=key),
        measure_error,
        solvers if name == "D4" else {},
    )


def _build_system_race(name: str) -> Race:
    build_case = system_cases.CASES[name]
    case = build_case()
    if name == "V1":
        solvers = {
            f"size {s:g}": functools.partial(sequence_rivals.solve_kirsch_plate, s) for s in (2.5, 5, 1)
        }
    else:
        solve_flow = functools.partial(sequence_rivals.solve_kovasznay_flow, case.rtol)
        solvers = {f"{n // 2} × {n} cells": functools.partial(solve_flow, n) for n in (4, 3, 6)}
    measure_error = lambda u: system_cases.measure_relative_error(
        _attach(u, domain=case.problem.domain), case.exact, case.free_components
    )
    return Race(
        case.rtol,
        lambda rtol, key: fnm.solve(build_case().problem, rtol=rtol, key=key),
        measure_error,
        solvers,
    )


def build_race(name: str) -> Race:
    return {"E": _build_eigenvalue_race, "D": _build_transient_race, "V": _build_system_race}[name[0]](name)


def _compare_with_rival(
    race: Race, rtol: float, key: int, rival_seconds: float, max_ratio: float | None
) -> tuple[Any, ...]:
    """Return the cells for the second of two solves by fnm_jax to `rtol`."""
    race.solve(rtol, key)
    output, seconds = time_call(lambda: race.solve(rtol, key))
    error, ratio = race.measure_error(output), seconds / rival_seconds
    status = max_ratio and format_target_status(error <= rtol and ratio <= max_ratio)
    return (
        error,
        f"{seconds:.2g} s",
        f"{rival_seconds:.2g} s",
        f"{ratio:.3g}",
        max_ratio and f"{max_ratio:g}",
        status,
    )


def find_quickest_elements(race: Race) -> tuple[float, str]:
    """Return the time and the setting of the quickest finite elements that reach the tolerance of `race`."""

    def bind_error(solve_rival: Callable[[int], Any]) -> OrderSolver:
        return lambda order: functools.partial(race.measure_error, solve_rival(order))

    return find_quickest_setting({label: bind_error(f) for label, f in race.rival_solvers.items()}, race.rtol)


def race_elements(name: str, key: int) -> tuple[Any, ...]:
    """Return the row of one case against finite elements."""
    race, (module, max_ratio) = build_race(name), ELEMENT_RACES[name]
    seconds, setting = find_quickest_elements(race)
    return (
        name,
        race.rtol,
        *_compare_with_rival(race, race.rtol, key, seconds, max_ratio),
        f"{module}: {setting}",
    )


def race_network(name: str, key: int) -> tuple[Any, ...]:
    """Return the row of one case against DeepXDE, to the error that it reaches within its time limit."""
    race = build_race(name)
    with contextlib.redirect_stdout(io.StringIO()):
        from benchmarks.transient_pinn import train_network

        (u, setting), seconds = time_call(lambda: train_network(name, PINN_TIME_LIMIT, key))
    error = race.measure_error(u)
    cells = _compare_with_rival(race, min(error, MAX_PINN_RTOL), key, seconds, PINN_TIME_RATIO)
    return name, error, *cells, f"deepxde: {setting}"


def confirm_published_values(name: str) -> list[tuple[Any, ...]]:
    """Return a row for each nonzero eigenvalue, with its relative distances as numbers of digits."""
    case = eigenvalue_cases.build_listed_cases()[name][0]
    coarse, fine = (
        CONFIRMATION_SOLVERS[name](case.count, CONFIRMATION_RTOL, order) for order in CONFIRMATION_ORDERS
    )
    count_digits = lambda value, other: math.floor(-math.log10(max(abs(other / value - 1), 1e-15)))
    return [
        (
            name,
            f"{published:.14g}",
            f"{value:.14g}",
            count_digits(value, published),
            count_digits(value, other),
        )
        for published, value, other in zip(case.expected, fine, coarse, strict=True)
        if published
    ]


def run_suite(options: Namespace) -> None:
    """Run the `rivals` suite. A case whose rival is not installed is skipped with a note."""

    def can_run(name: str, module: str) -> bool:
        is_installed = importlib.util.find_spec(module) is not None
        if is_selected(name, options.only) and not is_installed:
            print_row(name, f"skipped: `{module}` is not installed")
        return is_selected(name, options.only) and is_installed

    print_header(
        "case", "to reach", "our error", "fnm_jax", "rival", "ratio", "target", "met", "the rival's setting"
    )
    for name, (module, _) in ELEMENT_RACES.items():
        if can_run(name, module):
            print_row(*run_in_fresh_process(race_elements, name, options.seed)[0])
    for name in "D3", "D4":
        if can_run(name, "deepxde"):
            print_row(*run_in_fresh_process(race_network, name, options.seed)[0])
    print_header("case", "published", "NGSolve", "digits that agree", "digits that a lower order keeps")
    for name in CONFIRMATION_SOLVERS:
        for row in confirm_published_values(name) if can_run(name, "ngsolve") else ():
            print_row(*row)
