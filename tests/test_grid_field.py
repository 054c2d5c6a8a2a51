"""`GridField`, its splines and the analysis of grids, without any solve."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.ndimage import map_coordinates
from scipy import interpolate

import fnm_jax as fnm
from fnm_jax import jets
from fnm_jax.dictionaries.splines import SplineElements, build_knots
from fnm_jax.discretization.grid.contrast import measure_contrast
from fnm_jax.inputs.moving_jumps import guard_moving_jumps
from fnm_jax.problems.features.problem_search import find_small_features
from fnm_jax.problems.grid_analysis import analyze_data
from fnm_jax.problems.smoothness import has_branches
from fnm_jax.solvers import grid
from fnm_jax.solvers.options import validate_options

BOX = fnm.Box([1, -2], [3, -1])
DISC = fnm.Ball([2, -1.5], 0.5)
VALUES = 1 + np.random.default_rng(0).random((6, 5))
POINTS = np.random.default_rng(1).uniform(BOX.lower, BOX.upper, (64, 2))
FIELD = fnm.GridField(VALUES, BOX)
ZERO = fnm.Dirichlet(0)


def interpolate_with_scipy(interpolation):
    if interpolation == "nearest":
        return VALUES[tuple(((POINTS - BOX.lower) / (BOX.upper - BOX.lower) * VALUES.shape).astype(int).T)]
    degree = {"linear": 1, "cubic": 3}[interpolation]
    nodes = map(np.linspace, BOX.lower, BOX.upper, VALUES.shape)
    return interpolate.RectBivariateSpline(*nodes, VALUES, kx=degree, ky=degree).ev(*POINTS.T)


@pytest.mark.parametrize("interpolation", ["nearest", "linear", "cubic"])
def test_values_match_scipy(interpolation):
    field = fnm.GridField(VALUES, BOX, interpolation)
    expected = interpolate_with_scipy(interpolation)
    np.testing.assert_allclose(field(POINTS), expected, 1e-12)
    np.testing.assert_allclose(field.sample_on_axes(list(POINTS.T)).diagonal(), expected, 1e-12)
    assert np.isnan(field(POINTS + np.array([[2, 0]]))).all()


def test_field_is_a_pytree_of_its_values():
    vectors = fnm.GridField(np.stack([VALUES, -VALUES], axis=-1), fnm.Box([1, -2], [3, -1]))
    assert jax.tree.structure(vectors) == jax.tree.structure(FIELD)
    gradient = jax.grad(lambda field: field(np.array([1.4, -1.75]))[1])(vectors)
    np.testing.assert_allclose(gradient.values, np.eye(60)[13].reshape(6, 5, 2), atol=1e-14)


@pytest.mark.parametrize(
    ("error", "message", "build"),
    [
        (TypeError, "`box` must be a Box", lambda: fnm.GridField(VALUES, DISC)),
        (
            TypeError,
            "`box` must be concrete",
            lambda: jax.jit(lambda b: fnm.GridField([1, 2], fnm.Interval(0, b)))(1.0),
        ),
        (ValueError, "`interpolation` must be one of", lambda: fnm.GridField(VALUES, BOX, "quintic")),
        (ValueError, "`values` must have one axis", lambda: fnm.GridField(VALUES[0], BOX)),
        (ValueError, "at least 4 entries", lambda: fnm.GridField(VALUES[:3], BOX, "cubic")),
        (ValueError, r"entry at \[0, 1\] is nan", lambda: fnm.GridField([[1, np.nan], [1, 1]], BOX)),
        (ValueError, "rows of one length", lambda: fnm.GridField([[1, 2], [1]], BOX)),
        (TypeError, "real numbers", lambda: fnm.GridField(1j * VALUES, BOX)),
        (
            ValueError,
            "`source`.*must contain the `domain`",
            lambda: fnm.Elliptic(fnm.Ball([2, -1.5], 0.501), FIELD),
        ),
        (ValueError, "`target` has 2 dimensions, not 1", lambda: fnm.Fit(fnm.Interval(1, 2), FIELD)),
        (
            ValueError,
            "must contain",
            lambda: fnm.Elliptic(fnm.Box([0, 0], [1, 1]), boundary=fnm.Dirichlet(FIELD)),
        ),
    ],
)
def test_invalid_arguments_are_rejected(error, message, build):
    with pytest.raises(error, match=message):
        build()


def test_spline_neurons_match_scipy():
    knots = [build_knots(np.array([1, 1.3, 2, 3]), 3, 0), build_knots(np.array([-2, -1.2, -1]), 3, 1)]
    elements = SplineElements.from_knots(knots, 3)
    coefficients = np.random.default_rng(0).standard_normal(elements.shape)
    weights = np.linspace(1, 2, len(coefficients))
    spline = interpolate.NdBSpline(tuple(knots), weights[:, None] * coefficients, 3)
    partials = [axes for order in range(3) for axes in jets.list_partials(2, order)]
    expected = [spline(POINTS, nu=(axes.count(0), axes.count(1))) for axes in partials]
    parameters = elements.build_parameters(coefficients)
    combine = jax.jit(lambda parameters, weights: elements.combine(parameters, weights, POINTS.T, 2))
    np.testing.assert_allclose(combine(parameters[::-1], weights[::-1]), expected, atol=1e-10)
    compute_gradients = jax.jit(lambda parameters: elements.partials(parameters, POINTS.T, 1))
    np.testing.assert_allclose(
        np.tensordot(weights, compute_gradients(parameters), 1), expected[1:3], atol=1e-10
    )


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: jnp.exp(FIELD(x)), {(0, 0): np.linspace(1, 3, 6), (1, 0): np.linspace(-2, -1, 5)}),
        (
            lambda x: fnm.GridField([1, 2], fnm.Interval(2, 4), "nearest")(-2 * x[1]),
            {(1, -1): [-1, -1.5, -2]},
        ),
        (lambda x: jnp.interp(x[0], np.array([1, 1.5, 3]), VALUES[0, :3]), {(0, 0): [1, 1.5, 3]}),
        (lambda x: jnp.interp(x[0], np.array([1, 2, 2.0]), VALUES[0, :3]), {(0, -1): [1, 2]}),
        (lambda x: map_coordinates(VALUES[0], [x[0] - 1], 1), {(0, 0): [1, 2, 3]}),
        (lambda x: jnp.where(x[0] < 1.25, 1.0, 2.0), {(0, -1): [1.25]}),
    ],
)
def test_planes_are_read_from_the_function(function, expected):
    analysis = analyze_data(function, BOX)
    assert not (analysis.has_other_jumps or analysis.has_other_grids or analysis.reads_point)
    assert [(planes.axis, planes.continuity) for planes in analysis.planes] == list(expected)
    for planes, positions in zip(analysis.planes, expected.values(), strict=True):
        np.testing.assert_allclose(planes.positions, positions)


@pytest.mark.parametrize(
    ("is_accepted", "domain", "arguments"),
    [
        (True, BOX, {"diffusion": FIELD}),
        (True, BOX, {"source": lambda x: jax.grad(FIELD)(x)[0]}),
        (True, BOX, {"source": FIELD, "boundary": fnm.Dirichlet(0, where=lambda x: x[0] < 1 + 1e-12)}),
        (True, BOX, {"diffusion": fnm.Piecewise([(fnm.Box([1, -2], [2, -1]), FIELD)], 3)}),
        (False, BOX, {"source": lambda x: x[0]}),
        (False, DISC, {"diffusion": FIELD}),
        (False, BOX, {"source": FIELD, "order": 4}),
        (False, BOX, {"source": FIELD, "diffusion": np.eye(2)}),
        (False, BOX, {"source": FIELD, "boundary": fnm.Dirichlet(0, where=lambda x: x[0] < 2)}),
        (False, BOX, {"source": [FIELD, fnm.PointLoad([2, -1.5], 1)]}),
        (False, BOX, {"diffusion": lambda x: jnp.where(FIELD(x) > 1.5, 1.0, 9.0)}),
        (False, BOX, {"diffusion": lambda x: FIELD(x.at[0].set(jnp.sqrt(x[0])))}),
    ],
)
def test_splines_are_chosen_only_where_they_are_sound(is_accepted, domain, arguments):
    assert grid.accepts(fnm.Elliptic(domain, **arguments), validate_options()) == is_accepted


def test_checkerboard_exponent_is_kelloggs():
    corners = np.kron([[100.0, 1], [1, 100]], np.ones((2, 2)))
    assert measure_contrast(corners, ()).exponent == pytest.approx(4 / np.pi * np.arctan(0.1))


@pytest.mark.parametrize(
    ("function", "is_continuous"),
    [
        (lambda x: jnp.interp(x[0], np.arange(5.0), VALUES[0]), True),
        (lambda x: map_coordinates(VALUES, x, 1), True),
        (lambda x: map_coordinates(VALUES, x, 0), False),
        (lambda x: map_coordinates(VALUES.astype(int), x, 1) * 1.0, False),
        (lambda x: jnp.interp(x[0], np.arange(5.0), VALUES[0], left=0.0), False),
        (fnm.GridField(VALUES, BOX, "cubic"), True),
        (fnm.GridField(VALUES, BOX, "nearest"), False),
    ],
)
def test_only_jumps_count_as_branches(function, is_continuous):
    assert has_branches(function, 2, allow_interpolation=True) != is_continuous
    evaluate_shifted = lambda shift: guard_moving_jumps("source", lambda x: function(x + shift), (2,))(
        POINTS[0]
    )
    if is_continuous:
        jax.eval_shape(jax.grad(evaluate_shifted), 0.0)
    else:
        with pytest.raises(ValueError, match="moves a jump"):
            jax.eval_shape(jax.grad(evaluate_shifted), 0.0)


@pytest.mark.parametrize(
    ("name", "size", "interpolation", "message"),
    [
        ("diffusion", 4, "nearest", "a jump or a kink"),
        ("diffusion", 4, "linear", "a jump or a kink"),
        ("diffusion", 64, "cubic", "so many cells"),
        ("source", 64, "linear", "so many cells"),
    ],
)
def test_traced_collocation_rejects_grids_that_it_could_miss(name, size, interpolation, message):
    build_problem = lambda values: fnm.Elliptic(
        DISC, boundary=ZERO, **{name: fnm.GridField(values, BOX, interpolation)}
    )
    with pytest.raises(ValueError, match=f"`{name}`.*{message}"):
        jax.eval_shape(lambda values: fnm.solve(build_problem(values)), np.ones((size, size)))


@pytest.mark.parametrize("interpolation", ["nearest", "linear"])
def test_one_pixel_on_a_smooth_image_is_a_feature(interpolation):
    image = np.sin(np.add.outer(np.linspace(0, 3, 200), np.linspace(0, 2, 200)))
    find_features = lambda: find_small_features(fnm.Elliptic(DISC, fnm.GridField(image, BOX, interpolation)))
    assert not find_features()
    image[100, 90] += 0.1
    (feature,) = find_features()
    assert feature.is_compact
    np.testing.assert_allclose(feature.center, [2.005, -1.5475], atol=1e-3)


def test_plot_shows_the_field():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    ax = fnm.Elliptic(BOX, 1, diffusion=fnm.GridField(VALUES, BOX, "nearest"), boundary=ZERO).plot()
    (image,) = ax.images
    np.testing.assert_array_equal(image.get_array()[40::80, 30::66], VALUES.T)
    assert (image.origin, image.colorbar.ax.get_ylabel()) == ("lower", "diffusion")
    pyplot.close(ax.figure)
