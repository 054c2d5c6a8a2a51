"""The data of a problem at its samples, in whitened coordinates."""

from typing import NamedTuple

import numpy as np

from fnm_jax.domains.samples import Samples
from fnm_jax.inputs import data
from fnm_jax.problems.conditions import Dirichlet
from fnm_jax.problems.elliptic import Elliptic
from fnm_jax.problems.fit import Fit
from fnm_jax.problems.problem import Problem
from fnm_jax.quadrature.rule import get_sample_nodes
from fnm_jax.runtime.compiled import get_machine_epsilon

# A principal axis with less than this fraction of the largest variance is rounding error, also in float32.
MIN_VARIANCE_RATIO = 1e-12
# The limit on the size of a matrix-valued diffusion field, summed over the samples.
MAX_MATRIX_ENTRIES = 2**26
# The compatibility condition of a pure Neumann problem must hold within this many standard errors.
MAX_COMPATIBILITY_STANDARD_ERRORS = 5.0


class SampleData(NamedTuple):
    """The coefficients of the empirical energy and of the Dirichlet conditions, at N samples.

    The energy is Σ weight · (½ diffusion |diffusion_root ∇u|² + ½ mass (u − target)² − source · u).
    The gradient is taken in the whitened coordinates z = (x − mean) basis, which have unit covariance.

    Attributes:
        samples: the points, weights and groups.
        mean: the mean point, of shape (d,).
        basis: the whitening matrix, of shape (d, whitened dimension).
        diffusion_root: one matrix, or one matrix per sample. None for a fit.
        diffusion: the scalar factor of the diffusion coefficient, of shape (N,).
        mass: the reaction coefficient, or 1 for a fit, of shape (N,).
        target: the Dirichlet value or the target of a fit, of shape (N,).
        source: the source, of shape (N,).
        dirichlet_weights: the reciprocal measure of the sample's Dirichlet set, or else 0, of shape (N,).
    """

    samples: Samples
    mean: np.ndarray
    basis: np.ndarray
    diffusion_root: np.ndarray | None
    diffusion: np.ndarray
    mass: np.ndarray
    target: np.ndarray
    source: np.ndarray
    dirichlet_weights: np.ndarray

    @property
    def is_fit(self) -> bool:
        return self.diffusion_root is None

    @property
    def has_dirichlet_condition(self) -> bool:
        return bool(self.dirichlet_weights.any())

    @property
    def is_pure_neumann(self) -> bool:
        """Return whether the constants are in the null space of the operator."""
        return not (self.mass.any() or self.has_dirichlet_condition)

    @property
    def best_constant(self) -> float:
        """Return the mean Dirichlet value, or else the constant that minimizes the energy."""
        weights = self.samples.weights
        if self.has_dirichlet_condition:
            return float(np.average(self.target, weights=weights * self.dirichlet_weights))
        if self.is_pure_neumann:
            return 0.0
        return weights @ (self.mass * self.target + self.source) / (weights @ self.mass)

    @property
    def has_constant_solution(self) -> bool:
        mass = self.mass + self.dirichlet_weights
        load = mass * self.target + self.source
        return np.allclose(mass * self.best_constant, load, rtol=100 * get_machine_epsilon(), atol=0)


def evaluate_sample_data(problem: Problem, samples: Samples) -> SampleData:
    """Evaluate the data of `problem` at `samples`.

    Raises:
        ValueError: `problem` is not supported on `Samples`, or violates the compatibility condition.
    """
    samples.validate_resolution(get_machine_epsilon())
    points = samples.points
    mean, basis, null_basis = _compute_whitening(samples)
    if isinstance(problem, Fit):
        zeros = np.zeros(len(points))
        target = problem.sample_target(points)
        return SampleData(samples, mean, basis, None, zeros, np.ones(len(points)), target, zeros, zeros)
    problem = _validate_problem(problem)
    reaction = data.sample("reaction", problem.reaction, points)
    data.require_at_points("reaction", reaction >= 0, "zero or positive on `Samples`", points)
    diffusion, root = _factorize_diffusion(problem, points)
    # The samples do not determine u outside their affine span, so use the extension of minimal energy.
    first_root = root if root.ndim == 2 else root[0]
    basis = basis - null_basis @ np.linalg.pinv(first_root @ null_basis) @ first_root @ basis
    dirichlet_weights, target = _evaluate_dirichlet_conditions(problem, samples)
    mass = np.where(dirichlet_weights, 0, reaction)
    source = np.where(dirichlet_weights, 0, problem.sample_source(points))
    sample_data = SampleData(
        samples, mean, basis, root @ basis, diffusion, mass, target, source, dirichlet_weights
    )
    if sample_data.is_pure_neumann:
        _require_compatibility(samples, source)
    return sample_data


def compute_variance(values: np.ndarray, weights: np.ndarray) -> float:
    """Return the weighted variance of `values`."""
    return float(np.average((values - np.average(values, weights=weights)) ** 2, weights=weights))


