"""Boundary conditions, and the selection of the boundary parts that they apply to."""

import abc
import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from fnm_jax import jets
from fnm_jax.domains.domain import Domain
from fnm_jax.inputs import arguments, data
from fnm_jax.inputs.data import Data
from fnm_jax.inputs.density import Density
from fnm_jax.problems.pytrees import PytreeNode
from fnm_jax.quadrature.rule import Nodes
from fnm_jax.runtime.arrays import is_traced

Where = str | Sequence[str] | Callable[[Any], Any] | None


class Trace(NamedTuple):
    """The energy of a condition on one normal derivative w: ½ k (w − target)² − load · w.

    The first field is k. None marks an essential condition, whose penalty the solver chooses.
    """

    quadratic_weight: np.ndarray | float | None = 0.0
    target: np.ndarray | float = 0.0
    load: np.ndarray | float = 0.0


class BoundaryPart(PytreeNode):
    """A subset of the boundary, selected by `where`: a part's name, a list of names, or a predicate."""

    _excluded_charts: tuple[int, ...] = ()  # the periodic faces, on which no condition applies

    def __init__(self, where: Where) -> None:
        names = [where] if isinstance(where, str) else where
        is_named = isinstance(names, list | tuple | set) and all(isinstance(name, str) for name in names)
        if not (is_named or where is None or callable(where)):
            raise TypeError(f"`where` must be a part's name, a list of names or a predicate, not {where!r}.")
        self.where: Any = tuple(names) if isinstance(names, list | set) else names

    @property
    def required_problem(self) -> str | None:
        """The problem classes that it needs, for error messages. None if it suits a scalar problem."""
        return None

    @property
    def part_names(self) -> tuple[str, ...]:
        """The names in `where`. There are none if it is None or a predicate."""
        return self.where if isinstance(self.where, tuple) else ()

    def _is_data_field(self, name: str) -> bool:
        if name == "where":
            return not isinstance(self.where, tuple)  # a predicate is data, and part names are static
        return super()._is_data_field(name)

    def exclude_charts(self, charts: Sequence[int]) -> Self:
        """Return a copy that never selects a point of `charts`."""
        restricted = copy.copy(self)
        restricted._excluded_charts = tuple(charts)
        return restricted

    def select_nodes(self, domain: Domain, nodes: Nodes) -> np.ndarray:
        """Return the Boolean mask, of shape (points,), of the boundary `nodes` in this part."""
        if not len(nodes.points):
            return np.zeros(0, bool)
        # Only a name selects a slit.
        excluded_charts = self._excluded_charts + (() if self.part_names else domain.slit_charts)
        return self._evaluate_where(domain, nodes) & ~np.isin(nodes.charts, excluded_charts)

    def _evaluate_where(self, domain: Domain, nodes: Nodes) -> np.ndarray:
        if self.where is None:
            return np.ones(len(nodes.points), bool)
        if callable(self.where):
            mask = data.sample("where", self.where, nodes.points)
            if not (is_traced(mask) or np.isin(mask, (0, 1)).all()):
                raise TypeError("`where` must give True or False at each point.")
            return mask.astype(bool)
        return np.isin(nodes.charts, self.get_named_charts(domain))

    def get_named_charts(self, domain: Domain) -> list[int]:
        """Return the indices of the boundary charts that `where` names."""
        if self.where is None or callable(self.where):
            return []
        parts = domain.parts()
        for name in self.where:
            if name not in parts:
                names = ", ".join(map(repr, parts)) or "none; give the domain a `name`, or use a predicate"
                raise ValueError(f"`where` names the unknown part {name!r}. The known parts are: {names}.")
        return [chart for name in self.where for chart in parts[name]]


class Condition(BoundaryPart, abc.ABC):
    """A linear boundary condition."""

    @abc.abstractmethod
    def traces(self, points: np.ndarray, normals: np.ndarray, half_order: int) -> dict[int, Trace]:
        """Sample the condition.

        Args:
            points, normals: boundary points and their outward unit normals, of shape (points, d).
            half_order: m, for a problem of order 2m.

        Returns:
            A `Trace` for each normal derivative that the condition constrains or loads, keyed by its order.
        """


class _EssentialCondition(Condition):
    def __init__(self, value: Data, where: Where, penalty: float | None) -> None:
        super().__init__(where)
        self.value = data.validate_complex_data("value", value)
        self.quadratic_weight = (
            None if penalty is None else 1 / arguments.validate_positive("penalty", penalty)
        )


class Dirichlet(_EssentialCondition):
    """The condition u = value. With `penalty=δ` the energy gains ∮(u − value)² / 2δ instead.

    For a vector u, `component` is the index or the list of indices that it prescribes, by default all.
    `value` then has one entry for each of them, or is one number for all.
    """

    _data_fields = ("value",)

    def __init__(
        self,
        value: Data = 0,
        *,
        component: int | Sequence[int] | None = None,
        where: Where = None,
        penalty: float | None = None,
    ) -> None:
        super().__init__(value, where, penalty)
        self.component = None if component is None else _validate_components(component)

    @property
    def required_problem(self) -> str | None:
        return None if self.component is None else "an Equation or an Elasticity, since it has a `component`"

    def traces(self, points: np.ndarray, normals: np.ndarray, half_order: int) -> dict[int, Trace]:
        return {0: Trace(self.quadratic_weight, data.sample("value", self.value, points))}


