"""The boundary conditions that only systems have, and the sampling of vector-valued data."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fnm_jax.inputs import arguments, data
from fnm_jax.inputs.data import Data
from fnm_jax.problems.conditions import Condition, Trace, Where
from fnm_jax.runtime.arrays import is_traced, xp


class _SystemCondition(Condition):
    def traces(self, points: np.ndarray, normals: np.ndarray, half_order: int) -> dict[int, Trace]:
        raise TypeError(f"{type(self).__name__} in `boundary` needs {self.required_problem}.")


class BoundaryEquation(_SystemCondition):
    """The condition residual(x, normal, u, du) = 0 of an `Equation`. It may be nonlinear.

    Args:
        residual: a function written with jax.numpy. It gives a number, or a vector with one entry for each
            condition. `normal` points outward, and u and du have the shapes that the `Equation` gets.
        where: the part of the boundary. Conditions on one part are all imposed.
    """

    _data_fields = ("residual",)

    def __init__(self, residual: Callable[..., Any], *, where: Where = None) -> None:
        super().__init__(where)
        self.residual = arguments.validate_function("residual", residual)

    @property
    def required_problem(self) -> str:
        return "an Equation"


class Traction(_SystemCondition):
    """The condition σn = value − pressure · n of `Elasticity`, on the components that are not prescribed.

    Args:
        value: the force per unit area, as a vector of shape (d,) or a function of x.
        pressure: a number or a function of x, in place of `value`.
        where: the part of the boundary.
    """

    _data_fields = ("value", "pressure")

    def __init__(self, value: Data = None, *, pressure: Data = None, where: Where = None) -> None:
        super().__init__(where)
        if value is not None and pressure is not None:
            raise ValueError("Give `value` or `pressure`, not both.")
        self.value = data.validate_data("value", 0 if value is None else value) if pressure is None else None
        self.pressure = None if pressure is None else data.validate_data("pressure", pressure)

    @property
    def required_problem(self) -> str:
        return "an Elasticity"

    def sample_tractions(self, points: np.ndarray, normals: np.ndarray) -> np.ndarray:
        """Return σn at `points` with these `normals`. All three have shape (points, d)."""
        if self.pressure is None:
            return sample_vector("value", self.value, points, points.shape[1])
        return -data.sample("pressure", self.pressure, points)[:, None] * normals


def sample_vector(
    name: str, field: Data, points: np.ndarray, size: int, *, repeats_numbers: bool = False
) -> np.ndarray:
    """Sample `field` at `points` of shape (points, d), as an array of shape (points, `size`).

    The number 0 means the zero vector. With `repeats_numbers`, any constant number applies to all entries.
    """
    if isinstance(field, data.CompositeData) and len(points):
        sample_part = lambda part, subset: sample_vector(
            name, part, subset, size, repeats_numbers=repeats_numbers
        )
        return field.sample_components(name, sample_part, points)
    if not callable(field) and not np.ndim(field) and (repeats_numbers or not (is_traced(field) or field)):
        field = xp.broadcast_to(field, (size,))
    return data.sample(name, field, points, (size,))
