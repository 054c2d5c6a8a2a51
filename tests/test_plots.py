"""Plots are rendered, and their pixels and artists are compared with closed forms."""

import subprocess
import sys

import jax.numpy as jnp
import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.colors import to_rgb

import fnm_jax as fnm
from fnm_jax import Ball, Box, Interval, plots
from fnm_jax.dictionaries.boundary_layers import BoundaryLayerElements
from fnm_jax.dictionaries.elements import CustomElements
from fnm_jax.dictionaries.fundamental_solutions import FundamentalSolutions
from fnm_jax.dictionaries.line_sources import LineSourcePotentials
from fnm_jax.dictionaries.manifolds import build_fixed_manifold
from fnm_jax.dictionaries.union import build_union
from fnm_jax.quadrature.rule import Nodes
from tests.display_cases import (
    BRACKET,
    MARKUP_NAME,
    build_fundamental_solution,
    build_plane_wave,
    build_solution,
    evaluate_gaussian,
    solve_layered_wall,
)
from tests.test_meshes import build_two_material_mesh

pytestmark = pytest.mark.slow

matplotlib.use("Agg")
CUBE = Box([0] * 3, [1] * 3)
WHITE = (1, 1, 1)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def read_pixels(ax, positions):
    """Render the figure, and return the RGB values at `positions`, which are in data coordinates."""
    ax.figure.canvas.draw()
    image = np.asarray(ax.figure.canvas.buffer_rgba())[::-1, :, :3] / 255
    x, y = ax.transData.transform(np.array(positions, float)).astype(int).T
    return image[y, x]


def assert_plotted_values(ax, positions, expected):
    """Look up the color of each position on the colorbar, and compare to within one contour interval."""
    colorbar = ax.collections[0].colorbar
    is_vertical = colorbar.orientation == "vertical"
    limits = colorbar.ax.get_ylim() if is_vertical else colorbar.ax.get_xlim()
    levels = np.linspace(*limits, 202)[2:-2]
    centerline = np.column_stack([np.full_like(levels, 0.5), levels])
    level_colors = read_pixels(colorbar.ax, centerline if is_vertical else centerline[:, ::-1])
    actual = levels[abs(read_pixels(ax, positions)[:, None] - level_colors).sum(axis=2).argmin(axis=1)]
    np.testing.assert_allclose(actual, expected, rtol=0, atol=np.ptp(levels) / 14)


def get_legend_handles(ax):
    legend = ax.get_legend()
    return {
        text.get_text(): handle
        for text, handle in zip(legend.get_texts(), legend.legend_handles, strict=True)
    }


def test_matplotlib_loads_only_when_used():
    script = (
        "import sys, fnm_jax as fnm, fnm_jax.plots, fnm_jax.display.export\n"
        "repr(fnm.Elliptic(fnm.Interval(0, 1)))\n"
        "assert not {'matplotlib', 'meshio'} & set(sys.modules)\n"
        "sys.modules['matplotlib'] = None\n"
        "fnm.plots.problem(fnm.Interval(0, 1))"
    )
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    last_line = process.stderr.splitlines()[-1]
    assert last_line.startswith("ImportError")
    assert "`plots` extra" in last_line


@pytest.mark.parametrize(("size", "shift", "offset"), [(1, 0, 0), (3e-9, 0, 300), (1, 300, 0)])
def test_colors_match_values_and_holes_are_unfilled(size, shift, offset):
    transform_points = lambda positions: shift + size * np.array(positions)
    l_shape = fnm.Polygon(transform_points([[0, 0], [2, 0], [2, 1], [1, 1], [1, 2], [0, 2]]))
    domain = l_shape - Ball(transform_points([1.5, 0.5]), size / 4)
    ax = build_plane_wave(domain, np.array([1, -2]) / size, shift / size, offset).plot(resolution=30)
    inside = np.array([[0.1, 0.1], [0.5, 1.8], [1.9, 0.9], [1.22, 0.5], [0.97, 1.2]])
    assert_plotted_values(ax, transform_points(inside), offset + np.cos(inside @ [1, -2]))
    outside = [[1.5, 0.5], [1.28, 0.5], [1.03, 1.03], [1.8, 1.8]]
    assert (read_pixels(ax, transform_points(outside)) == WHITE).all()
    assert (ax.get_xlabel(), ax.get_ylabel(), ax.figure.axes[1].get_ylabel()) == ("x₀", "x₁", "u")
    assert np.diff(ax.transData.transform(transform_points([[0, 0], [1, 1]])), axis=0).std() < 1e-3
    assert all(
        ax.figure.bbox_inches.padded(0.01).contains(*corner) for corner in ax.figure.get_tightbbox().corners()
    )


