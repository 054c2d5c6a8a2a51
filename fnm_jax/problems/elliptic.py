"""Linear elliptic problems of any even order."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from fnm_jax import jets
from fnm_jax.domains.domain import Domain
from fnm_jax.forms.nonconvex import NonconvexTerms
from fnm_jax.forms.terms import Square, Term
from fnm_jax.inputs import data
from fnm_jax.inputs.data import Data
from fnm_jax.problems.loads import split_sources
from fnm_jax.problems.piecewise import Piecewise
from fnm_jax.problems.problem import Problem, SampledInterior, compute_half_order
from fnm_jax.problems.smoothness import has_branches, has_jumps, measure_roughness
from fnm_jax.quadrature.automatic import PROBE_RULE
from fnm_jax.quadrature.rule import Nodes
from fnm_jax.runtime.arrays import xp

# The largest accepted asymmetry of a diffusion matrix, relative to its largest entry.
SYMMETRY_TOLERANCE = 1e-6


class Elliptic(Problem):
    """The minimization of ∫½a|Dᵐu|² + ½cu² − fu. At order 2, the equation −∇·(a∇u) + b·∇u + cu = f.

    Args:
        domain: the domain of u.
        source: f, as data, a `PointLoad`, or a list of them, which are added.
        order: 2m.
        diffusion: a. It may also be a symmetric matrix field (order 2), or a mapping from multi-index α
            to a_α, which gives the energy ½ Σ a_α (∂^α u)².
        reaction: c, of either sign.
        advection: b, at order 2 only.
        boundary: a condition or a list of conditions. The rest of the boundary has natural conditions.

    At order 2, any of this data and that of the conditions may be complex, and then so is u.
    """

    _data_fields = ("sources", "point_loads", "diffusion", "reaction", "advection")
    poisson = 0.0
    # The argument names in error messages.
    source_name = "source"
    diffusion_name = "diffusion"

    def __init__(
        self,
        domain: Domain,
        source: Data = 0,
        *,
        order: int = 2,
        diffusion: Data = 1,
        reaction: Data = 0,
        advection: Data = None,
        boundary: Any = (),
    ) -> None:
        super().__init__(domain, compute_half_order(order), boundary)
        self.sources, self.point_loads = split_sources(self.source_name, source, self.domain)
        self.reaction = data.validate_complex_data("reaction", reaction)
        self.advection = None if advection is None else self._validate_advection(advection)
        if isinstance(diffusion, Mapping):
            self.diffusion = self._parse_multi_indices(diffusion)
        else:
            self.diffusion = data.validate_complex_data(self.diffusion_name, diffusion)
        self._require_overlapping_regions(self.source_name, self.sources)
        self._require_overlapping_regions(self.diffusion_name, self.diffusion)
        self._require_overlapping_regions("reaction", self.reaction)
        self._require_overlapping_regions("advection", self.advection)

    def _validate_advection(self, advection: Data) -> Data:
        if self.half_order > 1:
            raise ValueError(f"`advection` needs a problem of order 2, not {2 * self.half_order}.")
        if callable(advection):
            return advection
        velocity = data.validate_complex_data("advection", advection)
        d = self.domain.dimension
        data.sample("advection", velocity.real, np.zeros((1, d)), (d,))
        return velocity.reshape(d)

    def sample_source(self, points: np.ndarray) -> np.ndarray:
        """Sample the sum of the distributed sources at `points` of shape (points, d)."""
        summands = (data.sample(self.source_name, source, points) for source in self.sources)
        return sum(summands, np.zeros(len(points)))

    def _parse_multi_indices(self, coefficients: Mapping[Any, Data]) -> dict[tuple[int, ...], Data]:
        """Rekey `coefficients` from multi-indices, such as (2, 1), to tuples of axes, such as (0, 0, 1)."""
        d, m = self.domain.dimension, self.half_order
        axes_by_index = {
            tuple(np.bincount(axes, minlength=d).tolist()): axes for axes in jets.list_partials(d, m)
        }
        for alpha in coefficients:
            if alpha not in axes_by_index:
                raise ValueError(
                    f"Each key of `diffusion` must be a tuple of {d} integers that sum to {m}, not {alpha!r}."
                )
        for alpha, axes in axes_by_index.items():
            if len(set(axes)) == 1 and alpha not in coefficients:
                raise ValueError(f"`diffusion` lacks the key {alpha}, so the problem is not elliptic.")
        return {
            axes_by_index[alpha]: data.validate_data("diffusion", value)
            for alpha, value in coefficients.items()
        }

    def measure_roughness(self) -> float:
        coefficients = self.diffusion.values() if isinstance(self.diffusion, dict) else [self.diffusion]
        return max(measure_roughness(entry, self.domain, self.half_order) for entry in coefficients)

    def has_jumps(self) -> bool:
        def sample_entries(points: np.ndarray) -> np.ndarray:
            factor = self.sample_diffusion_factor(points)
            return (factor.T**2 if factor.ndim == 2 else factor.T @ factor.T.mT).reshape(len(points), -1)

        if isinstance(self.diffusion, Piecewise) and not any(map(callable, self.diffusion.values)):
            # Two distinct constants prove a jump, and a bisection would test every region at each step.
            points = PROBE_RULE.interior(self.domain, np.random.default_rng(0)).points
            if np.ptp(sample_entries(points), axis=0).any():
                return True
        return has_jumps(sample_entries, self.domain)

    def has_branches(self) -> bool:
        lower_order_data = *self.sources, self.reaction, self.advection
        return any(has_branches(entry, self.domain.dimension) for entry in lower_order_data)

    def conductivity(self, points: np.ndarray) -> np.ndarray | None:
        if (
            self.half_order > 1
            or not callable(self.diffusion)
            or np.asarray(self.diffusion(jnp.asarray(points[:, 0]))).size > 1
        ):
            return None
        return data.sample_jets("diffusion", self.diffusion, points.T, 1)

    def _sample_interior(self, nodes: Nodes) -> SampledInterior:
        points, d = nodes.points, self.domain.dimension
        source = self.sample_source(points)
        factor = self.sample_diffusion_factor(points)
        terms: list[Term] = [Square(nodes.weights, 0, d, self.half_order, factor)]
        reaction = data.sample("reaction", self.reaction, points)
        if (reaction > 0).any():
            terms.append(Square(nodes.weights, 0, d, 0, np.sqrt(reaction.clip(0))[None]))
        modulus = float((factor**2).reshape(-1, len(points)).max(axis=0).mean())
        return SampledInterior(terms, source, modulus, self._build_nonconvex_terms(nodes, reaction))

    def _build_nonconvex_terms(self, nodes: Nodes, reaction: np.ndarray) -> NonconvexTerms | None:
        velocity = np.zeros(0)
        negative_reaction = (-reaction).clip(0)
        if self.advection is not None:
            velocity = data.sample("advection", self.advection, nodes.points, (self.domain.dimension,)).T
        if not (velocity.any() or negative_reaction.any()):
            return None
        coefficients = (values if values.any() else None for values in (velocity, negative_reaction))
        return NonconvexTerms(nodes.weights, *coefficients)

    def sample_diffusion_factor(self, points: np.ndarray) -> np.ndarray:
        """Sample a square root of the leading coefficient at `points` of shape (points, d).

        Returns:
            The factor of a `Square`: of shape (1 or partials, points) if it is diagonal, and otherwise
            (rows, partials, points).
        """
        d, m = self.domain.dimension, self.half_order
        if isinstance(self.diffusion, dict):
            rows = []
            for axes in jets.list_partials(d, m):
                row = data.sample("diffusion", self.diffusion.get(axes, 0.0), points)
                rows.append(row)
                data.require_at_points(
                    "diffusion", row > 0 if len(set(axes)) == 1 else row >= 0, "positive", points
                )
            return np.sqrt(rows)
        shapes = [(), (d, d)] if m == 1 else [()]
        values = data.sample(self.diffusion_name, self.diffusion, points, *shapes)
        if values.ndim == 1:
            values = data.require_or_nan(self.diffusion_name, values, values > 0, "positive", points)
            return xp.sqrt(values[None] if m == 1 else xp.outer(jets.get_multiplicities(d, m), values))
        asymmetry, magnitude = np.abs([values - values.mT, values]).max(axis=(2, 3))
        data.require_at_points("diffusion", asymmetry <= SYMMETRY_TOLERANCE * magnitude, "symmetric", points)
        eigenvalues, eigenvectors = np.linalg.eigh(values)
        data.require_at_points("diffusion", eigenvalues[:, 0] > 0, "positive definite", points)
        return (eigenvectors * np.sqrt(eigenvalues)[:, None]).T
