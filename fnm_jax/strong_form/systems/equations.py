"""The collocation equations of a `SystemProblem`.

Each point has several consecutive equations. Equation r has its own `terms` on component r, and its terms on
the other components, and on the far side of an interface, in `coupled_equations`.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fnm_jax import jets
from fnm_jax.forms.equations import Derivative, Equations, build_scaled_equations
from fnm_jax.problems.systems.problem import LinearRows, SystemProblem, build_value_rows
from fnm_jax.runtime.arrays import is_traced, xp
from fnm_jax.strong_form.interfaces import InterfacePoints, build_interface_points
from fnm_jax.strong_form.scales import ERROR_PHASE, ErrorScales, compute_conductances, sum_by_label
from fnm_jax.strong_form.systems.scales import compute_component_scales, compute_symbol_magnitudes

if TYPE_CHECKING:
    from fnm_jax.strong_form.system import CollocationSystem

# Where a nonlinear operator degenerates, its row scales are at least this fraction of those of its mean.
MIN_SCALE_FRACTION = 1e-2


class SystemSample:
    """The rows of a system on one draw of a rule, and their scales.

    Attributes:
        interior_nodes, interior_rows: the interior points and the unscaled equations there.
        interfaces: the boundary and interface points.
        boundary_rows: the unscaled equations there, and then their terms on the far side, if there is one.
        component_scales: the natural magnitude of each component, of shape (components,).
    """

    def __init__(self, system: CollocationSystem, rng: np.random.Generator, copies: int) -> None:
        problem, structure = system.problem, system.analysis.structure
        assert isinstance(problem, SystemProblem)
        assert structure is not None
        self._system, self._problem, self._structure, self._copies = system, problem, structure, copies
        domain = problem.domain
        nodes = system.rule.interior(domain, rng)
        self.interior_nodes = nodes._replace(weights=copies * nodes.weights)
        partition = system.partition if system.analysis.has_interfaces else None
        self.interfaces = build_interface_points(problem, partition, system.rule.boundary(domain, rng))
        self._labels = partition.labels(nodes.points) if partition else None
        self.interior_rows = problem.sample_interior_rows(nodes.points, self._get_state)
        self.boundary_rows = self._sample_boundary_rows(self.interfaces)
        self._base_wavenumbers = ERROR_PHASE / domain.half_widths
        self._mean_weights = abs(self.interior_rows.get_scale_weights()).mean(axis=3, keepdims=True)
        self.component_scales = np.ones(problem.component_count)
        if problem.component_count > 1 and not problem.is_self_adjoint:
            magnitudes = compute_symbol_magnitudes(self._mean_weights, self._base_wavenumbers[None])
            self.component_scales = compute_component_scales(magnitudes[..., 0])

    def build_equations(self) -> list[Equations]:
        """Return the interior group, the boundary group, and the constraints of any null space."""
        system, interfaces, nodes = self._system, self.interfaces, self.interior_nodes
        boundary_nodes = interfaces.near_side.nodes
        is_essential = self._problem.select_essential(boundary_nodes) & ~interfaces.is_interface
        dirichlet_points = boundary_nodes.points[self._structure.select_dirichlet(is_essential)]
        interior_scales, boundary_scales = (
            ErrorScales(
                self._problem.domain.half_widths,
                points,
                system.refinement_centers,
                dirichlet_points,
                system.attenuation_exponent,
                None,
            )
            for points in (nodes.points, boundary_nodes.points)
        )
        conductances = self._compute_relative_conductances(is_essential.any(axis=0))
        get_force_scales = lambda labels: (
            conductances[0 if labels is None else labels] / self._structure.force_weight
        )
        row_scales = self._measure_rows(self.interior_rows.get_scale_weights(), interior_scales)
        if not system.analysis.linear:
            mean_scales = self._measure_rows(self._mean_weights, interior_scales)
            row_scales = xp.maximum(row_scales, MIN_SCALE_FRACTION * mean_scales)
        row_scales = row_scales * xp.atleast_2d(get_force_scales(self._labels))
        weights = np.sqrt(nodes.weights) * interior_scales.refinement_ratio
        sides = [(nodes.points, self._labels, self.interior_rows)]
        equations = [self._assemble(sides, weights * interior_scales.dirichlet_attenuation, row_scales)]

        sides, row_scales = [], 0.0
        for side, rows in zip((interfaces.near_side, interfaces.far_side), self.boundary_rows, strict=False):
            assert side is not None
            sides.append((side.nodes.points, side.labels, rows))
            scale_weights = rows.get_scale_weights()
            is_derivative = np.arange(scale_weights.shape[2])[:, None] > 0
            factors = xp.where(is_derivative, xp.atleast_2d(get_force_scales(side.labels)), 1.0)
            scale_weights = scale_weights * factors[None, None]
            row_scales = row_scales + self._measure_rows(scale_weights, boundary_scales)
        fractions = boundary_nodes.weights / boundary_nodes.weights.sum()
        weights = np.sqrt(nodes.weights.sum() * fractions * boundary_scales.refinement_ratio)
        equations.append(self._assemble(sides, weights * boundary_scales.dirichlet_attenuation, row_scales))
        modes = self._structure.null_modes
        if modes is None or not len(modes.constraint_nodes.points):
            return equations
        constraints = modes.build_constraints(
            modes.constraint_nodes, system.partition, self.component_scales, self._copies
        )
        return [*equations, constraints]

    def _get_state(self, points: np.ndarray, order: int) -> Any:
        shape = self._problem.component_count, jets.get_order_slice(points.shape[1], order).stop, len(points)
        if self._system.analysis.linear:
            return np.zeros(shape)
        return xp.broadcast_to(self._system.linearization_jets(points.T, order), shape)

    def _sample_boundary_rows(self, interfaces: InterfacePoints) -> list[LinearRows]:
        problem, is_interface = self._problem, interfaces.is_interface
        nodes, inner_points, _ = interfaces.near_side
        rows = problem.sample_boundary_rows(nodes, inner_points, ~is_interface, self._get_state)
        if interfaces.far_side is None:
            return [rows]
        row_count = max(len(rows.target), problem.component_count)
        values = build_value_rows(
            np.zeros((problem.component_count, len(is_interface))), nodes.points.shape[1]
        )
        # A component whose second derivatives do not occur has no continuous flux.
        has_flux = (self._structure.component_orders == 2)[:, None] & ~interfaces.imposes_continuity
        zero = values._replace(weights=0 * values.weights)
        sides = []
        for side, sign, outside in (interfaces.near_side, 1, rows), (interfaces.far_side, -1, zero):
            jump = values._replace(weights=sign * values.weights * interfaces.imposes_continuity)
            jump = jump.replace_where(
                has_flux, problem.sample_flux_rows(side.offset_points, side.nodes.normals)
            )
            sides.append(
                _pad_rows(outside, row_count).replace_where(is_interface[None], _pad_rows(jump, row_count))
            )
        return sides

    def _measure_rows(self, weights: Any, scales: ErrorScales) -> Any:
        """Return the response of each row to errors of the natural size in all components: (rows, points)."""
        # A component with fewer derivatives, such as a pressure, has larger errors at small scales.
        growth = scales.refinement_ratio ** (2.0 - self._structure.component_orders[:, None])
        magnitudes = compute_symbol_magnitudes(weights, scales.wavenumbers)
        return (magnitudes * (self.component_scales[:, None] * growth)[None]).sum(axis=1)

    def _compute_relative_conductances(self, is_supported: np.ndarray) -> Any:
        """Return the conductance of each subdomain divided by its modulus. See `compute_conductances`."""
        partition, (near_side, far_side, *_) = self._system.partition, self.interfaces
        if self._labels is None or partition is None or far_side is None or not self._problem.is_self_adjoint:
            return np.ones(len(partition or [None]))
        assert near_side.labels is not None
        sum_by_subdomain = functools.partial(sum_by_label, label_count=len(partition))
        leading = jets.get_order_slice(self._problem.domain.dimension, 2)
        point_moduli = abs(self.interior_rows.get_scale_weights()[:, :, leading]).sum(axis=(0, 1, 2))
        moduli = sum_by_subdomain(self._labels, point_moduli) / np.maximum(
            1, sum_by_subdomain(self._labels, np.ones(len(self._labels)))
        )
        moduli = xp.where(moduli == 0, moduli.max(), moduli)
        supports = np.where(sum_by_subdomain(near_side.labels, 1.0 * is_supported), np.inf, 0.0)
        neighbors = np.unique(np.array([near_side.labels, far_side.labels]), axis=1)
        return compute_conductances(moduli, supports, neighbors) / moduli

    def _assemble(
        self,
        sides: Sequence[tuple[np.ndarray, np.ndarray | None, LinearRows]],
        point_weights: np.ndarray,
        row_scales: Any,
    ) -> Equations:
        """Return the sum of the rows of `sides`, which are given with their points and subdomain labels."""
        count, dimension = self._problem.component_count, self._problem.domain.dimension
        target = sides[0][2].target
        row_indices = np.arange(len(target))
        row_weights = (point_weights[None] / xp.where(row_scales > 0, row_scales, np.inf)).T.ravel()
        blocks = []
        for points, labels, rows in sides:
            for shift in range(count):
                components = (row_indices + shift) % count
                weights = xp.moveaxis(rows.weights[row_indices, components], 0, -1)
                columns = [np.repeat(points, len(target), axis=0)]
                if self._system.partition is not None:
                    subdomains = np.zeros(len(points)) if labels is None else labels
                    columns.append((count * subdomains[:, None] + components).reshape(-1, 1))
                if not blocks or is_traced(weights) or weights.any():
                    blocks.append((np.hstack(columns), weights.reshape(len(weights), -1)))

        def build_group(blocks: list[Any], target: Any, coupled: Equations | None) -> Equations:
            points = np.stack([points for points, _ in blocks], axis=1).reshape(-1, blocks[0][0].shape[1])
            weights = xp.stack([weights for _, weights in blocks], -1).reshape(-1, len(points))
            orders = range(2) if len(weights) == dimension + 1 else range(self._problem.min_interior_order, 3)
            terms = [Derivative(weights[jets.get_order_slice(dimension, order)], order) for order in orders]
            return build_scaled_equations(points, terms, target, xp.repeat(row_weights, len(blocks)), coupled)

        coupled = build_group(blocks[1:], 0.0, None) if blocks[1:] else None
        return build_group(blocks[:1], target.T.ravel(), coupled)


def _pad_rows(rows: LinearRows, row_count: int) -> LinearRows:
    pad_array = lambda array: xp.pad(array, [(0, row_count - len(array))] + [(0, 0)] * (array.ndim - 1))
    return LinearRows(*map(pad_array, (rows.weights, rows.target, rows.get_scale_weights())))
