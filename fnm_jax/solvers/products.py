"""When a solve uses the dictionary of products."""

import dataclasses
from collections.abc import Callable
from typing import Any

from fnm_jax.context.methods import OrthogonalGreedy
from fnm_jax.context.solve_context import SolveContext
from fnm_jax.context.warm_start import reject_start
from fnm_jax.dictionaries.products import Product, ProductElements
from fnm_jax.discretization.interface import Discretization
from fnm_jax.discretization.separable.discretization import SeparableDiscretization
from fnm_jax.discretization.separable.options import SeparableOptions
from fnm_jax.discretization.separable.spaces import MeshRefiner
from fnm_jax.discretization.separable.terms import ProductsUnavailableError
from fnm_jax.estimators.report import ErrorReport
from fnm_jax.linalg.trains.cross import CrossApproximator
from fnm_jax.linalg.trains.fibers import FiberInterpolator
from fnm_jax.solvers.adaptive import Phase, Trial
from fnm_jax.solvers.options import SolveOptions

# The automatic choice gives up early on data that needs a higher rank or more cells.
AUTOMATIC_OPTIONS = SeparableOptions(
    CrossApproximator(max_rank=32, is_strict=True, interpolator=FiberInterpolator(max_cells=12)), max_rank=64
)
AUTOMATIC_OPTIONS_3D = SeparableOptions(
    CrossApproximator(max_rank=8, is_strict=True, interpolator=FiberInterpolator(max_cells=2)), max_rank=64
)
# The trial that pauses a slow collocation accepts more.
TRIAL_OPTIONS = SeparableOptions(
    CrossApproximator(max_rank=64, is_strict=True, interpolator=FiberInterpolator(max_cells=6)),
    MeshRefiner(max_modes=160),
    max_rank=64,
    max_contrast=100,
    data_margin=0.1,
)
# In 2D a train is a matrix, so that far more ranks and cells are cheap.
TRIAL_OPTIONS_2D = dataclasses.replace(
    TRIAL_OPTIONS,
    approximator=CrossApproximator(max_rank=96, is_strict=True, interpolator=FiberInterpolator(max_cells=16)),
    max_rank=96,
)
# It is due once collocation has so many neurons, and an error of this multiple of the tolerance.
TRIAL_NEURONS = 256
TRIAL_ERROR_RATIO = 10.0
# In more dimensions, ranks that high make a step take minutes.
MAX_TRIAL_DIMENSION = 4
# Below this `rtol`, rounding often stops products, so they run after the other formulations.
MIN_FIRST_RTOL = 1e-11

PhaseSelector = Callable[[SolveContext, SolveOptions], list[Phase]]


def add_product_phase(
    context: SolveContext, options: SolveOptions, select_others: PhaseSelector
) -> list[Phase]:
    """Return the phases of a solve. `select_others` gives those that use no products."""
    has_product_start = context.start is not None and isinstance(
        context.start.network.elements, ProductElements
    )
    if isinstance(options.dictionary, Product):
        if context.start and not has_product_start:
            reject_start("has neurons that Product() lacks. Pass the `dictionary` that it was solved with")
        discretization = build_requested_discretization(context, options)
        return [Phase(lambda _: discretization)]
    if has_product_start and not options.chosen:
        cold_context = dataclasses.replace(context, start=None)
        phase = _build_automatic_phase(context, _get_widest_options(context))
        return [phase, *select_others(cold_context, options)]
    others = select_others(context, options)
    if context.start or options.chosen or not context.criteria.has_tolerance:
        return others
    problem, dimension = context.problem, context.problem.domain.dimension
    # Up to 3D collocation has elements for jumps and small features.
    if dimension == 1 or (
        dimension <= 3 and (context.features or context.has_jumps or problem.has_branches())
    ):
        return others
    is_tight = 0 < context.criteria.rtol < MIN_FIRST_RTOL
    # The preconditioner of products does not resolve waves.
    if dimension <= MAX_TRIAL_DIMENSION and not (is_tight or context.stability.mode_count):
        others[0] = others[0]._replace(trial=_build_trial(context))
    # In 2D, and for a fit in 3D, a narrow collocation is as quick as products.
    if dimension == 2 or (dimension == 3 and not problem.half_order):
        return others
    phase = _build_automatic_phase(context, AUTOMATIC_OPTIONS_3D if dimension == 3 else AUTOMATIC_OPTIONS)
    return [*others, phase] if is_tight else [phase, *others]


def require_default_method(options: SolveOptions) -> None:
    """Raise a ValueError for an option that `dictionary=Product()` would ignore."""
    method = options.method or OrthogonalGreedy()
    if repr(method) not in (repr(OrthogonalGreedy()), repr(OrthogonalGreedy(form="weak"))):
        raise ValueError(f"`method` cannot be {method} with the `dictionary` Product(). Leave it out.")
    if options.quadrature is not None:
        raise ValueError(
            "`quadrature` has no use with the `dictionary` Product(), whose integrals are exact."
        )


def build_requested_discretization(context: SolveContext, options: SolveOptions) -> SeparableDiscretization:
    require_default_method(options)
    try:
        return SeparableDiscretization(context, SeparableOptions())
    except ProductsUnavailableError as error:
        raise ValueError(f"`dictionary` cannot be Product() here: {error}.") from None


def _build_automatic_phase(context: SolveContext, options: SeparableOptions) -> Phase:
    def build(_: ErrorReport | None) -> Discretization[Any] | None:
        with context.monitor.suspend_deadline():
            return _build_if_available(context, options)

    return Phase(build)


def _get_widest_options(context: SolveContext) -> SeparableOptions:
    """Return the most generous limits with which the library chooses products in this dimension."""
    dimension = context.problem.domain.dimension
    if dimension > MAX_TRIAL_DIMENSION:
        return AUTOMATIC_OPTIONS
    return TRIAL_OPTIONS if dimension > 2 else TRIAL_OPTIONS_2D


def _build_trial(context: SolveContext) -> Trial:
    def is_due(report: ErrorReport) -> bool:
        neuron_count = len(report.entries[report.best].network.coefficients)
        tolerance = context.criteria.compute_tolerance(report.centered_norm)
        return neuron_count >= TRIAL_NEURONS and report.error > TRIAL_ERROR_RATIO * tolerance

    return Trial(is_due, lambda: _build_if_available(context, _get_widest_options(context)))


def _build_if_available(context: SolveContext, options: SeparableOptions) -> SeparableDiscretization | None:
    try:
        # Its own random numbers leave the other phases the same with and without it.
        return SeparableDiscretization(context.reseed(17), options)
    except ProductsUnavailableError:
        return None
