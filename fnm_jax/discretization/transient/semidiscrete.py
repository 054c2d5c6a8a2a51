"""The collocation equations of a time-dependent problem, on fixed points and a fixed basis."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.linalg

from fnm_jax.forms.equations import Equations, Tile
from fnm_jax.inputs.data import Data
from fnm_jax.networks.block import DerivativeTables
from fnm_jax.problems.energy import Energy
from fnm_jax.problems.problem import Problem
from fnm_jax.problems.shifted import sample_mass, sample_state
from fnm_jax.problems.systems.equation import Equation
from fnm_jax.runtime.arrays import Array
from fnm_jax.strong_form.analysis import StrongFormAnalysis
from fnm_jax.strong_form.system import CollocationSystem
from fnm_jax.strong_form.tabulation import (
    FixedRule,
    PartialsFunction,
    SampledNorm,
    apply_equations,
    get_row_scales,
    label_rows,
)

INITIAL_NAMES = "initial", "initial_velocity"
# The equations of a linear problem are kept for this many times, which covers the stages of a step.
SAMPLE_CACHE_SIZE = 16


class Evolution(NamedTuple):
    """The problem mass · ∂ₜᵏu + (the residual of `problem`) = 0.

    Attributes:
        problem: a problem, or a function of t that returns one.
        initial_values: the data of u, and for k = 2 of ∂ₜu, at `times[0]`.
        mass: positive data.
        times: increasing, of shape (times,).
        brief_cells: intervals of shape (cells, 2) in which the data jumps, or changes too briefly for a grid.
    """

    problem: Problem | Callable[[float], Problem]
    initial_values: tuple[Data, ...]
    mass: Data
    times: np.ndarray
    brief_cells: np.ndarray = np.zeros((0, 2))

    @property
    def order(self) -> int:
        """The order k in time."""
        return len(self.initial_values)

    @property
    def is_autonomous(self) -> bool:
        return isinstance(self.problem, Problem)

    def get_problem(self, t: float) -> Problem:
        return self.problem if isinstance(self.problem, Problem) else self.problem(float(t))


class SemidiscreteSystem:
    """The weighted residual of an evolution, as a function of time and of coordinates in a basis.

    A *state* has one coordinate for each basis function, and then one for each initial value, so that those
    need no approximation.

    Args:
        evolution: the problem.
        reference: the shifted problem's system, whose row weights are used at all times. Its rule must be a
            `FixedRule`.
        tables: the basis.
        rng: draws any further points. It is copied, so that each time gets the same ones.
        analyses: memoizes the strong form of the problem at each time. Systems of one evolution may share it.

    Attributes:
        reference_equations: those of `reference`. The interior ones come first.
        norm: the L² norm at the interior points.
        values: the values of each state coordinate at those points.
        mass_weights: converts values to the mass term of the interior equations.
    """

    def __init__(
        self,
        evolution: Evolution,
        reference: CollocationSystem,
        tables: DerivativeTables,
        rng: np.random.Generator,
        analyses: dict[float, StrongFormAnalysis],
    ) -> None:
        assert isinstance(reference.rule, FixedRule)
        self.evolution, self.tables, self.reference = evolution, tables, reference
        self._rng, self._analyses = rng, analyses
        self.is_linear = reference.analysis.linear
        self.norm = SampledNorm.from_nodes(reference, reference.rule.interior_nodes)
        points, problem = reference.rule.interior_nodes.points, reference.problem
        pairs = zip(INITIAL_NAMES, evolution.initial_values, strict=False)
        self.values = np.vstack(
            [self.norm.evaluate(tables), *(sample_state(*pair, points, problem).ravel() for pair in pairs)]
        )
        self.reference_equations = reference.sample(copy.deepcopy(rng), 1)
        self._row_scales = [*map(get_row_scales, self.reference_equations)]
        self.mass_weights = self._row_scales[0] * sample_mass(evolution.mass, points, problem).ravel()
        self._labeled_points = dict[bytes, np.ndarray]()
        self._linear_equations = dict[float, Tile]()
        # One sample on repeated points costs far less than several, if each equation belongs to one point.
        self._can_stack_times = evolution.is_autonomous and not self.is_linear and len(self._row_scales) == 2
        # Where only the interior residual is nonlinear, it is evaluated without a linearization.
        self._direct_equation: Equation | None = None
        self._boundary_equations: Equations | None = None
        if self._can_stack_times and isinstance(evolution.problem, Equation):
            self._direct_equation = evolution.problem if evolution.problem.has_linear_boundary else None
        rule = reference.rule
        self._repeat_rule = functools.cache(lambda copies: FixedRule.merge([rule] * copies))

    def replace_evolution(self, evolution: Evolution) -> "SemidiscreteSystem":
        """Return the system of another `evolution` on the same points, with the same basis and weights."""
        return SemidiscreteSystem(evolution, self.reference, self.tables, self._rng, {})

    def evaluate(self, coordinates: np.ndarray) -> np.ndarray:
        """Return the values of the functions or states with these `coordinates` at the points of `norm`."""
        return coordinates @ self.values[: coordinates.shape[-1]]

    def project_initial_value(self, penalty: np.ndarray) -> np.ndarray:
        """Return the coordinates of the L² projection of the initial value, regularized by `penalty`."""
        root_weights = np.sqrt(self.norm.weights)
        rows, target = self.values[: len(penalty)] * root_weights, self.values[len(penalty)] * root_weights
        gram = rows @ rows.T
        regularization = np.trace(gram) * (10 * np.finfo(float).eps * np.eye(len(gram)) + 1e-6 * penalty)
        factors = scipy.linalg.lu_factor(gram + regularization)
        coordinates = scipy.linalg.lu_solve(factors, rows @ target)
        return coordinates + scipy.linalg.lu_solve(factors, rows @ (target - coordinates @ rows))

    def compute_residuals(self, times: np.ndarray, coordinates: np.ndarray, rates: np.ndarray) -> np.ndarray:
        """Return the residuals, of shape (times, equations).

        Args:
            times: shape (times,).
            coordinates: those of u at each time, of shape (times, functions).
            rates: the state ∂ₜᵏu at each time.
        """
        self.tables.block.check_deadline()
        combinations = self._combine(coordinates)
        if self._direct_equation is not None:
            residuals = self._evaluate_equation(self._direct_equation, combinations)
        elif self._can_stack_times:
            residuals = self._compute_spatial_residuals(times[0], _stack_functions(combinations), len(times))
        else:
            pairs = zip(times, combinations, strict=True)
            residuals = np.vstack([self._compute_spatial_residuals(*pair, 1) for pair in pairs])
        residuals[:, : len(self.mass_weights)] += self.evaluate(rates) * self.mass_weights
        return residuals

    def compute_jacobian(self, t: float, coordinates: np.ndarray) -> np.ndarray:
        """Return the derivative of the residual without its mass term, of shape (functions, equations)."""
        equations = self._sample(t, self._combine(coordinates[None])[0])
        rows = (apply_equations(group, self.tables.evaluate_partials) for group in equations)
        triples = zip(equations, rows, self._row_scales, strict=True)
        return np.hstack([part * (scales / get_row_scales(group)) for group, part, scales in triples])

    def _evaluate_equation(self, equation: Equation, functions: list[PartialsFunction]) -> np.ndarray:
        """Return the residual without its mass term for each function: (functions, equations)."""
        assert isinstance(self.reference.rule, FixedRule)
        points = self.reference.rule.interior_nodes.points
        states = np.concatenate([self._evaluate_jets(each, points.T, 2) for each in functions], axis=-1)
        interior = equation.compute_interior_residuals(np.tile(points, (len(functions), 1)), states)
        group = self._boundary_equations
        if group is None or not np.isfinite(np.asarray(group.target)).all():
            group = self._boundary_equations = self._sample(self.evolution.times[0], functions[0])[1]
        boundary = np.vstack([apply_equations(group, function) for function in functions]) - group.target
        parts = interior.reshape(len(functions), -1), boundary / get_row_scales(group)
        return np.hstack([part * scales for part, scales in zip(parts, self._row_scales, strict=True)])

    def _compute_spatial_residuals(
        self, t: float, evaluate_partials: PartialsFunction, copies: int
    ) -> np.ndarray:
        """Return the residual without its mass term on `copies` of the points: (copies, equations)."""
        parts = []
        for group, scales in zip(self._sample(t, evaluate_partials, copies), self._row_scales, strict=True):
            unscaled = (apply_equations(group, evaluate_partials) - group.target) / get_row_scales(group)
            parts.append(unscaled.reshape(copies, -1) * scales)
        return np.hstack(parts)

    def _combine(self, coordinates: np.ndarray) -> list[PartialsFunction]:
        """Return the partials of each combination, from one pass over each table."""
        products = dict[int, np.ndarray]()

        def evaluate_partials(index: int, points: Array, order: int, laplacians: int) -> np.ndarray:
            table = self.tables.evaluate_partials(points, order, laplacians)
            if id(table) not in products:
                products[id(table)] = np.tensordot(coordinates, table, 1)
            return products[id(table)][index : index + 1]

        return [functools.partial(evaluate_partials, index) for index in range(len(coordinates))]

    def _sample(self, t: float, evaluate_partials: PartialsFunction, copies: int = 1) -> Tile:
        """Return the equations at the time `t`, linearized at the function with these partials."""
        t = self.evolution.times[0] if self.evolution.is_autonomous else t
        if t in self._linear_equations:
            return self._linear_equations[t]
        # Without refinement centers the weights cost less, and they are divided out anyway.
        system = dataclasses.replace(
            self.reference,
            analysis=self._analyze(t),
            rule=self._repeat_rule(copies),
            refinement_centers=None,
            linearization_jets=functools.partial(self._evaluate_jets, evaluate_partials),
        )
        has_corner_points = system.problem.half_order > 1
        equations = system.sample(copy.deepcopy(self._rng) if has_corner_points else self._rng, 1)
        if self.is_linear:
            self._linear_equations = dict(
                [*self._linear_equations.items(), (t, equations)][-SAMPLE_CACHE_SIZE:]
            )
        return equations

    def _analyze(self, t: float) -> StrongFormAnalysis:
        if t not in self._analyses:
            problem = self.evolution.get_problem(t)
            dimension = problem.domain.dimension
            self._analyses[t] = self.reference.analysis._replace(
                problem=problem,
                density=problem.trace_density() if isinstance(problem, Energy) else None,
                boundary_densities=tuple(part.trace_density(dimension) for part in problem.boundary_energies),
            )
        return self._analyses[t]

    def _evaluate_jets(
        self, evaluate_partials: PartialsFunction, points: np.ndarray, order: int
    ) -> np.ndarray:
        key, partition = points.tobytes(), self.reference.partition
        if key not in self._labeled_points:
            self._labeled_points[key] = label_rows(partition, points.T)
        jets = np.vstack([evaluate_partials(self._labeled_points[key], j, 0)[0] for j in range(order + 1)])
        count = self.norm.component_count
        return jets if count == 1 else jets.reshape(len(jets), -1, count).transpose(2, 0, 1)


def _stack_functions(functions: list[PartialsFunction]) -> PartialsFunction:
    """Return the function on consecutive copies of some points that is one of `functions` on each copy."""

    def evaluate_partials(points: Array, order: int, laplacians: int) -> np.ndarray:
        first_copy = points[:, : points.shape[1] // len(functions)]
        return np.concatenate([function(first_copy, order, laplacians) for function in functions], axis=-1)

    return evaluate_partials
