"""Define log-normal conductivities on the unit square, with source 1 and zero Dirichlet data."""

import jax.numpy as jnp
import numpy as np

import fnm_jax as fnm
from benchmarks.measurement import time_call
from benchmarks.published import build_cube

# The log-conductivity has variance 1 and covariance exp(−r² / (2 CORRELATION_LENGTH²)), to 1e-4 on the
# square. It is a truncated Fourier series in each coordinate.
CORRELATION_LENGTH = 0.3
FOURIER_PERIOD = 2.4
MAX_HARMONIC = 6
RTOL = 1e-4
VERIFIED_MEMBER_COUNT = 8  # The number of batch members that are compared with the reference solution.
EVALUATION_POINTS = np.random.default_rng(7).random((2048, 2))

_frequencies = 2 * np.pi / FOURIER_PERIOD * np.arange(-MAX_HARMONIC, MAX_HARMONIC + 1)
_spectral_density = np.exp(-((CORRELATION_LENGTH * _frequencies) ** 2) / 2)
_amplitudes = np.sqrt(2 * _spectral_density / _spectral_density.sum())


def draw_fourier_coefficients(member_count: int, seed: int) -> np.ndarray:
    """Draw the standard normal Fourier coefficients of `member_count` fields, of shape (members, 13, 13)."""
    return np.random.default_rng(seed).standard_normal((member_count, len(_frequencies), len(_frequencies)))


def build_problem(fourier_coefficients: np.ndarray) -> fnm.Elliptic:
    """Return the problem whose log-conductivity has the given Fourier coefficients, of shape (13, 13)."""
    modes = lambda t: _amplitudes * jnp.cos(_frequencies * t + np.pi / 4)
    conductivity = lambda x: jnp.exp(jnp.vdot(fourier_coefficients, jnp.outer(modes(x[0]), modes(x[1]))))
    return fnm.Elliptic(build_cube(2), 1, diffusion=conductivity, boundary=fnm.Dirichlet(0))


def evaluate_logarithms(batch_coefficients: np.ndarray) -> np.ndarray:
    """Return each member's log-conductivity on a grid, of shape (members, points)."""
    modes = _amplitudes * np.cos(_frequencies * np.linspace(0, 1, 17)[:, None] + np.pi / 4)
    return (modes @ batch_coefficients @ modes.T).reshape(len(batch_coefficients), -1)


def compute_max_relative_error(values: np.ndarray, reference_values: np.ndarray) -> float:
    """Return the largest relative L² error over the members. Both arrays have shape (members, points)."""
    return float(
        (np.sqrt(np.mean((values - reference_values) ** 2, axis=1)) / reference_values.std(axis=1)).max()
    )


class FiniteElementSolver:
    """This solver uses Lagrange triangles, and precomputes what is independent of the conductivity."""

    def __init__(self, degree: int, cells_per_axis: int, *, is_graded: bool = False) -> None:
        import skfem  # This is in the `benchmarks` extra.

        self.name = f"degree {degree} on {cells_per_axis}² squares"
        nodes = np.linspace(0, 1, cells_per_axis + 1)
        nodes = np.sin(np.pi * nodes / 2) ** 2 if is_graded else nodes
        mesh = skfem.MeshTri.init_tensor(nodes, nodes)
        basis = skfem.Basis(mesh, getattr(skfem, f"ElementTriP{degree}")())
        self._basis = basis
        self._load = skfem.LinearForm(lambda v, _: v).assemble(basis)
        self._boundary_dofs = basis.get_dofs()
        self._evaluation_matrix = basis.probes(EVALUATION_POINTS.T).tocsr()
        x = np.asarray(basis.global_coordinates())
        self._modes = _amplitudes * np.cos(_frequencies * x[..., None] + np.pi / 4)

    def solve_members(self, batch_coefficients: np.ndarray) -> np.ndarray:
        """Solve for each member, and return the values at `POINTS`, of shape (members, points)."""
        import skfem
        from skfem.helpers import dot, grad

        form = skfem.BilinearForm(lambda u, v, w: w.a * dot(grad(u), grad(v)))
        member_values = []
        for fourier_coefficients in batch_coefficients:
            conductivity = np.exp((self._modes[0] @ fourier_coefficients * self._modes[1]).sum(-1))
            matrix = form.assemble(self._basis, a=conductivity)
            solution = skfem.solve(*skfem.condense(matrix, self._load, D=self._boundary_dofs))
            member_values.append(self._evaluation_matrix @ solution)
        return np.array(member_values)


def compute_reference_values(batch_coefficients: np.ndarray) -> np.ndarray:
    """Return reference values at `POINTS` from quartic elements, of shape (members, points)."""
    return FiniteElementSolver(4, 32, is_graded=True).solve_members(batch_coefficients)


def find_fastest_fem_solver(
    batch_coefficients: np.ndarray, reference_values: np.ndarray
) -> FiniteElementSolver:
    """Return the fastest finite element solver that meets `RTOL` on the given members."""
    accurate_solvers = []
    for degree in 3, 4:
        candidates = (
            FiniteElementSolver(degree, cells_per_axis)
            for cells_per_axis in (8, 12, 16, 20, 24, 32, 48, 64, 96)
        )
        accurate_solvers.append(
            next(
                solver
                for solver in candidates
                if compute_max_relative_error(solver.solve_members(batch_coefficients), reference_values)
                <= RTOL
            )
        )
    return min(
        accurate_solvers, key=lambda solver: time_call(lambda: solver.solve_members(batch_coefficients))[1]
    )
