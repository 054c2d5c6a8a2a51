"""Tests that eager and traced collocation agree on the same neurons and points."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnm_jax as fnm
from fnm_jax.context.criteria import SolveMonitor, StoppingCriteria
from fnm_jax.context.solve_context import build_context
from fnm_jax.discretization.collocation.fit import CollocationFit, split_into_chunks
from fnm_jax.estimators.residual import ResidualErrorEstimator
from fnm_jax.networks.chunked import NeuronSet
from fnm_jax.networks.network import Network, sum_network_jets
from fnm_jax.quadrature.automatic import AutomaticRule
from fnm_jax.solvers.termination import classify_error, decide_termination
from fnm_jax.solvers.traced.estimate import TracedNorm, TracedTolerance
from fnm_jax.solvers.traced.levels import LevelSchedule, RefinementLevel, solve_levels
from fnm_jax.solvers.traced.trial_spaces import PackedTrialSpaces
from fnm_jax.strong_form.analysis import analyze_strong_form
from fnm_jax.strong_form.sampling import EquationStream, build_clustered_rule
from fnm_jax.strong_form.system import CollocationSystem
from tests.helpers import SQUARE

WIDTHS = 16, 32, 64
NORM_RULE = AutomaticRule(2**10, nodes=3)


@pytest.mark.parametrize(
    ("rtol", "expected_result"),
    [(None, fnm.Result.successful), (1e-8, fnm.Result.width_reached), (1e-17, fnm.Result.rounding_reached)],
)
def test_same_solution_estimate_and_result(rtol, expected_result):
    """An `rtol` of None is one that only the last level meets."""
    criteria = StoppingCriteria(rtol or 2e-2, 0.0, "L2", WIDTHS[-1])
    problem = fnm.Elliptic(
        SQUARE,
        lambda x: jnp.sin(np.pi * x).prod(),
        diffusion=lambda x: 1 + x[0] * x[1],
        boundary=fnm.Dirichlet(0),
    )
    rng = np.random.default_rng(0)
    context = build_context(problem, criteria, SolveMonitor(None), rng)
    analysis = analyze_strong_form(problem, context.roughness, False, criteria.rtol)
    stream = EquationStream(CollocationSystem(analysis, build_clustered_rule(problem)), rng, lambda: None)
    (training_tile,) = stream.get_training_tiles(1)
    (validation_tile,) = stream.get_validation_tiles(1)
    elements = fnm.Fourier().build_elements(SQUARE, 2, bounded=False)
    parameters = [elements.manifold.sample_features(rng, rng.random((n, 2)), n**0.5 / 4) for n in WIDTHS]

    zero = Network(elements, parameters[0][:0], np.zeros(0))
    estimator = ResidualErrorEstimator(context, stream, zero, min_tile_count=1)
    estimator.restart((zero,), [], NORM_RULE)
    for level_parameters in parameters:
        fit = CollocationFit(stream, [elements], 1)
        fit.append(split_into_chunks(0, level_parameters))
        network = Network(elements, fit.parameters[0], fit.solve()[0][0])
        iterate = estimator.validate((network,))
    # Confirmation would measure on further points, which a traced solve does not have.
    iterate.is_confirmed = True
    report = estimator.estimate()._replace(is_final=True)

    norm = TracedNorm(iterate.norm.points, iterate.norm.weights, 0 * iterate.norm.weights)
    spaces = PackedTrialSpaces.pack([[NeuronSet(elements, rows)] for rows in parameters])
    levels = tuple(RefinementLevel(None, 0, 1.0, False) for _ in WIDTHS)
    tiles = [validation_tile, [], training_tile]
    schedule = LevelSchedule(spaces, levels, tiles, norm, np.ones(()), np.zeros(0), None, None)
    traced = solve_levels(
        schedule, TracedTolerance(*jnp.array([criteria.rtol, 0, 1, 0, 0]), jnp.zeros(len(WIDTHS)))
    )

    assert traced.level_index == len(WIDTHS) - 1
    traced_values = sum(part.jets(norm.points, 0) for part in traced.build_networks(spaces))
    np.testing.assert_allclose(traced_values, sum_network_jets([network], norm.points, 0), atol=1e-9)
    assert traced.residual_norm == pytest.approx(iterate.residual_norm, rel=1e-6)
    # The traced estimate adds a small term for a shift by a constant, in place of the smooth correction.
    assert traced.error_estimate == pytest.approx(report.estimate, rel=1e-2)
    assert traced.result == decide_termination(context, report) == expected_result


def test_termination_rule_is_the_same_for_numbers_and_tracers():
    def classify(error, centered_norm, is_stagnated, balances_load):
        return classify_error(
            error,
            1e-14 * centered_norm,
            centered_norm,
            1e-15,
            is_stagnated=is_stagnated,
            balances_load=balances_load,
        )

    errors = [0.0, 5e-14, 1e-12, 1e-3, np.inf, np.nan]
    cases = list(itertools.product(errors, [0.0, 1.0, np.inf], [False, True], [False, True]))
    expected = [int(classify(*case)) for case in cases]
    assert jax.vmap(classify)(*map(np.array, zip(*cases, strict=True))).tolist() == expected
    assert set(expected) == {0, 1, 2, 3}
