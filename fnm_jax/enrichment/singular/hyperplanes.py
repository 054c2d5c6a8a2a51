"""Steep ridges along lines and planes on which the residual is concentrated, as at a kink in the data."""

import dataclasses
from typing import NamedTuple

import numpy as np

from fnm_jax.dictionaries.elements import RidgeElements
from fnm_jax.dictionaries.ridges import Tanh
from fnm_jax.domains.domain import Domain
from fnm_jax.enrichment.proposals import Proposal, draw_equations
from fnm_jax.enrichment.singular.layer_rule import interleave_nodes
from fnm_jax.quadrature.monte_carlo import draw_shifted_sobol_points
from fnm_jax.quadrature.rule import Nodes, Rule
from fnm_jax.strong_form.sampling import ErrorIndicator


class Hyperplane(NamedTuple):
    """A line or a plane.

    Attributes:
        origin: a point on it.
        axes: orthonormal rows, of which the first is its normal.
        width: the distance from it within which the residual lies.
    """

    origin: np.ndarray
    axes: np.ndarray
    width: float

    def measure_offsets(self, points: np.ndarray) -> np.ndarray:
        """Return the signed distances of `points`, of shape (points, d)."""
        return (points - self.origin[None]) @ self.axes[0]


@dataclasses.dataclass
class HyperplaneProposal(Proposal):
    """Sigmoids that are steep across a hyperplane, which random sample consensus finds in the residual.

    Attributes:
        hyperplanes: those found so far. Candidates follow the last.
        trial_count: the number of random hyperplanes, each through d points of large residual.
        band_fraction: a point is near one within this fraction of the domain's size.
        min_share: a hyperplane counts only if this fraction of the squared residual is near it,
        min_spread: and the standard deviation of that along it is this fraction of the domain's size.
        refinement_steps: how often the hyperplane is fitted again to the residual that is near it.
        width_ratio: the steepest candidate rises over this fraction of the hyperplane's `width`.
    """

    domain: Domain
    hyperplanes: list[Hyperplane] = dataclasses.field(default_factory=list)
    min_support: float = 6.0
    trial_count: int = 64
    band_fraction: float = 0.04
    min_share: float = 0.2
    min_spread: float = 0.15
    refinement_steps: int = 4
    width_ratio: float = 0.2

    def __post_init__(self) -> None:
        self.elements = Tanh().build_elements(self.domain, 0, bounded=False)
        self._band_width = self.band_fraction * self.domain.half_diagonal

    def update_hyperplanes(self, indicator: ErrorIndicator) -> None:
        """Add the hyperplane of this residual, if it has one. It replaces an earlier one that it is near."""
        found = self._find_hyperplane(indicator)
        if found is None:
            return
        probes = found.origin[None] + self.domain.half_diagonal * self.min_spread * np.vstack(
            [found.axes[1:], -found.axes[1:]]
        )
        is_near = lambda other: abs(other.measure_offsets(probes)).max() < self._band_width
        width = min([found.width, *(other.width for other in self.hyperplanes if is_near(other))])
        self.hyperplanes = [other for other in self.hyperplanes if not is_near(other)] + [
            found._replace(width=width)
        ]

    def draw(
        self, rng: np.random.Generator, count: int, indicator: ErrorIndicator, existing: np.ndarray
    ) -> np.ndarray:
        plane, ridges, size = self.hyperplanes[-1], self.elements, self.domain.half_diagonal
        assert isinstance(ridges, RidgeElements)
        widths = np.exp(rng.uniform(np.log(self.width_ratio * plane.width), np.log(size / 2), (count, 1)))
        # Tilted copies combine to an amplitude that varies along the hyperplane.
        gradients = plane.axes[:1] / widths + rng.standard_normal((count, len(plane.axes))) / size / 2
        biases = gradients @ (np.asarray(ridges.center) - plane.origin) + rng.standard_normal(count)
        return np.column_stack([gradients * np.asarray(ridges.scale)[None], biases])

    def _find_hyperplane(self, indicator: ErrorIndicator) -> Hyperplane | None:
        points, squares = indicator.points[indicator.is_interior], indicator.squares[indicator.is_interior]
        # Without the limit, a few outliers would decide.
        weights = np.minimum(squares, np.quantile(squares, 0.99))
        if not weights.any():
            return None
        dimension, size = points.shape[1], self.domain.half_diagonal
        indices = draw_equations(np.random.default_rng(0), weights, self.trial_count * dimension, power=1)
        vertices = points[indices].reshape(-1, dimension, dimension)
        normals = np.linalg.svd(vertices - vertices[:, :1])[2][:, -1]
        distances = abs(normals @ points.T - np.sum(normals * vertices[:, 0], axis=1, keepdims=True))
        is_near = distances < self._band_width
        near_weights = weights * is_near[(is_near @ weights).argmax()]
        for _ in range(self.refinement_steps):
            origin = np.average(points, 0, near_weights)
            offsets = points - origin[None]
            variances, axes = np.linalg.eigh(
                offsets.T @ (near_weights[:, None] * offsets) / near_weights.sum()
            )
            distances = abs(offsets @ axes[:, 0])
            near_weights = weights * (distances < self._band_width)
        is_flat = (
            near_weights.sum() > self.min_share * indicator.squares.sum()
            and variances[1] > (self.min_spread * size) ** 2
        )
        # Other families resolve a residual along the boundary.
        sides = origin[None] + 2 * self._band_width * np.outer([-1, 1], axes[:, 0])
        if not (is_flat and self.domain.inside(sides).all()):
            return None
        median = np.quantile(distances, 0.5, weights=near_weights, method="inverted_cdf")
        return Hyperplane(origin, axes.T, max(float(median), 1e-6 * size))


