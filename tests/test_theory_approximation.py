"""The lecture's constructions, examples and rates, checked against independent reference values."""

import math
from fractions import Fraction

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.polynomial import legendre

import fnm_jax as fnm
from fnm_jax import theory
from tests.helpers import fit_convergence_order

INTERVAL = fnm.Interval(-1, 1)
DISK = fnm.Ball([0, 0], 1)
GRID = (np.arange(4000) + 0.5) / 2000 - 1


def sine(x):
    return jnp.sin(np.pi * x[0])


def compute_l2_norm(values):
    return np.sqrt(2 * np.mean(np.square(values), axis=-1))


@pytest.fixture(scope="module")
def squared_relu_network():
    """max(0, x)² = 2 ∫ max(0, x − t) dt over (0, 1), so M = 2."""
    return theory.peano(lambda x: jnp.maximum(x[0], 0) ** 2, INTERVAL)


def test_maurey_has_the_variance_of_the_sampling_argument(squared_relu_network):
    study = theory.maurey(squared_relu_network, [4, 16, 64], repeats=256)
    variance = 4 * (1 / 12) - 1 / 5  # M² E‖g‖² − ‖f‖²
    np.testing.assert_allclose(study.values, np.sqrt(variance / study.sizes), rtol=0.12)
    np.testing.assert_allclose(study.bounds["bound (23)"], 2 / np.sqrt(3 * study.sizes), rtol=1e-2)
    np.testing.assert_allclose(study.norms, 2)
    assert study.order == pytest.approx(0.5, abs=0.05)
    assert (study.values < study.bounds["bound (23)"]).all()


@pytest.mark.parametrize("k", [0, 2])
def test_interpolated_sampling_in_1d(k):
    network = theory.peano(sine, INTERVAL, k)
    study = theory.interpolated_sampling(network, [4, 8, 16, 32])
    assert study.predicted == k + 1
    # The polynomial part adds a fixed number of neurons, which inflates `study.order`.
    assert fit_convergence_order([4, 8, 16, 32], study.values) == pytest.approx(k + 1, abs=0.25)
    assert compute_l2_norm(study(GRID) - np.sin(np.pi * GRID)) < 2 * study.values[-1]
    assert study.norms.max() < 5 * network.norm


def test_interpolated_sampling_outperforms_maurey_in_2d():
    network = theory.radon(lambda x: jnp.exp(-8 * (x - 0.2) @ (x - 0.2)), DISK)
    study = theory.interpolated_sampling(network, [4, 8, 16])
    assert study.predicted == 1.25
    assert study.order == pytest.approx(1.25, abs=0.2)
    assert study.values[-1] < theory.maurey(network, study.sizes[-1:], repeats=4).values[0] / 10
    parameters = np.asarray(study.solution.parameters)
    np.testing.assert_allclose(np.linalg.norm(parameters[:, :2], axis=1), 1)
    assert np.abs(parameters[:, 2]).max() <= 2


def test_jones_matches_exhaustive_search_and_satisfies_its_bound():
    f = lambda x: jnp.maximum(x[0], 0) ** 2
    study = theory.jones(f, INTERVAL, bound=2, neurons=256)
    x = GRID[2::5]
    preactivations = np.vstack([x, -x])[:, None] + np.linspace(-1, 2, 301)[:, None]
    elements = np.maximum(preactivations, 0).reshape(-1, len(x))
    elements = 2 * np.vstack([elements, -elements])
    target = x.clip(0) ** 2
    iterate = 0 * x
    errors = []
    for n in range(1, 257):
        iterate = (1 - 1 / n) * iterate + elements[(elements @ (target - iterate)).argmax()] / n
        errors.append(compute_l2_norm(target - iterate))
    np.testing.assert_allclose(study.values, np.array(errors)[study.sizes - 1], rtol=0.1)
    np.testing.assert_allclose(study.bounds["Jones's bound"], 4 * np.sqrt(26 / 3 / study.sizes), rtol=1e-6)
    assert (study.values < study.bounds["Jones's bound"]).all()
    np.testing.assert_allclose(np.abs(study.solution.coefficients), 2 / 256)


