"""The Galerkin solution on a span, by Newton's method with GMRES in nearly orthonormal coordinates.

It solves the forms that are not quadratic energies. The step length minimizes the energy. With nonconvex
terms there is no energy to minimize, and the step length must reduce the residual.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fnm_jax.enrichment.basis import Basis
from fnm_jax.enrichment.projection import GalerkinIterate, Projection, Span, build_span, minimize_along_line
from fnm_jax.forms.control_variate import compute_corrected_load
from fnm_jax.forms.form import Form, compute_residual
from fnm_jax.forms.polynomials import Polynomials
from fnm_jax.linalg.newton import Newton
from fnm_jax.networks.network import Functional, Network
from fnm_jax.runtime.arrays import Array
from fnm_jax.runtime.compiled import get_machine_epsilon, jit_with_full_precision, put_on_device, sum_tiles


def solve_on_span(
    form: Form,
    network: Network,
    basis: Basis,
    size: int,
    energy_rtol: float,
    polynomials: Polynomials | None,
    check_deadline: Callable[[], None],
) -> Projection:
    """Solve the Galerkin equations for the coefficients of the first `size` neurons.

    Args:
        form: the nonlinear or nonconvex form.
        network: the initial iterate, padded to the capacity of `basis`.
        basis: the preconditioner.
        size: the number of neurons.
        energy_rtol: the factor by which the last Newton step should reduce the squared residual.
        polynomials: if given, a control variate in them is first fitted to `network` and added to the load.
        check_deadline: called before each product with the Jacobian.
    """
    span = _build_span(network, basis, np.asarray(size))
    preconditioner = np.eye(len(span.expansion))
    if form.nonconvex_terms is not None:
        interior_points = form.points[:, : form.interior_count]
        matrix = _assemble_nonconvex_matrix(
            span, interior_points, form.nonconvex_terms.compute_metric_difference()
        )
        preconditioner = np.linalg.inv(preconditioner + np.asarray(matrix))
    form = put_on_device(form)
    jets = np.asarray(_evaluate_jets(network, form.points, form.order))
    if polynomials is not None:
        form = dataclasses.replace(form, load=_compute_corrected_load(form, jets, polynomials))
    span = span._replace(expansion=np.asarray(span.expansion, float))
    solver = _NewtonKrylovSolver(form, span, preconditioner, energy_rtol, check_deadline)
    return solver.solve(np.asarray(network.coefficients), jets)


class _NewtonPoint(NamedTuple):
    """An iterate, with the decrease in energy of the step that led to it and of all steps so far.

    With nonconvex terms, half the decrease in the squared residual stands for the decrease in energy.
    """

    iterate: GalerkinIterate
    squared_residual: float
    last_decrease: float = 0.0
    total_decrease: float = 0.0


class _NewtonStep(NamedTuple):
    """A full step, and its decrease in a convex energy as computed from the slope."""

    coefficients: np.ndarray
    jets: np.ndarray
    energy_decrease: float | None


@dataclasses.dataclass(frozen=True)
class _NewtonKrylovSolver:
    """The Galerkin equations on one span. The first five attributes are as in `solve_on_span`.

    Attributes:
        newton: the limits of the iteration.
        max_convex_krylov_steps: the largest number of GMRES steps for a convex energy.
        jacobian_shift: this multiple of the identity is added to a nonlinear form's Jacobian, which may
            vanish, as that of u⁴ does at zero.
        max_rounding_growth: a squared residual at the rounding level may grow by this multiple of itself.
    """

    form: Form
    span: Span
    preconditioner: np.ndarray
    energy_rtol: float
    check_deadline: Callable[[], None]
    newton: Newton = Newton(max_steps=40, max_backtracking_steps=23, backtracking_factor=0.25)
    max_convex_krylov_steps: int = 40
    jacobian_shift: float = 1e-6
    max_rounding_growth: float = 4.0

    def solve(self, coefficients: np.ndarray, jets: np.ndarray) -> Projection:
        """Iterate until one step reduces the squared residual by about `energy_rtol`, or gains nothing."""
        iterate = self._build_iterate(coefficients, jets)
        point = _NewtonPoint(iterate, self._compute_squared_residual(iterate))
        min_decrease = get_machine_epsilon() ** 1.5 * abs(float(_compute_energy(self.form, iterate.jets)))

        def is_improvement(_: _NewtonPoint, trial: _NewtonPoint) -> bool:
            return trial.last_decrease > max(min_decrease, self.energy_rtol**2 * trial.total_decrease)

        def is_converged(current: _NewtonPoint, trial: _NewtonPoint) -> bool:
            if trial.squared_residual <= 4 * self.energy_rtol * current.squared_residual:
                return True
            # A linear form's full step is correct even where rounding error increases the residual.
            max_increase = self.form.linear * self.max_rounding_growth * current.squared_residual
            is_accepted = self.form.nonconvex_terms is None or trial.last_decrease > -max_increase
            return is_accepted and not is_improvement(current, trial)

        if point.squared_residual > 0:
            point, _ = self.newton.solve(
                point,
                compute_step=self._compute_step,
                apply_step=self._apply_step,
                is_improvement=is_improvement,
                is_converged=is_converged,
            )
        energy = _compute_energy(self.form, point.iterate.jets)
        return Projection(point.iterate, self.form.load, energy, np.asarray(point.total_decrease))

    def _compute_step(self, point: _NewtonPoint) -> _NewtonStep:
        """Return the Newton step, which for a convex energy is scaled to the minimizer along it."""
        direction = self._solve_linearized(point.iterate)
        residual = self._compute_residual_coordinates(point.iterate)
        is_convex = self.form.nonconvex_terms is None
        if is_convex and not direction @ residual > 0:
            direction = residual
        coefficient_step = direction @ self.span.expansion
        jet_step = self._evaluate_jets(coefficient_step)
        if not is_convex:
            return _NewtonStep(coefficient_step, jet_step, None)
        length = float(_compute_step_length(self.form, point.iterate.jets, jet_step))
        return _NewtonStep(
            length * coefficient_step, length * jet_step, length * float(direction @ residual) / 2
        )

    def _apply_step(self, point: _NewtonPoint, step: _NewtonStep, length: float) -> _NewtonPoint:
        coefficients = point.iterate.coefficients + float(length) * step.coefficients
        iterate = self._build_iterate(coefficients, point.iterate.jets + float(length) * step.jets)
        squared_residual = self._compute_squared_residual(iterate)
        decrease = step.energy_decrease
        if decrease is None:
            decrease = (point.squared_residual - squared_residual) / 2
        return _NewtonPoint(iterate, squared_residual, decrease, point.total_decrease + max(decrease, 0.0))

    def _solve_linearized(self, iterate: GalerkinIterate) -> np.ndarray:
        """Return the Newton direction, in the span's basis."""
        from scipy.sparse.linalg import LinearOperator, gmres  # slow to import, and not always needed

        def apply_jacobian(vector: np.ndarray) -> np.ndarray:
            self.check_deadline()
            direction = self.preconditioner @ vector
            jet_step = self._evaluate_jets(direction @ self.span.expansion)
            derivative = self._apply_to_neurons(_differentiate_residual(self.form, iterate.jets, jet_step))
            return (not self.form.linear) * self.jacobian_shift * direction - self.span.expansion @ derivative

        residual = self._compute_residual_coordinates(iterate)
        residual_norm = np.linalg.norm(residual)
        # With nonconvex terms GMRES may stall for many steps, and a truncated solve would look converged.
        max_steps = self.max_convex_krylov_steps if self.form.nonconvex_terms is None else len(residual)
        jacobian = LinearOperator((len(residual),) * 2, apply_jacobian, dtype=float)  # ty: ignore[parameter-already-assigned]
        # Below this bound GMRES would fit the rounding error of its products. Later steps refine the result.
        rtol = max(self.energy_rtol, 100 * get_machine_epsilon()) ** 0.5
        solution, _ = gmres(jacobian, residual / residual_norm, rtol=rtol, restart=max_steps, maxiter=1)
        return self.preconditioner @ (residual_norm * solution)

    def _build_iterate(self, coefficients: Array, jets: Array) -> GalerkinIterate:
        return GalerkinIterate(coefficients, jets, self._apply_to_neurons(compute_residual(self.form, jets)))

    def _evaluate_jets(self, coefficients: Array) -> np.ndarray:
        network = Network(self.span.elements, self.span.parameters, coefficients)
        return np.asarray(_evaluate_jets(network, self.form.points, self.form.order))

    def _apply_to_neurons(self, functional: Functional) -> np.ndarray:
        return np.asarray(_apply_functional(functional, self.span.elements, self.span.parameters), float)

    def _compute_residual_coordinates(self, iterate: GalerkinIterate) -> np.ndarray:
        with np.errstate(all="ignore"):  # a trial step may overflow
            return np.asarray(self.span.expansion @ iterate.residual)

    def _compute_squared_residual(self, iterate: GalerkinIterate) -> float:
        with np.errstate(all="ignore"):
            return float(np.sum(self._compute_residual_coordinates(iterate) ** 2))


