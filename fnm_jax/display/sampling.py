"""Sampling of a solution for display: the choice of section and mesh, and the evaluation of fields."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fnm_jax.display.cells import SectionMesh, build_section_mesh
from fnm_jax.display.components import has_components, list_component_fields
from fnm_jax.display.protocols import is_solution
from fnm_jax.display.sections import Section, build_section, sample_slice_candidates
from fnm_jax.domains.samples import Samples
from fnm_jax.inputs import arguments, data
from fnm_jax.networks.network import iterate_chunks
from fnm_jax.solution.integrals import wrap_density

if TYPE_CHECKING:
    from fnm_jax.solution.solution import Solution

# Points per evaluation. It is fixed so that all plots share one compiled kernel.
CHUNK_POINT_COUNT = 2**11
# The target for neurons × points × (derivative order + 1) at the default resolution.
EVALUATION_BUDGET = 2e7
# For each number of axes: the minimum default resolution, the maximum default, and the maximum accepted.
RESOLUTION_LIMITS = {1: (1000, 1000, 10**6), 2: (48, 100, 1000), 3: (12, 24, 100)}
# Another slice replaces the central one if the standard deviation of u is this many times larger on it.
MIN_VARIATION_RATIO = 10.0
# The index of each named component in a plate's moment tensor.
MOMENT_INDICES = {"Mxx": (0, 0), "Myy": (1, 1), "Mxy": (0, 1)}


class ScalarField(NamedTuple):
    """A scalar quantity to plot."""

    label: str
    derivative_order: int  # the highest derivative of u that it depends on
    evaluate: Callable[[np.ndarray], np.ndarray]  # maps points (n, d) to values (n,)


def validate_solution(u: Any) -> Solution:
    """Return `u`, or raise `TypeError` if it is not a `Solution`."""
    if not is_solution(u):
        raise TypeError(f"`u` must be a solution, not {u!r}.")
    return u


def evaluate_jets(u: Solution, points: np.ndarray, order: int) -> np.ndarray:
    """Evaluate the derivatives of `u` up to `order` at `points` (n, d), with shape (n, jet[, components])."""
    return evaluate_in_chunks(lambda chunk: u.jets(chunk.T, order).T, points)


def evaluate_in_chunks(function: Callable[[np.ndarray], Any], points: np.ndarray) -> np.ndarray:
    """Apply `function` to padded chunks of `CHUNK_POINT_COUNT` points, and return one row per point."""
    outputs = [function(chunk) for (chunk,) in iterate_chunks(CHUNK_POINT_COUNT, points)]
    return np.concatenate(outputs)[: len(points)]


def build_field(u: Solution, field: Any) -> ScalarField:
    """Validate the `field` argument of a plot, and build the field of `u` that it specifies."""
    if callable(field):
        return _build_derived_field(u, field)
    if has_components(u):
        fields = list_component_fields(u)
        label, order, evaluate = fields[arguments.validate_choice("field", field, tuple(fields))]
        return ScalarField(label, order, lambda points: evaluate_in_chunks(evaluate, points))
    if not isinstance(field, str):
        raise TypeError(f"`field` must be a name or a function of (x, u, du, ...), not {field!r}.")
    arguments.validate_choice("field", field, ("u", "gradient", *MOMENT_INDICES))
    if field == "u":
        return ScalarField("u", 0, lambda points: evaluate_jets(u, points, 0)[:, 0])
    if field == "gradient":
        return ScalarField(
            "|∇u|", 1, lambda points: np.linalg.norm(evaluate_jets(u, points, 1)[:, 1:], axis=1)
        )
    if not has_moments(u):
        raise ValueError(f"`field` {field!r} is a bending moment, which requires the solution of a Plate.")
    index = MOMENT_INDICES[field]
    return ScalarField(field, 2, lambda points: evaluate_in_chunks(u.moments, points)[:, *index])


def has_moments(u: Solution) -> bool:
    """Return whether `u` solves a plate problem whose rigidity is known."""
    return u.history.plate_parameters is not None and u.history.plate_parameters.rigidity is not None


def _build_derived_field(u: Solution, function: Callable[..., Any]) -> ScalarField:
    """Build the field `function(x, u, du, ...)`, which is NaN where an argument is not finite."""
    row_function, order = wrap_density("field", function, u.domain.dimension, u.network.subdomains)

    def evaluate(points: np.ndarray) -> np.ndarray:
        rows = np.hstack([points, evaluate_jets(u, points, order).T.reshape(-1, len(points)).T])
        finite = np.isfinite(rows).all(axis=1)
        values = np.full(len(rows), np.nan)
        values[finite] = data.sample("field", row_function, rows[finite])
        return values

    return ScalarField("field", order, evaluate)


def select_section(u: Solution, axes: Any, at: Any, max_axis_count: int = 2) -> Section:
    """Select the section on which to display `u`. See `build_section` for the arguments.

    By symmetry, a solution often vanishes on the central slice. If `at` is None, such a slice is moved to
    the sampled point at which `u` deviates most from its mean.
    """
    domain = u.domain
    section = build_section(domain, axes, at, max_axis_count)
    if at is not None or not len(section.fixed_axes) or isinstance(domain, Samples):
        return section
    points = sample_slice_candidates(domain)
    evaluate = build_field(u, "u").evaluate

    def compute_variation(candidate: Section) -> float:
        coordinates = points[:, section.axes]
        coordinates = coordinates[candidate.contains(coordinates)]
        return float(evaluate(candidate.embed_coordinates(coordinates)).std()) if len(coordinates) else 0.0

    values = evaluate(points)
    shifted = section._replace(at=points[abs(values - values.mean()).argmax()])
    return (
        shifted if compute_variation(shifted) > MIN_VARIATION_RATIO * compute_variation(section) else section
    )


def build_solution_mesh(u: Solution, section: Section, resolution: Any, derivative_order: int) -> SectionMesh:
    """Mesh a section so that no cell crosses an interface between the subdomains of `u`.

    Args:
        u: the solution.
        section: the section.
        resolution: the approximate number of cells along each axis. None selects it from
            `EVALUATION_BUDGET`, so that it decreases with the number of neurons.
        derivative_order: the highest derivative that will be evaluated.

    Returns:
        The mesh.
    """
    axis_count = len(section.axes)
    min_default, max_default, max_resolution = RESOLUTION_LIMITS[axis_count]
    if resolution is None:
        point_count = EVALUATION_BUDGET / max(u.neurons, 1) / (derivative_order + 1)
        resolution = int(np.clip(point_count ** (1 / axis_count), min_default, max_default))
    resolution = arguments.validate_integer("resolution", resolution, minimum=2, maximum=max_resolution)
    partition = u.network.subdomains
    if partition is None or len(partition.subdomains) == 1:
        return build_section_mesh(section, resolution)
    return build_section_mesh(section, resolution, partition.subdomains, partition.labels)
