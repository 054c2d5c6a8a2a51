"""The outer iteration that grows one collocation basis against a block of residuals."""

import abc
import dataclasses
import logging
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fnm_jax.context.criteria import DEFAULT_RTOL
from fnm_jax.context.rounding_error import compute_rounding_floor
from fnm_jax.discretization.collocation.discretization import CollocationDiscretization
from fnm_jax.discretization.collocation.greedy import GreedyEnrichment
from fnm_jax.discretization.collocation.reduced_basis import OrthonormalBasis, build_orthonormal_basis
from fnm_jax.discretization.interface import Discretization
from fnm_jax.estimators.report import MAX_RELATIVE_ERROR, ErrorReport
from fnm_jax.estimators.residual import StabilityEstimate
from fnm_jax.forms.equations import Equations, Tile, get_targets
from fnm_jax.networks.block import NetworkBlock
from fnm_jax.runtime.compiled import get_machine_epsilon, get_working_dtype
from fnm_jax.solution.records import HistoryEntry
from fnm_jax.strong_form.sampling import ErrorIndicator, build_indicator, count_equations

log = logging.getLogger(__name__)


@dataclasses.dataclass(eq=False)
class BlockIterate:
    """The solution on one basis. Its outputs are eigenvalues, or the states at some times.

    Attributes:
        neurons: the neurons of the basis.
        residual_norm, training_norm: the largest relative residual, on validation and on training points.
        indicator: locates the validation residuals.
        scales: what the error of each output is relative to, of shape (outputs,).
        sensitivities: about the error of each output per `residual_norm`, where nothing better is known.
        extra_errors: the error of each output that does not fall with the residual, as from rounding.
        is_complete: false while an output may be missing, so that no tolerance counts as met.
        errors: the estimated absolute error of each output.
    """

    neurons: NetworkBlock
    residual_norm: float
    training_norm: float
    indicator: ErrorIndicator
    scales: np.ndarray
    sensitivities: np.ndarray
    extra_errors: np.ndarray
    is_complete: bool
    errors: np.ndarray = dataclasses.field(init=False)

    @property
    def relative_errors(self) -> np.ndarray:
        return np.minimum(self.errors / self.scales, MAX_RELATIVE_ERROR)


class BlockState(NamedTuple):
    """The enrichment is updated in place. `is_provisional` asks for a further step to measure the error."""

    greedy: GreedyEnrichment
    report: ErrorReport | None = None
    is_provisional: bool = False


