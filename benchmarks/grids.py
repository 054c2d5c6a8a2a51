"""Benchmark batches and gradients with data on a grid (M6 and M7), against scikit-fem."""

from argparse import Namespace
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import interpolate

import fnm_jax as fnm
from benchmarks.batches import UNIT_SQUARE, ZERO_DIRICHLET, ResultRow, _run_measurements, time_cold_and_warm
from benchmarks.measurement import (
    format_in_baseline_units,
    time_call,
)

IMAGE_COUNT = 64
IMAGE_SIZE = 64
RTOLS_BY_INTERPOLATION = {"linear": 3e-3, "nearest": 3e-2}
# So many members of the highest contrast, and so many others, are compared with finite elements.
VERIFIED_MEMBER_COUNT = 2
EVALUATION_POINTS = np.random.default_rng(0).uniform(size=(2048, 2))
PARAMETER_GRID_SIZE = 32
SENSOR_POINTS = EVALUATION_POINTS[:64]
SENSOR_READING = 0.02


def draw_log_images(seed: int, count: int, size: int) -> np.ndarray:
    """Draw Gaussian fields of unit variance and covariance (−Δ + 9)⁻², of shape (count, size, size)."""
    wavenumbers = np.pi * np.arange(size)
    amplitudes = 1 / (np.add.outer(wavenumbers**2, wavenumbers**2) + 9)
    amplitudes[0, 0] = 0
    cosines = np.cos(np.outer(np.linspace(0, 1, size), wavenumbers)) * np.where(wavenumbers, np.sqrt(2), 1)
    noise = np.random.default_rng(seed).standard_normal((count, size, size))
    return cosines @ (noise * amplitudes / np.linalg.norm(amplitudes)) @ cosines.T


def draw_images(
    seed: int, interpolation: str, count: int = IMAGE_COUNT, size: int = IMAGE_SIZE
) -> np.ndarray:
    """Draw the conductivities of M6: log-normal for "linear", and 3 or 12 for "nearest"."""
    logarithms = draw_log_images(seed, count, size)
    return np.exp(logarithms) if interpolation == "linear" else np.where(logarithms < 0, 3.0, 12.0)


def build_image_problem(image: Any, interpolation: str) -> fnm.Elliptic:
    """Build one member of M6."""
    diffusion = fnm.GridField(image, UNIT_SQUARE, interpolation)
    return fnm.Elliptic(UNIT_SQUARE, 1, diffusion=diffusion, boundary=ZERO_DIRICHLET)


def build_finite_element_basis(faces: np.ndarray) -> Any:
    """Return biquadratic elements on the unit square, with these `faces` along both axes."""
    import skfem

    return skfem.Basis(skfem.MeshQuad.init_tensor(faces, faces), skfem.ElementQuad2(), intorder=6)


def solve_by_finite_elements(basis: Any, diffusion: np.ndarray, load: np.ndarray | None = None) -> np.ndarray:
    """Solve with zero boundary values, for `diffusion` at the quadrature points. The default source is 1."""
    import skfem
    from skfem.helpers import dot, grad

    matrix = skfem.BilinearForm(lambda u, v, w: w["a"] * dot(grad(u), grad(v))).assemble(basis, a=diffusion)
    load = skfem.LinearForm(lambda v, _: v).assemble(basis) if load is None else load
    return skfem.solve(*skfem.condense(matrix, load, D=basis.get_dofs()))


def compute_image_reference(image: np.ndarray, interpolation: str, subdivision: int = 2) -> np.ndarray:
    """Return the finite element solution of one member of M6 at `EVALUATION_POINTS`."""
    size = len(image)
    is_nearest = interpolation == "nearest"
    basis = build_finite_element_basis(np.linspace(0, 1, subdivision * (size - 1 + is_nearest) + 1))
    nodes = (np.arange(size) + 0.5) / size if is_nearest else np.linspace(0, 1, size)
    field = interpolate.RegularGridInterpolator((nodes, nodes), image, interpolation, False, None)
    diffusion = field(tuple(np.asarray(basis.global_coordinates())))
    return basis.probes(EVALUATION_POINTS.T) @ solve_by_finite_elements(basis, diffusion)


def measure_image_errors(images: np.ndarray, interpolation: str, values: np.ndarray) -> dict[int, float]:
    """Return the relative errors of some members, whose `values` are given at `EVALUATION_POINTS`."""
    if interpolation == "linear":
        contrasts = images.max(axis=(1, 2)) / images.min(axis=(1, 2))
    else:
        contrasts = (np.diff(np.diff(images, axis=1), axis=2) ** 2).sum(axis=(1, 2))  # of the corners
    errors = {}
    for member in {*contrasts.argsort()[-VERIFIED_MEMBER_COUNT:].tolist(), *range(VERIFIED_MEMBER_COUNT)}:
        reference = compute_image_reference(images[member], interpolation)
        errors[member] = float(np.sqrt(np.mean((values[member] - reference) ** 2)) / reference.std())
    return errors


