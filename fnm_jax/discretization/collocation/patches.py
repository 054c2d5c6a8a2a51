"""Cuts of a plane subdomain with many holes into patches, so that block elimination applies to it.

Each hole takes a few dozen neurons, and one block costs the cube of its width.
"""

import dataclasses

import numpy as np

from fnm_jax.domains.box import Box
from fnm_jax.domains.domain import Domain
from fnm_jax.domains.loops import label_loops
from fnm_jax.domains.plane.region import PlanarRegion
from fnm_jax.problems.partition import Partition, split_domain
from fnm_jax.strong_form.analysis import StrongFormAnalysis


@dataclasses.dataclass(frozen=True)
class PatchCutter:
    """Recursive bisection by lines that are normal to an axis.

    Attributes:
        min_hole_count: a subdomain with fewer holes is left whole.
        holes_per_patch: the largest number of holes that are centered in one patch.
        cut_quantiles: a cut lies between these quantiles of the holes' centers.
    """

    min_hole_count: int = 16
    holes_per_patch: int = 4
    cut_quantiles: tuple[float, float] = (0.3, 0.7)

    def apply(self, strong_form: StrongFormAnalysis) -> StrongFormAnalysis:
        """Return `strong_form` with patches as subdomains. Point loads, plates and systems get none."""
        problem, partition = strong_form.problem, strong_form.partition
        if problem.half_order != 1 or problem.point_loads or strong_form.structure is not None:
            return strong_form
        subdomains, patches = partition.subdomains if partition else [problem.domain], list[Domain]()
        for subdomain in subdomains:
            centers = _find_hole_centers(subdomain)
            patches += (
                self._bisect(subdomain, centers) if len(centers) >= self.min_hole_count else [subdomain]
            )
        is_cut = len(patches) > len(subdomains)
        return strong_form._replace(partition=Partition(problem.domain, patches)) if is_cut else strong_form

    def _bisect(self, region: Domain, centers: np.ndarray) -> list[Domain]:
        centers = centers[((region.lower[None] <= centers) & (centers <= region.upper[None])).all(axis=1)]
        if len(centers) <= self.holes_per_patch or not isinstance(region, PlanarRegion):
            return [region]
        axis = int(np.ptp(centers, axis=0).argmax())
        position = self._choose_position(region, centers, axis)
        upper = np.where(np.arange(2) == axis, position, region.upper + region.half_widths)
        parts = split_domain(region, [Box(region.lower - region.half_widths, upper)])
        if len(parts) == 1:
            return parts
        is_below = centers[:, axis] < position
        return [
            patch
            for part in parts
            for patch in self._bisect(part, centers[is_below == (part.center[axis] < position)])
        ]

    def _choose_position(self, region: PlanarRegion, centers: np.ndarray, axis: int) -> float:
        """Return a coordinate that is far from every vertex and tangent, and that crosses few curves."""
        lower, upper = (bounds[:, axis] for bounds in region.outline.compute_bounds())
        first, last = np.quantile(centers[:, axis], self.cut_quantiles)
        stops = np.unique(np.clip([*lower, *upper, first, last], first, last))
        positions = (stops[1:] + stops[:-1]) / 2
        crossings = np.sum((lower[None] < positions[:, None]) & (positions[:, None] < upper[None]), axis=1)
        return (
            float(positions[np.argmax(np.diff(stops) / crossings.clip(1) ** 2)])
            if len(positions)
            else float(first)
        )


def _find_hole_centers(subdomain: Domain) -> np.ndarray:
    """Return the center of the bounding box of each boundary loop but the widest, of shape (holes, 2)."""
    if not isinstance(subdomain, PlanarRegion):
        return np.zeros((0, 2))
    outline = subdomain.outline
    loops = label_loops(outline)
    lower, upper = np.full((loops.max() + 1, 2), np.inf), np.full((loops.max() + 1, 2), -np.inf)
    curve_lower, curve_upper = outline.compute_bounds()
    np.minimum.at(lower, loops, curve_lower)
    np.maximum.at(upper, loops, curve_upper)
    return np.delete((lower + upper) / 2, np.argmax((upper - lower).prod(axis=1)), axis=0)
