"""This module keeps the process below Linux's limit on memory mappings.

On a CPU each executable takes about a hundred mappings, and `vm.max_map_count` is 65,530 by default.
XLA crashes the process at that limit, which about sixty structurally different solves would reach.
"""

import gc
import warnings
from pathlib import Path

from fnm_jax.runtime.compiled import evict_kernels
from fnm_jax.runtime.jaxpr import count_live_executables

MAP_LIMIT_PATH = Path("/proc/sys/vm/max_map_count")
PROCESS_MAPS_PATH = Path("/proc/self/maps")
# The library's kernels are evicted once this fraction of the limit is in use.
MAX_MAP_FRACTION = 0.75

_last_executable_count = 0
_last_map_fraction = 0.0
# This fraction of the limit remained in use after the last eviction.
_retained_map_fraction = 0.0


def measure_map_fraction() -> float:
    """Return the fraction of the limit on memory mappings that is in use, or 0 if there is no limit."""
    global _last_executable_count, _last_map_fraction
    # Reading the mappings is slow, and is needed only after the set of executables has changed.
    executable_count = count_live_executables()
    if executable_count != _last_executable_count and MAP_LIMIT_PATH.exists() and PROCESS_MAPS_PATH.exists():
        _last_executable_count = executable_count
        _last_map_fraction = PROCESS_MAPS_PATH.read_bytes().count(b"\n") / int(MAP_LIMIT_PATH.read_bytes())
    return _last_map_fraction


def evict_kernels_near_map_limit() -> None:
    """Evict the library's kernels if the process is near the limit. The user's executables are retained."""
    global _retained_map_fraction
    map_fraction = measure_map_fraction()
    _retained_map_fraction = min(_retained_map_fraction, map_fraction)
    # If other executables hold most mappings, a fixed threshold would evict the kernels at every solve.
    if map_fraction <= max(MAX_MAP_FRACTION, (1 + _retained_map_fraction) / 2):
        return
    evict_kernels()
    # Reference cycles may keep jaxprs, and through them their executables, alive.
    gc.collect()
    _retained_map_fraction = measure_map_fraction()
    if _retained_map_fraction > MAX_MAP_FRACTION:
        warnings.warn(
            f"The process uses {_retained_map_fraction:.0%} of `vm.max_map_count` after fnm_jax evicted its "
            "own kernels, and XLA crashes at that limit. Call `jax.clear_caches()` or raise the limit.",
            RuntimeWarning,
            stacklevel=3,
        )
