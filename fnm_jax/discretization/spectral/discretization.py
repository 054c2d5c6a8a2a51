"""Eigenpairs of the discrete solution operator, on a basis that grows against their residuals."""

import dataclasses
import math

import numpy as np
import scipy.linalg

from fnm_jax.context.rounding_error import compute_cancellation_error, compute_rounding_floor
from fnm_jax.discretization.collocation.block import (
    BlockDiscretization,
    BlockIterate,
    BlockState,
    build_pilot_target,
    embed_interior_rows,
)
from fnm_jax.discretization.collocation.greedy import GreedyEnrichment
from fnm_jax.discretization.collocation.reduced_basis import OrthonormalBasis, evaluate_neuron_rows
from fnm_jax.discretization.spectral.green import (
    build_green_rule,
    has_green_formula,
    integrate_green_matrices,
)
from fnm_jax.discretization.spectral.reduced import (
    apply_rayleigh_ritz,
    compute_invariant_subspace,
    rank_eigenvalues,
)
from fnm_jax.estimators.report import MAX_RELATIVE_ERROR
from fnm_jax.forms.equations import Tile
from fnm_jax.inputs.data import Data
from fnm_jax.networks.block import DerivativeTables, NetworkBlock
from fnm_jax.runtime.compiled import get_machine_epsilon
from fnm_jax.strong_form.tabulation import (
    FixedRule,
    SampledNorm,
    apply_equations,
    apply_mass,
)


@dataclasses.dataclass(eq=False)
class EigenIterate(BlockIterate):
    """The requested eigenpairs, followed by the guard vectors.

    Attributes:
        values: the requested eigenvalues of the shifted operator, in ascending order.
        functions: their eigenfunctions, and then the guard vectors.
        weights: the weight of each function's residual in the next step, and then that of the pilot problem.
    """

    values: np.ndarray
    functions: NetworkBlock
    weights: np.ndarray


