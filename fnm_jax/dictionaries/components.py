"""Vector-valued elements, as scalar functions of a point whose label also selects a component.

The label of a point is subdomain · components + component. That of a neuron is subdomain · modes + mode.
"""

import abc
import functools
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from fnm_jax import jets
from fnm_jax.dictionaries.elements import Elements, RidgeElements
from fnm_jax.dictionaries.line_sources import LineSourcePotentials
from fnm_jax.dictionaries.scaled import ScaledElements
from fnm_jax.dictionaries.subdomain import SubdomainElements
from fnm_jax.runtime.arrays import Array


class ComponentElements(SubdomainElements):
    """Elements that are nonzero in one subdomain, and in the one component that equals their mode."""

    mode_count: int = eqx.field(static=True)

    @classmethod
    def build(cls, base_elements: Elements, mode_count: int, *fields: Array) -> Self:
        """Return `base_elements` with `mode_count` modes. `fields` are those that a subclass adds."""
        manifold = SubdomainElements.from_elements(base_elements).manifold
        return cls(manifold, base_elements, mode_count, *fields)

    def get_singular_points(self, parameters: np.ndarray, subdomain_index: int) -> np.ndarray | None:
        is_in_subdomain = parameters[:, -1] // self.mode_count == subdomain_index
        return self.base_elements.get_singular_points(parameters[is_in_subdomain, :-1], subdomain_index)


def get_mode_count(elements: Elements) -> int:
    """Return the number of neuron labels in each subdomain."""
    return elements.mode_count if isinstance(elements, ComponentElements) else 1


class ElasticElements(ComponentElements):
    """Displacements whose stress stays bounded as the Poisson ratio tends to ½, so that they do not lock.

    Attributes:
        couplings: κ = (λ + μ) / (λ + 2μ) for each subdomain.
    """

    couplings: Array

    @abc.abstractmethod
    def _contract_modes(
        self, parameters: Array, points: Array, weights: Array, order: int, masks: "_LabelMasks"
    ) -> Array:
        """Return `contract` for unlabeled `parameters` and `points`, regardless of their subdomains."""

    def element(self, theta: Array, x: Array) -> Array:
        return self.contract(theta[None], x[:, None], np.ones((1, 1)), 0).reshape(())

    def partials(self, parameters: Array, points: Array, order: int, laplacians: int = 0) -> Array:
        if laplacians:
            return Elements.partials(self, parameters, points, order, laplacians)
        unit_weights = np.eye(len(jets.list_partials(len(points) - 1, order)))[:, :, None]
        return jax.vmap(lambda weights: self.contract(parameters, points, weights, order), 0, 1)(unit_weights)

    def contract(
        self, parameters: Array, points: Array, weights: Array, order: int, laplacians: int = 0
    ) -> Array:
        if laplacians:
            return Elements.contract(self, parameters, points, weights, order, laplacians)
        dimension = len(points) - 1
        neuron_subdomains, modes = jnp.divmod(parameters[:, -1].astype(int), self.mode_count)
        point_subdomains, components = jnp.divmod(points[-1].astype(int), dimension)
        masks = _LabelMasks(
            jax.nn.one_hot(modes, self.mode_count),
            jax.nn.one_hot(components, dimension, axis=0),
            jnp.asarray(self.couplings)[point_subdomains][None],
        )
        weights = jnp.broadcast_to(weights, (len(jets.list_partials(dimension, order)), points.shape[1]))
        rows = self._contract_modes(parameters[:, :-1], points[:-1], weights, order, masks)
        return jnp.where(neuron_subdomains[:, None] == point_subdomains[None], rows, 0.0)


class _LabelMasks(eqx.Module):
    modes: Array  # one-hot, of shape (neurons, modes)
    components: Array  # one-hot, of shape (d, points)
    couplings: Array  # κ, of shape (1, points)


class ElasticWaves(ElasticElements):
    """The displacements (eⱼ − κ k̂ k̂ⱼ) cos(k·x + b) under a sinusoidal body force along the axis j."""

    def _contract_modes(
        self, parameters: Array, points: Array, weights: Array, order: int, masks: _LabelMasks
    ) -> Array:
        cosines = self.base_elements
        assert isinstance(cosines, RidgeElements)
        wave_vectors = parameters[:, :-1] / cosines.scale[None]
        squared_norms = (wave_vectors**2).sum(axis=1, keepdims=True)
        projections = (wave_vectors * masks.modes).sum(axis=1, keepdims=True)
        longitudinal = wave_vectors * projections / jnp.where(squared_norms > 0, squared_norms, 1.0)
        polarizations = masks.modes @ masks.components - masks.couplings * (longitudinal @ masks.components)
        return polarizations * cosines.contract(parameters, points, weights, order)


class PapkovichNeuberElements(ElasticElements):
    """The displacements (2 − κ) ψ eⱼ − κ yⱼ ∇ψ for the modes j < d, and ∇ψ for the mode d.

    Here ψ is a base element and y the offset from its source. If ψ is harmonic, they solve Navier's equation
    without a body force. For a fundamental solution they are Kelvin's solutions and a center of dilatation.
    """

    def _contract_modes(
        self, parameters: Array, points: Array, weights: Array, order: int, masks: _LabelMasks
    ) -> Array:
        potentials, dimension = self.base_elements, len(points)
        assert isinstance(potentials, ScaledElements)
        origins = parameters[:, :dimension]
        if isinstance(potentials, LineSourcePotentials):
            origins = (origins + parameters[:, dimension : 2 * dimension]) / 2
        axis_masks = masks.modes[:, :dimension]
        mapped = (points - potentials.center[:, None]) / potentials.radius
        offsets = axis_masks @ mapped - (axis_masks * origins).sum(axis=1, keepdims=True)
        factors = potentials.radius * (masks.modes[:, dimension:] - masks.couplings * offsets)
        products = (masks.components[:, None] * weights[None]).reshape(-1, points.shape[1])
        raising, exchanges = _build_index_maps(dimension, order)
        rows = factors * potentials.contract(parameters, points, raising @ products, order + 1)
        for axis, exchange in enumerate(exchanges):
            axis_weights = (2 - masks.couplings) * masks.components[axis][None] * weights
            axis_weights -= masks.couplings * (exchange @ products)
            rows += axis_masks[:, axis, None] * potentials.contract(parameters, points, axis_weights, order)
        return rows


@functools.cache
def _build_index_maps(dimension: int, order: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the matrices that map weights on pairs (c, α) to those on ∂^α ∂c, and on αⱼ ∂^(α − eⱼ) ∂c.

    Returns:
        Arrays of shape (partials of `order` + 1, pairs) and (j, partials of `order`, pairs).
    """
    partials, higher_partials = (jets.list_partials(dimension, rank) for rank in (order, order + 1))
    pairs = [(component, axes) for component in range(dimension) for axes in partials]
    raising = np.zeros((len(higher_partials), len(pairs)))
    exchanges = np.zeros((dimension, len(partials), len(pairs)))
    for index, (component, axes) in enumerate(pairs):
        raising[higher_partials.index(tuple(sorted((*axes, component)))), index] = 1
        for position, axis in enumerate(axes):
            exchanged = tuple(sorted((*axes[:position], component, *axes[position + 1 :])))
            exchanges[axis, partials.index(exchanged), index] += 1
    return raising, exchanges
