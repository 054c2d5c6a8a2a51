"""Detection of small features that depend on traced values, which no traced plan can resolve."""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

from fnm_jax.inputs.data import Data
from fnm_jax.inputs.programs import run_staged
from fnm_jax.problems.features.outliers import SearchedData
from fnm_jax.problems.features.problem_search import iterate_data_entries
from fnm_jax.problems.features.traced_search import TracedSearch
from fnm_jax.problems.piecewise import Piecewise
from fnm_jax.problems.problem import Problem
from fnm_jax.runtime.arrays import is_traced
from fnm_jax.solution.domain_mask import build_domain_mask
from fnm_jax.solution.traced import TracedSolutionState
from fnm_jax.solvers.traced.partitioning import TracedCoefficient

# These functions also take u. The others are searched on the host, unless a traced value shapes a feature.
STATE_DEPENDENT_FIELDS = {"density", "residual"}

type ResolutionTest = Callable[[SearchedData], bool]


def detect_traced_features(problem: Problem, is_resolved: ResolutionTest | None = None) -> Any:
    """Return whether traced data of `problem`, whose domain is concrete, has a feature between the points.

    The result is False, and not a tracer, if no traced value can form a feature. Data for which
    `is_resolved` is True is not searched.
    """
    get_mask = lambda: build_domain_mask(problem.domain, extrapolate=False)
    flags = (search.detect_feature(get_mask()) for search in _iterate_searches(problem, is_resolved))
    return functools.reduce(operator.or_, flags, False)


def detect_steep_data(problem: Problem) -> Any:
    """Return whether `detect_traced_features` has anything to search. This compiles far less code."""
    return functools.reduce(operator.or_, (search.is_steep for search in _iterate_searches(problem)), False)


def flag_traced_features(
    state: TracedSolutionState, problem: Problem, is_resolved: ResolutionTest | None = None
) -> TracedSolutionState:
    """Return `state`, with the result `invalid_data` if `problem` has a feature between the points."""
    has_feature = run_staged(lambda: detect_traced_features(problem, is_resolved))
    return state.invalidate_if(has_feature) if is_traced(has_feature) or has_feature else state


def _iterate_searches(problem: Problem, is_resolved: ResolutionTest | None = None) -> Iterator[TracedSearch]:
    for name, data, is_boundary, charts in iterate_data_entries(problem):
        for function in _iterate_functions(data):
            searched = SearchedData(function, problem.domain, is_boundary, charts)
            reads_tracers = searched.program is not None and is_traced(searched.program.consts)
            if reads_tracers and not (is_resolved and is_resolved(searched)):
                search = TracedSearch(searched)
                if is_traced(search.is_steep) or (search.is_steep and name in STATE_DEPENDENT_FIELDS):
                    yield search


def _iterate_functions(data: Data) -> Iterator[Any]:
    if isinstance(data, Piecewise):
        for value in data.values:
            yield from _iterate_functions(value)
    elif callable(data):
        yield data.evaluate_on_reference if isinstance(data, TracedCoefficient) else data
