"""Adaptive piecewise interpolation of several functions of one coordinate on a common mesh."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.linalg

from fnm_jax.linalg.trains.functions import AxisMesh, get_lobatto_rule
from fnm_jax.runtime.compiled import get_machine_epsilon

# Maps coordinates, and the indices of some functions, to values of shape (coordinates, functions).
FiberFunction = Callable[[np.ndarray, slice], np.ndarray]

# The search for a jump or a kink divides its bracket into this many intervals at a time.
ZOOM_INTERVALS = 256


class Fibers(NamedTuple):
    """Functions that are interpolated on `mesh`.

    Attributes:
        nodes, weights: the Lobatto rule of the mesh, of shape (nodes,).
        values: shape (nodes, functions).
        transform: the matrix from values at `nodes` to the coefficients of the modes.
        is_resolved: False if the limit on the cells ended the refinement.
    """

    mesh: AxisMesh
    nodes: np.ndarray
    weights: np.ndarray
    values: np.ndarray
    transform: np.ndarray
    is_resolved: bool = True


@dataclasses.dataclass(frozen=True)
class FiberInterpolator:
    """Raises the degree of unresolved cells, then splits them, at a jump or a kink if there is one.

    Attributes:
        min_degree: the degree of a new cell.
        max_degree: a cell that this degree does not resolve is split.
        max_cells: the limit on the cells of one axis.
        tail_length: the number of highest modes that measure a cell's interpolation error.
        inset_roundings: the end nodes of a cell lie this many roundings inside it, and so on one side of
            a jump.
    """

    min_degree: int = 16
    max_degree: int = 32
    max_cells: int = 24
    tail_length: int = 3
    inset_roundings: float = 4.0

    def resolve(self, function: FiberFunction, mesh: AxisMesh, rtol: float) -> Fibers:
        """Refine `mesh` until the interpolation error is at most `rtol` times the functions' joint norm."""
        epsilon = get_machine_epsilon()
        rounding = epsilon * abs(mesh.breakpoints).max()
        while True:
            fibers = self._sample(function, mesh, self.inset_roundings * rounding)
            coefficients = fibers.transform @ fibers.values
            is_tail = mesh.mode_degrees > mesh.degrees[mesh.mode_cells] - self.tail_length
            squares = (coefficients**2).sum(axis=1)
            tails = np.sqrt(np.bincount(mesh.mode_cells, squares * is_tail))
            # Values are no more accurate than the coordinates that they are computed from.
            spreads = np.sqrt(np.bincount(mesh.mode_cells, squares * (mesh.mode_degrees > 0)))
            noise = 16 * rounding / np.diff(mesh.breakpoints) * spreads
            is_unresolved = tails > max(rtol, 8 * epsilon) * np.sqrt(squares.sum()) + noise
            if not is_unresolved.any():
                return fibers
            breakpoints, degrees = [mesh.breakpoints[0]], []
            for cell, degree in enumerate(mesh.degrees):
                if is_unresolved[cell] and degree >= self.max_degree:
                    in_cell = mesh.mode_cells == cell
                    index = int((coefficients[in_cell & is_tail] ** 2).sum(axis=0).argmax())
                    breakpoints.append(self._find_split(function, index, fibers.nodes[in_cell], rounding))
                    degrees += [self.min_degree] * 2
                else:
                    degrees.append(self.max_degree if is_unresolved[cell] else degree)
                breakpoints.append(mesh.breakpoints[cell + 1])
            if len(degrees) > self.max_cells or np.diff(breakpoints).min() <= 0:
                return fibers._replace(is_resolved=False)
            mesh = AxisMesh(np.array(breakpoints), np.array(degrees))

    def _sample(self, function: FiberFunction, mesh: AxisMesh, inset: float) -> Fibers:
        nodes, weights, transforms = [], [], []
        for cell, (degree, fraction) in enumerate(zip(mesh.degrees, mesh.fractions, strict=True)):
            reference_nodes, reference_weights, transform = get_lobatto_rule(int(degree))
            lower, upper = mesh.breakpoints[cell : cell + 2]
            nodes.append(mesh.map_nodes(cell, reference_nodes).clip(lower + inset, upper - inset))
            weights.append(fraction * reference_weights)
            transforms.append(np.sqrt(fraction) * transform)
        coordinates = np.concatenate(nodes)
        transform = transforms[0] if len(transforms) == 1 else scipy.linalg.block_diag(*transforms)
        values = function(coordinates, slice(None))
        return Fibers(mesh, coordinates, np.concatenate(weights), values, transform)

    def _find_split(self, function: FiberFunction, index: int, nodes: np.ndarray, rounding: float) -> float:
        """Return a jump or a kink of function `index` between `nodes`, or else their midpoint."""
        evaluate = lambda coordinates: function(coordinates, slice(index, index + 1))[:, 0]
        for order in 1, 2:
            position = _locate_singularity(evaluate, nodes[0], nodes[-1], order, rounding)
            # A singularity at an end needs a graded mesh.
            if (
                position is not None
                and min(position - nodes[0], nodes[-1] - position) > ZOOM_INTERVALS * rounding
            ):
                return position
        return (nodes[0] + nodes[-1]) / 2


def _locate_singularity(
    evaluate: Callable[[np.ndarray], np.ndarray], lower: float, upper: float, order: int, rounding: float
) -> float | None:
    """Zoom in on the largest difference of this `order`. Return None if it shrinks like a smooth one."""
    min_ratio = 16 * (order / ZOOM_INTERVALS) ** order
    previous, zoom_count = 0.0, 0
    while True:
        coordinates = np.linspace(lower, upper, ZOOM_INTERVALS + 1)
        values = evaluate(coordinates)
        differences = abs(np.diff(values, order))
        largest = differences.argmax()
        if differences[largest] <= min_ratio * previous:
            return None
        lower, upper = coordinates[[largest, largest + order]]
        previous, zoom_count = differences[largest], zoom_count + 1
        if (
            upper - lower <= 2 * rounding
            or previous <= ZOOM_INTERVALS * get_machine_epsilon() * abs(values).max()
        ):
            return (lower + upper) / 2 if zoom_count > 2 else None
