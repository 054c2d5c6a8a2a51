"""Variable projection: Gauss–Newton steps on the neurons' parameters, with the coefficients eliminated."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from fnm_jax.dictionaries.elements import Elements
from fnm_jax.enrichment.basis import Basis
from fnm_jax.enrichment.projection import GalerkinIterate
from fnm_jax.forms.energy_sketch import EnergySketch
from fnm_jax.forms.form import Form
from fnm_jax.runtime.arrays import Array
from fnm_jax.runtime.compiled import get_machine_epsilon, jit_with_full_precision


class GaussNewtonModel(NamedTuple):
    """The energy as a quadratic in the displacements of the neurons along their tangent vectors.

    Attributes:
        tangents: shape (tangents, neurons, q), each as long as the step scales.
        hessian: the Gauss–Newton matrix, with tangents · neurons rows.
        negative_gradient: shape (tangents · neurons,).
        iterate_row: the iterate's row in the sketch.
    """

    tangents: Array
    hessian: Array
    negative_gradient: Array
    iterate_row: Array


@jit_with_full_precision
def build_gauss_newton_model(
    form: Form,
    sketch: EnergySketch,
    elements: Elements,
    basis: Basis,
    iterate: GalerkinIterate,
    step_scales: Array,
    neuron_count: int,
) -> GaussNewtonModel:
    """Return the model in the parameters of the first `neuron_count` neurons, with Kaufman's Jacobian."""
    parameters = basis.parameters[:neuron_count]
    coefficients = iterate.coefficients[:neuron_count]
    elements = elements.smooth_parameter_gradient(step_scales[-1] / 2)
    tangents = elements.manifold.get_tangent_bases(parameters) * step_scales[None, None]

    def differentiate_rows(tangent: Array) -> Array:
        return jax.jvp(lambda parameters: sketch.rows(elements, parameters), (parameters,), (tangent,))[1]

    def apply_residual(parameters: Array) -> Array:
        return form.residual(iterate.jets)(elements, parameters) @ coefficients

    jacobian = jax.vmap(differentiate_rows)(tangents * coefficients[None, :, None])
    # The basis is nearly full, so one product is as quick as segments, and compiles faster.
    basis = dataclasses.replace(basis, segment_count=1)
    coordinates, remainders = basis.decompose_rows(jacobian.reshape(-1, jacobian.shape[-1]))
    negative_gradient = (tangents * jax.grad(apply_residual)(parameters)[None]).sum(axis=2).ravel()
    negative_gradient -= coordinates @ (basis.expansion @ iterate.residual)
    iterate_row = coefficients @ sketch.rows(elements, parameters)
    return GaussNewtonModel(tangents, remainders @ remainders.T, negative_gradient, iterate_row)


@jit_with_full_precision
def take_damped_step(
    elements: Elements, parameters: Array, model: GaussNewtonModel, damping: Array
) -> tuple[Array, Array]:
    """Return the parameters after one Levenberg–Marquardt step, and the predicted decrease in energy."""
    diagonal = jnp.diagonal(model.hessian)
    # The median bounds the step of neurons with small coefficients, whose own curvature is nearly zero.
    median = jnp.nanmedian(jnp.where(diagonal > 0, diagonal, jnp.nan))
    shift = damping * (diagonal + median) + 100 * get_machine_epsilon() * diagonal
    step = jax.scipy.linalg.solve(model.hessian + jnp.diag(shift), model.negative_gradient, assume_a="pos")
    step = jnp.nan_to_num(step)
    displacements = (step.reshape(*model.tangents.shape[:2], 1) * model.tangents).sum(axis=0)
    parameters = elements.manifold.project(parameters[: len(displacements)] + displacements)
    return parameters, step @ (model.negative_gradient - model.hessian @ step / 2)


@jit_with_full_precision
def fit_coefficients(basis: Basis, row: Array) -> Array:
    """Return the coefficients, of shape (capacity,), of the least-squares fit to a `row` in the sketch."""
    return (basis.vectors @ jnp.pad(row, (0, basis.capacity))) @ basis.expansion
