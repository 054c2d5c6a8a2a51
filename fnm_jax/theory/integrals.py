"""Integral representations by ReLU^k neurons: the Peano kernel in 1D, and the Radon transform in 2D and 3D.

Both write f as a sum of ridge functions φ(ω·y), with y in the unit ball, and then apply Taylor's formula:
φ(t) = (a polynomial of degree k) + ∫ max(0, t − s)^k dφ⁽ᵏ⁾(s) / k!, for s from −1 to 1.
"""

import math
from typing import Any

import numpy as np

from fnm_jax import jets
from fnm_jax.dictionaries.manifolds import MAX_BIAS
from fnm_jax.dictionaries.ridges import ReLU
from fnm_jax.display.canvas import get_or_create_axes
from fnm_jax.domains.domain import Domain
from fnm_jax.inputs import arguments
from fnm_jax.inputs.data import evaluate_jets
from fnm_jax.networks.network import Network
from fnm_jax.runtime import threads
from fnm_jax.runtime.compiled import get_machine_epsilon
from fnm_jax.theory.networks import build_bounded_elements, get_function, resolve_region
from fnm_jax.theory.radon_transform import compute_ridge_profiles
from fnm_jax.theory.representation import Representation
from fnm_jax.theory.target import VALIDATION_POINT_COUNT, Target

MAX_RELU_POWER = 6
MAX_KNOTS = 2**16
MAX_NEURONS = 2**19


class Integral(Representation):
    """A measure on neurons, discretized with the mass of each cell at its midpoint.

    Attributes:
        directions: the ridge directions ω, of shape (directions, d).
        knots: the cell midpoints t, of shape (knots,).
        density: the density of max(0, ω·y − t)^k, of shape (directions, knots).
        seminorm: the total variation of the measure.
        norm: `seminorm` plus Σ|aᵢ| of the polynomial part, which is an upper bound on the variation norm.
    """

    _repr_attributes = ("norm", "seminorm")

    def __init__(
        self, target: Target, directions: np.ndarray, weights: np.ndarray, profiles: np.ndarray
    ) -> None:
        """Build the network from the profiles of the ridge functions.

        Args:
            target: the function that is represented.
            directions: shape (directions, d).
            weights: the quadrature weights of the directions, of shape (directions,).
            profiles: derivatives 0 to k of each ridge function at uniform cell edges from −1 to 1, of shape
                (k + 1, directions, knots + 1).
        """
        k = len(profiles) - 1
        edges = np.linspace(-1, 1, profiles.shape[2])
        self.directions = directions
        self.knots = (edges[1:] + edges[:-1]) / 2
        self.density = np.diff(profiles[k]) / np.diff(edges) / math.factorial(k)
        masses = (weights[:, None] * self.density * np.diff(edges)).ravel()
        self.seminorm = float(np.abs(masses).sum())
        polynomial_parameters, polynomial_coefficients = _represent_polynomial(
            directions, weights * profiles[:, :, 0]
        )
        parameters = np.vstack([_build_parameter_grid(directions, -self.knots), polynomial_parameters])
        coefficients = np.append(masses, polynomial_coefficients)
        elements = build_bounded_elements(ReLU(k), target.domain)
        super().__init__(target, Network(elements, parameters, coefficients))

    def plot(self, ax: Any = None) -> Any:
        """Plot the density (in 3D, on the ring of directions nearest the equator), and return the axes."""
        ax = get_or_create_axes(ax)
        knot_label = "knot t = −b, in the unit ball"
        if self.directions.shape[1] == 1:
            ax.plot(self.knots, self.density[0])
            ax.set(xlabel=knot_label, ylabel="density")
            return ax
        heights = self.directions[:, 2:].sum(axis=1)
        on_ring = heights == heights.min()
        angles = np.degrees(np.arctan2(self.directions[on_ring, 1], self.directions[on_ring, 0])) % 360
        density = self.density[on_ring]
        color_limit = np.abs(density).max() or 1.0
        mesh = ax.pcolormesh(
            angles, self.knots, density.T, cmap="RdBu_r", vmin=-color_limit, vmax=color_limit
        )
        ax.figure.colorbar(mesh, ax=ax, label="density")
        ax.set(xlabel="angle of ω, in degrees", ylabel=knot_label)
        return ax


