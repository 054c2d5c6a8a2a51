"""The tuning values that the discretizations on products share."""

import dataclasses
import math
from collections.abc import Sequence

from fnm_jax.context.solve_context import SolveContext
from fnm_jax.discretization.separable.point_values import PointControl
from fnm_jax.discretization.separable.spaces import MeshRefiner
from fnm_jax.discretization.separable.terms import SeparableForm
from fnm_jax.linalg.trains.alternating import SweepOptions
from fnm_jax.linalg.trains.cross import CrossApproximator
from fnm_jax.linalg.trains.functions import AxisMesh, FunctionTrain, merge_meshes
from fnm_jax.linalg.trains.networks import extract_function

# The name that `Solution.stats` reports.
FORMULATION = "separable Galerkin"


@dataclasses.dataclass(frozen=True)
class SeparableOptions:
    """The tuning values of the separable discretization.

    Attributes:
        approximator: compresses the data.
        refiner: refines the meshes.
        point_control: keeps the values at interior points accurate.
        max_rank: the limit on the rank, unless `neurons` is lower.
        max_contrast: a diffusion whose mean exceeds its minimum by more is refused. The sweeps and the
            estimate degrade with that ratio.
        min_enrichment_rank, enrichment_fraction: a sweep raises the rank by this number, or by this fraction.
        data_margin: the data's first relative tolerance is this fraction of `rtol`.
        default_data_rtol: it is this value if the solve has no `rtol`.
        max_data_fraction: the data is compressed again if its error takes more of the tolerance.
        truncation_fraction: truncation may at first remove this fraction of the allowed error.
        tail_ratio: the highest modes may have this multiple of what truncation may remove.
        max_reduction: one step aims at no smaller fraction of the current error.
        slow_ratio: after a step that leaves more of the error, truncation removes a quarter as much.
        max_slow_steps: the solve has stagnated if this many steps together are that slow.
        safety_factor: multiplies each estimate, for the error outside the enriched space.
    """

    approximator: CrossApproximator = CrossApproximator()
    refiner: MeshRefiner = MeshRefiner()
    point_control: PointControl = PointControl()
    max_rank: int = 96
    max_contrast: float = math.inf
    min_enrichment_rank: int = 2
    enrichment_fraction: float = 0.2
    data_margin: float = 0.01
    default_data_rtol: float = 1e-9
    max_data_fraction: float = 0.3
    truncation_fraction: float = 0.1
    tail_ratio: float = 3.0
    max_reduction: float = 0.03
    slow_ratio: float = 0.6
    max_slow_steps: int = 4
    safety_factor: float = 1.3

    def get_data_rtol(self, context: SolveContext) -> float:
        """Return the first relative tolerance of the compression."""
        return self.data_margin * min(context.criteria.rtol, self.max_reduction) or self.default_data_rtol

    def get_max_rank(self, context: SolveContext) -> int:
        return min(self.max_rank, context.criteria.neurons or self.max_rank)

    def build_sweep_options(self, context: SolveContext, rank: int, atol: float) -> SweepOptions:
        """Return the settings of a sweep from this `rank`, whose truncation may remove `atol` in all."""
        return SweepOptions(
            atol / math.sqrt(context.problem.domain.dimension),
            max(self.min_enrichment_rank, round(self.enrichment_fraction * rank)),
            self.get_max_rank(context),
            context.monitor.check_deadline,
        )

    def build_initial_meshes(self, form: SeparableForm, start: FunctionTrain | None = None) -> list[AxisMesh]:
        """Return meshes that suit the data of `form`, and that represent `start`."""
        axes = range(len(form.operator_terms[0].weights))
        meshes = [self.refiner.build_initial_mesh(form.merge_data_meshes(axis)) for axis in axes]
        return meshes if start is None else [*map(merge_meshes, zip(meshes, start.meshes, strict=True))]

    def build_first_meshes(self, context: SolveContext, form: SeparableForm) -> list[AxisMesh]:
        """Return the initial meshes, with those of the solve's `start`."""
        return self.build_initial_meshes(
            form, None if context.start is None else extract_function(context.start.network)
        )

    def is_slow(self, errors: Sequence[float], step_count: int = 1) -> bool:
        """Return whether the last `step_count` of `errors` have made too little progress."""
        return not min(errors[-step_count:]) < self.slow_ratio * min(errors[:-step_count], default=math.inf)

    def get_truncation_tolerance(self, errors: Sequence[float], l2_error: float, reduction: float) -> float:
        """Return the L² norm that truncation may remove in the next step.

        Args:
            errors: a measure of the error after each step so far.
            l2_error: the current L² error.
            reduction: the factor by which that must fall to meet the tolerance.
        """
        slow_count = sum(self.is_slow(errors[: end + 1]) for end in range(len(errors)))
        return (
            self.truncation_fraction / 4**slow_count * l2_error * min(max(reduction, self.max_reduction), 1)
        )
