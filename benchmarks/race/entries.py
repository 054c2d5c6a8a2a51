"""List the public entry points to time. Each `prepare` function takes a size and returns the call to time."""

import functools
import io
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.spatial import Delaunay

import fnm_jax as fnm
from benchmarks.cases import build_poisson_problem
from benchmarks.published import build_cube
from fnm_jax.networks.network import Network
from fnm_jax.solution.solution import HistoryEntry

TimedCall = Callable[[], Any]

# The base sizes. Each entry varies one of them.
NEURON_COUNT = 128
POINT_COUNT = 100_000
DIMENSION = 2
MEMBER_COUNT = 32
BATCH_RTOL = 1e-4


class Entry(NamedTuple):
    """An entry point, with the size parameter that the benchmark varies."""

    name: str
    size_parameter: str
    base_size: int
    prepare: Callable[[int], TimedCall]


def _evaluate_exact_solution(x: jax.Array) -> jax.Array:
    return jnp.log(2 + x @ x / len(x)) + jnp.sin(x[0] * x[-1])


def _solve_poisson(neurons: int = NEURON_COUNT, dimension: int = DIMENSION, **options: Any) -> fnm.Solution:
    problem = build_poisson_problem(build_cube(dimension), _evaluate_exact_solution)[0]
    return fnm.solve(problem, neurons=neurons, keep="last", throw=False, progress=False, **options)


def _build_random_solution(neurons: int = NEURON_COUNT, dimension: int = DIMENSION) -> fnm.Solution:
    """Return a solution with random neurons, and a history entry for every 16 of them.

    Evaluating it costs as much as evaluating a computed solution of the same width.
    """
    problem, _ = build_poisson_problem(build_cube(dimension), _evaluate_exact_solution)
    rng = np.random.default_rng(0)
    elements = fnm.ReLU(3).build_elements(problem.domain, 1, bounded=False)
    parameters = elements.manifold.sample_parameters(rng, _sample_points(neurons, dimension), neurons)
    networks = (Network(elements, parameters[:n], rng.normal(size=n)) for n in range(16, neurons + 1, 16))
    iterates = [HistoryEntry(network, 0.0, 1.0) for network in networks]
    return fnm.History(problem, iterates, fnm.Result.successful).solution(-1)


def _sample_points(point_count: int, dimension: int = DIMENSION) -> np.ndarray:
    return np.random.default_rng(0).random((point_count, dimension))


def _prepare_domain(build: Callable[..., Any], *arguments: Any) -> TimedCall:
    """Return a call that builds a domain and reads `volume`, which forces its lazy initialization."""
    return lambda: build(*arguments).volume


def _prepare_polygon(vertex_count: int) -> TimedCall:
    angles = np.linspace(0, 2 * np.pi, vertex_count, endpoint=False)
    return _prepare_domain(fnm.Polygon, ((1 + np.sin(5 * angles) / 4) * [np.cos(angles), np.sin(angles)]).T)


def _prepare_mesh(dimension: int, point_count: int) -> TimedCall:
    vertices = _sample_points(point_count, dimension)
    return _prepare_domain(fnm.Mesh, vertices, Delaunay(vertices).simplices)


def _prepare_perforated_box(dimension: int, hole_count: int) -> TimedCall:
    ones = np.ones(dimension - 1)
    subtract_hole = lambda shape, index: shape - fnm.Ball([index + 0.5, *ones / 2], 0.3)
    return _prepare_domain(
        lambda: functools.reduce(
            subtract_hole, range(hole_count), fnm.Box([0] * dimension, [hole_count, *ones])
        )
    )


def _build_problem_family(dimension: int) -> Callable[[Any], fnm.Elliptic]:
    """Return a function from a scalar parameter to a problem whose conductivity depends on it."""
    conductivity = lambda p: lambda x: 1 + p * x[0]
    source = lambda x: jnp.prod(jnp.sin(jnp.pi * x))
    return lambda p: fnm.Elliptic(
        build_cube(dimension), source, diffusion=conductivity(p), boundary=fnm.Dirichlet(0)
    )


def _prepare_batch(member_count: int, dimension: int = DIMENSION) -> TimedCall:
    family = _build_problem_family(dimension)
    parameters = np.linspace(0, 1, member_count)
    return lambda: fnm.solve_batch(family, parameters, rtol=BATCH_RTOL, progress=False)(
        np.full(dimension, 0.5)
    )


def _prepare_gradient(neurons: int = NEURON_COUNT, dimension: int = DIMENSION) -> TimedCall:
    family = _build_problem_family(dimension)
    compute_gradient = jax.jit(
        jax.grad(lambda p: fnm.solve(family(p), neurons=neurons)(np.full(dimension, 0.5)))
    )
    return lambda: compute_gradient(0.5)


def _prepare_evaluation(u: fnm.Solution, point_count: int = POINT_COUNT, order: int = 0) -> TimedCall:
    x = _sample_points(point_count, u.problem.domain.dimension)
    return lambda: u.derivative(x, order) if order else u(x)


