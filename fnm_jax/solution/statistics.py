"""This module collects what `Solution.stats` reports about the solve that produced a solution."""

from collections import Counter
from typing import Any, NamedTuple

from fnm_jax.dictionaries.families import get_family_name
from fnm_jax.networks.network import Network, split_by_family


class SolveStatistics(NamedTuple):
    """The fields are None where they are unknown, as after `load`."""

    formulation: str | None = None
    point_count: int | None = None
    step_count: int | None = None
    rtol: float | None = None  # the solve's, which is the default of `integrate` and `flux`


def collect_stats(network: Network, statistics: SolveStatistics) -> dict[str, Any]:
    """Return the mapping that `Solution.stats` documents."""
    neuron_counts = Counter[str]()
    for subnetwork in split_by_family(network):
        neuron_counts[get_family_name(subnetwork.elements)] += len(subnetwork.coefficients)
    return {
        "formulation": statistics.formulation,
        "neurons": dict(+neuron_counts),
        "points": statistics.point_count,
        "steps": statistics.step_count,
    }
