"""A collocation solve that serves the error estimate of another solve."""

import contextlib
import dataclasses
from collections.abc import Callable

from fnm_jax.context.criteria import SolveMonitor, StoppingCriteria, TimeLimitError
from fnm_jax.context.solve_context import SolveContext
from fnm_jax.discretization.collocation.discretization import (
    CollocationDiscretization,
    CollocationState,
)
from fnm_jax.runtime.device_profile import get_device_profile
from fnm_jax.strong_form.analysis import CollocationUnavailableError

# An auxiliary solve may take this fraction of the time that remains.
MAX_TIME_FRACTION = 0.5


def run_auxiliary_collocation(
    context: SolveContext, criteria: StoppingCriteria, is_sufficient: Callable[[CollocationState], bool]
) -> CollocationState | None:
    """Step until `is_sufficient`, until no step is left, or until the time limit.

    Returns:
        The last state that has a report. None if there is none, or if the problem has no strong form.
    """
    seconds = MAX_TIME_FRACTION * context.monitor.remaining_seconds
    monitor = SolveMonitor(seconds if context.monitor.has_deadline else None)
    context = dataclasses.replace(context.reseed(0).build_auxiliary(), criteria=criteria, monitor=monitor)
    max_neurons = criteria.neurons or get_device_profile().max_neurons
    try:
        collocation = CollocationDiscretization(context, None, None, None, max_neurons)
    except CollocationUnavailableError:
        return None
    state, reported_state = collocation.init(), None
    with contextlib.suppress(TimeLimitError):
        while state.report is None or not (state.report.is_final or is_sufficient(state)):
            state = collocation.step(state)
            reported_state = reported_state if state.report is None else state
    return reported_state
