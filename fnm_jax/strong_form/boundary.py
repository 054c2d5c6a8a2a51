"""Collocation equations on the boundary and on interfaces: one group for each normal derivative."""

import jax
import numpy as np

from fnm_jax.forms.equations import Derivative, Equations, build_scaled_equations
from fnm_jax.inputs import data
from fnm_jax.problems.boundary import Traces
from fnm_jax.problems.conditions import compute_normal_weights
from fnm_jax.runtime.arrays import xp
from fnm_jax.strong_form.interfaces import InterfacePoints
from fnm_jax.strong_form.operators import StrongOperator
from fnm_jax.strong_form.scales import ErrorScales


def build_boundary_equations(
    operator: StrongOperator,
    interfaces: InterfacePoints,
    traces: Traces,
    scales: ErrorScales,
    root_volume: float,
    relative_conductances: np.ndarray,
) -> list[Equations]:
    """Return the boundary and interface equations, one group for each normal derivative of order k < m.

    Args:
        operator: The operator, sampled on both sides of the interfaces.
        interfaces: The boundary and interface points.
        traces: The boundary data at these points.
        scales: The error scales at these points.
        root_volume: The square root of the total interior weight.
        relative_conductances: The conductance of each subdomain divided by its modulus.
    """
    nodes, _, labels = interfaces.near_side
    m = len(operator.natural)
    near = slice(len(nodes.points))
    far = slice(len(nodes.points), None)
    slice_terms = lambda terms, side: jax.tree.map(lambda weights: weights[:, side], terms)
    wavenumber = xp.compute_row_norms(nodes.normals * scales.wavenumbers)
    row_weights = (
        root_volume
        * np.sqrt(nodes.weights / nodes.weights.sum())
        * scales.refinement_ratio ** (m - 0.5)
        * scales.dirichlet_attenuation
    )
    modulus = operator.boundary_modulus[near] * relative_conductances[0 if labels is None else labels]
    flux = xp.broadcast_to(operator.flux, operator.boundary_modulus.shape)
    if interfaces.far_side:
        far_conductances = relative_conductances[
            0 if interfaces.far_side.labels is None else interfaces.far_side.labels
        ]
        modulus = xp.maximum(modulus, operator.boundary_modulus[far] * far_conductances)
    equations = []
    for k, (robin_coefficients, essential, targets, loads) in enumerate(zip(*traces, strict=True)):
        trace_weights = essential + robin_coefficients
        is_natural = 1 - essential
        normal_derivative = Derivative(compute_normal_weights(nodes.normals, k), k)
        operator_scale = abs(trace_weights) * wavenumber**k + is_natural * modulus * wavenumber ** (
            2 * m - 1 - k
        )
        # Where the diffusion vanishes, a natural condition reads 0 = 0, and only admits bounded solutions.
        is_void = operator_scale == 0
        loads = data.require_or_nan(
            "flux", loads, ~is_void | (loads == 0), "zero where `diffusion` is", nodes.points
        )
        operator_scale = xp.where(is_void, np.inf, operator_scale)
        weights = (
            row_weights / operator_scale * xp.where(is_natural, scales.force_amplification ** (m - 1 - k), 1)
        )
        terms = [
            normal_derivative.scale_by(trace_weights),
            *(term.scale_by(is_natural) for term in slice_terms(operator.natural[k], near)),
        ]
        target = trace_weights * targets + loads + is_natural * flux[near]
        coupled_equations = None
        if interfaces.far_side:
            flux_weights = (-1) ** k * is_natural * interfaces.is_interface
            far_terms = [normal_derivative.scale_by(-essential * interfaces.is_interface)]
            far_terms += [term.scale_by(flux_weights) for term in slice_terms(operator.natural[k], far)]
            points = append_labels(interfaces.far_side.nodes.points, interfaces.far_side.labels)
            target = target + flux_weights * flux[far]
            coupled_equations = build_scaled_equations(points, far_terms, 0.0, weights)
        equations.append(
            build_scaled_equations(
                append_labels(nodes.points, labels), terms, target, weights, coupled_equations
            )
        )
    return equations


def append_labels(points: np.ndarray, labels: np.ndarray | None) -> np.ndarray:
    """Append the subdomain `labels`, if any, as a last column to `points` of shape (points, d)."""
    return points if labels is None else np.column_stack([points, labels])