def test_jones_default_bound(squared_relu_network):
    assert theory.jones(squared_relu_network, neurons=4).norms[-1] == pytest.approx(2)
    assert 2 < theory.jones(lambda x: jnp.maximum(x[0], 0) ** 2, INTERVAL, neurons=4).norms[-1] < 2.6


def test_orthogonal_greedy_reaches_the_optimal_order():
    study = theory.orthogonal_greedy(sine, INTERVAL)
    assert study.order == pytest.approx(theory.relu_order(1, 1), abs=0.2)
    assert study.values[-1] == pytest.approx(compute_l2_norm(study(GRID) - np.sin(np.pi * GRID)), rel=0.02)
    assert study.norms[-1] > 0.95 * 4 * np.pi


def test_orthogonal_greedy_coefficient_norm_is_unbounded():
    """√|x| is outside the variation space, so Σ|aᵢ| diverges for networks that converge to it."""
    study = theory.orthogonal_greedy(lambda x: jnp.sqrt(abs(x[0])), INTERVAL)
    assert study.values[-1] < study.values[0] / 30
    assert study.norms[-1] > 8 * study.norms[0]
    assert study.norms[-1] == np.abs(np.asarray(study.solution.coefficients)).sum()


def test_orthogonal_greedy_stops_at_an_exact_fit():
    study = theory.orthogonal_greedy(lambda x: 3 * (x[0] + 2), INTERVAL)
    assert study.sizes.tolist() == [1]
    assert study.norms[0] == pytest.approx(3)
    assert "fitted order none" in str(study)


def test_sharp_example():
    study = theory.sharp_example([1, 9, 100])
    np.testing.assert_allclose(study.values, [1 / 2, 1 / 6, 1 / 20])
    assert study.order == pytest.approx(0.5)


def compute_exact_cosine(x, digits=400):
    """Compute cos x in integers by Taylor's series and angle doubling, with no reduction modulo 2π."""
    denominator = 10**digits
    halving_count = int(abs(x)).bit_length()
    reduced_angle = int(x * denominator / 2**halving_count)
    term = numerator = denominator
    for n in range(2, digits, 2):
        term = -term * reduced_angle**2 // (denominator**2 * n * (n - 1))
        numerator += term
    for _ in range(halving_count):
        numerator = 2 * numerator**2 // denominator - denominator
    return Fraction(numerator, denominator)


def test_three_parameters_meets_tolerance_with_growing_t():
    f = lambda x: 3 * jnp.sin(5 * x[0])
    x = np.append(np.random.default_rng(0).random(2000), [0, 1])
    fits = [theory.three_parameters(f, tolerance) for tolerance in (2, 1, 0.5)]
    for fit, tolerance in zip(fits, (2, 1, 0.5), strict=True):
        step_values = [
            fit.C * compute_exact_cosine(Fraction(fit.t) * compute_exact_cosine(Fraction(j)))
            for j in range(fit.K + 1)
        ]
        values = np.array(step_values, float)[np.floor(fit.K * x).astype(int)]
        assert np.abs(values - 3 * np.sin(5 * x)).max() < tolerance
        np.testing.assert_allclose(fit(x), values, atol=1e-12)
    assert fits[0].digits < fits[1].digits < fits[2].digits
    assert fits[2].digits > 16


@pytest.mark.parametrize("epsilon", [1, 0.1, 1e-9])
def test_bernstein_counterexample(epsilon):
    hat = theory.bernstein_counterexample(epsilon)
    assert hat.derivative_norm == pytest.approx(np.sqrt(2 * epsilon))
    assert hat.value_norm == pytest.approx(np.sqrt(2 / 3 * epsilon**3), rel=1e-6, abs=0)
    assert hat.ratio == pytest.approx(np.sqrt(3) / epsilon)
    assert (hat.solution.neurons, theory.coefficient_norm(hat)) == (3, 4)


