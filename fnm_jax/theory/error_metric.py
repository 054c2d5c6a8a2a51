"""The error that a convergence study reports."""

from typing import Any

import numpy as np

from fnm_jax.inputs.data import validate_data
from fnm_jax.problems.fit import Fit, Regression
from fnm_jax.problems.problem import Problem
from fnm_jax.solution.norms import parse_norm_order
from fnm_jax.solution.solution import Solution
from fnm_jax.theory.networks import NetworkResult, get_function


class ErrorMetric:
    """The root mean square error of a list of solutions, or of their estimates if `exact` is None.

    Attributes:
        exact: the reference solution, or None.
        half_order: m, for a problem of order 2m.
        norm: the name of the norm, as in `Solution.error`.
        label: the name of the quantity in tables and plots.
        derivative_order: the highest derivative order in the norm.
        has_theoretical_bound: whether the theorems, which are stated in Hᵐ, bound this norm.
    """

    def __init__(self, problem: Problem | None, exact: Any, norm: str | None) -> None:
        if exact is None and isinstance(problem, Fit) and not isinstance(problem, Regression):
            exact = problem.target
        if exact is None and norm is not None:
            raise ValueError(f"`norm` = {norm!r} requires `exact`: the exact or a reference solution.")
        self.exact = get_function(exact) if isinstance(exact, NetworkResult) else exact
        self.half_order = 0 if problem is None else problem.half_order
        default_norm = f"H{self.half_order}" if self.half_order else "L2"
        self.norm = default_norm if norm is None else norm
        # Validate the arguments of `Solution.error` before the solves, which are slow.
        norm_order = parse_norm_order(self.norm)
        if exact is None:
            self.label = "estimated relative error"
            self.derivative_order = 0
        else:
            validate_data("exact", exact)
            self.label = f"{self.norm} error"
            self.derivative_order = self.half_order if norm_order is None else norm_order
        self.has_theoretical_bound = self.derivative_order <= self.half_order

    def __call__(self, solutions: list[Solution]) -> float:
        errors = [
            u.error_estimate if self.exact is None else u.error(self.exact, self.norm) for u in solutions
        ]
        return float(np.sqrt(np.mean(np.square(errors))))
