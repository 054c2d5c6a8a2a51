"""Weak forms with plates, point loads, periodic faces, boundary energies and advection."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import jn_zeros

import fnm_jax as fnm
from benchmarks import practical
from benchmarks.measurement import compute_relative_error
from fnm_jax.context.criteria import SolveMonitor, StoppingCriteria
from fnm_jax.context.solve_context import build_context
from fnm_jax.problems.boundary import sample_traces
from fnm_jax.quadrature.automatic import AutomaticRule
from tests.helpers import LINE, SQUARE, assert_solved

pytestmark = pytest.mark.slow

WEAK_FORM = fnm.OrthogonalGreedy(form="weak")


def prepare_context(problem):
    return build_context(
        problem, StoppingCriteria(0, 0, "L2", 1), SolveMonitor(None), np.random.default_rng(0)
    )


def assert_meets_tolerance(problem, exact, rtol, **options):
    assert_solved(fnm.solve(problem, rtol=rtol, method=WEAK_FORM, **options), exact, below=rtol)


def test_energy_of_a_plate_under_a_list_of_loads():
    # v = x² + 3xy − 2y² has |D²v|² = 38, Δv = −2, the mean 5/12, and the value 2 in the far corner.
    v = lambda x: x[0] ** 2 + 3 * x[0] * x[1] - 2 * x[1] ** 2
    load = [5, lambda x: 7 + 0 * x[:1], fnm.PointLoad([1, 1], 4)]
    plate = fnm.Plate(SQUARE, load, rigidity=lambda x: 4 * x[0] + 1, poisson=0.3, boundary=())
    assert plate.energy(v) == pytest.approx(3 * (0.7 * 38 + 0.3 * 4) / 2 - 5 - 8)


def test_boundary_energy_adds_to_robin_and_a_negative_reaction_counts():
    # The density is NaN at the end point that `where` excludes.
    radiation = fnm.BoundaryEnergy(lambda x, u: u**4 * jnp.sqrt(2 * x[0] - 1), where="x0+")
    problem = fnm.Elliptic(LINE, reaction=-3, boundary=[fnm.Robin(5, 1, where="x0+"), radiation])
    assert problem.energy(lambda x: 2 * x[0]) == pytest.approx(2 - 2 + 10 - 2 + 16)


def test_periodic_faces_are_excluded_from_other_conditions():
    problem = fnm.Elliptic(SQUARE, boundary=[fnm.Periodic(0), fnm.Dirichlet(3)])
    nodes = fnm.Gauss(2, 2).boundary(SQUARE, np.random.default_rng(0))
    traces = sample_traces(problem.boundary, SQUARE, nodes, 1)
    np.testing.assert_array_equal(traces.targets[0], 3 * (nodes.normals[:, 0] == 0))
    np.testing.assert_array_equal(traces.essential[0], nodes.normals[:, 0] == 0)


def test_periodic_points_are_paired_across_each_axis():
    problem = fnm.Elliptic(fnm.Box([1, 0], [3, 1]), boundary=[fnm.Periodic(1), fnm.Periodic(0)])
    form = problem.sample(fnm.Sobol(4, boundary_points=10), np.random.default_rng(0))
    lower, upper = np.split(form.points[:, form.interior_count :], 2, axis=1)
    assert {tuple(shift) for shift in (upper - lower).T} == {(2, 0), (0, 1)}
    assert form.weights[form.interior_count :].sum() == pytest.approx(6)


def test_a_dirichlet_patch_between_the_quadrature_points_is_penalized():
    patch = fnm.Dirichlet(where=lambda x: jnp.abs(x[0] - 0.3) + x[1] < 1e-4)
    assert (
        fnm.Elliptic(SQUARE, 1, boundary=patch).sample(AutomaticRule(64), np.random.default_rng(0)).penalized
    )


def test_an_off_diagonal_discontinuity_is_detected():
    diffusion = lambda x: jnp.eye(2) + jnp.where(x[0] < 0.4, 0.5, -0.5) * (1 - jnp.eye(2))
    assert fnm.Elliptic(SQUARE, diffusion=diffusion).has_jumps()


def test_point_loads_of_infinite_energy_enter_the_compatibility_condition():
    assert prepare_context(fnm.Elliptic(SQUARE, [-2, fnm.PointLoad([0.3, 0.4], 2)])).null_space is not None
    with pytest.raises(ValueError, match="∫f \\+ ∮g = 1"):
        prepare_context(fnm.Elliptic(SQUARE, [-2, fnm.PointLoad([0.3, 0.4], 3)]))


@pytest.mark.parametrize(
    ("domain", "eigenvalue", "options"),
    [
        (LINE, np.pi**2, {"boundary": fnm.Dirichlet()}),
        (LINE, (30 * np.pi) ** 2, {"boundary": fnm.Periodic(0)}),
        (LINE, np.pi**2 + 4, {"advection": 4, "boundary": fnm.Dirichlet()}),
        (LINE, 4.730040744862704**4, {"order": 4, "boundary": fnm.Clamped()}),
        (fnm.Interval(6e-6, 6.006e-6), (np.pi / 6e-9) ** 2, {"boundary": fnm.Dirichlet()}),
        (fnm.Box([0, 0], [3, 1]), np.pi**2 * (1 + 1 / 9), {}),
        (fnm.Ball([0, 0], 1), jn_zeros(0, 1)[0] ** 2, {"boundary": fnm.Dirichlet()}),
    ],
)
def test_an_eigenvalue_is_rejected_and_a_nearby_value_is_accepted(domain, eigenvalue, options):
    with pytest.raises(ValueError, match="singular"):
        prepare_context(fnm.Elliptic(domain, reaction=-eigenvalue, **options))
    margin = prepare_context(
        fnm.Elliptic(domain, reaction=-eigenvalue * (1 + 1e-5), **options)
    ).stability_margin
    assert 2e-6 < margin < 6e-6


@pytest.mark.parametrize(
    ("length", "offset", "diffusion", "peclet", "wavenumber"),
    [(1, 0, 1, 3, 20), (6e-9, 1000, 1e-20, 3, 20), (1e6, 0, 1e12, 1, 1.001 * np.pi)],
    ids=["unit interval", "short and offset", "nearly singular"],
)
def test_advection_with_a_negative_reaction(length, offset, diffusion, peclet, wavenumber):
    local_coordinate = lambda x: x[0] / length - offset
    exact = lambda x: jnp.exp(peclet * local_coordinate(x)) * jnp.sin(wavenumber * local_coordinate(x))
    problem = fnm.Elliptic(
        fnm.Interval(offset * length, (offset + 1) * length),
        diffusion=diffusion,
        advection=2 * peclet * diffusion / length,
        reaction=-(peclet**2 + wavenumber**2) * diffusion / length**2,
        boundary=fnm.Dirichlet(exact),
    )
    u = fnm.solve(problem, rtol=1e-5, method=WEAK_FORM)
    assert_solved(u, exact, below=1e-5)
    # The energy norm is that of the diffusion alone.
    ramp_error = u.error(lambda x: exact(x) + local_coordinate(x), "energy")
    assert ramp_error == pytest.approx(np.sqrt(diffusion / length), rel=1e-3)


def test_periodic_beam_under_a_balanced_point_load():
    bernoulli = lambda s: s**2 * (1 - s) ** 2 - 1 / 30
    problem = fnm.Elliptic(LINE, [fnm.PointLoad(0.3, 1), -1], order=4, boundary=fnm.Periodic(0))
    assert_meets_tolerance(problem, lambda x: -bernoulli((x[0] - 0.3) % 1) / 24, 1e-5, neurons=64)


def test_a_radiation_condition_alone_determines_an_advected_solution():
    exact, sigma = lambda x: 600 + 100 * jnp.cos(2 * x[0]), 5.67e-8
    ambient = exact([1]) ** 4 - 20 * 200 * np.sin(2) / sigma
    radiation = fnm.BoundaryEnergy(lambda x, u: sigma * (u**5 / 5 - ambient * u), where="x0+")
    source = lambda x: 8000 * jnp.cos(2 * x[0]) + 6000 * jnp.sin(2 * x[0])
    assert_meets_tolerance(
        fnm.Elliptic(LINE, source, diffusion=20, advection=-30, boundary=radiation), exact, 1e-6
    )


def test_the_penalty_does_not_lock_on_singular_boundary_data():
    corner = practical.PRACTICAL_CASES["U11"]
    assert compute_relative_error(fnm.solve(corner.build_problem(), neurons=64), corner.exact) < 3e-2


def test_p_laplacian_is_solved_from_a_zero_hessian():
    exact = lambda x: 0.75 * (1 + x[0]) ** (4 / 3)
    density = lambda x, u, du: 1e9 * ((du @ du) ** 2 / 4 + u)
    assert_meets_tolerance(fnm.Energy(LINE, density, boundary=fnm.Dirichlet(exact)), exact, 1e-6)
