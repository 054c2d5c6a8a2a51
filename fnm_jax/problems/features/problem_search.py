"""The small features of all data of a problem."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from fnm_jax.domains.samples import Samples
from fnm_jax.domains.solids.masked import MaskedChart
from fnm_jax.inputs.data import Data
from fnm_jax.problems.conditions import BoundaryEnergy
from fnm_jax.problems.elliptic import Elliptic
from fnm_jax.problems.energy import Energy
from fnm_jax.problems.features.search import MAX_INTERIOR_FRACTION, SmallFeature, find_data_features
from fnm_jax.problems.fit import Fit
from fnm_jax.problems.problem import Problem
from fnm_jax.problems.systems.problem import SystemProblem


class DataEntry(NamedTuple):
    """One argument of a problem, as a constant or a function of the point alone.

    Attributes:
        charts: the indices of the boundary charts on which it applies. Empty means all of them.
    """

    name: str
    data: Data
    is_boundary: bool = False
    charts: Sequence[int] = ()


def find_small_features(problem: Problem) -> tuple[SmallFeature, ...]:
    """Search the coefficients, loads, densities, boundary data and `where` predicates of `problem`."""
    domain = problem.domain
    if isinstance(domain, Samples):
        return ()
    data_features = (
        feature
        for name, data, is_boundary, charts in iterate_data_entries(problem)
        for feature in find_data_features(name, data, domain, is_boundary=is_boundary, charts=charts)
    )
    return (*data_features, *_find_small_remainders(problem))


def _find_small_remainders(problem: Problem) -> Iterator[SmallFeature]:
    """Yield the parts that a condition names, and of which a masked shape keeps too little to sample."""
    domain = problem.domain
    for index in sorted(
        {index for part in problem.boundary_parts for index in part.get_named_charts(domain)}
    ):
        chart = domain.boundary_charts()[index]
        if (
            isinstance(chart, MaskedChart)
            and chart.measure < MAX_INTERIOR_FRACTION * chart.base_chart.measure
        ):
            point, fraction = chart.locate_remainder()
            widths = np.full(domain.dimension - 1, chart.measure ** (1 / (domain.dimension - 1)))
            yield SmallFeature("where", point, widths, fraction, is_boundary=True, is_jump=True)


def iterate_data_entries(problem: Problem) -> Iterator[DataEntry]:
    """Yield all data of `problem` that may have a small feature."""
    domain = problem.domain
    yield from (DataEntry(name, data) for name, data in _iterate_interior_data(problem))
    yield from (DataEntry("where", part.where, is_boundary=True) for part in problem.boundary_parts)
    for part, name, data in problem.list_boundary_data():
        field = fix_density_state(data, domain.dimension, 0) if isinstance(part, BoundaryEnergy) else data
        yield DataEntry(name, field, is_boundary=True, charts=part.get_named_charts(domain))


def _iterate_interior_data(problem: Problem) -> Iterator[tuple[str, Data]]:
    if isinstance(problem, SystemProblem):
        yield from problem.list_interior_data()
    elif isinstance(problem, Fit):
        yield "target", problem.target
    elif isinstance(problem, Energy):
        yield "density", fix_density_state(problem.density, problem.domain.dimension, problem.half_order)
    elif isinstance(problem, Elliptic):
        yield from ((problem.source_name, source) for source in problem.sources)
        for coefficient in jax.tree.leaves(problem.diffusion, is_leaf=callable):
            yield problem.diffusion_name, coefficient
        yield "reaction", problem.reaction
        yield "advection", problem.advection


def fix_density_state(density: Data, dimension: int, half_order: int) -> Data:
    """Return `density` as a function of the point alone, at generic values of u and its derivatives."""
    rng = np.random.default_rng(0)
    state = [rng.uniform(0.2, 0.5, (dimension,) * order) / dimension for order in range(half_order + 1)]
    return lambda x: density(x, *map(jax.numpy.asarray, state))
