"""The partition of a domain into subdomains, on each of which the data is smooth."""

import functools
from collections.abc import Sequence

import numpy as np

from fnm_jax.dictionaries.elements import Elements
from fnm_jax.dictionaries.subdomain import SubdomainElements
from fnm_jax.domains.components import find_connected_components
from fnm_jax.domains.domain import Chart, Domain, EmptyDomainError, Image
from fnm_jax.domains.mesh import Mesh
from fnm_jax.domains.operations import clip_large_box
from fnm_jax.domains.plane.arrangement import split_outline
from fnm_jax.domains.plane.region import PlanarRegion
from fnm_jax.domains.proximity import SortedPoints, label_memberships
from fnm_jax.domains.shape import Shape
from fnm_jax.domains.slit_mesh import SlitMesh
from fnm_jax.domains.solids.solid import find_points_near_box
from fnm_jax.problems.piecewise import sample_common_bounding_box
from fnm_jax.runtime.compiled import get_machine_epsilon

MAX_SUBDOMAINS = 1024
# Above this number of regions, a 2D shape or a mesh is split by all of them in one pass.
MAX_SEQUENTIAL_REGIONS = 8
# The points per region that give a lower bound on the number of subdomains.
PROBE_POINTS_PER_REGION = 5
# A point in no subdomain gets the label of one that lies within these fractions of the domain size.
RELATIVE_SEARCH_RADII = (1e-11, 1e-6)
SEARCH_DIRECTION_COUNT = 32


class Partition:
    """A domain and its disjoint subdomains. The label of a point is the index of its subdomain."""

    component_count: int | None = None  # None for a real scalar function

    def __init__(self, domain: Domain, subdomains: Sequence[Domain]) -> None:
        self.domain = domain
        self.subdomains = subdomains
        self.size = domain.half_diagonal
        # This distance from an interface exceeds the rounding of both the geometry and the data functions.
        self.interface_offset = 2e-12 * self.size + 32 * get_machine_epsilon() * (
            self.size + np.abs(domain.center).max()
        )

    def __len__(self) -> int:
        return len(self.subdomains)

    def restrict_elements(self, elements: Elements) -> Elements:
        """Return `elements` with a label as their last parameter, which restricts them to one subdomain."""
        return SubdomainElements.from_elements(elements)

    def compute_strict_labels(self, points: np.ndarray) -> np.ndarray:
        """Compute the labels of `points` of shape (points, d). A point in no subdomain gets −1."""
        labels = np.full(len(points), -1)
        sorted_points = SortedPoints(points)
        for index, subdomain in enumerate(self.subdomains):
            candidates = find_points_near_box(subdomain, sorted_points)
            candidates = candidates[labels[candidates] < 0]
            if len(candidates):
                labels[candidates[subdomain.inside(points[candidates])]] = index
        return labels

    def labels(self, points: np.ndarray) -> np.ndarray:
        """Compute the labels of `points`. A point on a boundary gets that of an adjacent subdomain."""
        points = np.nan_to_num(np.asarray(points, float))
        labels = self.compute_strict_labels(points)
        directions = np.random.default_rng(0).standard_normal((SEARCH_DIRECTION_COUNT, 1, points.shape[1]))
        for radius in RELATIVE_SEARCH_RADII:
            is_unlabeled = labels < 0
            if is_unlabeled.any():
                neighbors = points[is_unlabeled] + radius * self.size * directions
                neighbor_labels = self.compute_strict_labels(neighbors.reshape(-1, points.shape[1]))
                labels[is_unlabeled] = neighbor_labels.reshape(SEARCH_DIRECTION_COUNT, -1).max(axis=0)
        return np.maximum(labels, 0)

    @functools.cached_property
    def interfaces(self) -> list[Chart]:
        """The charts of the interfaces. Each interface occurs twice, once from each side.

        One side of a slit is omitted, because a boundary chart of the domain covers it.
        """
        subdomains = self.subdomains if len(self) > 1 else ()
        charts = [chart for subdomain in subdomains for chart in subdomain.boundary_charts()]
        return [_InterfaceChart(chart, self) for chart in charts]


def split_domain(domain: Domain, regions: Sequence[Domain]) -> list[Domain]:
    """Split `domain` into subdomains along the boundaries of `regions`."""
    if 2 ** len(regions) > MAX_SUBDOMAINS:
        _require_few_sampled_subdomains(domain, regions)
    subdomains = None
    if len(regions) > MAX_SEQUENTIAL_REGIONS:
        subdomains = _split_planar_shape(domain, regions) or _split_mesh(domain, regions)
    subdomains = subdomains or _split_sequentially(domain, regions)
    _require_subdomain_count(len(subdomains), len(regions))
    return subdomains


