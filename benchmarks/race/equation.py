"""Convert a problem to the nondimensional coefficient functions that the other solvers take.

The equation is −∇·(a∇u) + b·∇u + cu + s sinh u = f, or D²:(aD²u) + cu = f. Its coordinates y are centered,
and span [−1, 1] along the longest axis. It is divided by the mean of a.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import fnm_jax as fnm
from benchmarks.published import Function
from benchmarks.race.problems import RaceCase, as_function
from benchmarks.race.records import UnsupportedProblemError
from fnm_jax.networks.network import iterate_chunks
from fnm_jax.quadrature.rule import Nodes

CHUNK_POINT_COUNT = 1024  # The number of points in each compiled call of a `Field`.


class Field:
    """This class evaluates a function of one point on arrays of shape (points, d), compiling it once."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self._compiled = jax.jit(jax.vmap(function))

    def __call__(self, points: np.ndarray) -> np.ndarray:
        chunk_values = [self._compiled(*chunk) for chunk in iterate_chunks(CHUNK_POINT_COUNT, points)]
        return np.concatenate(chunk_values)[: len(points)]  # The last chunk is padded.

    @functools.cached_property
    def gradient(self) -> "Field":
        return Field(jax.jacfwd(self.function))

    def derivative(self, order: int) -> "Field":
        return self.gradient.derivative(order - 1) if order else self


class TraceCondition(NamedTuple):
    """The boundary condition on one normal derivative w of u. Each field has shape (nodes,).

    Where `is_essential` is True, w = `value`. Elsewhere, the conjugate natural boundary operator plus
    `robin_coefficient` · w equals `value`.
    """

    is_essential: np.ndarray
    robin_coefficient: np.ndarray
    value: np.ndarray


class ScaledEquation:
    """This class holds the coefficients and the exact solution of a case in scaled coordinates.

    Attributes:
        length_scale: The largest half-width of the domain.
        diffusion_scale: The mean magnitude of the diffusion coefficient.
        points: The points on which the error is measured, in scaled coordinates.
        point_loads: The scaled position and strength of each point load.
    """

    def __init__(self, case: RaceCase) -> None:
        self.case = case
        self.problem = case.problem
        self.domain = case.problem.domain
        self.dimension = case.dimension
        self.order = case.order
        self.length_scale = float(self.domain.half_widths.max())
        self.points = self.to_scaled(case.points)
        diffusion, advection, reaction, source, sinh_coefficient = _extract_coefficients(case.problem)
        diffusion_values = Field(diffusion)(case.points[:CHUNK_POINT_COUNT])
        self.diffusion_scale = float(
            np.abs(diffusion_values).reshape(CHUNK_POINT_COUNT, -1).max(axis=1).mean()
        )
        self.exact = self._build_scaled_field(case.exact, 1)
        self.diffusion = self._build_scaled_field(diffusion, self._get_scale_factor(0))
        self.advection = self._build_scaled_field(advection, self._get_scale_factor(1))
        self.reaction = self._build_scaled_field(reaction, self._get_scale_factor(self.order))
        self.source = self._build_scaled_field(source, self._get_scale_factor(self.order))
        self.sinh_coefficient = sinh_coefficient * self._get_scale_factor(self.order)
        self.point_loads = [
            (
                self.to_scaled(load.position),
                load.strength * self._get_scale_factor(self.order - self.dimension),
            )
            for load in case.problem.point_loads
        ]

    def to_scaled(self, x: np.ndarray) -> np.ndarray:
        return (x - self.domain.center) / self.length_scale

    def to_original(self, y: np.ndarray) -> np.ndarray:
        return self.domain.center + self.length_scale * y

    def evaluate_conditions(self, nodes: Nodes) -> list[TraceCondition]:
        """Return the scaled boundary conditions, one for each order of normal derivative.

        `nodes` are boundary nodes in the problem's original coordinates. Periodic faces get Dirichlet
        conditions from the exact solution.
        """
        node_count = len(nodes.points)
        trace_count = self.order // 2
        conditions = [
            TraceCondition(np.zeros(node_count, bool), np.zeros(node_count), np.zeros(node_count))
            for _ in range(trace_count)
        ]
        for condition in self.problem.boundary:
            mask = condition.select_nodes(self.domain, nodes)
            if not mask.any():
                continue
            for k, trace in condition.traces(nodes.points[mask], nodes.normals[mask], trace_count).items():
                is_essential, robin_coefficient, value = conditions[k]
                if trace.quadratic_weight is None:
                    is_essential[mask] = True
                    value[mask] = trace.target * self.length_scale**k
                else:
                    robin_coefficient[mask] = trace.quadratic_weight * self._get_scale_factor(
                        self.order - 1 - 2 * k
                    )
                    robin_data = trace.load + trace.quadratic_weight * trace.target
                    value[mask] = robin_data * self._get_scale_factor(self.order - 1 - k)
        is_periodic = self.problem.is_periodic(nodes)
        if is_periodic.any():
            conditions[0].is_essential[is_periodic] = True
            conditions[0].value[is_periodic] = self.exact(self.to_scaled(nodes.points[is_periodic]))
        return conditions

    def _get_scale_factor(self, power: int) -> float:
        """Return the factor that nondimensionalizes a coefficient: length_scale**power / diffusion_scale."""
        return self.length_scale**power / self.diffusion_scale

    def _build_scaled_field(self, function: Function, scale_factor: float) -> Field:
        return Field(lambda y: scale_factor * function(self.to_original(y)))


def _extract_coefficients(
    problem: fnm.Elliptic | fnm.Energy,
) -> tuple[Function, Function, Function, Function, float]:
    """Return the coefficients a, b, c, f and s of the module docstring, in the original coordinates."""
    zero_vector = np.zeros(problem.domain.dimension)
    if isinstance(problem, fnm.Elliptic):
        advection = zero_vector if problem.advection is None else problem.advection
        source = lambda x: sum((as_function(part)(x) for part in problem.sources), jnp.zeros(()))
        return *map(as_function, (problem.diffusion, advection, problem.reaction)), source, 0.0
    density_derivative = lambda x, u: jax.grad(problem.density, 1)(x, u, zero_vector)
    test_point = problem.domain.center + 0.1 * problem.domain.half_widths
    if not np.isclose(density_derivative(test_point, 2.0) - density_derivative(test_point, 0.0), np.sinh(2)):
        raise UnsupportedProblemError("sinh u is the only nonlinear term that is implemented for this solver")
    diffusion = lambda x: jax.hessian(problem.density, 2)(x, 0.0, zero_vector)[0, 0]
    return diffusion, as_function(zero_vector), as_function(0), lambda x: -density_derivative(x, 0.0), 1.0
