"""Local candidates: fundamental solutions, line source potentials and boundary layer elements."""

import abc
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial import KDTree

from fnm_jax.dictionaries import line_sources
from fnm_jax.dictionaries.boundary_layers import BoundaryLayerElements
from fnm_jax.dictionaries.elements import Elements
from fnm_jax.dictionaries.fundamental_solutions import FundamentalSolutions
from fnm_jax.dictionaries.helmholtz_sources import HelmholtzSources
from fnm_jax.dictionaries.line_sources import LineSourcePotentials
from fnm_jax.enrichment.proposals import Proposal, attach_labels, detach_labels, draw_equations
from fnm_jax.enrichment.singular.analysis import SingularityAnalysis
from fnm_jax.enrichment.singular.rays import Ray, place_segments
from fnm_jax.inputs import data
from fnm_jax.networks.network import Network
from fnm_jax.problems.elliptic import Elliptic
from fnm_jax.problems.systems.complex_elliptic import ComplexElliptic
from fnm_jax.quadrature.graded import RefinementCenters, RefinementEdges
from fnm_jax.quadrature.rule import Nodes
from fnm_jax.runtime.compiled import get_machine_epsilon
from fnm_jax.strong_form.operators import is_anisotropic, sample_diffusion_matrices
from fnm_jax.strong_form.sampling import ErrorIndicator


class Sources(NamedTuple):
    """Fundamental solutions in the user's coordinates. `feet` are points of their subdomains nearby."""

    feet: np.ndarray
    positions: np.ndarray
    softenings: np.ndarray
    powers: np.ndarray
    labels: np.ndarray


def concatenate_sources(parts: Sequence[Sources]) -> Sources:
    return Sources(*map(np.concatenate, zip(*parts, strict=True)))


