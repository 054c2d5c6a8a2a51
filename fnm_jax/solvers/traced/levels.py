"""The compiled core of a traced solve: fits of increasing width, until one meets the tolerance."""

import dataclasses
import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from fnm_jax.enrichment.pursuit import GreedySearch
from fnm_jax.forms.equations import Tile, get_targets, replace_targets, slice_equations
from fnm_jax.forms.residuals import apply_to_constant, compute_residuals
from fnm_jax.networks.chunked import ChunkedNetwork, evaluate_partials
from fnm_jax.runtime.arrays import Array, apply_optimization_barrier
from fnm_jax.runtime.batching import reduce_any_over_batch, run_if_any_active
from fnm_jax.runtime.compiled import get_machine_epsilon, jit_with_full_precision
from fnm_jax.solution.solution import Result
from fnm_jax.solvers.traced import fits
from fnm_jax.solvers.traced.estimate import (
    ConvergenceStatus,
    FitHistory,
    FitMeasurement,
    TracedErrorEstimator,
    TracedNorm,
    TracedTolerance,
)
from fnm_jax.solvers.traced.fits import CollocationMatrix, Targets
from fnm_jax.solvers.traced.stability import StabilityProbes, is_singular
from fnm_jax.solvers.traced.trial_spaces import PackedTrialSpaces


class RefinementLevel(eqx.Module):
    """The settings of one fit.

    Attributes:
        search: the candidates, if the neurons are selected greedily.
        stage_index: the index of its training tile.
        equation_fraction: the fraction of its stage's rule which it uses. The tile has the largest of these.
        restarts_comparison: whether the earlier fits use other families, and so cannot predict its error.
    """

    search: GreedySearch | None
    stage_index: int = eqx.field(static=True)
    equation_fraction: float = eqx.field(static=True)
    restarts_comparison: bool = eqx.field(static=True)


def get_stage_fraction(levels: tuple[RefinementLevel, ...], stage_index: int) -> float:
    """Return the fraction of a stage's rule that any of its `levels` uses."""
    return max(level.equation_fraction for level in levels if level.stage_index == stage_index)


class LevelSchedule(eqx.Module):
    """A linear problem, sampled for every refinement level.

    Attributes:
        spaces: the neurons of all levels.
        levels: in order of increasing width.
        tiles: the validation equations; the zero-mean constraint on a training and a validation rule, or
            an empty tile; and then the training equations of each stage.
        norm: the norm of the error.
        volume: that of the reference domain.
        load_coefficients: those of the point loads' fundamental solutions, which the targets exclude.
        probes: the sources that estimate the stability constant, if the operator may be singular.
        mesh: the devices that the training equations are distributed over, if any.
    """

    spaces: PackedTrialSpaces
    levels: tuple[RefinementLevel, ...]
    tiles: list[Tile]
    norm: TracedNorm
    volume: Array
    load_coefficients: Array
    probes: StabilityProbes | None
    mesh: Mesh | None = eqx.field(static=True)

    def build_matrix(self, index: int) -> CollocationMatrix:
        """Return the collocation matrix of level `index`."""
        level = self.levels[index]
        _, constraints, *stages = self.tiles
        # Greedily selected neurons may have any magnitude.
        min_row_norm = jnp.sqrt(self.volume * level.equation_fraction) * (level.search is None)
        tile = self._slice_stage(stages, level)
        neurons = self.spaces.get_neurons(index)
        return CollocationMatrix.build(neurons, tile, constraints[:1], min_row_norm, self.mesh)

    def select_targets(self, index: int, targets: list[list[Array]] | None = None) -> Targets:
        """Return the targets of level `index`, given those of all tiles. The default is the tiles' own."""
        _, constraints, *stages = targets or map(get_targets, self.tiles)
        return self._slice_stage(stages, self.levels[index]), constraints[:1]

    def _slice_stage[Part](self, stages: list[Part], level: RefinementLevel) -> Part:
        fraction = level.equation_fraction / get_stage_fraction(self.levels, level.stage_index)
        return slice_equations(stages[level.stage_index], 0, fraction)

    def replace_targets(self, targets: list[list[Array]], base_values: Array) -> "LevelSchedule":
        """Return the problem with other `targets` for all tiles, and other `base_values` in its norm."""
        tiles = [*map(replace_targets, self.tiles, targets)]
        return dataclasses.replace(self, tiles=tiles, norm=self.norm._replace(base_values=base_values))

    def count_equations(self) -> list[int]:
        """Return the number of training equations of each level."""
        return [sum(map(len, self.select_targets(index)[0])) for index in range(len(self.levels))]