def _prepare_file_operation(
    operation: Callable[[fnm.Solution, Path], Any], name: str, neurons: int
) -> TimedCall:
    """Return a call of `operation` on a file in a temporary directory that holds "saved.npz"."""
    u = _build_random_solution(neurons)
    directory = tempfile.TemporaryDirectory()
    u.save(Path(directory.name) / "saved.npz")
    return lambda: operation(u, Path(directory.name) / name)


def _prepare_plot(plot: Callable[..., Any], u: fnm.Solution) -> TimedCall:
    """Return a call that plots `u` and renders the figure in memory."""

    def render() -> None:
        from matplotlib.figure import Figure

        figure = Figure()
        plot(u, figure.subplots())
        figure.savefig(io.BytesIO())

    return render


PLOTS = {
    "solution": lambda u, ax: u.plot(ax),
    "error": lambda u, ax: fnm.plots.error(u, _evaluate_exact_solution, ax),
    "history": lambda u, ax: fnm.plots.history(u, ax),
    "neurons": lambda u, ax: fnm.plots.neurons(u, ax),
}
FILE_OPERATIONS = {
    "save": (fnm.Solution.save, "again.npz"),
    "load": (lambda _, path: fnm.load(path).neurons, "saved.npz"),
    "export": (fnm.Solution.export, "u.vtu"),
}
ENTRIES = [
    Entry("Interval", "length", 1, lambda length: _prepare_domain(fnm.Interval, 0, length)),
    Entry("Box", "dimension", 3, lambda d: _prepare_domain(build_cube, d)),
    Entry("Ball", "dimension", 3, lambda d: _prepare_domain(fnm.Ball, [0] * d, 1)),
    Entry("Polygon", "vertices", 100, _prepare_polygon),
    Entry("Mesh (2D)", "points", 2000, functools.partial(_prepare_mesh, 2)),
    Entry("Mesh (3D)", "points", 1000, functools.partial(_prepare_mesh, 3)),
    Entry(
        "Samples",
        "points",
        10_000,
        lambda point_count: _prepare_domain(fnm.Samples, _sample_points(point_count, 10)),
    ),
    Entry("difference (2D)", "holes", 4, functools.partial(_prepare_perforated_box, 2)),
    Entry("difference (3D)", "holes", 1, functools.partial(_prepare_perforated_box, 3)),
    Entry("solve", "neurons", NEURON_COUNT, lambda n: lambda: _solve_poisson(n)),
    Entry(
        "solve", "points", 4096, lambda point_count: lambda: _solve_poisson(quadrature=fnm.Sobol(point_count))
    ),
    Entry("solve", "dimension", DIMENSION, lambda d: lambda: _solve_poisson(dimension=d)),
    Entry("solve_batch", "members", MEMBER_COUNT, _prepare_batch),
    Entry("grad", "neurons", NEURON_COUNT // 2, _prepare_gradient),
    Entry("grad", "dimension", 1, lambda d: _prepare_gradient(NEURON_COUNT // 2, d)),
    Entry("evaluation", "neurons", NEURON_COUNT, lambda n: _prepare_evaluation(_build_random_solution(n))),
    Entry(
        "evaluation",
        "points",
        POINT_COUNT,
        lambda point_count: _prepare_evaluation(_build_random_solution(), point_count),
    ),
    Entry(
        "evaluation",
        "dimension",
        DIMENSION,
        lambda d: _prepare_evaluation(_build_random_solution(dimension=d)),
    ),
    Entry(
        "derivative",
        "points",
        POINT_COUNT,
        lambda point_count: _prepare_evaluation(_build_random_solution(), point_count, 1),
    ),
    Entry(
        "flux", "neurons", NEURON_COUNT, lambda n: functools.partial(_build_random_solution(n).flux, "x0-")
    ),
    Entry(
        "flux",
        "dimension",
        DIMENSION,
        lambda d: functools.partial(_build_random_solution(dimension=d).flux, "x0-"),
    ),
    Entry(
        "integrate",
        "neurons",
        NEURON_COUNT,
        lambda n: functools.partial(_build_random_solution(n).integrate, lambda _, u: u**2),
    ),
    *(
        Entry(name, "neurons", NEURON_COUNT, functools.partial(_prepare_file_operation, *arguments))
        for name, arguments in FILE_OPERATIONS.items()
    ),
    *(
        Entry(
            f"plots.{name}",
            "neurons",
            NEURON_COUNT,
            lambda n, plot=plot: _prepare_plot(plot, _build_random_solution(n)),
        )
        for name, plot in PLOTS.items()
    ),
    Entry(
        "plots.solution",
        "dimension",
        DIMENSION,
        lambda d: _prepare_plot(PLOTS["solution"], _build_random_solution(dimension=d)),
    ),
    Entry(
        "plots.problem",
        "dimension",
        DIMENSION,
        lambda d: _prepare_plot(
            lambda problem, ax: problem.plot(ax),
            build_poisson_problem(build_cube(d), _evaluate_exact_solution)[0],
        ),
    ),
]
