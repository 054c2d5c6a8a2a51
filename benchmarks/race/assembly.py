"""Assemble and solve one finite element system with scikit-fem.

Boundary data comes from the exact solution on the boundary of the mesh, so straight cells on a curved
boundary cause no geometric error.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import skfem
from scipy.spatial import KDTree
from skfem.helpers import dd, ddot, dot, grad, mul

import fnm_jax as fnm
from benchmarks.race.equation import Field, ScaledEquation
from benchmarks.race.records import Stopwatch

LinearSolver = Callable[[Any, np.ndarray], np.ndarray]

MAX_NEWTON_STEPS = 20


class BoundaryFacets(NamedTuple):
    """The boundary facets of a mesh, with their boundary conditions."""

    indices: np.ndarray  # Shape (facets,): the facet indices in the mesh.
    midpoints: np.ndarray  # Shape (facets, d).
    normals: np.ndarray  # Shape (facets, d).
    is_essential: np.ndarray  # Shape (order / 2, facets): whether each normal derivative is prescribed.
    robin_coefficient: np.ndarray  # Shape (facets,).


class MeshIndependentData:
    """This class holds the data of one equation that is independent of the mesh."""

    def __init__(self, equation: ScaledEquation, singular_points: list[np.ndarray]) -> None:
        self.equation = equation
        self.singular_points = singular_points
        highest_derivative = equation.exact.derivative(equation.order // 2).function
        diffusion = equation.diffusion.function
        self.stress = Field(lambda y: jnp.dot(diffusion(y), highest_derivative(y)))
        self._boundary_nodes = fnm.Sobol(2**15).boundary(equation.domain, np.random.default_rng(0))
        self._tree = KDTree(equation.to_scaled(self._boundary_nodes.points))

    def classify_facets(self, mesh: skfem.Mesh) -> BoundaryFacets:
        """Assign to each boundary facet the conditions of the nearest node on the exact boundary."""
        if isinstance(mesh, skfem.MeshTri2 | skfem.MeshTet2):
            linear_mesh_class = skfem.MeshTri if mesh.dim() == 2 else skfem.MeshTet
            mesh = linear_mesh_class(mesh.p[:, : mesh.nvertices].copy(), mesh.t)
        basis = skfem.FacetBasis(mesh, mesh.elem(), intorder=2)
        midpoints = mesh.p[:, mesh.facets[:, basis.find]].mean(axis=1).T
        normals = basis.normals[..., 0].T
        _, nearest_indices = self._tree.query(midpoints)
        conditions = self.equation.evaluate_conditions(self._boundary_nodes.select(nearest_indices))
        is_essential = np.array([condition.is_essential for condition in conditions])
        return BoundaryFacets(
            basis.find, midpoints, np.asarray(normals), is_essential, conditions[0].robin_coefficient
        )


class FiniteElementSystem:
    """This class assembles the finite element system on one mesh.

    Attributes:
        seconds: The assembly time, excluding the evaluation of the problem's data.
        is_constrained: Whether each degree of freedom is prescribed.
        initial_values: The prescribed value of each constrained degree of freedom, and zero for the others.
        is_definite: Whether there is no advection and the reaction is nonnegative.
        has_null_space: Whether constants are in the null space before any constraint is imposed.
    """

    def __init__(
        self,
        data: MeshIndependentData,
        mesh: skfem.Mesh,
        boundary: BoundaryFacets,
        element: Any,
        intorder: int,
    ) -> None:
        self.data = data
        self.equation = data.equation
        self.boundary = boundary
        self._stopwatch = Stopwatch()
        mesh = dataclasses.replace(mesh)  # The copy drops the connectivity that earlier runs have cached.
        self.basis = skfem.Basis(mesh, element, intorder=intorder)
        self._build_facet_basis = lambda facets: skfem.FacetBasis(
            mesh, element, facets=facets, intorder=intorder
        )
        self.matrix, self.load = self._assemble_interior()
        is_natural = ~boundary.is_essential.all(axis=0)
        if is_natural.any():
            self._add_natural_conditions(
                self._build_facet_basis(boundary.indices[is_natural]),
                boundary.robin_coefficient[is_natural, None],
            )
        self.initial_values = self.basis.zeros()
        self.is_constrained = np.zeros(self.basis.N, bool)
        if not boundary.is_essential.any():
            if self.has_null_space:
                self.is_constrained[0] = True
        elif self.equation.order == 2:
            self._constrain_values()
        else:
            self._constrain_derivatives()
        self.seconds = self._stopwatch.seconds

    def solve(self, solver: LinearSolver, rtol: float) -> np.ndarray:
        """Return the degrees of freedom, by Newton's method to `rtol` if the equation has a sinh term."""
        u = self.initial_values
        constrained_dofs = np.flatnonzero(self.is_constrained)
        sinh_coefficient = self.equation.sinh_coefficient
        if not sinh_coefficient:
            return skfem.solve(
                *skfem.condense(self.matrix, self.load, x=u, D=constrained_dofs), solver=solver
            )
        for _ in range(MAX_NEWTON_STEPS):
            previous_u = u
            values = np.asarray(self.basis.interpolate(u))
            matrix = self.matrix + _mass_form.assemble(self.basis, c=sinh_coefficient * np.cosh(values))
            newton_source = sinh_coefficient * (values * np.cosh(values) - np.sinh(values))
            load = self.load + _load_form.assemble(self.basis, f=newton_source)
            u = skfem.solve(*skfem.condense(matrix, load, x=u, D=constrained_dofs), solver=solver)
            # Convergence is quadratic, so the next step would be about the square of this one.
            if not np.abs(u - previous_u).max() ** 2 > rtol:
                break
        return u

    def _evaluate_field(self, field: Field, basis: Any) -> np.ndarray:
        """Evaluate `field` at the quadrature points of `basis`, with trailing axes (cells, points)."""
        y = np.asarray(basis.global_coordinates())
        with self._stopwatch.pause():
            values = field(y.reshape(len(y), -1).T)
            return np.ascontiguousarray(np.moveaxis(values, 0, -1)).reshape(*values.shape[1:], *y.shape[1:])

    def _assemble_interior(self) -> tuple[Any, np.ndarray]:
        """Return the matrix and the load vector of the volume integrals and the point loads."""
        equation = self.equation
        basis = self.basis
        fields = equation.diffusion, equation.advection, equation.reaction, equation.source
        diffusion, advection, reaction, source = (self._evaluate_field(field, basis) for field in fields)
        has_unit_diffusion = diffusion.ndim == 2 and np.allclose(diffusion, 1, rtol=1e-14, atol=0)
        has_advection = advection.any()
        has_reaction = reaction.any()
        self.is_definite = not has_advection and reaction.min() >= 0
        self.has_null_space = not has_reaction and not self.boundary.robin_coefficient.any()

        @skfem.BilinearForm
        def form(u: Any, v: Any, _: Any) -> np.ndarray:
            if diffusion.ndim > 2:
                integrand = dot(mul(diffusion, grad(u)), grad(v))
            else:
                integrand = dot(grad(u), grad(v)) if equation.order == 2 else ddot(dd(u), dd(v))
                integrand = integrand if has_unit_diffusion else diffusion * integrand
            integrand = integrand + dot(advection, grad(u)) * v if has_advection else integrand
            return integrand + reaction * u * v if has_reaction else integrand

        load = _load_form.assemble(basis, f=source) if source.any() else basis.zeros()
        for position, strength in equation.point_loads:
            load += strength * basis.point_source(position)
        return form.assemble(basis), load

    def _add_natural_conditions(self, basis: Any, robin_coefficient: np.ndarray) -> None:
        """Add the Neumann and Robin terms on the facets of `basis` to the matrix and the load."""
        normals = np.asarray(basis.normals)
        stress = self._evaluate_field(self.data.stress, basis)
        robin_load = robin_coefficient * self._evaluate_field(self.equation.exact, basis)
        if self.equation.order == 2:
            self.load += _load_form.assemble(basis, f=dot(stress, normals) + robin_load)
        else:
            shear = dot(
                np.einsum("ijj...->i...", self._evaluate_field(self.data.stress.gradient, basis)), normals
            )
            moment = mul(stress, normals)
            form = skfem.LinearForm(lambda v, _: dot(moment, grad(v)) + (robin_load - shear) * v)
            self.load += form.assemble(basis)
        if robin_coefficient.any():
            self.matrix += _mass_form.assemble(basis, c=robin_coefficient + 0 * robin_load)

    def _constrain_values(self) -> None:
        """Impose the Dirichlet conditions of a second-order problem."""
        facets = self.boundary.indices[self.boundary.is_essential[0]]
        dofs = self.basis.get_dofs(facets).all()
        self.is_constrained[dofs] = True
        dof_points = self.basis.doflocs[:, dofs].T
        if np.isfinite(dof_points).all():
            with self._stopwatch.pause():
                self.initial_values[dofs] = self.equation.exact(dof_points)
        else:  # A hierarchical basis has no nodal points, so project the data instead.
            basis = self._build_facet_basis(facets)
            self.initial_values = basis.project(self._evaluate_field(self.equation.exact, basis))

    def _constrain_derivatives(self) -> None:
        """Impose the essential conditions of a fourth-order problem.

        A clamped facet constrains all its degrees of freedom. A simply supported facet constrains the value
        and the tangential derivatives.
        """
        boundary = self.boundary
        for name in dict.fromkeys(self.basis.elem.dofnames):
            axes = ["xyz".index(letter) for letter in name[2:] if letter != "n"]
            is_tangential = (np.abs(boundary.normals[:, axes]) < 1e-9).all(axis=1) & (name != "u_n")
            facet_mask = boundary.is_essential[0] & (boundary.is_essential[1] | is_tangential)
            if not facet_mask.any():
                continue
            if name == "u_n":
                dofs = self.basis.facet_dofs[0, boundary.indices[facet_mask]]
                with self._stopwatch.pause():
                    gradients = self.equation.exact.gradient(boundary.midpoints[facet_mask])
                    self.initial_values[dofs] = (gradients * boundary.normals[facet_mask]).sum(axis=1)
            else:
                dofs = self.basis.get_dofs(boundary.indices[facet_mask]).all([name])
                with self._stopwatch.pause():
                    self.initial_values[dofs] = self._evaluate_partial_derivative(
                        self.basis.doflocs[:, dofs].T, axes
                    )
            self.is_constrained[dofs] = True

    def _evaluate_partial_derivative(self, points: np.ndarray, axes: list[int]) -> np.ndarray:
        """Evaluate the partial derivative of the exact solution along `axes` at `points`.

        At a singular corner, the value and the first derivatives are taken at a nearby point, and higher
        derivatives are set to zero.
        """
        is_singular = np.zeros(len(points), bool)
        for corner in self.data.singular_points:
            is_singular |= np.linalg.norm(points - corner, axis=1) < 1e-10
        values = self.equation.exact.derivative(len(axes))(points + 1e-13 * is_singular[:, None])[:, *axes]
        return np.where(is_singular & (len(axes) > 1), 0, values)


_mass_form = skfem.BilinearForm(lambda u, v, w: w.c * u * v)
_load_form = skfem.LinearForm(lambda v, w: w.f * v)
