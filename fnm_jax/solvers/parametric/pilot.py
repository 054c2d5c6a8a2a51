"""The solve of one member, whose neurons are the first of a shared basis."""

import numpy as np

from fnm_jax.context.criteria import TimeLimitError
from fnm_jax.context.solve_context import SolveContext
from fnm_jax.discretization.collocation.discretization import CollocationState
from fnm_jax.solution.solution import Result
from fnm_jax.solvers.options import SolveOptions
from fnm_jax.solvers.phases import build_collocation
from fnm_jax.solvers.termination import decide_termination
from fnm_jax.strong_form.analysis import CollocationUnavailableError


class PilotFailedError(CollocationUnavailableError):
    """Collocation fails in this dimension. Only an eager solve has other formulations."""


def solve_pilot(
    context: SolveContext, options: SolveOptions, regularization: float, width: int
) -> CollocationState:
    """Step the pilot's solve until it ends, or until its greedy steps have reached `width` neurons."""
    discretization = build_collocation(context, options, is_preferred=True)
    is_indefinite = context.system_analysis is None and context.stability.mode_count
    if discretization is None or context.null_space is not None or is_indefinite:
        raise CollocationUnavailableError("the operator has no strong form, or is not positive definite")
    state = discretization.init()
    greedy, estimator = state.greedy, state.estimator
    greedy.regularization = regularization
    estimator.confirmation_tile_count = estimator.min_tile_count  # the block's estimates decide
    while state.structured or greedy.neuron_count < width:
        try:
            state = discretization.step(state)
        except TimeLimitError:
            break
        result = None if state.report is None else decide_termination(context, state.report)
        if state.structured and result == Result.stagnated:
            raise PilotFailedError("collocation does not reach the tolerance")
        if result is not None:
            break
    if (
        state.structured
        and estimator.best.residual_norm < min(greedy.schedule.residual_norms, default=np.inf) / 2
    ):
        greedy.space.replace_neurons(estimator.best.networks)
    return state
