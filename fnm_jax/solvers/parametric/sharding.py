"""The distribution of a batch's members over devices."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh, PartitionSpec

from fnm_jax.runtime.devices import shard_array


def shard_members(parameters: Any, mesh: Mesh) -> Any:
    """Return `parameters` with their rows distributed over the devices of `mesh`."""
    return jax.tree.map(lambda leaf: shard_array(leaf, mesh, 0), parameters)


def map_shards(function: Callable[..., Any], mesh: Mesh, parameters: Any, *replicated: Any) -> Any:
    """Stage `function(rows, *replicated)` on each device's rows, and give every device all of the results."""
    member_spec = PartitionSpec(*mesh.axis_names)
    in_specs = member_spec, *[PartitionSpec()] * len(replicated)
    run_shards = jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=member_spec, check_vma=False)
    outputs = run_shards(parameters, *replicated)
    return jax.lax.with_sharding_constraint(outputs, jax.NamedSharding(mesh, PartitionSpec()))
