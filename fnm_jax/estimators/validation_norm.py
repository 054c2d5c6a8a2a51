"""Norms of networks, by quadrature on points that no fit has used."""

import numpy as np

from fnm_jax.context.solve_context import SolveContext
from fnm_jax.forms.form import compute_squared_energy_norm
from fnm_jax.networks.network import Network, sum_network_jets
from fnm_jax.quadrature.automatic import AutomaticRule
from fnm_jax.quadrature.rule import Rule
from fnm_jax.runtime.compiled import put_on_device

# The default rule has at least this many points.
MIN_POINTS = 2**11
POINTS_PER_NEURON = 8


class ValidationNorm:
    """The L² norm or the energy norm, on a rule of its own.

    Its methods take functions as their jets at `points`, of shape (jet, points). The components of a system
    follow one another along the last axis.

    Attributes:
        form: the sampled energy, or None for the L² norm.
        points: shape (d, points).
        weights: the quadrature weights of the interior points, which come first.
    """

    def __init__(self, context: SolveContext, norm: str, width: int, rule: Rule | None = None) -> None:
        """Draw the points.

        Args:
            context: the solve.
            norm: "L2" or "energy".
            width: the number of neurons that the default rule must resolve.
            rule: replaces the default rule.
        """
        problem = context.problem
        rule = rule or AutomaticRule(max(MIN_POINTS, POINTS_PER_NEURON * width), nodes=3)
        nodes = rule.interior(problem.domain, context.rng)
        self.form = None
        self._component_count = problem.component_count
        self._energy_per_value = 0.0
        if norm == "energy":
            self.form = put_on_device(problem.sample(rule, context.rng).scale_penalties(0))
            self.points = self.form.points
            self.weights = np.asarray(self.form.weights)[: self.form.interior_count]
            length_scale = problem.domain.half_widths.max() ** problem.half_order
            self._energy_per_value = float(np.sqrt(self.form.modulus) / length_scale)
        else:
            self.points = put_on_device(nodes.points.T)
            self.weights = np.tile(nodes.weights, problem.component_count)

    def evaluate_jets(self, *networks: Network) -> np.ndarray:
        """Return the jets of the sum of `networks`."""
        order = 0 if self.form is None else self.form.order
        jets = sum_network_jets(networks, self.points, order)
        return jets if jets.ndim == 2 else np.hstack(list(jets))

    def compute_distance(self, jets: np.ndarray, reference_jets: np.ndarray) -> float:
        """Return the norm of the difference, or inf. A nonlinear energy is linearized at `reference_jets`."""
        with np.errstate(all="ignore"):
            difference = jets - reference_jets
            if self.form is None:
                squared_norm = self.weights @ difference[0] ** 2
            else:
                squared_norm = compute_squared_energy_norm(self.form, reference_jets, difference)
        return float(np.sqrt(abs(squared_norm))) if np.isfinite(float(squared_norm)) else np.inf

    def compute_centered_norm(self, jets: np.ndarray) -> float:
        """Return ‖u − mean u‖, which tolerances and estimates are relative to."""
        mean_jets = np.zeros_like(jets)
        values, weights = (
            row.reshape(self._component_count, -1) for row in (jets[0, : len(self.weights)], self.weights)
        )
        mean_jets[0].reshape(self._component_count, -1)[:] = np.average(values, 1, weights, keepdims=True)
        return self.compute_distance(mean_jets, jets)

    def compute_norm(self, jets: np.ndarray) -> float:
        """Return ‖u‖. The energy norm is bounded below by a multiple of the L² norm, in its own units."""
        l2_norm = float(np.sqrt(self.weights @ jets[0, : len(self.weights)] ** 2))
        return max(self.compute_distance(0 * jets, jets), self._energy_per_value * l2_norm)
