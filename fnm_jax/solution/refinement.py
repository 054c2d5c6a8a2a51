"""This module refines the quadrature of `Solution.integrate` and `Solution.flux` until it meets a tolerance.

The solution's own rule is first compared with two coarser rules, which usually suffices. Otherwise
a deterministic method (adaptive cubature, finer composite rules or tensor rules of rising order) and
randomized quasi-Monte Carlo are tried in turn, each within a limit on the number of points.
"""

import abc
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fnm_jax.domains.domain import Chart, Domain
from fnm_jax.domains.samples import Samples
from fnm_jax.inputs import arguments
from fnm_jax.inputs.intervals import may_be_sharp
from fnm_jax.inputs.pointwise import trace_pointwise
from fnm_jax.networks.labels import count_components
from fnm_jax.networks.network import Network, evaluate_network_jets
from fnm_jax.problems.conditions import BoundaryPart
from fnm_jax.problems.features.search import SmallFeature
from fnm_jax.problems.problem import Problem
from fnm_jax.quadrature.automatic import PROBE_RULE
from fnm_jax.quadrature.rule import Nodes, Rule
from fnm_jax.runtime.arrays import xp
from fnm_jax.runtime.compiled import get_machine_epsilon
from fnm_jax.solution.adapted_rule import BASE_POINT_COUNT, MAX_LEVEL, SolutionAdaptedRule
from fnm_jax.solution.cubature import MAX_CUBATURE_DIMENSION, IntegralEstimate, iterate_cubature
from fnm_jax.solution.flux import compute_flux_terms
from fnm_jax.solution.importance_sampling import ImportanceSampler
from fnm_jax.solution.integrals import (
    count_jet_entries,
    draw_generic_jets,
    find_integrand_features,
    find_peak_levels,
    fix_generic_jets,
    sample_density,
    wrap_density,
)

MIN_DEFAULT_RTOL = 1e-8
MASKED_DEFAULT_RTOL = 1e-2
# If the solve had no `rtol`, its error estimate takes that role, up to this value.
MAX_INFERRED_RTOL = 1e-2
# The error of a rule is estimated as this multiple of its largest difference from two coarser rules.
DIFFERENCE_FACTOR = 4
# Rounding noise is measured by shifting the points by this many roundings of the largest coordinate.
NOISE_SHIFT_ROUNDINGS = 4

# Each method may evaluate this many neurons times points, within the following limits on the points.
MAX_NEURON_EVALUATIONS = 2**31
MIN_POINT_LIMIT = 2**21
MAX_POINT_LIMIT = 2**23
# A density that JAX cannot trace is called point by point, so it has a lower limit.
UNTRACEABLE_POINT_LIMIT = 2**20
# One rule has at most this many coordinates (points times dimension), which bounds the memory.
MAX_RULE_COORDINATES = 2**24
# The weak form needs about 800 bytes per point in 3D.
MAX_FLUX_RULE_POINTS = 2**20
# The network is evaluated on chunks of this many points, so that all rules share one executable.
CHUNK_POINT_COUNT = 2**13

# From this `rtol` up, quasi-Monte Carlo is tried before the deterministic methods, which are stronger in 3D.
MIN_SAMPLING_FIRST_RTOL = 1e-4
MIN_SAMPLING_FIRST_RTOL_3D = 1e-3
REPLICATE_COUNT = 8
# The error of the replicates' mean is estimated as this many standard errors: 99.5% for Student's t.
STANDARD_ERROR_FACTOR = 4
INITIAL_SAMPLE_COUNT = 2**14
ADAPTATION_SAMPLE_COUNT = 2**16


def validate_rtol(rtol: Any) -> float | None:
    """Return the user's `rtol` as a positive number, or None if it was left out."""
    return None if rtol is None else arguments.validate_positive("rtol", rtol)


def get_default_rtol(solve_rtol: float | None, error_estimate: Any, *, is_masked: bool) -> Any:
    """Return the default tolerance of an integral. It is traced only if it is inferred from a tracer."""
    rtol = solve_rtol or xp.fmin(error_estimate, MAX_INFERRED_RTOL)
    min_rtol = MASKED_DEFAULT_RTOL if is_masked else max(MIN_DEFAULT_RTOL, 10 * get_machine_epsilon())
    return xp.maximum(rtol, min_rtol)


def compute_noise_shift(domain: Domain) -> Any:
    """Return a shift of each coordinate that changes u's rounding errors and little else, of shape (d,)."""
    max_coordinates = xp.maximum(abs(domain.lower), abs(domain.upper))
    return NOISE_SHIFT_ROUNDINGS * get_machine_epsilon() * max_coordinates


