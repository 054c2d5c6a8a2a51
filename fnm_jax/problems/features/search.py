"""The small features of one data function, and the quadrature that samples them."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from fnm_jax.domains.ball import Ball
from fnm_jax.domains.domain import Domain
from fnm_jax.inputs.data import Data, JetProvider
from fnm_jax.inputs.intervals import may_be_sharp
from fnm_jax.problems.features.extents import fit_patch_edges, fit_region, locate_jumps, measure_extents
from fnm_jax.problems.features.grids import find_rough_cells
from fnm_jax.problems.features.outliers import SearchedData, find_outliers
from fnm_jax.problems.grid_analysis import analyze_data, calls_interpolation, reads_tracers
from fnm_jax.problems.piecewise import Piecewise
from fnm_jax.quadrature.graded import MAX_SUBDIVISION_DIMENSION, GradedRule, RefinementCenters, Subdivision
from fnm_jax.runtime.arrays import is_traced

# A feature is small if it covers less than this fraction of the bounding box, or of one of its faces.
MAX_INTERIOR_FRACTION = 1 / 250
MAX_BOUNDARY_FRACTION = 1 / 100
# A box or a ball is reported up to this fraction, because few random segments cross it.
MAX_REGION_FRACTION = 1 / 30
# The tails of a smooth peak are visible over this multiple of its width.
TAIL_WIDTH_RATIO = 1.5
# Points that are graded toward its center cover a feature up to this ratio of length to width.
MAX_ASPECT_RATIO = 12.0
# The length scale at the corners of a patch, as a fraction of that at its center.
CORNER_WIDTH_RATIO = 0.05
# With more features than this in one function, they may be samples of an oblique film, or not all there are.
MAX_FEATURES = 32
# A strip along an edge of the boundary that is narrower than this fraction is the tolerance of a comparison.
MIN_EDGE_STRIP_WIDTH = 1e-4
# A rule that is not graded samples a feature if it is expected to have this many points in it.
MIN_POINTS_IN_FEATURE = 16
# About this fraction of a rule's points lie on the part of the boundary that has a feature.
BOUNDARY_POINT_FRACTION = 0.25


@dataclasses.dataclass(frozen=True, eq=False)
class SmallFeature:
    """A peak, patch, film or inclusion that the points of a uniform rule may miss.

    Attributes:
        name: the argument that has the feature.
        center: a point in it, of shape (d,).
        widths: its extent along each axis of the interior or of the boundary.
        fraction: the part of the interior or of the boundary from which it is visible.
        is_boundary: whether it belongs to boundary data.
        is_jump: whether the data is discontinuous at its edge.
        is_isolated: whether it is known to end within `widths`.
        region: the shape that the data jumps at, if that is known.
        edges: the sides of a rectangular patch on a 3D boundary, of shape (4, 2, 3).
    """

    name: str
    center: np.ndarray
    widths: np.ndarray
    fraction: float
    is_boundary: bool
    is_jump: bool
    is_isolated: bool = True
    region: Domain | None = None
    edges: np.ndarray | None = None

    @property
    def is_compact(self) -> bool:
        """Whether points that are graded toward `center` sample all of it."""
        is_gradable = len(self.center) <= MAX_SUBDIVISION_DIMENSION
        return is_gradable and self.is_isolated and self.widths.max() <= MAX_ASPECT_RATIO * self.widths.min()

    @property
    def is_hidden(self) -> bool:
        """Whether the default rules may miss it."""
        return self.fraction < (MAX_BOUNDARY_FRACTION if self.is_boundary else MAX_INTERIOR_FRACTION)

    def is_sampled_by(self, point_count: int) -> bool:
        """Return whether a uniform rule with `point_count` points has enough of them in the feature."""
        expected_count = self.fraction * point_count * (BOUNDARY_POINT_FRACTION if self.is_boundary else 1)
        return not self.is_hidden or expected_count >= MIN_POINTS_IN_FEATURE

    def __str__(self) -> str:
        position = ", ".join(f"{coordinate:.6g}" for coordinate in self.center)
        return f"`{self.name}` has a feature of width {self.widths.min():.2g} at x = [{position}]"


def find_data_features(
    name: str, data: Data, domain: Domain, *, is_boundary: bool, charts: Sequence[int] = ()
) -> list[SmallFeature]:
    """Find the small features of `data`, which is the argument `name`.

    Args:
        name, data, domain: what to search, and where.
        is_boundary: whether to search the boundary instead of the interior.
        charts: the indices of the boundary charts to search. The default is all of them.
    """
    if not callable(data) or isinstance(data, JetProvider) or domain.dimension == is_boundary:
        return []
    if isinstance(data, Piecewise):
        return _find_piecewise_features(name, data, domain, is_boundary, charts)
    d = domain.dimension
    if is_boundary or not calls_interpolation(data, d) or reads_tracers(data, d):
        return _search_function(name, data, domain, is_boundary, charts)
    analysis = analyze_data(data, domain)
    cells = find_rough_cells(data, analysis, domain) if analysis.has_grid else []
    features = [SmallFeature(name, is_boundary=False, **cell._asdict()) for cell in cells]
    features = [feature for feature in features if feature.is_hidden]
    if analysis.has_grid and not analysis.reads_point:
        return features  # a search would report ordinary pixels too
    return features + _search_function(name, data, domain, is_boundary, charts)


def _search_function(
    name: str, data: Data, domain: Domain, is_boundary: bool, charts: Sequence[int]
) -> list[SmallFeature]:
    searched = SearchedData(data, domain, is_boundary, charts)
    program = searched.program
    if program is not None and (is_traced(program.consts) or not may_be_sharp(program)):
        return []
    max_fraction = MAX_BOUNDARY_FRACTION if is_boundary else MAX_REGION_FRACTION
    extents = measure_extents(searched, find_outliers(searched), max_fraction)
    if extents is None:
        return []
    extents, is_jump = locate_jumps(searched, extents)
    relative_widths = extents.relative_widths
    fractions = (relative_widths * np.where(is_jump, 1, TAIL_WIDTH_RATIO)[:, None]).clip(max=1).prod(axis=1)
    is_small = fractions < max_fraction
    if is_boundary:
        is_strip = relative_widths < np.maximum(
            MIN_EDGE_STRIP_WIDTH, relative_widths.max(axis=1, keepdims=True) / MAX_ASPECT_RATIO
        )
        is_small &= ~(is_strip & ~extents.is_closed.all(axis=1)).any(axis=1)
    indices = np.flatnonzero(is_small)
    is_isolated = len(indices) <= MAX_FEATURES
    widths = relative_widths * np.linalg.norm(extents.frames, axis=2)
    features = []
    for index in indices.tolist():
        has_shape = is_jump[index] and is_isolated
        feature = SmallFeature(
            name,
            extents.centers.points[index],
            widths[index],
            float(fractions[index]),
            is_boundary,
            bool(is_jump[index]),
            is_isolated,
            region=fit_region(searched, extents, index) if has_shape and not is_boundary else None,
            edges=fit_patch_edges(searched, extents, index) if has_shape and is_boundary else None,
        )
        if feature.is_hidden or feature.region is not None:
            features.append(feature)
    return features


def _find_piecewise_features(
    name: str, data: Piecewise, domain: Domain, is_boundary: bool, charts: Sequence[int]
) -> list[SmallFeature]:
    features = []
    for region in data.regions:
        if is_boundary:
            features += find_data_features(
                name, _build_indicator(region), domain, is_boundary=True, charts=charts
            )
            continue
        lower, upper = np.maximum(region.lower, domain.lower), np.minimum(region.upper, domain.upper)
        fraction = min(region.volume, (upper - lower).prod()) / (domain.upper - domain.lower).prod()
        if 0 < fraction < MAX_INTERIOR_FRACTION:
            center = (lower + upper) / 2
            features.append(SmallFeature(name, center, upper - lower, fraction, False, True, region=region))
    for index, value in enumerate(data.values):
        for feature in find_data_features(name, value, domain, is_boundary=is_boundary, charts=charts):
            if data.compute_value_indices(name, feature.center[None])[0] == index:
                features.append(feature)
    return features


def _build_indicator(region: Domain) -> Data:
    """Return a traceable indicator function of a ball, or of the bounding box of any other `region`."""
    if isinstance(region, Ball):
        return region.contains
    lower, upper = region.lower - region.tolerance, region.upper + region.tolerance
    return lambda x: jnp.all((lower <= x) & (x <= upper))


def _list_foci(feature: SmallFeature) -> tuple[np.ndarray, np.ndarray]:
    """Return the points that a rule is graded toward for `feature`, and the length scale at each."""
    width = np.sqrt(feature.widths.min() * feature.widths.max()) / 2
    corners = np.zeros((0, len(feature.center))) if feature.edges is None else feature.edges[:, 0]
    return np.vstack([feature.center, corners]), width * np.array([1] + [CORNER_WIDTH_RATIO] * len(corners))


def add_feature_centers(
    centers: RefinementCenters | None, features: Sequence[SmallFeature], total_weight: float
) -> RefinementCenters:
    """Return `centers` with those of the compact `features`, which share `total_weight`."""
    compact = [feature for feature in features if feature.is_compact]
    if centers is not None and not compact:
        return centers
    points, widths = map(np.concatenate, zip(*map(_list_foci, compact), strict=True))
    weights = np.full(len(widths), total_weight / len(widths))
    if centers is None:
        return RefinementCenters(points, widths, None, weights)
    return RefinementCenters(
        np.vstack([points, centers.points]),
        np.concatenate([widths, centers.widths]),
        centers.edges,
        np.concatenate([weights, centers.weights]),
    )


def build_feature_rule(
    domain: Domain, features: Sequence[SmallFeature], point_count: int
) -> GradedRule | None:
    """Return a rule with half of its points graded toward the compact `features`, if there are any."""
    if not any(feature.is_compact for feature in features):
        return None
    centers = add_feature_centers(None, features, 1.0)
    interior, boundary = (
        Subdivision(charts, np.full(len(charts), 1 / len(charts)), centers, domain.half_diagonal)
        for charts in (domain.interior_charts(), domain.boundary_charts())
    )
    return GradedRule(interior, boundary, point_count, point_count // 2)
