"""The base class of all problems."""

import abc
import copy
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from fnm_jax.domains.domain import Domain, validate_domain
from fnm_jax.domains.samples import Samples
from fnm_jax.domains.shape import Shape
from fnm_jax.domains.slit_mesh import SlitMesh, add_slits
from fnm_jax.domains.traced import TracedDomain
from fnm_jax.forms.form import Form, compute_energy
from fnm_jax.forms.nonconvex import NonconvexTerms
from fnm_jax.forms.terms import Term
from fnm_jax.inputs import arguments
from fnm_jax.inputs.data import Data, JetProvider, evaluate_jets
from fnm_jax.problems.boundary import (
    build_covering_nodes,
    get_opposite_faces,
    pair_periodic_nodes,
    parse_boundary,
    require_distinct_parts,
    sample_boundary,
)
from fnm_jax.problems.conditions import BoundaryEnergy, BoundaryPart, Condition, Neumann, Periodic
from fnm_jax.problems.grid_field import GridField
from fnm_jax.problems.loads import PointLoad
from fnm_jax.problems.piecewise import Piecewise
from fnm_jax.problems.pytrees import PytreeNode
from fnm_jax.quadrature.automatic import build_reference_rule
from fnm_jax.quadrature.rule import Nodes, Rule

MAX_ORDER = 32
# The largest number of partial derivatives per point.
MAX_PARTIALS = 2**13
# Beyond this volume or its reciprocal, quadrature weights overflow or underflow.
MAX_VOLUME = 1e290
# Beyond this width or its reciprocal, squared distances overflow or underflow.
MAX_WIDTH = 1e145


class SampledInterior(NamedTuple):
    """The interior's contribution to a `Form`."""

    terms: list[Term]
    source: np.ndarray | float
    modulus: float  # the magnitude of the leading coefficient
    nonconvex_terms: NonconvexTerms | None = None


