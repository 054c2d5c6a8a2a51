"""Radau IIA steps of a semidiscrete system, whose equations are tested as in least squares."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.linalg
from numpy.polynomial import legendre

from fnm_jax.discretization.transient.semidiscrete import SemidiscreteSystem
from fnm_jax.runtime.compiled import get_machine_epsilon


class RadauTableau(NamedTuple):
    """The collocation method at the right Radau points. It is L-stable, and of order 2 · stages − 1.

    Attributes:
        nodes: 0 and the stages, as fractions of a step.
        weights: the quadrature weights of the stages.
        derivative: maps the differences of the stages from the start to the derivatives at the stages.
        to_legendre: maps the values at `nodes` to the coefficients of their Legendre series.
    """

    nodes: np.ndarray
    weights: np.ndarray
    derivative: np.ndarray
    to_legendre: np.ndarray

    def interpolate(self, values: np.ndarray, fractions: np.ndarray, degree: int | None = None) -> np.ndarray:
        """Evaluate the polynomial with `values` at `nodes`, or its truncation to `degree`, at `fractions`."""
        degree = len(self.nodes) - 1 if degree is None else degree
        return legendre.legvander(2 * fractions - 1, degree) @ self.to_legendre[: degree + 1] @ values


@functools.cache
def build_tableau(stage_count: int) -> RadauTableau:
    """Return the tableau with `stage_count` stages."""
    roots = np.sort(legendre.legroots([0] * (stage_count - 1) + [-1, 1]).real)
    points = np.concatenate([[-1], roots[:-1], [1]])
    to_legendre = np.linalg.inv(legendre.legvander(points, stage_count))
    derivative = 2 * legendre.legval(points[1:], legendre.legder(to_legendre)).T[:, 1:]
    return RadauTableau((points + 1) / 2, np.linalg.inv(derivative)[-1], derivative, to_legendre)


class NewtonTolerance(NamedTuple):
    """The iteration error in the L² norm may be `rtol` times the larger of `scale` and the state's norm."""

    rtol: float
    scale: float


class Step(NamedTuple):
    """One time step.

    Attributes:
        start, length: its interval.
        coordinates: those of u at the tableau's nodes, of shape (1 + stages, functions).
        rates: the state ∂ₜᵏu at the stages, of shape (stages, functions + k).
        end_states: the states of u, and for k = 2 of ∂ₜu, at its end.
    """

    start: float
    length: float
    coordinates: np.ndarray
    rates: np.ndarray
    end_states: np.ndarray


