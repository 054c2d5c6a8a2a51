"""The method of lines, on a basis that grows against the residuals of a whole trajectory."""

import copy
import dataclasses
import logging
import math

import numpy as np

from fnm_jax.context.rounding_error import compute_cancellation_error
from fnm_jax.discretization.collocation.block import BlockDiscretization, BlockIterate, BlockState
from fnm_jax.discretization.collocation.greedy import GreedyEnrichment
from fnm_jax.discretization.collocation.reduced_basis import OrthonormalBasis
from fnm_jax.discretization.transient.controller import Integration, StepController
from fnm_jax.discretization.transient.events import EventSearch
from fnm_jax.discretization.transient.moments import ResidualMoments
from fnm_jax.discretization.transient.radau import NewtonTolerance, RadauStepper, Step
from fnm_jax.discretization.transient.semidiscrete import Evolution, SemidiscreteSystem
from fnm_jax.forms.equations import Tile
from fnm_jax.networks.block import DerivativeTables
from fnm_jax.runtime.compiled import get_machine_epsilon
from fnm_jax.strong_form.analysis import StrongFormAnalysis
from fnm_jax.strong_form.sampling import TILE_ROWS, TILES_PER_BATCH, count_equations
from fnm_jax.strong_form.tabulation import FixedRule

log = logging.getLogger(__name__)


@dataclasses.dataclass(eq=False)
class TransientIterate(BlockIterate):
    """One pass through time. Its outputs are the states at `times[1:]`.

    Attributes:
        basis: that of the coordinates in `integration`.
        stepper: took the steps. It is dropped with its tables once the iterate can no longer be returned.
        integration: the steps.
        coefficients: those of the neurons at each of `times`. After a failure the last state is repeated.
        time_rtol: the tolerance that the steps were chosen for.
        initial_error: the relative error of the first row of `coefficients`.
    """

    basis: OrthonormalBasis
    stepper: RadauStepper | None
    integration: Integration
    coefficients: np.ndarray
    time_rtol: float
    initial_error: float

    @property
    def step_length(self) -> float:
        """The length of the step that contains a typical time."""
        lengths = np.array([step.length for step in self.integration.steps])
        return float(np.exp(np.log(lengths) @ lengths / lengths.sum()))

    @property
    def end_time(self) -> float:
        """The time that the integration has reached."""
        last = self.integration.steps[-1]
        return last.start + last.length


