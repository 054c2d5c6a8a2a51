"""The sizes that depend on whether JAX runs on a CPU or on an accelerator."""

from typing import NamedTuple

import jax


class DeviceProfile(NamedTuple):
    """Limits and block sizes of least-squares collocation.

    Attributes:
        max_neurons: the largest width.
        max_matrix_entries: equations times neurons, beyond which the equations per neuron are reduced.
        max_block_size: the number of neurons that a wide fit selects and factorizes together.
        max_chunk_entries: members times table columns, in one compiled solve on a shared basis.
    """

    max_neurons: int
    max_matrix_entries: float
    max_block_size: int
    max_chunk_entries: float


CPU_PROFILE = DeviceProfile(
    max_neurons=2**12, max_matrix_entries=2**25.6, max_block_size=64, max_chunk_entries=2**19
)
ACCELERATOR_PROFILE = DeviceProfile(
    max_neurons=2**14, max_matrix_entries=2**29.6, max_block_size=256, max_chunk_entries=2**26
)


def get_device_profile() -> DeviceProfile:
    """Return the profile of JAX's default backend."""
    return CPU_PROFILE if jax.default_backend() == "cpu" else ACCELERATOR_PROFILE
