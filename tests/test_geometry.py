import math
import operator
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnm_jax as fnm
from fnm_jax import Ball, Box, Gauss, Interval, MonteCarlo, Sobol
from fnm_jax.domains.domain import Domain
from fnm_jax.quadrature.automatic import AutomaticRule, build_reference_rule
from fnm_jax.quadrature.clustered import ClusteredSobolRule
from fnm_jax.storage.domains import DomainTable

PI = math.pi
L_SHAPE_VERTICES = [[0, 0], [2, 0], [2, 1], [1, 1], [1, 2], [0, 2]]


def build_cube(lower, upper, d, name=None):
    return Box([lower] * d, [upper] * d, name)


def build_ball(radius, d, x=0, name=None):
    return Ball([x] + [0] * (d - 1), radius, name)


def build_reference_nodes(domain):
    rule, rng = build_reference_rule(1)
    return rule.interior(domain, rng), rule.boundary(domain, rng)


def compute_part_measures(domain):
    charts = domain.boundary_charts()
    return {name: sum(charts[index].measure for index in indices) for name, indices in domain.parts().items()}


def assert_consistent_geometry(domain, rtol):
    """Check the volume, the boundary measure, the divergence theorem and the orientation of normals."""
    interior_nodes, boundary_nodes = build_reference_nodes(domain)
    size = 2 * domain.half_widths.max()
    assert interior_nodes.weights.sum() == pytest.approx(domain.volume, rel=rtol, abs=0)
    area = sum(chart.measure for chart in domain.boundary_charts())
    assert boundary_nodes.weights.sum() == pytest.approx(area, rel=rtol, abs=0)
    wave_vector = np.resize([1.3, -2.1, 0.7], domain.dimension) / size
    weighted_values = lambda nodes: nodes.weights * np.exp((nodes.points - domain.center) @ wave_vector)
    flux = weighted_values(boundary_nodes) @ boundary_nodes.normals @ wave_vector
    assert flux == pytest.approx(
        wave_vector @ wave_vector * weighted_values(interior_nodes).sum(), rel=rtol, abs=0
    )
    points, offsets = boundary_nodes.points[::50], 1e-10 * size * boundary_nodes.normals[::50]
    assert domain.inside(points - offsets).all()
    assert not domain.inside(points + offsets).any()


def generate_random_shapes(rng, d, snap_to_grid):
    """Yield test points, then shapes of a random scale and offset.

    With `snap_to_grid`, the shapes have coincident faces and tangencies.
    """
    size = 10 ** rng.uniform(-9, 6)
    offset = size * rng.uniform(-1000, 1000, d) * rng.integers(2)
    draw_uniform = lambda *arguments: (
        np.round(4 * rng.uniform(*arguments)) / 4 if snap_to_grid else rng.uniform(*arguments)
    )
    yield offset + size * rng.uniform(-1.5, 1.5, (2000, d))
    while True:
        center, shape_type = offset + size * draw_uniform(-0.5, 0.5, d), rng.integers({2: 3, 5: 1}.get(d, 2))
        if shape_type == 0:
            yield Box(center - size * draw_uniform(0.2, 0.8, d), center + size * draw_uniform(0.2, 0.8, d))
        elif shape_type == 1:
            yield Ball(center, size * draw_uniform(0.2, 0.9))
        else:
            star_vertices = np.array([[1, 0], [1, 1], [0, 1], [-1, 1], [-1, -1], [1, -1]]) * draw_uniform(
                0.2, 0.9, (6, 1)
            )
            yield fnm.Polygon(center + size * star_vertices)


@pytest.mark.parametrize(
    ("d", "seed"), [(d, seed) for d, count in {1: 6, 2: 40, 3: 10, 5: 2}.items() for seed in range(count)]
)
def test_random_operations(d, seed):
    rng = np.random.default_rng(seed)
    shapes = generate_random_shapes(rng, d, snap_to_grid=seed % 2)
    points, domain = next(shapes), next(shapes)
    expected = domain.inside(points)
    for operator_index, other in zip(rng.integers(3, size=3), shapes, strict=False):
        inside_other = other.inside(points)
        result = [expected & ~inside_other, expected | inside_other, expected & inside_other][operator_index]
        if result.any():
            domain, expected = [domain.__sub__, domain.__or__, domain.__and__][operator_index](other), result
    np.testing.assert_array_equal(domain.inside(points), expected)
    assert_consistent_geometry(domain, {1: 1e-10, 2: 1e-10, 3: 1e-8, 5: 2e-2}[d])


