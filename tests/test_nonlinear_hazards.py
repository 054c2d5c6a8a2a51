"""Nonlinear problems with a layer, a degenerate energy or a resonance."""

import jax.numpy as jnp
import numpy as np
import pytest

import fnm_jax as fnm
from benchmarks.real import build_minimal_surface
from fnm_jax import jets
from fnm_jax.enrichment.singular.analysis import SingularityAnalysis
from fnm_jax.enrichment.singular.stretched_sources import StretchedSourceProposal
from fnm_jax.strong_form.analysis import analyze_strong_form

SQUARE = fnm.Box([0, 0], [1, 1])
ZERO = fnm.Dirichlet(0)
# This is 1e-4 from the eigenvalue of the mode (14, 15), relatively.
REACTION = -421 * np.pi**2 * (1 + 1e-4)


def evaluate_source(x):
    return jnp.sin(np.pi * x).prod() + 1e-5 * jnp.sin(np.pi * np.array([14, 15]) * x).prod()


def test_new_numbers_in_a_density_give_the_same_program():
    def trace(p, load):
        return fnm.Energy(SQUARE, lambda x, u, du: (du @ du) ** (p / 2) / p - load * u).trace_density()

    first, second = trace(4.0, 1.5), trace(6.0, 3.0)
    assert first.program == second.program
    assert second(np.zeros(2), np.array(2.0), np.ones(2)) == pytest.approx(8 / 6 - 6)


def test_sources_are_stretched_along_a_layer():
    analysis = SingularityAnalysis(analyze_strong_form(build_minimal_surface(), 0.0, False, 1e-3), "L2")
    layer_jet = np.zeros(6)
    layer_jet[jets.get_tensor_indices(2, 2)] = np.diag([1, 400])
    proposal = StretchedSourceProposal(
        analysis, evaluate_jets=lambda points, _: np.outer(layer_jet, points[0] ** 0), exponent_range=(1, 1)
    )
    indicator = analysis.build_uniform_indicator()
    parameters = proposal.draw(np.random.default_rng(0), 64, indicator, proposal.build_empty())
    positions, softenings = (part[parameters[:, 2] > 0] for part in proposal.decode(parameters))
    centers = proposal.locate_short_axes(parameters, 1.0)
    assert len(softenings)
    np.testing.assert_allclose(centers.widths, np.tile(softenings / 20**0.5, 3))
    offsets = abs(centers.points[: len(positions)] - positions)
    np.testing.assert_allclose(
        offsets, np.outer(softenings, [proposal.graded_offset * 20**0.5, 0]), atol=1e-9
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "build_problem",
    [
        lambda: fnm.Energy(
            SQUARE,
            lambda x, u, du: du @ du / 2 + REACTION * u**2 / 2 - u**4 / 4 - evaluate_source(x) * u,
            boundary=ZERO,
        ),
        lambda: fnm.Equation(
            SQUARE,
            lambda x, u, du, d2u: -jnp.trace(d2u) + REACTION * u - u**3 - evaluate_source(x),
            boundary=ZERO,
        ),
    ],
    ids=["Energy", "Equation"],
)
def test_the_estimate_covers_a_resonance_of_the_linearization(build_problem):
    u = fnm.solve(build_problem(), rtol=1e-3, neurons=128, throw=False)
    # The resonant mode, which 128 neurons cannot represent, is 17% of the solution.
    assert u.result != fnm.Result.successful
    assert u.error_estimate > 0.17
