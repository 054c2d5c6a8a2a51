"""Comparison of element families, and their dictionaries and names."""

import dataclasses

import numpy as np

from fnm_jax.dictionaries.boundary_layers import BoundaryLayerElements
from fnm_jax.dictionaries.corner_powers import CornerPowers
from fnm_jax.dictionaries.dictionary import AbstractDictionary
from fnm_jax.dictionaries.elements import Elements, RidgeElements
from fnm_jax.dictionaries.fundamental_solutions import FundamentalSolutions
from fnm_jax.dictionaries.line_sources import LineSourcePotentials
from fnm_jax.dictionaries.products import ProductElements
from fnm_jax.dictionaries.radial import GaussianElements, Radial
from fnm_jax.dictionaries.ridges import Fourier, PlainPower, RectifiedPower, ReLU, Sigmoid, Tanh
from fnm_jax.dictionaries.splines import SplineElements
from fnm_jax.dictionaries.subdomain import SubdomainElements
from fnm_jax.dictionaries.union import UnionElements

# Fields that affect only the parameter search, and not the values of the elements.
SEARCH_FIELDS = ("manifold", "jump_order", "smoothing_width")


def get_families(elements: Elements) -> tuple[Elements, ...]:
    return elements.families if isinstance(elements, UnionElements) else (elements,)


def is_same_family(first: Elements, second: Elements) -> bool:
    """Return whether two families give the same function for the same parameters."""
    if type(first) is not type(second):
        return False
    names = (field.name for field in dataclasses.fields(first) if field.name not in SEARCH_FIELDS)
    pairs = ((getattr(first, name), getattr(second, name)) for name in names)
    return all(is_same_family(a, b) if isinstance(a, Elements) else np.array_equal(a, b) for a, b in pairs)


def find_dictionary(family: Elements) -> AbstractDictionary | None:
    """Return the built-in dictionary that `family` belongs to, or None."""
    if not isinstance(family, RidgeElements):
        return Radial() if isinstance(family, GaussianElements) else None
    if isinstance(family.activation, RectifiedPower):
        return ReLU(family.activation.k)
    return next(
        (
            dictionary
            for dictionary in (Sigmoid(), Tanh(), Fourier(family.decay))
            if dictionary.activation is family.activation
        ),
        None,
    )


def get_family_name(elements: Elements) -> str:
    """Return the name under which `Solution.stats` counts these elements."""
    if isinstance(elements, SubdomainElements):
        return get_family_name(elements.base_elements)
    names = {
        GaussianElements: "Gaussian",
        FundamentalSolutions: "fundamental solution",
        CornerPowers: "corner power",
        BoundaryLayerElements: "boundary layer",
        LineSourcePotentials: "line source",
        SplineElements: "spline",
        ProductElements: "product",
    }
    if not isinstance(elements, RidgeElements):
        return next((name for family, name in names.items() if isinstance(elements, family)), "custom")
    activation = elements.activation
    if isinstance(activation, RectifiedPower | PlainPower):
        return f"ReLU({activation.k})" if isinstance(activation, RectifiedPower) else "ridge polynomial"
    ridge_names = {Sigmoid.activation: "sigmoid", Tanh.activation: "tanh", Fourier.activation: "cosine"}
    return ridge_names.get(activation, "custom")
