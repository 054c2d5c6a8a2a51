"""Reference solutions for iterates that have no look-ahead solution of their own."""

import dataclasses

from fnm_jax.context.methods import OrthogonalGreedy
from fnm_jax.context.solve_context import SolveContext
from fnm_jax.dictionaries.dictionary import AbstractDictionary
from fnm_jax.discretization.galerkin.adaptive_rule import AdaptiveRuleDiscretization, AdaptiveRuleState
from fnm_jax.discretization.galerkin.plan import FIRST_STAGE_WIDTH
from fnm_jax.estimators.hierarchical import ReferenceSolution
from fnm_jax.estimators.report import ErrorReport, Snapshot


@dataclasses.dataclass(frozen=True)
class ReferenceSolve:
    """An auxiliary solve on the library's own rule, which is advanced only as far as a measurement needs.

    Attributes:
        discretization: the auxiliary discretization, on independent random numbers.
        state: its state after at least one stage.
        max_error_ratio: a reference suffices if its own error is this fraction of the error that it measures.
    """

    discretization: AdaptiveRuleDiscretization
    state: AdaptiveRuleState
    max_error_ratio: float = 0.4

    @property
    def solution(self) -> ReferenceSolution:
        """The current reference."""
        assert self.state.result is not None
        return self.state.result.reference

    def estimate_errors(self, snapshots: list[Snapshot]) -> ErrorReport:
        """Return the report on `snapshots` against the current reference."""
        assert self.state.result is not None
        return self.state.result.estimator.estimate_errors(snapshots, self.solution)

    def refine_and_estimate(self, snapshots: list[Snapshot]) -> tuple["ReferenceSolve", ErrorReport]:
        """Run stages until the reference suffices for `snapshots`. Return the solve and the report."""
        report = self.estimate_errors(snapshots)
        if self.state.is_final or not report.reference_error_ratio > self.max_error_ratio:
            return self, report
        refined = dataclasses.replace(self, state=self.discretization.run_stage(self.state))
        return refined.refine_and_estimate(snapshots)


def start_reference_solve(
    context: SolveContext, dictionary: AbstractDictionary, max_width: int, method: OrthogonalGreedy
) -> ReferenceSolve:
    """Run the first stage of a reference solve, in a `dictionary` whose span is dense."""
    max_width = max(max_width, FIRST_STAGE_WIDTH)
    discretization = AdaptiveRuleDiscretization(context.build_auxiliary(), dictionary, max_width, method)
    return ReferenceSolve(discretization, discretization.run_stage(discretization.init()))
