"""Run scikit-fem with each applicable element, on a sequence of refined meshes, with each linear solver."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import skfem
from scipy.sparse.linalg import splu

from benchmarks.race import meshes
from benchmarks.race.assembly import BoundaryFacets, FiniteElementSystem, MeshIndependentData
from benchmarks.race.equation import ScaledEquation
from benchmarks.race.point_evaluation import PointEvaluator
from benchmarks.race.problems import RaceCase
from benchmarks.race.records import FEM, Run, Stopwatch, UnsupportedProblemError, select_best_run
from benchmarks.race.targets import get_fem_target_error

CELL_GROWTH_FACTOR = 1.6  # The nominal ratio of the cell counts of successive meshes.
MAX_STAGNANT_MESHES = 5  # Refinement stops after this many meshes without a lower error.
MAX_INVERTED_MESHES = 12  # Refinement stops after more meshes than this have had inverted cells.
MAX_REPEATED_RUN_SECONDS = 0.05  # A faster run is timed REPEAT_COUNT times.
REPEAT_COUNT = 3
EQUAL_ERROR_RATIO = 1.2  # Errors within this ratio count as equal.
MIN_MULTIGRID_DOFS = 2000
MAX_SOLVER_TIME_RATIO = 3  # A linear solver is dropped once it takes this many times as long as the other.


class Element(NamedTuple):
    """A scikit-fem element. `name` is its class name without the prefix "Element"."""

    name: str
    degree: int
    is_tensor_product: bool = False  # Whether it needs quadrilaterals or hexahedra.

    @property
    def has_variable_degree(self) -> bool:
        return self.name in ("LinePp", "QuadP")

    def instantiate(self) -> Any:
        return getattr(skfem, f"Element{self.name}")(*[self.degree] * self.has_variable_degree)

    def __str__(self) -> str:
        return f"{self.name}({self.degree})" if self.has_variable_degree else self.name


# The keys are the dimension and the order of the equation.
ELEMENT_CHOICES = {
    (1, 2): [Element("LineP2", 2), *(Element("LinePp", degree) for degree in (4, 8, 12))],
    (2, 2): [
        *(Element(f"TriP{degree}", degree) for degree in (1, 2, 3, 4)),
        *(Element("QuadP", degree, True) for degree in (4, 6, 8)),
    ],
    (3, 2): [Element("TetP1", 1), Element("TetP2", 2), Element("Hex2", 2, True)],
    (1, 4): [Element("LineHermite", 3)],
    (2, 4): [Element("QuadBFS", 3, True), Element("TriArgyris", 5)],
    (3, 4): [Element("HexC1", 3, True)],
}


def run_contestant(case: RaceCase, time_limit: float, seed: int) -> list[Run]:
    """Return the runs of all applicable elements. `seed` is unused.

    The element whose last run was fastest is refined next, until no element is competitive or the runs
    have taken `time_limit` seconds in total.
    """
    if case.dimension > 3:
        raise UnsupportedProblemError(
            f"scikit-fem has no meshes in more than three dimensions, got {case.dimension}"
        )
    context = _MeshContext(ScaledEquation(case), get_fem_target_error(case.kind, case.rtol))
    elements = ELEMENT_CHOICES[case.dimension, case.order]
    sequences = [
        _RefinementSequence(context, element)
        for element in elements
        if context.uses_structured_grid or not element.is_tensor_product
    ]
    if not sequences:
        raise UnsupportedProblemError("scikit-fem has no tetrahedral element for fourth-order problems")
    collect_runs = lambda: [run for sequence in sequences for run in sequence.runs]
    while sum(run.seconds for run in collect_runs()) < time_limit:
        competitive = [sequence for sequence in sequences if sequence.is_competitive(sequences)]
        if not competitive:
            break
        fastest = min(competitive, key=lambda sequence: sequence.runs[-1].seconds if sequence.runs else 0)
        fastest.refine()
    return collect_runs()


class _MeshContext:
    """This class holds what all elements share: the equation, the target error and the mesh generator."""

    def __init__(self, equation: ScaledEquation, target_error: float) -> None:
        self.equation = equation
        self.target_error = target_error
        self.uses_structured_grid = meshes.supports_structured_grid(equation)
        self._mesh_generator = None if self.uses_structured_grid else meshes.MeshGenerator(equation)
        self.data = MeshIndependentData(
            equation, [*self._mesh_generator.singular_points.values()] if self._mesh_generator else []
        )

    def build_mesh(self, element: Element, cells_per_axis: int) -> skfem.Mesh:
        if self._mesh_generator is None:
            return meshes.build_structured_grid(self.equation, cells_per_axis, element.is_tensor_product)
        # At order 2 this grading gives the optimal L² rate for a singularity r^0.6. At order 4 it is weaker,
        # since C¹ elements are ill-conditioned on very small cells.
        grading = 1 - 1.2 / (element.degree + 1) if self.equation.order == 2 else 0.3
        return self._mesh_generator.generate_mesh(cells_per_axis, grading, curved=element.degree > 1)


class _RefinementSequence:
    """This class runs one element on successively finer meshes, and keeps the best run on each."""

    def __init__(self, context: _MeshContext, element: Element) -> None:
        self.context = context
        self.element = element
        self.runs: list[Run] = []
        self._cells_per_axis = 1
        self._inverted_mesh_count = 0
        self._use_direct_solver = True
        self._use_multigrid = context.equation.dimension > 1 and context.equation.order == 2

    def is_competitive(self, sequences: list["_RefinementSequence"]) -> bool:
        """Return whether a finer mesh could still give the fastest run to the target error."""
        if self._inverted_mesh_count > MAX_INVERTED_MESHES:
            return False
        if not self.runs:
            return True
        last_run = self.runs[-1]
        errors = [run.error for run in self.runs]
        has_stagnated = len(errors) - np.argmin(errors) > MAX_STAGNANT_MESHES and min(errors) < 1e-3
        # This element is dominated by a run that is at least as fast as its last one, if that run reaches
        # the target error or has a higher degree and no larger error.
        get_dominating_error = lambda other: (
            last_run.error if other.element.degree > self.element.degree else 0
        )
        return not has_stagnated and not any(
            run.seconds <= last_run.seconds
            and run.error <= max(self.context.target_error, get_dominating_error(other))
            for other in sequences
            for run in other.runs
        )

    def refine(self) -> None:
        """Solve on the next finer mesh, and record the best run unless the mesh has inverted cells."""
        self._cells_per_axis = math.ceil(
            self._cells_per_axis * CELL_GROWTH_FACTOR ** (1 / self.context.equation.dimension)
        )
        mesh = self.context.build_mesh(self.element, self._cells_per_axis)
        boundary = self.context.data.classify_facets(mesh)
        evaluator = PointEvaluator(mesh, self.context.equation.points)
        try:
            candidate_runs = self._assemble_and_solve(mesh, boundary, evaluator)
        except Exception as error:  # scikit-fem raises a plain Exception for an inverted curved cell.
            if "Newton iteration" not in str(error):
                raise
            self._inverted_mesh_count += 1
            return
        if min(run.seconds for run in candidate_runs) < MAX_REPEATED_RUN_SECONDS:
            for _ in range(REPEAT_COUNT - 1):
                candidate_runs += self._assemble_and_solve(mesh, boundary, evaluator)
        min_error = min(run.error for run in candidate_runs)
        self.runs.append(
            select_best_run(candidate_runs, max(self.context.target_error, EQUAL_ERROR_RATIO * min_error))
        )

    def _assemble_and_solve(
        self, mesh: skfem.Mesh, boundary: BoundaryFacets, evaluator: PointEvaluator
    ) -> list[Run]:
        """Assemble once, and return a run for each linear solver that has not been dropped."""
        system = FiniteElementSystem(
            self.context.data, mesh, boundary, self.element.instantiate(), 2 * self.element.degree
        )
        runs = {}
        seconds = {}

        def solve(name: str, solver: Callable[..., np.ndarray]) -> None:
            stopwatch = Stopwatch()
            u = system.solve(
                functools.partial(solver, is_definite=system.is_definite), self.context.target_error
            )
            seconds[name] = stopwatch.seconds
            error = self.context.equation.case.compute_error(evaluator(system.basis, u))
            setting = f"{self.element}, {mesh.nelements} cells, {name}"
            runs[name] = Run(FEM, setting, int(system.basis.N), error, system.seconds + seconds[name])

        if self._use_multigrid and system.basis.N >= MIN_MULTIGRID_DOFS:
            try:
                solve("multigrid", functools.partial(_solve_multigrid, rtol=self.context.target_error / 100))
            except _ConvergenceError:
                self._use_multigrid = False
        if self._use_direct_solver or not runs:
            solve("SuperLU", _solve_direct)
        if len(runs) == 2:
            is_multigrid_accurate = runs["multigrid"].error <= EQUAL_ERROR_RATIO * runs["SuperLU"].error
            self._use_direct_solver = (
                not is_multigrid_accurate or seconds["SuperLU"] < MAX_SOLVER_TIME_RATIO * seconds["multigrid"]
            )
            self._use_multigrid = (
                mesh.dim() == 3 or seconds["multigrid"] < MAX_SOLVER_TIME_RATIO * seconds["SuperLU"]
            )
        return list(runs.values())


class _ConvergenceError(Exception):
    """The iterative solver did not converge."""


def _solve_direct(matrix: Any, load: np.ndarray, is_definite: bool) -> np.ndarray:
    """Solve by SuperLU with a symmetric ordering, which has much less fill-in than SciPy's default."""
    symmetric_options = {"permc_spec": "MMD_AT_PLUS_A", "options": {"SymmetricMode": True}}
    return splu(matrix.tocsc(), diag_pivot_thresh=0 if is_definite else 0.01, **symmetric_options).solve(load)


def _solve_multigrid(matrix: Any, load: np.ndarray, is_definite: bool, rtol: float) -> np.ndarray:
    """Solve by CG or BiCGSTAB, preconditioned by smoothed aggregation multigrid."""
    import pyamg

    hierarchy = pyamg.smoothed_aggregation_solver(matrix)
    krylov_method = "cg" if is_definite else "bicgstab"
    u, exit_code = hierarchy.solve(load, tol=rtol, maxiter=300, accel=krylov_method, return_info=True)
    if exit_code:
        raise _ConvergenceError
    return u
