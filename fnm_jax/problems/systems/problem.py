"""The base class of the problems that are stated by pointwise equations, and not by an energy."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from fnm_jax.domains.domain import Domain
from fnm_jax.domains.samples import Samples
from fnm_jax.inputs.data import Data, sample_entries
from fnm_jax.problems.boundary import build_fine_nodes, require_nonempty_part
from fnm_jax.problems.conditions import BoundaryPart, Dirichlet
from fnm_jax.problems.partition import Partition
from fnm_jax.problems.problem import Problem, SampledInterior
from fnm_jax.problems.smoothness import has_branches
from fnm_jax.problems.systems.conditions import sample_vector
from fnm_jax.quadrature.rule import Nodes
from fnm_jax.runtime.arrays import xp

# Maps points of shape (points, d) and an order to jets of shape (components, jet, points).
type StateFunction = Callable[[np.ndarray, int], Any]


class LinearRows(NamedTuple):
    """The equations Σ weights · (the jets of each component) = target, several at each point.

    Attributes:
        weights: shape (rows, components, jet, points).
        target: shape (rows, points).
        scale_weights: weights whose magnitudes set the row scales, if `weights` would overstate those.
    """

    weights: Any
    target: Any
    scale_weights: Any = None

    def get_scale_weights(self) -> Any:
        return self.weights if self.scale_weights is None else self.scale_weights

    def replace_where(self, mask: np.ndarray, other: "LinearRows") -> "LinearRows":
        """Return these rows, with those of `other` where `mask` of shape (rows or 1, points) is True."""
        select_weights = lambda old, new: xp.where(mask[:, None, None], new, old)
        return LinearRows(
            select_weights(self.weights, other.weights),
            xp.where(mask, other.target, self.target),
            select_weights(self.get_scale_weights(), other.get_scale_weights()),
        )


def build_value_rows(target: Any, dimension: int) -> LinearRows:
    """Return the rows u = `target`, of shape (components, points), on jets up to order 1."""
    count, point_count = target.shape
    weights = np.zeros((count, count, dimension + 1, point_count))
    weights[:, :, 0] = np.eye(count)[:, :, None]
    return LinearRows(weights, target)


class SystemProblem(Problem):
    """A problem of order 2 for `component_count` real functions. Only collocation solves it.

    Attributes:
        condition_types: the classes that `boundary` may contain, besides `Periodic`.
        is_self_adjoint: whether the rows are forces, whose work on the null space must vanish.
    """

    supports_slits = False
    condition_types: ClassVar[tuple[type[BoundaryPart], ...]]
    is_self_adjoint: ClassVar[bool] = False

    def __init__(self, domain: Domain, component_count: int, boundary: Any) -> None:
        if isinstance(domain, Samples):
            raise TypeError(f"`domain` of {type(self).__name__} must have a boundary, which Samples lack.")
        self.component_count = component_count
        super().__init__(domain, 1, boundary)

    @property
    def is_linear(self) -> bool:
        return True

    @property
    def min_interior_order(self) -> int:
        """The lowest derivative in the interior rows. Traced zero weights would cost compile time."""
        return 0

    @abc.abstractmethod
    def build_partition(self, subdomains: Sequence[Domain]) -> Partition | None:
        """Return the labels of the solution's points, or None for a scalar on one subdomain."""

    @abc.abstractmethod
    def list_interior_data(self) -> list[tuple[str, Data]]:
        """Return the data of the interior equations as functions of x or constants, with argument names."""

    def list_leading_data(self) -> list[tuple[str, Data]]:
        """Return the part of `list_interior_data` that is differentiated, and so must be piecewise smooth."""
        return []

    @abc.abstractmethod
    def sample_interior_rows(self, points: np.ndarray, get_state: StateFunction) -> LinearRows:
        """Return one row for each component at `points` of shape (points, d), on jets up to order 2.

        A nonlinear problem is linearized at the function whose jets `get_state` returns.
        """

    @abc.abstractmethod
    def sample_boundary_rows(
        self, nodes: Nodes, inner_points: np.ndarray, is_boundary: np.ndarray, get_state: StateFunction
    ) -> LinearRows:
        """Return the conditions on jets up to order 1. They are unspecified where `is_boundary` is False.

        Coefficients and states are sampled at `inner_points`, which lie within the subdomain of each node.
        """

    @abc.abstractmethod
    def sample_flux_rows(self, points: np.ndarray, normals: np.ndarray) -> LinearRows:
        """Return the outward flux of each component. The fluxes on both sides of an interface sum to 0."""

    def select_essential(self, nodes: Nodes) -> np.ndarray:
        """Return where a `Dirichlet` prescribes each component, as a mask of shape (components, points)."""
        is_essential = np.zeros((self.component_count, len(nodes.points)), bool)
        for condition in self.boundary:
            if isinstance(condition, Dirichlet) and condition.quadratic_weight is None:
                is_essential[self._list_components(condition)] |= condition.select_nodes(self.domain, nodes)
        return is_essential

    def sample_essential_values(self, nodes: Nodes, is_boundary: np.ndarray) -> Any:
        """Return the values of the `Dirichlet` conditions, or 0, with shape (components, points)."""
        total: Any = np.zeros((self.component_count, len(nodes.points)))
        for condition in self.boundary:
            if isinstance(condition, Dirichlet):
                mask = condition.select_nodes(self.domain, nodes) & is_boundary
                components = self._list_components(condition)
                values = sample_vector(
                    "value", condition.value, nodes.points[mask], len(components), repeats_numbers=True
                )
                embedding = np.eye(self.component_count)[:, components]
                total = total * ~(embedding.any(axis=1)[:, None] & mask)
                total = total + xp.scatter_values(mask, embedding @ values.T, np.zeros(total.shape))
        return total

    def sample_boundary_values(self, nodes: Nodes) -> np.ndarray:
        """Return each condition's mask and data, which is 0 outside its part: shape (points, entries)."""
        columns = []
        for part, name, field in self.list_boundary_data():
            mask = part.select_nodes(self.domain, nodes)
            columns.append(1.0 * mask)
            if callable(field):
                # Random weights reduce the entries to one, so that the shape does not depend on the mask.
                values = sample_entries(name, field, nodes.points[mask])
                weights = np.random.default_rng(0).uniform(1, 2, values.shape[1])
                columns.append(xp.scatter_values(mask, values @ weights, np.zeros(len(mask))))
        return np.column_stack(columns)

    def has_branches(self) -> bool:
        return any(has_branches(field, self.domain.dimension) for _, field in self.list_interior_data())

    def measure_roughness(self) -> float:
        return 0.0  # the analysis of the strong form examines `list_leading_data`

    def validate_boundary(self) -> None:
        nodes = build_fine_nodes(self._parts_by_label, self.domain)
        earlier_parts = list[tuple[str, set[str], np.ndarray]]()
        for label, part in self._parts_by_label.items():
            mask, quantities = (
                require_nonempty_part(label, part, self.domain, nodes),
                self._list_quantities(part),
            )
            for earlier_label, earlier_quantities, earlier_mask in earlier_parts:
                if quantities & earlier_quantities and (mask & earlier_mask).any():
                    raise ValueError(
                        f"`boundary` has two conditions on {min(quantities & earlier_quantities)} of one "
                        f"part: {earlier_label} and {label}. Separate them by `where`."
                    )
            earlier_parts.append((label, quantities, mask))

    def _list_quantities(self, part: BoundaryPart) -> set[str]:
        """Return the names of what `part` prescribes. No other condition may prescribe those there."""
        components = self._list_components(part) if isinstance(part, Dirichlet) else []
        return {f"component {component}" for component in components}

    def _list_components(self, condition: Dirichlet) -> list[int]:
        return list(condition.component or range(self.component_count))

    def _validate_part(self, label: str, part: BoundaryPart) -> None:
        problem_name = type(self).__name__
        if not isinstance(part, self.condition_types):
            names = ", ".join(condition_type.__name__ for condition_type in self.condition_types)
            raise TypeError(f"`{label}` does not apply to {problem_name}, which takes {names} and Periodic.")
        if isinstance(part, Dirichlet):
            if part.quadratic_weight is not None:
                raise ValueError(f"`penalty` of {label} needs an energy, so {problem_name} does not take it.")
            components = self._list_components(part)
            if max(components) >= self.component_count:
                raise ValueError(
                    f"`component` of {label} must be below {self.component_count}, not {max(components)}."
                )

    def _sample_interior(self, nodes: Nodes) -> SampledInterior:
        raise TypeError(f"{type(self).__name__} has no weak form or energy; it is solved by collocation.")
