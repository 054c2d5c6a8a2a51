"""Text and HTML summaries list the problem data, call no user function, and escape names."""

from xml.etree import ElementTree

import jax
import numpy as np
import pytest

import fnm_jax as fnm
from tests.display_cases import BRACKET, MARKUP_NAME, build_plane_wave, fail_on_call

SQUARE = fnm.Box([0, 0], [1, 1])


def parse_html_cells(problem_or_solution):
    """Return the cell texts, and check that the HTML is well formed and has only table tags."""
    table = ElementTree.fromstring(problem_or_solution._repr_html_())
    assert {element.tag for element in table.iter()} <= {"table", "tr", "th", "td", "code"}
    return ["".join(cell.itertext()) for row in table for cell in row]


def test_a_problem_summary_lists_its_data_and_conditions():
    problem = fnm.Elliptic(
        SQUARE,
        [fail_on_call, 3, fnm.PointLoad([0.5, 0.25], 2)],
        diffusion=fnm.Piecewise([(fnm.Ball([0, 0], 0.5), [[2, 0], [0, 1]])], 1e-3),
        advection=[1, 0],
        boundary=[
            fnm.Dirichlet(20, where=["x0-"], penalty=0.01),
            fnm.Robin(5, flux=lambda x: fail_on_call(), where=lambda x: fail_on_call()),
            fnm.Neumann(field=fail_on_call, where="x0+"),
            fnm.Periodic(1),
        ],
    )
    assert repr(problem).splitlines() == [
        "Elliptic problem of order 2",
        "  domain       Box([0.0, 0.0], [1.0, 1.0])",
        "  source       function fail_on_call + 3",
        "  diffusion    Piecewise([[2, 0], [0, 1]], else 0.001)",
        "  advection    [1, 0]",
        "  point loads  2 at [0.5, 0.25]",
        '  boundary     Dirichlet(20, penalty=0.01) on "x0-"',
        "               Robin(5, flux=function) where function holds",
        '               Neumann(field=function fail_on_call) on "x0+"',
        "               Periodic(1)",
    ]
    assert " ".join(parse_html_cells(problem)).split() == repr(problem).split()


@pytest.mark.parametrize(
    ("problem", "expected_text"),
    [
        (
            fnm.Plate(BRACKET, 7, rigidity=2, poisson=0.3, boundary=fnm.Clamped()),
            "load 7 rigidity 2 poisson 0.3",
        ),
        (fnm.Fit(SQUARE, fail_on_call), "target function fail_on_call"),
        (fnm.Fit.samples(np.arange(1e4), np.ones(10**4)), "target array of shape (10000,)"),
        (fnm.Elliptic(fnm.Box([0] * 1000, [1] * 1000)), "in 1000 dimensions diffusion 1 boundary natural"),
        (fnm.Elliptic(SQUARE, order=4, diffusion={(2, 0): 1, (0, 2): 3}), "1 on ∂[0, 0], 3 on ∂[1, 1]"),
        (
            fnm.Elliptic(SQUARE, boundary=[fnm.Dirichlet(k, where=fail_on_call) for k in range(99)]),
            "and 91 more",
        ),
    ],
    ids=["plate", "fit", "regression", "many dimensions", "mapping", "many conditions"],
)
def test_the_summary_of_each_problem_type_is_short(problem, expected_text):
    assert expected_text in " ".join(repr(problem).split())
    assert expected_text in " ".join(parse_html_cells(problem))
    assert len(repr(problem)) < 600


def test_densities_are_not_traced_again():
    calls = []
    density = lambda x, u, du=None: calls.append(1) or u**2
    problem = fnm.Energy(SQUARE, density, boundary=fnm.BoundaryEnergy(density))
    calls.clear()
    assert "BoundaryEnergy(function)" in parse_html_cells(problem)
    assert not calls


def test_names_are_escaped():
    name = MARKUP_NAME + "</table><script>\x1b\n"
    problem = fnm.Elliptic(fnm.Ball([0, 0], 1, name=name), boundary=fnm.Dirichlet(where=name))
    assert parse_html_cells(problem)[-1] == rf'Dirichlet(0) on "{MARKUP_NAME}</table><script>\x1b\n"'


def test_repr_accepts_traced_data_and_uninitialized_problems():
    problem = fnm.Elliptic(SQUARE, boundary=fnm.Dirichlet())
    texts = []

    def record_repr(value):
        problem.reaction = value[0, 0]
        problem.diffusion = value
        problem.boundary[0].quadratic_weight = value[0, 0]
        texts.append(repr(problem))

    jax.eval_shape(record_repr, np.eye(2))
    assert "traced array of shape (2, 2)" in texts[0]
    assert "penalty=traced number" in texts[0]
    assert repr(problem) == texts[0]
    assert repr(object.__new__(fnm.Elliptic)) == "Elliptic"


def test_a_solution_summary_lists_its_result_and_neuron_counts():
    cell_texts = parse_html_cells(build_plane_wave(fnm.Elliptic(SQUARE), [1, 2]))
    assert dict(zip(cell_texts[1::2], cell_texts[2::2], strict=True)) == {
        "result": "successful",
        "error estimate": "1.0e-05",
        "neurons": "2 (cosines: 2)",
        "domain": repr(SQUARE),
        "problem": "Elliptic problem of order 2",
    }
