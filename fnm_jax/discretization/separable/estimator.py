"""The error estimate of a sum of products: the residual on finer meshes, under a Kronecker sum's inverse."""

import dataclasses
import math
from typing import NamedTuple

from fnm_jax.context.rounding_error import compute_rounding_floor
from fnm_jax.context.solve_context import SolveContext
from fnm_jax.discretization.separable.assembly import ProductSpace
from fnm_jax.discretization.separable.data_error import DataErrorEstimator
from fnm_jax.discretization.separable.low_modes import LowModes
from fnm_jax.discretization.separable.point_values import PointControl
from fnm_jax.linalg.trains.functions import FunctionTrain


class Measurement(NamedTuple):
    """The norms of one iterate, per volume. All but `l2_residual` are in the norm of the tolerance.

    Attributes:
        residual: the norm of the preconditioned residual in the enriched space.
        effectivity: the distance to the previous iterate, divided by the sum of both `residual`s.
        data_error: the bound on the effect of the data's compression.
        data_name: the argument that contributes most to it.
        error: the estimate, which includes `data_error`.
        tolerance: the error allowed. It is never below `rounding_floor`.
        point_excess: the ratio of the error at interior points to its limit, if `error` meets `tolerance`.
    """

    function: FunctionTrain
    residual: float
    l2_residual: float
    effectivity: float
    data_error: float
    data_name: str
    error: float
    tolerance: float
    point_excess: float
    centered_norm: float
    rounding_floor: float

    @property
    def reported_error(self) -> float:
        """The estimate, or the multiple of the tolerance by which the values at points miss their limit."""
        return self.error if self.point_excess <= 1 else self.point_excess * self.tolerance

    @property
    def target(self) -> float:
        """The error to aim at. The values at points converge more slowly than the norm."""
        if self.point_excess <= 1:
            return self.tolerance
        return max((self.error - self.data_error) / (2 * self.point_excess) ** 2, self.rounding_floor)


@dataclasses.dataclass(frozen=True)
class SeparableEstimator:
    """All integrals are exact, so rare points that carry the norm count in full.

    If the operator is a Kronecker sum, the preconditioned residual is the error against the solution in the
    enriched space. Otherwise the distances between iterates calibrate it.

    Attributes:
        safety_factor: multiplies the residual's norm, for the error outside the enriched space.
        min_spectral_ratio: a dominant bound on the data's error is sharpened by sampling if the lowest modes'
            eigenvalues span this ratio. In high dimension they do not.
    """

    context: SolveContext
    safety_factor: float
    point_control: PointControl
    min_spectral_ratio: float = 2.0

    def measure(
        self, space: ProductSpace, function: FunctionTrain, previous: Measurement | None
    ) -> Measurement:
        """Measure `function` in the enriched `space`. `previous` must belong to the same form."""
        form, criteria, preconditioner = space.form, self.context.criteria, space.system.preconditioner
        power = 1 if criteria.norm == "energy" else 2

        def compute_norm(train: FunctionTrain) -> float:
            return train.compute_norm() if power == 2 else math.sqrt(abs(space.compute_energies(train)[0]))

        unknown = space.interpolate(function)
        residual_train = space.system.compute_residual(unknown)
        energy_residual, l2_residual = preconditioner.compute_dual_norms(residual_train)
        residual = l2_residual if power == 2 else energy_residual
        if form.dirichlet:
            # The enriched space interpolates the boundary values at other nodes.
            boundary_change = space.build_function(unknown).subtract(function)
            l2_residual += boundary_change.compute_norm()
            residual += compute_norm(boundary_change)
        norm = function.compute_norm() * preconditioner.min_eigenvalue ** (1 - power / 2)
        rounding_floor = compute_rounding_floor(norm) * math.sqrt(len(function.cores))
        effectivity, factor = 1.0, 1.0
        if previous is not None and not form.is_kronecker_sum:
            distance = compute_norm(function.subtract(previous.function))
            effectivity = distance / (previous.residual + residual + rounding_floor or 1.0)
            factor = max(math.sqrt(form.diffusion_contrast), effectivity, previous.effectivity)
            if form.min_reaction < 0:
                # In high dimension the context's polynomials are too few to see a resonance.
                amplification = max(1 / self.context.stability_margin, space.estimate_resonance_factor())
                factor, rounding_floor = max(factor, amplification), amplification * rounding_floor
        centered_norm = compute_norm(function.subtract_mean())
        atol = criteria.atol / math.sqrt(self.context.problem.domain.volume)
        tolerance = max(atol + criteria.rtol * centered_norm, rounding_floor)
        discrete_error = factor * self.safety_factor * residual + rounding_floor
        data_estimator = DataErrorEstimator(space, function, power, preconditioner.min_eigenvalue)
        bound, name = data_estimator.estimate()
        modes = LowModes(space, power) if factor * bound > discrete_error else None
        if modes is not None and modes.eigenvalues[-1] < self.min_spectral_ratio * modes.eigenvalues[0]:
            modes = None
        if modes is not None or discrete_error + factor * bound <= tolerance:
            bound, name = data_estimator.estimate(self.context.rng, modes)
        errors = factor * bound, name, discrete_error + factor * bound
        point_excess = 0.0
        if power == 2 and errors[-1] <= tolerance and criteria.has_tolerance:
            point_excess = self.point_control.measure_excess(space, function, residual_train, tolerance)
        limits = tolerance, point_excess, centered_norm, rounding_floor
        return Measurement(function, residual, l2_residual, effectivity, *errors, *limits)
