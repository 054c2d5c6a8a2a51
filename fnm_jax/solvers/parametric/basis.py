"""The solve and the error estimate of many members on one basis, in NumPy or under tracing.

The basis is orthonormal for a reference operator, whose rows are the test functions of a Petrov–Galerkin
projection. A member's projected matrix is then the identity plus a perturbation, and a Krylov iteration on it
needs no further preconditioner. It runs in float32, inside a defect correction in the working precision.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import equinox as eqx
import numpy as np

from fnm_jax.context.rounding_error import (
    CONSTANT_FLOOR_RATIO,
    compute_cancellation_error,
    compute_rounding_floor,
)
from fnm_jax.estimators.residual import StabilityEstimate
from fnm_jax.inputs.programs import MemberKernel
from fnm_jax.linalg.krylov import solve_bicgstab
from fnm_jax.runtime.arrays import Array, xp
from fnm_jax.runtime.compiled import get_machine_epsilon
from fnm_jax.solution.solution import Result
from fnm_jax.solvers.parametric.correction import Iterate, IterationSettings, correct_defects
from fnm_jax.solvers.parametric.family import count_members
from fnm_jax.solvers.parametric.sampling import DataTest, MemberBatch, select_tiles, stack_targets
from fnm_jax.solvers.parametric.tables import OperatorTables
from fnm_jax.solvers.termination import classify_error
from fnm_jax.strong_form.sampling import TILES_PER_BATCH


class MemberEquations(NamedTuple):
    """The members' weights, as `OperatorTables.compute_deviations` gives them, and their targets."""

    deviations: Array
    targets: Array
    is_covered: Array  # see `OperatorTables.covers`


class MemberSolutions(NamedTuple):
    """The outcome of `SharedBasis.solve`. The first axis of each array runs over members.

    Attributes:
        coordinates: in the orthonormal basis.
        coefficients: those of the neurons.
        error_estimate: the estimated relative error.
        error_ratio: the estimated error divided by the tolerance.
        result: a `Result`, as an integer.
        residual: on the validation equations, scaled so that its norm is that of the continuous residual.
        training_norm: the residual norm on the training equations.
        initial_norm: the residual norm of the zero function.
        target_norm: the residual norm at which the tolerance would be met. It is NaN for a member that no
            wider basis would serve.
        is_supported: false if the operator may be singular, which these estimates do not cover.
        has_converged: false if the operator is too far from the reference.
    """

    coordinates: Array
    coefficients: Array
    error_estimate: Array
    error_ratio: Array
    result: Array
    residual: Any
    training_norm: Array
    initial_norm: Array
    target_norm: Array
    is_supported: Array
    has_converged: Array


