"""A derivative with respect to the location of a jump raises an error instead of returning zero."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnm_jax as fnm
from fnm_jax.inputs.moving_jumps import guard_moving_jumps
from fnm_jax.solvers.traced.partitioning import PartitionedProblem
from tests.helpers import LINE, SQUARE

pytestmark = pytest.mark.slow

ZERO = fnm.Dirichlet(0)


def compute_step(x, s):
    return jnp.where(x < s, 1.0, 0.0)


def solve_at_midpoint(source, domain=LINE, reaction=0, **options):
    problem = fnm.Elliptic(domain, source, reaction=reaction, boundary=ZERO)
    return fnm.solve(problem, neurons=32, **options)(0.5)


def evaluate_guarded(function, s):
    return guard_moving_jumps("source", lambda x: function(x[0], s), (1,))(jnp.array([0.25]))


@pytest.mark.parametrize(
    "differentiate",
    [
        jax.grad,
        jax.jacfwd,
        lambda function: jax.jit(jax.grad(function)),
        lambda function: jax.grad(jax.jit(function)),
        lambda function: jax.grad(lambda s: jax.vmap(function)(s * jnp.ones(2)).sum()),
    ],
    ids=["grad", "jvp", "jit of grad", "grad of jit", "grad of vmap"],
)
def test_moving_jump_in_the_source_is_rejected(differentiate):
    with pytest.raises(ValueError, match="jump in `source`.*comparison `<`"):
        differentiate(lambda s: solve_at_midpoint(lambda x: compute_step(x[0], s)))(0.3)


@pytest.mark.parametrize(
    ("message", "build_problem"),
    [
        ("`where`.*`>`", lambda s: fnm.Elliptic(SQUARE, 1, boundary=fnm.Dirichlet(where=lambda x: x[0] > s))),
        ("`value`", lambda s: fnm.Elliptic(SQUARE, boundary=fnm.Dirichlet(lambda x: compute_step(x[0], s)))),
        ("`target`", lambda s: fnm.Fit(LINE, fnm.Piecewise([(LINE, lambda x: compute_step(x[0], s))], 0))),
        (
            "`density`",
            lambda s: fnm.Elliptic(SQUARE, boundary=fnm.BoundaryEnergy(lambda x, u: (x[0] < s) * u**2)),
        ),
        ("`domain`.*`source`", lambda s: fnm.Elliptic(fnm.Interval(0, s), lambda x: compute_step(x[0], 0.1))),
    ],
)
def test_error_names_the_argument(message, build_problem):
    with pytest.raises(ValueError, match=message):
        jax.grad(lambda s: fnm.solve(build_problem(s), neurons=32).error_estimate)(0.3)


@pytest.mark.parametrize(
    ("operation", "function"),
    [
        ("`sign`", lambda x, s: jnp.sign(x - s)),
        ("`floor`", lambda x, s: jnp.floor(x * s)),
        ("`round`", lambda x, s: jnp.round(x + s)),
        ("`%`", lambda x, s: x % s),
        ("integer", lambda x, s: jnp.arange(4.0)[(x / s).astype(int)]),
        ("`<`", lambda x, s: jnp.heaviside(x - s, 0.5)),
        ("`<`", lambda x, s: jax.jit(compute_step)(x, jax.nn.relu(s))),
        ("`<`", lambda x, s: jax.checkpoint(compute_step)(x, s)),
        ("`<`", lambda x, s: jax.lax.cond(x > 0, compute_step, jnp.add, x, s)),
        ("`<`", lambda x, s: jax.lax.fori_loop(0, 2, lambda _, c: (s, compute_step(x, c[0])), (0.0, 0.0))[1]),
        ("`[<>]`", lambda x, s: jnp.interp(x - s, np.array([0.0, 1.0]), np.ones(2), left=0.0)),
    ],
)
def test_jump_is_rejected_only_under_differentiation(operation, function):
    with pytest.raises(ValueError, match=operation):
        jax.eval_shape(jax.grad(lambda s: evaluate_guarded(function, s)), 0.3)
    locations = jnp.array([0.2, 0.3])
    values = jax.jit(jax.vmap(lambda s: (evaluate_guarded(function, s), function(0.25, s))))(locations)
    np.testing.assert_array_equal(*values)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, s: s * compute_step(x, 0.3),
        lambda x, s: jnp.where(x < 0.3, s, 2 * s),
        lambda x, s: jnp.maximum(x, s) + jnp.abs(x - s) + jnp.clip(x, s, 1) + jax.nn.relu(s - x),
        lambda x, s: jax.nn.softplus(x - s) + jax.nn.elu(x - s) + jax.nn.leaky_relu(x - s),
        lambda x, s: (
            jnp.sinc(x - s) + jnp.hypot(x, s) + jnp.interp(x - s, np.array([-1.0, 1.0]), np.arange(2.0))
        ),
        lambda x, s: x * jnp.where(s > 0, s, 0),
        lambda x, s: s * compute_step(x, jax.lax.stop_gradient(s)),
        lambda x, s: s * compute_step(x, jnp.ceil(s)),
        lambda x, s: jax.lax.fori_loop(0, 3, lambda i, total: total + s * compute_step(x, i / 3), 0.0),
    ],
)
def test_fixed_jumps_and_kinks_are_differentiable(function):
    differentiate_both = lambda s: (
        jax.grad(lambda s: evaluate_guarded(function, s))(s),
        jax.grad(function, 1)(0.25, s),
    )
    np.testing.assert_allclose(*jax.jit(differentiate_both)(0.3))


def test_batched_jump_location_allows_a_gradient_in_its_height():
    def compute_value(height, s):
        return solve_at_midpoint(lambda x: height * compute_step(x[0], s))

    differentiate = jax.vmap(jax.value_and_grad(jax.jit(compute_value)), (None, 0))
    values, gradients = differentiate(2.0, jnp.array([0.3, 0.4]))
    assert values[0] < values[1]
    np.testing.assert_allclose(gradients, values / 2, rtol=1e-3)


def test_derivative_of_a_failed_solve_is_nan():
    def compute_value(p):
        return solve_at_midpoint(p[0], reaction=p[1], rtol=1e-7)

    value, gradient = jax.value_and_grad(compute_value)(jnp.array([1.0, 1e5]))
    assert np.isnan(value)
    assert np.isnan(gradient).all()


@pytest.mark.parametrize(
    ("message", "read_solution"),
    [
        ("jump in `density`", lambda u, s: u.integrate(lambda x, u: compute_step(x[0], s) * u)),
        ("u reaches the comparison `<`", lambda u, s: u.integrate(lambda x, u: compute_step(u, 0.1))),
        ("`domain`.*`density`", lambda u, s: u.integrate(lambda x, u: compute_step(x[0], 0.1) * u)),
        ("`domain`.*`where`", lambda u, s: u.flux(lambda x: x[0] < 0.1)),
    ],
)
def test_moving_jump_in_a_reading_is_rejected(message, read_solution):
    def read(s):
        domain = fnm.Box(jnp.zeros(2), jnp.array([1 + s, 1.0]))
        return read_solution(fnm.solve(fnm.Elliptic(domain, 1, boundary=ZERO), neurons=8), s)

    with pytest.raises(ValueError, match=message):
        jax.jvp(read, (0.3,), (1.0,))


def test_fixed_jump_in_a_density_is_differentiable():
    solve = lambda source: fnm.solve(fnm.Elliptic(LINE, source, boundary=ZERO), neurons=8)
    integrate = lambda source: solve(source).integrate(lambda x, u: compute_step(x[0], 0.5) * u)
    assert jax.eval_shape(jax.grad(integrate), 1.0).shape == ()


def test_boundary_data_may_select_faces_of_a_moving_domain_but_not_jump_within_one():
    def sample_data(length, threshold):
        domain = fnm.Box(jnp.zeros(2), jnp.array([length, 1.0]))
        value = lambda x: compute_step(x[0], threshold) + x[0]
        problem = PartitionedProblem(fnm.Elliptic(domain, boundary=fnm.Dirichlet(value))).traced_problem
        return problem.boundary[0].value.evaluate_on_reference(jnp.ones(2))

    assert jax.grad(sample_data)(2.0, 1e-9) == 1
    with pytest.raises(ValueError, match="`domain`, because `value` has a jump"):
        jax.grad(sample_data)(2.0, 0.3)
    # Under `jit` the size is unknown while the function is traced.
    gradients = jax.jit(jax.vmap(jax.grad(sample_data), (None, 0)))(2.0, np.array([1e-9, 0.3]))
    np.testing.assert_array_equal(gradients, [1, np.nan])