_build_span = jit_with_full_precision(build_span)
_evaluate_jets = jit_with_full_precision(Network.jets)
_apply_functional = jit_with_full_precision(Functional.__call__)
_compute_corrected_load = jit_with_full_precision(compute_corrected_load)


@jit_with_full_precision
def _assemble_nonconvex_matrix(span: Span, points: Array, weights: Array) -> Array:
    """Return the Galerkin matrix, in the span's basis, of the terms that the sketch does not represent.

    Without it in the preconditioner, GMRES needs one step for each mode that those terms dominate.
    """

    def assemble_tile(points: Array, weights: Array) -> Array:
        test_values = span.expansion @ span.elements.partials(span.parameters, points, 0)[:, 0]
        return (
            test_values
            @ span.elements.contract_jets(span.parameters, points, weights, int(len(weights) > 1)).T
        )

    return sum_tiles(assemble_tile, points, weights, len(span.parameters) // 4) @ span.expansion.T


@jit_with_full_precision
def _compute_energy(form: Form, jets: Array) -> Array:
    return form.freeze_nonconvex_terms(jets).energy(jets)


@jit_with_full_precision
def _differentiate_residual(form: Form, jets: Array, jet_step: Array) -> Functional:
    """Return the residual's derivative along `jet_step`. NaN, as from |∇u|³ at zero, becomes zero."""
    _, weights = jax.jvp(lambda jets: form.residual(jets).weights, (jets,), (jet_step,))
    return Functional(form.points, jnp.nan_to_num(weights, posinf=0, neginf=0), form.order)


@jit_with_full_precision
def _compute_step_length(form: Form, jets: Array, jet_step: Array) -> Array:
    return minimize_along_line(lambda length: form.energy(jets + length * jet_step), form.linear)
