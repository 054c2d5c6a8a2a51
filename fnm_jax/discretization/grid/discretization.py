"""The eager solve on a grid, which takes one level in each step."""

import dataclasses
import itertools

import jax
import numpy as np

from fnm_jax.context.rounding_error import ROUNDING_MARGIN
from fnm_jax.context.solve_context import SolveContext
from fnm_jax.discretization.grid.plan import GridPlan
from fnm_jax.discretization.grid.refinement import GridIterate, compute_relative_error, solve_level
from fnm_jax.discretization.grid.sampling import GridSampler
from fnm_jax.discretization.interface import Discretization
from fnm_jax.estimators.report import ErrorReport
from fnm_jax.networks.network import Network
from fnm_jax.problems.features.search import SmallFeature
from fnm_jax.solution.records import HistoryEntry

FORMULATION = "Galerkin on a grid"


@dataclasses.dataclass(frozen=True)
class GridState:
    """The levels solved so far.

    Attributes:
        index: that of the last level solved.
        iterate: its solution.
        entries: the solutions that have an error estimate, and `errors` their absolute errors.
    """

    index: int
    iterate: GridIterate
    entries: tuple[HistoryEntry, ...] = ()
    errors: tuple[float, ...] = ()


class GridDiscretization(Discretization[GridState]):
    """The Galerkin form on the nested spline spaces of `plan`.

    Attributes:
        optimism: the solve gives up if the remaining levels would miss the tolerance even with the
            logarithm of the best reduction so far multiplied by this.
        min_reduction: near the rounding error, it gives up unless a level multiplies the error by this.
        max_resolved_error: above this relative error the rate may still rise abruptly, as for waves.
    """

    formulation = FORMULATION
    optimism = 1.5
    min_reduction = 0.5
    max_resolved_error = 0.1

    def __init__(self, context: SolveContext, plan: GridPlan) -> None:
        self._context = context
        self._plan = plan
        self._sampler = GridSampler(plan, context.criteria)
        first_indices = [self._find_resolving_level(feature) for feature in context.features]
        pairs = zip(context.features, first_indices, strict=True)
        self.covered_features = tuple(feature for feature, index in pairs if index is not None)
        self._first_index = max([1, *filter(None, first_indices)])

    def _find_resolving_level(self, feature: SmallFeature) -> int | None:
        """Return the index of the first level whose error estimate sees `feature`, or None."""
        levels = range(1, len(self._plan.levels))
        return next((index for index in levels if self._plan.resolves_feature(index, feature)), None)

    def init(self) -> GridState:
        return GridState(0, self._solve_level(0, None))

    def step(self, state: GridState) -> GridState:
        monitor, index = self._context.monitor, state.index + 1
        monitor.check_deadline()
        iterate = self._solve_level(index, state.iterate)
        if index < self._first_index:
            return GridState(index, iterate)
        elements = self._plan.build_elements(index)
        parameters = elements.build_parameters(np.asarray(iterate.coefficients, float))
        monitor.update_progress(len(parameters))
        network = Network(elements, parameters, np.ones(len(parameters)))
        entry = HistoryEntry(network, np.nan, float(compute_relative_error(iterate)))
        error = np.nan_to_num(self._sampler.norm_scale * float(iterate.error), nan=np.inf, posinf=np.inf)
        return GridState(index, iterate, (*state.entries, entry), (*state.errors, float(error)))

    def _solve_level(self, index: int, coarse: GridIterate | None) -> GridIterate:
        system, tolerance = self._sampler.sample_system(index), self._sampler.build_tolerance(index)
        norm = self._context.criteria.norm
        iterate = jax.device_get(
            solve_level(self._plan.build_space(index), system, coarse, tolerance, norm=norm)
        )
        if not iterate.is_valid:
            raise ValueError(
                "The problem has no solution: without a Dirichlet or Robin condition or a `reaction`, "
                "`source` and the boundary flux must balance. Or the data overflows."
            )
        return iterate

    def get_report(self, state: GridState) -> ErrorReport | None:
        if not state.entries:
            return None
        errors, scale = np.array(state.errors), self._sampler.norm_scale
        centered_norm = scale * float(state.iterate.centered_norm)
        rounding_floor = scale * float(state.iterate.rounding_floor)
        remaining_count = len(self._plan.levels) - 1 - state.index
        tolerance = self._context.criteria.compute_tolerance(centered_norm)
        has_slowed = len(errors) > 1 and errors[-1] > self.min_reduction * errors[-2]
        is_noise = errors[-1] <= ROUNDING_MARGIN * rounding_floor and (
            has_slowed or tolerance < rounding_floor
        )
        is_hopeless = is_noise or self._is_hopeless(state, tolerance, remaining_count)
        is_stagnated = self._context.criteria.has_tolerance and bool(is_hopeless)
        # A later level is the more accurate, even where a coincidence made an earlier change smaller.
        best = len(errors) - 1 if np.isfinite(errors[-1]) else int(errors.argmin())
        point_count = self._plan.levels[state.index].point_count
        is_final = not remaining_count or not np.isfinite(errors[-1])
        return ErrorReport(
            [*state.entries],
            errors,
            best,
            centered_norm,
            rounding_floor,
            0.0,
            is_stagnated,
            is_final,
            point_count,
        )

    def _is_hopeless(self, state: GridState, tolerance: float, remaining_count: int) -> bool:
        """Return whether the levels converge, but too slowly to reach `tolerance` before they run out."""
        reductions = [fine / coarse for coarse, fine in itertools.pairwise(state.errors) if coarse > 0]
        is_resolved = state.entries[-1].error_estimate < self.max_resolved_error
        if not (remaining_count and len(reductions) > 1 and is_resolved):
            return False
        return state.errors[-1] * min(*reductions, 1) ** (self.optimism * remaining_count) > tolerance

    def explain_failure(self, state: GridState) -> str | None:
        return (
            "The splines on the grid converge too slowly for the limits on their size and on `neurons`. The "
            "likely cause is the number of cells, or cells of high contrast that touch at a corner. "
            "Loosen the tolerance."
        )
