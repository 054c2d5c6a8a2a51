"""The derivative of a solve, by the implicit function theorem.

Differentiating Lu = f gives L δu = δf − δL u, which has the same operator and another right-hand side. This
tangent problem selects its own refinement level. Its fit on that level is linear in the right-hand side, so
JAX can transpose it for `grad`.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.flatten_util import ravel_pytree

from fnm_jax.forms.equations import Tile, get_targets
from fnm_jax.forms.residuals import combine_term_fields, evaluate_term_fields
from fnm_jax.networks.chunked import evaluate_partials
from fnm_jax.runtime.arrays import Array, is_under_jit
from fnm_jax.runtime.compiled import jit_with_full_precision
from fnm_jax.solution.solution import Result
from fnm_jax.solvers.traced.estimate import TracedTolerance
from fnm_jax.solvers.traced.levels import (
    LevelSchedule,
    TracedSolveResult,
    fit_targets,
    solve_levels,
    transpose_fit_targets,
)

type LinearProblem = tuple[LevelSchedule, TracedTolerance]

# No signed sum of these vanishes. With equal weights, parallel probes could cancel.
PROBE_WEIGHTS = np.sqrt([2, 3, 5, 7, 11, 13, 17, 19])


class DifferentiableResult(NamedTuple):
    """The solution is the sum of these two fits.

    Attributes:
        primal: the solution's fit, whose derivative is zero.
        tangent: the derivative's neurons, with coefficients whose value is zero but whose derivative is not.
    """

    primal: TracedSolveResult
    tangent: TracedSolveResult


class _Load(NamedTuple):
    """What differs between two solves with one operator. See `LevelSchedule.replace_targets`."""

    targets: list[list[Array]]
    base_values: Array
    tolerance: TracedTolerance


class ImplicitDerivative(NamedTuple):
    """The accuracy of the tangent problem.

    Attributes:
        tolerance_ratio: its relative tolerance is the solve's divided by this.
        max_error_ratio: with `throw`, a tangent whose error exceeds the solve's `rtol` by this factor is NaN.
        noise_margin: multiplies the part of its right-hand side that is only the residual of u.
    """

    tolerance_ratio: float = 10.0
    max_error_ratio: float = 100.0
    noise_margin: float = 3.0


def solve_differentiably(
    build_problem: Callable[..., LinearProblem], inputs: list[Array], *, throw: bool
) -> DifferentiableResult:
    """Run `solve_levels` with a custom first derivative.

    Args:
        build_problem: a function of `inputs` that closes over no tracer.
        inputs: the traced values.
        throw: whether an inaccurate derivative is NaN.
    """
    settings = ImplicitDerivative()

    @jax.custom_jvp
    def solve(*inputs: Array) -> DifferentiableResult:
        primal = solve_levels(*build_problem(*inputs))
        return DifferentiableResult(primal, _zero_coefficients(primal))

    def solve_jvp(inputs: tuple[Array, ...], input_tangents: tuple[Any, ...]) -> tuple[Any, Any]:
        perturbed = [index for index, leaf in enumerate(input_tangents) if not isinstance(leaf, SymbolicZero)]
        values: list[Array] = [jnp.asarray(forbid_second_derivative(inputs[index])) for index in perturbed]

        def build_at(values: list[Array]) -> LinearProblem:
            merged_inputs = dict(enumerate(inputs)) | dict(zip(perturbed, values, strict=True))
            return build_problem(*merged_inputs.values())

        schedule, tolerance = build_at(values)
        _, apply_jacobian = jax.linearize(lambda values: build_at(values)[0].tiles, values)
        probes = [apply_jacobian(direction) for direction in _draw_probe_directions(values)]
        primal, tangent, fields = _solve_primal_and_probe(settings, schedule, tolerance, probes)
        # For fixed `fields`, the residuals are linear in the weights and targets of the tiles.
        targets = _combine_fields(apply_jacobian([input_tangents[index] for index in perturbed]), fields)
        output = DifferentiableResult(primal, _zero_coefficients(tangent))
        zero = jax.tree.map(functools.partial(zero_from_primal, symbolic_zeros=True), output)
        coefficients = _fit_tangent(settings, schedule, tangent, targets, tolerance.rtol * throw)
        return output, zero._replace(tangent=zero.tangent._replace(coefficients=coefficients))

    solve.defjvp(solve_jvp, symbolic_zeros=True)
    return solve(*inputs)


def _solve_primal_and_probe(
    settings: ImplicitDerivative,
    schedule: LevelSchedule,
    tolerance: TracedTolerance,
    probes: list[list[Tile]],
) -> tuple[TracedSolveResult, TracedSolveResult, list[Array]]:
    """Return the solution, the fit that selects the tangent's level, and the solution's term fields.

    XLA compiles each call of `solve_levels` separately, so under `jax.jit` one loop makes both calls.
    """
    solve_load = lambda load: solve_levels(
        schedule.replace_targets(load.targets, load.base_values), load.tolerance
    )

    def prepare_probe(primal: TracedSolveResult) -> tuple[_Load, list[Array]]:
        fields = _evaluate_fields(schedule, primal)
        return _build_probe_load(settings, schedule, tolerance, primal, fields, probes), fields

    if not is_under_jit():
        primal = solve_levels(schedule, tolerance)
        load, fields = prepare_probe(primal)
        return primal, solve_load(load), fields

    def solve_pass(carry: tuple[_Load, list[Array]], is_primal: Array) -> tuple[Any, TracedSolveResult]:
        fit = solve_load(carry[0])
        return jax.lax.cond(is_primal, prepare_probe, lambda _: carry, fit), fit

    load = _Load([*map(get_targets, schedule.tiles)], schedule.norm.base_values, tolerance)
    field_types = jax.eval_shape(lambda: _evaluate_fields(schedule, solve_load(load)))
    fields = jax.tree.map(jnp.zeros_like, field_types)
    (_, fields), fits = jax.lax.scan(solve_pass, (load, fields), np.array([True, False]))
    primal, tangent = (jax.tree.map(operator.itemgetter(index), fits) for index in range(2))
    return primal, tangent, fields


def _zero_coefficients(fit: TracedSolveResult) -> TracedSolveResult:
    return fit._replace(coefficients=jnp.zeros_like(fit.coefficients))


@jax.custom_jvp
def forbid_second_derivative(value: Array) -> Array:
    """Return `value`, or raise a TypeError if it is differentiated. First-derivative rules call this."""
    return value


@forbid_second_derivative.defjvp
def _raise_on_second_derivative(primals: Any, tangents: Any) -> Any:
    raise TypeError(
        "`solve` has first derivatives only. For second derivatives, take finite differences of its gradient."
    )


@jit_with_full_precision
def _evaluate_fields(schedule: LevelSchedule, fit: TracedSolveResult) -> list[Array]:
    field = functools.partial(evaluate_partials, fit.build_networks(schedule.spaces))
    return evaluate_term_fields(schedule.tiles, field)


_combine_fields = jit_with_full_precision(combine_term_fields)


def _draw_probe_directions(values: list[Array]) -> list[list[Array]]:
    """Return perturbations of `values`: one for each scalar if they are few, else a random one per array."""
    sizes = [value.size for value in values]
    max_count = len(PROBE_WEIGHTS)
    groups = np.arange(sum(sizes)) if sum(sizes) <= max_count else np.repeat(np.arange(len(sizes)), sizes)
    groups %= max_count
    rows = (groups == np.unique(groups)[:, None]) * np.random.default_rng(0).standard_normal(len(groups))
    return [
        [part.reshape(value.shape).astype(value.dtype) for part, value in zip(parts, values, strict=True)]
        for parts in (np.split(row, np.cumsum(sizes)[:-1]) for row in rows)
    ]


@jit_with_full_precision
def _build_probe_load(
    settings: ImplicitDerivative,
    schedule: LevelSchedule,
    tolerance: TracedTolerance,
    primal: TracedSolveResult,
    fields: list[Array],
    probes: list[list[Tile]],
) -> _Load:
    """Return the load that selects the tangent's level. Its target sums the normalized probes' targets.

    Each of the `probes` is the derivative of all tiles in one direction.
    """
    primal_rtol = jnp.where(tolerance.rtol > 0, tolerance.rtol, primal.error_estimate * (tolerance.atol > 0))
    rtol = primal_rtol / settings.tolerance_ratio
    tiles = jax.tree.map(lambda *leaves: jnp.stack(leaves), *probes)
    targets = jax.vmap(lambda tiles: combine_term_fields(tiles, fields))(tiles)
    # The derivative of the operator's weights bounds how much of u's own residual enters those targets.
    weights, weight_tangents = (
        [term.weights for equations in tile for term in equations.terms]
        for tile in (schedule.tiles[0], tiles[0])
    )
    ratios = [
        jnp.abs(weight_tangent).max(axis=(1, 2)) / jnp.abs(weight).max()
        for weight_tangent, weight in zip(weight_tangents, weights, strict=True)
    ]
    noise_scale = settings.noise_margin * primal.residual_norm
    noise_norms = noise_scale * jnp.nan_to_num(jnp.array(ratios), posinf=0.0).max(axis=0)
    # Normalization must not amplify a target that is only noise, as where the derivative is zero.
    target_norms = jnp.maximum(
        jnp.linalg.norm(jnp.hstack(targets[0]), axis=1), jnp.where(rtol > 0, noise_norms / rtol, 0.0)
    )
    factors = jnp.where(target_norms > 0, PROBE_WEIGHTS[: len(probes)] / target_norms, 0.0)
    mixed_targets = jax.tree.map(lambda stacked: factors @ stacked, targets)
    zero = jnp.zeros(())
    probe_tolerance = TracedTolerance(
        rtol, zero, zero, factors @ noise_norms, zero, primal.stability_constants
    )
    return _Load(mixed_targets, jnp.zeros_like(schedule.norm.base_values), probe_tolerance)


@jit_with_full_precision
def _fit_tangent(
    settings: ImplicitDerivative,
    schedule: LevelSchedule,
    tangent: TracedSolveResult,
    targets: Any,
    rtol: Array,
) -> Array:
    """Apply `fit_targets` with a custom transpose. JAX needs a square map for that, so both are padded."""
    schedule = dataclasses.replace(schedule, spaces=schedule.spaces.replace_parameters(tangent.parameters))
    flat_targets, unravel_targets = ravel_pytree(targets)
    width = len(tangent.coefficients)
    pad_vector = lambda vector: jnp.pad(vector, (0, max(len(flat_targets), width) - len(vector)))

    def solve_forward(_: Any, vector: jax.Array) -> Array:
        targets = unravel_targets(vector[: len(flat_targets)])
        return pad_vector(fit_targets(schedule, tangent.level_index, targets))

    def solve_transposed(_: Any, vector: Array) -> Array:
        targets = transpose_fit_targets(schedule, tangent.level_index, vector[:width])
        return pad_vector(ravel_pytree(targets)[0])

    coefficients = jax.lax.custom_linear_solve(
        lambda vector: vector, pad_vector(flat_targets), solve_forward, solve_transposed
    )[:width]
    has_failed = (tangent.result != Result.successful) & (rtol > 0)
    has_failed &= ~(tangent.error_estimate <= settings.max_error_ratio * rtol)
    return coefficients * jnp.where(has_failed, jnp.nan, 1.0)
