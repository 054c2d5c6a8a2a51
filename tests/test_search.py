"""The multistart ascent, against an exhaustive search on a grid of parameters."""

import jax
import numpy as np
import pytest

import fnm_jax as fnm
from benchmarks.published import build_cube
from fnm_jax.enrichment.correlation import POOL_SIZE, maximize_correlation
from fnm_jax.networks.network import Functional
from fnm_jax.runtime.compiled import jit_with_full_precision


def build_parameter_grid(dimension):
    angles = np.linspace(0, 2 * np.pi, 2 if dimension == 1 else 90, endpoint=False)
    directions = np.column_stack([np.cos(angles), np.sin(angles)])[:, :dimension]
    return np.array([[*omega, bias] for omega in directions for bias in np.linspace(-2, 2, 161)])


@pytest.mark.parametrize("k", [1, 2])
@pytest.mark.parametrize("dimension", [1, 2])
def test_ascent_comes_close_to_a_brute_force_argmax(dimension, k):
    domain, rng = build_cube(dimension), np.random.default_rng(0)
    elements = fnm.ReLU(k).build_elements(domain, 1, bounded=True)
    nodes = fnm.Gauss(256 if dimension == 1 else 16, 2).interior(domain, rng)
    search = jit_with_full_precision(maximize_correlation)
    evaluate_on_grid = jax.jit(lambda functional: functional(elements, build_parameter_grid(dimension)))
    for _ in range(5):
        # The weights have zero mean, as those of a residual have after the first greedy steps.
        cosines = np.cos(rng.normal(0, 8, (dimension + 1, dimension)) @ nodes.points.T + rng.uniform(0, 6))
        functional = Functional(
            nodes.points.T, (cosines - cosines.mean(axis=1, keepdims=True)) * nodes.weights, 1
        )
        pool = elements.manifold.sample_globally(rng, rng.choice(nodes.points, POOL_SIZE))
        parameters, correlation = search(
            functional, None, elements, pool, elements.manifold.get_step_scales(POOL_SIZE)
        )
        assert abs(correlation) > 0.95 * np.abs(evaluate_on_grid(functional)).max()
        assert np.linalg.norm(parameters[:-1]) == pytest.approx(1)
        assert abs(parameters[-1]) <= 2
