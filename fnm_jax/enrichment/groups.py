"""Groups: neurons that share one direction or center, and are found and moved as one.

A single neuron matches a profile such as x² only in a limit that Levenberg–Marquardt steps hardly reach.
A group spans every smooth profile, which leaves only its direction or center to be found.
"""

from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp

from fnm_jax.dictionaries.elements import Elements
from fnm_jax.dictionaries.manifolds import GROUP_SIZE
from fnm_jax.enrichment.ascent import ascend
from fnm_jax.enrichment.support import has_min_support
from fnm_jax.forms.equations import Tile, assemble_rows
from fnm_jax.runtime.arrays import Array
from fnm_jax.runtime.compiled import jit_with_full_precision


class GroupFamily(eqx.Module):
    """Groups of one family of elements.

    Attributes:
        is_grouped: if false, each group is a single neuron.
        is_local: whether they are Gaussians beside a family that is not local.
    """

    elements: Elements
    is_grouped: bool
    is_local: bool

    @property
    def size(self) -> int:
        return GROUP_SIZE if self.is_grouped else 1

    def expand(self, theta: Array) -> Array:
        """Return the parameters of the members of the group `theta`."""
        return self.elements.manifold.expand_group(theta) if self.is_grouped else theta[None]


class AscentOptions(eqx.Module):
    """The sizes of one multistart ascent.

    Attributes:
        pool_size: the number of random elements that are screened.
        start_count: the number of those that ascend.
        step_count: the number of ascent steps.
        min_support: an element that shows in fewer equations could take any size between their points.
    """

    pool_size: int = 256
    start_count: int = 12
    step_count: int = 24
    min_support: int = 10


@jit_with_full_precision
def expand_groups(family: GroupFamily, groups: Array) -> tuple[Array, Array]:
    """Return the nearest valid parameters of `groups`, and those of their members."""
    groups = family.elements.manifold.project(groups)
    return groups, jax.vmap(family.expand)(groups)


@jit_with_full_precision
def compute_group_jacobian(
    tile: Tile, family: GroupFamily, groups: Array, coefficients: Array, scales: Array
) -> Array:
    """Return the derivative of the left side in each group's parameters, times their `scales`.

    The shape is (groups · parameters, equations).
    """
    left_side = lambda theta, weights: weights @ assemble_rows(tile, family.elements, family.expand(theta))
    jacobian = jax.vmap(jax.jacfwd(left_side))(groups, coefficients) * scales[None, None]
    return jacobian.mT.reshape(groups.size, -1)


@jit_with_full_precision
def maximize_alignment(
    tiles: Sequence[Tile],
    residuals: Sequence[Array],
    elements: Elements,
    pool: Array,
    scales: Array,
    options: AscentOptions,
) -> tuple[Array, Array]:
    """Find the elements whose rows are best aligned with the residual, by multistart projected ascent.

    Returns:
        Their parameters, the best first, and the cosine of the angle between the rows of each pair.
    """
    tile = jax.tree.map(lambda *leaves: jnp.concatenate(leaves, axis=-1), *tiles)
    ends = [sum(map(len, tiles[0][: i + 1])) for i in range(len(tile) - 1)]
    residual = jnp.concatenate([part.ravel() for part in jnp.split(jnp.stack(residuals), ends, axis=1)])
    residual /= jnp.abs(residual).max() + jnp.finfo(residual.dtype).tiny

    def compute_score(parameters: Array) -> tuple[Array, Array]:
        rows = assemble_rows(tile, elements, parameters)
        is_seen = has_min_support(jax.lax.stop_gradient(rows), options.min_support)
        seen_rows = is_seen[:, None] * rows
        inverse_norms = jax.lax.rsqrt(jnp.where(is_seen, (rows**2).sum(axis=1), 1.0))
        unit_rows = seen_rows * inverse_norms[:, None]
        return (unit_rows @ residual) ** 2, unit_rows

    starts = pool[jax.lax.top_k(jnp.nan_to_num(compute_score(pool)[0]), options.start_count)[1]]
    peaks, scores, unit_rows = ascend(compute_score, starts, elements.manifold, scales, options.step_count)
    order = jnp.argsort(-scores)
    return peaks[order], unit_rows[order] @ unit_rows[order].T
