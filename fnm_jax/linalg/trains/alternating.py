"""Alternating sweeps for a linear system in tensor train form, with greedy enrichment from the residual.

A sweep solves the Galerkin system of one core at a time. It then adds to that core the directions that
correlate best with the preconditioned residual of the whole system, so that the ranks grow where needed.
This is the alternating minimal energy method of Dolgov and Savostyanov (2014).
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse.linalg

from fnm_jax.linalg.trains import algebra
from fnm_jax.linalg.trains.algebra import Train

# GMRES reduces the preconditioned residual of one core by this factor, in at most this many iterations.
LOCAL_RTOL = 1e-2
MAX_LOCAL_ITERATIONS = 60
# In a dual norm, a mode is skipped where the exponential of minus this value bounds its weight.
MAX_DAMPING_EXPONENT = 10.0
MAX_LISTED_EIGENVALUES = 4096
# The enrichment takes a random sketch of a residual of higher rank.
MAX_RESIDUAL_RANK = 128


class KroneckerSum(NamedTuple):
    """A diagonal operator that is a sum over the axes. It preconditions, and defines dual norms.

    Attributes:
        diagonals: the nonnegative entries of each axis, in ascending order.
        min_eigenvalue: positive. It replaces any smaller sum of entries.
    """

    diagonals: Sequence[np.ndarray]
    min_eigenvalue: float

    def compute_dual_norms(self, train: Train) -> tuple[float, float]:
        """Return (rᵀ D⁻¹ r)^½ and ‖D⁻¹ r‖ for the train r, to about 1%.

        D⁻¹ and D⁻² are the integrals of exp(−tD) and t exp(−tD), and each exponential has rank 1.
        """
        train = algebra.orthogonalize(train)
        step = 1.25
        max_eigenvalue = max(self.min_eigenvalue, sum(diagonal.max() for diagonal in self.diagonals))
        # The times are `step` apart in log t, and start where the lowest mode is exp(−8).
        times = np.exp(np.arange(math.log(8 / self.min_eigenvalue), -math.log(max_eigenvalue) - 3, -step))
        weights = np.zeros(len(times))
        for index, time in enumerate(times):
            gram = np.eye(1)
            for core, diagonal in zip(train, self.diagonals, strict=True):
                # Other modes are damped too much to matter beside their weight at smaller times.
                size = np.searchsorted(diagonal, diagonal[0] + MAX_DAMPING_EXPONENT / time) + 1
                damped = core[:, :size] * np.exp(-time / 2 * diagonal[:size])[None, :, None]
                rows = damped.reshape(-1, core.shape[2])
                gram = rows.T @ algebra.multiply_left(gram, damped).reshape(rows.shape)
            weights[index] = step * time * abs(gram.item())
        # The terms beyond the smallest time form a geometric series.
        return math.sqrt(weights.sum() + weights[-1] / math.expm1(step)), math.sqrt(weights @ times)

    def find_spectral_distance(self, value: float) -> float:
        """Return the distance from `value` to the nearest of the lowest eigenvalues."""
        return float(abs(self.list_lowest_modes(MAX_LISTED_EIGENVALUES)[0] - value).min())

    def list_lowest_modes(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the `count` lowest eigenvalues, and each one's entry on every axis, of shape (count, d)."""
        sums, indices = np.zeros(1), np.zeros((1, 0), int)
        for diagonal in self.diagonals:
            candidates = np.add.outer(sums, diagonal)
            rows, columns = np.divmod(candidates.argsort(axis=None)[:count], len(diagonal))
            sums, indices = candidates[rows, columns], np.column_stack([indices[rows], columns])
        return sums, indices


