"""Elasticity, general equations and complex data, against closed forms."""

from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import meshio
import numpy as np
import pytest
from scipy import special

import fnm_jax as fnm
from benchmarks.system_cases import CASES, measure_relative_error
from fnm_jax.dictionaries.components import PapkovichNeuberElements
from fnm_jax.dictionaries.helmholtz_sources import evaluate_bessel_y0
from fnm_jax.dictionaries.line_sources import LineSourcePotentials
from fnm_jax.storage import archive

pytestmark = pytest.mark.slow

FROZEN_DIRECTORY = Path(__file__).parent / "format_2"
LINE = fnm.Interval(0, 1)


def assert_true_estimate(u, exact, rtol, free_components=()):
    error = measure_relative_error(u, exact, free_components)
    assert error <= rtol
    assert error / 2 <= u.error_estimate <= max(5 * error, 1e-11)


@pytest.fixture(scope="module")
def kirsch():
    case = CASES["V1"]()
    return case, fnm.solve(case.problem, rtol=case.rtol)


@pytest.fixture(scope="module")
def wave():
    ends = [fnm.Dirichlet(1, where="x0-"), fnm.Robin(-10j, where="x0+")]
    return fnm.solve(fnm.Elliptic(LINE, reaction=-100, boundary=ends), rtol=1e-8)


def test_kirsch_plate_has_the_stress_concentration_3(kirsch):
    case, u = kirsch
    assert_true_estimate(u, case.exact, case.rtol)
    np.testing.assert_allclose(u.stress([[0, 1]]), [[[3, 0], [0, 0]]], atol=3e-5)
    assert u.derivative(np.full((4, 3, 2), 2.0)).shape == (4, 3, 2, 2)


def test_unsupported_incompressible_annulus_is_orthogonal_to_rigid_motions():
    case = CASES["V3 annulus"]()
    assert_true_estimate(fnm.solve(case.problem, rtol=1e-5), case.exact, 1e-5)


def test_displacement_is_plotted_exported_and_saved(kirsch, tmp_path):
    case, u = kirsch
    ax = u.plot(field="von_mises", deformation=100.0, resolution=8)
    assert ax.dataLim.x1 == pytest.approx(5 + 100 * float(case.exact(np.array([[5.0, 0]]))[0, 0]), rel=1e-3)
    plt.close(ax.figure)
    with pytest.raises(ValueError, match="`field`"):
        u.plot(field=2)
    u.export(tmp_path / "u.vtu", resolution=8)
    mesh = meshio.read(tmp_path / "u.vtu")
    np.testing.assert_allclose(mesh.point_data["u"][:, :2], case.exact(mesh.points[:, :2]), atol=1e-8)
    assert mesh.point_data["Sxx"].max() == pytest.approx(3, rel=1e-4)
    u.save(tmp_path / "u.npz")
    np.testing.assert_allclose(fnm.load(tmp_path / "u.npz").stress([[0, 1]]), u.stress([[0, 1]]), atol=1e-9)
    with pytest.raises(ValueError, match="`start` is a vector"):
        fnm.solve(fnm.Equation(u.domain, lambda x, u, du, d2u: u - 1), start=u)


@pytest.mark.parametrize(("viscosity", "size", "speed"), [(1e21, 1e6, 1e-9), (1e-3, 1e-5, 1e-3)])
def test_stokes_flow_is_equally_accurate_in_any_units(viscosity, size, speed):
    units = np.array([speed, speed, viscosity * speed / size])

    def evaluate_flow(point):
        x, y = point / size
        return units * jnp.array([20 * x * y**3, 5 * (x**4 - y**4), 60 * x**2 * y - 20 * y**3 - 5])

    def residual(x, u, du, d2u):
        return jnp.append(du[2] - viscosity * jnp.trace(d2u[:2], axis1=1, axis2=2), 1e7 * jnp.trace(du[:2]))

    walls = fnm.Dirichlet(lambda x: evaluate_flow(x)[:2], component=[0, 1])
    u = fnm.solve(fnm.Equation(fnm.Box([0, 0], [size, size]), residual, components=3, boundary=walls))
    assert_true_estimate(u, jax.vmap(evaluate_flow), 1e-4)
    point = size * np.array([0.3, 0.8])
    np.testing.assert_allclose(u(point) / units, evaluate_flow(point) / units, atol=1e-3)


