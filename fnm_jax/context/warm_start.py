"""An earlier solution that a solve continues from."""

from typing import NamedTuple, NoReturn

import numpy as np

from fnm_jax.dictionaries.dictionary import AbstractDictionary, Union
from fnm_jax.dictionaries.elements import Elements
from fnm_jax.dictionaries.families import find_dictionary, get_families, is_same_family
from fnm_jax.dictionaries.ridges import ReLU
from fnm_jax.dictionaries.union import UnionElements
from fnm_jax.domains.domain import Domain
from fnm_jax.domains.samples import Samples
from fnm_jax.networks.network import Network, evaluate_network_jets, split_by_family
from fnm_jax.solution.solution import Solution

# Domains and neurons are compared on this many random points of the bounding box.
PROBE_POINT_COUNT = 1024
# Two domains are equal if their bounds and volumes agree to this relative tolerance.
DOMAIN_RTOL = 1e-10
# Rounding in float32 may leave a neuron's parameters this far from their manifold.
MANIFOLD_TOLERANCE = 1e-4


class WarmStart(NamedTuple):
    """The earlier solution may belong to other data, so every discretization measures its error again.

    Attributes:
        network: the solution.
        history: its narrower iterates.
        stored_error_estimate: the relative error that the earlier solve reported.
        from_collocation: whether least-squares collocation produced it.
    """

    network: Network
    history: list[Network]
    domain: Domain
    stored_error_estimate: float
    from_collocation: bool

    @property
    def neuron_count(self) -> int:
        return len(self.network.coefficients)

    @property
    def dictionary(self) -> AbstractDictionary | None:
        """The built-in dictionary that has all of its families, or None."""
        parts = [find_dictionary(family) for family in get_families(self.network.elements)]
        known_parts = [part for part in parts if part is not None]
        if len(known_parts) < len(parts):
            return None
        return known_parts[0] if len(known_parts) == 1 else Union(*known_parts)

    def convert_to(self, elements: Elements) -> "WarmStart | None":
        """Return the same neurons with the parameters of `elements`, or None if those lack one of them."""
        network = _convert_network(self.network, elements)
        if network is None:
            return None
        projected = elements.manifold.project(network.parameters)
        if not np.allclose(projected, network.parameters, MANIFOLD_TOLERANCE, MANIFOLD_TOLERANCE):
            return None
        history = (_convert_network(iterate, elements) for iterate in self.history)
        return self._replace(network=network, history=[iterate for iterate in history if iterate is not None])

    def require_dictionary(self, dictionary: AbstractDictionary, elements: Elements) -> "WarmStart":
        """Return `convert_to(elements)`, or raise a ValueError that names `dictionary`."""
        return self.convert_to(elements) or reject_start(
            f"has neurons that {dictionary} lacks. Pass the `dictionary` and `method` that it was solved with"
        )


def build_warm_start(solution: Solution | None, domain: Domain, max_neurons: int) -> WarmStart | None:
    """Validate the argument `start` of `solve`. Return None if it has no neuron to continue from."""
    if solution is None:
        return None
    if solution.domain.dimension != domain.dimension:
        reject_start(f"has dimension {solution.domain.dimension}, but the problem has {domain.dimension}")
    # New samples are new data for the same function.
    are_both_samples = isinstance(domain, Samples) and isinstance(solution.domain, Samples)
    if not (are_both_samples or is_same_domain(solution.domain, domain)):
        reject_start(f"was solved on {solution.domain}, and its neurons do not suit another domain: {domain}")
    if solution.neurons > max_neurons:
        reject_start(
            f"has {solution.neurons} neurons, more than the {max_neurons} that `neurons` allows. "
            "`start.history.at(n)` gives a narrower one"
        )
    if not _is_finite(solution.network):
        reject_start("has coefficients or parameters that are NaN or infinite")
    if not solution.neurons:
        return None
    history = [
        _copy_to_host(entry.network)
        for entry in solution.history.entries
        if 0 < len(entry.network.coefficients) < solution.neurons and _is_finite(entry.network)
    ]
    network = _copy_to_host(solution.network)
    from_collocation = not are_both_samples and _begins_with_constant(network, domain)
    return WarmStart(network, history, solution.domain, float(solution.error_estimate), from_collocation)


def reject_start(reason: str) -> NoReturn:
    """Raise the ValueError for an unusable `start`."""
    raise ValueError(f"`start` {reason}.")


def is_same_domain(first: Domain, second: Domain) -> bool:
    """Return whether two domains have the same bounds, volume and sampled points."""
    if isinstance(first, Samples) or isinstance(second, Samples):
        return False
    atol = DOMAIN_RTOL * first.half_widths.max()
    points = _sample_bounding_box(first)
    return (
        np.allclose([first.lower, first.upper], [second.lower, second.upper], 1e-15, atol)
        and np.allclose(first.volume, second.volume, DOMAIN_RTOL, 0)
        and np.array_equal(first.inside(points), second.inside(points))
    )


def _begins_with_constant(network: Network, domain: Domain) -> bool:
    """Return whether the first neuron is constant. It is in collocation, and never after a weak search."""
    first = split_by_family(network)[0]
    if first.subdomains is not None:
        return True
    if isinstance(find_dictionary(first.elements), ReLU):
        return False
    neuron = Network(first.elements, first.parameters[:1], np.ones(1))
    values = evaluate_network_jets(neuron, _sample_bounding_box(domain).T, 0)[0]
    return bool(values[0] and np.ptp(values) <= 1e-14 * abs(values[0]))


def _sample_bounding_box(domain: Domain) -> np.ndarray:
    shape = PROBE_POINT_COUNT, domain.dimension
    return np.random.default_rng(0).uniform(domain.lower, domain.upper, shape)


def _is_finite(network: Network) -> bool:
    return all(np.isfinite(np.asarray(array)).all() for array in (network.parameters, network.coefficients))


def _copy_to_host(network: Network) -> Network:
    parameters = np.asarray(network.parameters, float)
    coefficients = np.asarray(network.coefficients, float)
    return Network(network.elements, parameters, coefficients, network.subdomains)


def _convert_network(network: Network, elements: Elements) -> Network | None:
    old_families, new_families = get_families(network.elements), get_families(elements)
    if (
        type(network.elements) is type(elements)
        and len(old_families) == len(new_families)
        and all(map(is_same_family, old_families, new_families))
    ):
        return Network(elements, network.parameters, network.coefficients)
    parts = split_by_family(network)
    parameters = []
    for part in parts:
        matches = (i for i, family in enumerate(new_families) if is_same_family(part.elements, family))
        index = next(matches, None)
        if index is None:
            return None
        if isinstance(elements, UnionElements):
            parameters.append(elements.embed_parameters(index, part.parameters))
        else:
            parameters.append(part.parameters)
    return Network(elements, np.vstack(parameters), np.concatenate([part.coefficients for part in parts]))
