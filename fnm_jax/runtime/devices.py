"""These helpers shard arrays over several devices, on one host or many."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from fnm_jax.runtime.arrays import Array

# The device mesh has one axis, of this name.
DEVICE_AXIS_NAME = "devices"


def build_device_mesh(devices: Any) -> Mesh:
    """Validate the `devices` option, a sequence of devices or a `Mesh`, and return a one-axis mesh."""
    device_array = np.ravel(devices.devices if isinstance(devices, Mesh) else np.array(devices, object))
    if not len(device_array) or not all(isinstance(device, jax.Device) for device in device_array):
        raise TypeError(f"`devices` must be a list of JAX devices, such as jax.devices(), not {devices!r}.")
    if len(set(device_array)) < len(device_array):
        raise ValueError(f"`devices` must not contain a device twice; got {devices!r}.")
    return Mesh(device_array, (DEVICE_AXIS_NAME,))


def build_partition_spec(array: Array, axis: int) -> PartitionSpec:
    """Return the specification that shards `array` along `axis`."""
    return PartitionSpec(*[None] * (axis % np.ndim(array)), DEVICE_AXIS_NAME)


def shard_array(array: np.ndarray, mesh: Mesh, axis: int) -> jax.Array:
    """Shard `array` along `axis`. Every host holds the whole array, so no communication is needed."""
    sharding = jax.NamedSharding(mesh, build_partition_spec(array, axis))
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)
