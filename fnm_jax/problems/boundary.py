"""Validation and sampling of the boundary conditions of a problem."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from fnm_jax import jets
from fnm_jax.domains.box import Box
from fnm_jax.domains.domain import Domain
from fnm_jax.domains.traced import get_reference_domain
from fnm_jax.forms.terms import PeriodicJump, Square, Term
from fnm_jax.inputs import arguments
from fnm_jax.problems.conditions import (
    BoundaryEnergy,
    BoundaryPart,
    Condition,
    Periodic,
    compute_normal_weights,
)
from fnm_jax.problems.densities import build_density_term, validate_density
from fnm_jax.problems.features.search import build_feature_rule, find_data_features
from fnm_jax.quadrature.automatic import AutomaticRule
from fnm_jax.quadrature.rule import Nodes, Rule
from fnm_jax.runtime.arrays import is_traced, xp

# The default penalty on each lower normal derivative is larger by the factor (this / domain size)².
LOWER_DERIVATIVE_RATIO = 10.0
# Every rule has points on each named part, but a predicate may select a small subset of the boundary.
NAMED_PART_RULE = AutomaticRule(2**8)
PREDICATE_RULE = AutomaticRule(2**17)


class SampledBoundary(NamedTuple):
    """The boundary's contribution to a `Form`."""

    terms: list[Term]
    load: np.ndarray  # shape (jet, points)
    clamped: np.ndarray  # shape (points,): 1 where all normal derivatives below order m are prescribed


def parse_boundary(boundary: Any, domain: Domain) -> tuple[dict[str, BoundaryPart], tuple[int, ...]]:
    """Validate the `boundary` argument of a problem.

    Returns:
        The conditions and boundary energies, keyed by their labels in error messages, and the periodic axes.
    """
    entries = boundary if isinstance(boundary, list | tuple) else [boundary]
    expected = "a condition such as Dirichlet(0), or a list of conditions"
    for entry in entries:
        arguments.validate_instance("boundary", entry, Condition | BoundaryEnergy | Periodic, expected)
    periodic_axes = tuple(entry.axis for entry in entries if isinstance(entry, Periodic))
    if periodic_axes and not isinstance(get_reference_domain(domain), Box):
        raise ValueError(f"Periodic in `boundary` needs a Box or an Interval, not a {type(domain).__name__}.")
    for axis in periodic_axes:
        arguments.validate_integer("axis", axis, minimum=0, maximum=domain.dimension - 1)
        if periodic_axes.count(axis) > 1:
            raise ValueError(f"`boundary` has Periodic({axis}) twice.")
    periodic_charts = [chart for axis in periodic_axes for chart in get_opposite_faces(domain, axis)]
    parts = {}
    for index, entry in enumerate(entries):
        if isinstance(entry, BoundaryPart):
            label = f"boundary[{index}] ({type(entry).__name__})"
            if periodic_charts and set(periodic_charts) & set(entry.get_named_charts(domain)):
                raise ValueError(
                    f"`boundary` has two conditions on one part: `where` of {label} names a periodic face."
                )
            parts[label] = entry.exclude_charts(periodic_charts)
    return parts, periodic_axes


def get_opposite_faces(box: Domain, axis: int) -> list[int]:
    """Return the chart indices of the lower and the upper face that are normal to `axis`."""
    return [chart for side in "-+" for chart in box.parts()[f"x{axis}{side}"]]


def require_distinct_parts(parts: dict[str, BoundaryPart], domain: Domain, half_order: int) -> None:
    """Raise a ValueError if a `where` is empty, or two conditions overlap on one normal derivative."""
    if not parts:
        return
    nodes = build_fine_nodes(parts, domain)
    earlier_conditions = list[tuple[str, int, np.ndarray]]()
    for label, part in parts.items():
        mask = require_nonempty_part(label, part, domain, nodes)
        if not isinstance(part, Condition):
            continue
        first_index = [mask.argmax()]
        traces = part.traces(nodes.points[first_index], nodes.normals[first_index], half_order)
        for earlier_label, order, earlier_mask in earlier_conditions:
            if order in traces and (mask & earlier_mask).any():
                quantity = f"normal derivative {order}" if order else "the value"
                raise ValueError(
                    f"`boundary` has two conditions on {quantity} of one part: {earlier_label} and {label}. "
                    "Separate them by `where`."
                )
        earlier_conditions += [(label, order, mask) for order in traces]


def require_nonempty_part(label: str, part: BoundaryPart, domain: Domain, nodes: Nodes) -> np.ndarray:
    """Return the mask of the `nodes` in `part`, or raise a ValueError that quotes `label` if it is empty."""
    mask = _select_weighted_nodes(part, domain, nodes)
    if not mask.any():
        raise ValueError(f"`where` of {label} selects no point of the boundary.")
    return mask


def build_covering_nodes(
    parts: dict[str, BoundaryPart], domain: Domain, rule: Rule, rng: np.random.Generator
) -> Nodes:
    """Build the boundary nodes of `rule`. An automatic rule that misses a part is replaced by a finer one."""
    nodes = rule.boundary(domain, rng)
    for label, part in parts.items():
        if not _select_weighted_nodes(part, domain, nodes).any():
            if isinstance(rule, AutomaticRule):
                return build_fine_nodes(parts, domain)
            raise ValueError(f"`quadrature` has no point on the part that `where` of {label} selects.")
    return nodes


