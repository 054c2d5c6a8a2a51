"""Results of Boolean operations on boxes in any dimension."""

import numpy as np

from fnm_jax.domains.cell_chart import CellChart
from fnm_jax.domains.domain import Chart, EmptyDomainError, Image
from fnm_jax.domains.names import Names, group_by_name
from fnm_jax.domains.proximity import find_cluster_indices, find_unique
from fnm_jax.domains.shape import Shape
from fnm_jax.domains.solids.solid import CsgOperation, CsgSolid, collect_leaves


class BoxComplex(CsgSolid):
    """A box complex is a union of boxes with disjoint interiors.

    An array of boxes has shape (boxes, 2, d), where axis 1 indexes the lower and the upper corner.
    """

    def __init__(self, operation: CsgOperation) -> None:
        first, operator, second = operation
        self._leaf_boxes = np.array(
            [[leaf.shape.lower, leaf.shape.upper] for leaf in operation.collect_leaves()]
        )
        first_boxes = _get_disjoint_boxes(first)
        second_boxes = _get_disjoint_boxes(second)
        # Snap coordinates that agree within the tolerance to one value.
        for axis in range(first.dimension):
            breakpoints = find_unique(self._leaf_boxes[..., axis], operation.tolerance)
            for boxes in self._leaf_boxes, first_boxes, second_boxes:
                boxes[..., axis] = breakpoints[find_cluster_indices(boxes[..., axis], breakpoints)]
        first_leaf_boxes, second_leaf_boxes = np.split(self._leaf_boxes, [len(collect_leaves(first))])
        disjoint_boxes = _split_boxes(first_boxes, second_leaf_boxes)
        if operator == "|":
            disjoint_boxes = np.concatenate(
                [
                    disjoint_boxes,
                    _select_boxes(_split_boxes(second_boxes, first_leaf_boxes), first, inside=False),
                ]
            )
        else:
            disjoint_boxes = _select_boxes(disjoint_boxes, second, inside=operator == "&")
        self._disjoint_boxes = disjoint_boxes[(disjoint_boxes[:, 0] < disjoint_boxes[:, 1]).all(axis=1)]
        if not len(self._disjoint_boxes):
            raise EmptyDomainError
        super().__init__(
            operation, self._disjoint_boxes[:, 0].min(axis=0), self._disjoint_boxes[:, 1].max(axis=0)
        )

    def _interior_charts(self) -> list[Chart]:
        return [_BoxCellChart(self._disjoint_boxes, np.zeros(self.dimension), self.upper - self.lower)]

    def _build_named_charts(self) -> list[tuple[Names, Chart]]:
        charts: list[tuple[Names, Chart]] = []
        for axis, direction in enumerate(np.eye(self.dimension)):
            for normal in -direction, direction:
                subboxes, names = self._find_faces(axis, normal)
                # A rule treats a chart without axes as one point, so in 1D each endpoint needs its own chart.
                if self.dimension > 1:
                    groups = group_by_name(names).values()
                else:
                    groups = np.arange(len(names))[:, None]
                for indices in groups:
                    charts.append(
                        (names[indices[0]], _BoxCellChart(subboxes[indices], normal, self.upper - self.lower))
                    )
        return charts

    def _find_faces(self, axis: int, normal: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the boundary faces with outward `normal`, as degenerate boxes, and their names."""
        faces = self._leaf_boxes.copy()
        for face, leaf in zip(faces, self.leaves, strict=True):
            face[:, axis] = face[int(leaf.sign * normal[axis] > 0), axis]
        subfaces_by_leaf = [_split_boxes(face[None], self._leaf_boxes) for face in faces]
        subboxes = np.concatenate(subfaces_by_leaf)
        source_leaves = np.repeat(np.arange(len(faces)), list(map(len, subfaces_by_leaf)))
        bounding_leaves, names = self._find_bounding_leaves(
            subboxes.mean(axis=1), np.tile(normal, (len(subboxes), 1))
        )
        return subboxes[bounding_leaves == source_leaves], names[bounding_leaves == source_leaves]


def _get_disjoint_boxes(shape: Shape) -> np.ndarray:
    return np.array(shape._disjoint_boxes if isinstance(shape, BoxComplex) else [[shape.lower, shape.upper]])


def _select_boxes(disjoint_boxes: np.ndarray, shape: Shape, *, inside: bool) -> np.ndarray:
    """Return the boxes whose centers are inside `shape` if `inside` is True, and the others if not."""
    return disjoint_boxes[shape.inside(disjoint_boxes.mean(axis=1)) == inside]


def _split_boxes(subboxes: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Split `subboxes`, which may be degenerate, so that no part crosses the boundary of any of `boxes`."""
    is_near = (boxes[:, 0] <= subboxes[:, 1].max(axis=0)) & (subboxes[:, 0].min(axis=0) <= boxes[:, 1])
    for box in boxes[is_near.all(axis=1)]:
        overlaps = np.minimum(subboxes[:, 1], box[1]) - np.maximum(subboxes[:, 0], box[0])
        is_overlapping = ((overlaps > 0) | ((subboxes[:, 0] == subboxes[:, 1]) & (overlaps == 0))).all(axis=1)
        finished = [subboxes[~is_overlapping]]
        remainders = subboxes[is_overlapping]
        # Cut off each part that protrudes from `box`, one face at a time.
        protrudes = np.array([[1], [-1]]) * (box - remainders) > 0
        for side, axis in np.argwhere(protrudes.any(axis=0)):
            protrusions = remainders[protrudes[:, side, axis]]
            protrusions[:, 1 - side, axis] = remainders[protrudes[:, side, axis], side, axis] = box[
                side, axis
            ]
            finished.append(protrusions)
        subboxes = np.concatenate([*finished, remainders])
    return subboxes


class _BoxCellChart(CellChart):
    """This chart has one cell per box if `normal` is zero, and otherwise one per face with that normal."""

    def __init__(self, boxes: np.ndarray, normal: np.ndarray, widths: np.ndarray) -> None:
        self.lower = boxes[:, 0]
        self.normal = normal
        self.side_lengths = (boxes[:, 1] - boxes[:, 0])[:, normal == 0]
        self.measures = self.side_lengths.prod(axis=1)
        super().__init__(self.side_lengths / widths[normal == 0], widths.max(), float(self.measures.sum()))

    def _compute_strip_weights(self) -> np.ndarray:
        return self.measures

    def map_cells(self, reference: np.ndarray, cells: np.ndarray) -> Image:
        points = self.lower[cells]
        points[:, self.normal == 0] += reference * self.side_lengths[cells]
        return Image(
            points, self.measures[cells], np.tile(self.normal, (len(cells), 1)), np.zeros(len(cells))
        )

    def map_uniform(self, reference: np.ndarray) -> Image:
        if not len(self.lengths):
            return self.map_cells(reference, np.zeros(len(reference), int))
        return super().map_uniform(reference)

    def cluster_near_boundary(self, reference: np.ndarray, strength: float) -> tuple[np.ndarray, np.ndarray]:
        if not len(self.lengths):
            return reference, np.ones(len(reference))
        return super().cluster_near_boundary(reference, strength)
