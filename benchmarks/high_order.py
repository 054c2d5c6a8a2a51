"""A race against NGSolve's high-order finite elements, at their best mesh and order, with meshing counted."""

import functools
import math
from argparse import Namespace
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import fnm_jax as fnm
from benchmarks.measurement import (
    compute_relative_error,
    format_target_status,
    is_selected,
    print_header,
    print_row,
    run_in_fresh_process,
    time_call,
)
from benchmarks.published import build_cube

# A formula takes a namespace of elementary functions, JAX's or NGSolve's, and the coordinates.
Formula = Callable[[Any, Any], Any]
# Takes a polynomial order, meshes and solves. Returns a function that measures the error.
OrderSolver = Callable[[int], Callable[[], float]]
MESH_SIZES = 1.0, 0.5, 0.25, 0.15
MAX_ORDER = 16
REPETITION_COUNT = 3


class RaceCase(NamedTuple):
    """The Dirichlet problem −∇·(`diffusion` ∇u) = f on `shape`, whose solution is `exact`."""

    shape: str
    exact: Formula
    rtol: float
    max_time_ratio: float
    diffusion: Formula | None = None
    is_harmonic: bool = False


def _evaluate_corner(m: Any, x: Any) -> Any:
    angle = math.pi * 3 / 4 + m.arctan2(-x[0] - x[1], x[1] - x[0])
    return (x[0] * x[0] + x[1] * x[1]) ** (1 / 3) * m.sin(2 * angle / 3)


CASES = {
    "T1": RaceCase("square", lambda m, x: m.sin(math.pi * x[0]) * m.sin(math.pi * x[1]), 1e-9, 3),
    "T12": RaceCase(
        "square",
        lambda m, x: 1 / (1 + 4 * x[0] ** 2 + 9 * (x[1] - x[0]) ** 4),
        1e-8,
        3,
        lambda m, x: 2 + m.sin(3 * x[0] * x[1]),
    ),
    "R8": RaceCase(
        "square", lambda m, x: m.arctan(12 * (m.sqrt(x[0] ** 2 + x[1] ** 2 + 0.1) - 0.8)), 1e-6, 3
    ),
    "U11": RaceCase("L-shape", _evaluate_corner, 1e-5, 5, is_harmonic=True),
    "T3": RaceCase(
        "cube", lambda m, x: m.cos(math.pi * x[0]) * m.cos(math.pi * x[1]) * m.cos(math.pi * x[2]), 1e-6, 0.5
    ),
    "T13": RaceCase("ball", lambda m, x: m.exp(m.sin(2 * x[0] * x[1]) + x[2]) / (2 + x[0] * x[2]), 1e-6, 0.5),
}
DOMAINS = {
    "square": lambda: build_cube(2),
    "cube": lambda: build_cube(3),
    "ball": lambda: fnm.Ball([0, 0, 0], 1),
    "L-shape": lambda: build_cube(2, -1) - fnm.Box([0, -1], [1, 0]),
}


def solve_with_neurons(case: RaceCase) -> fnm.Solution:
    exact = lambda x: case.exact(jnp, x)
    diffusion = (lambda x: case.diffusion(jnp, x)) if case.diffusion else 1
    flux = lambda x: (diffusion(x) if case.diffusion else 1) * jax.grad(exact)(x)
    source = 0 if case.is_harmonic else lambda x: -jnp.trace(jax.jacfwd(flux)(x))
    problem = fnm.Elliptic(DOMAINS[case.shape](), source, diffusion=diffusion, boundary=fnm.Dirichlet(exact))
    return fnm.solve(problem, rtol=case.rtol)


def build_mesh(shape: str, size: float, order: int, layer_count: int | None = None) -> Any:
    """Mesh `shape`. The L-shape gets `layer_count` geometric layers at its corner, or else `order`."""
    import ngsolve
    from netgen import occ

    if shape == "L-shape":
        solid = occ.MoveTo(-1, -1).Rectangle(2, 2).Face() - occ.MoveTo(0, -1).Rectangle(1, 1).Face()
        solid.vertices.Nearest((0, 0)).hpref = 1
    else:
        builders = {
            "square": lambda: occ.Rectangle(1, 1).Face(),
            "cube": lambda: occ.Box((0, 0, 0), (1, 1, 1)),
            "ball": lambda: occ.Sphere((0, 0, 0), 1),
        }
        solid = builders[shape]()
    mesh = ngsolve.Mesh(occ.OCCGeometry(solid, dim=DOMAINS[shape]().dimension).GenerateMesh(maxh=size))
    if shape == "L-shape":
        mesh.RefineHP(layer_count or order, 0.2)
    if shape == "ball":
        mesh.Curve(order)
    return mesh


