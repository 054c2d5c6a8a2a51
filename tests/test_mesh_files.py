"""`Mesh.read` on files that Gmsh wrote. `mesh_files/write_mesh_files.py` describes their model."""

import subprocess
import sys
from pathlib import Path

import meshio
import numpy as np
import pytest

import fnm_jax as fnm
from tests.test_geometry import compute_part_measures

MESH_DIRECTORY = Path(__file__).parent / "mesh_files"
GROUP_NAMES = ("left", "bottom", "interface", "steel", "wood")
GROUP_NUMBERS = ("1", "2", "5", "3", "4")
REJECTED_FILES = {
    "triangles-unmeshed.msh": "Generate the mesh",
    "triangles-unsaved.msh": "group 'bottom'.*not a facet of any cell.*physical group",
    "triangles.med": "'G_1D_-2'.*reversed entities of physical group 2",
}
VALID_FILES = sorted(
    path.name
    for path in MESH_DIRECTORY.glob("[a-z]*.*")
    if path.suffix != ".py" and path.name not in REJECTED_FILES
)
# Gmsh cannot write parts, instances or surfaces. The second instance is rotated onto (1, 2) x (0, 1).
ASSEMBLY = """*Heading
** Two instances of one unit square
*Part, name=Plate
*Node
      10, 0., 0.
      20, 1.D0, 0.
*Node, nset=Top
      30, 1., 1.
      40, 0., 1.
*Element, type=CPE4R
7, 10, 20,
30, 40
*End Part
*Assembly, name=Assembly
*Instance, name=Plate-1, part=Plate
*End Instance
*Instance, name=Plate-2, part=PLATE
 2., 0., 0.
 2., 0., 0., 2., 0., 1., 90.
*End Instance
*Node
 1, 9., 9., 0.
*Elset, elset="copper", instance=Plate-2, generate
 7, 7, 1
*Elset, elset=_bottom_S1, internal, instance=Plate-1
 7,
*Elset, elset=both
 Plate-1.7, "COPPER"
*Surface, type=ELEMENT, name=bottom
_bottom_S1, S1
Plate-2.7, S4
*Nset, nset=left, instance=Plate-1
 10, 40
*End Assembly
"""
TWO_BLOCKS = """*NODE
1, 0, 0
2, 1, 0
3, 1, 1
4, 0, 1
5, 2, 0
6, 2, 1
*ELEMENT, TYPE=CPS3
1, 1, 2, 3
2, 1, 3, 4
*ELEMENT, TYPE=CPS3, ELSET=copper
3, 2, 5, 6
4, 2, 6, 3
"""


def get_mesh_path(file_name):
    if file_name.endswith(".med"):
        pytest.importorskip("h5py")
    return MESH_DIRECTORY / file_name