class QuadratureFunctional(abc.ABC):
    """A functional of a network is a sum of terms that a quadrature rule determines.

    Args:
        network, domain: the solution's network and domain.
        rule: the solution's rule, from which all others are derived.
        part: the part of the boundary that is integrated over, or None for the interior.

    Attributes:
        features: those of the terms that fall between the points of `rule`.
    """

    features: Sequence[SmallFeature] = ()

    def __init__(
        self, network: Network, domain: Domain, rule: SolutionAdaptedRule, part: BoundaryPart | None
    ) -> None:
        self._network = network
        self._domain = domain
        self._rule = rule
        self._part = part
        neuron_count = max(1, len(network.coefficients))
        self._max_points = int(
            np.clip(MAX_NEURON_EVALUATIONS // neuron_count, MIN_POINT_LIMIT, MAX_POINT_LIMIT)
        )
        self._max_rule_points = MAX_RULE_COORDINATES // domain.dimension

    @abc.abstractmethod
    def compute_terms(self, rule: Rule, rng: np.random.Generator, shift: Any = 0.0) -> np.ndarray:
        """Return the terms of the sum on `rule`, with the network evaluated at points moved by `shift`."""

    def converge(self, rtol: float, *, allow_rounding: bool) -> tuple[IntegralEstimate, bool]:
        """Refine until the error is at most `rtol` times the magnitude.

        Args:
            rtol: the relative tolerance.
            allow_rounding: whether an error below the rounding noise of the terms is accepted too.

        Returns:
            The best estimate, and whether it meets the tolerance.
        """
        initial = self._estimate_at_level(self._rule, 0)
        if initial.error <= rtol * initial.magnitude:
            return initial, True
        noise = self._measure_rounding_noise() if allow_rounding else 0.0
        if initial.error <= noise:
            return initial, True
        methods = [] if self._rule.is_masked(self._domain) else self._list_deterministic_methods()
        if self._domain.dimension > 2 or not methods:
            min_rtol = MIN_SAMPLING_FIRST_RTOL_3D if self._domain.dimension == 3 else MIN_SAMPLING_FIRST_RTOL
            methods.insert(0 if rtol >= min_rtol else len(methods), self._iterate_sampling())
        is_graded = self._rule.is_graded(self._domain)
        best = initial
        for estimate in itertools.chain.from_iterable(map(_stop_at_invalid_points, methods)):
            tolerance = max(rtol * estimate.magnitude, noise)
            # A method that lost magnitude, or ignored the grading, may have missed what the first rule saw.
            is_suspect = is_graded or estimate.magnitude < initial.magnitude
            if (
                is_suspect
                and abs(estimate.value - initial.value) > DIFFERENCE_FACTOR * initial.error + tolerance
            ):
                continue
            if estimate.error <= tolerance:
                return estimate, True
            best = min(best, estimate, key=lambda candidate: candidate.error)
        return best, False

    def _list_deterministic_methods(self) -> list[Iterator[IntegralEstimate]]:
        if self._domain.dimension > MAX_CUBATURE_DIMENSION:
            return [self._iterate_tensor_rules()]
        # In 3D a graded rule has Sobol points, and only the ungraded one has a high order.
        return [
            self._iterate_levels(self._rule if self._domain.dimension < 3 else self._rule.without_grading())
        ]

    def _evaluate_jets(self, points: Any, order: int, shift: Any = 0.0) -> np.ndarray:
        point_count = points.shape[1]
        points = np.asarray(points) + np.reshape(shift, (-1, 1))
        points = np.pad(points, [(0, 0), (0, -point_count % CHUNK_POINT_COUNT)], mode="edge")
        chunks = np.hsplit(points, points.shape[1] // CHUNK_POINT_COUNT)
        chunk_jets = [evaluate_network_jets(self._network, chunk, order) for chunk in chunks]
        return np.concatenate(chunk_jets, axis=-1)[..., :point_count]

    def _estimate_at_level(self, rule: SolutionAdaptedRule, level: int) -> IntegralEstimate:
        terms = self.compute_terms(rule.at_level(level), _build_rng(level, 0))
        value = terms.sum()
        try:
            coarse_values = [
                self.compute_terms(rule.at_level(level - 1, variant), _build_rng(level, 1 + variant)).sum()
                for variant in range(2)
            ]
        except ValueError:  # a coarser rule may have no node on a small part of the boundary
            coarse_values = [math.inf]
        error = DIFFERENCE_FACTOR * max(abs(value - coarse_value) for coarse_value in coarse_values)
        return IntegralEstimate(value, error, abs(terms).sum())

    def _measure_rounding_noise(self) -> float:
        terms = self.compute_terms(self._rule, _build_rng(0, 0))
        shifted_terms = self.compute_terms(self._rule, _build_rng(0, 0), compute_noise_shift(self._domain))
        return abs(shifted_terms - terms).sum() if terms.shape == shifted_terms.shape else 0.0

    def _iterate_levels(self, rule: SolutionAdaptedRule) -> Iterator[IntegralEstimate]:
        for level in range(1, MAX_LEVEL + 1):
            yield self._estimate_at_level(rule, level)

    def _iterate_tensor_rules(self) -> Iterator[IntegralEstimate]:
        """Raise the order of one Gauss rule per cell, which converges geometrically for analytic terms."""
        charts = [chart for _, chart in self._list_charts()]
        cell_count = sum(chart.cell_count for chart in charts)
        max_points = min(self._max_rule_points, self._max_points // 2)
        values: list[float] = []
        node_count = 2
        while cell_count * node_count ** len(charts[0].lengths) <= max_points:
            terms = self.compute_terms(self._rule.with_tensor_rule(node_count), _build_rng(0, 0))
            values.append(terms.sum())
            if len(values) >= 3:
                magnitude = abs(terms).sum()
                earlier_change, change = abs(np.diff(values[-3:]))
                # The earlier change guards against two orders that agree by chance.
                error = max(
                    DIFFERENCE_FACTOR * change, earlier_change * (earlier_change / (magnitude or 1)) ** 0.5
                )
                yield IntegralEstimate(values[-1], error, magnitude)
            # The step is odd, because all rules of one parity treat a jump near the center alike.
            node_count += 1 + 2 * (node_count // 8)

    def _iterate_sampling(self) -> Iterator[IntegralEstimate]:
        """Average independently scrambled Sobol rules, whose scatter estimates the error."""
        rng = _build_rng(0, 3)
        sample_terms = self._build_term_sampler(rng)
        point_count = INITIAL_SAMPLE_COUNT
        while point_count <= min(self._max_rule_points, self._max_points // REPLICATE_COUNT):
            replicates = (sample_terms(point_count) for _ in range(REPLICATE_COUNT))
            values, magnitudes = np.array([(terms.sum(), abs(terms).sum()) for terms in replicates]).T
            error = STANDARD_ERROR_FACTOR * values.std(ddof=1) / math.sqrt(REPLICATE_COUNT)
            yield IntegralEstimate(values.mean(), error, magnitudes.mean())
            point_count *= 4

    def _build_term_sampler(self, rng: np.random.Generator) -> Callable[[int], np.ndarray]:
        return lambda point_count: self.compute_terms(self._rule.with_sobol_points(point_count), rng)

    def _list_charts(self) -> list[tuple[int, Chart]]:
        """Return the charts that the rules cover, with their indices."""
        return list(enumerate(self._rule.list_interior_charts(self._domain)))


class DensityIntegral(QuadratureFunctional):
    """This is the functional of `Solution.integrate`. The base class takes the other arguments."""

    def __init__(self, density: Callable[..., Any], *functional_arguments: Any) -> None:
        super().__init__(*functional_arguments)
        dimension = self._domain.dimension
        self._evaluate_row, self._order = wrap_density(
            "density", density, dimension, self._network.subdomains
        )
        jet_size = count_jet_entries(dimension, self._order, self._network.subdomains)
        row_length = dimension + jet_size
        self._max_rule_points = 2 * MAX_RULE_COORDINATES // (dimension + row_length)
        if trace_pointwise(self._evaluate_row, row_length) is None:
            self._max_points = UNTRACEABLE_POINT_LIMIT
        elif not isinstance(self._domain, Samples):
            fixed_density = fix_generic_jets(self._evaluate_row, jet_size)
            features = find_integrand_features(fixed_density, self._domain, self._part)
            features += self._find_level_set_features(jet_size)
            self.features = [feature for feature in features if not feature.is_sampled_by(BASE_POINT_COUNT)]

    def _find_level_set_features(self, jet_size: int) -> list[SmallFeature]:
        """Return a film for each narrow peak of the density in the value of a component of u."""
        domain, features = self._domain, []
        row = np.append(domain.center, draw_generic_jets(jet_size))
        component_count = count_components(self._network.subdomains)
        for component in range(component_count):
            is_value = np.arange(len(row)) == domain.dimension + component * jet_size // component_count
            fix_others = lambda value, is_value=is_value: self._evaluate_row(
                xp.where(is_value, value[0], row)
            )
            if not may_be_sharp(trace_pointwise(fix_others, 1)):
                continue
            points = PROBE_RULE.interior(domain, _build_rng(0, 0)).points
            values = self._evaluate_jets(points.T, 0).reshape(component_count, -1)[component]
            for level, fraction in find_peak_levels(fix_others, values):
                center = points[abs(values - level).argmin()]
                widths = np.full(domain.dimension, fraction * 2 * domain.half_diagonal)
                features.append(SmallFeature("density", center, widths, fraction, False, False, False))
        return features

    def converge(self, rtol: float, *, allow_rounding: bool) -> tuple[IntegralEstimate, bool]:
        """Refine as the base class does, or by cubature alone if there are `features`."""
        if not self.features:
            return super().converge(rtol, allow_rounding=allow_rounding)
        best, charts = IntegralEstimate(math.nan, math.inf, 1.0), self._list_charts()
        has_cubature = len(charts[0][1].lengths) <= MAX_CUBATURE_DIMENSION
        if has_cubature and all(feature.is_isolated for feature in self.features):
            estimates = iterate_cubature(charts, self._evaluate_integrand, self._max_points, self.features)
            for estimate in _stop_at_invalid_points(estimates):
                # The errors of the boxes along a film are not independent.
                candidate = estimate._replace(error=DIFFERENCE_FACTOR * estimate.error)
                if candidate.error <= rtol * candidate.magnitude:
                    return candidate, True
                best = min(best, candidate, key=lambda other: other.error)
        return best, False

    def compute_terms(self, rule: Rule, rng: np.random.Generator, shift: Any = 0.0) -> np.ndarray:
        nodes = (rule.interior if self._part is None else rule.boundary)(self._domain, rng)
        return nodes.weights * self._evaluate_integrand(nodes, shift)

    def _evaluate_integrand(self, nodes: Nodes, shift: Any = 0.0) -> np.ndarray:
        values = np.zeros(len(nodes.points))
        in_part = slice(None) if self._part is None else self._part.select_nodes(self._domain, nodes)
        points = nodes.points[in_part]
        if len(points):
            jets = self._evaluate_jets(points.T, self._order, shift)
            values[in_part] = sample_density(self._evaluate_row, points, jets)
        return values

    def _list_charts(self) -> list[tuple[int, Chart]]:
        if self._part is None:
            return super()._list_charts()
        return list(enumerate(self._domain.boundary_charts()))

    def _list_deterministic_methods(self) -> list[Iterator[IntegralEstimate]]:
        methods = super()._list_deterministic_methods()
        charts = self._list_charts()
        if 1 <= len(charts[0][1].lengths) <= MAX_CUBATURE_DIMENSION:
            methods.insert(0, iterate_cubature(charts, self._evaluate_integrand, self._max_points))
        return methods

    def _build_term_sampler(self, rng: np.random.Generator) -> Callable[[int], np.ndarray]:
        if self._rule.is_masked(self._domain) or self._rule.is_graded(self._domain):
            return super()._build_term_sampler(rng)
        samplers = [ImportanceSampler(*indexed_chart) for indexed_chart in self._list_charts()]
        # The counts stay powers of two.
        divide_count = lambda point_count: max(1, point_count >> (len(samplers) - 1).bit_length())
        for sampler in samplers:
            sampler.adapt(self._evaluate_integrand, divide_count(ADAPTATION_SAMPLE_COUNT), rng)

        def sample_terms(point_count: int) -> np.ndarray:
            chart_nodes = (sampler.draw_nodes(divide_count(point_count), rng) for sampler in samplers)
            return np.concatenate([nodes.weights * self._evaluate_integrand(nodes) for nodes in chart_nodes])

        return sample_terms


class FluxIntegral(QuadratureFunctional):
    """This is the functional of `Solution.flux`. The base class takes the other arguments."""

    def __init__(self, problem: Problem, *functional_arguments: Any) -> None:
        super().__init__(*functional_arguments)
        self._problem = problem
        self._max_rule_points = min(self._max_rule_points, MAX_FLUX_RULE_POINTS)

    def compute_terms(self, rule: Rule, rng: np.random.Generator, shift: Any = 0.0) -> np.ndarray:
        assert self._part is not None
        evaluate_jets = functools.partial(self._evaluate_jets, shift=shift)
        return compute_flux_terms(self._part, self._problem, evaluate_jets, rule, rng)


def _build_rng(level: int, stream: int) -> np.random.Generator:
    return np.random.default_rng([level, stream, 1])


def _stop_at_invalid_points(estimates: Iterator[IntegralEstimate]) -> Iterator[IntegralEstimate]:
    """End a method whose new points give NaN, as `sqrt(u)` does next to a boundary where u is zero."""
    try:
        yield from estimates
    except ValueError:
        return
