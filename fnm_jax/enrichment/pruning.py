"""Backward elimination of neurons that are unresolved, or that contribute little."""

import jax.numpy as jnp
import numpy as np

from fnm_jax.dictionaries.elements import Elements
from fnm_jax.enrichment.basis import Basis
from fnm_jax.enrichment.support import has_min_support
from fnm_jax.forms.energy_sketch import EnergySketch
from fnm_jax.runtime.arrays import Array
from fnm_jax.runtime.compiled import jit_with_full_precision

# The largest fraction of the resolved neurons that one elimination removes.
MAX_PRUNED_FRACTION = 0.1
# A neuron whose basis vector spreads over fewer interior entries is unresolved.
MIN_SUPPORT = 3


@jit_with_full_precision
def inspect_basis(
    sketch: EnergySketch, elements: Elements, basis: Basis, coefficients: Array
) -> tuple[Array, Array, Array]:
    """Return the basis's expansion, whether each neuron is resolved, and the row of the iterate.

    After a step on its parameters, a neuron may differ from the span of the others at only a few points.
    It then takes a very large coefficient, and counts as unresolved.
    """
    is_resolved = has_min_support(basis.vectors[:, : sketch.interior_count], MIN_SUPPORT)
    is_resolved &= jnp.diagonal(basis.expansion) != 0
    return basis.expansion, is_resolved, coefficients @ sketch.rows(elements, basis.parameters)


def select_retained_neurons(
    expansion: np.ndarray, coefficients: np.ndarray, is_resolved: np.ndarray, min_energy_increase: float
) -> np.ndarray:
    """Select the resolved neurons whose removal would increase the energy by at least `min_energy_increase`.

    Neurons are eliminated one at a time, since each of two similar ones is redundant only given the other.

    Args:
        expansion: the neurons' coefficients in each orthonormal basis function, of shape (neurons, neurons).
        coefficients: those of the Galerkin solution, of shape (neurons,).
        is_resolved: booleans of shape (neurons,).
        min_energy_increase: if it is zero, only unresolved neurons are removed.

    Returns:
        Booleans of shape (neurons,).
    """
    is_retained = np.diagonal(expansion) != 0
    unresolved_indices = list(np.flatnonzero(~is_resolved))
    max_eliminations = len(unresolved_indices) + int(MAX_PRUNED_FRACTION * len(is_retained))
    for _ in range(max_eliminations if min_energy_increase else 0):
        inverse_gram_diagonal = np.einsum("ij,ij->j", expansion, expansion)
        energy_increases = np.divide(
            coefficients**2,
            2 * inverse_gram_diagonal,
            out=np.full(len(is_retained), np.inf),
            where=is_retained & (inverse_gram_diagonal > 0),
        )
        index = unresolved_indices.pop() if unresolved_indices else energy_increases.argmin()
        if is_resolved[index] and not energy_increases[index] < min_energy_increase:
            break
        if np.isfinite(energy_increases[index]):
            multipliers = expansion[:, index] @ expansion / inverse_gram_diagonal[index]
            coefficients = coefficients - coefficients[index] * multipliers
            expansion = expansion - np.outer(expansion[:, index], multipliers)
            is_retained[index] = False
    return is_retained & is_resolved
