"""The solution of M x′ + A x = b in time, for tensor trains and constant M, A and b."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.linalg

from fnm_jax.discretization.separable.assembly import MAX_SUM_RANK
from fnm_jax.linalg.trains import algebra
from fnm_jax.linalg.trains.algebra import Train
from fnm_jax.linalg.trains.alternating import KroneckerSum, SweepOptions, TrainSystem, sweep_both_ways
from fnm_jax.linalg.trains.exponentials import ExponentialSum

# Maps the time since the start to x.
Propagator = Callable[[float], Train]


class Evolution(NamedTuple):
    """The equation M x′ + A x = b with M x(0) = `initial_load`.

    Attributes:
        system: has A and b.
        mean_mass: the mean of the mass coefficient.
        durations: the increasing times since the start at which x must be accurate.
        rtol: the relative tolerance of each truncation.
    """

    system: TrainSystem
    mass: Train
    mean_mass: float
    initial_load: Train
    durations: np.ndarray
    rtol: float


def list_exponential_sums(evolution: Evolution, duration: float) -> list[ExponentialSum]:
    """Return the parts of x after `duration`, for a constant mass and an A that equals its preconditioner."""
    diagonals, mass = evolution.system.preconditioner.diagonals, evolution.mean_mass
    sums = [
        ExponentialSum(evolution.initial_load, diagonals, np.array([duration / mass]), np.array([1 / mass]))
    ]
    loads = filter(algebra.compute_norm, evolution.system.loads)
    return sums + [
        ExponentialSum.from_integral(load, diagonals, duration / mass, evolution.rtol) for load in loads
    ]


@dataclasses.dataclass(frozen=True)
class KrylovPropagatorBuilder:
    """Projects the equation on rational Krylov spaces of the initial value and of the load.

    Attributes:
        pole_factor: the pole for a duration t is this value divided by t.
        pole_ratio: one pole serves durations within this ratio.
        max_size: the limit on the basis.
        max_sweeps: the limit on the sweeps for one basis vector.
    """

    pole_factor: float = 6.0
    pole_ratio: float = 10.0
    max_size: int = 64
    max_sweeps: int = 6

    def build(
        self, evolution: Evolution, min_shift: float, build_options: Callable[[int, float], SweepOptions]
    ) -> Propagator:
        """Grow the basis until the solution at the durations changes by less than `evolution.rtol`.

        Args:
            evolution: the equation.
            min_shift: A + `min_shift` · M is positive semidefinite.
            build_options: returns the settings of a sweep, from the rank and the tolerance of truncation.
        """
        durations = evolution.durations
        pole_count = 1 + int(math.log(durations[-1] / durations[0], self.pole_ratio))
        edges = np.geomspace(durations[0], durations[-1], pole_count + 1)
        shifts = min_shift + self.pole_factor / np.sqrt(edges[1:] * edges[:-1])
        reduced = _ReducedEvolution(evolution)
        loads = [
            load for load in (evolution.initial_load, *evolution.system.loads) if algebra.compute_norm(load)
        ]
        states, changes = np.zeros((len(durations), 0)), [1.0]
        while loads and len(reduced.basis) < self.max_size and max(changes[-2:]) > evolution.rtol:
            for shift in shifts:
                # Later vectors have smaller coefficients, and so need fewer digits.
                rtol = min(evolution.rtol / max(changes[-2:]), 1e-2)
                vectors = (
                    reduced.append(self._solve(evolution, shift, load, rtol, build_options), rtol)
                    for load in loads
                )
                loads = [
                    algebra.apply_operator(evolution.mass, vector) for vector in vectors if vector is not None
                ]
            previous, states = states, np.array([reduced.solve(duration) for duration in durations])
            differences = states - np.pad(previous, [(0, 0), (0, states.shape[1] - previous.shape[1])])
            norms = np.linalg.norm(states, axis=1) + np.finfo(float).tiny
            changes.append(min(1.0, float((np.linalg.norm(differences, axis=1) / norms).max())))
        zero = algebra.scale_train(evolution.initial_load, 0)
        return lambda duration: (
            reduced.combine(reduced.solve(duration), [], evolution.rtol / 4) if reduced.basis else zero
        )

    def _solve(
        self,
        evolution: Evolution,
        shift: float,
        load: Train,
        rtol: float,
        build_options: Callable[[int, float], SweepOptions],
    ) -> Train:
        """Return (A + `shift` · M)⁻¹ `load` to about `rtol`."""
        (first, *others), min_eigenvalue = evolution.system.preconditioner
        offset = shift * evolution.mean_mass
        operators = [*evolution.system.operators, algebra.scale_train(evolution.mass, shift)]
        system = TrainSystem(
            operators, [load], KroneckerSum([first + offset, *others], min_eigenvalue + offset)
        )
        atol = rtol * system.preconditioner.compute_dual_norms(load)[1]
        train = algebra.scale_train(algebra.truncate(load, rtol=rtol / 2), 1 / (min_eigenvalue + offset))
        for _ in range(self.max_sweeps):
            train = sweep_both_ways(system, train, build_options(algebra.get_max_rank(train), atol / 4))
            if system.preconditioner.compute_dual_norms(system.compute_residual(train))[1] <= atol:
                break
        return train


class _ReducedEvolution:
    """The Galerkin projection of an `Evolution` on a growing basis that is nearly orthonormal in the mass."""

    def __init__(self, evolution: Evolution) -> None:
        self._evolution = evolution
        self.basis: list[Train] = []
        self._matrices = np.zeros((2, 0, 0))  # M and A
        self._loads = np.zeros((2, 0))  # the initial load and b

    def combine(self, coefficients: np.ndarray, others: list[Train], rtol: float) -> Train:
        parts = [*others, *map(algebra.scale_train, self.basis, coefficients)]
        return algebra.sum_trains(parts, rtol, MAX_SUM_RANK)[0]

    def append(self, vector: Train, rtol: float) -> Train | None:
        """Orthonormalize `vector`, append it and return it. Return None if it adds nothing to the span."""
        evolution, norm = self._evolution, algebra.compute_norm(vector)
        if self.basis:
            weighted = algebra.apply_operator(evolution.mass, vector)
            overlaps = [algebra.compute_inner_product(other, weighted) for other in self.basis]
            vector = self.combine(-np.linalg.solve(self._matrices[0], overlaps), [vector], rtol / 4)
        remaining_norm = algebra.compute_norm(vector)
        if not remaining_norm > 2 * rtol * norm:
            return None
        vector = algebra.truncate(algebra.scale_train(vector, 1 / remaining_norm), rtol=rtol / 4)
        self.basis.append(vector)
        self._matrices = np.pad(self._matrices, [(0, 0), (0, 1), (0, 1)])
        for matrix, operators in zip(
            self._matrices, ([evolution.mass], evolution.system.operators), strict=True
        ):
            for operator in operators:
                column = algebra.apply_operator(operator, vector)
                row = algebra.apply_operator([core.swapaxes(1, 2) for core in operator], vector)
                matrix[:, -1] += [algebra.compute_inner_product(other, column) for other in self.basis]
                matrix[-1, :-1] += [algebra.compute_inner_product(other, row) for other in self.basis[:-1]]
        loads = evolution.initial_load, *evolution.system.loads
        self._loads = np.hstack(
            [self._loads, [[algebra.compute_inner_product(vector, load)] for load in loads]]
        )
        return vector

    def solve(self, duration: float) -> np.ndarray:
        """Return the coefficients of the basis after `duration`."""
        mass, stiffness = self._matrices
        initial, load = np.linalg.solve(mass, self._loads.T).T
        scale = duration * np.linalg.norm(load) or 1.0
        generator = np.column_stack([-np.linalg.solve(mass, stiffness), load / scale])
        return (
            scipy.linalg.expm(duration * np.pad(generator, [(0, 1), (0, 0)])) @ np.append(initial, scale)
        )[:-1]
