"""Serialization of `ProductElements`, which need version 2 of the format."""

import numpy as np

from fnm_jax.dictionaries.products import ProductElements
from fnm_jax.linalg.trains.networks import build_elements
from fnm_jax.storage.archive import Record, decode_array

PRODUCT_TAG = "product"


def encode_product_elements(elements: ProductElements) -> Record:
    """Return the row of the file's `elements` table."""
    arrays = {name: np.asarray(getattr(elements, name)) for name in ("cores", "breakpoints", "mode_cells")}
    return {"type": PRODUCT_TAG, "version": 2, "weighted_axis": int(np.argmax(elements.is_weighted))} | arrays


def decode_product_elements(record: Record, dimension: int) -> ProductElements:
    """Rebuild the elements, or raise a ValueError if the fields of `record` are inconsistent."""
    mode_cells = decode_array(record["mode_cells"], dimension, None).astype(int)
    rank = np.shape(record["cores"])[-1]
    cores = decode_array(record["cores"], *mode_cells.shape, rank, rank)
    breakpoints = decode_array(record["breakpoints"], dimension, None)
    for axis_cells, widths in zip(mode_cells, np.diff(breakpoints), strict=True):
        cells = axis_cells[: np.count_nonzero(axis_cells >= 0)]
        is_sorted = len(cells) and (widths >= 0).all() and (np.diff(cells) >= 0).all()
        if not (is_sorted and np.array_equal(np.unique(cells), np.flatnonzero(widths))):
            raise ValueError("the `mode_cells` of its products do not match their `breakpoints`")
    if record["weighted_axis"] not in range(dimension):
        raise ValueError(f"the `weighted_axis` of its products is not below the dimension {dimension}")
    return build_elements(cores, breakpoints, mode_cells, record["weighted_axis"])