@dataclasses.dataclass
class LocalProposal[Family: Elements](Proposal):
    """Candidates whose scale may be far below the domain's, so that the points must follow them.

    Attributes:
        candidates_per_neuron: about one in so many candidates will be selected.
        boundary_nodes: points on the boundaries of the subdomains, as dense as the collocation points.
        refinement_range: a candidate's scale per spacing of the neurons there is log-uniform in this.
        corner_zone: a corner is marked for the residual within this fraction of the way to the next ones.
        depth_increment: in one step, sources may come closer to a corner by e to this power.
        max_deflection: they leave its ray by up to this fraction of the angle to the boundary.
        reentrant_weight: a re-entrant corner gets this many times the candidates for the same residual,
            because least squares spreads its residual to the other corners.
        max_classified_corners: so many corners, those with the largest residuals, are tested for that.
        max_spacing_fraction: the spacing of the neurons counts as at most this fraction of the domain's size.
        min_boundary_weight: this fraction of any squared boundary residual counts for the nearest corner.
        quantile_exponent: uniform quantiles on a ray are raised to this power, toward the corner.
    """

    analysis: SingularityAnalysis
    candidates_per_neuron: int = 3
    min_support: float = 6.0
    refinement_range: tuple[float, float] = (1.5, 8.0)
    corner_zone: float = 0.3
    depth_increment: float = 6.0
    max_deflection: float = 0.3
    reentrant_weight: float = 6.0
    max_classified_corners: int = 64
    max_spacing_fraction: float = 0.3
    min_boundary_weight: float = 0.3
    quantile_exponent: float = 1.5

    def __post_init__(self) -> None:
        self.family = self._build_family()
        partition = self.analysis.strong_form.partition
        self.elements = partition.restrict_elements(self.family) if partition else self.family
        self.boundary_nodes = self.analysis.boundary_nodes

    def build_empty(self) -> np.ndarray:
        """Return the parameters of no neuron."""
        return np.zeros((0, len(self.elements.manifold.get_step_scales(1))))

    @abc.abstractmethod
    def _build_family(self) -> Family: ...

    @abc.abstractmethod
    def locate(self, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the points at which these neurons vary fastest, and their length scales there."""

    def _draw_scales(self, rng: np.random.Generator, feet: np.ndarray, existing: np.ndarray) -> np.ndarray:
        """Return a length scale for a candidate at each of `feet`. It is small where those are dense."""
        expected_feet = feet[:: self.candidates_per_neuron]
        neighbors = np.unique(np.vstack([expected_feet, self.locate(existing)[0]]), axis=0)
        max_spacing = self.max_spacing_fraction * self.analysis.size
        spacings = np.minimum(KDTree(neighbors).query(feet, [4])[0][:, 0], max_spacing)
        scales = spacings * np.exp(rng.uniform(*np.log(self.refinement_range), len(feet)))
        return np.maximum(scales, self.analysis.min_length)

    def _draw_boundary_nodes(self, rng: np.random.Generator, points: np.ndarray) -> Nodes:
        """Return a boundary node near each point. Both sides of an interface are among the nearest."""
        nearest = KDTree(self.boundary_nodes.points).query(points, 4)[1].reshape(-1, 4)
        return self.boundary_nodes.select(nearest[np.arange(len(points)), rng.integers(4, size=len(points))])

    def _mark_corners(self, indicator: ErrorIndicator) -> tuple[np.ndarray, np.ndarray]:
        """Return the squared residual that each corner answers for, and each equation's proximity to one."""
        analysis = self.analysis
        if not len(analysis.corner_spacings):
            return np.zeros(0), np.zeros(len(indicator.squares))
        distances, nearest = analysis.find_nearest_corners(indicator.points)
        proximities = 1 / (1 + (distances / (self.corner_zone * analysis.corner_spacings[nearest])) ** 4)
        proximities *= ~(indicator.is_interior & analysis.is_polyharmonic)
        # Least squares spreads a corner's residual along the whole boundary.
        weights = np.maximum(proximities, self.min_boundary_weight * ~indicator.is_interior)
        return np.bincount(nearest, indicator.squares * weights, len(analysis.corner_spacings)), proximities

    def _draw_rays(
        self, rng: np.random.Generator, squares: np.ndarray, count: int
    ) -> Iterator[tuple[int, Ray, int]]:
        """Yield the index of a marked corner, one of its rays, and that ray's part of `count` candidates."""
        squares = squares.copy()
        for index in np.argsort(-squares)[: self.max_classified_corners].tolist():
            if any(ray.is_reentrant for ray in self.analysis.get_rays(index)):
                squares[index] *= self.reentrant_weight**2
        indices, counts = np.unique(draw_equations(rng, squares, count), return_counts=True)
        for index, corner_count in zip(indices.tolist(), counts, strict=True):
            rays = self.analysis.get_rays(index)
            ray_counts = np.bincount(rng.integers(len(rays), size=corner_count)).tolist() if rays else []
            yield from ((index, ray, n) for ray, n in zip(rays, ray_counts, strict=False) if n)

    def _draw_on_ray(
        self, rng: np.random.Generator, ray: Ray, count: int, nearest_distance: float, min_length: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return positions and their distances from the subdomain, given that of the nearest source."""
        log_depth = np.log(ray.length / min(ray.length, nearest_distance)) + self.depth_increment
        log_depth = min(log_depth, max(0.0, np.log(ray.length / min_length)))
        quantiles = ((rng.permutation(count) + rng.random(count)) / count) ** self.quantile_exponent
        return ray.place_sources(log_depth, quantiles, self.max_deflection * rng.uniform(-1, 1, count))


@dataclasses.dataclass
class SourceProposal(LocalProposal[FundamentalSolutions]):
    """The method of fundamental solutions: sources at corners, beyond the boundary, or softened inside.

    Attributes:
        min_clearance: an exterior source keeps this fraction of its distance from every other boundary.
        max_backtracking_steps: how often that distance is shortened by the same factor, at most.
        exterior_width_ratio: the finest grading around an exterior source, per its distance from a boundary.
        min_concentration: in 3D, interior sources are proposed only for a residual that is this concentrated.
            A diffuse one is left to the cosines, which converge faster.
    """

    min_clearance: float = 0.75
    max_backtracking_steps: int = 40
    exterior_width_ratio: float = 0.25
    min_concentration: float = 0.7

    def _build_family(self) -> FundamentalSolutions:
        analysis, problem = self.analysis, self.analysis.problem
        self._is_anisotropic = isinstance(problem, Elliptic) and is_anisotropic(
            problem, np.vstack(analysis.point_clouds)
        )
        self._power_count = max(problem.half_order, 1)
        # Where sources do not solve the equation, two higher powers correct for its other terms.
        self.power_weights = np.array([1.0] * self._power_count + [0.6, 0.3] * (not analysis.is_polyharmonic))
        if analysis.helmholtz_wavenumbers is not None:
            self.power_weights = np.ones(1)
            return HelmholtzSources.from_domain(problem.domain)
        return FundamentalSolutions.from_domain(problem.domain, anisotropic=self._is_anisotropic)

    @property
    def unit_strength(self) -> float:
        """The coefficient of the fundamental solution of a unit load, where the leading coefficient is 1."""
        return self.family.unit_strength(self._power_count)

    def locate(self, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        positions, softenings = self.decode(parameters)
        if self.analysis.partition is None or softenings.all():
            return positions, softenings
        # An exterior source may lie in another subdomain, where it is zero and needs no points.
        distances = KDTree(np.vstack([self.boundary_nodes.points, self.analysis.corners])).query(positions)[0]
        return positions, np.where(softenings > 0, softenings, self.exterior_width_ratio * distances)

    def decode(self, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the positions and the softenings of these sources. An exterior one has no softening."""
        dimension = self.analysis.dimension
        scaled = np.asarray(self.family.radius) * parameters[:, : dimension + 1]
        return np.asarray(self.family.center) + scaled[:, :-1], scaled[:, -1]

    def draw(
        self, rng: np.random.Generator, count: int, indicator: ErrorIndicator, existing: np.ndarray
    ) -> np.ndarray:
        return self.encode(self._draw_sources(rng, count, indicator, existing))

    def _draw_sources(
        self, rng: np.random.Generator, count: int, indicator: ErrorIndicator, existing: np.ndarray
    ) -> Sources:
        analysis = self.analysis
        corner_squares, proximities = self._mark_corners(indicator)
        far_squares = indicator.squares * (1 - proximities)
        is_inner = indicator.is_interior | (analysis.dimension == 1)
        exterior_squares, interior_squares = far_squares * ~is_inner, far_squares * is_inner
        if analysis.dimension > 1:
            interior_squares = interior_squares * analysis.needs_interior_sources[indicator.labels]
        if analysis.dimension > 2:
            is_local = analysis.has_peaks or indicator.is_concentrated(self.min_concentration)
            interior_squares = interior_squares if is_local else 0 * interior_squares
        corner_total = corner_squares[: len(analysis.corners)].sum()
        totals = np.array([corner_total, exterior_squares.sum(), interior_squares.sum()])
        categories = draw_equations(rng, totals, count)
        corner_count, exterior_count, interior_count = np.bincount(categories, minlength=3).tolist()
        exterior_points = indicator.points[draw_equations(rng, exterior_squares, exterior_count)]
        parts = [self.draw_exterior(rng, exterior_points, existing)]
        interior_indices = draw_equations(rng, interior_squares, interior_count)
        parts.append(self._draw_interior(rng, interior_indices, indicator, existing))
        if len(analysis.corners):
            parts += self._draw_at_corners(rng, corner_squares, corner_count, existing)
        return concatenate_sources(parts)

    def encode(self, sources: Sources, maps: np.ndarray | None = None) -> np.ndarray:
        """Return the parameters of `sources`. An anisotropic diffusion sets the `maps` of their offsets."""
        if self._is_anisotropic:
            maps = self._compute_isotropic_maps(sources.feet, sources.labels)[0]
        wavenumbers, profiles = self.analysis.helmholtz_wavenumbers, sources.powers
        if wavenumbers is not None:
            profiles = float(self.family.radius) * wavenumbers[sources.labels.astype(int)]
        parameters = self.family.build_parameters(sources.positions, sources.softenings, profiles, maps)
        return attach_labels(self.elements, parameters, sources.labels)

    def build_load_network(self) -> Network:
        """Return the fundamental solutions of the point loads, softened by one machine epsilon."""
        analysis = self.analysis
        problem = analysis.problem
        loads = analysis.strong_form.loads.subtracted
        points = np.reshape([load.position for load in loads], (-1, analysis.dimension))
        strengths, ones = np.array([load.strength for load in loads]), np.ones(len(points))
        labels = (
            np.zeros(len(points), int) if analysis.partition is None else analysis.partition.labels(points)
        )
        if isinstance(problem, Elliptic) and len(points):
            if self._is_anisotropic:
                moduli = self._compute_isotropic_maps(points, labels)[1]
            else:
                moduli = data.sample("diffusion", problem.diffusion, points)
            strengths = strengths * self.unit_strength / moduli
        if isinstance(problem, ComplexElliptic) and len(points):
            strengths = strengths * self.unit_strength / problem.sample_isotropic_diffusion(points)
            strengths = np.column_stack([strengths.real, strengths.imag]).ravel()
            points, labels, ones = (np.repeat(array, 2, axis=0) for array in (points, labels, ones))
        softenings = get_machine_epsilon() * analysis.size * ones
        parameters = self.encode(Sources(points, points, softenings, (self._power_count - 1) * ones, labels))
        return Network(self.elements, parameters, strengths, analysis.strong_form.partition)

    def _draw_powers(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return draw_equations(rng, self.power_weights, count, power=1)

    def _draw_at_corners(
        self, rng: np.random.Generator, squares: np.ndarray, count: int, existing: np.ndarray
    ) -> Iterator[Sources]:
        positions, softenings = self.decode(existing)
        labels = detach_labels(self.elements, existing)[2]
        for _, ray, ray_count in self._draw_rays(rng, squares, count):
            is_exterior = (labels == ray.label) & (softenings == 0)
            distances = np.linalg.norm(positions[is_exterior] - ray.origin, axis=1)
            nearest_distance = distances.min(initial=np.inf)
            drawn, _ = self._draw_on_ray(rng, ray, ray_count, nearest_distance, self.analysis.min_length)
            feet, zeros = np.tile(ray.origin, (ray_count, 1)), np.zeros(ray_count)
            yield Sources(feet, drawn, zeros, self._draw_powers(rng, ray_count), ray.label + zeros)

    def _draw_interior(
        self, rng: np.random.Generator, indices: np.ndarray, indicator: ErrorIndicator, existing: np.ndarray
    ) -> Sources:
        points, powers = indicator.points[indices], np.full(len(indices), self._power_count - 1)
        return Sources(
            points, points, self._draw_scales(rng, points, existing), powers, indicator.labels[indices]
        )

    def draw_exterior(self, rng: np.random.Generator, points: np.ndarray, existing: np.ndarray) -> Sources:
        """Return sources beyond the boundary near `points`, except where there is no clearance."""
        analysis = self.analysis
        feet = self._draw_boundary_nodes(rng, points)
        labels = analysis.label_boundary_nodes(feet)
        distances, existing_labels = np.zeros(len(labels)), detach_labels(self.elements, existing)[2]
        node_labels = analysis.label_boundary_nodes(self.boundary_nodes)
        for label in np.unique(labels):
            has_label = labels == label
            neighbors = existing[existing_labels == label]
            distances[has_label] = self._draw_scales(rng, feet.points[has_label], neighbors)
            boundary_points = self.boundary_nodes.points[node_labels == label]
            distances[has_label] = self._shorten_until_clear(
                feet.select(has_label), distances[has_label], label, boundary_points
            )
        positions = feet.points + distances[:, None] * feet.normals
        sources = Sources(feet.points, positions, 0 * distances, self._draw_powers(rng, len(labels)), labels)
        return Sources(*(field[distances >= analysis.min_length] for field in sources))

    def _shorten_until_clear(
        self, feet: Nodes, distances: np.ndarray, label: int, boundary_points: np.ndarray
    ) -> np.ndarray:
        """Return the distances at which sources above `feet` are clear of a subdomain, or 0."""
        tree, pending = KDTree(boundary_points), np.arange(len(distances))
        for _ in range(self.max_backtracking_steps):
            offsets = distances[pending, None] * feet.normals[pending]
            probes = feet.points[pending] + np.array([0.5, 1, 1.5])[:, None, None] * offsets
            subdomain = self.analysis.subdomains[label]
            is_inside = subdomain.inside(np.vstack(list(probes))).reshape(3, -1).any(axis=0)
            is_too_close = tree.query(probes[1])[0] < self.min_clearance * distances[pending]
            pending = pending[is_inside | is_too_close]
            if not len(pending):
                break
            distances[pending] *= self.min_clearance
        distances[pending] = 0
        return distances

    def _compute_isotropic_maps(
        self, points: np.ndarray, labels: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return maps of determinant 1 that make the diffusion isotropic at `points`, and its size then."""
        analysis, dimension = self.analysis, self.analysis.dimension
        assert isinstance(analysis.problem, Elliptic)
        if not len(points):
            return np.zeros((0, dimension, dimension)), np.zeros(0)
        if analysis.partition is not None:
            # On an interface the material is ambiguous, so the nearest point of the subdomain is used.
            clouds = [analysis.point_clouds[int(label)] for label in labels]
            nearest = [c[np.linalg.norm(c - x, axis=1).argmin()] for c, x in zip(clouds, points, strict=True)]
            has_label = analysis.partition.compute_strict_labels(points) == labels
            is_inside = has_label & analysis.problem.domain.inside(points)
            points = np.where(is_inside[:, None], points, nearest)
        tensors = sample_diffusion_matrices(analysis.problem.diffusion, points)[:, :-1]
        moduli = np.exp(np.linalg.slogdet(tensors)[1] / dimension)
        return np.linalg.inv(np.linalg.cholesky(tensors / moduli[:, None, None])), moduli


@dataclasses.dataclass
class LineSourceProposal(LocalProposal[LineSourcePotentials]):
    """Potentials of Legendre densities on segments that run outside the straight edges in 3D.

    Attributes:
        overshoot: long segments pass the ends of their edge by this many half lengths.
        short_fraction: the fraction of segments that end with their edge, for its vertex singularities.
        degree_per_log_depth: the highest degree grows by this much as sources come e times closer.
    """

    depth_increment: float = 2.5
    overshoot: float = 0.7
    short_fraction: float = 0.3
    degree_per_log_depth: float = 1.2

    def _build_family(self) -> LineSourcePotentials:
        return LineSourcePotentials.from_domain(self.analysis.problem.domain)

    def locate(self, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        distances, indices = self._find_edges(parameters[parameters[:, 6] <= 1])
        return self.analysis.edges[indices].reshape(-1, 3), np.repeat(distances, 2)

    def locate_edges(self, parameters: np.ndarray, weights: np.ndarray) -> RefinementEdges:
        """Return the edges that these neurons resolve. Each counts with its weight."""
        distances, nearest = self._find_edges(parameters)
        indices = np.unique(nearest)
        counts = np.ceil(np.bincount(nearest, weights)[indices]).astype(int)
        widths = np.array([distances[nearest == index].min() for index in indices])
        return RefinementEdges(
            self.analysis.edges[indices], widths, self.analysis.corner_spacings[indices], counts
        )

    def draw(
        self, rng: np.random.Generator, count: int, indicator: ErrorIndicator, existing: np.ndarray
    ) -> np.ndarray:
        return self.draw_at_edges(rng, count, self._mark_corners(indicator)[0], existing)

    def draw_at_edges(
        self, rng: np.random.Generator, count: int, squares: np.ndarray, existing: np.ndarray
    ) -> np.ndarray:
        """Return at most `count` candidates, for edges with this squared residual each."""
        analysis, epsilon = self.analysis, get_machine_epsilon()
        existing_distances, existing_edges = self._find_edges(existing)
        parts = [existing[:0]]
        for index, ray, ray_count in self._draw_rays(rng, squares, count):
            edge = analysis.edges[index]
            length = np.linalg.norm(edge[1] - edge[0])
            nearest = existing_distances[existing_edges == index].min(initial=np.inf)
            min_length = self.get_min_distance(length)
            # Far from a segment, the Legendre recurrence magnifies rounding.
            max_degree = min(
                line_sources.MAX_DEGREE, np.log(epsilon) / -2 / np.log(8 * analysis.size / length)
            )
            midpoints, distances = self._draw_on_ray(rng, ray, ray_count, nearest, min_length)
            log_depth = np.log(ray.length / min(nearest, ray.length)) + self.depth_increment
            is_short = rng.random(ray_count) < self.short_fraction
            max_degrees = np.where(is_short, 1, min(max_degree, self.degree_per_log_depth * log_depth))
            degrees = rng.integers(max_degrees.astype(int) + 1)
            subdomain = analysis.subdomains[ray.label]
            # Beyond the edge of a patch, a segment would lie close to boundary points that are not graded.
            overshoot = (
                np.minimum(self.overshoot, distances / length)
                if analysis.is_patch_edge(index)
                else self.overshoot
            )
            ends, is_clear = place_segments(edge, midpoints, distances, overshoot * ~is_short, subdomain)
            parameters = attach_labels(
                self.elements, self.family.build_parameters(ends, degrees), np.full(ray_count, ray.label)
            )
            parts.append(parameters[is_clear])
        return np.vstack(parts)

    def get_min_distance(self, length: Any) -> float:
        """Return the least distance of a segment of this `length` from its edge. ξ − 1 magnifies rounding."""
        return max(self.analysis.min_length, 100 * np.sqrt(get_machine_epsilon()) * length)

    def _find_edges(self, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        midpoints = (parameters[:, :3] + parameters[:, 3:6]) / 2
        return self.analysis.find_nearest_corners(
            np.asarray(self.family.center) + np.asarray(self.family.radius) * midpoints
        )


@dataclasses.dataclass
class BoundaryLayerProposal(LocalProposal[BoundaryLayerElements]):
    """Elements that decay away from the boundary, where reaction or advection dominates diffusion.

    Attributes:
        marked_depth: the residual counts up to this many layer thicknesses from the boundary.
        thickness_deviation: the standard deviation of the logarithm of a candidate's thickness.
    """

    marked_depth: float = 10.0
    thickness_deviation: float = 0.6

    def _build_family(self) -> BoundaryLayerElements:
        return BoundaryLayerElements.from_domain(self.analysis.problem.domain)

    def locate(self, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        dimension = self.analysis.dimension
        radius = np.asarray(self.family.radius)
        feet = np.asarray(self.family.center) + radius * parameters[:, :dimension]
        return feet, radius * parameters[:, 2 * dimension + 2]

    def draw(
        self, rng: np.random.Generator, count: int, indicator: ErrorIndicator, existing: np.ndarray
    ) -> np.ndarray:
        analysis, nodes = self.analysis, self.boundary_nodes
        tree = KDTree(nodes.points)
        depths, nearest = tree.query(indicator.points)
        spacings = tree.query(nodes.points, [4])[0][:, 0]
        max_depths = np.nan_to_num(
            self.marked_depth * analysis.compute_layer_thicknesses(nodes), posinf=-np.inf
        )
        squares = indicator.squares * (depths < (max_depths + spacings)[nearest])
        feet = nodes.select(nearest[draw_equations(rng, squares, count)])
        thicknesses = analysis.compute_layer_thicknesses(feet)
        feet, thicknesses = feet.select(thicknesses < np.inf), thicknesses[thicknesses < np.inf]
        widths = self._draw_scales(rng, feet.points, existing)
        if analysis.dimension == 1:
            widths = np.full(len(widths), 4 * analysis.size)
        thickness_factors = rng.lognormal(0, self.thickness_deviation, len(widths))
        thicknesses = np.minimum(thicknesses, widths) * thickness_factors
        return attach_labels(
            self.elements,
            self.family.build_parameters(feet, thicknesses, widths),
            analysis.label_boundary_nodes(feet),
        )


class LocalProposals:
    """The local proposals that suit one problem.

    Attributes:
        active: those that may be drawn from, with the sources first. Methods take a list of parameters with
            one entry for each of them.
    """

    def __init__(
        self,
        analysis: SingularityAnalysis,
        candidates_per_neuron: int = 3,
        sources: SourceProposal | None = None,
    ) -> None:
        self.sources = sources or SourceProposal(analysis, candidates_per_neuron)
        self.layers = (
            BoundaryLayerProposal(analysis, candidates_per_neuron) if analysis.has_boundary_layers else None
        )
        self.line_sources = (
            LineSourceProposal(analysis, candidates_per_neuron) if len(analysis.edges) else None
        )
        proposals = (self.sources, self.layers, self.line_sources) if analysis.is_gradable else ()
        self.active: list[LocalProposal[Any]] = [proposal for proposal in proposals if proposal is not None]

    def set_boundary_nodes(self, nodes: Nodes) -> None:
        for proposal in self.active:
            proposal.boundary_nodes = nodes

    def count_exterior(self, parameters: Sequence[np.ndarray]) -> int:
        """Return how many of these neurons are singular outside their subdomain."""
        if not self.active:
            return 0
        line_source_count = len(parameters[-1]) if self.line_sources else 0
        return int(np.sum(self.sources.decode(parameters[0])[1] == 0)) + line_source_count

    def locate(
        self, neurons: Sequence[np.ndarray], candidates: Sequence[np.ndarray] | None = None
    ) -> RefinementCenters:
        """Return where the points must be graded for these neurons, and for any that may be selected.

        Every candidate counts, since a source that no point resolves could hide a point load.
        """
        parts = [(*self.sources.locate(self.sources.build_empty()), np.zeros(0))]
        edges, candidate_weight = None, 1 / self.sources.candidates_per_neuron
        for index, proposal in enumerate(self.active):
            rows = neurons[index], neurons[index][:0] if candidates is None else candidates[index]
            for parameters, weight in zip(rows, (1.0, candidate_weight), strict=True):
                points, widths = proposal.locate(parameters)
                parts.append((points, widths, np.full(len(widths), weight)))
            if isinstance(proposal, LineSourceProposal):
                edges = proposal.locate_edges(
                    np.vstack(rows), np.repeat([1.0, candidate_weight], [*map(len, rows)])
                )
        points, widths, weights = map(np.concatenate, zip(*parts, strict=True))
        return RefinementCenters(points, widths, edges, weights)
