"""The dictionary of products of one-dimensional functions."""

import functools
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from fnm_jax import jets
from fnm_jax.dictionaries.dictionary import AbstractDictionary
from fnm_jax.dictionaries.elements import Elements
from fnm_jax.domains.domain import Domain
from fnm_jax.runtime.arrays import Array

# Outside the box, a factor continues as a polynomial for this fraction of its last cell, then as a constant.
EXTRAPOLATION_FRACTION = 0.01


class Product(AbstractDictionary):
    """Products of one-dimensional piecewise polynomials, for a second-order `Elliptic` or a `Fit` on a box.

    The products share their factors, as a tensor train: u(x) = G₀(x₀) G₁(x₁) ⋯, with matrix-valued Gₖ.
    The number of neurons is the largest size of these matrices. See docs/products.md.
    """

    def __repr__(self) -> str:
        return "Product()"

    def build_elements(self, domain: Domain, derivatives: int, *, bounded: bool) -> Elements:
        """Raise a ValueError: the factors are computed by sweeps, so there are no elements to search."""
        raise ValueError(
            "`dictionary` cannot be Product() here: it needs a Box, and does not support unions, `devices`, "
            "a basis that is shared among problems, or derivatives of eigenvalues and trajectories."
        )


class ProductElements(Elements):
    """The functions G₀(x₀) ⋯ diag(θ) ⋯ G_{d−1}(x_{d−1}) of the parameters θ, for fixed factors Gₖ.

    Each factor is a sum of Legendre polynomials on cells. The arrays are padded to common sizes, with zero
    cores and repeated last breakpoints. The elements are linear in θ, so a network costs as much as one.

    Attributes:
        cores: the coefficients of the polynomials, of shape (d, modes, rank, rank). The product starts with
            row 0 and ends with column 0.
        breakpoints: shape (d, cells + 1).
        mode_cells, mode_degrees: the cell and the degree of each mode, of shape (d, modes). Padding has the
            cell −1.
        is_weighted: True at the one axis whose factor follows diag(θ), of shape (d,).
        max_degree: an upper bound on `mode_degrees`.
    """

    cores: Array
    breakpoints: Array
    mode_cells: Array
    mode_degrees: Array
    is_weighted: Array
    max_degree: int = eqx.field(static=True)

    def element(self, theta: Array, x: Array) -> Array:
        modes = jax.vmap(self._evaluate_modes)(x, self.breakpoints, self.mode_cells, self.mode_degrees)
        weights = jnp.where(self.is_weighted[:, None], theta[None], 1.0)

        @jax.checkpoint
        def multiply_factor(row: Array, axis_data: tuple[Array, ...]) -> tuple[Array, None]:
            mode_values, core, row_weights = axis_data
            return ((row * row_weights)[:, None] * jnp.tensordot(mode_values, core, 1)).sum(axis=0), None

        # The first and the last factor are vectors, which are far cheaper than their padded matrices.
        row = weights[0, 0] * modes[0] @ self.cores[0, :, 0]
        if len(x) == 1:
            return row[0]
        if len(x) > 2:
            row = jax.lax.scan(multiply_factor, row, (modes[1:-1], self.cores[1:-1], weights[1:-1]))[0]
        return (row * weights[-1]) @ (modes[-1] @ self.cores[-1, :, :, 0])

    def _evaluate_modes(self, coordinate: Array, breakpoints: Array, cells: Array, degrees: Array) -> Array:
        """Return the values of one axis's modes, which lie in `cells` and have `degrees`."""
        cell = ((breakpoints[1:] <= coordinate) & (breakpoints[1:] < breakpoints[-1])).sum()
        lower, upper = breakpoints[cell], breakpoints[cell + 1]
        polynomials = self._evaluate_legendre(2 * (coordinate - lower) / (upper - lower) - 1)
        return jnp.where(cells == cell, polynomials[degrees], 0)

    def _evaluate_legendre(self, t: Array) -> Array:
        limit = 1 + 2 * EXTRAPOLATION_FRACTION
        t = jnp.clip(t, -limit, limit)

        def raise_degree(pair: tuple[Array, Array], n: Array) -> tuple[tuple[Array, Array], Array]:
            previous, current = pair
            return (current, ((2 * n + 1) * t * current - n * previous) / (n + 1)), current

        degrees = jnp.arange(self.max_degree + 1, dtype=t.dtype)
        return jax.lax.scan(raise_degree, (jnp.zeros_like(t), jnp.ones_like(t)), degrees)[1]

    def combine(self, parameters: Array, coefficients: Array, points: Array, order: int) -> Array:
        function = functools.partial(self.element, coefficients @ parameters)
        # Tiles bound the memory, since a caller sizes its own by the neuron count alone.
        dimension, mode_count, rank, _ = self.cores.shape
        entries_per_point = max(dimension * mode_count, rank**2) * len(points) ** max(order - 1, 0)
        evaluate = functools.partial(_compute_jet, function, order)
        return jax.lax.map(evaluate, points.T, batch_size=max(1, 2**18 // entries_per_point)).T


def _compute_jet(function: Callable[[Array], Array], order: int, x: Array) -> Array:
    """Return `jets.compute_jet`, with the innermost derivative in reverse mode, whose cost is linear in d."""
    parts = [function(x)[None]]
    for rank in range(1, order + 1):
        tensor = jets.differentiate(jax.grad(function), rank - 1)(x)
        parts.append(tensor[tuple(np.array(jets.list_partials(len(x), rank)).T)])
    return jnp.concatenate(parts)