KNOWN_MEASURES = {
    "L-shape": (lambda: fnm.Polygon(L_SHAPE_VERTICES), 3, 8),
    "L-shape, clockwise and closed": (
        lambda: fnm.Polygon([*L_SHAPE_VERTICES, L_SHAPE_VERTICES[0]][::-1]),
        3,
        8,
    ),
    "L-shape by shared edges": (lambda: build_cube(0, 2, 2) - build_cube(1, 2, 2), 3, 8),
    "thin ring": (lambda: build_ball(1, 2) - build_ball(0.99, 2), 0.0199 * PI, 3.98 * PI),
    "tangent inside": (lambda: build_ball(2, 2) - build_ball(1, 2, x=1), 3 * PI, 6 * PI),
    "tangent outside": (lambda: build_ball(1, 2) | build_ball(1, 2, x=2), 2 * PI, 4 * PI),
    "inscribed disc": (lambda: build_cube(-1, 1, 2) - build_ball(1, 2), 4 - PI, 8 + 2 * PI),
    "cut at a tangency": (
        lambda: (build_cube(-1, 1, 2) | build_ball(1, 2, x=2)) & Box([0, -1], [1, 2]),
        2,
        6,
    ),
    "lens": (lambda: build_ball(1, 2) & build_ball(1, 2, x=1), 2 * PI / 3 - 3**0.5 / 2, 4 * PI / 3),
    "intersection with itself": (lambda: build_ball(1, 2) & build_ball(1, 2), PI, 2 * PI),
    "corner to corner": (lambda: build_cube(0, 1, 2) | build_cube(1, 2, 2), 2, 8),
    "long strip": (lambda: Box([0, 0], [100, 1]) - Ball([30, 0.5], 0.25), 100 - PI / 16, 202 + PI / 2),
    "layers, rounded": (lambda: Box([0, 0], [0.1 + 0.2, 1]) | Box([0.3, 0], [1, 1]), 1, 4),
    "layers in 3D": (lambda: Box([0, 0, 0], [0.7 - 0.4, 1, 1]) | Box([0.3, 0, 0], [1, 1, 1]), 1, 6),
    "half-plane": (lambda: build_ball(1, 2) & Box([0, -1e15], [1e15, 1e15]), PI / 2, PI + 2),
    "half-space": (lambda: build_ball(1, 3) - Box([0, -1e15, -1e15], [1e15] * 3), 2 * PI / 3, 3 * PI),
    "two intervals": (lambda: Interval(0, 3) - Interval(1, 2), 2, 4),
    "Fichera's corner": (lambda: build_cube(0, 2, 3) - build_cube(1, 2, 3), 7, 24),
    "shell": (lambda: build_ball(2, 3) - build_ball(1, 3), 28 * PI / 3, 20 * PI),
    "inscribed ball": (lambda: build_cube(-1, 1, 3) - build_ball(1, 3), 8 - 4 * PI / 3, 24 + 4 * PI),
    "octant": (lambda: build_cube(0, 2, 3) & build_ball(1, 3), PI / 6, 5 * PI / 4),
    "oblique lens": (lambda: build_ball(3, 3) & Ball([1, 2, 2], 3), 45 * PI / 4, 18 * PI),
    "ten dimensions": (lambda: build_cube(0, 2, 10) - build_cube(1, 2, 10), 1023, 20 * 512),
}


@pytest.mark.parametrize(("build_domain", "volume", "area"), KNOWN_MEASURES.values(), ids=KNOWN_MEASURES)
def test_known_measures(build_domain, volume, area):
    domain = build_domain()
    assert domain.volume == pytest.approx(volume, rel=1e-11)
    assert sum(chart.measure for chart in domain.boundary_charts()) == pytest.approx(area, rel=1e-10)


