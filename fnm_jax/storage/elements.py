"""Serialization of neuron families. A record defines the elements' values, but not their search space."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fnm_jax.dictionaries.boundary_layers import BoundaryLayerElements
from fnm_jax.dictionaries.corner_powers import CornerPowers
from fnm_jax.dictionaries.custom import Dictionary, Ridge
from fnm_jax.dictionaries.dictionary import AbstractDictionary
from fnm_jax.dictionaries.elements import CustomElements, Elements, RidgeElements
from fnm_jax.dictionaries.fundamental_solutions import AnisotropicFundamentalSolutions, FundamentalSolutions
from fnm_jax.dictionaries.helmholtz_sources import HelmholtzSources
from fnm_jax.dictionaries.line_sources import LineSourcePotentials
from fnm_jax.dictionaries.manifolds import build_fixed_manifold
from fnm_jax.dictionaries.products import ProductElements
from fnm_jax.dictionaries.radial import GaussianElements
from fnm_jax.dictionaries.ridges import Fourier, PlainPower, RectifiedPower, Sigmoid, Tanh
from fnm_jax.dictionaries.scaled import ScaledElements
from fnm_jax.dictionaries.splines import SplineElements
from fnm_jax.inputs.programs import trace_scalar_function
from fnm_jax.networks.network import CHUNK_SIZE, Network, evaluate_network_jets
from fnm_jax.storage.archive import Record, UnusableFileError, decode_array
from fnm_jax.storage.products import PRODUCT_TAG, decode_product_elements, encode_product_elements
from fnm_jax.storage.splines import SPLINE_TAG, decode_splines, encode_splines

ACTIVATIONS_BY_TAG = {"sigmoid": Sigmoid.activation, "tanh": Tanh.activation, "cosine": Fourier.activation}
POWER_ACTIVATIONS_BY_TAG: dict[str, Any] = {"relu": RectifiedPower, "power": PlainPower}
SCALED_FAMILIES_BY_TAG: dict[str, type[ScaledElements]] = {
    "gaussian": GaussianElements,
    "charge": FundamentalSolutions,
    "skewed charge": AnisotropicFundamentalSolutions,
    "helmholtz source": HelmholtzSources,
    "corner power": CornerPowers,
    "layer": BoundaryLayerElements,
    "wire": LineSourcePotentials,
}
# The tags of user-defined families, with the public class that defines the family.
CUSTOM_CLASS_NAMES_BY_TAG = {"own ridge": "Ridge", "own element": "Dictionary"}


def encode_elements(elements: Any, parameters: np.ndarray, points: np.ndarray) -> Record:
    """Encode a family of neurons.

    A user-defined function cannot be stored. Its record has check values that identify it on loading.

    Args:
        elements: the family.
        parameters: neurons of the family, of shape (neuron, parameter).
        points: the check points, of shape (point, d).

    Returns:
        A row of the file's `elements` table.
    """
    if isinstance(elements, SplineElements):
        return encode_splines(elements)
    if isinstance(elements, ProductElements):
        return encode_product_elements(elements)
    for tag, family in SCALED_FAMILIES_BY_TAG.items():
        if type(elements) is family:
            record = {"type": tag, "center": elements.center.tolist(), "radius": float(elements.radius)}
            return record | {"version": 3} if family is CornerPowers else record
    if isinstance(elements, RidgeElements):
        record = _encode_activation(elements.activation)
        record |= {
            "center": elements.center.tolist(),
            "scale": elements.scale.tolist(),
            "decay": elements.decay,
        }
    elif isinstance(elements, CustomElements):
        record = {"type": "own element"}
    else:
        raise TypeError(f"A solution whose `dictionary` has {type(elements).__name__} cannot be saved.")
    if record["type"] in CUSTOM_CLASS_NAMES_BY_TAG:
        check_parameters = parameters[:: len(parameters) // CHUNK_SIZE + 1]
        record |= {
            "check_parameters": check_parameters,
            "check_values": _evaluate_neuron_sum(elements, check_parameters, points),
        }
    return record


def _encode_activation(activation: Any) -> Record:
    for tag, activation_class in POWER_ACTIVATIONS_BY_TAG.items():
        if isinstance(activation, activation_class):
            return {"type": tag, "k": activation.k}
    return {
        "type": next(
            (tag for tag, built_in in ACTIVATIONS_BY_TAG.items() if activation is built_in), "own ridge"
        )
    }


def _evaluate_neuron_sum(elements: Elements, parameters: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Evaluate the network with unit coefficients at `points` (n, d)."""
    return evaluate_network_jets(Network(elements, parameters, np.ones(len(parameters))), points.T, 0)[0]