def read_content(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return fnm.Mesh.read(path)


def read_cells(directory, points, cells, **data):
    meshio.Mesh(np.array(points, float), cells, **data).write(directory / "part.vtu")
    return fnm.Mesh.read(directory / "part.vtu")


def get_group_names(file_name):
    """Return the names that the format of the file gives to the groups GROUP_NAMES."""
    suffix = Path(file_name).suffix
    if file_name == "triangles-unnamed.med":
        return ("G_1D_1", "G_1D_2", "G_1D_5", "G_2D_3", "G_2D_4")
    return (
        GROUP_NAMES
        if suffix in (".msh", ".inp", ".med", ".su2") and "unnamed" not in file_name
        else GROUP_NUMBERS
    )


def assert_is_model_domain(mesh):
    """Check the boundary's measure too, to which every nonconforming interior facet would contribute."""
    assert mesh.volume == pytest.approx(2)
    assert sum(chart.measure for chart in mesh.boundary_charts()) == pytest.approx(4 * mesh.dimension - 2)


def assert_has_model_groups(mesh, names):
    left, bottom, interface, steel, wood = names
    measures = compute_part_measures(mesh)
    assert (measures[left], measures[bottom]) == pytest.approx((1, 2))
    assert interface not in measures
    for name, center in [(steel, 0.5), (wood, 1.5)]:
        region = mesh.region(name)
        assert (region.volume, region.center[0], compute_part_measures(region)[interface]) == pytest.approx(
            (1, center, 1)
        )


@pytest.mark.parametrize("file_name", VALID_FILES)
def test_gmsh_output_has_the_domain_and_groups_of_the_model(file_name):
    path = get_mesh_path(file_name)
    mesh = fnm.Mesh.read(path)
    assert mesh.dimension == (2 if file_name.startswith(("triangles", "quadrilaterals", "mixed2d")) else 3)
    assert_is_model_domain(mesh)
    if path.suffix == ".su2":
        assert compute_part_measures(mesh) == pytest.approx({"left": 1, "bottom": 2})
    elif path.suffix in (".stl", ".off", ".obj") or file_name == "triangles-ungrouped.vtk":
        assert (mesh.parts(), mesh.regions) == ({}, [])
    elif "ungrouped" not in file_name:
        names = get_group_names(file_name)
        assert_has_model_groups(mesh, names)
        if path.suffix != ".inp" and "overlapping" not in file_name:
            assert {*mesh.parts(), *mesh.regions} == set(names) - {names[2]}


@pytest.mark.parametrize("version", ["", "-v41", "-v22"])
def test_groups_may_overlap_and_share_names(version):
    mesh = fnm.Mesh.read(str(MESH_DIRECTORY / f"triangles{version}-overlapping.msh"), "all")
    assert compute_part_measures(mesh) == pytest.approx({"left": 1, "bottom": 2, "6": 3, "7": 2, "all": 6})
    volumes = {name: mesh.region(name).volume for name in mesh.regions}
    assert volumes == pytest.approx({"steel": 1, "wood": 1, "left": 1, "6": 2})


def test_entity_tags_name_groups_and_construction_lines_are_dropped():
    mesh = fnm.Mesh.read(MESH_DIRECTORY / "triangles-ungrouped.mesh")
    assert compute_part_measures(mesh) == pytest.approx(dict.fromkeys("134567", 1))
    assert mesh.region("2").center == pytest.approx([1.5, 0.5])


@pytest.mark.parametrize("file_name", REJECTED_FILES)
def test_incomplete_models_are_rejected_with_the_cause(file_name):
    with pytest.raises(ValueError, match=f"{file_name}.*{REJECTED_FILES[file_name]}") as error:
        fnm.Mesh.read(get_mesh_path(file_name))
    assert "is truncated" not in str(error.value)


@pytest.mark.parametrize("suffix", [".xdmf", ".med", ".vtu", ".vtk", ".meshb"])
def test_gmsh_output_converted_by_meshio(suffix, tmp_path):
    """Gmsh writes neither XDMF, nor binary Medit, nor VTK 5.1, nor the array layout of MED 4."""
    if suffix in (".xdmf", ".med"):
        pytest.importorskip("h5py")
    source = meshio.read(MESH_DIRECTORY / "mixed2d.vtu")
    tags = [abs(block) for block in source.cell_data["gmsh:physical"]]
    array_name = {".med": "cell_tags", ".meshb": "medit:ref"}.get(suffix, "material")
    converted = meshio.Mesh(source.points, source.cells, cell_data={array_name: tags})
    converted.cell_tags = {int(number): [number] for number in GROUP_NUMBERS}
    converted.write(tmp_path / f"part{suffix}")
    assert_has_model_groups(fnm.Mesh.read(tmp_path / f"part{suffix}"), GROUP_NUMBERS)


@pytest.mark.parametrize("suffix", [".ply", ".mdpa", ".dat", ".post", ".vol"])
def test_truncation_of_other_formats_is_rejected_in_finite_time(suffix, tmp_path):
    path = tmp_path / f"part{suffix}"
    source = meshio.read(MESH_DIRECTORY / "triangles-fine.obj")
    meshio.Mesh(source.points, [("triangle", source.cells[0].data.astype(np.int32))]).write(path)
    assert_is_model_domain(fnm.Mesh.read(path))
    lines = path.read_bytes().splitlines(keepends=True)
    for fraction in [0.1, 0.3, 0.8]:
        with pytest.raises(ValueError, match="`path`"):
            read_content(path, b"".join(lines[: int(fraction * len(lines))]))


def test_stl_file_may_have_blank_lines(tmp_path):
    content = (MESH_DIRECTORY / "triangles.stl").read_bytes().replace(b"\n", b"\n \n")
    assert_is_model_domain(read_content(tmp_path / "part.stl", content))


def test_package_imports_without_h5py_and_names_it_when_needed():
    script = (
        "import sys; sys.modules['h5py'] = sys.modules['gmsh'] = None\n"
        "import fnm_jax\n"
        f"fnm_jax.Mesh.read({str(MESH_DIRECTORY / 'triangles.med')!r})"
    )
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, cwd=MESH_DIRECTORY.parents[1]
    )
    assert "triangles.med' needs the package h5py. Run `pip install h5py`." in result.stderr


