"""What the enrichments of a collocation solve have in common."""

import abc
import dataclasses

from fnm_jax.context.solve_context import SolveContext
from fnm_jax.estimators.residual import ResidualErrorEstimator
from fnm_jax.strong_form.sampling import EquationStream


@dataclasses.dataclass
class Enrichment(abc.ABC):
    """A sequence of growing trial spaces, whose fits go to the estimator.

    Attributes:
        max_neurons: the largest width of a fit.
        is_finished: whether it has no further step.
        is_step_cheap: whether another step costs little, if only to measure the error of the last one.
        runs_first: whether it has precedence over the greedy enrichment, and needs no budget.
        flop_count: the work of its steps so far.
    """

    estimator: ResidualErrorEstimator
    max_neurons: int
    is_finished: bool = dataclasses.field(default=False, init=False)
    is_step_cheap: bool = dataclasses.field(default=False, init=False)
    runs_first: bool = dataclasses.field(default=False, init=False)
    flop_count: float = dataclasses.field(default=0.0, init=False)

    @property
    def context(self) -> SolveContext:
        return self.estimator.context

    @property
    def stream(self) -> EquationStream:
        return self.estimator.stream

    @abc.abstractmethod
    def step(self) -> None:
        """Enrich the trial space, fit it, and validate the fit."""