def test_float32_with_an_offset(float32):
    ax = build_plane_wave(BRACKET, [1, -2], offset=300, amplitude=0.01).plot(resolution=30)
    assert_plotted_values(ax, [[0.1, 0.1], [0.5, 1.8]], 300 + 0.01 * np.cos([-0.1, -3.1]))


@pytest.mark.parametrize("constant", [0, 300])
def test_a_constant_has_one_color(constant):
    ax = build_plane_wave(BRACKET, [1, -2], offset=constant, amplitude=constant * 1e-15).plot(resolution=10)
    assert_plotted_values(ax, [[0.1, 0.1]], constant)
    assert not np.ptp(read_pixels(ax, [[0.1, 0.1], [0.5, 1.8], [1.9, 0.9]]), axis=0).any()


def test_a_singular_peak_is_clipped_from_the_color_range():
    ax = build_fundamental_solution(Ball([0, 0, 0], 1)).plot(resolution=60)
    colorbar = ax.collections[0].colorbar
    assert colorbar.extend == "max"
    assert max(colorbar.get_ticks()) <= colorbar.ax.get_ylim()[1] < 2
    assert_plotted_values(ax, [[0.1, 0], [0, 0.7]], 1 / (4 * np.pi * np.array([0.1, 0.7])))


def test_derived_fields_and_errors():
    u = build_plane_wave(fnm.Plate(BRACKET, rigidity=2, poisson=0.25, boundary=fnm.Clamped()), [1, -2])
    positions = np.array([[0.1, 0.1], [0.5, 1.8], [1.9, 0.2]])
    cosines, sines = np.cos(positions @ [1, -2]), np.sin(positions @ [1, -2])
    assert_plotted_values(u.plot(field="gradient", resolution=30), positions, 5**0.5 * abs(sines))
    assert_plotted_values(u.plot(field="Myy", resolution=30), positions, 8.5 * cosines)
    ax = u.plot(field=lambda x, u, du: x[0] + du[1], label=MARKUP_NAME, resolution=30, limits=(-4, 5))
    assert_plotted_values(ax, positions, positions[:, 0] + 2 * sines)
    assert (ax.figure.axes[1].get_ylabel(), ax.figure.axes[1].get_ylim()) == (MARKUP_NAME, (-4, 5))
    ax = plots.error(u, lambda x: jnp.cos(x[0] - 2 * x[1]) - 1e-7 * x[1], resolution=10)
    assert_plotted_values(ax, positions, 1e-7 * positions[:, 1])
    assert sum(ax.figure.axes[1].get_ylim()) == 0


def test_discontinuities_at_material_interfaces_are_sharp():
    ax = solve_layered_wall().plot(field="gradient", resolution=8)
    assert_plotted_values(ax, [[0.29, 0.5], [0.31, 0.5]], [1, 0.25])
    x, slopes = solve_layered_wall().plot(field="gradient", axes=0, resolution=8).lines[0].get_data()
    np.testing.assert_allclose(slopes[abs(x - 0.3) < 1e-9], [1, 0.25], rtol=0.02)


def test_curves_break_at_gaps():
    given_ax = plt.subplots()[1]
    assert build_plane_wave(Interval(0, 1) | Interval(2, 3), [3]).plot(given_ax) is given_ax
    x, y = given_ax.lines[0].get_data()
    np.testing.assert_allclose(y, np.cos(3 * x), atol=1e-8)
    np.testing.assert_allclose(x[np.flatnonzero(np.isnan(x)) + [-1, 1]], [1, 2])
    x = build_plane_wave(BRACKET, [1, -2]).plot(axes=0, at=[0, 0.7]).lines[0].get_xdata()
    np.testing.assert_allclose(x[np.flatnonzero(np.isnan(x)) + [-1, 1]], [1.35, 1.65])