def build_fine_nodes(parts: dict[str, BoundaryPart], domain: Domain) -> Nodes:
    """Build boundary nodes that are dense enough to fall on each of `parts`, unless it is empty."""
    rule = PREDICATE_RULE if any(callable(part.where) for part in parts.values()) else NAMED_PART_RULE
    rng = np.random.default_rng(0)
    nodes = rule.boundary(domain, rng)
    missed_patches = [
        feature
        for part in parts.values()
        if callable(part.where) and not _select_weighted_nodes(part, domain, nodes).any()
        for feature in find_data_features("where", part.where, domain, is_boundary=True)
    ]
    patch_rule = build_feature_rule(domain, missed_patches, rule.points)
    return nodes if patch_rule is None else patch_rule.boundary(domain, rng)


def _select_weighted_nodes(part: BoundaryPart, domain: Domain, nodes: Nodes) -> np.ndarray:
    return part.select_nodes(domain, nodes) & (nodes.weights > 0)


def pair_periodic_nodes(nodes: Nodes, box: Domain, periodic_axes: Sequence[int]) -> tuple[Nodes, int]:
    """Replace the nodes of each upper periodic face by the images of those on the lower face.

    Returns:
        The nodes, in the order lower faces, images, nonperiodic faces; and the number of pairs.
    """
    if not periodic_axes:
        return nodes, 0
    lower_charts, upper_charts = np.array([get_opposite_faces(box, axis) for axis in periodic_axes]).T
    lower_indices = np.flatnonzero(np.isin(nodes.charts, lower_charts))
    nonperiodic_indices = np.flatnonzero(~np.isin(nodes.charts, [*lower_charts, *upper_charts]))
    indices = np.concatenate([lower_indices, lower_indices, nonperiodic_indices])
    nodes = jax.tree.map(lambda field: field[indices], nodes)
    pair_count = len(lower_indices)
    images = slice(pair_count, 2 * pair_count)
    nodes.normals[images] *= -1
    nodes.points[images] = np.where(nodes.normals[images] > 0, box.upper, nodes.points[images])
    nodes.charts[images] = upper_charts[(nodes.charts[images, None] == lower_charts).argmax(axis=1)]
    return nodes, pair_count


class Traces(NamedTuple):
    """The sampled boundary conditions. Each field has shape (normal derivatives, points). See `Trace`."""

    robin_coefficients: np.ndarray
    essential: np.ndarray
    targets: np.ndarray
    loads: np.ndarray


def sample_traces(conditions: Sequence[Condition], domain: Domain, nodes: Nodes, half_order: int) -> Traces:
    """Sample `conditions` at the boundary `nodes`. Where two parts touch, the later condition applies."""
    fields = [[np.zeros(len(nodes.points))] * half_order for _ in Traces._fields]
    for condition in conditions:
        mask = condition.select_nodes(domain, nodes)
        # The mask of a traced predicate is unknown, so its condition is sampled at every node.
        sample_mask = np.ones(len(mask), bool) if is_traced(mask) else mask
        if not sample_mask.any():
            continue
        traces = condition.traces(nodes.points[sample_mask], nodes.normals[sample_mask], half_order)
        for order, trace in traces.items():
            essential = trace.quadratic_weight is None
            values = (0 if essential else trace.quadratic_weight, essential, trace.target, trace.load)
            for field, value in zip(fields, values, strict=True):
                field[order] = xp.where(
                    mask, xp.scatter_values(sample_mask, value, field[order]), field[order]
                )
    return Traces(*(xp.reshape(xp.array(field), (half_order, len(nodes.points))) for field in fields))


def sample_boundary(
    parts: Sequence[BoundaryPart],
    domain: Domain,
    nodes: Nodes,
    pair_count: int,
    half_order: int,
    start_index: int,
    modulus: float,
) -> SampledBoundary:
    """Build the boundary terms and the boundary load of a form.

    Args:
        parts: the conditions and boundary energies.
        domain: the problem's domain.
        nodes: the boundary nodes, ordered as by `pair_periodic_nodes`.
        pair_count: the number of periodic pairs among them.
        half_order: m, for a problem of order 2m.
        start_index: the index of the first boundary node among the form's points.
        modulus: the magnitude of the leading coefficient, which scales the default penalties.
    """
    dimension = domain.dimension
    conditions = [part for part in parts if isinstance(part, Condition)]
    robin_coefficients, essential, targets, loads = sample_traces(conditions, domain, nodes, half_order)
    size = 2 * domain.half_widths.min()
    terms = list[Term]()
    load = np.zeros((jets.get_order_slice(dimension, half_order).stop, len(nodes.points)))
    for order in range(half_order):
        factor = compute_normal_weights(nodes.normals, order)
        load[jets.get_order_slice(dimension, order)] = factor * loads[order] * nodes.weights
        penalty_scale = modulus / size * (LOWER_DERIVATIVE_RATIO / size) ** (2 * (half_order - 1 - order))
        penalties = essential[order] * penalty_scale
        target = targets[order][None]
        for coefficients, is_essential in (robin_coefficients[order], False), (penalties, True):
            if coefficients.any():
                weights = nodes.weights * coefficients
                terms.append(
                    Square(weights, start_index, dimension, order, factor[None], target, is_essential)
                )
        if pair_count:
            weights = nodes.weights[:pair_count] * penalty_scale
            pair_factor = factor[None, :, :pair_count]
            terms.append(PeriodicJump(weights, start_index, dimension, order, pair_factor, None, True))
    for part in parts:
        if isinstance(part, BoundaryEnergy):
            weights = nodes.weights * part.select_nodes(domain, nodes)
            curvature = modulus / size ** (2 * half_order - 1)
            term = build_density_term(
                part.trace_density(dimension), 0, nodes.points, weights, start_index, curvature
            )
            validate_density(term)
            terms.append(term)
    return SampledBoundary(terms, load, essential.prod(axis=0))