class TracedSolveResult(NamedTuple):
    """The outcome of `solve_levels`.

    Attributes:
        level_index: the level that was kept.
        parameters: those of the first family on all levels, if they were selected greedily.
        coefficients: the flat array for all levels. It is zero outside the level that was kept.
        error_estimate: the estimated relative error.
        result: a `Result`, as an integer.
        residual_norm: on validation points.
        equation_count: the number of training equations of that level.
        step_count: the number of levels that were fitted.
        stability_constants: those that the estimates include, as in `TracedTolerance`.
    """

    level_index: Array
    parameters: Array | None
    coefficients: Array
    error_estimate: Array
    result: Array
    residual_norm: Array
    equation_count: Array
    step_count: Array
    stability_constants: Array

    def build_networks(self, spaces: PackedTrialSpaces) -> list[ChunkedNetwork]:
        return spaces.replace_parameters(self.parameters).build_networks(self.coefficients, self.level_index)


class LevelState(NamedTuple):
    """The state of `LevelSolver`.

    Attributes:
        level_index: the next level. All members of a `vmap` share it.
        is_active: whether this member needs that level.
        parameters, coefficients: as in `TracedSolveResult`, for all levels so far.
        history: the fits that the next one is compared with.
        statuses: the assessment of each level.
    """

    level_index: Array
    is_active: Array
    parameters: Array | None
    coefficients: Array
    history: FitHistory
    statuses: ConvergenceStatus


