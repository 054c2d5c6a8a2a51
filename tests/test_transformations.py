"""Tests of `solve` under jit, vmap, grad and jvp. The widths are small, to limit compile time."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import fnm_jax as fnm
from tests.helpers import LINE, SQUARE, record_compilations, sample_test_points

pytestmark = pytest.mark.slow

PI = np.pi
ZERO_DIRICHLET = fnm.Dirichlet(0)
SMALL_OPTIONS = {"rtol": 1e-7, "neurons": 32}
POINTS = np.linspace(0.05, 0.95, 7)


def solve_rod(q, source=1, **options):
    return fnm.solve(
        fnm.Elliptic(LINE, source, reaction=q, boundary=ZERO_DIRICHLET), **SMALL_OPTIONS | options
    )


def compute_exact_rod(q, x):
    return (1 - jnp.cosh(q**0.5 * (x - 0.5)) / jnp.cosh(q**0.5 / 2)) / q


def assert_gradient(function, exact, parameters, rtol=1e-5):
    (value, gradient), (expected, expected_gradient) = (
        jax.value_and_grad(f)(jnp.array(parameters)) for f in (function, exact)
    )
    np.testing.assert_allclose(value, expected, rtol=rtol)
    np.testing.assert_allclose(gradient, expected_gradient, rtol=rtol)


def test_failed_member_is_flagged_and_does_not_affect_others():
    q = np.array([4.0, np.nan, 1e5, 0.5])
    u = jax.vmap(solve_rod)(q)
    assert u.result.tolist() == [0, fnm.Result.invalid_data, u.result[2], 0]
    assert u.result[2] in (fnm.Result.width_reached, fnm.Result.stagnated)
    values, expected = np.asarray(u(POINTS)), np.asarray(compute_exact_rod(q[:, None], POINTS))
    assert np.isnan(values[1:3]).all()
    np.testing.assert_allclose(values[[0, 3]], expected[[0, 3]], rtol=1e-7)
    unmasked = jax.vmap(lambda q: solve_rod(q, throw=False))(q)
    points = sample_test_points(LINE)
    error = np.sqrt(np.mean((unmasked[2](points) - compute_exact_rod(1e5, points[:, 0])) ** 2))
    assert error / compute_exact_rod(1e5, points).std() < 3 * unmasked.error_estimate[2]
    assert np.isnan(unmasked(0.5)[1])


def test_member_converts_to_a_solution(tmp_path):
    stacked = jax.vmap(solve_rod)(np.array([4.0, 1.0, 2.0, 3.0]))
    u = stacked[1].as_solution()
    stacked[1].save(tmp_path / "u.npz")
    assert (u.neurons, u.result) == (stacked.neurons[1], fnm.Result.successful)
    assert fnm.load(tmp_path / "u.npz").error(lambda x: compute_exact_rod(1.0, x[0])) < 1e-8
    assert np.count_nonzero(stacked.coefficients[1]) == u.neurons
    with pytest.raises(TypeError, match="one member"):
        stacked.as_solution()
    with pytest.raises(TypeError, match="`flux` needs the problem"):
        stacked[1].flux()


def test_stats_describe_each_member():
    u = jax.vmap(solve_rod)(np.array([4.0, 1.0, 2.0, 300.0]))
    assert u.stats["formulation"] == "least-squares collocation"
    assert u.stats["neurons"]["cosine"].tolist() == u.neurons.tolist()
    assert u.stats["steps"][3] == 2
    assert u[3].stats == {
        "formulation": u.stats["formulation"],
        "neurons": {"cosine": 32},
        "points": 128,
        "steps": 2,
    }


@pytest.mark.parametrize("dictionary", [fnm.Tanh(), fnm.Sigmoid()], ids=repr)
def test_sigmoidal_neurons_on_a_given_rule_meet_a_tight_tolerance(dictionary):
    options = {"neurons": 48, "dictionary": dictionary, "quadrature": fnm.Gauss(16, 8)}
    u = jax.jit(lambda q: solve_rod(q, **options))(30.0)
    assert u.result == fnm.Result.successful
    assert u.error(lambda x: compute_exact_rod(30.0, x[0])) < 1e-7


def test_new_numbers_and_lambdas_compile_nothing():
    def compute_output(k):
        return jax.vmap(lambda q: solve_rod(q, lambda x: k * jnp.cos(k * x[0]) + q)(0.5))(k * np.ones(4))

    first = compute_output(1.5)
    with record_compilations() as compiled:
        second = compute_output(2.5)
    assert not compiled
    expected = fnm.solve(
        fnm.Elliptic(LINE, lambda x: 2.5 * jnp.cos(2.5 * x[0]) + 2.5, reaction=2.5, boundary=ZERO_DIRICHLET)
    )
    np.testing.assert_allclose(second, expected(0.5), rtol=1e-4)
    assert abs(first[0] / second[0] - 1) > 0.01
    with record_compilations() as compiled:
        jax.jit(lambda x: x + 1)(1.0)
    assert compiled


def test_descent_through_the_solve_finds_the_reaction():
    slope, q = jax.jit(jax.grad(lambda q: (solve_rod(q)(0.5) - 0.0879864316) ** 2)), 1.0
    for _ in range(40):
        q -= 8e3 * slope(q)
    assert q == pytest.approx(4, rel=1e-5)


def test_tangent_selects_its_own_level():
    def compute_output(theta, frequency):
        source = lambda x: PI**2 * jnp.sin(PI * x[0]) + theta * jnp.sin(frequency * PI * x[0])
        u = solve_rod(0, source, rtol=1e-5)
        return u(POINTS), u.neurons

    tangent = lambda frequency: jax.jvp(
        lambda theta: compute_output(theta, frequency), (0.0,), (1.0,), has_aux=True
    )[1:]
    for frequency in 2, 9:
        actual, neurons = tangent(frequency)
        np.testing.assert_allclose(actual * (frequency * PI) ** 2, np.sin(frequency * PI * POINTS), atol=1e-5)
    assert neurons == 16  # too few for nine half periods
    assert np.isnan(tangent(60)[0]).all()


def test_gradients_in_all_data_and_the_size_of_an_interval():
    def compute_output(p):
        conditions = [fnm.Dirichlet(p[2], where=lambda x: x[0] < 1e-9), fnm.Robin(p[3], p[4], where="x0+")]
        u = fnm.solve(
            fnm.Elliptic(fnm.Interval(0, p[5]), p[0], diffusion=p[1], boundary=conditions), **SMALL_OPTIONS
        )
        return u(0.4) + u.derivative(0.3) + u.flux("x0-") + u.integrate(lambda x, u: u)

    def exact(p):
        f, k, left, h, g, length = p
        slope = (g + f * length + h * (f * length**2 / 2 / k - left)) / (k + h * length)
        u = lambda x: left + slope * x - f * x**2 / 2 / k
        return (
            u(0.4)
            + jax.grad(u)(0.3)
            - k * slope
            + length * (left + slope * length / 2 - f * length**2 / 6 / k)
        )

    assert_gradient(compute_output, exact, [2.0, 0.7, 1.0, 3.0, -1.0, 1.6])


def test_gradient_in_many_parameters_of_a_pure_neumann_problem():
    modes = np.arange(1, 13) % 3 + 1

    def compute_output(p):
        return fnm.solve(fnm.Elliptic(LINE, lambda x: p @ jnp.cos(modes * PI * x[0])), **SMALL_OPTIONS)(0.2)

    assert_gradient(compute_output, lambda p: p @ (np.cos(modes * PI * 0.2) / (modes * PI) ** 2), np.ones(12))


def test_gradients_in_materials_and_a_point_load():
    def compute_output(p):
        diffusion = fnm.Piecewise([(fnm.Interval(0, 0.4), p[0])], p[1])
        dirichlet = fnm.Dirichlet(0, where="x0-")
        problem = fnm.Elliptic(LINE, fnm.PointLoad([0.7], p[2]), diffusion=diffusion, boundary=dirichlet)
        return fnm.solve(problem, rtol=1e-4, neurons=40)(0.9)

    assert_gradient(compute_output, lambda p: p[2] * (0.4 / p[0] + 0.3 / p[1]), [1.38, 40.0, 2.0])


def test_gradient_of_a_nonlinear_problem():
    exact = lambda p, x: 4 * jnp.arctanh(jnp.exp(-(p[0] ** 0.5) * x) * jnp.tanh(p[1] / 4))

    def compute_output(p):
        density = lambda x, u, du: du @ du / 2 + p[0] * jnp.cosh(u)
        problem = fnm.Energy(LINE, density, boundary=fnm.Dirichlet(lambda x: exact(p, x[0])))
        return fnm.solve(problem, rtol=1e-6, neurons=32)(0.3)

    assert_gradient(compute_output, lambda p: exact(p, 0.3), [1.0, 2.0])


def test_pairs_and_sizes_of_a_disc_under_vmap_of_grad():
    def compute_center_value(p):
        problem = fnm.Elliptic(fnm.Ball([0, 0], p[2]), 1, diffusion=p[0], boundary=fnm.Robin(p[1]))
        return fnm.solve(problem, rtol=1e-6, neurons=128)([0, 0])

    p = np.random.default_rng(0).uniform(0.3, 3, (100, 3))
    exact = lambda p: p[2] ** 2 / 4 / p[0] + p[2] / 2 / p[1]
    actual, expected = (
        jax.vmap(jax.value_and_grad(function))(p) for function in (compute_center_value, exact)
    )
    np.testing.assert_allclose(actual[0], expected[0], rtol=1e-6)
    np.testing.assert_allclose(actual[1], expected[1], rtol=1e-5)


def test_a_plate_of_traced_sides():
    def compute_moment(sides):
        load = lambda x: jnp.sin(PI * x / sides).prod()
        plate = fnm.Plate(fnm.Box([0, 0], sides), load, rigidity=2, poisson=0.3, boundary=ZERO_DIRICHLET)
        return fnm.solve(plate, neurons=128).moments(sides / 2)[0, 0]

    sides = np.array([2.0, 0.7])
    frequency = PI / sides
    assert jax.jit(compute_moment)(sides) == pytest.approx(
        frequency**2 @ [1, 0.3] / (frequency @ frequency) ** 2, rel=1e-5
    )


def test_greedy_neurons_under_jit_beat_random_ones():
    target, options = (
        lambda k: lambda x: jnp.tanh(k * (x[0] - 0.3)),
        {"neurons": 32, "dictionary": fnm.ReLU(2)},
    )
    u = jax.jit(lambda k: fnm.solve(fnm.Fit(LINE, target(k)), **options))(40.0)
    x = np.linspace(0, 1, 2000)
    expected = np.tanh(40 * (x - 0.3))
    features = np.maximum(0, x[:, None] - np.append([-3, -2, -1], np.random.default_rng(0).random(29))) ** 2
    error, random = (np.std(v - expected) for v in (u(x), features @ np.linalg.lstsq(features, expected)[0]))
    assert error < random / 10
    assert error / 3 < u.error_estimate * expected.std() < 10 * error


def test_data_that_is_not_traced_gets_the_adaptive_solve():
    problem = fnm.Elliptic(LINE, lambda x: np.exp(x[0]), boundary=ZERO_DIRICHLET)
    u = fnm.solve(problem)
    np.testing.assert_allclose(jax.jit(lambda: fnm.solve(problem))()(POINTS), u(POINTS), atol=1e-12)
    assert jax.grad(lambda x: fnm.solve(problem)(x))(0.3) == pytest.approx(u.derivative(0.3))


def test_the_core_lowers_without_callbacks_or_rounded_products(float32):
    def compute_loss(k):
        problem = fnm.Elliptic(SQUARE, 1, diffusion=lambda x: jnp.exp(k * x[0]), boundary=ZERO_DIRICHLET)
        return fnm.solve(problem, neurons=128)([0.5, 0.5])

    function = jax.jit(
        lambda k: (solve_rod(k[0], dictionary=fnm.ReLU(3))(0.5), jax.vmap(jax.grad(compute_loss))(k))
    )
    text = jax.export.export(function, platforms=["cuda", "tpu"])(np.ones(3, np.float32)).mlir_module()
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert len(products) > 20
    assert all("precision = [HIGHEST, HIGHEST]" in product for product in products)
    assert not re.search(r"custom_call @\w*callback|stablehlo\.(send|recv)|bf16|f16", text)


@pytest.mark.parametrize(
    ("build_problem", "options", "message"),
    [
        (lambda k: fnm.Elliptic(LINE, 1, diffusion=lambda x: jnp.where(x[0] < 0.5, k, 1)), {}, "Piecewise"),
        (lambda k: fnm.Energy(LINE, lambda x, u, du: jnp.where(x[0] < 0.5, k, 1) * du @ du), {}, "`density`"),
        (
            lambda k: fnm.Elliptic(LINE, lambda x: k * np.sin(x[0]), boundary=ZERO_DIRICHLET),
            {},
            "`source`.*jax.numpy",
        ),
        (
            lambda k: fnm.Elliptic(LINE, lambda x: k * x[3], boundary=ZERO_DIRICHLET),
            {},
            "`source` does not take",
        ),
        (
            lambda k: fnm.Elliptic(LINE, k * jnp.ones(3), boundary=ZERO_DIRICHLET),
            {},
            "`source` must give a number",
        ),
        (lambda k: fnm.Elliptic(fnm.Interval(0, k) - fnm.Interval(0, 1)), {}, "two shapes"),
        (
            lambda k: fnm.Elliptic(LINE, k, boundary=ZERO_DIRICHLET),
            {"dictionary": fnm.ReLU(1)},
            "`dictionary`",
        ),
        (
            lambda k: fnm.Elliptic(LINE, k, boundary=ZERO_DIRICHLET),
            {"method": fnm.RelaxedGreedy()},
            "`method`",
        ),
        (lambda k: fnm.Elliptic(LINE, k, boundary=ZERO_DIRICHLET), {"time_limit": 1}, "`time_limit`"),
        (lambda k: fnm.Elliptic(LINE, k, boundary=ZERO_DIRICHLET), {"norm": "energy"}, "`norm`"),
    ],
)
def test_error_names_the_untraceable_argument(build_problem, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(lambda k: fnm.solve(build_problem(k), **options), 2.0)


def test_jitted_gradient_stages_the_levels_once():
    program = jax.make_jaxpr(jax.grad(lambda q: solve_rod(q)(0.5)))(1.0)
    assert str(program).count("name=solve_levels") == 1


def test_second_derivatives_are_refused():
    with pytest.raises(TypeError, match="first derivatives only"):
        jax.eval_shape(jax.hessian(lambda q: solve_rod(q)(0.5)), 1.0)


def test_unresolved_step_in_the_diffusion_is_flagged():
    def compute_output(width):
        steep = lambda x: 2 + jnp.tanh((x[0] - 0.4321) / width)
        return fnm.solve(fnm.Elliptic(LINE, 1, diffusion=steep, boundary=ZERO_DIRICHLET), neurons=16).result

    assert jax.vmap(compute_output)(np.array([1e-9, 1.0])).tolist() == [fnm.Result.invalid_data, 0]


def test_float32_under_vmap(float32):
    q = np.array([1.0, 30.0])
    u = jax.vmap(lambda q: solve_rod(q, rtol=1e-4))(q)
    assert u(POINTS).dtype == np.float32
    np.testing.assert_allclose(u(POINTS), compute_exact_rod(q[:, None], POINTS), rtol=1e-4)


def test_free_corners_trace_with_the_rigidity_and_the_ratio():
    def compute_tip_deflection(p):
        plate = fnm.Plate(SQUARE, p[0], rigidity=p[1], poisson=p[2], boundary=fnm.Clamped(where="x0-"))
        return fnm.solve(plate, neurons=300)([1, 1])

    assert jax.eval_shape(compute_tip_deflection, np.ones(3)).shape == ()


def test_the_probes_of_a_radius_do_not_cancel():
    def compute_center_value(radius):
        fin = fnm.Elliptic(fnm.Ball([0, 0], radius), reaction=4, boundary=fnm.Dirichlet(1))
        return fnm.solve(fin, rtol=1e-6, neurons=128)([0, 0])

    expected = -2 * scipy.special.i1(2.6) / scipy.special.i0(2.6) ** 2
    assert jax.grad(compute_center_value)(1.3) == pytest.approx(expected, rel=1e-6)
