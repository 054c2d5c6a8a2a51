"""A sequence of networks of increasing width that approximate one function."""

from typing import Any

import numpy as np

from fnm_jax.dictionaries.elements import Elements
from fnm_jax.display.canvas import get_or_create_axes
from fnm_jax.solution.solution import History
from fnm_jax.theory.networks import NetworkResult, coefficient_norm, get_relu_power, is_axis_aligned
from fnm_jax.theory.rates import SAMPLING_ORDER, relu_order
from fnm_jax.theory.study import Study

NORM_LABEL = "ℓ¹ norm"


class Approximation(Study, NetworkResult):
    """A study of absolute L² errors against the neuron count. Calling it evaluates `solution`.

    Attributes:
        solution: the network with the most neurons.
        history: all the networks; `history.at(n)` selects one by its neuron count.
        norms: Σ|aᵢ| of each network, of shape (rows,).
    """

    def __init__(
        self,
        history: History,
        predicted: float | None,
        bounds: dict[str, np.ndarray] | None = None,
        errors: Any = None,
    ) -> None:
        solutions = [history.solution(row) for row in range(len(history.neurons))]
        self.history = history
        self.solution = solutions[-1]
        self.norms = np.array([coefficient_norm(solution) for solution in solutions])
        errors = np.sqrt(2 * history.energy) if errors is None else errors
        columns = {NORM_LABEL: self.norms}
        super().__init__("neurons", history.neurons, "L2 error", errors, predicted, bounds, columns)

    def plot_norms(self, ax: Any = None) -> Any:
        """Plot Σ|aᵢ| against the neuron count, and return the axes."""
        ax = get_or_create_axes(ax)
        ax.plot(self.sizes, self.norms, "o-")
        self._configure_axes(ax, f"{NORM_LABEL} of the coefficients", self.norms)
        return ax


def get_approximation_order(elements: Elements, dimension: int, m: int = 0) -> float | None:
    """Return the best approximation order in Hᵐ on the elements' variation space, or None if m > k."""
    k = get_relu_power(elements)
    if k is None:
        return SAMPLING_ORDER
    return relu_order(k, 1 if is_axis_aligned(elements) else dimension, m) if m <= k else None
