"""Detection of the boundary layers that strong reaction or advection causes at order 2."""

import numpy as np

from fnm_jax.inputs import data
from fnm_jax.problems.elliptic import Elliptic
from fnm_jax.problems.problem import Problem
from fnm_jax.quadrature.monte_carlo import MonteCarlo
from fnm_jax.quadrature.rule import Nodes

# A layer thicker than this fraction of the domain size needs no boundary layer elements.
MAX_RELATIVE_THICKNESS = 0.05
# Coefficients are sampled this fraction of the domain size inside the boundary.
RELATIVE_INWARD_OFFSET = 1e-6
DETECTION_RULE = MonteCarlo(256)


def compute_layer_thicknesses(problem: Problem, nodes: Nodes, domain_size: float) -> np.ndarray:
    """Compute the layer thickness at each of the boundary `nodes`. It is infinite where no layer is thin."""
    if not isinstance(problem, Elliptic) or problem.half_order > 1:
        return np.full(len(nodes.points), np.inf)
    points = nodes.points - RELATIVE_INWARD_OFFSET * domain_size * nodes.normals
    diffusion = (problem.sample_diffusion_factor(points) ** 2).reshape(-1, len(points)).max(axis=0)
    reaction = np.maximum(0, data.sample("reaction", problem.reaction, points))
    outflow = 0 * diffusion
    if problem.advection is not None:
        velocity = data.sample("advection", problem.advection, points, points.shape[1:])
        # Tangential flow causes a characteristic layer, as a reaction of |velocity| / domain_size would.
        reaction = reaction + np.linalg.norm(velocity, axis=1) / domain_size
        outflow = (velocity * nodes.normals).sum(axis=1)
    decay_rates = (outflow + np.sqrt(outflow**2 + 4 * diffusion * reaction)) / (2 * diffusion)
    is_thin = decay_rates * MAX_RELATIVE_THICKNESS * domain_size > 1
    return np.where(is_thin, 1 / np.maximum(decay_rates, 1 / domain_size), np.inf)


def has_boundary_layers(problem: Problem) -> bool:
    """Return whether the solution has a thin layer on the boundary. Interfaces are not examined."""
    if not isinstance(problem, Elliptic) or (problem.advection is None and not np.any(problem.reaction)):
        return False
    nodes = DETECTION_RULE.boundary(problem.domain, np.random.default_rng(0))
    return bool(np.isfinite(compute_layer_thicknesses(problem, nodes, problem.domain.half_diagonal)).any())
