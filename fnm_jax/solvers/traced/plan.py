"""The neurons and points of a traced solve, which are chosen from the concrete part of the problem."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fnm_jax.context.methods import OrthogonalGreedy
from fnm_jax.context.solve_context import MIN_JUMP_ROUGHNESS
from fnm_jax.dictionaries.elements import Elements
from fnm_jax.dictionaries.ridges import Fourier, Sigmoid, Tanh
from fnm_jax.domains.ball import Ball
from fnm_jax.domains.box import Box
from fnm_jax.enrichment.proposals import attach_labels, build_cosine_proposal
from fnm_jax.enrichment.pursuit import GreedySearch
from fnm_jax.networks.chunked import NeuronSet
from fnm_jax.problems.boundary_layers import has_boundary_layers
from fnm_jax.problems.elliptic import Elliptic
from fnm_jax.quadrature.automatic import AutomaticRule
from fnm_jax.quadrature.graded import MAX_SUBDIVISION_DIMENSION
from fnm_jax.quadrature.rule import Nodes, Rule, concatenate_nodes
from fnm_jax.runtime.compiled import get_machine_epsilon, get_working_dtype
from fnm_jax.solvers.options import SolveOptions
from fnm_jax.solvers.systems import validate_system_options
from fnm_jax.solvers.traced import limits
from fnm_jax.solvers.traced.partitioning import PartitionedProblem
from fnm_jax.solvers.traced.stability import StabilityProbes, may_be_singular
from fnm_jax.solvers.traced.systems import needs_stability_probes
from fnm_jax.solvers.traced.trial_spaces import PackedTrialSpaces
from fnm_jax.strong_form.sampling import TILE_ROWS, build_clustered_rule
from fnm_jax.strong_form.system import CollocationSystem


@dataclasses.dataclass(frozen=True)
class PlanSettings:
    """The tuning values of `TracedPlan`. A uniform stage has one family; a graded one has singular elements.

    Attributes:
        width_ranges: for d = 1, 2, 3 and above, the first and the default last width of a uniform stage.
        bandwidth_ranges: the bandwidth of random features at those widths, per d-th root of the width.
        min_float32_bandwidth: its lower bound in float32, in which low frequencies are nearly dependent.
        sigmoidal_bandwidth_factor: a sigmoidal neuron has poles at a distance of 1 / bandwidth, so that its
            error falls only if the bandwidth grows more slowly: as this times the root of the cosines'.
        max_uniform_levels: the number of levels of a uniform stage. Each level is compiled separately.
        max_uniform_width_in_rectangle: above this width, the corners of a rectangle get singular elements.
        max_greedy_width: the default last width for greedily selected neurons.
        max_graded_width: the default last width of the graded stages.
        min_graded_growth: the least ratio of the widths of successive graded stages.
        last_graded_margin: a graded stage within this factor of the maximum width is the last.
        equations_per_neuron: for random features in a uniform stage.
        graded_equations_per_neuron: the same in a graded stage.
        greedy_equations_per_neuron: the same for greedily selected neurons.
        min_equations: the least number of equations of a uniform level. A graded one has twice as many.
        validation_tile_count: the number of validation tiles.
        nonsmooth_tile_count: the same for data that may be discontinuous, and so may have a small support.
        norm_point_count: the size of the error norm's rule. A graded rule is twice as large.
        mean_rule: integrates the mean of a solution that is only defined up to a constant.
        levels_without_tolerance: without a tolerance, narrower levels only serve the estimate, so only
            the last so many are kept.
    """

    width_ranges: tuple[tuple[int, int], ...] = (16, 256), (64, 1024), (128, 2048), (128, 2048)
    bandwidth_ranges: tuple[tuple[float, float], ...] = (0.3, 0.5), (0.12, 0.36), (0.16, 0.4), (0.2, 0.42)
    min_float32_bandwidth: float = 0.25
    sigmoidal_bandwidth_factor: float = 0.8
    max_uniform_levels: int = 4
    max_uniform_width_in_rectangle: int = 128
    max_greedy_width: int = 256
    max_graded_width: int = 2048
    min_graded_growth: float = 1.55
    last_graded_margin: float = 1.4
    equations_per_neuron: float = 3.0
    graded_equations_per_neuron: float = 4.0
    greedy_equations_per_neuron: float = 16.0
    min_equations: int = 128
    validation_tile_count: int = 4
    nonsmooth_tile_count: int = 16
    norm_point_count: int = 2**10
    mean_rule: Rule = AutomaticRule(2**12, nodes=16)
    levels_without_tolerance: int = 3


class PlannedLevel(NamedTuple):
    """The trial space of one fit.

    Attributes:
        neurons: one set for each family. With a `search`, they are placeholders.
        equation_count: how many of its stage's equations it needs. Infinity means all.
        search: the candidates, if the neurons are selected greedily.
    """

    neurons: tuple[NeuronSet, ...]
    equation_count: float
    search: GreedySearch | None = None


class PlannedStage(NamedTuple):
    """The levels that are fitted on one set of collocation points.

    Attributes:
        system: samples the training equations.
        equation_count: about how many there are.
        levels: in order of increasing width.
        restarts_comparison: whether the earlier fits have far more error per residual.
    """

    system: CollocationSystem
    equation_count: int
    levels: list[PlannedLevel]
    restarts_comparison: bool = False


def get_max_roughness(options: SolveOptions) -> float:
    """Return the roughness above which a traced diffusion is invalid."""
    return max(options.criteria.rtol, MIN_JUMP_ROUGHNESS, 1e3 * get_machine_epsilon())


class TracedPlan:
    """Everything in a traced solve that does not depend on traced values.

    Attributes:
        seed: that of the collocation points.
        domain: the reference domain.
        analysis: the strong form of the placeholder problem.
        max_roughness: a traced diffusion that is rougher than this is invalid.
        load_neurons: the fundamental solutions of the point loads, if there are any.
        coefficient_per_strength: their coefficient for a load of unit strength and a unit diffusion.
        norm_nodes: the rule of the error norm.
        validation_system: samples the validation equations.
        stages: in order of increasing width.
        spaces: the neurons of all their levels.
        mean_nodes: a training and a validation rule for the mean, if the operator may have a null space.
        probes: the sources that estimate the stability constant, if the operator may be singular.
    """

    settings = PlanSettings()

    def __init__(
        self, partitioned: PartitionedProblem, options: SolveOptions, rng: np.random.Generator
    ) -> None:
        limits.validate_traced_options(options)
        settings, problem = self.settings, partitioned.placeholder_problem
        self._partitioned = partitioned
        self._problem = problem
        self._options = options
        self._rng = rng
        self.seed = int(rng.integers(2**63))
        self.domain = problem.domain
        self.max_roughness = get_max_roughness(options)
        self.analysis = limits.analyze_placeholder(partitioned, options.criteria.rtol, rng)
        self.partition, structure = self.analysis.partition, self.analysis.structure
        if structure:
            validate_system_options(options)
        self.load_neurons: NeuronSet | None = None
        self.coefficient_per_strength = 1.0
        range_index = min(self.domain.dimension, len(settings.width_ranges)) - 1
        self._width_range = settings.width_ranges[range_index]
        self._component_count = problem.component_count
        self._bandwidth_range = settings.bandwidth_ranges[range_index]
        is_nonsmooth = bool(partitioned.branching_fields - {"where"}) or problem.has_branches()
        tile_count = settings.nonsmooth_tile_count if is_nonsmooth else settings.validation_tile_count
        self._validation_tile_count = tile_count
        self.norm_nodes = AutomaticRule(settings.norm_point_count, nodes=3).interior(self.domain, rng)
        self.validation_system = CollocationSystem(self.analysis, build_clustered_rule(problem, tile_count))
        self.stages = list(self._build_stages())
        if not options.criteria.has_tolerance:
            self._keep_last_levels(settings.levels_without_tolerance)
        self.spaces = PackedTrialSpaces.pack(
            [level.neurons for stage in self.stages for level in stage.levels]
        )
        self.mean_nodes = list[Nodes]()
        if structure.null_modes if structure else limits.may_have_null_space(partitioned, rng):
            subdomains = self.partition.subdomains if self.partition else [self.domain]
            self.mean_nodes = [
                concatenate_nodes(settings.mean_rule.interior(subdomain, rng) for subdomain in subdomains)
                for _ in range(2)
            ]
        self.probes = None
        if may_be_singular(partitioned.traced_problem) or needs_stability_probes(self.analysis):
            has_advection = isinstance(problem, Elliptic) and problem.advection is not None
            self.probes = StabilityProbes.draw(
                self.domain, rng, has_advection=has_advection, component_count=self._component_count
            )

    def _build_stages(self) -> Iterator[PlannedStage]:
        problem, options, settings = self._problem, self._options, self.settings
        d = self.domain.dimension
        max_width = options.criteria.neurons
        needs_grading = self.analysis.has_interfaces or bool(problem.point_loads)
        is_user_defined = options.dictionary is not None or options.quadrature is not None
        if is_user_defined and needs_grading:
            raise ValueError(
                f"`dictionary` and `quadrature` must be None {limits.WHEN_TRACED}, if the problem has "
                "several materials or a PointLoad."
            )
        has_traced_geometry = self._partitioned.traced_domain or "where" in self._partitioned.traced
        can_grade = (
            problem.half_order > 0
            and d <= MAX_SUBDIVISION_DIMENSION
            and not (is_user_defined or has_traced_geometry)
        )
        is_rectangle = d == 2 and isinstance(self.domain, Box)
        uniform_width = settings.max_uniform_width_in_rectangle * self._component_count
        if needs_grading or (
            can_grade and (not isinstance(self.domain, Box | Ball) or has_boundary_layers(problem))
        ):
            interval_width = (
                self._width_range[1] * len(self.partition or [self.domain]) * self._component_count
            )
            default_width = settings.max_graded_width if d > 1 else interval_width
            yield from self._build_graded_stages(0, max_width or default_width)
        elif can_grade and is_rectangle and (max_width or self._width_range[1]) > 2 * uniform_width:
            uniform_stage = self._build_uniform_stage(uniform_width)
            cosines = uniform_stage.levels[0].neurons[0].elements
            max_width = max_width or settings.max_graded_width
            first, *others = self._build_graded_stages(uniform_width, max_width, cosines)
            yield from (uniform_stage, first._replace(restarts_comparison=True), *others)
        else:
            yield self._build_uniform_stage(max_width)

    def _build_uniform_stage(self, max_width: int | None) -> PlannedStage:
        options = self._options
        elements = limits.build_traced_elements(self._partitioned, options.dictionary or Fourier())
        is_greedy = not elements.manifold.is_multiscale
        if self.partition:  # the widths below are those of each component
            self._restricted_elements = self.partition.restrict_elements(elements)
            default_width = min(self.settings.max_graded_width, self._width_range[1] * self._component_count)
            max_width = max(1, (max_width or default_width) // self._component_count)
        max_width = max_width or (self.settings.max_greedy_width if is_greedy else self._width_range[1])
        build_level = self._build_greedy_level if is_greedy else self._build_random_feature_level
        levels = [build_level(elements, width) for width in self._list_widths(max_width)]
        if options.quadrature:
            levels = [level._replace(equation_count=math.inf) for level in levels]
            return PlannedStage(CollocationSystem(self.analysis, options.quadrature), TILE_ROWS, levels)
        tile_count = math.ceil(levels[-1].equation_count / TILE_ROWS)
        system = CollocationSystem(self.analysis, build_clustered_rule(self._problem, tile_count))
        return PlannedStage(system, tile_count * TILE_ROWS, levels)

    def _list_widths(self, max_width: int) -> list[int]:
        """Return the widths of a uniform stage. Their ratios grow, since wide levels are rarely needed."""
        first = min(self._width_range[0], math.ceil(max_width / 2))
        count = min(self.settings.max_uniform_levels, 1 + round(math.log2(max_width / first)))
        exponents = np.linspace(0, 1, count)
        return sorted({round(first * (max_width / first) ** (exponent**1.25)) for exponent in exponents})

    def _draw_points(self, count: int) -> np.ndarray:
        return self._rng.choice(self.norm_nodes.points, count)

    def _build_greedy_level(self, elements: Elements, width: int) -> PlannedLevel:
        method, manifold, settings = self._options.method, elements.manifold, self.settings
        by_energy = not isinstance(method, OrthogonalGreedy) or method.by_energy
        search = GreedySearch.build_random(manifold, self._rng, self._draw_points, width, by_energy=by_energy)
        placeholders = manifold.sample_parameters(self._rng, self._draw_points(width), 1)
        equation_count = max(settings.min_equations, settings.greedy_equations_per_neuron * width)
        return PlannedLevel((NeuronSet(elements, placeholders),), equation_count, search)

    def _build_random_feature_level(self, elements: Elements, width: int) -> PlannedLevel:
        settings = self.settings
        bandwidth = float(np.interp(np.log(width), np.log(self._width_range), self._bandwidth_range))
        if get_working_dtype() == np.float32:
            bandwidth = max(bandwidth, settings.min_float32_bandwidth)
        bandwidth *= max(width, self._width_range[0]) ** (1 / self.domain.dimension)
        if isinstance(self._options.dictionary, Tanh | Sigmoid):
            bandwidth = settings.sigmoidal_bandwidth_factor * math.sqrt(bandwidth)
        parameters = elements.manifold.sample_features(self._rng, self._draw_points(width), bandwidth)
        if self.partition:
            elements, width = self._restricted_elements, width * self._component_count
            parameters = np.repeat(parameters, self._component_count, axis=0)
            parameters = attach_labels(elements, parameters, np.zeros(width))
        equation_count = max(settings.min_equations, settings.equations_per_neuron * width)
        return PlannedLevel((NeuronSet(elements, parameters),), equation_count)

    def _build_graded_stages(
        self, previous_width: int, max_width: int, cosines: Elements | None = None
    ) -> Iterator[PlannedStage]:
        """Yield stages of one level each, and grade the validation and norm rules to match.

        Args:
            previous_width: that of the preceding uniform stage, or 0.
            max_width: the largest width.
            cosines: the elements of that stage, which these stages then share.
        """
        # These import scipy.spatial, which is slow to load.
        from fnm_jax.enrichment.singular.analysis import SingularityAnalysis
        from fnm_jax.enrichment.singular.layout import GeometricLayout

        settings = self.settings
        singularities = SingularityAnalysis(self.analysis, "L2")
        proposal = build_cosine_proposal(
            self.analysis, singularities.point_clouds, follows_principal_axes=True
        )
        cosine_count = max(
            int(np.clip(7**singularities.dimension, 12, 128)), 2 * previous_width // self._component_count
        )
        cosine_counts = np.full(len(singularities.subdomains), cosine_count)
        layout = GeometricLayout(singularities, proposal, cosine_counts, self._rng)
        norm_rule = singularities.build_norm_rule(2 * settings.norm_point_count)
        self.norm_nodes = norm_rule.interior(self.domain, self._rng)
        if self.analysis.loads.subtracted:
            load_network = layout.proposals.sources.build_load_network()
            self.load_neurons = NeuronSet(load_network.elements, load_network.parameters)
            self.coefficient_per_strength = layout.proposals.sources.unit_strength
        families = [cosines or proposal.elements, *layout.families[1:]]
        while True:
            width = layout.neuron_count
            is_last = width * settings.last_graded_margin > max_width
            if width > settings.min_graded_growth * previous_width or is_last:
                previous_width = width
                pairs = zip(families, layout.build_parameters(max_width), strict=True)
                neurons = tuple(NeuronSet(*pair) for pair in pairs if len(pair[1]))
                equation_count = max(
                    2 * settings.min_equations, settings.graded_equations_per_neuron * min(max_width, width)
                )
                tile_count = math.ceil(equation_count / TILE_ROWS)
                if singularities.sectors or self.analysis.junctions:
                    # A subset of the equations would omit the force balances of some corners.
                    equation_count = math.inf
                centers = layout.locate_neurons()
                self.validation_system = singularities.build_system(
                    centers, layout.cosine_counts, self._validation_tile_count
                )
                system = singularities.build_system(centers, layout.cosine_counts, tile_count)
                yield PlannedStage(system, tile_count * TILE_ROWS, [PlannedLevel(neurons, equation_count)])
            if is_last:
                return
            layout.refine()

    def _keep_last_levels(self, count: int) -> None:
        kept_stages = list[PlannedStage]()
        for stage in reversed(self.stages):
            remaining_count = count - sum(len(kept.levels) for kept in kept_stages)
            if remaining_count:
                kept_stages.insert(0, stage._replace(levels=stage.levels[-remaining_count:]))
        self.stages = kept_stages
