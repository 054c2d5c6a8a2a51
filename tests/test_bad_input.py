"""Invalid input raises an error that names the argument."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnm_jax as fnm
from fnm_jax.context.criteria import SolveMonitor, StoppingCriteria
from fnm_jax.context.solve_context import build_context
from fnm_jax.discretization.galerkin import relaxed, workspace
from tests.helpers import LINE, SQUARE


def solve_elliptic(source=1, *, order=2, diffusion=1, reaction=1, boundary=(), **options):
    problem = fnm.Elliptic(
        SQUARE, source, order=order, diffusion=diffusion, reaction=reaction, boundary=boundary
    )
    return fnm.solve(problem, **options)


def solve_plate(load=1, *, domain=SQUARE, rigidity=1, poisson=0.3):
    return fnm.solve(fnm.Plate(domain, load, rigidity=rigidity, poisson=poisson, boundary=fnm.Clamped()))


SMALL_CORNER_CONDITION = fnm.Dirichlet(where=lambda x: x.sum() < 0.01)
OVERLAPPING_CONDITIONS = [
    fnm.Dirichlet(where=lambda x: x[0] < 0.5002),
    fnm.Neumann(where=lambda x: x[0] > 0.5),
]

CASES = [
    ("`source`.*shape", lambda: solve_elliptic(lambda x: x)),
    ("`source`.*NaN", lambda: solve_elliptic(lambda x: jnp.log(x[0] - 0.5))),
    ("`source`.*shape", lambda: solve_elliptic(lambda x: x[2])),
    ("`source`", lambda: solve_elliptic("one")),
    ("`target`.*real", lambda: fnm.solve(fnm.Fit(LINE, lambda x: 1j * x[0]))),
    ("∫f \\+ ∮g = 1", lambda: solve_elliptic(reaction=0)),
    ("`where`.*no point", lambda: solve_elliptic(boundary=fnm.Dirichlet(where=lambda x: x[0] > 2))),
    ("`where`.*'x0-'", lambda: solve_elliptic(boundary=fnm.Dirichlet(where="left"))),
    ("`boundary`.*two", lambda: solve_elliptic(boundary=[fnm.Dirichlet(), fnm.Neumann(1, where="x0-")])),
    ("`boundary`", lambda: solve_elliptic(boundary=0)),
    ("`diffusion`.*positive", lambda: solve_elliptic(diffusion=-1)),
    ("`diffusion`.*positive", lambda: solve_elliptic(diffusion=lambda x: x[0] - 0.5)),
    ("`diffusion`.*definite", lambda: solve_elliptic(diffusion=[[1, 2], [2, 1]])),
    ("`diffusion`.*symmetric", lambda: solve_elliptic(diffusion=[[1, 0.5], [0, 1]])),
    ("`diffusion`.*shape", lambda: solve_elliptic(diffusion=np.eye(3))),
    ("`diffusion`.*not elliptic", lambda: solve_elliptic(diffusion={(1, 0): 1})),
    ("`boundary`.*two", lambda: solve_elliptic(boundary=OVERLAPPING_CONDITIONS)),
    ("`reaction`", lambda: solve_elliptic(reaction=[1, 2])),
    ("singular.*`advection`", lambda: fnm.solve(fnm.Elliptic(SQUARE, advection=[1, 0]))),
    ("`advection` has no energy", lambda: fnm.Elliptic(LINE, advection=1).energy(0)),
    ("`method`.*negative", lambda: solve_elliptic(reaction=-1, method=fnm.RelaxedGreedy(1))),
    ("PointLoad in `source`", lambda: solve_elliptic(fnm.PointLoad([0.5, 0.5], 1), dictionary=fnm.ReLU(3))),
    ("`density`.*convex in u", lambda: solve_elliptic(boundary=fnm.BoundaryEnergy(lambda x, u: -(u**2)))),
    (
        "`quadrature`.*no point",
        lambda: solve_elliptic(boundary=SMALL_CORNER_CONDITION, quadrature=fnm.Gauss(2, 2)),
    ),
    ("`advection`.*shape", lambda: fnm.Elliptic(SQUARE, advection=1)),
    ("`advection`.*order 2", lambda: fnm.Elliptic(LINE, order=4, advection=1)),
    ("`position`.*outside", lambda: solve_elliptic([1, fnm.PointLoad([0.5, 1.01], 1)])),
    ("`position`.*2 coordinates", lambda: solve_elliptic(fnm.PointLoad(0.5, 1))),
    ("`strength`", lambda: fnm.PointLoad(0.5, "heavy")),
    ("`load`.*shape", lambda: solve_plate(lambda x: x)),
    ("`rigidity`.*positive", lambda: solve_plate(rigidity=0)),
    ("`rigidity`.*mapping", lambda: solve_plate(rigidity={(2, 0): 1, (0, 2): 1})),
    ("`poisson`", lambda: solve_plate(poisson=0.6)),
    ("`domain`.*2 dimensions", lambda: solve_plate(domain=LINE)),
    ("`axis`", lambda: solve_elliptic(boundary=fnm.Periodic(2))),
    ("`boundary`.*twice", lambda: solve_elliptic(boundary=[fnm.Periodic(0), fnm.Periodic(0)])),
    ("`boundary`.*Box", lambda: fnm.Elliptic(fnm.Ball([0, 0], 1), boundary=fnm.Periodic(0))),
    (
        "`where`.*periodic face",
        lambda: solve_elliptic(boundary=[fnm.Periodic(0), fnm.Dirichlet(where="x0+")]),
    ),
    (
        "`where`.*no point",
        lambda: solve_elliptic(boundary=[fnm.Periodic(0), fnm.Periodic(1), fnm.Dirichlet()]),
    ),
    (
        "`where`.*no point",
        lambda: solve_elliptic(boundary=fnm.BoundaryEnergy(lambda x, u: u**2, where=lambda x: x[0] > 2)),
    ),
    ("`density`", lambda: solve_elliptic(boundary=fnm.BoundaryEnergy(lambda u: u**2))),
    ("`order`", lambda: solve_elliptic(order=3)),
    ("`derivative`", lambda: solve_elliptic(boundary=fnm.Neumann(1, derivative=1))),
    ("`slope`", lambda: solve_elliptic(boundary=fnm.Clamped(slope=1))),
    ("`field`", lambda: solve_elliptic(boundary=fnm.Neumann(field=[1, 2, 3]))),
    ("`penalty`", lambda: fnm.Dirichlet(penalty=0)),
    ("`dictionary`.*not smooth enough", lambda: solve_elliptic(order=4, dictionary=fnm.ReLU(1))),
    (
        "`dictionary`.*not smooth enough",
        lambda: solve_elliptic(dictionary=fnm.ReLU(0), method=fnm.RelaxedGreedy(1)),
    ),
    ("`dictionary`.*not smooth enough", lambda: solve_elliptic(order=4, dictionary=fnm.Ridge(jax.nn.relu))),
    ("`dictionary`", lambda: solve_elliptic(dictionary="relu")),
    ("`activation`", lambda: fnm.Ridge(lambda z: z if z > 0 else 0)),
    ("`element`", lambda: solve_elliptic(dictionary=fnm.Dictionary(lambda theta, x: theta * x, SQUARE))),
    ("`density`.*convex", lambda: fnm.solve(fnm.Energy(LINE, lambda x, u, du: u**2 - du @ du))),
    ("`density`", lambda: fnm.Energy(LINE, lambda x, u: u)),
    ("`a`", lambda: fnm.Interval(1, 1)),
    ("`lower`.*below", lambda: fnm.Box([0, 1], [1, 0])),
    ("`lower` has 2", lambda: fnm.Box([0, 0], [1, 1, 1])),
    ("`radius`", lambda: fnm.Ball([0, 0], 0)),
    ("`domain`", lambda: fnm.Elliptic((0, 1))),
    ("`problem`", lambda: fnm.solve(SQUARE)),
    ("`neurons`", lambda: solve_elliptic(neurons=0)),
    ("`neurons`", lambda: solve_elliptic(neurons=10**6)),
    ("`neurons`", lambda: solve_elliptic(neurons=6.5)),
    ("`rtol`", lambda: solve_elliptic(rtol=0)),
    ("`rtol`", lambda: solve_elliptic(rtol=-1e-3)),
    ("`atol`", lambda: solve_elliptic(atol=np.nan)),
    ("`norm`", lambda: solve_elliptic(norm="max")),
    ("`keep`", lambda: solve_elliptic(keep="first")),
    ("`key`", lambda: solve_elliptic(key="seed")),
    ("`time_limit`", lambda: solve_elliptic(time_limit=0)),
    ("`method`", lambda: solve_elliptic(method=fnm.OrthogonalGreedy)),
    ("`points`", lambda: fnm.Sobol(-4)),
    ("`cells`", lambda: fnm.Gauss(0, 2)),
    ("`quadrature`.*limit", lambda: solve_elliptic(quadrature=fnm.Gauss(10**4, 4))),
    ("`sampler` and `density`", lambda: fnm.MonteCarlo(10, density=lambda x: 1)),
    ("`bound`", lambda: fnm.RelaxedGreedy(-1)),
    ("`k`", lambda: fnm.ReLU(-1)),
]


@pytest.mark.parametrize(("message", "call"), CASES, ids=[message for message, _ in CASES])
def test_invalid_argument_is_named_before_the_greedy_loop_runs(message, call, monkeypatch):
    monkeypatch.delattr(workspace, "run_rounds")
    monkeypatch.delattr(relaxed, "run_steps")
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize(
    "source",
    [
        lambda x: 2 * x[:1],
        lambda x: float(np.interp(x[0], [0, 1], [0, 2])),
        lambda x: 2 * x[0] if x[0] > 0 else 0,
    ],
    ids=["shape (1,)", "numpy", "python"],
)
def test_ordinary_data_is_accepted(source):
    context = build_context(
        fnm.Elliptic(SQUARE, source, reaction=1),
        StoppingCriteria(0, 0, "L2", 1),
        SolveMonitor(None),
        np.random.default_rng(0),
    )
    assert context.sample(fnm.Gauss(1, 1)).load.sum() == pytest.approx(1)


@pytest.mark.parametrize(
    ("dimension", "order", "message"), [(1, 34, "at most 32"), (500, 4, "limit is 8,192")]
)
def test_order_above_the_limits_is_rejected(dimension, order, message):
    with pytest.raises(ValueError, match=message):
        fnm.Elliptic(fnm.Ball([0] * dimension, 1), order=order)


def test_domain_below_float32_resolution_is_rejected(float32):
    with pytest.raises(ValueError, match="jax_enable_x64"):
        fnm.solve(fnm.Elliptic(fnm.Interval(1e6, 1e6 + 1), 1, boundary=fnm.Dirichlet(0)))


def test_energy_underflow_is_rejected():
    with pytest.raises(ValueError, match="beyond the range of float64"):
        fnm.solve(fnm.Elliptic(fnm.Interval(0, 1), 1e-200, reaction=1), neurons=8)


@pytest.mark.parametrize(
    ("corrupt_nodes", "message"),
    [
        (lambda nodes: nodes._replace(weights=-nodes.weights), "positive `weights`"),
        (lambda nodes: nodes._replace(points=nodes.points[:, 0]), r"`points` of shape \(8, 1\)"),
    ],
)
def test_custom_rule_is_validated(corrupt_nodes, message):
    class CustomRule(fnm.Rule):
        boundary = fnm.Gauss(4, 2).boundary

        def interior(self, domain, rng):
            return corrupt_nodes(fnm.Gauss(4, 2).interior(domain, rng))

    with pytest.raises(ValueError, match=message):
        fnm.solve(fnm.Elliptic(fnm.Interval(0, 1), 1, reaction=1), quadrature=CustomRule())
