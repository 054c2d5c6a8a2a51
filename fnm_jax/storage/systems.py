"""The records of the components and the materials of a vector-valued or complex solution."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fnm_jax.domains.domain import Domain
from fnm_jax.problems.partition import Partition
from fnm_jax.problems.systems.elasticity import Material
from fnm_jax.problems.systems.equation import MAX_COMPONENTS
from fnm_jax.problems.systems.partition import ComponentPartition
from fnm_jax.storage.archive import Record, decode_array


def encode_components(partition: Any, materials: Sequence[Material] | None) -> Record:
    """Return the entries that the file's content needs beyond those of a real scalar solution.

    The materials are left out if one of them is a function.
    """
    if not isinstance(partition, ComponentPartition):
        return {}
    record = {"version": 2, "count": partition.component_count, "complex": partition.is_complex}
    record |= {"couplings": partition.couplings, "moduli": None, "plane_stress": False}
    if materials and not any(callable(field) for material in materials for field in material):
        moduli = np.array(
            [[np.asarray(field).item() for field in material[:2]] for material in materials], float
        )
        record |= {"moduli": moduli, "plane_stress": materials[0].is_plane_stress}
    return {"components": record}


def decode_partition(record: Record | None, domain: Domain, subdomains: Sequence[Domain]) -> Partition:
    """Rebuild the partition of an iterate. `record` is None for a real scalar solution."""
    if record is None:
        return Partition(domain, subdomains)
    count, is_complex, couplings = record["count"], record["complex"], record["couplings"]
    required_count = 2 if is_complex else count if couplings is None else domain.dimension
    if type(count) is not int or not 1 <= count <= MAX_COMPONENTS or count != required_count:
        raise ValueError(f"the number of components is {count!r}")
    couplings = None if couplings is None else decode_array(couplings, len(subdomains))
    return ComponentPartition(domain, subdomains, count, is_complex=bool(is_complex), couplings=couplings)


def decode_materials(record: Record | None, partition: Any) -> list[Material] | None:
    """Rebuild the material of each subdomain of `partition`, or return None if the file has none."""
    if record is None or record["moduli"] is None:
        return None
    moduli = decode_array(record["moduli"], len(partition.subdomains), 2)
    return [Material(young, poisson, bool(record["plane_stress"])) for young, poisson in moduli]
