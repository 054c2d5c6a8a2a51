"""The Levenberg–Marquardt loop. Callers supply the linearization and the damped step."""

import dataclasses
from collections.abc import Callable


@dataclasses.dataclass(frozen=True)
class LevenbergMarquardt:
    """A damping schedule and its stopping rule.

    Attributes:
        max_steps: the largest number of accepted steps.
        max_rejected_steps: this many consecutive rejected steps end the iteration.
        damping_decrease: the damping is divided by this after an accepted step.
        damping_increase: the damping is multiplied by this after a rejected step.
        min_damping: the lower bound on the damping.
    """

    max_steps: int
    max_rejected_steps: int = 6
    damping_decrease: float = 2.0
    damping_increase: float = 5.0
    min_damping: float = 0.0

    def minimize[Point, Model](
        self,
        point: Point,
        damping: float,
        *,
        objective: Callable[[Point], float],
        linearize: Callable[[Point], Model],
        take_step: Callable[[Point, Model, float], Point | None],
        is_small_decrease: Callable[[float, float], bool] = lambda before, after: False,
    ) -> tuple[Point, float]:
        """Lower `objective`, starting from `point`.

        Args:
            point: the initial iterate.
            damping: the initial damping, in the units that `take_step` expects.
            objective: the value at an iterate. A step to NaN is rejected.
            linearize: builds the local model at an iterate.
            take_step: returns the iterate after one damped step, or None if no step is worth trying.
            is_small_decrease: takes the values before and after a step. Two such steps in a row end the loop.

        Returns:
            The last accepted iterate, and the damping to continue with.
        """
        small_step_count = 0
        for _ in range(self.max_steps):
            model, value, trial_damping = linearize(point), objective(point), damping
            for _ in range(self.max_rejected_steps):
                trial = take_step(point, model, trial_damping)
                if trial is None:
                    return point, damping
                if objective(trial) < value:
                    break
                trial_damping *= self.damping_increase
            else:
                break
            point, damping = trial, max(self.min_damping, trial_damping / self.damping_decrease)
            small_step_count = small_step_count + 1 if is_small_decrease(value, objective(point)) else 0
            if small_step_count == 2:
                break
        return point, damping
