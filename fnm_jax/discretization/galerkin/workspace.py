"""The form, basis and iterate of one stage, and the compiled operations on them."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from fnm_jax.context.solve_context import SolveContext
from fnm_jax.discretization.galerkin.plan import STABILITY_SAFETY_FACTOR, StagePlan
from fnm_jax.enrichment.basis import Basis
from fnm_jax.enrichment.newton import solve_on_span
from fnm_jax.enrichment.orthogonal import RoundInput, RoundResult, build_basis, draw_random_signs, run_rounds
from fnm_jax.enrichment.projection import GalerkinIterate, Projection, project_on_span
from fnm_jax.enrichment.variable_projection import fit_coefficients
from fnm_jax.estimators.report import Snapshot
from fnm_jax.forms.energy_sketch import EnergySketch, build_energy_sketch
from fnm_jax.forms.form import Form, compute_energy, compute_modulus
from fnm_jax.forms.terms import Square
from fnm_jax.jets import get_order_slice
from fnm_jax.networks.network import Network, evaluate_network_jets
from fnm_jax.quadrature.rule import Rule
from fnm_jax.runtime.arrays import Array
from fnm_jax.runtime.compiled import (
    get_machine_epsilon,
    get_working_dtype,
    jit_with_full_precision,
    put_on_device,
)

# A leading coefficient with less roughness may be differentiated for the control variate.
MAX_SMOOTH_ROUGHNESS = 1e-10


class SpanSolution(NamedTuple):
    """A set of neurons and the Galerkin solution on their span.

    Attributes:
        basis: the neurons and their orthonormal basis.
        iterate: the solution.
        sampled_energy: its energy on the workspace's `form`.
    """

    basis: Basis
    iterate: GalerkinIterate
    sampled_energy: float


class StageWorkspace:
    """The mutable arrays of one stage. It lives within one step of a discretization.

    Attributes:
        context: the solve.
        plan: the sizes of the stage.
        elements: the dictionary.
        base_form: the sampled form, with unit penalties and no control variate.
        form: the convex form that neurons are selected on. Nonconvex terms are frozen at the last solution.
        sketch: the sketch of the energy inner product.
        basis: the selected neurons and their orthonormal basis.
        iterate: the current function.
        stiffness: the factor on the penalties of `base_form`.
        energy: the start's energy less the decrease of every step. The quadrature errors of different forms
            would hide those decreases in a sampled energy.
        sampled_energy: the energy on `form` after the last solve for the coefficients.
        marginal_decrease: the decrease in energy per neuron of the last round.

    Tuning values:
        rounds_per_call: the number of greedy rounds in one compiled call.
        max_idle_rounds: growth ends after this many consecutive rounds that add no neuron.
        intermediate_energy_rtol: the `energy_rtol` of a solve between checkpoints.
        trial_energy_rtol: the `energy_rtol` of a solve after a trial step on the parameters.
        checkpoint_error_ratio: the algebraic error at a checkpoint, per approximation error in L².
        step_scale_fraction: the fraction of the manifold's step scales that searches start with.
        max_unsolved_growth: a form that is not quadratic is solved whenever the width grows by this factor,
            since one descent step approximates the projection only for a quadratic.
        max_modulus_ratio: a nonlinear form is rescaled until its modulus changes by less than this factor.
        max_rescaling_steps: the largest number of those rescalings.
        max_start_magnitude_ratio: a warm start that exceeds the solution by this factor keeps its neurons,
            but not its coefficients.
    """

    rounds_per_call: int = 8
    max_idle_rounds: int = 4
    intermediate_energy_rtol: float = 1e-2
    trial_energy_rtol: float = 3e-2
    checkpoint_error_ratio: float = 0.3
    step_scale_fraction: float = 0.7
    max_unsolved_growth: float = 1.3
    max_modulus_ratio: float = 10.0
    max_rescaling_steps: int = 8
    max_start_magnitude_ratio: float = 10.0

    form: Form
    sketch: EnergySketch
    basis: Basis
    iterate: GalerkinIterate
    stiffness: float
    sampled_energy: float
    _unfrozen_form: Form

    def __init__(
        self, context: SolveContext, plan: StagePlan, start: Snapshot, user_form: Form | None = None
    ) -> None:
        """Solve for the coefficients of the neurons of `start`.

        Args:
            context: the solve.
            plan: the sizes of the stage.
            start: the neurons to begin with.
            user_form: the form on the user's rule. None samples the plan's rule, with a control variate.
        """
        self.context = context
        self.plan = plan
        self.elements = start.network.elements
        self.energy = start.energy
        self.marginal_decrease = 0.0
        self.base_form = user_form or sample_stabilized_form(context, plan.rule)
        self._polynomials = plan.polynomials if user_form is None and context.problem.half_order else None
        self._placeholder = self._draw_pool(0)[:1]
        if start.size and not self.base_form.linear:
            self.base_form = self.base_form.rescale_modulus(self._measure_modulus(start.network))
        width = plan.list_checkpoints(start.size)[0]
        self._rescale_and_restart(start.network, width)
        if context.start and self._is_much_larger_than_iterate(start.network):
            # The algebraic error that remains of the start would exceed the solution.
            self.energy = start.energy
            self._rescale_and_restart(_zero_coefficients(start.network), width)

    @property
    def size(self) -> int:
        """The number of selected neurons."""
        return int(self.basis.size)

    @property
    def network(self) -> Network:
        """The current function, on the host."""
        return self._build_network(self.size, self.iterate.coefficients)

    @property
    def solution(self) -> SpanSolution:
        """The current neurons and function. Setting it counts the change in energy."""
        return SpanSolution(self.basis, self.iterate, self.sampled_energy)

    @solution.setter
    def solution(self, solution: SpanSolution) -> None:
        self.energy -= self.sampled_energy - solution.sampled_energy
        self.basis, self.iterate, self.sampled_energy = solution

    def get_step_scales(self, size: int) -> np.ndarray:
        """Return the length of a first step along each parameter, in a network of `size` neurons."""
        return self.step_scale_fraction * self.elements.manifold.get_step_scales(max(size, 4))

    def take_snapshot(self) -> Snapshot:
        """Return the current function as a checkpoint."""
        return Snapshot(self.network, self.energy, is_checkpoint=True)

    def measure_energy_offset(self) -> float:
        """Return the iterate's sampled energy without penalties and stabilization, minus `energy`."""
        if self.base_form.nonconvex_terms is not None:
            return 0.0
        return self._compute_plain_energy(self.iterate.jets) - self.energy

    def correct_energies(self, snapshots: list[Snapshot], energy_offset: float) -> list[Snapshot]:
        """Return `snapshots` with the problem's own energies, given the result of `measure_energy_offset`."""
        if self.base_form.nonconvex_terms is None:
            return [snapshot._replace(energy=snapshot.energy + energy_offset) for snapshot in snapshots]
        # The decreases were those of frozen forms, so each energy is evaluated again.
        return [
            snapshot._replace(energy=self._compute_plain_energy(self._evaluate_jets(snapshot.network)))
            for snapshot in snapshots
        ]

    def add_neurons(self, width: int) -> list[Snapshot]:
        """Run greedy rounds up to `width`, or until no candidate helps. Return the iterate of each round."""
        snapshots = list[Snapshot]()
        size = self.size
        idle_round_count = 0
        while size < width and idle_round_count < self.max_idle_rounds:
            for result in self._run_rounds(self._draw_rounds(size, width)):
                added_count = int(result.size) - size
                size += added_count
                self.energy -= float(result.energy_decrease)
                self.marginal_decrease = float(result.energy_decrease) / max(1, added_count)
                idle_round_count = 0 if added_count else idle_round_count + 1
                if added_count:
                    snapshots.append(Snapshot(self._build_network(size, result.coefficients), self.energy))
            self.context.update_progress(size)
            if not self.base_form.quadratic and size < width:
                self.solve_coefficients(refit=False, is_checkpoint=False)
        return snapshots

    def update_sketch(self, width: int) -> None:
        """Rebuild the penalties and the sketch, if growth up to `width` needs other ones."""
        if self._get_stiffness(width) != self.stiffness or not self.base_form.linear:
            self._rescale_and_restart(self.network, width)

    def solve_coefficients(self, *, refit: bool, is_checkpoint: bool) -> None:
        """Solve the Galerkin equations on the current neurons.

        Args:
            refit: whether the control variate is first fitted to the iterate.
            is_checkpoint: whether to solve to full accuracy.
        """
        form = self.base_form.scale_penalties(self.stiffness) if refit else self._unfrozen_form
        energy_rtol = self._checkpoint_energy_rtol if is_checkpoint else self.intermediate_energy_rtol
        projection = self._project(form, self.basis, self.network.coefficients, energy_rtol, refit=refit)
        self._unfrozen_form = put_on_device(dataclasses.replace(form, load=projection.load))
        self.form = self._unfrozen_form
        if form.nonconvex_terms is not None:
            self.form = _freeze_form(self.form, projection.iterate.jets)
        self.iterate = projection.iterate
        self.sampled_energy = float(projection.energy)
        self.energy -= float(projection.energy_decrease)

    def solve_on_neurons(self, parameters: Array, iterate_row: Array) -> SpanSolution:
        """Return the solution on other neurons, starting from their best fit to a row in the sketch."""
        basis = self._build_basis(parameters)
        coefficients = np.asarray(fit_coefficients(basis, iterate_row))[: len(parameters)]
        projection = self._project(self.form, basis, coefficients, self.trial_energy_rtol, refit=False)
        return SpanSolution(basis, projection.iterate, float(projection.energy))

    def solve_on_form(self, base_form: Form, penalty_factor: float, start: Network) -> tuple[Network, float]:
        """Solve another form to full accuracy, and leave the workspace unchanged.

        Args:
            base_form: the form, with unit penalties and no control variate.
            penalty_factor: the ratio of its penalties to the workspace's.
            start: the initial iterate, whose neurons are the first of the workspace's.

        Returns:
            The solution on those neurons, and its decrease in energy from `start`.
        """
        if not base_form.linear:
            base_form = base_form.rescale_modulus(float(self.base_form.modulus))
        form = base_form.scale_penalties(self.stiffness * penalty_factor)
        projection = self._project(
            form, self.basis, start.coefficients, self._checkpoint_energy_rtol, refit=True
        )
        network = self._build_network(len(start.coefficients), projection.iterate.coefficients)
        return network, float(projection.energy_decrease)

    @property
    def _checkpoint_energy_rtol(self) -> float:
        # The error in L² is smaller than that in the energy norm by the resolution to the power m.
        resolution = self.plan.count_neurons_per_axis(self.size)
        return (self.checkpoint_error_ratio / resolution**self.context.problem.half_order) ** 2

    def _project(
        self, form: Form, basis: Basis, coefficients: Array, energy_rtol: float, *, refit: bool
    ) -> Projection:
        check_deadline = self.context.monitor.check_deadline
        check_deadline()
        size = len(coefficients)
        network = Network(self.elements, basis.parameters, self._pad_coefficients(coefficients))
        if form.quadratic:
            size_array, rtol_array, refit_array = map(np.asarray, (size, energy_rtol, refit))
            return project_on_span(
                form, network, basis, size_array, rtol_array, self._polynomials, refit_array
            )
        if form.nonconvex_terms is not None:
            # The error exceeds the residual by up to the inverse of the stability margin.
            energy_rtol *= self.context.stability_margin**2
        polynomials = self._polynomials if refit else None
        return solve_on_span(form, network, basis, size, energy_rtol, polynomials, check_deadline)

    def _get_stiffness(self, width: int) -> float:
        is_penalized = self.base_form.penalized
        return self.plan.stiffness * self.plan.count_neurons_per_axis(width) if is_penalized else 1.0

    def _rescale_and_restart(self, network: Network, width: int) -> None:
        """Restart from `network`, with penalties and stabilization scaled by the energy's modulus there."""
        for _ in range(0 if self.base_form.linear else self.max_rescaling_steps):
            modulus = self._measure_modulus(network)
            ratio = modulus / float(self.base_form.modulus)
            self.base_form = self.base_form.rescale_modulus(modulus)
            if 1 / self.max_modulus_ratio < ratio < self.max_modulus_ratio:
                break
            # An iterate from a badly scaled form is inaccurate, and would corrupt the control variate.
            self._restart(_zero_coefficients(network), width)
            network = self.network
        self._restart(network, width)

    def _restart(self, network: Network, width: int) -> None:
        """Build the sketch and the basis for growth up to `width`, and solve on the neurons of `network`."""
        self.stiffness = self._get_stiffness(width)
        form = self.base_form.scale_penalties(self.stiffness)
        zero_jets = np.zeros(form.load.shape)
        coefficients = self._pad_coefficients(network.coefficients)
        # The search needs the boundary stabilization even on a user's rule, which is solved without it.
        stabilized_form = form.add_boundary_stabilization()
        if form.linear:
            squares = stabilized_form.squares(zero_jets)
        else:
            padded_network = Network(self.elements, self._pad_parameters(network.parameters), coefficients)
            squares = _compute_squares(stabilized_form, padded_network)
        sketch = build_energy_sketch(form, squares, self.plan.bucket_count, self.context.rng)
        self.sketch = put_on_device(sketch)
        self.iterate = put_on_device(GalerkinIterate(coefficients, zero_jets, coefficients))
        self.basis = self._build_basis(network.parameters)
        self.solve_coefficients(refit=True, is_checkpoint=False)

    def _is_much_larger_than_iterate(self, network: Network) -> bool:
        limit = self.max_start_magnitude_ratio * np.abs(self.iterate.jets).max()
        return bool(limit < np.abs(self._evaluate_jets(network)).max())

    def _measure_modulus(self, network: Network) -> float:
        return float(compute_modulus(self.base_form, self._evaluate_jets(network)))

    def _compute_plain_energy(self, jets: Array) -> float:
        return float(compute_energy(self.base_form.remove_penalties(), jets))

    def _evaluate_jets(self, network: Network) -> np.ndarray:
        return evaluate_network_jets(network, self.base_form.points, self.base_form.order)

    def _pad_parameters(self, parameters: Array) -> np.ndarray:
        return np.vstack([parameters, np.tile(self._placeholder, (self.plan.capacity - len(parameters), 1))])

    def _pad_coefficients(self, coefficients: Array) -> np.ndarray:
        return np.pad(coefficients, (0, self.plan.capacity - len(coefficients)))

    def _build_basis(self, parameters: Array) -> Basis:
        padded = self._pad_parameters(parameters)
        segment_count = self.plan.segment_count
        if not len(parameters):
            # NumPy arrays spare a first stage the compilation of `build_basis`.
            capacity = self.plan.capacity
            vectors = np.zeros((capacity, self.sketch.buckets + capacity), get_working_dtype())
            return put_on_device(Basis(padded, vectors, np.ones(capacity), np.zeros((), int), segment_count))
        return build_basis(self.sketch, self.elements, padded, np.asarray(len(parameters)), segment_count)

    def _build_network(self, size: int, coefficients: Array) -> Network:
        return Network(self.elements, np.array(self.basis.parameters)[:size], np.asarray(coefficients)[:size])

    def _draw_pool(self, size: int) -> np.ndarray:
        """Return random candidates for a network of `size` neurons, each near a point of the rule."""
        rng = self.context.rng
        form = self.base_form
        pool_size = self.plan.search_options.pool_size
        point_indices = rng.integers(form.interior_count, size=pool_size)
        if size and not form.quadratic:
            # Few uniform candidates would lie in a thin layer, so half follow the highest derivatives.
            highest = get_order_slice(len(form.points), form.order)
            magnitudes = np.linalg.norm(
                np.asarray(self.iterate.jets, float)[highest, : form.interior_count], axis=0
            )
            if 0 < magnitudes.sum() < np.inf:
                point_indices[::2] = rng.choice(
                    form.interior_count, pool_size // 2, p=magnitudes / magnitudes.sum()
                )
        return self.elements.manifold.sample_parameters(
            rng, np.asarray(form.points)[:, point_indices].T, max(size, 1)
        )

    def _draw_rounds(self, size: int, width: int) -> list[RoundInput]:
        """Return the inputs of the rounds of one compiled call, on the way from `size` to `width`."""
        rounds = list[RoundInput]()
        max_size = width if self.base_form.quadratic else min(width, self.max_unsolved_growth * size + 1)
        while size < max_size and len(rounds) < self.rounds_per_call:
            count = min(self.plan.search_options.block_size, max(4, size // 2), width - size)
            rounds.append(RoundInput(self._draw_pool(size), self.get_step_scales(size), count))
            size += count
        return rounds

    def _run_rounds(self, rounds: list[RoundInput]) -> list[RoundResult]:
        self.context.monitor.check_deadline()
        padding = [rounds[0]._replace(max_new_neurons=0)] * (self.rounds_per_call - len(rounds))
        stacked_rounds = RoundInput(*map(np.array, zip(*rounds, *padding, strict=True)))
        options = self.plan.search_options
        random_signs = draw_random_signs(options, self.basis, self.context.rng)
        inputs = self.form, self.sketch, self.elements, options, self.iterate, stacked_rounds, random_signs
        self.basis, self.iterate, results = run_rounds(inputs, self.basis)
        return [RoundResult(*fields) for fields in zip(*jax.device_get(results), strict=True)][: len(rounds)]


def sample_stabilized_form(context: SolveContext, rule: Rule) -> Form:
    """Return the form on one of the library's rules, with the data that the control variate needs."""
    has_control_variate = context.problem.half_order > 0
    form = context.sample(rule, whole_boundary=has_control_variate)
    form = form.add_boundary_stabilization(min(1.0, STABILITY_SAFETY_FACTOR * context.stability_margin))
    if has_control_variate and context.roughness < max(MAX_SMOOTH_ROUGHNESS, 1e3 * get_machine_epsilon()):
        return dataclasses.replace(form, conductivity=context.problem.conductivity(np.asarray(form.points)))
    return form


def _zero_coefficients(network: Network) -> Network:
    return dataclasses.replace(network, coefficients=0 * network.coefficients)


_freeze_form = jit_with_full_precision(Form.freeze_nonconvex_terms)


@jit_with_full_precision
def _compute_squares(form: Form, network: Network) -> list[Square]:
    return form.squares(form.jets(network))
