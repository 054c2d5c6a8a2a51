"""Convergence studies, their tables and plots, and the table of theorems in docs/theory.md."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure

import fnm_jax as fnm
from fnm_jax import theory
from fnm_jax.theory.over_points import _PaddedRule

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
INTERVAL = fnm.Interval(-1, 1)
GREEDY_WITHOUT_REFINEMENT = fnm.OrthogonalGreedy(refine=False)


def exact_solution(x):
    return jnp.cos(np.pi * x[0])


PROBLEM = fnm.Elliptic(INTERVAL, lambda x: (1 + np.pi**2) * exact_solution(x), reaction=1)


def test_convergence_over_neurons():
    study = theory.convergence(PROBLEM, exact_solution)
    assert (study.quantity, study.sizes.tolist(), study.predicted) == ("H1 error", [16, 32, 64, 128], 3)
    assert study.order == pytest.approx(3, abs=0.5)


def test_convergence_of_a_solution_and_its_estimates():
    u = fnm.solve(PROBLEM, neurons=64, method=GREEDY_WITHOUT_REFINEMENT)
    x = (np.arange(4000) + 0.5) / 2000 - 1
    study = theory.convergence(u, exact_solution, norm="L2")
    estimate_study = theory.convergence(u)
    assert study.predicted == estimate_study.predicted == 4
    assert study.values[-1] == pytest.approx(np.sqrt(2 * np.mean((u(x) - np.cos(np.pi * x)) ** 2)), rel=1e-2)
    np.testing.assert_allclose(np.log2(estimate_study.values / study.values), 0, atol=1.5)


def test_convergence_of_the_relaxed_algorithm():
    options = {"dictionary": fnm.Fourier(bounds=4), "method": fnm.RelaxedGreedy(1.5)}
    study = theory.convergence(PROBLEM, exact_solution, norm="energy", **options)
    assert study.predicted == 1 / 2
    assert study.order > 1 / 2
    # ‖cos(ωx + b)‖² in H¹ is at most 2(1 + ω²).
    assert (study.values**2 / 2 < theory.relaxed_bound(study.sizes, 1.5, np.sqrt(34))).all()


def test_convergence_over_points():
    """The midpoint rule is of second order, and with ReLU(3) Theorem 8 gives half that."""
    build_rule = lambda cells: fnm.Gauss(cells, 1)
    study = theory.convergence(PROBLEM, exact_solution, "points", [128, 512, 2048], quadrature=build_rule)
    assert (study.sizes.tolist(), study.predicted) == ([128, 512, 2048], 1)
    assert study.order > 0.85


def test_padding_preserves_the_sampled_energy():
    problem = fnm.Elliptic(fnm.Ball([0, 0], 1), 1, boundary=fnm.Robin(2))
    base_rule = fnm.MonteCarlo(50, 30)
    rules = base_rule, _PaddedRule(base_rule, 128, 64)
    forms = [problem.sample(rule, np.random.default_rng(0)) for rule in rules]
    unpadded_integral, padded_integral = (form.weights @ np.sin(form.points).T for form in forms)
    assert forms[1].points.shape == (2, 192)
    np.testing.assert_allclose(padded_integral, unpadded_integral)


def test_convergence_over_the_penalty():
    """With −u″ = 2, the penalty increases u by δ times the flux, which is 2."""
    problem = fnm.Elliptic(INTERVAL, 2, boundary=fnm.Dirichlet(0))
    study = theory.convergence(problem, lambda x: 1 - x[0] ** 2, "penalty")
    np.testing.assert_allclose(study.values, 2 * np.sqrt(2) * np.array([1e-1, 1e-2, 1e-3]), rtol=1e-2)
    assert (study.order, study.predicted) == pytest.approx((1, 1 / 2), abs=0.01)
    assert (study.values < theory.penalty_bound(study.sizes)).all()
    assert problem.boundary[0].quadratic_weight is None


def test_study_table_and_plot():
    study = theory.Study("neurons", [2, 4, 8], "error", [1, 1 / 2, 1 / 16], 1.5)
    label = "<b>$x_$</b>"
    study_with_bound = study.beside(label, lambda n: 8 / n)
    assert [line.split() for line in str(study_with_bound).splitlines()[2:]] == [
        ["4", "5.000e-01", "1.00", "2.000e+00"],
        ["8", "6.250e-02", "3.00", "1.000e+00"],
        ["fitted", "order", "2.00,", "predicted", "1.50"],
    ]
    assert "<td>8</td><td>6.250e-02</td><td>3.00</td>" in study_with_bound._repr_html_()
    assert "<th>&lt;b&gt;$x_$&lt;/b&gt;</th>" in study_with_bound._repr_html_()
    assert not study.bounds

    ax = study_with_bound.plot(Figure().subplots())
    ax.figure.draw_without_rendering()
    _, predicted_curve, bound = (line.get_ydata() for line in ax.lines)
    np.testing.assert_allclose([predicted_curve, bound], [[1, 2**-1.5, 1 / 8], [4, 2, 1]])
    assert (ax.get_xlabel(), ax.get_ylabel(), ax.get_yscale()) == ("neurons", "error", "log")


@pytest.mark.parametrize(
    "get_plot_method",
    [
        lambda: theory.peano(exact_solution, INTERVAL).plot,
        lambda: theory.radon(lambda x: jnp.exp(-x @ x), fnm.Ball([0, 0, 0], 1), knots=8).plot,
        lambda: theory.variation_norm(lambda x: 1.0, INTERVAL).plot,
        lambda: theory.maurey(theory.bernstein_counterexample(), repeats=1).plot_norms,
        lambda: theory.three_parameters(exact_solution).plot,
        lambda: theory.bernstein_counterexample().plot,
    ],
)
def test_plots_have_labeled_axes(get_plot_method):
    ax = Figure().subplots()
    assert get_plot_method()(ax) is ax
    assert ax.has_data() and ax.get_xlabel() and ax.get_ylabel()


def test_matplotlib_loads_only_for_a_plot():
    script = (
        "import sys; from fnm_jax import theory; study = theory.sharp_example(); print(study._repr_html_());"
        "assert 'matplotlib' not in sys.modules; sys.modules['matplotlib'] = None; study.plot()"
    )
    process = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert re.match(r"ImportError: .*`plots` extra", process.stderr.splitlines()[-1])


def test_docs_map_every_theorem_to_existing_functions_and_tests():
    page = (ROOT / "docs/theory.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| (.*?) \| (.*?) \|(.*?)\|$", page.split("## The papers")[1], re.MULTILINE)[1:]
    trees = (ast.parse(path.read_text(encoding="utf-8")) for path in ROOT.glob("tests/test_*.py"))
    defined_names = {getattr(node, "name", None) for tree in trees for node in tree.body}
    documented_names = set()
    for statement, function_cell, test_cell in rows:
        function_names = re.findall(r"`(\w+)", function_cell)
        test_names = re.findall(r"`(\w+)`", test_cell)
        assert all(hasattr(theory, name) or hasattr(fnm, name) for name in function_names), statement
        assert set(test_names) <= defined_names, statement
        assert (function_names and test_names) or function_cell.startswith("Nothing to compute"), statement
        documented_names.update(function_names)
    statement_counts = {"Theorem": 10, "Lemma": 3, "Corollary": 1, "Proposition": 1}
    numbered_statements = {
        f"{label} {n}" for label, count in statement_counts.items() for n in range(1, count + 1)
    }
    assert numbered_statements <= {re.split("[:,]", statement)[0] for statement, _, _ in rows}
    assert {name for name in theory.__all__ if name.islower()} <= documented_names


@pytest.mark.parametrize(
    ("call", "message_pattern"),
    [
        (lambda: theory.convergence(INTERVAL), "`problem`"),
        (lambda: theory.convergence(PROBLEM, exact_solution, "cells"), "`over`"),
        (lambda: theory.convergence(PROBLEM, over="points"), "`exact`"),
        (lambda: theory.convergence(PROBLEM, "cos"), "`exact`"),
        (lambda: theory.convergence(PROBLEM, exact_solution, norm="max"), "`norm`"),
        (lambda: theory.convergence(PROBLEM, exact_solution, neurons=64), "`sizes`"),
        (lambda: theory.convergence(PROBLEM, exact_solution, "penalty", [0.1, 0]), "`sizes`"),
        (lambda: theory.convergence(PROBLEM, exact_solution, "penalty"), "Dirichlet or Clamped"),
        (
            lambda: theory.convergence(PROBLEM, exact_solution, "points", quadrature=fnm.Sobol(64)),
            "`quadrature`",
        ),
        (lambda: theory.convergence(theory.bernstein_counterexample().solution, over="points"), "`problem`"),
        (lambda: theory.sharp_example().beside("bound", [1, 2]), "`bound`"),
    ],
)
def test_invalid_arguments_raise(call, message_pattern):
    with pytest.raises((TypeError, ValueError), match=message_pattern):
        call()
