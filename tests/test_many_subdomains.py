"""Block elimination, and the singular functions where materials meet."""

import functools
import operator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnm_jax as fnm
from fnm_jax.discretization.collocation.patches import PatchCutter
from fnm_jax.enrichment.singular.cross_points import compute_singular_exponents
from fnm_jax.strong_form.analysis import analyze_strong_form
from tests.helpers import assert_solved, compute_relative_error

FROZEN_FILE = Path(__file__).parent / "format_3" / "cross_point.npz"
RADII = np.linspace(0, 1, 8)
RING_DIFFUSIONS = np.array([1, 300, 0.2, 40, 1e4, 3, 0.5])
EXPONENT = 0.1
CONTRAST = 1 / np.tan(EXPONENT * np.pi / 4) ** 2


def evaluate_ring_solution(x):
    """The solution of −∇·(a∇u) = 4 with u = 0 on the rim. Its flux is −2r in every ring."""
    squares = jnp.clip(x @ x, RADII[:-1] ** 2, RADII[1:] ** 2)
    return jnp.sum((RADII[1:] ** 2 - squares) / RING_DIFFUSIONS)


def build_rings(boundary):
    pieces = [(fnm.Ball([0, 0], radius), a) for radius, a in zip(RADII[1:-1], RING_DIFFUSIONS, strict=False)]
    diffusion = fnm.Piecewise(pieces, RING_DIFFUSIONS[-1])
    return fnm.Elliptic(fnm.Ball([0, 0], 1), 4, diffusion=diffusion, boundary=boundary)


def evaluate_checkerboard_solution(x):
    """A solution r^λ f(θ) whose f is even about the middle of the stiff quadrants, and odd in the others."""
    angle = jnp.arctan2(x[1], x[0]) % (2 * np.pi)
    phase = EXPONENT * (angle % (np.pi / 2) - np.pi / 4)
    profile = jnp.where(angle % np.pi < np.pi / 2, jnp.cos(phase), -jnp.sin(phase) * CONTRAST**0.5)
    return (x @ x) ** (EXPONENT / 2) * jnp.where(angle < np.pi, profile, -profile)


def build_checkerboard():
    diffusion = fnm.Piecewise([(fnm.Box([0, 0], [1, 1]), CONTRAST), (fnm.Box([-1, -1], [0, 0]), CONTRAST)], 1)
    boundary = fnm.Dirichlet(evaluate_checkerboard_solution)
    return fnm.Elliptic(fnm.Box([-1, -1], [1, 1]), 0, diffusion=diffusion, boundary=boundary)


@pytest.mark.parametrize("contrast", [9, 161.4, 1e6])
def test_the_exponent_of_a_checkerboard_matches_its_closed_form(contrast):
    exponents = compute_singular_exponents(np.full(4, np.pi / 2), np.array([contrast, 1, contrast, 1]))
    np.testing.assert_allclose(exponents, [4 / np.pi * np.arctan(contrast**-0.5)], rtol=1e-10)


def test_the_corner_of_a_perfect_conductor_has_the_exponent_of_a_reentrant_corner():
    exponents = compute_singular_exponents(np.array([0.5, 1.5]) * np.pi, np.array([1e9, 1]))
    np.testing.assert_allclose(exponents, [2 / 3], rtol=1e-8)


def test_a_straight_interface_has_no_singularity():
    assert not len(compute_singular_exponents(np.full(2, np.pi), np.array([100.0, 1])))


@pytest.mark.slow
def test_seven_rings_are_solved_and_resumed():
    problem = build_rings(fnm.Dirichlet(0))
    u = fnm.solve(problem, rtol=1e-4)
    assert_solved(u, evaluate_ring_solution, below=1e-4)
    points = np.array([[0.05, 0.02], [-0.3, 0.4], [0.9, 0.1], [np.nan, 0], [2, 2]])
    np.testing.assert_allclose(
        u.derivative(points, 1), jax.jit(lambda x: u.derivative(x, 1))(points), atol=1e-6
    )
    assert_solved(fnm.solve(problem, rtol=1e-6, start=u), evaluate_ring_solution, below=1e-6)


@pytest.mark.slow
def test_seven_rings_without_a_dirichlet_condition_have_zero_mean():
    u = fnm.solve(build_rings(fnm.Neumann(-2)), rtol=1e-4)
    mean = np.sum(np.diff(RADII**4) / 2 / RING_DIFFUSIONS)
    assert_solved(u, lambda x: evaluate_ring_solution(x) - mean, below=1e-4)


@pytest.mark.slow
def test_a_cross_point_with_an_exponent_of_a_tenth_is_resolved(tmp_path):
    u = fnm.solve(build_checkerboard(), rtol=1e-6)
    assert compute_relative_error(u, evaluate_checkerboard_solution) < 1e-6
    assert u.stats["neurons"]["corner power"] == 16
    points = np.array([[0, 0], [1e-12, 3e-12], [-1e-7, 1e-8]])
    expected = [evaluate_checkerboard_solution(point) for point in points]
    np.testing.assert_allclose(u(points), expected, atol=1e-5)
    u.save(tmp_path / "u.npz")
    np.testing.assert_array_equal(fnm.load(tmp_path / "u.npz")(points), u(points))


def test_patches_tile_a_perforated_square_with_few_holes_each():
    centers = np.array(list(np.ndindex(5, 5))) + np.random.default_rng(0).uniform(0.35, 0.65, (25, 2))
    domain = functools.reduce(
        operator.sub, (fnm.Ball(center, 0.3) for center in centers), fnm.Box([0, 0], [5, 5])
    )
    strong_form = analyze_strong_form(fnm.Elliptic(domain, 1, boundary=fnm.Dirichlet(0)), 0.0, False, 1e-4)
    patches = PatchCutter().apply(strong_form).partition.subdomains
    points = np.random.default_rng(1).uniform(0, 5, (2000, 2))
    np.testing.assert_array_equal(sum(patch.inside(points) for patch in patches), domain.inside(points))
    assert sum(patch.volume for patch in patches) == pytest.approx(domain.volume, rel=1e-12)
    assert max(patch.volume for patch in patches) < 5


def test_the_frozen_format_3_file_loads():
    points = np.random.default_rng(0).uniform(-1, 1, (16, 2))
    expected = [evaluate_checkerboard_solution(point) for point in points]
    np.testing.assert_allclose(fnm.load(FROZEN_FILE)(points), expected, atol=1e-4)
