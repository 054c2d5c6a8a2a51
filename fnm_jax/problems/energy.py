"""Nonlinear problems defined by their energy density."""

from collections.abc import Callable
from typing import Any

from fnm_jax.domains.domain import Domain
from fnm_jax.inputs import arguments
from fnm_jax.inputs.density import Density
from fnm_jax.problems.densities import build_density_term, remove_singularity_at_zero, validate_density
from fnm_jax.problems.problem import Problem, SampledInterior, compute_half_order
from fnm_jax.quadrature.rule import Nodes


class Energy(Problem):
    """The minimization of ∫density(x, u, du), with a `density` that is smooth and convex in u and du.

    At order 4 the density also takes the Hessian `d2u`, and so on. It is written with jax.numpy.
    """

    _data_fields = ("density",)

    def __init__(
        self, domain: Domain, density: Callable[..., Any], *, order: int = 2, boundary: Any = ()
    ) -> None:
        super().__init__(domain, compute_half_order(order), boundary)
        self.density = arguments.validate_function("density", density)
        self.trace_density()

    def trace_density(self) -> Density:
        """Trace `density` as a function of the point, of u, and of each derivative tensor of u."""
        d, m = self.domain.dimension, self.half_order
        names = ", ".join(["x", "u", "du", *(f"d{j}u" for j in range(2, m + 1))])
        derivative_shapes = [(d,) * order for order in range(m + 1)]
        return Density.trace(self.density, f"({names})", (d,), *derivative_shapes)

    def _sample_interior(self, nodes: Nodes) -> SampledInterior:
        term = build_density_term(self.trace_density(), self.half_order, nodes.points, nodes.weights, 0, 1.0)
        term = remove_singularity_at_zero(term)
        modulus = validate_density(term) or 1.0
        return SampledInterior([term.rescale_modulus(modulus)], 0.0, modulus)
