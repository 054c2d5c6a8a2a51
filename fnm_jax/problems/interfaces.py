"""Detection of the planes and spheres to partition a domain along: jumps in the data, and narrow slits."""

from collections.abc import Callable, Sequence

import numpy as np

from fnm_jax.domains.ball import Ball
from fnm_jax.domains.box import Box
from fnm_jax.domains.domain import Domain
from fnm_jax.domains.polygon import Polygon
from fnm_jax.domains.shape import Shape
from fnm_jax.problems.features.search import SmallFeature
from fnm_jax.problems.smoothness import find_interior_jumps, find_jumps_on_segments
from fnm_jax.quadrature.monte_carlo import Sobol
from fnm_jax.quadrature.rule import Nodes
from fnm_jax.runtime.compiled import get_machine_epsilon

MAX_SURFACES = 12
MAX_RANSAC_ITERATIONS = 600
# The number of segments that start inside small features.
FEATURE_SEGMENT_COUNT = 512
SLIT_RULE = Sobol(1, boundary_points=2048)
MAX_SLITS = 6
# The largest width of a slit, as a fraction of the domain size.
MAX_RELATIVE_SLIT_WIDTH = 0.08
# The smallest ratio of a slit's length to its width.
MIN_SLIT_ASPECT_RATIO = 4.0
# The number of distances along each normal at which the far side of a slit is sought.
SLIT_PROBE_COUNT = 24
# The normals on the two sides of a slit have a dot product below this.
MAX_OPPOSITE_NORMAL_COSINE = -0.9


def find_jump_regions(
    evaluate: Callable[[np.ndarray], np.ndarray],
    domain: Domain,
    segment_count: int,
    features: Sequence[SmallFeature] = (),
) -> list[Domain]:
    """Fit planes and spheres to the discontinuities of a function, by RANSAC.

    Args:
        evaluate: maps points of shape (points, d) to values of shape (points, entries).
        domain: the domain to search.
        segment_count: the number of random segments that are bisected to locate jumps.
        features: the function's small features. Those with a known region are left out of the fit, and
            the other discontinuous ones get segments of their own.

    Returns:
        Half-spaces and balls whose boundaries contain every detected jump, or [] if there are none such.
    """
    points = find_interior_jumps(evaluate, domain, segment_count)
    tolerance = 1e3 * get_machine_epsilon() * (domain.half_diagonal + np.abs(domain.center).max())
    for feature in features:
        if isinstance(feature.region, Shape) and len(points):
            points = points[~feature.region.is_near_boundary(points, tolerance)]
    unfitted = [feature for feature in features if feature.is_jump and feature.region is None]
    if not unfitted:
        return _fit_regions(points, domain)
    rng = np.random.default_rng(0)
    selected = [unfitted[index % len(unfitted)] for index in range(FEATURE_SEGMENT_COUNT)]
    starts = np.array([feature.center for feature in selected])
    directions = rng.standard_normal(starts.shape)
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    ends = starts + 2 * directions * np.array([feature.widths.max() for feature in selected])[:, None]
    segments = np.stack([starts, ends])[:, domain.inside(ends)]
    feature_points = find_jumps_on_segments(evaluate, domain, segments)
    return _fit_regions(np.vstack([points, feature_points]), domain) or _fit_regions(points, domain)