class TrainSystem(NamedTuple):
    """The equation Σ operators · x = Σ loads."""

    operators: Sequence[Train]
    loads: Sequence[Train]
    preconditioner: KroneckerSum

    def compute_residual(self, train: Train) -> Train:
        """Return the exact residual. If its ranks exceed the mode counts, its end cores are identities."""
        negated = algebra.scale_train(train, -1)
        rank = sum(len(item[-1]) * len(train[-1]) for item in self.operators)
        if len(train) < 3 or rank <= max(train[0].shape[1], train[-1].shape[1]):
            products = (algebra.apply_operator(item, negated) for item in self.operators)
            return algebra.add_trains(*products, *self.loads)
        reversed_system, reversed_train = self.reverse(), algebra.reverse_train(negated)
        ones = np.ones((1, len(self.operators) + len(self.loads)))
        (first,) = self.extend_terms(ones, 0, negated[0])
        (last,) = reversed_system.extend_terms(ones, 0, reversed_train[0])
        cores = [self.extend_terms(first, 1, negated[1])]
        for axis in range(2, len(train) - 2):
            products = [algebra.multiply_cores(item[axis], negated[axis]) for item in self.operators]
            cores.append(algebra.join_cores(products + [load[axis] for load in self.loads]))
        if len(train) == 3:
            cores = [algebra.multiply_right(cores[0], last.T)]
        else:
            cores += algebra.reverse_train([reversed_system.extend_terms(last, 1, reversed_train[1])])
        return [np.eye(len(first))[None], *cores, np.eye(len(last))[..., None]]

    def extend_terms(self, factor: np.ndarray, axis: int, core: np.ndarray) -> np.ndarray:
        """Multiply `factor` by the core of `axis` of each operator's product and of each load.

        Args:
            factor: shape (rows, the left rank indices of all those terms).
            core: that of the train which the operators are applied to.

        Returns:
            Shape (rows, modes, the right rank indices of all terms).
        """
        sizes = [len(item[axis]) * len(core) for item in self.operators]
        blocks = np.hsplit(factor, np.cumsum(sizes + [len(load[axis]) for load in self.loads])[:-1])
        operators = [block.reshape(len(factor), -1, len(core)) for block in blocks[: len(sizes)]]
        projection = Projection(operators, blocks[len(sizes) :], np.zeros((1, 1)))
        parts = projection.apply_operators(self, axis, core) + projection.apply_loads(self, axis)
        return np.concatenate(parts, axis=2)

    def reverse(self) -> "TrainSystem":
        return TrainSystem(
            [*map(algebra.reverse_train, self.operators)],
            [*map(algebra.reverse_train, self.loads)],
            self.preconditioner._replace(diagonals=self.preconditioner.diagonals[::-1]),
        )


class Projection(NamedTuple):
    """A system, projected on the orthonormal functions of all axes on one side of a core.

    Attributes:
        operators: each of shape (test rank, operator rank, trial rank).
        loads: each of shape (rank, load rank).
        preconditioner: shape (rank, rank).
    """

    operators: list[np.ndarray]
    loads: list[np.ndarray]
    preconditioner: np.ndarray

    @staticmethod
    def from_system(system: TrainSystem) -> "Projection":
        """Return the projection on no axis."""
        operators, loads = [np.ones((1, 1, 1))] * len(system.operators), [np.ones((1, 1))] * len(system.loads)
        return Projection(operators, loads, np.zeros((1, 1)))

    def apply_operators(self, system: TrainSystem, axis: int, core: np.ndarray) -> list[np.ndarray]:
        """Return each operator times `core`, of shape (test rank, modes, operator rank · trial rank)."""
        products = []
        for projected, operator in zip(self.operators, system.operators, strict=True):
            product = np.tensordot(np.tensordot(projected, core, 1), operator[axis], ((1, 2), (0, 2)))
            products.append(product.transpose(0, 2, 3, 1).reshape(len(projected), core.shape[1], -1))
        return products

    def apply_loads(self, system: TrainSystem, axis: int) -> list[np.ndarray]:
        """Return each load, of shape (test rank, modes, load rank)."""
        pairs = zip(self.loads, system.loads, strict=True)
        return [algebra.multiply_left(projected, load[axis]) for projected, load in pairs]

    def extend(self, system: TrainSystem, axis: int, core: np.ndarray) -> "Projection":
        """Include `axis`, whose `core` has orthonormal columns."""
        rank = core.shape[2]
        project = lambda product: core.reshape(-1, rank).T @ product.reshape(-1, product.shape[2])
        diagonal = system.preconditioner.diagonals[axis][None, :, None]
        return Projection(
            [
                project(product).reshape(rank, -1, rank)
                for product in self.apply_operators(system, axis, core)
            ],
            [*map(project, self.apply_loads(system, axis))],
            project(algebra.multiply_left(self.preconditioner, core) + diagonal * core),
        )


