"""`Elliptic` problems with complex data, as real systems for the real and the imaginary part."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fnm_jax import jets
from fnm_jax.domains.domain import Domain
from fnm_jax.domains.traced import get_reference_domain
from fnm_jax.inputs import data
from fnm_jax.inputs.data import Data
from fnm_jax.problems.conditions import BoundaryPart, Clamped, Dirichlet, Neumann, Robin
from fnm_jax.problems.elliptic import Elliptic
from fnm_jax.problems.problem import Problem
from fnm_jax.problems.systems.complex_data import has_complex_values, split_complex_data
from fnm_jax.problems.systems.partition import ComponentPartition
from fnm_jax.problems.systems.problem import LinearRows, StateFunction, SystemProblem, build_value_rows
from fnm_jax.quadrature.rule import Nodes
from fnm_jax.runtime.arrays import xp


def convert_complex_problem(problem: Problem) -> Problem:
    """Return a `ComplexElliptic` if `problem` is an `Elliptic` with complex data, and otherwise `problem`."""
    if not isinstance(problem, Elliptic):
        return problem
    point = get_reference_domain(problem.domain).center
    fields = [problem.sources, problem.diffusion, problem.reaction, problem.advection, problem.boundary]
    return ComplexElliptic(problem) if has_complex_values(fields, point) else problem


class ComplexElliptic(SystemProblem):
    """The equation −∇·(a∇u) + b·∇u + cu = f of an `Elliptic`, whose data is stored as pairs of real parts.

    `boundary` holds the real parts of the conditions, and `imaginary_conditions` their imaginary parts.
    """

    _data_fields = ("sources", "point_loads", "diffusion", "reaction", "advection", "imaginary_conditions")
    is_self_adjoint = True

    def __init__(self, problem: Elliptic) -> None:
        if problem.half_order > 1 or isinstance(problem.diffusion, dict) or problem.boundary_energies:
            raise TypeError(
                "Complex data needs an Elliptic of `order` 2, whose `diffusion` is a number, a matrix or a "
                "function, and whose `boundary` has no BoundaryEnergy."
            )
        super().__init__(problem.domain, 2, ())
        self.domain = problem.domain  # with its slits
        for label, part in problem._parts_by_label.items():
            self._validate_slit_part(label, part)
        self.boundary_parts, self.imaginary_conditions = split_complex_data(problem.boundary)
        self._boundary_labels, self.periodic_axes = problem._boundary_labels, problem.periodic_axes
        self.sources = split_complex_data(problem.sources)
        self.point_loads = problem.point_loads
        self.diffusion = split_complex_data(problem.diffusion)
        self.reaction = split_complex_data(problem.reaction)
        self.advection = () if problem.advection is None else split_complex_data(problem.advection)

    def build_partition(self, subdomains: Sequence[Domain]) -> ComponentPartition:
        return ComponentPartition(self.domain, subdomains, 2, is_complex=True)

    def list_interior_data(self) -> list[tuple[str, Data]]:
        sources = [source for parts in self.sources for source in parts]
        named = ("source", sources), ("reaction", self.reaction), ("advection", self.advection)
        return [*self.list_leading_data(), *((name, part) for name, parts in named for part in parts)]

    def list_leading_data(self) -> list[tuple[str, Data]]:
        return [("diffusion", part) for part in self.diffusion]

    def list_boundary_data(self) -> list[tuple[BoundaryPart, str, Data]]:
        conditions = *self.boundary, *self.imaginary_conditions
        return [(part, name, getattr(part, name)) for part in conditions for name in part._data_fields]

    def sample_diffusion(self, points: np.ndarray) -> Any:
        """Return the rows of the complex diffusion matrix and its divergence, of shape (points, d + 1, d)."""
        real, imaginary = (data.sample_matrices("diffusion", part, points) for part in self.diffusion)
        diagonals = xp.diagonal(real[:, :-1], 0, 1, 2), xp.diagonal(imaginary[:, :-1], 0, 1, 2)
        # A coordinate stretching may turn the real part negative, but never gives a negative real number.
        is_valid = ((diagonals[0] > 0) | (diagonals[1] != 0)).all(axis=1)
        real = data.require_or_nan("diffusion", real.T, is_valid[None, None], "positive or not real", points)
        return real.T + 1j * imaginary

    def sample_isotropic_diffusion(self, points: np.ndarray) -> np.ndarray:
        """Return the diffusion at the positions of point loads, where it must be a scalar."""
        matrices = self.sample_diffusion(points)[:, :-1]
        if not np.allclose(matrices, matrices[:, :1, :1] * np.eye(points.shape[1]), rtol=1e-12, atol=0):
            raise ValueError(
                "With complex data, `diffusion` must be a scalar at the position of a PointLoad."
            )
        return matrices[:, 0, 0]

    def find_wavenumber(self, points: np.ndarray) -> float | None:
        """Return k if the operator is −a(Δ + k²) at all `points`, with a constant a and a real k > 0."""
        matrices = self.sample_diffusion(points)[:, :-1]
        squares = -_sample_complex("reaction", self.reaction, points) / matrices[:, 0, 0]
        is_isotropic = (matrices == matrices[0, 0, 0] * np.eye(points.shape[1])).all()
        is_helmholtz = is_isotropic and not self.advection and (squares == abs(squares[0])).all()
        return float(np.sqrt(abs(squares[0]))) if is_helmholtz and squares[0] else None

    def sample_interior_rows(self, points: np.ndarray, get_state: StateFunction) -> LinearRows:
        diffusion = self.sample_diffusion(points)
        velocity = -diffusion[:, -1]
        if self.advection:
            velocity = velocity + _sample_complex("advection", self.advection, points, points.shape[1:])
        leading = [jets.compress_tensor(-part[:, :-1].T) for part in (diffusion.real, diffusion.imag)]
        reaction = _sample_complex("reaction", self.reaction, points)
        sources = (_sample_complex("source", parts, points) for parts in zip(*self.sources, strict=True))
        weights = xp.vstack([reaction[None], velocity.T, leading[0] + 1j * leading[1]])
        return _build_real_rows(weights, sum(sources, np.zeros(len(points))))

    def sample_boundary_rows(
        self, nodes: Nodes, inner_points: np.ndarray, is_boundary: np.ndarray, get_state: StateFunction
    ) -> LinearRows:
        coefficients = loads = np.zeros(len(nodes.points), complex)
        for pair in zip(self.boundary, self.imaginary_conditions, strict=True):
            mask = pair[0].select_nodes(self.domain, nodes) & is_boundary
            coefficient, load = _sample_condition(pair, nodes.select(mask))
            coefficients = xp.scatter_values(mask, coefficient, coefficients)
            loads = xp.scatter_values(mask, load, loads)
        conormals = self._sample_conormals(inner_points, nodes.normals)
        rows = _build_real_rows(xp.vstack([coefficients[None], conormals]), loads)
        values = build_value_rows(rows.target, self.domain.dimension)
        return rows.replace_where(self.select_essential(nodes), values)

    def sample_flux_rows(self, points: np.ndarray, normals: np.ndarray) -> LinearRows:
        conormals = self._sample_conormals(points, normals)
        return _build_real_rows(xp.pad(conormals, [(1, 0), (0, 0)]), np.zeros(len(points)))

    def select_essential(self, nodes: Nodes) -> np.ndarray:
        is_essential = np.zeros((2, len(nodes.points)), bool)
        for condition in self.boundary:
            is_prescribed = isinstance(condition, Dirichlet | Clamped) and condition.quadratic_weight is None
            is_essential[:, condition.select_nodes(self.domain, nodes)] = is_prescribed
        return is_essential

    def _sample_conormals(self, points: np.ndarray, normals: np.ndarray) -> Any:
        return xp.einsum("pij,pi->jp", self.sample_diffusion(points)[:, :-1], normals)

    def _list_quantities(self, part: BoundaryPart) -> set[str]:
        return {"the value"}


def _sample_condition(pair: tuple[Any, Any], nodes: Nodes) -> tuple[Any, Any]:
    """Return k and g in n·a∇u + ku = g, or 0 and the value of an essential condition."""
    condition = pair[0]
    sample_field = lambda name, *shapes: _sample_complex(
        name, [getattr(part, name) for part in pair], nodes.points, *shapes
    )
    if isinstance(condition, Robin):
        return sample_field("coefficient"), sample_field("flux")
    condition.traces(nodes.points[:0], nodes.normals[:0], 1)  # raises an error if it needs a higher order
    if not isinstance(condition, Neumann):
        weight = condition.quadratic_weight
        return weight or 0.0, (weight or 1.0) * sample_field("value")
    if condition.field is None:
        return 0.0, sample_field("flux")
    return 0.0, (sample_field("field", nodes.points.shape[1:]) * nodes.normals).sum(axis=1)


def _build_real_rows(weights: Any, target: Any) -> LinearRows:
    """Split one complex equation at each point, with `weights` of shape (jet, points), into two real ones."""
    real_weights = xp.array([[weights.real, -weights.imag], [weights.imag, weights.real]])
    return LinearRows(real_weights, xp.array([target.real, target.imag]))


def _sample_complex(name: str, parts: Sequence[Data], points: np.ndarray, *shapes: tuple[int, ...]) -> Any:
    real, imaginary = (data.sample(name, part, points, *shapes) for part in parts)
    return real + 1j * imaginary