class Problem(PytreeNode, abc.ABC):
    """A variational problem of order 2 · `half_order`, usually the minimization of a convex energy.

    A problem is a pytree whose leaves are its data: numbers, arrays and functions.
    """

    point_loads: tuple[PointLoad, ...] = ()
    component_count = 1  # the number of real functions that u consists of
    supports_slits = True  # whether conditions may apply to interior facets of a mesh

    def __init__(self, domain: Domain, half_order: int, boundary: Any) -> None:
        self.domain = validate_domain(domain)
        self.half_order = half_order
        partial_count = math.comb(self.domain.dimension + half_order, half_order)
        if partial_count > MAX_PARTIALS:
            raise ValueError(
                f"`order` {2 * half_order} in {self.domain.dimension} dimensions needs {partial_count:,} "
                f"derivatives at each point, and the limit is {MAX_PARTIALS:,}."
            )
        _require_representable_widths(domain)
        _require_representable_volume(domain)
        self._set_boundary(boundary)

    def _set_boundary(self, boundary: Any) -> None:
        parts, self.periodic_axes = parse_boundary(boundary, self.domain)
        self.domain = add_slits(self.domain, (name for part in parts.values() for name in part.part_names))
        self._boundary_labels = tuple(parts)
        self.boundary_parts = tuple(parts.values())
        for energy in self.boundary_energies:
            energy.trace_density(self.domain.dimension)
        for label, part in parts.items():
            self._validate_part(label, part)
            self._validate_slit_part(label, part)
            self._require_overlapping_regions(label, part, is_boundary_data=True)

    def _validate_part(self, label: str, part: BoundaryPart) -> None:
        """Raise an error that quotes `label` if this class of problem does not take the condition `part`."""
        if part.required_problem is not None:
            raise TypeError(f"`{label}` needs {part.required_problem}; got {type(self).__name__}.")

    def _validate_slit_part(self, label: str, part: BoundaryPart) -> None:
        """Raise a ValueError that quotes `label` if `part` names interior facets and cannot apply to them."""
        if not isinstance(self.domain, SlitMesh) or self.domain.slit_names.isdisjoint(part.part_names):
            return
        if not self.supports_slits or self.half_order != 1:
            requirement = "a real scalar problem of order 2, such as an Elliptic or an Energy"
        elif not isinstance(part, Condition):
            requirement = "a Dirichlet, Neumann or Robin condition"
        elif isinstance(part, Neumann) and part.field is not None:
            requirement = "`flux` instead of `field`, because they have no outward normal"
        else:
            return
        name = min(self.domain.slit_names.intersection(part.part_names))
        raise ValueError(f"`where` of {label} names {name!r}, whose interior facets need {requirement}.")

    def _require_overlapping_regions(self, name: str, tree: Any, *, is_boundary_data: bool = False) -> None:
        """Raise a ValueError if a `Piecewise` in the pytree `tree` has a region outside the domain,
        or a `GridField` in it does not cover the domain.
        """
        if isinstance(self.domain, TracedDomain):
            return  # a traced solve rejects Piecewise data on such a domain
        for leaf in jax.tree.leaves(tree, is_leaf=callable):
            if isinstance(leaf, Piecewise):
                leaf.require_overlap(name, self.domain, is_boundary_data=is_boundary_data)
            if isinstance(leaf, GridField):
                leaf.require_coverage(name, self.domain)

    def _is_data_field(self, name: str) -> bool:
        if name == "domain":
            # A traced domain holds tracers, so it must not be static.
            return isinstance(self.domain, TracedDomain) or not isinstance(self.domain, Domain)
        return name == "boundary_parts" or super()._is_data_field(name)

    @property
    def boundary(self) -> tuple[Condition, ...]:
        """The linear boundary conditions, other than `Periodic`."""
        return tuple(part for part in self.boundary_parts if isinstance(part, Condition))

    @property
    def boundary_energies(self) -> tuple[BoundaryEnergy, ...]:
        return tuple(part for part in self.boundary_parts if isinstance(part, BoundaryEnergy))

    @property
    def _parts_by_label(self) -> dict[str, BoundaryPart]:
        return dict(zip(self._boundary_labels, self.boundary_parts, strict=True))

    def list_boundary_data(self) -> list[tuple[BoundaryPart, str, Data]]:
        """Return each condition with the name and the value of each of its data."""
        return [
            (part, name, getattr(part, name)) for part in self.boundary_parts for name in part._data_fields
        ]

    def replace_conditions(self, conditions: Sequence[Condition]) -> Self:
        """Return a copy with `conditions` as its `boundary`. Boundary energies and periodic axes are kept."""
        variant = copy.copy(self)
        variant._set_boundary([*conditions, *self.boundary_energies, *map(Periodic, self.periodic_axes)])
        return variant

    def __repr__(self) -> str:
        from fnm_jax.display.summaries import format_problem_text  # a higher layer

        return format_problem_text(self)

    def _repr_html_(self) -> str:
        from fnm_jax.display.summaries import format_problem_html

        return format_problem_html(self)

    def plot(self, ax: Any = None) -> Any:
        """Draw the domain with its conditions, materials and point loads. Returns the matplotlib axes."""
        from fnm_jax import plots

        return plots.problem(self, ax)

    @property
    def has_finite_energy(self) -> bool:
        """Whether the solution has finite energy. With a point load, that requires 2m > d."""
        return not self.point_loads or 2 * self.half_order > self.domain.dimension

    def is_periodic(self, nodes: Nodes) -> np.ndarray:
        """Return the mask of the boundary `nodes` that lie on a periodic face."""
        return np.isin(
            nodes.charts,
            [face for axis in self.periodic_axes for face in get_opposite_faces(self.domain, axis)],
        )

    def validate_boundary(self) -> None:
        """Raise a ValueError for empty or overlapping conditions. This samples a fine boundary rule."""
        if not isinstance(self.domain, Samples):
            require_distinct_parts(self._parts_by_label, self.domain, self.half_order)

    @abc.abstractmethod
    def _sample_interior(self, nodes: Nodes) -> SampledInterior:
        """Sample the equation at the interior `nodes`."""

    def measure_roughness(self) -> float:
        """Measure the relative variation of the leading coefficient that autodiff misses, as at a jump."""
        return np.inf

    def has_jumps(self) -> bool:
        """Return whether samples of the leading coefficient show a jump."""
        return False

    def has_branches(self) -> bool:
        """Return whether the source or a lower-order coefficient may have jumps or kinks."""
        return True

    def conductivity(self, points: np.ndarray) -> np.ndarray | None:
        """Sample the jets of a variable scalar diffusion at order 2. `points` has shape (d, points)."""
        return None

    def sample(self, rule: Rule, rng: np.random.Generator, *, whole_boundary: bool = False) -> Form:
        """Discretize the weak form with the quadrature `rule`.

        Args:
            rule: the quadrature rule.
            rng: the generator for a randomized rule.
            whole_boundary: whether to include boundary points even if no condition needs them.

        Returns:
            A form whose points are the interior nodes, the boundary nodes and the point loads, in order.
        """
        domain = self.domain
        interior_nodes = rule.interior(domain, rng)
        if (self.boundary_parts or self.periodic_axes or whole_boundary) and not isinstance(domain, Samples):
            boundary_nodes = build_covering_nodes(self._parts_by_label, domain, rule, rng)
        else:
            boundary_nodes = interior_nodes.select(slice(0))
        boundary_nodes, pair_count = pair_periodic_nodes(boundary_nodes, domain, self.periodic_axes)
        interior_count = len(interior_nodes.points)
        interior = self._sample_interior(interior_nodes)
        boundary = sample_boundary(
            self.boundary_parts,
            domain,
            boundary_nodes,
            pair_count,
            self.half_order,
            interior_count,
            interior.modulus,
        )

        def build_value_load(weights: np.ndarray) -> np.ndarray:
            return np.pad([weights], [(0, len(boundary.load) - 1), (0, 0)])

        def pad_for_point_loads(array: np.ndarray) -> np.ndarray:
            return np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, len(self.point_loads))])

        source_load = build_value_load(interior.source * interior_nodes.weights)
        point_load = build_value_load(np.array([load.strength for load in self.point_loads]))
        positions = [load.position for load in self.point_loads]
        return Form(
            points=np.vstack([interior_nodes.points, boundary_nodes.points, *positions]).T,
            weights=pad_for_point_loads(np.concatenate([interior_nodes.weights, boundary_nodes.weights])),
            # Integration by parts leaves no term on a slit, whose two sides cancel.
            normals=pad_for_point_loads(
                boundary_nodes.normals.T * ~np.isin(boundary_nodes.charts, domain.slit_charts)
            ),
            clamped=pad_for_point_loads(boundary.clamped),
            terms=(*interior.terms, *boundary.terms),
            load=np.hstack([source_load, boundary.load, point_load]),
            modulus=np.asarray(interior.modulus),
            interior_count=interior_count,
            order=self.half_order,
            nonconvex_terms=interior.nonconvex_terms,
            periodic_pair_count=pair_count,
        )

    def energy(self, v: Data) -> float:
        """Compute the energy of a function or number. Essential conditions add only a given `penalty`."""
        form = self.build_reference_form(
            v.rule() if isinstance(v, JetProvider) else build_reference_rule(0)[0]
        )
        if form.nonconvex_terms is not None and form.nonconvex_terms.velocity is not None:
            raise ValueError("A problem with `advection` has no energy: its operator is not symmetric.")
        return float(compute_energy(form, evaluate_jets("v", v, form.points, form.order)))

    def build_reference_form(self, rule: Rule) -> Form:
        """Build the form for energies and error norms. Its points are independent of those of any solve."""
        self.validate_boundary()
        return self.sample(rule, build_reference_rule(0)[1]).scale_penalties(0)


