"""The sampled energy, and its residual."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from fnm_jax.forms.nonconvex import NonconvexTerms
from fnm_jax.forms.terms import Nonlinear, Square, Term
from fnm_jax.networks.network import Functional, Network
from fnm_jax.runtime.arrays import Array
from fnm_jax.runtime.compiled import jit_with_full_precision

# The boundary stabilization has the weight of a layer that is this many point spacings deep.
STABILIZATION_DEPTH = 0.05
# Upper bound on the volume of that layer, as a fraction of the volume of the domain.
MAX_STABILIZATION_FRACTION = 0.03


class Form(eqx.Module):
    """The energy J(v) = Σ terms − load · jets, as a function of the jets of v, of shape (jet, points).

    `points` lists the interior points first, and then the boundary points. These begin with the points on
    periodic faces and their partners, and end with the positions of point loads, which have zero weight. J
    is convex: `nonconvex_terms` contribute only to the residual.
    """

    points: Array
    weights: Array
    normals: Array  # on the boundary points only
    clamped: Array  # 1 on the boundary points where every derivative below `order` is essential
    terms: tuple[Term, ...]
    load: Array
    modulus: Array  # the magnitude of the leading coefficient
    interior_count: int = eqx.field(static=True)
    order: int = eqx.field(static=True)
    offset: Array | None = None  # the jets of a fixed function that v is added to
    stabilization: Square | None = None  # see `add_boundary_stabilization`
    conductivity: Array | None = None  # at order 2, the jets of a smooth scalar leading coefficient
    nonconvex_terms: NonconvexTerms | None = None
    periodic_pair_count: int = eqx.field(static=True, default=0)

    def jets(self, network: Network) -> Array:
        return network.jets(self.points, self.order)

    def energy(self, jets: Array) -> Array:
        jets = self._add_offset(jets)
        return sum((term.energy(jets) for term in self._all_terms), -(self.load * jets).sum())

    def residual(self, jets: Array) -> Functional:
        """Return the negative gradient of the energy, minus the contribution of `nonconvex_terms`."""
        weights = -jax.grad(self.energy)(jets)
        if self.nonconvex_terms is not None:
            weights -= self.nonconvex_terms.compute_force(self._add_offset(jets))
        return Functional(self.points, weights, self.order)

    def squares(self, jets: Array) -> list[Square]:
        """Return convex quadratic terms that approximate the Hessian at `jets`, exactly if it is constant."""
        terms = *self._growth_squares, *self._all_terms
        return [square for term in terms for square in term.squares(self._add_offset(jets))]

    def freeze_nonconvex_terms(self, jets: Array) -> "Form":
        """Return a convex form with the same residual at `jets`, with `nonconvex_terms` moved into the
        load.

        These terms are of lower order, so neurons that approximate its minimizer also approximate the
        solution.
        """
        if self.nonconvex_terms is None:
            return self
        total_jets = self._add_offset(jets)
        explicit_load = self.load - self.nonconvex_terms.compute_force(total_jets)
        load = sum((jax.grad(square.energy)(total_jets) for square in self._growth_squares), explicit_load)
        return dataclasses.replace(
            self, terms=(*self._growth_squares, *self.terms), load=load, nonconvex_terms=None
        )

    @property
    def penalized(self) -> bool:
        return any(map(_is_essential, self.terms))

    @property
    def linear(self) -> bool:
        return not any(isinstance(term, Nonlinear) for term in self.terms)

    @property
    def quadratic(self) -> bool:
        """Whether the solution minimizes a quadratic energy."""
        return self.linear and self.nonconvex_terms is None

    def scale_penalties(self, stiffness: float) -> "Form":
        """Return the form with the penalties for essential conditions multiplied by `stiffness`."""
        scale_term = lambda term: term.scale_by(stiffness) if _is_essential(term) else term
        return dataclasses.replace(self, terms=tuple(map(scale_term, self.terms)))

    def rescale_modulus(self, modulus: float) -> "Form":
        """Return the form with its penalties and stabilization scaled for a leading coefficient `modulus`."""
        ratio = modulus / float(self.modulus)
        return dataclasses.replace(
            self,
            terms=tuple(term.rescale_modulus(ratio) for term in self.terms),
            stabilization=None if self.stabilization is None else self.stabilization.scale_by(ratio),
            modulus=np.asarray(modulus),
        )

    def remove_penalties(self) -> "Form":
        """Return the form without essential penalties and boundary stabilization."""
        return dataclasses.replace(self.scale_penalties(0), stabilization=None)

    def add_boundary_stabilization(self, strength: float = 1.0) -> "Form":
        """Return the form with a weak quadratic penalty on the highest derivatives at the boundary points.

        Those points carry loads but no stiffness, so the energy is unbounded below along a neuron that is
        supported only there. `center_stabilization` centers the penalty at the current iterate, which
        removes its bias.
        """
        interior_weights, boundary_weights = np.split(np.asarray(self.weights), [self.interior_count])
        if not boundary_weights.any():
            return self
        d = len(self.points)
        depth = strength * min(
            MAX_STABILIZATION_FRACTION * interior_weights.sum() / boundary_weights.sum(),
            STABILIZATION_DEPTH * interior_weights.mean() ** (1 / d),
        )
        stabilization = Square(
            self.modulus * depth * boundary_weights,
            self.interior_count,
            d,
            self.order,
            np.ones((1, boundary_weights.size)),
        )
        return dataclasses.replace(self, stabilization=stabilization)

    def center_stabilization(self, jets: Array) -> "Form":
        """Return the form whose stabilization has zero gradient at `jets`."""
        gradient = (
            0.0 if self.stabilization is None else jax.grad(self.stabilization.energy)(self._add_offset(jets))
        )
        return dataclasses.replace(self, load=self.load + gradient)

    @property
    def _all_terms(self) -> tuple[Term, ...]:
        return self.terms if self.stabilization is None else (*self.terms, self.stabilization)

    @property
    def _growth_squares(self) -> tuple[Square, ...]:
        return (
            ()
            if self.nonconvex_terms is None
            else self.nonconvex_terms.build_growth_squares(len(self.points))
        )

    def _add_offset(self, jets: Array) -> Array:
        return jets if self.offset is None else jets + self.offset


compute_residual = jit_with_full_precision(Form.residual)


@jit_with_full_precision
def compute_energy(form: Form, jets: Array) -> Array:
    """Return the energy at `jets`, including that of `form.nonconvex_terms`."""
    return form.energy(jets) + (0.0 if form.nonconvex_terms is None else form.nonconvex_terms.energy(jets))


@jit_with_full_precision
def compute_modulus(form: Form, form_jets: Array) -> Array:
    """Return the magnitude of the leading coefficient, which depends on `form_jets` if it is nonlinear."""
    for term in form.terms:
        if isinstance(term, Nonlinear) and not term.start:
            modulus = term.modulus(term.curvatures(form._add_offset(form_jets)))
            return jnp.where(modulus > 0, modulus, form.modulus)
    return form.modulus


@jit_with_full_precision
def compute_squared_energy_norm(form: Form, jets: Array, change: Array) -> Array:
    """Return the second derivative of the convex energy at `jets` in the direction `change`."""
    differentiate_energy = lambda base_jets: jax.jvp(form.energy, (base_jets,), (change,))[1]
    return jax.jvp(differentiate_energy, (jets,), (change,))[1]


def _is_essential(term: Term) -> bool:
    return isinstance(term, Square) and term.essential
