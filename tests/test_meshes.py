import itertools
import tracemalloc

import numpy as np
import pytest

import fnm_jax as fnm
from fnm_jax import Ball, Box, Gauss, Sobol
from fnm_jax.quadrature.automatic import AutomaticRule
from fnm_jax.quadrature.clustered import ClusteredSobolRule
from tests.test_geometry import assert_consistent_geometry, compute_part_measures

SQUARE_POINTS = [[0, 0], [1, 0], [1, 1], [0, 1]]
SQUARE_CELLS = [[0, 1, 2], [0, 2, 3]]


def build_grid_arrays(divisions, d):
    """Return the Kuhn triangulation of the unit cube, whose cells have both orientations."""
    strides = (divisions + 1) ** np.arange(d)[::-1]
    origins = np.indices([divisions] * d).reshape(d, -1).T @ strides
    paths = (np.cumsum([0, *order]) for order in itertools.permutations(strides))
    return np.indices([divisions + 1] * d).reshape(d, -1).T / divisions, np.concatenate(
        [origins[:, None] + path for path in paths]
    )


def find_facets_at_x(points, cells, x):
    on_plane = points[cells, 0] == x
    has_facet = on_plane.sum(axis=1) == points.shape[1]
    return cells[has_facet][on_plane[has_facet]].reshape(-1, points.shape[1])


def build_two_material_arrays(d):
    points, cells = build_grid_arrays(2, d)
    is_steel = points[cells, 0].mean(axis=1) < 0.5
    boundaries = {
        "hot": find_facets_at_x(points, cells, 0),
        "interface": find_facets_at_x(points, cells, 0.5),
    }
    return points, cells, boundaries, {"steel": np.flatnonzero(is_steel), "wood": np.flatnonzero(~is_steel)}


def build_two_material_mesh(d):
    points, cells, boundaries, regions = build_two_material_arrays(d)
    return fnm.Mesh(points, cells, "exterior", boundaries=boundaries, regions=regions)


@pytest.mark.parametrize(("d", "seed"), [(2, 0), (2, 1), (2, 2), (3, 3), (3, 4)])
def test_random_meshes(d, seed):
    """Remove random cells from a cube, then perturb, stretch (1:100), rotate, scale and translate it."""
    rng = np.random.default_rng(seed)
    divisions = 8 if d == 2 else 2
    points, cells = build_grid_arrays(divisions, d)
    cells = cells[rng.random(len(cells)) < 0.8]
    size = 10 ** rng.uniform(-9, 6)
    points = (points + rng.uniform(-0.1, 0.1, points.shape) / divisions) * np.geomspace(1, 0.01, d)
    points = size * (points @ np.linalg.qr(rng.normal(size=(d, d))).Q + rng.uniform(-1000, 1000, d))
    mesh = fnm.Mesh(points, cells)
    volume = abs(np.linalg.det(np.diff(points[cells], axis=1))).sum() / (2 if d == 2 else 6)
    assert mesh.volume == pytest.approx(volume, rel=1e-10, abs=0)
    assert mesh.contains(points[np.unique(cells)]).all()
    assert_consistent_geometry(mesh, 1e-8)


@pytest.mark.parametrize("d", [2, 3])
def test_unused_and_duplicate_points_and_cells(d):
    points, cells = build_grid_arrays(2, d)
    duplicated_points = np.vstack([points[cells].reshape(-1, d), np.full((1, d), 1e15)])
    mesh = fnm.Mesh(
        duplicated_points, np.tile(np.arange(cells.size).reshape(cells.shape), (2, 1)), "exterior"
    )
    assert (len(mesh.cells), mesh.upper.tolist()) == (len(cells), [1] * d)
    assert compute_part_measures(mesh) == pytest.approx({"exterior": 2 * d})


@pytest.mark.parametrize("d", [2, 3])
def test_regions_partition_a_mesh_exactly(d):
    mesh = build_two_material_mesh(d)
    steel = mesh & mesh.region("steel")
    wood = mesh - mesh.region("steel")
    assert compute_part_measures(steel) == pytest.approx({"hot": 1, "interface": 1, "exterior": d})
    assert wood.regions == ["wood"]
    assert compute_part_measures(steel | wood) == pytest.approx(compute_part_measures(mesh))
    with pytest.raises(fnm.EmptyDomainError):
        steel & wood


