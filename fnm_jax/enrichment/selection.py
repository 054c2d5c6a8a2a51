"""The selection of one block of neurons: screen a pool, ascend from its best members, and pivot."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from fnm_jax.dictionaries.elements import Elements
from fnm_jax.enrichment.ascent import ascend
from fnm_jax.enrichment.basis import (
    MAX_REGULARIZED_FRACTION,
    Basis,
    Decomposition,
    get_relative_regularization,
)
from fnm_jax.enrichment.support import has_min_support
from fnm_jax.forms.energy_sketch import EnergySketch
from fnm_jax.networks.network import Functional
from fnm_jax.runtime.arrays import Array
from fnm_jax.runtime.compiled import get_machine_epsilon


class SearchOptions(eqx.Module):
    """The settings of the search for one block.

    Attributes:
        block_size: the largest number of neurons that are selected.
        start_count: the number of candidates that the ascent starts from.
        pool_size: the number of random candidates that are screened.
        by_energy: whether candidates are ranked by the decrease in energy, or else by their correlation.
        complement_rank: the number of random vectors, orthogonal to the span, that estimate distances to it
            in screening and ascent. If it is zero, every candidate is orthogonalized against the basis.
        ascent_step_count: the number of ascent steps from each start.
        min_support: a candidate's remainder must spread over this many entries for its norm to be reliable.
    """

    block_size: int
    start_count: int
    pool_size: int
    by_energy: bool
    complement_rank: int = 0
    ascent_step_count: int = 3
    min_support: int = 8


class SelectedBlock(NamedTuple):
    """A block of neurons, each the best given those before it.

    Attributes:
        parameters: shape (block size, q).
        decomposition: that of their rows in the basis.
        residuals: the residual's value on each.
        useful_count: the number of leading neurons that are admissible and reduce the residual.
    """

    parameters: Array
    decomposition: Decomposition
    residuals: Array
    useful_count: Array


class _Assessment(NamedTuple):
    """How candidates relate to the span and to the residual. Each array has one row per candidate.

    Attributes:
        residuals: the residual's value on each candidate.
        decomposition: that of the candidates' rows. An estimate has no coordinates, and its remainders are
            random projections of the exact ones.
        correlations: the residual's value on each remainder.
        squared_distances: the squared norm of each remainder.
        is_admissible: whether the rule and the precision resolve the remainder.
    """

    residuals: Array
    decomposition: Decomposition
    correlations: Array
    squared_distances: Array
    is_admissible: Array


class BlockSelector(eqx.Module):
    """Selects the neurons that best reduce a residual, given the span of those already selected.

    Attributes:
        elements: the dictionary.
        sketch: maps neurons to the rows that `basis` is orthonormal in.
        basis: the basis of the selected neurons.
        residual: the residual of the current iterate.
        residual_coordinates: the residual's value on each basis function, of shape (capacity,).
        options: the settings of the search.
        complement: random vectors with entries of variance 1 / `options.complement_rank`, projected on the
            orthogonal complement of the span. None if that rank is zero.
    """

    elements: Elements
    sketch: EnergySketch
    basis: Basis
    residual: Functional
    residual_coordinates: Array
    options: SearchOptions
    complement: Array | None = None

    def select_block(self, pool: Array, step_scales: Array) -> SelectedBlock:
        """Select a block of neurons.

        Args:
            pool: the parameters of random candidates, of shape (pool size, q).
            step_scales: the length of the ascent's first step along each parameter, of shape (q,).
        """
        options = self.options
        residual_row = (self.residual_coordinates @ self.basis.vectors)[: -self.basis.capacity]
        assessment = self._assess_candidates(self.elements, pool, residual_row)
        start_indices, _ = self._select_pivots(assessment, options.start_count)
        smoothed_elements = self.elements.smooth_parameter_gradient(step_scales[-1] / 2)

        def compute_scores(parameters: Array) -> tuple[Array, _Assessment]:
            assessment = self._assess_candidates(smoothed_elements, parameters, residual_row)
            is_admissible = assessment.is_admissible
            divisors = (
                jnp.where(is_admissible, assessment.squared_distances, 1.0) if options.by_energy else 1.0
            )
            scores = (assessment.correlations * jax.lax.rsqrt(divisors)) ** 2
            return jnp.where(is_admissible, scores, 0.0), assessment

        maxima, _, assessment = ascend(
            compute_scores,
            pool[start_indices],
            self.elements.manifold,
            step_scales,
            options.ascent_step_count,
        )
        if self.complement is not None:
            rows = self.sketch.rows(self.elements, maxima)
            decomposition, squared_distances, is_resolved = self._measure_distances(rows)
            assessment = assessment._replace(
                decomposition=decomposition,
                squared_distances=squared_distances,
                is_admissible=assessment.is_admissible & is_resolved,
            )
        indices, useful_count = self._select_pivots(assessment, options.block_size)
        decomposition = jax.tree.map(lambda part: part[indices], assessment.decomposition)
        return SelectedBlock(maxima[indices], decomposition, assessment.residuals[indices], useful_count)

    def _assess_candidates(self, elements: Elements, parameters: Array, residual_row: Array) -> _Assessment:
        """Assess candidates, given the row that represents the residual's restriction to the span."""
        rows = self.sketch.rows(elements, parameters)
        residuals = self.residual(elements, parameters)
        if self.complement is None:
            decomposition, squared_distances, is_admissible = self._measure_distances(rows)
        else:
            decomposition, squared_distances, is_admissible = self._estimate_distances(rows, self.complement)
        point_count = self.residual.points.shape[1]
        is_admissible &= elements.manifold.is_resolved(parameters, self.basis.parameters, point_count)
        correlations = residuals - rows @ residual_row
        return _Assessment(residuals, decomposition, correlations, squared_distances, is_admissible)

    def _measure_distances(self, rows: Array) -> tuple[Decomposition, Array, Array]:
        """Return the decomposition of `rows`, their squared distances, and whether those are resolved."""
        row_length = rows.shape[1]
        decomposition = self.basis.decompose_rows(jax.lax.stop_gradient(rows))
        coordinates, remainders = decomposition
        squared_distances = (remainders**2).sum(axis=1)
        regularized = get_relative_regularization() ** 2 * (coordinates**2).sum(axis=1)
        regularized += (remainders[:, row_length:] ** 2).sum(axis=1)
        is_resolved = has_min_support(remainders[:, : self.sketch.interior_count], self.options.min_support)
        is_resolved &= regularized < MAX_REGULARIZED_FRACTION / 2 * squared_distances
        # The remainder is orthogonal to the span, so the gradient needs no further product with the basis.
        linearization = 2 * (rows * remainders[:, :row_length]).sum(axis=1)
        squared_distances += linearization - jax.lax.stop_gradient(linearization)
        return decomposition, squared_distances, is_resolved

    def _estimate_distances(self, rows: Array, complement: Array) -> tuple[Decomposition, Array, Array]:
        """Estimate what `_measure_distances` returns, by a Johnson–Lindenstrauss projection."""
        remainders = jnp.pad(rows, [(0, 0), (0, self.basis.capacity)]) @ complement.T
        is_resolved = has_min_support(rows[:, : self.sketch.interior_count], self.options.min_support)
        return Decomposition(remainders[:, :0], remainders), (remainders**2).sum(axis=1), is_resolved

    def _select_pivots(self, assessment: _Assessment, count: int) -> tuple[Array, Array]:
        """Return `count` indices from a pivoted Cholesky factorization, and how many have a positive gain."""
        # Below this the Schur complement of the Gram matrix is rounding error.
        min_squared_distances = jnp.sqrt(get_machine_epsilon()) * assessment.squared_distances

        def eliminate_pivot(carry: tuple, _: None) -> tuple[tuple, tuple[Array, Array]]:
            gram, correlations, is_available = carry
            squared_distances = jnp.diagonal(gram)
            is_available &= squared_distances > min_squared_distances
            gains = (
                correlations * (jax.lax.rsqrt(squared_distances) if self.options.by_energy else 1.0)
            ) ** 2
            gains = jnp.where(is_available & jnp.isfinite(gains), gains, 0.0)
            index = gains.argmax()
            multipliers = jnp.where(gains[index] > 0, gram[index] / squared_distances[index], 0.0)
            gram -= jnp.outer(multipliers, gram[index])
            correlations -= multipliers * correlations[index]
            return (gram, correlations, is_available), (index, gains[index] > 0)

        remainders = assessment.decomposition.remainders
        gram = remainders @ remainders.T
        initial = gram, assessment.correlations, assessment.is_admissible
        _, (indices, is_useful) = jax.lax.scan(eliminate_pivot, initial, length=count)
        return indices, is_useful.sum()
