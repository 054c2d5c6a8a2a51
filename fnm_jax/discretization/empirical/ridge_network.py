"""A network of ridge functions whose directions lie in one low-dimensional subspace.

With d free weights each, every neuron would add d times the sampling variance of one parameter.
"""

import dataclasses
from typing import Any, Self, cast

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from fnm_jax.dictionaries.dictionary import AbstractDictionary
from fnm_jax.dictionaries.elements import RidgeElements
from fnm_jax.dictionaries.ridges import FreeRidgeDictionary, RectifiedPower, ReLU
from fnm_jax.discretization.empirical.sample_data import SampleData
from fnm_jax.domains.box import Box
from fnm_jax.networks.network import Network
from fnm_jax.runtime.arrays import Array
from fnm_jax.runtime.compiled import put_on_device

# The width and the rank are padded to powers of two, at least these, so that few kernels are compiled.
MIN_PADDED_WIDTH = 16
MIN_PADDED_RANK = 2
# The width over which a jump of the activation's derivative is smoothed in parameter gradients.
JUMP_SMOOTHING_WIDTH = 0.1
# The directions of a warm start are recovered by least squares on at most this many samples.
MAX_CONVERSION_POINTS = 2**13
# A singular value of those directions below this fraction of the largest is rounding error.
MIN_SINGULAR_VALUE_RATIO = 1e-6


class RidgeNetwork(eqx.Module):
    """The function Σ coefficients[i] · σ(ωᵢ·y + bᵢ) of the subspace coordinates y = frameᵀz.

    Attributes:
        elements: the dictionary's elements, as functions of the user's coordinates.
        frame: an orthonormal basis of the subspace in whitened coordinates z, of shape (d, rank).
        parameters: the rows (ωᵢ, bᵢ), of shape (width, rank + 1). The first neuron always has ω = 0.
        coefficients: the outer weights, of shape (width,).
    """

    elements: RidgeElements
    frame: Array
    parameters: Array
    coefficients: Array

    @property
    def width(self) -> int:
        return len(self.parameters)

    @property
    def dimension(self) -> int:
        return len(self.frame)

    @property
    def rank(self) -> int:
        return self.frame.shape[1]

    @property
    def bandwidths(self) -> np.ndarray:
        """Return √(1 + |ω|²) for each neuron."""
        return np.sqrt(1 + (np.asarray(self.parameters)[:, :-1] ** 2).sum(axis=1))

    @property
    def subspace_elements(self) -> RidgeElements:
        """Return the elements as functions of y."""
        ones = jnp.ones(self.rank)
        elements = dataclasses.replace(self.elements, center=0 * ones, scale=ones, decay=0.0)
        return elements.smooth_parameter_gradient(np.asarray(JUMP_SMOOTHING_WIDTH))

    def replace(self, **fields: Any) -> Self:
        """Return a copy with these fields replaced."""
        return dataclasses.replace(self, **fields)

    def append_neurons(self, parameters: Array) -> Self:
        """Return the same function with more neurons, whose coefficients are zero."""
        return self.replace(
            parameters=np.vstack([self.parameters, parameters]),
            coefficients=np.pad(self.coefficients, (0, len(parameters))),
        )

    def add_constant(self, value: float) -> Self:
        """Return the function plus `value`."""
        increment = value / float(self.elements.activation(jnp.asarray(self.parameters[0, -1])))
        return self.replace(coefficients=self.coefficients + increment * np.eye(1, self.width)[0])

    def project_onto_frame(self, frame: Array) -> Self:
        """Return the network with each direction ω projected onto the span of `frame`."""
        omega = self.parameters[:, :-1] @ (self.frame.T @ frame)
        return self.replace(frame=frame, parameters=np.column_stack([omega, self.parameters[:, -1]]))

    def pad_for_kernels(self) -> Self:
        """Return the same function on the device, with its width and rank padded to powers of two."""
        width = max(MIN_PADDED_WIDTH, 1 << (self.width - 1).bit_length())
        rank = max(MIN_PADDED_RANK, 1 << (self.rank - 1).bit_length())
        padded = self.project_onto_frame(np.pad(self.frame, [(0, 0), (0, rank - self.rank)]))
        return put_on_device(padded.append_neurons(np.zeros((width - self.width, rank + 1))))


