"""High-order finite elements for E1, E3, E4, D4, V1 and V4, by NGSolve and scikit-fem. Each call meshes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.integrate
import scipy.sparse.linalg

from benchmarks.high_order import build_mesh, factorize_condensed, solve_condensed

# Maps points of shape (points, d) to values of shape (points, components).
Field = Callable[[np.ndarray], np.ndarray]
# Lanczos' method inverts the operator plus this multiple of the mass, which is positive definite.
EIGENVALUE_SHIFT = 1.0
MAX_NEWTON_STEPS = 12


def solve_membrane(
    boundary: str, count: int, rtol: float, size: float, layer_count: int, order: int
) -> np.ndarray:
    """Return the lowest eigenvalues of the L-shape, with zero values on the edges that `boundary` matches."""
    import ngsolve as ng

    with ng.TaskManager():
        space = ng.H1(build_mesh("L-shape", size, order, layer_count), order=order, dirichlet=boundary)
        u, v = space.TnT()
        return _solve_eigenproblem(space, ng.grad(u) * ng.grad(v) * ng.dx, u * v * ng.dx, count, rtol)


def solve_plate(count: int, rtol: float, cell_count: int, order: int) -> np.ndarray:
    """Return the lowest eigenvalues of the clamped square, by the Hellan–Herrmann–Johnson method."""
    import ngsolve as ng
    from ngsolve.meshes import MakeStructured2DMesh

    with ng.TaskManager():
        mesh = MakeStructured2DMesh(quads=True, nx=cell_count, ny=cell_count)
        space = ng.HDivDiv(mesh, order=order - 1) * ng.H1(mesh, order=order, dirichlet=".*")
        (moment, u), (test_moment, v) = space.TnT()
        normal = ng.specialcf.normal(2)
        project = lambda vector: vector - (vector * normal) * normal
        couple = lambda m, w: (
            ng.div(m) * ng.grad(w) * ng.dx - (m * normal) * project(ng.grad(w)) * ng.dx(element_boundary=True)
        )
        stiffness = couple(moment, v) + couple(test_moment, u) - ng.InnerProduct(moment, test_moment) * ng.dx
        return _solve_eigenproblem(space, stiffness, u * v * ng.dx, count, rtol)


def _solve_eigenproblem(space: Any, stiffness: Any, mass: Any, count: int, rtol: float) -> np.ndarray:
    """Run ARPACK's Lanczos method on the shifted inverse, with static condensation and sparse Cholesky."""
    import ngsolve as ng

    form = ng.BilinearForm(space, symmetric=True, condense=True)
    form += stiffness + EIGENVALUE_SHIFT * mass
    mass_form = ng.BilinearForm(space, symmetric=True, check_unused=False)
    mass_form += mass
    inverse, mass_matrix = factorize_condensed(form.Assemble()), mass_form.Assemble().mat
    argument, result = (mass_matrix.CreateColVector() for _ in range(2))

    def apply_mass(vector: np.ndarray) -> np.ndarray:
        argument.FV().NumPy()[:] = vector
        result.data = mass_matrix * argument
        return result.FV().NumPy().copy()

    def apply_inverse(vector: np.ndarray) -> np.ndarray:
        argument.FV().NumPy()[:] = vector
        result[:] = 0
        solve_condensed(form, inverse, argument, result)
        return result.FV().NumPy().copy()

    wrap = lambda apply: scipy.sparse.linalg.LinearOperator((space.ndof, space.ndof), apply, dtype=float)
    # In this mode ARPACK never applies its first argument.
    values = scipy.sparse.linalg.eigsh(
        wrap(apply_mass),
        count,
        wrap(apply_mass),
        -EIGENVALUE_SHIFT,
        OPinv=wrap(apply_inverse),
        tol=rtol,
        return_eigenvectors=False,
        rng=0,
    )
    return np.sort(values)


def solve_kirsch_plate(size: float, order: int) -> Field:
    """Return the displacement of V1, on curved triangles."""
    import ngsolve as ng
    from netgen import occ

    young, poisson = 1000.0, 0.3
    shear, lame = young / (2 + 2 * poisson), young * poisson / (1 - poisson**2)
    with ng.TaskManager():
        shape = occ.Rectangle(5, 5).Face() - occ.Circle((0, 0), 1).Face()
        edges = shape.edges
        edges.Min(occ.X).name, edges.Min(occ.Y).name = "left", "bottom"
        edges.Max(occ.X).name = edges.Max(occ.Y).name = "loaded"
        mesh = ng.Mesh(occ.OCCGeometry(shape, dim=2).GenerateMesh(maxh=size))
        mesh.Curve(order)
        space = ng.VectorH1(mesh, order=order, dirichletx="left", dirichlety="bottom")
        u, v = space.TnT()
        energy = 2 * shear * ng.InnerProduct(ng.Sym(ng.Grad(u)), ng.Sym(ng.Grad(v))) + lame * ng.div(
            u
        ) * ng.div(v)
        form = ng.BilinearForm(energy * ng.dx, symmetric=True, condense=True).Assemble()
        angle, decay = ng.atan2(ng.y, ng.x), 1 / (ng.x * ng.x + ng.y * ng.y)
        (cos2, cos4), (sin2, sin4) = ([f(k * angle) for k in (2, 4)] for f in (ng.cos, ng.sin))
        near = 1.5 * decay * decay
        xx, yy = 1 - decay * (1.5 * cos2 + cos4) + near * cos4, -decay * (cos2 / 2 - cos4) - near * cos4
        xy = -decay * (sin2 / 2 + sin4) + near * sin4
        traction = ng.CF((xx, xy, xy, yy), dims=(2, 2)) * ng.specialcf.normal(2)
        load = ng.LinearForm(traction * v * ng.ds("loaded", bonus_intorder=2)).Assemble().vec
        displacement = ng.GridFunction(space)
        solve_condensed(form, factorize_condensed(form), load, displacement.vec)
    return lambda points: displacement(mesh(*points.T))


