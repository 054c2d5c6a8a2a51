"""A stream of collocation equations in tiles of one shape, sampled only as far as they are used."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fnm_jax.dictionaries.elements import Elements
from fnm_jax.forms.equations import Tile, assemble_rows, get_targets, slice_equations
from fnm_jax.networks.network import CHUNK_SIZE, Network, iterate_network_chunks, sum_network_jets
from fnm_jax.problems.problem import Problem
from fnm_jax.quadrature.clustered import ClusteredSobolRule
from fnm_jax.quadrature.rule import Rule
from fnm_jax.runtime.arrays import Array
from fnm_jax.runtime.compiled import get_machine_epsilon, get_working_dtype, jit_arrays, put_on_accelerator
from fnm_jax.strong_form.system import CollocationSystem
from fnm_jax.strong_form.systems.structure import build_constant_jets

# Elements are evaluated on CHUNK_SIZE neurons and one tile at a time, so that kernel compiles once.
TILE_ROWS = 1024
TILES_PER_BATCH = 4
BOUNDARY_FRACTION_PER_DIMENSION = 0.125
MAX_BOUNDARY_FRACTION = 0.5
# The cost of evaluating one neuron in one equation, in flops of a matrix product.
FLOPS_PER_ENTRY = 300


class ErrorIndicator(NamedTuple):
    """The squared residual of each validation equation, with its location.

    Attributes:
        points: shape (equations, d).
        labels: the subdomain of each point.
        is_interior: false on the boundary and on interfaces.
        squares: the squared residual, scaled to a maximum of 1.
    """

    points: np.ndarray
    labels: np.ndarray
    is_interior: np.ndarray
    squares: np.ndarray

    def is_concentrated(self, fraction: float) -> bool:
        """Return whether a twentieth of the interior equations holds this `fraction` of their squares."""
        squares = np.sort(self.squares[self.is_interior])
        return bool(squares[-len(squares) // 20 :].sum() > fraction * squares.sum())


def count_points(problem: Problem, boundary_fraction: float, tile_count: int) -> tuple[int, int]:
    """Return the interior and boundary point counts that give the boundary this fraction of the equations."""
    half_order, row_count = problem.half_order, TILE_ROWS // problem.component_count
    boundary_count = 8 * round(row_count * boundary_fraction / max(half_order, 1) / 8)
    return tile_count * (row_count - half_order * boundary_count), tile_count * boundary_count


def compute_boundary_fraction(problem: Problem) -> float:
    """Return the boundary's fraction of the equations, for a solution that is smooth up to it."""
    fraction = min(MAX_BOUNDARY_FRACTION, BOUNDARY_FRACTION_PER_DIMENSION * problem.domain.dimension)
    return 1 - (1 - fraction) ** problem.half_order


def build_clustered_rule(problem: Problem, tile_count: int = TILES_PER_BATCH) -> ClusteredSobolRule:
    """Return the collocation points for a solution that is smooth up to the boundary."""
    return ClusteredSobolRule(*count_points(problem, compute_boundary_fraction(problem), tile_count))