def build_constant_network(dictionary: AbstractDictionary, data: SampleData) -> RidgeNetwork:
    """Return `data.best_constant` as a network of width 1 and rank 0.

    Raises:
        ValueError: `dictionary` does not consist of ridge functions with unconstrained directions.
    """
    is_unbounded_ridge = isinstance(dictionary, FreeRidgeDictionary) and dictionary.bounds is None
    if not (is_unbounded_ridge or (isinstance(dictionary, ReLU) and not dictionary.axial)):
        raise ValueError(
            "On `Samples`, `dictionary` must consist of ridge functions with unconstrained directions; got "
            f"{dictionary}. Use Tanh(), Sigmoid(), Fourier(), ReLU(k) or Ridge(activation), with no `bounds` "
            "or `directions`."
        )
    box = Box(data.samples.lower, data.samples.upper)
    elements = cast(RidgeElements, dictionary.build_elements(box, int(not data.is_fit), bounded=False))
    bias = max((1.0, -1.0, 0.0), key=lambda value: abs(float(elements.activation(jnp.asarray(value)))))
    empty_frame = np.zeros((data.basis.shape[1], 0))
    zero_network = RidgeNetwork(elements, empty_frame, np.array([[bias]]), np.zeros(1))
    return zero_network.add_constant(data.best_constant)


def import_network(network: Network, elements: RidgeElements, data: SampleData) -> RidgeNetwork | None:
    """Invert `export_network`, on the affine span of the samples.

    Returns:
        The network with `elements`, or None if its activation differs or its first neuron is not constant.
    """
    source_elements = network.elements
    parameters = np.asarray(network.parameters)
    if not isinstance(source_elements, RidgeElements) or source_elements.activation != elements.activation:
        return None
    if parameters[0, :-1].any():
        return None
    slopes = parameters[:, :-1] / source_elements.scale
    bias = parameters[:, -1] - slopes @ (source_elements.center - data.mean)
    decay_factors = (1 + np.linalg.norm(parameters[:, :-1], axis=1)) ** -source_elements.decay
    coefficients = network.coefficients * decay_factors
    stride = len(data.samples.points) // MAX_CONVERSION_POINTS + 1
    centered_points = data.samples.points[::stride] - data.mean
    omega = np.linalg.lstsq(centered_points @ data.basis, centered_points @ slopes.T)[0].T
    if isinstance(source_elements.activation, RectifiedPower):
        norms = np.linalg.norm(omega, axis=1)
        norms[norms == 0] = 1
        omega = omega / norms[:, None]
        bias = bias / norms
        coefficients = coefficients * norms**source_elements.activation.k
    _, singular_values, axes = np.linalg.svd(omega, full_matrices=False)
    frame = axes[singular_values > MIN_SINGULAR_VALUE_RATIO * singular_values[0]].T
    return RidgeNetwork(elements, frame, np.column_stack([omega @ frame, bias]), coefficients)


def export_network(network: RidgeNetwork, data: SampleData, dictionary: AbstractDictionary) -> Network:
    """Return the same function of the user's coordinates, in the parameterization of `dictionary`."""
    elements = network.elements
    slopes = network.parameters[:, :-1] @ (data.basis @ network.frame).T
    omega = slopes * elements.scale
    bias = network.parameters[:, -1] + slopes @ (elements.center - data.mean)
    parameters = np.column_stack([omega, bias])
    norms = np.linalg.norm(omega, axis=1)
    if isinstance(dictionary, ReLU):
        norms[norms == 0] = 1
        return Network(elements, parameters / norms[:, None], network.coefficients * norms**dictionary.k)
    return Network(elements, parameters, network.coefficients * (1 + norms) ** elements.decay)
