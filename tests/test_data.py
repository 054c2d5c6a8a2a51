"""Data kernels are cached by jaxpr structure, and different data must never share a result."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnm_jax as fnm
from fnm_jax.inputs import data, pointwise

POINTS = np.random.default_rng(0).random((1500, 2))
X, Y = POINTS.T


def build_linear_function(factor, gradient):
    return lambda x: factor * x[0] + gradient @ x


def build_identity_with_custom_slope(slope):
    identity = jax.custom_jvp(lambda t: t)
    identity.defjvp(lambda primals, tangents: (primals[0], slope * tangents[0]))
    return lambda x: identity(x[0])


def test_different_constants_share_a_kernel_and_give_different_values():
    data.sample("f", build_linear_function(0.5, np.ones(2)), POINTS)
    misses = pointwise._build_kernel.cache_info().misses
    np.testing.assert_allclose(
        data.sample("f", build_linear_function(3.0, np.array([1.0, 2.0])), POINTS), 4 * X + 2 * Y
    )
    assert pointwise._build_kernel.cache_info().misses == misses


@pytest.mark.parametrize(
    ("build_function", "expected"),
    [
        (lambda n: lambda x: x[n], lambda n: POINTS[:, n]),
        (lambda n: lambda x: x[0] ** (n + 2), lambda n: X ** (n + 2)),
        (lambda n: lambda x: (lambda a, b: [a - b, b - a][n])(x[0], x[1]), lambda n: (-1) ** n * (X - Y)),
        (lambda n: jax.jit(build_linear_function(n + 0.5, np.ones(2))), lambda n: (n + 1.5) * X + Y),
        (lambda n: jax.jit(build_linear_function(0.0, np.array([1.0, n]))), lambda n: X + n * Y),
        (lambda n: lambda x: x[0] if jnp.ones(()) * n else x[1], lambda n: POINTS[:, 1 - n]),
    ],
)
def test_similar_functions_give_distinct_values(build_function, expected):
    for n in 0, 1:
        np.testing.assert_allclose(data.sample("f", build_function(n), POINTS), expected(n))


def test_jets_use_the_current_custom_jvp_rule():
    for slope in 2.0, 3.0:
        np.testing.assert_array_equal(
            data.sample_jets("f", build_identity_with_custom_slope(slope), POINTS, 1)[1], slope
        )


def test_each_solve_rereads_closure_variables():
    load = [1.0]
    problem = fnm.Elliptic(fnm.Interval(0, 1), lambda x: load[0] + 0 * x[0], boundary=fnm.Dirichlet(0))
    for load[0] in 1.0, 8.0:
        assert fnm.solve(problem, rtol=1e-8)(0.5) == pytest.approx(load[0] / 8)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_cosine_and_its_derivatives_are_accurate_to_machine_precision(dtype):
    z, function = np.linspace(-300, 300, 20001, dtype=dtype), fnm.Fourier.activation
    for order in range(5):
        exact_derivative = np.sin if order % 2 else np.cos
        expected = exact_derivative(z.astype(np.longdouble)) * (-1) ** math.ceil(order / 2)
        assert abs(np.asarray(jax.jit(jax.vmap(function))(z)) - expected).max() < 2 * np.finfo(dtype).eps
        function = jax.jacfwd(function)
