"""Structural type checks for problems and solutions.

Their methods `plot`, `export` and `_repr_html_` call this package and `plots`, which therefore import their
classes only for annotations.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol, TypeGuard, runtime_checkable

if TYPE_CHECKING:
    from fnm_jax.problems.plate import Plate
    from fnm_jax.problems.problem import Problem
    from fnm_jax.solution.solution import Solution


@runtime_checkable
class _ProblemProtocol(Protocol):
    domain: Any
    half_order: int
    boundary_energies: Any


@runtime_checkable
class _SolutionProtocol(Protocol):
    network: Any
    history: Any
    jets: Any


def is_problem(value: Any) -> TypeGuard[Problem]:
    """Return whether `value` has the attributes of a `Problem`."""
    return isinstance(value, _ProblemProtocol)


def is_plate(problem: Problem) -> TypeGuard[Plate]:
    """Return whether `problem` is a `Plate`, the only problem whose leading coefficient is a rigidity."""
    return getattr(problem, "diffusion_name", None) == "rigidity"


def is_solution(value: Any) -> TypeGuard[Solution]:
    """Return whether `value` has the attributes of a `Solution`."""
    return isinstance(value, _SolutionProtocol)
