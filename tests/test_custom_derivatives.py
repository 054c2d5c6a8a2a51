"""Functions that differ only in a custom derivative rule never share compiled code."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnm_jax as fnm
from fnm_jax.inputs.programs import run_staged
from fnm_jax.problems.densities import validate_density
from tests.helpers import LINE, record_compilations


def build_jvp_square(slope):
    square = jax.custom_jvp(lambda t: t**2 / 2)
    square.defjvp(lambda primals, tangents: (square(*primals), slope * primals[0] * tangents[0]))
    return square


def build_vjp_square(slope):
    square = jax.custom_vjp(lambda t: t**2 / 2)
    square.defvjp(lambda t: (t**2 / 2, t), lambda t, cotangent: (slope * t * cotangent,))
    return square


def build_nested_square(slope):
    """Build a function that depends on `slope` only through the rule of its rule."""
    identity = jax.custom_jvp(lambda t: t)
    identity.defjvp(lambda primals, tangents: (primals[0], slope * tangents[0]))
    square = jax.custom_jvp(lambda t: t**2 / 2)
    square.defjvp(lambda primals, tangents: (square(*primals), identity(*primals) * tangents[0]))
    return square


def build_jitted_square(slope):
    return jax.jit(build_jvp_square(slope))


def compute_curvature(function):
    """Compute the second derivative of `function` at zero, by the compiled kernel for densities."""
    problem = fnm.Energy(LINE, lambda x, u, du: function(du[0]))
    (term,) = problem.sample(fnm.Gauss(2, 2), np.random.default_rng(0)).terms
    return validate_density(term)


@pytest.mark.parametrize(
    "build_square", [build_jvp_square, build_vjp_square, build_nested_square, build_jitted_square]
)
def test_density_uses_its_rule_and_recompiles_only_if_the_rule_changes(build_square):
    for slope in 2.0, 3.0:
        assert compute_curvature(build_square(slope)) == pytest.approx(slope)
    with record_compilations() as compiled:
        assert compute_curvature(build_square(2.0)) == pytest.approx(2.0)
    assert not compiled


@pytest.mark.parametrize("activation", [jax.nn.relu, jax.nn.softplus, fnm.Fourier.activation])
def test_library_rules_do_not_cause_recompilation(activation):
    compute_curvature(lambda t: t**2 + activation(t))
    with record_compilations() as compiled:
        compute_curvature(lambda t: t**2 + activation(t))
    assert not compiled


@pytest.mark.parametrize("build_square", [build_jvp_square, build_vjp_square])
def test_gradient_of_staged_data_uses_the_current_rule(build_square):
    for slope in 2.0, 3.0:
        square = build_square(slope)
        gradient = jax.grad(lambda p, square=square: run_staged(lambda: square(p)))(1.0)
        assert gradient == pytest.approx(slope)


def test_rule_that_raises_is_harmless_without_differentiation():
    @jax.custom_jvp
    def double(t):
        return 2 * t

    @double.defjvp
    def reject_derivative(primals, tangents):
        raise NotImplementedError

    np.testing.assert_array_equal(jax.vmap(lambda p: run_staged(lambda: double(p)))(jnp.ones(2)), 2)