def _fit_regions(jump_points: np.ndarray, domain: Domain) -> list[Domain]:
    """Return half-spaces and balls whose boundaries contain all `jump_points`, or []."""
    size = domain.half_diagonal
    d = domain.dimension
    points = (jump_points - domain.center) / size
    tolerance = max(1e-9, 300 * get_machine_epsilon() * (1 + np.abs(domain.center).max() / size))
    # A surface is the coefficient vector (a, b, c) of a|y|² + b·y + c = 0.
    features = np.column_stack([(points**2).sum(axis=1), points, np.ones(len(points))])

    def fit_surface(indices: np.ndarray) -> np.ndarray:
        return np.linalg.svd(np.linalg.qr(features[indices], mode="r"))[2][-1]

    unassigned = np.arange(len(points))
    surfaces = list[np.ndarray]()
    rng = np.random.default_rng(0)
    for _ in range(MAX_RANSAC_ITERATIONS):
        if not len(unassigned) or len(surfaces) > MAX_SURFACES:
            break
        seed = points[rng.choice(unassigned)]
        distances = np.linalg.norm(points[unassigned] - seed, axis=1)
        neighbors = unassigned[distances.argsort()[: max(6 * d, len(unassigned) // 16)]]
        # Fit a minimal subset, because the neighbors may lie on both sides of a thin layer.
        surface = fit_surface(rng.permutation(neighbors)[: d + 1]) if d > 1 else np.array([0, 1, -seed[0]])
        is_inlier = np.abs(features[unassigned] @ surface) < tolerance
        if d == 1 or is_inlier.sum() >= 3 * d:
            surfaces.append(fit_surface(unassigned[is_inlier]) if d > 1 else surface)
            unassigned = unassigned[~is_inlier]
    regions = [_build_region(surface, domain.center, size, tolerance) for surface in surfaces]
    return [] if len(unassigned) or None in regions else [region for region in regions if region]


def find_slit_half_spaces(domain: Domain) -> list[Domain]:
    """Find half-spaces that are bounded by the midplanes of the narrow slits in `domain`.

    One network converges slowly to a solution that differs on the two sides of a slit.
    """
    size = domain.half_diagonal
    nodes = SLIT_RULE.boundary(domain, np.random.default_rng(0))
    surfaces = [np.array([0, *b, -c / size]) for b, c in _find_slit_midplanes(domain, nodes)]
    regions = [_build_region(surface, domain.center, size, 1e-12) for surface in surfaces]
    return [region for region in regions if region]


def _find_slit_midplanes(domain: Domain, nodes: Nodes) -> list[tuple[np.ndarray, float]]:
    """Find each midplane b·(x − center) = c as a pair (b, c), from the boundary `nodes`."""
    from scipy.spatial import KDTree  # slow to import, and not always needed

    size = domain.half_diagonal
    is_flat = nodes.curvatures == 0
    points = nodes.points[is_flat] - domain.center
    normals = nodes.normals[is_flat]
    distances = MAX_RELATIVE_SLIT_WIDTH * size * 0.6 ** np.arange(SLIT_PROBE_COUNT)[::-1]
    probes = domain.center + points + distances[:, None, None] * normals
    is_probe_inside = domain.inside(probes.reshape(-1, domain.dimension)).reshape(SLIT_PROBE_COUNT, -1)
    is_on_slit = is_probe_inside.any(axis=0)
    if not is_on_slit.any():
        return []
    points = points[is_on_slit]
    normals = normals[is_on_slit]
    weights = nodes.weights[is_flat][is_on_slit]
    widths = distances[is_probe_inside.argmax(axis=0)][is_on_slit]
    opposites = KDTree(np.hstack([points, size * normals])).query(np.hstack([points, -size * normals]))[1]
    offsets = (normals * points).sum(axis=1)
    planes = np.column_stack([normals - normals[opposites], (offsets - offsets[opposites]) / size])
    is_unassigned = (normals * normals[opposites]).sum(axis=1) < MAX_OPPOSITE_NORMAL_COSINE
    midplanes = list[tuple[np.ndarray, float]]()
    while is_unassigned.any() and len(midplanes) < MAX_SLITS:
        plane = planes[is_unassigned][widths[is_unassigned].argmin()]
        deviations = np.minimum(abs(planes - plane).max(axis=1), abs(planes + plane).max(axis=1))
        is_coplanar = is_unassigned & (deviations < 1e-6)
        length = (weights[is_coplanar].sum() / 2) ** (1 / (domain.dimension - 1))
        if length > MIN_SLIT_ASPECT_RATIO * widths[is_coplanar].mean():
            midplanes.append((plane[:-1], float(plane[-1] * size)))
        is_unassigned &= ~is_coplanar
    return midplanes


def _build_region(surface: np.ndarray, center: np.ndarray, size: float, tolerance: float) -> Domain | None:
    """Build a shape that is bounded by `surface`. Returns None for an oblique plane in d > 2."""
    a, b, c = surface[0], surface[1:-1], surface[-1]
    if abs(a) > tolerance:
        return Ball(center - size * b / (2 * a), size * np.sqrt(b @ b / (4 * a * a) - c / a))
    axis = np.abs(b).argmax()
    if np.count_nonzero(np.abs(b) > tolerance) == 1:
        upper = center + 2 * size
        upper[axis] = center[axis] - size * c / b[axis]
        return Box(center - 2 * size, upper)
    if len(b) > 2:
        return None
    normal = b / np.linalg.norm(b)
    frame = np.array([normal, [-normal[1], normal[0]]])
    return Polygon(center + size * (np.array([[0, -2], [3, -2], [3, 2], [0, 2]]) @ frame - c * b / (b @ b)))
