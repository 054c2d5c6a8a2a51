"""The derivative of a solve on a shared basis, by the implicit function theorem."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from fnm_jax.runtime.arrays import Array
from fnm_jax.runtime.compiled import get_machine_epsilon, jit_arrays, with_full_precision
from fnm_jax.solvers.parametric.basis import SharedBasis
from fnm_jax.solvers.parametric.correction import Iterate, correct_defects
from fnm_jax.solvers.traced.derivatives import ImplicitDerivative, forbid_second_derivative


class TangentProbe(NamedTuple):
    """A test of whether the basis resolves the derivative, and not only the solution.

    Attributes:
        direction: a random perturbation of one row of parameters, as large as the samples' variation.
        error_per_residual: the typical ratio of an error to its residual norm, among the samples.
    """

    direction: Any
    error_per_residual: Array


@jit_arrays
def compute_coefficients(
    basis: SharedBasis, probe: TangentProbe | None, row: Any, coordinates: Array
) -> Array:
    """Convert the `coordinates` of the solution for `row` to coefficients, with their derivative."""
    basis, probe = jax.lax.stop_gradient((basis, probe))
    parameters = jax.tree.map(lambda leaf: leaf[None], row)
    return _attach_derivative(parameters, coordinates[None], basis, probe)[0] @ basis.coefficients


@jax.custom_jvp
def _attach_derivative(
    parameters: Any, coordinates: Array, basis: SharedBasis, probe: TangentProbe | None
) -> Array:
    """Return `coordinates`, the solutions of the members with `parameters`, with their first derivative.

    It is NaN where the tangent in the direction of `probe` is far less accurate than the tolerance.
    """
    return coordinates


@_attach_derivative.defjvp
@with_full_precision
def _compute_tangent(primals: Any, tangents: Any) -> tuple[Array, Array]:
    parameters, coordinates, basis, probe = primals
    variables, integers = eqx.partition(parameters, eqx.is_inexact_array)
    is_variable = jax.tree.map(eqx.is_inexact_array, parameters)

    def compute_residuals(variables: Any) -> tuple[list[Array], list[Array]]:
        batches = basis.sample(eqx.combine(variables, integers), coordinates)
        training, validation = basis.select_training(batches), basis.select_validation(batches)
        residuals = [
            targets - tables.apply(deviations, coordinates)
            for tables, (deviations, targets, _) in (
                (basis.training, training),
                (basis.validation, validation),
            )
        ]
        return residuals, [training.deviations, validation.deviations]

    variables = jax.tree.map(forbid_second_derivative, variables)
    _, apply_jacobian, deviations = jax.linearize(compute_residuals, variables, has_aux=True)
    tangent = _solve_tangent(basis, deviations[0], apply_jacobian(eqx.filter(tangents[0], is_variable))[0])
    if probe is None:
        return coordinates, tangent
    direction = jax.tree.map(
        lambda leaf, step: 0 * leaf + step[None], variables, eqx.filter(probe.direction, is_variable)
    )
    targets = apply_jacobian(direction)
    probed = _solve_tangent(basis, deviations[0], targets[0])
    residual = targets[1] - basis.validation.apply(deviations[1], probed)
    error = probe.error_per_residual * jnp.linalg.norm(residual, axis=1) / np.sqrt(basis.tile_counts[1])
    scale = jnp.maximum(
        jnp.linalg.norm(probed @ basis.values, axis=1),
        basis.compute_centered_norms(coordinates @ basis.values),
    )
    rtol, atol = basis.tolerances
    is_accurate = error <= ImplicitDerivative().max_error_ratio * (atol + rtol * scale)
    return coordinates, tangent * jnp.where(is_accurate, 1.0, jnp.nan)[:, None]


def _solve_tangent(basis: SharedBasis, deviations: Array, targets: Array) -> Array:
    """Solve the members' linear systems for `targets`. JAX transposes this to one adjoint solve."""
    iteration_deviations = basis.select_iteration_entries(deviations)

    def apply_transposed(deviations: Array, direction: Array) -> Array:
        apply_forward = functools.partial(basis.apply_projected, deviations)
        return jax.linear_transpose(apply_forward, direction)(direction)[0]

    settings = basis.settings
    rtol = jnp.where(basis.tolerances[0] > 0, basis.tolerances[0], settings.min_krylov_reduction)
    rtol = jnp.maximum(settings.algebraic_fraction * rtol, get_machine_epsilon() ** 0.75)

    def build_solve(apply_approximately: Callable[[Array, Array], Array]) -> Callable[..., Array]:
        def solve(apply_matrix: Callable[[Array], Array], right_sides: Array) -> Array:
            def evaluate(coordinates: Array) -> Iterate:
                defect = right_sides - apply_matrix(coordinates)
                return Iterate(coordinates, defect, jnp.linalg.norm(defect, axis=1), rtol * norms)

            norms = jnp.linalg.norm(right_sides, axis=1)
            initial = Iterate(0 * right_sides, right_sides, norms, rtol * norms)
            iterate, has_converged = correct_defects(
                settings, evaluate, apply_approximately, initial, iteration_deviations
            )
            return jnp.where(has_converged[:, None], iterate.coordinates, jnp.nan)

        return solve

    return jax.lax.custom_linear_solve(
        lambda coordinates: (
            basis.training.apply(deviations, coordinates) @ basis.test_rows.T
            + coordinates @ basis.regularization
        ),
        targets @ basis.test_rows.T,
        build_solve(basis.apply_projected),
        build_solve(apply_transposed),
    )