def measure_images(unit_seconds: float) -> list[ResultRow]:
    """Solve both batches of M6."""
    rows = []
    for interpolation, rtol in RTOLS_BY_INTERPOLATION.items():

        def solve_images(seed: int, interpolation: str = interpolation, rtol: float = rtol) -> fnm.Batch:
            build_problem = lambda image: build_image_problem(image, interpolation)
            return fnm.solve_batch(build_problem, draw_images(seed, interpolation), rtol=rtol)

        batch, cold_seconds, warm_seconds = time_cold_and_warm(solve_images)
        values = np.asarray(batch(EVALUATION_POINTS))
        error = max(measure_image_errors(draw_images(1, interpolation), interpolation, values).values())
        warm_text, cold_text = (
            format_in_baseline_units(t, unit_seconds) for t in (warm_seconds, cold_seconds)
        )
        result = f"{error:.0e}, estimate {batch.error_estimate.max():.0e}; {warm_text} warm, {cold_text} cold"
        is_met = error <= rtol and warm_seconds <= unit_seconds / 4
        rows.append(ResultRow(f"M6: 64 {interpolation} images", f"{rtol:g}, in B/4", result, is_met))
    return rows


def build_inverse_problem(logarithms: Any) -> fnm.Elliptic:
    """Build the problem of M7, whose diffusion is the exponential of a cubic spline."""
    field = fnm.GridField(logarithms, UNIT_SQUARE, "cubic")
    return fnm.Elliptic(UNIT_SQUARE, 1, diffusion=lambda x: jnp.exp(field(x)), boundary=ZERO_DIRICHLET)


def build_misfit(solver: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Return the misfit of M7 as a function of the logarithms."""
    return lambda logarithms: ((solver(logarithms)(SENSOR_POINTS) - SENSOR_READING) ** 2).sum() / 2


def compute_reference_gradient(logarithms: np.ndarray, subdivision: int = 4) -> np.ndarray:
    """Return the gradient of the misfit of M7, by a finite element adjoint."""
    size = len(logarithms)
    basis = build_finite_element_basis(np.linspace(0, 1, subdivision * (size - 1) + 1))
    cardinal_splines = interpolate.make_interp_spline(np.linspace(0, 1, size), np.eye(size))
    first, second = cardinal_splines(np.asarray(basis.global_coordinates()).reshape(2, -1))
    diffusion = np.exp(((first @ logarithms) * second).sum(axis=1)).reshape(basis.dx.shape)
    probes = basis.probes(SENSOR_POINTS.T)
    u = solve_by_finite_elements(basis, diffusion)
    adjoint = solve_by_finite_elements(basis, diffusion, probes.T @ (probes @ u - SENSOR_READING))
    products = (basis.interpolate(u).grad * basis.interpolate(adjoint).grad).sum(axis=0)
    return -first.T @ ((basis.dx * diffusion * products).reshape(-1, 1) * second)


def measure_gradient(unit_seconds: float) -> list[ResultRow]:
    """Differentiate the misfit of M7."""
    *samples, logarithms = draw_log_images(2, 9, PARAMETER_GRID_SIZE)
    solver, build_seconds = time_call(lambda: fnm.build_solver(build_inverse_problem, np.array(samples)))
    compute_misfit = jax.jit(build_misfit(solver))
    compute_gradient = jax.jit(jax.grad(build_misfit(solver)))
    gradient, first_seconds = time_call(lambda: compute_gradient(logarithms))
    gradient_seconds, solve_seconds = (
        min(time_call(lambda function=function: function(logarithms))[1] for _ in range(10))
        for function in (compute_gradient, compute_misfit)
    )
    reference = compute_reference_gradient(logarithms)
    error = np.linalg.norm(gradient - reference) / np.linalg.norm(reference)
    ratio = gradient_seconds / solve_seconds
    first_text, build_text = (
        format_in_baseline_units(t, unit_seconds) for t in (first_seconds, build_seconds)
    )
    result = f"{error:.0e}; {ratio:.1f} solves; first call {first_text}, after {build_text} to build"
    is_met = error <= 1e-3 and ratio <= 3 and first_seconds <= unit_seconds / 4
    return [ResultRow("M7: gradient in 32² values", "1e-3, in 3 solves; first call B/4", result, is_met)]


def run_suite(options: Namespace) -> None:
    """Print the table of the selected cases."""
    _run_measurements(options, {"M6": measure_images, "M7": measure_gradient})