def test_abaqus_element_set_belongs_to_its_own_block(tmp_path):
    assert read_content(tmp_path / "part.inp", TWO_BLOCKS).region("copper").center == pytest.approx(
        [1.5, 0.5]
    )


def test_abaqus_assembly(tmp_path):
    mesh = read_content(tmp_path / "part.inp", ASSEMBLY)
    assert_is_model_domain(mesh)
    assert compute_part_measures(mesh) == pytest.approx({"bottom": 2, "left": 1, "Top": 1})
    assert sorted(mesh.regions) == ["both", "copper"]
    assert mesh.region("copper").center == pytest.approx([1.5, 0.5])
    assert mesh.region("both").volume == pytest.approx(2)


def test_abaqus_face_numbers_in_3d(tmp_path):
    nodes = "*NODE\n1,0,0,0\n2,1,0,0\n3,1,2,0\n4,0,2,0\n5,0,0,3\n6,1,0,3\n7,1,2,3\n8,0,2,3\n"
    surfaces = "".join(f"*SURFACE,NAME=S{number}\n1,S{number}\n" for number in range(1, 7))
    mesh = read_content(tmp_path / "part.inp", f"{nodes}*ELEMENT,TYPE=C3D8R\n1,1,2,3,4,5,6,7,8\n{surfaces}")
    centers = [
        mesh.points[mesh.topology.boundaries[f"S{number}"]].mean(axis=(0, 1)) for number in range(1, 7)
    ]
    expected = [[0.5, 1, 0], [0.5, 1, 3], [0.5, 0, 1.5], [1, 1, 1.5], [0.5, 2, 1.5], [0, 1, 1.5]]
    np.testing.assert_allclose(centers, expected)


def test_abaqus_included_file_keeps_its_sets(tmp_path):
    (tmp_path / "mesh.txt").write_text(TWO_BLOCKS)
    mesh = read_content(tmp_path / "job.inp", "*include, input=mesh.txt\n*elset, elset=more\nCOPPER, 1\n")
    assert mesh.region("more").volume == pytest.approx(1.5)


def test_abaqus_file_without_boundary_elements_shows_truncation_by_its_topology(tmp_path):
    source = fnm.Mesh.read(MESH_DIRECTORY / "triangles.msh")
    path = tmp_path / "part.inp"
    meshio.Mesh(source.points, [("triangle", source.cells)]).write(path)
    assert_is_model_domain(fnm.Mesh.read(path))
    lines = path.read_bytes().splitlines(keepends=True)
    with pytest.raises(ValueError, match="appears to be truncated"):
        read_content(path, b"".join(lines[: int(0.8 * len(lines))]))


