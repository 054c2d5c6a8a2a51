"""Batched multistart projected gradient ascent."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fnm_jax.dictionaries.manifolds import Manifold
from fnm_jax.runtime.arrays import Array

# The factor on a start's step length after a step that raised its score.
STEP_INCREASE = 1.5
# The factor on a start's step length after a rejected step.
STEP_DECREASE = 0.35
# The weight of the lesser of the gradient and the last direction. It damps oscillation across a ridge.
MOMENTUM = 0.5


def ascend[Auxiliary](
    score: Callable[[Array], tuple[Array, Auxiliary]],
    starts: Array,
    manifold: Manifold,
    step_scales: Array,
    step_count: int,
) -> tuple[Array, Array, Auxiliary]:
    """Maximize `score` from each start, with a step length that adapts for each start.

    Args:
        score: maps parameters of shape (starts, q), each row independently, to scores of shape (starts,)
            and a pytree of auxiliary arrays with one row per start.
        starts: the initial parameters, of shape (starts, q).
        manifold: the set that each trial point is projected on.
        step_scales: the length of the first step along each parameter, of shape (q,).
        step_count: the number of steps.

    Returns:
        The best parameters that each start reached, their scores, and their auxiliary arrays.
    """
    import optax  # slow to load, and collocation seldom needs it

    normalize_rows = lambda rows: jnp.nan_to_num(jax.vmap(optax.projections.projection_l2_sphere)(rows))
    score = jax.jit(score)
    start_count = len(starts)

    def take_step(carry: tuple[Any, ...], _: None) -> tuple[tuple[Any, ...], None]:
        trial, best, direction, step_length = carry
        scores, pullback, auxiliary = jax.vjp(score, trial, has_aux=True)
        (gradient,) = pullback(jnp.ones_like(scores))
        gradient = normalize_rows(manifold.tangent(trial, gradient) * step_scales[None])
        is_improved = scores > best[1]

        def select(if_improved: Array, otherwise: Array) -> Array:
            return jnp.where(is_improved.reshape(-1, *(1,) * (if_improved.ndim - 1)), if_improved, otherwise)

        best = jax.tree.map(select, (trial, scores, auxiliary), best)
        direction = normalize_rows(select(gradient + MOMENTUM * direction, direction + MOMENTUM * gradient))
        step_length = select(step_length * STEP_INCREASE, step_length * STEP_DECREASE)
        trial = optax.apply_updates(best[0], step_length * direction * step_scales[None])
        return (manifold.project(jnp.asarray(trial)), best, direction, step_length), None

    zero_auxiliary = jax.tree.map(jnp.zeros_like, jax.eval_shape(score, starts)[1])
    initial_best = starts, jnp.full(start_count, -jnp.inf), zero_auxiliary
    initial = starts, initial_best, 0 * starts, jnp.full((start_count, 1), 1 / STEP_INCREASE)
    (_, best, _, _), _ = jax.lax.scan(take_step, initial, length=step_count + 1)
    return best
