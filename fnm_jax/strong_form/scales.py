"""Row scales that convert the residual of each equation to an error in the units of u."""

import jax
import jax.numpy as jnp
import numpy as np

from fnm_jax.quadrature.graded import RefinementCenters
from fnm_jax.runtime.arrays import is_traced, xp
from fnm_jax.strong_form.balances import Sectors

# Away from refinement centers, the error is modeled as a wave with this phase over half the domain's width.
ERROR_PHASE = 4.0


class ErrorScales:
    """The local wavenumbers of the error, and the factors of the row weights that follow from them.

    Near refinement centers the error varies on the scale of the neurons, and is weighted by its energy. A
    smaller weight would admit a function of infinite energy that satisfies every equation except at a
    corner.
    """

    def __init__(
        self,
        half_widths: np.ndarray,
        points: np.ndarray,
        refinement_centers: RefinementCenters | None,
        dirichlet_points: np.ndarray,
        attenuation_exponent: float,
        sectors: Sectors | None,
    ) -> None:
        """Compute the scales at `points`, of shape (points, d).

        Near `dirichlet_points`, weights decrease as the distance to the power `attenuation_exponent`.
        """
        base_wavenumbers = ERROR_PHASE / half_widths
        self.wavenumbers = xp.broadcast_to(base_wavenumbers, points.shape)
        self.refinement_ratio = self.dirichlet_attenuation = self.force_amplification = np.ones(len(points))
        if refinement_centers is None:
            return
        from scipy.spatial import KDTree  # slow to import, and not always needed

        self.wavenumbers = np.maximum(
            base_wavenumbers,
            1 / refinement_centers.compute_length_scales(points)[:, None] / np.sqrt(len(base_wavenumbers)),
        )
        self.refinement_ratio = np.linalg.norm(self.wavenumbers, axis=1) / np.linalg.norm(base_wavenumbers)
        length_scale = 1 / np.linalg.norm(base_wavenumbers)
        # An approximate distance suffices, and the exact query is slow for collinear points.
        distances = KDTree(dirichlet_points, balanced_tree=False).query(
            points, eps=0.5, distance_upper_bound=length_scale
        )[0]
        relative_distances = np.clip(distances / length_scale, 1 / self.refinement_ratio, 1)
        self.dirichlet_attenuation = relative_distances**attenuation_exponent
        # At order 4 and above, the effect of a net force does not decrease with the size of its support.
        self.force_amplification = relative_distances * self.refinement_ratio
        if sectors:
            # Within a sector, the net force has a separate balance equation.
            distances, nearest = KDTree(sectors.tips).query(points)
            radii = sectors.radii[nearest]
            capped = np.clip(1 / (radii * np.linalg.norm(base_wavenumbers)), 1, self.force_amplification)
            self.force_amplification = np.where(distances < radii, capped, self.force_amplification)


def compute_conductances(
    moduli: np.ndarray, support_stiffnesses: np.ndarray, neighbors: np.ndarray
) -> np.ndarray:
    """Return, for each subdomain, the smallest modulus on its stiffest path to a support.

    This value, and not the subdomain's modulus, determines its displacement under a residual force.
    `neighbors` has shape (2, pairs).
    """
    targets, sources = np.hstack([neighbors, neighbors[::-1]])
    bottlenecks = xp.where(support_stiffnesses.any(), xp.minimum(moduli, support_stiffnesses), moduli.min())
    get_candidates = lambda values: xp.minimum(moduli[targets], values[sources])
    if is_traced(bottlenecks):
        relax = lambda _, values: values.at[targets].max(get_candidates(values))
        bottlenecks = jax.lax.fori_loop(0, len(moduli), relax, bottlenecks)
    else:
        while (get_candidates(bottlenecks) > bottlenecks[targets]).any():
            np.fmax.at(bottlenecks, targets, get_candidates(bottlenecks))
    return xp.where(bottlenecks > 0, bottlenecks, moduli)


def sum_by_label(labels: np.ndarray, values: np.ndarray, label_count: int) -> np.ndarray:
    """Sum `values`, which may be traced, by their `labels`, into shape (label_count,)."""
    if is_traced(values):
        return xp.asarray(jnp.zeros(label_count, values.dtype).at[labels].add(values))
    return np.bincount(labels, values, label_count)
