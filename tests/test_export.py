"""Exported files are read back, and compared with closed forms."""

import contextlib
import itertools

import meshio
import numpy as np
import pytest

import fnm_jax as fnm
from fnm_jax import Ball, Box, Interval
from fnm_jax.display.grids import HEXAHEDRON_CORNERS
from tests.display_cases import (
    BRACKET,
    BRACKET_AREA,
    build_fundamental_solution,
    build_plane_wave,
    solve_layered_wall,
)
from tests.test_meshes import build_grid_arrays, build_two_material_mesh

CUBE = Box([0] * 3, [1] * 3)


@pytest.fixture
def export_and_read(tmp_path):
    def run_round_trip(u, name="u.vtu", **options):
        u.export(tmp_path / name, **options)
        return meshio.read(tmp_path / name)

    return run_round_trip


def compute_cell_measures(mesh):
    """Return signed measures, negative for inverted cells. The 2×2×2 Gauss rule is exact on hexahedra."""
    (block,) = mesh.cells
    corners = mesh.points[block.data] - mesh.points[block.data[:, :1]]
    if block.type != "hexahedron":
        k = corners.shape[1] - 1
        return np.linalg.det(corners[:, 1:][..., np.ptp(mesh.points, axis=0) > 0]) / [1, 2, 6][k - 1]
    volumes = 0
    for node in itertools.product(0.5 + np.array([-1, 1]) / 12**0.5, repeat=3):
        linear_factors = np.where(HEXAHEDRON_CORNERS, node, 1 - np.array(node))
        volumes += (
            np.linalg.det(
                ((2 * HEXAHEDRON_CORNERS - 1) * linear_factors.prod(axis=1, keepdims=True) / linear_factors).T
                @ corners
            )
            / 8
        )
    return volumes


def assert_plane_wave_data(mesh, k):
    k = np.pad(np.array(k, float), (0, 3 - len(k)))
    np.testing.assert_allclose(mesh.point_data["u"].ravel(), np.cos(mesh.points @ k), atol=1e-11)
    expected_gradient = -np.sin(mesh.points @ k)[:, None] * k
    np.testing.assert_allclose(mesh.point_data["gradient"], expected_gradient, atol=1e-11 * abs(k).max())


@pytest.mark.parametrize(
    ("domain", "volume", "tolerance"),
    [
        (Interval(0, 1) | Interval(2.0001, 2.0002), 1.0001, 1e-12),
        (BRACKET, BRACKET_AREA, 1e-3),
        (Ball([0, 0], 1) - Ball([0.5, 0], 0.5) | Box([2, 0], [3, 1e-3]), 0.75 * np.pi + 1e-3, 2e-3),
        (CUBE - Box([0.3, 0.4, -1], [2, 2, 2]), 0.58, 1e-12),
        (CUBE - Ball([0.5] * 3, 0.3), 1 - 0.036 * np.pi, 1e-2),
        (Ball([1, 2, 3], 1), 4 * np.pi / 3, 2e-2),
    ],
    ids=["intervals", "bracket", "cusps and a sliver", "step", "cavity", "ball"],
)
def test_cells_cover_the_domain_and_point_data_match_the_solution(export_and_read, domain, volume, tolerance):
    k = [1, -2, 0.5][: domain.dimension]
    mesh = export_and_read(build_plane_wave(domain, k), resolution=20)
    assert_plane_wave_data(mesh, k)
    assert compute_cell_measures(mesh).min() > 0
    assert compute_cell_measures(mesh).sum() == pytest.approx(volume, rel=tolerance)
    assert domain.contains(mesh.points[:, : domain.dimension]).all()


def test_triangles_conform_in_the_legacy_format(export_and_read):
    mesh = export_and_read(build_plane_wave(BRACKET, [1, -2]), "u.vtk")
    assert_plane_wave_data(mesh, [1, -2])
    edges = np.sort(mesh.cells[0].data[:, [[0, 1], [1, 2], [2, 0]]].reshape(-1, 2), axis=1)
    edges, edge_counts = np.unique(edges, axis=0, return_counts=True)
    perimeter = np.linalg.norm(np.diff(mesh.points[edges[edge_counts == 1]], axis=1), axis=2).sum()
    assert perimeter == pytest.approx(8 + np.pi / 2, rel=1e-4)


@pytest.mark.parametrize("d", [2, 3])
def test_a_mesh_keeps_its_cells_unless_a_resolution_is_given(export_and_read, d):
    domain = fnm.Mesh(*build_grid_arrays(2, d))
    k = [1, -2, 0.5][:d]
    mesh = export_and_read(build_plane_wave(domain, k))
    np.testing.assert_array_equal(mesh.points[:, :d], domain.points)
    np.testing.assert_array_equal(mesh.cells[0].data, domain.cells)
    assert_plane_wave_data(mesh, k)
    refined_mesh = export_and_read(build_plane_wave(domain, k), resolution=12)
    assert len(refined_mesh.points) > 4 * len(mesh.points)
    assert compute_cell_measures(refined_mesh).sum() == pytest.approx(1)


def test_a_masked_solid_leaves_its_hole_empty(export_and_read):
    mesh = export_and_read(
        build_plane_wave(fnm.Mesh(*build_grid_arrays(1, 3)) - Ball([0.5] * 3, 0.3), [1, -2, 0.5]),
        resolution=16,
    )
    assert np.linalg.norm(mesh.points - 0.5, axis=1).min() > 0.3 - 1e-9
    assert 0.75 < compute_cell_measures(mesh).sum() < 1 - 0.036 * np.pi + 0.01


