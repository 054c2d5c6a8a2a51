"""Where a problem's solution may be singular, and the graded collocation points that resolve it there."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np
from scipy.spatial import KDTree

from fnm_jax.domains.ball import Ball
from fnm_jax.domains.box import Box
from fnm_jax.domains.domain import Chart, Domain
from fnm_jax.domains.edges import find_straight_edges
from fnm_jax.enrichment.singular.layer_rule import BoundaryLayerRule
from fnm_jax.enrichment.singular.rays import PROBE_RADIUS_FRACTION, Ray, find_ray
from fnm_jax.networks.network import has_many_subdomains
from fnm_jax.problems.boundary import sample_traces
from fnm_jax.problems.boundary_layers import compute_layer_thicknesses
from fnm_jax.problems.elliptic import Elliptic
from fnm_jax.problems.features.search import add_feature_centers
from fnm_jax.problems.piecewise import Piecewise
from fnm_jax.problems.smoothness import find_boundary_jumps
from fnm_jax.problems.systems.complex_elliptic import ComplexElliptic
from fnm_jax.problems.systems.elasticity import Elasticity
from fnm_jax.problems.systems.problem import SystemProblem
from fnm_jax.quadrature.automatic import PROBE_RULE
from fnm_jax.quadrature.graded import (
    MAX_SUBDIVISION_DIMENSION,
    GradedRule,
    RefinementCenters,
    Subdivision,
    compute_segment_distances,
)
from fnm_jax.quadrature.monte_carlo import MonteCarlo
from fnm_jax.quadrature.rule import Nodes, Rule
from fnm_jax.runtime.compiled import get_machine_epsilon
from fnm_jax.strong_form.analysis import StrongFormAnalysis
from fnm_jax.strong_form.balances import Sectors, find_free_sectors
from fnm_jax.strong_form.loads import is_inside
from fnm_jax.strong_form.sampling import (
    TILES_PER_BATCH,
    ErrorIndicator,
    compute_boundary_fraction,
    count_points,
)
from fnm_jax.strong_form.system import CollocationSystem

# The boundary's fraction of the equations where most neurons are singular outside it, by dimension.
BOUNDARY_FRACTIONS = {1: 0.125, 2: 0.55, 3: 0.6}


@dataclasses.dataclass
class SingularityAnalysis:
    """The subdomains, corners, edges and boundary layers of a problem.

    Attributes:
        norm: the norm of the solve, "L2" or "energy".
        materials: the subdomains before any cut into patches, whose own corners are not singular.
        max_edges: in 3D, only this many of the longest edges get line sources.
        max_norm_corners: the validation norm is graded toward at most this many corners.
        max_weight_exponent: errors near a Dirichlet boundary are discounted by at most this power of the
            distance. It must stay below the singular exponent, which is at least 1 at a convex corner.
        feature_point_ratio: the small features of the data get this many points for each other point.
        neurons_per_center: with many subdomains, one refinement center stands for so many broad neurons.
    """

    strong_form: StrongFormAnalysis
    norm: str
    materials: Sequence[Domain] | None = None
    max_edges: int = 256
    max_norm_corners: int = 32
    max_weight_exponent: float = 0.8
    feature_point_ratio: float = 0.3
    neurons_per_center: int = 4

    def __post_init__(self) -> None:
        self.problem = self.strong_form.problem
        self.partition = self.strong_form.partition if self.strong_form.has_interfaces else None
        domain, half_order = self.problem.domain, self.problem.half_order
        self.subdomains = [domain] if self.partition is None else self.partition.subdomains
        self.size, self.dimension = domain.half_diagonal, domain.dimension
        self.is_gradable = self.dimension <= MAX_SUBDIVISION_DIMENSION
        self._boundary_charts = [
            *domain.boundary_charts(),
            *(self.partition.interfaces if self.partition else ()),
        ]
        has_corners = self.dimension == 2 and half_order > 0
        has_edges = self.dimension == 3 and half_order == 1
        self.corners = self._find_corners() if has_corners else np.zeros((0, self.dimension))
        self.edges = self._find_edges() if has_edges else np.zeros((0, 2, 3))
        # The sides of an interface are told apart by an offset, which the finest scale must stay well above.
        self.min_length = 1e3 * get_machine_epsilon() * (self.size + np.abs(domain.center).max())
        self.min_length += 0 if self.partition is None else 50 * self.partition.interface_offset
        rng = np.random.default_rng(0)
        no_centers = RefinementCenters(self.corners[:0], np.zeros(0))
        centers = self._add_feature_centers(no_centers, np.ones(1))
        boundary = self._subdivide_boundary(self._boundary_charts, centers, 1)
        self.boundary_nodes = boundary.sample_nodes(max(1024, 32 * len(self.subdomains)), rng)
        self.point_clouds = [
            MonteCarlo(1024).interior(subdomain, rng).points for subdomain in self.subdomains
        ]
        thicknesses = self.compute_layer_thicknesses(self.boundary_nodes)
        self.has_boundary_layers = self.is_gradable and bool(np.isfinite(thicknesses).any())
        self._bounds = np.array([(part.lower, part.upper) for part in self.subdomains]).swapaxes(0, 1)
        self._rays = dict[int, list[Ray]]()

    @functools.cached_property
    def is_polyharmonic(self) -> bool:
        """Whether fundamental solutions solve the homogeneous equation in each subdomain."""
        problem = self.problem
        if isinstance(problem, Elasticity):
            return not any(
                map(callable, [*_collect_values(problem.young), *_collect_values(problem.poisson)])
            )
        if not isinstance(problem, Elliptic) or problem.advection is not None:
            return False
        reactions = _collect_values(problem.reaction)
        is_constant = not any(map(callable, [*_collect_values(problem.diffusion), *reactions]))
        return is_constant and not any(np.any(value) for value in reactions)

    @functools.cached_property
    def helmholtz_wavenumbers(self) -> np.ndarray | None:
        """For each subdomain, the real k of a complex problem whose operator there is −a(Δ + k²); or None."""
        problem = self.problem
        if not isinstance(problem, ComplexElliptic) or self.dimension not in (2, 3):
            return None
        wavenumbers = [problem.find_wavenumber(cloud) for cloud in self.point_clouds]
        return np.array(wavenumbers) if all(wavenumbers) else None

    @property
    def has_peaks(self) -> bool:
        """Whether the data has a small feature in the interior that is not a subdomain."""
        features, enclosed_features = self.strong_form.features, self.strong_form.enclosed_features
        return any(not feature.is_boundary and feature not in enclosed_features for feature in features)

    @functools.cached_property
    def needs_interior_sources(self) -> np.ndarray:
        """For each subdomain, whether its equation may have a local residual that exterior sources leave.

        A polyharmonic equation with a constant source has a polynomial particular solution, so it has none.
        """
        problem = self.problem
        if self.has_peaks or self.partition is None or not self.is_polyharmonic:
            return np.ones(len(self.subdomains), bool)
        if isinstance(problem, Elasticity):
            return np.full(len(self.subdomains), any(map(callable, _collect_values(problem.body_force))))
        assert isinstance(problem, Elliptic)
        return np.array([np.ptp(problem.sample_source(cloud)) > 0 for cloud in self.point_clouds])

    @functools.cached_property
    def sectors(self) -> Sectors | None:
        """The sectors around a plate's free corners, which get a balance of forces."""
        problem = self.problem
        is_plate = isinstance(problem, Elliptic) and (problem.half_order, self.dimension) == (2, 2)
        if not is_plate or not self.strong_form.linear or self.partition is not None:
            return None
        sectors = find_free_sectors(problem)
        return sectors if len(sectors.tips) else None

    @functools.cached_property
    def corner_spacings(self) -> np.ndarray:
        """For each corner or edge, the distance over which it dominates the solution.

        It skips the nearest corner, since the two corners of a chamfer act as one at larger scales.
        """
        return self._measure_neighbor_distances(2)

    def compute_layer_thicknesses(self, nodes: Nodes) -> np.ndarray:
        return compute_layer_thicknesses(self.problem, nodes, self.size)

    def label_boundary_nodes(self, nodes: Nodes) -> np.ndarray:
        """Return the subdomain that each node bounds."""
        if self.partition is None:
            return np.zeros(len(nodes.points), int)
        return self.partition.labels(nodes.points - self.partition.interface_offset * nodes.normals)

    def find_nearest_corners(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each point's distance to the nearest corner or edge, and the index of that."""
        if self.dimension == 2:
            return KDTree(self.corners).query(points)
        distances = compute_segment_distances(self.edges, points)
        return distances.min(axis=0), distances.argmin(axis=0)

    def is_patch_edge(self, index: int) -> bool:
        """Return whether an edge bounds a patch of the boundary data, so that its face extends beyond it."""
        patches = (feature.edges for feature in self.strong_form.features if feature.edges is not None)
        return any((edges == self.edges[index]).all(axis=(1, 2)).any() for edges in patches)

    def get_rays(self, index: int) -> list[Ray]:
        """Return the ray of each subdomain that meets at one corner or edge."""
        if index not in self._rays:
            if self.dimension == 2:
                origin, plane = self.corners[index], np.eye(2)
            else:
                edge = self.edges[index]
                origin, plane = edge.mean(axis=0), np.linalg.svd(np.diff(edge, axis=0))[2][1:]
            lengths = self.clearances[index], self.corner_spacings[index]
            lower, upper = self._bounds
            is_near = (abs(origin - np.clip(origin, lower, upper)) <= PROBE_RADIUS_FRACTION * lengths[0]).all(
                axis=1
            )
            labels = np.flatnonzero(is_near).tolist()
            rays = (find_ray(origin, plane, *lengths, self.subdomains[label], label) for label in labels)
            self._rays[index] = [ray for ray in rays if ray]
        return self._rays[index]

    def build_system(
        self,
        centers: RefinementCenters,
        broad_counts: np.ndarray,
        tile_count: int = TILES_PER_BATCH,
        *,
        favors_boundary: bool = True,
        sampling_centers: Sequence[RefinementCenters] = (),
    ) -> CollocationSystem:
        """Return the equations for local neurons at `centers`, and so many others in each subdomain.

        `sampling_centers` attract points too, but do not change the equations' weights.
        """
        half_order = self.problem.half_order
        centers = self._add_feature_centers(centers, broad_counts)
        if has_many_subdomains(self.partition):
            broad_counts = broad_counts / 2
            centers = centers.join(self._locate_broad_neurons(broad_counts))
        fraction = compute_boundary_fraction(self.problem)
        if favors_boundary and half_order:
            fraction = BOUNDARY_FRACTIONS.get(self.dimension, fraction) / (1 + self.has_boundary_layers)
        all_centers = functools.reduce(RefinementCenters.join, sampling_centers, centers)
        boundary = self._subdivide_boundary(self._boundary_charts, all_centers, broad_counts.sum())
        interior = self._subdivide_interior(all_centers, broad_counts)
        rule = self._add_layer_points(
            GradedRule(interior, boundary, *count_points(self.problem, fraction, tile_count))
        )
        return CollocationSystem(self.strong_form, rule, centers, self._weight_exponent, self.sectors)

    def build_uniform_indicator(self) -> ErrorIndicator:
        """Return an indicator that marks every boundary equally, and the interior a tenth as much."""
        clouds = [cloud[: 1 + len(cloud) // len(self.subdomains)] for cloud in self.point_clouds]
        interior_labels = np.repeat(np.arange(len(clouds)), [*map(len, clouds)])
        labels = np.concatenate([interior_labels, self.label_boundary_nodes(self.boundary_nodes)])
        is_interior = np.arange(len(labels)) < len(interior_labels)
        points = np.vstack([*clouds, self.boundary_nodes.points])
        return ErrorIndicator(points, labels, is_interior, np.where(is_interior, 0.1, 1.0))

    def build_norm_rule(self, point_count: int = 2**13) -> Rule:
        """Return a rule to measure with, which sees every subdomain, and five decades at each corner."""
        corners, scales = self.corners[: self.max_norm_corners], self.size * 0.1 ** np.arange(1, 6)
        centers = RefinementCenters(np.repeat(corners, len(scales), axis=0), np.tile(scales, len(corners)))
        broad_counts = np.full(len(self.subdomains), 1 + 2 * len(centers.widths))
        centers = self._add_feature_centers(centers, broad_counts)
        boundary = self._subdivide_boundary(self.problem.domain.boundary_charts(), centers, broad_counts[0])
        interior = self._subdivide_interior(centers, broad_counts)
        return self._add_layer_points(GradedRule(interior, boundary, point_count, point_count // 8))

    @functools.cached_property
    def clearances(self) -> np.ndarray:
        """For each corner or edge, the distance to the nearest other one."""
        return self._measure_neighbor_distances(1)

    @functools.cached_property
    def _weight_exponent(self) -> float:
        problem, domain = self.problem, self.problem.domain
        if (problem.half_order, self.norm, self.partition) != (1, "L2", None) or self.dimension == 1:
            return 0.0
        nodes = PROBE_RULE.boundary(domain, np.random.default_rng(0))
        if isinstance(problem, SystemProblem) and self.strong_form.structure:
            is_dirichlet = self.strong_form.structure.select_dirichlet(problem.select_essential(nodes))
        else:
            is_dirichlet = sample_traces(problem.boundary, domain, nodes, 1).essential
        has_mixed_conditions = not is_dirichlet.all()
        # A re-entrant corner at most halves the singular exponent, and so does a change of condition.
        return self.max_weight_exponent / 2 ** (has_mixed_conditions + (not isinstance(domain, Box | Ball)))

    def _add_feature_centers(self, centers: RefinementCenters, broad_counts: np.ndarray) -> RefinementCenters:
        total_weight = self.feature_point_ratio * (centers.weights.sum() + broad_counts.sum())
        return add_feature_centers(centers, self.strong_form.features, total_weight)

    def _locate_broad_neurons(self, counts: np.ndarray) -> RefinementCenters:
        """Return centers for so many broad neurons of each subdomain, at the scale of its thickness.

        They give a small subdomain enough points on both sides of its interfaces.
        """
        center_counts = np.ceil(counts / self.neurons_per_center).astype(int)
        points = [cloud[:count] for cloud, count in zip(self.point_clouds, center_counts, strict=True)]
        repeats = [*map(len, points)]
        widths, weights = (np.repeat(values, repeats) for values in (self._thicknesses, counts / repeats))
        return RefinementCenters(np.vstack(points), widths, weights=weights)

    @functools.cached_property
    def _thicknesses(self) -> np.ndarray:
        """For each subdomain, the radius of a ball with the same ratio of volume to surface."""
        surfaces = [sum(chart.measure for chart in part.boundary_charts()) for part in self.subdomains]
        return self.dimension * np.array([part.volume for part in self.subdomains]) / surfaces

    def _measure_neighbor_distances(self, rank: int) -> np.ndarray:
        distances = KDTree(self.corners).query(self.corners, [1 + rank])[0][:, 0]
        half_lengths = np.linalg.norm(self.edges[:, 1] - self.edges[:, 0], axis=1) / 2
        return np.minimum(self.size, np.concatenate([distances, half_lengths]))

    def _subdivide_boundary(
        self, charts: Sequence[Chart], centers: RefinementCenters, count: float
    ) -> Subdivision:
        return Subdivision(charts, np.full(len(charts), count / len(charts)), centers, self.size)

    def _subdivide_interior(self, centers: RefinementCenters, broad_counts: np.ndarray) -> Subdivision:
        charts = [subdomain.interior_charts() for subdomain in self.subdomains]
        chart_counts = [*map(len, charts)]
        quotas = np.repeat(broad_counts / chart_counts, chart_counts)
        return Subdivision([chart for part in charts for chart in part], quotas, centers, self.size)

    def _add_layer_points(self, rule: GradedRule) -> Rule:
        return BoundaryLayerRule(rule, self.problem) if self.has_boundary_layers else rule

    def _find_edges(self) -> np.ndarray:
        patch_edges = [feature.edges for feature in self.strong_form.features if feature.edges is not None]
        edges = np.vstack([*map(find_straight_edges, self.subdomains), *patch_edges])
        edges = edges[self._find_distinct(edges.mean(axis=1))]
        return edges[np.argsort(-np.linalg.norm(edges[:, 1] - edges[:, 0], axis=1))[: self.max_edges]]

    def _find_corners(self) -> np.ndarray:
        """Return the corners of the domain and its subdomains, and the jumps of the boundary data."""
        problem, domain = self.problem, self.problem.domain
        parts = [
            shape.find_corners().points
            for shape in dict.fromkeys([domain, *(self.materials or self.subdomains)])
        ]
        if problem.periodic_axes and problem.half_order > 1:
            # Sources there could hide a point force, which no equation rules out on a periodic face.
            parts = [np.zeros((0, 2))]
        positions = (load.position for load in self.strong_form.loads.subtracted)
        parts += [position for position in positions if not is_inside(position, self.subdomains)]
        if any(map(callable, jax.tree.leaves(problem.boundary))):
            parts.append(find_boundary_jumps(self._sample_conditions, domain))
        points = np.vstack(parts)
        return points[self._find_distinct(points)]

    def _sample_conditions(self, nodes: Nodes) -> np.ndarray:
        """Return values of shape (points, entries) that jump where the boundary conditions do."""
        problem = self.problem
        if isinstance(problem, SystemProblem):
            return problem.sample_boundary_values(nodes)
        return np.vstack(sample_traces(problem.boundary, problem.domain, nodes, problem.half_order)).T

    def _find_distinct(self, points: np.ndarray) -> np.ndarray:
        duplicates = KDTree(points).query_pairs(1e-9 * self.size, output_type="ndarray")[:, 1]
        return np.delete(np.arange(len(points)), duplicates)


def _collect_values(datum: object) -> list:
    if not isinstance(datum, Piecewise | dict):
        return [datum]
    values = datum.values if isinstance(datum, Piecewise) else datum.values()
    return [leaf for value in values for leaf in _collect_values(value)]
