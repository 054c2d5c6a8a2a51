"""A statistical estimate of the stability constant ‖L⁻¹‖ of an operator that may be nearly singular.

Differences of fits do not show a nearly resonant mode that their trial spaces lack. So Lv = g is solved for
a few random sources g whose spectrum covers the operator's wavenumbers (Kenney and Laub's small-sample
condition estimate). If that band holds N modes, g has a component of about ‖g‖/√N along each. A fit with a
residual well below that has therefore resolved every mode, and √N ‖v‖/‖g‖ estimates the constant.
"""

import math
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from fnm_jax import jets
from fnm_jax.domains.domain import Domain
from fnm_jax.forms.equations import Equations, Tile
from fnm_jax.forms.stability import SINGULAR_MARGIN
from fnm_jax.problems.elliptic import Elliptic
from fnm_jax.problems.problem import Problem
from fnm_jax.runtime.arrays import Array, is_traced
from fnm_jax.runtime.compiled import get_machine_epsilon


def may_be_singular(problem: Problem) -> bool:
    """Return whether `problem` has advection, or a reaction that is not known to be nonnegative."""
    if not isinstance(problem, Elliptic):
        return False
    reaction = problem.reaction
    if problem.advection is not None or callable(reaction) or is_traced(reaction):
        return True
    return bool(np.any(np.less(reaction, 0)))


def is_singular(stability_constant: Array) -> Array:
    """Return whether the constant shows an operator that an eager solve refuses. Infinity means unknown."""
    margin = max(SINGULAR_MARGIN, 4 * get_machine_epsilon())
    return (margin * stability_constant > 1) & (stability_constant < jnp.inf)


class StabilityProbes(eqx.Module):
    """Random sums of plane waves, whose band is scaled to the operator.

    Attributes:
        directions: wave vectors that are uniform in the unit ball, of shape (probes, waves, d).
        phases, amplitudes: shape (probes, waves).
        min_wavenumbers: the band's half width along each axis for a definite operator, of shape (d,).
        log_mode_density: the logarithm of the number of modes in a band whose half widths are 1.
        has_advection: whether the probes are needed even where the reaction is nonnegative.
        band_margin: the band exceeds the operator's wavenumbers by this factor.
        residual_fraction: a probe is resolved once its residual is this fraction of a mode's component.
        safety_factor: multiplies the estimate, since every probe may have a small component along a mode.
    """

    directions: Array
    phases: Array
    amplitudes: Array
    min_wavenumbers: Array
    log_mode_density: Array
    has_advection: bool = eqx.field(static=True)
    band_margin: float = eqx.field(static=True, default=1.1)
    residual_fraction: float = eqx.field(static=True, default=0.1)
    safety_factor: float = eqx.field(static=True, default=3.0)

    @classmethod
    def draw(
        cls,
        domain: Domain,
        rng: np.random.Generator,
        *,
        has_advection: bool,
        component_count: int = 1,
        probe_count: int = 3,
        wave_count: int = 256,
    ) -> Self:
        """Draw `probe_count` sources of `wave_count` waves each. One alone may miss a mode by chance."""
        d, shape = domain.dimension, (probe_count, wave_count)
        directions = rng.standard_normal((*shape, d))
        directions *= rng.random((*shape, 1)) ** (1 / d) / np.linalg.norm(directions, axis=-1, keepdims=True)
        log_ball_volume = d / 2 * math.log(math.pi) - math.lgamma(d / 2 + 1)
        return cls(
            directions,
            rng.uniform(0, 2 * np.pi, shape),
            rng.standard_normal(shape),
            1 / domain.half_widths,
            np.asarray(log_ball_volume + np.log(component_count * domain.volume) - d * np.log(2 * np.pi)),
            has_advection,
        )

    def __len__(self) -> int:
        return len(self.phases)

    def compute_wavenumbers(self, interior: Equations) -> Array:
        """Return the largest wavenumber along each axis at which the reaction cancels the leading term.

        For a system that is Gershgorin's bound: a reaction on another component counts with either sign.
        """
        order, coupled = _get_order(interior), interior.coupled_equations
        signed_symbols = self._compute_leading_symbols(interior)
        # An Equation may have either sign.
        signs, symbols = jnp.sign(signed_symbols) * (-1) ** (order // 2), jnp.abs(signed_symbols)
        negative_reaction = -signs * _sum_reactions(interior)[None]
        if coupled is not None:
            negative_reaction += abs(_sum_reactions(coupled)).reshape(1, len(interior), -1).sum(axis=2)
        return jnp.where(symbols > 0, negative_reaction.clip(0) / symbols, 0.0).max(axis=1) ** (1 / order)

    def evaluate_sources(self, wavenumbers: Array, x: Array) -> Array:
        """Return the value of each probe's source at one point."""
        phases = (self.directions * self._get_band(wavenumbers)[None, None]) @ x + self.phases
        return (self.amplitudes * jnp.cos(phases)).sum(axis=1)

    def count_modes(self, wavenumbers: Array) -> Array:
        """Return the number of modes in the band, by Weyl's law."""
        return jnp.maximum(1.0, jnp.exp(self.log_mode_density + jnp.log(self._get_band(wavenumbers)).sum()))

    def sample_targets(self, index: Array, wavenumbers: Array, tile: Tile) -> list[Array]:
        """Return the targets of `tile` for probe `index`, whose boundary data is zero."""
        interior, *others = tile
        points = interior.points[: len(wavenumbers)]
        wave_vectors = jnp.asarray(self.directions)[index] * self._get_band(wavenumbers)[None]

        # Each label, and so each component, gets other phases.
        phase_factors = 1 + interior.points[len(wavenumbers) :].sum(axis=0)

        def add_wave(total: Array, wave: tuple[Array, Array, Array]) -> tuple[Array, None]:
            wave_vector, phase, amplitude = wave
            return total + amplitude * jnp.cos(wave_vector @ points + phase * phase_factors), None

        waves = wave_vectors, jnp.asarray(self.phases)[index], jnp.asarray(self.amplitudes)[index]
        source = jax.lax.scan(add_wave, jnp.zeros_like(interior.target), waves)[0]
        # The leading coefficient includes each equation's weight.
        row_weights = jnp.abs(self._compute_leading_symbols(interior)).mean(axis=0)
        return [row_weights * source, *(jnp.zeros_like(equations.target) for equations in others)]

    def _get_band(self, wavenumbers: Array) -> Array:
        return self.band_margin * wavenumbers + self.min_wavenumbers

    def _compute_leading_symbols(self, interior: Equations) -> Array:
        """Return the leading coefficient along each axis, of shape (d, points)."""
        axes, order = np.eye(len(self.min_wavenumbers)), _get_order(interior)
        symbols = [
            jets.compute_monomials(axes, term.order) @ term.weights
            for term in interior.terms
            if term.order + 2 * term.laplacians == order
        ]
        return jnp.asarray(sum(symbols))


def _sum_reactions(equations: Equations) -> Array:
    reactions = [term.weights[0] for term in equations.terms if not term.order + term.laplacians]
    return sum(reactions, jnp.zeros(equations.points.shape[1]))


def _get_order(equations: Equations) -> int:
    return max(term.order + 2 * term.laplacians for term in equations.terms)
