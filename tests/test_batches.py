"""Tests of `solve_batch`, and of solves on several devices."""

import functools
import socket
import subprocess
import sys
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnm_jax as fnm
from fnm_jax.linalg.householder import triangularize
from fnm_jax.solvers.batches import job, vectorized
from tests.helpers import LINE

pytestmark = pytest.mark.slow

ZERO_DIRICHLET = fnm.Dirichlet(0)
POINTS = np.linspace(0.05, 0.95, 7)
ROOT_DIRECTORY = Path(__file__).parents[1]


def build_sine_problem(p):
    source = lambda x: jnp.sin(p["frequency"] * np.pi * x[0])
    return fnm.Elliptic(LINE, source, diffusion=p["k"], boundary=ZERO_DIRICHLET)


PARAMETERS = {"frequency": [1.0, 2.0, 1.0, 130.0, 3.0], "k": [1.0, 2.0, -1.0, 1.0, 0.5]}
EXPECTED_VALUES = np.array(
    [np.sin(n * np.pi * POINTS) / k / (n * np.pi) ** 2 for n, k in zip(*PARAMETERS.values(), strict=True)]
)
VALID_MEMBERS = [0, 1, 3, 4]


def test_each_member_is_solved_or_flagged():
    batch = fnm.solve_batch(build_sine_problem, PARAMETERS, rtol=1e-6, chunk=3)
    assert batch.result.tolist() == [0, 0, fnm.Result.invalid_data, 0, 0]
    assert batch.neurons[3] > 85
    assert batch[0].stats["formulation"] == "least-squares collocation"
    assert batch[0].stats["points"] > batch.neurons[0]
    np.testing.assert_allclose(
        batch(POINTS)[np.array(VALID_MEMBERS)] / EXPECTED_VALUES[VALID_MEMBERS].std(axis=1)[:, None],
        (EXPECTED_VALUES / EXPECTED_VALUES.std(axis=1)[:, None])[VALID_MEMBERS],
        atol=1e-5,
    )
    assert np.isnan(batch(POINTS)[2]).all()
    assert batch[-1].flux("x0-") == pytest.approx(-1 / (3 * np.pi), rel=1e-5)
    assert "4 successful, 1 invalid_data" in repr(batch)
    with pytest.raises(ValueError, match="Member 2 has no solution"):
        batch[2]

    outputs = fnm.solve_batch(
        build_sine_problem, PARAMETERS, rtol=1e-6, chunk=3, output=lambda u: {"u": u(POINTS)}
    )
    np.testing.assert_allclose(outputs.outputs["u"], batch(POINTS), atol=1e-12)
    untraceable_outputs = fnm.solve_batch(
        build_sine_problem, PARAMETERS, rtol=1e-6, chunk=3, output=lambda u: float(u(POINTS[1]))
    )
    np.testing.assert_allclose(untraceable_outputs.outputs, batch(POINTS[1]), atol=1e-12)
    with pytest.raises(TypeError, match="`outputs`"):
        outputs(POINTS)


def test_untraceable_members_are_solved_eagerly():
    build_problem = lambda length: fnm.Elliptic(fnm.Interval(0, float(length)), 1, boundary=ZERO_DIRICHLET)
    batch = fnm.solve_batch(build_problem, [1, -1, 2])
    assert batch.result.tolist() == [0, fnm.Result.invalid_data, 0]
    np.testing.assert_allclose(batch(0.5), [1 / 8, np.nan, 3 / 8], rtol=1e-4)
    with pytest.raises(ValueError, match="empty or inverted"):
        fnm.solve_batch(build_problem, [-1, -2])
    assert (fnm.solve_batch(build_problem, [1, 2], time_limit=1e-9).result == fnm.Result.time_reached).all()


def test_interrupted_batch_keeps_solved_members():
    def build_problem(length):
        if float(length) > 1:
            raise KeyboardInterrupt
        return fnm.Elliptic(fnm.Interval(0, length), 1, boundary=ZERO_DIRICHLET)

    with pytest.raises(fnm.Interrupted) as caught:
        fnm.solve_batch(build_problem, [1.0, 2.0])
    assert caught.value.solution.result.tolist() == [0, fnm.Result.interrupted]
    assert caught.value.solution[0](0.5) == pytest.approx(1 / 8, rel=1e-4)


