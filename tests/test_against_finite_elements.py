"""Problems with no closed form, against scikit-fem on refined meshes."""

import meshio
import numpy as np
import pytest
import skfem
from scipy.spatial import Delaunay
from skfem.helpers import dd, ddot, dot, grad, trace

import fnm_jax as fnm

pytestmark = pytest.mark.slow


def assemble_plate_system(basis, poisson):
    bending = skfem.BilinearForm(
        lambda w, v, _: (1 - poisson) * ddot(dd(w), dd(v)) + poisson * trace(dd(w)) * trace(dd(v))
    )
    return bending.assemble(basis), skfem.LinearForm(lambda v, _: v).assemble(basis)


def test_the_moments_of_a_plate_with_two_holes_in_millimeters():
    rigidity, poisson, load, holes = 1.9e7, 0.3, 0.02, [([300, 300], 100), ([700, 250], 80)]
    domain = fnm.Box([0, 0], [1000, 600], name="edge") - fnm.Ball(*holes[0]) - fnm.Ball(*holes[1])
    plate = fnm.Plate(domain, load, rigidity=rigidity, poisson=poisson, boundary=fnm.Clamped(where="edge"))
    u = fnm.solve(plate, rtol=1e-4, norm="energy")

    # The finite element mesh is in meters, since the conditioning of its matrix depends on the units.
    points = np.mgrid[0:1001:40, 0:601:40].reshape(2, -1).T
    for center, radius in holes:
        points = points[np.linalg.norm(points - center, axis=1) > radius + 40]
    for center, radius in holes:
        for count, offset in (96, 0), (48, 9), (28, 24):
            angles = np.linspace(0, 2 * np.pi, count, endpoint=False)
            points = np.vstack(
                [points, center + (radius + offset) * np.column_stack([np.cos(angles), np.sin(angles)])]
            )
    cells = Delaunay(points).simplices
    cells = cells[np.asarray(domain.contains(points[cells].mean(axis=1)))]
    basis = skfem.Basis(
        skfem.MeshTri(np.ascontiguousarray(points.T / 1000), cells.T.copy()), skfem.ElementTriArgyris()
    )
    side_dofs = [
        basis.get_dofs(lambda x, i=i, end=end: np.isin(x[i], [0, end])) for i, end in enumerate([1, 0.6])
    ]
    dirichlet_dofs = [
        side.all(["u", "u_x", "u_y", "u_xy", "u_n", tangential_dof])
        for side, tangential_dof in zip(side_dofs, ["u_yy", "u_xx"], strict=True)
    ]
    system = assemble_plate_system(basis, poisson)
    nodal_values = skfem.solve(*skfem.condense(*system, D=np.unique(np.concatenate(dirichlet_dofs))))[
        basis.nodal_dofs
    ]

    probe_indices = np.linalg.norm(
        points[:, None] - [[520, 280], [320, 0], [120, 320], [880, 480]], axis=2
    ).argmin(axis=0)
    xx, xy, yy = -load * 1e6 * nodal_values[3:, probe_indices]
    expected = np.array([[xx + poisson * yy, (1 - poisson) * xy], [(1 - poisson) * xy, yy + poisson * xx]]).T
    np.testing.assert_allclose(u.moments(points[probe_indices]), expected, atol=2e-3 * np.abs(expected).max())
    np.testing.assert_allclose(
        u(points[probe_indices[0]]), nodal_values[0, probe_indices[0]] * load * 1e12 / rigidity, rtol=2e-3
    )


def test_a_plate_with_a_square_opening():
    domain = fnm.Box([0, 0], [3, 3], name="edge") - fnm.Box([1, 1], [2, 2])
    u = fnm.solve(
        fnm.Plate(domain, 1, rigidity=1, poisson=0.3, boundary=fnm.Clamped(where="edge")), rtol=3e-3
    )

    mesh = skfem.MeshTri.init_tensor(*[np.linspace(0, 3, 145)] * 2)
    mesh = mesh.remove_elements(lambda x: abs(x - 1.5).max(axis=0) < 0.5)
    basis = skfem.Basis(mesh, skfem.ElementTriMorley())
    dirichlet_dofs = basis.get_dofs(lambda x: abs(x - 1.5).max(axis=0) > 1.499)
    nodal_values = skfem.solve(*skfem.condense(*assemble_plate_system(basis, 0.3), D=dirichlet_dofs))[
        basis.nodal_dofs[0]
    ]
    np.testing.assert_allclose(u(mesh.p.T[::97]), nodal_values[::97], atol=5e-3 * nodal_values.max())


