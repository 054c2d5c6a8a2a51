"""The finite neuron method: elliptic PDEs and function fits by greedily built shallow networks."""

import importlib
from typing import TYPE_CHECKING, Any

from fnm_jax.context.methods import OrthogonalGreedy, RelaxedGreedy
from fnm_jax.dictionaries.custom import Dictionary, Ridge
from fnm_jax.dictionaries.products import Product
from fnm_jax.dictionaries.radial import Radial
from fnm_jax.dictionaries.ridges import Fourier, ReLU, Sigmoid, Tanh
from fnm_jax.domains.ball import Ball
from fnm_jax.domains.box import Box, Interval
from fnm_jax.domains.domain import Chart, Domain, EmptyDomainError, Image
from fnm_jax.domains.mesh import Mesh
from fnm_jax.domains.polygon import Polygon
from fnm_jax.domains.samples import Samples
from fnm_jax.problems.conditions import BoundaryEnergy, Clamped, Dirichlet, Neumann, Periodic, Robin
from fnm_jax.problems.elliptic import Elliptic
from fnm_jax.problems.energy import Energy
from fnm_jax.problems.fit import Fit
from fnm_jax.problems.grid_field import GridField
from fnm_jax.problems.loads import PointLoad
from fnm_jax.problems.piecewise import Piecewise
from fnm_jax.problems.plate import Plate
from fnm_jax.problems.systems.conditions import BoundaryEquation, Traction
from fnm_jax.problems.systems.elasticity import Elasticity
from fnm_jax.problems.systems.equation import Equation
from fnm_jax.quadrature.gauss import Gauss
from fnm_jax.quadrature.monte_carlo import MonteCarlo, Sobol
from fnm_jax.quadrature.rule import Nodes, Rule
from fnm_jax.solution.failure import ConvergenceError, Interrupted
from fnm_jax.solution.solution import History, Result, Solution
from fnm_jax.solution.traced import TracedSolution
from fnm_jax.solvers.solve import solve

if TYPE_CHECKING:
    from fnm_jax.solution.batch import Batch
    from fnm_jax.solution.eigenpairs import Eigenpairs
    from fnm_jax.solution.trajectory import Trajectory
    from fnm_jax.solvers.batch import build_solver, solve_batch
    from fnm_jax.solvers.eigenproblem import solve_eigenproblem
    from fnm_jax.solvers.parametric.solver import ParametricSolver
    from fnm_jax.solvers.transient import solve_transient
    from fnm_jax.storage.loading import load

# The module of each name that a single solve does not need. It loads when the name is first used.
_LAZY_MODULES = {
    "Batch": "solution.batch",
    "Eigenpairs": "solution.eigenpairs",
    "Trajectory": "solution.trajectory",
    "build_solver": "solvers.batch",
    "solve_batch": "solvers.batch",
    "solve_eigenproblem": "solvers.eigenproblem",
    "ParametricSolver": "solvers.parametric.solver",
    "solve_transient": "solvers.transient",
    "load": "storage.loading",
}

__all__ = [
    "Ball",
    "Batch",
    "BoundaryEnergy",
    "BoundaryEquation",
    "Box",
    "Chart",
    "Clamped",
    "ConvergenceError",
    "Dictionary",
    "Dirichlet",
    "Domain",
    "Eigenpairs",
    "Elasticity",
    "Elliptic",
    "EmptyDomainError",
    "Energy",
    "Equation",
    "Fit",
    "Fourier",
    "Gauss",
    "GridField",
    "History",
    "Image",
    "Interrupted",
    "Interval",
    "Mesh",
    "MonteCarlo",
    "Neumann",
    "Nodes",
    "OrthogonalGreedy",
    "ParametricSolver",
    "Periodic",
    "Piecewise",
    "Plate",
    "PointLoad",
    "Polygon",
    "Product",
    "Radial",
    "ReLU",
    "RelaxedGreedy",
    "Result",
    "Ridge",
    "Robin",
    "Rule",
    "Samples",
    "Sigmoid",
    "Sobol",
    "Solution",
    "Tanh",
    "TracedSolution",
    "Traction",
    "Trajectory",
    "build_solver",
    "load",
    "solve",
    "solve_batch",
    "solve_eigenproblem",
    "solve_transient",
]


def __getattr__(name: str) -> Any:
    """Load `fnm.plots`, `fnm.theory`, or a name of `_LAZY_MODULES`."""
    if name in ("plots", "theory"):
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