class SharedBasis(eqx.Module):
    """An orthonormal basis, with all that its members' solves need.

    Attributes:
        samplers: one for each batch of tiles.
        jet_tables: for each sampler, the jets that it reads, of shape (functions, jet, points).
        training, validation: the operators on those equations.
        test_rows: the duals of the reference's training rows, of shape (functions, equations).
        regularization: the projected Tikhonov term, of shape (functions, functions).
        iteration: the terms of `training` that vary among the sample members, in float32, with `test_rows`
            as its reference.
        iteration_entries: their indices among the entries of `training`.
        values: the functions at the nodes of the error norm, times the roots of the weights.
        unit_values: the same for u = 1.
        max_value_norm: the largest norm of a function with unit coordinates: the reference's ‖L⁻¹‖.
        coefficients: each function as a combination of the neurons, of shape (functions, neurons).
        initial_coordinates: where Newton's method starts. None means that the problem is linear.
        tolerances: `rtol` and `atol`.
        data_test: finds the members whose data the points cannot resolve. None if there can be none.
        tile_counts: the numbers of training and validation tiles.
        component_count: the number of components, which follow one another in `values`.
    """

    samplers: tuple[MemberKernel, ...]
    jet_tables: tuple[Sequence[Array], ...]
    training: OperatorTables
    validation: OperatorTables
    test_rows: Array
    regularization: Array
    iteration: OperatorTables
    iteration_entries: Array
    values: Array
    unit_values: Array
    max_value_norm: Array
    coefficients: Array
    initial_coordinates: Array | None
    tolerances: Array
    data_test: DataTest | None
    tile_counts: tuple[int, int] = eqx.field(static=True)
    component_count: int = eqx.field(static=True, default=1)
    settings: IterationSettings = eqx.field(static=True, default=IterationSettings())

    @np.errstate(all="ignore")
    def solve(self, parameters: Any) -> MemberSolutions:
        """Solve the members whose `parameters` have one row each, and estimate their errors."""
        initial = self.initial_coordinates
        if initial is None:
            batches = self.sample(parameters, None)
            equations = self.select_training(batches)
            iterate, has_converged = self.solve_linear(equations)
            has_converged &= equations.is_covered
        else:
            member_count = count_members(parameters)
            linearize = lambda coordinates: self.select_training(
                self.sample(parameters, coordinates, self.tile_counts[0])
            )
            iterate, has_converged = self._iterate(linearize, xp.tile(initial[None], (member_count, 1)))
            batches = self.sample(parameters, iterate.coordinates)
        solutions = self._assess(iterate, has_converged, batches)
        if self.data_test is None:
            return solutions
        is_unresolved = self.data_test(parameters)
        return solutions._replace(
            error_estimate=xp.where(is_unresolved, np.nan, solutions.error_estimate),
            result=xp.where(is_unresolved, int(Result.invalid_data), solutions.result),
            target_norm=xp.where(is_unresolved, np.nan, solutions.target_norm),
        )

    def sample(
        self, parameters: Any, coordinates: Array | None, tile_count: int | None = None
    ) -> list[MemberBatch]:
        """Sample the members on the first `tile_count` tiles, or on all.

        A nonlinear problem is linearized at the functions with these `coordinates`.
        """
        batch_count = -(-(tile_count or sum(self.tile_counts)) // TILES_PER_BATCH)
        return [
            sampler(parameters, [xp.tensordot(coordinates, table, 1) for table in tables])
            for sampler, tables in zip(self.samplers[:batch_count], self.jet_tables, strict=False)
        ]

    def select_training(self, batches: list[MemberBatch]) -> MemberEquations:
        return _select_equations(self.training, batches, 0, self.tile_counts[0])

    def select_validation(self, batches: list[MemberBatch]) -> MemberEquations:
        return _select_equations(self.validation, batches, self.tile_counts[0], sum(self.tile_counts))

    def solve_linear(self, equations: MemberEquations) -> tuple[Iterate, Array]:
        """Return the projected solutions of the training `equations`, and which of them have converged."""
        defect = equations.targets @ self.test_rows.T
        # That is the solution for the reference operator, whose size sets the first tolerance.
        norms = (
            xp.compute_row_norms(defect),
            self._compute_max_defect(defect),
            xp.compute_row_norms(equations.targets),
        )
        return self._iterate(equations, Iterate(0 * defect, defect, *norms))

    def compute_centered_norms(self, values: Array) -> Array:
        """Return ‖u − mean u‖ for functions with these weighted `values`, of shape (members, nodes)."""
        unit = self.unit_values.reshape(self.component_count, -1)[0]
        means = values.reshape(-1, len(unit)) @ unit / (unit @ unit)
        return xp.compute_row_norms(values - xp.outer(means, unit).reshape(values.shape))

    def apply_projected(self, deviations: Array, coordinates: Array) -> Array:
        """Multiply by each member's projected matrix in float32, given its entries of `iteration`."""
        if not deviations.size:
            return coordinates
        return (
            coordinates
            + self.iteration.apply_perturbation(deviations, coordinates) @ self.iteration.reference.T
        )

    def select_iteration_entries(self, deviations: Array) -> Array:
        return xp.take(deviations.astype(np.float32), self.iteration_entries, axis=1)

    def _iterate(self, problem: Any, initial: Iterate | Array) -> tuple[Iterate, Array]:
        """Correct `initial`. `problem` is `MemberEquations`, or a function that linearizes at coordinates."""
        is_linear = isinstance(problem, MemberEquations)
        fixed_deviations = self.select_iteration_entries(problem.deviations) if is_linear else None

        def evaluate(coordinates: Array) -> Iterate:
            deviations, targets, _ = problem if is_linear else problem(coordinates)
            residual = targets - self.training.apply(deviations, coordinates)
            defect = residual @ self.test_rows.T - coordinates @ self.regularization
            return Iterate(
                coordinates,
                defect,
                xp.compute_row_norms(defect),
                self._compute_max_defect(coordinates),
                xp.compute_row_norms(residual),
                None if is_linear else self.select_iteration_entries(deviations),
            )

        initial = initial if isinstance(initial, Iterate) else evaluate(initial)
        return correct_defects(self.settings, evaluate, self.apply_projected, initial, fixed_deviations)

    def _compute_max_defect(self, coordinates: Array) -> Array:
        rtol, atol = self.tolerances
        allowed_errors = atol + rtol * self.compute_centered_norms(coordinates @ self.values)
        attainable = (
            self.settings.min_relative_defect * get_machine_epsilon() * xp.compute_row_norms(coordinates)
        )
        return xp.maximum(attainable, self.settings.algebraic_fraction * allowed_errors / self.max_value_norm)

    def _assess(self, iterate: Iterate, has_converged: Array, batches: list[MemberBatch]) -> MemberSolutions:
        coordinates, formula, equations = (
            iterate.coordinates,
            StabilityEstimate(),
            self.select_validation(batches),
        )
        root_tile_count = np.sqrt(self.tile_counts[1])
        has_converged = has_converged & equations.is_covered
        residuals, values = self._evaluate_truncations(equations, coordinates)
        residual_norms = (
            xp.stack([xp.compute_row_norms(residual) for residual in residuals], axis=1) / root_tile_count
        )
        distances = xp.stack([xp.compute_row_norms(other - values[-1]) for other in values[:-1]], axis=1)
        residual_norm, norm = residual_norms[:, -1], distances[:, 0]
        centered_norm, floor = self.compute_centered_norms(values[-1]), compute_rounding_floor(norm)
        coefficients = coordinates @ self.coefficients
        # The coefficients are sums that cancel too.
        summands = coordinates * xp.compute_row_norms(self.coefficients)[None]
        summand_norm = self.settings.cancellation_safety_factor * xp.compute_row_norms(summands)
        unit_norm = xp.compute_row_norms(self.unit_values)
        constant_norm = batches[0].constant_norm
        errors = [
            formula.estimate_error(residual_norm, residual_norms[:, :-1], distances, norm),
            self.settings.smooth_safety_factor
            * self._estimate_smooth_error(equations.deviations, residuals[-1]),
            compute_cancellation_error(xp.compute_row_norms(coefficients) + summand_norm) * unit_norm,
            # If the operator nearly annihilates constants, the residual's sampling noise shifts the solution.
            residual_norm * unit_norm / constant_norm / np.sqrt(self.training.reference.shape[1]),
        ]
        error = xp.maximum(floor, xp.compute_row_norms(xp.stack(errors, axis=1)))
        rtol, atol = self.tolerances
        tolerance = atol + rtol * centered_norm
        # A small residual can hide a nearly resonant mode, or a constant in the null space.
        is_supported = (constant_norm > 0) & ~xp.stack([batch.is_indefinite for batch in batches]).any(axis=0)
        # The defect is left in the error with an unknown amplification, unless the iteration has converged.
        is_trusted = is_supported & equations.is_covered & (has_converged | (error > tolerance))
        error = xp.where(is_trusted, error, np.inf)
        result = classify_error(
            error, tolerance, centered_norm, floor, is_stagnated=False, balances_load=False
        )
        scale = xp.where(centered_norm > CONSTANT_FLOOR_RATIO * floor, centered_norm, norm)
        estimate = xp.fmin(formula.max_relative_error, error / xp.where(scale > 0, scale, 1.0))
        is_valid = xp.isfinite(residual_norms[:, 0]) & xp.isfinite(constant_norm)
        can_improve = has_converged & ((result == Result.successful) | (result == Result.width_reached))
        return MemberSolutions(
            coordinates,
            coefficients,
            xp.where(is_valid, estimate, np.nan),
            error / tolerance,
            xp.where(is_valid, result, int(Result.invalid_data)),
            residuals[-1] / root_tile_count,
            cast(Array, iterate.residual_norm) / np.sqrt(self.tile_counts[0]),
            residual_norms[:, 0],
            xp.where(can_improve, residual_norm * tolerance / error, np.nan),
            is_supported,
            has_converged,
        )

    def _evaluate_truncations(
        self, equations: MemberEquations, coordinates: Array
    ) -> tuple[list[Any], list[Any]]:
        """Return the validation residuals and the values of zero, of each truncation, and of the solution."""
        size = coordinates.shape[1]
        bounds = [0, *sorted(round(fraction * size) for fraction in self.settings.truncation_fractions), size]
        residuals, values = [equations.targets], [np.zeros((len(coordinates), len(self.unit_values)))]
        for functions in map(slice, bounds, bounds[1:]):
            tables = self.validation.select_functions(functions)
            residuals.append(residuals[-1] - tables.apply(equations.deviations, coordinates[:, functions]))
            values.append(values[-1] + coordinates[:, functions] @ self.values[functions])
        return residuals, values

    def _estimate_smooth_error(self, deviations: Array, residual: Array) -> Array:
        """Solve the residual equation on the leading functions, and return the norm of that correction."""
        settings = self.settings
        functions = slice(
            max(settings.smooth_mode_count, round(settings.smooth_mode_fraction * len(self.values)))
        )
        tables = self.validation.select_functions(functions).convert(np.float32)
        deviations, defect = deviations.astype(np.float32), residual @ self.validation.reference[functions].T
        scales = xp.compute_row_norms(defect)[:, None]
        defect = (defect / xp.where(scales > 0, scales, 1.0)).astype(np.float32)
        correction = solve_bicgstab(
            lambda deviations, direction: tables.apply(deviations, direction) @ tables.reference.T,
            deviations,
            defect,
            settings.smooth_rtol * xp.compute_row_norms(defect),
            settings.max_krylov_steps,
        )
        return xp.compute_row_norms(scales * correction @ self.values[functions])


def _select_equations(
    tables: OperatorTables, batches: list[MemberBatch], start: int, stop: int
) -> MemberEquations:
    tiles = select_tiles(batches, start, stop)
    member_count = len(batches[0].constant_norm)
    deviations = tables.compute_deviations(tiles, member_count)
    return MemberEquations(deviations, stack_targets(tiles, member_count), tables.covers(tiles, member_count))
