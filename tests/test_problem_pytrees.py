"""Problems and their components are pytrees whose leaves are their data."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnm_jax as fnm
from fnm_jax.solvers.traced.partitioning import PartitionedProblem, TracedCoefficient
from tests.helpers import LINE, SQUARE, evaluate_smooth_solution

HALF_SQUARE = fnm.Box([0, 0], [0.5, 1])
PROBLEMS = {
    "elliptic": fnm.Elliptic(
        SQUARE,
        [evaluate_smooth_solution, fnm.PointLoad([0.5, 0.5], 2)],
        diffusion=fnm.Piecewise([(HALF_SQUARE, 3)], 4),
        advection=[1, 2],
        boundary=[fnm.Periodic(0), fnm.Dirichlet(5, where=["x1-"], penalty=0.1), fnm.Robin(6, where="x1+")],
    ),
    "plate": fnm.Plate(SQUARE, 1, rigidity=2, poisson=0.3, boundary=fnm.Clamped(slope=1)),
    "energy": fnm.Energy(LINE, lambda x, u, du: du @ du, boundary=fnm.BoundaryEnergy(lambda x, u: u**2)),
    "fit": fnm.Fit(LINE, evaluate_smooth_solution),
    "regression": fnm.Fit.samples(np.linspace(0, 1, 50)[:, None], np.ones(50)),
}


@pytest.mark.parametrize("problem", PROBLEMS.values(), ids=PROBLEMS)
def test_flattening_round_trip_preserves_the_problem(problem):
    leaves, structure = jax.tree.flatten(problem)
    assert all(callable(leaf) or isinstance(leaf, float | np.ndarray) for leaf in leaves)
    assert repr(jax.tree.unflatten(structure, leaves)) == repr(problem)
    opaque_structure = jax.tree.structure(jax.tree.map(lambda _: object(), problem))
    assert opaque_structure == structure
    assert hash(opaque_structure) == hash(structure)


def test_key_paths_name_the_data():
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(PROBLEMS["elliptic"])]
    assert paths == [
        ".boundary_parts[0].value",
        ".boundary_parts[1].coefficient",
        ".boundary_parts[1].flux",
        ".sources[0]",
        ".point_loads[0].strength",
        ".reaction",
        ".advection",
        ".diffusion.values[0]",
        ".diffusion.values[1]",
    ]


def test_partitioning_replaces_only_the_traced_leaves():
    def partition(p):
        problem = fnm.Elliptic(
            SQUARE,
            [evaluate_smooth_solution, eqx.Partial(jnp.dot, p * jnp.ones(2))],
            diffusion=fnm.Piecewise([(HALF_SQUARE, p)], 4),
            boundary=fnm.Robin(2, p),
        )
        partitioned = PartitionedProblem(problem)
        assert partitioned.traced == {"sources", "diffusion", "flux"}
        assert partitioned.traced_problem.sources[0] is evaluate_smooth_solution
        assert isinstance(partitioned.traced_problem.sources[1], TracedCoefficient)
        assert partitioned.placeholder_problem.diffusion.values == (1, 4)
        assert (
            partitioned.placeholder_problem.boundary[0].coefficient,
            partitioned.placeholder_problem.boundary[0].flux,
        ) == (2, 0)

    jax.eval_shape(partition, 1.0)


def test_gradient_with_respect_to_a_problem_is_a_problem():
    problem = fnm.Elliptic(LINE, 3, diffusion=2, boundary=fnm.Dirichlet(1))
    gradient = jax.grad(lambda problem: fnm.solve(problem, rtol=1e-7, neurons=32)(0.5))(problem)
    # u(1/2) = value + source / (8 · diffusion)
    derivatives = gradient.sources[0], gradient.diffusion, gradient.boundary[0].value
    np.testing.assert_allclose(derivatives, [1 / 16, -3 / 32, 1], rtol=1e-5)
