"""The compiled steps of the relaxed greedy algorithm."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fnm_jax.dictionaries.elements import Elements
from fnm_jax.enrichment.correlation import PointClusters, maximize_correlation
from fnm_jax.forms.form import Form
from fnm_jax.networks.network import Network
from fnm_jax.runtime.arrays import Array
from fnm_jax.runtime.compiled import jit_with_full_precision


class RelaxedStepInput(NamedTuple):
    """The inputs of a sequence of steps.

    Attributes:
        pool: the parameters of random candidates, of shape (steps, candidates, q).
        length: shape (steps,). A step of length zero leaves the iterate unchanged.
    """

    pool: Array
    length: Array


@jit_with_full_precision
def run_steps(
    form: Form,
    elements: Elements,
    clusters: PointClusters | None,
    bound: Array,
    step_scales: Array,
    jets: Array,
    steps: RelaxedStepInput,
) -> tuple[Array, tuple[Array, Array, Array]]:
    """Take Frank–Wolfe steps on the ℓ¹ ball of the dictionary.

    Args:
        form: the convex energy.
        elements: the dictionary.
        clusters: see `maximize_correlation`.
        bound: the radius of the ball.
        step_scales: see `maximize_correlation`.
        jets: the jets of the initial iterate at the form's points, of shape (jet, points).
        steps: the candidates and the length of each step.

    Returns:
        The jets of the last iterate; and for each step the parameters of its element, the sign of that
        element's coefficient, and the energy after the step.
    """

    def take_step(jets: Array, step: RelaxedStepInput) -> tuple[Array, tuple[Array, Array, Array]]:
        residual = form.residual(jets)
        parameters, correlation = maximize_correlation(residual, clusters, elements, step.pool, step_scales)
        sign = jnp.sign(jnp.nan_to_num(correlation))  # zero if the solution is zero
        vertex_jets = form.jets(Network(elements, parameters[None], (bound * sign)[None]))
        jets += step.length * (vertex_jets - jets)
        return jets, (parameters, sign, form.energy(jets))

    return jax.lax.scan(take_step, jets, steps)


def compute_step_lengths(step_count: int) -> np.ndarray:
    """Return the step lengths min(1, 2/k) for k = 1, ..., `step_count`."""
    return np.minimum(1, 2 / np.arange(1, step_count + 1))


def compute_convex_weights(step_count: int) -> np.ndarray:
    """Return the weight of each step's vertex in the iterate after `step_count` steps. They sum to 1."""
    lengths = compute_step_lengths(step_count)
    return lengths * np.append(np.cumprod(1 - lengths[:0:-1])[::-1], 1)
