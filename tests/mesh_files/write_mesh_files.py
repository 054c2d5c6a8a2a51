"""Write the mesh files in this directory with Gmsh 5.

Run `pip install gmsh`, and then `python tests/mesh_files/write_mesh_files.py`. The tests read only the
committed files, because the `gmsh` wheel needs system libraries such as libGLU.

Each model is the rectangle (0, 2) x (0, 1), extruded to 0 < z < 1 in 3D. Its physical groups are:

    1 "left"        x = 0
    2 "bottom"      y = 0, as two entities, of which one is reversed
    5 "interface"   x = 1
    3 "steel"       x < 1
    4 "wood"        x > 1

A file name is `<elements>[-<variant>...].<format>`, with the keys of ELEMENTS and VARIANTS.
"""

import contextlib
from pathlib import Path

import gmsh

# The dimension, the surfaces that are recombined, and whether the extrusion is layered.
ELEMENTS = {
    "triangles": (2, [], False),
    "quadrilaterals": (2, [1, 2], False),
    "mixed2d": (2, [2], False),
    "tetrahedra": (3, [], False),
    "hexahedra": (3, [1, 2], True),
    "prisms": (3, [2], True),  # with hexahedra
    "pyramids": (3, [2], False),  # with tetrahedra
}
# The options of each variant. Those without options change the model in `write_mesh_file`.
VARIANTS = {
    "v22": {"Mesh.MshFileVersion": 2.2},
    "v40": {"Mesh.MshFileVersion": 4.0},
    "v41": {"Mesh.MshFileVersion": 4.1},
    "binary": {"Mesh.Binary": 1},
    "order2": {"Mesh.ElementOrder": 2},
    "order3": {"Mesh.ElementOrder": 3},
    "serendipity": {"Mesh.ElementOrder": 2, "Mesh.SecondOrderIncomplete": 1},
    "saveall": {"Mesh.SaveAll": 1},
    "parametric": {"Mesh.SaveParametric": 1},
    "physicaltags": {"Mesh.SaveElementTagType": 2},
    "nodesets": {"Mesh.SaveGroupsOfNodes": 1},
    "subdivided": {"Mesh.SubdivisionAlgorithm": 2},  # each tetrahedron becomes four hexahedra
    "fine": {},
    "unreversed": {},  # no entity of "bottom" is reversed
    "unnamed": {},  # the groups have only numbers
    "partitioned": {},
    "embedded": {},  # a point is embedded in the first surface
    "overlapping": {},  # adds unnamed groups that overlap the others, and a region named "left"
    "ungrouped": {},  # has no physical groups, but a construction line outside the domain
    "unsaved": {},  # "wood" is in no physical group, so Gmsh does not save its cells
    "unmeshed": {},
}
FILE_NAMES = """
    triangles.msh triangles-binary.msh triangles-v41.msh triangles-v40.msh triangles-v22.msh
    triangles-order3.msh triangles-saveall.msh triangles-v41-saveall-binary.msh triangles-parametric.msh
    triangles-v22-parametric.msh triangles-partitioned.msh triangles-v41-partitioned-binary.msh
    triangles-embedded.msh triangles-embedded-binary.msh quadrilaterals.msh mixed2d-v22-order2-binary.msh
    tetrahedra.msh tetrahedra-v41-order2-binary.msh tetrahedra-v22.msh hexahedra.msh prisms-order2.msh
    pyramids.msh tetrahedra-subdivided.msh
    triangles-overlapping.msh triangles-v41-overlapping.msh triangles-v22-overlapping.msh
    triangles-unnamed.msh triangles-unsaved.msh triangles-unmeshed.msh
    triangles.inp triangles-order2.inp mixed2d-serendipity-nodesets.inp tetrahedra-order2.inp
    prisms-serendipity.inp hexahedra.inp triangles-fine.inp triangles-fine-ungrouped.inp
    mixed2d-unreversed-saveall.med prisms-order2-unreversed.med triangles-unnamed.med triangles.med
    mixed2d.su2 prisms.su2 triangles-order2.su2
    mixed2d-physicaltags.mesh tetrahedra-order2-physicaltags.mesh prisms-physicaltags.mesh
    triangles-ungrouped.mesh
    mixed2d.vtk pyramids-binary.vtk prisms-serendipity.vtk triangles-saveall.vtk triangles-ungrouped.vtk
    mixed2d.vtu prisms-binary.vtu mixed2d-physicaltags.bdf
    triangles.stl triangles-binary.stl mixed2d.off triangles-fine.obj
""".split()  # noqa: SIM905


