"""Rademacher complexities against exact suprema, and measured errors against the paper's bounds."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import fnm_jax as fnm
from fnm_jax import theory
from fnm_jax.enrichment.relaxed import RelaxedStepInput, compute_step_lengths, run_steps
from tests.helpers import fit_convergence_order

INTERVAL = fnm.Interval(-1, 1)
POINT_COUNTS = np.array([16, 64, 256])


def matches_within_standard_error(study, expected):
    return (np.abs(study.values - expected) < 3.5 * study.columns["standard error"]).all()


def sample_random_walks(count):
    """Sample 4000 random walks of `count` steps of ±1/count."""
    return np.random.default_rng(0).choice([-1, 1], (4000, count)).cumsum(axis=1) / count


@pytest.fixture(scope="module")
def value_complexity():
    return theory.rademacher(fnm.ReLU(1), INTERVAL, POINT_COUNTS, repeats=120)


@pytest.fixture(scope="module")
def derivative_complexity():
    """The derivatives of ReLU neurons are step functions."""
    return theory.rademacher(fnm.ReLU(1), INTERVAL, POINT_COUNTS, derivative=1, repeats=120)


@pytest.fixture(scope="module")
def boundary_complexity():
    return theory.rademacher(fnm.ReLU(1), INTERVAL, POINT_COUNTS, boundary=True, repeats=120)


@pytest.mark.parametrize("d", [2, 20])
def test_rademacher_complexity_decays_at_order_one_half(d):
    study = theory.rademacher(fnm.ReLU(1), fnm.Ball(np.zeros(d), 1))
    assert study.order == pytest.approx(1 / 2, abs=0.1)
    # Neurons with b = 2 are linear, and give 2|Σξ| + |Σξx|, where E|x|² = d/(d + 2). Few others exceed it.
    affine_constant = 2 * np.sqrt(2 / np.pi) + stats.chi(d).mean() / np.sqrt(d + 2)
    assert np.mean(study.values * np.sqrt(study.sizes)) == pytest.approx(affine_constant, rel=0.1)
    # By contraction, twice the complexity of the affine functions is a constant for Theorem 4.
    assert (study.values < theory.rademacher_bound(study.sizes, 6)).all()


def test_rademacher_complexity_of_a_derivative(derivative_complexity):
    def compute_mean_supremum(prefix_sums):
        suffix_sums = prefix_sums[:, -1:] - prefix_sums
        return np.maximum(abs(prefix_sums).max(axis=1), abs(suffix_sums).max(axis=1)).mean()

    assert matches_within_standard_error(
        derivative_complexity, [compute_mean_supremum(sample_random_walks(count)) for count in POINT_COUNTS]
    )


def test_rademacher_complexity_on_the_boundary(boundary_complexity):
    def simulate_complexity(count):
        rng = np.random.default_rng(0)
        signs = rng.choice([-1, 1], (4000, count))
        is_right_end = rng.random((4000, count)) < 0.5
        sums = np.stack([(signs * is_right_end).mean(axis=1), (signs * ~is_right_end).mean(axis=1)], axis=1)
        return abs(sums @ np.array([[3, 1, 2, 0], [1, 3, 0, 2]])).max(axis=1).mean()

    assert matches_within_standard_error(boundary_complexity, [*map(simulate_complexity, POINT_COUNTS)])


def test_rademacher_differentiates_along_the_given_axis():
    """∂₁ of θ x₀x₁ is θ x₀, which is 3θ on these samples; ∂₀ would be far smaller."""
    dictionary = fnm.Dictionary(lambda theta, x: theta[0] * x[0] * x[1], ([-1], [2]))
    samples = fnm.Samples([[3, 0.1], [3, -0.1]])
    study = theory.rademacher(dictionary, samples, [1, 3], derivative=(0, 1), repeats=64)
    assert study.values[0] == pytest.approx(6)
    assert study.values[1] == pytest.approx(6 / 2, rel=0.25)


def test_deviation_satisfies_theorem_2(derivative_complexity):
    """Over step functions, the largest deviation is the Kolmogorov–Smirnov statistic."""
    rng = np.random.default_rng(0)
    deviations = np.array(
        [
            stats.kstest(rng.random((n, 200)), stats.uniform.cdf, method="asymp")[0].mean()
            for n in POINT_COUNTS
        ]
    )
    bound = theory.deviation_bound(derivative_complexity.values)
    assert (deviations < bound).all()
    assert (bound < 4 * deviations).all()


@pytest.mark.parametrize("bound", [1, 300])
def test_sampled_energies_satisfy_theorem_3_and_corollary_1(
    value_complexity, derivative_complexity, boundary_complexity, bound
):
    """Check −u″ + u = 1 on the ball's extreme points. The paper's formula, linear in M, fails at M = 300."""
    rng = np.random.default_rng(0)
    biases = np.linspace(-1, 2, 31)[:, None]
    penalty = 0.5

    def compute_densities(x, on_boundary=False):
        preactivations = np.vstack([x + biases, biases - x])
        u = bound * preactivations.clip(0)
        du = bound * (preactivations > 0)
        return u**2 / (2 * penalty) if on_boundary else (du**2 + u**2) / 2 - u

    exact_interior_means = compute_densities(np.linspace(-1, 1, 4001)).mean(axis=1)
    exact_boundary_means = compute_densities(np.array([-1, 1]), True).mean(axis=1)

    def sample_suprema(count):
        interior_densities = compute_densities(rng.uniform(-1, 1, count))
        boundary_densities = compute_densities(rng.choice([-1, 1], count), True)
        interior_errors = interior_densities.mean(axis=1) - exact_interior_means
        boundary_errors = boundary_densities.mean(axis=1) - exact_boundary_means
        signed_mean = (interior_densities @ rng.choice([-1, 1], count)).max() / count
        return signed_mean, abs(interior_errors).max(), abs(interior_errors + boundary_errors).max()

    suprema = [[sample_suprema(n) for n in POINT_COUNTS] for _ in range(50)]
    complexity, natural_error, mixed_error = np.mean(suprema, axis=0).T
    arguments = value_complexity.values, derivative_complexity.values, bound, 3
    for measured, upper_bound in [
        (complexity, theory.complexity_bound(*arguments)),
        (natural_error, theory.sampled_energy_bound(*arguments)),
        (
            mixed_error,
            theory.sampled_energy_bound(*arguments, penalty=penalty, on_boundary=boundary_complexity.values),
        ),
    ]:
        assert (measured < upper_bound).all()
        assert (upper_bound < 100 * measured).all()
    paper_bound = (
        2 * bound * (3 * (derivative_complexity.values + value_complexity.values) + value_complexity.values)
    )
    assert (natural_error > paper_bound).all() == (bound > 1)


def test_relaxed_energies_satisfy_theorem_1():
    """x²/2 is the integral of t times a step function at ±t, so its ReLU(0) variation norm is 1."""
    rng = np.random.default_rng(0)
    step_count = 2048
    elements = fnm.ReLU(0).build_elements(INTERVAL, 0, bounded=True)
    form = fnm.Fit(INTERVAL, lambda x: jnp.square(x[0]) / 2).sample(fnm.Gauss(64, 2), rng)
    candidates = elements.manifold.sample_globally(rng, rng.uniform(-1, 1, (step_count * 64, 1))).reshape(
        step_count, 64, 2
    )
    step_inputs, step_scales = (
        RelaxedStepInput(candidates, compute_step_lengths(step_count)),
        elements.manifold.get_step_scales(64),
    )
    _, (_, _, energies) = run_steps(
        form, elements, None, np.ones(()), step_scales, 0 * form.load, step_inputs
    )
    bound = theory.relaxed_bound(np.arange(1, step_count + 1), 1, np.sqrt(2))
    assert (energies < bound).all()
    assert bound[-1] < form.energy(0 * form.load)


def test_bounds_at_known_values():
    assert theory.relaxed_bound(8, 3, 2, 5) == 720
    assert theory.complexity_bound(0.1, 0.3, 2, 3, 5, 7) == pytest.approx(24 + 1.4)
    assert theory.sampled_energy_bound(0.1, 0.3, 2, 3, 5, 7, penalty=0.5, on_boundary=0.2) == pytest.approx(
        60.4
    )
    assert theory.monte_carlo_bound(10, 400, 2, 3, 4, constants=(5, 7)) == pytest.approx(5 + 8.4)
    assert theory.monte_carlo_bound(10, 400, 2, 3, 4, penalty=0.2) == pytest.approx(2 + 3.2)
    assert theory.penalty_bound(0.04, 3, 2) == pytest.approx(1.2)
    assert theory.monte_carlo_dirichlet_bound(10, 400, 0.2, 2, 3, 4, 5, constants=(1, 1, 2)) == pytest.approx(
        15.2
    )
    assert theory.quadrature_bound(9, 4, 2, 3, 12) == pytest.approx(5)
    assert theory.quadrature_penalty_bound(4, 64, 16, 0.25, 3, 1) == pytest.approx(1 / 4 + 3 * 3 / 4)
    assert theory.quadrature_dirichlet_bound(4, 8, 2, 0.25, 1, 1, 3, constants=(8, 2)) == pytest.approx(
        13 + 3
    )


def test_schedules_give_the_orders_of_the_theorems():
    neurons = [10**6, 10**8]
    d = 6
    degree = 2

    def assert_order(build_schedule, compute_bound, expected_order):
        schedules = [build_schedule(n) for n in neurons]
        assert fit_convergence_order(neurons, [*map(compute_bound, neurons, schedules)]) == pytest.approx(
            expected_order, abs=0.005
        )
        assert schedules[0].order == expected_order

    assert_order(
        theory.monte_carlo_schedule,
        lambda n, schedule: theory.monte_carlo_bound(n, schedule.points, 1) ** 0.5,
        1 / 2,
    )
    assert_order(
        lambda n: theory.monte_carlo_schedule(n, dirichlet=True),
        lambda n, schedule: (
            theory.monte_carlo_dirichlet_bound(n, schedule.points, schedule.penalty, 1) ** 0.5
        ),
        1 / 4,
    )
    assert_order(
        lambda n: theory.quadrature_schedule(n, d, degree),
        lambda n, schedule: theory.quadrature_bound(n, schedule.points, d, degree),
        1 / 2,
    )
    assert_order(
        lambda n: theory.quadrature_schedule(n, d, degree, dirichlet=True),
        lambda n, schedule: theory.quadrature_dirichlet_bound(n, *schedule[:3], d, degree),
        1 / 4,
    )
    assert theory.monte_carlo_schedule(16, dirichlet=True, constant=3) == (768, 768, 1 / 4, 1 / 4)
    assert theory.quadrature_schedule(64, 3, 2, dirichlet=True) == (8, 16, 1 / 8, 1 / 4)


def test_bounds_accept_point_counts_beyond_int64():
    points = theory.quadrature_schedule(1000, 20, 1).points
    assert theory.quadrature_bound(1000, points, 20, 1) == pytest.approx(np.sqrt(2 / 1000))


@pytest.mark.parametrize(
    ("call", "message_pattern"),
    [
        (lambda: theory.rademacher(INTERVAL, fnm.ReLU(1)), "`domain`"),
        (lambda: theory.rademacher(fnm.ReLU(1), INTERVAL, derivative=2), "`dictionary`"),
        (lambda: theory.rademacher(fnm.ReLU(1), INTERVAL, derivative=(1, 0)), "`derivative`"),
        (lambda: theory.rademacher(fnm.ReLU(1), INTERVAL, 10**9), "`points`"),
        (lambda: theory.relaxed_bound([4, 0], 1, 1), "`neurons`"),
        (lambda: theory.penalty_bound(-1), "`penalty`"),
        (lambda: theory.sampled_energy_bound(1, 1, 1, 1, penalty=0.1), "`on_boundary`"),
        (lambda: theory.monte_carlo_bound(1, 1, 1, constants=1), "`constants`"),
        (lambda: theory.quadrature_schedule(10**6, 200, 0), "`neurons`"),
    ],
)
def test_invalid_arguments_raise(call, message_pattern):
    with pytest.raises((TypeError, ValueError), match=message_pattern):
        call()