def solve_conduction(mesh, element, conductivity, is_hot, is_cooled, robin_coefficient):
    """Return the temperature, which is 1 where `is_hot`, and the heat flux through that boundary."""
    basis, facet_basis = (
        skfem.Basis(mesh, element),
        skfem.FacetBasis(mesh, element, facets=mesh.facets_satisfying(is_cooled)),
    )
    matrix = skfem.BilinearForm(lambda u, v, w: conductivity(w.x) * dot(grad(u), grad(v))).assemble(basis)
    matrix += skfem.BilinearForm(lambda u, v, _: robin_coefficient * u * v).assemble(facet_basis)
    dirichlet_dofs, values = basis.get_dofs(is_hot).all(), basis.zeros()
    values[dirichlet_dofs] = 1
    values = skfem.solve(*skfem.condense(matrix, x=values, D=dirichlet_dofs))
    return basis.interpolator(values), (matrix @ values)[dirichlet_dofs].sum()


def build_graded_grid(*breakpoints, count):
    """Return grid coordinates with `count` cells per interval, graded toward each of `breakpoints`."""
    fractions = (1 - np.cos(np.pi * (1 - np.cos(np.linspace(0, np.pi, count + 1))) / 2)) / 2
    return np.interp(
        np.unique(np.add.outer(np.arange(len(breakpoints) - 1), fractions)),
        range(len(breakpoints)),
        breakpoints,
    )


def test_the_flux_through_a_wall_of_three_materials():
    brick, wool, stud = 0.8, 0.04, 2.3
    materials = fnm.Piecewise(
        [(fnm.Box([100, 250], [240, 350]), stud), (fnm.Box([100, 0], [200, 600]), wool)], brick
    )
    boundary = [fnm.Dirichlet(1, where="x0-"), fnm.Robin(0.025, where="x0+")]
    u = fnm.solve(
        fnm.Elliptic(fnm.Box([0, 0], [300, 600]), diffusion=materials, boundary=boundary), rtol=1e-5
    )

    def conductivity(x):
        is_stud = (abs(x[0] - 170) < 70) & (abs(x[1] - 300) < 50)
        return np.where(is_stud, stud, np.where(abs(x[0] - 150) < 50, wool, brick))

    mesh = skfem.MeshTri.init_tensor(
        build_graded_grid(0, 100, 200, 240, 300, count=28), build_graded_grid(0, 250, 350, 600, count=28)
    )
    _, flux = solve_conduction(
        mesh, skfem.ElementTriP2(), conductivity, lambda x: x[0] == 0, lambda x: x[0] == 300, 0.025
    )
    assert u.flux("x0-") == pytest.approx(flux, rel=3e-5)
    assert u.flux("x0+") == pytest.approx(-flux, rel=3e-5)


def build_bracket_mesh(xs, ys, zs):
    """Return a tetrahedral mesh of an L-shaped bracket, with one corner of its vertical leg removed."""
    mesh = skfem.MeshTet.init_tensor(xs, ys, zs)
    return mesh.remove_elements(lambda x: (x[0] > 10) & (x[1] > 10) | (x[1] > 25) & (x[2] > 10))


def test_heat_in_a_bracket_from_a_mesh_file(tmp_path):
    coarse_mesh = build_bracket_mesh(*map(np.array, ([0.0, 10, 25, 40], [0.0, 10, 25, 35], [0.0, 10, 20])))
    is_hot, is_cooled = lambda x: x[0] == 40, lambda x: x[1] == 35
    facets = [coarse_mesh.facets[:, coarse_mesh.facets_satisfying(part)].T for part in (is_hot, is_cooled)]
    blocks = [("triangle", facets[0]), ("triangle", facets[1]), ("tetra", coarse_mesh.t.T)]
    tags = [np.full(len(cells), tag) for tag, (_, cells) in enumerate(blocks, 1)]
    names = {"hot": np.array([1, 2]), "cooled": np.array([2, 2]), "steel": np.array([3, 3])}
    file_mesh = meshio.Mesh(
        coarse_mesh.p.T, blocks, cell_data={"gmsh:physical": tags, "gmsh:geometrical": tags}, field_data=names
    )
    file_mesh.write(tmp_path / "bracket.msh", "gmsh22")

    boundary = [fnm.Dirichlet(1, where="hot"), fnm.Robin(0.01, where="cooled")]
    u = fnm.solve(
        fnm.Elliptic(fnm.Mesh.read(tmp_path / "bracket.msh"), diffusion=0.05, boundary=boundary), rtol=3e-3
    )

    fine_mesh = build_bracket_mesh(
        build_graded_grid(0, 10, 40, count=6),
        build_graded_grid(0, 10, 25, 35, count=5),
        build_graded_grid(0, 10, 20, count=4),
    )
    temperature, flux = solve_conduction(
        fine_mesh, skfem.ElementTetP2(), lambda x: 0.05, is_hot, is_cooled, 0.01
    )
    points = np.array([[5.0, 5, 5], [25, 4, 15], [4, 20, 16], [6, 32, 3]])
    np.testing.assert_allclose(u(points), temperature(points.T), atol=3e-3)
    assert u.flux("hot") == pytest.approx(flux, rel=5e-3)
