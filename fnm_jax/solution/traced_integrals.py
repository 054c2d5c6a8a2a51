"""This module integrates a traced solution.

The nodes are generated on the host for the reference domain, and are then mapped to the traced domain. A rule
is compared with two coarser ones. If they disagree, three finer rules run under `lax.cond`. If those disagree
too, or if a small feature falls between their points, the result is NaN.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from fnm_jax.dictionaries.families import get_family_name
from fnm_jax.domains.domain import Domain
from fnm_jax.domains.traced import TracedDomain, get_reference_domain
from fnm_jax.inputs.data import sample
from fnm_jax.inputs.moving_jumps import find_jump_in_point, forbid_derivative, guard_moving_jumps
from fnm_jax.inputs.pointwise import trace_pointwise
from fnm_jax.inputs.programs import run_staged
from fnm_jax.networks.chunked import ChunkedNetwork
from fnm_jax.networks.labels import label_points, split_components
from fnm_jax.networks.network import Network, Subdomains, join_networks
from fnm_jax.problems.conditions import BoundaryPart, Where
from fnm_jax.problems.elliptic import Elliptic
from fnm_jax.problems.features.outliers import SearchedData
from fnm_jax.problems.features.substitution import find_fixed_features
from fnm_jax.problems.features.traced_search import TracedSearch, TracedSearchSettings
from fnm_jax.problems.moving_domains import detect_jump_within_faces, guard_domain_size, map_nodes
from fnm_jax.problems.problem import Problem
from fnm_jax.quadrature.automatic import AutomaticRule
from fnm_jax.quadrature.rule import Nodes, Rule, concatenate_nodes
from fnm_jax.runtime.arrays import Array, apply_optimization_barrier, is_traced
from fnm_jax.runtime.batching import run_if_any_active
from fnm_jax.solution.adapted_rule import SolutionAdaptedRule
from fnm_jax.solution.domain_mask import build_domain_mask
from fnm_jax.solution.flux import offset_inward
from fnm_jax.solution.integrals import count_jet_entries, fix_generic_jets, sample_density, wrap_density
from fnm_jax.solution.refinement import DIFFERENCE_FACTOR, compute_noise_shift, get_default_rtol
from fnm_jax.strong_form.operators import sample_diffusion_matrices

POINTS_PER_NEURON = 8
# Each cell has up to this many Gauss nodes per axis.
GAUSS_NODE_COUNT = 12
# The finer rule has this many times as many points as the first, and at least the following number.
REFINEMENT_FACTOR = 16
MIN_REFINED_POINTS = 2**17
# Nodes are summed in tiles of this size, which bounds the memory of each batch member.
TILE_POINT_COUNT = 2**12
# A feature that this search does not flag has enough points of the finer rules in it.
SEARCH_SETTINGS = TracedSearchSettings(group_size=2**11)


class Tolerances(NamedTuple):
    """These values determine the tolerance of an integral."""

    user_rtol: float | None
    solve_rtol: float | None
    error_estimate: Array


class _Integrand(NamedTuple):
    order: int  # of the jets of u
    sample_data: Callable[[Nodes], Any]  # maps concrete reference nodes to an array of shape (nodes, ...)
    evaluate: Callable[[Array, Array, Array], Array]  # maps points, jets and that array to shape (nodes,)
    fixed_density: Callable[[Any], Any] | None = None  # the user's density as a function of x alone


class _Sums(NamedTuple):
    values: Array  # on the rule and on the two coarser ones
    magnitude: Array
    noise: Array
    measure: Array


class TracedIntegrator:
    """The integrator stages integrals of the sum of `subnetworks`."""

    def __init__(
        self,
        subnetworks: Sequence[ChunkedNetwork],
        subdomains: Subdomains | None,
        domain: Domain,
        tolerances: Tolerances,
    ) -> None:
        self._subnetworks = subnetworks
        self._subdomains = subdomains
        self._domain = domain
        self._reference_domain = get_reference_domain(domain)
        self._tolerances = tolerances

    def integrate(self, density: Callable[..., Any], where: Where) -> Array:
        """Stage `TracedSolution.integrate` for one member."""
        evaluate_row, order = wrap_density(
            "density", density, self._reference_domain.dimension, self._subdomains
        )
        d, part = self._reference_domain.dimension, None if where is None else BoundaryPart(where)
        jet_size = count_jet_entries(d, order, self._subdomains)
        fixed_density = fix_generic_jets(evaluate_row, jet_size)
        guarded_row, jump = evaluate_row, None
        if trace_pointwise(evaluate_row, d + jet_size) is not None:
            guarded_row = guard_moving_jumps("density", evaluate_row, (d + jet_size,))
            jump = find_jump_in_point(lambda jets: evaluate_row.evaluate(jnp.zeros(d), jets), jet_size)
        message = (
            f"Cannot differentiate `integrate`, because u reaches {jump} in `density`, and autodiff would "
            "omit the contribution of the moving jump. Smooth the jump (for example with `jax.nn.sigmoid`), "
            "or write a continuous kink with `jnp.maximum`."
        )

        def evaluate(points: Array, jets: Array, _: Any) -> Array:
            return sample_density(guarded_row, points, forbid_derivative(jets, message, jump is not None))

        return self._converge(_Integrand(order, lambda nodes: None, evaluate, fixed_density), part)

    def compute_flux(self, problem: Problem, where: Where) -> Array:
        """Stage `TracedSolution.flux` for one member. `problem` is stated on the reference domain."""
        if not isinstance(problem, Elliptic) or problem.half_order != 1:
            raise TypeError(
                "Under tracing, `flux` needs an Elliptic problem of order 2. Use `integrate` with `where`."
            )

        def sample_conormals(nodes: Nodes) -> Array:
            inner_points = offset_inward(nodes, self._reference_domain)
            diffusion = sample_diffusion_matrices(problem.diffusion, inner_points)[:, :-1]
            return (nodes.normals[:, :, None] * diffusion).sum(axis=1)

        evaluate = lambda _, jets, conormals: (conormals * jets[1:].T).sum(axis=1)
        return self._converge(_Integrand(1, sample_conormals, evaluate), BoundaryPart(where))

    def _converge(self, integrand: _Integrand, part: BoundaryPart | None) -> Array:
        """Guard the jumps of the user's functions, and stage the integral as one computation."""
        for name, function, charts in self._list_user_functions(integrand, part):
            has_jump = True
            if isinstance(self._domain, TracedDomain):
                self._domain = guard_domain_size(name, function, self._domain, charts)
                has_jump = name != "where" or detect_jump_within_faces(function, self._domain, ())
            if name == "where":
                part = BoundaryPart(
                    guard_moving_jumps(name, function, (self._domain.dimension,), has_jump=has_jump)
                )
        return run_staged(lambda: self._refine(integrand, part))

    def _refine(self, integrand: _Integrand, part: BoundaryPart | None) -> Array:
        user_rtol, solve_rtol, error_estimate = self._tolerances
        needs_fine_rule, has_feature = False, False
        for entry in self._list_user_functions(integrand, part):
            is_steep, is_missed = self._search_features(*entry)
            needs_fine_rule, has_feature = needs_fine_rule | is_steep, has_feature | is_missed
        with jax.core.eval_context():
            networks = [self._extract_concrete_neurons(subnetwork) for subnetwork in self._subnetworks]
            adapted_rule = SolutionAdaptedRule(join_networks(networks, self._reference_domain))
            is_masked = adapted_rule.is_masked(self._reference_domain)
        rtol = user_rtol or get_default_rtol(solve_rtol, error_estimate, is_masked=is_masked)

        def estimate(level: int) -> tuple[Array, Array]:
            """Return the value at this level, and by how much its error exceeds the tolerance."""
            rules = self._build_rules(adapted_rule, level)
            sums = self._compute_sums(integrand, part, rules, measure_noise=level > 0 and user_rtol is None)
            error = DIFFERENCE_FACTOR * jnp.abs(sums.values[1:] - sums.values[0]).max()
            excess = error - jnp.maximum(rtol * sums.magnitude, sums.noise)
            # A traced predicate cannot raise, so an empty part gives NaN instead of an integral of zero.
            return sums.values[0], jax.lax.stop_gradient(jnp.where(sums.measure > 0, excess, jnp.nan))

        value, excess = estimate(0)
        # The first rule may be so coarse that it misses a feature which the search leaves to the points.
        needs_refinement = (excess > 0) | needs_fine_rule
        refined_value, refined_excess = run_if_any_active(needs_refinement, lambda: estimate(1))
        has_converged = jnp.where(needs_refinement, refined_excess, excess) <= 0
        has_converged &= jnp.logical_not(has_feature)
        return jnp.where(needs_refinement, refined_value, value) * jnp.where(has_converged, 1.0, jnp.nan)

    def _is_traceable(self, function: Any) -> bool:
        return callable(function) and trace_pointwise(function, self._domain.dimension) is not None

    def _list_user_functions(
        self, integrand: _Integrand, part: BoundaryPart | None
    ) -> list[tuple[str, Any, Sequence[int] | None]]:
        """Return the traceable functions of x, with their names and boundary charts. None is the interior."""
        charts = None if part is None else part.get_named_charts(self._reference_domain)
        functions = {"density": integrand.fixed_density, "where": part and part.where}
        return [
            (name, function, charts) for name, function in functions.items() if self._is_traceable(function)
        ]

    def _search_features(
        self, name: str, function: Callable[[Any], Any], charts: Sequence[int] | None
    ) -> tuple[Any, Any]:
        """Return whether `function` may have a feature that the first rule misses, and one that all do."""
        domain = self._domain
        map_point = lambda x: domain.map_points(x[None])[0] if isinstance(domain, TracedDomain) else x
        searched = SearchedData(
            lambda x: function(map_point(x)), self._reference_domain, charts is not None, charts or ()
        )
        search = TracedSearch(searched, SEARCH_SETTINGS)
        if is_traced(search.is_steep):
            has_feature = search.detect_feature(build_domain_mask(self._reference_domain, extrapolate=False))
            # A predicate is steep at every edge of its part.
            return search.is_steep if name == "density" else False, has_feature
        features = find_fixed_features(name, searched) if search.is_steep else []
        return bool(features), not all(feature.is_sampled_by(MIN_REFINED_POINTS) for feature in features)

    def _build_rules(self, adapted_rule: SolutionAdaptedRule, level: int) -> list[Rule]:
        """Return the rule of level 0 or 1, and the two coarser ones that check it."""
        has_interfaces = self._subdomains is not None and len(self._subdomains.subdomains) > 1
        families = {get_family_name(subnetwork.elements) for subnetwork in self._subnetworks}
        if has_interfaces or len(families) > 1 or adapted_rule.is_aligned:
            return [
                adapted_rule.at_level(level),
                *(adapted_rule.at_level(level - 1, variant) for variant in range(2)),
            ]
        point_count = POINTS_PER_NEURON * sum(
            subnetwork.coefficients.size for subnetwork in self._subnetworks
        )
        if level:
            point_count = max(REFINEMENT_FACTOR * point_count, MIN_REFINED_POINTS)
        return [AutomaticRule(point_count // divisor, GAUSS_NODE_COUNT) for divisor in (1, 2, 3)]

    def _build_tiles(self, part: BoundaryPart | None, rules: Sequence[Rule]) -> tuple[Nodes, np.ndarray, int]:
        """Return the padded reference nodes of all rules, their rule indices and the tile count."""
        rule_nodes = []
        for index, rule in enumerate(rules):
            build_nodes = rule.interior if part is None else rule.boundary
            nodes = build_nodes(self._reference_domain, np.random.default_rng(index))
            if part is not None and not callable(part.where):
                nodes = nodes.select(part.select_nodes(self._reference_domain, nodes))
            rule_nodes.append(nodes)
        rule_indices = np.repeat(np.arange(len(rules)), [len(nodes.points) for nodes in rule_nodes])
        tile_count = -(-len(rule_indices) // TILE_POINT_COUNT)
        padding = (0, -len(rule_indices) % tile_count)
        nodes = concatenate_nodes(rule_nodes).select(np.pad(np.arange(len(rule_indices)), padding))
        return nodes, np.pad(rule_indices, padding, constant_values=-1), tile_count

    def _compute_sums(
        self, integrand: _Integrand, part: BoundaryPart | None, rules: Sequence[Rule], *, measure_noise: bool
    ) -> _Sums:
        with jax.core.eval_context():
            all_nodes, all_rule_indices, tile_count = self._build_tiles(part, rules)
            all_labels = self._subdomains.labels(all_nodes.points) if self._subdomains else None
        shifts = [0 * compute_noise_shift(self._domain), compute_noise_shift(self._domain)][
            : 1 + measure_noise
        ]

        @jax.checkpoint
        def sum_tile(tile: tuple[Nodes, Array, Array | None, Any]) -> _Sums:
            reference_nodes, rule_indices, labels, data = tile
            nodes = map_nodes(self._domain, reference_nodes, is_interior=part is None)
            weights = nodes.weights
            if part is not None and callable(part.where):
                weights = weights * sample("where", part.where, nodes.points)
            inputs = jnp.hstack([nodes.points.T + shift[:, None] for shift in shifts])
            if labels is not None:
                inputs = label_points(self._subdomains, inputs, jnp.tile(labels, len(shifts)))
            jets = (subnetwork.jets(inputs, integrand.order) for subnetwork in self._subnetworks)
            shifted_jets = jnp.split(
                split_components(self._subdomains, functools.reduce(jnp.add, jets)), len(shifts), -1
            )
            terms = [weights * integrand.evaluate(nodes.points, jets, data) for jets in shifted_jets]
            sum_on_rule = lambda index, summands: jnp.where(rule_indices == index, summands, 0).sum()
            return _Sums(
                values=jnp.stack([sum_on_rule(index, terms[0]) for index in range(len(rules))]),
                magnitude=sum_on_rule(0, jnp.abs(terms[0])),
                noise=sum_on_rule(0, jnp.abs(terms[-1] - terms[0])),
                measure=sum_on_rule(0, weights),
            )

        arrays = all_nodes, all_rule_indices, all_labels, integrand.sample_data(all_nodes)
        tiles = jax.tree.map(lambda array: array.reshape(tile_count, -1, *array.shape[1:]), arrays)
        tile_sums = jax.lax.map(sum_tile, apply_optimization_barrier(tiles))
        return jax.tree.map(lambda sums: sums.sum(axis=0), tile_sums)

    def _extract_concrete_neurons(self, subnetwork: ChunkedNetwork) -> Network:
        """Drop neurons with traced parameters, which are smooth and need no graded nodes."""
        parameters = np.zeros((0, subnetwork.parameters.shape[-1]))
        if not is_traced(subnetwork.parameters):
            parameters = np.asarray(subnetwork.parameters).reshape(-1, parameters.shape[1])
        return Network(subnetwork.elements, parameters, np.zeros(len(parameters)), self._subdomains)
