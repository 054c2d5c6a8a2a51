"""A randomized sketch of the energy inner product.

Each element maps to a short vector, and dot products of these vectors approximate the Hessian of the
energy. Each point contributes one random combination of its jet, and points are summed in buckets (a
CountSketch). About ten buckets per neuron preserve every norm in the span within a small factor, in any
dimension. A coarser quadrature rule would miss functions that are localized at a corner.
"""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from fnm_jax import jets
from fnm_jax.dictionaries.elements import Elements
from fnm_jax.forms.form import Form
from fnm_jax.forms.terms import PeriodicJump, Square
from fnm_jax.runtime.arrays import Array

# Up to this count each point has its own bucket, since a single boundary point can fix the solution.
MAX_UNMERGED_POINTS = 64


class EnergySketch(eqx.Module):
    """The points and random jet weights of a sketch. Each bucket sums one point per layer."""

    points: Array  # (layers, d, buckets)
    probes: Array  # (layers, jet, buckets)
    interior_count: int = eqx.field(static=True)  # number of leading buckets, which contain interior points
    order: int = eqx.field(static=True)
    partners: Array | None = None  # periodic partners, whose jets are subtracted in the last buckets

    @property
    def buckets(self) -> int:
        return self.points.shape[-1]

    def rows(self, elements: Elements, parameters: Array) -> Array:
        """Return the sketch of each element, of shape (neurons, buckets)."""

        def sketch_layer(points: Array, probes: Array, partners: Array | None) -> Array:
            rows = elements.contract_jets(parameters, points, probes, self.order)
            if partners is None:
                return rows
            periodic_buckets = slice(-partners.shape[1], None)
            partner_rows = elements.contract_jets(
                parameters, partners, probes[:, periodic_buckets], self.order
            )
            return jnp.asarray(rows).at[:, periodic_buckets].add(-partner_rows)

        layers = self.points, self.probes, self.partners
        if len(self.points) == 1:
            return sketch_layer(*jax.tree.map(lambda array: array[0], layers))
        add_layer = lambda total, arrays: (total + jax.checkpoint(sketch_layer)(*arrays), None)
        return jax.lax.scan(add_layer, jnp.zeros((len(parameters), self.buckets)), layers)[0]


def build_energy_sketch(
    form: Form, squares: Sequence[Square], buckets: int, rng: np.random.Generator
) -> EnergySketch:
    """Sketch the inner product that is the Hessian of `squares`.

    Args:
        form: The form whose points the squares refer to.
        squares: The quadratic terms that define the inner product.
        buckets: The approximate number of interior buckets.
        rng: The source of the random signs.
    """
    form_points = np.asarray(form.points)
    interior_points = form_points[:, : form.interior_count]
    sample_probes = lambda selected: _sample_probes(selected, form.order, rng)
    # A rule with fewer points than buckets is repeated, so that its jets are sketched with full rank.
    copy_count = max(1, round(buckets / form.interior_count))
    interior = [square for square in squares if square.start == 0]
    groups = [
        (
            np.tile(interior_points, copy_count),
            np.hstack([sample_probes(interior) for _ in range(copy_count)]) / np.sqrt(copy_count),
        )
    ]
    periodic_jumps = [square for square in squares if isinstance(square, PeriodicJump)]
    boundary = [square for square in squares if square.start and not isinstance(square, PeriodicJump)]
    for selected in boundary, periodic_jumps:
        # Two conditions at one point need independent probes.
        if selected:
            boundary_points = np.hstack([form_points[:, square.point_slice] for square in selected])
            groups.append((boundary_points, np.hstack([sample_probes([square]) for square in selected])))
    layer_count = max(1, round(form.interior_count / buckets))
    points = [_split_into_layers(group_points, layer_count, "edge") for group_points, _ in groups]
    probes = [_split_into_layers(group_probes, layer_count, "constant") for _, group_probes in groups]
    partners = None
    if periodic_jumps:
        partners = _split_into_layers(
            np.hstack([form_points[:, jump.partners] for jump in periodic_jumps]), layer_count, "edge"
        )
    return EnergySketch(
        np.concatenate(points, axis=2),
        np.concatenate(probes, axis=2),
        points[0].shape[2],
        form.order,
        partners,
    )


def _sample_probes(squares: Sequence[Square], order: int, rng: np.random.Generator) -> np.ndarray:
    """Return random jet weights, of shape (jet, points), whose covariance is the Hessian of `squares`."""
    d = squares[0].dimension
    point_count = len(squares[0].weights)
    probes = np.zeros((jets.get_order_slice(d, order).stop, point_count))
    for square in squares:
        factor = np.asarray(square.factor)
        order_probes = probes[jets.get_order_slice(d, square.order)]
        signs = rng.choice(
            [-1.0, 1.0], order_probes.shape if factor.ndim == 2 else (len(factor), 1, point_count)
        )
        order_probes += np.sqrt(square.weights) * (
            factor * signs if factor.ndim == 2 else (factor * signs).sum(axis=0)
        )
    return probes


def _split_into_layers(array: np.ndarray, layer_count: int, pad_mode: Any) -> np.ndarray:
    """Pad and reshape `array` from (rows, points) to (layers, rows, buckets)."""
    point_count = array.shape[1]
    bucket_count = max(-(-point_count // layer_count), min(point_count, MAX_UNMERGED_POINTS))
    padded = np.pad(array, [(0, 0), (0, layer_count * bucket_count - point_count)], mode=pad_mode)
    return padded.reshape(len(array), layer_count, bucket_count).swapaxes(0, 1)
