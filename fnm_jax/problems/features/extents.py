"""The extent of a feature around an outlier, from the profiles of the data along rays."""

from typing import NamedTuple

import numpy as np

from fnm_jax.domains.ball import Ball
from fnm_jax.domains.box import Box
from fnm_jax.domains.domain import Domain, Image
from fnm_jax.problems.features.outliers import SearchedData
from fnm_jax.runtime.compiled import get_machine_epsilon

# A profile is sampled at these fractions of the domain's width, two to an octave.
RELATIVE_RADII = 2.0 ** (np.arange(-66, 4) / 2)
# A feature ends where the profile varies over the next octave by at most this fraction of its height.
MAX_PLATEAU_VARIATION = 0.1
# A tail is algebraic if that variation is this fraction of the one over the octave before. Points far away
# see such a tail, so it is no hidden feature.
MIN_ALGEBRAIC_DECAY = 0.4
# Near its center a feature varies by at most this fraction of its height. Rounding noise does not.
MAX_CORE_VARIATION = 0.5
# The core's radius is this many entries of RELATIVE_RADII below the feature's.
CORE_RADIUS_SHIFT = 8
# An edge is a jump if one bisection after another retains this fraction of the height.
MIN_JUMP_FRACTION = 0.3
CENTERING_STEP_COUNT = 3
MAX_AXIS_GROUPS = 3
BISECTION_COUNT = 52
REGION_PROBE_COUNT = 128


class Extents(NamedTuple):
    """The chords of n features along k axes. Axis 1 of the arrays of shape (n, 2, k) is the direction.

    Attributes:
        centers: the points that the chords pass through.
        frames: the axes, of shape (n, k, d). Each is as long as the domain is wide along it.
        distances: to the end of the feature or of the domain, in units of the axis.
        is_closed: whether the feature ends before the domain does.
        heights: the largest difference between the center and a closed end, of shape (n,).
        is_valid: whether the profiles are those of a feature with a core and without an algebraic tail.
    """

    centers: Image
    frames: np.ndarray
    distances: np.ndarray
    is_closed: np.ndarray
    heights: np.ndarray
    is_valid: np.ndarray

    def select(self, indices: np.ndarray) -> "Extents":
        return Extents(Image(*(field[indices] for field in self.centers)), *(x[indices] for x in self[1:]))

    @property
    def relative_widths(self) -> np.ndarray:
        return self.distances.sum(axis=1).clip(max=1)


def _build_frames(data: SearchedData, centers: Image) -> np.ndarray:
    """Return the coordinate axes, or on the boundary the tangents that are closest to them."""
    widths, d = data.domain.upper - data.domain.lower, data.domain.dimension
    if not data.is_boundary:
        return np.broadcast_to(np.diag(widths), (len(centers.points), d, d))
    # This Householder reflection maps the normal to its nearest axis, and so the other axes to tangents.
    normals = centers.normals
    nearest = np.eye(d)[abs(normals).argmax(axis=1)]
    vectors = normals + nearest * np.sign(normals)
    reflections = (
        np.eye(d) - 2 * vectors[:, None] * vectors[..., None] / (vectors**2).sum(axis=1)[:, None, None]
    )
    tangents = reflections[nearest == 0].reshape(-1, d - 1, d)
    return tangents * np.linalg.norm(tangents * widths, axis=2, keepdims=True)


