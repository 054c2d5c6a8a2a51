"""The analysis of the grids in a problem's data."""

from typing import Any

import jax
import numpy as np

from fnm_jax.domains.box import Box
from fnm_jax.domains.domain import Domain
from fnm_jax.inputs.breakpoints import Breakpoints, Planes, find_breakpoints
from fnm_jax.inputs.data import Data, JetProvider
from fnm_jax.inputs.moving_jumps import get_grid_degree, is_continuous_interpolation
from fnm_jax.inputs.pointwise import trace_pointwise
from fnm_jax.problems.piecewise import Piecewise
from fnm_jax.runtime.arrays import is_traced
from fnm_jax.runtime.jaxpr import get_open_jaxpr, jaxprs_in_params


def calls_interpolation(data: Data, dimension: int) -> bool:
    """Return whether `data` evaluates a `GridField`, `jnp.interp` or a linear `map_coordinates`."""
    if isinstance(data, Piecewise):
        return any(calls_interpolation(value, dimension) for value in data.values)
    program = (
        trace_pointwise(data, dimension) if callable(data) and not isinstance(data, JetProvider) else None
    )
    return program is not None and _has_interpolation(get_open_jaxpr(program))


def _has_interpolation(jaxpr: Any) -> bool:
    return any(
        get_grid_degree(equation) is not None
        or is_continuous_interpolation(equation)
        or any(map(_has_interpolation, jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )


def analyze_data(data: Data, domain: Domain) -> Breakpoints:
    """Find the planes in the bounding box of `domain` at which `data` is not smooth."""
    if not callable(data):
        return Breakpoints()
    if isinstance(data, Piecewise):
        return _analyze_piecewise(data, domain)
    program = None if isinstance(data, JetProvider) else trace_pointwise(data, domain.dimension)
    if program is None:
        return Breakpoints(has_other_jumps=not isinstance(data, JetProvider), reads_point=True)
    return find_breakpoints(program, domain.lower, domain.upper)


def _analyze_piecewise(data: Piecewise, domain: Domain) -> Breakpoints:
    parts = [analyze_data(value, domain) for value in data.values]
    for region in data.regions:
        if isinstance(region, Box):
            corners = np.column_stack([region.lower, region.upper])
            parts.append(Breakpoints([Planes(axis, ends, -1) for axis, ends in enumerate(corners)]))
        else:
            parts.append(Breakpoints(has_other_jumps=True, reads_point=True))
    return Breakpoints(
        planes=[planes for part in parts for planes in part.planes],
        has_grid=any(part.has_grid for part in parts),
        has_interpolation=any(part.has_interpolation for part in parts),
        has_other_jumps=any(part.has_other_jumps for part in parts),
        has_other_grids=any(part.has_other_grids for part in parts),
        reads_point=any(part.reads_point for part in parts),
        cell_count=max(part.cell_count for part in parts),
    )


def reads_tracers(data: Data, dimension: int) -> bool:
    """Return whether `data` is traced, or is a function that closes over a traced value."""
    if is_traced(data):
        return True
    programs = (trace_pointwise(leaf, dimension) for leaf in jax.tree.leaves(data) if callable(leaf))
    return any(program is not None and is_traced(program.consts) for program in programs)
