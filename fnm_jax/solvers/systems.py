"""The options and the discretization of a system, which only collocation solves."""

import numpy as np

from fnm_jax.context.methods import OrthogonalGreedy
from fnm_jax.context.rounding_error import is_balanced
from fnm_jax.context.solve_context import SolveContext
from fnm_jax.discretization.collocation.discretization import (
    CollocationDiscretization,
)
from fnm_jax.networks.network import Network, evaluate_network_jets
from fnm_jax.runtime.device_profile import get_device_profile
from fnm_jax.solvers.options import SolveOptions
from fnm_jax.strong_form.analysis import CollocationUnavailableError, StrongFormAnalysis
from fnm_jax.strong_form.systems.analysis import compute_constant_residuals


def validate_system_options(options: SolveOptions) -> None:
    """Raise a ValueError that names an option which a system does not support."""
    subject = "for an Equation, an Elasticity or complex data"
    for name in "dictionary", "quadrature":
        if getattr(options, name) is not None:
            raise ValueError(f"`{name}` must be None {subject}; got {getattr(options, name)}.")
    method = options.method or OrthogonalGreedy()
    if not isinstance(method, OrthogonalGreedy) or method.form == "weak" or method.selection or method.refine:
        raise ValueError(f"`method` must be None {subject}; got {method}.")


def build_system_discretization(
    context: SolveContext, options: SolveOptions, *, is_standalone: bool
) -> CollocationDiscretization:
    """Return the only phase of a system's solve."""
    validate_system_options(options)
    max_neurons = context.criteria.neurons or get_device_profile().max_neurons
    try:
        return CollocationDiscretization(context, None, None, None, max_neurons, is_standalone)
    except CollocationUnavailableError as error:
        raise ValueError(f"`neurons` = {max_neurons} is too few: in each component, {error}.") from None


def solves_as_constant(analysis: StrongFormAnalysis, network: Network) -> bool:
    """Return whether the value of `network` at the center of the domain solves the system, as a constant."""
    values = evaluate_network_jets(network, analysis.problem.domain.center[:, None], 0).ravel()
    residual, target = compute_constant_residuals(analysis, values)
    # The rounding error of a large component is the scale of a component that is zero.
    return bool(is_balanced(residual, np.where(target == 0, abs(target).max() * abs(residual).any(), target)))