def test_abaqus_reference_node_is_no_sign_of_truncation(tmp_path):
    assert_is_model_domain(
        read_content(tmp_path / "part.inp", TWO_BLOCKS.replace("6, 2, 1", "6, 2, 1\n7, 5, 5"))
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("4, 2, 6, 3", "4, 2, 6, 9", "refers to node 9"),
        ("6, 2, 1", "6, 2, 1\n6, 2, 2", "defines node 6 twice"),
        ("6, 2, 1", "6, 2, nan", "non-finite coordinates"),
        ("6, 2, 1", "6, 2, one", r"invalid data in \*NODE at line 1"),
        ("1, 1, 2, 3", "1, 1, 2", "without exactly 3 nodes"),
        ("CPS3,", "U1,", "unsupported element type U1 at line 11"),
        ("*NODE", "*NODE, SYSTEM=C", "Cartesian"),
        ("4, 2, 6, 3", "*ELGEN\n3, 2", r"\*ELGEN at line 13"),
        ("4, 2, 6, 3", "*ELSET, ELSET=a\ngold", "undefined set 'gold'"),
        ("*NODE", "*INCLUDE, INPUT=part.inp\n*NODE", "recursively"),
        ("*NODE", "*INCLUDE, INPUT=absent.inp\n*NODE", "absent.inp.*does not exist"),
    ],
)
def test_invalid_abaqus_files(old, new, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read_content(tmp_path / "part.inp", TWO_BLOCKS.replace(old, new))


@pytest.mark.parametrize("file_name", [name for name in VALID_FILES if not name.endswith((".inp", ".obj"))])
def test_truncation_is_detected_by_counts_and_terminators(file_name, tmp_path):
    content = get_mesh_path(file_name).read_bytes()
    for fraction in [0.3, 0.55, 0.8, 0.93]:
        with pytest.raises(ValueError, match=r"(is|appears to be) truncated|has no \$Nodes or \$Elements"):
            read_content(tmp_path / file_name, content[: int(fraction * len(content))])


@pytest.mark.parametrize(
    "file_name",
    ["triangles-fine.inp", "triangles-fine-ungrouped.inp", "triangles-order2.inp", "tetrahedra-order2.inp",
     "hexahedra.inp", "triangles-fine.obj", "mixed2d.vtk", "triangles-ungrouped.vtk", "triangles.stl"],
)  # fmt: skip
def test_files_without_their_last_lines_are_rejected(file_name, tmp_path):
    lines = (MESH_DIRECTORY / file_name).read_bytes().splitlines(keepends=True)
    with pytest.raises(ValueError, match="(is|appears to be) truncated"):
        read_content(tmp_path / file_name, b"".join(lines[: int(0.8 * len(lines))]))


@pytest.mark.parametrize("file_name", ["triangles-fine.inp", "triangles-fine-ungrouped.inp"])
def test_no_truncation_of_gmsh_abaqus_output_gives_a_smaller_domain(file_name, tmp_path):
    lines = (MESH_DIRECTORY / file_name).read_bytes().splitlines(keepends=True)
    for line_count in range(1, len(lines)):
        try:
            mesh = read_content(tmp_path / file_name, b"".join(lines[:line_count]))
        except ValueError:
            continue
        assert_is_model_domain(mesh)
        assert all(mesh.region(name).volume == pytest.approx(1) for name in mesh.regions)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"4.2 0 8", b"5.0 0 8", "MSH format 5"),
        (b"$EndNodes", b"", r"without \$EndNodes"),
        (b"$EndNodes", b"7\n$EndNodes", "does not match the counts"),
    ],
)
def test_malformed_gmsh_files_are_not_called_incomplete(old, new, message, tmp_path):
    content = (MESH_DIRECTORY / "triangles.msh").read_bytes()
    with pytest.raises(ValueError, match=message):
        read_content(tmp_path / "part.msh", content.replace(old, new))


@pytest.mark.parametrize(
    "file_name",
    ["triangles.msh", "triangles-v22.msh", "triangles.inp", "mixed2d-physicaltags.mesh", "mixed2d.vtk"],
)
def test_files_saved_by_windows_editors(file_name, tmp_path):
    content = (MESH_DIRECTORY / file_name).read_bytes().replace(b"\n", b"\r\n").rstrip()
    byte_order_mark = b"" if file_name.endswith(".vtk") else b"\xef\xbb\xbf"
    mesh = read_content(tmp_path / file_name.upper(), byte_order_mark + content)
    assert_has_model_groups(mesh, get_group_names(file_name))