@dataclasses.dataclass
class EigenDiscretization(BlockDiscretization[EigenIterate]):
    """The eigenvalues of (L + base_shift · mass)⁺ mass, corrected by a Rayleigh–Ritz step.

    That operator is a projection of a compact one, so a spurious mode has a large residual. Two further
    kinds of columns keep a true mode from being skipped: guard vectors, which are the next eigenpairs, and
    the pilot problem, whose source is the mass, so that its solution extends over the whole domain.

    Attributes:
        mass: the coefficient of λu.
        count: the number of eigenvalues.
        base_shift: has been added to them, and makes the operator positive definite.
        center: selects the shifted eigenvalues nearest to it. None selects the lowest.
        wavenumbers: a sample of the local wavenumber at `center`, if any.
        min_guard_count: the least number of guard vectors. There is a further one for each 4 eigenvalues.
        max_guard_residual: the largest relative residual of a guard vector, and of the pilot problem. It must
            also be below the guard's relative gap from the requested eigenvalues, or else below
            `guard_residual_ratio` times their residual.
        passive_weight: the weight of a guard vector that is accurate enough.
        cluster_gap: eigenvalues with a smaller relative gap share an eigenspace.
        zero_fraction: an eigenvalue is zero below this fraction of the shifted one, and below rtol.
        max_sensitivity: the relative error of an eigenvalue per relative residual, if none can be sampled.
        corrected_order, corrected_weight: Green's formula squares the error, apart from its quadrature. So an
            iterate that measures an earlier one is extrapolated with this order, and has this weight.
        min_noise_penalty: a mode may consist of rounding errors, as from the large phases of short waves, if
            the regularization is this fraction of its norm. If some modes are also overfitted or unresolved,
            the step is repeated, at most `max_noise_retries` times, with `noise_growth` times as much.
    """

    mass: Data
    count: int
    base_shift: float
    center: float | None
    wavenumbers: np.ndarray | None = None
    min_guard_count: int = 3
    max_guard_residual: float = 0.03
    guard_residual_ratio: float = 3.0
    passive_weight: float = 0.1
    cluster_gap: float = 1e-3
    zero_fraction: float = 1e-8
    max_sensitivity: float = 0.05
    corrected_order: float = 1.5
    corrected_weight: float = 0.5
    min_noise_penalty: float = 1e-4
    noise_growth: float = 30.0
    max_noise_retries: int = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        self._mode_count = self.count + self.min_guard_count + self.count // 4
        self.min_neurons = 2 * self._mode_count
        if self.collocation.max_neurons < self.min_neurons:
            raise ValueError(
                f"`count` = {self.count} needs at least {self.min_neurons} `neurons`, but the limit is "
                f"{self.collocation.max_neurons}."
            )

    def init(self) -> BlockState:
        state = super().init()
        self._has_green_formula = has_green_formula(state.greedy.stream.system.analysis)
        if self.collocation.dictionary is None and self.wavenumbers is not None:
            state.greedy.space.broad_proposal.wavenumbers = self.wavenumbers
        return state

    def solve_reduced(self, greedy: GreedyEnrichment, basis: OrthonormalBasis) -> EigenIterate:
        iterate, has_noise_mode = self._solve_and_validate(greedy, basis)
        for _ in range(self.max_noise_retries):
            if has_noise_mode:
                basis = basis.add_regularization(self.noise_growth * basis.regularization)
                retried, has_noise_mode = self._solve_and_validate(greedy, basis)
                iterate = min(iterate, retried, key=lambda each: (not each.is_complete, each.residual_norm))
        return iterate

    def _solve_and_validate(
        self, greedy: GreedyEnrichment, basis: OrthonormalBasis
    ) -> tuple[EigenIterate, bool]:
        """Return the iterate, and whether one of its modes seems to consist of rounding errors."""
        system, rng = greedy.stream.system, self.context.rng
        values, functions, training_norms = self._solve_collocation(greedy, basis)
        modes, pilot = np.split(functions.get_coefficients(), [-1])
        penalty = np.linalg.norm(modes * basis.regularization, axis=1).max()
        rule = build_green_rule(system, basis.neurons.build_network(modes[0], self.domain), rng)
        matrices = integrate_green_matrices(
            system.analysis, self.mass, rule, functions.replace_coefficients(modes), values
        )
        # The correction of a mode that is not resolved is meaningless, and could move it among the others.
        is_fitted = training_norms < self.max_guard_residual
        corrections = matrices.corrections * np.outer(is_fitted, is_fitted)
        gram = matrices.gram * (np.outer(is_fitted, is_fitted) | np.eye(len(values), dtype=bool))
        values, combinations = apply_rayleigh_ritz(values, gram, corrections, self.cluster_gap)
        ranks = rank_eigenvalues(values, self.center)
        order = np.concatenate([np.sort(ranks[: self.count]), ranks[self.count :]])
        values, modes = values[order], combinations[order] @ modes

        validation_rule = FixedRule.from_rule(system.rule, self.domain, rng)
        equations = dataclasses.replace(system, rule=validation_rule).sample(rng, 1)
        self._norm = SampledNorm.from_nodes(system, validation_rule.interior_nodes)
        residuals = self._compute_residuals(
            equations, functions.replace_coefficients(np.vstack([modes, pilot])), values
        )
        norms = np.linalg.norm(residuals, axis=1)
        is_resolved = norms <= self._compute_allowed_residuals(values, norms[: self.count].max())
        weights = np.where(is_resolved, self.passive_weight, 1.0)
        weights[: self.count] = 1
        requested = values[: self.count]
        # The error of the values is spread over the points, and so averages out of the eigenvalue.
        noise = compute_cancellation_error(np.linalg.norm(modes[: self.count], axis=1))
        norms_of_modes = self._norm.compute_norms(
            self._norm.evaluate(functions.replace_coefficients(modes[: self.count]))
        )
        noise *= math.sqrt(self._norm.weights.mean()) / norms_of_modes
        iterate = EigenIterate(
            basis.neurons,
            float(norms[: self.count].max()),
            float(training_norms[: self.count].max()),
            self.build_indicator(equations, weights[:, None] * residuals),
            self._compute_scales(values),
            self.max_sensitivity * np.abs(requested),
            np.abs(requested) * (noise + compute_rounding_floor(1.0)),
            bool(is_resolved.all()),
            requested,
            functions.replace_coefficients(modes),
            weights,
        )
        is_overfitted = norms[:-1].max() > greedy.schedule.overfitting_ratio * training_norms.max()
        is_partly_fitted = training_norms.min() < self.max_guard_residual**2 and not iterate.is_complete
        return iterate, bool(penalty > self.min_noise_penalty and (is_overfitted or is_partly_fitted))

    def compute_targets(self, greedy: GreedyEnrichment, tiles: list[Tile]) -> np.ndarray:
        last = self.iterates[-1]
        inertia = self._apply_mass(tiles, last.functions)
        inertia *= math.sqrt(len(tiles)) / np.linalg.norm(inertia, axis=1, keepdims=True)
        return last.weights[:, None] * np.vstack([inertia, build_pilot_target(tiles)])

    def measure_distances(self, iterate: EigenIterate, other: EigenIterate) -> np.ndarray:
        return np.abs(iterate.values - other.values)

    def bound_reference_errors(self, reference: EigenIterate) -> np.ndarray:
        if not self._has_green_formula:
            return super().bound_reference_errors(reference)
        return self.corrected_weight * self.extrapolate_errors(reference, self.corrected_order)

    def explain_failure(self, state: BlockState) -> str | None:
        if self.selected is None or self.selected.is_complete:
            return None
        return (
            "The neighboring modes are not resolved, so an eigenvalue may be skipped. Raise `neurons`, or "
            "lower `count` or `shift`."
        )

    def build_functions(self, iterate: EigenIterate) -> tuple[np.ndarray, np.ndarray]:
        """Return the coefficients of the requested eigenfunctions, and their relative L² error estimates.

        The value of largest magnitude of each is positive. Its error is its distance from the eigenspace.
        """
        norm: SampledNorm = self._norm
        values = norm.evaluate(iterate.functions)[: self.count]
        signs = np.sign(values[np.arange(self.count), np.abs(values).argmax(axis=1)])
        assert iterate.functions.coefficients is not None
        coefficients = signs[:, None] * iterate.functions.coefficients[: self.count]
        best = min(self.iterates, key=lambda other: other.residual_norm)
        others = [best] if iterate in self.select_comparisons(best) else self.select_comparisons(iterate)[:1]
        errors = np.full(self.count, iterate.residual_norm / self.cluster_gap**0.5)
        for other in others:
            root_weights = np.sqrt(norm.weights)
            other_values = norm.evaluate(other.functions) * root_weights
            for index, function in enumerate(values * root_weights):
                gaps = np.abs(iterate.values / iterate.values[index] - 1)
                # A guard vector may complete the eigenspace of an eigenvalue at either end.
                span = other_values[
                    np.append(gaps < self.cluster_gap, [True] * (self._mode_count - self.count))
                ]
                remainder = function - np.linalg.lstsq(span.T, function)[0] @ span
                errors[index] = np.linalg.norm(remainder) / np.linalg.norm(function)
            errors *= self.formula.safety_factor / abs(other.residual_norm / iterate.residual_norm - 1)
        return coefficients, np.minimum(errors, MAX_RELATIVE_ERROR)

    def _solve_collocation(
        self, greedy: GreedyEnrichment, basis: OrthonormalBasis
    ) -> tuple[np.ndarray, NetworkBlock, np.ndarray]:
        """Return the eigenvalues, their functions with the pilot's last, and their training residuals."""
        stiffness = basis.transform_rows(evaluate_neuron_rows(greedy.stream, basis))
        inertia = basis.transform_rows(self._apply_mass(basis.tiles, basis.neurons))
        # The Gram matrix differs from the identity by the rounding errors of the basis.
        factors = scipy.linalg.lu_factor(stiffness @ stiffness.T + basis.build_penalty())
        operator = scipy.linalg.lu_solve(factors, stiffness @ inertia.T)
        values, vectors = compute_invariant_subspace(operator, self._mode_count, self.center)
        pilot_target = np.concatenate([group.target for tile in basis.tiles for group in tile])
        pilot = scipy.linalg.lu_solve(factors, stiffness @ pilot_target)
        residuals = vectors @ stiffness - values[:, None] * vectors @ inertia
        functions = basis.build_functions(np.vstack([vectors, pilot]))
        return values, functions, np.linalg.norm(residuals, axis=1)

    def _compute_residuals(self, equations: Tile, functions: NetworkBlock, values: np.ndarray) -> np.ndarray:
        """Return the relative residuals of the modes, and then that of the pilot problem."""
        tables = DerivativeTables(functions)
        left_sides = np.hstack([apply_equations(group, tables.evaluate_partials) for group in equations])
        inertia = embed_interior_rows(
            [equations], lambda group: apply_mass(group, self.mass, self.context.problem, tables)
        )
        pilot_target = np.concatenate([group.target for group in equations])
        right_sides = np.vstack([values[:, None] * inertia[:-1], pilot_target])
        return (left_sides - right_sides) / np.linalg.norm(right_sides, axis=1, keepdims=True)

    def _apply_mass(self, tiles: list[Tile], functions: NetworkBlock) -> np.ndarray:
        return embed_interior_rows(
            tiles, lambda group: apply_mass(group, self.mass, self.context.problem, functions)
        )

    def _compute_allowed_residuals(self, values: np.ndarray, residual_norm: float) -> np.ndarray:
        """Return the largest relative residual of each mode, and of the pilot, that rules out a skip."""
        distances = np.abs(values - (self.center or 0.0))
        gaps = (distances - distances[: self.count].max()) / np.abs(values)
        allowed = np.maximum(gaps, self.guard_residual_ratio * residual_norm)
        return np.minimum(np.append(allowed, np.inf), self.max_guard_residual)

    def _compute_scales(self, values: np.ndarray) -> np.ndarray:
        """Return the magnitude of each requested eigenvalue. For a zero one, it is the smallest other."""
        magnitudes = np.abs(values - self.base_shift)
        fraction = max(min(self.zero_fraction, self.context.criteria.rtol or 1), 100 * get_machine_epsilon())
        is_zero = magnitudes <= fraction * np.abs(values)
        smallest = magnitudes[~is_zero].min() if not is_zero.all() else abs(self.base_shift)
        return np.where(is_zero, smallest, magnitudes)[: self.count]