def decode_elements(
    record: Record, points: np.ndarray, dictionary: AbstractDictionary | None, machine_epsilon: float
) -> Elements:
    """Rebuild a family of neurons.

    Args:
        record: a row of the file's `elements` table.
        points: the check points, of shape (point, d).
        dictionary: the dictionary that supplies user-defined functions, if any.
        machine_epsilon: the larger of the machine epsilons of the saving process and this one.

    Returns:
        The family. A user-defined one is the first part of `dictionary` that reproduces the check values.
    """
    tag = record["type"]
    d = points.shape[1]
    if tag == SPLINE_TAG:
        return decode_splines(record, d)
    if tag == PRODUCT_TAG:
        return decode_product_elements(record, d)
    if tag in SCALED_FAMILIES_BY_TAG:
        return SCALED_FAMILIES_BY_TAG[tag].from_ball(
            decode_array(record["center"], d), decode_array(record["radius"])
        )
    if tag in POWER_ACTIVATIONS_BY_TAG:
        return _decode_ridge_elements(record, POWER_ACTIVATIONS_BY_TAG[tag](int(record["k"])), d)
    if tag in ACTIVATIONS_BY_TAG:
        return _decode_ridge_elements(record, ACTIVATIONS_BY_TAG[tag], d)
    if tag not in CUSTOM_CLASS_NAMES_BY_TAG:
        raise ValueError(f"it has neurons of the unknown type {tag!r}")
    parameters = decode_array(record["check_parameters"], None, None)
    expected_values = decode_array(record["check_values"], len(points))
    tolerance = 10 * machine_epsilon**0.6 * np.abs(expected_values).max()
    for elements in _iterate_custom_candidates(record, dictionary, parameters.shape[1], d):
        if np.abs(_evaluate_neuron_sum(elements, parameters, points) - expected_values).max() <= tolerance:
            return elements
    cause = (
        "none was given" if dictionary is None else f"{dictionary} does not reproduce the saved check values"
    )
    raise UnusableFileError(
        f"has neurons of a user-defined {CUSTOM_CLASS_NAMES_BY_TAG[tag]}, whose function is not stored. "
        f"`dictionary` must be the one that was passed to `solve`, but {cause}"
    )


def _decode_ridge_elements(record: Record, activation: Any, d: int) -> Elements:
    center = decode_array(record["center"], d)
    scale = decode_array(record["scale"], d)
    return RidgeElements(build_fixed_manifold(d + 1), activation, center, scale, float(record["decay"]))


def _iterate_custom_candidates(
    record: Record, dictionary: AbstractDictionary | None, parameter_count: int, d: int
) -> Iterator[Elements]:
    """Yield a family for each part of `dictionary` whose class and parameter count match `record`."""
    for part in dictionary.parts if dictionary else ():
        if record["type"] == "own ridge" and isinstance(part, Ridge):
            yield _decode_ridge_elements(record, part.activation, d)
        elif (
            record["type"] == "own element"
            and isinstance(part, Dictionary)
            and part.parameters.dimension == parameter_count
        ):
            try:
                element = trace_scalar_function(
                    "element", part.element, "(theta, x)", (parameter_count,), (d,)
                )
            except (TypeError, ValueError) as error:
                raise UnusableFileError(f"is incompatible with `dictionary`: {error}") from error
            yield CustomElements(build_fixed_manifold(parameter_count), element)
