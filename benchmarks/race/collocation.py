"""Collocate the strong form, for the contestants that minimize its residual."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

import fnm_jax as fnm
from benchmarks.race.equation import ScaledEquation, TraceCondition
from benchmarks.race.records import UnsupportedProblemError
from fnm_jax.quadrature.rule import Nodes


class OperatorTerm(NamedTuple):
    """One term of a differential operator, with coefficients at each collocation point.

    It is `weight` times Δᵖu with p = `laplacian_count`, differentiated along each of `directions`. If
    `matrix` is given, the Hessian of that is contracted with it. `weight` has shape (points,), each direction
    (points, d), and `matrix` (points, d, d).
    """

    weight: np.ndarray
    laplacian_count: int = 0
    directions: tuple[np.ndarray, ...] = ()
    matrix: np.ndarray | None = None

    @property
    def order(self) -> int:
        return 2 * self.laplacian_count + len(self.directions) + 2 * (self.matrix is not None)

    @property
    def is_zero(self) -> bool:
        return not all(part is None or part.any() for part in (self.weight, *self.directions, self.matrix))

    def select(self, indices: np.ndarray | slice) -> "OperatorTerm":
        directions = tuple(direction[indices] for direction in self.directions)
        matrix = None if self.matrix is None else self.matrix[indices]
        return OperatorTerm(self.weight[indices], self.laplacian_count, directions, matrix)


class CollocationBlock(NamedTuple):
    """One equation per point: the sum of `terms` plus `sinh_coefficient` · sinh u equals `target`."""

    points: np.ndarray
    terms: list[OperatorTerm]
    target: np.ndarray
    sinh_coefficient: float = 0.0

    @property
    def order(self) -> int:
        return max(term.order for term in self.terms)

    def select(self, indices: np.ndarray | slice) -> "CollocationBlock":
        terms = [term.select(indices) for term in self.terms]
        return CollocationBlock(self.points[indices], terms, self.target[indices], self.sinh_coefficient)


def require_strong_form(equation: ScaledEquation) -> None:
    """Raise `UnsupportedProblemError` if the equation has a point load or a discontinuous coefficient."""
    if equation.point_loads:
        raise UnsupportedProblemError("a point load cannot be collocated")
    if isinstance(equation.problem, fnm.Elliptic) and equation.problem.has_jumps():
        raise UnsupportedProblemError("the strong form is undefined across a discontinuous coefficient")


def collocate_equation(
    equation: ScaledEquation, interior_count: int, boundary_count: int, seed: int
) -> list[CollocationBlock]:
    """Collocate the equation and its boundary conditions on Sobol points.

    Returns:
        The interior equations, followed by one block for each type of boundary condition that has points.
    """
    rule = fnm.Sobol(interior_count, boundary_count)
    rng = np.random.default_rng(seed)
    interior_nodes = rule.interior(equation.domain, rng)
    boundary_nodes = rule.boundary(equation.domain, rng)
    interior_nodes = interior_nodes.select(interior_nodes.weights > 0)
    boundary_nodes = boundary_nodes.select(boundary_nodes.weights > 0)
    conditions = equation.evaluate_conditions(boundary_nodes)
    blocks = [
        _collocate_interior(equation, equation.to_scaled(interior_nodes.points)),
        *_collocate_boundary(equation, boundary_nodes, conditions),
    ]
    if equation.order == 4 and not conditions[0].is_essential.all():
        blocks += _collocate_free_edges(equation, boundary_nodes.select(~conditions[0].is_essential), rng)
    return [
        block._replace(terms=[term for term in block.terms if not term.is_zero])
        for block in blocks
        if len(block.points)
    ]


def _collocate_interior(equation: ScaledEquation, y: np.ndarray) -> CollocationBlock:
    """Return the differential equation in nondivergence form at the scaled points `y`."""
    diffusion = equation.diffusion(y)
    diffusion_gradient = equation.diffusion.gradient(y)
    ones = np.ones(len(y))
    if equation.order == 4:
        terms = [
            OperatorTerm(diffusion, 2),
            OperatorTerm(2 * ones, 1, (diffusion_gradient,)),
            OperatorTerm(ones, 0, (), equation.diffusion.derivative(2)(y)),
        ]
    elif diffusion.ndim == 1:
        terms = [
            OperatorTerm(-diffusion, 1),
            OperatorTerm(ones, 0, (equation.advection(y) - diffusion_gradient,)),
        ]
    else:
        terms = [
            OperatorTerm(-ones, 0, (), diffusion),
            OperatorTerm(ones, 0, (equation.advection(y) - np.einsum("niji->nj", diffusion_gradient),)),
        ]
    return CollocationBlock(
        y, [*terms, OperatorTerm(equation.reaction(y))], equation.source(y), equation.sinh_coefficient
    )


def _collocate_boundary(
    equation: ScaledEquation, nodes: Nodes, conditions: list[TraceCondition]
) -> Iterator[CollocationBlock]:
    """Yield the essential and the natural conditions for each order of normal derivative."""
    y = equation.to_scaled(nodes.points)
    operators = _build_natural_operators(equation, nodes)
    for order, (natural_terms, condition) in enumerate(zip(operators, conditions, strict=True)):
        directions = (nodes.normals,) * order
        trace_term = OperatorTerm(np.ones(len(y)), 0, directions)
        robin_term = OperatorTerm(condition.robin_coefficient, 0, directions)
        yield CollocationBlock(y, [trace_term], condition.value).select(condition.is_essential)
        yield CollocationBlock(y, [*natural_terms, robin_term], condition.value).select(
            ~condition.is_essential
        )


def _build_natural_operators(equation: ScaledEquation, nodes: Nodes) -> list[list[OperatorTerm]]:
    """Return the natural boundary operator that is conjugate to each order of normal derivative.

    At order 2 this is the flux. At order 4 these are the Kirchhoff shear force and the bending moment.
    """
    y = equation.to_scaled(nodes.points)
    normals = nodes.normals
    ones = np.ones(len(nodes.points))
    diffusion = equation.diffusion(y)
    if equation.order == 2:
        if diffusion.ndim == 1:
            flux = OperatorTerm(diffusion, 0, (normals,))
        else:
            flux = OperatorTerm(ones, 0, (np.einsum("nij,nj->ni", diffusion, normals),))
        return [[flux]]
    diffusion_gradient = equation.diffusion.gradient(y)
    curvature_weight = diffusion * nodes.curvatures * equation.length_scale
    normal_derivative = (diffusion_gradient * normals).sum(axis=1, keepdims=True)
    tangential_gradient = diffusion_gradient - normals * normal_derivative
    shear = [
        OperatorTerm(-2 * diffusion, 1, (normals,)),
        OperatorTerm(diffusion, 0, (normals, normals, normals)),
        OperatorTerm(-ones, 0, (normals, diffusion_gradient + tangential_gradient)),
        OperatorTerm(-curvature_weight, 1),
        OperatorTerm(equation.dimension * curvature_weight, 0, (normals, normals)),
    ]
    moment = [OperatorTerm(diffusion, 0, (normals, normals))]
    return [shear, moment]


def _collocate_free_edges(
    equation: ScaledEquation, free_nodes: Nodes, rng: np.random.Generator
) -> list[CollocationBlock]:
    """Return the condition that the twisting moment vanishes where two free faces meet."""
    edges = equation.domain.project_to_edges(free_nodes.points, free_nodes.charts, rng)
    if edges is None:
        return []
    adjacent_nodes = free_nodes._replace(points=edges.points, normals=edges.normals, charts=edges.charts)
    y = equation.to_scaled(edges.points)
    twisting_moment = OperatorTerm(equation.diffusion(y), 0, (free_nodes.normals, edges.normals))
    is_adjacent_face_free = ~equation.evaluate_conditions(adjacent_nodes)[0].is_essential
    block = CollocationBlock(y, [twisting_moment], np.zeros(len(y))).select(is_adjacent_face_free)
    return [block.select(slice(None, None, 4))]
