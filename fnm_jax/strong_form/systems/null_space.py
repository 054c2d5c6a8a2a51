"""The affine functions that a system does not determine, such as rigid motions or a constant pressure."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fnm_jax import jets
from fnm_jax.dictionaries.ridges import Power
from fnm_jax.domains.domain import Domain
from fnm_jax.forms.equations import Derivative, Equations, Tile, build_scaled_equations
from fnm_jax.networks.labels import label_points
from fnm_jax.networks.network import Network
from fnm_jax.problems.partition import Partition
from fnm_jax.quadrature.rule import Nodes
from fnm_jax.runtime.arrays import xp

# Maps points of shape (d, points) and an order to the jets of a basis, of shape (jet, functions, points).
type BasisFunction = Callable[[np.ndarray, int], np.ndarray]


class NullModes(NamedTuple):
    """A basis of the null space.

    Attributes:
        coefficients: shape (modes, components, 1 + d), on the functions of `evaluate_affine_jets`.
        constraint_nodes: a few points on which every iterate is orthogonal to the modes. That makes it
            unique, and `build_correction` finally makes it orthogonal in L².
    """

    domain: Domain
    coefficients: np.ndarray
    constraint_nodes: Nodes

    def evaluate(self, points: np.ndarray) -> np.ndarray:
        """Return the modes at `points` of shape (points, d), with shape (modes, components, points)."""
        return self.coefficients @ evaluate_affine_jets(self.domain, points.T, 0)[0]

    def build_constraints(
        self, nodes: Nodes, partition: Partition | None, component_scales: Any, copies: int = 1
    ) -> Equations:
        """Return `copies` of the equations ∫ mode · u = 0 on `nodes`, scaled as errors of each component."""
        modes = self.evaluate(nodes.points)
        scaled_modes = modes * component_scales[None, :, None]
        norms = xp.sqrt((scaled_modes**2).sum(axis=1) @ nodes.weights)
        weights = xp.tile(((modes * nodes.weights) / norms[:, None, None]).ravel(), copies)
        points = np.tile(label_points(partition, nodes.points.T).T, (copies * len(modes), 1))
        summands = build_scaled_equations(points, [Derivative(np.ones((1, 1)), 0)], 0.0, weights)
        return Equations(points[:: modes[0].size].T, (), np.zeros(copies * len(modes)), summands)

    def fit_amplitudes(self, nodes: Nodes, values: np.ndarray) -> np.ndarray:
        """Return the L² projection on the modes of a function with `values` of shape (components, nodes)."""
        root_weights = np.sqrt(nodes.weights)
        modes = (self.evaluate(nodes.points) * root_weights).reshape(len(self.coefficients), -1)
        return np.linalg.lstsq(modes.T, (values * root_weights).ravel())[0]

    def build_correction(self, amplitudes: np.ndarray, partition: Partition | None) -> Network:
        """Return minus the combination of the modes, as one affine neuron for each label."""
        elements: Any = Power(1).build_elements(self.domain, 0, bounded=False)
        affine = np.tensordot(amplitudes, self.coefficients, 1)
        offsets = evaluate_affine_jets(self.domain, np.asarray(elements.center)[:, None], 0)[0, :, 0]
        parameters = np.column_stack(
            [affine[:, 1:] * elements.scale / self.domain.half_widths, affine @ offsets]
        )
        if partition is not None:
            parameters = np.tile(parameters, (len(partition), 1))
            parameters = np.column_stack([parameters, np.arange(len(parameters))])
            elements = partition.restrict_elements(elements)
        return Network(elements, parameters, -np.ones(len(parameters)), partition)


def evaluate_affine_jets(domain: Domain, points: np.ndarray, order: int) -> np.ndarray:
    """Return the jets of 1 and of each (xᵢ − center) / half width, as a `BasisFunction` does."""
    d = domain.dimension
    basis_jets = np.zeros((jets.get_order_slice(d, max(order, 1)).stop, d + 1, points.shape[1]))
    basis_jets[0, 0] = 1
    basis_jets[0, 1:] = (points - domain.center[:, None]) / domain.half_widths[:, None]
    basis_jets[1 : d + 1, 1:] = np.diag(1 / domain.half_widths)[:, :, None]
    return basis_jets[: jets.get_order_slice(d, order).stop]


def apply_to_basis(tile: Tile, evaluate_basis: BasisFunction, dimension: int, count: int) -> np.ndarray:
    """Return the left-hand sides of `tile` for each basis function in each of `count` components.

    Returns:
        Shape (functions, components, equations).
    """

    def apply_equations(equations: Equations) -> np.ndarray:
        points = np.asarray(equations.points)
        basis_jets = evaluate_basis(
            points[:dimension], max((term.order for term in equations.terms), default=0)
        )
        rows = np.zeros(basis_jets.shape[1:])
        for term in equations.terms:
            rows += np.einsum(
                "ap,anp->np", term.weights, basis_jets[jets.get_order_slice(dimension, term.order)]
            )
        components = points[dimension] % count if len(points) > dimension else np.zeros(points.shape[1])
        rows = rows[:, None] * (components == np.arange(count)[:, None])
        if equations.coupled_equations is None:
            return rows
        return rows + apply_equations(equations.coupled_equations).reshape(*rows.shape, -1).sum(axis=3)

    return np.concatenate([apply_equations(equations) for equations in tile], axis=2)
