"""Dictionaries defined by the user's pure functions."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnm_jax import jets
from fnm_jax.dictionaries.dictionary import AbstractDictionary
from fnm_jax.dictionaries.elements import CustomElements, Elements
from fnm_jax.dictionaries.manifolds import ParameterBox
from fnm_jax.dictionaries.ridges import FreeRidgeDictionary
from fnm_jax.domains.box import Box
from fnm_jax.domains.domain import Domain
from fnm_jax.inputs import arguments
from fnm_jax.inputs.programs import trace_scalar_function
from fnm_jax.runtime.arrays import Array
from fnm_jax.runtime.compiled import get_machine_epsilon, jit_with_full_precision

# The smoothness check samples this many elements, each along one segment of this many steps.
CHECKED_ELEMENT_COUNT = 32
SEGMENT_STEP_COUNT = 32
# The number of times that the step with the largest increment is subdivided.
SUBDIVISION_COUNT = 3
# A jump is detected if the largest increment keeps this fraction of its size under subdivision.
MIN_JUMP_RATIO = 0.75


class Ridge(FreeRidgeDictionary):
    """activation(ω·x + b), for any function of one number written with jax.numpy."""

    analytic = False

    def __init__(self, activation: Callable[[Array], Any], bounds: float | None = None) -> None:
        super().__init__(bounds)
        self.complete = False
        self.activation = trace_scalar_function(
            "activation", arguments.validate_function("activation", activation), "one number", ()
        )

    def __repr__(self) -> str:
        return f"Ridge(activation, bounds={self.bounds})"

    def build_elements(self, domain: Domain, derivatives: int, *, bounded: bool) -> Elements:
        return _validate_smoothness(
            super().build_elements(domain, derivatives, bounded=bounded), domain, derivatives
        )


class Dictionary(AbstractDictionary):
    """element(theta, x), for theta in the box `parameters`: a `Box`, or a pair (lower, upper)."""

    complete = False

    def __init__(self, element: Callable[[Array, Array], Any], parameters: Any) -> None:
        self.element = arguments.validate_function("element", element)
        if isinstance(parameters, tuple | list) and len(parameters) == 2:
            try:
                parameters = Box(*parameters)
            except (TypeError, ValueError) as error:
                raise type(error)(f"`parameters` is not a valid box: {error}") from error
        self.parameters: Box = arguments.validate_instance(
            "parameters", parameters, Box, "a Box or a pair (lower, upper)"
        )

    def __repr__(self) -> str:
        return f"Dictionary(element, {self.parameters})"

    def build_elements(self, domain: Domain, derivatives: int, *, bounded: bool) -> Elements:
        box = self.parameters
        element = trace_scalar_function(
            "element", self.element, "(theta, x)", (box.dimension,), (domain.dimension,)
        )
        return _validate_smoothness(
            CustomElements(ParameterBox(box.lower, box.upper), element), domain, derivatives
        )


def _validate_smoothness(elements: Elements, domain: Domain, derivatives: int) -> Elements:
    """Return `elements`, or raise ValueError if a derivative of order < `derivatives` is discontinuous.

    Automatic differentiation would miss the resulting delta function.
    """
    rng = np.random.default_rng(0)
    (chart, *_) = domain.interior_charts()
    starts, ends = (
        chart.map_uniform(rng.random((CHECKED_ELEMENT_COUNT, chart.uniform_dimension))).points
        for _ in range(2)
    )
    parameters = elements.manifold.sample_parameters(rng, (starts + ends) / 2, CHECKED_ELEMENT_COUNT)
    for order in range(derivatives + 1):
        is_finite, has_jump = _detect_discontinuities(elements, parameters, starts, ends, order)
        if not is_finite:
            raise ValueError(
                f"`dictionary` has elements whose derivative {order} is not finite on the domain."
            )
        if has_jump and order < derivatives:
            raise ValueError(
                f"`dictionary` is not smooth enough for order {2 * derivatives}: "
                f"{f'derivative {order}' if order else 'the value'} of its elements is discontinuous."
            )
    return elements


@jit_with_full_precision
def _detect_discontinuities(
    elements: Elements, parameters: Array, starts: Array, ends: Array, order: int
) -> tuple[Array, Array]:
    """Return whether the partials of one order are finite along the segments, and whether they are
    discontinuous.
    """

    def check_segment(theta: Array, start: Array, end: Array) -> tuple[Array, Array]:
        partials = functools.partial(jets.compute_partials, functools.partial(elements.element, theta), order)

        def subdivide(ends: jax.Array, _: None) -> tuple[jax.Array, tuple[Array, Array]]:
            points = jnp.linspace(ends[0], ends[1], SEGMENT_STEP_COUNT + 1)
            values = jax.vmap(partials)(points)
            increments = jnp.abs(jnp.diff(values, axis=0)).max(axis=1)
            steepest = jax.lax.dynamic_slice_in_dim(points, increments.argmax(), 2)
            return steepest, (increments.max(), jnp.abs(values).max())

        increments, magnitudes = jax.lax.scan(
            subdivide, jnp.stack([start, end]), length=SUBDIVISION_COUNT + 1
        )[1]
        return increments[-1] * (increments[-1] > MIN_JUMP_RATIO * increments[-2]), magnitudes[0]

    increments, magnitudes = jax.vmap(check_segment)(parameters, starts, ends)
    # The derivative of a saturated element is rounding noise.
    noise = (
        jnp.sqrt(get_machine_epsilon()) * magnitudes
        + 100 * get_machine_epsilon() * magnitudes.max()
        + jnp.sqrt(jnp.finfo(increments.dtype).tiny)
    )
    return jnp.isfinite(magnitudes).all(), jnp.any(increments > noise)
