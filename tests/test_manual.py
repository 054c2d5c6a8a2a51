"""The examples in the README, the manual and the notebooks run, and so does `python -m fnm_jax`."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import numpy as np
import pytest

from fnm_jax.__main__ import main

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
CODE_BLOCKS = {
    page.name: re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
EXAMPLES = {name: "\n".join(blocks) for name, blocks in CODE_BLOCKS.items() if blocks}


@pytest.mark.parametrize("page", EXAMPLES)
def test_examples_print_finite_numbers(page, capsys):
    exec(EXAMPLES[page], {})
    stdout = capsys.readouterr().out
    assert re.search(r"\d\.\d", stdout)
    assert "nan" not in stdout


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
def test_notebooks_run_and_output_figures(path):
    cells = nbclient.execute(nbformat.read(path, as_version=4), cwd=ROOT).cells
    assert any("image/png" in output.get("data", ()) for cell in cells for output in cell.get("outputs", ()))


def test_main_prints_a_convergence_table(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["fnm_jax"])
    main()
    _, h1_errors, _, relative_errors, estimates = np.loadtxt(capsys.readouterr().out.splitlines()[-4:]).T
    assert (np.diff(h1_errors) < 0).all()
    assert h1_errors[-1] < 2.4e-2
    np.testing.assert_allclose(np.log2(estimates / relative_errors), 0, atol=1)


def test_main_exits_without_a_traceback_on_a_broken_pipe():
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with os.fdopen(write_descriptor) as pipe:
        command = [sys.executable, "-m", "fnm_jax", "--help"]
        process = subprocess.run(command, cwd=ROOT, stdout=pipe, stderr=subprocess.PIPE, text=True)
    assert process.returncode == -signal.SIGPIPE
    assert "Error" not in process.stderr