def test_masked_difference_in_4d():
    domain = build_cube(-1, 1, 4) - build_ball(1, 4, x=1, name="dent")
    assert domain.volume == pytest.approx(16 - PI**2 / 4, rel=5e-3)
    assert compute_part_measures(domain)["dent"] == pytest.approx(PI**2, rel=5e-3)
    assert_consistent_geometry(domain, 1e-2)


def test_long_operation_chain_does_not_recurse():
    line = Interval(0, 600)
    for k in range(600):
        line -= Interval(k + 0.25, k + 0.5)
    table = DomainTable()
    assert table.add(line) == 1200
    assert line.volume == 450
    assert line.inside(np.array([[0.1], [0.3], [599.3], [599.9]])).tolist() == [True, False, False, True]


def test_masked_difference_with_nested_and_disjoint_balls():
    domain = (
        build_cube(-2, 2, 4)
        - build_ball(0.5, 4, -1.2, "far")
        - build_ball(1, 4, 0.5, "dent")
        - build_ball(0.7, 4, 0.5, "gone")
    )
    domain -= Box([0.5, -3, -3, -3], [3] * 4)
    measures = compute_part_measures(domain)
    assert domain.volume == pytest.approx(160 - PI**2 / 32 - PI**2 / 4, rel=2e-3)
    assert [measures["far"], measures["dent"]] == pytest.approx([PI**2 / 4, PI**2], rel=2e-3)
    assert "gone" not in measures


def test_ball_volume_when_radius_power_overflows():
    assert build_ball(10, 400).volume == pytest.approx(PI**200 * (10**400 / math.factorial(200)), rel=1e-11)


class Diamond(Domain):
    lower, upper = -np.ones(2), np.ones(2)
    interior_charts = boundary_charts = list

    def inside(self, points):
        return abs(points).sum(axis=1) < 1


def test_custom_domain_supports_contains_but_not_plotting():
    assert jax.jit(Diamond().contains)(np.array([[0.4, 0.4], [0.6, 0.6]])).tolist() == [True, False]
    with pytest.raises(TypeError, match="`domain`"):
        fnm.plots.problem(Diamond())


def test_polygon_with_many_vertices_is_integrated_accurately():
    angles = np.linspace(0, 2 * PI, 1001)
    radii = 1 + 0.2 * np.sin(7 * angles)
    assert_consistent_geometry(
        fnm.Polygon(np.column_stack([radii * np.cos(angles), radii * np.sin(angles)])), 1e-8
    )


CUBES_MINUS_BALL = {d: build_cube(-1, 1, d) - Ball([1] * d, 0.9, "dent") for d in (1, 2, 3, 4)}


@pytest.mark.parametrize("d", CUBES_MINUS_BALL)
@pytest.mark.parametrize(
    "rule", [Gauss(3, 3), Sobol(512), MonteCarlo(512), AutomaticRule(2048), ClusteredSobolRule(500, 300)]
)
def test_rules_return_positive_weights_and_points_in_domain(rule, d):
    domain, rng = CUBES_MINUS_BALL[d], np.random.default_rng(0)
    interior_nodes, boundary_nodes = rule.interior(domain, rng), rule.boundary(domain, rng)
    assert interior_nodes.weights.sum() == pytest.approx(domain.volume, rel=0.1)
    assert min(interior_nodes.weights.min(), boundary_nodes.weights.min()) > 0
    assert domain.inside(interior_nodes.points).all()
    assert domain.inside(boundary_nodes.points - 1e-9 * boundary_nodes.normals).all()
    is_on_sphere = np.isin(boundary_nodes.charts, domain.parts()["dent"])
    np.testing.assert_allclose(np.linalg.norm(boundary_nodes.points[is_on_sphere] - 1, axis=1), 0.9)
    np.testing.assert_allclose(boundary_nodes.curvatures, -1 / 0.9 * is_on_sphere * (d > 1))


@pytest.mark.parametrize("domain", CUBES_MINUS_BALL.values(), ids=CUBES_MINUS_BALL)
def test_point_counts(domain):
    rng = np.random.default_rng(0)
    first, second = (len(AutomaticRule(4096).interior(domain, rng).points) for _ in range(2))
    assert first == second == pytest.approx(4096, rel=0.3)
    interior_nodes, boundary_nodes = (
        ClusteredSobolRule(999, 333).interior(domain, rng),
        ClusteredSobolRule(999, 333).boundary(domain, rng),
    )
    assert (len(interior_nodes.points), len(boundary_nodes.points)) == (999, 333)
    assert len(set(boundary_nodes.charts[:64])) == len(domain.boundary_charts())
    assert interior_nodes.weights[:256].sum() * 999 / 256 == pytest.approx(domain.volume, rel=0.15)


