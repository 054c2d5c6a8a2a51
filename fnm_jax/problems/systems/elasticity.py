"""Linear isotropic elasticity in two and three dimensions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from fnm_jax import jets
from fnm_jax.domains.domain import Domain
from fnm_jax.inputs import arguments, data
from fnm_jax.inputs.data import Data
from fnm_jax.problems.conditions import BoundaryPart, Dirichlet
from fnm_jax.problems.piecewise import resolve_pieces
from fnm_jax.problems.systems.conditions import Traction, sample_vector
from fnm_jax.problems.systems.partition import ComponentPartition
from fnm_jax.problems.systems.problem import LinearRows, StateFunction, SystemProblem, build_value_rows
from fnm_jax.quadrature.monte_carlo import MonteCarlo
from fnm_jax.quadrature.rule import Nodes
from fnm_jax.runtime.arrays import xp

# The points on which the Poisson ratio of a subdomain is averaged.
AVERAGING_RULE = MonteCarlo(64)


class Material(NamedTuple):
    """An isotropic material. `young` and `poisson` are numbers or functions of x."""

    young: Data
    poisson: Data
    is_plane_stress: bool

    def sample_lame_jets(self, points: np.ndarray, order: int) -> tuple[Any, Any]:
        """Return the jets of λ and of μ up to `order` ≤ 1, each of shape (jet, points)."""
        young, poisson = (
            data.sample_jets(name, field, points, order)
            for name, field in (("young", self.young), ("poisson", self.poisson))
        )
        modulus = data.require_or_nan("young", young[:1], young[:1] > 0, "positive", points)
        # A sheet in plane stress may be incompressible, since its thickness can change.
        is_below = poisson[:1] <= 0.5 if self.is_plane_stress else poisson[:1] < 0.5
        requirement = f"above −1 and {'at most' if self.is_plane_stress else 'below'} 0.5"
        ratio = data.require_or_nan(
            "poisson", poisson[:1], (poisson[:1] > -1) & is_below, requirement, points
        )
        lame, shear = self.convert_moduli(modulus, ratio)
        shear_gradient = (young[1:] - 2 * shear * poisson[1:]) / (2 + 2 * ratio)
        denominator = 1 - (1 if self.is_plane_stress else 2) * ratio
        lame_gradient = lame / shear * shear_gradient + 2 * shear * poisson[1:] / denominator**2
        return xp.vstack([lame, lame_gradient]), xp.vstack([shear, shear_gradient])

    def convert_moduli(self, young: Any, poisson: Any) -> tuple[Any, Any]:
        """Return λ and μ for these values of Young's modulus and the Poisson ratio."""
        shear = young / (2 + 2 * poisson)
        return 2 * shear * poisson / (1 - (1 if self.is_plane_stress else 2) * poisson), shear

    def restrict_to(self, subdomain: Domain) -> "Material":
        """Return the material within `subdomain`, which no region of a `Piecewise` may cross."""
        point = AVERAGING_RULE.interior(subdomain, np.random.default_rng(0)).points[0]
        young, poisson = (resolve_pieces(name, getattr(self, name), point) for name in ("young", "poisson"))
        return Material(young, poisson, self.is_plane_stress)


