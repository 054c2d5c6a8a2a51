"""The base class `Rule`, and the `Nodes` that a rule returns."""

import abc
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from fnm_jax.domains.domain import Chart, Domain, Image
from fnm_jax.domains.samples import Samples
from fnm_jax.runtime.arrays import xp

# The limit on the number of points of a rule that the user specifies.
MAX_POINTS = 2**24


class Nodes(NamedTuple):
    """This record holds n quadrature nodes. The last three fields are used only on the boundary.

    Attributes:
        points: The coordinates, shape (n, d).
        weights: The quadrature weights, shape (n,).
        normals: The outward unit normals, shape (n, d).
        charts: The index of each point's chart, shape (n,).
        curvatures: The boundary curvatures, shape (n,).
    """

    points: np.ndarray
    weights: np.ndarray
    normals: np.ndarray
    charts: np.ndarray
    curvatures: np.ndarray

    def select(self, index: np.ndarray | slice) -> "Nodes":
        """Return the nodes at `index`, which is a Boolean mask, an integer array or a slice."""
        return Nodes(*(field[index] for field in self))


class Rule(abc.ABC):
    """A quadrature rule generates weighted points in a domain and on its boundary."""

    def estimate_point_count(self, dimension: int) -> int:
        """Return the approximate number of interior points that the user requested, or 0 if unknown."""
        return 0

    @abc.abstractmethod
    def interior(self, domain: Domain, rng: np.random.Generator) -> Nodes:
        """Return nodes in `domain` whose weights sum to about its volume. `rng` supplies any randomness."""

    @abc.abstractmethod
    def boundary(self, domain: Domain, rng: np.random.Generator) -> Nodes:
        """Return nodes on the boundary of `domain` whose weights sum to about its measure."""


def validate_rule(rule: Rule, domain: Domain) -> None:
    """Check the type, shapes, finiteness and weights of the nodes of a user-defined `rule` on `domain`."""
    for method in rule.interior, rule.boundary:
        name = f"`quadrature`'s `{method.__name__}`"
        nodes = method(domain, np.random.default_rng(0))
        if not isinstance(nodes, Nodes):
            raise TypeError(f"{name} must return Nodes, not {type(nodes).__name__}.")
        for field, array in nodes._asdict().items():
            shape = len(nodes.points), *[domain.dimension] * (field in ("points", "normals"))
            if np.shape(array) != shape or not np.isfinite(array).all():
                raise ValueError(f"{name} must give finite `{field}` of shape {shape}.")
        if np.any(nodes.weights < 0) or not np.any(nodes.weights):
            raise ValueError(f"{name} must give positive `weights`.")


def get_sample_nodes(samples: Samples) -> Nodes:
    """Return the points and weights of `samples` as nodes."""
    zeros = np.zeros(len(samples.points))
    return Nodes(samples.points, samples.weights, 0 * samples.points, zeros.astype(int), zeros)


def concatenate_nodes(node_sets: Iterable[Nodes]) -> Nodes:
    return Nodes(*map(xp.concatenate, zip(*node_sets, strict=True)))


def build_chart_nodes(chart_rules: Sequence[tuple[Image, np.ndarray | float]]) -> Nodes:
    """Concatenate one pair of image and reference weights per chart into nodes."""
    return Nodes(
        np.concatenate([image.points for image, _ in chart_rules]),
        np.concatenate([image.jacobian * weights for image, weights in chart_rules]),
        np.concatenate([image.normals for image, _ in chart_rules]),
        np.repeat(np.arange(len(chart_rules)), [len(image.points) for image, _ in chart_rules]),
        np.concatenate([image.curvatures for image, _ in chart_rules]),
    )


def allocate_points(point_count: float, charts: Sequence[Chart]) -> np.ndarray:
    """Divide `point_count` among `charts` in proportion to `allocation_weight`, without rounding."""
    allocation_weights = np.array([chart.allocation_weight for chart in charts])
    return point_count * allocation_weights / allocation_weights.sum()
