"""The singular functions r^λ at points where materials meet inside a plane domain.

At a contrast of 100, λ can be near 0.1. Sources would have to cluster over thirty decades to resolve that,
so these functions are neurons of their own.
"""

from collections.abc import Iterator

import numpy as np

from fnm_jax.dictionaries.corner_powers import CornerPowers
from fnm_jax.enrichment.singular.analysis import SingularityAnalysis
from fnm_jax.enrichment.singular.rays import PROBE_RADIUS_FRACTION
from fnm_jax.inputs import data
from fnm_jax.problems.elliptic import Elliptic
from fnm_jax.quadrature.graded import RefinementCenters
from fnm_jax.strong_form.operators import is_anisotropic

# A weaker singularity is left to the sources.
MAX_EXPONENT = 0.9
# The roots are bracketed on this grid.
EXPONENT_GRID = np.geomspace(1e-5, MAX_EXPONENT, 256)
BISECTION_COUNT = 50
# The points are graded toward a cross point at these fractions of the distance to the next corners.
GRADING_FRACTIONS = 0.1 ** np.arange(1, 5)


def compute_singular_exponents(angles: np.ndarray, moduli: np.ndarray) -> np.ndarray:
    """Return the exponents λ ≤ MAX_EXPONENT of the solutions r^λ f(θ) of ∇·(a∇u) = 0 around a point.

    Args:
        angles: the opening angle of each wedge, in order. They sum to 2π.
        moduli: the value of a in each wedge.
    """

    def compute_defect(exponents: np.ndarray) -> np.ndarray:
        """Return 2 minus the trace of the map of (f, a f′ / λ) over one turn. It is 0 if f is periodic."""
        transfer = np.eye(2)[None]
        for angle, modulus in zip(angles, moduli / moduli.max(), strict=True):
            cosine, sine = np.cos(exponents * angle), np.sin(exponents * angle)
            transfer = (
                np.array([[cosine, sine / modulus], [-modulus * sine, cosine]]).transpose(2, 0, 1) @ transfer
            )
        return 2 - np.trace(transfer, axis1=1, axis2=2)

    signs = np.sign(compute_defect(EXPONENT_GRID))
    brackets = np.flatnonzero(signs[:-1] * signs[1:] < 0)
    lower, upper = EXPONENT_GRID[brackets], EXPONENT_GRID[brackets + 1]
    for _ in range(BISECTION_COUNT * bool(len(brackets))):
        middle = (lower + upper) / 2
        is_below = np.sign(compute_defect(middle)) == signs[brackets]
        lower, upper = np.where(is_below, middle, lower), np.where(is_below, upper, middle)
    return lower


class CrossPoints:
    """The singular neurons of a problem.

    Attributes:
        family: their elements, without the labels of the subdomains.
        parameters: one row for each neuron, with its subdomain in the last column.
        centers: where the points must be graded for them.
    """

    def __init__(self, analysis: SingularityAnalysis) -> None:
        self.family = CornerPowers.from_domain(analysis.problem.domain)
        rows, centers = list[np.ndarray](), list[np.ndarray]()
        for index, exponents in _iterate_cross_points(analysis):
            # The next power corrects for the pole of each element at the far end of its ray.
            powers = np.append(exponents, exponents + 1)
            neurons = [
                np.append(self.family.build_parameters(ray.ends, power, phase), ray.label)
                for ray in analysis.get_rays(index)
                for power in powers
                for phase in (0, np.pi / 2)
            ]
            rows += neurons
            weight = len(neurons) / len(GRADING_FRACTIONS)
            widths = GRADING_FRACTIONS * analysis.corner_spacings[index]
            centers += [np.append(analysis.corners[index], [width, weight]) for width in widths]
        self.parameters = np.reshape(rows, (-1, 2 * analysis.dimension + 3))
        table = np.reshape(centers, (-1, analysis.dimension + 2))
        self.centers = RefinementCenters(table[:, :-2], table[:, -2], weights=table[:, -1])


def _iterate_cross_points(analysis: SingularityAnalysis) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the index of each interior corner with a strong singularity, and its exponents."""
    problem = analysis.problem
    if not (
        isinstance(problem, Elliptic)
        and analysis.partition
        and (analysis.dimension, problem.half_order) == (2, 1)
    ):
        return
    if not len(analysis.corners) or is_anisotropic(
        problem, np.vstack([cloud[:8] for cloud in analysis.point_clouds])
    ):
        return
    corner_sets = [subdomain.find_corners() for subdomain in analysis.materials or analysis.subdomains]
    normals = np.vstack([corners.normals for corners in corner_sets])
    owners = analysis.find_nearest_corners(np.vstack([corners.points for corners in corner_sets]))[1]
    # The sides leave a corner along the normals, turned clockwise before it and counterclockwise after it.
    side_angles = (np.arctan2(normals[..., 1], normals[..., 0]) + np.array([[-0.5, 0.5]]) * np.pi) % (
        2 * np.pi
    )
    for index in np.unique(owners).tolist():
        sides = np.sort(side_angles[owners == index], axis=None)
        angles = np.diff(sides, append=sides[0] + 2 * np.pi)
        bisectors, angles = (sides + angles / 2)[angles > 1e-9], angles[angles > 1e-9]
        radius = PROBE_RADIUS_FRACTION * analysis.clearances[index]
        probes = analysis.corners[index][None] + radius * np.column_stack(
            [np.cos(bisectors), np.sin(bisectors)]
        )
        if len(angles) > 1 and problem.domain.inside(probes).all():
            exponents = compute_singular_exponents(
                angles, data.sample("diffusion", problem.diffusion, probes)
            )
            if len(exponents):
                yield index, exponents
