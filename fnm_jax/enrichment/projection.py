"""The minimizer of a quadratic energy on a span, by conjugate gradients in nearly orthonormal coordinates."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from fnm_jax.dictionaries.elements import Elements
from fnm_jax.enrichment.basis import Basis
from fnm_jax.forms.control_variate import compute_corrected_load
from fnm_jax.forms.form import Form
from fnm_jax.forms.polynomials import Polynomials
from fnm_jax.networks.network import Network
from fnm_jax.runtime.arrays import Array
from fnm_jax.runtime.compiled import jit_with_full_precision

MAX_CONJUGATE_GRADIENT_STEPS = 40
MAX_LINE_SEARCH_STEPS = 60
# A line search ends when Newton's method changes the step length by less than this fraction.
LINE_SEARCH_RTOL = 0.05


class Span(NamedTuple):
    """Neurons, and a nearly orthonormal basis of their span.

    Attributes:
        elements: the dictionary.
        parameters: shape (capacity, q).
        expansion: shape (capacity, capacity). Row i holds the neurons' coefficients in basis function i.
    """

    elements: Elements
    parameters: Array
    expansion: Array


def build_span(network: Network, basis: Basis, size: Array) -> Span:
    """Return the span of the first `size` neurons of `network`, which is padded to the basis's capacity."""
    is_used = jnp.arange(len(network.coefficients)) < size
    return Span(network.elements, network.parameters, basis.expansion * is_used[:, None])


class GalerkinIterate(NamedTuple):
    """A function in a span.

    Attributes:
        coefficients: shape (capacity,).
        jets: its jets at the form's points, of shape (jet, points).
        residual: the value of its residual on each neuron, of shape (capacity,).
    """

    coefficients: Array
    jets: Array
    residual: Array


class Projection(NamedTuple):
    """The Galerkin solution on a span.

    Attributes:
        iterate: the solution.
        load: the form's load, with the control variate that the solve used.
        energy: the sampled energy of the solution.
        energy_decrease: the sum of the steps' decreases, which has no cancellation error.
    """

    iterate: GalerkinIterate
    load: Array
    energy: Array
    energy_decrease: Array


def take_descent_step(
    form: Form, span: Span, iterate: GalerkinIterate, direction: Array, is_zero: Array | None = None
) -> tuple[GalerkinIterate, Array]:
    """Minimize the energy along a direction.

    Args:
        form: the convex energy.
        span: the neurons.
        iterate: the current function.
        direction: its change, in the span's basis.
        is_zero: if given and true, `direction` is zero and is not evaluated at the points.

    Returns:
        The new iterate and the step length.
    """
    coefficient_step = direction @ span.expansion
    evaluate_step = lambda: form.jets(Network(span.elements, span.parameters, coefficient_step))
    if is_zero is None:
        jet_step = evaluate_step()
    else:
        jet_step = jax.lax.cond(is_zero, lambda: jnp.zeros_like(iterate.jets), evaluate_step)
    length = minimize_along_line(lambda length: form.energy(iterate.jets + length * jet_step), form.linear)
    jets = iterate.jets + length * jet_step
    residual = form.residual(jets)(span.elements, span.parameters)
    return GalerkinIterate(iterate.coefficients + length * coefficient_step, jets, residual), length


class _ConjugateGradientState(NamedTuple):
    iterate: GalerkinIterate
    direction: Array
    energy_decrease: Array
    is_converged: Array
    step_count: Array


