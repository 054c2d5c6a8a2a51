"""The neurons of a shared basis, from which a member's coefficients make its solution."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from fnm_jax.discretization.collocation.discretization import CollocationDiscretization
from fnm_jax.domains.domain import Domain
from fnm_jax.networks.chunked import ChunkedNetwork, NeuronSet
from fnm_jax.networks.network import Subdomains
from fnm_jax.runtime.arrays import Array
from fnm_jax.solution.traced import TracedSolution, TracedSolutionState
from fnm_jax.solvers.options import SolveOptions


@dataclasses.dataclass(frozen=True, eq=False)
class SharedTrialSpace:
    """What the solutions of all members have in common. Its arrays are NumPy's, so `vmap` stacks none.

    Attributes:
        neurons: one set for each family.
        equation_count, step_count: what `stats` reports.
    """

    neurons: tuple[NeuronSet, ...]
    domain: Domain
    partition: Subdomains | None
    equation_count: int
    step_count: int
    options: SolveOptions

    @property
    def neuron_count(self) -> int:
        return sum(len(parameters) for _, parameters in self.neurons)

    def build_solution(
        self, coefficients: Array, error_estimate: Array, result: Array, problem: Any = None
    ) -> TracedSolution:
        """Return the solution of one member, or of several if the arrays have a first axis of members.

        Args:
            coefficients: those of the neurons, in order of family.
            error_estimate, result: as in `MemberSolutions`.
            problem: the member's problem, which `flux` and `moments` need.
        """
        networks, start = [], 0
        for elements, parameters in self.neurons:
            part = coefficients[..., start : start + len(parameters)]
            network = ChunkedNetwork.from_parameters(elements, parameters, part)
            networks.append(dataclasses.replace(network, coefficients=jnp.asarray(network.coefficients)))
            start += len(parameters)
        counts = self.neuron_count, self.equation_count, self.step_count
        diagnostics = error_estimate, result, *(np.full(np.shape(result), count) for count in counts)
        arrays: list[Any] = [*map(jnp.asarray, diagnostics)]
        return TracedSolution.of(
            TracedSolutionState(networks, *arrays),
            self.domain,
            self.partition,
            problem,
            throw=self.options.throw,
            rtol=self.options.criteria.rtol,
            formulation=CollocationDiscretization.formulation,
        )