def factorize_condensed(form: Any, method: str = "sparsecholesky") -> Any:
    """Return the inverse of the Schur complement of an assembled `form` that has `condense=True`."""
    return form.mat.Inverse(form.space.FreeDofs(coupling=True), inverse=method)


def solve_condensed(form: Any, inverse: Any, load: Any, vector: Any) -> None:
    """Solve in place. `vector` must hold the Dirichlet values and zeros, and `load` is overwritten."""
    load.data += form.harmonic_extension_trans * load
    vector.data += inverse * (load - form.mat * vector)
    vector.data += form.harmonic_extension * vector
    vector.data += form.inner_solve * load


def solve_with_elements(case: RaceCase, size: float, order: int) -> Callable[[], float]:
    """Mesh and solve, with static condensation and sparse Cholesky. Return a function for the error."""
    import ngsolve as ng

    functions = SimpleNamespace(
        sin=ng.sin, cos=ng.cos, exp=ng.exp, sqrt=ng.sqrt, arctan=ng.atan, arctan2=ng.atan2
    )
    with ng.TaskManager():
        mesh = build_mesh(case.shape, size, order)
        x = (ng.x, ng.y, ng.z)[: mesh.dim]
        exact = case.exact(functions, x)
        diffusion = case.diffusion(functions, x) if case.diffusion else ng.CF(1)
        source = (
            ng.CF(0) if case.is_harmonic else -sum((diffusion * exact.Diff(axis)).Diff(axis) for axis in x)
        )
        space = ng.H1(mesh, order=order, dirichlet=".*")
        trial, test = space.TnT()
        measure = ng.dx(bonus_intorder=2)
        form = ng.BilinearForm(
            diffusion * ng.grad(trial) * ng.grad(test) * measure, symmetric=True, condense=True
        )
        form.Assemble()
        load = ng.LinearForm(source.Compile() * test * measure).Assemble().vec
        u = ng.GridFunction(space)
        u.Set(exact, ng.BND)
        solve_condensed(form, factorize_condensed(form), load, u.vec)

    def compute_error() -> float:
        integrate = lambda integrand: ng.Integrate(integrand, mesh, order=2 * order + 2)
        mean = integrate(exact) / integrate(ng.CF(1))
        return math.sqrt(integrate((u - exact) ** 2) / integrate((exact - mean) ** 2))

    return compute_error


def time_best(function: Callable[[], Any]) -> float:
    """Return the least time of a few calls."""
    return min(time_call(function)[1] for _ in range(REPETITION_COUNT))


def find_quickest_setting(solvers: dict[str, OrderSolver], rtol: float) -> tuple[float, str]:
    """Return the time and the description of the quickest mesh and order whose error is at most `rtol`."""
    best = np.inf, "no setting reaches it"
    for mesh_label, solve in solvers.items():
        for order in range(4, MAX_ORDER + 1):
            compute_error, seconds = time_call(functools.partial(solve, order))
            if seconds > 2 * best[0]:
                break
            if compute_error() <= rtol:
                best = min(best, (time_best(functools.partial(solve, order)), f"{mesh_label}, order {order}"))
                break
    return best


def measure_case(name: str) -> tuple[Any, ...]:
    """Return the row of one case. Each time is the best of a few warm runs."""
    case = CASES[name]
    solvers = {f"size {size:g}": functools.partial(solve_with_elements, case, size) for size in MESH_SIZES}
    best = find_quickest_setting(solvers, case.rtol)
    error = compute_relative_error(solve_with_neurons(case), lambda x: case.exact(jnp, x))
    seconds = time_best(lambda: solve_with_neurons(case))
    ratio = seconds / best[0]
    is_met = error <= case.rtol and ratio <= case.max_time_ratio
    cells = f"{seconds:.2g} s", f"{best[0]:.2g} s", best[1], f"{ratio:.2g}", f"{case.max_time_ratio:g}"
    return name, f"{case.rtol:g}", *cells, format_target_status(is_met)


def run_suite(options: Namespace) -> None:
    """Run the `ngsolve` suite, which needs NGSolve."""
    print_header("case", "rtol", "fnm_jax", "NGSolve", "its best setting", "ratio", "target", "met")
    for name in CASES:
        if is_selected(name, options.only):
            print_row(*run_in_fresh_process(measure_case, name)[0])
