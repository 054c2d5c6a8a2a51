"""Define the problems of the race, each as a problem of the library with its exact solution."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import cases, practical
from benchmarks.manufactured import generate_case
from benchmarks.manufactured_shapes import generate_shape_case
from benchmarks.measurement import sample_points
from benchmarks.published import Function
from benchmarks.race.records import CORNERS_AND_JUMPS, FOURTH_ORDER, OTHER, SMOOTH_2D, SMOOTH_3D

GENERATORS = {"trust": generate_case, "shapes": generate_shape_case}
FIXED_PROBLEM_NAMES = [
    *cases.TOLERANCE_CASES,
    *(name for name, case in practical.PRACTICAL_CASES.items() if case.exact),
]
# These sets hold problem names, and words of the labels of generated problems.
WITH_CORNERS_OR_JUMPS = {"U8-Piecewise", "U8-where", "U9", "U11"}
WITH_CORNERS_OR_JUMPS |= {"polygon", "notch", "box", "step", "layers", "inclusion"}
NOT_SMOOTH = {"U2", "limited"}
DETERMINED_UP_TO_A_CONSTANT = {"U5"}
ERROR_SAMPLE_COUNT = 2**13  # The error is measured on those of these points that lie in the domain.


class RaceCase:
    """This class holds a problem, and the points on which the error of every contestant is measured."""

    def __init__(self, problem: Any, exact: Function, rtol: float, name: str = "", label: str = "") -> None:
        self.problem = problem
        self.exact = exact
        self.rtol = rtol
        self.name = name
        self.dimension = problem.domain.dimension
        self.order = 2 * problem.half_order
        self.label = label or f"d={self.dimension} order {self.order}"
        self.points = sample_points(problem.domain, ERROR_SAMPLE_COUNT)
        self.exact_values = np.asarray(jax.jit(jax.vmap(exact))(self.points), float)

    @property
    def kind(self) -> str:
        """Return the problem category, which selects the target against scikit-fem."""
        words = {self.name, *self.label.split()}
        if words & WITH_CORNERS_OR_JUMPS:
            return CORNERS_AND_JUMPS
        if words & NOT_SMOOTH:
            return OTHER
        return FOURTH_ORDER if self.order == 4 else {2: SMOOTH_2D, 3: SMOOTH_3D}.get(self.dimension, OTHER)

    def compute_error(self, values: Any) -> float:
        """Return ‖u − exact‖ / ‖exact − mean(exact)‖ in L² from the `values` of u at `points`.

        The result is infinite if a value is not finite.
        """
        differences = np.asarray(values, float) - self.exact_values
        if self.name in DETERMINED_UP_TO_A_CONSTANT:
            differences = differences - differences.mean()
        error = float(np.sqrt(np.mean(differences**2)) / self.exact_values.std())
        return error if np.isfinite(error) else np.inf


def list_generated_names(count: int) -> list[str]:
    """Return the names of the first `count` generated problems, alternating between the generators."""
    return [f"{generator}-{index}" for index in range(count) for generator in GENERATORS][:count]


def is_known_name(name: str) -> bool:
    """Return whether `name` is a fixed problem, or a generator name with an index as in "trust-3"."""
    generator, _, index = name.partition("-")
    return name in FIXED_PROBLEM_NAMES or (generator in GENERATORS and index.isdecimal())


def build_case(name: str, seed: int) -> RaceCase:
    """Build the case `name`. `seed` affects only generated problems."""
    if name in cases.TOLERANCE_CASES:
        return RaceCase(*cases.TOLERANCE_CASES[name].build_problem(), cases.TOLERANCE_CASES[name].rtol, name)
    if name in practical.PRACTICAL_CASES:
        case = practical.PRACTICAL_CASES[name]
        return RaceCase(case.build_problem(), case.exact, case.rtol, name)
    generator, _, index = name.partition("-")
    problem, exact, rtol, label = GENERATORS[generator](seed, int(index))
    return RaceCase(problem, exact, rtol, name, label)


def as_function(data: Any) -> Callable[[jax.Array], jax.Array]:
    """Return `data`, a constant or a function of a point, as a function with floating-point values."""
    return lambda x: jnp.asarray(data(x) if callable(data) else data, float)
