"""The hierarchical estimator, on sums of cosines whose norms are known exactly."""

import dataclasses

import numpy as np
import pytest

import fnm_jax as fnm
from fnm_jax.context.criteria import SolveMonitor, StoppingCriteria
from fnm_jax.context.solve_context import SolveContext
from fnm_jax.estimators.hierarchical import ErrorComponents, HierarchicalEstimator, ReferenceSolution
from fnm_jax.estimators.report import Snapshot
from fnm_jax.estimators.validation_norm import ValidationNorm
from fnm_jax.networks.network import Network

INTERVAL = fnm.Interval(-1, 1)
ELEMENTS = fnm.Fourier().build_elements(INTERVAL, 0, bounded=False)


def build_series(coefficients):
    """Return Σ coefficients[k − 1] cos(kπx), whose L² norm is the Euclidean norm of the coefficients."""
    frequencies = np.pi * np.arange(1, len(coefficients) + 1)
    return Network(ELEMENTS, np.column_stack([frequencies, 0 * frequencies]), np.array(coefficients, float))


def build_checkpoints(*series):
    return [Snapshot(build_series(coefficients), 0.0, is_checkpoint=True) for coefficients in series]


@pytest.fixture
def estimator():
    criteria = StoppingCriteria(1e-2, 0, "L2", None)
    rng = np.random.default_rng(0)
    context = SolveContext(fnm.Fit(INTERVAL, 0), criteria, SolveMonitor(None), rng, None, 0.0, False)
    return HierarchicalEstimator(context, ValidationNorm(context, "L2", 128))


def test_each_component_is_the_change_from_one_improvement(estimator):
    coefficients = [1, 1e-2, 4e-3, 3e-3]
    components = estimator.measure_components(*(build_series(coefficients[:size]) for size in (1, 2, 3, 4)))
    assert components[:3] == pytest.approx(coefficients[1:])
    assert components.noise == pytest.approx(5e-3)
    assert components.negligible == pytest.approx(1e-2 / 4, rel=1e-3)


@pytest.mark.parametrize("rate", [0.5, 1, 2, 3])
def test_estimate_bounds_the_error_at_slow_and_fast_rates(estimator, rate):
    coefficients = np.arange(1, 10**6) ** -(rate + 0.5)
    snapshots = build_checkpoints(*(coefficients[:size] for size in (16, 32, 64)))
    look_ahead = build_series(coefficients[:80])
    components = estimator.measure_components(snapshots[-1].network, look_ahead, look_ahead, look_ahead)
    report = estimator.estimate_errors(
        snapshots, estimator.build_reference(look_ahead, components, snapshots, 1)
    )
    error = np.linalg.norm(coefficients[64:])
    assert report.best == 2
    assert error < report.error < 4 * error
    assert report.estimate == pytest.approx(report.error / np.linalg.norm(coefficients[:80]))


def test_a_discontinuous_coefficient_raises_the_reference_error(estimator):
    with_jumps = dataclasses.replace(
        estimator, context=dataclasses.replace(estimator.context, has_jumps=True)
    )
    arguments = build_series([1, 1e-6]), ErrorComponents(1e-6, 0, 0, 0, 0), build_checkpoints([1]), 1000
    assert estimator.build_reference(*arguments).error < 2e-6
    assert with_jumps.build_reference(*arguments).error > 1e-2


@pytest.mark.parametrize(("noise", "expected_index"), [(0, 1), (1e-2, 0)])
def test_a_wider_iterate_is_chosen_only_if_its_gain_exceeds_the_noise(estimator, noise, expected_index):
    reference = ReferenceSolution((build_series([1, 1e-2, 1e-3]),), 0, noise)
    assert estimator.estimate_errors(build_checkpoints([1], [1, 1e-2]), reference).best == expected_index


def test_an_incumbent_within_the_reference_error_is_kept(estimator):
    incumbent, wider = build_checkpoints([1], [1, 1e-2])
    snapshots = [incumbent._replace(is_incumbent=True), wider]
    assert estimator.estimate_errors(snapshots, ReferenceSolution((wider.network,), 1e-2, 0)).best == 0
    assert estimator.estimate_errors(snapshots, ReferenceSolution((wider.network,), 1e-3, 0)).best == 1