@dataclasses.dataclass(frozen=True)
class HyperplaneRule(Rule):
    """A rule with some of its interior points moved toward hyperplanes, at log-uniform distances.

    Attributes:
        moved_fraction: the fraction of the points that is moved.
        min_distance_ratio: their least distance, per `width` of the hyperplane.
        max_distance_fraction: their largest distance, per size of the domain.
    """

    graded: Rule
    hyperplanes: tuple[Hyperplane, ...]
    moved_fraction: float = 0.5
    min_distance_ratio: float = 0.05
    max_distance_fraction: float = 0.1

    def boundary(self, domain: Domain, rng: np.random.Generator) -> Nodes:
        return self.graded.boundary(domain, rng)

    def interior(self, domain: Domain, rng: np.random.Generator) -> Nodes:
        bulk = self.graded.interior(domain, rng)
        count, size = len(bulk.points), domain.half_diagonal
        unit_points = 2 * draw_shifted_sobol_points(2 * count, domain.dimension + 1, rng) - 1
        indices = ((unit_points[:, -1] + 1) / 2 * len(self.hyperplanes)).astype(int)
        origins, axes, widths = (np.array(field)[indices] for field in zip(*self.hyperplanes, strict=True))
        # The hyperbolic sine is uniform up to the least distance, and log-uniform beyond.
        min_distances = self.min_distance_ratio * widths
        depths = np.arcsinh(self.max_distance_fraction * size / min_distances)
        coordinates = size * unit_points[:, :-1] + np.einsum(
            "pij,pj->pi", axes, domain.center[None] - origins
        )
        coordinates[:, 0] = min_distances * np.sinh(depths * unit_points[:, 0])
        points = origins + np.einsum("pij,pi->pj", axes, coordinates)
        measures = (
            2 * depths * np.hypot(coordinates[:, 0], min_distances) * (2 * size) ** (domain.dimension - 1)
        )
        kept = np.flatnonzero(domain.inside(points))[: int(self.moved_fraction * count)]
        if not len(kept):
            return bulk
        weights = measures[kept] * len(self.hyperplanes) / (kept[-1] + 1)
        return interleave_nodes(
            bulk, bulk.select(slice(len(kept)))._replace(points=points[kept], weights=weights)
        )
