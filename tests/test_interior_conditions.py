"""Conditions on the named interior facets of a mesh."""

import itertools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnm_jax as fnm
from fnm_jax.domains.meshes.simplices import compute_outward_normals
from fnm_jax.problems.partition import Partition
from fnm_jax.problems.slits import split_slit_mesh


def build_mesh(count, dimension, is_on_slit, is_in_region=lambda x: x[0] > 0.25):
    """Triangulate a grid on (−½, ½)ᵈ. The facets whose corners all satisfy `is_on_slit` are named "slit"."""
    indices = np.arange((count + 1) ** dimension).reshape((count + 1,) * dimension)
    points = (np.array(list(np.ndindex(indices.shape))) - count / 2) / count
    origins = indices[(slice(count),) * dimension].reshape(-1, 1)
    strides = itertools.permutations((count + 1) ** np.arange(dimension))
    cells = np.vstack([origins + np.cumsum([[0, *steps]], axis=1) for steps in strides])
    facets = np.vstack([np.delete(cells, corner, axis=1) for corner in range(dimension + 1)])
    boundaries = {"slit": facets[is_on_slit(points[facets].T).all(axis=0)]}
    regions = {"region": np.flatnonzero(is_in_region(points[cells].mean(axis=1).T))}
    return fnm.Mesh(points, cells, boundaries=boundaries, regions=regions)


def is_on_facet(x, axis, position, half_width=1.0):
    """Return whether all corners of a facet lie in a square that is normal to `axis`."""
    return (x[axis] == position).all(axis=0, keepdims=True) & (abs(x).max(axis=0) <= half_width)


def is_on_cube(x):
    faces = itertools.product(range(len(x)), (-0.25, 0.25))
    return np.any([is_on_facet(x, axis, position, 0.25) for axis, position in faces], axis=0)


STRIP = build_mesh(10, 2, lambda x: (x[0] == x[1]) & (x[0] >= 0.1) & (x[0] <= 0.4))
GROUND = fnm.Dirichlet(0)


def test_electrode_matches_finite_elements_and_survives_saving(tmp_path):
    u = fnm.solve(fnm.Elliptic(STRIP, boundary=[GROUND, fnm.Dirichlet(1, where="slit")]))
    assert u([0, 0]) == pytest.approx(0.39730, abs=5e-5)
    u.save(tmp_path / "u.npz")
    loaded = fnm.load(tmp_path / "u.npz")
    assert (loaded([0, 0]), loaded.domain.parts()) == (u([0, 0]), u.domain.parts())


def test_the_frozen_format_3_file_keeps_its_slit():
    u = fnm.load(Path(__file__).parent / "format_3" / "electrode.npz")
    assert u([0, 0]) == pytest.approx(0.39730, abs=5e-5)
    assert "slit" in u.domain.parts()


@pytest.mark.parametrize(
    ("condition", "value"), [(fnm.Dirichlet(2, where="slit"), 2), (fnm.Robin(3, 1, where="slit"), 1 / 9)]
)
def test_flux_is_the_sum_over_both_sides(condition, value):
    # The conductances from the slit to the two grounded ends are 1 / (1/4) and 1 / (1/4 + 1/2 / 2).
    mesh = build_mesh(4, 2, lambda x: x[0] == -0.25, lambda x: x[0] > 0)
    boundary = [fnm.Dirichlet(0, where=lambda x: abs(x[0]) > 0.5 - 1e-12), condition]
    diffusion = fnm.Piecewise([(mesh.region("region"), 2)], 1)
    u = fnm.solve(fnm.Elliptic(mesh, diffusion=diffusion, boundary=boundary))
    np.testing.assert_allclose(u([[-0.25, 0.1], [0, 0.3]]), [value, value / 2], rtol=1e-3)
    assert u.flux("slit", rtol=1e-3) == pytest.approx(6 * value, rel=1e-3)


SLITS = {
    "segment": (2, lambda x: is_on_facet(x, 0, 0, 0.25)),
    "polyline": (2, lambda x: is_on_facet(x, 0, -0.25, 0.25) | is_on_facet(x, 1, 0.25, 0.25)),
    "junction": (2, lambda x: is_on_facet(x, 0, 0, 0.25) | is_on_facet(x, 1, 0.25, 0.25)),
    "closed curve": (2, is_on_cube),
    "touching": (2, lambda x: is_on_facet(x, 1, 0) & (x[0] >= 0)),
    "on an interface": (2, lambda x: is_on_facet(x, 0, 0.25, 0.25)),
    "plate": (3, lambda x: is_on_facet(x, 0, 0, 0.25)),
    "bent plate": (3, lambda x: is_on_facet(x, 0, -0.25, 0.25) | is_on_facet(x, 1, 0.25, 0.25)),
    "closed surface": (3, is_on_cube),
}


