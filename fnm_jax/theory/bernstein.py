"""Proposition 1: networks with bounded coefficients satisfy no Bernstein inequality."""

from typing import Any

import numpy as np

from fnm_jax.dictionaries.ridges import ReLU
from fnm_jax.display.canvas import get_or_create_axes
from fnm_jax.domains.box import Interval
from fnm_jax.inputs import arguments
from fnm_jax.networks.network import Network, evaluate_network_jets
from fnm_jax.quadrature.gauss import Gauss
from fnm_jax.theory.networks import NetworkResult, build_bounded_elements
from fnm_jax.theory.target import Target

MIN_EPSILON = 1e-30


class Hat(NetworkResult):
    """The hat function (24) on (−1, 1), as a network of three ReLU neurons.

    Attributes:
        epsilon: the half width of its support.
        value_norm: ‖u‖ in L².
        derivative_norm: ‖u′‖ in L².
        ratio: ‖u′‖ / ‖u‖.
    """

    def __init__(self, epsilon: float) -> None:
        self.epsilon = epsilon
        domain = Interval(-1, 1)
        parameters = np.array([[1, epsilon], [1, 0], [1, -epsilon]])
        network = Network(build_bounded_elements(ReLU(1), domain), parameters, np.array([1.0, -2.0, 1.0]))
        target = Target(lambda x: (epsilon - abs(x[0])).clip(0), domain)
        self.solution = target.build_history([network]).solution(0)
        # The network is linear on each half of its support, so this rule is exact.
        nodes = Gauss(2, 2).interior(Interval(-epsilon, epsilon), np.random.default_rng(0))
        norms = np.sqrt(evaluate_network_jets(network, nodes.points.T, 1) ** 2 @ nodes.weights)
        self.value_norm, self.derivative_norm = map(float, norms)
        self.ratio = self.derivative_norm / self.value_norm

    def __repr__(self) -> str:
        return f"Hat(epsilon {self.epsilon:g}, 3 neurons, ℓ¹ norm 4, ‖u′‖/‖u‖ = {self.ratio:.5g})"

    def plot(self, ax: Any = None) -> Any:
        """Plot the hat function, and return the axes."""
        ax = get_or_create_axes(ax)
        x = np.array([-1, -self.epsilon, 0, self.epsilon, 1])
        ax.plot(x, self(x), label=f"ε = {self.epsilon:g}, ‖u′‖/‖u‖ = {self.ratio:.3g}")
        ax.set(xlabel="x", ylabel="u")
        ax.legend()
        return ax


def bernstein_counterexample(epsilon: float = 0.1) -> Hat:
    """Build the network u = ReLU(x + ε) − 2 ReLU(x) + ReLU(x − ε).

    Args:
        epsilon: the half width ε of the support, at most 1.

    Returns:
        A network with three neurons and Σ|aᵢ| = 4 for every ε, for which ‖u′‖ = (√3/ε) ‖u‖.
    """
    if arguments.validate_number("epsilon", epsilon, minimum=MIN_EPSILON) > 1:
        raise ValueError(f"`epsilon` must be at most 1, so that the support lies in [−1, 1], not {epsilon}.")
    return Hat(float(epsilon))
