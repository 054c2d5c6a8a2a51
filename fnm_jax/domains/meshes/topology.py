"""This module validates and normalizes the arrays of a mesh, and finds its boundary facets."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fnm_jax.domains.names import Names, get_shape_names
from fnm_jax.domains.proximity import label_connected_components, label_rows, merge_close_points
from fnm_jax.domains.shape import compute_tolerance
from fnm_jax.inputs import arguments

# The dimension of a simplex of first or second order, by its node count.
DIMENSION_BY_NODE_COUNT = {3: 2, 6: 2, 4: 3, 10: 3}
# The facets of a positively oriented simplex, by dimension. Their corner order gives outward normals.
LOCAL_FACETS = {2: [[0, 1], [1, 2], [2, 0]], 3: [[0, 2, 1], [0, 1, 3], [1, 2, 3], [0, 3, 2]]}


class Topology:
    """The validated connectivity of a simplicial mesh. The arguments are those of `Mesh`.

    Attributes:
        points: Coordinates, of shape (point_count, d).
        cells: Distinct, positively oriented simplices, of shape (cell_count, d + 1). Coincident points are
            represented by the first of them.
        boundaries: For each name, its facets as indices into `points`, of shape (facet_count, d).
        regions: For each name, a Boolean mask of shape (cell_count,).
    """

    def __init__(self, points: Any, cells: Any, name: str | None, boundaries: Any, regions: Any) -> None:
        self.name = name
        points = arguments.validate_real_array("points", points, "an array of shape (n, 2) or (n, 3)")
        if points.ndim != 2 or points.shape[1] not in (2, 3):
            raise ValueError(f"`points` must have shape (n, 2) or (n, 3), not {points.shape}.")
        cells = _validate_indices("cells", cells, len(points))
        if cells.ndim != 2 or cells.shape[1] not in DIMENSION_BY_NODE_COUNT or not len(cells):
            raise ValueError(
                f"`cells` must have shape (n, 3) for triangles or (n, 4) for tetrahedra, not {cells.shape}."
            )
        dimension = DIMENSION_BY_NODE_COUNT[cells.shape[1]]
        cells = cells[:, : dimension + 1]
        self.points = _project_points(points, cells, dimension)
        tolerance = compute_tolerance(self.points[np.unique(cells)])
        representatives = merge_close_points(self.points, tolerance)
        cells = _orient_cells(self.points, representatives[cells], tolerance)
        # Gmsh's format 2.2 lists a cell once for each of its groups.
        cell_labels = label_rows(np.sort(cells, axis=1))
        unique_indices = np.sort(np.unique(cell_labels, return_index=True)[1])
        self.cells = cells[unique_indices]
        self.regions: dict[str, np.ndarray] = {}
        for region_name, indices in _validate_groups("regions", regions).items():
            cell_indices = _validate_indices(f"regions[{region_name!r}]", indices, len(cells))
            self.regions[region_name] = np.isin(cell_labels[unique_indices], cell_labels[cell_indices])
        self._facets = self.cells[:, LOCAL_FACETS[dimension]]
        self.boundaries = {
            boundary_name: representatives[_validate_facets(boundary_name, facets, len(points), dimension)]
            for boundary_name, facets in _validate_groups("boundaries", boundaries).items()
        }
        self._label_facets(self.boundaries)

    def _label_facets(self, boundaries: dict[str, np.ndarray]) -> None:
        """Give equal facets equal integer labels, and reject overlapping cells and unknown named facets."""
        cell_facets = self._facets.reshape(-1, self._facets.shape[2])
        all_labels = label_rows(np.sort(np.concatenate([cell_facets, *boundaries.values()]), axis=1))
        offsets = np.cumsum([len(cell_facets), *map(len, boundaries.values())])[:-1]
        labels, *boundary_labels = np.split(all_labels, offsets)
        corner_pairs = itertools.combinations(range(cell_facets.shape[1]), 2)
        inversion_counts = sum(cell_facets[:, i] > cell_facets[:, j] for i, j in corner_pairs)
        oriented_labels = 2 * labels + inversion_counts % 2
        repeated_facets = cell_facets[np.bincount(oriented_labels)[oriented_labels] > 1]
        if len(repeated_facets):
            raise ValueError(
                "`cells` overlap: two of them lie on the same side of the facet of points "
                f"{repeated_facets[0].tolist()}."
            )
        self._facet_labels = labels.reshape(len(self.cells), -1)
        self._boundary_labels = dict(zip(boundaries, boundary_labels, strict=True))
        is_cell_facet = np.zeros(len(all_labels), bool)
        is_cell_facet[labels] = True
        for name, named_labels in self._boundary_labels.items():
            unknown_facets = boundaries[name][~is_cell_facet[named_labels]]
            if len(unknown_facets):
                raise ValueError(
                    f"`boundaries[{name!r}]` has points {unknown_facets[0].tolist()}, "
                    "which are no facet of a cell."
                )

    def label_connected_cells(self, groups: np.ndarray, barriers: Iterable[str] = ()) -> np.ndarray:
        """Label the connected sets of cells with equal `groups`. Both arrays have shape (cell_count,).

        The facets of the boundary names in `barriers` do not connect their cells.
        """
        labels = self._facet_labels.ravel()
        order = labels.argsort()
        pairs = np.flatnonzero(np.diff(labels[order]) == 0)
        first, second = order[[pairs, pairs + 1]] // self.cells.shape[1]
        is_connected = groups[first] == groups[second]
        for name in barriers:
            is_connected &= ~np.isin(labels[order[pairs]], self._boundary_labels[name])
        return label_connected_components(first[is_connected], second[is_connected], len(self.cells))

    def find_boundary_facets(self, cell_mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Find the facets that belong to exactly one of the selected cells.

        Args:
            cell_mask: A Boolean mask of shape (cell_count,).

        Returns:
            The corner coordinates, of shape (facet_count, d, d), and the set of names of each facet.
        """
        labels = self._facet_labels[cell_mask]
        is_boundary = np.bincount(labels.ravel())[labels] == 1
        labels = labels[is_boundary]
        facet_names = np.full(len(labels), Names(), object)
        facet_names[np.bincount(self._facet_labels.ravel())[labels] == 1] = get_shape_names(self.name)
        self._add_names(facet_names, labels, self.boundaries)
        return self.points[self._facets[cell_mask][is_boundary]], facet_names

    def find_interior_facets(
        self, cell_mask: np.ndarray, names: Iterable[str]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Find the facets that have one of `names` and belong to two of the cells that `cell_mask` selects.

        Returns:
            The indices of the corners, of shape (facet_count, d), and the subset of `names` of each facet.
        """
        names = list(names)
        labels, indices, counts = np.unique(
            self._facet_labels[cell_mask], return_index=True, return_counts=True
        )
        named_labels = np.concatenate([labels[:0], *(self._boundary_labels[name] for name in names)])
        is_selected = (counts == 2) & np.isin(labels, named_labels)
        facets = self._facets[cell_mask].reshape(-1, self.points.shape[1])
        facet_names = np.full(is_selected.sum(), Names(), object)
        self._add_names(facet_names, labels[is_selected], names)
        return facets[indices[is_selected]], facet_names

    def _add_names(self, facet_names: np.ndarray, labels: np.ndarray, names: Iterable[str]) -> None:
        """Add to `facet_names` those of the boundary `names` that the facets with `labels` have."""
        for name in names:
            facet_names[np.isin(labels, self._boundary_labels[name])] |= Names([name])


def _validate_groups(argument: str, groups: Any) -> Mapping[str, Any]:
    """Return `groups` as a mapping with string keys, which is empty for None."""
    if groups is not None and not (
        isinstance(groups, Mapping) and all(isinstance(key, str) for key in groups)
    ):
        raise TypeError(f"`{argument}` must be a mapping from names, which are strings, to indices.")
    return groups or {}


def _validate_indices(argument: str, value: Any, count: int) -> np.ndarray:
    """Return `value` as an array of integers in `range(count)`."""
    indices = arguments.validate_real_array(argument, value, "an array of integer indices")
    invalid_indices = indices[(indices % 1 != 0) | (indices < 0) | (indices >= count)]
    if len(invalid_indices):
        raise ValueError(
            f"`{argument}` must hold indices from 0 to {count - 1}, but has {invalid_indices[0]:.15g}."
        )
    return indices.astype(int)


def _validate_facets(name: str, facets: Any, point_count: int, dimension: int) -> np.ndarray:
    """Return the corner indices of first- or second-order facets, of shape (facet_count, dimension)."""
    indices = _validate_indices(f"boundaries[{name!r}]", facets, point_count)
    if indices.ndim != 2 or indices.shape[1] not in (dimension, dimension * (dimension + 1) // 2):
        raise ValueError(f"`boundaries[{name!r}]` must have shape (n, {dimension}), not {indices.shape}.")
    return indices[:, :dimension]


def _project_points(points: np.ndarray, cells: np.ndarray, dimension: int) -> np.ndarray:
    """Return the first `dimension` coordinates, after checking that z is constant exactly in 2D."""
    used_points = points[np.unique(cells)]
    is_planar = points.shape[1] == 2 or np.ptp(used_points[:, 2]) <= compute_tolerance(used_points)
    if dimension == 3 and is_planar:
        raise ValueError(
            "`cells` are tetrahedra, but `points` are coplanar, so all cells are degenerate. "
            "If they are quadrilaterals, split them into triangles."
        )
    if dimension == 2 and not is_planar:
        raise ValueError(
            "`cells` are triangles, but the z coordinate of `points` is not constant: this is a surface "
            "in 3D. Mesh the volume, or move the surface to the plane z = 0."
        )
    return points[:, :dimension]


def _orient_cells(points: np.ndarray, cells: np.ndarray, tolerance: float) -> np.ndarray:
    """Return `cells` with positive orientation, and reject those whose height is below `tolerance`."""
    dimension = points.shape[1]
    edges = np.diff(points[cells], axis=1)
    determinants = np.linalg.det(edges)
    thresholds = tolerance * np.linalg.norm(edges, axis=2).max(axis=1) ** (dimension - 1)
    degenerate_indices = np.flatnonzero(abs(determinants) <= thresholds)
    if len(degenerate_indices):
        index = degenerate_indices[0]
        raise ValueError(
            f"`cells` has a degenerate cell: cell {index}, with corners {points[cells[index]].tolist()}, "
            f"has no {'area' if dimension == 2 else 'volume'} above rounding error "
            f"({len(degenerate_indices)} degenerate in total)."
        )
    return np.where(determinants[:, None] > 0, cells, cells[:, [1, 0, *range(2, dimension + 1)]])
