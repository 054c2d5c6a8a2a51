"""Where Newton's method starts."""

import numpy as np

from fnm_jax.context.solve_context import SolveContext
from fnm_jax.forms.form import Form
from fnm_jax.quadrature.automatic import PROBE_RULE
from fnm_jax.runtime.arrays import Array
from fnm_jax.runtime.compiled import jit_with_full_precision


def find_equilibrium_constant(context: SolveContext) -> float:
    """Return the constant on which the forces balance, or 0 if there is none below 1e12.

    Zero is a poor initial guess, since a law such as radiation has no stiffness there.
    """
    form = context.sample(PROBE_RULE)
    sign = np.sign(_compute_net_force(form, np.zeros(())))
    is_below = lambda magnitude: sign * _compute_net_force(form, np.asarray(sign * magnitude)) > 0
    low, high = 0.0, next((bound for bound in 10.0 ** np.arange(-12, 13) if not is_below(bound)), 0.0)
    for _ in range(20):
        middle = (low + high) / 2
        low, high = (middle, high) if is_below(middle) else (low, middle)
    return float(np.nan_to_num(sign) * low)


@jit_with_full_precision
def _compute_net_force(form: Form, constant: Array) -> Array:
    return form.residual(constant * np.eye(len(form.load), 1) + 0 * form.load).weights[0].sum()
