"""Union, intersection and difference of shapes: selects the representation of the result."""

import dataclasses
from typing import Any

import numpy as np

from fnm_jax.domains.ball import Ball
from fnm_jax.domains.box import Box
from fnm_jax.domains.domain import EmptyDomainError, combine_domains, raise_unsupported_operand
from fnm_jax.domains.mesh import Mesh
from fnm_jax.domains.plane.overlay import overlay_outlines
from fnm_jax.domains.plane.region import PlanarRegion
from fnm_jax.domains.shape import Shape
from fnm_jax.domains.slit_mesh import remove_slits
from fnm_jax.domains.solids.box_ball_solid import MAX_EXACT_LEAF_COUNT, BoxBallSolid
from fnm_jax.domains.solids.box_complex import BoxComplex
from fnm_jax.domains.solids.masked import MaskedSolid
from fnm_jax.domains.solids.solid import CsgOperation
from fnm_jax.domains.traced import TracedDomain

# A large box is clipped at this distance from the other operand, in half-widths of that operand.
CLIPPING_MARGIN = 10


@combine_domains.register(Shape)
@combine_domains.register(TracedDomain)
def combine_shapes(first: Any, operator: str, second: Any) -> Shape:
    """Return the difference ("-"), union ("|") or intersection ("&") of two shapes.

    Raises:
        TypeError: An operand is traced, or is not a `Shape`.
        ValueError: The operands differ in dimension.
        EmptyDomainError: The result is empty.
    """
    for position, operand in ("left", first), ("right", second):
        if isinstance(operand, TracedDomain):
            raise TypeError(
                f"The {position} operand of `{operator}` is a traced {type(operand.reference).__name__}: its "
                "position or size is traced by `jax.jit`, `jax.vmap` or `jax.grad`. A difference, union or "
                "intersection needs two shapes with concrete coordinates. Build the operand from Python or "
                "NumPy numbers, and loop over the geometries outside the transformation."
            )
        if not isinstance(operand, Shape):
            raise_unsupported_operand(operator, operand)
    if first.dimension != second.dimension:
        raise ValueError(
            f"`{operator}` needs shapes of equal dimension, got {first.dimension} and {second.dimension}."
        )
    first, second = remove_slits(first), remove_slits(second)
    try:
        if isinstance(first, Mesh) and isinstance(second, Mesh) and first.shares_topology_with(second):
            return first.apply_set_operation(operator, second)
        operation = CsgOperation(
            clip_large_box(first, second) if operator == "&" else first,
            operator,
            second if operator == "|" else clip_large_box(second, first),
        )
        return _build_planar_region(operation) if first.dimension == 2 else _build_solid(operation)
    except EmptyDomainError:
        if operator == "-":
            message = f"The difference is empty: {second} covers {first}."
        else:
            message = f"The intersection is empty: {first} and {second} do not overlap."
        raise EmptyDomainError(message) from None


def clip_large_box(shape: Shape, other: Shape) -> Shape:
    """Clip `shape` to a neighborhood of `other` if it is a much larger box.

    Such a box usually represents a half-space, and its distant faces must not determine the tolerance of the
    result.
    """
    margin = CLIPPING_MARGIN * other.half_widths.max()
    lower = np.maximum(shape.lower, other.lower - margin)
    upper = np.minimum(shape.upper, other.upper + margin)
    is_large_box = isinstance(shape, Box) and shape.half_widths.max() > margin and (lower < upper).all()
    return Box(lower, upper, shape.name) if is_large_box else shape


def _build_planar_region(operation: CsgOperation) -> Shape:
    first, operator, second = operation
    second_outline = second.outline
    if operator == "-":
        result_names = operation.rename_second_charts(second.chart_names)
        name_mapping = dict(zip(second.chart_names, result_names, strict=True))
        curve_names = np.array([name_mapping[names] for names in second_outline.names], object)
        second_outline = dataclasses.replace(second_outline, names=curve_names)
    outline, tolerance = overlay_outlines(first.outline, operator, second_outline, operation.tolerance)
    if not len(outline):
        raise EmptyDomainError
    return PlanarRegion(outline, operation.description, tolerance=tolerance)


def _build_solid(operation: CsgOperation) -> Shape:
    """Return an exact representation if one exists for the operands, and a masked one otherwise."""
    shapes = [leaf.shape for leaf in operation.collect_leaves()]
    dimension = operation.first.dimension
    if dimension == 1 or all(isinstance(shape, Box) for shape in shapes):
        return BoxComplex(operation)
    if (
        dimension == 3
        and len(shapes) <= MAX_EXACT_LEAF_COUNT
        and all(isinstance(shape, Box | Ball) for shape in shapes)
    ):
        return BoxBallSolid(operation)
    return MaskedSolid(operation)
