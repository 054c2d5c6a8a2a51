"""The progress bar."""

import io
import re
import sys
import types

import pytest
import tqdm.std

import fnm_jax as fnm
from fnm_jax.solvers import progress
from tests.solver_cases import SOLVER_CASES

pytestmark = pytest.mark.slow


class FakeTerminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def set_time_step(monkeypatch):
    """Return a function that makes tqdm's clock advance by `time_step` seconds on each read."""

    def patch_clock(time_step):
        ticks = iter(range(10**9))
        monkeypatch.setattr(tqdm.std, "time", lambda: 1e9 + time_step * next(ticks))

    return patch_clock


@pytest.mark.parametrize(
    ("option", "stream_class", "time_step", "is_visible"),
    [
        (None, FakeTerminal, 1.0, True),
        (None, FakeTerminal, 1e-3, False),
        (None, io.StringIO, 1.0, False),
        (True, io.StringIO, 1e-3, True),
        (False, FakeTerminal, 1.0, False),
    ],
)
def test_visibility_depends_on_the_option_the_stream_and_the_duration(
    option, stream_class, time_step, is_visible, set_time_step, monkeypatch
):
    set_time_step(time_step)
    stderr = stream_class()
    monkeypatch.setattr(sys, "stderr", stderr)
    with progress.open_progress_bar(option, 10, "members") as bar:
        for _ in range(10):
            bar.update()
    assert "10/10" in stderr.getvalue() if is_visible else not stderr.getvalue()


def test_a_notebook_gets_the_bar_on_stdout(set_time_step, monkeypatch, capsys):
    set_time_step(1.0)
    shell = types.SimpleNamespace(kernel=None)
    monkeypatch.setitem(sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell))
    with progress.open_progress_bar(None, None, "neurons") as bar:
        for _ in range(5):
            bar.update()
    stdout, stderr = capsys.readouterr()
    assert ("5 neurons" in stdout, stderr) == (True, "")


@pytest.mark.parametrize("name", SOLVER_CASES)
def test_the_bar_advances_in_every_discretization(name, set_time_step, capsys):
    set_time_step(1.0)
    solver_case = SOLVER_CASES[name]
    u = fnm.solve(
        solver_case.build_case(0).problem, **solver_case.options, **solver_case.resume_criteria, progress=True
    )
    lines = capsys.readouterr().err.split("\r")[1:]
    neuron_counts = [int(re.search(r"(\d+)(/\d+)? neurons", line)[1]) for line in lines]
    assert len(set(neuron_counts)) > 2
    assert (neuron_counts[-1], f"error estimate {u.error_estimate:.1e}" in lines[-1]) == (u.neurons, True)
