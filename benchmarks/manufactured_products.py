"""Generate problems on boxes in 4 to 30 dimensions with known solutions. Some of them do not compress."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import fnm_jax as fnm
from benchmarks.published import Function

# Each axis of an importance density is constant on this many bins.
BIN_COUNT = 512


class ProductCase(NamedTuple):
    """A problem, its solution and a tolerance.

    Attributes:
        factors: maps a point of (−1, 1)ᵈ to the d factors of a product that is large where `exact` is.
    """

    label: str
    problem: fnm.Elliptic
    exact: Function
    factors: Function
    rtol: float

    def compute_relative_error(self, u: fnm.Solution, point_count: int = 4096) -> float:
        """Return ‖u − exact‖ / ‖exact − mean‖. Half the points follow the square of `factors`' product."""
        domain, rng = self.problem.domain, np.random.default_rng(7)
        d = domain.dimension
        midpoints = (2 * np.arange(BIN_COUNT) + 1) / BIN_COUNT - 1
        squares = np.asarray(jax.vmap(self.factors)(np.tile(midpoints[:, None], d))) ** 2
        probabilities = squares / squares.sum(axis=0)
        bins = np.array([rng.choice(BIN_COUNT, point_count, p=column) for column in probabilities.T]).T
        bins[::2] = rng.integers(BIN_COUNT, size=bins[::2].shape)
        weights = 1 / (1 + (BIN_COUNT * probabilities[bins, np.arange(d)]).prod(axis=1))
        points = domain.lower + (bins + rng.random(bins.shape)) / BIN_COUNT * (domain.upper - domain.lower)
        values = np.asarray(jax.jit(jax.vmap(self.exact))(points))
        centered_values = values - np.average(values, weights=weights)
        return float(
            np.sqrt(weights @ (np.asarray(u(points)) - values) ** 2 / (weights @ centered_values**2))
        )


def _build_products(rng: np.random.Generator, d: int) -> tuple[Function, Function]:
    frequencies, phases = rng.uniform(0.5, 4, (2, d)), rng.uniform(0, 3, (2, d))
    factors = lambda y, term=0: jnp.cos(frequencies[term] * y + phases[term])
    return lambda y: jnp.prod(factors(y)) + jnp.prod(factors(y, 1)) / 3, factors


def _build_chain(rng: np.random.Generator, d: int) -> tuple[Function, Function]:
    couplings = rng.uniform(0.05, 0.4, d - 1)
    return lambda y: jnp.exp(-couplings @ jnp.diff(y) ** 2), lambda y: jnp.exp(-(y**2) / 4)


def _build_peak(rng: np.random.Generator, d: int) -> tuple[Function, Function]:
    """Return a smooth function plus a peak that has a comparable norm, and that few uniform points see."""
    center, width, slopes = rng.uniform(-0.4, 0.4, d), rng.uniform(0.1, 0.35), rng.normal(size=d) / d**0.5
    factors = lambda y: jnp.exp(-(((y - center) / width) ** 2) / 2)
    height = 0.1 * (np.sqrt(np.pi) * width / 2) ** (-d / 2)
    return lambda y: jnp.sin(slopes @ y) + height * jnp.prod(factors(y)), factors


def _build_layers(rng: np.random.Generator, d: int) -> tuple[Function, Function]:
    rates = np.where(rng.random(d) < 3 / d, 10 ** rng.uniform(1, 2.5, d), 0.3)
    factors = lambda y: 1 - jnp.exp(rates * (y - 1)) / 2
    return lambda y: jnp.prod(factors(y)), factors


def _build_ridge(rng: np.random.Generator, d: int) -> tuple[Function, Function]:
    direction = rng.normal(size=d)
    direction /= abs(direction).sum()
    return lambda y: 1 / (1.5 + direction @ y), jnp.ones_like


def _build_kink(rng: np.random.Generator, d: int) -> tuple[Function, Function]:
    direction = rng.normal(size=d) / d**0.5
    return lambda y: jnp.abs(direction @ y - 0.1) ** 3, jnp.ones_like


def _build_dense_coupling(rng: np.random.Generator, d: int) -> tuple[Function, Function]:
    matrix = rng.normal(size=(d, d)) * 4 / d
    return lambda y: jnp.cos(y @ matrix @ y), jnp.ones_like


SOLUTION_BUILDERS: dict[str, Callable[[np.random.Generator, int], tuple[Function, Function]]] = {
    "products": _build_products,
    "chain": _build_chain,
    "peak": _build_peak,
    "layers": _build_layers,
    "ridge": _build_ridge,
    "kink": _build_kink,
    "dense coupling": _build_dense_coupling,
}


def generate_product_case(seed: int, index: int) -> ProductCase:
    """Return problem `index` of the sequence that `seed` determines."""
    rng = np.random.default_rng([seed, index])
    d = int(round(4 * 7.5 ** rng.random()))
    solution_name = list(SOLUTION_BUILDERS)[index % len(SOLUTION_BUILDERS)]
    reference_solution, factors = SOLUTION_BUILDERS[solution_name](rng, d)
    length = 10 ** rng.uniform(-2, 2)
    half_widths, center = length * rng.uniform(0.5, 2, d), length * rng.normal(size=d)
    to_reference = lambda x: (x - center) / half_widths
    amplitude = 10 ** rng.uniform(-3, 3)
    u = lambda x: amplitude * reference_solution(to_reference(x))
    diffusion_name = str(rng.choice(["constant", "additive", "contrast"]))
    diffusion = {
        "constant": lambda x: length**2,
        "additive": lambda x: length**2 * (1 + jnp.mean(jnp.sin(2 * to_reference(x))) / 2),
        "contrast": lambda x: length**2 * jnp.exp(2 * to_reference(x)[0] * to_reference(x)[1]),
    }[diffusion_name]
    flux = lambda x: diffusion(x) * jax.grad(u)(x)
    boundary_name = str(rng.choice(["Dirichlet", "Neumann", "mixed"]))
    faces = [f"x{axis}{side}" for axis in range(d) for side in "-+"]
    boundary: Any = {
        "Dirichlet": fnm.Dirichlet(u),
        "Neumann": fnm.Neumann(field=flux),
        "mixed": [
            fnm.Robin(length, lambda x: length * u(x) - flux(x)[0], where=faces[0]),
            fnm.Neumann(field=flux, where=faces[1:3]),
            fnm.Dirichlet(u, where=faces[3:]),
        ],
    }[boundary_name]
    reaction = rng.uniform(0.5, 5)
    source = lambda x: reaction * u(x) - jnp.trace(jax.jacfwd(flux)(x))
    box = fnm.Box(center - half_widths, center + half_widths)
    problem = fnm.Elliptic(box, source, diffusion=diffusion, reaction=reaction, boundary=boundary)
    label = f"{index}: {solution_name}, d = {d}, {diffusion_name}, {boundary_name}"
    return ProductCase(label, problem, u, factors, float(10.0 ** -rng.integers(2, 7)))
