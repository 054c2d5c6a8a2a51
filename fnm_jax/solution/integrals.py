"""This module evaluates a user's density of x, u and the derivatives of u."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from fnm_jax import jets
from fnm_jax.domains.box import Interval
from fnm_jax.domains.domain import Domain
from fnm_jax.inputs import arguments, data
from fnm_jax.inputs.pointwise import trace_pointwise
from fnm_jax.networks.labels import count_components
from fnm_jax.problems.conditions import BoundaryPart
from fnm_jax.problems.features.search import SmallFeature, find_data_features
from fnm_jax.problems.systems.partition import combine_components
from fnm_jax.runtime.arrays import xp
from fnm_jax.runtime.compiled import get_machine_epsilon

# A density takes derivatives up to this order.
MAX_DENSITY_ORDER = 4
# A density is searched for small features at values of u and its derivatives from this range.
GENERIC_JET_RANGE = 0.2, 0.5
# A peak in u is not searched for within this fraction of either end of the range of u.
LEVEL_RANGE_MARGIN = 1e-3


@dataclasses.dataclass(frozen=True, eq=False)
class RowDensity:
    """A user's density as a function of one vector. `wrap_density` describes the attributes."""

    function: Callable[..., Any]
    dimension: int
    order: int
    partition: Any

    def __call__(self, row: Any) -> Any:
        return self.evaluate(row[: self.dimension], row[self.dimension :])

    def evaluate(self, x: Any, flat_jet: Any) -> Any:
        """Evaluate on separate inputs, so that an analysis of the jaxpr can tell x from u."""
        jet = combine_components(self.partition, flat_jet.reshape(count_components(self.partition), -1))
        indices = (jets.get_tensor_indices(self.dimension, rank) for rank in range(self.order + 1))
        return self.function(x, *(jet[..., tensor_indices] for tensor_indices in indices))


def wrap_density(
    name: str, function: Callable[..., Any], dimension: int, partition: Any = None
) -> tuple[RowDensity, int]:
    """Wrap `function(x, u, du, ...)` as a function of one vector, the concatenation of x and a jet.

    Args:
        name: the argument's name, for error messages.
        function: the density. Its required positional parameters determine the jet's order.
        dimension: the length of x.
        partition: that of the solution. The jets of its components follow one another in the vector.

    Returns:
        The wrapped function, and the order of the jet.
    """
    parameters = inspect.signature(arguments.validate_function(name, function)).parameters.values()
    argument_count = sum(
        parameter.default is parameter.empty and parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
        for parameter in parameters
    )
    order = argument_count - 2
    if not 0 <= order <= MAX_DENSITY_ORDER:
        raise TypeError(f"`{name}` must take (x, u), (x, u, du) and so on, not {argument_count} arguments.")

    return RowDensity(function, dimension, order, partition), order


def fix_generic_jets(density: RowDensity, jet_size: int) -> Callable[[Any], Any]:
    """Return `density` as a function of x alone, at generic values of its `jet_size` other inputs."""
    return lambda x: density.evaluate(x, jnp.asarray(draw_generic_jets(jet_size)))


def draw_generic_jets(jet_size: int) -> np.ndarray:
    """Return values of u and its derivatives at which no term of a density vanishes by chance."""
    return np.random.default_rng(0).uniform(*GENERIC_JET_RANGE, jet_size)


def find_peak_levels(density: Callable[[Any], Any], values: np.ndarray) -> list[tuple[float, float]]:
    """Return the position and the relative width of each small feature of `density` within the `values` of u.

    The ends of their range are left out, where a comparison with the boundary value would count as one.
    """
    lower, width = values.min(), np.ptp(values)
    if not width > get_machine_epsilon() ** 0.5 * abs(lower):
        return []
    features = find_data_features(
        "density", lambda t: density(lower + width * t), Interval(0, 1), is_boundary=False
    )
    inner = [feature for feature in features if abs(feature.center[0] - 0.5) < 0.5 - LEVEL_RANGE_MARGIN]
    return [(lower + width * feature.center[0], feature.fraction) for feature in inner]


def find_integrand_features(
    fixed_density: Callable[[Any], Any], domain: Domain, part: BoundaryPart | None
) -> list[SmallFeature]:
    """Search a density of x alone, and any predicate of the boundary `part` that it is integrated over."""
    if part is None:
        return find_data_features("density", fixed_density, domain, is_boundary=False)
    charts = part.get_named_charts(domain)
    features = find_data_features("density", fixed_density, domain, is_boundary=True, charts=charts)
    if callable(part.where) and trace_pointwise(part.where, domain.dimension) is not None:
        features += find_data_features("where", part.where, domain, is_boundary=True)
    return features


def count_jet_entries(dimension: int, order: int, partition: Any) -> int:
    """Return the number of inputs that follow x in the row of a wrapped density."""
    return count_components(partition) * jets.get_order_slice(dimension, order).stop


def sample_density(evaluate_row: Callable[[Any], Any], points: Any, solution_jets: Any) -> Any:
    """Evaluate a wrapped density at `points` (points, d), for `solution_jets` of shape (..., points)."""
    return data.sample("density", evaluate_row, xp.hstack([points, solution_jets.reshape(-1, len(points)).T]))


def split_complex_density(
    function: Callable[..., Any], dimension: int, partition: Any
) -> list[Callable[..., Any]]:
    """Return the real and the imaginary part of a complex density, or a list that holds a real one."""
    if not getattr(partition, "is_complex", False):
        return [function]
    evaluate_row, order = wrap_density("density", function, dimension, partition)
    program = trace_pointwise(evaluate_row, dimension + count_jet_entries(dimension, order, partition))
    if program is None or program.out_avals[0].dtype.kind != "c":
        return [function]
    # `wraps` keeps the signature, which determines the order of the derivatives.
    take_part = lambda part: functools.wraps(function)(lambda *values: part(function(*values)))
    return [take_part(xp.real), take_part(xp.imag)]
