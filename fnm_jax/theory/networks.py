"""Conversion and validation of the arguments `f`, `domain` and `dictionary` of the theory functions."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from fnm_jax.dictionaries.dictionary import AbstractDictionary
from fnm_jax.dictionaries.elements import Elements, RidgeElements
from fnm_jax.dictionaries.manifolds import FreeRidge, SphereAndBias
from fnm_jax.dictionaries.ridges import RectifiedPower, ReLU
from fnm_jax.domains.box import Box
from fnm_jax.domains.domain import Domain, validate_domain
from fnm_jax.domains.samples import Samples
from fnm_jax.inputs import arguments
from fnm_jax.networks.network import Network
from fnm_jax.runtime.arrays import Array
from fnm_jax.solution.solution import Solution


class NetworkResult:
    """A result whose `solution` is used wherever a function or a network is accepted."""

    solution: Solution

    def __call__(self, x: Any) -> Array:
        return self.solution(x)


def get_function(f: Any) -> Callable[..., Any]:
    """Return the solution of a `NetworkResult`, or else `f` itself, which must be a function."""
    return f.solution if isinstance(f, NetworkResult) else arguments.validate_function("f", f)


def get_solution(f: Any) -> Solution:
    """Return the solution of a `NetworkResult`, or else `f` itself, which must be a `Solution`."""
    description = "a network: a solution, or the result of `peano`, `radon` or `variation_norm`"
    solution = f.solution if isinstance(f, NetworkResult) else f
    return arguments.validate_instance("f", solution, Solution, description)


def get_network(f: Any) -> Network:
    """Return the network of `f`, with its parameters and coefficients as float64 NumPy arrays."""
    network = get_solution(f).network
    parameters = np.asarray(network.parameters, float)
    coefficients = np.asarray(network.coefficients, float)
    elements = network.elements
    if (
        isinstance(elements, RidgeElements)
        and get_relu_power(elements) is not None
        and not is_axis_aligned(elements)
    ):
        # Saved files do not store the parameter manifold, so it is rebuilt for a loaded network.
        manifold = SphereAndBias(np.asarray(elements.center), np.asarray(elements.scale), axes_only=False)
        elements = dataclasses.replace(elements, manifold=manifold)
    return Network(elements, parameters, coefficients, network.subdomains)


def resolve_domain(f: Any, domain: Any = None) -> Domain:
    """Return the validated `domain`. If it is None and `f` is a network, return the domain of `f`."""
    function = get_function(f)
    if isinstance(function, Solution):
        dimension = function.domain.dimension
        if domain is None:
            domain = function.domain
        elif validate_domain(domain).dimension != dimension:
            raise ValueError(f"`domain` has {domain.dimension} dimensions, but `f` has {dimension}.")
    return validate_domain(domain)


def resolve_region(f: Any, domain: Any) -> Domain:
    """Resolve the domain as `resolve_domain` does, but reject `Samples`: the caller generates new points."""
    domain = resolve_domain(f, domain)
    if isinstance(domain, Samples):
        raise ValueError("`domain` must be a region such as a Box, not Samples.")
    return domain


def build_bounded_elements(dictionary: Any, domain: Domain, derivative_order: int = 0) -> Elements:
    """Build the elements that `RelaxedGreedy` searches, whose parameters range over a compact set."""
    arguments.validate_instance("dictionary", dictionary, AbstractDictionary, "a dictionary such as ReLU(2)")
    region = Box(domain.lower, domain.upper) if isinstance(domain, Samples) else domain
    return dictionary.build_elements(region, derivative_order, bounded=True)


def get_input_network(f: Any, domain: Any, dictionary: Any) -> Network | None:
    """Return the network of `f` if its elements serve as the dictionary.

    Returns:
        None if `dictionary` is given or `f` is a plain function, and the network otherwise.

    Raises:
        ValueError: if the network has unbounded parameters or subdomains, or is defined on another domain.
    """
    if dictionary is not None or not isinstance(get_function(f), Solution):
        return None
    network = get_network(f)
    manifold = network.elements.manifold
    is_compact = isinstance(manifold, SphereAndBias) or (
        isinstance(manifold, FreeRidge) and manifold.bound < np.inf
    )
    if not is_compact or network.subdomains is not None or domain not in (None, resolve_domain(f)):
        raise ValueError(
            "`dictionary` is required. It defaults to the dictionary of the network `f` only if that "
            "consists of ridge functions with bounded parameters, and `domain` is the domain of `f`."
        )
    return network


def resolve_elements(input_network: Network | None, dictionary: Any, domain: Domain) -> Elements:
    """Return the elements of `input_network`, or else those of `dictionary`, which defaults to ReLU(1)."""
    if input_network is not None:
        return input_network.elements
    return build_bounded_elements(ReLU(1) if dictionary is None else dictionary, domain)


def get_relu_power(elements: Elements) -> int | None:
    """Return k if the elements are ReLU(k) neurons, and None otherwise."""
    activation = elements.activation if isinstance(elements, RidgeElements) else None
    return activation.k if isinstance(activation, RectifiedPower) else None


def is_axis_aligned(elements: Elements) -> bool:
    """Return whether the ridge directions are restricted to the coordinate axes."""
    return isinstance(elements.manifold, SphereAndBias) and elements.manifold.axes_only


def coefficient_norm(f: Any) -> float:
    """Compute the ℓ¹ norm of a network's coefficients.

    Args:
        f: a solution, or a result that has one as `.solution`.

    Returns:
        Σ|aᵢ|. This is the M of `RelaxedGreedy`, and an upper bound on the variation norm of `f`.
    """
    return float(np.abs(get_network(f).coefficients).sum())
