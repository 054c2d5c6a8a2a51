"""The Euler–Lagrange equations of user-defined densities, linearized for a Newton step."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnm_jax import jets
from fnm_jax.forms.equations import Derivative
from fnm_jax.inputs.density import Density
from fnm_jax.quadrature.rule import Nodes
from fnm_jax.runtime.arrays import Array, is_traced, xp
from fnm_jax.runtime.compiled import jit_with_full_precision
from fnm_jax.strong_form.operators import StrongOperator

# Where the energy degenerates, the modulus that scales the equations is at least this fraction of its mean.
MIN_MODULUS_FRACTION = 1e-2


def linearize_energy(
    density: Density,
    interior_nodes: Nodes,
    interior_jets: np.ndarray,
    boundary_nodes: Nodes,
    boundary_jets: np.ndarray,
    *,
    bounds_modulus: bool,
) -> StrongOperator:
    """Linearize a second-order energy at a function.

    Args:
        density: The energy density.
        interior_nodes: The interior points and their weights.
        interior_jets: The jets of the function there, up to order 2.
        boundary_nodes: The boundary points and normals.
        boundary_jets: The jets of the function there, up to order 1.
        bounds_modulus: Whether the modulus that scales the interior equations is at least that at the root
            mean square gradient. Otherwise the few points at which the energy is soft dominate the residual.
    """
    points, d = interior_nodes.points.T, interior_nodes.points.shape[1]
    residual, gradients = _linearize(_compute_euler_lagrange, density, interior_jets, points)
    flux, flux_gradients = linearize_flux(density, boundary_nodes, boundary_jets)
    build_terms = lambda weights, order: [
        Derivative(weights[jets.get_order_slice(d, j)], j) for j in range(order + 1)
    ]
    compute_modulus = lambda gradients: -gradients[jets.get_tensor_indices(d, 2)].trace() / d
    modulus = compute_modulus(gradients)
    if bounds_modulus:
        squared_slopes = (interior_jets[1 : 1 + d] ** 2).mean(axis=0)
        typical_jets = interior_jets.copy()
        typical_jets[1 : 1 + d] = np.sqrt(np.average(squared_slopes, weights=interior_nodes.weights))
        typical_gradients = _linearize(_compute_euler_lagrange, density, typical_jets, points)[1]
        modulus = np.maximum(modulus, compute_modulus(typical_gradients))
    min_modulus = xp.where(modulus.mean() == 0, 1.0, MIN_MODULUS_FRACTION * modulus.mean())
    return StrongOperator(
        build_terms(gradients, 2),
        [build_terms(flux_gradients, 1)],
        xp.maximum(min_modulus, modulus),
        xp.maximum(min_modulus, (flux_gradients[1:] * boundary_nodes.normals.T).sum(axis=0)),
        (gradients * interior_jets).sum(axis=0) - residual,
        (flux_gradients * boundary_jets).sum(axis=0) - flux,
        reaction=abs(gradients[0]),
    )


def is_quasilinear(density: Density, nodes: Nodes) -> bool:
    """Return whether the tangent stiffness of a second-order energy depends on the gradient at `nodes`."""
    node_jets = np.vstack([np.zeros(len(nodes.points)), nodes.normals.T])
    stiffnesses = [linearize_flux(density, nodes, factor * node_jets)[1][1:] for factor in (0.25, 0.5)]
    return not np.allclose(*stiffnesses, atol=0)


def linearize_flux(density: Density, nodes: Nodes, node_jets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the flux n·∂density/∂(du), and its gradient with respect to the jets."""
    return _linearize(_compute_flux, density, node_jets, nodes.points.T, nodes.normals.T)


def linearize_boundary_energy(
    density: Density, points: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the coefficient and load of the Robin condition that linearizes `density` at `values`."""
    force, (robin_coefficient,) = _linearize(_compute_boundary_force, density, values[None], points.T)
    return robin_coefficient, robin_coefficient * values - force


def _compute_euler_lagrange(density: Density, jet: Array, x: Array) -> Array:
    u, du, d2u = (jet[jets.get_tensor_indices(len(x), order)] for order in range(3))
    stress = lambda step: jax.grad(density, 2)(x + step, u + du @ step, du + d2u @ step)
    return jax.grad(density, 1)(x, u, du) - jnp.trace(jax.jacfwd(stress)(0 * x))


def _compute_flux(density: Density, jet: Array, x: Array, normal: Array) -> Array:
    return normal @ jax.grad(density, 2)(x, jet[0], jet[1:])


def _compute_boundary_force(density: Density, jet: Array, x: Array) -> Array:
    return jax.grad(density, 1)(x, jet[0])


def _linearize(
    function: Callable[..., Array], density: Density, *arrays: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the values of `function` and its gradients in the jets, as NumPy arrays unless traced."""
    if is_traced(arrays):
        return _compute_values_and_gradients(function, density, *arrays)
    values, gradients = _compute_values_and_gradients_compiled(function, density, *arrays)
    return np.asarray(values, float), np.asarray(gradients, float)


def _compute_values_and_gradients(
    function: Callable[..., Array], density: Density, *arrays: Array
) -> tuple[Any, Any]:
    return jax.vmap(jax.value_and_grad(lambda *point_arguments: function(density, *point_arguments)), -1, -1)(
        *arrays
    )


_compute_values_and_gradients_compiled = jit_with_full_precision(_compute_values_and_gradients)