def _split_planar_shape(domain: Domain, regions: Sequence[Domain]) -> list[Domain] | None:
    """Split a 2D shape by the arrangement of all outlines. Return None if that does not apply."""
    if domain.dimension != 2 or not isinstance(domain, Shape):
        return None
    shapes = [clip_large_box(region, domain) for region in regions if isinstance(region, Shape)]
    tolerance = max(shape.tolerance for shape in [domain, *shapes])
    outlines = split_outline(domain.outline, [shape.outline for shape in shapes], tolerance)
    if outlines is None:
        return None
    _require_subdomain_count(len(outlines), len(regions))
    faces = [PlanarRegion(outline, f"a subdomain of {domain}", tolerance=tolerance) for outline in outlines]
    return [component for face in faces for component in find_connected_components(face, face.center)]


def _split_mesh(domain: Domain, regions: Sequence[Domain]) -> list[Domain] | None:
    """Split a mesh into connected sets of cells. Return None unless all `regions` are submeshes of it."""
    if not isinstance(domain, Mesh):
        return None
    groups = label_region_cells(domain, regions)
    if groups is None:
        return None
    labels = domain.topology.label_connected_cells(groups)
    distinct_labels = np.unique(labels[domain.cell_mask])
    _require_subdomain_count(len(distinct_labels), len(regions))
    return [domain.build_submesh(labels == label) for label in distinct_labels]


def label_region_cells(mesh: Mesh, regions: Sequence[Domain]) -> np.ndarray | None:
    """Label the cells of the topology by the `regions` that contain them. None unless all are submeshes."""
    submeshes = [
        region for region in regions if isinstance(region, Mesh) and mesh.shares_topology_with(region)
    ]
    if len(submeshes) < len(regions):
        return None
    return label_memberships((submesh.cell_mask for submesh in [mesh, *submeshes]), len(mesh.cell_mask))


def _split_sequentially(domain: Domain, regions: Sequence[Domain]) -> list[Domain]:
    """Split `domain` by one region after another, with set operations."""
    subdomains = [domain]
    bounds = np.array([[domain.lower, domain.upper]])
    for region in regions:
        is_overlapping = ((region.lower < bounds[:, 1]) & (bounds[:, 0] < region.upper)).all(axis=1)
        for index in np.flatnonzero(is_overlapping)[::-1]:
            parts = _split_subdomain(subdomains[index], region)
            subdomains[index : index + 1] = parts
            part_bounds = [[part.lower, part.upper] for part in parts]
            bounds = np.concatenate([bounds[:index], part_bounds, bounds[index + 1 :]])
        _require_subdomain_count(len(subdomains), len(regions))
    return subdomains


def _require_subdomain_count(subdomain_count: int, region_count: int) -> None:
    if subdomain_count > MAX_SUBDOMAINS:
        raise ValueError(
            f"The {region_count} regions of Piecewise data split the domain into more than {MAX_SUBDOMAINS} "
            "subdomains, which is the limit."
        )


def _require_few_sampled_subdomains(domain: Domain, regions: Sequence[Domain]) -> None:
    """Apply the limit to the subdomains that random points reveal, which is far faster than splitting."""
    # The first point is a center, which may lie exactly on the boundary of another region.
    points = np.vstack(
        [sample_common_bounding_box(region, domain, PROBE_POINTS_PER_REGION)[1:] for region in regions]
    )
    points = points[domain.inside(points)] if len(points) else points
    if not len(points):
        return
    sorted_points = SortedPoints(points)
    # Two points have one label if they lie in the same regions.
    labels = np.zeros(len(points), int)
    counts = np.array([len(points)])
    for region in regions:
        candidates = find_points_near_box(region, sorted_points)
        members = candidates[region.inside(points[candidates])]
        member_counts = np.bincount(labels[members], minlength=len(counts))
        is_split = (member_counts > 0) & (member_counts < counts)
        new_labels = np.where(is_split, len(counts) + is_split.cumsum() - 1, np.arange(len(counts)))
        labels[members] = new_labels[labels[members]]
        counts = np.concatenate([counts - member_counts * is_split, member_counts[is_split]])
        _require_subdomain_count(len(counts), len(regions))


def _split_subdomain(subdomain: Domain, region: Domain) -> list[Domain]:
    try:
        intersection = subdomain & region
        difference = subdomain - region
    except EmptyDomainError:
        return [subdomain]
    # One network converges slowly across a narrow gap, so each connected component gets a separate one.
    return [
        *find_connected_components(intersection, intersection.center),
        *find_connected_components(difference, intersection.center),
    ]


class _InterfaceChart(Chart):
    """A boundary chart of a subdomain, restricted to the points that border another subdomain."""

    def __init__(self, chart: Chart, partition: Partition) -> None:
        self._chart = chart
        self._partition = partition
        self.measure = chart.measure
        self.lengths = chart.lengths
        self.cell_count = chart.cell_count

    def smooth(self, reference: np.ndarray) -> Image:
        return self.map_cells(reference, np.zeros(len(reference), int))

    def map_cells(self, reference: np.ndarray, cells: np.ndarray) -> Image:
        image = self._chart.map_cells(reference, cells)
        outer_points = image.points + self._partition.interface_offset * image.normals
        domain = self._partition.domain
        is_interface = domain.inside(outer_points)
        if isinstance(domain, SlitMesh):
            is_interface &= ~domain.is_on_charted_side(image.points, image.normals)
        return image._replace(jacobian=image.jacobian * is_interface)
