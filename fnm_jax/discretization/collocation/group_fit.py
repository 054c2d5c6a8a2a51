"""Least squares on groups of neurons whose inner parameters are unknowns too."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.linalg

from fnm_jax.dictionaries.families import is_same_family
from fnm_jax.discretization.collocation.fit import CollocationFit, split_into_chunks
from fnm_jax.enrichment.groups import (
    AscentOptions,
    GroupFamily,
    compute_group_jacobian,
    expand_groups,
    maximize_alignment,
)
from fnm_jax.estimators.residual import ResidualErrorEstimator
from fnm_jax.linalg.levenberg_marquardt import LevenbergMarquardt
from fnm_jax.networks.network import CHUNK_SIZE, Network, iterate_chunks, split_by_family
from fnm_jax.runtime.compiled import get_machine_epsilon
from fnm_jax.strong_form.sampling import FLOPS_PER_ENTRY, TILE_ROWS, TILES_PER_BATCH, count_equations

Groups = tuple[np.ndarray, ...]  # for each family, one row of parameters for each group


class GroupFit(NamedTuple):
    """`networks` has one entry for each family. The first begins with a constant, if its family has one."""

    groups: Groups
    networks: tuple[Network, ...]
    residual_norm: float
    factorization: CollocationFit | None

    @property
    def neuron_count(self) -> int:
        return sum(len(network.coefficients) for network in self.networks)


@dataclasses.dataclass
class GroupRegression:
    """Fits, selects, moves and prunes groups on one set of training tiles.

    Attributes:
        regularization_per_residual: the Tikhonov parameter follows the relative residual by this factor.
            Otherwise a group would fit what is left with huge coefficients.
        finalist_count: the number of distinct groups of each family that are ranked by their drop.
        max_cosine: two results of the ascent count as one if their rows are more parallel than this.
        min_relative_drop: a further group joins a step if it gains this fraction of what the first gains.
        min_local_drop: Gaussians fit a little of anything, so each group must remove this fraction.
        initial_damping: holds the first step to 1 / (2 · damping) step scales, however small the residual is.
        min_damping: the lower bound on the damping of later steps.
    """

    estimator: ResidualErrorEstimator
    families: Sequence[GroupFamily]
    tile_count: int
    ascent: AscentOptions = AscentOptions()  # noqa: RUF009
    regularization_per_residual: float = 1e-3
    finalist_count: int = 4
    max_cosine: float = 0.95
    min_relative_drop: float = 0.3
    min_local_drop: float = 0.15
    initial_damping: float = 0.3
    min_damping: float = 0.05

    def __post_init__(self) -> None:
        self._stream = self.estimator.stream
        self._rng = self.estimator.context.rng
        self.tiles = self._stream.get_training_tiles(self.tile_count)
        manifolds = [family.elements.manifold for family in self.families]
        self._scales = [manifold.get_step_scales(CHUNK_SIZE) for manifold in manifolds]
        self.no_groups = tuple(np.zeros((0, len(scales))) for scales in self._scales)
        constant = manifolds[0].sample_features(self._rng, self._stream.draw_interior_points(1), 1.0)
        self._constant = constant[: int(manifolds[0].is_multiscale)]

    def fit(self, groups: Groups, expected_residual_norm: float) -> GroupFit:
        """Solve for the coefficients of the members of `groups`.

        Args:
            groups: for each family, an array of shape (groups, parameters).
            expected_residual_norm: sets the Tikhonov parameter. For 0, that is at the level of rounding.

        Returns:
            The fit, with `groups` projected onto the valid parameters.
        """
        expanded = [*map(self._expand, self.families, groups)]
        groups = tuple(projected for projected, _ in expanded)
        members = [family_members for _, family_members in expanded]
        members[0] = np.vstack([self._constant, members[0]])
        chunks = []
        for family_index, parameters in enumerate(members):
            chunks += split_into_chunks(family_index, parameters, self.ascent.min_support)
        elements = [family.elements for family in self.families]
        factorization = CollocationFit(self._stream, elements, self.tile_count)
        relative_norm = expected_residual_norm / (self.estimator.initial_residual_norm or 1)
        factorization.append(chunks, self.regularization_per_residual * relative_norm)
        coefficients, residual_norm = factorization.solve()
        networks = tuple(map(Network, elements, members, coefficients))
        return GroupFit(groups, networks, residual_norm, factorization)

    def select_groups(self, fit: GroupFit, max_added_neurons: int) -> Groups:
        """Return the groups of `fit`, and the new ones that lower its residual most."""
        assert fit.factorization is not None
        candidates, row_chunks = [], []
        for index, family in enumerate(self.families):
            groups, members = self._expand(family, self._find_peaks(fit, family))
            start = CHUNK_SIZE * len(row_chunks)
            candidates += [
                (index, theta, start + family.size * i + np.arange(family.size))
                for i, theta in enumerate(groups)
            ]
            chunks = iterate_chunks(CHUNK_SIZE, members)
            row_chunks += [
                self._stream.evaluate_rows(family.elements, chunk, self.tiles) for (chunk,) in chunks
            ]
        gram, correlations = fit.factorization.compute_normal_equations(row_chunks)
        norms = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1))
        gram, correlations = gram / np.outer(norms, norms), correlations / norms
        selected = list(fit.groups)
        squared_norm = len(self.tiles) * fit.residual_norm**2
        first_drop = 0.0
        while True:
            candidates = [candidate for candidate in candidates if len(candidate[2]) <= max_added_neurons]
            if not candidates:
                break
            row_indices = [rows for _, _, rows in candidates]
            bases = [_orthonormalize(gram[np.ix_(rows, rows)]) for rows in row_indices]
            coordinates = [basis @ correlations[rows] for basis, rows in zip(bases, row_indices, strict=True)]
            drops = np.array([np.sum(values**2) for values in coordinates])
            is_local = np.array([self.families[index].is_local for index, _, _ in candidates])
            drops[is_local & (drops < self.min_local_drop * squared_norm)] = 0
            best = int(drops.argmax())
            first_drop = first_drop or drops[best]
            if not drops[best] > self.min_relative_drop * first_drop:
                break
            index, theta, rows = candidates.pop(best)
            selected[index] = np.vstack([selected[index], theta])
            max_added_neurons -= len(rows)
            squared_norm -= drops[best]
            projections = bases[best] @ gram[rows]
            gram = gram - projections.T @ projections
            correlations = correlations - coordinates[best] @ projections
        return tuple(selected)

    def move(self, fit: GroupFit, max_steps: int, slow_ratio: float) -> GroupFit:
        """Take variable projection steps, until two in a row leave more than `slow_ratio` of the residual."""
        if not any(map(len, fit.groups)):
            return fit

        def take_step(fit: GroupFit, model: tuple[np.ndarray, np.ndarray], damping: float) -> GroupFit:
            gram, correlations = model
            damping_shift = len(self.tiles) * (damping * fit.residual_norm) ** 2
            rounding_shift = 100 * get_machine_epsilon() * gram.diagonal()
            shift = damping_shift + rounding_shift
            try:
                step = scipy.linalg.cho_solve(scipy.linalg.cho_factor(gram + np.diag(shift)), correlations)
            except (np.linalg.LinAlgError, ValueError):
                return fit
            steps = np.split(step, np.cumsum([rows.size for rows in fit.groups])[:-1])
            moved = [
                rows + family_step.reshape(rows.shape) * scales
                for rows, family_step, scales in zip(fit.groups, steps, self._scales, strict=True)
            ]
            return self.fit(tuple(moved), fit.residual_norm)

        return LevenbergMarquardt(max_steps, min_damping=self.min_damping).minimize(
            fit,
            self.initial_damping,
            objective=lambda fit: fit.residual_norm,
            linearize=self._linearize,
            take_step=take_step,
            is_small_decrease=lambda before, after: after > slow_ratio * before,
        )[0]

    def prune(self, fit: GroupFit, max_residual_norm: float) -> GroupFit:
        """Remove each group without which the residual stays below `max_residual_norm`."""
        for family_index, rows in enumerate(fit.groups):
            for index in reversed(range(len(rows))):
                groups = list(fit.groups)
                groups[family_index] = np.delete(groups[family_index], index, axis=0)
                trial = self.fit(tuple(groups), fit.residual_norm)
                fit = trial if trial.residual_norm <= max_residual_norm else fit
        return fit

    def find_groups(self, network: Network) -> Groups:
        """Return the groups that a warm start consists of, or none if it has any other neuron."""
        groups, parts = list(self.no_groups), split_by_family(network)
        for index, family in enumerate(self.families):
            rows = [part.parameters for part in parts if is_same_family(part.elements, family.elements)]
            members = np.vstack([groups[index], *rows])[len(self._constant) * (index == 0) :]
            for start in range(0, len(members) - family.size + 1, family.size):
                # A group is known by the one member that generates all the others.
                group = members[start : start + family.size]
                generated = self._expand(family, group)[1].reshape(len(group), *group.shape)
                is_generator = np.isclose(generated, group, rtol=1e-4, atol=1e-4).all(axis=(1, 2))
                groups[index] = np.vstack([groups[index], group[is_generator][:1]])
        pairs = zip(groups, self.families, strict=True)
        neuron_count = len(self._constant) + sum(len(rows) * family.size for rows, family in pairs)
        return tuple(groups) if neuron_count == len(network.coefficients) else self.no_groups

    def _expand(self, family: GroupFamily, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        count, size = groups.shape
        if not count:
            return groups, groups
        parts = [expand_groups(family, chunk) for (chunk,) in iterate_chunks(CHUNK_SIZE, groups)]
        groups, members = (
            np.concatenate(arrays, dtype=float).reshape(-1, size) for arrays in zip(*parts, strict=True)
        )
        return groups[:count], members[: count * family.size]

    def _find_peaks(self, fit: GroupFit, family: GroupFamily) -> np.ndarray:
        """Return distinct elements that are aligned with the residual, at a cost linear in the dimension."""
        stream, manifold, options = self._stream, family.elements.manifold, self.ascent
        dimension = self.estimator.context.problem.domain.dimension
        tiles = stream.draw_tiles(2 if dimension <= 6 else TILES_PER_BATCH)
        resolution = max(CHUNK_SIZE, len(tiles) * TILE_ROWS // 16)
        points = stream.draw_interior_points(options.pool_size)
        pool = manifold.sample_parameters(self._rng, points, resolution)
        residuals = stream.compute_residual(fit.networks, tiles)
        peaks, cosines = maximize_alignment(
            tiles, residuals, family.elements, pool, manifold.get_step_scales(resolution), options
        )
        evaluation_count = options.pool_size + 3 * options.step_count * options.start_count
        stream.flop_count += FLOPS_PER_ENTRY * evaluation_count * count_equations(tiles)
        is_repeated = np.tril(np.abs(cosines) > self.max_cosine, -1).any(axis=1)
        return np.asarray(peaks, float)[~is_repeated][: self.finalist_count if family.is_grouped else None]

    def _linearize(self, fit: GroupFit) -> tuple[np.ndarray, np.ndarray]:
        """Return the normal equations of a step in the groups' parameters, without the coefficients."""
        assert fit.factorization is not None
        row_chunks, is_real = [], []
        for family, groups, network, scales in zip(
            self.families, fit.groups, fit.networks, self._scales, strict=True
        ):
            if not len(groups):
                continue
            coefficients = np.reshape(network.coefficients[-len(groups) * family.size :], (len(groups), -1))
            chunk_size = max(1, CHUNK_SIZE // max(family.size, groups.shape[1] * (not family.is_grouped)))
            for chunk in iterate_chunks(chunk_size, groups, coefficients):
                self._stream.check_deadline()
                row_chunks.append(
                    [compute_group_jacobian(tile, family, *chunk, scales) for tile in self.tiles]
                )
                self._stream.flop_count += FLOPS_PER_ENTRY * CHUNK_SIZE * count_equations(self.tiles)
            padded_count = len(groups) + -len(groups) % chunk_size
            is_real.append(np.arange(padded_count * groups.shape[1]) < groups.size)
        gram, correlations = fit.factorization.compute_normal_equations(row_chunks)
        kept = np.concatenate(is_real)
        return gram[np.ix_(kept, kept)], correlations[kept]


def _orthonormalize(gram: np.ndarray) -> np.ndarray:
    """Return orthonormal combinations of rows of norm ≤ 1, as far as their Gram matrix resolves them."""
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    is_resolved = eigenvalues > 1e3 * get_machine_epsilon()
    return (eigenvectors[:, is_resolved] / np.sqrt(eigenvalues[is_resolved])).T
