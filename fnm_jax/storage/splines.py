"""Serialization of the spline neurons of a solve on a grid."""

import numpy as np

from fnm_jax.dictionaries.splines import SplineElements
from fnm_jax.storage.archive import Record, decode_array

SPLINE_TAG = "spline"


def encode_splines(elements: SplineElements) -> Record:
    """Return the row of the file's `elements` table for a family of splines."""
    knots = [np.asarray(axis_knots, float) for axis_knots in elements.knots]
    return {"type": SPLINE_TAG, "version": 2, "degree": elements.degree, "knots": knots}


def decode_splines(record: Record, dimension: int) -> SplineElements:
    """Rebuild a family of splines, or raise a ValueError if `record` does not define one."""
    degree = record["degree"]
    knots = [decode_array(axis_knots, None) for axis_knots in record["knots"]]
    if not isinstance(degree, int) or degree < 0 or len(knots) != dimension:
        raise ValueError(
            f"it has splines of degree {degree!r} on {len(knots)} axes, in {dimension} dimensions"
        )
    for axis_knots in knots:
        is_sorted = np.isfinite(axis_knots).all() and (np.diff(axis_knots) >= 0).all()
        counts = np.unique(axis_knots, return_counts=True)[1]
        if not (is_sorted and len(counts) > 1 and counts[0] == counts[-1] == counts.max() == degree + 1):
            raise ValueError(f"its knots are not those of splines of degree {degree}")
    return SplineElements.from_knots(knots, degree)
