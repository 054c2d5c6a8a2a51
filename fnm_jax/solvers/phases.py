"""Which discretizations a solve runs, and in which order, where the options leave that open.

Those that few solves need are imported where they are built, which shortens the first solve.
"""

import dataclasses
from typing import Any

import numpy as np

from fnm_jax.context.methods import OrthogonalGreedy, RelaxedGreedy
from fnm_jax.context.solve_context import SolveContext
from fnm_jax.context.warm_start import WarmStart, reject_start
from fnm_jax.dictionaries.dictionary import AbstractDictionary
from fnm_jax.dictionaries.products import Product
from fnm_jax.discretization.collocation.discretization import (
    CollocationDiscretization,
)
from fnm_jax.discretization.grid.discretization import GridDiscretization
from fnm_jax.discretization.interface import Discretization
from fnm_jax.domains.box import Box
from fnm_jax.domains.samples import Samples
from fnm_jax.estimators.report import ErrorReport
from fnm_jax.forms.terms import Nonlinear
from fnm_jax.problems.densities import is_concave_at_zero
from fnm_jax.quadrature.automatic import PROBE_RULE
from fnm_jax.runtime.device_profile import get_device_profile
from fnm_jax.solvers.adaptive import Phase
from fnm_jax.solvers.features import find_unsampled_feature
from fnm_jax.solvers.grid import select_plan
from fnm_jax.solvers.options import SolveOptions
from fnm_jax.solvers.systems import build_system_discretization
from fnm_jax.strong_form.analysis import CollocationUnavailableError

# The smallest relative error of collocation that the Galerkin fallback can improve on, by dimension.
MIN_FALLBACK_ERRORS = {1: 1e-7, 2: 1e-4, 3: 3e-3}
# From this width on, an analytic dictionary is fitted by collocation even without a tolerance.
MIN_ANALYTIC_NEURONS = 64
# The fallback is skipped if a small feature of the data falls between this many uniform points.
MAX_FALLBACK_POINTS = 2**16


def select_phases(context: SolveContext, options: SolveOptions) -> list[Phase]:
    """Return the phases of one solve. Products come first where they suit the problem."""
    if not (isinstance(context.problem.domain, Box) or isinstance(options.dictionary, Product)):
        return _select_sampled_phases(context, options)
    from fnm_jax.solvers.products import add_product_phase

    return add_product_phase(context, options, _select_sampled_phases)


def _select_sampled_phases(context: SolveContext, options: SolveOptions) -> list[Phase]:
    """Return the phases on sampled points: collocation where it applies, then the Galerkin form."""
    domain = context.problem.domain
    if isinstance(domain, Samples):
        from fnm_jax.discretization.empirical.discretization import build_empirical_discretization

        parts = options.dictionary, options.method, options.quadrature
        return [Phase(lambda _: build_empirical_discretization(context, domain, *parts))]
    if context.system_analysis is not None:
        return [Phase(lambda _: build_system_discretization(context, options, is_standalone=True))]
    plan = select_plan(context.problem, options)
    if plan is not None:
        return [Phase(lambda _: GridDiscretization(context, plan))]
    if context.start:
        return _select_resumed_phases(context, context.start, options)
    is_preferred = context.criteria.has_tolerance or any(feature.is_hidden for feature in context.features)
    is_preferred |= _is_wide_and_analytic(context, options)
    collocation = build_collocation(context, options, is_preferred=is_preferred, is_standalone=True)
    if collocation is None:
        return [Phase(lambda _: _build_galerkin(context, options, options.dictionary))]
    return [Phase(lambda _: collocation), _build_fallback_phase(context, options, options.dictionary)]


def _select_resumed_phases(context: SolveContext, start: WarmStart, options: SolveOptions) -> list[Phase]:
    """Continue in the formulation that produced `start`, where the options and the problem allow that."""
    problem, cold_context = context.problem, dataclasses.replace(context, start=None)
    is_relaxed = isinstance(options.method, RelaxedGreedy)
    build_elements = lambda dictionary: dictionary.build_elements(
        problem.domain, problem.half_order, bounded=is_relaxed
    )
    if options.dictionary is not None:
        start.require_dictionary(options.dictionary, build_elements(options.dictionary))
    collocation = build_collocation(context, options, is_preferred=start.from_collocation, is_standalone=True)
    if collocation and collocation.accepts_start:
        return [
            Phase(lambda _: collocation),
            _build_fallback_phase(cold_context, options, options.dictionary),
        ]
    if collocation and start.from_collocation and options.dictionary is None and options.quadrature is None:
        # The new data has other subdomains. The library chose them, so that is no error of the user's.
        return select_phases(cold_context, options)
    if _requires_collocation(options):
        reject_start("cannot be continued in the residual form. Leave `method` out, or pass its `dictionary`")
    dictionary = options.dictionary or start.dictionary
    if dictionary is None:
        reject_start(
            "has neurons that this solve cannot use. If they are your own, pass their `dictionary`. If the "
            "library chose them, leave out `method` and `quadrature`, and keep the data as smooth"
        )
    try:
        elements = build_elements(dictionary)
    except ValueError:
        order = 2 * problem.half_order
        reject_start(f"has neurons of {dictionary}, which is not smooth enough for order {order}")
    _require_within_bound(start, options)
    context = dataclasses.replace(context, start=start.require_dictionary(dictionary, elements))
    galerkin = Phase(lambda _: _build_galerkin(context, options, dictionary))
    collocation = build_collocation(
        cold_context, options, is_preferred=context.criteria.has_tolerance, is_standalone=True
    )
    if collocation is None:
        return [galerkin]
    return [
        galerkin._replace(stops_at_first_report=True),
        Phase(lambda _: collocation),
        _build_fallback_phase(context, options, dictionary),
    ]


