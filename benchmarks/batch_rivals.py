"""The rivals of `solve_batch`: loops of scikit-fem, and jaxhps under `jit` and `vmap`.

Each rival computes once whatever its members share. scikit-fem and jaxhps are optional, and imported on use.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse.linalg

from benchmarks import conductivities
from benchmarks.families import HOLE_CENTER, HOLE_RADIUS, RandomField


class FiniteElementLoop(NamedTuple):
    """`solve` maps a member's amplitudes to its degrees of freedom in `basis`."""

    name: str
    basis: Any
    solve: Callable[[np.ndarray], np.ndarray]

    def compute_error(self, amplitudes: np.ndarray, reference: Callable[..., Any]) -> float:
        """Return the relative L² error of one member, on the quadrature points."""
        points = np.asarray(self.basis.global_coordinates())
        expected = np.asarray(reference(points.reshape(len(points), -1).T, extrapolate=True))
        weights = self.basis.dx.ravel()
        difference = np.asarray(self.basis.interpolate(self.solve(amplitudes))).ravel() - expected
        deviation = expected - np.average(expected, weights=weights)
        return float(np.sqrt(weights @ difference**2 / (weights @ deviation**2)))


def iterate_loops(name: str, field: RandomField) -> Iterator[Iterator[FiniteElementLoop]]:
    """Yield for each element a sequence of ever finer loops for the family `name`."""
    if name == "M2":
        for degree in 2, 3, 4:
            yield (_build_perforated_loop(field, degree, count) for count in (2, 3, 4, 6, 8, 12, 16, 24))
    elif name == "M3":
        yield (_build_ball_loop(field, count) for count in (2, 3, 4))
    elif name == "M4-plate":
        yield (_build_plate_loop(field, count) for count in (4, 6, 8, 12, 16, 24))
    else:
        for degree in 3, 4:
            yield (_build_semilinear_loop(field, degree, count) for count in (4, 6, 8, 12, 16, 24, 32))


def _assemble_stiffness(basis: Any, conductivity: np.ndarray) -> Any:
    import skfem
    from skfem.helpers import dot, grad

    return skfem.BilinearForm(lambda u, v, w: w.a * dot(grad(u), grad(v))).assemble(basis, a=conductivity)


def _assemble_load(basis: Any, source: Any = 1.0) -> np.ndarray:
    import skfem

    return skfem.LinearForm(lambda v, _: source * v).assemble(basis)


def _build_square_mesh(cell_count: int) -> Any:
    import skfem

    return skfem.MeshTri.init_tensor(*[np.linspace(0, 1, cell_count + 1)] * 2)


def _build_perforated_loop(field: RandomField, degree: int, ring_count: int) -> FiniteElementLoop:
    """Use rings of quadratic triangles, on rays from the hole to equally spaced points of the rectangle."""
    import skfem

    corners = np.array([[0, 0], [1, 0], [2, 0], [2, 1], [1, 1], [0, 1], [0, 0]], float)
    steps = np.linspace(0, 6, 6 * ring_count, endpoint=False)
    outer = np.column_stack([np.interp(steps, np.arange(7), column) for column in corners.T]) - HOLE_CENTER
    inner = HOLE_RADIUS * outer / np.linalg.norm(outer, axis=1, keepdims=True)
    ratios = np.linalg.norm(outer, axis=1, keepdims=True) / HOLE_RADIUS
    points = np.vstack([inner * ratios**fraction for fraction in np.linspace(0, 1, ring_count + 1)])
    indices = np.arange(len(points)).reshape(ring_count + 1, -1)
    following = np.roll(indices, -1, axis=1)
    halves = [indices[:-1], indices[1:], following[1:]], [indices[:-1], following[1:], following[:-1]]
    triangles = np.hstack([np.reshape(half, (3, -1)) for half in halves])
    mesh = skfem.MeshTri2.from_mesh(skfem.MeshTri(np.ascontiguousarray(points.T), triangles))
    on_hole = mesh.dofs.get_facet_dofs(np.flatnonzero((mesh.facets < len(outer)).all(axis=0))).flatten()
    mesh.doflocs[:, on_hole] *= HOLE_RADIUS / np.linalg.norm(mesh.doflocs[:, on_hole], axis=0)
    mesh.doflocs[:] += HOLE_CENTER[:, None]
    basis = skfem.Basis(mesh, getattr(skfem, f"ElementTriP{degree}")())
    modes = field.tabulate_modes(np.asarray(basis.global_coordinates()))
    left, right = (basis.get_dofs(lambda x, end=end: np.isclose(x[0], end)).flatten() for end in (0, 2))
    values = basis.zeros()
    values[left] = 1

    def solve(amplitudes: np.ndarray) -> np.ndarray:
        matrix = _assemble_stiffness(basis, np.exp(modes @ amplitudes))
        return skfem.solve(*skfem.condense(matrix, x=values.copy(), D=np.union1d(left, right)))

    return FiniteElementLoop(f"degree {degree} on {mesh.nelements} triangles", basis, solve)


