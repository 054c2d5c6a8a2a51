"""The rate of a solve's matrix products, compared with XLA's best rate.

Flops are counted from the shapes that the compiled kernels receive, a multiplication and an addition as two.
Only the products of selection, orthogonalization and the Gauss–Newton matrix count; activations and
conjugate gradients do not. `docs/race.md` has the formulas.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np

import fnm_jax as fnm
from benchmarks import published
from benchmarks.measurement import time_call
from fnm_jax.discretization.galerkin import growth, workspace
from fnm_jax.networks.network import CHUNK_SIZE

PRODUCT_SIZES = [512, 1024, 2048]
ACCELERATOR_PRODUCT_SIZE = 8192
REPEAT_COUNT = 5


class Use(NamedTuple):
    """The use that one warm solve makes of the processor.

    Attributes:
        flops: those of the counted products.
        seconds: the wall time of the whole solve.
        kernel_seconds: the wall time in the kernels whose flops were counted.
        product_rate: XLA's best flops per second.
    """

    flops: float
    seconds: float
    kernel_seconds: float
    product_rate: float

    @property
    def share(self) -> float:
        """The solve's rate as a fraction of `product_rate`."""
        return self.flops / self.seconds / self.product_rate


def measure(neurons: int) -> Use:
    """Count the flops and the time of a warm solve of P6 with this many `neurons`."""
    problem, _ = published.build_cosine_problem(3, 1)
    solve = lambda: fnm.solve(problem, neurons=neurons, dictionary=fnm.ReLU(3), progress=False)
    solve()
    calls = list[tuple[float, float]]()

    def instrument_kernel(module: ModuleType, name: str, count_flops: Callable[..., float]) -> Any:
        kernel = getattr(module, name)

        def call_kernel(*arguments: Any) -> Any:
            flops = count_flops(*arguments)
            result, seconds = time_call(lambda: kernel(*arguments))
            calls.append((flops, seconds))
            return result

        return mock.patch.object(module, name, call_kernel)

    with (
        instrument_kernel(workspace, "run_rounds", _count_round_flops),
        instrument_kernel(workspace, "build_basis", _count_factorization_flops),
        instrument_kernel(growth, "build_gauss_newton_model", _count_gauss_newton_flops),
    ):
        _, seconds = time_call(solve)
    flops, kernel_seconds = np.sum(calls, axis=0).tolist()
    return Use(flops, seconds, kernel_seconds, measure_product_rate())


def measure_product_rate() -> float:
    """Return the best flops per second of square matrix products, in the solve's precision."""
    multiply = jax.jit(lambda a, b: jax.numpy.matmul(a, b, precision="highest"))

    def measure_rate(size: int) -> float:
        a, b = jax.random.normal(jax.random.key(0), (2, size, size))
        return 2 * size**3 / min(time_call(lambda: multiply(a, b))[1] for _ in range(REPEAT_COUNT))

    sizes = PRODUCT_SIZES if jax.default_backend() == "cpu" else [*PRODUCT_SIZES, ACCELERATOR_PRODUCT_SIZE]
    return max(map(measure_rate, sizes))


def _count_round_flops(inputs: tuple[Any, ...], basis: Any) -> float:
    form, sketch, _, options, _, rounds, _ = inputs
    capacity, length = basis.vectors.shape
    rank = options.complement_rank
    sketching = _count_evaluation_flops(sketch.probes)
    evaluation = sketching + _count_evaluation_flops(form.load)
    ascent_count = (options.ascent_step_count + 1) * options.start_count
    size = int(basis.size)
    flops = rank * _count_decomposition_flops(size, capacity, basis.segment_count, length)
    for new_count in filter(None, rounds.max_new_neurons):
        decomposition = _count_decomposition_flops(size, capacity, basis.segment_count, length)
        # A gradient repeats the evaluations and the products with the complement, not those with the basis.
        flops += (options.pool_size + 2 * ascent_count) * (evaluation + 2 * rank * length)
        if rank:
            flops += (
                options.start_count * (sketching + decomposition) + 4 * rank * options.block_size * length
            )
        else:
            flops += (options.pool_size + ascent_count) * decomposition
        flops += 2 * options.pool_size**2 * (rank or length) + 2 * options.start_count**2 * length
        flops += _count_append_flops(options.block_size, decomposition, length)
        size += int(new_count)
    return flops


def _count_factorization_flops(
    sketch: Any, _: Any, parameters: np.ndarray, size: Any, segment_count: int
) -> float:
    capacity = len(parameters)
    length = sketch.buckets + capacity
    flops = 0.0
    for offset in range(0, int(size), CHUNK_SIZE):
        decomposition = _count_decomposition_flops(offset, capacity, segment_count, length)
        flops += CHUNK_SIZE * (_count_evaluation_flops(sketch.probes) + decomposition)
        flops += _count_append_flops(CHUNK_SIZE, decomposition, length)
    return flops


def _count_gauss_newton_flops(form: Any, _: Any, __: Any, basis: Any, *others: Any) -> float:
    capacity, length = basis.vectors.shape
    unknown_count = len(form.points) * others[-1]
    return unknown_count * length * (4.0 * capacity + 2.0 * unknown_count)


def _count_decomposition_flops(size: int, capacity: int, segment_count: int, length: int) -> float:
    """Return the flops that orthogonalize one row against the segments of a basis that are in use."""
    segment_size = capacity // segment_count
    return 4.0 * length * (capacity if segment_count == 1 else -(-size // segment_size) * segment_size)


def _count_append_flops(block_size: int, decomposition_flops: float, length: int) -> float:
    return block_size * (decomposition_flops + 8.0 * block_size * length)


def _count_evaluation_flops(weights: Any) -> float:
    """Return the flops of one neuron: ω·y + b at each point, and the weighted sum of its jet."""
    return 4.0 * weights.size
