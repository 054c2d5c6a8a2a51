"""The choice among the Galerkin discretizations."""

from typing import Any

from fnm_jax.context.methods import Method, RelaxedGreedy
from fnm_jax.context.solve_context import SolveContext
from fnm_jax.dictionaries.dictionary import AbstractDictionary
from fnm_jax.discretization.galerkin.adaptive_rule import AdaptiveRuleDiscretization
from fnm_jax.discretization.galerkin.base import get_default_dictionary
from fnm_jax.discretization.galerkin.fixed_rule import FixedRuleDiscretization
from fnm_jax.discretization.galerkin.relaxed import RelaxedDiscretization
from fnm_jax.discretization.galerkin.resonance import ResonanceCheck
from fnm_jax.discretization.interface import Discretization
from fnm_jax.estimators.resonance import ResonanceBound
from fnm_jax.quadrature.rule import Rule

# The width limit if only a tolerance is given.
DEFAULT_MAX_NEURONS = 2**10


def build_galerkin_discretization(
    context: SolveContext, dictionary: AbstractDictionary | None, method: Method, rule: Rule | None
) -> Discretization[Any]:
    """Return the discretization that runs `method` in the weak form.

    Args:
        context: the solve.
        dictionary: the user's dictionary, or None for the default.
        method: the orthogonal or the relaxed greedy algorithm.
        rule: the user's quadrature rule, or None to let the library choose and refine one.
    """
    galerkin = _build_unchecked_discretization(
        context, dictionary or get_default_dictionary(context), method, rule
    )
    is_near_resonance = ResonanceBound().compute_weak_amplification(context.stability) > 1
    return ResonanceCheck(context, galerkin) if is_near_resonance else galerkin


def _build_unchecked_discretization(
    context: SolveContext, dictionary: AbstractDictionary, method: Method, rule: Rule | None
) -> Discretization[Any]:
    start_size = context.start.neuron_count if context.start else 0
    max_width = max(context.criteria.neurons or DEFAULT_MAX_NEURONS, start_size)
    form = None if rule is None else context.sample(rule)
    if isinstance(method, RelaxedGreedy):
        return RelaxedDiscretization(context, dictionary, max_width, method.bound, form)
    if form is None:
        return AdaptiveRuleDiscretization(context, dictionary, max_width, method)
    return FixedRuleDiscretization(context, dictionary, max_width, method, form)
