"""The faces of a box that a condition applies to, and its data on them."""

from collections.abc import Callable

import numpy as np

from fnm_jax.discretization.separable.terms import ProductsUnavailableError
from fnm_jax.domains.domain import Domain
from fnm_jax.inputs import data
from fnm_jax.problems.boundary import NAMED_PART_RULE
from fnm_jax.problems.conditions import Clamped, Condition, Dirichlet, Robin
from fnm_jax.quadrature.automatic import AutomaticRule

# Whether a predicate selects whole faces is tested on this rule.
FACE_RULE = AutomaticRule(2**15)


def find_faces(condition: Condition, box: Domain, rng: np.random.Generator) -> np.ndarray:
    """Return the mask of the faces that `condition` applies to, of shape (d, 2)."""
    nodes = (FACE_RULE if callable(condition.where) else NAMED_PART_RULE).boundary(box, rng)
    is_selected = condition.select_nodes(box, nodes)
    faces = np.bincount(nodes.charts, is_selected, 2 * box.dimension) > 0
    if (faces[nodes.charts] != is_selected).any() or not faces.any():
        raise ProductsUnavailableError("`where` selects only a part of a face")
    return faces.reshape(-1, 2)


def build_projection(corners: np.ndarray, faces: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function that moves points of the box between `corners` to each of `faces` in turn."""

    def project(points: np.ndarray) -> np.ndarray:
        axes, sides = np.resize(np.argwhere(faces), (len(points), 2)).T
        projected = points.copy()
        projected[np.arange(len(points)), axes] = corners[sides, axes]
        return projected

    return project


def is_essential(condition: Condition) -> bool:
    return isinstance(condition, Dirichlet | Clamped) and condition.quadratic_weight is None


def sample_trace(condition: Condition, name: str, normal: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Sample the "value" of an essential condition, or the "coefficient" or "flux" of a natural one."""
    if isinstance(condition, Robin):  # `traces` would refuse the negative coefficient of a tangent
        return data.sample(name, getattr(condition, name), points)
    weight, target, load = condition.traces(points, np.broadcast_to(normal, points.shape), 1)[0]
    if weight is None:
        return np.zeros(len(points)) + target
    return np.zeros(len(points)) + (weight if name == "coefficient" else load + weight * target)
