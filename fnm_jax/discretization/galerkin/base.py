"""The base class and the defaults that the Galerkin discretizations share."""

import dataclasses

import numpy as np

from fnm_jax.context.methods import OrthogonalGreedy
from fnm_jax.context.solve_context import SolveContext
from fnm_jax.context.stagnation import is_tolerance_unreachable
from fnm_jax.dictionaries.dictionary import AbstractDictionary
from fnm_jax.dictionaries.ridges import ReLU
from fnm_jax.discretization.galerkin.plan import FIRST_STAGE_WIDTH
from fnm_jax.discretization.interface import Discretization
from fnm_jax.estimators.report import ErrorReport, Snapshot
from fnm_jax.forms.form import Form, compute_energy
from fnm_jax.networks.network import Network, evaluate_network_jets

GREEDY_WITHOUT_REFINEMENT = OrthogonalGreedy(refine=False)


def get_default_dictionary(context: SolveContext) -> AbstractDictionary:
    """Return ReLU(m + 2) for an equation of order 2m. Its span is dense."""
    return ReLU(context.problem.half_order + 2)


@dataclasses.dataclass(frozen=True)
class GalerkinDiscretization[State](Discretization[State]):
    """A discretization that minimizes the sampled energy.

    Attributes:
        context: the solve.
        dictionary: the dictionary.
        max_width: the number of neurons of the last iterate.
    """

    formulation = "Galerkin"

    context: SolveContext
    dictionary: AbstractDictionary
    max_width: int

    @property
    def _may_stop_early(self) -> bool:
        """Whether a tolerance or a time limit can end the solve, so that every stage needs a report."""
        return self.context.criteria.has_tolerance or self.context.monitor.has_deadline

    @property
    def _start_size(self) -> int:
        return self.context.start.neuron_count if self.context.start else 0

    def _build_initial_snapshot(self) -> Snapshot:
        """Return the warm start, or else a network of no neurons."""
        context = self.context
        if context.start:
            return Snapshot(context.start.network, 0.0)
        domain = context.problem.domain
        elements = self.dictionary.build_elements(domain, context.problem.half_order, bounded=False)
        parameters = elements.manifold.sample_parameters(context.rng, domain.center[None], 1)[:0]
        return Snapshot(Network(elements, parameters, np.zeros(0)), 0.0)

    def _evaluate_start_history(self, form: Form) -> list[Snapshot]:
        """Return the earlier iterates of the warm start and then the start, with their energies on `form`."""
        start = self.context.start
        if start is None:
            return []
        plain_form = form.remove_penalties()
        snapshots = list[Snapshot]()
        for network in (*start.history, start.network):
            energy = compute_energy(plain_form, evaluate_network_jets(network, form.points, form.order))
            snapshots.append(Snapshot(network, float(energy)))
        snapshots[-1] = snapshots[-1]._replace(is_checkpoint=True, is_incumbent=start.from_collocation)
        return snapshots

    def _complete_report(
        self, report: ErrorReport, *, point_count: int, is_final: bool, stagnated: bool = False
    ) -> ErrorReport:
        """Set the fields that termination reads. Without a `neurons` option, apply the stagnation rule."""
        criteria = self.context.criteria
        sizes = [len(entry.network.coefficients) for entry in report.entries]
        if criteria.neurons is None and FIRST_STAGE_WIDTH <= sizes[-1] < self.max_width:
            tolerance = criteria.compute_tolerance(report.centered_norm)
            stagnated |= is_tolerance_unreachable(sizes, report.errors, tolerance, self.max_width)
        return report._replace(stagnated=stagnated, is_final=is_final, point_count=point_count)