def test_time_limit_bounds_the_chunk_size(monkeypatch):
    """The clock is simulated: each member of a chunk takes one second."""
    seconds, chunk_sizes = [0.0], []
    vectorize_solve = vectorized.VectorizedStage._vectorize_solve

    def vectorize_timed_solve(stage, output):
        def solve_chunk(parameters):
            seconds[0] += len(parameters)
            chunk_sizes.append(len(parameters))
            return vectorize_solve(stage, output)(parameters)

        return solve_chunk

    for module in job, vectorized:
        monkeypatch.setattr(module, "time", types.SimpleNamespace(monotonic=lambda: seconds[0]))
    monkeypatch.setattr(vectorized.VectorizedStage, "_vectorize_solve", vectorize_timed_solve)
    build_problem = lambda k: fnm.Elliptic(LINE, k, boundary=ZERO_DIRICHLET)
    sources = np.arange(1.0, 1001)
    batch = fnm.solve_batch(build_problem, sources, neurons=16, time_limit=150)
    assert 150 <= seconds[0] < 1.1 * 150
    assert set(chunk_sizes) == {4, 32}
    solved_count = sum(chunk_sizes)
    np.testing.assert_allclose(batch(0.5)[:solved_count], sources[:solved_count] / 8, rtol=1e-4)
    assert (batch.result[solved_count:] == fnm.Result.time_reached).all()


@pytest.mark.parametrize(
    ("parameters", "options", "message"),
    [
        ([], {}, "`parameters`"),
        (3.0, {}, "`parameters`"),
        ({"frequency": [1, 2], "k": [1]}, {}, "`parameters`"),
        ([[1, 2], [1]], {}, "`parameters`"),
        (PARAMETERS, {"rtl": 1}, "`rtl`"),
        (PARAMETERS, {"chunk": 0}, "`chunk`"),
        (PARAMETERS, {"output": 3}, "`output`"),
        (PARAMETERS, {"output": False}, "`output`"),
        (PARAMETERS, {"devices": 2}, "`devices`"),
    ],
)
def test_error_names_the_invalid_argument(parameters, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fnm.solve_batch(build_sine_problem, parameters, **options)


def test_householder_qr_matches_lapack():
    rng = np.random.default_rng(0)
    rows, target = np.logspace(0, -8, 21)[:, None] * rng.standard_normal((21, 50)), rng.standard_normal(50)
    triangle, reduced_target = triangularize(rows, target)
    np.testing.assert_allclose(
        np.linalg.solve(triangle.T, reduced_target), np.linalg.lstsq(rows.T, target)[0], rtol=1e-6
    )


def test_two_processes_with_two_devices_each():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    command = [sys.executable, "-m", "tests.on_devices", address]
    workers = [
        subprocess.Popen([*command, rank], cwd=ROOT_DIRECTORY, stderr=subprocess.PIPE, text=True)
        for rank in "01"
    ]
    try:
        for worker in workers:
            errors = worker.communicate(timeout=240)[1]
            assert worker.returncode == 0, errors
    finally:
        for worker in workers:
            worker.kill()


def test_another_solver_runs_for_each_member():
    build_string = lambda tension: fnm.Elliptic(LINE, diffusion=tension, boundary=ZERO_DIRICHLET)
    solver = functools.partial(fnm.solve_eigenproblem, count=2)
    batch = fnm.solve_batch(build_string, [1.0, -1.0, 3.0], solver=solver, rtol=1e-8)
    assert batch.result.tolist() == [0, fnm.Result.invalid_data, 0]
    np.testing.assert_allclose(batch[2].values, 3 * np.pi**2 * np.array([1, 4]), rtol=1e-8)
    with pytest.raises(TypeError, match="`output`"):
        batch(0.5)
    lowest = fnm.solve_batch(build_string, [2.0], solver=solver, output=lambda pairs: pairs.values[0])
    np.testing.assert_allclose(lowest.outputs, [2 * np.pi**2], rtol=1e-4)
    built = fnm.build_solver(build_string, [1.0], solver=solver, rtol=1e-8)
    np.testing.assert_allclose(
        jax.grad(lambda tension: built(tension).values[1])(2.0), 4 * np.pi**2, rtol=1e-5
    )
