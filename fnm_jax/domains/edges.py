"""The straight edges of a 3D domain, computed from its boundary charts."""

import numpy as np

from fnm_jax.domains.domain import Domain
from fnm_jax.domains.proximity import find_close_pairs, label_connected_components

# Faces whose normals differ by less than this angle, in radians, are treated as coplanar.
MIN_EDGE_ANGLE = 0.3
# Distances below this fraction of the domain's half diagonal are treated as zero.
RELATIVE_TOLERANCE = 1e-7


def find_straight_edges(domain: Domain) -> np.ndarray:
    """Return the endpoints of the straight edges of `domain`, shape (edges, 2, 3).

    An edge is a side of a flat boundary cell across which the normal or the chart changes.
    """
    tolerance = RELATIVE_TOLERANCE * domain.half_diagonal
    sides_by_chart = []
    # The reference points are the start, end and midpoint of each side of the unit square.
    square = np.array([[0, 0], [1, 0], [1, 1], [0, 1], [0, 0]], float)
    reference = np.stack([square[:-1], square[1:], (square[:-1] + square[1:]) / 2], axis=1).reshape(-1, 2)
    for index, chart in enumerate(domain.boundary_charts()):
        cells = np.repeat(np.arange(chart.cell_count), len(reference))
        image = chart.map_cells(np.tile(reference, (chart.cell_count, 1)), cells)
        points = image.points.reshape(-1, 3, 3)
        normals = image.normals[2::3]
        chords = points[:, 1] - points[:, 0]
        midpoint_offsets = points[:, 2] - points[:, 0]
        lengths = np.linalg.norm(chords, axis=1)
        is_straight = np.linalg.norm(np.cross(chords, midpoint_offsets), axis=1) <= tolerance * lengths
        is_candidate = is_straight & (lengths > tolerance) & (image.curvatures[2::3] == 0)
        sides_by_chart.append((points[is_candidate, :2], np.insert(normals[is_candidate], 3, index, axis=1)))
    sides, face_keys = map(np.concatenate, zip(*sides_by_chart, strict=True))
    first, second = find_close_pairs(sides.mean(axis=1), tolerance)
    is_coplanar = np.linalg.norm(face_keys[first] - face_keys[second], axis=1) < MIN_EDGE_ANGLE
    return _merge_collinear_edges(np.delete(sides, [*first[is_coplanar], *second], axis=0), tolerance)


def _merge_collinear_edges(edges: np.ndarray, tolerance: float) -> np.ndarray:
    """Merge collinear `edges` whose endpoints coincide within `tolerance`."""
    chords = edges[:, 1] - edges[:, 0]
    directions = chords / np.linalg.norm(chords, axis=1, keepdims=True)
    first, second = find_close_pairs(edges.reshape(-1, 3), tolerance) // 2
    is_collinear = np.linalg.norm(np.cross(directions[first], directions[second]), axis=1) < 1e-6
    labels = label_connected_components(first[is_collinear], second[is_collinear], len(edges))
    _, first_indices, counts = np.unique(labels, return_index=True, return_counts=True)
    positions = np.einsum("eki,ei->ek", edges, directions[first_indices[labels]]).ravel()
    sorted_endpoints = edges.reshape(-1, 3)[np.lexsort([positions, np.repeat(labels, 2)])]
    stops = np.cumsum(2 * counts)
    return np.stack([sorted_endpoints[stops - 2 * counts], sorted_endpoints[stops - 1]], axis=1)
