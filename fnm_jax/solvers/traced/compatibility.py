"""The compatibility condition of a traced problem that has a null space."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnm_jax.domains.traced import TracedDomain
from fnm_jax.problems.boundary import sample_traces
from fnm_jax.problems.elliptic import Elliptic
from fnm_jax.problems.moving_domains import map_nodes
from fnm_jax.quadrature.automatic import AutomaticRule
from fnm_jax.quadrature.rule import Nodes, concatenate_nodes
from fnm_jax.runtime.arrays import Array, apply_optimization_barrier
from fnm_jax.runtime.compiled import get_machine_epsilon
from fnm_jax.runtime.jaxpr import eval_context
from fnm_jax.strong_form.analysis import StrongFormAnalysis
from fnm_jax.strong_form.system import CollocationSystem
from fnm_jax.strong_form.systems.analysis import compute_null_work
from fnm_jax.strong_form.systems.null_space import NullModes


@dataclasses.dataclass(frozen=True)
class CompatibilityTest:
    """Integrates the loads, which a residual cannot tell from balanced ones below the discretization error.

    Attributes:
        point_counts: the size of the rule, and of the coarser ones that estimate its error.
        node_count: the largest number of Gauss nodes per axis in a cell.
        error_factor: multiplies the largest difference between the rules.
    """

    point_counts: tuple[int, ...] = 2**12, 2**11, 2**10, 2**10
    node_count: int = 16
    error_factor: float = 10.0

    def is_violated(self, analysis: StrongFormAnalysis, traced_domain: TracedDomain | None) -> Array:
        """Return whether ∫f + ∮g differs from zero by more than its quadrature error."""
        problem, rng = analysis.problem, np.random.default_rng(0)
        subdomains = analysis.partition.subdomains if analysis.partition else [problem.domain]
        rules = self._build_rules()
        with eval_context():
            interior = [concatenate_nodes(rule.interior(part, rng) for part in subdomains) for rule in rules]
            boundary = [rule.boundary(problem.domain, rng) for rule in rules]
        strengths = jnp.array([load.strength for load in problem.point_loads], float)
        totals, magnitudes = strengths.sum(), abs(strengths).sum()
        for node_sets, is_interior in (interior, True), (boundary, False):
            nodes = concatenate_nodes(node_sets)
            loads = (_sample_sources if is_interior else _sample_fluxes)(analysis, nodes)
            terms = loads * map_nodes(traced_domain, nodes, is_interior=is_interior).weights
            parts = jnp.split(terms, np.cumsum([len(part.points) for part in node_sets])[:-1])
            totals = totals + jnp.stack([part.sum() for part in parts])
            magnitudes = magnitudes + abs(parts[0]).sum()
        return self._exceeds_error(totals, magnitudes)

    def is_system_violated(self, analysis: StrongFormAnalysis, modes: NullModes) -> Array:
        """Return whether the loads of a self-adjoint system do work on any of its null `modes`."""
        rng = np.random.default_rng(0)
        systems = [CollocationSystem(analysis, rule) for rule in self._build_rules()]
        works = jnp.stack([compute_null_work(system, modes, rng) for system in systems])
        return self._exceeds_error(works[:, 0], works[0, 1].max())

    def _build_rules(self) -> list[AutomaticRule]:
        return [AutomaticRule(count, self.node_count) for count in self.point_counts]

    def _exceeds_error(self, totals: Array, magnitude: Array) -> Array:
        """Test integrals whose first axis runs over the rules."""
        quadrature_errors = self.error_factor * abs(totals[1:] - totals[:1]).max(axis=0)
        return (abs(totals[0]) > quadrature_errors + get_machine_epsilon() ** 0.5 * magnitude).any()


def _sample_sources(analysis: StrongFormAnalysis, nodes: Nodes) -> Any:
    if isinstance(analysis.problem, Elliptic):
        return analysis.problem.sample_source(nodes.points)
    return _sample_density_load(analysis.density, nodes, np.zeros(nodes.points.shape[1]))


def _sample_fluxes(analysis: StrongFormAnalysis, nodes: Nodes) -> Any:
    problem = analysis.problem
    fluxes = sample_traces(problem.boundary, problem.domain, nodes, problem.half_order).loads[0]
    for energy, density in zip(problem.boundary_energies, analysis.boundary_densities, strict=True):
        fluxes = fluxes + energy.select_nodes(problem.domain, nodes) * _sample_density_load(density, nodes)
    return fluxes * ~problem.is_periodic(nodes)


def _sample_density_load(density: Any, nodes: Nodes, *derivatives: np.ndarray) -> Array:
    """Return −∂density/∂u, which does not depend on u if constants are in the null space."""
    differentiate = lambda x: jax.grad(density, 1)(x, 0.0, *map(jnp.asarray, derivatives))
    return -jax.vmap(differentiate)(apply_optimization_barrier(nodes.points))