class LevelSolver:
    """The traced counterpart of `AdaptiveSolver`: each step fits, validates and assesses one level."""

    def __init__(self, schedule: LevelSchedule, tolerance: TracedTolerance) -> None:
        validation_tile = schedule.tiles[0]
        self._schedule = schedule
        # These residuals read every weight and target, so each group needs only one reduction.
        residuals = compute_residuals(schedule.tiles, lambda points, *_: jnp.ones((1, points.shape[1])))
        self._is_valid = jnp.isfinite(sum(residual.sum() for residual in jax.tree.leaves(residuals)))
        constant_image = apply_to_constant(validation_tile)
        target = jnp.concatenate(get_targets(validation_tile))
        self._estimator = TracedErrorEstimator(schedule.norm, tolerance, constant_image, target)

    def init(self, is_active: Array | bool = True) -> LevelState:
        """Return the state before the first step. A member that is not active takes no step."""
        spaces, levels = self._schedule.spaces, self._schedule.levels
        return LevelState(
            np.zeros((), int),
            self._is_valid & is_active,
            spaces.families[0].parameters if levels[0].search else None,
            jnp.zeros(len(spaces.level_indices)),
            self._estimator.start_history(),
            ConvergenceStatus.build_empty(len(levels)),
        )

    def step(self, state: LevelState) -> LevelState:
        """Fit the next level for the active members, and deactivate those that need no further one."""
        levels = self._schedule.levels
        index, is_active = state.level_index, state.is_active
        branches = [functools.partial(self._fit_level, level_index) for level_index in range(len(levels))]
        parameters, coefficients = jax.lax.switch(
            index, branches, is_active, state.parameters, state.coefficients
        )
        fit = self._measure_fit(index, parameters, coefficients)
        fit = fit._replace(residual_norm=jnp.where(is_active, fit.residual_norm, jnp.inf))
        status = self._estimator.assess(fit, state.history, index)
        statuses = jax.tree.map(lambda entries, entry: entries.at[index].set(entry), state.statuses, status)
        is_active &= ~status.is_final
        restarts = jnp.array([level.restarts_comparison for level in levels])[index]
        history = self._estimator.extend_history(state.history, fit, restarts)
        return LevelState(index + 1, is_active, parameters, coefficients, history, statuses)

    def terminate(self, state: LevelState) -> Array:
        """Return whether the solve has ended for every member of a `vmap`."""
        return ~((state.level_index < len(self._schedule.levels)) & reduce_any_over_batch(state.is_active))

    def run(self, state: LevelState) -> LevelState:
        """Step in a `lax.while_loop` until termination."""
        return jax.lax.while_loop(lambda state: ~self.terminate(state), self.step, state)

    def finalize(self, state: LevelState) -> TracedSolveResult:
        """Return the outcome of a solve that has terminated."""
        best, estimate, result = self._estimator.select_level(state.statuses)
        coefficients = jnp.where(self._schedule.spaces.level_indices == best, state.coefficients, 0.0)
        residual_norm = state.statuses.residual_norm[best]
        equation_count = jnp.array(self._schedule.count_equations())[best]
        step_count = jnp.sum(state.statuses.residual_norm < jnp.inf)
        return TracedSolveResult(
            best,
            state.parameters,
            coefficients,
            estimate,
            result,
            residual_norm,
            equation_count,
            step_count,
            self._estimator.tolerance.stability_constants,
        )

    def _fit_level(
        self, index: int, is_active: Array, parameters: Array | None, coefficients: Array
    ) -> tuple[Array | None, Array]:
        schedule = self._schedule
        matrix = schedule.build_matrix(index)
        targets = schedule.select_targets(index)
        indices = schedule.spaces.get_coefficient_indices(index)
        search = schedule.levels[index].search
        if search is None:
            level_coefficients = fits.fit_coefficients(is_active, matrix, targets)
        else:
            level_parameters, level_coefficients = fits.fit_greedily(is_active, matrix, targets, search)
            level_parameters = jnp.where(is_active, level_parameters, matrix.neurons[0].parameters)
            parameters = jnp.asarray(parameters).at[indices].set(level_parameters)
        return parameters, jnp.asarray(coefficients).at[indices].set(level_coefficients)

    def _measure_fit(self, index: Array, parameters: Array | None, coefficients: Array) -> FitMeasurement:
        schedule = self._schedule
        spaces = schedule.spaces.replace_parameters(parameters)
        validation_tile, constraints, *_ = schedule.tiles
        field = functools.partial(evaluate_partials, spaces.build_networks(coefficients, index))
        # The values are computed as residuals, because each call of `field` is compiled separately.
        tiles = [validation_tile, constraints[1:], [schedule.norm.build_equations()]]
        residuals, means, (values,) = compute_residuals(tiles, field)
        residual = jnp.concatenate(residuals)
        return FitMeasurement(
            jnp.linalg.norm(residual),
            abs(residual.sum()) / abs(residual).sum(),
            values,
            jnp.linalg.norm(jnp.where(spaces.level_indices == index, coefficients, 0.0)),
            jnp.linalg.norm(means[0]) if means else np.zeros(()),
            jnp.array(schedule.count_equations(), float)[index],
        )


@jit_with_full_precision
def solve_levels(schedule: LevelSchedule, tolerance: TracedTolerance) -> TracedSolveResult:
    """Solve a linear problem on the first level that meets the `tolerance`."""
    schedule, tolerance = apply_optimization_barrier((schedule, tolerance))
    if schedule.probes is not None:
        return _solve_after_probes(schedule, schedule.probes, tolerance)
    solver = LevelSolver(schedule, tolerance)
    return solver.finalize(solver.run(solver.init()))