def test_slices():
    u = build_plane_wave(CUBE - Ball([0.5] * 3, 0.3), [1, -2, 3])
    ax = u.plot(axes=(2, 0), at=[0, 0.32, 0], resolution=30)
    assert (ax.get_xlabel(), ax.get_ylabel(), ax.get_title()) == ("x₂", "x₀", "x₁ = 0.32")
    assert_plotted_values(ax, [[0.1, 0.8], [0.76, 0.5]], np.cos([0.46, 2.14]))
    assert (read_pixels(ax, [[0.72, 0.5]]) == WHITE).all()
    assert u.plot(resolution=4).get_title() == "x₂ = 0.5"


def test_the_default_slice_intersects_the_domain_where_u_varies():
    cosines = build_plane_wave(CUBE, [0, 0, 0]).network.elements
    odd_solution = build_solution(CUBE, cosines, [[2, 0, 2, 0], [2, 0, -2, 0]], [1, -1])
    assert odd_solution.plot(resolution=10).collections[0].zmax > 1
    disjoint_ax = plots.problem(Ball([0, 0, 0], 1) | Ball([0, 0, 5], 1))
    assert abs(float(disjoint_ax.get_title().split("=")[1]) - 2.5) > 1.5


def test_samples_give_a_scatter_plot():
    points = np.random.default_rng(0).normal(size=(50, 3))
    (markers,) = build_plane_wave(fnm.Samples(points), [1, -2, 3]).plot(axes=(0, 2)).collections
    order = markers.get_offsets()[:, 0].argsort().argsort()
    points = points[points[:, 0].argsort()[order]]
    np.testing.assert_array_equal(markers.get_offsets(), points[:, [0, 2]])
    np.testing.assert_allclose(markers.get_array(), np.cos(points @ [1, -2, 3]), atol=1e-5)


def test_history():
    u = solve_layered_wall()
    ax = plots.history(u, label=MARKUP_NAME)
    ax.figure.canvas.draw()
    np.testing.assert_array_equal(ax.lines[0].get_data(), [u.history.neurons, u.history.error_estimate])
    assert ax.get_yscale() == "log"
    assert [text.strip("\N{ZERO WIDTH SPACE}") for text in get_legend_handles(ax)] == [MARKUP_NAME]
    cosines = build_plane_wave(CUBE, [0] * 3).network.elements
    exact_ax = plots.history(build_solution(CUBE, cosines, np.zeros((0, 4)), [], error_estimate=0.0))
    exact_ax.figure.canvas.draw()
    assert exact_ax.get_yscale() == "linear"


def test_hyperplanes_are_in_physical_coordinates():
    ax = plots.neurons(build_plane_wave(Box([300, 0, 0], [304, 2, 1]), [1, -2, 3], -303), at=[0, 0, 1])
    ((start, end),) = ax.collections[0].get_segments()
    np.testing.assert_allclose(np.array([start, end]) @ [1, -2], 300)
    assert list(get_legend_handles(ax)) == ["cosines: 1 of 2"]
    ax = plots.neurons(build_plane_wave(Interval(5, 9), [2], -12, amplitude=3))
    np.testing.assert_allclose(ax.lines[0].get_xydata(), [[6, 3]])


def test_hyperplanes_are_clipped_to_their_subdomain():
    ax = plots.neurons(solve_layered_wall())
    clip_paths = [
        lines.get_clip_path().get_fully_transformed_path().vertices[1::4] for lines in ax.collections
    ]
    clip_intervals = sorted(
        tuple(np.percentile(ax.transData.inverted().transform(vertices)[:, 0], [0, 100]))
        for vertices in clip_paths
    )
    np.testing.assert_allclose(clip_intervals, [[0, 0.3], [0.3, 1]], atol=1e-9)


