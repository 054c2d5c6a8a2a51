"""The least-squares fit on many subdomains, whose cost is about proportional to their number."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fnm_jax.dictionaries.elements import Elements
from fnm_jax.discretization.collocation.fit import Candidates
from fnm_jax.enrichment.block_greedy import select_pivots
from fnm_jax.enrichment.proposals import detach_labels
from fnm_jax.enrichment.support import has_min_support
from fnm_jax.forms.equations import Tile, get_targets
from fnm_jax.linalg.block_sparse import OrthonormalGroup, solve_least_squares
from fnm_jax.linalg.incremental_qr import MIN_REGULARIZATION
from fnm_jax.networks.network import CHUNK_SIZE, Network
from fnm_jax.runtime.arrays import Array
from fnm_jax.runtime.compiled import get_machine_epsilon
from fnm_jax.runtime.device_profile import CPU_PROFILE
from fnm_jax.strong_form.sampling import EquationStream
from fnm_jax.strong_form.subdomain_equations import SubdomainEquations, split_by_subdomain

# One selection is among at most this many candidates of a subdomain.
POOL_SIZE = 3 * CHUNK_SIZE


class _Neurons(NamedTuple):
    """Neurons of one subdomain. `keys` has the family of each, and its index in that family."""

    rows: np.ndarray
    keys: np.ndarray

    def select(self, indices: np.ndarray) -> "_Neurons":
        return _Neurons(self.rows[indices], self.keys[indices])


class SubdomainStream(EquationStream):
    """Evaluates each neuron on the equations of its own subdomain alone. Its tiles stay on the host."""

    def split(self, tiles: Sequence[Tile]) -> list[SubdomainEquations]:
        """Return the terms of `tiles` in each subdomain."""
        partition = self.system.partition
        assert partition is not None
        return split_by_subdomain(tiles, len(partition), self.system.problem.component_count)

    def compute_residual(self, networks: Sequence[Network], tiles: Sequence[Tile]) -> list[Array]:
        targets = [np.concatenate(get_targets(tile), dtype=float) for tile in tiles]
        residual = np.concatenate(targets)
        networks = [network for network in networks if len(network.coefficients)]
        labels = [_get_labels(network.elements, np.asarray(network.parameters)) for network in networks]
        for label, equations in enumerate(self.split(tiles) if networks else ()):
            self.check_deadline()
            for network, neuron_labels in zip(networks, labels, strict=True):
                is_local = neuron_labels == label
                rows = equations.evaluate_rows(network.elements, np.asarray(network.parameters)[is_local])
                residual[equations.indices] -= np.asarray(network.coefficients)[is_local] @ rows
        return np.split(residual, np.cumsum([*map(len, targets)])[:-1])

    def fit_residual(self, modes: Network, tiles: Sequence[Tile], residuals: Sequence[Array]) -> np.ndarray:
        fit = SubdomainFit(self, [modes.elements], [np.asarray(modes.parameters)], tiles, residuals)
        return fit.solve()[0][0]

    def _transfer(self, tiles: list[Tile]) -> list[Tile]:
        return tiles


class SubdomainFit:
    """Neurons of several families, with one block of rows for each subdomain.

    Attributes:
        parameters: for each family, one row for each of its neurons.
        max_quota_ratio: a subdomain may keep this many times the mean fraction of its candidates.
        max_growth: in one step it gains at most this fraction of its neurons,
        min_gain_count: or this many,
        equations_per_gain: or one for so many equations, whichever is most.
        min_equations_per_neuron: it gains none that would leave it with fewer equations for each.
    """

    max_quota_ratio = 2.0
    max_growth = 0.75
    min_gain_count = 32
    equations_per_gain = 16
    min_equations_per_neuron = 2

    def __init__(
        self,
        stream: SubdomainStream,
        families: Sequence[Elements],
        parameters: Sequence[np.ndarray],
        tiles: Sequence[Tile],
        targets: Sequence[Array],
    ) -> None:
        """Factorize the neurons with these `parameters` on `tiles`, whose right-hand sides are `targets`."""
        self._stream, self._families, self._tile_count = stream, families, len(tiles)
        self.parameters = list(parameters)
        self._target = np.concatenate(targets, dtype=float)
        self._equations = stream.split(tiles)
        mean_volume = stream.system.problem.domain.volume / len(self._equations)
        self._min_row_norm = math.sqrt(len(tiles) * mean_volume)
        self._neurons = list(self._evaluate(parameters))
        self._groups = [self._factorize(label) for label in range(len(self._equations))]

    def select(self, chunks: Sequence[Candidates], count: int) -> None:
        """Append at most `count` candidates: those that lower the residual most, in any subdomain.

        A candidate is projected off the neurons of its own subdomain alone, which understates its gain.
        """
        by_family = [
            [chunk for chunk in chunks if chunk.family_index == i] for i in range(len(self._families))
        ]
        candidates = [
            np.vstack([rows[:0], *(chunk.parameters for chunk in part)])
            for rows, part in zip(self.parameters, by_family, strict=True)
        ]
        min_supports = np.array([part[0].min_support if part else 0.0 for part in by_family])
        fraction = min(1.0, self.max_quota_ratio * count / max(1, sum(map(len, candidates))))
        residual = solve_least_squares(self._groups, self._target, self._stream.check_deadline)[1]
        rankings = [
            self._rank_candidates(label, pool, min_supports[pool.keys[:, 0]], residual, fraction)
            for label, pool in enumerate(self._evaluate(candidates))
        ]
        ranks = np.argsort(np.argsort(-np.concatenate([gains for _, gains in rankings]), kind="stable"))
        for label, (ranked, gains) in enumerate(rankings):
            local_ranks, ranks = np.split(ranks, [len(gains)])
            if (local_ranks < count).any():
                self._append(label, ranked.select(local_ranks < count), candidates)

    def solve(self) -> tuple[list[np.ndarray], float]:
        """Return each family's coefficients, and the norm of the training residual."""
        unknowns, residual = solve_least_squares(self._groups, self._target, self._stream.check_deadline)
        order = np.lexsort(np.vstack([neurons.keys for neurons in self._neurons]).T[::-1])
        coefficients = np.split(np.concatenate(unknowns)[order], np.cumsum([*map(len, self.parameters)])[:-1])
        return coefficients, float(np.linalg.norm(residual)) / math.sqrt(self._tile_count)

    def _evaluate(self, parameters: Sequence[np.ndarray]) -> Iterator[_Neurons]:
        """Yield the neurons of each subdomain. A row that is not finite becomes zero."""
        labels = list(map(_get_labels, self._families, parameters))
        for label, equations in enumerate(self._equations):
            self._stream.check_deadline()
            members = [np.flatnonzero(family_labels == label) for family_labels in labels]
            parts = zip(self._families, parameters, members, strict=True)
            rows = np.vstack(
                [equations.evaluate_rows(family, table[indices]) for family, table, indices in parts]
            )
            rows[~np.isfinite(rows).all(axis=1)] = 0
            families = np.repeat(np.arange(len(members)), [*map(len, members)])
            yield _Neurons(rows, np.column_stack([families, np.concatenate(members)]))

    def _append(self, label: int, added: _Neurons, candidates: Sequence[np.ndarray]) -> None:
        for family_index, family_candidates in enumerate(candidates):
            is_member, old = added.keys[:, 0] == family_index, self.parameters[family_index]
            self.parameters[family_index] = np.vstack([old, family_candidates[added.keys[is_member, 1]]])
            added.keys[is_member, 1] = np.arange(len(old), len(self.parameters[family_index]))
        self._neurons[label] = _Neurons(*map(np.vstack, zip(self._neurons[label], added, strict=True)))
        self._groups[label] = self._factorize(label)

    def _compute_regularization(self, rows: np.ndarray) -> np.ndarray:
        norms = np.maximum(np.sqrt(np.einsum("ij,ij->i", rows, rows)), self._min_row_norm)
        return MIN_REGULARIZATION * get_machine_epsilon() * norms

    def _factorize(self, label: int) -> OrthonormalGroup:
        self._stream.check_deadline()
        rows = self._neurons[label].rows
        return OrthonormalGroup.from_rows(
            self._equations[label].indices, rows, self._compute_regularization(rows)
        )

    def _count_allowed_neurons(self, label: int) -> int:
        neuron_count, equation_count = self._neurons[label].rows.shape
        growth = max(
            self.min_gain_count, self.max_growth * neuron_count, equation_count / self.equations_per_gain
        )
        max_count = min(equation_count / self.min_equations_per_neuron, CPU_PROFILE.max_neurons)
        return int(min(growth, max_count - neuron_count))

    def _rank_candidates(
        self,
        label: int,
        candidates: _Neurons,
        min_supports: np.ndarray,
        residual: np.ndarray,
        fraction: float,
    ) -> tuple[_Neurons, np.ndarray]:
        """Return at most this `fraction` of one subdomain's candidates, and the gain of each."""
        rows, group = candidates.rows, self._groups[label]
        count = min(math.ceil(fraction * len(rows)), self._count_allowed_neurons(label))
        if count <= 0:
            return candidates.select(np.zeros(0, int)), np.zeros(0)
        regularization, equation_count = self._compute_regularization(rows), rows.shape[1]
        pool_count = max(math.ceil(len(rows) / POOL_SIZE), math.ceil(count / CHUNK_SIZE))
        bases, selected, gains = [group.basis], [], []
        residual = np.pad(residual[group.equation_indices], (0, len(group.factor)))
        for index in range(pool_count):
            self._stream.check_deadline()
            pool = np.arange(index, len(rows), pool_count)
            remainders = np.pad(rows[pool], [(0, 0), (0, len(group.factor))])
            for basis in bases:
                remainders -= remainders @ basis @ basis.T
            is_open = np.asarray(has_min_support(remainders[:, :equation_count], min_supports[pool]))
            quota = len(range(index, count, pool_count))
            pivots = _select_pivots(remainders, residual, regularization[pool], is_open, quota)
            added = OrthonormalGroup.from_rows(pool, remainders[pivots], regularization[pool[pivots]])
            bases.append(added.basis[: len(residual)])
            coordinates = residual @ bases[-1]
            residual = residual - bases[-1] @ coordinates
            selected.append(pool[pivots])
            # A candidate counts as much as any later one, whose gain may depend on it.
            gains.append(np.maximum.accumulate(coordinates[::-1] ** 2)[::-1])
        return candidates.select(np.concatenate(selected)), np.concatenate(gains)


def _select_pivots(
    remainders: np.ndarray, residual: np.ndarray, regularization: np.ndarray, is_open: np.ndarray, count: int
) -> np.ndarray:
    """Call `select_pivots` with one shape, and with unit vectors, which stay within the range of float32."""
    gram, padding = remainders @ remainders.T, (0, POOL_SIZE - len(remainders))
    scales = 1 / np.sqrt(gram.diagonal() + regularization**2)
    correlations = scales * (remainders @ residual) / (np.linalg.norm(residual) or 1)
    arrays = gram * np.outer(scales, scales), correlations, scales * regularization, is_open
    pivots = np.asarray(select_pivots(*(np.pad(array, padding) for array in arrays), count, CHUNK_SIZE))
    return pivots[pivots < len(remainders)]


def _get_labels(elements: Elements, parameters: np.ndarray) -> np.ndarray:
    return detach_labels(elements, parameters)[2]
