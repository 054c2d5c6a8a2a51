"""The traced solver, from a problem to its `TracedSolution`."""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from fnm_jax import jets
from fnm_jax.forms.equations import Tile, pad_equations, replace_targets, slice_equations
from fnm_jax.forms.residuals import compute_residuals
from fnm_jax.inputs import arguments
from fnm_jax.inputs.programs import convert_closure, estimate_memory
from fnm_jax.linalg.newton import Newton
from fnm_jax.networks.chunked import ChunkedNetwork, evaluate_partials
from fnm_jax.networks.labels import label_points, split_components
from fnm_jax.networks.network import Network
from fnm_jax.runtime import threads
from fnm_jax.runtime.arrays import Array, is_traced, is_under_jit, stop_gradient_if_traced, xp
from fnm_jax.runtime.compiled import get_machine_epsilon
from fnm_jax.runtime.devices import shard_array
from fnm_jax.solution.solution import Result
from fnm_jax.solution.traced import TracedSolution, TracedSolutionState
from fnm_jax.solvers.options import SolveOptions
from fnm_jax.solvers.traced.derivatives import LinearProblem, solve_differentiably
from fnm_jax.solvers.traced.estimate import TracedNorm, TracedTolerance
from fnm_jax.solvers.traced.features import flag_traced_features
from fnm_jax.solvers.traced.levels import (
    LevelSchedule,
    RefinementLevel,
    TracedSolveResult,
    get_stage_fraction,
    solve_levels,
)
from fnm_jax.solvers.traced.partitioning import PartitionedProblem
from fnm_jax.solvers.traced.plan import TracedPlan
from fnm_jax.solvers.traced.sampling import sample_tiles
from fnm_jax.solvers.traced.systems import build_initial_jets
from fnm_jax.solvers.traced.trial_spaces import PackedTrialSpaces
from fnm_jax.strong_form.system import JetFunction


class NewtonIterate(NamedTuple):
    """The solution of one linearization of a nonlinear problem.

    Attributes:
        fit, load_coefficients: its networks.
        values: at the points of the error norm.
        step_tolerance: the iteration has converged if the step to this iterate has at most this norm.
        step_count: the number of levels that were fitted up to this iterate.
    """

    fit: TracedSolveResult
    load_coefficients: Array
    values: Array
    step_tolerance: Array
    step_count: Array


