"""The quadrature of spline solutions, which are smooth only between their knots."""

import numpy as np

from fnm_jax.dictionaries.families import get_families
from fnm_jax.dictionaries.splines import SplineElements
from fnm_jax.networks.network import Network
from fnm_jax.quadrature.cells import CellRule
from fnm_jax.quadrature.rule import MAX_POINTS

# A rule has this many more nodes per axis and cell than the splines' degree, by level of refinement.
EXTRA_NODE_COUNTS = {-1: 2, 0: 3, 1: 5, 2: 8}
# With more points than this at level 0, the aligned rules would need too much memory.
MAX_BASE_POINTS = MAX_POINTS // 8


def build_aligned_rule(network: Network, level: int = 0, variant: int = 0) -> CellRule | None:
    """Return a Gauss rule on the cells of a spline `network`, or None if it has none or too many.

    Args:
        network: the network to integrate.
        level: the refinement, from −1 to 2.
        variant: 1 for one node fewer per axis and cell.
    """
    elements = get_families(network.elements)[0]
    if not isinstance(elements, SplineElements):
        return None
    breakpoints = [np.unique(np.asarray(knots, float)) for knots in elements.knots]
    build_rule = lambda extra_count: CellRule(breakpoints, elements.degree + extra_count)
    if build_rule(EXTRA_NODE_COUNTS[0]).estimate_point_count(len(breakpoints)) > MAX_BASE_POINTS:
        return None
    return build_rule(EXTRA_NODE_COUNTS[level] - variant)