def _move_points(data: SearchedData, centers: Image, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the points and normals after `steps` of shape (n, ..., d), which follow a curved boundary."""
    shape = (len(steps), *[1] * (steps.ndim - 2), -1)
    points, normals = centers.points.reshape(shape), centers.normals.reshape(shape)
    if not (data.is_boundary and centers.curvatures.any()):
        return points + steps, normals
    curvatures = centers.curvatures.reshape(shape)
    lengths = np.linalg.norm(steps, axis=-1, keepdims=True)
    angles = (curvatures * lengths).clip(-np.pi, np.pi)
    tangential = steps * np.sinc(angles / np.pi)
    drops = lengths * np.sin(angles / 2) * np.sinc(angles / (2 * np.pi))
    return points + tangential - drops * normals, np.cos(angles) * normals + curvatures * tangential


def _evaluate_along_axes(
    data: SearchedData, centers: Image, frames: np.ndarray, radii: np.ndarray
) -> np.ndarray:
    """Return the values at `radii`, which broadcast to (n, 2, k, radii), with a last axis of entries."""
    signed_radii = np.array([-1, 1])[:, None, None] * radii
    return data.evaluate(*_move_points(data, centers, signed_radii[..., None] * frames[:, None, :, None]))


def _measure_chords(data: SearchedData, centers: Image) -> Extents:
    frames = _build_frames(data, centers)
    radii = RELATIVE_RADII[get_machine_epsilon() / 4 < RELATIVE_RADII]
    values = _evaluate_along_axes(data, centers, frames, radii)
    center_values = data.evaluate(centers.points, centers.normals)[:, None, None, None]
    # A ray ends where it first leaves the domain, and continues with its last value.
    inside_counts = np.logical_and.accumulate(~np.isnan(values[..., 0]), axis=-1).sum(axis=-1)
    last_indices = np.minimum(np.arange(len(radii) + 2), (inside_counts - 1).clip(0)[..., None])
    rises = np.take_along_axis(values, last_indices[..., None], axis=3) - center_values
    noise = 1e3 * get_machine_epsilon() * (abs(center_values) + abs(rises[..., :-2, :])).max(axis=-1)
    is_interior = np.arange(len(radii)) < inside_counts[..., None] - 1

    def find_plateaus(slopes: np.ndarray | float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the heights, the variations over an octave and the plateaus, without this linear trend."""
        octave = [
            rises[..., i : i + len(radii), :] - slopes * 2 ** (i / 2) * radii[:, None] for i in range(3)
        ]
        heights = abs(octave[0]).max(axis=-1)
        variations = np.maximum(abs(octave[1] - octave[0]), abs(octave[2] - octave[0])).max(axis=-1)
        return (
            heights,
            variations,
            is_interior & (variations < MAX_PLATEAU_VARIATION * heights) & (heights > noise),
        )

    # The background's slope comes from a chord that is 8 times as long. A jump nearby spoils it.
    far = np.minimum(np.arange(len(radii)) + 6, len(radii) - 1)
    slopes = np.nan_to_num(np.diff(values[..., far, :], axis=1)) / (2 * radii[far, None])
    plain, detrended = find_plateaus(0.0), find_plateaus(np.concatenate([-slopes, slopes], axis=1))
    get_first = lambda mask: np.where(mask.any(axis=-1), mask.argmax(axis=-1), len(radii))
    uses_trend = (get_first(detrended[2]) + 8 < get_first(plain[2]))[..., None]
    heights, variations, is_plateau = (
        np.where(uses_trend, a, b) for a, b in zip(detrended, plain, strict=True)
    )
    is_closed = is_plateau.any(axis=-1)
    ends = np.where(is_closed, is_plateau.argmax(axis=-1), inside_counts.clip(max=len(radii) - 1))

    def get_at_end(array: np.ndarray, shift: int = 0) -> np.ndarray:
        return np.take_along_axis(array, (ends[..., None] - shift).clip(0), -1)[..., 0]

    end_heights = np.where(is_closed, get_at_end(heights), 0)
    has_tail = get_at_end(variations) > MIN_ALGEBRAIC_DECAY * get_at_end(variations, 2)
    core_heights = get_at_end(np.maximum.accumulate(heights, axis=-1), CORE_RADIUS_SHIFT)
    has_core = (ends >= CORE_RADIUS_SHIFT) & (core_heights <= MAX_CORE_VARIATION * end_heights)
    is_valid = (is_closed & ~has_tail).any(axis=(1, 2)) & (has_core | ~is_closed).all(axis=(1, 2))
    return Extents(centers, frames, radii[ends], is_closed, end_heights.max(axis=(1, 2)), is_valid)


def _move_to_midpoints(data: SearchedData, extents: Extents, axes: slice) -> Image:
    shifts = np.diff(extents.distances[:, :, axes], axis=1) / 2
    points, normals = _move_points(data, extents.centers, (shifts @ extents.frames[:, axes])[:, 0])
    is_inside = data.contains(points, normals)[:, None]
    centers = extents.centers
    return centers._replace(
        points=np.where(is_inside, points, centers.points),
        normals=np.where(is_inside, normals, centers.normals),
    )


def measure_extents(data: SearchedData, outliers: Image, max_fraction: float) -> Extents | None:
    """Move each outlier to the center of its feature. Return the features below `max_fraction`, if any."""
    centers = outliers
    # The samples of a box may lie exactly on the boundary, or on an edge of it.
    if not data.is_boundary:
        centers = centers._replace(points=centers.points + 1e-11 * (data.domain.center - centers.points))
    centers = Image(*(field[data.contains(centers.points, centers.normals)] for field in centers))
    # The midpoints of all chords together can lie outside an oblique film, so the axes move in groups.
    group_count = min(data.axis_count, MAX_AXIS_GROUPS)
    for step in range(CENTERING_STEP_COUNT * group_count + 1):
        if not len(centers.points):
            return None
        extents = _measure_chords(data, centers)
        is_small = extents.relative_widths.prod(axis=1) < 2 * max_fraction
        extents = extents.select(np.flatnonzero(is_small & extents.is_closed.any(axis=(1, 2))))
        if not len(extents.heights):
            return None
        extents = extents.select(find_distinct_features(data, extents, 0.25))
        centers = _move_to_midpoints(data, extents, slice(step % group_count, None, group_count))
    is_significant = extents.heights > 1e-12 * extents.heights.max()
    extents = extents.select(np.flatnonzero(extents.is_valid & is_significant))
    return extents.select(find_distinct_features(data, extents, 1.0)) if len(extents.heights) else None


def find_distinct_features(data: SearchedData, extents: Extents, reach: float) -> np.ndarray:
    """Return the indices of the features that are not within `reach` times the chords of a higher one."""
    points, distinct = extents.centers.points, []
    remaining = np.argsort(-extents.heights, kind="stable")
    while len(remaining):
        index, remaining = remaining[0], remaining[1:]
        distinct.append(index)
        frame, offsets = extents.frames[index], points[remaining] - points[index]
        coordinates = offsets @ frame.T / (frame**2).sum(axis=1)
        below, above = reach * extents.distances[index]
        is_near = ((-below <= coordinates) & (coordinates <= above)).all(axis=1)
        if data.is_boundary:
            is_near &= extents.centers.normals[remaining] @ extents.centers.normals[index] > 0.9
            width = (extents.relative_widths[index] * np.linalg.norm(frame, axis=1)).min()
            is_near &= abs(offsets @ extents.centers.normals[index]) <= width
        remaining = remaining[~is_near]
    return np.array(distinct, int)


def locate_jumps(data: SearchedData, extents: Extents) -> tuple[Extents, np.ndarray]:
    """Bisect each closed chord toward its steepest change.

    Returns:
        The extents, whose distances are exact at jumps; and whether each feature has a jump.
    """
    evaluate = lambda radii: _evaluate_along_axes(data, extents.centers, extents.frames, radii[..., None])[
        ..., 0, :
    ]
    compute_distance = lambda a, b: np.nan_to_num(abs(a - b).max(axis=-1))
    radii = np.stack([extents.distances / 2, extents.distances])
    values = np.stack([evaluate(end) for end in radii])
    heights = compute_distance(*values)
    for _ in range(BISECTION_COUNT):
        middle = radii.mean(axis=0)
        middle_values = evaluate(middle)
        is_in_first_half = compute_distance(values[0], middle_values) > compute_distance(
            middle_values, values[1]
        )
        is_replaced = np.stack([~is_in_first_half, is_in_first_half])
        radii = np.where(is_replaced, middle, radii)
        values = np.where(is_replaced[..., None], middle_values, values)
        is_jump = extents.is_closed & (compute_distance(*values) > MIN_JUMP_FRACTION * heights)
        if not is_jump.any():
            break
    distances = np.where(is_jump, radii.mean(axis=0), extents.distances)
    return extents._replace(distances=distances), is_jump.any(axis=(1, 2))


def fit_region(data: SearchedData, extents: Extents, index: int) -> Domain | None:
    """Return the box or the ball on whose boundary an interior feature jumps, or None if it is neither."""
    domain, point = data.domain, extents.centers.points[index]
    widths = domain.upper - domain.lower
    below, above = extents.distances[index] * widths
    is_closed = extents.is_closed[index]
    lower = np.where(is_closed[0], point - below, domain.lower - widths / 2)
    upper = np.where(is_closed[1], point + above, domain.upper + widths / 2)
    rng = np.random.default_rng(0)
    shape = (REGION_PROBE_COUNT, domain.dimension)
    faces = rng.choice(np.flatnonzero(is_closed), REGION_PROBE_COUNT)
    normals = np.vstack([-np.eye(domain.dimension), np.eye(domain.dimension)])[faces]
    probes = rng.uniform(np.maximum(lower, domain.lower), np.minimum(upper, domain.upper), shape)
    if _jumps_across(
        data, np.where(normals < 0, lower, np.where(normals > 0, upper, probes)), normals, normals
    ):
        return Box(lower, upper)
    center = (lower + upper) / 2
    radius = np.hypot(np.linalg.norm(point[1:] - center[1:]), (upper[0] - lower[0]) / 2)
    normals = rng.standard_normal(shape)
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    is_ball = is_closed.all() and _jumps_across(data, center + radius * normals, normals, normals)
    return Ball(center, radius) if is_ball else None


def fit_patch_edges(data: SearchedData, extents: Extents, index: int) -> np.ndarray | None:
    """Return the sides, of shape (4, 2, 3), of a rectangular patch on a flat 3D boundary, or else None."""
    centers, frame = extents.centers, extents.frames[index]
    if data.axis_count != 2 or centers.curvatures[index] or not extents.is_closed[index].all():
        return None
    (left, bottom), (right, top) = extents.distances[index]
    offsets = np.array([[-left, -bottom], [right, -bottom], [right, top], [-left, top]])
    starts = centers.points[index] + offsets @ frame
    ends = np.roll(starts, -1, axis=0)
    directions = np.array([[0, -1], [1, 0], [0, 1], [-1, 0]]) @ (
        frame / np.linalg.norm(frame, axis=1)[:, None]
    )
    probes = starts + np.linspace(0.01, 0.99, REGION_PROBE_COUNT // 4)[:, None, None] * (ends - starts)
    is_rectangle = _jumps_across(data, probes, directions, centers.normals[index])
    return np.stack([starts, ends], axis=1) if is_rectangle else None


def _jumps_across(
    data: SearchedData, points: np.ndarray, directions: np.ndarray, normals: np.ndarray
) -> bool:
    """Return whether the data jumps along `directions` at all `points` that lie in the domain."""
    domain = data.domain
    offset = 16 * get_machine_epsilon() * (domain.half_diagonal + abs(domain.center).max())
    values = data.evaluate(np.stack([points + step * offset * directions for step in (-3, -1, 1)]), normals)
    slopes, jumps = abs(np.diff(values, axis=0)).max(axis=-1)
    is_inside = ~np.isnan(slopes + jumps)
    return bool(is_inside.any() and (jumps > 100 * slopes)[is_inside].all())
