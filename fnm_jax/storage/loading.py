"""Loading of a solution from a file."""

import functools
import os
from typing import Any

import numpy as np

from fnm_jax.dictionaries.dictionary import AbstractDictionary
from fnm_jax.dictionaries.elements import Elements
from fnm_jax.dictionaries.union import build_union
from fnm_jax.domains.domain import Domain
from fnm_jax.inputs import arguments
from fnm_jax.networks.labels import count_components
from fnm_jax.networks.network import Network, evaluate_network_jets
from fnm_jax.runtime.compiled import get_machine_epsilon
from fnm_jax.solution.failure import ENABLE_X64_STATEMENT
from fnm_jax.solution.solution import History, HistoryEntry, PlateParameters, Solution
from fnm_jax.storage import archive
from fnm_jax.storage.archive import Record, UnusableFileError, decode_array, get_row
from fnm_jax.storage.domains import decode_domains
from fnm_jax.storage.elements import decode_elements
from fnm_jax.storage.files import validate_path
from fnm_jax.storage.saving import RESULTS_BY_TAG
from fnm_jax.storage.sequence_loading import decode_sequence
from fnm_jax.storage.systems import decode_materials, decode_partition

MACHINE_EPSILONS = {"float32": 2.0**-23, "float64": 2.0**-52}
# The largest accepted ratio of the float32 rounding error to the saved error estimate.
MAX_ROUNDING_ERROR_RATIO = 0.5


def load(path: str | os.PathLike[str], dictionary: AbstractDictionary | None = None) -> Any:
    """Load a solution that `Solution.save` wrote.

    Args:
        path: the file.
        dictionary: the dictionary that was passed to `solve`. It is required only if it contains a `Ridge`
            or a `Dictionary`.

    Returns:
        The solution, with its `domain` and `history`. Its `problem` is None.

    Raises:
        ValueError: if the file is damaged or of a newer format, does not match `dictionary`, or requires
            float64 while it is disabled.
    """
    file_path = validate_path(path)
    arguments.validate_instance(
        "dictionary", dictionary, AbstractDictionary | None, "a Ridge, a Dictionary or a union"
    )
    try:
        content = archive.read_archive(file_path)
        decode = functools.partial(_decode_solution, dictionary=dictionary)
        return decode_sequence(content, decode) if "solutions" in content else decode(content)
    except UnusableFileError as error:
        raise ValueError(f"`path` {str(file_path)!r} {error}.") from error.__cause__
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        cause = f"missing or unknown key {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise ValueError(f"`path` {str(file_path)!r} is damaged: {cause}.") from error


def _decode_solution(content: Record, dictionary: AbstractDictionary | None) -> Solution:
    """Rebuild a solution and its history, and check that the working precision suffices for it."""
    domains = decode_domains(content["domains"])
    file_epsilon = MACHINE_EPSILONS[content["precision"]]
    domain = get_row(domains, content["domain"])
    points = decode_array(content["check_points"], None, domain.dimension)
    machine_epsilon = max(file_epsilon, get_machine_epsilon())
    families = [
        decode_elements(record, points, dictionary, machine_epsilon) for record in content["elements"]
    ]
    records = content["iterates"]
    solution_index, components = content["iterate"], content.get("components")
    energies = decode_array(content["energies"], len(records)).tolist()
    estimates = decode_array(content["error_estimates"], len(records)).tolist()
    networks = [_decode_network(record, families, domain, domains, components) for record in records]
    entries = list(map(HistoryEntry, networks, energies, estimates))
    saved_estimate = get_row(entries, solution_index).error_estimate
    if get_machine_epsilon() > file_epsilon:
        rounding_errors = [
            _measure_rounding_error(network, points, record)
            for network, record in zip(networks, records, strict=True)
        ]
        if not rounding_errors[solution_index] <= MAX_ROUNDING_ERROR_RATIO * saved_estimate:
            raise UnusableFileError(
                f"contains a float64 solution with an error estimate of {saved_estimate:.1e}, but its "
                f"rounding error in float32 is {rounding_errors[solution_index]:.1e}. "
                f"Enable float64 at startup: {ENABLE_X64_STATEMENT}"
            )
        entries = [
            entry._replace(error_estimate=max(entry.error_estimate, rounding_error))
            for entry, rounding_error in zip(entries, rounding_errors, strict=True)
        ]
    plate = content["plate"]
    plate_parameters = None if plate is None else PlateParameters(plate["rigidity"], float(plate["poisson"]))
    materials = decode_materials(components, networks[0].subdomains)
    history = History(domain, entries, RESULTS_BY_TAG[content["result"]], plate_parameters, None, materials)
    return history.solution(solution_index)


def _decode_network(
    record: Record, families: list[Elements], domain: Domain, domains: list[Domain], components: Record | None
) -> Network:
    """Rebuild the network of an iterate from the decoded tables `families` and `domains`."""
    network_families = [get_row(families, index) for index in record["elements"]]
    partition = None
    if record["pieces"] is not None:
        partition = decode_partition(
            components, domain, [get_row(domains, index) for index in record["pieces"]]
        )
        network_families = [partition.restrict_elements(family) for family in network_families]
    if record["union"]:
        elements = build_union(network_families, domain)
    else:
        (elements,) = network_families
    coefficients = decode_array(record["coefficients"], None)
    parameter_count = len(elements.manifold.get_step_scales(1))
    parameters = decode_array(record["parameters"], len(coefficients), parameter_count)
    return Network(elements, parameters, coefficients, partition)


def _measure_rounding_error(network: Network, points: np.ndarray, record: Record) -> float:
    """Return the RMS deviation from the saved check values, relative to their standard deviation.

    Error estimates have the same normalization.
    """
    expected = decode_array(record["check_values"], count_components(network.subdomains) * len(points))
    with np.errstate(all="ignore"):
        deviation = np.sqrt(np.mean((evaluate_network_jets(network, points.T, 0).ravel() - expected) ** 2))
    scale = expected.std() or np.abs(expected).max() or 1
    return float(np.nan_to_num(deviation / scale, nan=np.inf))
