"""The growth of a shared basis, by greedy steps against a block of members' residuals."""

import dataclasses
import logging
from typing import Any, NamedTuple

import jax
import numpy as np

from fnm_jax.context.criteria import SolveMonitor
from fnm_jax.discretization.collocation.fit import CollocationFit
from fnm_jax.forms.equations import Tile
from fnm_jax.inputs.programs import PROBLEM_TRACING_ERRORS, MemberKernel
from fnm_jax.networks.chunked import NeuronSet
from fnm_jax.networks.labels import label_points
from fnm_jax.networks.network import CHUNK_SIZE, iterate_chunks
from fnm_jax.quadrature.automatic import AutomaticRule
from fnm_jax.quadrature.rule import Nodes
from fnm_jax.runtime import threads
from fnm_jax.runtime.compiled import get_machine_epsilon
from fnm_jax.solution.solution import Result
from fnm_jax.solvers.eager import build_validated_context
from fnm_jax.solvers.options import SolveOptions
from fnm_jax.solvers.parametric.basis import MemberSolutions, SharedBasis
from fnm_jax.solvers.parametric.family import ProblemFamily, count_members
from fnm_jax.solvers.parametric.pilot import solve_pilot
from fnm_jax.solvers.parametric.sampling import (
    JetRequest,
    MemberBatch,
    average_members,
    select_tiles,
    stack_targets,
    trace_data_test,
    trace_sampler,
)
from fnm_jax.solvers.parametric.tables import OperatorTables, tabulate_operators, tabulate_partials
from fnm_jax.solvers.parametric.trial_space import SharedTrialSpace
from fnm_jax.solvers.traced.partitioning import PartitionedProblem
from fnm_jax.solvers.traced.plan import get_max_roughness
from fnm_jax.strong_form.analysis import CollocationUnavailableError
from fnm_jax.strong_form.sampling import TILES_PER_BATCH
from fnm_jax.strong_form.system import CollocationSystem

log = logging.getLogger(__name__)


class FamilyTraits(NamedTuple):
    """Whether a traced diffusion is a matrix, and whether the members' solves will be differentiated."""

    anisotropic: bool | None
    is_differentiable: bool = False


class _SampledBatch(NamedTuple):
    """One batch of the stream, sampled for the members of the block."""

    sampler: MemberKernel
    requests: list[JetRequest]
    members: MemberBatch
    is_valid: np.ndarray


