"""The representation of a function as a network."""

from typing import Any

import numpy as np

from fnm_jax.dictionaries.elements import RidgeElements
from fnm_jax.display.canvas import get_or_create_axes
from fnm_jax.networks.network import Network
from fnm_jax.theory.networks import NetworkResult, coefficient_norm, get_network, get_relu_power
from fnm_jax.theory.target import Target


class Representation(NetworkResult):
    """A network that represents a function. Calling it evaluates `solution`, and `float` returns `norm`.

    Attributes:
        solution: the network.
        norm: Σ|aᵢ|.
        error: the L² error relative to ‖f − mean f‖, on validation points not used in the construction.
    """

    _repr_attributes: tuple[str, ...] = ("norm",)

    def __init__(self, target: Target, network: Network) -> None:
        self.solution = target.build_history([network]).solution(0)
        self.norm = coefficient_norm(self.solution)
        self.error = self.solution.error_estimate

    def __float__(self) -> float:
        return self.norm

    def __repr__(self) -> str:
        norms = ", ".join(f"{name} {getattr(self, name):.5g}" for name in self._repr_attributes)
        return f"{type(self).__name__}({norms}, {self.solution.neurons} neurons, error {self.error:.1e})"

    def plot(self, ax: Any = None) -> Any:
        """Plot each coefficient against its neuron's last parameter (a 1D ReLU's knot); return the axes."""
        ax = get_or_create_axes(ax)
        network = get_network(self)
        parameters = np.asarray(network.parameters)
        positions = parameters[:, -1]
        label = "bias b" if isinstance(network.elements, RidgeElements) else "last parameter"
        if get_relu_power(network.elements) is not None and parameters.shape[1] == 2:
            positions = -positions * parameters[:, 0]
            label = "knot, in the unit ball"
        ax.axhline(0, color="black", linewidth=0.5)
        ax.vlines(positions, 0, network.coefficients, linewidth=0.7)
        ax.plot(positions, network.coefficients, ".")
        ax.set(xlabel=label, ylabel="coefficient")
        return ax
