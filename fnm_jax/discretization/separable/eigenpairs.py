"""The lowest eigenpairs on a box, as members of one tensor train."""

import math
from typing import NamedTuple

import numpy as np

from fnm_jax.context.rounding_error import compute_rounding_floor
from fnm_jax.context.solve_context import SolveContext
from fnm_jax.discretization.interface import Discretization
from fnm_jax.discretization.separable.assembly import ROUNDING_RTOL, ProductSpace
from fnm_jax.discretization.separable.compression import FormCompressor
from fnm_jax.discretization.separable.data_error import describe_data_failure, measure_guided_error
from fnm_jax.discretization.separable.options import FORMULATION, SeparableOptions
from fnm_jax.discretization.separable.terms import SeparableTerm
from fnm_jax.estimators.report import MAX_RELATIVE_ERROR, ErrorReport
from fnm_jax.inputs.data import Data
from fnm_jax.linalg.trains import algebra
from fnm_jax.linalg.trains.algebra import Train
from fnm_jax.linalg.trains.alternating import KroneckerSum, TrainSystem, sweep_both_ways
from fnm_jax.linalg.trains.eigenvalues import build_lowest_products, solve_local_eigenproblem
from fnm_jax.linalg.trains.functions import AxisMesh, FunctionTrain
from fnm_jax.linalg.trains.networks import build_network
from fnm_jax.solution.records import HistoryEntry

# Further eigenvectors that keep the last requested one from being skipped. A ground state needs none.
GUARD_COUNT = 3
# An eigenvalue counts as zero below this fraction of the preconditioner's gap.
ZERO_FRACTION = 1e-8


class EigenIterate(NamedTuple):
    """The state after one step. The arrays have one entry for each requested eigenvalue.

    Attributes:
        members: the eigenfunctions and the guard vectors, as the left rank index of the first core.
        residuals: the squared dual norms of the residuals, which estimate the errors of `values`.
        l2_residuals: the norms of the preconditioned residuals, relative to those of the functions.
        effectivity: the change of `values` in this step, divided by the earlier `residuals`.
        data_errors: bounds on the effect of the data's compression, to which `data_name` contributes most.
        excesses: for each step so far, the largest ratio of a residual to its tolerance.
    """

    members: FunctionTrain
    values: np.ndarray
    residuals: np.ndarray
    l2_residuals: np.ndarray
    effectivity: float
    data_errors: np.ndarray
    data_name: str
    excesses: tuple[float, ...]
    report: ErrorReport
    is_complete: bool = True  # `run_block_solver` reads this