@dataclasses.dataclass
class RadauStepper:
    """Solves the stage equations by the simplified Newton method.

    There are more equations than basis functions. All stages are tested with (J + σ · mass) times the basis,
    where J is the Jacobian. So a step is a function of the least-squares inverse of that operator, whose
    spurious modes have rates beyond σ. With σ above the poles of the method, it damps them.

    Attributes:
        system: the equations.
        penalty: the regularization of the basis, which is added to the tested equations.
        base_shift: the shift that the weights of `system` are balanced for.
        shift: σ. It is the same for all steps, so that sums of their residuals are orthogonal to the test space.
        initial_coordinates: approximate the initial value. They only start Newton's method and the dense output.
        stage_count: an odd number.
        max_newton_steps: the iteration fails after so many steps, or at a contraction above `max_contraction`.
        stale_contraction: above this contraction, the next step gets a new Jacobian.
    """

    system: SemidiscreteSystem
    penalty: np.ndarray
    base_shift: float
    shift: float
    initial_coordinates: np.ndarray
    stage_count: int = 5
    max_newton_steps: int = 12
    max_contraction: float = 0.7
    stale_contraction: float = 0.05

    def __post_init__(self) -> None:
        system = self.system
        self.tableau, self._order = build_tableau(self.stage_count), system.evolution.order
        poles, self._eigenvectors = np.linalg.eig(self.tableau.derivative)
        self._poles = poles**self._order
        self._size = len(self.penalty)
        self._inertia = system.values[: self._size] * system.mass_weights
        self._inertia_gram = self._inertia @ self._inertia.T
        self._response_time = np.linalg.norm(system.mass_weights) / math.sqrt(system.norm.weights.sum())
        self._is_constant = system.is_linear and system.evolution.is_autonomous
        self._is_stale = True

    def build_initial_step(self) -> Step:
        """Return a step of length zero that ends at the initial values."""
        coordinates = np.tile(self.initial_coordinates, (1 + self.stage_count, 1))
        states = np.eye(self._order, self._size + self._order, self._size)
        return Step(
            self.system.evolution.times[0],
            0.0,
            coordinates,
            np.zeros((self.stage_count, states.shape[1])),
            states,
        )

    def take_step(
        self, previous: Step, start: float, length: float, guess: np.ndarray, tolerance: NewtonTolerance
    ) -> Step | None:
        """Return the step after `previous`, or None if Newton's method fails.

        Args:
            previous: the step that ends at `start`.
            start, length: the interval.
            guess: the coordinates at the stages.
            tolerance: that of the iteration.
        """
        is_fresh = self._is_stale
        while True:
            if self._is_stale:
                middle = self.stage_count // 2
                self._linearize(start + length * self.tableau.nodes[1 + middle], guess[middle])
            with np.errstate(all="ignore"):
                step = self._iterate(previous, start, length, guess, tolerance)
            if step is not None or is_fresh or self._is_constant:
                return step
            is_fresh = self._is_stale = True

    def _iterate(
        self, previous: Step, start: float, length: float, stages: np.ndarray, tolerance: NewtonTolerance
    ) -> Step | None:
        # Steps whose lengths differ only by rounding share a factorization.
        solve_stages = self._get_stage_solver(float(f"{length:.13g}"))
        times = start + length * self.tableau.nodes[1:]
        norm, last_change = self.system.norm, math.nan
        for _ in range(self.max_newton_steps):
            rates = self._build_step(previous, start, length, stages).rates
            update = solve_stages(self.system.compute_residuals(times, stages, rates), stages)
            stages = stages - update
            if self._is_constant:
                return (
                    self._build_step(previous, start, length, stages) if np.isfinite(stages).all() else None
                )
            values = self.system.evaluate(np.vstack([update, stages[-1]]))
            change = norm.compute_norms(values[:-1]).max()
            noise = 1e3 * get_machine_epsilon() * norm.compute_norms(values[-1])
            contraction, last_change = change / last_change, change
            remaining_error = change * (1 if math.isnan(contraction) else min(1, 3 * contraction))
            self._is_stale |= contraction > self.stale_contraction and change > noise
            if remaining_error <= max(
                tolerance.rtol * max(tolerance.scale, norm.compute_centered_norms(values[-1])), noise
            ):
                return self._build_step(previous, start, length, stages)
            if contraction > self.max_contraction or not math.isfinite(change):
                break
        self._is_stale = True
        return None

    def _build_step(self, previous: Step, start: float, length: float, stages: np.ndarray) -> Step:
        rates, end_states = np.pad(stages, [(0, 0), (0, self._order)]), []
        for start_state in previous.end_states:
            end_states.append(rates[-1])
            rates = self.tableau.derivative @ (rates - start_state) / length
        return Step(start, length, np.vstack([previous.coordinates[-1], stages]), rates, np.array(end_states))

    def _linearize(self, t: float, coordinates: np.ndarray) -> None:
        jacobian = self.system.compute_jacobian(t, coordinates)
        self._interior, self._boundary = map(
            np.ascontiguousarray, np.hsplit(jacobian, [self._inertia.shape[1]])
        )
        self._interior_gram = self._interior @ self._interior.T
        self._boundary_gram = self._boundary @ self._boundary.T + self.penalty
        self._cross_gram = self._interior @ self._inertia.T
        self._get_stage_solver = functools.lru_cache(3)(self._build_stage_solver)
        self._is_stale = False

    def _build_stage_solver(self, length: float) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
        """Return the function that maps the stages' residuals and coordinates to their Newton update."""
        shift = self.shift
        # A larger shift makes the interior equations larger, and the boundary equations must keep up.
        boundary_weight = (1 + (shift - self.base_shift) * self._response_time) ** 2
        stiffness = self._interior_gram + shift * self._cross_gram.T + boundary_weight * self._boundary_gram
        inertia = self._cross_gram + shift * self._inertia_gram
        # Of a conjugate pair of poles one suffices, if its contribution is doubled.
        indices = np.flatnonzero(self._poles.imag >= 0)
        poles = [pole if pole.imag else pole.real for pole in self._poles[indices] / length**self._order]
        factors = [scipy.linalg.lu_factor(stiffness + pole * inertia, check_finite=False) for pole in poles]
        to_modes = np.linalg.inv(self._eigenvectors)[indices]
        from_modes = self._eigenvectors[:, indices] * np.where(np.imag(poles), 2, 1)
        interior_rows, boundary_rows, inertia_rows = self._interior, self._boundary, self._inertia

        def solve_stages(residuals: np.ndarray, stages: np.ndarray) -> np.ndarray:
            interior, boundary = np.hsplit(residuals, [inertia_rows.shape[1]])
            tested = interior @ interior_rows.T + shift * interior @ inertia_rows.T
            tested += boundary_weight * (boundary @ boundary_rows.T + stages @ self.penalty)
            modes = [
                scipy.linalg.lu_solve(factor, side if np.imag(pole) else side.real, check_finite=False)
                for factor, side, pole in zip(factors, to_modes @ tested, poles, strict=True)
            ]
            return (from_modes @ np.array(modes)).real

        return solve_stages
