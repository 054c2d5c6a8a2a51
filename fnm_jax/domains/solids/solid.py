"""Constructive solid geometry (CSG): shapes that are defined by a tree of Boolean operations."""

import abc
import functools
from typing import NamedTuple

import numpy as np

from fnm_jax.domains.cell_chart import assign_allocation_weights
from fnm_jax.domains.domain import Chart, Domain
from fnm_jax.domains.names import Names, has_face_names, rename_subtracted_boundary
from fnm_jax.domains.proximity import SortedPoints
from fnm_jax.domains.shape import OPERATIONS, Shape

# Membership on either side of a surface is tested at this distance, in tolerances.
PROBE_OFFSET_IN_TOLERANCES = 4
# A bound on the error of a solid's bounding box, in tolerances.
BOUNDING_BOX_ERROR_IN_TOLERANCES = 1000
# The number of random directions in which a point near the boundary is tested for membership.
PROBE_DIRECTION_COUNT = 128
# In a `repr`, a first operand with at least this many characters is abbreviated to "...".
MAX_DESCRIPTION_LENGTH = 200


class CsgLeaf(NamedTuple):
    """A leaf is a primitive operand of a CSG tree. `sign` is −1 if it is subtracted, and +1 otherwise."""

    shape: Shape
    sign: int
    chart_names: list[Names]


class CsgOperation(NamedTuple):
    """A CSG operation applies the operator "-", "|" or "&" to two shapes."""

    first: Shape
    operator: str
    second: Shape

    @property
    def tolerance(self) -> float:
        return max(self.first.tolerance, self.second.tolerance)

    @property
    def description(self) -> str:
        first = repr(self.first)
        return f"({first if len(first) < MAX_DESCRIPTION_LENGTH else '...'} {self.operator} {self.second})"

    def get_operand_chain(self) -> list["CsgSolid"]:
        """Return the chain of solids that are successive first operands, innermost first.

        Callers iterate over it, because its length can exceed the recursion limit.
        """
        solids = []
        shape = self.first
        while isinstance(shape, CsgSolid):
            solids.append(shape)
            shape = shape.operation.first
        return solids[::-1]

    def inside(self, points: np.ndarray) -> np.ndarray:
        """Return whether `points`, shape (n, d), lie inside the result."""
        operations = [*(solid.operation for solid in self.get_operand_chain()), self]
        bounding_box = compute_bounding_box(points)
        is_inside = operations[0].first.inside(points)
        for _, operator, second in operations:
            is_inside = OPERATIONS[operator](
                is_inside, is_near_box(second, bounding_box) and second.inside(points)
            )
        return is_inside

    def collect_leaves(self) -> list[CsgLeaf]:
        """Return the leaves of both operands, with the signs and names that they have in the result."""
        sign = -1 if self.operator == "-" else 1
        second = [
            CsgLeaf(leaf.shape, sign * leaf.sign, self.rename_second_charts(leaf.chart_names))
            for leaf in collect_leaves(self.second)
        ]
        return collect_leaves(self.first) + second

    def rename_second_charts(self, chart_names: list[Names]) -> list[Names]:
        """Return the names in the result of charts of the second operand that have `chart_names`."""
        if self.operator != "-":
            return chart_names
        first_has_faces = has_face_names(
            names for leaf in collect_leaves(self.first) for names in leaf.chart_names
        )
        return [rename_subtracted_boundary(names, first_has_faces) for names in chart_names]


def compute_bounding_box(points: np.ndarray) -> np.ndarray:
    """Return the lower and the upper corner of the bounding box of `points`, shape (2, d)."""
    axes = np.array(points.T, float, order="C")  # NumPy is slow to reduce across short rows
    return np.array([axes.min(axis=1, initial=np.inf), axes.max(axis=1, initial=-np.inf)])


def is_near_box(shape: Shape, bounding_box: np.ndarray, margin: float = 0) -> bool:
    """Return False only if `shape` is farther than `margin` from `bounding_box`."""
    gap = np.maximum(shape.lower - bounding_box[1], bounding_box[0] - shape.upper).max()
    return not gap > margin + BOUNDING_BOX_ERROR_IN_TOLERANCES * shape.tolerance