class LocalSystem:
    """The Galerkin system for the core of `axis`, between the projections `left` and `right`."""

    def __init__(self, system: TrainSystem, axis: int, left: Projection, right: Projection) -> None:
        self._system, self._axis, self._left, self._right = system, axis, left, right
        left_values, self._left_vectors = np.linalg.eigh(left.preconditioner)
        right_values, self._right_vectors = np.linalg.eigh(right.preconditioner)
        diagonal = system.preconditioner.diagonals[axis]
        sums = left_values[:, None, None] + diagonal[None, :, None] + right_values[None, None]
        self._eigenvalues = np.maximum(sums, system.preconditioner.min_eigenvalue)
        pairs = zip(left.apply_loads(system, axis), right.loads, strict=True)
        self.loads = [algebra.multiply_right(load, projected.T) for load, projected in pairs]

    def apply_operators(self, core: np.ndarray) -> list[np.ndarray]:
        products = self._left.apply_operators(self._system, self._axis, core)
        pairs = zip(products, self._right.operators, strict=True)
        return [algebra.multiply_right(product, right.reshape(len(right), -1).T) for product, right in pairs]

    def precondition(self, core: np.ndarray) -> np.ndarray:
        """Apply the exact inverse of the projected Kronecker sum."""
        rotated = algebra.multiply_left(self._left_vectors.T, core)
        scaled = algebra.multiply_right(rotated, self._right_vectors) / self._eigenvalues
        return algebra.multiply_right(
            algebra.multiply_left(self._left_vectors, scaled), self._right_vectors.T
        )

    def precondition_columns(self, columns: np.ndarray) -> np.ndarray:
        """Precondition a core whose right index has no basis, as if it had the lowest eigenvalue there."""
        scaled = algebra.multiply_left(self._left_vectors.T, columns) / self._eigenvalues[:, :, :1]
        return algebra.multiply_left(self._left_vectors, scaled)


# Takes a local system, initial cores of shape (members, left rank, modes, right rank) and an absolute
# tolerance. Returns the new cores, and for each the factors of the operators and the loads in its residual.
LocalSolver = Callable[[LocalSystem, np.ndarray, float], tuple[np.ndarray, np.ndarray]]


def solve_local_system(local: LocalSystem, cores: np.ndarray, atol: float) -> tuple[np.ndarray, np.ndarray]:
    """Improve one core by GMRES. The preconditioned residual that it minimizes approximates the L² error."""
    (core,) = cores
    products = local.apply_operators(core)
    correction = local.precondition(np.sum(local.loads, axis=0) - np.sum(products, axis=0))

    def apply(vector: np.ndarray) -> np.ndarray:
        return local.precondition(np.sum(local.apply_operators(vector.reshape(core.shape)), axis=0)).ravel()

    operator = scipy.sparse.linalg.LinearOperator(shape=(core.size, core.size), matvec=apply, dtype=float)  # ty: ignore[unknown-argument]
    step, _ = scipy.sparse.linalg.gmres(
        operator, correction.ravel(), rtol=LOCAL_RTOL, atol=atol, restart=MAX_LOCAL_ITERATIONS, maxiter=1
    )
    return cores + step.reshape(cores.shape), np.array([[-1.0] * len(products) + [1.0] * len(local.loads)])


class SweepOptions(NamedTuple):
    """The settings of one sweep.

    Attributes:
        threshold: the norm that truncation may remove from each core.
        enrichment_rank: the largest number of directions that are added to each core.
        max_rank: the limit on the ranks before enrichment.
        check_deadline: is called before each core.
    """

    threshold: float
    enrichment_rank: int
    max_rank: int
    check_deadline: Callable[[], None]
    solve_local: LocalSolver = solve_local_system


