"""Validation of `Piecewise` regions, of domain sizes and of complex values."""

import jax
import numpy as np
import pytest

import fnm_jax as fnm
from fnm_jax.problems import partition
from tests.helpers import LINE, SQUARE

DISC = fnm.Ball([0, 0], 1)
OUTSIDE = fnm.Piecewise([(fnm.Box([0, 0], [0.5, 1]), 2), (fnm.Box([5, 5], [6, 6]), 3)], 1)
ABOVE_TOP_FACE = fnm.Piecewise([(fnm.Box([0.25, 1], [0.75, 2]), 1)], 0)


@pytest.mark.parametrize(
    ("name", "build_problem"),
    [
        ("source", lambda: fnm.Elliptic(SQUARE, [1, OUTSIDE])),
        ("source", lambda: fnm.Elliptic(SQUARE, fnm.Piecewise([(SQUARE, OUTSIDE)], 0))),
        ("diffusion", lambda: fnm.Elliptic(SQUARE, diffusion={(1, 0): 1, (0, 1): OUTSIDE})),
        ("reaction", lambda: fnm.Elliptic(SQUARE, reaction=OUTSIDE)),
        ("rigidity", lambda: fnm.Plate(SQUARE, rigidity=OUTSIDE, poisson=0, boundary=())),
        ("target", lambda: fnm.Fit(SQUARE, OUTSIDE)),
        (r"boundary\[0\]", lambda: fnm.Elliptic(SQUARE, boundary=fnm.Neumann(OUTSIDE))),
    ],
)
def test_region_outside_the_domain_is_named(name, build_problem):
    with pytest.raises(ValueError, match=rf"Region 1 .* `{name}.*Box\(\[5.0, 5.0\].*outside the domain"):
        build_problem()


@pytest.mark.parametrize(
    ("domain", "region"),
    [
        (DISC, fnm.Box([0.8, 0.8], [2, 2])),
        (DISC - fnm.Ball([0, 0], 0.5), fnm.Ball([0, 0], 0.4)),
        (fnm.Ball([0, 0, 0], 1), fnm.Box([0.7] * 3, [2] * 3)),
        (LINE, fnm.Interval(1, 2)),
    ],
    ids=["corner of the bounding box", "hole", "3D", "contact only"],
)
def test_region_that_misses_the_interior_is_rejected(domain, region):
    with pytest.raises(ValueError, match="outside the domain"):
        fnm.Fit(domain, fnm.Piecewise([(region, 1)], 0))


@pytest.mark.parametrize(
    "region", [fnm.Box([-1e9, -1e9], [0, 1e9]), fnm.Box([0.7071, 0.7071], [2, 2]), fnm.Ball([0, 0], 5)]
)
def test_region_that_extends_beyond_the_domain_is_accepted(region):
    fnm.Fit(DISC, fnm.Piecewise([(region, 1)], 0))


def test_boundary_data_accepts_a_region_that_only_touches():
    problem = fnm.Elliptic(SQUARE, boundary=fnm.Neumann(ABOVE_TOP_FACE))
    assert problem.sample(fnm.Gauss(4, 2), np.random.default_rng(0)).load.sum() == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("upper", "quantity"),
    [([1e200], "width"), ([1e200] * 2, "width"), ([1, 1e-200], "width"), ([1e120] * 3, "volume")],
)
def test_box_outside_the_float_range_is_named(upper, quantity):
    with pytest.raises(ValueError, match=f"{quantity} of the `domain`"):
        fnm.Elliptic(fnm.Box([0] * len(upper), upper), 1)


def build_grid_cells(count):
    return [fnm.Box(np.divide(cell, count), np.add(cell, 1) / count) for cell in np.ndindex(count, count)]


@pytest.mark.parametrize(
    "regions",
    [
        build_grid_cells(33),
        [fnm.Ball([0.5, 0.5], radius) for radius in np.linspace(0.01, 0.49, 1089)],
    ],
    ids=["grid", "concentric"],
)
def test_too_many_regions_are_rejected_before_any_split(regions, monkeypatch):
    monkeypatch.delattr(partition, "_split_planar_shape")
    diffusion = fnm.Piecewise([(region, 2 + index) for index, region in enumerate(regions)], 1)
    with pytest.raises(ValueError, match="1089 regions .* more than 1024 subdomains"):
        fnm.solve(fnm.Elliptic(SQUARE, 1, diffusion=diffusion, boundary=fnm.Dirichlet()))


def test_partition_at_the_limit_is_accepted():
    cells = partition.Partition(SQUARE, partition.split_domain(SQUARE, build_grid_cells(32)))
    points = np.random.default_rng(0).random((4096, 2))
    assert len(cells) == 1024
    np.testing.assert_array_equal(cells.labels(points), (32 * points).astype(int) @ [32, 1])


def test_one_pass_gives_the_subdomains_of_set_operations():
    rng = np.random.default_rng(0)
    domain = SQUARE - fnm.Ball([0.5, 0.5], 0.1)
    discs = [fnm.Ball(center, 0.2) for center in rng.random((4, 2))]
    regions = [
        *discs,
        *build_grid_cells(2),
        fnm.Box([0.25, 0], [0.5, 0.25]),
        fnm.Box([-1e9, 0.9], [1e9, 1e9]),
    ]
    actual, expected = (
        sorted(subdomain.volume for subdomain in split(domain, regions))
        for split in (partition._split_planar_shape, partition._split_sequentially)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-12)


def test_mesh_with_many_regions_is_split_into_connected_submeshes():
    points = [[x, y, z] for x in range(21) for y, z in [(0, 0), (1, 0), (0, 1)]]
    cells = np.arange(60)[:, None] + np.arange(4)  # three tetrahedra for each prism
    mesh = fnm.Mesh(points, cells, regions={str(i): 6 * i + np.arange(3) for i in range(10)})
    subdomains = partition.split_domain(mesh, [mesh.region(name) for name in mesh.regions])
    assert [subdomain.volume for subdomain in subdomains] == pytest.approx([0.5] * 20)


def test_traced_region_is_named():
    with pytest.raises(TypeError, match=r"`pieces\[0\]`.*Ball of traced size.*must be concrete"):
        jax.eval_shape(lambda radius: fnm.Piecewise([(fnm.Ball([0, 0], radius), 1)], 0), 0.5)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("pressure", lambda: fnm.Traction(pressure=1j)),
        ("pressure", lambda: jax.eval_shape(lambda k: fnm.Traction(pressure=1j * k), 1.0)),
        ("slope", lambda: fnm.Clamped(0, 1 + 2j)),
        ("strength", lambda: fnm.PointLoad(0.5, 1j)),
    ],
)
def test_complex_value_is_named(name, call):
    with pytest.raises(TypeError, match=f"`{name}` must be real.*complex"):
        call()
