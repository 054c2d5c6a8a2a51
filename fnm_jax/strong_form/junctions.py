"""Force balance where subdomains of a plate meet at a corner: the jumps in twisting moment sum to zero."""

from typing import NamedTuple

import numpy as np

from fnm_jax.forms.equations import Derivative, Equations, build_scaled_equations
from fnm_jax.problems.partition import Partition
from fnm_jax.problems.problem import Problem
from fnm_jax.strong_form.corners import compute_twist_jump_weights
from fnm_jax.strong_form.loads import POSITION_RTOL, is_dirichlet_point, is_inside


class Junctions(NamedTuple):
    """The subdomain corners at each junction, padded to equal counts with corners whose normals are zero."""

    points: np.ndarray  # (junctions, corners, 3): the coordinates and the subdomain label
    normals: np.ndarray

    def build_equations(self, copies: int, scale: float) -> Equations:
        """Return the equations, repeated to a multiple of `copies`. All subdomains must have equal
        rigidity.
        """
        indices = np.resize(np.arange(len(self.points)), len(self.points) + -len(self.points) % copies)
        points = self.points[indices].reshape(-1, 3)
        twist = compute_twist_jump_weights(self.normals[indices].reshape(-1, 2, 2))
        summands = build_scaled_equations(points, [Derivative(twist, 2)], 0.0, np.full(len(points), scale))
        return Equations(self.points[indices, 0].T, (), np.zeros(len(indices)), summands)


def find_free_junctions(problem: Problem, partition: Partition) -> Junctions | None:
    """Return the junctions at which u is not prescribed, or None if there are none."""
    corner_sets = [subdomain.find_corners() for subdomain in partition.subdomains]
    points = np.vstack(
        [np.insert(corners.points, 2, label, axis=1) for label, corners in enumerate(corner_sets)]
    )
    normals = np.vstack([corners.normals for corners in corner_sets])
    coincides = np.linalg.norm(points[:, None, :2] - points[:, :2], axis=2) <= POSITION_RTOL * partition.size
    is_free = lambda point: is_inside(point, [problem.domain]) or not is_dirichlet_point(problem, point)
    groups = [
        np.flatnonzero(row) for row in np.unique(coincides, axis=0) if is_free(points[row.argmax(), :2])
    ]
    if not groups:
        return None
    group_size = max(map(len, groups))
    members = np.array([np.resize(group, group_size) for group in groups])
    is_unpadded = [np.arange(group_size) < len(group) for group in groups]
    return Junctions(points[members], normals[members] * np.array(is_unpadded)[..., None, None])
