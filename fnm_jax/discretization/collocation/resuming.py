"""Whether collocation can continue from a warm start."""

from typing import Any

import numpy as np

from fnm_jax.context.warm_start import WarmStart, is_same_domain, reject_start
from fnm_jax.dictionaries.elements import RidgeElements
from fnm_jax.dictionaries.radial import GaussianElements
from fnm_jax.enrichment.proposals import detach_labels
from fnm_jax.networks.network import split_by_family
from fnm_jax.problems.systems.partition import describe_values


def has_same_subdomains(start_partition: Any, partition: Any) -> bool:
    """Return whether two partitions, which may be None, have the same subdomains and elastic couplings."""
    partitions = start_partition, partition
    couplings: list[Any] = [getattr(each, "couplings", None) for each in partitions]
    if not np.array_equal(*couplings):
        return False
    old, new = ([] if each is None else each.subdomains for each in partitions)
    return len(old) == len(new) and all(map(is_same_domain, old, new))


def require_same_values(start_partition: Any, partition: Any) -> None:
    """Raise a ValueError unless both are real or complex alike, with the same components."""
    old, new = (describe_values(labels) for labels in (start_partition, partition))
    if old != new:
        reject_start(f"is {old}, but the solution of this problem is {new}")


def is_smooth_start(start: WarmStart) -> bool:
    """Return whether `start` has no interface, and no neuron that needs graded points."""
    families = (
        detach_labels(part.elements, np.asarray(part.parameters))[0]
        for part in split_by_family(start.network)
    )
    has_interfaces = start.network.subdomains is not None and len(start.network.subdomains.subdomains) > 1
    return not has_interfaces and all(
        isinstance(family, RidgeElements | GaussianElements) for family in families
    )
