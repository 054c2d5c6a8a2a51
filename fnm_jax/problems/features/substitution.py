"""The search on the host for a small feature that traced data has whatever its traced values are."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnm_jax.domains.domain import Domain
from fnm_jax.inputs.intervals import may_be_sharp
from fnm_jax.problems.features.outliers import SearchedData
from fnm_jax.problems.features.search import SmallFeature, find_data_features
from fnm_jax.runtime.arrays import is_traced
from fnm_jax.runtime.compiled import get_working_dtype
from fnm_jax.runtime.jaxpr import eval_context, eval_jaxpr, get_open_jaxpr

# The traced values are replaced by the coordinates at these fractions of the bounding box, so that a feature
# at a traced position lies in the domain.
SUBSTITUTE_FRACTIONS = 0.29, 0.67
# Each fraction varies by up to this much, so that two traced values never cancel.
MAX_FRACTION_JITTER = 0.02
# A feature's width does not depend on the traced values if the substitutes change it by less than this ratio.
MAX_WIDTH_RATIO = 1.4


def reject_hidden_features(
    name: str, function: Callable[[Any], Any], domain: Domain, *, is_boundary: bool
) -> None:
    """Raise a ValueError if `function` has a feature between the points, whatever its traced values are."""
    point = np.zeros(domain.dimension, get_working_dtype())
    program = jax.make_jaxpr(lambda x: jnp.asarray(function(x)))(point)
    is_numeric = all(isinstance(value.dtype, np.dtype) for value in program.consts if is_traced(value))
    if not (is_numeric and may_be_sharp(program)):
        return
    widths = []
    for fraction in SUBSTITUTE_FRACTIONS:
        substitute = _substitute_tracers(program, domain, fraction)
        with eval_context():
            features = find_data_features(name, substitute, domain, is_boundary=is_boundary)
        hidden_widths = [feature.widths.max() for feature in features if feature.is_hidden]
        if not hidden_widths:
            return
        widths.append(min(hidden_widths))
    if max(widths) < MAX_WIDTH_RATIO * min(widths):
        raise ValueError(
            f"`{name}` depends on traced values and has a feature of width {min(widths):.2g}, which falls "
            "between the points of a traced solve. State it as a region of a Piecewise or as a PointLoad, "
            "whose values may be traced, or use `solve_batch`."
        )


def find_fixed_features(name: str, data: SearchedData) -> list[SmallFeature]:
    """Find the small features of traceable `data`, in which no traced value shapes a feature."""
    substitute = _substitute_tracers(data.program, data.domain, SUBSTITUTE_FRACTIONS[0])
    with eval_context():
        return find_data_features(
            name, substitute, data.domain, is_boundary=data.is_boundary, charts=data.chart_indices
        )


def _substitute_tracers(program: Any, domain: Domain, fraction: float) -> Callable[[Any], Any]:
    rng = np.random.default_rng(0)

    def draw_substitute(tracer: Any) -> np.ndarray:
        lower, upper = (np.resize(corner, tracer.shape) for corner in (domain.lower, domain.upper))
        fractions = fraction + MAX_FRACTION_JITTER * rng.random(tracer.shape)
        values = lower + fractions * (upper - lower)
        return np.asarray(values if tracer.dtype.kind in "fc" else np.ones(tracer.shape), tracer.dtype)

    constants = [draw_substitute(value) if is_traced(value) else value for value in program.consts]
    return lambda x: eval_jaxpr(get_open_jaxpr(program), constants, x)[0]
