"""Line sources that add up to the Newtonian potential of a uniform source in a box.

Across a face, that potential continues harmonically up to the planes that bisect the box's edges. So on
either side it is the potential of uniform segments in those planes, which end on the diagonals at the
vertices. Random segments need ten times the width for the same accuracy.
"""

import dataclasses
from collections.abc import Iterator

import numpy as np

from fnm_jax.enrichment.proposals import attach_labels
from fnm_jax.enrichment.singular.proposals import LineSourceProposal
from fnm_jax.enrichment.singular.rays import Ray, is_segment_inside
from fnm_jax.problems.elliptic import Elliptic


@dataclasses.dataclass(frozen=True)
class BoxPotentials:
    """Places those segments at each edge where only lower-order data jumps.

    Attributes:
        segments_per_log_depth: the number of segments for each factor e between their least and their
            largest distance from the edge.
        min_depth: that least distance, as a fraction of the box's smallest half width.
        max_outer_depth: the largest distance outside the box, in the same unit.
        max_angle_error: the error that the probed angles of a ray may have.
    """

    segments_per_log_depth: float = 2.0
    min_depth: float = 0.007
    max_outer_depth: float = 4.0
    max_angle_error: float = 0.05

    def build_parameters(self, proposal: LineSourceProposal) -> np.ndarray:
        """Return the parameters of all segments, in the family of `proposal`."""
        problem = proposal.analysis.problem
        has_laplacian = isinstance(problem, Elliptic) and not callable(problem.diffusion)
        parts = [proposal.build_empty()]
        for edge, ray, direction, half_width in self._find_box_edges(proposal) if has_laplacian else ():
            half_edge = (edge[1] - edge[0]) / 2
            half_length = np.linalg.norm(half_edge)
            max_depth = half_width * (1 if ray.is_reentrant else self.max_outer_depth)
            min_depth = max(self.min_depth * half_width, proposal.get_min_distance(2 * half_length))
            log_depth = np.log(max_depth / min_depth)
            count = max(0, round(self.segments_per_log_depth * log_depth))
            # The spacing is tapered, as on a ray.
            quantiles = np.sqrt((np.arange(count) + 0.5) / max(count, 1))
            depths = max_depth * np.exp(-log_depth * (1 - quantiles) / (1 - quantiles[:1]))
            extents = 1 + (-1 if ray.is_reentrant else 1) * depths / half_length
            midpoints = ray.origin + depths[:, None] * direction
            subdomain = proposal.analysis.subdomains[ray.label]
            is_clear = ~is_segment_inside(midpoints, half_edge, -extents, extents, subdomain)
            ends = midpoints[:, None] + np.outer(extents, [-1, 1])[..., None] * half_edge
            parameters = proposal.family.build_parameters(ends, np.zeros(count))
            parts.append(attach_labels(proposal.elements, parameters, np.full(count, ray.label))[is_clear])
        return np.vstack(parts)

    def _find_box_edges(
        self, proposal: LineSourceProposal
    ) -> Iterator[tuple[np.ndarray, Ray, np.ndarray, float]]:
        """Yield the edge, ray, diagonal and smallest half width, for both sides of each edge of a box."""
        analysis = proposal.analysis
        lengths = np.linalg.norm(analysis.edges[:, 1] - analysis.edges[:, 0], axis=1)
        for index, edge in enumerate(analysis.edges if analysis.partition else ()):
            rays = sorted(analysis.get_rays(index), key=lambda ray: ray.half_angle)
            half_angles = np.array([ray.half_angle for ray in rays])
            if len(rays) != 2 or abs(half_angles - [np.pi / 4, 3 * np.pi / 4]).max() > self.max_angle_error:
                continue
            components = (rays[0].ends[1] - rays[0].origin) / rays[0].length
            diagonal = np.round(np.sqrt(2) * components)
            if abs(components - diagonal / np.sqrt(2)).max() > self.max_angle_error:
                continue
            end_distances = np.linalg.norm(analysis.edges[:, :, None] - edge, axis=-1).min(axis=(1, 2))
            half_width = lengths[end_distances <= analysis.min_length].min() / 2
            yield edge, rays[0], diagonal, half_width
            yield edge, rays[1], -diagonal, half_width
