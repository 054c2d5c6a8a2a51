"""The domain that is a finite set of weighted sample points."""

from typing import Any, NoReturn

import numpy as np

from fnm_jax.domains.domain import (
    FLOAT64_EPSILON,
    MIN_WIDTH_IN_ROUNDING_UNITS,
    Chart,
    Domain,
    combine_domains,
)
from fnm_jax.inputs import arguments
from fnm_jax.runtime.arrays import Array


class Samples(Domain):
    """This domain is a set of sample points. An integral over it is a weighted mean.

    The attributes omit points of zero weight. The Boolean mask `kept` marks the other input rows.

    Args:
        points: The points, shape (N, d), or (N,) in 1D.
        weights: Nonnegative weights, shape (N,). They are equal by default.
        groups: A label for each point, such as its trajectory, shape (N,). Whole groups are held out for
            validation. By default each distinct point is a group.
    """

    def __init__(self, points: Any, weights: Any = None, groups: Any = None) -> None:
        points = validate_points("points", points)
        weights = (
            np.ones(len(points)) if weights is None else validate_per_point("weights", weights, len(points))
        )
        if weights.min() < 0 or not weights.any():
            raise ValueError("`weights` must be zero or positive, and not all zero.")
        weights = weights / weights.max()
        self.kept = weights > 0
        self.points = points[self.kept]
        self.weights = weights[self.kept] / weights.sum()
        lower = self.points.min(axis=0)
        upper = self.points.max(axis=0)
        self.is_axis_varying = upper - lower > MIN_WIDTH_IN_ROUNDING_UNITS * FLOAT64_EPSILON * np.maximum(
            abs(lower), abs(upper)
        )
        if not self.is_axis_varying.any():
            raise ValueError("`points` must have at least two different rows of positive weight.")
        # Assign duplicate rows to one group, so that no point is in both the training and the validation set.
        _, first_indices, unique_indices = np.unique(
            _pack_rows(self.points), return_index=True, return_inverse=True
        )
        labels = _encode_groups(groups, len(points))[self.kept]
        self.groups = np.unique(labels[first_indices][unique_indices], return_inverse=True)[1]
        if not self.groups.any():
            raise ValueError(
                "`groups` must tell at least two groups of different points apart, since one is held out "
                "for validation. Split a single trajectory into blocks longer than its correlation time."
            )
        # Give the bounding box a positive width on axes along which the points are constant.
        padding = np.where(self.is_axis_varying, 0, np.maximum(1, np.abs(lower)))
        self.lower = lower - padding
        self.upper = upper + padding

    def __repr__(self) -> str:
        return f"Samples({len(self.points)} points, dimension {self.dimension})"

    @property
    def volume(self) -> float:
        return 1.0

    def _contains(self, x: Array) -> Array:
        return self.inside(np.asarray(x))

    def inside(self, points: np.ndarray) -> np.ndarray:
        return np.isin(_pack_rows(points), _pack_rows(self.points.astype(points.dtype)))

    def interior_charts(self) -> list[Chart]:
        _raise_unsupported("A quadrature rule cannot generate new points in it")

    def boundary_charts(self) -> list[Chart]:
        _raise_unsupported(
            "It has no boundary, named parts or normals; `where` takes a predicate on the samples"
        )


@combine_domains.register(Samples)
def _combine_samples(first: Samples, operator: str, second: Any) -> NoReturn:
    _raise_unsupported(
        f"It takes no `{operator}` operator: filter the points with the other domain's `contains`"
    )


def _raise_unsupported(explanation: str) -> NoReturn:
    raise ValueError(f"A `Samples` domain is a finite point set. {explanation}.")


def validate_points(name: str, value: Any) -> np.ndarray:
    """Return the argument `name` as a finite, nonempty array of shape (N, d)."""
    points = _validate_finite(name, value)
    if points.ndim not in (1, 2) or not points.size:
        raise ValueError(f"`{name}` must have shape (N, d) or (N,), and not be empty; it has {points.shape}.")
    return points.reshape(len(points), -1)


def validate_per_point(name: str, value: Any, point_count: int) -> np.ndarray:
    """Return the argument `name` as a finite array of shape (point_count,)."""
    return _validate_column(name, _validate_finite(name, value), point_count)


def _validate_finite(name: str, value: Any) -> np.ndarray:
    is_boolean = getattr(value, "dtype", None) == np.bool_
    array = np.array(value if is_boolean else arguments.validate_coordinates(name, value), float)
    nonfinite_indices = np.argwhere(~np.isfinite(np.atleast_1d(array)))
    if len(nonfinite_indices):
        row = nonfinite_indices[0, 0]
        raise ValueError(f"`{name}` must be finite, but row {row} contains NaN or infinity.")
    return array


def _validate_column(name: str, array: np.ndarray, point_count: int) -> np.ndarray:
    if array.shape not in ((point_count,), (point_count, 1)):
        raise ValueError(
            f"`{name}` must have one entry per point, shape ({point_count},), not {array.shape}."
        )
    return array.ravel()


def _encode_groups(groups: Any, point_count: int) -> np.ndarray:
    """Return an integer label for each point, equal for equal entries of `groups`."""
    if groups is None:
        return np.arange(point_count)
    try:
        return np.unique(_validate_column("groups", np.asarray(groups), point_count), return_inverse=True)[1]
    except TypeError as error:
        raise TypeError("`groups` must contain labels of one type, such as integers or strings.") from error


def _pack_rows(points: np.ndarray) -> np.ndarray:
    """View each row as one byte string, for comparisons. Adding zero converts −0 to 0."""
    return np.ascontiguousarray(points + 0.0).view(f"V{points.shape[-1] * points.itemsize}")[..., 0]
