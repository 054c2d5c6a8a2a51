"""The labels with which a point selects a subdomain and a component of a network."""

from typing import Any

import numpy as np

from fnm_jax.runtime.arrays import xp


def count_components(partition: Any) -> int:
    """Return the number of real components of a network with this `partition`, which may be None."""
    return 1 if partition is None else partition.component_count or 1


def label_points(partition: Any, points: Any, subdomain_indices: Any = None) -> Any:
    """Append a row of labels to `points`, of shape (d, points), unless `partition` is None.

    The points are repeated for one component after another. `subdomain_indices` are computed by default.
    """
    if partition is None:
        return points
    if subdomain_indices is None:
        subdomain_indices = partition.labels(np.asarray(points).T)
    count = count_components(partition)
    labels = count * subdomain_indices[None] + np.arange(count)[:, None]
    return xp.vstack([xp.tile(points, (1, count)), labels.reshape(1, -1)])


def split_components(partition: Any, jets: Any) -> Any:
    """Reshape `jets` at the result of `label_points` to (components, jet, points), unless u is a scalar."""
    if partition is None or partition.component_count is None:
        return jets
    return jets.reshape(len(jets), partition.component_count, -1).swapaxes(0, 1)
