"""Time-dependent problems with known answers: the cases D1 to D4, and a seeded generator."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

import fnm_jax as fnm
from benchmarks.measurement import sample_points

# The number of terms of a Fourier series.
TERM_COUNT = 2000


class TransientCase(NamedTuple):
    """The arguments of `solve_transient`, and the answer as a function of t and of points (points, d)."""

    label: str
    problem: Any
    initial: Any
    times: Any
    exact: Callable[[float, np.ndarray], np.ndarray]
    rtol: float = 1e-6
    mass: Any = 1.0
    initial_velocity: Any = None

    def solve(self, **options: Any) -> fnm.Trajectory:
        arguments = {
            "mass": self.mass,
            "initial_velocity": self.initial_velocity,
            "rtol": self.rtol,
        } | options
        return fnm.solve_transient(self.problem, self.initial, self.times, **arguments)

    def measure_error(self, u: fnm.Trajectory) -> float:
        """Return the largest ‖error‖ / ‖exact − mean‖ at the later times."""
        points, errors = sample_points(u.snapshots[0].domain, 2**12), []
        for t in self.times[1:]:
            expected = np.asarray(self.exact(t, points))
            errors.append(np.sqrt(np.mean((np.asarray(u(t, points)) - expected) ** 2)) / expected.std())
        return float(np.max(errors))


def build_listed_cases() -> dict[str, tuple[TransientCase, float]]:
    """Return each case with its target time in units of B."""
    zero, bar = fnm.Dirichlet(), fnm.Interval(0, 0.1)
    heated = lambda t: fnm.Elliptic(
        bar, diffusion=35, boundary=fnm.Dirichlet(lambda x: 1000 * x[0] * np.sin(np.pi * t / 40))
    )
    disc = fnm.Elliptic(fnm.Ball([0, 0], 1), boundary=zero)
    string = fnm.Elliptic(fnm.Interval(0, 1), diffusion=4, boundary=zero)
    wave = lambda t, x: sum(
        jnp.sin(k * np.pi * x[..., 0]) * np.cos(2 * k * np.pi * t) / k**0.5 for k in (1, 4)
    )
    burgers = fnm.Equation(
        fnm.Interval(-1, 1), lambda x, u, du, d2u: u * du[0] - 0.01 / np.pi * d2u[0, 0], boundary=zero
    )
    sine = lambda x: -jnp.sin(np.pi * x[0])
    return {
        "D1": (
            TransientCase("NAFEMS T3", heated, 0, [0, 32], _compute_heated_bar, 1e-6, 7200 * 440.5),
            1 / 10,
        ),
        "D2": (TransientCase("quenched disc", disc, 1, [0, 0.01, 0.1], _compute_quenched_disc), 1 / 4),
        "D3": (
            TransientCase("string", string, lambda x: wave(0, x), [0, 0.3, 0.7, 1], wave, 1e-8, 1.0, 0),
            1 / 50,
        ),
        "D4": (TransientCase("Burgers", burgers, sine, [0, 1.6037 / np.pi, 1], _compute_cole_hopf), 1 / 2),
    }


def generate_transient_case(seed: int, index: int) -> TransientCase:
    """Return problem `index` of the sequence of `seed`. The kinds take turns, in random units."""
    rng = np.random.default_rng([seed, index])
    generators = [_generate_forced, _generate_slab, _generate_standing_wave, _generate_plume]
    generators += [_generate_pulse, _generate_nonlinear, _generate_forced, _generate_front]
    case = generators[index % len(generators)](rng, *10 ** rng.uniform(-3, 3, 3))
    return case._replace(rtol=10.0 ** -rng.integers(3, 8))


def _compute_heated_bar(t: float, points: np.ndarray) -> np.ndarray:
    x, diffusivity, frequency = points[:, 0] / 0.1, 35 / (7200 * 440.5 * 0.1**2), np.pi / 40
    k, decay = np.pi * np.arange(1, TERM_COUNT), np.sqrt(1j * frequency / diffusivity)
    rates = diffusivity * k**2
    amplitudes = -2 * np.cos(k) / k * rates * frequency / (rates**2 + frequency**2) * np.exp(-rates * t)
    periodic = (np.sinh(decay * x) / np.sinh(decay) * np.exp(1j * frequency * t)).imag
    return 100 * (periodic + np.sin(np.outer(x, k)) @ amplitudes)


def _compute_quenched_disc(t: float, points: np.ndarray) -> np.ndarray:
    zeros = special.jn_zeros(0, 100)
    modes = special.j0(np.outer(np.linalg.norm(points, axis=1), zeros))
    return modes @ (2 / (zeros * special.j1(zeros)) * np.exp(-(zeros**2) * t))


def _compute_cole_hopf(t: float, points: np.ndarray) -> np.ndarray:
    viscosity, offsets = 0.01 / np.pi, np.linspace(-1.5, 1.5, 1501)
    phases = np.pi * (points - offsets)
    weights = special.softmax(
        -np.cos(phases) / (2 * np.pi * viscosity) - offsets**2 / (4 * viscosity * t), axis=1
    )
    return -(weights * np.sin(phases)).sum(axis=1)


def _draw_times(rng: np.random.Generator, end: float) -> np.ndarray:
    return end * np.array([0, *np.sort(rng.uniform(0.1, 0.9, rng.integers(3))), 1])


def _vectorize(exact: Callable[..., Any]) -> Callable[..., Any]:
    return jax.jit(jax.vmap(exact, (None, 0)))


def _generate_forced(
    rng: np.random.Generator, length: float, duration: float, amplitude: float
) -> TransientCase:
    dimension, is_robin = int(rng.integers(1, 3)), rng.random() < 0.4
    lower, diffusivity = (
        length * rng.uniform(-5, 5, dimension),
        length**2 / duration * 10 ** rng.uniform(-1.5, 0.5),
    )
    domain = (
        fnm.Ball(lower, length) if dimension == 2 and rng.random() < 0.5 else fnm.Box(lower, lower + length)
    )
    direction, frequency, start = (
        rng.uniform(-3, 3, dimension),
        rng.uniform(1, 12),
        duration * rng.uniform(-3, 3),
    )
    velocity = length / duration * rng.uniform(-1, 1, dimension) * (not is_robin)
    exact = lambda t, x: amplitude * jnp.exp(jnp.sin(direction @ x / length + frequency * t / duration))
    diffusion = lambda t, x: diffusivity * (1.5 + jnp.cos(x[0] / length + t / duration))
    flux = lambda t, x: diffusion(t, x) * jax.grad(exact, 1)(t, x)

    @jax.jit
    def compute_source(t: float, x: Any) -> Any:
        rate, gradient = jax.grad(exact, (0, 1))(t, x)
        return rate + velocity @ gradient - jnp.trace(jax.jacfwd(flux, 1)(t, x))

    def build_problem(t: float) -> fnm.Elliptic:
        condition = (
            fnm.Neumann(field=lambda x: flux(t, x)) if is_robin else fnm.Dirichlet(lambda x: exact(t, x))
        )
        coefficients = {"diffusion": lambda x: diffusion(t, x), "advection": velocity}
        return fnm.Elliptic(domain, lambda x: compute_source(t, x), boundary=condition, **coefficients)

    label = f"forced {dimension}D, {'Neumann' if is_robin else 'Dirichlet'}"
    times = start + _draw_times(rng, duration)
    return TransientCase(label, build_problem, lambda x: exact(start, x), times, _vectorize(exact))


def _generate_slab(
    rng: np.random.Generator, length: float, duration: float, amplitude: float
) -> TransientCase:
    cut, mass, k = (
        rng.choice([1, rng.uniform(0.2, 0.8)]),
        10 ** rng.uniform(-3, 6),
        np.pi * np.arange(1, TERM_COUNT),
    )
    offset = amplitude * rng.choice([0, 10])
    problem = fnm.Elliptic(
        fnm.Interval(0, length), diffusion=mass * length**2 / duration, boundary=fnm.Dirichlet(offset)
    )
    initial = lambda x: offset + jnp.where(x[0] <= cut * length, amplitude, 0.0)
    amplitudes = lambda t: 2 * amplitude * (1 - np.cos(k * cut)) / k * np.exp(-(k**2) * t / duration)
    exact = lambda t, points: offset + np.sin(points / length * k) @ amplitudes(t)
    times = _draw_times(rng, duration * 10 ** rng.uniform(-2.5, -0.3))
    return TransientCase(
        "quenched slab" if cut == 1 else "slab with a step", problem, initial, times, exact, mass=mass
    )


def _generate_standing_wave(
    rng: np.random.Generator, length: float, duration: float, amplitude: float
) -> TransientCase:
    dimension, half_order = int(rng.integers(1, 3)), int(rng.integers(1, 3))
    widths = length * rng.uniform(0.7, 1.4, dimension)
    wavenumbers, phases = np.pi * rng.integers(1, 4, (3, dimension)) / widths, rng.uniform(0, 2 * np.pi, 3)
    speed = length**half_order / duration
    frequencies = speed * np.linalg.norm(wavenumbers, axis=1) ** half_order
    exact = lambda t, x: (
        amplitude * jnp.sin(wavenumbers * x[None]).prod(axis=1) @ jnp.cos(frequencies * t + phases)
    )
    box = fnm.Box(0 * widths, widths)
    problem = fnm.Elliptic(box, order=2 * half_order, diffusion=speed**2, boundary=fnm.Dirichlet())
    times = _draw_times(rng, rng.uniform(5, 40) / frequencies.max())
    label, velocity = f"standing wave {dimension}D, order {2 * half_order}", lambda x: jax.grad(exact)(0.0, x)
    return TransientCase(
        label, problem, lambda x: exact(0.0, x), times, _vectorize(exact), initial_velocity=velocity
    )


def _generate_plume(
    rng: np.random.Generator, length: float, duration: float, amplitude: float
) -> TransientCase:
    width, center, k = 10 ** rng.uniform(-2, -1), rng.random(), 2 * np.pi * np.arange(1, TERM_COUNT)
    speed, diffusivity = rng.uniform(-2, 2), 10 ** rng.uniform(-3, -1)
    coefficients = {"diffusion": diffusivity * length**2 / duration, "advection": [speed * length / duration]}
    problem = fnm.Elliptic(fnm.Interval(0, length), boundary=fnm.Periodic(0), **coefficients)
    initial = lambda x: (
        amplitude * jnp.exp(-((x[0] / length - center + np.arange(-2, 3)) ** 2) / (2 * width**2)).sum()
    )

    def compute_exact(t: float, points: np.ndarray) -> np.ndarray:
        decay = np.exp(-(k**2) * (width**2 / 2 + diffusivity * t / duration))
        waves = np.cos(k * (points / length - center - speed * t / duration))
        return amplitude * width * np.sqrt(2 * np.pi) * (1 + 2 * waves @ decay)

    return TransientCase(
        f"plume of width {width:.2g}", problem, initial, _draw_times(rng, duration), compute_exact
    )


def _generate_pulse(
    rng: np.random.Generator, length: float, duration: float, amplitude: float
) -> TransientCase:
    width, center, sign = rng.uniform(0.02, 0.05), rng.uniform(0.4, 0.6), rng.choice([-1, 1])
    bump = lambda y: jnp.exp(-((y - center + 2 * np.arange(-3, 4)) ** 2) / (2 * width**2)).sum()
    reflected = lambda y: amplitude * (bump(y) + sign * bump(-y)) / 2
    exact = lambda t, x: reflected(x[0] / length - t / duration) + reflected(x[0] / length + t / duration)
    boundary = [fnm.Dirichlet()] if sign < 0 else []
    problem = fnm.Elliptic(fnm.Interval(0, length), diffusion=(length / duration) ** 2, boundary=boundary)
    times = _draw_times(rng, duration * rng.uniform(0.5, 3))
    return TransientCase(
        "reflected pulse", problem, lambda x: exact(0.0, x), times, _vectorize(exact), initial_velocity=0
    )


def _generate_nonlinear(
    rng: np.random.Generator, length: float, duration: float, amplitude: float
) -> TransientCase:
    # The gradient flow of ∫u′²/2 + u⁴/2 has the solution 2x / (x² + 6t), in scaled variables.
    delay, left = rng.uniform(0.01, 0.2), rng.uniform(-1.5, 0.2)
    exact = lambda t, x: amplitude * 2 * (x[0] / length) / ((x[0] / length) ** 2 + 6 * (t / duration + delay))
    density = lambda x, u, du: (length**2 * du @ du + u**4 / amplitude**2) / 2
    interval = fnm.Interval(left * length, 2 * length)
    problem = lambda t: fnm.Energy(interval, density, boundary=fnm.Dirichlet(lambda x: exact(t, x)))
    times = _draw_times(rng, duration)
    return TransientCase(
        "cubic absorption", problem, lambda x: exact(0.0, x), times, _vectorize(exact), mass=duration
    )


def _generate_front(
    rng: np.random.Generator, length: float, duration: float, amplitude: float
) -> TransientCase:
    viscosity, speed = 10 ** rng.uniform(-1.7, -0.7), rng.uniform(-0.4, 0.4)
    profile = lambda t, x: speed - jnp.tanh((x[0] / length - speed * t / duration) / (2 * viscosity))
    exact = lambda t, x: amplitude * profile(t, x)
    residual = lambda x, u, du, d2u: (
        length / duration * (u / amplitude * du[0] - viscosity * length * d2u[0, 0])
    )
    interval = fnm.Interval(-length, length)
    problem = lambda t: fnm.Equation(interval, residual, boundary=fnm.Dirichlet(lambda x: exact(t, x)))
    label = f"Burgers front, viscosity {viscosity:.2g}"
    return TransientCase(
        label, problem, lambda x: exact(0.0, x), _draw_times(rng, duration), _vectorize(exact)
    )
