"""A family of problems: the user's function from one row of parameters to a problem."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from fnm_jax.inputs import arguments
from fnm_jax.problems.features.problem_search import find_small_features
from fnm_jax.problems.problem import Problem
from fnm_jax.problems.systems.complex_elliptic import convert_complex_problem
from fnm_jax.runtime.arrays import xp
from fnm_jax.solvers.traced.partitioning import PartitionedProblem


@dataclasses.dataclass(frozen=True)
class ProblemFamily:
    """The problems `make_problem(p)`.

    Attributes:
        max_searched_members: the data of at most so many members is searched for small features.
    """

    make_problem: Callable[[Any], Problem]
    max_searched_members: int = 8

    def count_hidden_features(self, parameters: Any) -> int:
        """Return the most features between the points that a member with an extreme parameter has."""
        columns = flatten_members(parameters)
        extremes = np.column_stack([columns.argmin(axis=0), columns.argmax(axis=0)]).ravel().tolist()
        counts = [0]
        for member in [*dict.fromkeys([*extremes, 0])][: self.max_searched_members]:
            with contextlib.suppress(ValueError):  # invalid data is flagged when its member is solved
                features = find_small_features(self.build_problem(select_members(parameters, member)))
                counts.append(sum(feature.is_hidden for feature in features))
        return max(counts)

    def build_problem(self, parameters: Any) -> Problem:
        """Return the problem of one member."""
        problem = self.make_problem(parameters)
        arguments.validate_instance("make_problem(p)", problem, Problem, "a problem, such as an Elliptic")
        return convert_complex_problem(problem)

    def partition(self, parameters: Any) -> PartitionedProblem:
        """Return the problem of one member whose `parameters` are traced."""
        return PartitionedProblem(self.build_problem(parameters))

    def inspect[Result](self, example: Any, function: Callable[[Problem], Result]) -> Result:
        """Return what `function` finds out about the problem of a traced member, shaped like `example`."""
        results = list[Result]()
        jax.eval_shape(lambda parameters: results.append(function(self.build_problem(parameters))), example)
        return results[0]


def validate_parameters(name: str, parameters: Any) -> Any:
    """Return `parameters` as a pytree of arrays with one row for each member. A list is one array."""
    arrays = convert_to_arrays(name, parameters)
    shapes = [leaf.shape for leaf in jax.tree.leaves(arrays)]
    if len({shape[:1] for shape in shapes}) != 1 or shapes[0][:1] in ((), (0,)):
        raise ValueError(f"`{name}` must have one row for each of one or more members; got shapes {shapes}.")
    return arrays


def convert_to_arrays(name: str, parameters: Any) -> Any:
    """Return `parameters` as a pytree of arrays. A list is one array; a tuple or dict holds several."""
    is_list = lambda leaf: isinstance(leaf, list)

    def convert_leaf(leaf: Any) -> Any:
        is_list_of_dicts = is_list(leaf) and leaf and isinstance(leaf[0], dict)
        return jax.tree.map(lambda *values: xp.asarray(values), *leaf) if is_list_of_dicts else xp.array(leaf)

    try:
        return jax.tree.map(convert_leaf, parameters, is_leaf=is_list)
    except ValueError as error:
        raise ValueError(f"`{name}` must be arrays, with rows of one length: {error}") from error


def select_members(parameters: Any, members: Any) -> Any:
    """Return the rows of `parameters` at an index, or at an array of indices."""
    return jax.tree.map(lambda leaf: leaf[members], parameters)


def count_members(parameters: Any) -> int:
    return len(jax.tree.leaves(parameters)[0])


def flatten_members(parameters: Any) -> np.ndarray:
    """Return the real numbers among `parameters` as one array of shape (members, numbers)."""
    leaves = [
        leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(parameters) if leaf.dtype.kind in "biuf"
    ]
    return np.hstack([np.zeros((count_members(parameters), 0)), *leaves])


def standardize_members(parameters: Any) -> np.ndarray:
    """Return `flatten_members(parameters)` with centered columns, of variance 1 unless constant."""
    columns = np.nan_to_num(flatten_members(parameters))
    deviations = columns.std(axis=0)
    return (columns - columns.mean(axis=0)) / np.where(deviations, deviations, 1)
