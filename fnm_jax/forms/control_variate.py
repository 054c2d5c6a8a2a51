"""A control variate that cancels most of the quadrature error of a weak form.

For any smooth field τ, integration by parts turns ∫τ : Dᵐv into ±∫v divᵐτ and boundary terms. The
difference is zero, so its sampled value may be added to the load whatever τ is. When τ is close to the
flux, that value is close to the quadrature error of the residual, and the two cancel. Here τ is the
least-squares polynomial fit of the current flux: it has no kinks, and needs no derivative of the data.
Where the form knows a smooth conductivity a, τ is a times the polynomial fit of ∇u, which comes closer.
"""

import jax
import jax.numpy as jnp
import numpy as np

from fnm_jax import jets
from fnm_jax.forms.form import Form
from fnm_jax.forms.polynomials import Polynomials
from fnm_jax.runtime.arrays import Array
from fnm_jax.runtime.compiled import get_machine_epsilon, map_tiles, sum_tiles


def compute_corrected_load(form: Form, form_jets: Array, polynomials: Polynomials) -> Array:
    """Return the load with the control variate added and the stabilization centered at `form_jets`.

    Args:
        form: The sampled energy.
        form_jets: The jets of the current iterate, of shape (jet, points).
        polynomials: The basis in which the flux is fitted.

    Returns:
        An array with the shape of `form.load`.
    """
    form = form.center_stabilization(form_jets)
    return _add_control_variate(form, _fit_flux(form, form_jets, polynomials), polynomials)


def _fit_flux(form: Form, form_jets: Array, polynomials: Polynomials) -> Array:
    """Return the least-squares coefficients of τ, of shape (partials, polynomials)."""
    top_order = jets.get_order_slice(len(form.points), form.order)
    weights = form.weights[: form.interior_count]
    points = form.points[:, : form.interior_count]
    flux = (form.load - form.residual(form_jets).weights)[
        top_order, : form.interior_count
    ]  # times the weights
    if form.conductivity is not None:
        flux /= form.conductivity[:1, : form.interior_count]

    def compute_moments(tile: Array, weighted: Array) -> tuple[Array, Array]:
        values = polynomials.values(tile)
        return (values * weighted[:1]) @ values.T, values @ weighted[1:].T

    gram, right_hand_side = sum_tiles(
        compute_moments, points, jnp.vstack([weights, flux]), polynomials.count // 4
    )
    # Polynomials on a bounding box are nearly dependent on a smaller domain.
    gram += jnp.diag(jnp.diagonal(gram)) * 10 * get_machine_epsilon() * polynomials.count
    return jax.scipy.linalg.solve(gram, right_hand_side, assume_a="pos").T


def _add_control_variate(form: Form, tau: Array, polynomials: Polynomials) -> Array:
    """Return the load plus the sampled integration-by-parts identity for `tau`.

    The boundary terms are omitted on clamped boundaries. They then act as a Lagrange multiplier, so the
    penalty error is proportional to the flux minus τ, and not to the whole flux. On periodic faces the
    same holds for the component that acts on the jump between paired points.
    """
    d = len(form.points)
    m = form.order
    interior_count = form.interior_count
    axes = np.array(jets.list_partials(d, m))
    # Step j moves one more derivative from v onto τ.
    derivatives = [tau]
    for j in range(m):
        derivatives.append(-polynomials.differentiate(derivatives[-1], axes[:, j]))
    stacked = jnp.vstack([*derivatives[:m], derivatives[m].sum(axis=0)])
    fields = map_tiles(lambda tile: stacked @ polynomials.values(tile), form.points, polynomials.count // 4)
    if form.conductivity is not None:
        product_rule = (form.conductivity[1:] * fields[:-1]).sum(axis=0)
        fields = jnp.multiply(fields, form.conductivity[:1]).at[-1].add(-product_rule)
    fields *= form.weights[None]
    load = (
        jnp.asarray(form.load)
        .at[jets.get_order_slice(d, m), :interior_count]
        .add(fields[: len(axes), :interior_count])
    )
    load = load.at[0, :interior_count].add(-fields[-1, :interior_count])
    for j in range(m):
        test_indices = jets.get_tensor_indices(d, m - 1 - j)[tuple(axes[:, j + 1 :].T)]
        selection = np.eye(len(load))[:, np.broadcast_to(test_indices, len(axes))]
        traction = fields[j * len(axes) : (j + 1) * len(axes), interior_count:] * form.normals[axes[:, j]]
        load = load.at[:, interior_count:].add(
            -_average_periodic_pairs(selection @ traction, form.periodic_pair_count)
            * (1 - form.clamped[None])
        )
    return load


def _average_periodic_pairs(tractions: Array, pair_count: int) -> Array:
    """Replace the tractions at each pair of periodic points by their mean."""
    if not pair_count:
        return tractions
    mean = (tractions[:, :pair_count] + tractions[:, pair_count : 2 * pair_count]) / 2
    return jnp.hstack([mean, mean, tractions[:, 2 * pair_count :]])
