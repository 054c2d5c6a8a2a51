"""Formatting of data, conditions and neuron families for tables and legends. No user function is called."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.core
import numpy as np

from fnm_jax.dictionaries.boundary_layers import BoundaryLayerElements
from fnm_jax.dictionaries.corner_powers import CornerPowers
from fnm_jax.dictionaries.elements import Elements, RidgeElements
from fnm_jax.dictionaries.fundamental_solutions import FundamentalSolutions
from fnm_jax.dictionaries.line_sources import LineSourcePotentials
from fnm_jax.dictionaries.products import ProductElements
from fnm_jax.dictionaries.radial import GaussianElements
from fnm_jax.dictionaries.ridges import Fourier, PlainPower, RectifiedPower, Sigmoid, Tanh
from fnm_jax.dictionaries.splines import SplineElements
from fnm_jax.dictionaries.subdomain import SubdomainElements
from fnm_jax.problems.conditions import BoundaryPart
from fnm_jax.problems.grid_field import GridField
from fnm_jax.problems.loads import PointLoad
from fnm_jax.problems.piecewise import Piecewise

if TYPE_CHECKING:
    from fnm_jax.problems.problem import Problem

MAX_LIST_ITEMS = 8
# A larger array is summarized by its shape.
MAX_PRINTED_ARRAY_SIZE = 4
MAX_NAME_LENGTH = 60
FAMILY_LABELS = {
    SplineElements: "splines",
    GaussianElements: "Gaussians",
    FundamentalSolutions: "fundamental solutions",
    CornerPowers: "corner powers",
    BoundaryLayerElements: "boundary layers",
    LineSourcePotentials: "line sources",
    ProductElements: "products",
}
ACTIVATIONS_BY_LABEL = {
    "cosines": Fourier.activation,
    "tanh ridges": Tanh.activation,
    "sigmoids": Sigmoid.activation,
}


def get_family_label(elements: Elements) -> str:
    """Return the plural noun for a family of neurons in summaries and legends."""
    match elements:
        case SubdomainElements():
            return get_family_label(elements.base_elements)
        case RidgeElements(activation=RectifiedPower(k=k)):
            return f"ReLU({k}) ridges"
        case RidgeElements(activation=PlainPower()):
            return "powers"
        case RidgeElements(activation=activation):
            labels = (label for label, built_in in ACTIVATIONS_BY_LABEL.items() if built_in is activation)
            return next(labels, "ridges")
    labels = (label for family, label in FAMILY_LABELS.items() if isinstance(elements, family))
    return next(labels, "custom elements")


def collect_coefficients(problem: Problem) -> list[tuple[str, Any]]:
    """Collect the interior data of `problem` as (argument name, value) pairs, with one pair per source."""
    # A debugger may call `repr` before `__init__` has set every attribute.
    attributes = vars(problem)
    source_name = getattr(problem, "source_name", "source")
    diffusion_name = getattr(problem, "diffusion_name", "diffusion")
    if "imaginary_conditions" in attributes:  # each datum is a pair of a real and an imaginary part
        pairs = [("source", pair) for pair in zip(*attributes["sources"], strict=True)]
        pairs += [
            (name, attributes[name]) for name in ("diffusion", "reaction", "advection") if attributes[name]
        ]
        return [
            (f"{prefix} {name}", pair[i]) for name, pair in pairs for i, prefix in enumerate(("Re", "Im"))
        ]
    coefficients = [(source_name, source) for source in attributes.get("sources", ())]
    coefficients += [(diffusion_name, attributes.get("diffusion"))]
    coefficients += [(name, attributes.get(name)) for name in ("reaction", "advection", "density", "target")]
    coefficients += [
        (name, attributes.get(name)) for name in ("residual", "components", "body_force", "young")
    ]
    coefficients += [("poisson", attributes.get("poisson"))] if "young" in attributes else []
    return [(name, value) for name, value in coefficients if value is not None]


def format_condition(condition: BoundaryPart) -> str:
    """Format a condition as its constructor call, without `where` and keywords at their default of zero."""
    attributes = {name: value for name, value in vars(condition).items() if value is not None}
    inverse_penalty = attributes.pop("quadratic_weight", None)
    if inverse_penalty is not None:
        is_traced = isinstance(inverse_penalty, jax.core.Tracer)
        attributes["penalty"] = inverse_penalty if is_traced else 1 / inverse_penalty
    if "field" in attributes:
        del attributes["flux"]
    texts = [
        (name, format_value(value))
        for name, value in attributes.items()
        if name != "where" and name[0] != "_"
    ]
    first_argument = [f"{name}={text}" if name in ("field", "pressure") else text for name, text in texts[:1]]
    keywords = [f"{name}={text}" for name, text in texts[1:] if text != "0" or name == "slope"]
    return f"{type(condition).__name__}({', '.join(first_argument + keywords)})"


def format_value(value: Any, format_spec: str = ".6g") -> str:
    """Format problem data: a number, array, tracer, function, mapping, `Piecewise` or `PointLoad`."""
    if isinstance(value, Piecewise):
        region_values = format_list(map(format_value, value.values[:-1]))
        return f"Piecewise({region_values}, else {format_value(value.values[-1])})"
    if isinstance(value, GridField):
        return f"GridField(shape {np.shape(value.values)}, {value.interpolation})"
    if isinstance(value, PointLoad):
        return f"{format_value(value.strength)} at {format_value(value.position)}"
    if isinstance(value, Mapping):
        return format_list(
            f"{format_value(coefficient)} on ∂{list(axes)}" for axes, coefficient in value.items()
        )
    if callable(value):
        has_name = inspect.isfunction(value) and value.__name__.isidentifier()
        return f"function {truncate_text(value.__name__, MAX_NAME_LENGTH)}" if has_name else "function"
    if isinstance(value, jax.core.Tracer):
        return f"traced array of shape {value.shape}" if value.shape else "traced number"
    if np.size(value) > MAX_PRINTED_ARRAY_SIZE:
        return f"array of shape {np.shape(value)}"
    if np.ndim(value):
        return f"[{', '.join(format_value(entry, format_spec) for entry in np.asarray(value))}]"
    return format(complex(value) if np.iscomplexobj(value) else float(value), format_spec)


def quote_name(name: str) -> str:
    """Quote `name`, with nonprintable characters escaped and its length limited."""
    printable = "".join(character if character.isprintable() else repr(character)[1:-1] for character in name)
    return f'"{truncate_text(printable, MAX_NAME_LENGTH)}"'


def format_list(items: Iterable[str]) -> str:
    """Join the truncated `items` with commas."""
    return ", ".join(truncate_items(list(items)))


def truncate_items(items: Sequence[str]) -> list[str]:
    """Keep the first `MAX_LIST_ITEMS` items, and replace any others with their count."""
    if len(items) <= MAX_LIST_ITEMS:
        return list(items)
    return [*items[:MAX_LIST_ITEMS], f"and {len(items) - MAX_LIST_ITEMS} more"]


def truncate_text(text: str, max_length: int) -> str:
    """Limit `text` to `max_length` characters, the last of which is an ellipsis if it was longer."""
    return text if len(text) <= max_length else text[: max_length - 1] + "…"