def find_entities(dimension, lower, upper):
    """Return the tags of the entities that lie within the bounds on (x, y)."""
    bounds = [lower[0] - 0.1, lower[1] - 0.1, -1, upper[0] + 0.1, upper[1] + 0.1, 2]
    return [tag for _, tag in gmsh.model.getEntitiesInBoundingBox(*bounds, dimension)]


def build_geometry(elements, variants):
    dimension, recombined_surfaces, is_layered = ELEMENTS[elements]
    geometry = gmsh.model.geo
    size = 0.25 if "fine" in variants else 0.7 if dimension == 2 or is_layered else 2
    for x, y in [(0, 0), (1, 0), (1, 1), (0, 1), (2, 0), (2, 1)]:
        geometry.addPoint(x, y, 0, size)
    for start, end in [(1, 2), (2, 3), (3, 4), (4, 1), (2, 5), (5, 6), (6, 3)]:
        geometry.addLine(start, end)
    for curves in [[1, 2, 3, 4], [5, 6, 7, -2]]:
        geometry.addPlaneSurface([geometry.addCurveLoop(curves)])
    for surface in recombined_surfaces:
        geometry.mesh.setRecombine(2, surface)
    if dimension == 3:
        geometry.extrude([(2, 1), (2, 2)], 0, 0, 1, [1] if is_layered else [], recombine=is_layered)
    if "ungrouped" in variants:
        geometry.addLine(geometry.addPoint(3, 0, 0, 2), geometry.addPoint(3, 1, 0, 2))
    if "embedded" in variants:
        point = geometry.addPoint(0.3, 0.4, 0, size)
        geometry.synchronize()
        gmsh.model.mesh.embed(0, [point], 2, 1)
    geometry.synchronize()
    return dimension


def add_physical_groups(dimension, variants):
    add_group = gmsh.model.addPhysicalGroup
    left = find_entities(dimension - 1, (0, 0), (0, 1))
    bottom = find_entities(dimension - 1, (0, 0), (2, 0))
    add_group(dimension - 1, left, 1, "left")
    add_group(dimension - 1, bottom if "unreversed" in variants else [bottom[0], -bottom[1]], 2, "bottom")
    add_group(dimension - 1, find_entities(dimension - 1, (1, 0), (1, 1)), 5, "interface")
    add_group(dimension, [1], 3, "steel")
    if "unsaved" not in variants:
        add_group(dimension, [2], 4, "wood")
    if "overlapping" in variants:
        add_group(dimension - 1, left + bottom, 6)
        add_group(dimension - 1, left + bottom[:1], 7)
        add_group(dimension, [1, 2], 6)
        add_group(dimension, [1], 1, "left")
    if "unnamed" in variants:
        for name in ["left", "bottom", "interface", "steel", "wood"]:
            gmsh.model.removePhysicalName(name)


def write_mesh_file(file_name):
    elements, *variants = Path(file_name).stem.split("-")
    gmsh.initialize(readConfigFiles=False)
    try:
        gmsh.option.setNumber("General.Terminal", 0)
        for variant in variants:
            for option, value in VARIANTS[variant].items():
                gmsh.option.setNumber(option, value)
        dimension = build_geometry(elements, variants)
        if "ungrouped" not in variants:
            add_physical_groups(dimension, variants)
        if "unmeshed" not in variants:
            gmsh.model.mesh.generate(dimension)
        if "partitioned" in variants:
            gmsh.model.mesh.partition(3)
        gmsh.write(file_name)
    finally:
        gmsh.finalize()


if __name__ == "__main__":
    # Some formats record the path, so keep it relative.
    with contextlib.chdir(Path(__file__).parent):
        for file_name in FILE_NAMES:
            write_mesh_file(file_name)
