"""Tensor train algebra, dual norms and cross approximation agree with dense arrays and closed forms."""

import functools

import numpy as np
import pytest

from fnm_jax.linalg.trains import algebra
from fnm_jax.linalg.trains.alternating import KroneckerSum, TrainSystem
from fnm_jax.linalg.trains.cross import CompressionError, CrossApproximator, CrossTarget
from fnm_jax.linalg.trains.exponentials import ExponentialSum, compress_sums
from fnm_jax.linalg.trains.sampling import draw_mixture


def build_random_train(seed, ranks=(1, 3, 4, 2, 1), mode_count=5):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=(left, mode_count, right)) for left, right in zip(ranks, ranks[1:], strict=False)]


def expand_train(train):
    return functools.reduce(lambda left, right: np.tensordot(left, right, 1), train)[0, ..., 0]


def approximate_on_cube(function, dimension, rtol, boxes=(), **options):
    target = CrossTarget(function, [np.repeat([[0.0], [1.0]], dimension, axis=1), *boxes])
    return CrossApproximator(**options).approximate(target, rtol, np.random.default_rng(0), lambda: None)


def test_a_small_difference_keeps_its_digits():
    train, perturbation = build_random_train(0), algebra.scale_train(build_random_train(1), 1e-11)
    difference = algebra.subtract_trains(algebra.add_trains(train, perturbation), train)
    expected = np.linalg.norm(expand_train(perturbation))
    assert algebra.compute_norm(difference) == pytest.approx(expected, rel=1e-3, abs=0)


def test_a_truncated_sum_reports_its_error():
    trains = [build_random_train(seed) for seed in range(2)]
    total, error = algebra.sum_trains(trains, 0.0, 3)
    assert algebra.get_max_rank(total) == 3
    assert error == pytest.approx(np.linalg.norm(expand_train(total) - sum(map(expand_train, trains))))


def test_the_inverse_of_a_kronecker_sum_matches_the_dense_one():
    diagonals = [(1 + axis) * np.array([1.0, 4, 30, 500, 1e5]) for axis in range(4)]
    operator, train = KroneckerSum(diagonals, 10.0), build_random_train(0)
    dense = expand_train(train)
    solution = dense / functools.reduce(np.add.outer, diagonals)
    expected = np.sqrt([np.sum(dense * solution), np.sum(solution**2)])
    np.testing.assert_allclose(operator.compute_dual_norms(train), expected, rtol=0.02)
    inverse = ExponentialSum.from_integral(train, diagonals, 3.0, 1e-8)
    assert inverse.evaluate([np.eye(5)[1:2]] * 4) == pytest.approx(solution[1, 1, 1, 1], rel=1e-7)
    rows = list(np.random.default_rng(0).normal(size=(4, 30, 5)))
    compressed = compress_sums([inverse], algebra.truncate(train, max_rank=2), rows, 1e-10, 25)
    np.testing.assert_allclose(expand_train(compressed), solution, atol=1e-7 * abs(solution).max())


@pytest.mark.parametrize(
    ("function", "rank"),
    [
        (lambda x: np.sin(3 * x.sum(axis=1)), 2),
        (lambda x: x[:, 0] * x[:, -1] + np.exp(x[:, 3]), 2),
        (lambda x: np.where((x[:, 1] < 0.3123) & (x[:, 5] > 0.77), 2 + x[:, 0], 1.0), 2),
        (lambda x: abs(x[:, 2] - 0.3123) * np.exp(x[:, 2]) + abs(x[:, 4] - 0.9), 2),
    ],
    ids=["ridge", "distant axes", "jumps", "kinks"],
)
def test_cross_approximation_finds_the_exact_rank(function, rank):
    train = approximate_on_cube(function, 8, 1e-10).train
    points = np.random.default_rng(1).random((2000, 8))
    assert algebra.get_max_rank(train.cores) == rank
    assert max(len(mesh.degrees) for mesh in train.meshes) <= 2
    np.testing.assert_allclose(train.evaluate(points), function(points), atol=1e-9)


def test_cross_approximation_keeps_a_feature_that_no_uniform_point_sees():
    center, width = np.linspace(0.2, 0.7, 6), 1e-3
    function = lambda x: 1 + x[:, 0] + 1e12 * np.exp(-(((x - center) / width) ** 2).sum(axis=1))
    train = approximate_on_cube(function, 6, 1e-9, [center + [[-2 * width], [2 * width]]]).train
    assert train.compute_mean() - 1.5 == pytest.approx(1e12 * (np.sqrt(np.pi) * width) ** 6, rel=1e-2)


def test_an_oblique_jump_is_reported():
    function = lambda x: 1.0 * (x.sum(axis=1) < 1.4)
    approximation = approximate_on_cube(function, 3, 1e-4)
    errors = approximation.compute_errors(np.random.default_rng(1).random((4000, 3)))
    assert approximation.error == pytest.approx(np.sqrt(np.mean(errors**2)), rel=0.3)
    with pytest.raises(CompressionError):
        approximate_on_cube(function, 3, 1e-4, is_strict=True)


def test_importance_sampling_measures_a_norm_that_rare_points_carry():
    approximation = approximate_on_cube(lambda x: np.sin(np.pi * x).prod(axis=1) ** 2, 30, 1e-6)
    sample = draw_mixture(approximation.target.boxes, [approximation.train], 256, np.random.default_rng(1))
    norm = sample.compute_norm(approximation.target.function(sample.points))
    assert norm == pytest.approx((3 / 8) ** 15, rel=0.2, abs=0)


@pytest.mark.parametrize("dimension", [2, 3, 4, 5])
def test_the_residual_matches_the_dense_one(dimension):
    rng = np.random.default_rng(dimension)
    ranks = [1, *[3] * (dimension - 1), 1]
    draw = lambda *modes: [rng.normal(size=(a, *modes, b)) for a, b in zip(ranks, ranks[1:], strict=False)]
    operators, load, unknown = [draw(4, 4), draw(4, 4)], draw(4), draw(4)
    contract = lambda train: functools.reduce(lambda a, b: np.tensordot(a, b, 1), train)
    expected = contract(load) - sum(contract(algebra.apply_operator(item, unknown)) for item in operators)
    system = TrainSystem(operators, [load], KroneckerSum([np.ones(4)] * dimension, 1.0))
    np.testing.assert_allclose(contract(system.compute_residual(unknown)), expected, atol=1e-8)
