"""Saving of a solution to a file."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from fnm_jax.dictionaries.elements import Elements
from fnm_jax.dictionaries.families import get_families, is_same_family
from fnm_jax.dictionaries.subdomain import SubdomainElements
from fnm_jax.dictionaries.union import UnionElements
from fnm_jax.domains.domain import Domain
from fnm_jax.domains.samples import Samples
from fnm_jax.networks.network import Network, evaluate_network_jets
from fnm_jax.quadrature.monte_carlo import MonteCarlo
from fnm_jax.runtime.compiled import get_working_dtype
from fnm_jax.solution.records import HistoryEntry, Result
from fnm_jax.storage import archive
from fnm_jax.storage.archive import Record
from fnm_jax.storage.domains import DomainTable
from fnm_jax.storage.elements import encode_elements
from fnm_jax.storage.files import validate_path
from fnm_jax.storage.systems import encode_components

if TYPE_CHECKING:
    from fnm_jax.solution.solution import Solution

CHECK_POINT_COUNT = 64
RESULTS_BY_TAG = {
    "successful": Result.successful,
    "width reached": Result.width_reached,
    "stagnated": Result.stagnated,
    "rounding reached": Result.rounding_reached,
    "time reached": Result.time_reached,
    "interrupted": Result.interrupted,
    "invalid data": Result.invalid_data,
}


def save(solution: Solution, path: Any) -> None:
    """Write a solution with its domain and history, in the format of docs/saving.md.

    Args:
        solution: the solution.
        path: the exact file name. An existing file is replaced atomically.
    """
    archive.write_archive(validate_path(path), encode_solution(solution))


def encode_solution(solution: Solution) -> Record:
    """Return the content of the file of `solution`."""
    entries = list(solution.history.entries)
    solution_index = next((i for i, entry in enumerate(entries) if entry.network is solution.network), None)
    if solution_index is None:
        solution_index = int(np.searchsorted(solution.history.neurons, solution.neurons, side="right"))
        entries.insert(solution_index, HistoryEntry(solution.network, np.nan, solution.error_estimate))
    encoder = _IterateEncoder(solution.domain)
    # Encode the widest network first, so that its neurons give the check values of user-defined families.
    iterates = [encoder.encode_network(entry.network) for entry in reversed(entries)]
    iterates.reverse()
    content: dict[str, Any] = {
        "precision": get_working_dtype().name,
        "result": next(tag for tag, result in RESULTS_BY_TAG.items() if result == solution.result),
        "domain": encoder.domain_table.add(solution.domain),
        "domains": encoder.domain_table.records,
        "elements": encoder.family_records,
        "check_points": encoder.check_points,
        "iterates": iterates,
        "energies": np.array([entry.energy for entry in entries], float),
        "error_estimates": np.array([entry.error_estimate for entry in entries], float),
        "iterate": solution_index,
        "plate": None,
        **encode_components(solution.network.subdomains, solution.history.materials),
    }
    plate = solution.history.plate_parameters
    if plate is not None:
        has_constant_rigidity = plate.rigidity is not None and not callable(plate.rigidity)
        content["plate"] = {
            "poisson": plate.poisson,
            "rigidity": np.asarray(plate.rigidity).item() if has_constant_rigidity else None,
        }
    return content


class _IterateEncoder:
    """Encodes networks, and accumulates the tables of domains and families that they reference."""

    def __init__(self, domain: Domain) -> None:
        self.domain_table = DomainTable()
        self.family_records: list[Record] = []
        self._families: list[Elements] = []
        rng = np.random.default_rng(0)
        if isinstance(domain, Samples):
            points = domain.points
        else:
            points = MonteCarlo(CHECK_POINT_COUNT).interior(domain, rng).points
        self.check_points = np.resize(rng.permutation(points), (CHECK_POINT_COUNT, domain.dimension))

    def encode_network(self, network: Network) -> Record:
        """Return the row of the file's `iterates` table for `network`."""
        family_indices = self._add_families(network)
        partition = network.subdomains
        return {
            "union": isinstance(network.elements, UnionElements),
            "elements": family_indices,
            "pieces": None if partition is None else list(map(self.domain_table.add, partition.subdomains)),
            "parameters": np.asarray(network.parameters, float),
            "coefficients": np.asarray(network.coefficients, float),
            "check_values": evaluate_network_jets(network, self.check_points.T, 0).ravel(),
        }

    def _add_families(self, network: Network) -> list[int]:
        """Add the families of `network` to the table, and return their row indices."""
        parameters = np.asarray(network.parameters, float)
        elements = network.elements
        column_slices = elements.manifold.columns if isinstance(elements, UnionElements) else [slice(None)]
        family_parameters = [parameters[:, columns] for columns in column_slices]
        return list(map(self._add_family, get_families(elements), family_parameters))

    def _add_family(self, family: Elements, parameters: np.ndarray) -> int:
        """Add `family` to the table unless it is present, and return its row index."""
        if isinstance(family, SubdomainElements):
            family = family.base_elements
            parameters = parameters[:, :-1]
        for index, existing in enumerate(self._families):
            if is_same_family(family, existing):
                return index
        self._families.append(family)
        self.family_records.append(encode_elements(family, parameters, self.check_points))
        return len(self.family_records) - 1