class SeparableEigenDiscretization(Discretization[EigenIterate | None]):
    """Sweeps that solve a small eigenproblem for each core.

    Args:
        context: the solve. Its problem is symmetric, and has zero data.
        options: the tuning values.
        mass: the coefficient of λu.
        count: the number of eigenvalues.

    Attributes:
        selected: the last iterate that has a calibrated estimate.
    """

    formulation = FORMULATION

    def __init__(self, context: SolveContext, options: SeparableOptions, mass: Data, count: int) -> None:
        self.context = context
        self.covered_features = context.features
        self.selected: EigenIterate | None = None
        self._options = options
        self._count = count
        self._member_count = count + GUARD_COUNT * (count > 1)
        compressor = FormCompressor(context, options.approximator, options.get_data_rtol(context) / 10)
        self._mass_term = compressor.compress_field("mass", mass)
        self._mean_mass = self._mass_term.compute_mean()
        self._form = compressor.compress()._replace(auxiliary_terms=(self._mass_term,))

    def init(self) -> None:
        return None

    def step(self, state: EigenIterate | None) -> EigenIterate:
        options = self._options
        if state is None:
            atol, meshes = options.max_reduction / math.sqrt(self._mean_mass), self._build_initial_meshes()
        else:
            error = state.report.error / self._get_tolerance_scale()
            l2_error = float(state.l2_residuals.max()) / math.sqrt(self._mean_mass)
            atol = options.get_truncation_tolerance(np.sqrt(state.excesses).tolist(), l2_error, error**-0.5)
            meshes = options.refiner.refine(state.members, options.tail_ratio * atol)
        space = ProductSpace(self._form, meshes)
        system = self._build_system(space)
        if state is None:
            train = build_lowest_products(system.preconditioner, self._member_count)
        else:
            train = space.interpolate(state.members)
        sweep_options = options.build_sweep_options(self.context, algebra.get_max_rank(train), atol)
        if sweep_options.max_rank < self._member_count:
            raise ValueError(f"`count` = {self._count} needs at least {self._member_count} `neurons`.")
        # Each core could multiply the rank by the member count, mostly with what has not converged yet.
        step_rank = min(
            sweep_options.max_rank,
            algebra.get_max_rank(train) + 3 * sweep_options.enrichment_rank + self._member_count,
        )
        train = sweep_both_ways(
            system, train, sweep_options._replace(max_rank=step_rank, solve_local=solve_local_eigenproblem)
        )
        iterate = self._measure(space.build_function(train), state, sweep_options.max_rank)
        self.selected = None if state is None else iterate
        return iterate

    def get_report(self, state: EigenIterate | None) -> ErrorReport | None:
        return None if state is None or len(state.excesses) < 2 else state.report

    def explain_failure(self, state: EigenIterate | None) -> str | None:
        is_data_limited = state is not None and (state.data_errors > state.residuals).any()
        return describe_data_failure(state.data_name) if state is not None and is_data_limited else None

    def build_functions(self, iterate: EigenIterate) -> list[tuple[FunctionTrain, float]]:
        """Return each eigenfunction, with ∫ mass · u² = 1, and the estimate of its relative L² error."""
        functions = []
        for index, residual in enumerate(iterate.l2_residuals):
            function = _select_member(iterate.members, index)
            scale = math.copysign(self.context.problem.domain.volume**-0.5, function.compute_mean())
            cores = algebra.truncate(algebra.scale_train(function.cores, scale), rtol=residual / 100)
            estimate = self._options.safety_factor * iterate.effectivity * residual
            functions.append((function._replace(cores=cores), min(estimate, MAX_RELATIVE_ERROR)))
        return functions

    def _get_tolerance_scale(self) -> float:
        """Return the value of a report's error at which the tolerance is met, or at which to aim."""
        return self.context.criteria.compute_tolerance(1.0) or compute_rounding_floor(1.0)

    def _build_initial_meshes(self) -> list[AxisMesh]:
        """Return meshes on each of which the members could all be different one-dimensional modes."""
        meshes = self._options.build_first_meshes(self.context, self._form)
        min_degree = 2 * self._member_count ** (1 / min(2, len(meshes))) + self._member_count // 2 + 2
        return [AxisMesh(mesh.breakpoints, np.maximum(mesh.degrees, int(min_degree))) for mesh in meshes]

    def _build_system(self, space: ProductSpace) -> TrainSystem:
        """Return the operators and then the mass, with a preconditioner for the operator minus λ · mass."""
        diagonals = [axis.eigenvalues - axis.eigenvalues[0] for axis in space.axes]
        gap = min(diagonal[1] for diagonal in diagonals)
        # Two nearly equal eigenvalues on one axis, as in a double well, do not set the scale.
        gap = max(gap, min(diagonal[2] for diagonal in diagonals) / 10)
        diagonals[0] = diagonals[0] + gap
        operators = [*space.system.operators, space.assemble_operator(self._mass_term)]
        return TrainSystem(operators, [], KroneckerSum(diagonals, gap))

    def _measure(self, members: FunctionTrain, previous: EigenIterate | None, max_rank: int) -> EigenIterate:
        options, criteria = self._options, self.context.criteria
        space = ProductSpace(self._form, list(map(options.refiner.enrich, members.meshes)))
        system = self._build_system(space)
        rows, names = [], []
        for index in range(self._count):
            function = _select_member(members, index)
            unknown = algebra.truncate(space.interpolate(function), rtol=ROUNDING_RTOL)
            *products, inertia = (algebra.apply_operator(operator, unknown) for operator in system.operators)
            energies = [algebra.compute_inner_product(unknown, product) for product in products]
            weight = algebra.compute_inner_product(unknown, inertia)
            value = sum(energies) / weight
            residual = algebra.add_trains(*products, algebra.scale_train(inertia, -value))
            dual_norm, l2_norm = system.preconditioner.compute_dual_norms(residual)
            data_error, name = self._bound_data_error(space, function, unknown, value)
            rounding = compute_rounding_floor(np.abs(energies).sum()) * len(unknown)
            norm = algebra.compute_norm(unknown)
            rows.append(
                (value, dual_norm**2 / weight, l2_norm / norm, data_error / weight, rounding / weight)
            )
            names.append(name)
        values, residuals, l2_residuals, data_errors, roundings = np.array(rows).T
        effectivity = factor = math.sqrt(self._form.diffusion_contrast)
        if previous is not None:
            changes = abs(values - previous.values) / (residuals + previous.residuals + roundings + 1e-300)
            effectivity = max(effectivity, float(changes.max()))
            factor = max(effectivity, previous.effectivity)
        errors = options.safety_factor**2 * factor * residuals + data_errors + roundings
        gap = system.preconditioner.min_eigenvalue / self._mean_mass
        is_zero = abs(values) <= ZERO_FRACTION * gap
        scales = np.where(is_zero, abs(values[~is_zero]).min() if not is_zero.all() else gap, abs(values))
        tolerances = (
            criteria.compute_tolerance(scales)
            if criteria.has_tolerance
            else scales * self._get_tolerance_scale()
        )
        excesses = (*(previous.excesses if previous else ()), float((residuals / tolerances).max()))
        network = build_network(_select_member(members, 0))
        self.context.update_progress(len(network.coefficients))
        is_rank_limited = algebra.get_max_rank(members.cores) >= max_rank and options.is_slow(excesses)
        is_limited = (data_errors + roundings > np.maximum(tolerances, errors / 2)).any()
        report = ErrorReport(
            [HistoryEntry(network, math.nan, min(float((errors / scales).max()), MAX_RELATIVE_ERROR))],
            np.array([(errors / tolerances).max() * self._get_tolerance_scale()]),
            0,
            1.0,
            float((roundings / tolerances).max()) * self._get_tolerance_scale(),
            0.0,
            stagnated=bool(
                is_limited or (options.is_slow(excesses, options.max_slow_steps) and not is_rank_limited)
            ),
            is_final=is_rank_limited,
            point_count=space.point_count,
        )
        name = names[int(data_errors.argmax())]
        return EigenIterate(
            members, values, residuals, l2_residuals, effectivity, data_errors, name, excesses, report
        )

    def _bound_data_error(
        self, space: ProductSpace, function: FunctionTrain, unknown: Train, value: float
    ) -> tuple[float, str]:
        """Return the first-order change of the energy by the coefficients' errors, and the largest's name."""
        bounds = [(0.0, "")]
        mass_term: SeparableTerm = self._mass_term._replace(weights=value * self._mass_term.weights)
        for term in (*self._form.operator_terms, mass_term):
            if term.approximation is not None and term.weights.any():
                unit = FunctionTrain.from_constant(*term.approximation.target.boxes[0], 1.0)
                operator = space.assemble_operator(term._replace(coefficient=unit))
                energy = algebra.compute_inner_product(unknown, algebra.apply_operator(operator, unknown))
                error = measure_guided_error(term.approximation, function, self.context.rng)
                bounds.append((abs(energy) * error, term.name))
        return sum(bound for bound, _ in bounds), max(bounds)[1]


def _select_member(members: FunctionTrain, index: int) -> FunctionTrain:
    first, *others = members.cores
    return members._replace(cores=[first[index : index + 1], *others])
