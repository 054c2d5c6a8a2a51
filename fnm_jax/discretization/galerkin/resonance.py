"""The error that the hierarchical estimate misses near a resonance.

A look-ahead solution lacks a nearly resonant mode that the data barely excites, just as the iterate does.
So the iterates are also measured against a collocation solve, whose estimate has a stability term.
"""

import dataclasses
import functools

import numpy as np

from fnm_jax.context.solve_context import SolveContext
from fnm_jax.discretization.auxiliary import run_auxiliary_collocation
from fnm_jax.discretization.interface import Discretization
from fnm_jax.estimators.report import MAX_RELATIVE_ERROR, ErrorReport
from fnm_jax.estimators.resonance import ResonanceBound
from fnm_jax.estimators.validation_norm import ValidationNorm


@dataclasses.dataclass(frozen=True)
class ResonanceCheck[State](Discretization[State]):
    """A Galerkin discretization of a nearly singular operator, with the resonant error in its reports.

    Attributes:
        context: the solve.
        galerkin: takes the steps.
        reference_error_ratio: the collocation solve aims at this fraction of the tolerance.
        default_reference_rtol: its tolerance in a solve that has none.
        norm_neuron_count: the rule that measures the distances resolves about so many neurons.
    """

    formulation = "Galerkin"

    context: SolveContext
    galerkin: Discretization[State]
    reference_error_ratio: float = 0.25
    default_reference_rtol: float = 1e-4
    norm_neuron_count: int = 1024

    def init(self) -> State:
        return self.galerkin.init()

    def step(self, state: State) -> State:
        return self.galerkin.step(state)

    def get_report(self, state: State) -> ErrorReport | None:
        return self._add_resonant_error(self.galerkin.get_report(state))

    def finalize(self, state: State) -> ErrorReport | None:
        return self._add_resonant_error(self.galerkin.finalize(state))

    def explain_failure(self, state: State) -> str | None:
        return (
            "the operator may be close to a resonance, which amplifies the error of the weak form. Leave "
            "`method`, `dictionary` and `quadrature` to the library, or change `reaction`."
        )

    @functools.cached_property
    def _reference(self) -> ErrorReport | None:
        """The final report of the collocation solve, or None if the problem has no strong form."""
        criteria, ratio = self.context.criteria, self.reference_error_ratio
        rtol = ratio * criteria.rtol if criteria.has_tolerance else self.default_reference_rtol
        criteria = dataclasses.replace(criteria, rtol=rtol, atol=ratio * criteria.atol, neurons=None)
        meets_tolerance = lambda state: state.report.meets_tolerance(criteria)
        state = run_auxiliary_collocation(self.context, criteria, meets_tolerance)
        return state and state.report

    @functools.cached_property
    def _norm(self) -> ValidationNorm:
        return ValidationNorm(self.context.reseed(0), self.context.criteria.norm, self.norm_neuron_count)

    def _add_resonant_error(self, report: ErrorReport | None) -> ErrorReport | None:
        if report is None:
            return None
        errors = report.errors * ResonanceBound().compute_weak_amplification(self.context.stability)
        centered_norm = report.centered_norm
        reference = self._reference
        if reference is not None and reference.estimate < 1:
            norm, centered_norm = self._norm, reference.centered_norm
            jets = norm.evaluate_jets(reference.entries[reference.best].network)
            distances = np.array(
                [norm.compute_distance(norm.evaluate_jets(e.network), jets) for e in report.entries]
            )
            bounds = np.hypot(distances, reference.error)
            errors = np.maximum(distances - reference.error, np.minimum(errors, bounds))
        estimates = np.minimum(errors / (centered_norm or 1), MAX_RELATIVE_ERROR).tolist()
        entries = [
            entry._replace(error_estimate=e) for entry, e in zip(report.entries, estimates, strict=True)
        ]
        return report._replace(entries=entries, errors=errors, centered_norm=centered_norm)