@pytest.mark.parametrize("d", [2, 3])
def test_subtracted_box_does_not_reuse_outer_face_names(d):
    outer_box, face_measure = build_cube(0, 4, d, "wall"), 4 ** (d - 1)
    measures = compute_part_measures(outer_box - build_cube(1, 2, d, "duct") - build_cube(3, 4, d))
    assert measures["x0-"] == measures["wall.x0-"] == face_measure
    assert measures["x0+"] == face_measure - 1
    assert measures["duct.x0-"] == measures["cut.x0-"] == 1
    assert measures["duct"] == 2 * d
    assert "cut.x0+" not in measures
    assert compute_part_measures(build_ball(5, d) - build_cube(0, 1, d))["x0-"] == pytest.approx(1)


@pytest.mark.parametrize("d", [2, 3])
def test_union_of_boxes_merges_face_names(d):
    measures = compute_part_measures(
        build_cube(0, 2, d, "a") | Box([1] + [0] * (d - 1), [4] + [2] * (d - 1), "b")
    )
    expected = {"x0-": 2, "x1-": 4, "a.x1-": 2, "b.x1-": 3}
    assert {name: measures[name] / 2 ** (d - 2) for name in expected} == expected
    assert "a.x0+" not in measures


def test_corners():
    domain = build_cube(-1, 1, 2) - build_cube(0, 1, 2)
    corners, parts = domain.find_corners(), domain.parts()
    (reentrant,) = np.flatnonzero(np.linalg.det(corners.normals) < 0)
    assert len(corners.points) == 6
    assert corners.points[reentrant].tolist() == [0, 0]
    assert corners.normals[reentrant].tolist() == [[0, 1], [1, 0]]
    assert corners.charts[reentrant].tolist() == parts["cut.x1-"] + parts["cut.x0-"]


def test_only_changes_of_direction_curvature_or_name_are_corners():
    count_corners = lambda domain: len(domain.find_corners().points)
    assert count_corners(build_ball(1, 2)) == count_corners(build_ball(2, 2) - build_ball(1, 2)) == 0
    assert (
        count_corners(build_cube(0, 1, 2))
        == count_corners(fnm.Polygon([[0, 0], [1, 0], [2, 0], [2, 1], [0, 1]]))
        == 4
    )
    assert count_corners(Box([0, -1], [2, 1]) | build_ball(1, 2)) == 4
    assert count_corners(build_cube(0, 1, 2, "a") | Box([1, 0], [2, 1], "b")) == 6
    assert (
        count_corners(build_ball(2, 2) - build_ball(1, 2, x=1)) == 2
    )  # one cusp on each side of the tangency


def test_cell_maps_are_accurate_near_corners():
    (chart,) = (build_ball(1, 2) & build_cube(0, 2, 2)).interior_charts()
    image = chart.map_cells(np.array([[1, 1], [1 - 1e-10, 1]]), np.zeros(2, int))
    np.testing.assert_allclose(image.points, [[1, 0], [1, PI / 2 * 1e-10]], rtol=1e-5, atol=0)


@pytest.mark.parametrize("d", [2, 3])
def test_inside_has_zero_tolerance(d):
    domain = build_cube(-1, 1, d) - build_ball(0.5, d)
    boundary_nodes = Sobol(64).boundary(domain, np.random.default_rng(0))
    assert domain.inside(boundary_nodes.points - 1e-13 * boundary_nodes.normals).all()
    assert not domain.inside(boundary_nodes.points + 1e-13 * boundary_nodes.normals).any()