@pytest.mark.parametrize(
    "suffix", [".msh", ".vtu", ".vtk", ".txt", ".inp", ".mesh", ".su2", ".off", ".stl", ".bdf"]
)
def test_foreign_files_are_rejected_without_output(suffix, tmp_path, capsys):
    with pytest.raises(ValueError, match=f"`path`.*notes{suffix}.*not a mesh file") as error:
        read_content(tmp_path / f"notes{suffix}", "Buy milk.\n")
    assert "truncated" not in str(error.value)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (("polygon", [[0, 1, 2, 4, 3]]), "type 'polygon'"),
        (("line", [[0, 1]]), "no 2D or 3D elements"),
        (("triangle", [[0, 1, 1]]), "degenerate"),
        (("triangle", [[0, 1, 7]]), "5 nodes.*index 7"),
        (("quad", [[0, 1, 3, 2]]), "overlap"),
    ],
)
def test_files_with_unusable_cells(cells, message, tmp_path):
    with pytest.raises(ValueError, match=f"part.vtu.*{message}"):
        read_cells(tmp_path, [[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0], [0.5, 2, 0]], [cells])


@pytest.mark.parametrize("shift", range(4))
@pytest.mark.parametrize(
    ("outline", "area"),
    [
        ([[0, 0], [2, 0], [0.5, 0.5], [0, 2]], 1),  # nonconvex
        ([[0, 0], [2, 0], [1, 1], [0, 2]], 2),  # a straight angle
        ([[0, 0], [2, 0], [0, 2], [0, 2]], 2),  # collapsed
    ],
)
def test_irregular_quadrilaterals_and_their_extrusions(outline, area, shift, tmp_path):
    base = np.pad(np.roll(outline, shift, axis=0), [(0, 0), (0, 1)])
    assert read_cells(tmp_path, base, [("quad", [range(4)])]).volume == pytest.approx(area)
    hexahedron = read_cells(tmp_path, [*base, *(base + [0, 0, 3])], [("hexahedron", [range(8)])])
    assert hexahedron.volume == pytest.approx(3 * area)


@pytest.mark.parametrize("triangles", [[[4, 5, 6], [4, 6, 7]], [[4, 5, 7], [5, 6, 7]]])
def test_hexahedron_adopts_the_diagonal_of_adjacent_tetrahedra(triangles, tmp_path):
    points = [*((x, y, z) for z in (0, 1) for x, y in [(0, 0), (1, 0), (1, 1), (0, 1)]), (0.5, 0.5, 2)]
    mesh = read_cells(tmp_path, points, [("hexahedron", [range(8)]), ("tetra", [[*t, 8] for t in triangles])])
    assert mesh.volume == pytest.approx(4 / 3)
    assert sum(chart.measure for chart in mesh.boundary_charts()) == pytest.approx(5 + np.sqrt(5))


@pytest.mark.parametrize("seed", range(3))
def test_distorted_hexahedra_with_unshared_nodes_are_split_conformingly(seed, tmp_path):
    rng = np.random.default_rng(seed)
    indices = np.indices([6, 6, 6]).transpose(1, 2, 3, 0)
    points = (indices + rng.uniform(-0.3, 0.3, indices.shape) * (indices % 5 > 0)) / 5 * [2, 1, 1]
    offsets = [(x, y, z) for z in (0, 1) for x, y in [(0, 0), (1, 0), (1, 1), (0, 1)]]
    corners = np.stack([points[x : x + 5, y : y + 5, z : z + 5] for x, y, z in offsets], axis=3).reshape(
        -1, 3
    )
    order = rng.permutation(len(corners))
    assert_is_model_domain(
        read_cells(tmp_path, corners[order], [("hexahedron", order.argsort().reshape(-1, 8))])
    )