def sweep_both_ways(system: TrainSystem, train: Train, options: SweepOptions) -> Train:
    """Return `train` after a forward and a backward sweep, and a truncation.

    The left rank index of the first core may enumerate several members, which share all other cores.
    """
    reversed_system = system.reverse()
    train = _sweep(system, reversed_system, train, options)
    train = algebra.reverse_train(_sweep(reversed_system, system, algebra.reverse_train(train), options))
    return algebra.truncate(train, atol=options.threshold * math.sqrt(len(train)), max_rank=options.max_rank)


def _sweep(system: TrainSystem, reversed_system: TrainSystem, train: Train, options: SweepOptions) -> Train:
    train = algebra.orthogonalize(train)
    rights, residual_factors = _project_suffixes(reversed_system, algebra.reverse_train(train))
    left = Projection.from_system(system)
    centers = train[0][:, None]
    for axis in range(len(train)):
        options.check_deadline()
        local = LocalSystem(system, axis, left, rights.pop())
        centers, factors = options.solve_local(local, centers, options.threshold / 10)
        train[axis] = np.concatenate(list(centers), axis=2)
        if axis == len(train) - 1:
            break
        basis, remainder = algebra.split_core(train[axis], options.threshold, options.max_rank)
        remainders, residuals = np.hsplit(remainder, len(centers)), []
        loads, residual_factor = left.apply_loads(system, axis), residual_factors.pop()
        for member, member_factors in zip(remainders, factors, strict=True):
            products = left.apply_operators(system, axis, algebra.multiply_right(basis, member))
            parts = zip(member_factors, products + loads, strict=True)
            residual = np.concatenate([factor * part for factor, part in parts], axis=2)
            residuals.append(algebra.multiply_right(residual, residual_factor))
        train[axis] = _enrich(basis, np.concatenate(residuals, axis=2), local, options)
        overlap = np.tensordot(train[axis], basis, ((0, 1), (0, 1)))
        centers = np.array(
            [algebra.multiply_left(overlap @ member, train[axis + 1]) for member in remainders]
        )
        left = left.extend(system, axis, train[axis])
    return train


def _project_suffixes(system: TrainSystem, train: Train) -> tuple[list[Projection], list[np.ndarray]]:
    """Project a reversed system on each number of leading axes of a reversed, orthogonalized `train`.

    Returns:
        The projections, from that on no axis; and for one axis or more, a matrix that turns the stacked rank
        indices of the residual's terms into orthonormal ones, or into a sketch of those.
    """
    projections, residual_factors = [Projection.from_system(system)], []
    factor, rng = np.ones((1, len(system.operators) + len(system.loads))), np.random.default_rng(0)
    for axis, core in enumerate(train[:-1]):
        projections.append(projections[-1].extend(system, axis, core))
        stacked = system.extend_terms(factor, axis, core)
        stacked = stacked.reshape(-1, stacked.shape[2])
        if min(stacked.shape) > MAX_RESIDUAL_RANK:
            factor = rng.standard_normal((MAX_RESIDUAL_RANK, len(stacked))) / MAX_RESIDUAL_RANK**0.5 @ stacked
        else:
            factor = np.linalg.qr(stacked, mode="r")
        residual_factors.append(factor.T)
    return projections, residual_factors


def _enrich(basis: np.ndarray, residual: np.ndarray, local: LocalSystem, options: SweepOptions) -> np.ndarray:
    """Append the dominant directions of the preconditioned `residual` to the orthonormal core `basis`."""
    columns = basis.reshape(-1, basis.shape[2])

    def remove_span(core: np.ndarray) -> np.ndarray:
        matrix = core.reshape(len(columns), -1)
        return (matrix - columns @ (columns.T @ matrix)).reshape(core.shape)

    correction = remove_span(local.precondition_columns(remove_span(residual))).reshape(len(columns), -1)
    # Only the leading singular vectors are needed, so the Gram matrix is accurate enough.
    is_tall = len(correction) > correction.shape[1]
    _, vectors = np.linalg.eigh(correction.T @ correction if is_tall else correction @ correction.T)
    leading = vectors[:, : -options.enrichment_rank - 1 : -1]
    enriched, _ = np.linalg.qr(np.hstack([columns, correction @ leading if is_tall else leading]))
    return enriched.reshape(*basis.shape[:2], -1)
