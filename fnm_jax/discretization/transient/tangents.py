"""Derivatives of a trajectory, from passes with perturbed data on its own basis and time steps."""

import dataclasses

import numpy as np

from fnm_jax.discretization.transient.discretization import TransientDiscretization
from fnm_jax.discretization.transient.radau import NewtonTolerance
from fnm_jax.discretization.transient.semidiscrete import Evolution
from fnm_jax.runtime.compiled import get_machine_epsilon

# A derivative is resolved if its relative residual is below this many times the solution's, or times rtol.
MAX_RESIDUAL_RATIO = 1e3
# Newton's method iterates to this power of the machine epsilon.
NEWTON_EXPONENT = 0.75


def differentiate_coefficients(
    discretization: TransientDiscretization, upper: Evolution, lower: Evolution, difference: float
) -> np.ndarray | None:
    """Return the difference quotient of the selected iterate's coefficients between two evolutions.

    Returns:
        Shape (steps, nodes, neurons), or None if the basis does not resolve the derivative.
    """
    iterate = discretization.selected
    if iterate is None or iterate.stepper is None:
        return None
    tolerance = NewtonTolerance(get_machine_epsilon() ** NEWTON_EXPONENT, iterate.scales.min())
    coordinates, residuals = [], []
    for evolution in upper, lower:
        system = iterate.stepper.system.replace_evolution(evolution)
        initial_coordinates = system.project_initial_value(iterate.stepper.penalty)
        stepper = dataclasses.replace(iterate.stepper, system=system, initial_coordinates=initial_coordinates)
        integration = discretization.controller.repeat(stepper, iterate.integration, tolerance, refines=False)
        if integration is None:
            return None
        coordinates.append(np.array([step.coordinates for step in integration.steps]))
        residuals.append(discretization.moments.compute(system, stepper.tableau, integration, iterate.scales))
    changes = np.subtract(*coordinates)
    norms = system.norm.compute_norms(system.evaluate(changes[iterate.integration.output_indices, -1]))
    # A derivative far below u over the parameter is negligible, whatever its relative error.
    relative_change = max((norms / iterate.scales).max(), get_machine_epsilon() ** 0.3)
    rtol = (discretization.compute_tolerances(iterate.scales) / iterate.scales).max()
    allowed = MAX_RESIDUAL_RATIO * max(iterate.residual_norm, rtol)
    if not np.linalg.norm(np.subtract(*residuals), axis=1).max() <= min(allowed, 0.1) * relative_change:
        return None
    quotients = iterate.basis.build_functions(np.vstack(list(changes)) / difference)
    return quotients.get_coefficients().reshape(*changes.shape[:2], -1)
