"""Newton's iteration with a backtracking line search, in a Python loop or in `lax.while_loop`."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from fnm_jax.runtime.arrays import get_while_loop, xp


class NewtonResult[Point](NamedTuple):
    """`converged` is false if the step limit was reached, or if no step length lowered the merit."""

    point: Point
    converged: Any


@dataclasses.dataclass(frozen=True)
class Newton:
    """The limits of a damped Newton iteration.

    Attributes:
        max_steps: the largest number of Newton steps.
        max_backtracking_steps: how often one step may be shortened.
        backtracking_factor: the ratio of successive step lengths.
        is_traced: whether the loops are `lax.while_loop`. Every iterate must then be a pytree of one shape.
        batch_shape: that of the tests' results. Each leaf of an iterate begins with these axes, and each
            member is accepted, shortened and finished on its own.
    """

    max_steps: int
    max_backtracking_steps: int
    backtracking_factor: float = 0.5
    is_traced: bool = False
    batch_shape: tuple[int, ...] = ()

    def solve[Point, Step](
        self,
        point: Point,
        *,
        compute_step: Callable[[Point], Step],
        apply_step: Callable[[Point, Step, Any], Point],
        is_improvement: Callable[[Point, Point], Any],
        is_converged: Callable[[Point, Point], Any],
    ) -> NewtonResult[Point]:
        """Iterate from `point`.

        Args:
            point: the initial iterate.
            compute_step: solves the equation that is linearized at an iterate.
            apply_step: takes an iterate, a step and a length in (0, 1], and returns the trial iterate.
            is_improvement: takes the current and the trial iterate. False shortens the step.
            is_converged: takes the current iterate and the one after the full step. True accepts that one.
        """
        while_loop = get_while_loop(is_traced=self.is_traced)
        is_false = np.zeros(self.batch_shape, bool)

        def take_step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            current, step_count, has_converged, has_failed = carry
            is_finished = has_converged | has_failed
            step = compute_step(current)

            def try_length(search: tuple[Any, ...]) -> tuple[Any, ...]:
                successor, trial_count, converged, is_settled = search
                trial = apply_step(current, step, self.backtracking_factor**trial_count)
                converges = ~is_settled & (trial_count == 0) & is_converged(current, trial)
                is_accepted = converges | (~is_settled & is_improvement(current, trial))
                successor = self._select(is_accepted, trial, successor)
                return successor, trial_count + 1, converged | converges, is_settled | is_accepted

            is_searching = lambda search: ~search[3].all() & (search[1] <= self.max_backtracking_steps)
            search = while_loop(is_searching, try_length, (current, np.int32(0), has_converged, is_finished))
            return search[0], step_count + 1, search[2], has_failed | ~search[3]

        is_running = lambda carry: ~(carry[2] | carry[3]).all() & (carry[1] < self.max_steps)
        point, _, converged, _ = while_loop(is_running, take_step, (point, np.int32(0), is_false, is_false))
        return NewtonResult(point, converged)

    def _select[Point](self, condition: Any, if_true: Point, if_false: Point) -> Point:
        if not self.is_traced and (condition.all() or not condition.any()):
            return if_true if condition.all() else if_false

        def select_leaf(true_leaf: Any, false_leaf: Any) -> Any:
            trailing_shape = (1,) * (np.ndim(true_leaf) - condition.ndim)
            return xp.where(condition.reshape(condition.shape + trailing_shape), true_leaf, false_leaf)

        return jax.tree.map(select_leaf, if_true, if_false)
