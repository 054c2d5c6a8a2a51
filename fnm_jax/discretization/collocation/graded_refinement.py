"""Sources, line sources and layer elements, on collocation points that are graded down to their scales."""

import dataclasses

import numpy as np

from fnm_jax.discretization.collocation.refinement import LocalRefinement
from fnm_jax.discretization.collocation.trial_space import TrialSpace
from fnm_jax.enrichment.proposals import detach_labels
from fnm_jax.enrichment.singular.analysis import SingularityAnalysis
from fnm_jax.enrichment.singular.box_potentials import BoxPotentials
from fnm_jax.enrichment.singular.cross_points import CrossPoints
from fnm_jax.enrichment.singular.hyperplanes import HyperplaneProposal, HyperplaneRule
from fnm_jax.enrichment.singular.proposals import LocalProposals
from fnm_jax.enrichment.singular.stretched_sources import StretchedSourceProposal
from fnm_jax.estimators.residual import ResidualErrorEstimator
from fnm_jax.quadrature.rule import Rule
from fnm_jax.strong_form.linearization import is_quasilinear
from fnm_jax.strong_form.sampling import TILES_PER_BATCH, ErrorIndicator


class GradedRefinement(LocalRefinement):
    """Regrades the points before each step, for the neurons so far and for those that it may select.

    Attributes:
        analysis: the problem's subdomains and singularities.
        min_exterior_fraction: on a box or a ball, the boundary gets most of the equations only once this
            fraction of the neurons are singular outside it.
        batch_tile_count: the number of tiles that are sampled together.
    """

    min_exterior_fraction = 0.25
    batch_tile_count = TILES_PER_BATCH

    def __init__(
        self,
        estimator: ResidualErrorEstimator,
        space: TrialSpace,
        analysis: SingularityAnalysis | None,
        max_neurons: int,
        *,
        is_standalone: bool,
    ) -> None:
        """`analysis` is given if the solve is graded from its first step. See `CollocationDiscretization`."""
        super().__init__(estimator, space)
        strong_form = estimator.stream.system.analysis
        self._favors_boundary = analysis is not None
        self.analysis = analysis or SingularityAnalysis(strong_form, estimator.context.criteria.norm)
        domain, partition = strong_form.problem.domain, strong_form.partition
        density = strong_form.density if is_standalone and domain.dimension == 2 else None
        sources = None
        if density and is_quasilinear(density, self.analysis.boundary_nodes):
            sources = StretchedSourceProposal(
                self.analysis, self.candidates_per_neuron, evaluate_jets=space.evaluate_jets
            )
            self.density_factor = sources.density_factor
        self._proposals = LocalProposals(self.analysis, self.candidates_per_neuron, sources)
        has_hyperplanes = is_standalone and strong_form.linear and partition is None
        has_hyperplanes &= self.analysis.is_gradable and domain.dimension > 1
        self._ridges = HyperplaneProposal(domain) if has_hyperplanes else None
        self._is_graded = False
        if strong_form.loads.subtracted:
            space.loads = (self._proposals.sources.build_load_network(),)
        self._family_indices = [space.add_proposal(proposal) for proposal in self._proposals.active]
        self._cross_point_centers = None
        if is_standalone and partition is not None:
            cross_points = CrossPoints(self.analysis)
            if 0 < 2 * len(cross_points.parameters) < max_neurons - space.neuron_count:
                space.add_neurons(partition.restrict_elements(cross_points.family), cross_points.parameters)
                self._cross_point_centers = cross_points.centers
            line_sources = self._proposals.line_sources
            if line_sources is not None:
                segments = BoxPotentials().build_parameters(line_sources)
                if 2 * len(segments) < max_neurons - space.neuron_count:
                    space.add_neurons(line_sources.elements, segments)
        if self.analysis.sectors or strong_form.junctions:
            # Only a whole batch of tiles has the balance of forces at every corner.
            self.min_tile_count = TILES_PER_BATCH

    def admit_families(self, indicator: ErrorIndicator) -> None:
        if self._ridges is not None:
            self._ridges.update_hyperplanes(indicator)
            if self._ridges.hyperplanes:
                self._space.add_proposal(self._ridges)

    def adapt_points(
        self, drawn: dict[int, np.ndarray], added_counts: np.ndarray, indicator: ErrorIndicator
    ) -> bool:
        analysis, estimator, space = self.analysis, self._estimator, self._space
        existing = [space.parameters[index] for index in self._family_indices]
        candidates = [drawn.get(index, space.parameters[index][:0]) for index in self._family_indices]
        broad_labels = detach_labels(space.families[0], space.parameters[0])[2]
        broad_counts = np.bincount(broad_labels, minlength=len(added_counts)) + np.maximum(1, added_counts)
        exterior_count = self._proposals.count_exterior(existing)
        self._favors_boundary |= exterior_count > self.min_exterior_fraction * space.neuron_count
        centers = self._proposals.locate(existing, candidates)
        if self._cross_point_centers is not None:
            centers = centers.join(self._cross_point_centers)
        sources, short_axes = self._proposals.sources, []
        if isinstance(sources, StretchedSourceProposal):
            weights = 1.0, 1 / self.candidates_per_neuron
            short_axes = [*map(sources.locate_short_axes, (existing[0], candidates[0]), weights)]
        system = analysis.build_system(
            centers,
            broad_counts,
            self.batch_tile_count,
            favors_boundary=self._favors_boundary,
            sampling_centers=short_axes,
        )
        system = dataclasses.replace(system, bounds_modulus=bool(short_axes))
        if self._ridges and self._ridges.hyperplanes:
            system = dataclasses.replace(
                system, rule=HyperplaneRule(system.rule, tuple(self._ridges.hyperplanes))
            )
        estimator.stream.resample(system, self.batch_tile_count)
        if analysis.problem.half_order and analysis.dimension > 1:
            boundary_nodes = system.rule.boundary(analysis.problem.domain, estimator.context.rng)
            self._proposals.set_boundary_nodes(boundary_nodes)
        if not self._is_graded:
            # Graded equations have other weights, so earlier residuals are no guide to later errors.
            estimator.restart(space.build_base_networks(), space.start_iterates, analysis.build_norm_rule())
            self._is_graded = True
        return True

    def build_norm_rule(self, point_count: int) -> Rule:
        return self.analysis.build_norm_rule(point_count)

    def build_initial_indicator(self) -> ErrorIndicator:
        return self.analysis.build_uniform_indicator()