def find_points_near_box(domain: Domain, points: SortedPoints, margin: float = 0) -> np.ndarray:
    """Return indices that include those of all `points` within `margin` of `domain`."""
    margin += BOUNDING_BOX_ERROR_IN_TOLERANCES * domain.tolerance
    return points.find_in_box(domain.lower - margin, domain.upper + margin)


def collect_leaves(shape: Shape) -> list[CsgLeaf]:
    """Return the leaves of `shape`. A shape that is not a CSG result is its own single leaf."""
    return shape.leaves if isinstance(shape, CsgSolid) else [CsgLeaf(shape, 1, shape.chart_names)]


class CsgSolid(Shape):
    """This is the base class of the results of Boolean operations in dimensions other than 2."""

    def __init__(self, operation: CsgOperation, lower: np.ndarray, upper: np.ndarray) -> None:
        super().__init__(lower, upper, tolerance=operation.tolerance)
        self.operation = operation
        self.leaves = operation.collect_leaves()
        self._description = operation.description

    def __repr__(self) -> str:
        return self._description

    def inside(self, points: np.ndarray) -> np.ndarray:
        return self.operation.inside(points)

    def is_near_boundary(self, points: np.ndarray, tolerance: float) -> np.ndarray:
        """Test that a point is near a leaf's boundary, and that an interior point is nearby.

        The second test is needed because an operation can remove a part of a leaf's boundary.
        """
        is_near = np.any([leaf.shape.is_near_boundary(points, tolerance) for leaf in self.leaves], axis=0)
        undecided = np.flatnonzero(is_near)
        # Try the directions to the leaves' centers first: in high dimensions, a random direction almost never
        # enters a box from its corner.
        for probe in [
            *self.leaves,
            *np.random.default_rng(0).normal(size=(PROBE_DIRECTION_COUNT, self.dimension)),
        ]:
            if not len(undecided):
                break
            direction = (
                np.sign(probe.shape.center - points[undecided]) if isinstance(probe, CsgLeaf) else probe
            )
            undecided = undecided[~self.inside(points[undecided] + 2 * tolerance * direction)]
        is_near[undecided] = False
        return is_near

    @abc.abstractmethod
    def _build_named_charts(self) -> list[tuple[Names, Chart]]:
        """Build the boundary charts, each paired with its names."""

    @functools.cached_property
    def _cached_named_charts(self) -> list[tuple[Names, Chart]]:
        return self._build_named_charts()

    @functools.cached_property
    def chart_names(self) -> list[Names]:
        return [names for names, _ in self._cached_named_charts]

    def _boundary_charts(self) -> list[Chart]:
        return assign_allocation_weights([chart for _, chart in self._cached_named_charts])

    def _find_bounding_leaves(self, points: np.ndarray, normals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Identify the leaves, which must be boxes or balls, that form the boundary at `points`.

        Args:
            points: Candidate boundary points, shape (n, d).
            normals: The candidate outward unit normals, shape (n, d).

        Returns:
            The index of the first leaf that bounds the solid at each point, or −1 if none does, and the union
            of the names of all such leaves.
        """
        inner_points, outer_points = (
            points + side * PROBE_OFFSET_IN_TOLERANCES * self.operation.tolerance * normals
            for side in (-1, 1)
        )
        is_on_boundary = self.inside(inner_points) & ~self.inside(outer_points)
        leaf_indices = np.full(len(points), -1)
        names = np.full(len(points), Names(), object)
        axes = abs(normals).argmax(axis=1)
        for index, (shape, sign, chart_names) in reversed(list(enumerate(self.leaves))):
            is_on_leaf = is_on_boundary & (
                shape.inside(inner_points).astype(int) - shape.inside(outer_points) == sign
            )
            faces = 2 * axes[is_on_leaf] + (sign * normals[is_on_leaf, axes[is_on_leaf]] > 0)
            leaf_indices[is_on_leaf] = index
            names[is_on_leaf] |= np.array(chart_names, object)[
                faces % len(chart_names)
            ]  # a ball has one chart
        return leaf_indices, names
