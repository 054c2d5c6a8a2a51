"""Enrichments for solutions that are short sums of ridge functions or radial functions."""

import math
from collections.abc import Sequence

import numpy as np

from fnm_jax.context.rounding_error import compute_residual_floor
from fnm_jax.context.stagnation import is_tolerance_unreachable
from fnm_jax.dictionaries.elements import Elements
from fnm_jax.dictionaries.radial import GaussianElements
from fnm_jax.dictionaries.ridges import Power, Tanh
from fnm_jax.discretization.collocation.enrichment import Enrichment
from fnm_jax.discretization.collocation.group_fit import GroupFit, GroupRegression
from fnm_jax.discretization.collocation.refinement import PeakClustering
from fnm_jax.enrichment.groups import GroupFamily
from fnm_jax.estimators.residual import ResidualErrorEstimator
from fnm_jax.strong_form.sampling import TILE_ROWS, count_equations

# Up to this dimension the greedy enrichment is quicker than any search for structure.
MAX_UNSTRUCTURED_DIMENSION = 3
# The guesses are tried from this dimension on.
MIN_GUESS_DIMENSION = 5
# Below this limit on the width, single neurons are searched instead of groups.
MIN_GROUPED_NEURONS = 128
# A structured fit has at most 32 groups and a constant, since its Jacobian grows with them.
MAX_STRUCTURED_NEURONS = 513


def build_structured_enrichments(
    estimator: ResidualErrorEstimator,
    max_neurons: int,
    families: Sequence[Elements],
    *,
    refine: bool | None,
    is_chosen: bool,
) -> list[Enrichment]:
    """Return the structured enrichments that suit the problem, in the order in which they are tried.

    Args:
        estimator: validates their fits.
        max_neurons: the largest width of a fit.
        families: the elements of the dictionary, with the local ones last.
        refine: the user's choice of whether neurons move, or None.
        is_chosen: whether the user chose the dictionary, so that no other family may be used.
    """
    domain, first = estimator.context.problem.domain, families[0]
    is_grouped = lambda elements: elements.manifold.is_multiscale and max_neurons >= MIN_GROUPED_NEURONS
    groups = [
        GroupFamily(e, is_grouped(e), isinstance(e, GaussianElements) and e is not first) for e in families
    ]
    enrichments = list[Enrichment]()
    if not is_chosen and domain.dimension >= MIN_GUESS_DIMENSION:
        enrichments.append(PolynomialGuess(estimator, max_neurons))
        enrichments.append(AdditiveGuess(estimator, max_neurons, groups[0]))
    if domain.dimension > MAX_UNSTRUCTURED_DIMENSION or not first.manifold.is_multiscale:
        enrichments.append(ProjectionPursuit(estimator, max_neurons, groups, moves=refine is not False))
    if refine and domain.dimension > MAX_UNSTRUCTURED_DIMENSION and first.manifold.is_multiscale:
        # Ridges that saturate gain more from moving than cosines do.
        elements = first if is_chosen else Tanh().build_elements(domain, 0, bounded=False)
        enrichments.append(VariableProjection(estimator, max_neurons, elements))
    return sorted(enrichments, key=lambda enrichment: not enrichment.runs_first)


