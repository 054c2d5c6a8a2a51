"""The records that a solve returns and that a saved file stores."""

import enum
from typing import NamedTuple

from fnm_jax.networks.network import Network


class Result(enum.IntEnum):
    """The code says why a solve ended. Only `successful` means that the tolerance, if any, was met."""

    successful = 0
    width_reached = 1
    stagnated = 2
    rounding_reached = 3
    time_reached = 4
    interrupted = 5
    invalid_data = 6

    def __str__(self) -> str:
        return self.name


class HistoryEntry(NamedTuple):
    """An entry records one validated iterate."""

    network: Network
    energy: float
    error_estimate: float
