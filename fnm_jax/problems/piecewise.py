"""Piecewise data, which is discontinuous at the boundaries of given regions."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from fnm_jax.domains.domain import FLOAT64_EPSILON, Domain, EmptyDomainError
from fnm_jax.domains.operations import combine_shapes
from fnm_jax.domains.proximity import SortedPoints
from fnm_jax.domains.shape import Shape
from fnm_jax.domains.solids.solid import find_points_near_box
from fnm_jax.domains.traced import TracedDomain
from fnm_jax.inputs import arguments, data
from fnm_jax.inputs.data import Data
from fnm_jax.problems.pytrees import PytreeNode
from fnm_jax.quadrature.automatic import AutomaticRule
from fnm_jax.runtime.arrays import xp

# The number of random points that are tried before the exact intersection of a region and the domain.
OVERLAP_PROBE_COUNT = 64
# The rule that finds out whether a region outside the domain touches its boundary.
CONTACT_RULE = AutomaticRule(2**17)


class Piecewise(PytreeNode):
    """The data whose value at a point is that of the first region that contains it, or else `default`.

    `pieces` is a list of pairs (region, value). Each region is a domain, and must overlap the problem's.
    """

    _data_fields = ("values",)

    def __init__(self, pieces: Sequence[tuple[Any, Data]], default: Data) -> None:
        arguments.validate_instance("pieces", pieces, list | tuple, "a list of pairs (region, value)")
        for index, piece in enumerate(pieces):
            is_pair = isinstance(piece, list | tuple) and len(piece) == 2
            if is_pair and isinstance(piece[0], TracedDomain):
                raise TypeError(
                    f"The region of `pieces[{index}]` in Piecewise is a {piece[0]}. Regions must be concrete "
                    "under `jax.jit`, `jax.vmap` and `jax.grad`; only their values may be traced."
                )
            if not (is_pair and isinstance(piece[0], Shape)):
                raise TypeError(f"Each of `pieces` must be a pair of a domain and a value, not {piece!r}.")
        self.regions = tuple(region for region, _ in pieces)
        self.values = (
            *(
                data.validate_complex_data(f"pieces[{index}]", value)
                for index, (_, value) in enumerate(pieces)
            ),
            data.validate_complex_data("default", default),
        )
        if len({region.dimension for region in self.regions}) > 1:
            raise ValueError("The regions in `pieces` must all have the same dimension.")

    def __call__(self, x: Any) -> Any:
        values = [jnp.asarray(value(x) if callable(value) else value) for value in self.values]
        *region_values, result = _promote_scalars(values, 0)
        for region, value in zip(self.regions[::-1], region_values[::-1], strict=True):
            result = jnp.where(region.contains(x).reshape(()), value, result)
        return result

    def _require_dimension(self, name: str, dimension: int) -> None:
        if self.regions and self.regions[0].dimension != dimension:
            raise ValueError(
                f"The regions of `{name}` have {self.regions[0].dimension} dimensions, not {dimension}."
            )

    def require_overlap(self, name: str, domain: Domain, *, is_boundary_data: bool) -> None:
        """Raise a ValueError if a region lies outside `domain`. For boundary data, contact is enough."""
        self._require_dimension(name, domain.dimension)
        for index, region in enumerate(self.regions):
            if not (_overlaps(region, domain) or (is_boundary_data and _touches_boundary(region, domain))):
                raise ValueError(
                    f"Region {index} of the Piecewise in `{name}`, {region}, lies wholly outside the domain, "
                    f"whose bounding box is {domain.lower.tolist()} to {domain.upper.tolist()}. "
                    "Correct its coordinates, or remove it."
                )
        for value in self.values:
            if isinstance(value, Piecewise):
                value.require_overlap(name, domain, is_boundary_data=is_boundary_data)

    def compute_value_indices(self, name: str, points: np.ndarray) -> np.ndarray:
        """Compute the index into `values` for each of `points`, of shape (points, d)."""
        self._require_dimension(name, points.shape[1])
        tolerance = 4 * FLOAT64_EPSILON * np.abs(points).max()
        default_index = len(self.regions)
        indices = np.full(len(points), default_index)
        sorted_points = SortedPoints(points)
        for index, region in enumerate(self.regions):
            candidates = find_points_near_box(region, sorted_points, 2 * tolerance)
            candidates = candidates[indices[candidates] == default_index]
            if len(candidates):
                indices[candidates[region.contains_with_tolerance(points[candidates], tolerance)]] = index
        return indices

    def sample_components(
        self, name: str, sampler: Callable[[Data, np.ndarray], np.ndarray], points: np.ndarray
    ) -> np.ndarray:
        """Call `sampler` on each value with the points of its region, and merge the results in order."""
        indices = self.compute_value_indices(name, points)
        order = indices.argsort(kind="stable")
        used_indices, starts = np.unique(indices[order], return_index=True)
        groups = zip(used_indices, np.split(points[order], starts[1:]), strict=True)
        samples = [sampler(self.values[index], group) for index, group in groups]
        return xp.concatenate(_promote_scalars(samples, 1))[order.argsort()]


def resolve_pieces(name: str, field: Data, point: np.ndarray) -> Data:
    """Return the number or function that `field` is at `point`, of shape (d,), with no `Piecewise` left."""
    return resolve_pieces_at_points(name, field, point[None])[0]


def resolve_pieces_at_points(name: str, field: Data, points: np.ndarray) -> list[Data]:
    """Return the result of `resolve_pieces` for each of `points`, of shape (points, d)."""
    if not isinstance(field, Piecewise):
        return [field] * len(points)
    indices = field.compute_value_indices(name, points)
    return [resolve_pieces(name, field.values[i], point) for i, point in zip(indices, points, strict=True)]


def sample_common_bounding_box(region: Domain, domain: Domain, point_count: int) -> np.ndarray:
    """Sample the center and random points of the intersection of two bounding boxes, if it has a volume."""
    lower = np.maximum(region.lower, domain.lower)
    upper = np.minimum(region.upper, domain.upper)
    if (lower >= upper).any():
        return np.zeros((0, domain.dimension))
    random_points = np.random.default_rng(0).uniform(lower, upper, (point_count - 1, domain.dimension))
    return np.vstack([(lower + upper) / 2, random_points])


def _overlaps(region: Shape, domain: Domain) -> bool:
    """Return whether the interiors intersect. A `domain` that is no `Shape` counts as its bounding box."""
    if not isinstance(domain, Shape):
        return bool(((region.lower <= domain.upper) & (domain.lower <= region.upper)).all())
    points = sample_common_bounding_box(region, domain, OVERLAP_PROBE_COUNT)
    if not len(points):
        return False
    if (region.inside(points) & domain.inside(points)).any():
        return True
    try:
        combine_shapes(domain, "&", region)
    except EmptyDomainError:
        return False
    return True


def _touches_boundary(region: Shape, domain: Domain) -> bool:
    if not isinstance(domain, Shape):
        return False
    points = CONTACT_RULE.boundary(domain, np.random.default_rng(0)).points
    return bool(region.contains_with_tolerance(points, domain.tolerance).any())


def _promote_scalars(values: list[Any], batch_ndim: int) -> list[Any]:
    """Convert scalars to multiples of the identity if any of `values` is a matrix.

    Each of `values` has `batch_ndim` leading batch axes.
    """
    size = max((value.shape[-1] for value in values if value.ndim == batch_ndim + 2), default=0)
    identity = np.eye(size).reshape((1,) * batch_ndim + (size, size))
    return [
        value[..., None, None] * identity if size and value.ndim == batch_ndim else value for value in values
    ]