def compute_standard_error(samples: Samples, terms: np.ndarray, indices: np.ndarray) -> float:
    """Return the standard error of `terms.sum()`, assuming that the groups are independent.

    Args:
        samples: supplies the groups and the weights.
        terms: the weighted terms, of shape (n,).
        indices: the index in `samples` of each term, of shape (n,).
    """
    _, groups = np.unique(samples.groups[indices], return_inverse=True)
    if not groups.any():
        # A single group has no sample variance, so treat its points as independent.
        groups = np.arange(len(indices))
    group_sums = np.bincount(groups, terms)
    group_weights = np.bincount(groups, samples.weights[indices])
    deviations = group_sums - group_weights * group_sums.sum() / group_weights.sum()
    group_count = len(group_sums)
    return float(np.sqrt(deviations @ deviations * group_count / max(1, group_count - 1)))


def _validate_problem(problem: Problem) -> Elliptic:
    if not isinstance(problem, Elliptic) or problem.half_order > 1:
        raise ValueError(
            f"On `Samples`, `problem` must be a Fit or an Elliptic of order 2, not "
            f"{type(problem).__name__} of order {2 * problem.half_order}."
        )
    if problem.advection is not None:
        raise ValueError(
            "`advection` is not supported on `Samples`. Their density ρ already implies the drift ∇log ρ."
        )
    if problem.point_loads:
        raise ValueError(
            "`source` cannot contain a PointLoad on `Samples`: the density at its position is unknown."
        )
    for condition in (*problem.boundary, *problem.boundary_energies):
        if not isinstance(condition, Dirichlet):
            raise ValueError(
                f"`boundary` cannot contain {type(condition).__name__} on `Samples`, which have no surface "
                "or normals. Use Dirichlet(value, where=predicate); elsewhere the normal flux is zero."
            )
        if not callable(condition.where):
            raise ValueError(
                "On `Samples`, `where` must be a predicate that selects the samples of the Dirichlet "
                f"condition, since they have no boundary or named parts; got {condition.where!r}."
            )
        if condition.quadratic_weight is not None:
            raise ValueError("`penalty` must be None on `Samples`, which have no surface measure.")
    return problem


def _compute_whitening(samples: Samples) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the mean, the principal axes scaled to unit variance, and the axes of zero variance."""
    mean = samples.points.mean(axis=0)
    scaled_points = (samples.points - mean) / samples.half_widths * samples.is_axis_varying
    variances, axes = np.linalg.eigh(scaled_points.T @ scaled_points / len(scaled_points))
    has_variance = variances > MIN_VARIANCE_RATIO * variances[-1]
    axes = axes / samples.half_widths[:, None]
    return mean, axes[:, has_variance] / np.sqrt(variances[has_variance]), axes[:, ~has_variance]


def _factorize_diffusion(problem: Elliptic, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a scalar field and a matrix `root` such that the coefficient is scalar · rootᵀroot."""
    point_count, dimension = points.shape
    first_factor = problem.sample_diffusion_factor(points[:1])
    if first_factor.shape == (1, 1):
        return np.broadcast_to(problem.sample_diffusion_factor(points)[0] ** 2, point_count), np.eye(
            dimension
        )
    coefficients = problem.diffusion.values() if isinstance(problem.diffusion, dict) else [problem.diffusion]
    is_variable = any(map(callable, coefficients))
    if is_variable and point_count * dimension**2 > MAX_MATRIX_ENTRIES:
        raise ValueError(
            f"`diffusion` is a matrix field with {point_count} × {dimension}² entries on the samples, and "
            "the limit is 2^26. A constant matrix or a scalar field has no limit."
        )
    factor = problem.sample_diffusion_factor(points) if is_variable else first_factor
    roots = np.moveaxis(factor if factor.ndim == 3 else np.eye(dimension)[:, :, None] * factor, -1, 0)
    return np.ones(point_count), roots if is_variable else roots[0]


def _evaluate_dirichlet_conditions(problem: Elliptic, samples: Samples) -> tuple[np.ndarray, np.ndarray]:
    """Return the `dirichlet_weights` and the `target` of `SampleData`."""
    dirichlet_weights, target = np.zeros((2, len(samples.points)))
    nodes = get_sample_nodes(samples)
    for index, condition in enumerate(problem.boundary):
        is_selected = condition.select_nodes(samples, nodes)
        if not is_selected.any():
            raise ValueError(f"`where` of boundary[{index}] selects no sample of positive weight.")
        if dirichlet_weights[is_selected].any():
            raise ValueError(
                f"`where` of boundary[{index}] selects samples that an earlier condition also selects. "
                "The Dirichlet sets must be disjoint."
            )
        points = samples.points[is_selected]
        target[is_selected] = condition.traces(points, 0 * points, 1)[0].target
        dirichlet_weights[is_selected] = 1 / samples.weights[is_selected].sum()
    return dirichlet_weights, target


def _require_compatibility(samples: Samples, source: np.ndarray) -> None:
    terms = samples.weights * source
    standard_error = compute_standard_error(samples, terms, np.arange(len(terms)))
    if abs(terms.sum()) > MAX_COMPATIBILITY_STANDARD_ERRORS * standard_error:
        raise ValueError(
            "The pure Neumann problem has no solution, since it violates the compatibility condition: "
            f"expected `source` to have mean 0 over the samples, got {terms.sum():.6g}. Correct `source`, "
            "set `reaction` > 0, or add a Dirichlet condition."
        )