class _StructuredEnrichment(Enrichment):
    """`equations_per_unknown` sets the number of training tiles."""

    equations_per_unknown = 3.0

    def _validate(self, regression: GroupRegression, fit: GroupFit) -> float:
        self.context.update_progress(fit.neuron_count)
        tiles = regression.tiles
        return self.estimator.validate(fit.networks, count_equations(tiles), len(tiles) // 2).residual_norm

    def _count_tiles(self, unknown_count: int) -> int:
        return 2 ** max(1, math.ceil(math.log2(self.equations_per_unknown * unknown_count / TILE_ROWS)))


class PolynomialGuess(_StructuredEnrichment):
    """One fit of a polynomial of low degree, as a sum of powers of ridges.

    Attributes:
        max_degree: the highest degree tried.
        cheap_neurons: the degree is the highest that needs at most this width, and at least 2.
        neurons_per_monomial: random ridges are oversampled by this factor, so that they span the degree.
    """

    max_degree = 4
    cheap_neurons = 400
    neurons_per_monomial = 1.2

    def __init__(self, estimator: ResidualErrorEstimator, max_neurons: int) -> None:
        super().__init__(estimator, max_neurons)
        dimension = self.context.problem.domain.dimension
        counts = {
            k: int(self.neurons_per_monomial * math.comb(dimension + k, k))
            for k in range(2, self.max_degree + 1)
        }
        self._degree = max((k for k, count in counts.items() if count <= self.cheap_neurons), default=2)
        self._count = counts[self._degree]
        self.runs_first = self._count <= self.cheap_neurons
        self.is_finished = self._count > max_neurons

    def step(self) -> None:
        elements = Power(self._degree).build_elements(self.context.problem.domain, 0, bounded=False)
        points = self.stream.draw_interior_points(self._count)
        features = elements.manifold.sample_features(self.context.rng, points, 1.0)
        family = GroupFamily(elements, is_grouped=False, is_local=False)
        regression = GroupRegression(self.estimator, [family], self._count_tiles(self._count))
        self._validate(regression, regression.fit((features[1:],), 0.0))
        self.is_finished = True


class AdditiveGuess(_StructuredEnrichment):
    """A sum of functions of one coordinate each, by a group of cosines along every axis.

    Attributes:
        bandwidths: those of the groups in successive steps.
        max_residual_fraction: a larger relative residual shows that the solution is not additive.
    """

    bandwidths = 1.0, 2.0, 4.0
    max_residual_fraction = 1e-2

    def __init__(self, estimator: ResidualErrorEstimator, max_neurons: int, family: GroupFamily) -> None:
        super().__init__(estimator, max_neurons)
        self._family, self._bandwidths = family, list(self.bandwidths)
        self._count = 1 + self.context.problem.domain.dimension * family.size
        self.is_finished = not family.is_grouped or self._count > min(max_neurons, MAX_STRUCTURED_NEURONS)

    def step(self) -> None:
        dimension = self.context.problem.domain.dimension
        regression = GroupRegression(self.estimator, [self._family], self._count_tiles(self._count))
        groups = self._bandwidths.pop(0) * np.sqrt(3 * dimension) * np.eye(dimension, dimension + 1)
        residual_norm = self._validate(regression, regression.fit((groups,), 0.0))
        self.is_finished = (
            not self._bandwidths
            or residual_norm > self.max_residual_fraction * self.estimator.initial_residual_norm
        )


class ProjectionPursuit(_StructuredEnrichment):
    """Groups that are found by multistart ascent, moved by variable projection, and pruned.

    Attributes:
        max_tiles: the largest number of training tiles.
        max_failures: it finishes after so many successive steps that gain less than `min_gain`.
        overfitting_ratio: a fit whose validation residual is this many times its training residual gets more
            equations, and no more neurons.
        max_moves: the largest number of Levenberg–Marquardt iterations in one step.
        stall_ratio: they end once one of them leaves this fraction of the residual.
        pruning_gain: a step that divides the residual by this much may have made earlier groups redundant.
        pruning_loss: pruning may multiply the residual by this much.
        exact_floor_factor: it finishes once the residual is within this factor of the rounding floor.
    """

    max_tiles = 16
    equations_per_unknown = 4.0
    max_failures = 3
    min_gain = 1.02
    overfitting_ratio = 8.0
    max_moves = 40
    stall_ratio = 0.9
    pruning_gain = 10.0
    pruning_loss = 1.5
    exact_floor_factor = 1e3

    def __init__(
        self,
        estimator: ResidualErrorEstimator,
        max_neurons: int,
        families: Sequence[GroupFamily],
        *,
        moves: bool,
    ) -> None:
        super().__init__(estimator, min(max_neurons, MAX_STRUCTURED_NEURONS))
        self._families = families
        self._max_moves = self.max_moves if moves else 0
        self._fit: GroupFit | None = None
        self._tile_count = 2
        self._failure_count = 0

    def step(self) -> None:
        estimator = self.estimator
        regression = GroupRegression(estimator, self._families, self._tile_count)
        if self._fit is None:
            start = self.context.start
            groups = regression.find_groups(start.network) if start else regression.no_groups
            fit = regression.fit(groups, estimator.best.residual_norm)
            self._residual_norm = estimator.measure(fit.networks)
        else:
            fit = regression.fit(self._fit.groups, self._fit.residual_norm)
        can_add_tiles = self._tile_count < self.max_tiles
        is_overfitted = can_add_tiles and self._residual_norm > self.overfitting_ratio * fit.residual_norm
        groups = fit.groups
        if not is_overfitted:
            groups = regression.select_groups(fit, self.max_neurons - fit.neuron_count)
            if sum(map(len, groups)) == sum(map(len, fit.groups)):
                self.is_finished = True
                return
        pairs = zip(groups, self._families, strict=True)
        unknown_count = sum(rows.size + len(rows) * family.size for rows, family in pairs)
        min_tiles = self._tile_count * (2 if self._failure_count or is_overfitted else 1)
        tile_count = min(max(self._count_tiles(unknown_count), min_tiles), self.max_tiles)
        if tile_count > self._tile_count:
            estimator.measure(fit.networks, 4)
            PeakClustering().resample(self.stream, estimator.get_indicator())
            self._tile_count = tile_count
            regression = GroupRegression(estimator, self._families, tile_count)
        trial = regression.move(regression.fit(groups, fit.residual_norm), self._max_moves, self.stall_ratio)
        if trial.residual_norm < fit.residual_norm / self.pruning_gain:
            trial = regression.prune(trial, self.pruning_loss * trial.residual_norm)
        residual_norm = self._validate(regression, trial)
        has_improved = self.min_gain * residual_norm < self._residual_norm
        self._failure_count = 0 if has_improved else self._failure_count + 1
        self._fit = (trial if residual_norm < self._residual_norm else fit)._replace(factorization=None)
        self._residual_norm = min(residual_norm, self._residual_norm)
        # The coefficients of a group cancel, so its residual ends well above rounding.
        floor = compute_residual_floor(estimator.initial_residual_norm)
        is_exact = self._residual_norm < self.exact_floor_factor * floor
        self.is_finished = self._failure_count >= self.max_failures or is_exact


class VariableProjection(_StructuredEnrichment):
    """Moves every neuron. It needs a fraction of the greedy enrichment's width, and many times its time.

    Attributes:
        max_unknowns: the largest number of parameters and coefficients.
        initial_neurons: the first width. Each step multiplies it by √2.
        max_moves, stall_ratio: as in `ProjectionPursuit`.
    """

    max_unknowns = 2400
    initial_neurons = 16
    max_moves = 30
    stall_ratio = 0.985

    def __init__(self, estimator: ResidualErrorEstimator, max_neurons: int, elements: Elements) -> None:
        self._family = GroupFamily(elements, False, False)
        self._neurons = np.zeros((0, len(elements.manifold.get_step_scales(1))))
        super().__init__(estimator, min(max_neurons, self.max_unknowns // (self._neurons.shape[1] + 1)))
        self.runs_first = True
        self._neuron_counts = [1]
        self._residual_norms = [estimator.initial_residual_norm]

    def step(self) -> None:
        grown_count = round(math.sqrt(2) * self._neuron_counts[-1])
        count = min(self.max_neurons, max(self.initial_neurons, grown_count))
        points = self.stream.draw_interior_points(count - len(self._neurons))
        # The first feature is the constant, which every fit has already.
        added = self._family.elements.manifold.sample_features(self.context.rng, points, 0.5)[1:]
        tile_count = self._count_tiles((self._neurons.shape[1] + 1) * count)
        regression = GroupRegression(self.estimator, [self._family], tile_count)
        fit = regression.fit((np.vstack([self._neurons, added]),), self._residual_norms[-1])
        fit = regression.move(fit, self.max_moves, self.stall_ratio)
        (self._neurons,) = fit.groups
        self._neuron_counts.append(count)
        self._residual_norms.append(self._validate(regression, fit))
        history = self._neuron_counts, self._residual_norms, self.estimator.target_residual_norm
        self.is_finished = count >= self.max_neurons or (
            count >= 4 * self.initial_neurons and is_tolerance_unreachable(*history, self.max_neurons)
        )
