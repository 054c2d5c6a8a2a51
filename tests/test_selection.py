"""The incremental basis and the selection of a block, against dense linear algebra."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnm_jax as fnm
from fnm_jax.enrichment.orthogonal import build_basis
from fnm_jax.enrichment.pruning import select_retained_neurons
from fnm_jax.enrichment.selection import BlockSelector, SearchOptions
from fnm_jax.forms.energy_sketch import build_energy_sketch
from fnm_jax.networks.network import Network
from fnm_jax.runtime.compiled import jit_with_full_precision
from tests.helpers import SQUARE, evaluate_smooth_solution

CAPACITY = 20
SPAN_SIZE = 6
ELEMENTS = fnm.ReLU(2).build_elements(SQUARE, 0, bounded=False)


class LeastSquaresFit:
    """The L² fit of `wavy` by a few random neurons, with a sketch that has one bucket for each point."""

    def __init__(self):
        self.rng = np.random.default_rng(0)
        self.form = fnm.Fit(SQUARE, evaluate_smooth_solution).sample(fnm.Gauss(8, 3), self.rng)
        squares = self.form.squares(0 * self.form.load)
        self.sketch = build_energy_sketch(self.form, squares, self.form.interior_count, self.rng)
        self.parameters = self.draw_neurons(CAPACITY)
        self.target = np.sqrt(self.form.weights) * np.asarray(
            jax.vmap(evaluate_smooth_solution, 1)(self.form.points)
        )

    def draw_neurons(self, count):
        return ELEMENTS.manifold.sample_parameters(self.rng, self.rng.random((count, 2)), count)

    def build_basis(self, size, segment_count=5):
        return build_basis(self.sketch, ELEMENTS, self.parameters, np.asarray(size), segment_count)

    def solve_dense(self, *new_parameters):
        """Return the coefficients and the squared residual on the span and `new_parameters`."""
        parameters = np.vstack([self.parameters[:SPAN_SIZE], *new_parameters])
        values = np.asarray(ELEMENTS.partials(parameters, self.form.points, 0))[:, 0]
        matrix = (values * np.sqrt(self.form.weights)).T
        coefficients = np.linalg.lstsq(matrix, self.target)[0]
        return coefficients, np.sum((matrix @ coefficients - self.target) ** 2)

    def select_block(self, pool, options):
        basis = self.build_basis(SPAN_SIZE)
        network = Network(ELEMENTS, self.parameters[:SPAN_SIZE], self.solve_dense()[0])
        residual = self.form.residual(self.form.jets(network))
        complement = None
        if options.complement_rank:
            vectors = self.rng.standard_normal((options.complement_rank, basis.vectors.shape[1]))
            complement = basis.decompose_vectors(vectors / np.sqrt(options.complement_rank)).remainders
        selector = BlockSelector(
            ELEMENTS, self.sketch, basis, residual, jnp.zeros(CAPACITY), options, complement
        )
        step_scales = ELEMENTS.manifold.get_step_scales(CAPACITY)
        return jit_with_full_precision(BlockSelector.select_block)(selector, pool, step_scales)


@pytest.mark.parametrize("segment_count", [1, 5])
def test_basis_is_orthonormal_and_omits_a_duplicate_neuron(segment_count):
    fit = LeastSquaresFit()
    fit.parameters[9] = fit.parameters[2]
    basis = fit.build_basis(14, segment_count)
    is_used = np.arange(CAPACITY) < 14
    np.testing.assert_allclose(basis.vectors @ basis.vectors.T, np.diag(is_used), atol=1e-12)
    functions = basis.expansion @ fit.sketch.rows(ELEMENTS, fit.parameters)
    is_used[9] = False
    np.testing.assert_allclose(functions @ functions.T, np.diag(is_used), atol=1e-3)


def test_block_without_ascent_is_that_of_exhaustive_forward_selection():
    fit = LeastSquaresFit()
    pool = fit.draw_neurons(16)
    options = SearchOptions(
        3, start_count=8, pool_size=16, by_energy=True, ascent_step_count=0, min_support=1
    )
    block = fit.select_block(pool, options)
    expected = []
    for _ in range(3):
        expected.append(min(pool, key=lambda candidate: fit.solve_dense(*expected, candidate)[1]))
    assert block.useful_count == 3
    np.testing.assert_array_equal(block.parameters, expected)

    repeated_pool = np.vstack([fit.parameters[:SPAN_SIZE], np.tile(expected[0], (16 - SPAN_SIZE, 1))])
    assert fit.select_block(repeated_pool, options).useful_count == 1


@pytest.mark.parametrize(("complement_rank", "min_gain_ratio"), [(0, 1), (128, 1 - 2 * np.sqrt(2 / 128))])
def test_ascent_gains_more_than_any_candidate_of_the_pool(complement_rank, min_gain_ratio):
    """A complement of rank k estimates each gain with a relative standard deviation of √(2/k)."""
    fit = LeastSquaresFit()
    pool = fit.draw_neurons(16)
    options = SearchOptions(1, start_count=8, pool_size=16, by_energy=True, complement_rank=complement_rank)
    block = fit.select_block(pool, options)
    compute_gain = lambda parameters: fit.solve_dense()[1] - fit.solve_dense(parameters)[1]
    assert compute_gain(block.parameters) > min_gain_ratio * max(map(compute_gain, pool))
    expected = fit.build_basis(SPAN_SIZE).decompose_rows(fit.sketch.rows(ELEMENTS, block.parameters))
    np.testing.assert_allclose(block.decomposition.remainders, expected.remainders, atol=1e-13)


def test_pruning_removes_only_one_of_two_similar_neurons():
    rows = np.eye(20)
    rows[1] = rows[0] + 1e-4 * rows[1]
    expansion = np.linalg.inv(np.linalg.cholesky(rows @ rows.T))
    is_retained = select_retained_neurons(expansion, np.ones(20), np.ones(20, bool), 1e-3)
    assert is_retained[:2].sum() == 1
    assert is_retained[2:].all()