def test_each_neuron_family_is_drawn_at_its_center():
    box = Box([10, 0, 0], [14, 2, 2])
    ones = np.ones(1)
    gaussians = fnm.Radial().build_elements(box, 0, bounded=False)
    point_sources = FundamentalSolutions.from_domain(box, anisotropic=False)
    layers = BoundaryLayerElements.from_domain(box)
    line_sources = LineSourcePotentials.from_domain(box)
    custom = CustomElements(build_fixed_manifold(2), evaluate_gaussian)
    union = build_union([gaussians, point_sources, layers, line_sources, custom], box)
    family_parameters = [
        np.array([[1 / np.sqrt(np.mean(box.scale**2)), 0, 0, 0]]),
        point_sources.build_parameters(np.array([[14.5, 2.2, 0]]), ones, ones, None),
        layers.build_parameters(
            Nodes(np.array([[10, 0.5, 1]]), ones, -np.eye(3)[:1], ones, ones), ones, ones
        ),
        line_sources.build_parameters(np.array([[[11, -0.1, 0], [12, -0.1, 0]]]), ones),
        np.ones((1, 2)),
    ]
    parameters = np.vstack(list(map(union.embed_parameters, range(5), family_parameters)))
    ax = plots.neurons(build_solution(box, union, parameters, np.ones(5)))
    positions = np.vstack([line.get_xydata() for line in ax.lines[1:]])
    np.testing.assert_allclose(positions, [[13, 1], [14.5, 2.2], [10, 0.5], [11.5, -0.1]])
    assert list(get_legend_handles(ax)) == [
        "Gaussians: 1",
        "fundamental solutions: 1",
        "boundary layers: 1",
        "line sources: 1",
        "custom elements: 0 of 1",
    ]
    custom_ax = plots.neurons(build_solution(box, union.families[-1], [[11, 3]], [2]))
    np.testing.assert_array_equal(custom_ax.collections[0].get_offsets(), [[11, 3]])


def assert_legend_colors(ax, expected):
    """Check that each (label, position) pair in `expected` has the color of that legend entry."""
    handles = get_legend_handles(ax)
    actual_colors = read_pixels(ax, [position for _, position in expected])
    for (text, _), actual in zip(expected, actual_colors, strict=True):
        handle = handles[text]
        color = handle.get_color() if hasattr(handle, "get_color") else handle.get_facecolor()
        np.testing.assert_allclose(actual, to_rgb(color), atol=0.02, err_msg=text)


def test_a_problem_shows_conditions_materials_loads_and_names():
    domain = Box([0, 0], [2, 1]) - Ball([1.5, 0.5], 0.25, name=MARKUP_NAME)
    on_circle = lambda x: (abs(jnp.hypot(x[0] - 1.5, x[1] - 0.5) - 0.25) < 1e-12) & (x[1] > 0.5)
    problem = fnm.Elliptic(
        domain,
        fnm.PointLoad([0.9, 0.3], 7),
        diffusion=fnm.Piecewise([(Box([-1e9, -1e9], [0.6, 1e9]), 50)], 1),
        boundary=[
            fnm.Dirichlet(20, where="x0-"),
            fnm.Robin(3, where=on_circle),
            fnm.Neumann(where=lambda x: x[0] > 9),
        ],
    )
    ax = problem.plot()
    conditions = [("Dirichlet(20)", [0, 0.2]), ("Robin(3)", [1.5, 0.75])]
    assert_legend_colors(ax, [*conditions, ("diffusion = 50", [0.58, 0.3]), ("diffusion = 1", [0.62, 0.3])])
    assert {"natural", "point load", "Neumann(0): not seen"} < set(get_legend_handles(ax))
    assert (read_pixels(ax, [[1.5, 0.5], [0.9, 0.3]]) == [WHITE, (0, 0, 0)]).all()
    assert {text.get_text() for text in ax.texts} == {
        f'"{MARKUP_NAME}"',
        '"x0-"',
        '"x0+"',
        '"x1-"',
        '"x1+"',
        "7",
    }