@dataclasses.dataclass
class BasisGrowth:
    """Solves one pilot member as `solve` does, and then extends its neurons for a block of members.

    The reference operator is the mean of the block's. Creating an instance raises
    `CollocationUnavailableError` if the members cannot share a basis.

    Attributes:
        pilot: the parameters of the pilot member.
        pilot_width: the pilot stops at this width, from which the factorization dominates the cost of a step,
        field_pilot_width: or at this one, if a diffusion field in the plane varies. Neurons that are selected
            for one such field serve the others poorly.
        norm_point_count: the size of the error norm's rule.
        min_validation_tiles: the least number of validation tiles.
        nonsmooth_validation_tiles: the same for data that may be discontinuous, and so have a small support.
        max_table_entries: the limit on the size of the tables.
        overfitting_ratio: replaces the schedule's, since the members' estimates have few validation points.
        target_fraction: a step aims at this fraction of the residual that is allowed, to save a further one.
        regularization_per_rtol: the relative Tikhonov parameter, per unit of `rtol`. Cancellation in the
            coefficients then stays well below the tolerance.
        min_regularization: its lower bound, in machine epsilons.
        rounding_margin: the basis is ordered to keep its rounding error this far below the target.
        max_pivot_ratio: a larger threshold for that would destroy the order of selection.
    """

    family: ProblemFamily
    pilot: Any
    options: SolveOptions
    monitor: SolveMonitor
    traits: FamilyTraits
    pilot_width: int = 320
    field_pilot_width: int = 128
    norm_point_count: int = 2**10
    min_validation_tiles: int = 2
    nonsmooth_validation_tiles: int = 16
    max_table_entries: float = 2**27.5
    overfitting_ratio: float = 3.0
    target_fraction: float = 0.5
    regularization_per_rtol: float = 1e-9
    min_regularization: float = 16.0
    rounding_margin: float = 1e3
    max_pivot_ratio: float = 1e-3

    def __post_init__(self) -> None:
        problem = self.family.build_problem(self.pilot)
        self._context = build_validated_context(problem, self.options, self.monitor)
        regularization = max(
            self.min_regularization * get_machine_epsilon(),
            self.regularization_per_rtol * self.options.criteria.rtol,
        )
        state = solve_pilot(self._context, self.options, regularization, self._choose_pilot_width())
        self._greedy, self._estimator, self._stream = state.greedy, state.estimator, state.estimator.stream
        self._greedy.is_finished = False
        # A step costs more for a block, so a slow rate admits the local families even while it still grows.
        self._greedy.schedule.min_order_growth = np.inf
        self._greedy.schedule.overfitting_ratio = self.overfitting_ratio
        self._stream.sample_batch = self._sample_batch
        self._batches = list[_SampledBatch]()
        self._sampled_system: CollocationSystem | None = None
        self._block: Any = None
        self._update_neurons()
        self._coefficients = np.concatenate(self._greedy.space.coefficients)[None]
        self.partition = self._stream.system.partition
        self._data_test = trace_data_test(self.family.partition, self.pilot, get_max_roughness(self.options))

    @property
    def trial_space(self) -> SharedTrialSpace:
        """The neurons of the latest basis."""
        neurons = jax.tree.map(np.asarray, tuple(self.neurons))
        step_count = len(self._greedy.schedule.neuron_counts)
        domain = self._context.problem.domain
        return SharedTrialSpace(
            neurons, domain, self.partition, self._equation_count, step_count, self.options
        )

    def fit_block(self, block: Any) -> tuple[SharedBasis, MemberSolutions]:
        """Solve the members with the parameters `block` on the pilot's neurons. Call this first."""
        self._coefficients = np.repeat(self._coefficients, count_members(block), axis=0)
        self._resample(block)
        return self._solve_block(self._greedy.refactorize())

    def extend(
        self, block: Any, solutions: MemberSolutions, quantile: float
    ) -> tuple[SharedBasis, MemberSolutions] | None:
        """Add neurons for a block of members, and solve them again.

        Args:
            block: their parameters.
            solutions: theirs on the latest basis.
            quantile: the fraction of them that should meet the tolerance after this step.

        Returns:
            The new basis and the block's solutions, or None if more neurons would not help.
        """
        greedy, is_open = self._greedy, solutions.target_norm > 0
        if not is_open.any() or greedy.space.neuron_count >= greedy.max_neurons:
            return None
        # In these scales, all members have the same target.
        target_norm = float(np.median(solutions.target_norm[is_open]))
        scales = np.where(is_open, target_norm / solutions.target_norm, 0.0)
        residuals = np.nan_to_num(scales[:, None] * solutions.residual)
        summarize = lambda norms: float(np.quantile(norms[is_open], quantile, method="higher"))
        indicator = self._stream.prepare_indicator(
            np.linalg.norm(residuals, axis=0), self._validation_count
        )()
        norms = np.linalg.norm(residuals, axis=1), scales * solutions.training_norm
        self._estimator.initial_residual_norm = summarize(scales * solutions.initial_norm)
        greedy.record_block(indicator, *map(summarize, norms), self.target_fraction * target_norm)
        greedy.check_stagnation()
        if greedy.is_finished or self._table_entry_count > self.max_table_entries:
            return None
        self._coefficients = np.nan_to_num(solutions.coefficients)
        if block is not self._block or not self._stream.system.analysis.linear:
            self._resample(block)

        def compute_targets(tiles: list[Tile]) -> np.ndarray:
            """Return the right-hand sides with which the reference operator would give the members."""
            tables, member_tiles = self._tabulate(0, tiles)
            # The coefficients of a fit without any digit are huge, and add only rounding error.
            coefficients = self._coefficients * (solutions.error_estimate < 1)[:, None]
            perturbations = tables.apply_perturbation(
                tables.compute_deviations(member_tiles, len(scales)), coefficients
            )
            return np.nan_to_num(scales[:, None] * (stack_targets(member_tiles, len(scales)) - perturbations))

        return self._solve_block(greedy.extend(compute_targets))

    def _choose_pilot_width(self) -> int:
        has_field = self.family.inspect(
            self.pilot, lambda problem: bool(PartitionedProblem(problem).traced_diffusions)
        )
        return (
            self.field_pilot_width
            if has_field and self._context.problem.domain.dimension == 2
            else self.pilot_width
        )

    def _resample(self, block: Any) -> None:
        if block is not self._block:
            self._is_resolved = True if self._data_test is None else ~self._data_test(block)
        self._block, self._sampled_system = block, None
        self._stream.resample(self._stream.system)

    def _update_neurons(self) -> None:
        space = self._greedy.space
        self._all_neurons = [*map(NeuronSet, space.families, space.parameters)]
        self.neurons = [neurons for neurons in self._all_neurons if len(neurons.parameters)]

    def _sample_batch(self, system: CollocationSystem, rng: np.random.Generator, _: int) -> Tile:
        """Sample the block for the stream, and return the reference equations."""
        if system is not self._sampled_system:
            self._batches, self._sampled_system = [], system
        seed = int(rng.integers(2**63))
        system = dataclasses.replace(
            system, analysis=system.analysis._replace(anisotropic=self.traits.anisotropic)
        )
        try:
            sampler, requests = trace_sampler(self.family.partition, self.pilot, system, seed)
        except PROBLEM_TRACING_ERRORS as error:
            raise CollocationUnavailableError(f"their data cannot be traced: {error}") from error
        member_jets = [
            np.tensordot(self._coefficients, self._tabulate_jets(request), 1) for request in requests
        ]
        members = sampler(self._block, member_jets)
        member_count = len(self._coefficients)
        is_valid = np.isfinite(
            np.sum(stack_targets([members.tile], member_count), axis=1) + members.constant_norm
        )
        if not is_valid.any():
            raise CollocationUnavailableError("no sample member has valid data")
        if (is_valid & self._is_resolved).any():
            is_valid &= self._is_resolved
        self._batches.append(_SampledBatch(sampler, requests, members, is_valid))
        return average_members(members.tile, is_valid)

    def _label_points(self, points: np.ndarray) -> np.ndarray:
        return label_points(self.partition, points.T)

    def _tabulate_jets(self, request: JetRequest) -> np.ndarray:
        points = self._label_points(request.points.T)
        tables = [tabulate_partials(self.neurons, points, order) for order in range(request.order + 1)]
        return np.hstack(tables).reshape(len(tables[0]), -1, points.shape[1])

    def _tabulate(self, start: int, reference_tiles: list[Tile]) -> tuple[OperatorTables, list[Tile]]:
        """Return the tables of the neurons on the stream's tiles from `start` on, and the block's tiles."""
        rows = []
        for elements, parameters in self.neurons:
            for index, (chunk,) in enumerate(iterate_chunks(CHUNK_SIZE, parameters)):
                blocks = jax.device_get(self._stream.evaluate_rows(elements, chunk, reference_tiles))
                rows.append(np.hstack(blocks)[: len(parameters) - index * CHUNK_SIZE])
        is_valid = np.all([batch.is_valid for batch in self._batches], axis=0)
        member_batches = [batch.members for batch in self._batches]
        member_tiles = select_tiles(member_batches, start, start + len(reference_tiles))
        return tabulate_operators(
            self.neurons,
            np.vstack(rows),
            member_tiles,
            is_valid,
            keeps_constant_terms=self.traits.is_differentiable or not self._stream.system.analysis.linear,
        ), member_tiles

    def _solve_block(self, fit: CollocationFit) -> tuple[SharedBasis, MemberSolutions]:
        earlier_counts = [len(neurons.parameters) for neurons in self._all_neurons]
        self._update_neurons()
        self._coefficients = self._pad_coefficients(earlier_counts)
        basis = self._build_basis(fit)
        solutions = basis.solve(self._block)
        success_count = np.sum(solutions.result == Result.successful)
        log.debug(
            "%d neurons serve %d of %d sample members",
            len(basis.values),
            success_count,
            len(solutions.result),
        )
        return basis, solutions

    def _pad_coefficients(self, earlier_counts: list[int]) -> np.ndarray:
        """Return the block's coefficients, with a zero for each neuron that was added to a family."""
        parts = np.split(self._coefficients, np.cumsum(earlier_counts), axis=1)
        parts += parts[-1:] * (len(self._all_neurons) - len(parts))
        pairs = zip(parts, self._all_neurons, strict=False)
        return np.hstack(
            [np.pad(part, [(0, 0), (0, len(new.parameters) - part.shape[1])]) for part, new in pairs]
        )

    def _build_basis(self, fit: CollocationFit) -> SharedBasis:
        context, training_count = self._context, len(fit.tiles)
        # The strong form of a density is used only if that has no branches.
        is_smooth = self._stream.system.analysis.density is not None or not context.problem.has_branches()
        min_count = self.min_validation_tiles if is_smooth else self.nonsmooth_validation_tiles
        self._validation_count = max(min_count, training_count // 4)
        validation_tiles = self._stream.get_validation_tiles(self._validation_count)
        allowed_fraction = self._estimator.target_residual_norm / (self._estimator.initial_residual_norm or 1)
        pivot_ratio = (
            self.rounding_margin * get_machine_epsilon() / max(allowed_fraction, get_machine_epsilon())
        )
        coefficients = fit.build_orthonormal_basis(min(pivot_ratio, self.max_pivot_ratio))
        training, member_tiles = self._tabulate(0, fit.tiles)
        reference_rows = training.reference
        training = training.combine_functions(coefficients)
        rows = training.reference
        penalties = coefficients * (self._greedy.regularization * np.linalg.norm(reference_rows, axis=1))
        penalty_gram = penalties @ penalties.T
        # Rounding leaves the regularized rows only nearly orthonormal, so the test rows are their duals.
        inverse_gram = np.linalg.inv(rows @ rows.T + penalty_gram)
        test_rows = threads.multiply(inverse_gram, rows)
        validation = self._tabulate(training_count, validation_tiles)[0].combine_functions(coefficients)
        self._equation_count = rows.shape[1]
        self._table_entry_count = 2 * (training.reference.size + training.partials.size)
        deviations = training.compute_deviations(member_tiles, len(self._coefficients))
        iteration = dataclasses.replace(training, reference=test_rows).convert(np.float32)
        # The members of a nonlinear problem may all be linearized at one function so far.
        is_linear = self._stream.system.analysis.linear
        iteration, entries = iteration.select_varying_terms(deviations, keeps_all_terms=not is_linear)
        nodes = self._draw_norm_nodes()
        unit_values = np.tile(np.sqrt(nodes.weights), context.problem.component_count)
        values = coefficients @ (
            tabulate_partials(self.neurons, self._label_points(nodes.points), 0) * unit_values
        )
        batches = self._batches[: -(-(training_count + self._validation_count) // TILES_PER_BATCH)]
        jet_tables = tuple(
            [np.tensordot(coefficients, self._tabulate_jets(request), 1) for request in batch.requests]
            for batch in batches
        )
        initial = None
        if not is_linear:
            initial = test_rows @ (self._coefficients.mean(axis=0) @ reference_rows)
        return SharedBasis(
            tuple(batch.sampler for batch in batches),
            jet_tables,
            training,
            validation,
            test_rows,
            penalty_gram @ inverse_gram,
            iteration,
            entries,
            values,
            unit_values,
            _estimate_spectral_norm(values),
            coefficients,
            initial,
            np.array([context.criteria.rtol, context.criteria.atol]),
            self._data_test,
            (training_count, self._validation_count),
            context.problem.component_count,
        )

    def _draw_norm_nodes(self) -> Nodes:
        refinement, count = self._greedy.refinement, self.norm_point_count
        rule = refinement.build_norm_rule(count) if refinement else None
        return (rule or AutomaticRule(count, nodes=3)).interior(
            self._context.problem.domain, self._context.rng
        )


def _estimate_spectral_norm(matrix: np.ndarray, step_count: int = 4) -> np.ndarray:
    """Return about the largest singular value, by power iteration from the largest row."""
    vector = matrix[np.linalg.norm(matrix, axis=1).argmax()]
    for _ in range(step_count):
        vector = (matrix @ vector) @ matrix
        vector /= np.linalg.norm(vector)
    return np.asarray(np.linalg.norm(matrix @ vector))
