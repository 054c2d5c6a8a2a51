"""A solution is NaN well outside its domain, and finite on and near it."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnm_jax as fnm
from fnm_jax.networks.network import Network
from fnm_jax.solution.traced import TracedSolution
from tests.helpers import SQUARE

CUBE = fnm.Box([0, 0, 0], [1, 1, 1])
TRIANGLE = fnm.Polygon([[0, 0], [1, 0], [0, 1]])


def build_solution(domain):
    """Return a network of one neuron, without a solve."""
    elements = fnm.ReLU(3).build_elements(domain, 1, bounded=False)
    return fnm.Solution(domain, Network(elements, np.full((1, domain.dimension + 1), 0.3), np.ones(1)), 0.0)


def build_notched_mesh():
    points = np.array(list(itertools.product([0, 0.5, 1], repeat=3)))
    cells = [
        [np.ravel_multi_index(vertex, (3, 3, 3)) for vertex in np.cumsum([origin, *steps], axis=0)]
        for origin in itertools.product([0, 1], repeat=3)
        if origin != (1, 1, 1)
        for steps in itertools.permutations(np.eye(3, dtype=int))
    ]
    return fnm.Mesh(points, cells)


OUTSIDE_POINTS = {
    "interval": (lambda: fnm.Interval(2, 3), [3.02]),
    "thin box": (lambda: fnm.Box([0, 0], [100, 1]), [50, 1.02]),
    "ball": (lambda: fnm.Ball([1, 1, 1, 1], 1), [1.6] * 4),
    "triangle": (lambda: TRIANGLE, [0.55, 0.55]),
    "ring": (lambda: fnm.Ball([0, 0], 1) - fnm.Ball([0, 0], 0.1), [0, 0]),
    "thin ring": (lambda: fnm.Ball([0, 0], 1) - fnm.Ball([0, 0], 0.9999), [0.5, 0]),
    "two intervals": (lambda: fnm.Interval(0, 1) | fnm.Interval(2, 3), [1.5]),
    "cavity": (lambda: CUBE - fnm.Ball([0.5] * 3, 0.2), [0.5] * 3),
    "mesh": (build_notched_mesh, [0.7] * 3),
}


@pytest.mark.parametrize("name", OUTSIDE_POINTS)
def test_values_are_nan_only_well_outside(name):
    build_domain, outside_point = OUTSIDE_POINTS[name]
    domain = build_domain()
    u = build_solution(domain)
    nodes = fnm.Sobol(512).boundary(domain, np.random.default_rng(0))
    offsets = 0.009 * (domain.upper - domain.lower).min() * nodes.normals
    points = np.vstack([outside_point, nodes.points, nodes.points + offsets])
    values, extrapolated = np.asarray(u(points)), np.asarray(u(points, extrapolate=True))
    assert np.isnan(values[0])
    assert np.isfinite(extrapolated).all()
    np.testing.assert_allclose(values[1:], extrapolated[1:], rtol=1e-14)


def test_derivatives_are_nan_outside_without_a_host_callback():
    u = build_solution(TRIANGLE)
    points = np.array([[0.5, 0.5], [0.9, 0.9]])
    compute_gradients = jax.jit(jax.vmap(jax.grad(u)))
    assert "callback" not in str(jax.make_jaxpr(compute_gradients)(points))
    for gradients in compute_gradients(points), u.derivative(points):
        np.testing.assert_array_equal(np.isnan(gradients), [[False, False], [True, True]])
    assert np.isfinite(u.derivative(points, extrapolate=True)).all()
    assert np.isnan(TracedSolution.from_solution(u, None, throw=True)(points)).tolist() == [False, True]


def test_float32_points_on_a_distant_boundary_are_finite():
    u = build_solution(fnm.Interval(1e6 + 0.03, 1e6 + 0.1))
    assert np.isfinite(u(np.float32([1e6 + 0.03, 1e6 + 0.1]))).all()


def test_samples_always_extrapolate():
    assert np.isfinite(build_solution(fnm.Samples(np.linspace(0, 1, 9)))(5.0))


def test_a_domain_of_traced_size_masks_each_member():
    def evaluate(length):
        u = fnm.solve(fnm.Fit(fnm.Interval(0, length), lambda x: x[0]), neurons=16)
        return jnp.array([u(1.5), u(1.5, extrapolate=True)])

    values = jax.vmap(evaluate)(np.array([1.0, 2.0]))
    np.testing.assert_array_equal(np.isnan(values), [[True, False], [False, False]])


def test_extrapolate_must_be_boolean():
    with pytest.raises(TypeError, match="`extrapolate` must be True or False"):
        build_solution(SQUARE)([0, 0], extrapolate="no")
