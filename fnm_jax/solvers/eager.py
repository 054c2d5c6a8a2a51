"""The eager loop around the adaptive solver, with its time limit, Ctrl-C and progress bar."""

import contextlib
import dataclasses
import math

from fnm_jax.context.criteria import SolveMonitor, TimeLimitError
from fnm_jax.context.solve_context import SolveContext, build_context
from fnm_jax.context.warm_start import build_warm_start
from fnm_jax.dictionaries.products import Product
from fnm_jax.domains.samples import Samples
from fnm_jax.inputs import arguments
from fnm_jax.inputs.pointwise import TraceCache, cache_traces
from fnm_jax.networks.network import MAX_SUBDOMAIN_NEURONS
from fnm_jax.problems.problem import Problem
from fnm_jax.quadrature.gauss import Gauss
from fnm_jax.quadrature.monte_carlo import MonteCarlo, Sobol
from fnm_jax.quadrature.rule import validate_rule
from fnm_jax.runtime import threads
from fnm_jax.runtime.compiled import get_machine_epsilon
from fnm_jax.solution.solution import History, Result, Solution
from fnm_jax.solution.statistics import SolveStatistics
from fnm_jax.solvers import messages
from fnm_jax.solvers.adaptive import AdaptiveSolver, Outcome
from fnm_jax.solvers.options import SolveOptions, get_max_neurons
from fnm_jax.solvers.phases import select_phases
from fnm_jax.solvers.progress import open_progress_bar
from fnm_jax.solvers.resonance import ResonanceProbe


def solve_eagerly(problem: Problem, options: SolveOptions, traces: TraceCache | None = None) -> Solution:
    """Solve a problem whose data is concrete. `traces` may hold those of its data functions.

    Raises:
        ConvergenceError: the tolerance was missed and `options.throw` is set.
        Interrupted: Ctrl-C ended the solve after its first validated iterate.
    """
    criteria, monitor = options.criteria, SolveMonitor(options.time_limit)
    total = None if criteria.has_tolerance else criteria.neurons
    with (
        threads.limit_blas_threads(),
        cache_traces(traces),
        open_progress_bar(options.progress, total, "neurons", rate=False) as bar,
    ):
        monitor.bar = None if bar.disable else bar
        context = ResonanceProbe().measure_margin(build_validated_context(problem, options, monitor))
        outcome, step_count = run_loop(AdaptiveSolver(context, select_phases(context, options)))
        report, result = outcome.report, outcome.result
        index = report.best if options.keep == "best" else len(report.entries) - 1
        entry = report.entries[index]
        monitor.update_progress(len(entry.network.coefficients), entry.error_estimate)
    if result == Result.successful and criteria.has_tolerance and not report.meets_tolerance(criteria, index):
        result = Result.stagnated
    statistics = SolveStatistics(outcome.formulation, report.point_count, step_count, criteria.rtol)
    solution = History(problem, report.entries, result, statistics=statistics).solution(index)
    if result == Result.interrupted:
        raise messages.build_interruption(solution)
    is_failure = result != Result.successful and (criteria.has_tolerance or outcome.misses_feature)
    if not (is_failure and options.throw):
        return solution
    has_specific_cause = result in (Result.stagnated, Result.width_reached)
    cause = outcome.failure_cause if has_specific_cause or outcome.misses_feature else None
    features = () if outcome.misses_feature else context.features
    raise messages.build_convergence_error(options, solution, cause, features)


def build_validated_context(problem: Problem, options: SolveOptions, monitor: SolveMonitor) -> SolveContext:
    """Validate `problem` against `options`, and return the context of its solve."""
    criteria, domain = options.criteria, problem.domain
    rng = arguments.build_generator("key", options.key)
    is_partitioned = options.start is not None and options.start.network.subdomains is not None
    max_neurons = MAX_SUBDOMAIN_NEURONS if is_partitioned else get_max_neurons(options.method)
    start = build_warm_start(options.start, domain, criteria.neurons or max_neurons)
    if isinstance(domain, Samples):
        return SolveContext(problem, criteria, monitor, rng, None, 0.0, False, start=start)
    if not isinstance(options.dictionary, Product | None):
        options.dictionary.build_elements(domain, problem.half_order, bounded=False)
    if not isinstance(options.quadrature, Gauss | MonteCarlo | Sobol | None):
        validate_rule(options.quadrature, domain)
    domain.validate_resolution(get_machine_epsilon())
    return dataclasses.replace(build_context(problem, criteria, monitor, rng), start=start)


def run_loop(solver: AdaptiveSolver) -> tuple[Outcome, int]:
    """Step until termination, the time limit or Ctrl-C. Return the outcome and the step count."""
    state = solver.init()
    is_timed_out = False
    try:
        try:
            while solver.terminate(state) is None:
                state = solver.step(state)
        except TimeLimitError:
            is_timed_out = True
            state = solver.finish_phase(state)
    except KeyboardInterrupt:
        # A second Ctrl-C skips the measurement of the latest iterate.
        with contextlib.suppress(KeyboardInterrupt):
            state = solver.finish_phase(state)
        outcome = solver.get_best_outcome(state)
        if outcome is None or not math.isfinite(outcome.report.error):
            raise
        return outcome._replace(result=Result.interrupted), state.step_count
    outcome = solver.terminate(state)
    assert outcome is not None
    if is_timed_out and not outcome.report.meets_tolerance(solver.context.criteria):
        outcome = outcome._replace(result=Result.time_reached)
    return outcome, state.step_count
