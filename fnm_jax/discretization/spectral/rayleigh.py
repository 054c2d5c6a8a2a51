"""Rayleigh quotients of fixed eigenfunctions for other data, which have the eigenvalues' derivatives."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnm_jax import jets
from fnm_jax.domains.domain import Domain
from fnm_jax.forms.form import compute_energy
from fnm_jax.inputs import data
from fnm_jax.inputs.data import Data
from fnm_jax.problems.grid_analysis import reads_tracers
from fnm_jax.problems.problem import Problem
from fnm_jax.problems.shifted import include_density, sample_mass
from fnm_jax.problems.systems.elasticity import Elasticity
from fnm_jax.quadrature.automatic import PROBE_RULE
from fnm_jax.runtime.arrays import Array
from fnm_jax.solution.eigenpairs import Eigenpairs
from fnm_jax.strong_form.tabulation import FixedRule


class RayleighQuotients:
    """The quotients are stationary in the functions, so these need not follow a change of the data.

    If a box or a ball changes its size, they are stretched with it, which keeps the essential conditions.
    """

    def __init__(self, eigenpairs: Eigenpairs) -> None:
        first = eigenpairs.functions[0]
        assert first.problem is not None
        self._domain = first.domain
        self._rule = FixedRule.from_rule(first.rule(), self._domain, np.random.default_rng(0))
        points = self._rule.interior_nodes.points.T
        if not isinstance(first.problem, Elasticity):
            points = first.problem.sample(self._rule, np.random.default_rng(0)).points
        jet_list = [function.jets(points, first.problem.half_order) for function in eigenpairs.functions]
        self._jets = np.reshape(jet_list, (len(jet_list), first.problem.component_count, -1, points.shape[1]))

    def compute(self, problem: Problem, mass: Data) -> np.ndarray:
        """Return the quotient of each function for `problem` and `mass`, of shape (count,)."""
        ratios = problem.domain.half_widths / self._domain.half_widths
        rule = self._stretch_rule(problem.domain, ratios)
        factors = [
            jets.compute_monomials(1 / ratios[None], order)[0] for order in range(problem.half_order + 1)
        ]
        stretched = np.concatenate(factors)[:, None] * self._jets
        points, weights = rule.interior_nodes[:2]
        if isinstance(problem, Elasticity):
            energies = _compute_energy_densities(problem, points, stretched) @ weights / 2
        else:
            form = problem.sample(rule, np.random.default_rng(0)).scale_penalties(0)
            energies = np.array([compute_energy(form, each[0]) for each in stretched])
        masses = weights * sample_mass(include_density(problem, mass), points, problem)[:, 0]
        return 2 * energies / ((stretched[:, :, 0, : len(points)] ** 2).sum(axis=1) @ masses)

    def trace_changes(self, values: Array, concrete: tuple[Any, Data], traced: tuple[Any, Data]) -> Array:
        """Return an array with the first derivatives of the eigenvalues `values`, by Hellmann and Feynman.

        Its cost does not depend on the number of parameters.

        Args:
            concrete: the problem and the mass that were solved for.
            traced: the same data, with tracers in the mass and in `list_linear_fields` at most.
        """
        (points, weights), problem = self._rule.interior_nodes[:2], concrete[0]
        interior_jets = self._jets[..., : len(points)]
        squares = weights * (interior_jets[:, :, 0] ** 2).sum(axis=1)
        masses = _sample_traced("mass", include_density(*traced), points)
        changes = -values * jnp.matmul(squares, masses, precision="highest")
        for name in sorted({*list_linear_fields(problem)} - {"mass_density"}):
            sensitivities = squares
            if name != "reaction":
                densities = _compute_energy_densities(problem, points, interior_jets)
                sensitivities = weights * densities / data.sample(name, getattr(problem, name), points)
            field = _sample_traced(name, getattr(traced[0], name), points)
            changes += jnp.matmul(sensitivities, field, precision="highest")
        return changes / (squares @ data.sample("mass", include_density(*concrete), points))

    def _stretch_rule(self, domain: Domain, ratios: np.ndarray) -> FixedRule:
        if (ratios == 1).all() and (domain.center == self._domain.center).all():
            return self._rule
        interior, boundary = (
            nodes._replace(
                points=domain.center + ratios * (nodes.points - self._domain.center),
                weights=ratios.prod() * nodes.weights,
            )
            for nodes in (self._rule.interior_nodes, self._rule.boundary_nodes)
        )
        normal_ratios = np.linalg.norm(boundary.normals * ratios, axis=1)
        return FixedRule(interior, boundary._replace(weights=boundary.weights / normal_ratios))


def list_linear_fields(problem: Any) -> list[str]:
    """Return the scalar attributes of a concrete `problem` in which its energy or its inertia is linear."""
    if isinstance(problem, Elasticity):
        return ["young", "mass_density"]
    points = PROBE_RULE.interior(problem.domain, np.random.default_rng(0)).points[:1]
    is_scalar = not isinstance(problem.diffusion, dict) and (
        problem.half_order > 1 or problem.sample_diffusion_factor(points).ndim == 2
    )
    return ["reaction"] + ["diffusion"] * is_scalar


def _compute_energy_densities(problem: Any, points: np.ndarray, function_jets: np.ndarray) -> np.ndarray:
    """Return twice the leading term of the energy for jets of shape (functions, components, jet, points)."""
    if isinstance(problem, Elasticity):
        (lame,), (shear,) = problem.material.sample_lame_jets(points, 0)
        strains = (function_jets[:, :, 1:] + function_jets[:, :, 1:].swapaxes(1, 2)) / 2
        return lame * strains.trace(0, 1, 2) ** 2 + 2 * shear * (strains**2).sum(axis=(1, 2))
    factor = problem.sample_diffusion_factor(points)
    partials = function_jets[:, 0, jets.get_order_slice(points.shape[1], problem.half_order)]
    return (
        (factor * partials if factor.ndim == 2 else np.einsum("rap,fap->frp", factor, partials)) ** 2
    ).sum(axis=1)


def _sample_traced(name: str, field: Data, points: np.ndarray) -> Array:
    """Sample scalar data that may read tracers."""
    if isinstance(field, data.CompositeData):
        return field.sample_components(name, functools.partial(_sample_traced, name), points)
    if callable(field) and reads_tracers(field, points.shape[1]):
        return jax.vmap(lambda x: jnp.asarray(field(x), float).reshape(()))(points)
    return data.sample(name, field, points)
