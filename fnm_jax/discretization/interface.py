"""The interface between the adaptive solver and a discretization."""

import abc
from typing import ClassVar

from fnm_jax.estimators.report import ErrorReport
from fnm_jax.problems.features.search import SmallFeature


class Discretization[State](abc.ABC):
    """A discrete problem whose trial space grows by greedy steps.

    An instance holds what is constant during a solve. What changes is in `State`. The solver keeps the
    last state that `step` returned, so `finalize` must still work on it after the next `step` has been
    ended by the time limit or by Ctrl-C.

    Attributes:
        formulation: the name that `Solution.stats` reports.
        covered_features: the small features of the data that get points of their own.
    """

    formulation: ClassVar[str]
    covered_features: tuple[SmallFeature, ...] = ()

    @abc.abstractmethod
    def init(self) -> State:
        """Return the state before the first step."""

    @abc.abstractmethod
    def step(self, state: State) -> State:
        """Enrich the trial space, solve for the coefficients and estimate the error."""

    @abc.abstractmethod
    def get_report(self, state: State) -> ErrorReport | None:
        """Return the report that termination is decided on, or None if the solve cannot end at `state`."""

    def finalize(self, state: State) -> ErrorReport | None:
        """Return the report on every recorded iterate, or None if there is no iterate yet."""
        return self.get_report(state)

    def explain_failure(self, state: State) -> str | None:
        """Return the cause of a missed tolerance, if this discretization knows a specific one."""
        return None
