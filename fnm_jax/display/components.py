"""The plotted fields and the exported arrays of vector-valued and complex solutions."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from fnm_jax.solution.stress import compute_von_mises

if TYPE_CHECKING:
    from fnm_jax.solution.solution import Solution

# A label, the highest derivative of u, and a function from points (n, d) to values (n,).
type NamedField = tuple[str, int, Callable[[np.ndarray], Any]]

AXIS_NAMES = "xyz"


def has_components(u: Solution) -> bool:
    """Return whether `u` is a vector or is complex."""
    return u.network.subdomains is not None and u.network.subdomains.component_count is not None


def is_complex(u: Solution) -> bool:
    return getattr(u.network.subdomains, "is_complex", False)


def list_component_fields(u: Solution) -> dict[str | int, NamedField]:
    """Return the fields of `u` by the values of a plot's `field` argument."""
    evaluate_jets = lambda points, order: u.jets(points.T, order)
    select_component = lambda index: lambda points: evaluate_jets(points, 0)[index, 0]
    magnitude = "|u|", 0, lambda points: np.linalg.norm(evaluate_jets(points, 0)[:, 0], axis=0)
    gradient = "|∇u|", 1, lambda points: np.linalg.norm(evaluate_jets(points, 1)[:, 1:], axis=(0, 1))
    fields: dict[str | int, NamedField] = {"u": magnitude, "magnitude": magnitude, "gradient": gradient}
    if is_complex(u):
        real = "Re u", 0, select_component(0)
        return fields | {"u": real, "real": real, "imag": ("Im u", 0, select_component(1))}
    count = u.network.subdomains and u.network.subdomains.component_count
    fields |= {index: (f"u[{index}]", 0, select_component(index)) for index in range(count or 0)}
    materials = u.history.materials
    if materials is not None:
        evaluate_stress = lambda points: u.stress(points, extrapolate=True)
        for i, j in zip(*np.triu_indices(u.domain.dimension), strict=True):
            name = AXIS_NAMES[i] + AXIS_NAMES[j]
            fields[f"S{name}"] = f"σ{name}", 1, lambda points, i=i, j=j: evaluate_stress(points)[:, i, j]
        fields["von_mises"] = (
            "von Mises stress",
            1,
            lambda points: compute_von_mises(
                materials, u.network.subdomains, points, evaluate_stress(points)
            ),
        )
    return fields


def build_component_arrays(u: Solution, jets: np.ndarray) -> dict[str, np.ndarray]:
    """Return the values and gradients for a VTK file, from `jets` of shape (points, jet, components).

    If there are at least d components, "u" is the vector of the first d, as a displacement or a velocity is.
    """
    dimension, count = jets.shape[1] - 1, jets.shape[2]
    suffixes = ["_real", "_imag"] if is_complex(u) else [str(index) for index in range(count)]
    arrays = {f"u{suffix}": jets[:, 0, index] for index, suffix in enumerate(suffixes)}
    arrays |= {f"gradient{suffix}": jets[:, 1:, index] for index, suffix in enumerate(suffixes)}
    if is_complex(u):
        arrays["magnitude"] = np.linalg.norm(jets[:, 0], axis=1)
    elif 2 <= dimension <= count:
        arrays["u"] = jets[:, 0, :dimension]
    return arrays