class Clamped(_EssentialCondition):
    """The condition that u and its normal derivatives below order m equal those of `value`.

    `slope` prescribes ∂ₙu instead. With `penalty=δ`, each is imposed by a penalty, as in `Dirichlet`.
    """

    _data_fields = ("value", "slope")

    def __init__(
        self, value: Data = 0, slope: Data = None, *, where: Where = None, penalty: float | None = None
    ) -> None:
        super().__init__(value, where, penalty)
        self.slope = None if slope is None else data.validate_data("slope", slope)

    def traces(self, points: np.ndarray, normals: np.ndarray, half_order: int) -> dict[int, Trace]:
        if self.slope is not None and half_order < 2:
            raise ValueError("`slope` needs a problem of order 4 or more. At order 2, use Neumann.")
        jet_order = 0 if self.slope is not None and half_order == 2 else half_order - 1
        jet = data.sample_jets("value", self.value, points, jet_order)
        targets = {}
        for order in range(jet_order + 1):
            partials = jet[jets.get_order_slice(points.shape[1], order)]
            targets[order] = (compute_normal_weights(normals, order) * partials).sum(axis=0)
        if self.slope is not None:
            targets[1] = data.sample("slope", self.slope, points)
        return {order: Trace(self.quadratic_weight, target) for order, target in targets.items()}


class Neumann(Condition):
    """The load ∮flux · ∂ₙᵏv, with k = `derivative`. At order 2, n·a∇u = flux. `field=q` sets flux = q·n."""

    _data_fields = ("flux", "field")

    def __init__(
        self, flux: Data = None, *, field: Data = None, derivative: int = 0, where: Where = None
    ) -> None:
        super().__init__(where)
        if flux is not None and field is not None:
            raise ValueError("Give `flux` or `field`, not both.")
        self.flux = data.validate_complex_data("flux", 0 if flux is None else flux)
        self.field = None if field is None else data.validate_complex_data("field", field)
        self.derivative = arguments.validate_integer("derivative", derivative, minimum=0)

    def traces(self, points: np.ndarray, normals: np.ndarray, half_order: int) -> dict[int, Trace]:
        if self.derivative >= half_order:
            raise ValueError(
                f"`derivative` must be below {half_order} at order {2 * half_order}, not {self.derivative}."
            )
        if self.field is None:
            return {self.derivative: Trace(load=data.sample("flux", self.flux, points))}
        field = data.sample("field", self.field, points, points.shape[1:])
        return {self.derivative: Trace(load=(field * normals).sum(axis=1))}


class Robin(Condition):
    """The term ∮coefficient · uv and the load ∮flux · v. At order 2, n·a∇u + coefficient · u = flux."""

    _data_fields = ("coefficient", "flux")

    def __init__(self, coefficient: Data, flux: Data = 0, *, where: Where = None) -> None:
        super().__init__(where)
        self.coefficient = data.validate_complex_data("coefficient", coefficient)
        self.flux = data.validate_complex_data("flux", flux)

    def traces(self, points: np.ndarray, normals: np.ndarray, half_order: int) -> dict[int, Trace]:
        coefficient = data.sample("coefficient", self.coefficient, points)
        coefficient = data.require_or_nan(
            "coefficient", coefficient, coefficient >= 0, "zero or positive", points
        )
        return {0: Trace(coefficient, load=data.sample("flux", self.flux, points))}


class BoundaryEnergy(BoundaryPart):
    """The energy ∮density(x, u), which is added to any Neumann or Robin condition on the same part.

    At order 2, n·a∇u + ∂density/∂u = 0. `density` must be smooth, convex in u, and written with jax.numpy.
    """

    _data_fields = ("density",)

    def __init__(self, density: Callable[..., Any], *, where: Where = None) -> None:
        super().__init__(where)
        self.density = arguments.validate_function("density", density)

    def trace_density(self, dimension: int) -> Density:
        """Trace `density` for points of `dimension` coordinates."""
        return Density.trace(self.density, "(x, u)", (dimension,), ())


class Periodic(PytreeNode):
    """The condition that identifies the two faces of a box that are normal to `axis`."""

    def __init__(self, axis: int) -> None:
        self.axis = arguments.validate_integer("axis", axis, minimum=0)


def _validate_components(component: Any) -> tuple[int, ...]:
    entries = component if isinstance(component, list | tuple | range) else [component]
    indices = tuple(arguments.validate_integer("component", entry, minimum=0) for entry in entries)
    if not indices or len(set(indices)) < len(indices):
        raise ValueError(f"`component` must be an index or a list of distinct indices, not {component!r}.")
    return indices


def compute_normal_weights(normals: np.ndarray, order: int) -> np.ndarray:
    """Compute the weights of the partial derivatives in ∂ₙᵏ for k = `order`, of shape (partials, points)."""
    return (jets.compute_monomials(normals, order) * jets.get_multiplicities(normals.shape[1], order)).T
