"""This module limits BLAS to one thread during a solve, and shares large products among threads itself.

Idle BLAS threads busy-wait after each call. They compete with XLA's threads for the cores, which nearly
doubles the time of a small solve.
"""

import concurrent.futures
import contextlib
import functools
import os
import threading
from collections.abc import Generator
from typing import Any

import numpy as np
import scipy.linalg  # noqa: F401  Loads SciPy's BLAS, so that the controller finds it.
import threadpoolctl

# Only one of several concurrent solves sets the limit, so that the user's setting is the one restored.
_limit_lock = threading.Lock()


@functools.cache
def _get_blas_controller() -> threadpoolctl.ThreadpoolController:
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


@contextlib.contextmanager
def limit_blas_threads() -> Generator[None]:
    """Limit every loaded BLAS library to one thread within the context."""
    with contextlib.ExitStack() as stack:
        if _limit_lock.acquire(blocking=False):
            stack.callback(_limit_lock.release)
            stack.enter_context(_get_blas_controller().limit(limits=1))
        yield


def count_cores() -> int:
    """Return the number of cores that this process may use."""
    return getattr(os, "process_cpu_count", os.cpu_count)() or 1


def multiply(left: np.ndarray, right: Any) -> np.ndarray:
    """Return the matrix product, from one block of rows on each core. These threads do not busy-wait."""
    product = np.empty((len(left), right.shape[1]), np.result_type(left, right))
    bounds = np.linspace(0, len(left), count_cores() + 1).astype(int)
    with concurrent.futures.ThreadPoolExecutor(count_cores()) as executor:
        list(
            executor.map(
                lambda rows: np.matmul(left[rows], right, out=product[rows]), map(slice, bounds, bounds[1:])
            )
        )
    return product