def test_the_gradient_jumps_between_materials(export_and_read):
    mesh = export_and_read(solve_layered_wall(), resolution=8)
    corners = mesh.cells[0].data
    expected_slopes = np.where(mesh.points[corners, 0].mean(axis=1, keepdims=True) < 0.3, 1, 0.25)
    np.testing.assert_allclose(mesh.point_data["gradient"][corners, 0] / expected_slopes, 1, atol=0.02)


def test_a_singular_vertex_gets_the_value_at_a_cell_centroid(export_and_read):
    mesh = export_and_read(build_fundamental_solution(Ball([0, 0, 0], 1)), resolution=12)
    radii = np.linalg.norm(mesh.points, axis=1)
    values = mesh.point_data["u"]
    np.testing.assert_allclose(values[radii > 0] * 4 * np.pi * radii[radii > 0], 1)
    assert 1 < values[radii == 0].item() / values[radii > 0].max() < 3


def test_plate_moments_are_exported(export_and_read):
    plate = fnm.Plate(BRACKET, rigidity=2, poisson=0.25, boundary=fnm.Clamped())
    mesh = export_and_read(build_plane_wave(plate, [1, -2]), resolution=8)
    for name, factor in {"Mxx": 2 * (1 + 0.25 * 4), "Myy": 2 * (4 + 0.25), "Mxy": 2 * 0.75 * -2}.items():
        np.testing.assert_allclose(mesh.point_data[name], factor * mesh.point_data["u"], atol=1e-12)


@pytest.mark.parametrize(
    ("domain", "height", "area"),
    [
        (CUBE - Ball([0.5] * 3, 0.3), 0.68, 1 - np.pi * 0.24**2),
        (CUBE - Box([0.5, -1, 0.5], [2, 2, 2]), 1.0, 0.5),
        (CUBE - Box([0.5, -1, 0.5], [2, 2, 2]), 0.5, 1),
        (build_two_material_mesh(3).region("wood"), 0.5, 0.5),
        (fnm.Mesh(np.vstack([np.zeros(3), np.eye(3)]), [[0, 1, 2, 3]]), 0.3, 0.7**2 / 2),
    ],
    ids=["cavity", "top face", "step", "along facets", "tetrahedron"],
)
def test_a_3d_slice_keeps_its_coordinates(export_and_read, domain, height, area):
    mesh = export_and_read(
        build_plane_wave(domain, [1, -2, 0.5]), axes=(0, 1), at=[0, 0, height], resolution=20
    )
    assert (mesh.points[:, 2] == height).all()
    assert_plane_wave_data(mesh, [1, -2, 0.5])
    assert compute_cell_measures(mesh).sum() == pytest.approx(area, rel=1e-3)


def test_a_4d_domain_requires_a_slice(export_and_read):
    u = build_plane_wave(Ball([0] * 4, 1), [1, -2, 0.5, 3])
    with pytest.raises(ValueError, match="`axes`"):
        export_and_read(u)
    mesh = export_and_read(u, axes=(3, 1), at=[0.3, 0, -0.6, 0], resolution=20)
    assert_plane_wave_data(mesh, [3, -2])
    assert compute_cell_measures(mesh).sum() == pytest.approx(np.pi * 0.55, rel=2e-3)


def test_samples_are_vertices(export_and_read):
    points = np.random.default_rng(0).normal(size=(50, 2))
    mesh = export_and_read(build_plane_wave(fnm.Samples(points), [1, -2]))
    assert mesh.cells[0].type == "vertex"
    np.testing.assert_array_equal(mesh.points[:, :2], points)
    assert_plane_wave_data(mesh, [1, -2])


@pytest.mark.parametrize(
    ("path", "options", "name"),
    [("u.csv", {}, "path"), ("u.vtu", {"resolution": 10**5}, "resolution"), ("u.vtu", {"at": [0, 0]}, "at")],
)
def test_invalid_arguments_are_named_and_leave_an_existing_file_unchanged(tmp_path, path, options, name):
    (tmp_path / path).write_text("previous content")
    with pytest.raises(ValueError, match=f"`{name}`"):
        build_plane_wave(BRACKET, [1, -2]).export(tmp_path / path, **options)
    assert (tmp_path / path).read_text() == "previous content"


@contextlib.contextmanager
def limit_file_size(byte_count):
    """Make the operating system fail every write beyond `byte_count` bytes, as on a full disk."""
    resource = pytest.importorskip("resource")
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, original_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)


@pytest.mark.parametrize("name", ["u.vtu", "u.vtk"])
@pytest.mark.parametrize("written_fraction", [0, 0.3, 0.999])
def test_a_failed_write_keeps_the_existing_file_and_leaves_no_other(tmp_path, name, written_fraction):
    u = build_plane_wave(BRACKET, [1, -2])
    path = tmp_path / name
    u.export(path, resolution=20)
    expected = path.read_bytes()
    for output_path in path, path.with_stem("new"):
        with pytest.raises(OSError) as raised, limit_file_size(int(written_fraction * len(expected))):
            u.export(output_path, resolution=20)
        assert path.read_bytes() == expected
        assert list(tmp_path.iterdir()) == [path]
        assert str(output_path) in str(raised.value)
        assert "None" not in str(raised.value)


def test_export_replaces_the_target_of_a_link_and_keeps_its_permissions(tmp_path, export_and_read):
    path = tmp_path / "run.1"
    link = tmp_path / "latest.vtk"
    path.touch(0o600)
    link.symlink_to(path)
    assert_plane_wave_data(
        export_and_read(build_plane_wave(BRACKET, [1, -2]), link.name, resolution=8), [1, -2]
    )
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o600
    assert sorted(tmp_path.iterdir()) == [link, path]