def solve_kovasznay_flow(rtol: float, cell_count: int, order: int) -> Field:
    """Return the velocity and pressure of V4, by Taylor–Hood quadrilaterals and Newton's method from zero."""
    import ngsolve as ng
    from ngsolve.meshes import MakeStructured2DMesh

    decay = 20 - math.sqrt(400 + 4 * math.pi**2)
    with ng.TaskManager():
        mapping = lambda x, y: (1.5 * x - 0.5, 2 * y - 0.5)
        mesh = MakeStructured2DMesh(quads=True, nx=max(1, cell_count // 2), ny=cell_count, mapping=mapping)
        space = ng.VectorH1(mesh, order=order, dirichlet=".*") * ng.H1(mesh, order=order - 1)
        (u, p), (v, q) = space.TnT()
        boundary, state = ng.GridFunction(space), ng.GridFunction(space)
        wake, phase = ng.exp(decay * ng.x), 2 * math.pi * ng.y
        inflow = 1 - wake * ng.cos(phase), decay / (2 * math.pi) * wake * ng.sin(phase)
        boundary.components[0].Set(ng.CF(inflow), ng.BND, bonus_intorder=2)
        w = state.components[0]
        viscous = ng.InnerProduct(ng.Grad(u), ng.Grad(v)) / 40
        # The small multiple of the pressure's mass fixes its constant.
        constraint = ng.div(v) * p + ng.div(u) * q + rtol / 100 * p * q
        form = ng.BilinearForm(
            (viscous + (ng.Grad(u) * w + ng.Grad(w) * u) * v - constraint) * ng.dx, condense=True
        )
        load = ng.LinearForm(ng.Grad(w) * w * v * ng.dx)
        for _ in range(MAX_NEWTON_STEPS):
            previous = w.vec.FV().NumPy().copy()
            inverse, right_side = factorize_condensed(form.Assemble(), "umfpack"), load.Assemble().vec
            state.vec.data = boundary.vec
            solve_condensed(form, inverse, right_side, state.vec)
            if np.linalg.norm(w.vec.FV().NumPy() - previous) < rtol**0.5 * np.linalg.norm(previous):
                break
    return lambda points: np.hstack([part(mesh(*points.T)) for part in state.components])


def solve_burgers(
    times: list[float], rtol: float, layer_count: int, order: int
) -> Callable[[float, np.ndarray], np.ndarray]:
    """Return D4 at `times`, by scikit-fem and SciPy's LSODA. The mesh is graded toward the known shock."""
    import skfem

    radii = np.geomspace(0.01, 1, layer_count)
    basis = skfem.Basis(
        skfem.MeshLine(np.concatenate([-radii[::-1], [0], radii])),
        skfem.ElementLinePp(order),
        intorder=3 * order,
    )
    free = basis.complement_dofs(basis.get_dofs())
    tables = np.zeros((2, *basis.dx.shape, basis.N))
    for dofs, (function,) in zip(basis.element_dofs, basis.basis, strict=True):
        tables[:, np.arange(len(dofs)), :, dofs] = np.stack([function, function.grad[0]], axis=1)
    values, slopes = tables.reshape(2, -1, basis.N)[..., free]
    weights, viscosity = basis.dx.ravel(), 0.01 / np.pi
    mass = values.T * weights @ values
    project, test_slopes = (np.linalg.solve(mass, table.T * weights) for table in (values, slopes))
    diffusion = viscosity * test_slopes @ slopes
    solution = scipy.integrate.solve_ivp(
        lambda _, c: test_slopes @ (values @ c) ** 2 / 2 - diffusion @ c,
        (times[0], times[-1]),
        project @ -np.sin(np.pi * np.ravel(basis.global_coordinates())),
        "LSODA",
        times,
        jac=lambda _, c: test_slopes * (values @ c) @ values - diffusion,
        rtol=rtol / 10,
        atol=rtol / 10,
    )
    return lambda t, points: basis.probes(points.T).tocsc()[:, free] @ solution.y[:, times.index(t)]