def peano(f: Any, domain: Domain | None = None, k: int = 1, *, knots: int = 1024) -> Integral:
    """Represent f on an interval as a ReLU(k) network, by the Peano kernel formula.

    Args:
        f: a function or a network. Its kth derivative may be discontinuous.
        domain: an interval. The default is the domain of the network f.
        k: the power of the ReLU.
        knots: the number of cells, with one neuron each.

    Returns:
        The representation. Its `seminorm` is the total variation of f⁽ᵏ⁾ / k! with the interval mapped to
        (−1, 1), which is a lower bound on the variation norm.
    """
    region = resolve_region(f, domain)
    k = arguments.validate_integer("k", k, 0, MAX_RELU_POWER)
    if region.dimension != 1:
        raise ValueError(f"`domain` must be an interval, not of dimension {region.dimension}. Use `radon`.")
    edges = np.linspace(-1, 1, arguments.validate_integer("knots", knots, 2, MAX_KNOTS) + 1)
    derivatives = evaluate_jets("f", get_function(f), (region.center + region.scale * edges)[None], k)
    derivatives = derivatives * region.scale ** np.arange(k + 1)[:, None]
    _validate_continuity(derivatives, 2 / knots)
    return Integral(Target(f, region), np.ones((1, 1)), np.ones(1), derivatives[:, None])


def radon(f: Any, domain: Domain | None = None, k: int = 1, *, knots: int = 96) -> Integral:
    """Represent f in 2D or 3D as a ReLU(k) network, by filtered back-projection.

    Args:
        f: a function that is smooth on ℝᵈ and decays away from `domain`.
        domain: a 2D or 3D region. The default is the domain of the network f.
        k: the power of the ReLU.
        knots: the number of neurons per direction.

    Returns:
        The representation. ω and −ω give the same ridge functions, so its directions cover half the sphere.
        Their number follows from the bandwidth of f.
    """
    region = resolve_region(f, domain)
    k = arguments.validate_integer("k", k, 0, MAX_RELU_POWER)
    if region.dimension not in (2, 3):
        raise ValueError(f"`domain` must have 2 or 3 dimensions, not {region.dimension}. In 1D, use `peano`.")
    edges = np.linspace(-1, 1, arguments.validate_integer("knots", knots, 2, MAX_KNOTS) + 1)
    with threads.limit_blas_threads():
        directions, weights, profiles = compute_ridge_profiles(
            get_function(f), region, k, edges, MAX_NEURONS // knots
        )
    target = Target(f, region, point_count=VALIDATION_POINT_COUNT // 2)
    return Integral(target, directions, weights, profiles)


def _validate_continuity(derivatives: np.ndarray, spacing: float) -> None:
    """Check that each derivative integrates to the previous one, as autodiff omits the delta of a jump."""
    for order, (values, slopes) in enumerate(zip(derivatives[:-1], derivatives[1:], strict=True)):
        trapezoid_error = np.abs(np.diff(values) - spacing * (slopes[1:] + slopes[:-1]) / 2).max()
        rounding_error = 1e3 * get_machine_epsilon() * np.abs(derivatives).max()
        if trapezoid_error > spacing * np.abs(np.diff(slopes)).max() + rounding_error:
            raise ValueError(
                f"Derivative {order} of `f` is discontinuous, so the variation norm is infinite for `k` > "
                f"{order}. If it is continuous but steep, increase `knots`."
            )


def _build_parameter_grid(directions: np.ndarray, biases: np.ndarray) -> np.ndarray:
    """Combine every direction with every bias, in an array of shape (directions · biases, d + 1)."""
    return np.column_stack([np.repeat(directions, len(biases), axis=0), np.tile(biases, len(directions))])


def _represent_polynomial(
    directions: np.ndarray, endpoint_derivatives: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Represent Σ endpoint_derivatives[j, i] (ωᵢ·y + 1)ʲ / j! by neurons with knots outside the unit ball.

    Returns:
        The parameters and the coefficients of the representation of minimum ℓ¹ norm.
    """
    from scipy.optimize import linprog  # Imported lazily, because scipy.optimize is slow to import.

    k = len(endpoint_derivatives) - 1
    candidates = _build_parameter_grid(
        np.vstack([directions, -directions]), np.linspace(MAX_BIAS, 1, 2 * k + 1)
    )
    # Both sides are polynomials of degree k, so it suffices to match their derivatives at the center.
    center_derivatives = [
        sum(endpoint_derivatives[i] / math.factorial(i - j) for i in range(j, k + 1)) for j in range(k + 1)
    ]
    target_jet = np.concatenate(
        [center_derivatives[j] @ jets.compute_monomials(directions, j) for j in range(k + 1)]
    )
    candidate_jets = np.hstack(
        [
            math.perm(k, j) * candidates[:, -1:] ** (k - j) * jets.compute_monomials(candidates[:, :-1], j)
            for j in range(k + 1)
        ]
    )
    scale = np.abs(target_jet).max() or 1.0
    constraint_matrix = np.vstack([candidate_jets, -candidate_jets]).T
    # The unknowns are the positive and the negative parts of the coefficients.
    parts = linprog(np.ones(2 * len(candidates)), A_eq=constraint_matrix, b_eq=target_jet / scale).x
    coefficients = scale * (parts[: len(candidates)] - parts[len(candidates) :])
    return candidates[coefficients != 0], coefficients[coefficients != 0]