@dataclasses.dataclass
class TransientDiscretization(BlockDiscretization[TransientIterate]):
    """Each step integrates over all of time, about as accurately as its basis resolves space.

    Attributes:
        evolution: the problem.
        base_shift: that of the source problem which selects the neurons.
        time_fraction: the steps aim at this fraction of the tolerance, or of a larger error in space.
        residual_per_error: for that purpose, the relative residual is taken as this many times the error.
        expected_gain: a step is expected to divide the residual by this much.
        initial_time_rtol: the tolerance of the steps on the first basis.
        max_time_fraction: the steps are refined, at most `max_refinements` times, while their measured error
            exceeds this fraction of the tolerance.
        shift_factors: at first and at second order in time, the shift of the test functions is this over the
            last pass's typical step, to that order. Waves need more, to damp their spurious modes.
        zero_fraction: a state is constant if its centered norm is below this fraction of the largest norm,
            and below rtol. Its error is then relative to the largest centered norm.
        max_sensitivity: the relative error per relative residual, if none can be sampled.
        max_penalty: a nonlinear problem factorizes in most steps, so it drops the directions of the basis in
            which regularization has more than this fraction of the squared norm.
        max_model_residual: a pass with a smaller residual starts Newton's method in the next one.
    """

    evolution: Evolution
    base_shift: float
    controller: StepController = StepController()
    event_search: EventSearch = EventSearch()
    moments: ResidualMoments = ResidualMoments()
    time_fraction: float = 0.1
    residual_per_error: float = 30.0
    expected_gain: float = 10.0
    initial_time_rtol: float = 1e-3
    max_time_fraction: float = 0.3
    max_refinements: int = 6
    shift_factors: tuple[float, float] = (2.0, 40.0)
    zero_fraction: float = 1e-8
    max_sensitivity: float = 10.0
    max_penalty: float = 0.99
    max_model_residual: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        self.cheap_neurons //= 3  # since a step costs more than for eigenvalues
        self._time_safety = 1.0
        self._analyses = dict[float, StrongFormAnalysis]()

    def solve_reduced(self, greedy: GreedyEnrichment, basis: OrthonormalBasis) -> TransientIterate:
        last = self.iterates[-1] if self.iterates else None
        # A later iterate can select the last, the selected, or the one that the last is compared with.
        retained = [last, self.selected, *(self.select_comparisons(last)[:1] if last else [])]
        for iterate in self.iterates:
            iterate.stepper = iterate.stepper if iterate in retained else None
        if not greedy.stream.system.analysis.linear:
            basis = basis.remove_null_space(self.max_penalty)
        equation_count, rng = TILE_ROWS * len(basis.tiles), self.context.rng.spawn(1)[0]
        draw_system = lambda count: self._build_system(greedy, self._draw_rule(greedy, count), basis, rng)
        system, self._validation = (
            draw_system(equation_count),
            draw_system(max(TILE_ROWS, equation_count // 2)),
        )
        penalty = basis.build_penalty() / len(basis.tiles)
        initial_coordinates = system.project_initial_value(penalty)

        if last is None:
            # Any state serves, as long as it does not hide a coefficient by being zero.
            state = initial_coordinates if initial_coordinates.any() else rng.standard_normal(len(penalty))
            with np.errstate(all="ignore"):
                self._events = self.event_search.find_events(self._validation, state)

        def integrate(
            step_length: float, time_rtol: float, scales: np.ndarray, model: TransientIterate | None
        ) -> TransientIterate:
            order = self.evolution.order
            shift = max(self.base_shift, (self.shift_factors[order - 1] / step_length) ** order)
            stepper = RadauStepper(system, penalty, self.base_shift, shift, initial_coordinates)
            with np.errstate(all="ignore"):  # the solution may blow up
                return self._integrate(basis, stepper, time_rtol, scales, model)

        intervals = np.diff(self.evolution.times)
        previous = last or integrate(intervals.min() / 4, 1.0, 0 * intervals, None)
        expected_norm = last.residual_norm / self.expected_gain if last else math.inf
        time_rtol = self._choose_time_rtol(expected_norm, previous.scales)
        iterate = integrate(previous.step_length, time_rtol, previous.scales, last)
        time_rtol = self._choose_time_rtol(iterate.residual_norm, iterate.scales)
        if iterate.is_complete and iterate.time_rtol > time_rtol / self.time_fraction:
            return integrate(iterate.step_length, time_rtol, iterate.scales, iterate)
        return iterate

    def confirm(self, iterate: TransientIterate) -> TransientIterate:
        stepper, basis = iterate.stepper, iterate.basis
        assert stepper is not None
        for refinement in range(self.max_refinements + 1):
            tolerance = NewtonTolerance(
                self.controller.newton_fraction * iterate.time_rtol, iterate.scales.min()
            )
            finer = self.controller.repeat(stepper, iterate.integration, tolerance, refines=True)
            difference = self._collect_outputs(finer or iterate.integration) - self._collect_outputs(
                iterate.integration
            )
            time_errors = self._validation.norm.compute_norms(self._validation.evaluate(difference[1:]))
            time_errors = self.formula.safety_factor * time_errors if finer else iterate.scales
            ratio = (time_errors / self.compute_tolerances(iterate.scales)).max()
            log.debug("%d steps: time error %.1e tolerances", len(iterate.integration.steps), ratio)
            iterate.extra_errors = np.hypot(self._estimate_rounding(iterate.coefficients), time_errors)
            is_finest = refinement == self.max_refinements or iterate.time_rtol < get_machine_epsilon()
            # If Newton's method fails on halved steps twice, the cause is the basis and not the steps.
            if ratio <= self.max_time_fraction or is_finest or (finer is None and refinement):
                break
            factor = np.clip(self.time_fraction / ratio, self.time_fraction**3, self.time_fraction)
            self._time_safety *= factor if finer else 1
            refined = self._integrate(basis, stepper, factor * iterate.time_rtol, iterate.scales, iterate)
            if not refined.is_complete:
                break
            iterate = refined
        return iterate

    def compute_targets(self, greedy: GreedyEnrichment, tiles: list[Tile]) -> np.ndarray:
        last, stream, targets = self.iterates[-1], greedy.stream, []
        assert last.stepper is not None
        # The few corner equations and null-space constraints belong to no node, and get no target.
        group_count = 1 + self.context.problem.half_order
        for index, start in enumerate(range(0, len(tiles), TILES_PER_BATCH)):
            batch, rng = tiles[start : start + TILES_PER_BATCH], copy.deepcopy(stream.batch_generators[index])
            rule = FixedRule.from_rule(stream.system.rule, self.domain, rng)
            system = self._build_system(greedy, rule.truncate(len(batch) / TILES_PER_BATCH), last.basis, rng)
            with np.errstate(all="ignore"):
                residuals = self.moments.compute(system, last.stepper.tableau, last.integration, last.scales)
            groups = np.hsplit(residuals, np.cumsum([*map(len, system.reference_equations)]))[:group_count]
            for tile, *parts in zip(batch, *(np.hsplit(group, len(batch)) for group in groups), strict=True):
                padding = [(0, 0), (0, count_equations([tile[group_count:]]))]
                targets.append(math.sqrt(len(batch)) * np.pad(np.hstack(parts), padding))
        return np.hstack(targets)

    def measure_distances(self, iterate: TransientIterate, other: TransientIterate) -> np.ndarray:
        norm = self._validation.norm
        blocks = (each.neurons.replace_coefficients(each.coefficients[1:]) for each in (iterate, other))
        return norm.compute_norms(np.subtract(*map(norm.evaluate, blocks)))

    def has_stalled(self, greedy: GreedyEnrichment) -> bool:
        end_times = [
            iterate.end_time for iterate in self.iterates[-self.max_failures :] if not iterate.is_complete
        ]
        if len(end_times) == self.max_failures and np.ptp(end_times) < 0.01 * np.ptp(self.evolution.times):
            return True
        return super().has_stalled(greedy)

    def explain_failure(self, state: BlockState) -> str | None:
        if self.selected is None or self.selected.is_complete:
            return None
        return (
            f"The time steps did not get beyond t = {self.selected.end_time:.6g}: Newton's method diverged, "
            f"or {self.controller.max_steps} steps did not suffice. The solution may blow up there."
        )

    def _draw_rule(self, greedy: GreedyEnrichment, equation_count: int) -> FixedRule:
        batch_size, rule = TILES_PER_BATCH * TILE_ROWS, greedy.stream.system.rule
        batch_count = math.ceil(equation_count / batch_size)
        rules = [FixedRule.from_rule(rule, self.domain, self.context.rng) for _ in range(batch_count)]
        return FixedRule.merge(rules).truncate(equation_count / (batch_count * batch_size))

    def _build_system(
        self, greedy: GreedyEnrichment, rule: FixedRule, basis: OrthonormalBasis, rng: np.random.Generator
    ) -> SemidiscreteSystem:
        reference = dataclasses.replace(greedy.stream.system, rule=rule)
        tables = DerivativeTables(basis.neurons, basis.transform_rows)
        return SemidiscreteSystem(self.evolution, reference, tables, rng, self._analyses)

    def _choose_time_rtol(self, residual_norm: float, scales: np.ndarray) -> float:
        rtol = self._time_safety * (self.compute_tolerances(scales) / scales).min()
        residual_norm /= self.residual_per_error
        rtol = max(rtol, residual_norm) if self.context.criteria.has_tolerance else residual_norm
        return float(np.clip(self.time_fraction * rtol, 100 * get_machine_epsilon(), self.initial_time_rtol))

    def _integrate(
        self,
        basis: OrthonormalBasis,
        stepper: RadauStepper,
        time_rtol: float,
        scales: np.ndarray,
        model: TransientIterate | None,
    ) -> TransientIterate:
        """Integrate to `time_rtol` relative to the expected `scales`, and measure the residual."""
        model_steps = [] if model is None or stepper.system.is_linear else self._embed_steps(model, basis)
        integration = self.controller.integrate(stepper, self._events, time_rtol, scales, model_steps)
        validation = self._validation
        log.debug("%d steps for a tolerance of %.1e", len(integration.steps), time_rtol)
        outputs = self._collect_outputs(integration)
        values, initial = validation.evaluate(outputs), validation.values[outputs.shape[1]]
        scales = self._compute_scales(values)
        residuals = self.moments.compute(validation, stepper.tableau, integration, scales)
        residual_norm = float(np.nan_to_num(np.linalg.norm(residuals, axis=1).max(), nan=np.inf))
        # The training residual only serves to detect overfitting, which the last step shows.
        step = integration.steps[-1]
        last_stage = np.array([step.start + step.length]), step.coordinates[-1:], step.rates[-1:]
        trained, validated = (
            np.linalg.norm(each.compute_residuals(*last_stage)) for each in (stepper.system, validation)
        )
        initial_error, initial_norm = validation.norm.compute_norms(np.stack([values[0] - initial, initial]))
        return TransientIterate(
            basis.neurons,
            residual_norm,
            float(residual_norm * trained / (validated or 1)),
            self.build_indicator(validation.reference_equations, residuals),
            scales,
            self.max_sensitivity * scales,
            time_rtol * scales,
            len(integration.output_indices) == len(scales),
            basis,
            stepper,
            integration,
            basis.build_functions(outputs).get_coefficients(),
            time_rtol,
            float(initial_error / (initial_norm or 1)),
        )

    def _embed_steps(self, iterate: TransientIterate, basis: OrthonormalBasis) -> list[Step]:
        """Return the steps of `iterate` with coordinates in `basis`, or none if they are too inaccurate."""
        if not (iterate.is_complete and iterate.residual_norm < self.max_model_residual):
            return []
        steps = iterate.integration.steps
        functions = iterate.basis.build_functions(np.vstack([step.coordinates for step in steps]))
        parts = np.vsplit(basis.compute_coordinates(functions), len(steps))
        return [step._replace(coordinates=part) for step, part in zip(steps, parts, strict=True)]

    def _collect_outputs(self, integration: Integration) -> np.ndarray:
        """Return the coordinates at each of the evolution's times. After a failure the last are repeated."""
        steps, indices = integration.steps, integration.output_indices
        indices = indices + [-1] * (len(self.evolution.times) - 1 - len(indices))
        return np.array([steps[0].coordinates[0], *(steps[index].coordinates[-1] for index in indices)])

    def _compute_scales(self, values: np.ndarray) -> np.ndarray:
        norm = self._validation.norm
        centered, largest = norm.compute_centered_norms(values), norm.compute_norms(values).max()
        fraction = max(min(self.zero_fraction, self.context.criteria.rtol or 1), 100 * get_machine_epsilon())
        is_constant = centered <= fraction * largest
        return np.where(is_constant, (largest or 1.0) if is_constant.all() else centered.max(), centered)[1:]

    def _estimate_rounding(self, coefficients: np.ndarray) -> np.ndarray:
        cancellation = compute_cancellation_error(np.linalg.norm(coefficients[1:], axis=1))
        return cancellation * math.sqrt(self._validation.norm.weights.sum())
