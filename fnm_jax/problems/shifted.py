"""The shifted problem (L + shift · mass) u = f + mass · g, whose neurons serve eigenvalues and time steps."""

import copy
import functools
import operator
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from fnm_jax.inputs import data
from fnm_jax.inputs.data import Data
from fnm_jax.problems.elliptic import Elliptic
from fnm_jax.problems.energy import Energy
from fnm_jax.problems.piecewise import Piecewise
from fnm_jax.problems.problem import Problem


def combine_data(operation: Callable[[Any, Any], Any], left: Data, right: Data) -> Data:
    """Return the data whose value is `operation` of two scalar values. It keeps the regions of a Piecewise."""
    if isinstance(left, Piecewise):
        *values, default = (combine_data(operation, value, right) for value in left.values)
        return Piecewise(list(zip(left.regions, values, strict=True)), default)
    if isinstance(right, Piecewise):
        return combine_data(lambda a, b: operation(b, a), right, left)
    if not (callable(left) or callable(right)):
        return operation(left, right)
    return lambda x: operation(evaluate_data(left, x), evaluate_data(right, x))


multiply_data = functools.partial(combine_data, operator.mul)


def evaluate_data(field: Data, x: Any) -> Any:
    """Return the value of a function or a constant at the point `x`."""
    return field(x) if callable(field) else field


def sample_mass(mass: Data, points: np.ndarray) -> np.ndarray:
    """Sample `mass` at `points` of shape (points, d), and validate that it is positive."""
    values = data.sample("mass", mass, points)
    data.require_at_points("mass", values > 0, "positive", points)
    return values


def build_shifted_problem(problem: Problem, mass: Data, shift: float, load: Data) -> Problem:
    """Return a copy of `problem` with mass · (shift · u − load) added to its residual."""
    shifted = copy.copy(problem)
    if isinstance(shifted, Elliptic):
        shifted.reaction = combine_data(lambda c, m: c + shift * m, shifted.reaction, mass)
        shifted.sources = (*shifted.sources, multiply_data(mass, load))
        return shifted
    assert isinstance(shifted, Energy)
    density = shifted.density

    def compute_density(x: Any, u: Any, *derivatives: Any) -> Any:
        inertia = evaluate_data(mass, x) * (shift * u / 2 - evaluate_data(load, x)) * u
        return density(x, u, *derivatives) + jnp.reshape(inertia, ())

    shifted.density = compute_density
    return shifted
