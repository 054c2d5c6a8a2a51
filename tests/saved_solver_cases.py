"""The problems of the files in `format_1_solvers/`, which hold one solution from each solver of d4b7370."""

import jax.numpy as jnp

import fnm_jax as fnm
from benchmarks import practical
from benchmarks.published import build_cosine_problem, build_gaussian_problem
from tests.solver_cases import build_regression_case

_L_SHAPE = practical.PRACTICAL_CASES["U11"]
_SCREENED_LINE, _SCREENED_SQUARE = build_cosine_problem(1, 1), build_cosine_problem(2, 2)
_REGRESSION = build_regression_case(0)

# For each file: the problem, its exact solution, the options that wrote it, and those that resume it.
SAVED_CASES = {
    "galerkin": (*_SCREENED_LINE, {"neurons": 16, "dictionary": fnm.ReLU(3)}, {"neurons": 32}),
    "relaxed": (
        *_SCREENED_LINE,
        {"neurons": 64, "dictionary": fnm.Tanh(), "method": fnm.RelaxedGreedy(3)},
        {"neurons": 128, "dictionary": fnm.Tanh(), "method": fnm.RelaxedGreedy(3)},
    ),
    "random_features": (*_SCREENED_SQUARE, {"rtol": 1e-3}, {"rtol": 1e-9}),
    "grouped": (*build_gaussian_problem(4), {"rtol": 1e-5}, {"rtol": 1e-10}),
    "singular": (_L_SHAPE.build_problem(), _L_SHAPE.exact, {"rtol": 1e-3}, {"rtol": 1e-7}),
    "empirical": (_REGRESSION.problem, lambda x: jnp.sin(12 * x[0]), {"neurons": 4}, {"neurons": 16}),
    "traced": (*_SCREENED_SQUARE, {"rtol": 1e-3, "neurons": 128}, {"rtol": 1e-9}),
}
