"""Collocation equations at prescribed nodes, applied to tables of several functions on the host."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fnm_jax.domains.domain import Domain
from fnm_jax.forms.equations import Equations
from fnm_jax.inputs.data import Data
from fnm_jax.networks.block import DerivativeTables, NetworkBlock
from fnm_jax.problems.shifted import sample_mass
from fnm_jax.quadrature.rule import Nodes, Rule, concatenate_nodes
from fnm_jax.runtime.arrays import Array
from fnm_jax.strong_form.system import CollocationSystem

# Takes points, an order and a number of Laplacians. Returns shape (functions, partials, points).
type PartialsFunction = Callable[[Array, int, int], np.ndarray]


@dataclasses.dataclass(frozen=True)
class FixedRule(Rule):
    """The same nodes in every draw, so that several problems can be sampled at the same points."""

    interior_nodes: Nodes
    boundary_nodes: Nodes

    @staticmethod
    def from_rule(rule: Rule, domain: Domain, rng: np.random.Generator) -> "FixedRule":
        """Return the nodes that `CollocationSystem.sample` would draw from `rule` with `rng`."""
        return FixedRule(rule.interior(domain, rng), rule.boundary(domain, rng))

    @staticmethod
    def merge(rules: Sequence["FixedRule"]) -> "FixedRule":
        """Return the average of `rules`."""
        parts = zip(*((rule.interior_nodes, rule.boundary_nodes) for rule in rules), strict=True)
        joined = map(concatenate_nodes, parts)
        return FixedRule(*(nodes._replace(weights=nodes.weights / len(rules)) for nodes in joined))

    def truncate(self, fraction: float) -> "FixedRule":
        """Return the leading `fraction` of the nodes of a rule whose slices have one distribution."""
        parts = self.interior_nodes, self.boundary_nodes
        kept = (nodes.select(slice(round(fraction * len(nodes.points)))) for nodes in parts)
        return FixedRule(*(nodes._replace(weights=nodes.weights / fraction) for nodes in kept))

    def interior(self, domain: Domain, rng: np.random.Generator) -> Nodes:
        return self.interior_nodes

    def boundary(self, domain: Domain, rng: np.random.Generator) -> Nodes:
        return self.boundary_nodes


def apply_equations(equations: Equations, evaluate_partials: PartialsFunction) -> np.ndarray:
    """Return the left-hand sides for each function, of shape (functions, equations)."""
    rows = None
    for term in equations.terms:
        partials = evaluate_partials(equations.points, term.order, term.laplacians)
        product = np.einsum("fap,ap->fp", partials, term.weights)
        rows = product if rows is None else rows + product
    if rows is None:
        rows = np.zeros_like(evaluate_partials(equations.points, 0, 0)[:, 0])
    if equations.coupled_equations is None:
        return rows
    coupled_rows = apply_equations(equations.coupled_equations, evaluate_partials)
    return rows + coupled_rows.reshape(*rows.shape, -1).sum(axis=2)


def get_row_scales(equations: Equations) -> np.ndarray:
    """Return the weight of each equation, with 1 in place of 0, so that it can be divided out."""
    if equations.row_scales is None:
        return np.ones(len(equations))
    scales = np.asarray(equations.row_scales, float)
    return np.where(scales == 0, 1.0, scales)


def apply_mass(
    interior: Equations, mass: Data, domain: Domain, functions: NetworkBlock | DerivativeTables
) -> np.ndarray:
    """Return mass · u with the weights of the `interior` equations, of shape (functions, equations)."""
    points = np.asarray(interior.points, float)[: domain.dimension].T
    weights = get_row_scales(interior) * sample_mass(mass, points)
    return functions.evaluate_partials(interior.points)[:, 0] * weights


class SampledNorm(NamedTuple):
    """The L² norm by a quadrature rule.

    Attributes:
        points: shape (d, points), with a last row of labels if the neurons have labels.
        weights: shape (points,).
    """

    points: np.ndarray
    weights: np.ndarray

    def evaluate(self, functions: NetworkBlock | DerivativeTables) -> np.ndarray:
        """Return the values at `points`, of shape (functions, points)."""
        return functions.evaluate_partials(self.points)[:, 0]

    def compute_norms(self, values: np.ndarray) -> np.ndarray:
        """Return the norm of each row of `values`."""
        return np.sqrt(values**2 @ self.weights)

    def compute_centered_norms(self, values: np.ndarray) -> np.ndarray:
        """Return ‖u − mean u‖ for each row of `values`."""
        return self.compute_norms(values - np.average(values, -1, self.weights, keepdims=True))

    def compute_rms(self, functions: NetworkBlock) -> np.ndarray:
        """Return the root mean square of each function."""
        return self.compute_norms(self.evaluate(functions)) / np.sqrt(self.weights.sum())


def build_sampled_norm(system: CollocationSystem, rule: FixedRule) -> SampledNorm:
    """Return the norm on the points of the interior equations that `system` has on `rule`."""
    interior = CollocationSystem(system.analysis, rule).sample(np.random.default_rng(0), 1)[0]
    return SampledNorm(np.asarray(interior.points), rule.interior_nodes.weights)
