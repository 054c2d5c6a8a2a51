"""Problems that are given by a pointwise residual."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fnm_jax.domains.domain import Domain
from fnm_jax.inputs import arguments
from fnm_jax.inputs.data import Data
from fnm_jax.problems.conditions import BoundaryPart, Dirichlet
from fnm_jax.problems.partition import Partition
from fnm_jax.problems.systems.conditions import BoundaryEquation
from fnm_jax.problems.systems.partition import ComponentPartition
from fnm_jax.problems.systems.problem import LinearRows, StateFunction, SystemProblem, build_value_rows
from fnm_jax.problems.systems.residuals import PointwiseResidual, get_residual
from fnm_jax.quadrature.rule import Nodes
from fnm_jax.runtime.arrays import xp

# The memory of the sampled Jacobian grows as the square of the number of components.
MAX_COMPONENTS = 16


class Equation(SystemProblem):
    """The equation residual(x, u, du, d2u) = 0, or a system of them. It may be nonlinear.

    Args:
        domain: the domain of u.
        residual: a function written with jax.numpy, which gives one number for each component.
        components: None for a scalar u. With k, u has shape (k,), du (k, d) and d2u (k, d, d).
        boundary: `Dirichlet`, `BoundaryEquation` and `Periodic` conditions. There is no default condition.
    """

    _data_fields = ("residual",)
    condition_types = (Dirichlet, BoundaryEquation)

    def __init__(
        self,
        domain: Domain,
        residual: Callable[..., Any],
        *,
        components: int | None = None,
        boundary: Any = (),
    ) -> None:
        if components is not None:
            components = arguments.validate_integer("components", components, maximum=MAX_COMPONENTS)
        self.components = components
        self.residual = arguments.validate_function("residual", residual)
        super().__init__(domain, components or 1, boundary)
        shape = self._get_residual().compute_output_shape("`residual`")
        if shape != self.value_shape and not (shape in ((), (1,)) and self.component_count == 1):
            expected = f"shape {self.value_shape}" if components else "a number"
            raise ValueError(
                f"`residual` must give {expected}, since `components` is {components}, not shape {shape}."
            )

    @property
    def is_linear(self) -> bool:
        return self._get_residual().is_affine() and self.has_linear_boundary

    @property
    def has_linear_boundary(self) -> bool:
        conditions = [part for part in self.boundary if isinstance(part, BoundaryEquation)]
        return all(self._get_residual(condition).is_affine() for condition in conditions)

    def build_partition(self, subdomains: Sequence[Domain]) -> Partition | None:
        if self.components is None:
            return Partition(self.domain, subdomains) if len(subdomains) > 1 else None
        return ComponentPartition(self.domain, subdomains, self.components)

    def list_interior_data(self) -> list[tuple[str, Data]]:
        return [("residual", self._get_residual().fix_generic_state())]

    def list_boundary_data(self) -> list[tuple[BoundaryPart, str, Data]]:
        return [
            (part, name, self._get_residual(part).fix_generic_state() if name == "residual" else field)
            for part, name, field in super().list_boundary_data()
        ]

    def sample_interior_rows(self, points: np.ndarray, get_state: StateFunction) -> LinearRows:
        return self._get_residual().linearize(points, get_state(points, 2))

    def compute_interior_residuals(self, points: np.ndarray, state: np.ndarray) -> np.ndarray:
        """Return `residual` where u has the jets `state`, with shape (points, components)."""
        return self._get_residual().compute_values(points, state)

    def sample_boundary_rows(
        self, nodes: Nodes, inner_points: np.ndarray, is_boundary: np.ndarray, get_state: StateFunction
    ) -> LinearRows:
        parts = [build_value_rows(self.sample_essential_values(nodes, is_boundary), self.domain.dimension)]
        masks = [self.select_essential(nodes) & is_boundary]
        conditions = [part for part in self.boundary if isinstance(part, BoundaryEquation)]
        state: Any = get_state(inner_points, 1) if conditions else None
        for condition in conditions:
            mask = condition.select_nodes(self.domain, nodes) & is_boundary
            if mask.any():
                geometry = np.hstack([nodes.points, nodes.normals])[mask]
                arrays = self._get_residual(condition).linearize(geometry, state[..., mask])[:2]
                scatter = lambda array, mask=mask: xp.scatter_values(
                    mask, array, np.zeros((*array.shape[:-1], len(mask)))
                )
                parts.append(LinearRows(*map(scatter, arrays)))
                masks.append(np.tile(mask, (len(arrays[1]), 1)))
        # At each point the rows that apply are moved to the front, and the unused ones are dropped.
        is_used = np.vstack(masks)
        indices = np.argsort(~is_used, axis=0, kind="stable")[: max(1, is_used.sum(axis=0).max())]
        weights = xp.concatenate([part.weights for part in parts]) * is_used[:, None, None]
        target = xp.concatenate([part.target for part in parts]) * is_used
        return LinearRows(
            xp.take_along_axis(weights, indices[:, None, None], 0), xp.take_along_axis(target, indices, 0)
        )

    def sample_flux_rows(self, points: np.ndarray, normals: np.ndarray) -> LinearRows:
        """Return the normal derivatives, which are continuous for a pointwise equation of order 2."""
        weights = np.eye(self.component_count)[:, :, None, None] * np.pad(normals.T, [(1, 0), (0, 0)])
        return LinearRows(weights, np.zeros((self.component_count, len(points))))

    @property
    def value_shape(self) -> tuple[int, ...]:
        return () if self.components is None else (self.components,)

    def _get_residual(self, condition: Any = None) -> PointwiseResidual:
        """Return the residual of the `BoundaryEquation` `condition`, or with None that of the interior."""
        function, order = (self.residual, 2) if condition is None else (condition.residual, 1)
        return get_residual(function, self.domain.dimension, order, self.value_shape)

    def _validate_part(self, label: str, part: BoundaryPart) -> None:
        super()._validate_part(label, part)
        if isinstance(part, BoundaryEquation):
            shape = self._get_residual(part).compute_output_shape(f"`residual` of {label}")
            if len(shape) > 1 or not 1 <= np.prod(shape) <= self.component_count:
                raise ValueError(
                    f"`residual` of {label} must give a number, or a vector of at most "
                    f"{self.component_count} (the number of components), not shape {shape}."
                )
