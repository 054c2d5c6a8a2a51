"""A bound on how slowly the levels converge, from the local contrast of the diffusion.

The change between two levels shows the error only if each level removes a good part of it. Where four cells
meet in a checkerboard of high contrast, each level removes very little.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp

from fnm_jax.runtime.arrays import Array
from fnm_jax.runtime.compiled import jit_arrays

# The margin on the sum of the geometric series of the remaining changes.
SERIES_SAFETY_FACTOR = 2.0
# Two voxels that touch at one point, with a contrast κ to the others, give an error ratio of κ over this.
POINT_CONTACT_DIVISOR = 4.0


class Contrast(NamedTuple):
    """The worst singularities that the diffusion causes.

    Attributes:
        exponent: the least α, at most 1, for which u behaves as r^α where four cells meet.
        min_error_ratio: a lower limit on the ratio of a level's error to its change.
    """

    exponent: Array | float = 1.0
    min_error_ratio: Array | float = 1.0

    def compute_error_ratio(self, resolution_ratio: float) -> Array:
        """Return a level's error over its change, if it resolves lengths `resolution_ratio` times smaller."""
        contraction = resolution_ratio ** (2 * jnp.asarray(self.exponent))
        return jnp.maximum(self.min_error_ratio, SERIES_SAFETY_FACTOR * contraction / (1 - contraction))


@jit_arrays(static_argnames="periodic_axes")
def measure_contrast(diffusion: Array, periodic_axes: Sequence[int]) -> Contrast:
    """Analyze `diffusion`, which is sampled just inside both ends of each cell along each axis."""
    d = diffusion.ndim
    # A steep ramp within a cell adds the same change on every level, until its foot is resolved.
    ramps = [
        abs(jnp.log2(jnp.divide(*_split_pairs(diffusion, axis, 0, is_periodic=True)))).max()
        for axis in range(d)
    ]
    split_at_faces = lambda values, axis: _split_pairs(values, axis, 1, is_periodic=axis in periodic_axes)
    asymmetry = jnp.zeros(())
    for first, second in itertools.combinations(range(d), 2):
        (a, b), (e, c) = (split_at_faces(half, second) for half in split_at_faces(diffusion, first))
        # With a, b, c and e in cyclic order, cos(απ/2) = |ac − be| / √Π(sums of neighbors).
        total = a + b + c + e
        a, b, c, e = a / total, b / total, c / total, e / total
        cosines = abs(a * c - b * e) / jnp.sqrt((a + b) * (b + c) * (c + e) * (e + a))
        asymmetry = jnp.maximum(asymmetry, cosines.max())
    contacts = []
    if d == 3:
        octants = [diffusion]
        for axis in range(d):
            octants = [half for octant in octants for half in split_at_faces(octant, axis)]
        for index in range(4):
            others = jnp.stack([octants[other] for other in range(8) if other not in (index, 7 - index)])
            contrasts = jnp.minimum(octants[index], octants[7 - index]) / others.max(axis=0)
            contacts.append(contrasts.max() / POINT_CONTACT_DIVISOR)
    exponent = 2 / jnp.pi * jnp.arccos(jnp.minimum(asymmetry, 1))
    return Contrast(exponent, jnp.asarray([1.0, *ramps, *contacts]).max())


def _split_pairs(values: Array, axis: int, start: int, *, is_periodic: bool) -> tuple[Array, Array]:
    """Return the entries `start`, `start` + 2, … along `axis`, and their successors."""
    values = jnp.roll(values, -start, axis)
    stop = None if is_periodic else -2 * start
    first, second = ((slice(None),) * axis + (slice(offset, stop, 2),) for offset in range(2))
    return values[first], values[second]
