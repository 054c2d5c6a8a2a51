"""Averages in time of a trajectory's residual, which are the block that its basis grows against."""

import dataclasses
import math

import numpy as np

from fnm_jax.discretization.transient.controller import Integration
from fnm_jax.discretization.transient.radau import RadauTableau, Step
from fnm_jax.discretization.transient.semidiscrete import SemidiscreteSystem


@dataclasses.dataclass(frozen=True)
class ResidualMoments:
    """The mean residual of each step, except where diffusion damps a short-lived residual.

    An initial value that disagrees with the boundary data has a layer that no basis resolves at first, and
    that does not matter later. So at first order in time, the first steps share a few smooth averages: the
    mean, which decides the slow modes, and Bernstein polynomials that vanish at the initial time.

    Attributes:
        startup_step_count: the number of those steps, if the first interval has as many.
        degree: that of the Bernstein polynomials.
        min_vanishing_order: the least order of their zero at the initial time.
        min_window_fraction: later steps are averaged together up to this fraction of their interval.
    """

    startup_step_count: int = 12
    degree: int = 8
    min_vanishing_order: int = 5
    min_window_fraction: float = 1 / 32

    def compute(
        self,
        system: SemidiscreteSystem,
        tableau: RadauTableau,
        integration: Integration,
        scales: np.ndarray,
    ) -> np.ndarray:
        """Return the averages, and the boundary residual at each output time, of shape (rows, equations).

        Args:
            system: the equations, on the basis of the steps.
            tableau: that of the steps in `integration`.
            scales: a residual is relative to that of the next output time, or to its state if that is larger.
        """
        times, steps = system.evolution.times, integration.steps
        is_diffusive = system.evolution.order == 1
        startup_count = is_diffusive * min(
            self.startup_step_count, [*integration.output_indices, len(steps) - 1][0] + 1
        )
        rows, totals, weight_sums, output = [], 0.0, np.zeros(1), 0
        for index, step in enumerate(steps):
            stage_times = step.start + step.length * tableau.nodes[1:]
            residuals = system.compute_residuals(stage_times, step.coordinates[1:], step.rates)
            weights = step.length * tableau.weights[None]
            if index < startup_count:
                weights = weights * self._evaluate_startup_weights(stage_times, steps[:startup_count])
            totals, weight_sums = totals + weights @ residuals, weight_sums + weights.sum(axis=1)
            is_output = index in integration.output_indices or step is steps[-1]
            min_length = is_diffusive * self.min_window_fraction * (times[output + 1] - times[output])
            if index + 1 == startup_count or (
                index >= startup_count and (is_output or weight_sums[0] > min_length)
            ):
                scale = max(
                    scales[output], system.norm.compute_centered_norms(system.evaluate(step.coordinates[-1]))
                )
                rows.append(totals / (scale * weight_sums[:, None]))
                totals, weight_sums = 0.0, np.zeros(1)
            if is_output:
                is_boundary = np.arange(residuals.shape[1]) >= len(system.mass_weights)
                rows.append(is_boundary * residuals[-1:] / scales[output])
                output += 1
        return np.vstack(rows)

    def _evaluate_startup_weights(self, times: np.ndarray, steps: list[Step]) -> np.ndarray:
        fractions = (times - steps[0].start) / math.fsum(step.length for step in steps)
        powers = np.arange(self.min_vanishing_order, self.degree + 1)[:, None]
        return np.vstack([np.ones(len(times)), fractions**powers * (1 - fractions) ** (self.degree - powers)])