def test_conductivity_that_is_undefined_at_zero_with_a_nonlinear_condition():
    # With the conductivity 1/u, the flux u′/u is constant.
    residual = lambda x, u, du, d2u: d2u[0, 0] / u - (du[0] / u) ** 2
    outflow = fnm.BoundaryEquation(lambda x, normal, u, du: du @ normal / u - 0.5, where="x0+")
    u = fnm.solve(
        fnm.Equation(LINE, residual, boundary=[fnm.Dirichlet(300, where="x0-"), outflow]), rtol=1e-8
    )
    assert measure_relative_error(u, lambda x: 300 * np.exp(x / 2)) < 1e-8


def test_newton_starts_where_radiation_has_stiffness():
    radiation = fnm.BoundaryEquation(lambda x, normal, u, du: 10 * du @ normal + 5.67e-8 * u**4)
    u = fnm.solve(
        fnm.Equation(LINE, lambda x, u, du, d2u: 10 * d2u[0, 0] + 1000, boundary=radiation), rtol=1e-6
    )
    assert measure_relative_error(u, lambda x: (500 / 5.67e-8) ** 0.25 + 50 * x * (1 - x)) < 1e-6


def test_complex_solution_evaluates_and_integrates(wave):
    assert_true_estimate(wave, lambda x: np.exp(10j * x), 1e-8)
    assert wave.derivative(0.5) == pytest.approx(10j * np.exp(5j), rel=1e-7)
    assert wave.integrate(lambda x, u: u) == pytest.approx((np.exp(10j) - 1) / 10j, rel=1e-7)
    assert wave.error(lambda x: jnp.exp(10j * x[0]) + 1j) == pytest.approx(1, rel=1e-7)
    with pytest.raises(TypeError, match="Elasticity"):
        wave.stress(0.5)


def test_compliance_has_the_closed_form_gradient():
    def compute_compliance(young):
        disc = fnm.Elasticity(fnm.Ball([0, 0], 1), [1, 0], young=young, poisson=0, boundary=fnm.Dirichlet())
        # The displacement is (1 − r²) / 3E along x, so its integral is π/2 times its value at the center.
        return np.pi / 2 * fnm.solve(disc, neurons=64)(np.zeros(2))[0]

    np.testing.assert_allclose(
        jax.jit(jax.value_and_grad(compute_compliance))(2.0), [np.pi / 12, -np.pi / 24], 1e-5
    )


def test_bessel_function_agrees_with_scipy_on_both_branches():
    z = np.geomspace(1e-6, 300, 200)
    np.testing.assert_allclose(jax.jit(evaluate_bessel_y0)(z**2), np.pi * special.y0(z), atol=1e-12)


def test_elastic_line_sources_solve_the_navier_equation():
    coupling, rng = 0.7, np.random.default_rng(0)
    elements = PapkovichNeuberElements.build(
        LineSourcePotentials.from_ball(np.zeros(3), np.ones(())), 4, np.array([coupling])
    )
    parameters = np.column_stack([rng.uniform(-1, 1, (12, 6)), np.arange(12) % 5, np.arange(12) % 4])
    points = np.vstack([np.tile(rng.uniform(-1, 1, (3, 1)), 3), np.arange(3)])
    # The first component of (1 − κ) Δu + κ ∇(∇·u), on the partials xx, xy, xz, yy, yz, zz of each component.
    weights = (1 - coupling) * np.outer([1, 0, 0, 1, 0, 1], [1, 0, 0]) + coupling * np.eye(6, 3)
    terms = jax.jit(lambda *arrays: elements.contract(*arrays, 2))(parameters, points, weights)
    assert (abs(terms.sum(axis=1)) < 1e-7 * abs(terms).sum(axis=1)).all()


def test_frozen_files_have_the_closed_form_values():
    point = np.array([[0.0, 1.0]])
    np.testing.assert_allclose(
        fnm.load(FROZEN_DIRECTORY / "elasticity.npz").stress(point), [[[3, 0], [0, 0]]], atol=1e-3
    )
    np.testing.assert_allclose(
        fnm.load(FROZEN_DIRECTORY / "vector.npz")(0.5), [np.sin(0.5), np.cos(0.5)], 1e-6
    )
    radiated = fnm.load(FROZEN_DIRECTORY / "complex.npz")(1.5 * point)
    np.testing.assert_allclose(radiated, special.hankel1(0, 3) / special.hankel1(0, 2), 1e-3)


@pytest.mark.parametrize(
    "damage", [{"count": 3}, {"count": "2"}, {"couplings": np.ones(2)}, {"moduli": np.ones(2)}]
)
def test_damaged_component_record_is_refused(damage, tmp_path):
    content = archive.read_archive(FROZEN_DIRECTORY / "elasticity.npz")
    content["components"] |= damage
    archive.write_archive(tmp_path / "damaged.npz", content)
    with pytest.raises(ValueError, match="is damaged"):
        fnm.load(tmp_path / "damaged.npz")