def test_orders_of_networks():
    assert theory.relu_order(0, 5) == pytest.approx(1 / 2 + 1 / 10)  # Makovoz
    assert theory.relu_order(3, 1, m=1) == 3  # cubic splines
    assert theory.relu_order(2, 3) == theory.entropy_order(fnm.ReLU(2), 3) == pytest.approx(4 / 3)
    assert theory.smooth_dictionary_order(2, 8) == theory.entropy_order(fnm.Fourier(2), 8) == 3 / 4


def test_orders_in_barron_spaces():
    assert theory.barron_order(1, 100) == theory.barron_order(3, 9, "decaying", m=2) == 1 / 2
    assert theory.barron_order(1, 2, "bounded") == 1 / 4
    assert [theory.barron_order(s, 2, fnm.ReLU(1)) for s in (0.5, 4.9, 5)] == [1 / 2, 1 / 2, 2]


@pytest.mark.parametrize(("k", "p"), [(0, 2), (1, 2), (2, 1)])
def test_smoothness_of_a_neuron_in_its_bias(k, p):
    steps = np.array([0.04, 0.08, 0.16])
    neuron = lambda b: (GRID + b > 0) * (GRID + b) ** k
    compute_difference = lambda h: sum((-1) ** j * math.comb(k + 1, j) * neuron(j * h) for j in range(k + 2))
    norms = [np.linalg.norm(compute_difference(h), p) for h in steps]
    assert fit_convergence_order(1 / steps, norms) == pytest.approx(theory.relu_smoothness(k, p), abs=0.01)


def test_classical_orders():
    # |x| lies in Hˢ for every s below 3/2.
    degrees = np.array([17, 33, 65])
    errors = [
        compute_l2_norm(legendre.Legendre.fit(GRID, abs(GRID), n - 1)(GRID) - abs(GRID)) for n in degrees
    ]
    assert fit_convergence_order(degrees, errors) == pytest.approx(theory.sobolev_order(1.5, 1), abs=0.05)
    assert theory.sobolev_order(10, 20) == theory.sobolev_order(2, 2, m=1) == 1 / 2
    assert theory.sobolev_entropy_order(2, 3, p=np.inf) == 2 / 3
    assert theory.analytic_entropy_exponent(3) == 1 / 4


def test_entropy_of_a_cube():
    assert theory.cube_entropy(5) == 2**-6
    # The covering radius with 32 squares equals that of a 5 × 5 grid.
    assert [theory.cube_entropy(n, 2) for n in (4, 5, 6)] == [1 / 8, 1 / 10, 1 / 16]


@pytest.mark.parametrize(
    ("call", "message_pattern"),
    [
        (lambda: theory.maurey(sine), "`f` must be a network"),
        (lambda: theory.maurey(theory.peano(lambda x: 0.0, INTERVAL)), "`f` is zero"),
        (lambda: theory.maurey(theory.bernstein_counterexample(), []), "`neurons`"),
        (lambda: theory.interpolated_sampling(theory.bernstein_counterexample(), [2.5]), "`cells`"),
        (lambda: theory.jones(sine, INTERVAL, bound=0), "`bound`"),
        (lambda: theory.orthogonal_greedy(sine, INTERVAL, neurons=10**6), "`neurons`"),
        (lambda: theory.three_parameters(sine, 1e-3), "`tolerance`"),
        (lambda: theory.three_parameters(sine)(1.5), "`x`"),
        (lambda: theory.bernstein_counterexample(2), "`epsilon`"),
        (lambda: theory.relu_order(1, 2, m=2), "`k`"),
        (lambda: theory.barron_order(0.5, 2), "`s`"),
        (lambda: theory.barron_order(9, 2, "bounded", m=1), "`m`"),
        (lambda: theory.entropy_order(fnm.Tanh(), 2), "`dictionary`"),
        (lambda: theory.sobolev_entropy_order(1, 4, p=np.inf), "`s`"),
    ],
)
def test_invalid_arguments_raise(call, message_pattern):
    with pytest.raises((TypeError, ValueError), match=message_pattern):
        call()
