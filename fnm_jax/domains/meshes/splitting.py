"""This module splits quadrilaterals, pyramids, prisms and hexahedra into conforming simplices.

The diagonal of a quadrilateral does not depend on the element that has it, so both cells at a face, and a
boundary element on it, choose the same one. A 3D cell is the cone over its triangulated faces from one apex.
"""

import numpy as np

from fnm_jax.domains.meshes.elements import QUADRILATERAL, ElementBlock

# A split is rejected if its smallest simplex has less than about this fraction of the element's measure.
MIN_MEASURE_FRACTION = 1e-3


def compute_edge_keys(blocks: list[ElementBlock]) -> np.ndarray:
    """Return sorted keys of the 3D cells' edges, if one could be the diagonal of another cell's face.

    That happens in hex-dominant meshes, where a quadrilateral face can meet two triangular faces.
    """
    cell_blocks = [block for block in blocks if block.shape.dimension == 3]
    keys = [np.empty(0, np.int64)]
    if len({block.shape for block in cell_blocks}) > 1:
        for block in cell_blocks:
            for face in block.shape.faces:
                keys.append(_encode_edges(block.nodes[:, face], block.nodes[:, np.roll(face, 1)]).ravel())
    return np.unique(np.concatenate(keys))


def _encode_edges(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Return one integer for each undirected edge between two point indices."""
    return np.minimum(starts, ends).astype(np.int64) * 2**32 + np.maximum(starts, ends)


def split_elements(
    points: np.ndarray, block: ElementBlock, edge_keys: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Split the elements of `block` into simplices. Collapsed elements, with repeated corners, are allowed.

    Args:
        points: Coordinates, of shape (point_count, 2) or (point_count, 3).
        block: The elements. Coincident corners must have equal indices.
        edge_keys: The result of `compute_edge_keys` for the whole mesh.

    Returns:
        `points` followed by any added centroids; the simplices as indices into those; and for each simplex
        the index of its element.
    """
    corners = block.corners
    if block.shape.corner_count == block.shape.dimension + 1:
        return points, corners, np.arange(len(corners))
    if block.shape == QUADRILATERAL:
        triangles = _split_quadrilaterals(points, corners, edge_keys)
        is_proper = _has_distinct_corners(triangles)
        return points, triangles[is_proper], np.nonzero(is_proper)[0]
    face_triangles = [
        _split_quadrilaterals(points, corners[:, face], edge_keys)
        if len(face) == 4
        else corners[:, None, face]
        for face in block.shape.faces
    ]
    return _split_polyhedra(points, corners, np.concatenate(face_triangles, axis=1))


def _has_distinct_corners(triangles: np.ndarray) -> np.ndarray:
    return (triangles != np.roll(triangles, 1, axis=-1)).all(axis=-1)


def _split_quadrilaterals(points: np.ndarray, corners: np.ndarray, edge_keys: np.ndarray) -> np.ndarray:
    """Return two triangles for each quadrilateral, with its orientation, in an array of shape (n, 2, 3).

    A diagonal in `edge_keys` is used. Otherwise the diagonal starts at the smallest index, unless that folds
    a nonconvex quadrilateral or leaves a sliver.
    """
    corners = np.take_along_axis(corners, (corners.argmin(axis=1)[:, None] + np.arange(4)) % 4, axis=1)
    # Reversing the orientation swaps the two factors of each score, so it does not change the rounding.
    vertices = np.pad(points[corners], [(0, 0), (0, 0), (0, 3 - points.shape[1])])
    normals = np.cross(np.roll(vertices, -1, axis=1) - vertices, np.roll(vertices, 1, axis=1) - vertices)
    default_score = (normals[:, 1] * normals[:, 3]).sum(axis=1)
    other_score = (normals[:, 0] * normals[:, 2]).sum(axis=1)
    use_other = default_score < MIN_MEASURE_FRACTION * other_score
    if len(edge_keys):
        diagonal_keys = _encode_edges(corners[:, :2], corners[:, 2:])
        is_edge = edge_keys[np.searchsorted(edge_keys, diagonal_keys) % len(edge_keys)] == diagonal_keys
        use_other = np.where(is_edge.any(axis=1), ~is_edge[:, 0], use_other)
    corners[use_other] = np.roll(corners[use_other], 1, axis=1)
    return corners[:, [[0, 1, 2], [0, 2, 3]]]


def _split_polyhedra(
    points: np.ndarray, corners: np.ndarray, triangles: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Join each cell's boundary `triangles`, of shape (n, triangle_count, 3), to an apex.

    The apex is the corner of smallest index that gives no inverted or flat tetrahedron, or else the centroid.
    The results are those of `split_elements`.
    """
    is_proper = _has_distinct_corners(triangles)
    apexes = np.zeros(len(corners), int)
    pending = np.arange(len(corners))
    for candidates in np.sort(corners, axis=1).T:
        bases = triangles[pending]
        is_base = is_proper[pending] & (bases != candidates[pending, None, None]).all(axis=2)
        volumes = np.linalg.det(points[bases] - points[candidates[pending], None, None]) * is_base
        totals = volumes.sum(axis=1, keepdims=True)
        is_valid = (~is_base | (volumes * np.sign(totals) > MIN_MEASURE_FRACTION * abs(totals))).all(axis=1)
        apexes[pending[is_valid]] = candidates[pending[is_valid]]
        pending = pending[~is_valid]
    apexes[pending] = len(points) + np.arange(len(pending))
    points = np.concatenate([points, points[corners[pending]].mean(axis=1)])
    is_base = is_proper & (triangles != apexes[:, None, None]).all(axis=2)
    parents = np.nonzero(is_base)[0]
    return points, np.column_stack([triangles[is_base], apexes[parents]]), parents