def test_conditions_on_a_slice_in_1d_and_on_samples():
    conditions = [fnm.Dirichlet(1, where="cavity"), fnm.Neumann(2, where="x2+"), fnm.Robin(3, where="x1-")]
    ax = plots.problem(fnm.Elliptic(CUBE - Ball([0.5] * 3, 0.3, "cavity"), boundary=conditions), axes=(2, 0))
    assert_legend_colors(ax, [("Dirichlet(1)", [0.8, 0.5]), ("Neumann(2)", [1, 0.2])])
    assert "Robin(3): not in this slice" in get_legend_handles(ax)
    ax = plots.problem(fnm.Elliptic(Box([0, 0], [1, 1]), boundary=[fnm.Dirichlet(), fnm.Periodic(0)]))
    assert_legend_colors(ax, [("Periodic(0)", [1, 0.2]), ("Dirichlet(0)", [0.2, 1])])
    conditions = [fnm.Dirichlet(where="x0+"), fnm.Neumann(1, derivative=1, where="x0+")]
    ax = plots.problem(fnm.Elliptic(Interval(0, 2), order=4, boundary=conditions))
    assert_legend_colors(ax, [("Dirichlet(0) + Neumann(1, derivative=1)", [2, 0]), ("natural", [0, 0])])
    samples = fnm.Samples(np.linspace(0, 1, 10))
    samples_ax = plots.problem(fnm.Elliptic(samples, boundary=fnm.Dirichlet(where=lambda x: x[0] > 0.8)))
    np.testing.assert_allclose(np.sort(samples_ax.collections[0].get_offsets()[:, 0]), [8 / 9, 1])


def test_materials_with_equal_descriptions_have_distinct_legend_entries():
    layers = fnm.Piecewise([(Box([0, 0, 0], [0.5, 1, 1]), np.eye(3))], 2 * np.eye(3))
    texts = [f"diffusion = array of shape (3, 3) (region {index})" for index in (0, 1)]
    ax = plots.problem(fnm.Elliptic(CUBE, diffusion=layers))
    assert_legend_colors(ax, [(texts[0], [0.3, 0.3]), (texts[1], [0.7, 0.3])])


@pytest.mark.parametrize("d", [2, 3])
def test_a_mesh_without_a_problem_shows_its_regions_and_parts(d):
    groups = [
        ('"steel"', [0.3, 0.4]),
        ('"wood"', [0.7, 0.4]),
        ('"exterior", "hot"', [0, 0.3]),
        ('"exterior"', [1, 0.3]),
    ]
    assert_legend_colors(plots.problem(build_two_material_mesh(d)), groups)


@pytest.mark.parametrize(
    ("name", "draw"),
    [
        ("ax", lambda u: u.plot("left")),
        ("u", lambda u: plots.solution(u.problem)),
        ("u", lambda u: plots.history(None)),
        ("problem", lambda u: plots.problem(u)),
        ("axes", lambda u: u.plot(axes=(0, 0))),
        ("axes", lambda u: u.plot(axes=(0, 3))),
        ("axes", lambda u: u.plot(axes=(0, 1, 2))),
        ("at", lambda u: u.plot(at=[0.5])),
        ("at", lambda u: u.plot(at=[0, 0, 2])),
        ("at", lambda u: plots.problem(u.problem, at=[0, 0, 2])),
        ("field", lambda u: u.plot(field="Mxx")),
        ("field", lambda u: u.plot(field="heat")),
        ("field", lambda u: u.plot(field=lambda x: x[0])),
        ("resolution", lambda u: u.plot(resolution=10**6)),
        ("limits", lambda u: u.plot(limits=(1, 0))),
        ("cmap", lambda u: u.plot(cmap="plaid")),
        ("exact", lambda u: plots.error(u, "zero", resolution=4)),
        ("where", lambda u: plots.problem(fnm.Elliptic(CUBE, boundary=fnm.Dirichlet(where="top")))),
    ],
)
def test_invalid_arguments_are_named_and_create_no_figure(name, draw):
    with pytest.raises((TypeError, ValueError), match=f"`{name}`"):
        draw(build_plane_wave(CUBE, [1, -2, 3]))
    assert not plt.get_fignums()
