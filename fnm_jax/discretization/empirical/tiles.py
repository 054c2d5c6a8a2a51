"""The split into training and holdout samples, each stored in tiles of one shape."""

import dataclasses
from typing import NamedTuple, Self

import equinox as eqx
import numpy as np

from fnm_jax.discretization.empirical.sample_data import SampleData
from fnm_jax.runtime.arrays import Array
from fnm_jax.runtime.compiled import put_on_device


class Tile(eqx.Module):
    """A fixed number of rows of `SampleData`, with the points along the last axis.

    Attributes:
        points: the whitened coordinates, of shape (d, points).
        metric: diffusion_rootᵀ diffusion_root, of shape (d, d) or (points, d, d). Empty for a fit.
        weights, diffusion, mass, target, source: each of shape (points,).
        value_signs: random signs on the value, of shape (points,).
        gradient_probes: random signs times `diffusion_root`, of shape (d, points). Empty for a fit. With
            `value_signs` they map a value and a gradient to one number whose mean square is their energy.
    """

    points: Array
    metric: Array
    weights: Array
    diffusion: Array
    mass: Array
    target: Array
    source: Array
    value_signs: Array
    gradient_probes: Array

    @property
    def derivative_order(self) -> int:
        """Return the highest order of derivative in the energy: 0 for a fit, and 1 for an equation."""
        return int(self.metric.size > 0)


class SampleSubset(NamedTuple):
    """A subset of the samples. Repeated samples pad the last tile, and divide their weight.

    Attributes:
        indices: the index in `SampleData` of each point, of shape (tiles, points).
        weights: the weights, of the same shape. They sum to one.
        tiles: the data.
    """

    indices: np.ndarray
    weights: np.ndarray
    tiles: list[Tile]

    @property
    def tile_size(self) -> int:
        return self.indices.shape[1]

    @property
    def sample_count(self) -> int:
        """Return the number of distinct samples."""
        return len(np.unique(self.indices))

    @property
    def multiplicities(self) -> np.ndarray:
        """Return how often the sample at each point occurs in the subset, as a flat array."""
        return np.bincount(self.indices.ravel())[self.indices.ravel()]

    def replace_data(self, **columns: np.ndarray) -> Self:
        """Return a copy with these fields of `Tile` replaced. Each column has one entry per sample."""
        return self._replace_tile_fields({name: column[self.indices] for name, column in columns.items()})

    def scale_weights(self, factors: np.ndarray) -> Self:
        """Return a copy whose tiles have their weights multiplied by `factors`, one for each sample."""
        return self._replace_tile_fields({"weights": self.weights * factors[self.indices]})

    def _replace_tile_fields(self, fields: dict[str, np.ndarray]) -> Self:
        tiles = [
            dataclasses.replace(tile, **{name: field[index] for name, field in fields.items()})
            for index, tile in enumerate(self.tiles)
        ]
        return self._replace(tiles=tiles)


class SampleSplit(NamedTuple):
    """The samples that are fitted, and those that validate the fit."""

    training: SampleSubset
    holdout: SampleSubset

    def replace_data(self, **columns: np.ndarray) -> "SampleSplit":
        """Apply `SampleSubset.replace_data` to both subsets."""
        return SampleSplit(self.training.replace_data(**columns), self.holdout.replace_data(**columns))


@dataclasses.dataclass(frozen=True)
class SampleSplitter:
    """Assigns whole groups at random to the training or the holdout subset.

    Attributes:
        holdout_fraction: the fraction of the samples to hold out, as nearly as whole groups allow.
        small_tile_size: the points per tile, if the samples fill at most two large tiles.
        large_tile_size: the points per tile otherwise.
    """

    holdout_fraction: float = 0.2
    small_tile_size: int = 2**10
    large_tile_size: int = 2**12

    def split_samples(self, data: SampleData, rng: np.random.Generator) -> SampleSplit:
        """Return the two subsets, with their tiles on the device."""
        groups = rng.permutation(data.samples.groups.max() + 1)[data.samples.groups]
        cumulative_fractions = np.cumsum(np.bincount(groups))[:-1] / len(groups)
        is_holdout = groups <= np.abs(cumulative_fractions - self.holdout_fraction).argmin()
        tile_size = self.large_tile_size if len(groups) > 2 * self.large_tile_size else self.small_tile_size
        training = _build_subset(data, ~is_holdout, tile_size, rng)
        holdout = _build_subset(data, is_holdout, tile_size, rng)
        return SampleSplit(training, holdout)


def _build_subset(
    data: SampleData, is_selected: np.ndarray, tile_size: int, rng: np.random.Generator
) -> SampleSubset:
    tile_count = -(-is_selected.sum() // tile_size)
    indices = np.resize(rng.permutation(np.flatnonzero(is_selected)), (tile_count, tile_size))
    weights = data.samples.weights[indices] / np.bincount(indices.ravel())[indices]
    weights /= weights.sum()
    # A pure Neumann problem must satisfy the compatibility condition exactly on this subset.
    source = data.source - data.is_pure_neumann * float(np.vdot(weights, data.source[indices]))

    def draw_signs(*shape: int) -> np.ndarray:
        return rng.choice([-1.0, 1.0], shape)

    def build_tile(tile_indices: np.ndarray, tile_weights: np.ndarray) -> Tile:
        points = ((data.samples.points[tile_indices] - data.mean) @ data.basis).T
        metric = probes = np.zeros(0)
        if data.diffusion_root is not None:
            root = data.diffusion_root if data.diffusion_root.ndim == 2 else data.diffusion_root[tile_indices]
            metric = root.mT @ root
            probes = (draw_signs(tile_size, 1, root.shape[-2]) @ root)[:, 0].T
        columns = [column[tile_indices] for column in (data.diffusion, data.mass, data.target, source)]
        return put_on_device(Tile(points, metric, tile_weights, *columns, draw_signs(tile_size), probes))

    return SampleSubset(indices, weights, list(map(build_tile, indices, weights)))
