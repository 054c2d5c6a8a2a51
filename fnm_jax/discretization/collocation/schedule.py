"""How fast the trial space and the training points of the greedy enrichment grow."""

import dataclasses
import math

import numpy as np

from fnm_jax.context.stagnation import measure_convergence_rate
from fnm_jax.networks.network import CHUNK_SIZE
from fnm_jax.quadrature.graded import MAX_SUBDIVISION_DIMENSION
from fnm_jax.runtime.device_profile import get_device_profile
from fnm_jax.strong_form.sampling import TILE_ROWS, ErrorIndicator


@dataclasses.dataclass
class GreedySchedule:
    """The convergence history, and the sizes that follow from it.

    Attributes:
        dimension: that of the domain.
        granularity: widths are multiples of this.
        forecast_factor: a step aims at this many times the forecast width.
        min_growth: a step multiplies the width by at least this, and by at most 2.
        max_wide_growth: the upper bound from `narrow_neurons` on, where the cost grows as the width cubed.
        narrow_neurons: up to this width, a step costs little more than its validation.
        equations_per_neuron: the least ratio of training equations to neurons.
        overfitting_ratio: that ratio grows by `density_growth`, up to `max_equations_per_neuron`, whenever
            the validation residual is this many times the training residual.
        max_algebraic_order: a rate that has stopped growing counts as algebraic if it is below this order in
            the resolution n^(1/d). Higher ones level off from rounding alone. In 3D, where local
            neurons cost more, it is half of this.
        min_order_growth: on an analytic solution, that order grows by at least this factor in each step.
        min_concentration: a residual counts as local if a twentieth of the interior equations holds this
            fraction of its square.
        costly_neurons: local families are admitted for such a residual if the forecast exceeds this width.
    """

    dimension: int
    granularity: int = CHUNK_SIZE
    forecast_factor: float = 1.1
    min_growth: float = 1.2
    max_wide_growth: float = 1.5
    narrow_neurons: int = 256
    equations_per_neuron: float = 3.0
    max_equations_per_neuron: float = 24.0
    overfitting_ratio: float = 8.0
    density_growth: float = 1.4
    max_algebraic_order: float = 12.0
    min_order_growth: float = 1.1
    min_concentration: float = 0.5
    costly_neurons: int = 2048
    neuron_counts: list[int] = dataclasses.field(default_factory=list)
    residual_norms: list[float] = dataclasses.field(default_factory=list)

    def record(self, neuron_count: int, residual_norm: float, training_norm: float) -> None:
        """Note the result of a step. A result for the last width replaces its own, and keeps the rates."""
        if self.neuron_counts[-1:] == [neuron_count]:
            self.neuron_counts.pop()
            last_norm = self.residual_norms.pop()
            ratio = residual_norm / last_norm if 0 < last_norm < math.inf else 1.0
            self.residual_norms[:] = [ratio * norm for norm in self.residual_norms]
        self.neuron_counts.append(neuron_count)
        self.residual_norms.append(residual_norm)
        if residual_norm > self.overfitting_ratio * training_norm:
            denser = self.density_growth * self.equations_per_neuron
            self.equations_per_neuron = min(self.max_equations_per_neuron, denser)

    def forecast_neurons(self, target_residual_norm: float) -> float:
        """Return the width that reaches this residual, if it falls as exp(−c n^(1/d)) from now on."""
        order = self._measure_order(len(self.neuron_counts))
        if not (order > 0 and target_residual_norm > 0):
            return math.inf
        shortfall = math.log(max(1, min(self.residual_norms) / target_residual_norm))
        return self.neuron_counts[-1] * math.exp(min(20, self.dimension * math.log1p(shortfall / order)))

    def choose_width(self, neuron_count: int, target_residual_norm: float) -> int:
        """Return the width to grow to."""
        max_growth = 2.0 if neuron_count < self.narrow_neurons else self.max_wide_growth
        forecast = self.forecast_factor * self.forecast_neurons(target_residual_norm)
        width = np.clip(forecast, self.min_growth * neuron_count, max_growth * neuron_count)
        unit = self.granularity
        return unit * max(neuron_count // unit + 1, round(width / unit + 0.25))

    def count_tiles(self, neuron_count: int, density_factor: float) -> int:
        """Return the number of training tiles. Few values occur, since each compiles its own kernels."""
        max_equations = get_device_profile().max_matrix_entries / neuron_count
        tiles = min(density_factor * self.equations_per_neuron * neuron_count, max_equations) / TILE_ROWS
        power_of_two = 2 ** max(0, math.ceil(math.log2(tiles)))
        return 3 * power_of_two // 4 if power_of_two >= 4 and tiles <= 0.75 * power_of_two else power_of_two

    def needs_local_families(
        self, indicator: ErrorIndicator, target_residual_norm: float, *, is_resolved: bool
    ) -> bool:
        """Return whether the broad family converges algebraically, or slowly with a local residual.

        `is_resolved` is false while an oscillating solution may only lack resolution.
        """
        step_count = len(self.neuron_counts)
        forecast = self.forecast_neurons(target_residual_norm)
        order = self._measure_order(step_count)
        earlier_order = self._measure_order(step_count - 1)
        is_slow = order < self.max_algebraic_order / 2
        # In 2D a singularity takes a few dozen local neurons, so they are tried on less evidence.
        if self.dimension <= 2 and is_resolved and is_slow and forecast > self.costly_neurons / 4:
            return True
        max_order = self.max_algebraic_order / max(1, self.dimension - 1)
        is_algebraic = order < max_order and order < self.min_order_growth * earlier_order
        if is_algebraic and self.dimension <= MAX_SUBDIVISION_DIMENSION:
            return forecast > self.max_wide_growth * self.neuron_counts[-1] * (self.dimension - 1)
        is_local = indicator.is_concentrated(self.min_concentration)
        return bool(is_local and is_slow and forecast > self.costly_neurons)

    def _measure_order(self, step_count: int) -> float:
        """Return the rate after `step_count` steps, as an order in the resolution n^(1/d)."""
        if step_count < 1:
            return math.nan
        history = self.neuron_counts[:step_count], self.residual_norms[:step_count]
        return self.dimension * measure_convergence_rate(*history)
