"""The sizes of one stage of the orthogonal greedy algorithm. Within a stage every array keeps its shape."""

import dataclasses
import functools

import jax

from fnm_jax.context.methods import OrthogonalGreedy
from fnm_jax.context.solve_context import SolveContext
from fnm_jax.dictionaries.dictionary import AbstractDictionary
from fnm_jax.enrichment.selection import SearchOptions
from fnm_jax.forms.polynomials import Polynomials, build_polynomials
from fnm_jax.problems.problem import Problem
from fnm_jax.quadrature.automatic import MAX_GAUSS_DIMENSIONS, AutomaticRule

FIRST_STAGE_WIDTH = 128
# Penalties and boundary stabilization shift the operator's eigenvalues. Near a singular operator the shift
# is kept this many times below the stability margin.
STABILITY_SAFETY_FACTOR = 10.0
# The degree of the control variate, by half the order of the equation. It is differentiated m times, which
# amplifies its noise by the degree to the power 2m.
MAX_POLYNOMIAL_DEGREES = {1: 40, 2: 20, 3: 12}
MAX_POLYNOMIAL_DEGREE_AT_HIGHER_ORDER = 8


@dataclasses.dataclass(frozen=True)
class StagePlan:
    """The sizes of one stage, and the budgets that they follow from.

    Attributes:
        problem: the problem.
        dictionary: the dictionary.
        method: the user's choices of selection and refinement.
        has_jumps: whether the leading coefficient is discontinuous.
        width: the number of neurons that the stage grows the network to.
        final_width: the width of the last stage if no earlier one can end the solve, and otherwise zero.
        requested_density: the number of points per neuron, once refinement has raised it.
        stiffness: the weight of the library's penalties, per neuron along one axis.
        first_checkpoint: the smallest width at which the coefficients are solved to full accuracy.
        points_per_neuron: the lowest density of the rule.
        points_per_unknown: the same for variable projection, where each parameter is an unknown.
        buckets_per_neuron: the length of the sketch, per neuron.
        buckets_per_unknown: the same for variable projection.
        min_wide_width: from this width on, products with the basis dominate the cost of a stage.
        coarse_points_per_neuron: the lowest density of the rule in a coarse stage; see `_is_coarse`.
        coarse_buckets_per_neuron: the length of the sketch there.
        rule_refinement_factor: the ratio of the numbers of points of successive rules.
        max_growth_entries: the largest product of points and neurons on which neurons are selected.
        max_projection_entries: the same where only coefficients are solved.
        max_projection_points: the largest number of points on which coefficients are solved.
        max_polynomial_count: the largest dimension of the control variate's space.
        default_refinement_steps: the number of variable projection steps, if `refinement_flops` allows.
        refinement_flops: the budget for them. A stage before `final_width` spends no more than the last.
        max_requested_refinement_steps: the largest number of them with `refine=True`.
        requested_refinement_flops: the budget for those.
    """

    problem: Problem
    dictionary: AbstractDictionary
    method: OrthogonalGreedy
    has_jumps: bool
    width: int = 0
    final_width: int = 0
    requested_density: float = 0
    stiffness: float = 30
    first_checkpoint: int = 16
    points_per_neuron: int = 24
    points_per_unknown: int = 14
    buckets_per_neuron: int = 12
    buckets_per_unknown: int = 4
    min_wide_width: int = 512
    coarse_points_per_neuron: int = 16
    coarse_buckets_per_neuron: int = 5
    rule_refinement_factor: int = 4
    max_growth_entries: float = 2**26
    max_projection_entries: float = 2**28.5
    max_projection_points: int = 2**20
    max_polynomial_count: int = 512
    default_refinement_steps: int = 4
    refinement_flops: float = 1.1e12
    max_requested_refinement_steps: int = 36
    requested_refinement_flops: float = 2.6e11

    @property
    def padded_width(self) -> int:
        """The width that arrays are sized for. Similar widths share it, and so share compiled code."""
        return max(1, -(-self.width // 64)) * 64

    @property
    def capacity(self) -> int:
        """The number of neurons that the arrays hold, which includes those of the look-ahead solution."""
        return self.padded_width + self.padded_width // 4

    @property
    def look_ahead_width(self) -> int:
        """The width of the solution that the error is estimated from."""
        return self.width + self.padded_width // 4

    @functools.cached_property
    def search_options(self) -> SearchOptions:
        """The settings of each greedy round."""
        width = self.padded_width
        block_size = 8 if width <= FIRST_STAGE_WIDTH else 16 if width <= 2 * FIRST_STAGE_WIDTH else 32
        by_energy = self.method.by_energy
        if not self._is_coarse:
            return SearchOptions(block_size, 3 * block_size // 2, 4 * block_size, by_energy)
        # Each round evaluates the whole network twice, so the widest stages take fewer and larger ones.
        block_size = 64 if width >= 2 * self.min_wide_width else block_size
        start_count = 5 * block_size // 4
        return SearchOptions(
            block_size, start_count, 4 * block_size, by_energy, complement_rank=2 * start_count
        )

    @property
    def segment_count(self) -> int:
        """See `Basis.segment_count`. On an accelerator one large product is quicker than several."""
        return 5 if jax.default_backend() == "cpu" else 1

    @property
    def refinement_step_count(self) -> int:
        """The number of variable projection steps at the stage's last checkpoint."""
        refine = self.method.refine
        if refine is False or (refine is None and not self.method.by_energy):
            return 0
        dimension = self._effective_dimension
        step_flops = self._refinement_step_flops
        budget = self.refinement_flops
        if self.width < self.final_width:
            budget = min(budget, dataclasses.replace(self, width=self.final_width)._leading_flops)
        step_count = int(min(self.default_refinement_steps, budget // step_flops))
        if refine:
            max_step_count = self.max_requested_refinement_steps // max(1, dimension - 1) ** 2
            return max(2, step_count, int(min(max_step_count, self.requested_refinement_flops // step_flops)))
        # One step does not justify the larger rule that variable projection needs.
        is_worthwhile = step_count >= 2 and (dimension <= 2 or self.padded_width > FIRST_STAGE_WIDTH)
        return step_count if is_worthwhile else 0

    @property
    def bucket_count(self) -> int:
        """The number of interior buckets of the sketch."""
        if self.refinement_step_count:
            return self._refinement_bucket_count
        return (
            self.coarse_buckets_per_neuron if self._is_coarse else self.buckets_per_neuron
        ) * self.capacity

    @property
    def rule(self) -> AutomaticRule:
        """The rule that neurons are selected on."""
        # At high order the source is large compared with the lowest modes, so its integral needs more digits.
        nodes = 8 if self.dictionary.analytic else 4 if self.problem.half_order < 2 else 6
        return AutomaticRule(int(self._density * self.capacity), nodes)

    @property
    def projection_rules(self) -> list[AutomaticRule]:
        """The successively finer rules on which the coefficients may be solved again."""
        max_points = min(self.max_projection_points, self.max_projection_entries / self.capacity)
        point_counts = (self.rule.points * self.rule_refinement_factor**level for level in range(1, 8))
        return [AutomaticRule(count, self.rule.nodes) for count in point_counts if count <= max_points]

    @property
    def polynomials(self) -> Polynomials:
        """The space of the control variate."""
        domain = self.problem.domain
        degree = MAX_POLYNOMIAL_DEGREES.get(self.problem.half_order, MAX_POLYNOMIAL_DEGREE_AT_HIGHER_ORDER)
        count = min(max(self.padded_width, FIRST_STAGE_WIDTH), self.max_polynomial_count)
        return build_polynomials(domain.center, domain.half_widths, count, degree)

    def list_checkpoints(self, size: int) -> list[int]:
        """Return the widths above `size` at which the coefficients are solved to full accuracy."""
        doublings = (self.first_checkpoint * 2**level for level in range(self.width.bit_length()))
        return [*(width for width in doublings if size < width < self.width), self.width]

    def count_neurons_per_axis(self, size: int) -> float:
        """Return the resolution of a network of `size` neurons."""
        return max(size, 1) ** (1 / self._effective_dimension)

    def increase_width(self, width: int) -> "StagePlan":
        """Return the plan of the next stage, with this one's density if the budget allows it."""
        plan = dataclasses.replace(self, width=width)
        # The error of a Sobol rule decays so slowly that a stage needs the full density of the previous one.
        is_sobol = self._effective_dimension > MAX_GAUSS_DIMENSIONS
        density = self._density if is_sobol and self.width else self.requested_density
        return dataclasses.replace(plan, requested_density=min(density, plan._max_density))

    def refine_rule(self) -> "StagePlan":
        """Return the plan with a finer rule, or this one if the budget does not allow twice the points."""
        # No rule integrates a discontinuity accurately, so there every rule appears to be overfitted.
        if self.has_jumps and self.requested_density > self.points_per_neuron:
            return self
        density = min(self.rule_refinement_factor * self._density, self._max_density)
        return dataclasses.replace(self, requested_density=density) if density >= 2 * self._density else self

    def is_next_stage_undersampled(self, is_rule_too_coarse: bool) -> bool:
        """Return whether the budget allows too few points for a stage of twice the width."""
        budget_fraction = self.rule.points * self.capacity / self.max_growth_entries
        if is_rule_too_coarse:
            return budget_fraction > 1 / 2
        return budget_fraction > 3 / 4 and self._effective_dimension > MAX_GAUSS_DIMENSIONS

    @property
    def _effective_dimension(self) -> int:
        """The dimension that the rate of convergence depends on."""
        return 1 if self.dictionary.axial else self.problem.domain.dimension

    @property
    def _is_coarse(self) -> bool:
        """Whether the stage is wide, has no variable projection, and has a Gauss rule on continuous data.

        Its quadrature error is then far below its approximation error, so it starts with fewer points and
        a shorter sketch, and estimates distances in its search. One dimension is excluded, since there the
        points also limit how close knots can lie.
        """
        is_wide = self.padded_width >= self.min_wide_width
        has_accurate_rule = 1 < self._effective_dimension <= MAX_GAUSS_DIMENSIONS and not self.has_jumps
        return is_wide and has_accurate_rule and not self.refinement_step_count

    @property
    def _refinement_step_flops(self) -> int:
        unknown_count = self._effective_dimension * self.padded_width
        flops_per_bucket = unknown_count * (4 * self.capacity + 2 * unknown_count) + 6 * self.capacity**2
        return self._refinement_bucket_count * flops_per_bucket

    @property
    def _leading_flops(self) -> int:
        """The flops of the stage's variable projection, or else those of one factorization of its basis."""
        factorization_flops = 4 * self.bucket_count * self.capacity**2
        return self.refinement_step_count * self._refinement_step_flops or factorization_flops

    @property
    def _refinement_bucket_count(self) -> int:
        for_unknowns = self.buckets_per_unknown * (self._effective_dimension + 1)
        return max(self.buckets_per_neuron, for_unknowns) * self.capacity

    @property
    def _density(self) -> float:
        density = self.coarse_points_per_neuron if self._is_coarse else self.points_per_neuron
        if self.refinement_step_count:
            density = max(density, self.points_per_unknown * (self._effective_dimension + 1))
        return max(self.requested_density, density)

    @property
    def _max_density(self) -> float:
        twice_refined = self.rule_refinement_factor**2 * self.points_per_neuron
        return min(self.max_growth_entries / self.capacity**2, twice_refined)


def build_initial_plan(
    context: SolveContext, dictionary: AbstractDictionary, method: OrthogonalGreedy
) -> StagePlan:
    """Return the plan of width zero that the first stage's plan is derived from."""
    stiffness = max(StagePlan.stiffness, STABILITY_SAFETY_FACTOR / context.stability_margin)
    return StagePlan(context.problem, dictionary, method, context.has_jumps, stiffness=stiffness)


def list_stage_widths(max_width: int) -> list[int]:
    """Return the width of each stage. They double, and end with `max_width`."""
    doublings = (FIRST_STAGE_WIDTH * 2**level for level in range(max_width.bit_length()))
    # Each stage starts from the look-ahead solution of the previous one, which must be narrower.
    return [*(width for width in doublings if width + width // 4 < max_width), max_width]


def list_remaining_widths(plan: StagePlan, start_size: int, max_width: int) -> list[int]:
    """Return the widths of the stages that follow a warm start of `start_size` neurons, which may be zero."""
    min_width = dataclasses.replace(plan, width=start_size).look_ahead_width if start_size else 0
    return [width for width in list_stage_widths(max_width) if width > min_width]
