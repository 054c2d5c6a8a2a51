"""Convergence studies over the neuron count, the point count or the penalty."""

import copy
from typing import Any

import numpy as np

from fnm_jax.context.methods import MAX_RELAXED_NEURONS, RelaxedGreedy
from fnm_jax.discretization.galerkin.base import GREEDY_WITHOUT_REFINEMENT
from fnm_jax.inputs import arguments
from fnm_jax.problems.conditions import Clamped, Dirichlet
from fnm_jax.problems.problem import Problem
from fnm_jax.solution.solution import Solution
from fnm_jax.solvers.solve import solve
from fnm_jax.theory.approximation import get_approximation_order
from fnm_jax.theory.error_metric import ErrorMetric
from fnm_jax.theory.networks import get_network
from fnm_jax.theory.over_points import run_point_study
from fnm_jax.theory.rates import SAMPLING_ORDER
from fnm_jax.theory.study import PENALTY_VARIABLE, Study, parse_sizes

DEFAULT_NEURON_COUNTS = (16, 32, 64, 128)
DEFAULT_PENALTIES = (1e-1, 1e-2, 1e-3)
# The stopping criteria of the studies over points and the penalty, if the options give none.
DEFAULT_STOPPING_OPTIONS: dict[str, dict[str, Any]] = {"points": {"neurons": 32}, "penalty": {"rtol": 1e-6}}
DEFAULT_RELAXED_NEURON_COUNT = 1024
# The order in δ of Lemma 3.
PENALTY_ORDER = 1 / 2
MAX_REPEATS = 2**10


def convergence(
    problem: Problem | Solution,
    exact: Any = None,
    over: str = "neurons",
    sizes: Any = None,
    *,
    norm: str | None = None,
    repeats: int = 1,
    key: Any = 0,
    **options: Any,
) -> Study:
    """Measure the error of a solve as one discretization parameter varies.

    Args:
        problem: the problem to solve. Over neurons it may be a solution, whose history is then used.
        exact: the exact solution, or a much more accurate reference solution. For a `Fit`, the default is its
            target. If it is None, a study over neurons reports the solver's error estimates.
        over: the parameter to vary: "neurons", "points" or "penalty".
        sizes: the values of that parameter. A penalty δ applies to every `Dirichlet` and `Clamped` condition.
        norm: as in `Solution.error`. The default for a problem of order 2m is Hᵐ, the norm of the theorems.
        repeats: the number of solves with independent seeds. The errors are their root mean squares.
        key: the random seed, as in `solve`.
        options: passed to `solve`. The default `method` does not refine the neurons' parameters. Over points,
            `quadrature` is a function from a size to a rule, and defaults to `MonteCarlo`.

    Returns:
        The errors, with their fitted and predicted orders.
    """
    arguments.validate_instance("problem", problem, Problem | Solution, "a problem or a solution")
    arguments.validate_choice("over", over, ("neurons", "points", "penalty"))
    repeats = arguments.validate_integer("repeats", repeats, maximum=MAX_REPEATS)
    seeds = arguments.build_generator("key", key).integers(2**31, size=repeats).tolist()
    metric = ErrorMetric(problem.problem if isinstance(problem, Solution) else problem, exact, norm)
    if isinstance(problem, Solution):
        if over != "neurons" or options or repeats > 1:
            raise ValueError(
                "`problem` is a solution, so `over` must be 'neurons', `repeats` must be 1, and no options "
                "for `solve` are accepted."
            )
        neuron_counts = _parse_neuron_counts(sizes, problem.history.neurons[-1])
        return _build_neuron_study([problem], neuron_counts, metric, is_relaxed=False)
    if over != "neurons" and metric.exact is None:
        raise ValueError(f"`exact` is required if `over` = {over!r}. Give the exact or a reference solution.")
    explicit_options = {name: value for name, value in options.items() if value is not None}
    options = {"throw": False, "method": GREEDY_WITHOUT_REFINEMENT, **explicit_options}
    solve_for_each_seed = lambda variant: [solve(variant, **options, key=seed) for seed in seeds]
    has_stopping_criterion = bool(explicit_options.keys() & {"neurons", "rtol", "atol"})
    is_relaxed = isinstance(options["method"], RelaxedGreedy)

    if over == "neurons":
        if has_stopping_criterion:
            raise ValueError("If `over` = 'neurons', give `sizes` instead of `neurons`, `rtol` or `atol`.")
        neuron_counts = _parse_neuron_counts(sizes, DEFAULT_NEURON_COUNTS)
        options["neurons"] = neuron_counts[-1]
        return _build_neuron_study(solve_for_each_seed(problem), neuron_counts, metric, is_relaxed=is_relaxed)
    if not has_stopping_criterion:
        options |= {"neurons": DEFAULT_RELAXED_NEURON_COUNT} if is_relaxed else DEFAULT_STOPPING_OPTIONS[over]
    if over == "points":
        return run_point_study(problem, sizes, metric, seeds, **options)
    sizes = arguments.validate_vector("sizes", DEFAULT_PENALTIES if sizes is None else sizes)
    penalties = sorted({arguments.validate_positive("sizes", penalty) for penalty in sizes}, reverse=True)
    errors = [metric(solve_for_each_seed(_replace_penalty(problem, penalty))) for penalty in penalties]
    predicted_order = PENALTY_ORDER if metric.has_theoretical_bound else None
    return Study(PENALTY_VARIABLE, penalties, metric.label, errors, predicted_order)


def _parse_neuron_counts(sizes: Any, default_sizes: Any) -> list[int]:
    return parse_sizes("sizes", default_sizes if sizes is None else sizes, MAX_RELAXED_NEURONS)


def _build_neuron_study(
    solutions: list[Solution], neuron_counts: list[int], metric: ErrorMetric, *, is_relaxed: bool
) -> Study:
    """Build a study from the iterates in the histories of `solutions`, which has one entry per seed."""
    first_solution = solutions[0]
    min_neuron_count = max(int(u.history.neurons[0]) for u in solutions)
    iterates_by_size = {
        first_solution.history.at(n).neurons: [u.history.at(n) for u in solutions]
        for n in np.maximum(neuron_counts, min_neuron_count)
    }
    elements = get_network(first_solution).elements
    predicted_order = get_approximation_order(
        elements, first_solution.domain.dimension, metric.derivative_order
    )
    if is_relaxed:
        predicted_order = SAMPLING_ORDER if metric.has_theoretical_bound else None
    errors = [metric(iterates) for iterates in iterates_by_size.values()]
    return Study("neurons", list(iterates_by_size), metric.label, errors, predicted_order)


def _replace_penalty(problem: Problem, penalty: float) -> Problem:
    """Return a copy of `problem` whose essential boundary conditions are imposed with δ = `penalty`."""
    conditions = [copy.copy(condition) for condition in problem.boundary]
    essential_conditions = [
        condition for condition in conditions if isinstance(condition, Dirichlet | Clamped)
    ]
    if not essential_conditions:
        raise ValueError("`over` = 'penalty' requires a Dirichlet or Clamped condition in `problem`.")
    for condition in essential_conditions:
        condition.quadratic_weight = 1 / penalty
    return problem.replace_conditions(conditions)
