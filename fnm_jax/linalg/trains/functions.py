"""Functions on a box, as tensor trains of the coefficients of piecewise Legendre polynomials.

Integrals and norms are means over the box, so that they do not overflow in high dimension.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.special
from numpy.polynomial import legendre

from fnm_jax.linalg.trains import algebra
from fnm_jax.linalg.trains.algebra import Train


@functools.cache
def get_gauss_rule(node_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the Gauss nodes on [−1, 1], and weights that sum to 1."""
    nodes, weights = legendre.leggauss(node_count)
    return nodes, weights / 2


@functools.cache
def get_lobatto_rule(degree: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the `degree` + 1 Lobatto nodes on [−1, 1], weights that sum to 1, and the matrix from values at
    the nodes to the coefficients of Legendre polynomials with a mean square of 1.
    """
    inner_nodes = scipy.special.roots_jacobi(degree - 1, 1, 1)[0] if degree > 1 else []
    nodes = np.concatenate([[-1.0], inner_nodes, [1.0]])
    transform = np.linalg.inv(legendre.legvander(nodes, degree) * np.sqrt(2 * np.arange(degree + 1) + 1))
    return nodes, transform[0], transform


@dataclasses.dataclass(frozen=True, eq=False)
class AxisMesh:
    """Cells on one axis, each with the Legendre modes up to its degree. The modes are orthonormal.

    Attributes:
        breakpoints: increasing, of shape (cells + 1,).
        degrees: shape (cells,).
    """

    breakpoints: np.ndarray
    degrees: np.ndarray

    @property
    def length(self) -> float:
        return float(self.breakpoints[-1] - self.breakpoints[0])

    @functools.cached_property
    def fractions(self) -> np.ndarray:
        """The width of each cell, divided by `length`."""
        return np.diff(self.breakpoints) / self.length

    @functools.cached_property
    def mode_cells(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.degrees)), self.degrees + 1)

    @functools.cached_property
    def mode_degrees(self) -> np.ndarray:
        return np.concatenate([np.arange(degree + 1) for degree in self.degrees])

    @functools.cached_property
    def mode_scales(self) -> np.ndarray:
        """The factors that normalize the Legendre polynomials."""
        return np.sqrt((2 * self.mode_degrees + 1) / self.fractions[self.mode_cells])

    @functools.cached_property
    def mode_means(self) -> np.ndarray:
        """The mean of each mode. These are also the coefficients of the constant 1."""
        return (self.mode_degrees == 0) / self.mode_scales

    @functools.cached_property
    def derivative_matrix(self) -> np.ndarray:
        """The map from the coefficients of a function to those of its derivative within each cell."""
        gaps = self.mode_degrees[None] - self.mode_degrees[:, None]
        is_coupled = (self.mode_cells[None] == self.mode_cells[:, None]) & (gaps > 0) & (gaps % 2 == 1)
        return is_coupled * np.outer(self.mode_scales, self.mode_scales) * (2 / self.length)

    def find_cells(self, coordinates: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.breakpoints[1:-1], coordinates, side="right")

    def map_nodes(self, cell: int, reference_nodes: np.ndarray) -> np.ndarray:
        """Map nodes from [−1, 1] to one cell."""
        lower, upper = self.breakpoints[cell : cell + 2]
        return (lower * (1 - reference_nodes) + upper * (1 + reference_nodes)) / 2

    def evaluate_modes(self, coordinates: np.ndarray) -> np.ndarray:
        """Return the values of the modes, of shape (coordinates, modes)."""
        cells = self.find_cells(coordinates)
        lower, upper = self.breakpoints[cells], self.breakpoints[cells + 1]
        table = legendre.legvander(2 * (coordinates - lower) / (upper - lower) - 1, self.degrees.max())
        return table[:, self.mode_degrees] * self.mode_scales * (cells[:, None] == self.mode_cells)

    def build_quadrature(self, degree_factor: int) -> tuple[np.ndarray, np.ndarray]:
        """Return nodes and weights that average products of `degree_factor` modes exactly."""
        rules = [get_gauss_rule(degree_factor * int(degree) // 2 + 1) for degree in self.degrees]
        nodes = [self.map_nodes(cell, rule[0]) for cell, rule in enumerate(rules)]
        weights = [fraction * rule[1] for fraction, rule in zip(self.fractions, rules, strict=True)]
        return np.concatenate(nodes), np.concatenate(weights)


def merge_meshes(meshes: Sequence[AxisMesh]) -> AxisMesh:
    """Return the smallest mesh whose span contains those of `meshes`.

    Breakpoints that differ only by rounding count as one.
    """
    breakpoints = np.unique(np.concatenate([mesh.breakpoints for mesh in meshes]))
    is_distinct = np.diff(breakpoints, prepend=-np.inf) > 64 * np.finfo(float).eps * abs(breakpoints).max()
    breakpoints = np.append(breakpoints[is_distinct][:-1], breakpoints[-1])
    midpoints = (breakpoints[1:] + breakpoints[:-1]) / 2
    degrees = np.array([mesh.degrees[mesh.find_cells(midpoints)] for mesh in meshes], int).max(axis=0)
    return AxisMesh(breakpoints, degrees)


class FunctionTrain(NamedTuple):
    """A function on a box, with one mesh and one core for each axis.

    If it `is_balanced`, parts that are below rounding error in the norm decide its values at some points.
    Orthogonalizing `cores` would lose those.
    """

    meshes: Sequence[AxisMesh]
    cores: Train
    is_balanced: bool = False

    @staticmethod
    def from_constant(lower: np.ndarray, upper: np.ndarray, value: float) -> "FunctionTrain":
        meshes = [AxisMesh(np.array(ends), np.zeros(1, int)) for ends in zip(lower, upper, strict=True)]
        return FunctionTrain(meshes, algebra.scale_train([np.ones((1, 1, 1))] * len(meshes), value))

    @property
    def is_constant(self) -> bool:
        return all(core.shape[1] == 1 for core in self.cores)

    def evaluate_core(self, axis: int, coordinates: np.ndarray) -> np.ndarray:
        """Return one matrix-valued factor, of shape (left rank, coordinates, right rank)."""
        return self.meshes[axis].evaluate_modes(coordinates) @ self.cores[axis]

    def evaluate(self, points: np.ndarray) -> np.ndarray:
        """Evaluate the function at `points` of shape (points, d)."""
        products = np.ones((len(points), 1))
        for axis, coordinates in enumerate(points.T):
            products = np.einsum("pa,apb->pb", products, self.evaluate_core(axis, coordinates))
        return products[:, 0]

    def project(self, meshes: Sequence[AxisMesh]) -> "FunctionTrain":
        """Return the L² projection on `meshes`."""
        cores = []
        for axis, mesh in enumerate(meshes):
            if mesh is self.meshes[axis]:
                cores.append(self.cores[axis])
                continue
            nodes, weights = merge_meshes([mesh, self.meshes[axis]]).build_quadrature(2)
            cores.append((mesh.evaluate_modes(nodes).T * weights) @ self.evaluate_core(axis, nodes))
        return FunctionTrain(meshes, cores)

    def subtract(self, other: "FunctionTrain") -> "FunctionTrain":
        """Return the exact difference."""
        pairs = zip(self.meshes, other.meshes, strict=True)
        meshes = [first if first is second else merge_meshes([first, second]) for first, second in pairs]
        cores = algebra.subtract_trains(self.project(meshes).cores, other.project(meshes).cores)
        return FunctionTrain(meshes, cores)

    def subtract_mean(self) -> "FunctionTrain":
        constant = algebra.scale_train(self._build_unit_cores(), self.compute_mean())
        return FunctionTrain(self.meshes, algebra.subtract_trains(self.cores, constant))

    def compute_mean(self) -> float:
        return algebra.compute_inner_product(self.cores, self._build_unit_cores())

    def compute_norm(self) -> float:
        """Return the root mean square."""
        return algebra.compute_norm(self.cores)

    def compute_marginals(self) -> list[np.ndarray]:
        """Return, for each axis, the coefficients of the mean over all other axes."""
        means = [mesh.mode_means @ core for mesh, core in zip(self.meshes, self.cores, strict=True)]
        suffixes = [np.ones(1)]
        for mean in means[:0:-1]:
            suffixes.append(mean @ suffixes[-1])
        marginals, prefix = [], np.ones(1)
        for core, mean, suffix in zip(self.cores, means, reversed(suffixes), strict=True):
            marginals.append(prefix @ (core @ suffix))
            prefix = prefix @ mean
        return marginals

    def _build_unit_cores(self) -> Train:
        return [mesh.mode_means[None, :, None] for mesh in self.meshes]