@pytest.mark.parametrize("d", [1, 2, 3, 12])
def test_contains_is_closed_and_traceable(d):
    domain = build_cube(0, 2, d) - build_cube(1, 2, d)
    points, expected = np.outer([0, 0.5, 1, 1.5, 2, np.nan], np.ones(d)), [True] * 3 + [False] * 3
    assert domain.contains(points).tolist() == jax.jit(jax.vmap(domain.contains))(points).tolist() == expected
    assert jax.grad(lambda x: jnp.where(domain.contains(x), x[0], 0))(points[1])[0] == 1


INVALID_GEOMETRY = {
    r"`vertices`.*crosses.*\(0.5, 0.5\)": lambda: fnm.Polygon([[0, 0], [1, 1], [1, 0], [0, 1]]),
    "`vertices` enclose no area": lambda: fnm.Polygon([[0, 0], [1, 1], [3, 3]]),
    "`vertices` must have shape": lambda: fnm.Polygon([[0, 0], [1, 1]]),
    "`vertices` must be finite": lambda: fnm.Polygon([[0, 0], [1, 1], [np.nan, 0]]),
    "equal dimension, got 2 and 3": lambda: build_ball(1, 2) | build_ball(1, 3),
    "1,001 dimensions; the limit is 1,000": lambda: build_ball(1, 1001),
    "precision cannot resolve.*axis 0": lambda: build_ball(1, 2, x=1e17),
    "precision cannot resolve.*closer to it.$": lambda: Interval(1e15, 1e15 + 1),
    r'jax.config.update\("jax_enable_x64", True\)': lambda: Interval(1e5, 1e5 + 1).validate_resolution(
        1.2e-7
    ),
}


@pytest.mark.parametrize("message", INVALID_GEOMETRY)
def test_invalid_geometry_raises(message):
    with pytest.raises(ValueError, match=message):
        INVALID_GEOMETRY[message]()


def test_non_shape_operand_raises():
    with pytest.raises(TypeError, match="`-` needs two shapes"):
        build_ball(1, 2) - 1


TRACED_SHAPE_BUILDERS = {
    "ball center": ("Ball", lambda value: Ball(jnp.array([value, 0]), 0.25)),
    "ball radius": ("Ball", lambda value: Ball([0, 0], value)),
    "box corner": ("Box", lambda value: Box([0, 0], jnp.array([value, 1]))),
}
TRANSFORMATIONS = {
    "jit": lambda function: jax.jit(function)(0.5),
    "vmap": lambda function: jax.vmap(function)(jnp.array([0.5, 0.75])),
    "grad": lambda function: jax.grad(function)(0.5),
}


@pytest.mark.parametrize("apply_transformation", TRANSFORMATIONS.values(), ids=TRANSFORMATIONS)
@pytest.mark.parametrize(
    ("type_name", "build_shape"), TRACED_SHAPE_BUILDERS.values(), ids=TRACED_SHAPE_BUILDERS
)
@pytest.mark.parametrize(
    ("symbol", "combine"), [("-", operator.sub), ("|", operator.or_), ("&", operator.and_)]
)
def test_traced_operand_error_names_tracing(symbol, combine, type_name, build_shape, apply_transformation):
    square = build_cube(-1, 1, 2)
    expected = (
        rf"operand of `{re.escape(symbol)}` is a traced {type_name}.*`jax.jit`, `jax.vmap` or `jax.grad`"
    )
    with pytest.raises(TypeError, match=f"left {expected}"):
        apply_transformation(lambda value: combine(build_shape(value), square).volume)
    with pytest.raises(TypeError, match=f"right {expected}"):
        apply_transformation(lambda value: combine(square, build_shape(value)).volume)


def test_concrete_operands_combine_under_jit():
    compute_scaled_volume = jax.jit(lambda factor: factor * (build_cube(-1, 1, 2) - build_ball(1, 2)).volume)
    assert compute_scaled_volume(2.0) == pytest.approx(2 * (4 - PI))


@pytest.mark.parametrize("d", [1, 2, 3, 4])
def test_empty_results(d):
    for covering in build_cube(0, 1, d), build_ball(2, d):
        with pytest.raises(fnm.EmptyDomainError, match="difference is empty"):
            build_cube(0, 1, d) - covering
    for touching in Box([1] + [0] * (d - 1), [2] * d), build_ball(1, d, x=2):
        with pytest.raises(fnm.EmptyDomainError, match="intersection is empty"):
            build_cube(-1, 1, d) & touching