@jit_with_full_precision
def project_on_span(
    form: Form,
    network: Network,
    basis: Basis,
    size: Array,
    energy_rtol: Array,
    polynomials: Polynomials | None,
    refit: Array,
) -> Projection:
    """Minimize a quadratic energy over the coefficients of the first `size` neurons.

    Args:
        form: the quadratic energy.
        network: the initial iterate, padded to the capacity of `basis`.
        basis: the preconditioner.
        size: the number of neurons.
        energy_rtol: the iteration ends when the decrease in energy that the preconditioned residual still
            predicts is below this fraction of the decrease so far.
        polynomials: the space of the control variate, or None if there is none.
        refit: whether the control variate is first fitted to `network` and added to the load.
    """
    jets = form.jets(network)
    span = build_span(network, basis, size)
    if polynomials is not None:
        load = jax.lax.cond(refit, lambda: compute_corrected_load(form, jets, polynomials), lambda: form.load)
        form = dataclasses.replace(form, load=load)

    def take_step(state: _ConjugateGradientState) -> _ConjugateGradientState:
        # The first step has a zero direction, and only computes the residual.
        iterate, length = take_descent_step(form, span, state.iterate, state.direction, state.step_count == 0)
        previous_residual = span.expansion @ state.iterate.residual
        residual = span.expansion @ iterate.residual
        decrease = length * (state.direction @ previous_residual) / 2
        squared_norm = previous_residual @ previous_residual
        polak_ribiere = jnp.maximum(0, residual @ (residual - previous_residual) / squared_norm)
        total_decrease = state.energy_decrease + decrease
        # A poor preconditioner may predict too little, so the last step must have been small too.
        is_improvable = residual @ residual / 2 > energy_rtol * total_decrease
        is_improvable |= decrease > jnp.sqrt(energy_rtol) * total_decrease
        is_converged = (state.step_count > 0) & ~(is_improvable & (decrease > 0))
        direction = residual + jnp.where(squared_norm > 0, polak_ribiere, 0) * state.direction
        return _ConjugateGradientState(iterate, direction, total_decrease, is_converged, state.step_count + 1)

    def is_running(state: _ConjugateGradientState) -> Array:
        return ~state.is_converged & (state.step_count < MAX_CONJUGATE_GRADIENT_STEPS)

    zeros = jnp.zeros_like(network.coefficients)
    iterate = GalerkinIterate(network.coefficients, jets, zeros)
    initial = _ConjugateGradientState(iterate, zeros, jnp.zeros(()), jnp.zeros((), bool), jnp.zeros((), int))
    final = jax.lax.while_loop(is_running, take_step, initial)
    return Projection(final.iterate, form.load, form.energy(final.iterate.jets), final.energy_decrease)


def minimize_along_line(energy: Callable[[Array], Array], is_quadratic: bool) -> Array:
    """Return the step length that minimizes a convex `energy`, by a bracketed search from the length 1."""
    one = jnp.ones(())

    def compute_slope(length: Array) -> Array:
        return jax.jvp(energy, (length,), (one,))[1]

    if is_quadratic:
        slope, curvature = jax.jvp(compute_slope, (0 * one,), (one,))
        return jnp.where(curvature > 0, -slope / curvature, 0)

    def narrow_bracket(state: tuple) -> tuple:
        length, lower, upper, _, step_count = state
        slope, curvature = jax.jvp(compute_slope, (length,), (one,))
        # A slope of NaN means that the step is too long.
        lower = jnp.where(slope < 0, length, lower)
        upper = jnp.where(slope < 0, upper, length)
        newton = jnp.where(slope == 0, length, length - slope / curvature)
        is_trusted = (newton >= lower) & (newton <= jnp.minimum(upper, 4 * length)) & (newton > 0)
        is_converged = is_trusted & (jnp.abs(newton - length) <= LINE_SEARCH_RTOL * length)
        # Far from the minimum of an exponential, Newton's steps do not shrink. Every third step bisects.
        is_trusted &= is_converged | (step_count % 3 < 2)
        bisection = jnp.where(lower > 0, (lower + upper) / 2, upper / 8)
        fallback = jnp.where(jnp.isinf(upper), 4 * length, bisection)
        return jnp.where(is_trusted, newton, fallback), lower, upper, is_converged, step_count + 1

    def is_running(state: tuple) -> Array:
        *_, is_converged, step_count = state
        return ~is_converged & (step_count < MAX_LINE_SEARCH_STEPS)

    initial = one, 0 * one, jnp.inf * one, jnp.zeros((), bool), jnp.zeros((), int)
    length, lower, _, is_converged, _ = jax.lax.while_loop(is_running, narrow_bracket, initial)
    return jnp.where(is_converged, length, lower)
