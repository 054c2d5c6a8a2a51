"""Newton's method on the coefficients of a trial space. A linear problem takes one step."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fnm_jax.discretization.collocation.trial_space import TrialSpace
from fnm_jax.estimators.residual import ResidualErrorEstimator
from fnm_jax.linalg.newton import Newton

Coefficients = list[np.ndarray]
# The coefficients that fit the linearized equations, and the norm of their training residual.
LinearFit = tuple[Coefficients, float]


class NewtonIterate(NamedTuple):
    coefficients: Coefficients
    residual_norm: float  # on validation points
    training_norm: float  # of the linearized equations
    linearized_norm: float = 0.0  # of the same on validation points, if it was measured


@dataclasses.dataclass
class NewtonFit:
    """Damped Newton steps, whose merit is the residual on validation points.

    Attributes:
        max_failures: the method has diverged if it fails in so many solves in a row without progress.
        training_residual_ratio: it has converged once the validation residual is below this many times the
            training residual of the linearization,
        linearized_residual_ratio: or this many times its validation residual. Only a wide fit measures that.
    """

    newton: Newton = Newton(max_steps=12, max_backtracking_steps=4)
    max_failures: int = 3
    training_residual_ratio: float = 3.0
    linearized_residual_ratio: float = 1.5
    _failure_count: int = dataclasses.field(default=0, init=False)

    @property
    def has_diverged(self) -> bool:
        return self._failure_count >= self.max_failures

    def solve(
        self,
        space: TrialSpace,
        estimator: ResidualErrorEstimator,
        fit_linearization: Callable[[], LinearFit],
        tile_count: int,
        narrow_neurons: int,
    ) -> NewtonIterate:
        """Iterate from `space.coefficients`, and replace them by the result.

        Args:
            space: the neurons. `fit_linearization` may add some.
            estimator: measures each iterate, which linearizes the equations there.
            fit_linearization: fits the present equations.
            tile_count: the number of validation tiles.
            narrow_neurons: above this width, a fit counts as wide.
        """
        is_linear = estimator.stream.system.analysis.linear

        def apply_step(current: NewtonIterate, step: LinearFit, length: float) -> NewtonIterate:
            fitted_coefficients, training_norm = step
            pairs = zip(space.pad_coefficients(current.coefficients), fitted_coefficients, strict=True)
            coefficients = [new if length == 1 else old + length * (new - old) for old, new in pairs]
            networks, linearized_norm = space.build_networks(coefficients), 0.0
            if not is_linear and length == 1 and space.neuron_count > narrow_neurons:
                linearized_norm = estimator.measure(networks, tile_count, relinearize=False)
            residual_norm = estimator.measure(networks, tile_count)
            return NewtonIterate(coefficients, residual_norm, training_norm, linearized_norm)

        def is_converged(_: NewtonIterate, trial: NewtonIterate) -> bool:
            # Once the linearization is as accurate as the fit, the neurons limit the residual.
            attainable_norm = max(
                self.training_residual_ratio * trial.training_norm,
                self.linearized_residual_ratio * trial.linearized_norm,
            )
            return is_linear or trial.residual_norm < max(attainable_norm, estimator.target_residual_norm)

        initial_norm = math.inf if is_linear else estimator.measure(space.build_networks(space.coefficients))
        iterate, has_converged = self.newton.solve(
            NewtonIterate(space.coefficients, initial_norm, math.inf),
            compute_step=lambda _: fit_linearization(),
            apply_step=apply_step,
            is_improvement=lambda current, trial: trial.residual_norm < current.residual_norm,
            is_converged=is_converged,
        )
        has_failed = not has_converged and not iterate.residual_norm < initial_norm / 2
        self._failure_count = self._failure_count + 1 if has_failed else 0
        space.coefficients = space.pad_coefficients(iterate.coefficients)
        return iterate
