"""The base class of charts that consist of many cells."""

import abc
import copy
import functools
from collections.abc import Sequence

import numpy as np

from fnm_jax.domains.domain import Chart, Image

# `map_uniform` approximates the Jacobian by a constant on each of several strips of a cell.
MAX_STRIPS_PER_CELL = 32
MAX_TOTAL_STRIPS = 2**14


def locate_intervals(edges: np.ndarray, fractions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Locate points in a partition of the interval from 0 to `edges[-1]`.

    Args:
        edges: The increasing breakpoints, starting at 0.
        fractions: The points, as fractions of `edges[-1]`, shape (n,).

    Returns:
        The index of each point's subinterval, and its local coordinate in [0, 1) there.
    """
    positions = np.minimum(fractions * edges[-1], np.nextafter(edges[-1], 0))
    intervals = np.searchsorted(edges[1:], positions, side="right")
    return intervals, (positions - edges[intervals]) / (edges[intervals + 1] - edges[intervals])


def assign_allocation_weights(charts: Sequence[Chart]) -> list[Chart]:
    """Return copies of `charts` with their `allocation_weight` set.

    Half of a rule's points are allocated by measure and half equally, so that small charts are resolved too.
    """
    mean_measure = np.mean([chart.measure for chart in charts])
    copies = [copy.copy(chart) for chart in charts]
    for chart in copies:
        chart.allocation_weight = float(1 + chart.measure / mean_measure)
    return copies


class CellChart(Chart):
    """A cell chart is a union of cells, each of which is a smooth image of the unit cube.

    Args:
        spans: The extent of each cell on each axis relative to the domain's, shape (cells, axes).
        domain_width: The largest width of the domain's bounding box.
        measure: The total measure of the cells.
    """

    node_count_factor = 1  # multiplies the number of Gauss nodes per axis that a box would get

    def __init__(self, spans: np.ndarray, domain_width: float, measure: float) -> None:
        self.spans = spans
        self.cell_count = len(spans)
        self.measure = measure
        self.lengths = domain_width * spans.max(axis=0)

    def get_cell_spans(self) -> np.ndarray:
        return self.spans

    @abc.abstractmethod
    def map_cells(self, reference: np.ndarray, cells: np.ndarray) -> Image: ...

    def smooth(self, reference: np.ndarray) -> Image:
        """Fall back on `map_uniform`, because no single map is smooth across cells."""
        return self.map_uniform(reference)

    def _compute_strip_weights(self) -> np.ndarray:
        """Return the unnormalized sampling probability of equal strips along each cell's first axis.

        The shape is (cells, strips per cell), or (cells,) for one strip per cell.
        """
        strips_per_cell = int(np.clip(MAX_TOTAL_STRIPS // self.cell_count, 1, MAX_STRIPS_PER_CELL))
        midpoints = np.full((self.cell_count * strips_per_cell, len(self.lengths)), 0.5)
        cells, midpoints[:, 0] = np.divmod(np.arange(len(midpoints)), strips_per_cell)
        midpoints[:, 0] = (midpoints[:, 0] + 0.5) / strips_per_cell
        return self.map_cells(midpoints, cells).jacobian.reshape(self.cell_count, strips_per_cell)

    @functools.cached_property
    def _strip_edges(self) -> np.ndarray:
        """The cumulative sampling probabilities of all strips, from 0 to 1."""
        strip_weights = self._compute_strip_weights()
        return np.concatenate([[0], np.cumsum(strip_weights / strip_weights.sum())])

    @property
    def _strips_per_cell(self) -> int:
        return (len(self._strip_edges) - 1) // self.cell_count

    def _map_cells_uniformly(self, reference: np.ndarray, cells: np.ndarray) -> Image:
        """Map as `map_cells` does. An override may give up smoothness for a more uniform Jacobian."""
        return self.map_cells(reference, cells)

    def map_uniform(self, reference: np.ndarray) -> Image:
        """Select a strip by the first coordinate, and reuse the remainder as the coordinate in it."""
        strips, local_coordinates = locate_intervals(self._strip_edges, reference[:, 0])
        cells, strip_offsets = np.divmod(strips, self._strips_per_cell)
        cell_reference = np.column_stack(
            [(strip_offsets + local_coordinates) / self._strips_per_cell, reference[:, 1:]]
        )
        image = self._map_cells_uniformly(cell_reference, cells)
        probabilities = np.diff(self._strip_edges)[strips]
        return image._replace(jacobian=image.jacobian / (self._strips_per_cell * probabilities))

    def cluster_near_boundary(self, reference: np.ndarray, strength: float) -> tuple[np.ndarray, np.ndarray]:
        edges = self._strip_edges[:: self._strips_per_cell]
        cells, local_coordinates = locate_intervals(edges, reference[:, 0])
        clustered, jacobian = super().cluster_near_boundary(
            np.column_stack([local_coordinates, reference[:, 1:]]), strength
        )
        clustered[:, 0] = (edges[cells] + clustered[:, 0] * np.diff(edges)[cells]) / edges[-1]
        return clustered, jacobian