def _require_within_bound(start: WarmStart, options: SolveOptions) -> None:
    bound = options.method.bound if isinstance(options.method, RelaxedGreedy) else None
    norm = np.abs(start.network.coefficients).sum()
    if bound and norm > (1 + 1e-4) * bound:
        reject_start(f"has coefficients with an ℓ¹ norm of {norm:.6g}, which is above `bound` = {bound:g}")


def _is_wide_and_analytic(context: SolveContext, options: SolveOptions) -> bool:
    """Return whether collocation is tried at a set width, where the Galerkin form would be very slow."""
    is_analytic = options.dictionary is not None and options.dictionary.analytic
    is_open = options.quadrature is None and options.method is None and context.start is None
    is_low_dimensional = context.problem.domain.dimension in MIN_FALLBACK_ERRORS
    return (
        is_analytic
        and is_open
        and is_low_dimensional
        and (context.criteria.neurons or 0) >= MIN_ANALYTIC_NEURONS
    )


def _requires_collocation(options: SolveOptions) -> bool:
    return isinstance(options.method, OrthogonalGreedy) and options.method.form == "residual"


def build_collocation(
    context: SolveContext, options: SolveOptions, *, is_preferred: bool, is_standalone: bool = False
) -> CollocationDiscretization | None:
    """Return the collocation discretization if the options require it, or allow it and it `is_preferred`."""
    if context.system_analysis is not None:
        return build_system_discretization(context, options, is_standalone=is_standalone)
    method, dictionary = options.method or OrthogonalGreedy(), options.dictionary
    if isinstance(method, RelaxedGreedy):
        return None
    is_analytic = dictionary is None or dictionary.analytic
    # With the library's dictionary, a given rule selects the Galerkin form on ReLU neurons.
    has_usable_rule = options.quadrature is None or dictionary is not None
    is_allowed = method.form is None and method.selection is None and has_usable_rule
    if not (_requires_collocation(options) or (is_preferred and is_analytic and is_allowed)):
        return None
    max_neurons = context.criteria.neurons or get_device_profile().max_neurons
    try:
        return CollocationDiscretization(
            context, dictionary, options.quadrature, method.refine, max_neurons, is_standalone
        )
    except CollocationUnavailableError as error:
        if _requires_collocation(options):
            raise ValueError(f"`form` cannot be 'residual' here: {error}. Use the weak form.") from None
        return None


def _build_galerkin(
    context: SolveContext, options: SolveOptions, dictionary: AbstractDictionary | None
) -> Discretization[Any]:
    from fnm_jax.discretization.galerkin.discretization import build_galerkin_discretization

    method = options.method or OrthogonalGreedy()
    return build_galerkin_discretization(context, dictionary, method, options.quadrature)


def _build_fallback_phase(
    context: SolveContext, options: SolveOptions, dictionary: AbstractDictionary | None
) -> Phase:
    """Return the Galerkin phase that follows collocation, if the solution may be too rough for that."""
    problem, max_dimension = context.problem, max(MIN_FALLBACK_ERRORS)

    def build(best: ErrorReport | None) -> Discretization[Any] | None:
        if best is None or _requires_collocation(options):
            return None
        if not (context.criteria.has_tolerance or _is_wide_and_analytic(context, options)):
            return None
        if find_unsampled_feature(context.features, (), MAX_FALLBACK_POINTS):
            return None
        dimension = problem.domain.dimension
        may_be_rough = problem.has_finite_energy and (dimension <= max_dimension or problem.has_branches())
        is_accurate = best.error <= MIN_FALLBACK_ERRORS[min(dimension, max_dimension)] * best.centered_norm
        if (is_accurate and best.error < np.inf) or not may_be_rough or not _suits_galerkin(context):
            return None
        return _build_galerkin(context, options, dictionary)

    return Phase(build)


def _suits_galerkin(context: SolveContext) -> bool:
    """Return whether the energy is convex, and no resonance can hide from the hierarchical estimate."""
    if context.stability.mode_count and not context.stability.lower_bound:
        return False
    terms = context.reseed(0).sample(PROBE_RULE).terms
    return not any(isinstance(term, Nonlinear) and is_concave_at_zero(term) for term in terms)
