"""Norms against closed forms, and functions reconstructed from their integral representations."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, special, stats

import fnm_jax as fnm
from fnm_jax import theory
from fnm_jax.inputs.data import sample
from fnm_jax.networks.network import Network

INTERVAL = fnm.Interval(-1, 1)
DISK = fnm.Ball([0, 0], 1)
BALL = fnm.Ball([0, 0, 0], 1)


def gaussian(x):
    return jnp.exp(-x @ x / 2)


def compute_max_error(network, f, domain, k=1):
    """Compute the relative error in the maximum norm, evaluating the ReLU(k) neurons in NumPy."""
    points = np.random.default_rng(7).uniform(domain.lower, domain.upper, (256, domain.dimension))
    points = points[domain.inside(points)]
    u = network.solution
    omega, bias = np.split(np.asarray(u.parameters), [-1], axis=1)
    preactivations = omega @ ((points - domain.center) / domain.scale).T + bias
    expected = sample("f", f, points)
    actual = np.asarray(u.coefficients) @ ((preactivations > 0) * preactivations**k)
    return np.abs(actual - expected).max() / np.abs(expected).max()


@pytest.mark.parametrize(
    ("f", "domain", "dictionary", "expected_norm"),
    [
        (lambda x: x[0] ** 2, INTERVAL, None, 4),  # ∫|f″|
        (lambda x: (x[0] - 5) ** 2, fnm.Interval(2, 8), None, 36),  # 9y², in the unit ball
        (lambda x: 1.0, INTERVAL, None, 1 / 2),  # the mean of 2 + x and 2 − x, halved
        (lambda x: jnp.cos(3 * x[0] + 1), INTERVAL, fnm.Fourier(smoothness=1), 4),  # 1 + |ω|
    ],
    ids=["parabola", "mapped", "constant", "Fourier"],
)
def test_variation_norm_in_1d(f, domain, dictionary, expected_norm):
    result = theory.variation_norm(f, domain, dictionary)
    assert float(result) == pytest.approx(expected_norm, rel=1e-2)
    assert 0.99 * expected_norm < result.lower < 1.001 * expected_norm
    assert result.error < 1e-3


def test_variation_norm_recovers_two_neurons_in_2d():
    f = lambda x: 2 * jnp.maximum(0.6 * x[0] + 0.8 * x[1] - 0.2, 0) - jnp.maximum(x[0] + 0.1, 0)
    result = theory.variation_norm(f, DISK)
    assert (result.norm, result.lower) == pytest.approx((3, 3), rel=2e-3)
    assert result.error < 1e-2


def test_variation_norm_excludes_canceling_neurons(tmp_path):
    parameters = np.array([[1, 0.3], [1, 0], [1, -0.3], [1, 0.5], [1, 0.5]])
    network = Network(
        fnm.ReLU(1).build_elements(INTERVAL, 0, bounded=True), parameters, np.array([1.0, -2, 1, 3, -3])
    )
    fnm.Solution(INTERVAL, network, 0.0).save(tmp_path / "u.npz")
    u = fnm.load(tmp_path / "u.npz")
    assert theory.coefficient_norm(u) == 10
    assert theory.variation_norm(u).norm == pytest.approx(4, rel=1e-3)


def test_variation_norm_of_a_jump_is_large_and_of_zero_is_zero():
    assert theory.variation_norm(lambda x: jnp.sign(x[0]), INTERVAL).lower > 100
    assert theory.variation_norm(lambda x: 0.0, INTERVAL).norm == 0


@pytest.mark.parametrize("domain", [INTERVAL, DISK, BALL], ids=repr)
def test_barron_norm_of_a_gaussian(domain):
    """|f̂| is the normal density, independent of the shift."""
    magnitude_distribution = stats.chi(domain.dimension)
    shifted = lambda x: gaussian(x - 0.3)
    assert theory.barron_norm(shifted, domain) == pytest.approx(1 + magnitude_distribution.mean(), rel=1e-4)
    expected = magnitude_distribution.expect(lambda r: (1 + r / (2 * np.pi)) ** 2.5)
    assert theory.barron_norm(shifted, domain, 2.5, convention="cycles") == pytest.approx(expected, rel=1e-4)


def test_barron_norm_with_slow_decay_and_high_frequencies():
    assert theory.barron_norm(lambda x: 1 / (1 + x[0] ** 2), INTERVAL, 2) == pytest.approx(5, rel=1e-3)
    assert theory.barron_norm(lambda x: jnp.exp(-abs(x[0])), INTERVAL, 0) == pytest.approx(1, rel=1e-3)
    # The coarsest grid aliases this frequency to a low one.
    wave_packet = lambda x: gaussian(x) * jnp.cos(13_800 * x[0])
    assert theory.barron_norm(wave_packet, INTERVAL) == pytest.approx(13_801, rel=1e-4)


def test_barron_norm_of_cosines_uses_physical_coordinates():
    domain = fnm.Ball(np.ones(10), 2)
    parameters = np.array([[6, 8, *[0] * 8, 0.3], [0] * 11], float)
    network = Network(
        fnm.Fourier(1).build_elements(domain, 0, bounded=True), parameters, np.array([-11.0, 2])
    )
    assert theory.barron_norm(fnm.Solution(domain, network, 0.0), s=2) == pytest.approx(6**2 + 2)


@pytest.mark.parametrize(("k", "tolerance"), [(0, 4e-3), (1, 1e-5), (2, 1e-4)])
def test_peano_reconstructs_a_function(k, tolerance):
    f = lambda x: jnp.sin(x[0])
    domain = fnm.Interval(1, 1 + 2 * np.pi)
    result = theory.peano(f, domain, k)
    assert compute_max_error(result, f, domain, k) < tolerance
    assert result.seminorm == pytest.approx(4 * np.pi**k / special.factorial(k), rel=1e-5)
    assert np.abs(result.solution.parameters[:, -1]).max() <= 2


def test_peano_includes_derivative_jumps_and_brackets_the_variation_norm():
    f = lambda x: abs(x[0] - 0.1) + x[0] ** 2
    result = theory.peano(f, INTERVAL)
    assert result.seminorm == pytest.approx(6)
    assert compute_max_error(result, f, INTERVAL) < 2e-3
    assert 0.99 * result.seminorm < theory.variation_norm(f, INTERVAL).norm < result.norm


@pytest.mark.parametrize(("domain", "k"), [(DISK, 1), (fnm.Box([0, -1], [1, 2]), 2), (BALL, 1)], ids=repr)
def test_radon_reconstructs_a_function(domain, k):
    f = lambda x: (1 + x[0]) * gaussian(2 * (x - 0.2))
    result = theory.radon(f, domain, k)
    assert compute_max_error(result, f, domain, k) < 3e-3
    assert result.error < 3e-3


def test_radon_density_of_a_gaussian():
    """In 3D, φ = −(ℛf)″ / 4π² = (1 − t²) e^(−t²/2) / 2π, so φ″ is a Hermite function."""
    profile = lambda t: -special.eval_hermitenorm(4, t) * np.exp(-(t**2) / 2) / (2 * np.pi)
    result = theory.radon(gaussian, BALL)
    np.testing.assert_allclose(result.density - profile(result.knots), 0, atol=2e-4)
    mass = 2 * np.pi * integrate.quad(lambda t: abs(profile(t)), -1, 1)[0]
    assert result.seminorm == pytest.approx(mass, rel=1e-3)


def test_dictionary_norm():
    """The largest element is (2 + y)², with y = x/2."""
    domain = fnm.Interval(-2, 2)
    squared_norm = 2 * (3**5 - 1) / 5 + 2 * (3**3 - 1) / 3
    assert theory.dictionary_norm(fnm.ReLU(2), domain, m=1) == pytest.approx(squared_norm**0.5, rel=1e-6)
    assert theory.dictionary_norm(fnm.ReLU(2), domain, m=1, p=np.inf) == pytest.approx(9, rel=1e-6)


def test_norms_in_float32(float32):
    assert theory.variation_norm(lambda x: x[0] ** 2, INTERVAL).norm == pytest.approx(4, rel=0.05)
    assert theory.barron_norm(gaussian, INTERVAL, 2) == pytest.approx(2 + np.sqrt(8 / np.pi), rel=1e-4)


@pytest.mark.parametrize(
    ("call", "message_pattern"),
    [
        (lambda: theory.variation_norm(gaussian), "`domain`"),
        (lambda: theory.variation_norm(3, INTERVAL), "`f`"),
        (lambda: theory.variation_norm(gaussian, INTERVAL, "relu"), "`dictionary`"),
        (lambda: theory.variation_norm(gaussian, INTERVAL, points=10**6), "`points`"),
        (lambda: theory.variation_norm(gaussian, fnm.Samples([0.0, 1.0])), "`domain`"),
        (
            lambda: theory.variation_norm(theory.bernstein_counterexample(), fnm.Interval(0, 1)),
            "`dictionary`",
        ),
        (lambda: theory.coefficient_norm(gaussian), "`f` must be a network"),
        (lambda: theory.barron_norm(lambda x: jnp.sin(np.pi * x[0]), INTERVAL), "`f` must decay"),
        (lambda: theory.barron_norm(lambda x: jnp.exp(-abs(x[0])), INTERVAL), "`f` decays too slowly"),
        (lambda: theory.barron_norm(lambda x: gaussian(x - 100), INTERVAL), "`f` is zero"),
        (lambda: theory.barron_norm(gaussian, fnm.Ball(np.zeros(4), 1)), "`domain`"),
        (lambda: theory.barron_norm(theory.bernstein_counterexample()), "not of cosines"),
        (lambda: theory.barron_norm(gaussian, INTERVAL, convention="hertz"), "`convention`"),
        (
            lambda: theory.peano(lambda x: abs(x[0] - 0.1), INTERVAL, 2),
            "Derivative 1 of `f` is discontinuous",
        ),
        (lambda: theory.peano(gaussian, DISK), "`domain`"),
        (lambda: theory.radon(gaussian, INTERVAL), "`domain`"),
        (lambda: theory.radon(gaussian, BALL, knots=2**16), "`knots`"),
        (lambda: theory.dictionary_norm(fnm.ReLU(1), INTERVAL, p=3), "`p`"),
    ],
)
def test_invalid_arguments_raise(call, message_pattern):
    with pytest.raises((TypeError, ValueError), match=message_pattern):
        call()
