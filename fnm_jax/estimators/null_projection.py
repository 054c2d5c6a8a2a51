"""The L² projection of a system's iterate on its null space, with the error of that quadrature."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from fnm_jax.networks.network import Network, sum_network_jets
from fnm_jax.problems.partition import Partition
from fnm_jax.quadrature.automatic import AutomaticRule
from fnm_jax.quadrature.rule import concatenate_nodes
from fnm_jax.strong_form.systems.null_space import NullModes


@dataclasses.dataclass(frozen=True)
class NullSpaceProjection:
    """Projects on finer and finer rules, until two of them agree.

    Attributes:
        rules: the rules for each subdomain, in the order in which they are tried.
        tolerance_fraction: the quadrature error may be this fraction of the solve's tolerance.
    """

    modes: NullModes
    partition: Partition | None
    rng: np.random.Generator
    rules: tuple[AutomaticRule, ...] = tuple(AutomaticRule(2**power, 16) for power in (11, 13, 15, 17))
    tolerance_fraction: float = 0.1

    def compute_correction(self, networks: Sequence[Network], tolerance: float) -> tuple[Network, float]:
        """Return the network that makes the sum of `networks` orthogonal to the modes, and its L² error."""
        subdomains = self.partition.subdomains if self.partition else [self.modes.domain]
        amplitudes, error = np.full(len(self.modes.coefficients), np.nan), np.inf
        for rule in self.rules:
            nodes = concatenate_nodes(rule.interior(subdomain, self.rng) for subdomain in subdomains)
            values = sum_network_jets(networks, nodes.points.T, 0).reshape(-1, len(nodes.points))
            amplitudes, previous_amplitudes = self.modes.fit_amplitudes(nodes, values), amplitudes
            change = np.tensordot(amplitudes - previous_amplitudes, self.modes.evaluate(nodes.points), 1)
            error = float(np.sqrt((change**2).sum(axis=0) @ nodes.weights))
            if error <= self.tolerance_fraction * tolerance:
                break
        return self.modes.build_correction(amplitudes, self.partition), error