class TracedSolver:
    """Least-squares collocation with static shapes, for `jit`, `vmap`, `grad` and several devices.

    Attributes:
        plan: the neurons and points. It may be passed in from an earlier problem of the same structure.
        jitter: a traced key perturbs each neuron's parameters by this fraction of their step scales.
        newton: the iteration for a nonlinear problem. It takes full steps, since each linearization weights
            the residual differently, and greedily selected iterates share no neurons.
        fit_error_margin: Newton steps cannot fall below this multiple of their own fit's error.
        max_fit_error: a larger relative error of the fit does not raise that bound.
        rounding_margin: nor can they fall below this many machine epsilons, relative to the iterate.
    """

    formulation = "least-squares collocation"
    jitter = 0.1
    newton = Newton(max_steps=30, max_backtracking_steps=0, is_traced=True)
    fit_error_margin = 3.0
    max_fit_error = 0.01
    rounding_margin = 1e3

    def __init__(
        self, partitioned: PartitionedProblem, options: SolveOptions, plan: TracedPlan | None = None
    ) -> None:
        self._partitioned = partitioned
        self._options = options
        self._traced_domain = partitioned.traced_domain
        with jax.core.eval_context(), threads.limit_blas_threads():
            rng = arguments.build_generator("key", 0 if is_traced(options.key) else options.key)
            self.plan = plan or TracedPlan(partitioned, options, rng)
        self._spaces = self._perturb_neurons(self.plan.spaces)
        self._levels = tuple(
            RefinementLevel(
                level.search,
                stage_index,
                min(1.0, level.equation_count / stage.equation_count),
                stage.restarts_comparison,
            )
            for stage_index, stage in enumerate(self.plan.stages)
            for level in stage.levels
        )
        nodes = self.plan.norm_nodes
        component_weights = np.kron(np.eye(partitioned.problem.component_count), nodes.weights)
        weights = component_weights.sum(axis=0)
        self._norm = TracedNorm(self._label_points(nodes.points), weights, 0 * weights, component_weights)

    def estimate_member_bytes(self) -> int:
        """Return about how much memory each member of a `vmap` needs."""
        build_problem = functools.partial(self._build_linear_problem, self._build_jet_function(None))
        return estimate_memory(build_problem) + 32 * self._norm.base_values.nbytes

    def solve(self) -> TracedSolution:
        """Solve the problem. A missed tolerance or invalid data shows in the solution's `result`."""
        iterate, has_converged = (None, True) if self.plan.analysis.linear else self._iterate_newton()
        build_problem = functools.partial(self._build_linear_problem, self._build_jet_function(iterate))
        if self._partitioned.is_traced or is_under_jit() or is_traced(self._spaces):
            build_from_inputs, inputs = convert_closure(build_problem)
            fit, tangent = solve_differentiably(build_from_inputs, inputs, throw=self._options.throw)
            has_loads = self.plan.load_neurons is not None
            load_coefficients = build_from_inputs(*inputs)[0].load_coefficients if has_loads else np.zeros(0)
        else:
            schedule, tolerance = build_problem()
            fit = jax.tree.map(lambda leaf: leaf.addressable_data(0), solve_levels(schedule, tolerance))
            tangent, load_coefficients = None, schedule.load_coefficients
        widths = np.bincount(self._spaces.level_indices + 1)[1:] + len(load_coefficients)
        result = jnp.where(
            has_converged | (fit.result != Result.successful), fit.result, int(Result.stagnated)
        )
        state = TracedSolutionState(
            [*map(self._map_to_user_domain, self._build_networks(fit, load_coefficients, tangent))],
            fit.error_estimate,
            result,
            jnp.asarray(widths)[fit.level_index],
            fit.equation_count,
            fit.step_count + (iterate.step_count if iterate else 0),
        )
        return TracedSolution.of(
            flag_traced_features(state, self._partitioned.traced_problem),
            self._partitioned.problem.domain,
            self.plan.partition,
            self._partitioned.traced_problem,
            throw=self._options.throw,
            rtol=self._options.criteria.rtol,
            formulation=self.formulation,
        )

    def _label_points(self, points: np.ndarray) -> np.ndarray:
        """Transpose `points` of shape (points, d), and append their subdomain labels if there are any."""
        return label_points(self.plan.partition, points.T)

    def _perturb_neurons(self, spaces: PackedTrialSpaces) -> PackedTrialSpaces:
        """Perturb the first family by a traced key, which cannot seed the plan's NumPy generator."""
        key = self._options.key
        if not is_traced(key):
            return spaces
        if not (key.ndim or jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)):
            key = jax.random.key(key)
        elements, parameters = spaces.families[0]
        scales = self.jitter * elements.manifold.get_step_scales(len(parameters)) * (parameters != 0)
        return spaces.replace_parameters(parameters + scales * jax.random.normal(key, parameters.shape))

    def _build_linear_problem(
        self, linearization_jets: JetFunction, *, is_final: bool = True
    ) -> LinearProblem:
        plan, options, norm = self.plan, self._options, self._norm
        tiles, load_coefficients = sample_tiles(
            plan, self._partitioned, linearization_jets, is_final=is_final
        )
        tiles[2:] = [
            slice_equations(tile, 0, get_stage_fraction(self._levels, index))
            for index, tile in enumerate(tiles[2:])
        ]
        if plan.load_neurons:
            field = functools.partial(evaluate_partials, [Network(*plan.load_neurons, load_coefficients)])
            tiles = [*map(replace_targets, tiles, compute_residuals(tiles, field))]
            norm = norm._replace(base_values=field(norm.points, 0, 0)[0])
        # Errors are measured on the reference domain.
        norm_ratio = 1 if self._traced_domain is None else jnp.sqrt(self._traced_domain.half_widths.prod())
        criteria = options.criteria
        keeps_last = float(options.keep == "last")
        tolerance_values = (
            criteria.rtol,
            criteria.atol / norm_ratio,
            1.0,
            0.0,
            keeps_last,
            np.zeros(len(self._levels)),
        )
        tolerance = TracedTolerance(*map(xp.asarray, tolerance_values))
        tiles = [*tiles[:2], *map(self._shard_tile, tiles[2:])]
        volume = np.asarray(plan.domain.volume)
        schedule = LevelSchedule(
            self._spaces, self._levels, tiles, norm, volume, load_coefficients, plan.probes, options.mesh
        )
        return schedule, tolerance

    def _shard_tile(self, tile: Tile) -> Tile:
        mesh = self._options.mesh
        if mesh is None:
            return tile

        def shard_leaf(leaf: Array) -> Array:
            return leaf if is_traced(leaf) or is_under_jit() else shard_array(np.asarray(leaf), mesh, -1)

        return jax.tree.map(shard_leaf, [pad_equations(equations, mesh.size) for equations in tile])

    def _build_networks(
        self, fit: TracedSolveResult, load_coefficients: Array, tangent: TracedSolveResult | None = None
    ) -> list[ChunkedNetwork]:
        """Return the networks whose sum is the solution on the reference domain."""
        if tangent is None:
            networks = fit.build_networks(self._spaces)
        elif fit.parameters is not None:
            networks = fit.build_networks(self._spaces) + tangent.build_networks(self._spaces)
        else:
            # The solution and the tangent share their fixed neurons.
            levels = jnp.stack([fit.level_index, tangent.level_index])
            networks = self._spaces.build_networks(fit.coefficients + tangent.coefficients, levels)
        if self.plan.load_neurons:
            networks.append(ChunkedNetwork.from_parameters(*self.plan.load_neurons, load_coefficients))
        return networks

    def _map_to_user_domain(self, network: ChunkedNetwork) -> ChunkedNetwork:
        domain = self._traced_domain
        if domain is None:
            return network
        get_frame = lambda network: (network.elements.center, network.elements.scale)
        return eqx.tree_at(get_frame, network, (jnp.asarray(domain.center), jnp.asarray(domain.scale)))

    def _build_jet_function(self, iterate: NewtonIterate | None) -> JetFunction:
        """Return the jets of `iterate` in the user's coordinates at reference points. None means u = 0."""

        def evaluate_jets(points: np.ndarray, order: int) -> Any:
            if iterate is None:
                return build_initial_jets(self.plan.analysis, points, order)
            networks = self._build_networks(iterate.fit, iterate.load_coefficients)
            reference_jets = sum(network.jets(self._label_points(points.T), order) for network in networks)
            if self._traced_domain is None:
                return split_components(self.plan.partition, reference_jets)
            scales = 1 / self._traced_domain.half_widths[None]
            factors = jnp.hstack([jets.compute_monomials(scales, j) for j in range(order + 1)])
            return reference_jets * factors.T

        return evaluate_jets

    def _iterate_newton(self) -> tuple[NewtonIterate, Array]:
        """Return the last iterate from u = 0, and whether the iteration has converged."""
        zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: self._solve_linearization(None)))
        return self.newton.solve(
            zero,
            compute_step=self._solve_linearization,
            apply_step=lambda current, successor, length: successor,
            is_improvement=lambda current, trial: jnp.isfinite(trial.values).all(),
            is_converged=lambda current, trial: (
                self._norm.compute_norm(trial.values - current.values) <= trial.step_tolerance
            ),
        )

    def _solve_linearization(self, iterate: NewtonIterate | None) -> NewtonIterate:
        """Return the iterate after a full Newton step."""
        norm = self._norm
        build_problem = functools.partial(
            self._build_linear_problem, self._build_jet_function(iterate), is_final=False
        )
        build_from_inputs, inputs = convert_closure(build_problem)
        schedule, tolerance = build_from_inputs(*map(stop_gradient_if_traced, inputs))
        fit = solve_levels(schedule, tolerance)
        load_coefficients = jnp.asarray(schedule.load_coefficients)
        values = evaluate_partials(self._build_networks(fit, load_coefficients), norm.points, 0, 0)[0]
        centered_norm = norm.compute_norm(values - norm.compute_means(values))
        fit_error = self.fit_error_margin * jnp.fmin(fit.error_estimate, self.max_fit_error)
        step_tolerance = jnp.maximum(
            tolerance.atol + jnp.maximum(tolerance.rtol, fit_error) * centered_norm,
            self.rounding_margin * get_machine_epsilon() * norm.compute_norm(values),
        )
        step_count = fit.step_count + (iterate.step_count if iterate else 0)
        return NewtonIterate(fit, load_coefficients, values, step_tolerance, step_count)
