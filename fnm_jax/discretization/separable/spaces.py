"""The continuous piecewise polynomials on one axis, and the refinement of their meshes."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
import scipy.linalg

from fnm_jax.discretization.separable.terms import FACE_INTEGRALS, Integral, SeparableForm
from fnm_jax.linalg.trains import algebra
from fnm_jax.linalg.trains.functions import AxisMesh, FunctionTrain, get_lobatto_rule, merge_meshes


class AxisSpace:
    """A basis of orthonormal eigenfunctions, followed by one nodal function for each Dirichlet face.

    The eigenfunctions are those of the operator with its coefficients averaged over all other axes.

    Args:
        form: the problem.
        axis: the index of the axis.
        mesh: the cells and degrees.
        marginals: for each operator term, that average as coefficients on the term's own mesh.

    Attributes:
        nodes: the distinct Lobatto nodes of the cells.
        basis: the coefficients of the basis on `mesh`, of shape (modes, functions).
        interpolation: the matrix from values at `nodes` to coefficients in `basis`.
        eigenvalues: ascending, without the smallest value of the reaction.
        min_reaction: that value, which would otherwise count once for each axis.
        points, weights: a rule that is exact for a coefficient times two functions, then the two ends. The
            weights of the ends turn a mean over a face into its integral divided by the volume.
        values, derivatives: the basis at `points`, of shape (points, functions).
    """

    def __init__(
        self, form: SeparableForm, axis: int, mesh: AxisMesh, marginals: Sequence[np.ndarray]
    ) -> None:
        self.mesh = mesh
        points, weights = merge_meshes([mesh, form.merge_data_meshes(axis)]).build_quadrature(3)
        self.points = np.append(points, mesh.breakpoints[[0, -1]])
        self.weights = np.append(weights, [1 / mesh.length] * 2)
        modes = mesh.evaluate_modes(self.points)
        slopes = modes @ mesh.derivative_matrix
        diffusion, reaction = self._average_coefficients(form, axis, marginals)
        self._end_diffusions = diffusion[[0, -3]]
        self.min_reaction = float(reaction[:-2].min())
        reaction[:-2] -= self.min_reaction
        energy_factor = np.vstack(
            [
                np.sqrt(self.weights * coefficient.clip(0))[:, None] * table
                for coefficient, table in ((diffusion, slopes), (reaction, modes))
            ]
        )
        self.nodes, nodal_basis = _build_nodal_basis(mesh)
        is_fixed, is_free = np.zeros(len(self.nodes), bool), np.ones(len(self.nodes), bool)
        is_fixed[[0, -1]] = form.get_essential_faces(axis)
        if axis in form.periodic_axes:
            nodal_basis[:, 0] += nodal_basis[:, -1]
            is_free[-1] = False
        is_free &= ~is_fixed
        shift = diffusion.mean() / mesh.length**2 or 1.0
        eigenfunctions = _compute_eigenfunctions(nodal_basis[:, is_free], energy_factor, shift)
        self.eigenvalues = ((energy_factor @ eigenfunctions) ** 2).sum(axis=0)
        self.basis = np.hstack([eigenfunctions, nodal_basis[:, is_fixed]])
        self.interpolation = np.vstack(
            [np.linalg.lstsq(eigenfunctions, nodal_basis * is_free)[0], np.eye(len(self.nodes))[is_fixed]]
        )
        self.values, self.derivatives = modes @ self.basis, slopes @ self.basis

    @property
    def free_count(self) -> int:
        """The number of eigenfunctions."""
        return len(self.eigenvalues)

    def compute_face_loads(self, side: int, *, is_essential: bool) -> np.ndarray:
        """Return the load on each eigenfunction of a unit flux, or of a unit value, at one end."""
        loads = self.values[side - 2]
        if is_essential:
            loads = (1 - 2 * side) * self._end_diffusions[side] * self.derivatives[side - 2]
        return loads[: self.free_count] / self.mesh.length

    def _average_coefficients(
        self, form: SeparableForm, axis: int, marginals: Sequence[np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the diffusion and the reaction at `points`. At the ends, the reaction is Robin's."""
        diffusion, reaction = np.zeros((2, len(self.points)))
        for term, marginal in zip(form.operator_terms, marginals, strict=True):
            mass_weight = term.weights[:, Integral.MASS].sum()
            if mass_weight or term.weights[axis].any():
                values = term.coefficient.meshes[axis].evaluate_modes(self.points) @ marginal
                diffusion[:-2] += term.weights[axis, Integral.STIFFNESS] * values[:-2]
                reaction[:-2] += mass_weight * values[:-2]
                reaction[-2:] += term.weights[axis, FACE_INTEGRALS] * values[-2:]
        return diffusion, reaction


def _build_nodal_basis(mesh: AxisMesh) -> tuple[np.ndarray, np.ndarray]:
    """Return the Lobatto nodes, and the coefficients of their cardinal functions, of shape (modes, nodes)."""
    nodes = np.empty(mesh.degrees.sum() + 1)
    basis = np.zeros((len(mesh.mode_cells), len(nodes)))
    start = 0
    for cell, degree in enumerate(mesh.degrees):
        reference_nodes, _, transform = get_lobatto_rule(int(degree))
        columns = slice(start, start + degree + 1)
        nodes[columns] = mesh.map_nodes(cell, reference_nodes)
        basis[mesh.mode_cells == cell, columns] = np.sqrt(mesh.fractions[cell]) * transform
        start += degree
    return nodes, basis


