"""Validation of systems and complex data, which precedes every fit."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnm_jax as fnm
from fnm_jax.discretization.collocation.fit import CollocationFit

SQUARE, LINE = fnm.Box([0, 0], [1, 1]), fnm.Interval(0, 1)
FIXED = fnm.Dirichlet(0)


def compute_poisson(x, u, du, d2u):
    return jnp.trace(d2u, axis1=-2, axis2=-1) + 1


def compute_stokes(x, u, du, d2u):
    return jnp.append(du[2] - jnp.trace(d2u[:2], axis1=1, axis2=2), jnp.trace(du[:2]))


def solve_equation(residual=compute_poisson, boundary=FIXED, components=None, domain=SQUARE, **options):
    return fnm.solve(fnm.Equation(domain, residual, components=components, boundary=boundary), **options)


def solve_elasticity(boundary=FIXED, domain=SQUARE, **data):
    return fnm.solve(fnm.Elasticity(domain, boundary=boundary, **{"young": 1, "poisson": 0.3} | data))


def trace_solve(make_problem):
    return jax.eval_shape(lambda value: fnm.solve(make_problem(value)), 1.0)


INVALID_CALLS = [
    (r"`residual` must give shape \(2,\)", lambda: solve_equation(lambda x, u, du, d2u: du, components=2)),
    ("`residual` must give a number", lambda: solve_equation(lambda x, u, du, d2u: du)),
    (r"`residual` must take \(x, u, du, d2u\)", lambda: solve_equation(lambda x, u: u)),
    ("`residual` must take.*out of bounds", lambda: solve_equation(lambda x, u, du, d2u: du[2])),
    ("`residual` must be written with jax", lambda: solve_equation(lambda x, u, du, d2u: np.sin(u))),
    ("`residual` must give real", lambda: solve_equation(lambda x, u, du, d2u: 1j * u)),
    ("`residual` must be finite", lambda: solve_equation(lambda x, u, du, d2u: d2u[0, 0] + jnp.log(-x[0]))),
    ("does not determine", lambda: solve_equation(lambda x, u, du, d2u: jnp.diag(d2u[0]), components=2)),
    ("`components`", lambda: solve_equation(components=0)),
    (
        r"`residual` of boundary\[0\]",
        lambda: solve_equation(boundary=fnm.BoundaryEquation(lambda x, n, u, du: du)),
    ),
    ("lacks conditions", lambda: solve_equation(boundary=fnm.Dirichlet(0, where=["x0-", "x0+", "x1-"]))),
    ("lacks conditions", lambda: solve_equation(boundary=fnm.Dirichlet(0, where="x0-"), domain=LINE)),
    ("are 1 at .* need 2", lambda: solve_equation(compute_stokes, fnm.Dirichlet(0, component=0), 3)),
    ("singular", lambda: solve_equation(lambda x, u, du, d2u: d2u[0, 0] + np.pi**2 * u - 1, domain=LINE)),
    ("does not apply to Equation", lambda: solve_equation(boundary=fnm.Neumann(1))),
    ("`dictionary`", lambda: solve_equation(dictionary=fnm.Tanh())),
    ("`method`", lambda: solve_equation(method=fnm.OrthogonalGreedy(form="weak"))),
    ("`norm`", lambda: solve_equation(norm="energy")),
    ("`component` of .* below 2", lambda: solve_elasticity(fnm.Dirichlet(0, component=2))),
    ("`component`.*distinct", lambda: fnm.Dirichlet(0, component=[1, 1])),
    (r"`value` must give shape \(2,\)", lambda: solve_elasticity(fnm.Dirichlet([0, 0, 0]))),
    (r"`value` must give shape \(2,\)", lambda: solve_elasticity(fnm.Traction(1.0))),
    (r"`body_force` must give shape \(2,\)", lambda: solve_elasticity(body_force=1.0)),
    ("`penalty`", lambda: solve_elasticity(fnm.Dirichlet(0, penalty=0.1))),
    ("two conditions on component 1", lambda: solve_elasticity([FIXED, fnm.Dirichlet(0, component=1)])),
    ("two conditions on the traction", lambda: solve_elasticity([FIXED, fnm.Traction([1, 0])])),
    ("out of balance", lambda: solve_elasticity(fnm.Traction([1, 0], where="x0+"))),
    ("out of balance", lambda: solve_elasticity((), body_force=lambda x: jnp.array([0.5 - x[1], 0]))),
    ("`young` must be positive", lambda: solve_elasticity(young=-1)),
    ("`poisson` must be above", lambda: solve_elasticity(poisson=0.5, plane="strain")),
    ("`density` must be positive", lambda: solve_elasticity(density=0)),
    ("`plane`", lambda: solve_elasticity(plane="flat")),
    ("`domain` of Elasticity", lambda: solve_elasticity(domain=LINE)),
    ("`value` or `pressure`", lambda: fnm.Traction([1, 0], pressure=1)),
    ("needs an Elasticity", lambda: fnm.Elliptic(SQUARE, boundary=fnm.Traction([1, 0]))),
    ("has a `component`", lambda: fnm.Elliptic(SQUARE, boundary=fnm.Dirichlet(0, component=0))),
    ("`order` 2", lambda: fnm.solve(fnm.Elliptic(LINE, 1j, order=4, boundary=fnm.Clamped()))),
    ("`diffusion` must be positive", lambda: fnm.solve(fnm.Elliptic(LINE, 1j, diffusion=-1, boundary=FIXED))),
    (
        "size of `domain`",
        lambda: trace_solve(lambda size: fnm.Equation(fnm.Interval(0, size), compute_poisson)),
    ),
]


@pytest.mark.parametrize(("message", "call"), INVALID_CALLS)
def test_invalid_system_is_refused_before_any_fit(message, call, monkeypatch):
    monkeypatch.setattr(CollocationFit, "__init__", lambda *_: pytest.fail("a fit was started"))
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_nonlinearity_is_found_wherever_it_starts():
    assert fnm.Equation(
        SQUARE, lambda x, u, du, d2u: jnp.where(x[0] > 0, x @ du, u) + jnp.trace(d2u)
    ).is_linear
    assert not fnm.Equation(SQUARE, lambda x, u, du, d2u: jnp.trace(d2u) + jnp.maximum(u - 1e9, 0)).is_linear
    radiation = fnm.BoundaryEquation(lambda x, normal, u, du: du @ normal + u**4)
    assert not fnm.Equation(SQUARE, compute_poisson, boundary=radiation).is_linear