def _solve_after_probes(
    schedule: LevelSchedule, probes: StabilityProbes, tolerance: TracedTolerance
) -> TracedSolveResult:
    """Solve for each of the `probes`, and then for the problem's own targets with their stability constant.

    One `lax.scan` runs all of these, so that `LevelSolver` is compiled once. A member skips the probes if its
    operator is definite or its constant is known.
    """
    wavenumbers = probes.compute_wavenumbers(schedule.tiles[0][0])
    is_indefinite = (wavenumbers > 0).any()
    root_mode_count = jnp.sqrt(probes.count_modes(wavenumbers))

    def sample_targets(index: Array) -> list[list[Array]]:
        validation_tile, constraints, *stages = schedule.tiles
        targets = [probes.sample_targets(index, wavenumbers, tile) for tile in (validation_tile, *stages)]
        return [targets[0], get_targets(constraints), *targets[1:]]

    def solve_pass(carry: Any, index: Array) -> tuple[Any, TracedSolveResult]:
        constants, needs_probe = carry
        is_probe = index < len(probes)
        select = functools.partial(jax.tree.map, functools.partial(jnp.where, is_probe))
        probe_targets = run_if_any_active(is_probe & needs_probe, lambda: sample_targets(index))
        max_residual = jnp.linalg.norm(probe_targets[0][0]) * probes.residual_fraction / root_mode_count
        probe_tolerance = TracedTolerance(
            *map(jnp.asarray, (get_machine_epsilon(), 0.0, 0.0, max_residual, 0.0)), jnp.zeros_like(constants)
        )
        solver = LevelSolver(
            schedule.replace_targets(
                select(probe_targets, [*map(get_targets, schedule.tiles)]),
                select(0.0, schedule.norm.base_values),
            ),
            select(probe_tolerance, tolerance._replace(stability_constants=constants)),
        )
        state = solver.run(solver.init(~is_probe | needs_probe))
        fit = solver.finalize(state)
        is_resolved = fit.result == Result.successful
        estimate = probes.safety_factor * root_mode_count * state.statuses.amplification.max()
        is_near_singular = is_singular(estimate)
        # Advection alone may form layers that no level resolves. The estimate is then a lower bound.
        estimate = jnp.where(is_resolved | ~is_indefinite | is_near_singular, estimate, jnp.inf)
        # A least-squares residual is nearly orthogonal to the modes that its level resolves. Greedily
        # selected neurons resolve only their own target.
        is_orthogonal = is_resolved & ~is_near_singular & (np.arange(len(constants)) >= fit.level_index)
        is_orthogonal &= schedule.levels[0].search is None
        estimates = estimate * jnp.where(is_orthogonal, probes.residual_fraction, 1.0)
        constants = jnp.where(needs_probe, jnp.maximum(constants, estimates), constants)
        return (constants, needs_probe & is_resolved), fit

    constants = tolerance.stability_constants
    needs_probe = (is_indefinite | probes.has_advection) & (constants == 0).all()
    all_fits = jax.lax.scan(solve_pass, (constants, needs_probe), jnp.arange(len(probes) + 1))[1]
    return jax.tree.map(lambda stacked: stacked[-1], all_fits)


@jit_with_full_precision
def fit_targets(schedule: LevelSchedule, level_index: Array, targets: list[list[Array]]) -> Array:
    """Return the flat coefficients on one level for other `targets` of all tiles. It is linear in those."""
    schedule, targets = apply_optimization_barrier((schedule, targets))
    spaces = schedule.spaces
    coefficients = jnp.zeros(len(spaces.level_indices))
    for index in range(len(schedule.levels)):
        level_coefficients = fits.fit_coefficients(
            level_index == index, schedule.build_matrix(index), schedule.select_targets(index, targets)
        )
        coefficients = coefficients.at[spaces.get_coefficient_indices(index)].set(level_coefficients)
    return jnp.where(spaces.level_indices == level_index, coefficients, 0.0)


@jit_with_full_precision
def transpose_fit_targets(schedule: LevelSchedule, level_index: Array, cotangent: Array) -> list[list[Array]]:
    """Apply the transpose of `fit_targets` to a `cotangent` of the flat coefficients."""
    schedule = apply_optimization_barrier(schedule)
    indices = range(len(schedule.levels))

    def transpose_level(index: int) -> Targets:
        is_active = level_index == index
        matrix = schedule.build_matrix(index)
        level_cotangent = cotangent[schedule.spaces.get_coefficient_indices(index)]
        targets = fits.transpose_fit(is_active, matrix, level_cotangent)
        return jax.tree.map(lambda target: jnp.where(level_index == index, target, 0.0), targets)

    level_targets = [transpose_level(index) for index in indices]
    split_targets = lambda targets: [schedule.select_targets(index, targets) for index in indices]
    return jax.linear_transpose(split_targets, [*map(get_targets, schedule.tiles)])(level_targets)[0]
