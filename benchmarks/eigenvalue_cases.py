"""Eigenproblems with known answers: the cases E1 to E4, and a seeded generator."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy import optimize, special

import fnm_jax as fnm

L_SHAPE_CORNERS = [(-1, -1), (0, -1), (0, 0), (1, 0), (1, 1), (-1, 1)]
# The number of modes along each axis that a closed form lists.
MODE_COUNT = 40


class EigenCase(NamedTuple):
    """A problem, the start of its spectrum in any order, and the arguments of `solve_eigenproblem`."""

    label: str
    problem: Any
    spectrum: Any
    count: int = 6
    rtol: float = 1e-6
    shift: float | None = None
    mass: Any = 1.0

    @property
    def expected(self) -> np.ndarray:
        values = np.sort(np.ravel(self.spectrum))
        distances = values if self.shift is None else np.abs(values - self.shift)
        return np.sort(values[np.argsort(distances, kind="stable")[: self.count]])

    def solve(self, **options: Any) -> fnm.Eigenpairs:
        arguments = {"shift": self.shift, "mass": self.mass, "rtol": self.rtol} | options
        return fnm.solve_eigenproblem(self.problem, self.count, **arguments)

    def measure_error(self, eigenpairs: fnm.Eigenpairs) -> float:
        """Return the largest relative error. That of a zero eigenvalue is relative to the smallest other."""
        magnitudes, expected = np.abs(np.ravel(self.spectrum)), self.expected
        scales = np.where(expected == 0, magnitudes[magnitudes > 0].min(), np.abs(expected))
        return float((np.abs(eigenpairs.values - expected) / scales).max())


def list_disc_eigenvalues(find_zeros: Callable[[int, int], np.ndarray] = special.jn_zeros) -> np.ndarray:
    """Return the squares of Bessel zeros with their multiplicities on the unit disc."""
    return np.concatenate([np.tile(find_zeros(m, 12) ** 2, 1 + (m > 0)) for m in range(MODE_COUNT)])


def build_listed_cases() -> dict[str, tuple[EigenCase, float]]:
    """Return each case with its target time in units of B."""
    l_shape, disc = fnm.Polygon(L_SHAPE_CORNERS), fnm.Elliptic(fnm.Ball([0, 0], 1), boundary=fnm.Dirichlet())
    membrane = [
        9.6397238440219,
        15.197251926454,
        2 * np.pi**2,
        29.521481114145,
        31.912635957138,
        41.474509890215,
    ]
    plate = fnm.Elliptic(fnm.Box([0, 0], [1, 1]), order=4, boundary=fnm.Clamped())
    free = [0, 1.47562182408, 3.53403136678, np.pi**2, np.pi**2]
    return {
        "E1": (
            EigenCase("L-shape", fnm.Elliptic(l_shape, boundary=fnm.Dirichlet()), membrane, 6, 1e-9),
            1 / 4,
        ),
        "E2": (EigenCase("disc", disc, list_disc_eigenvalues(), 20, 1e-10), 1 / 4),
        "E2s": (EigenCase("disc, near 400", disc, list_disc_eigenvalues(), 4, 1e-10, 400.0), 1 / 4),
        "E3": (
            EigenCase(
                "clamped plate", plate, [1294.93397959, 5386.656561, 5386.656561, 11710.811238], 4, 1e-7
            ),
            1 / 2,
        ),
        "E4": (EigenCase("L-shape, Neumann", fnm.Elliptic(l_shape), free, 5, 1e-8), 1 / 4),
    }


def generate_eigen_case(seed: int, index: int) -> EigenCase:
    """Return problem `index` of the sequence of `seed`. The kinds take turns, in random units."""
    rng = np.random.default_rng([seed, index])
    generators = [_generate_box, _generate_ball, _generate_sector, _generate_layers, _generate_oscillator]
    generators += [
        _generate_beam,
        _generate_plate,
        _generate_triangle,
        _generate_box,
        _generate_graded_string,
    ]
    length, modulus, mass = 10 ** rng.uniform(-3, 3, 3)
    label, problem, spectrum, density = generators[index % len(generators)](rng, length, modulus)
    dimension = problem.domain.dimension
    count, digits = (
        int(rng.integers(1, 11 if dimension < 3 else 6)),
        rng.integers(3, [11, 9, 6][dimension - 1]),
    )
    spectrum, shift = np.sort(np.ravel(spectrum)) / mass, None
    if dimension < 3 and rng.random() < 0.25:
        shift = spectrum[rng.integers(5, 16)] * rng.choice([1, rng.uniform(0.9, 1.1)])
        distances = np.sort(np.abs(spectrum - shift))
        # An eigenvalue that ties with another on the far side of the shift would have two right answers.
        shift *= 1 + 0.003 * np.isclose(distances[count - 1], distances[count])
    scaled_mass = mass if density is None else lambda x: mass * density(x)
    label = f"{label}, {count}{' near a shift' * (shift is not None)}"
    return EigenCase(label, problem, spectrum, count, 10.0**-digits, shift, scaled_mass)


def _find_roots(function: Callable[[Any], Any], upper: float) -> np.ndarray:
    grid = np.linspace(0, upper, 20001)[1:]
    starts = np.flatnonzero(np.diff(np.sign(function(grid))))
    return np.array([optimize.brentq(function, grid[i], grid[i + 1], xtol=1e-15) for i in starts])


def _generate_box(rng: np.random.Generator, length: float, modulus: float) -> tuple[Any, ...]:
    dimension, modes = int(rng.choice([1, 2, 2, 3])), np.arange(MODE_COUNT)
    widths = length * (np.ones(dimension) if rng.random() < 0.4 else rng.uniform(0.4, 2, dimension))
    lower = length * rng.uniform(-20, 20, dimension)
    phases = {"D": modes + 1, "N": modes, "M": modes + 0.5, "P": 2 * ((modes + 1) // 2)}
    kinds = rng.choice([*phases], dimension)
    boundary = [fnm.Periodic(axis) for axis, kind in enumerate(kinds) if kind == "P"]
    reaction = modulus / length**2 * rng.choice([0, 0, rng.uniform(-60, 300)])
    box = fnm.Box(lower, lower + widths)
    names = {charts[0]: name for name, charts in box.parts().items() if len(charts) == 1}
    faces = [
        names[2 * axis + end]
        for axis, kind in enumerate(kinds)
        for end in range({"D": 2, "M": 1}.get(kind, 0))
    ]
    problem = fnm.Elliptic(
        box,
        diffusion=modulus,
        reaction=reaction,
        boundary=boundary + [fnm.Dirichlet(where=faces)] * bool(faces),
    )
    squares = [(np.pi * phases[kind] / width) ** 2 for kind, width in zip(kinds, widths, strict=True)]
    return f"box {''.join(kinds)}", problem, modulus * sum(np.meshgrid(*squares)) + reaction, None


def _generate_ball(rng: np.random.Generator, length: float, modulus: float) -> tuple[Any, ...]:
    kind = str(rng.choice(["disc", "free disc", "ball"]))
    if kind == "ball":
        zeros = (_find_roots(lambda k, n=n: special.spherical_jn(n, k), 15) for n in range(8))
        spectrum = np.concatenate([np.tile(roots**2, 2 * n + 1) for n, roots in enumerate(zeros)])
    else:
        spectrum = (
            list_disc_eigenvalues()
            if kind == "disc"
            else np.append(0, list_disc_eigenvalues(special.jnp_zeros))
        )
    ball = fnm.Ball(length * rng.uniform(-5, 5, 2 + (kind == "ball")), length)
    problem = fnm.Elliptic(ball, diffusion=modulus, boundary=[fnm.Dirichlet()] * (kind != "free disc"))
    return kind, problem, modulus * spectrum / length**2, None


def _generate_sector(rng: np.random.Generator, length: float, modulus: float) -> tuple[Any, ...]:
    angle = rng.uniform(0.3, 1.9) * np.pi
    rim = [(3 * length * np.cos(a), 3 * length * np.sin(a)) for a in np.linspace(0, angle, 6)]
    sector = fnm.Ball([0, 0], length) & fnm.Polygon([(0, 0), *rim])
    orders = np.pi / angle * np.arange(1, MODE_COUNT)
    zeros = np.concatenate(
        [_find_roots(lambda k, v=v: special.jv(v, k) + 1e-300, 40) for v in orders[orders < 40]]
    )
    problem = fnm.Elliptic(sector, diffusion=modulus, boundary=fnm.Dirichlet())
    return f"sector of {np.degrees(angle):.0f}°", problem, modulus * (zeros / length) ** 2, None


def _generate_layers(rng: np.random.Generator, length: float, modulus: float) -> tuple[Any, ...]:
    cut, contrast = rng.uniform(0.2, 0.8), 10 ** rng.uniform(-2, 2)
    speed = contrast**0.5
    phases = lambda k: (k * cut / speed, k * (1 - cut))
    mismatch = lambda left, right: speed * np.cos(left) * np.sin(right) + np.sin(left) * np.cos(right)
    roots = _find_roots(lambda k: mismatch(*phases(k)), 200)
    diffusion = fnm.Piecewise([(fnm.Interval(0, cut * length), contrast * modulus)], modulus)
    problem = fnm.Elliptic(fnm.Interval(0, length), diffusion=diffusion, boundary=fnm.Dirichlet())
    return f"layers of contrast {contrast:.2g}", problem, modulus * (roots / length) ** 2, None


def _generate_oscillator(rng: np.random.Generator, length: float, modulus: float) -> tuple[Any, ...]:
    dimension = int(rng.integers(1, 3))
    frequencies, center = rng.uniform(1, 1.5, dimension), rng.uniform(-0.5, 0.5, dimension)
    potential = lambda x: modulus / length**2 * jnp.sum((frequencies * (x / length - center)) ** 2)
    half_widths = length * np.full(dimension, [11, 7.5][dimension - 1])
    problem = fnm.Elliptic(
        fnm.Box(-half_widths, half_widths), diffusion=modulus, reaction=potential, boundary=fnm.Dirichlet()
    )
    levels = sum(np.meshgrid(*(frequency * (2 * np.arange(MODE_COUNT) + 1) for frequency in frequencies)))
    return f"oscillator in {dimension}D", problem, modulus / length**2 * levels, None


def _generate_beam(rng: np.random.Generator, length: float, modulus: float) -> tuple[Any, ...]:
    kind = str(rng.choice(["clamped", "cantilever", "free"]))
    roots = _find_roots(lambda k: np.cos(k) + (1 if kind == "cantilever" else -1) / np.cosh(k), 120)
    roots = np.append(roots[roots > 1], [0, 0] * (kind == "free"))
    boundary = {
        "clamped": fnm.Clamped(),
        "cantilever": fnm.Clamped(where=lambda x: x[0] < length / 2),
        "free": (),
    }
    problem = fnm.Elliptic(fnm.Interval(0, length), order=4, diffusion=modulus, boundary=boundary[kind])
    return f"{kind} beam", problem, modulus * (roots / length) ** 4, None


def _generate_plate(rng: np.random.Generator, length: float, modulus: float) -> tuple[Any, ...]:
    widths = length * np.array([1, rng.choice([1, rng.uniform(1, 2.5)])])
    problem = fnm.Plate(
        fnm.Box([0, 0], widths), rigidity=modulus, poisson=rng.uniform(0, 0.45), boundary=fnm.Dirichlet()
    )
    squares = sum(np.meshgrid(*((np.pi * np.arange(1, MODE_COUNT) / width) ** 2 for width in widths)))
    return "supported plate", problem, modulus * squares**2, None


def _generate_triangle(rng: np.random.Generator, length: float, modulus: float) -> tuple[Any, ...]:
    angles, is_free = rng.uniform(0, 2 * np.pi) + 2 * np.pi / 3 * np.arange(3), bool(rng.random() < 0.5)
    triangle = fnm.Polygon(length / 3**0.5 * np.column_stack([np.cos(angles), np.sin(angles)]))
    pairs = itertools.product(range(0 if is_free else 1, MODE_COUNT), repeat=2)
    spectrum = modulus * (4 * np.pi / 3 / length) ** 2 * np.array([m * m + m * n + n * n for m, n in pairs])
    problem = fnm.Elliptic(triangle, diffusion=modulus, boundary=[fnm.Dirichlet()] * (not is_free))
    return f"{'free ' * is_free}triangle", problem, spectrum, None


def _generate_graded_string(rng: np.random.Generator, length: float, modulus: float) -> tuple[Any, ...]:
    ratio = 10 ** rng.uniform(0.3, 2)
    problem = fnm.Elliptic(fnm.Interval(length, ratio * length), diffusion=modulus, boundary=fnm.Dirichlet())
    spectrum = modulus / length**2 * (0.25 + (np.pi * np.arange(1, MODE_COUNT) / np.log(ratio)) ** 2)
    return "string of mass 1/x²", problem, spectrum, lambda x: (length / x[0]) ** 2
