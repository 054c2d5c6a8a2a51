"""Force balance equations around the free corners of a plate.

At a re-entrant free corner the shear is not integrable, so pointwise equations do not exclude a net force
at the tip. The weak form does, with a test function that equals 1 near the tip.
"""

from typing import NamedTuple

import numpy as np
from numpy.polynomial import legendre

from fnm_jax.forms.equations import Derivative, Equations, build_scaled_equations
from fnm_jax.inputs import data
from fnm_jax.problems.boundary import sample_traces
from fnm_jax.problems.elliptic import Elliptic
from fnm_jax.quadrature.rule import Nodes
from fnm_jax.runtime.arrays import xp
from fnm_jax.strong_form.corners import QUARTER_TURN, find_free_planar_corners

# Gauss node counts: radially for the bending moments, in the angle, and radially for the load.
RADIAL_NODE_COUNT = 6
ANGULAR_NODE_COUNT = 20
LOAD_NODE_COUNT = 16
# The initial sector radius, as a fraction of the distance to the nearest other corner or point load.
RADIUS_FRACTION = 0.3
MAX_RADIUS_REDUCTIONS = 6


class Sectors(NamedTuple):
    """Circular sectors at corners. Each starts at one edge and opens counterclockwise to the other."""

    tips: np.ndarray
    starts: np.ndarray
    openings: np.ndarray
    radii: np.ndarray

    def build_polar_rule(
        self, inner_fraction: float, outer_fraction: float, radial_count: int
    ) -> tuple[np.ndarray, ...]:
        """Return a Gauss rule between two fractions of the radius: fractions, directions, points and
        weights.
        """
        (fractions, radial_weights), (angular_nodes, angular_weights) = (
            legendre.leggauss(count) for count in (radial_count, ANGULAR_NODE_COUNT)
        )
        fractions = np.repeat(
            inner_fraction + (outer_fraction - inner_fraction) * (fractions + 1) / 2, ANGULAR_NODE_COUNT
        )
        angles = self.starts[:, None] + self.openings[:, None] * np.tile(
            (angular_nodes + 1) / 2, radial_count
        )
        directions = np.stack([np.cos(angles), np.sin(angles)], axis=-1)
        points = self.tips[:, None] + (self.radii[:, None] * fractions)[..., None] * directions
        weights = (
            np.outer(radial_weights * (outer_fraction - inner_fraction) / 2, angular_weights / 2).ravel()
            * fractions
        )
        return fractions, directions, points, np.outer(self.radii**2 * self.openings, weights)


def find_free_sectors(problem: Elliptic) -> Sectors:
    """Return sectors at the corners whose edges are straight and have homogeneous natural conditions."""
    domain = problem.domain
    corners = problem.domain.find_corners()
    is_free = find_free_planar_corners(problem) & (not callable(problem.reaction) and not problem.reaction)
    tips, normals, charts = (field[is_free] for field in corners)
    incoming_angles, outgoing_angles = np.arctan2(normals[..., 1], normals[..., 0]).T
    singular_points = np.vstack([corners.points, *(load.position for load in problem.point_loads)])
    distances = np.linalg.norm(tips[:, None] - singular_points, axis=2)
    distances = np.where(distances > 1e-9 * domain.half_widths.min(), distances, np.inf).min(
        axis=1, initial=np.inf
    )
    openings = (incoming_angles - outgoing_angles + np.pi) % (2 * np.pi)
    sectors = Sectors(
        tips,
        outgoing_angles + np.pi / 2,
        openings,
        RADIUS_FRACTION * np.minimum(distances, domain.half_widths.max()),
    )
    if not len(tips):
        return sectors
    for _ in range(MAX_RADIUS_REDUCTIONS):
        test_points = sectors.build_polar_rule(0, 2, RADIAL_NODE_COUNT)[2]
        is_valid = domain.inside(test_points.reshape(-1, 2)).reshape(len(tips), -1).all(axis=1)
        sectors = sectors._replace(radii=np.where(is_valid, 1, 0.6) * sectors.radii)
    tangents = normals @ QUARTER_TURN * [[-1], [1]]
    for fraction in 0.1, 0.5, 1:
        edge_points = tips[:, None] + fraction * sectors.radii[:, None, None] * tangents
        zero = np.zeros(charts.size)
        nodes = Nodes(edge_points.reshape(-1, 2), zero, normals.reshape(-1, 2), charts.ravel(), zero)
        step = 1e-7 * np.repeat(sectors.radii, 2)[:, None] * nodes.normals
        is_straight = domain.inside(nodes.points - step) & ~domain.inside(nodes.points + step)
        is_unloaded = ~np.any(sample_traces(problem.boundary, domain, nodes, 2), axis=(0, 1))
        is_valid &= (is_straight & is_unloaded).reshape(-1, 2).all(axis=1)
    return Sectors(*(field[is_valid] for field in sectors))


def build_force_balances(plate: Elliptic, sectors: Sectors, forces: np.ndarray, scale: float) -> Equations:
    """Return one force balance per sector. The test function falls from 1 at half the radius to 0 at the
    radius.

    Args:
        plate: The fourth-order problem.
        sectors: The supports of the test functions.
        forces: The point load at each tip.
        scale: The row weight of a force divided by the rigidity.
    """
    cutoff = np.polynomial.Polynomial([1, 0, -3, 2])
    evaluate_cutoff = lambda fraction, order: (
        cutoff.deriv(order)(2 * fraction - 1) * (2 / sectors.radii[:, None]) ** order
    )
    for inner_fraction, outer_fraction in (0, 0.5), (0.5, 1):
        fraction, _, points, weights = sectors.build_polar_rule(
            inner_fraction, outer_fraction, LOAD_NODE_COUNT
        )
        load = plate.sample_source(points.reshape(-1, 2)).reshape(weights.shape)
        forces = forces + (load * weights * (evaluate_cutoff(fraction, 0) if inner_fraction else 1)).sum(
            axis=1
        )
    fraction, directions, points, weights = sectors.build_polar_rule(0.5, 1, RADIAL_NODE_COUNT)
    radial = evaluate_cutoff(fraction, 2).ravel()
    hoop = (evaluate_cutoff(fraction, 1) / (fraction * sectors.radii[:, None])).ravel()
    x, y = directions.reshape(-1, 2).T
    hessian = (radial - hoop) * np.array([x * x, x * y, y * y]) + hoop * np.array([[1], [0], [1]])
    factor = plate.sample_diffusion_factor(points.reshape(-1, 2))
    moments = (
        factor**2 * hessian if factor.ndim == 2 else xp.einsum("rip,rjp,jp->ip", factor, factor, hessian)
    )
    scales = scale / data.sample(plate.diffusion_name, plate.diffusion, sectors.tips)
    summands = build_scaled_equations(
        points.reshape(-1, 2), [Derivative(moments, 2)], 0.0, (weights * scales[:, None]).ravel()
    )
    return Equations(sectors.tips.T, (), forces * scales, summands)
