"""The convergence study over the number of quadrature points."""

from typing import Any

import numpy as np

from fnm_jax.context.criteria import SolveMonitor, build_stopping_criteria
from fnm_jax.context.methods import (
    MAX_RELAXED_NEURONS,
    OrthogonalGreedy,
    RelaxedGreedy,
)
from fnm_jax.context.solve_context import build_context
from fnm_jax.dictionaries.dictionary import AbstractDictionary
from fnm_jax.discretization.galerkin.base import get_default_dictionary
from fnm_jax.discretization.galerkin.fixed_rule import run_unvalidated_stages
from fnm_jax.discretization.galerkin.relaxed import run_unvalidated_steps
from fnm_jax.domains.domain import Domain
from fnm_jax.inputs import arguments
from fnm_jax.problems.problem import Problem
from fnm_jax.quadrature.gauss import Gauss
from fnm_jax.quadrature.monte_carlo import MonteCarlo
from fnm_jax.quadrature.rule import MAX_POINTS, Nodes, Rule
from fnm_jax.runtime import threads
from fnm_jax.runtime.compiled import get_machine_epsilon
from fnm_jax.runtime.device_profile import get_device_profile
from fnm_jax.solution.solution import Solution
from fnm_jax.solvers.solve import solve
from fnm_jax.theory.error_metric import ErrorMetric
from fnm_jax.theory.networks import get_network, get_relu_power
from fnm_jax.theory.rates import SAMPLING_ORDER
from fnm_jax.theory.study import Study, parse_sizes

DEFAULT_POINT_COUNTS = (64, 256, 1024, 4096)
# A solve that has only these options does not require an error estimate.
OPTIONS_WITHOUT_ESTIMATE = {"neurons", "dictionary", "method", "throw"}


def run_point_study(
    problem: Problem,
    sizes: Any,
    metric: ErrorMetric,
    seeds: list[int],
    quadrature: Any = None,
    **options: Any,
) -> Study:
    """Solve `problem` with quadrature rules of increasing size.

    Args:
        problem: the problem to solve.
        sizes: the arguments of `quadrature`, or None for DEFAULT_POINT_COUNTS.
        metric: the error to report.
        seeds: the seed of each repeated solve.
        quadrature: a function from a size to a rule, or None for `MonteCarlo`.
        options: passed to `solve`.

    Returns:
        The errors against the number of interior points.
    """
    rules = _build_rules(quadrature or MonteCarlo, DEFAULT_POINT_COUNTS if sizes is None else sizes)
    rng = np.random.default_rng(0)
    point_counts = [len(rule.interior(problem.domain, rng).weights) for rule in rules]
    boundary_count = len(rules[-1].boundary(problem.domain, rng).weights)

    def solve_with_rule(rule: Rule, seed: int) -> Solution:
        padded_rule = _PaddedRule(rule, max(point_counts), boundary_count)
        iterates = _compute_iterates(problem, padded_rule, seed, options)
        if iterates:
            return min(iterates, key=lambda u: metric([u]))
        return solve(problem, quadrature=padded_rule, key=seed, **options)

    solutions_by_rule = [[solve_with_rule(rule, seed) for seed in seeds] for rule in rules]
    predicted_order = None
    # The theorems apply to sampled energies, not to the residual form.
    if metric.has_theoretical_bound and getattr(options["method"], "form", None) != "residual":
        predicted_order = _predict_order(rules[0], solutions_by_rule[0][0], metric.half_order)
    errors = [metric(solutions) for solutions in solutions_by_rule]
    return Study("points", point_counts, metric.label, errors, predicted_order)


def _compute_iterates(problem: Problem, rule: Rule, seed: int, options: dict[str, Any]) -> list[Solution]:
    """Compute the greedy iterates without error estimates, or return [] if the options require `solve`.

    `solve` would select an iterate by computing a reference solution, which costs far more than the iterates
    do. The study already has a reference solution.
    """
    method, dictionary = options["method"], options.get("dictionary")
    is_relaxed = isinstance(method, RelaxedGreedy) and method.bound is not None
    is_weak_form = isinstance(method, OrthogonalGreedy) and method.form != "residual"
    has_basic_options = set(options) <= OPTIONS_WITHOUT_ESTIMATE and isinstance(
        dictionary, AbstractDictionary | None
    )
    if not (has_basic_options and (is_relaxed or is_weak_form) and problem.has_finite_energy):
        return []
    max_neurons = MAX_RELAXED_NEURONS if is_relaxed else get_device_profile().max_neurons
    neuron_count = arguments.validate_integer("neurons", options["neurons"], maximum=max_neurons)
    problem.domain.validate_resolution(get_machine_epsilon())
    with threads.limit_blas_threads():
        context = build_context(
            problem,
            build_stopping_criteria(None, None, "L2", neuron_count, max_neurons),
            SolveMonitor(None),
            np.random.default_rng(seed),
        )
        dictionary, form = dictionary or get_default_dictionary(context), context.sample(rule)
        if is_weak_form:
            *_, snapshots = run_unvalidated_stages(context, dictionary, method, neuron_count, form)
        elif form.nonconvex_terms is None:
            snapshots = run_unvalidated_steps(context, dictionary, method.bound, neuron_count, form)[-1:]
        else:
            return []
    return [
        Solution(problem, snapshot.network, np.nan)
        for snapshot in snapshots
        if np.isfinite(np.asarray(snapshot.network.coefficients)).all()
    ]


def _predict_order(rule: Rule, solution: Solution, m: int) -> float | None:
    """Return half the order of `rule`, since Theorems 5 and 8 bound the squared error, or None if unknown."""
    if not isinstance(rule, Gauss):
        return SAMPLING_ORDER / 2 if isinstance(rule, MonteCarlo) else None
    k = get_relu_power(get_network(solution).elements)
    rule_order = 2 * rule.nodes if k is None else min(2 * rule.nodes, k - m)
    return rule_order / (2 * solution.domain.dimension) or None


def _build_rules(rule_factory: Any, sizes: Any) -> list[Rule]:
    if isinstance(rule_factory, Rule) or not callable(rule_factory) or rule_factory is Gauss:
        raise TypeError(
            "If `over` = 'points', `quadrature` must be a function from a size to a rule, such as Sobol or "
            f"lambda n: Gauss(n, 2); got {rule_factory!r}."
        )
    return [
        arguments.validate_instance("quadrature", rule_factory(size), Rule, "a function that returns a rule")
        for size in parse_sizes("sizes", sizes, MAX_POINTS)
    ]


class _PaddedRule(Rule):
    """A rule padded with repeated points of zero weight, so that all sizes use the same compiled code."""

    def __init__(self, rule: Rule, interior_count: int, boundary_count: int) -> None:
        self.rule = rule
        self.interior_count = interior_count
        self.boundary_count = boundary_count

    def interior(self, domain: Domain, rng: np.random.Generator) -> Nodes:
        return _pad_nodes(self.rule.interior(domain, rng), self.interior_count)

    def boundary(self, domain: Domain, rng: np.random.Generator) -> Nodes:
        return _pad_nodes(self.rule.boundary(domain, rng), self.boundary_count)


def _pad_nodes(nodes: Nodes, padded_count: int) -> Nodes:
    node_count = len(nodes.weights)
    indices = np.arange(max(padded_count, node_count))
    weights = np.pad(nodes.weights, (0, len(indices) - node_count))
    return nodes.select(indices % node_count)._replace(weights=weights)