def _build_ball_loop(field: RandomField, refinement_count: int) -> FiniteElementLoop:
    import skfem

    basis = skfem.Basis(skfem.MeshTet2.init_ball(refinement_count), skfem.ElementTetP2())
    modes = field.tabulate_modes(np.asarray(basis.global_coordinates()))
    load, boundary = _assemble_load(basis), basis.get_dofs()

    def solve_iteratively(matrix: Any, right_side: np.ndarray) -> np.ndarray:
        return scipy.sparse.linalg.cg(matrix, right_side, rtol=1e-6, M=skfem.utils.build_pc_diag(matrix))[0]

    def solve(amplitudes: np.ndarray) -> np.ndarray:
        matrix = _assemble_stiffness(basis, np.exp(modes @ amplitudes))
        return skfem.solve(*skfem.condense(matrix, load, D=boundary), solver=solve_iteratively)

    return FiniteElementLoop(f"degree 2 on {basis.mesh.nelements} tetrahedra", basis, solve)


def _build_plate_loop(field: RandomField, cell_count: int) -> FiniteElementLoop:
    import skfem
    from skfem.helpers import dd, ddot, trace

    basis = skfem.Basis(_build_square_mesh(cell_count), skfem.ElementTriArgyris())
    modes, load = field.tabulate_modes(np.asarray(basis.global_coordinates())), _assemble_load(basis)
    # On a clamped edge, only the second normal derivative is free.
    clamped = [
        basis.get_dofs(lambda x, axis=axis: np.isin(x[axis], (0, 1))).drop([name]).flatten()
        for axis, name in enumerate(["u_xx", "u_yy"])
    ]
    form = skfem.BilinearForm(
        lambda u, v, w: w.a * (0.7 * ddot(dd(u), dd(v)) + 0.3 * trace(dd(u)) * trace(dd(v)))
    )

    def solve(amplitudes: np.ndarray) -> np.ndarray:
        matrix = form.assemble(basis, a=np.exp(modes @ amplitudes / 2))
        return skfem.solve(*skfem.condense(matrix, load, D=np.union1d(*clamped)))

    return FiniteElementLoop(f"Argyris on {cell_count}² squares", basis, solve)


def _build_semilinear_loop(field: RandomField, degree: int, cell_count: int) -> FiniteElementLoop:
    import skfem

    basis = skfem.Basis(_build_square_mesh(cell_count), getattr(skfem, f"ElementTriP{degree}")())
    modes, boundary = field.tabulate_modes(np.asarray(basis.global_coordinates())), basis.get_dofs()
    mass_form = skfem.BilinearForm(lambda u, v, w: w.c * u * v)

    def solve(amplitudes: np.ndarray) -> np.ndarray:
        stiffness, values = _assemble_stiffness(basis, np.exp(modes @ amplitudes / 2)), basis.zeros()
        while True:
            u = np.asarray(basis.interpolate(values))
            residual = _assemble_load(basis, 30 - np.sinh(u)) - stiffness @ values
            step = skfem.solve(
                *skfem.condense(stiffness + mass_form.assemble(basis, c=np.cosh(u)), residual, D=boundary)
            )
            values = values + step
            # The next step would be about the square of this one.
            if np.linalg.norm(step) < 3e-3 * np.linalg.norm(values):
                return values

    return FiniteElementLoop(f"degree {degree} on {cell_count}² squares", basis, solve)


class SpectralElementSolver:
    """jaxhps on the log-normal conductivities, with polynomials of `degree` on 4^`depth` leaves."""

    def __init__(self, degree: int, depth: int) -> None:
        import jaxhps

        # Version 0.2 calls these two methods on arrays that are tracers here.
        jax.core.Tracer.devices = jax.core.Tracer.delete = lambda _: None
        self.name = f"degree {degree} on {4**depth} leaves"
        self._domain = jaxhps.Domain(degree + 1, degree - 1, jaxhps.DiscretizationNode2D(0, 1, 0, 1), depth)
        points = self._domain.interior_points
        device = jax.devices()[0]

        def solve_member(coefficients: jax.Array) -> jax.Array:
            diffusion = conductivities.build_problem(coefficients).diffusion
            values, gradients = jax.vmap(jax.vmap(jax.value_and_grad(diffusion)))(points)
            problem = jaxhps.PDEProblem(
                self._domain,
                -jnp.ones_like(values),
                D_xx_coefficients=values,
                D_yy_coefficients=values,
                D_x_coefficients=gradients[..., 0],
                D_y_coefficients=gradients[..., 1],
            )
            jaxhps.build_solver(problem, compute_device=device, host_device=device)
            boundary_values = jnp.zeros(len(self._domain.boundary_points))
            return jaxhps.solve(problem, boundary_values, compute_device=device, host_device=device)

        chunk_size = 25 if jax.default_backend() == "cpu" else 1000
        self.solve_members = jax.jit(
            lambda members: jax.lax.map(solve_member, members, batch_size=chunk_size)
        )

    def evaluate(self, nodal_values: np.ndarray) -> np.ndarray:
        """Interpolate the result of `solve_members` to `EVALUATION_POINTS`."""
        points, leaves = conductivities.EVALUATION_POINTS, np.asarray(self._domain.interior_points)
        degree = self._domain.p - 1
        values = np.zeros((len(nodal_values), len(points)))
        for index, nodes in enumerate(leaves):
            lower, upper = nodes.min(axis=0), nodes.max(axis=0)
            is_inside = ((lower <= points) & (points <= upper)).all(axis=1)
            at_nodes, at_points = (
                np.polynomial.chebyshev.chebvander2d(*(2 * (x - lower) / (upper - lower) - 1).T, [degree] * 2)
                for x in (nodes, points[is_inside])
            )
            values[:, is_inside] = (at_points @ np.linalg.solve(at_nodes, nodal_values[:, index].T)).T
        return values