class EquationStream:
    """Training tiles from the start of the stream, and validation tiles from behind the last of those.

    The sum of squares over n tiles is n times the squared norm of the continuous residual.

    Attributes:
        system: what is sampled.
        sample_batch: samples it, with the signature of `CollocationSystem.sample`.
        batch_generators: for each batch of TILES_PER_BATCH tiles, the generator that reproduces its points.
        flop_count: the work done on these equations so far. Enrichments share the effort by this count and
            not by the clock, so that the same key gives the same bits.
    """

    def __init__(
        self,
        system: CollocationSystem,
        rng: np.random.Generator,
        check_deadline: Callable[[], None],
        training_rule: Rule | None = None,
    ) -> None:
        """A `training_rule` is the user's. Its points are the one training tile."""
        self._rng = rng
        self.check_deadline = check_deadline
        self.flop_count = 0.0
        self.sample_batch: Callable[..., Tile] = CollocationSystem.sample
        self._given_tiles = None
        if training_rule is not None:
            given = dataclasses.replace(system, rule=training_rule).sample(rng, 1)
            self._given_tiles = [put_on_accelerator(given)]
        self.resample(system)

    @property
    def has_given_rule(self) -> bool:
        return self._given_tiles is not None

    def resample(self, system: CollocationSystem, batch_tile_count: int = TILES_PER_BATCH) -> None:
        """Discard all tiles, and continue with `system`, whose rule has the points of so many tiles."""
        self.system, self._batch_tile_count, self._training_count = system, batch_tile_count, 0
        self._host_tiles, self._tiles = list[Tile](), list[Tile]()
        self.batch_generators = list[np.random.Generator]()

    def linearize(self, networks: Sequence[Network]) -> None:
        """Resample a nonlinear problem as its linearization at the sum of `networks`."""
        analysis = self.system.analysis
        if analysis.linear:
            return
        evaluate_jets = functools.partial(sum_network_jets, networks)
        if analysis.structure and not any(len(network.coefficients) for network in networks):
            # The residual of a system need not be defined at zero.
            evaluate_jets = functools.partial(build_constant_jets, analysis.structure.initial_values)
        self.resample(
            dataclasses.replace(self.system, linearization_jets=evaluate_jets), self._batch_tile_count
        )

    def get_training_tiles(self, count: int) -> list[Tile]:
        if self._given_tiles is not None:
            return self._given_tiles
        self._training_count = max(self._training_count, count)
        return self._get_tiles(0, count)

    def get_validation_tiles(self, count: int) -> list[Tile]:
        """Return tiles that no fit has seen."""
        return self._get_tiles(self._training_count, count)

    def draw_tiles(self, count: int) -> list[Tile]:
        """Return up to TILES_PER_BATCH tiles of one structure, from a random batch of the training tiles."""
        if self._given_tiles is not None:
            return self._given_tiles
        start = TILES_PER_BATCH * int(self._rng.integers(-(-self._training_count // TILES_PER_BATCH)))
        return self.get_training_tiles(start + count)[start:]

    def draw_interior_points(self, count: int) -> np.ndarray:
        """Return random interior collocation points, of shape (count, d)."""
        self._get_tiles(0, TILES_PER_BATCH)
        points = np.hstack([tile[0].points for tile in self._host_tiles[:TILES_PER_BATCH]])
        indices = self._rng.integers(points.shape[-1], size=count)
        return points[: self.system.problem.domain.dimension, indices].T

    def evaluate_rows(self, elements: Elements, parameters: Array, tiles: Sequence[Tile]) -> list[Array]:
        """Return the rows of CHUNK_SIZE neurons on the device, as one array for each tile."""
        self.check_deadline()
        self.flop_count += FLOPS_PER_ENTRY * CHUNK_SIZE * count_equations(tiles)
        return [assemble_rows_compiled(tile, elements, parameters) for tile in tiles]

    def compute_residual(self, networks: Sequence[Network], tiles: Sequence[Tile]) -> list[Array]:
        """Return the residual of the sum of `networks`, as one array for each tile."""
        residuals: list[Array] = [join_tiles(get_targets(tile)) for tile in tiles]
        for network in networks:
            for parameters, coefficients in iterate_network_chunks(network):
                rows = self.evaluate_rows(network.elements, parameters, tiles)
                residuals = [
                    _subtract_product(*pair, coefficients) for pair in zip(residuals, rows, strict=True)
                ]
        return residuals

    def fit_residual(self, modes: Network, tiles: Sequence[Tile], residuals: Sequence[Array]) -> np.ndarray:
        """Return the coefficients of a few `modes` that fit the `residuals` of `tiles` to half the digits."""
        count = len(modes.parameters)
        starts = range(0, count, CHUNK_SIZE)
        chunks = [
            np.resize(modes.parameters[start:], (CHUNK_SIZE, modes.parameters.shape[1])) for start in starts
        ]
        sums: Any = np.zeros((len(chunks) * CHUNK_SIZE,) * 2), np.zeros(len(chunks) * CHUNK_SIZE)
        for tile, residual in zip(tiles, residuals, strict=True):
            rows = [self.evaluate_rows(modes.elements, chunk, [tile])[0] for chunk in chunks]
            sums = _add_normal_equations(*sums, rows, residual)
        gram, correlations = (np.asarray(array, float)[(slice(count),) * array.ndim] for array in sums)
        norms = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1))
        cutoff = max(get_machine_epsilon(), 1e-14)
        return np.linalg.lstsq(gram / np.outer(norms, norms), correlations / norms, rcond=cutoff)[0] / norms

    def prepare_indicator(self, residual: np.ndarray, tile_count: int) -> Callable[[], ErrorIndicator]:
        """Return a function that locates `residual`, which is on the first `tile_count` validation tiles."""
        tiles = self._host_tiles[self._training_count : self._training_count + tile_count]
        return functools.partial(build_indicator, tiles, residual, self.system.problem)

    def _get_tiles(self, start: int, count: int) -> list[Tile]:
        while len(self._tiles) < start + count:
            self.check_deadline()
            tile_count = self._batch_tile_count
            self.batch_generators[len(self._tiles) // tile_count :] = [copy.deepcopy(self._rng)]
            batch = self.sample_batch(self.system, self._rng, tile_count)
            bounds = np.linspace(0, 1, tile_count + 1)
            tiles = [slice_equations(batch, *bounds[index : index + 2]) for index in range(tile_count)]
            self._host_tiles += tiles
            self._tiles += self._transfer(tiles)
        return self._tiles[start : start + count]

    def _transfer(self, tiles: list[Tile]) -> list[Tile]:
        return put_on_accelerator(tiles)


def count_equations(tiles: Sequence[Tile]) -> int:
    return sum(len(equations) for tile in tiles for equations in tile)


def build_indicator(tiles: Sequence[Tile], residual: np.ndarray, problem: Problem) -> ErrorIndicator:
    dimension = problem.domain.dimension
    points = np.hstack([equations.points for tile in tiles for equations in tile]).T.astype(float)
    is_interior = [np.full(len(equations), equations is tile[0]) for tile in tiles for equations in tile]
    labels = points[:, dimension].astype(int) if points.shape[-1] > dimension else np.zeros(len(points), int)
    labels //= problem.component_count
    residual = np.nan_to_num(residual, posinf=0, neginf=0)
    squares = (residual / (np.abs(residual).max() or 1)) ** 2
    return ErrorIndicator(points[:, :dimension], labels, np.concatenate(is_interior), squares)


def join_tiles(vectors: Sequence[Array]) -> Array:
    """Concatenate `vectors` on the device if they are there, or else in NumPy, which compiles nothing."""
    if isinstance(vectors[0], jax.Array):
        return _concatenate(vectors)
    return np.concatenate(vectors, dtype=get_working_dtype())


@jit_arrays
def _subtract_product(residual: Array, rows: Array, coefficients: Array) -> Array:
    return residual - coefficients @ rows


@jit_arrays
def _add_normal_equations(
    gram: Array, correlations: Array, rows: list[Array], residual: Array
) -> tuple[Array, Array]:
    matrix = jnp.vstack(rows)
    return gram + matrix @ matrix.T, correlations + matrix @ residual


assemble_rows_compiled = jit_arrays(assemble_rows)
_concatenate = jit_arrays(jnp.concatenate)
