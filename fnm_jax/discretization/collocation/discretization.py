"""Least-squares collocation of the strong form, as the adaptive solver sees it."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fnm_jax.context.solve_context import SolveContext
from fnm_jax.context.warm_start import WarmStart
from fnm_jax.dictionaries.dictionary import AbstractDictionary
from fnm_jax.dictionaries.elements import Elements
from fnm_jax.dictionaries.families import is_same_family
from fnm_jax.dictionaries.radial import GaussianElements, Radial
from fnm_jax.dictionaries.ridges import Fourier
from fnm_jax.discretization.collocation.enrichment import Enrichment
from fnm_jax.discretization.collocation.greedy import GreedyEnrichment
from fnm_jax.discretization.collocation.initial_guess import find_equilibrium_constant
from fnm_jax.discretization.collocation.patches import PatchCutter
from fnm_jax.discretization.collocation.refinement import GaussianRefinement, LocalRefinement
from fnm_jax.discretization.collocation.resuming import (
    has_same_subdomains,
    is_smooth_start,
    require_same_values,
)
from fnm_jax.discretization.collocation.structured import build_structured_enrichments
from fnm_jax.discretization.collocation.trial_space import TrialSpace
from fnm_jax.discretization.interface import Discretization
from fnm_jax.domains.ball import Ball
from fnm_jax.domains.box import Box
from fnm_jax.enrichment.proposals import RandomFeatureProposal, build_cosine_proposal
from fnm_jax.estimators.report import ErrorReport
from fnm_jax.estimators.residual import ResidualErrorEstimator
from fnm_jax.forms.stability import sample_wavenumbers
from fnm_jax.networks.network import MAX_SUBDOMAIN_NEURONS, Network, has_many_subdomains
from fnm_jax.problems.boundary_layers import has_boundary_layers
from fnm_jax.quadrature.automatic import PROBE_RULE
from fnm_jax.quadrature.graded import MAX_SUBDIVISION_DIMENSION
from fnm_jax.quadrature.rule import Rule
from fnm_jax.runtime.compiled import get_machine_epsilon
from fnm_jax.strong_form.analysis import CollocationUnavailableError, StrongFormAnalysis, analyze_strong_form
from fnm_jax.strong_form.sampling import EquationStream, build_clustered_rule
from fnm_jax.strong_form.system import CollocationSystem

if TYPE_CHECKING:
    # The graded modules load scipy.spatial, which is slow to import and which smooth problems do not need.
    from fnm_jax.enrichment.singular.analysis import SingularityAnalysis


class CollocationState(NamedTuple):
    """The enrichments and the estimator are updated in place. `report` is on the best iterate."""

    estimator: ResidualErrorEstimator
    greedy: GreedyEnrichment
    structured: list[Enrichment]
    report: ErrorReport | None = None


@dataclasses.dataclass
class CollocationDiscretization(Discretization[CollocationState]):
    """Block greedy enrichment, beside searches for a low-dimensional structure in high dimension.

    Creating it raises `CollocationUnavailableError` if it does not apply.

    Attributes:
        dictionary, rule, refine: the user's choices, or None.
        is_standalone: false if a batch or an outer iteration reuses the factorization and the rule. Only a
            standalone solve has patches, block elimination, corner powers and ridges along kinks.
        min_neurons_per_block: block elimination needs a `max_neurons` of so many for each subdomain and
            component.
        max_neurons_per_subdomain: unless the user limits the width, it raises `max_neurons` to so many each.
        patch_cutter: cuts a subdomain with many holes.
        smooth_mode_count: the number of low-frequency cosines that the estimator solves for.
        smooth_bandwidth_factor: the bandwidth factor of those cosines. See `sample_features`.
        cloud_point_count: the number of interior points that represent the domain in a proposal.
        structured_fraction: the searches may do this fraction of the greedy enrichment's work, both past and
            forecast, since they cannot save more than that costs.
        max_forecast_flops: the forecast counts up to this much for each dimension above 3.
        max_forecast_dimension: dimensions above this add nothing to that bound.
        max_overestimate: an estimate from narrower iterates alone can exceed the error by this factor.
        aperiodic_bandwidth_factor: the proposal's `max_bandwidth_factor` for neurons other than cosines,
            whose spectra reach several times beyond their bandwidth.
        aperiodic_exploration_exponent: its `exploration_exponent`. Steep sigmoids win the early selections,
            but have poles near the domain and slow the convergence.
        incompatibility_neurons: from this width per dimension on, a stalled residual ends the solve of a
            system that has a null space.
        system_backtracking_steps: how often a Newton step on a system may be halved. No convex energy
            keeps it from overshooting.
        accepts_start: whether it continues from the context's warm start.
    """

    formulation = "least-squares collocation"

    context: SolveContext
    dictionary: AbstractDictionary | None
    rule: Rule | None
    refine: bool | None
    max_neurons: int
    is_standalone: bool = False
    min_neurons_per_block: int = 48
    max_neurons_per_subdomain: int = 512
    patch_cutter: PatchCutter = PatchCutter()
    smooth_mode_count: int = 24
    smooth_bandwidth_factor: float = 0.2
    cloud_point_count: int = 1024
    structured_fraction: float = 0.1
    max_forecast_flops: float = 4e11
    max_forecast_dimension: int = 15
    max_overestimate: float = 100.0
    aperiodic_bandwidth_factor: float = 0.2
    aperiodic_exploration_exponent: float = 0.4
    incompatibility_neurons: int = 384
    system_backtracking_steps: int = 8

    def __post_init__(self) -> None:
        context, problem = self.context, self.context.problem
        strong_form = context.system_analysis or analyze_strong_form(
            problem, context.roughness, context.has_jumps, context.criteria.rtol, context.features
        )
        self._is_chosen = self.dictionary is not None or self.rule is not None
        self._materials = strong_form.partition.subdomains if strong_form.partition else [problem.domain]
        if self.is_standalone and not self._is_chosen and context.criteria.neurons is None:
            strong_form = self.patch_cutter.apply(strong_form)
        self._strong_form: StrongFormAnalysis = strong_form
        starts_smooth = strong_form.linear or (strong_form.structure is not None and not self._is_chosen)
        is_plain = not strong_form.has_interfaces and starts_smooth and not problem.point_loads
        if self._is_chosen and strong_form.structure is not None:
            raise CollocationUnavailableError("`dictionary` and `quadrature` must be None")
        if self._is_chosen and not is_plain:
            raise CollocationUnavailableError(
                "materials, point loads and nonlinear terms need the library's `dictionary` and `quadrature`"
            )
        subdomain_count = len(strong_form.partition.subdomains) if strong_form.partition else 1
        self._eliminates_blocks = self.is_standalone and has_many_subdomains(strong_form.partition)
        if self._eliminates_blocks and context.criteria.neurons is None:
            block_width = min(MAX_SUBDOMAIN_NEURONS, self.max_neurons_per_subdomain * subdomain_count)
            self.max_neurons = max(self.max_neurons, block_width)
        block_count = problem.component_count * subdomain_count
        self._eliminates_blocks &= self.max_neurons >= self.min_neurons_per_block * block_count
        if strong_form.structure is not None and strong_form.structure.null_modes is not None:
            self.max_neurons -= problem.component_count * subdomain_count  # for the null space's correction
        if self.max_neurons < problem.component_count * (subdomain_count + len(strong_form.loads.subtracted)):
            raise CollocationUnavailableError("each subdomain and point load needs one of the `neurons`")
        self._is_gradable = problem.domain.dimension <= MAX_SUBDIVISION_DIMENSION and not self._is_chosen
        # On any shape but a box or a ball, few solutions are smooth up to the boundary.
        has_corners = problem.half_order > 0 and not isinstance(problem.domain, Box | Ball)
        graded_features = [
            feature for feature in context.features if self._is_gradable and feature.is_compact
        ]
        self.covered_features = (*strong_form.enclosed_features, *graded_features)
        self._starts_graded = (
            not is_plain
            or bool(graded_features)
            or (self._is_gradable and (has_corners or has_boundary_layers(problem)))
        )
        self._families = self._build_families()
        if context.null_space is not None and (
            len(context.null_space.coefficients) > 1 or not self._families[0].manifold.is_multiscale
        ):
            raise CollocationUnavailableError("the boundary conditions leave a null space")
        if context.start is not None:
            require_same_values(context.start.network.subdomains, strong_form.partition)
        self.accepts_start = context.start is not None and self._can_continue(context.start)
        if not self.accepts_start:
            self.context = dataclasses.replace(context, start=None)

    def init(self) -> CollocationState:
        context, strong_form, start = self.context, self._strong_form, self.context.start
        system = CollocationSystem(strong_form, build_clustered_rule(context.problem))
        stream_type, enrichment_type = EquationStream, GreedyEnrichment
        if self._eliminates_blocks:
            from fnm_jax.discretization.collocation.subdomain_fit import SubdomainStream
            from fnm_jax.discretization.collocation.subdomain_greedy import SubdomainEnrichment

            stream_type, enrichment_type = SubdomainStream, SubdomainEnrichment
        stream = stream_type(system, context.rng, context.monitor.check_deadline, self.rule)
        analysis = None
        if self._starts_graded or (start and self._is_gradable and not is_smooth_start(start)):
            from fnm_jax.enrichment.singular.analysis import SingularityAnalysis

            analysis = SingularityAnalysis(strong_form, context.criteria.norm, self._materials)
        clouds = analysis.point_clouds if analysis else [stream.draw_interior_points(self.cloud_point_count)]
        cosines = build_cosine_proposal(strong_form, clouds, follows_principal_axes=self._starts_graded)
        if context.stability.mode_count and strong_form.structure is None:
            cosines.wavenumbers = sample_wavenumbers(context.sample(PROBE_RULE))
        estimator = ResidualErrorEstimator(context, stream, self._build_smooth_modes(cosines))
        broad = cosines
        if self.dictionary is not None and not is_same_family(self._families[0], cosines.elements):
            broad = RandomFeatureProposal(
                self._families[0],
                clouds,
                max_bandwidth_factor=self.aperiodic_bandwidth_factor,
                exploration_exponent=self.aperiodic_exploration_exponent,
            )
        space = TrialSpace(context, strong_form, broad)
        if not (start or strong_form.linear):
            structure = strong_form.structure
            values = find_equilibrium_constant(context) if structure is None else structure.initial_values
            # The constant cosine is cos(1).
            space.coefficients[0][:] = np.resize(np.array(values), len(space.coefficients[0])) / math.cos(1)
        build_refinement = self._choose_refinement(estimator, space, analysis)
        greedy = enrichment_type(estimator, self.max_neurons, space, build_refinement)
        # The Galerkin form can take over a rough solution, but not a system or an unresolved wave.
        greedy.stops_at_plateau = self.is_standalone and not (
            strong_form.structure or context.stability.mode_count
        )
        if strong_form.structure is not None:
            greedy.newton_fit.newton = dataclasses.replace(
                greedy.newton_fit.newton, max_backtracking_steps=self.system_backtracking_steps
            )
        if analysis is not None and build_refinement is not None:
            greedy.refinement = build_refinement()
            return CollocationState(estimator, greedy, [])
        estimator.restart(space.build_base_networks(), space.start_iterates)
        if strong_form.partition is not None or not strong_form.linear:
            return CollocationState(estimator, greedy, [])
        is_chosen = self.dictionary is not None
        structured = build_structured_enrichments(
            estimator, self.max_neurons, self._families, refine=self.refine, is_chosen=is_chosen
        )
        return CollocationState(estimator, greedy, structured)

    def step(self, state: CollocationState) -> CollocationState:
        estimator = state.estimator
        enrichment = self._select_enrichment(state)
        flops_before = estimator.stream.flop_count
        enrichment.step()
        enrichment.flop_count += estimator.stream.flop_count - flops_before
        if not estimator.has_iterate:
            enrichment.is_finished |= enrichment is state.greedy
        else:
            self.context.monitor.has_solution = True
        is_refit = self.context.start is not None and len(state.greedy.schedule.neuron_counts) == 1
        is_cheap = enrichment.is_step_cheap and not enrichment.is_finished and not is_refit
        report = estimator.estimate(require_reference_fit=is_cheap)
        if enrichment is state.greedy and report is not None:
            if self._needs_reference_fit(state.greedy, report):
                state.greedy.fit_reference()
                report = estimator.estimate()
            state.greedy.check_stagnation()
            state.greedy.is_finished |= self._is_incompatible(state.greedy)
        if report is not None and all(each.is_finished for each in (state.greedy, *state.structured)):
            report = self._mark_final(estimator, report)
        return state._replace(report=report)

    def get_report(self, state: CollocationState) -> ErrorReport | None:
        return state.report

    def finalize(self, state: CollocationState) -> ErrorReport | None:
        if not state.estimator.has_iterate and state.report is None:
            return None
        return self._mark_final(state.estimator, state.estimator.build_final_report())

    def explain_failure(self, state: CollocationState) -> str | None:
        if state.greedy.newton_fit.has_diverged:
            return (
                "Newton's method diverged: no step lowers the residual, however many neurons are added. The "
                "problem may have no solution, as where `density` is not convex and the load is too large."
                if self._strong_form.structure is None
                else "Newton's method diverged: no step lowers the residual. The problem may have no "
                "solution, or need a better initial guess: pass the solution of a milder problem as `start`."
            )
        if self._is_incompatible(state.greedy):
            return (
                "The residual does not fall as neurons are added. The problem has a null space, and its data "
                "may violate the compatibility condition, as with a net inflow or unbalanced sources."
            )
        stability = state.estimator.stability
        if stability.mode_count and not self._strong_form.linear:
            return (
                "The linearization at the best iterate may be at or near a resonance, whose waves are too "
                "short to resolve. Change the derivative of the equation in u, or loosen the tolerance."
            )
        if stability.mode_count and not stability.lower_bound:
            return (
                "−`reaction` may be at or near an eigenvalue of the rest of the operator, and the waves of "
                "that resonance are too short to resolve. Change `reaction`, or loosen the tolerance."
            )
        return None

    def _is_incompatible(self, greedy: GreedyEnrichment) -> bool:
        """Return whether a system with a null space has a residual that more neurons do not lower."""
        structure = self._strong_form.structure
        if structure is None or structure.null_modes is None or structure.wavenumbers is not None:
            return False
        if greedy.neuron_count < self.incompatibility_neurons * self.context.problem.domain.dimension:
            return False
        rounding_level = get_machine_epsilon() ** 0.5 * greedy.estimator.initial_residual_norm
        return min(greedy.schedule.residual_norms) > rounding_level and greedy.has_plateau

    def _needs_reference_fit(self, greedy: GreedyEnrichment, report: ErrorReport) -> bool:
        """Return whether the user's `neurons` is reached, and a sharper estimate is cheap or may succeed."""
        criteria = self.context.criteria
        if criteria.neurons is None or greedy.neuron_count < criteria.neurons:
            return False
        tolerance = criteria.compute_tolerance(report.centered_norm)
        return greedy.is_step_cheap or tolerance < report.error < self.max_overestimate * tolerance

    def _mark_final(self, estimator: ResidualErrorEstimator, report: ErrorReport) -> ErrorReport:
        """Return `report` as final. It counts as stagnated unless the user's `neurons` limited the width."""
        is_near_limit = 2 * estimator.best.neuron_count >= self.max_neurons
        is_capped = self.context.criteria.neurons is not None and is_near_limit
        return report._replace(is_final=True, stagnated=not is_capped)

    def _select_enrichment(self, state: CollocationState) -> Enrichment:
        """Return the enrichment that takes the next step, by the flop budget of the structured ones."""
        greedy = state.greedy
        pending = [enrichment for enrichment in state.structured if not enrichment.is_finished]
        if not pending or (self.context.start and not greedy.neuron_count):
            return greedy
        if pending[0].runs_first or greedy.is_finished:
            return pending[0]
        if greedy.neuron_count < greedy.schedule.narrow_neurons:
            return greedy
        dimension = np.clip(self.context.problem.domain.dimension, 3, self.max_forecast_dimension)
        forecast_flops = min(greedy.forecast_flops(), self.max_forecast_flops * (dimension - 3))
        flop_budget = self.structured_fraction * (greedy.flop_count + forecast_flops)
        structured_flops = sum(enrichment.flop_count for enrichment in state.structured)
        return pending[0] if structured_flops < flop_budget else greedy

    def _build_smooth_modes(self, cosines: RandomFeatureProposal) -> Network:
        subdomain_count = len(cosines.point_clouds)
        modes_per_subdomain = max(self.smooth_mode_count // 3, self.smooth_mode_count // subdomain_count)
        counts = [modes_per_subdomain * self.context.problem.component_count] * subdomain_count
        parameters = cosines.sample_features(self.context.rng, counts, self.smooth_bandwidth_factor)
        return Network(cosines.elements, parameters, np.zeros(len(parameters)), self._strong_form.partition)

    def _choose_refinement(
        self, estimator: ResidualErrorEstimator, space: TrialSpace, analysis: "SingularityAnalysis | None"
    ) -> Callable[[], LocalRefinement] | None:
        def build_graded_refinement() -> LocalRefinement:
            from fnm_jax.discretization.collocation.graded_refinement import GradedRefinement

            return GradedRefinement(
                estimator, space, analysis, self.max_neurons, is_standalone=self.is_standalone
            )

        if analysis is not None or self._is_gradable:
            return build_graded_refinement
        gaussians = self._families[-1]
        if (
            isinstance(gaussians, GaussianElements)
            and len(self._families) > 1
            and not self._strong_form.partition
        ):
            return functools.partial(GaussianRefinement, estimator, space, gaussians)
        return None

    def _build_families(self) -> list[Elements]:
        """Return the elements of each part of the dictionary, with the local ones last."""
        problem, families = self.context.problem, []
        for part in sorted((self.dictionary or Fourier() | Radial()).parts, key=lambda part: part.local):
            try:
                families.append(part.build_elements(problem.domain, 2 * problem.half_order, bounded=False))
            except ValueError as error:
                message = f"`dictionary` {part} lacks derivatives of order {2 * problem.half_order}"
                raise CollocationUnavailableError(message) from error
        return families

    def _can_continue(self, start: WarmStart) -> bool:
        if self.dictionary is not None and self.context.null_space is None:
            return True
        if not start.from_collocation or not (
            is_smooth_start(start) or self._is_gradable or self._starts_graded
        ):
            return False
        return has_same_subdomains(start.network.subdomains, self._strong_form.partition)