def _compute_eigenfunctions(basis: np.ndarray, energy_factor: np.ndarray, shift: float) -> np.ndarray:
    """Return orthonormal functions in the span of `basis` that are orthogonal in the energy.

    The SVD of the shifted inverse's square root keeps the low eigenvalues accurate on a graded mesh.
    """
    triangle = np.linalg.qr(np.vstack([energy_factor @ basis, math.sqrt(shift) * basis]), mode="r")
    inverse_root = scipy.linalg.solve_triangular(triangle, basis.T, trans="T").T
    _, singular_values, right = np.linalg.svd(inverse_root, full_matrices=False)
    # Multiplying `basis` last keeps the functions continuous and zero on Dirichlet faces, to rounding.
    return basis @ scipy.linalg.solve_triangular(triangle, right.T / singular_values)


@dataclasses.dataclass(frozen=True)
class MeshRefiner:
    """Raises the degree of cells whose highest modes are large, then splits them toward a layer.

    Attributes:
        min_degree: the least degree of an initial mesh.
        max_initial_degree: up to this degree, an initial mesh has that of the data.
        degree_growth: the factor by which a degree rises.
        split_degree: from this degree on, a cell with a layer is split instead.
        max_degree: a cell of this degree is bisected.
        grading: the fraction of a cell that is split off at a layer.
        layer_ratio: a cell has a layer at one end if its high modes are this much larger there.
        max_modes: a mesh with this many modes is not refined.
        min_fraction: nor is a cell that has less than this fraction of the axis.
    """

    min_degree: int = 6
    max_initial_degree: int = 16
    degree_growth: float = 1.5
    split_degree: int = 20
    max_degree: int = 32
    grading: float = 0.15
    layer_ratio: float = 2.0
    max_modes: int = 320
    min_fraction: float = 1e-6

    def build_initial_mesh(self, data_mesh: AxisMesh) -> AxisMesh:
        """Return a mesh whose enrichment represents the data, so that the estimate misses none of it."""
        degrees = data_mesh.degrees.clip(self.min_degree, self.max_initial_degree)
        min_degrees = np.ceil(data_mesh.degrees / self.degree_growth).astype(int)
        return AxisMesh(data_mesh.breakpoints, np.maximum(degrees, min_degrees))

    def enrich(self, mesh: AxisMesh) -> AxisMesh:
        """Return the mesh on which the error of a function on `mesh` is estimated."""
        return AxisMesh(mesh.breakpoints, np.ceil(self.degree_growth * mesh.degrees).astype(int))

    def refine(self, function: FunctionTrain, tolerance: float) -> list[AxisMesh]:
        """Return meshes on which the two highest modes of `function` are likely to be below `tolerance`."""
        threshold = tolerance / math.sqrt(sum(len(mesh.degrees) for mesh in function.meshes))
        centers = algebra.iterate_centers(function.cores)
        return [self._refine_axis(*pair, threshold) for pair in zip(function.meshes, centers, strict=True)]

    def _refine_axis(self, mesh: AxisMesh, center: np.ndarray, threshold: float) -> AxisMesh:
        if len(mesh.mode_cells) >= self.max_modes:
            return mesh
        breakpoints, degrees = [mesh.breakpoints[0]], []
        for cell, degree in enumerate(mesh.degrees):
            coefficients = center[:, mesh.mode_cells == cell]
            if np.linalg.norm(coefficients[:, -2:]) <= threshold or mesh.fractions[cell] < self.min_fraction:
                degrees.append(degree)
            else:
                fraction, child_degrees = self._plan_cell(coefficients, int(degree))
                breakpoints += [] if fraction is None else [mesh.map_nodes(cell, np.array(2 * fraction - 1))]
                degrees += child_degrees
            breakpoints.append(mesh.breakpoints[cell + 1])
        if np.array_equal(degrees, mesh.degrees):
            return mesh
        return AxisMesh(np.array(breakpoints), np.array(degrees))

    def _plan_cell(self, coefficients: np.ndarray, degree: int) -> tuple[float | None, list[int]]:
        """Return the fraction at which to split an unresolved cell, if any, and the degrees of its parts."""
        # At the ends, the modes are ±1 times their scale. Those of a layer add up at its end.
        lower_size, upper_size = (
            np.linalg.norm(sign ** np.arange(4) @ coefficients[:, -4:]) for sign in (-1, 1)
        )
        if degree >= self.split_degree and lower_size > self.layer_ratio * upper_size:
            return self.grading, [self.split_degree, degree]
        if degree >= self.split_degree and upper_size > self.layer_ratio * lower_size:
            return 1 - self.grading, [degree, self.split_degree]
        if degree < self.max_degree:
            return None, [min(math.ceil(self.degree_growth * degree), self.max_degree)]
        return 0.5, [math.ceil(self.max_degree * 3 / 4)] * 2
