"""The collocation equations of a problem in the interior, on the boundary and on interfaces."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from fnm_jax import jets
from fnm_jax.forms.equations import Derivative, Equations, build_scaled_equations
from fnm_jax.inputs import data
from fnm_jax.networks.network import sum_network_jets
from fnm_jax.problems.boundary import Traces, sample_traces
from fnm_jax.problems.elliptic import Elliptic
from fnm_jax.problems.fit import Fit
from fnm_jax.problems.partition import Partition
from fnm_jax.problems.problem import Problem
from fnm_jax.quadrature.graded import RefinementCenters
from fnm_jax.quadrature.rule import Nodes, Rule, concatenate_nodes
from fnm_jax.runtime.arrays import xp
from fnm_jax.strong_form import linearization, operators
from fnm_jax.strong_form.analysis import StrongFormAnalysis
from fnm_jax.strong_form.balances import Sectors, build_force_balances
from fnm_jax.strong_form.boundary import append_labels, build_boundary_equations
from fnm_jax.strong_form.corners import sample_free_corners
from fnm_jax.strong_form.interfaces import InterfacePoints, build_interface_points
from fnm_jax.strong_form.operators import StrongOperator
from fnm_jax.strong_form.scales import ERROR_PHASE, ErrorScales, compute_conductances, sum_by_label
from fnm_jax.strong_form.systems.equations import SystemSample

JetFunction = Callable[[np.ndarray, int], np.ndarray]

# The total squared weight of the corner equations, relative to that of the interior equations.
CORNER_WEIGHT_FRACTION = 0.05


@dataclasses.dataclass(frozen=True)
class CollocationSystem:
    """A strong form together with the rule and row weights with which it is sampled."""

    analysis: StrongFormAnalysis
    rule: Rule
    refinement_centers: RefinementCenters | None = None
    attenuation_exponent: float = 0.0  # the exponent of the weight attenuation in `ErrorScales`
    sectors: Sectors | None = None  # at the free corners that have a force balance
    # The jets of the function at which a nonlinear problem is linearized.
    linearization_jets: JetFunction = functools.partial(sum_network_jets, ())
    traced_half_widths: Any = None  # traced half widths, if `problem.domain` is only a reference domain
    bounds_modulus: bool = False  # see `linearize_energy`

    @property
    def problem(self) -> Problem:
        return self.analysis.problem

    @property
    def partition(self) -> Partition | None:
        return self.analysis.partition

    def sample(self, rng: np.random.Generator, copies: int) -> list[Equations]:
        """Sample one group of equations for the interior, and one for each boundary or corner condition.

        Their sum of squares approximates `copies` times the squared norm of the continuous residual.
        """
        if self.analysis.structure is not None:
            with np.errstate(all="ignore"):  # a Newton iterate may leave the range of the residual
                return SystemSample(self, rng, copies).build_equations()
        problem = self.problem
        domain = self.problem.domain
        interior_nodes = self.rule.interior(domain, rng)
        interior_nodes = interior_nodes._replace(weights=copies * interior_nodes.weights)
        labels = None if self.partition is None else self.partition.labels(interior_nodes.points)
        if isinstance(problem, Fit):
            identity = Derivative(np.ones((1, 1)), 0)
            target = data.sample("target", problem.target, interior_nodes.points)
            return [
                build_scaled_equations(
                    append_labels(interior_nodes.points, labels),
                    [identity],
                    target,
                    np.sqrt(interior_nodes.weights),
                )
            ]

        boundary_nodes = self.rule.boundary(domain, rng)
        half_widths = domain.half_widths
        if self.traced_half_widths is not None:
            boundary_nodes = boundary_nodes._replace(
                curvatures=boundary_nodes.curvatures / self.traced_half_widths[0]
            )
            half_widths = self.traced_half_widths
        interfaces = build_interface_points(problem, self.partition, boundary_nodes)
        m = problem.half_order
        traces = self.build_traces(interfaces)
        operator = self.build_operator(interior_nodes, interfaces)
        dirichlet_points = boundary_nodes.points[
            (traces.essential[0] > 0) & ~interfaces.is_interface if self.refinement_centers else slice(0)
        ]
        relative_conductances = self._compute_relative_conductances(
            operator, interior_nodes, labels, interfaces, traces, copies
        )
        scales = ErrorScales(
            half_widths,
            interior_nodes.points,
            self.refinement_centers,
            dirichlet_points,
            self.attenuation_exponent,
            self.sectors,
        )
        wavenumber = xp.compute_row_norms(scales.wavenumbers)
        operator_scale = (
            operator.interior_modulus * wavenumber ** (2 * m)
            + operator.advection_speed * wavenumber
            + operator.reaction
        )
        row_weights = (
            np.sqrt(interior_nodes.weights)
            * scales.refinement_ratio**m
            * scales.dirichlet_attenuation
            * scales.force_amplification ** (m - 1)
        )
        row_weights = row_weights / (
            operator_scale if labels is None else operator_scale * relative_conductances[labels]
        )
        equations = [
            build_scaled_equations(
                append_labels(interior_nodes.points, labels), operator.interior, operator.source, row_weights
            )
        ]

        root_volume = np.sqrt(interior_nodes.weights.sum())
        scales = ErrorScales(
            half_widths,
            boundary_nodes.points,
            self.refinement_centers,
            dirichlet_points,
            self.attenuation_exponent,
            self.sectors,
        )
        equations += build_boundary_equations(
            operator, interfaces, traces, scales, root_volume, relative_conductances
        )
        corner_scale = root_volume * np.sqrt(CORNER_WEIGHT_FRACTION) / xp.mean(ERROR_PHASE / half_widths) ** 2
        is_constrained = (traces.essential[0] > 0) | interfaces.is_interface
        return (
            equations
            + self._build_corner_equations(boundary_nodes, is_constrained, corner_scale, copies, rng)
            if m == 2
            else equations
        )

    def _build_corner_equations(
        self,
        boundary_nodes: Nodes,
        is_constrained: np.ndarray,
        corner_scale: float,
        copies: int,
        rng: np.random.Generator,
    ) -> list[Equations]:
        """Return the force balances at the free corners of a fourth-order problem."""
        plate = self.problem
        assert isinstance(plate, Elliptic)
        domain = plate.domain
        loads = self.analysis.loads
        equations = []
        balanced_tips = self.sectors.tips if self.sectors else boundary_nodes.points[:0]
        if self.sectors:
            indices = np.resize(
                np.arange(len(balanced_tips)), len(balanced_tips) + -len(balanced_tips) % copies
            )
            sectors = Sectors(*(field[indices] for field in self.sectors))
            equations.append(
                build_force_balances(
                    plate, sectors, loads.get_nodal_forces(sectors.tips, domain), corner_scale
                )
            )
        if self.partition:
            return (
                [self.analysis.junctions.build_equations(copies, corner_scale)]
                if self.analysis.junctions
                else []
            )
        corners = (
            None
            if is_constrained.all()
            else sample_free_corners(plate, boundary_nodes, is_constrained, balanced_tips, rng)
        )
        if corners:
            rigidity = data.sample(plate.diffusion_name, plate.diffusion, corners.points)
            twists = -loads.get_nodal_forces(corners.points, domain) / (2 * (1 - plate.poisson) * rigidity)
            row_weights = corners.is_free * corner_scale / np.sqrt(len(corners.is_free))
            equations.append(build_scaled_equations(corners.points, [corners.twist], twists, row_weights))
        return equations

    def build_traces(self, interfaces: InterfacePoints) -> Traces:
        """Return the boundary data at all boundary and interface points."""
        problem = self.problem
        nodes, offset_points, _ = interfaces.near_side
        m = self.problem.half_order
        boundary_traces = sample_traces(
            problem.boundary, problem.domain, nodes.select(interfaces.has_conditions), m
        )
        zero = np.zeros((m, len(nodes.points)))
        robin_coefficients, essential, targets, loads = (
            xp.scatter_values(interfaces.has_conditions, part, zero) for part in boundary_traces
        )
        essential = xp.scatter_values(interfaces.imposes_continuity, 1, essential)
        value_row = np.eye(m, 1)
        if problem.domain.dimension == 1:
            forces = self.analysis.loads.get_nodal_forces(nodes.points, problem.domain) * (1 - essential[0])
            loads = loads + value_row * forces[None]
        for energy, density in zip(problem.boundary_energies, self.analysis.boundary_densities, strict=True):
            is_selected = (
                energy.select_nodes(problem.domain, nodes) & ~interfaces.is_interface & (essential[0] == 0)
            )
            linearized = linearization.linearize_boundary_energy(
                density, nodes.points, self.linearization_jets(offset_points.T, 0)[0]
            )
            robin_coefficient, load = (
                value_row * xp.where(is_selected, part, 0)[None] for part in linearized
            )
            # The Robin term acts on u − target, and a penalty may have set a nonzero target.
            robin_coefficients = robin_coefficients + robin_coefficient
            loads = loads + load - robin_coefficient * targets
        return Traces(robin_coefficients, essential, targets, loads)

    def build_operator(self, interior_nodes: Nodes, interfaces: InterfacePoints) -> StrongOperator:
        """Sample the operator. Its boundary arrays cover the near side, and then the far side if there is
        one.
        """
        sides = [
            side.nodes._replace(points=side.offset_points)
            for side in (interfaces.near_side, interfaces.far_side)
            if side
        ]
        boundary_nodes = concatenate_nodes(sides)
        problem, interior_points = self.problem, interior_nodes.points
        if isinstance(problem, Elliptic):
            labels = self.partition.compute_strict_labels if self.partition else problem.domain.inside
            anisotropic = self.analysis.anisotropic
            if anisotropic is None:
                # A scalar may vanish on the boundary, but a matrix is validated there too.
                anisotropic = all(
                    operators.is_anisotropic(problem, points)
                    for points in (interior_points, boundary_nodes.points)
                    if len(points)
                )
            return operators.build_linear_operator(
                problem,
                interior_points,
                boundary_nodes,
                labels if self.analysis.uses_finite_differences else None,
                anisotropic,
            )
        assert self.analysis.density
        interior_jets = self.linearization_jets(interior_points.T, 2)
        boundary_jets = self.linearization_jets(boundary_nodes.points.T, 1)
        return linearization.linearize_energy(
            self.analysis.density,
            interior_nodes,
            interior_jets,
            boundary_nodes,
            boundary_jets,
            bounds_modulus=self.bounds_modulus,
        )

    def measure_wavenumber(self, rng: np.random.Generator) -> float:
        """Return the root of the mean of −reaction / diffusion in a scalar linearization, or 0."""
        domain, structure = self.problem.domain, self.analysis.structure
        if structure is None:
            nodes = self.rule.interior(domain, rng)
            interfaces = build_interface_points(self.problem, self.partition, self.rule.boundary(domain, rng))
            operator = self.build_operator(nodes, interfaces)
            reactions, moduli = operator.interior[0].weights[0], operator.interior_modulus
        else:
            sample = SystemSample(self, rng, 1)
            nodes, weights = sample.interior_nodes, sample.interior_rows.weights[0, 0]
            reactions, moduli = (
                weights[0],
                -weights[jets.get_tensor_indices(domain.dimension, 2).diagonal()].mean(axis=0),
            )
        ratios = reactions / np.where(moduli == 0, np.inf, moduli)
        return float(np.sqrt(np.fmax(0, -np.average(ratios, weights=nodes.weights))))

    def _compute_relative_conductances(
        self,
        operator: StrongOperator,
        interior_nodes: Nodes,
        labels: np.ndarray | None,
        interfaces: InterfacePoints,
        traces: Traces,
        copies: int,
    ) -> np.ndarray:
        """Return the conductance of each subdomain divided by its modulus."""
        near_labels = interfaces.near_side.labels
        far_labels = interfaces.far_side.labels if interfaces.far_side else None
        if self.partition is None or labels is None or near_labels is None or far_labels is None:
            return np.ones(1)
        sum_by_subdomain = functools.partial(sum_by_label, label_count=len(self.partition))
        moduli = sum_by_subdomain(labels, operator.interior_modulus) / np.maximum(
            1, sum_by_subdomain(labels, np.ones(len(labels)))
        )
        moduli = xp.where(moduli == 0, moduli.max(), moduli)
        robin_coefficients = sum_by_subdomain(
            near_labels, traces.robin_coefficients[0] * interfaces.near_side.nodes.weights
        )
        robin_coefficients = robin_coefficients + sum_by_subdomain(
            labels, operator.reaction * interior_nodes.weights / copies
        )
        power = 2 * self.problem.half_order - self.problem.domain.dimension
        has_dirichlet = sum_by_subdomain(near_labels, traces.essential[0] * ~interfaces.is_interface) > 0
        support_stiffnesses = xp.where(has_dirichlet, np.inf, robin_coefficients * self.partition.size**power)
        return (
            compute_conductances(moduli, support_stiffnesses, np.unique([near_labels, far_labels], axis=1))
            / moduli
        )