@dataclasses.dataclass
class BlockDiscretization[Iterate: BlockIterate](Discretization[BlockState]):
    """Each step extends the basis against the last residuals, and solves a reduced problem on it.

    Errors are estimated as in `ResidualErrorEstimator`: by extrapolation from the differences of iterates,
    and more sharply by the distance from a later iterate.

    Attributes:
        collocation: the discretization of a shifted source problem, which proposes and selects the neurons.
        min_neurons: the reduced problem is solved from this width on.
        cheap_neurons: below this width, a further step is taken only to measure the error, unless the
            residual is below `cheap_floor_factor` machine epsilons.
        extrapolation_weight: the distance from a later iterate may be small by coincidence. So this
            fraction of that iterate's extrapolated error, which is pessimistic, is added to it.
        target_count: the block is compressed or padded to so many residuals, so that kernels compile once.
        noise_factor: the Tikhonov parameter of a neuron, in machine epsilons times the norm of its row. It
            keeps rounding noise from acting as a mode of the reduced operator.
        max_failures: the solve has stagnated after so many successive steps that do not lower a resolved
            residual by the factor `min_gain`.
        iterates: those of all steps so far.
        selected: the iterate to return.
    """

    formulation = CollocationDiscretization.formulation

    collocation: CollocationDiscretization
    _: dataclasses.KW_ONLY
    min_neurons: int = 1
    cheap_neurons: int = 768
    cheap_floor_factor: float = 1e7
    extrapolation_weight: float = 0.2
    target_count: int = 16
    noise_factor: float = 32.0
    max_failures: int = 3
    min_gain: float = 1.2
    formula: StabilityEstimate = StabilityEstimate()
    iterates: list[Iterate] = dataclasses.field(default_factory=list)
    selected: Iterate | None = None

    def __post_init__(self) -> None:
        self.context = self.collocation.context
        self.covered_features = self.collocation.covered_features
        self.domain = self.context.problem.domain

    @abc.abstractmethod
    def solve_reduced(self, greedy: GreedyEnrichment, basis: OrthonormalBasis) -> Iterate:
        """Solve on `basis`, and measure the residual of the result."""

    @abc.abstractmethod
    def compute_targets(self, greedy: GreedyEnrichment, tiles: list[Tile]) -> np.ndarray:
        """Return the last iterate's relative residuals on `tiles`, or right-hand sides that leave them."""

    @abc.abstractmethod
    def measure_distances(self, iterate: Iterate, other: Iterate) -> np.ndarray:
        """Return the distance between two iterates in each output."""

    def confirm(self, iterate: Iterate) -> Iterate:
        """Return the latest iterate with its `extra_errors` measured, if it seems to meet the tolerance."""
        return iterate

    def bound_reference_errors(self, reference: Iterate) -> np.ndarray:
        """Return the errors to assume in an iterate that measures an earlier one."""
        return self.extrapolation_weight * reference.errors

    def extrapolate_errors(self, iterate: Iterate, order: float = 1.0) -> np.ndarray:
        """Return the errors of `iterate`, if they fall as the residual to the power `order`."""
        comparisons = self.select_comparisons(iterate)
        if not comparisons:
            return iterate.sensitivities * iterate.residual_norm
        norms = np.array([other.residual_norm for other in comparisons])
        distances = np.array([self.measure_distances(iterate, other) for other in comparisons]).T
        distances *= (iterate.residual_norm / norms) ** (order - 1)
        return np.array(
            [self.formula.estimate_error(iterate.residual_norm, norms, d, 0.0) for d in distances]
        )

    def init(self) -> BlockState:
        return BlockState(self.collocation.init().greedy)

    def step(self, state: BlockState) -> BlockState:
        greedy = state.greedy
        basis = self._extend_basis(greedy)
        neuron_count = len(basis.factor)
        greedy.estimator.initial_residual_norm = 1.0  # since the residuals are relative
        if neuron_count < self.min_neurons and not greedy.is_finished:
            greedy.record_block(greedy.estimator.get_indicator(), 1.0, 1.0, 0.0)
            return state
        iterate = self._estimate_errors(self.solve_reduced(greedy, basis))
        if self._compute_tolerance_ratio(iterate) <= 1:
            iterate = self._estimate_errors(self.confirm(iterate))
        ratio = self._compute_tolerance_ratio(iterate)
        norms = iterate.residual_norm, iterate.training_norm
        log.debug("%d neurons: residual %.1e (%.1e), error %.1e tolerances", neuron_count, *norms, ratio)
        self.iterates.append(iterate)
        self._revise_selected_errors(iterate)
        measured = self._find_measured_iterate(iterate)
        self.selected = measured or self._select_most_accurate()
        is_met = self._compute_tolerance_ratio(self.selected) <= 1
        has_target = 0 < ratio < math.inf and self.context.criteria.has_tolerance
        # Beyond the tolerance, the next iterate must still be clearly better to measure this one.
        target_norm = iterate.residual_norm / max(ratio, 2 * self.formula.min_residual_ratio) * has_target
        greedy.record_block(iterate.indicator, *norms, np.nan_to_num(target_norm))
        greedy.check_stagnation()
        report = self._build_report(self.selected, count_equations(basis.tiles))
        if greedy.is_finished or self.has_stalled(greedy):
            is_capped = neuron_count >= self.collocation.max_neurons
            return BlockState(greedy, report._replace(is_final=True, stagnated=not is_capped))
        is_cheap = (
            neuron_count < self.cheap_neurons
            and iterate.residual_norm > self.cheap_floor_factor * get_machine_epsilon()
            and not state.is_provisional
            and iterate.errors.max() > 2 * iterate.extra_errors.max()
        )
        return BlockState(greedy, report, bool(is_met and is_cheap and measured is None))

    def get_report(self, state: BlockState) -> ErrorReport | None:
        return None if state.is_provisional else state.report

    def finalize(self, state: BlockState) -> ErrorReport | None:
        return state.report

    def has_stalled(self, greedy: GreedyEnrichment) -> bool:
        """Return whether the last steps have not lowered a residual that shows the solution resolved."""
        norms = [iterate.residual_norm for iterate in self.iterates]
        earlier = min(norms[: -self.max_failures], default=math.inf)
        has_gained = self.min_gain * min(norms[-self.max_failures :]) < earlier
        return earlier < greedy.unresolved_fraction and not has_gained

    def compute_tolerances(self, scales: np.ndarray) -> np.ndarray:
        """Return the error allowed in outputs of these `scales`. Without a tolerance it is the default."""
        criteria = self.context.criteria
        return criteria.atol + (criteria.rtol if criteria.has_tolerance else DEFAULT_RTOL) * scales

    def select_comparisons(self, iterate: Iterate) -> list[Iterate]:
        """Return the few iterates with a clearly larger residual, the most accurate first."""
        others = sorted(self.iterates, key=lambda other: other.residual_norm)
        norms = np.array([other.residual_norm for other in others])
        return [
            others[i] for i in np.flatnonzero(self.formula.select_comparisons(iterate.residual_norm, norms))
        ]

    def build_indicator(self, equations: Tile, residuals: np.ndarray) -> ErrorIndicator:
        """Locate `residuals`, of shape (functions, equations)."""
        return build_indicator([equations], np.linalg.norm(residuals, axis=0), self.context.problem)

    def _extend_basis(self, greedy: GreedyEnrichment) -> OrthonormalBasis:
        def build_targets(tiles: list[Tile]) -> np.ndarray:
            targets = self.compute_targets(greedy, tiles) if self.iterates else build_pilot_target(tiles)
            return _resize_block(np.nan_to_num(targets, posinf=0, neginf=0), self.target_count)

        fit = greedy.extend(build_targets)
        networks = greedy.space.build_networks(greedy.space.coefficients)
        neurons = NetworkBlock(networks, check_deadline=self.context.monitor.check_deadline)
        return build_orthonormal_basis(fit, neurons, self.noise_factor)

    def _estimate_errors(self, iterate: Iterate) -> Iterate:
        errors = self.extrapolate_errors(iterate)
        iterate.errors = np.nan_to_num(np.hypot(errors, iterate.extra_errors), nan=np.inf, posinf=np.inf)
        if not iterate.is_complete:
            iterate.errors = np.maximum(
                iterate.errors, np.maximum(iterate.scales, 2 * self.compute_tolerances(iterate.scales))
            )
        return iterate

    def _revise_selected_errors(self, reference: Iterate) -> None:
        """Raise the extrapolated errors of the selected iterate where a later one contradicts them."""
        selected = self.selected
        if (
            selected is not None
            and reference.is_complete
            and reference.residual_norm < selected.residual_norm
        ):
            distances = self.formula.safety_factor * self.measure_distances(reference, selected)
            selected.errors = np.fmax(selected.errors, distances)

    def _find_measured_iterate(self, reference: Iterate) -> Iterate | None:
        """Return the last clearly worse iterate, if its distance from `reference` is within the tolerance."""
        for earlier in self.select_comparisons(reference)[:1]:
            distances = self.formula.safety_factor * self.measure_distances(reference, earlier)
            distances /= 1 - reference.residual_norm / earlier.residual_norm
            errors = np.hypot(
                distances, np.maximum(reference.extra_errors, self.bound_reference_errors(reference))
            )
            if (
                reference.is_complete
                and self.context.criteria.has_tolerance
                and (errors <= self.compute_tolerances(earlier.scales)).all()
            ):
                earlier.errors = errors
                return earlier
        return None

    def _select_most_accurate(self) -> Iterate:
        return min(
            self.iterates[::-1], key=lambda each: (not each.is_complete, self._compute_tolerance_ratio(each))
        )

    def _compute_tolerance_ratio(self, iterate: Iterate) -> float:
        return float((iterate.errors / self.compute_tolerances(iterate.scales)).max())

    def _build_report(self, iterate: Iterate, point_count: int) -> ErrorReport:
        """Return the report on `iterate`, with its errors scaled to those of a solution of unit norm."""
        entry = HistoryEntry(iterate.neurons.networks[0], math.nan, float(iterate.relative_errors.max()))
        ratio = min(self._compute_tolerance_ratio(iterate), np.finfo(np.float32).max)
        errors = ratio * self.compute_tolerances(np.ones(1))
        report = ErrorReport([entry], errors, 0, 1.0, compute_rounding_floor(1.0), 0.0, False)
        return report._replace(point_count=point_count)


def build_pilot_target(tiles: list[Tile]) -> np.ndarray:
    """Return the right-hand side of the shifted source problem with unit norm, of shape (1, equations)."""
    target = np.concatenate([part for tile in tiles for part in get_targets(tile)], dtype=float)[None]
    return target * math.sqrt(len(tiles)) / (np.linalg.norm(target) or 1)


def _resize_block(targets: np.ndarray, count: int) -> np.ndarray:
    """Return `count` rows: `targets` padded with zeros, or sums of them with random signs."""
    padded = np.pad(targets, [(0, -len(targets) % count), (0, 0)])
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (len(padded), 1))
    return (signs * padded).reshape(-1, count, targets.shape[1]).sum(axis=0).astype(get_working_dtype())


def embed_interior_rows(tiles: list[Tile], compute_rows: Callable[[Equations], np.ndarray]) -> np.ndarray:
    """Return `compute_rows` of each tile's interior equations, with zeros at all other equations."""
    pad_rows = lambda tile: [(0, 0), (0, count_equations([tile[1:]]))]
    return np.hstack([np.pad(compute_rows(tile[0]), pad_rows(tile)) for tile in tiles])