@pytest.mark.parametrize(("d", "tolerance"), [(2, 1e-10), (3, 1e-2)])
def test_set_operations_with_other_shapes(d, tolerance):
    notched = build_two_material_mesh(d) - Box([0] * d, [0.3] * d, "notch")
    assert notched.volume == pytest.approx(1 - 0.3**d, rel=tolerance)
    measures = compute_part_measures(notched)
    assert (measures["hot"], measures["notch"]) == pytest.approx(
        (1 - 0.3 ** (d - 1), d * 0.3 ** (d - 1)), rel=tolerance
    )
    assert_consistent_geometry(notched, tolerance)
    assert (build_two_material_mesh(d) & Ball([0] * d, 1)).volume == pytest.approx(
        np.pi / (2 * d), rel=tolerance
    )


@pytest.mark.parametrize(
    "rule", [Gauss(2, 2), Sobol(256), AutomaticRule(300), AutomaticRule(4096), ClusteredSobolRule(256, 256)]
)
def test_quadrature_rules_on_tetrahedra(rule):
    mesh = fnm.Mesh(*build_grid_arrays(4, 3))
    rng = np.random.default_rng(0)
    interior_nodes = rule.interior(mesh, rng)
    boundary_nodes = rule.boundary(mesh, rng)
    assert interior_nodes.weights @ interior_nodes.points == pytest.approx([0.5] * 3, rel=0.03)
    assert boundary_nodes.weights @ np.vecdot(boundary_nodes.points, boundary_nodes.normals) == pytest.approx(
        3, rel=0.05
    )
    assert interior_nodes.weights.min() > 0
    assert mesh.inside(interior_nodes.points).all()


@pytest.mark.parametrize(("d", "divisions"), [(2, 224), (3, 26)])
def test_memory_per_cell_is_bounded(d, divisions):
    points, cells = build_grid_arrays(divisions, d)
    tracemalloc.start()
    mesh = fnm.Mesh(points + 0.1 * np.sin(3 * points[:, ::-1]), cells)
    nodes = AutomaticRule(2**14).interior(mesh, np.random.default_rng(0))
    assert mesh.inside(nodes.points).all()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 1500 * len(cells)
    assert len(nodes.points) == pytest.approx(2**14, rel=0.3)


INVALID_MESHES = {
    "degenerate cell: cell 1.*no area": lambda: fnm.Mesh([*SQUARE_POINTS, [2, 0]], [[0, 1, 2], [0, 1, 4]]),
    "degenerate cell: cell 0.*no volume": lambda: fnm.Mesh(
        build_grid_arrays(1, 3)[0], [[0, 1, 2, 3], [0, 1, 2, 4]]
    ),
    "`cells` must hold indices from 0 to 3, but has 4": lambda: fnm.Mesh(SQUARE_POINTS, [[1, 2, 4]]),
    "`cells` must have shape": lambda: fnm.Mesh(SQUARE_POINTS, [[0, 1]]),
    "`points` must have shape": lambda: fnm.Mesh([0, 1, 2], SQUARE_CELLS),
    "quadrilaterals": lambda: fnm.Mesh(SQUARE_POINTS, [[0, 1, 2, 3]]),
    "surface in 3D": lambda: fnm.Mesh(np.eye(3), [[0, 1, 2]]),
    "`cells` overlap: two": lambda: fnm.Mesh(SQUARE_POINTS, [[0, 1, 2], [0, 1, 3]]),
    "without sharing their corners": lambda: fnm.Mesh(
        [*SQUARE_POINTS, [0.5, 0.5]], [[0, 1, 2], [0, 4, 3], [4, 2, 3]]
    ),
    r"`boundaries\['a'\]`.*no facet": lambda: fnm.Mesh(
        SQUARE_POINTS, SQUARE_CELLS, boundaries={"a": [[1, 3]]}
    ),
    r"`boundaries\['a'\]` must have shape": lambda: fnm.Mesh(
        SQUARE_POINTS, SQUARE_CELLS, boundaries={"a": [0, 1]}
    ),
    r"`regions\['a'\]` must hold indices": lambda: fnm.Mesh(SQUARE_POINTS, SQUARE_CELLS, regions={"a": [2]}),
    "unknown region 'oak'.*'steel', 'wood'": lambda: build_two_material_mesh(2).region("oak"),
}


@pytest.mark.parametrize("message", INVALID_MESHES)
def test_invalid_meshes_are_rejected(message):
    with pytest.raises(ValueError, match=message):
        INVALID_MESHES[message]()