def _require_representable_widths(domain: Domain) -> None:
    if not isinstance(domain, Shape):
        return
    widths = domain.upper - domain.lower
    for axis, width in enumerate(widths):
        if not 1 / MAX_WIDTH < width < MAX_WIDTH:
            raise ValueError(
                f"The width of the `domain` must lie between {1 / MAX_WIDTH:g} and {MAX_WIDTH:g}, but is "
                f"{width:.1e} along axis {axis}. Choose a unit of length that brings it nearer to 1."
            )


def _require_representable_volume(domain: Domain) -> None:
    if not isinstance(domain, Shape):
        return
    with np.errstate(over="ignore", under="ignore"):
        # In up to 3 dimensions the bounding box has the right magnitude, and needs no quadrature.
        volume = (domain.upper - domain.lower).prod() if domain.dimension <= 3 else domain.volume
    if not 1 / MAX_VOLUME < volume < MAX_VOLUME:
        raise ValueError(
            f"The volume of the `domain` must lie between {1 / MAX_VOLUME:g} and {MAX_VOLUME:g}, but comes "
            f"out as {volume:.1e}. Choose a unit of length that brings it nearer to 1."
        )


def compute_half_order(order: int) -> int:
    """Validate `order` = 2m, and return m."""
    if arguments.validate_integer("order", order, minimum=2, maximum=MAX_ORDER) % 2:
        raise ValueError(f"`order` must be even, not {order}.")
    return order // 2
