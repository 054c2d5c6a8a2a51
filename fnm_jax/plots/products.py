"""The plot of the one-dimensional factors of a sum of products."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fnm_jax.linalg.trains import algebra
from fnm_jax.linalg.trains.functions import FunctionTrain

FACTOR_COUNT = 4
POINTS_PER_CELL = 64


def draw_factors(ax: Any, function: FunctionTrain, axes: Sequence[int]) -> Any:
    """Draw the leading singular functions of `function` along each of `axes`, and return `ax`."""
    centers = list(algebra.iterate_centers(function.cores))
    for axis, linestyle in zip(axes, ("-", "--"), strict=False):
        mesh, center = function.meshes[axis], centers[axis].swapaxes(0, 1)
        factors, singular_values, _ = np.linalg.svd(center.reshape(len(center), -1), full_matrices=False)
        coordinates = np.linspace(mesh.breakpoints[:-1], mesh.breakpoints[1:], POINTS_PER_CELL).T.ravel()
        curves = (mesh.evaluate_modes(coordinates) @ factors[:, :FACTOR_COUNT]).T
        for index, (curve, singular_value) in enumerate(zip(curves, singular_values, strict=False)):
            label = f"axis {axis}, weight {singular_value:.1e}"
            ax.plot(coordinates, curve, linestyle, color=f"C{index}", label=label)
    ax.set(xlabel="coordinate", ylabel="factor")
    ax.legend(fontsize="small")
    return ax
