"""Collocation points inside boundary layers."""

import dataclasses

import numpy as np

from fnm_jax.domains.domain import Domain
from fnm_jax.problems.boundary_layers import compute_layer_thicknesses
from fnm_jax.problems.problem import Problem
from fnm_jax.quadrature.graded import GradedRule
from fnm_jax.quadrature.rule import Nodes, Rule, concatenate_nodes


@dataclasses.dataclass(frozen=True)
class BoundaryLayerRule(Rule):
    """A graded rule with some of its interior points moved into the layers.

    Their weights add to those of the other points, which does not change a least-squares solution.

    Attributes:
        max_layer_fraction: the largest fraction of the points that is moved.
        depth_range: their distances from the boundary, in layer thicknesses. They are log-uniform.
    """

    graded: GradedRule
    problem: Problem
    max_layer_fraction: float = 0.5
    depth_range: tuple[float, float] = (0.1, 40.0)

    def boundary(self, domain: Domain, rng: np.random.Generator) -> Nodes:
        return self.graded.boundary(domain, rng)

    def interior(self, domain: Domain, rng: np.random.Generator) -> Nodes:
        bulk = self.graded.interior(domain, rng)
        count = len(bulk.points)
        size = self.problem.domain.half_diagonal
        wall_count = 2 * count
        walls = self.graded.outer.sample_nodes(wall_count, rng)
        low, high = np.log(self.depth_range)
        thicknesses = compute_layer_thicknesses(self.problem, walls, size)
        depths = thicknesses * np.exp(rng.uniform(low, high, wall_count))
        depths[depths > size] = 0
        layer = walls._replace(points=walls.points - depths[:, None] * walls.normals)
        is_in_layer = (depths > 0) & domain.inside(layer.points)
        kept = np.flatnonzero(is_in_layer)[: int(self.max_layer_fraction * count)]
        if not len(kept):
            return bulk
        layer = layer._replace(weights=walls.weights * depths * (high - low) * wall_count / (kept[-1] + 1))
        return interleave_nodes(bulk, layer.select(kept))


def interleave_nodes(bulk: Nodes, added: Nodes) -> Nodes:
    """Replace the last nodes of `bulk` by `added`, in an order that gives every tile points of both sets."""
    count, added_count = len(bulk.points), len(added.points)
    bulk_count = count - added_count
    bulk = bulk._replace(weights=bulk.weights * count / bulk_count)
    order = np.concatenate([np.linspace(0, 1, bulk_count), np.linspace(0, 1, added_count)]).argsort()
    return concatenate_nodes([bulk.select(slice(bulk_count)), added]).select(order)