class Elasticity(SystemProblem):
    """The equation −∇·σ = body_force for the displacement u, with σ = λ (∇·u) I + μ (∇u + ∇uᵀ).

    Args:
        domain: a shape in two or three dimensions.
        body_force: the force per unit volume, as a vector of shape (d,) or a function of x.
        young, poisson: Young's modulus and the Poisson ratio, as numbers, functions of x or `Piecewise`.
        density: the mass per unit volume. Only eigenvalue and transient problems use it.
        plane: "stress" or "strain". It has no effect in three dimensions.
        boundary: `Dirichlet`, `Traction` and `Periodic` conditions. All other tractions are zero.
    """

    _data_fields = ("body_force", "young", "poisson", "mass_density")
    condition_types = (Dirichlet, Traction)
    is_self_adjoint = True

    def __init__(
        self,
        domain: Domain,
        body_force: Data = 0,
        *,
        young: Data,
        poisson: Data,
        density: Data = 1,
        plane: str = "stress",
        boundary: Any = (),
    ) -> None:
        dimension = getattr(domain, "dimension", 2)
        if dimension not in (2, 3):
            raise ValueError(f"`domain` of Elasticity must have 2 or 3 dimensions, not {dimension}.")
        super().__init__(domain, dimension, boundary)
        self.plane = arguments.validate_choice("plane", plane, ("stress", "strain"))
        self.body_force = data.validate_data("body_force", body_force)
        self.young = data.validate_data("young", young)
        self.poisson = data.validate_data("poisson", poisson)
        self.mass_density = data.validate_data("density", density)
        for name, field in (*self.list_interior_data(), ("density", self.mass_density)):
            self._require_overlapping_regions(name, field)
        if not callable(self.mass_density):
            point = np.zeros((1, dimension))
            values = data.sample("density", self.mass_density, point)
            data.require_or_nan("density", values, values > 0, "positive", point)

    @property
    def density(self) -> Data:
        return self.mass_density

    @property
    def material(self) -> Material:
        return Material(self.young, self.poisson, self.plane == "stress" and self.domain.dimension == 2)

    @property
    def min_interior_order(self) -> int:
        return 1 if any(map(callable, jax.tree.leaves([self.young, self.poisson]))) else 2

    def build_partition(self, subdomains: Sequence[Domain]) -> ComponentPartition:
        couplings = []
        for subdomain in subdomains:
            points = AVERAGING_RULE.interior(subdomain, np.random.default_rng(0)).points
            lame, shear = self.material.sample_lame_jets(points, 0)
            couplings.append(np.mean((lame + shear) / (lame + 2 * shear)))
        return ComponentPartition(
            self.domain, subdomains, self.component_count, couplings=np.array(couplings)
        )

    def list_interior_data(self) -> list[tuple[str, Data]]:
        return [*self.list_leading_data(), ("body_force", self.body_force)]

    def list_leading_data(self) -> list[tuple[str, Data]]:
        return [("young", self.young), ("poisson", self.poisson)]

    def sample_interior_rows(self, points: np.ndarray, get_state: StateFunction) -> LinearRows:
        d = self.domain.dimension
        lame, shear = self.material.sample_lame_jets(points, 1)
        # Entry (j, α) of the jet of σᵢⱼ's coefficient multiplies these weights on the jets of u.
        divergence = np.zeros((d, d, d + 1, jets.get_order_slice(d, 2).stop))
        for j, k in np.ndindex(d, d):
            divergence[j, k, 0, jets.get_tensor_indices(d, 2)[j, k]] = divergence[j, k, 1 + j, 1 + k] = -1
        lame_weights, shear_weights = (
            np.einsum("ijck,jkab->icba", tensor, divergence) @ coefficient
            for tensor, coefficient in zip(_build_stiffness_tensors(d), (lame, shear), strict=True)
        )
        force = sample_vector("body_force", self.body_force, points, d).T
        # λ is left out of the scales, since a residual force displaces the body by about 1/μ.
        return LinearRows(lame_weights + shear_weights, force, shear_weights)

    def sample_boundary_rows(
        self, nodes: Nodes, inner_points: np.ndarray, is_boundary: np.ndarray, get_state: StateFunction
    ) -> LinearRows:
        rows = self.sample_flux_rows(inner_points, nodes.normals)
        for condition in self.boundary:
            if isinstance(condition, Traction):
                mask = condition.select_nodes(self.domain, nodes) & is_boundary
                tractions = condition.sample_tractions(nodes.points[mask], nodes.normals[mask])
                rows = rows._replace(target=xp.scatter_values(mask, tractions.T, rows.target))
        values = build_value_rows(self.sample_essential_values(nodes, is_boundary), self.domain.dimension)
        return rows.replace_where(self.select_essential(nodes), values)

    def sample_flux_rows(self, points: np.ndarray, normals: np.ndarray) -> LinearRows:
        tensors = _build_stiffness_tensors(self.domain.dimension)
        lame_weights, shear_weights = (
            np.insert(np.einsum("ijck,pj->ickp", tensor, normals), 0, 0, axis=2) * coefficient[None, None]
            for tensor, coefficient in zip(tensors, self.material.sample_lame_jets(points, 0), strict=True)
        )
        return LinearRows(lame_weights + shear_weights, np.zeros(normals.T.shape), shear_weights)

    def _list_quantities(self, part: BoundaryPart) -> set[str]:
        # A traction on a part whose components are all prescribed would have no effect.
        fixes_all = isinstance(part, Dirichlet) and len(self._list_components(part)) == self.component_count
        has_traction = fixes_all or isinstance(part, Traction)
        return super()._list_quantities(part) | ({"the traction"} if has_traction else set())


def _build_stiffness_tensors(dimension: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the factors of λ and of μ in σᵢⱼ = Σ C[i, j, c, k] ∂ₖu_c."""
    volumetric = np.einsum("ij,ck->ijck", np.eye(dimension), np.eye(dimension))
    return volumetric, volumetric.transpose(0, 2, 1, 3) + volumetric.transpose(0, 2, 3, 1)
