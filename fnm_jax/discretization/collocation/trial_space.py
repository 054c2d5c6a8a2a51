"""The families of neurons that a collocation solve draws from, and the points that resolve them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from fnm_jax.context.solve_context import SolveContext
from fnm_jax.dictionaries.elements import Elements
from fnm_jax.dictionaries.families import is_same_family
from fnm_jax.dictionaries.fundamental_solutions import FundamentalSolutions
from fnm_jax.enrichment.proposals import Proposal, RandomFeatureProposal, detach_labels
from fnm_jax.networks.network import Network, split_by_family, sum_network_jets
from fnm_jax.strong_form.analysis import StrongFormAnalysis

# The source of a point load is softened by one machine epsilon, of float32 or of float64.
LOAD_SOFTENINGS = 2.0**-23, 2.0**-52


class TrialSpace:
    """The neurons so far, by family.

    Attributes:
        families: the first extends over whole subdomains, and begins with their constants.
        proposals: the proposal of each family that may still gain neurons, by its index.
        parameters: for each family, one row for each of its neurons.
        coefficients: for each family, those of the current iterate.
        loads: the fundamental solutions of the point loads, which every iterate includes.
    """

    def __init__(
        self, context: SolveContext, strong_form: StrongFormAnalysis, broad: RandomFeatureProposal
    ) -> None:
        self._partition = strong_form.partition
        self._start = context.start
        self.broad_proposal = broad
        self.families: list[Elements] = []
        self.proposals: dict[int, Proposal] = {}
        self.parameters: list[np.ndarray] = []
        self.coefficients: list[np.ndarray] = []
        self.loads: tuple[Network, ...] = ()
        self.add_proposal(broad)
        if context.start:
            self.replace_neurons(self._split_without_loads(context.start.network))
        else:
            self.set_parameters([broad.build_constants(context.rng)])

    @property
    def neuron_count(self) -> int:
        """The width of the current iterate, with the sources of its point loads."""
        return sum(map(len, self.parameters)) + sum(len(network.coefficients) for network in self.loads)

    def add_proposal(self, proposal: Proposal) -> int:
        """Let a family gain neurons from `proposal`, and return the family's index."""
        index = self._find_or_add_family(proposal.elements)
        self.proposals[index] = proposal
        return index

    def add_neurons(self, elements: Elements, parameters: np.ndarray) -> None:
        """Add those of these neurons that the trial space lacks, without any selection."""
        index = self._find_or_add_family(elements)
        known_rows = {row.tobytes() for row in self.parameters[index]}
        is_new = [row.tobytes() not in known_rows for row in parameters]
        self.parameters[index] = np.vstack([self.parameters[index], parameters[is_new]])
        self.coefficients = self.pad_coefficients(self.coefficients)

    def set_parameters(self, parameters: Sequence[np.ndarray]) -> None:
        """Replace the neurons by more of them, which keeps the current iterate."""
        self.parameters = list(parameters)
        self.coefficients = self.pad_coefficients(self.coefficients)

    def pad_coefficients(self, coefficients: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return the coefficients of an earlier iterate, with a zero for each later neuron."""
        pairs = zip(coefficients, self.parameters, strict=True)
        return [np.pad(values, (0, len(rows) - len(values))) for values, rows in pairs]

    def build_networks(self, coefficients: Sequence[np.ndarray]) -> tuple[Network, ...]:
        """Return one network for each family, which add up to the iterate with these coefficients."""
        fields = zip(self.families, self.parameters, self.pad_coefficients(coefficients), strict=True)
        return self._add_loads([Network(*field, self._partition) for field in fields])

    def evaluate_jets(self, points: np.ndarray, order: int) -> np.ndarray:
        """Return the jets of the current iterate at `points`, of shape (d, n)."""
        return sum_network_jets(self.build_networks(self.coefficients), points, order)

    def build_base_networks(self) -> tuple[Network, ...]:
        """Return the iterate without any neuron but the point loads."""
        return Network(self.families[0], self.parameters[0][:0], np.zeros(0), self._partition), *self.loads

    def replace_neurons(self, networks: Sequence[Network]) -> None:
        """Make the sum of `networks`, which have one family each, the current iterate and the trial space."""
        self.parameters = [parameters[:0] for parameters in self.parameters]
        self.coefficients = [coefficients[:0] for coefficients in self.coefficients]
        for part in networks:
            index = self._find_or_add_family(part.elements)
            self.parameters[index] = np.vstack([self.parameters[index], part.parameters])
            self.coefficients[index] = np.append(self.coefficients[index], part.coefficients)

    @property
    def start_iterates(self) -> list[tuple[Network, ...]]:
        """The history of a warm start, with this problem's point loads. No residual would show wrong ones."""
        networks = [*self._start.history, self._start.network] if self._start else []
        return [self._add_loads(self._split_without_loads(network)) for network in networks]

    def _split_without_loads(self, network: Network) -> list[Network]:
        parts = []
        for part in split_by_family(network):
            family, parameters, _ = detach_labels(part.elements, np.asarray(part.parameters))
            is_kept: Any = slice(None)
            if isinstance(family, FundamentalSolutions):
                softenings = parameters[:, len(family.center), None]
                is_kept = ~np.isclose(softenings, LOAD_SOFTENINGS, rtol=1e-4, atol=0).any(axis=1)
            parts.append(
                Network(part.elements, part.parameters[is_kept], part.coefficients[is_kept], self._partition)
            )
        return parts

    def _add_loads(self, networks: list[Network]) -> tuple[Network, ...]:
        for loads in self.loads:
            matches = (
                i for i, network in enumerate(networks) if is_same_family(network.elements, loads.elements)
            )
            index = next(matches, None)
            if index is None:
                networks.append(loads)
            else:
                parameters = np.vstack([networks[index].parameters, loads.parameters])
                coefficients = np.append(networks[index].coefficients, loads.coefficients)
                networks[index] = dataclasses.replace(loads, parameters=parameters, coefficients=coefficients)
        return tuple(networks)

    def _find_or_add_family(self, elements: Elements) -> int:
        for index, family in enumerate(self.families):
            if is_same_family(family, elements):
                return index
        self.families.append(elements)
        self.parameters.append(np.zeros((0, len(elements.manifold.get_step_scales(1)))))
        self.coefficients.append(np.zeros(0))
        return len(self.families) - 1
