"""Boxes and balls whose position or size is traced by a JAX transformation."""

from typing import Any, NoReturn

import jax.numpy as jnp
import numpy as np

from fnm_jax.domains.domain import Chart, Domain
from fnm_jax.runtime.arrays import Array


class TracedDomain(Domain):
    """A traced domain is the image of a concrete reference domain under a traced scaling and shift.

    Args:
        reference: A box or a ball whose bounding box is [−1, 1]ᵈ.
        lower: The lower corner of the traced bounding box, shape (d,).
        upper: The upper corner, shape (d,).
        is_isotropic: Whether all axes have the same scale factor, as for a ball.
    """

    def __init__(self, reference: Domain, lower: Any, upper: Any, *, is_isotropic: bool) -> None:
        self.reference = reference
        self.lower = lower
        self.upper = upper
        self.name = reference.name
        self.is_isotropic = is_isotropic or reference.dimension == 1

    def __repr__(self) -> str:
        return f"{type(self.reference).__name__} of traced size"

    @property
    def scale(self) -> Any:
        return self.half_widths * self.reference.scale

    @property
    def volume(self) -> Any:
        return self.half_widths.prod() * self.reference.volume

    def map_points(self, points: Array) -> Any:
        """Map `points` of the reference domain, shape (n, d), into this domain."""
        return self.center[None] + self.half_widths[None] * points

    def to_concrete(self) -> Domain:
        """Return the equivalent `Box` or `Ball`. `lower` and `upper` must be concrete arrays."""
        return self.reference.with_bounds(self.lower, self.upper)

    def parts(self) -> dict[str, list[int]]:
        return self.reference.parts()

    def _contains(self, x: Array) -> Array:
        center, half_widths = (
            jnp.broadcast_to(vector, x.shape) for vector in (self.center, self.half_widths)
        )
        return self.reference.contains((x - center) / half_widths)

    def _raise_unsupported(self) -> NoReturn:
        raise TypeError(
            "A domain of traced size can only be a problem's whole `domain`: it cannot be combined with "
            "another domain, plotted, used as a region, or given a PointLoad."
        )

    def inside(self, points: np.ndarray) -> np.ndarray:
        self._raise_unsupported()

    def interior_charts(self) -> list[Chart]:
        self._raise_unsupported()

    def boundary_charts(self) -> list[Chart]:
        self._raise_unsupported()


def get_reference_domain(domain: Domain) -> Domain:
    """Return the reference domain of a `TracedDomain`, and any other `domain` unchanged."""
    return domain.reference if isinstance(domain, TracedDomain) else domain
