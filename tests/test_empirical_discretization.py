"""Unit tests of the empirical risk discretization: its states, and its estimate of the sampling noise."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

import fnm_jax as fnm
from benchmarks.committor import build_committor_problem
from fnm_jax.context.criteria import SolveMonitor, StoppingCriteria, TimeLimitError
from fnm_jax.context.solve_context import SolveContext
from fnm_jax.discretization.empirical.discretization import build_empirical_discretization
from fnm_jax.discretization.empirical.objective import Objective
from fnm_jax.discretization.empirical.ridge_network import RidgeNetwork, build_constant_network
from fnm_jax.discretization.empirical.sample_data import evaluate_sample_data
from fnm_jax.discretization.empirical.sampling_error import SamplingErrorEstimator
from fnm_jax.discretization.empirical.tiles import SampleSplitter

pytestmark = pytest.mark.slow

DIMENSION = 4
POINTS = np.random.default_rng(0).standard_normal((1200, DIMENSION))
LINEAR_DICTIONARY = fnm.Ridge(lambda t: t)


def build_discretization(problem, *, rtol=0.0, neurons=None, time_limit=None):
    criteria = StoppingCriteria(rtol, 0.0, "L2", neurons)
    rng = np.random.default_rng(0)
    context = SolveContext(problem, criteria, SolveMonitor(time_limit), rng, None, 0.0, False)
    return build_empirical_discretization(context, problem.domain, None, None, None)


def build_fit_problem():
    return fnm.Fit(fnm.Samples(POINTS), lambda x: jnp.sin(2 * x[0]))


def test_equation_has_no_report_below_min_validated_width():
    problem, _ = build_committor_problem(DIMENSION, len(POINTS), 0)
    discretization = build_discretization(problem, neurons=8)
    state = discretization.step(discretization.init())
    assert state.fit.network.width == 4
    assert discretization.get_report(state) is None
    assert discretization.finalize(state) is None
    report = discretization.get_report(discretization.step(state))
    assert (report.is_final, report.stagnated, report.point_count) == (True, False, 960)


def test_state_can_be_finalized_after_next_step_times_out():
    discretization = build_discretization(build_fit_problem(), rtol=1e-9, time_limit=0.0)
    state = discretization.step(discretization.init())
    report = discretization.get_report(state)
    assert not report.is_final
    discretization.context.monitor.has_solution = True
    with pytest.raises(TimeLimitError):
        discretization.step(state)
    assert discretization.finalize(state) is report


def test_noisy_regression_stagnates_at_min_stagnation_width():
    y = POINTS[:, 0] + np.random.default_rng(1).standard_normal(len(POINTS))
    discretization = build_discretization(fnm.Fit.samples(POINTS, y), rtol=1e-2)
    discretization = dataclasses.replace(discretization, min_stagnation_width=16)
    state = discretization.init()
    flags = []
    for _ in range(3):
        state = discretization.step(state)
        flags.append((state.fit.network.width, state.report.stagnated, state.report.is_final))
    assert flags == [(4, False, False), (8, False, False), (16, True, True)]
    assert "noise in `y`" in discretization.explain_failure(state)


@pytest.mark.parametrize(("group_count", "group_size"), [(4000, 1), (1000, 1), (1000, 4)])
@pytest.mark.parametrize("source_noise", [0.0, 3.0])
def test_sampling_noise_matches_asymptotic_variance(group_count, group_size, source_noise):
    """Linear functions solve −∇·(ρ∇u)/ρ + u = 2x₀ + noise by u = x₀, if ρ is the standard normal density.

    In the basis 1, x₀, x₁, … the Hessian is diag(1, 2, 2, …). With v = 1 + source_noise², one sample's
    gradient has the variances v, v + 1, v, …. The samples of one group are nearly equal, so they count once.
    """
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(group_count), group_size)
    points = rng.standard_normal((group_count, DIMENSION))[groups]
    points += 1e-6 * rng.standard_normal(points.shape)
    samples = fnm.Samples(points, groups=groups)
    data = evaluate_sample_data(fnm.Elliptic(samples, 0, reaction=1), samples)
    data = data._replace(source=2 * points[:, 0] + source_noise * rng.standard_normal(group_count)[groups])
    split = SampleSplitter().split_samples(data, rng)

    direction = np.linalg.inv(data.basis)[:, :1]
    slope = np.linalg.norm(direction)
    network = RidgeNetwork(
        build_constant_network(LINEAR_DICTIONARY, data).elements,
        frame=direction / slope,
        parameters=np.array([[0.0, 1.0], [1.0, 0.0]]),
        coefficients=np.array([data.mean[0], slope]),
    )
    objective = Objective(split, weight_decay=0.0, min_decrease=1e-6, energy_scale=1.0)
    l2_subset = split.training.replace_data(diffusion=np.zeros(len(points)))
    estimator = SamplingErrorEstimator(replicate_count=100)
    noise = estimator.estimate_error(network, data, objective, l2_subset, rng).noise

    variance = 1 + source_noise**2
    expected = np.sqrt((variance + (DIMENSION * variance + 1) / 4) / (0.8 * group_count))
    assert noise == pytest.approx(expected, rel=0.2)