@pytest.mark.parametrize("name", SLITS)
def test_sides_of_a_slit_lie_in_different_subdomains(name):
    mesh = build_mesh(4, *SLITS[name])
    # Move the free points, so that no extension of a slit follows the facets.
    is_free = abs(mesh.points) < 0.5
    is_free[mesh.topology.boundaries["slit"]] = False
    points = mesh.points + is_free * np.random.default_rng(0).uniform(-0.03, 0.03, is_free.shape)
    regions = {"region": np.flatnonzero(mesh.topology.regions["region"])}
    mesh = fnm.Mesh(points, mesh.cells, boundaries=mesh.topology.boundaries, regions=regions)
    domain = fnm.Elliptic(mesh, boundary=fnm.Dirichlet(1, where="slit")).domain
    partition = Partition(domain, split_slit_mesh(domain, [mesh.region("region")]))
    corners = points[mesh.topology.boundaries["slit"]]
    centers, offsets = (
        corners.mean(axis=1) + 0.01 * np.diff(corners, axis=1)[:, 0],
        compute_outward_normals(corners),
    )
    left, right = (partition.compute_strict_labels(centers + side * offsets) for side in (-1e-9, 1e-9))
    assert ((left != right) & (left >= 0) & (right >= 0)).all()
    assert sum(subdomain.volume for subdomain in partition.subdomains) == pytest.approx(1)
    # The slit's chart covers one side, and the interfaces cover the other.
    (slit_chart,) = (domain.boundary_charts()[index] for index in domain.parts()["slit"])
    covered_measure = 0
    for chart in partition.interfaces:
        image = chart.map_cells(
            np.full((chart.cell_count, len(chart.lengths)), 0.5), np.arange(chart.cell_count)
        )
        covered_measure += image.jacobian @ (domain.find_slit_charts(image.points) >= 0)
    assert covered_measure == pytest.approx(slit_chart.measure)


def test_only_a_name_selects_a_slit():
    assert STRIP.interior_parts == ["slit"]
    assert fnm.Elliptic(STRIP, boundary=GROUND).domain is STRIP
    for where in None, lambda x: x[0] < 1:
        problem = fnm.Elliptic(STRIP, boundary=[fnm.Neumann(1, where=where), fnm.Robin(1, 10, where="slit")])
        form = problem.sample(fnm.Gauss(4, 2), np.random.default_rng(0))
        assert form.load.sum() == pytest.approx(4 + 10 * 0.3 * np.sqrt(2))


def test_equal_problems_have_equal_pytree_structures():
    first, second = (fnm.Elliptic(STRIP, boundary=fnm.Dirichlet(value, where="slit")) for value in (1, 2))
    assert jax.tree.structure(first) == jax.tree.structure(second)


@pytest.mark.parametrize(
    ("message", "build_problem"),
    [
        ("order 2", lambda: fnm.Elliptic(STRIP, order=4, boundary=fnm.Dirichlet(where="slit"))),
        ("real scalar", lambda: fnm.solve(fnm.Elliptic(STRIP, boundary=fnm.Dirichlet(1j, where="slit")))),
        (
            "real scalar",
            lambda: fnm.Elasticity(STRIP, young=1, poisson=0.3, boundary=fnm.Dirichlet(where="slit")),
        ),
        ("`flux`", lambda: fnm.Elliptic(STRIP, boundary=fnm.Neumann(field=jnp.sin, where="slit"))),
        ("Robin", lambda: fnm.Elliptic(STRIP, boundary=fnm.BoundaryEnergy(lambda x, u: u**4, where="slit"))),
    ],
)
def test_unsupported_condition_is_named(message, build_problem):
    with pytest.raises(ValueError, match=rf"boundary\[0\].*'slit'.*{message}"):
        build_problem()


def test_unsupported_surfaces_are_named():
    mesh = build_mesh(4, *SLITS["plate"])
    domain = fnm.Elliptic(mesh, boundary=fnm.Dirichlet(1, where="slit")).domain
    with pytest.raises(ValueError, match=r"'slit'.*`Mesh\.region`"):
        split_slit_mesh(domain, [fnm.Ball([0, 0, 0], 0.1)])
