"""The error that a residual can hide in the nearly resonant modes of an indefinite operator."""

import dataclasses

from fnm_jax.forms.stability import Stability


@dataclasses.dataclass(frozen=True)
class ResonanceBound:
    """A mode at the stability margin m turns a scaled residual r into an error of up to r / 2m.

    Differences of iterates show that mode only once the trial space contains it, so the bound is added.

    Attributes:
        sampled_amplification: amplifications up to this value are left to the differences of iterates.
        min_margin: the margin that is assumed where none could be measured and the data does not excite the
            waves of the operator, so that no iterate would show a resonance.
        mode_spacing_fraction: where the data excites them, the margin is assumed to be this fraction of the
            mean spacing of the eigenvalues.
        max_source_ratio: the solution consists of such waves if the scaled source is below this fraction of
            its norm.
    """

    sampled_amplification: float = 25.0
    min_margin: float = 1e-6
    mode_spacing_fraction: float = 0.1
    max_source_ratio: float = 0.3

    def compute_amplification(
        self, stability: Stability, source_norm: float, solution_norm: float, sampled_constant: float
    ) -> float:
        """Return the L² error per residual norm that must be allowed for.

        Args:
            stability: that of an operator with a negative eigenvalue.
            source_norm: the norm of the scaled interior right-hand side.
            solution_norm: the L² norm of the iterate.
            sampled_constant: the largest ratio of a difference of iterates to the drop in the residual.
        """
        if stability.probed_margin:
            return max(0.0, 0.5 / stability.probed_margin - self.sampled_amplification)
        margin = stability.lower_bound
        shows_waves = source_norm < self.max_source_ratio * solution_norm
        if not margin and (shows_waves or sampled_constant > self.sampled_amplification):
            margin = min(stability.margin, self.mode_spacing_fraction / stability.mode_count)
        return max(0.0, 0.5 / max(margin, self.min_margin) - self.sampled_amplification)

    def compute_weak_amplification(self, stability: Stability) -> float:
        """Return the factor by which the error of the weak form may exceed its hierarchical estimate."""
        if not stability.mode_count and not stability.has_small_margin:
            return 1.0
        margin = stability.probed_margin or max(stability.lower_bound, self.min_margin)
        return max(1.0, 0.5 / margin / self.sampled_amplification)
