"""This quadrature rule is adapted to the subdomains and the singularities of one network."""

import copy
from collections.abc import Sequence
from typing import Self

import numpy as np

from fnm_jax.domains.domain import Chart, Domain
from fnm_jax.networks.network import Network, split_by_family
from fnm_jax.quadrature.automatic import AutomaticRule, build_reference_rule
from fnm_jax.quadrature.gauss import Gauss
from fnm_jax.quadrature.graded import RefinementCenters, Subdivision
from fnm_jax.quadrature.monte_carlo import Sobol
from fnm_jax.quadrature.rule import Nodes, Rule, concatenate_nodes
from fnm_jax.solution.aligned_rule import build_aligned_rule

# A graded rule has this many Gauss nodes per axis in each cell, by level of refinement.
GRADED_NODE_COUNTS = {-1: 5, 0: 6, 1: 9, 2: 13}
MAX_LEVEL = max(GRADED_NODE_COUNTS)
UNIFORM_NODE_COUNT = 5
# A graded rule uses Gauss nodes only if it has at most this many at level 0.
MAX_GAUSS_POINTS = 2**19
# Any other rule has about this many points at level 0, and four times as many at each further level.
BASE_POINT_COUNT = 2**16
# With more neurons per axis than this, the cells shrink in proportion.
REFERENCE_NEURONS_PER_AXIS = 12
# This fraction of the measure is left unresolved around a singularity.
UNRESOLVED_MEASURE_FRACTION = 1e-11


class SolutionAdaptedRule(Rule):
    """The rule treats each subdomain separately, and is graded toward the singularities of the neurons.

    Args:
        network: the network to integrate.
        jump_points: boundary points at which the integrand is discontinuous, of shape (points, d).
    """

    def __init__(self, network: Network, jump_points: np.ndarray | None = None) -> None:
        self._network = network
        self._jump_points = jump_points
        aligned_rule = build_aligned_rule(network)
        self.is_aligned = aligned_rule is not None
        self._uniform_rule = aligned_rule or build_reference_rule(len(network.coefficients))[0]
        self._allows_grading = True
        self._graded_node_count: int | None = GRADED_NODE_COUNTS[0]
        self._graded_sobol_count = BASE_POINT_COUNT
        # All derived rules share this cache, whose key is a subdomain index or "boundary", and the domain.
        self._subdivisions = dict[tuple[int | str, Domain], Subdivision]()

    def at_level(self, level: int, variant: int = 0) -> Self:
        """Return a rule with about 4^`level` times as many points. Variant 1 has a lower graded order."""
        rule = copy.copy(self)
        # The subdomains share the additional points.
        subdomain_count = 1 if self._network.subdomains is None else len(self._network.subdomains.subdomains)
        growth = 4.0**level if level <= 0 else max(2**level, 4**level // subdomain_count)
        rule._graded_node_count = GRADED_NODE_COUNTS[level] - variant
        rule._graded_sobol_count = int(growth * BASE_POINT_COUNT)
        if level:
            rule._uniform_rule = AutomaticRule(rule._graded_sobol_count, UNIFORM_NODE_COUNT)
        rule._uniform_rule = build_aligned_rule(self._network, level, variant) or rule._uniform_rule
        return rule

    def without_grading(self) -> Self:
        """Return a rule that ignores the singularities."""
        rule = copy.copy(self)
        rule._allows_grading = False
        return rule

    def with_tensor_rule(self, node_count: int) -> Self:
        """Return a rule with `node_count` Gauss nodes per axis in each cell of each chart."""
        rule = self.without_grading()
        rule._uniform_rule = Gauss(1, node_count)
        return rule

    def with_sobol_points(self, point_count: int) -> Self:
        """Return an unbiased randomized rule, whose subdomains share about `point_count` Sobol points."""
        rule = copy.copy(self)
        if self._network.subdomains is not None:
            point_count >>= len(self._network.subdomains.subdomains).bit_length() - 1
        rule._uniform_rule = Sobol(point_count)
        rule._graded_node_count = None
        rule._graded_sobol_count = point_count
        return rule

    def list_interior_charts(self, domain: Domain) -> list[Chart]:
        """Return the interior charts of all subdomains."""
        return [chart for subdomain in self._get_subdomains(domain) for chart in subdomain.interior_charts()]

    def is_masked(self, domain: Domain) -> bool:
        """Return whether any chart has parts cut away, which leaves Gauss rules without an order."""
        return any(chart.masked for chart in self.list_interior_charts(domain))

    def is_graded(self, domain: Domain) -> bool:
        """Return whether any neuron has a singularity."""
        indices = range(len(self._get_subdomains(domain)))
        return any(len(self._find_singularities(domain, index)) for index in indices)

    def interior(self, domain: Domain, rng: np.random.Generator | None = None) -> Nodes:
        """Return the interior nodes. Without `rng`, every call gives the same ones."""
        rng = rng or build_reference_rule(0)[1]
        subdomain_nodes = []
        for index, subdomain in enumerate(self._get_subdomains(domain)):
            singularities = self._find_singularities(domain, index)
            if len(singularities) and self._allows_grading:
                nodes = self._build_graded_nodes(
                    index, subdomain.interior_charts(), singularities, domain, rng
                )
            else:
                nodes = self._uniform_rule.interior(subdomain, rng)
            subdomain_nodes.append(nodes)
        return concatenate_nodes(subdomain_nodes)

    def boundary(self, domain: Domain, rng: np.random.Generator | None = None) -> Nodes:
        """Return the boundary nodes. Without `rng`, every call gives the same ones."""
        rng = rng or build_reference_rule(0)[1]
        subdomains = self._get_subdomains(domain)
        singularities = [self._find_singularities(domain, index) for index in range(len(subdomains))]
        jump_points = [subdomain.find_corners().points for subdomain in subdomains if len(subdomains) > 1]
        if self._jump_points is not None:
            jump_points.append(self._jump_points)
        # A discontinuity is a singularity of width zero.
        singularities += [
            np.pad(points[:, : domain.dimension], [(0, 0), (0, 1)]) for points in jump_points if len(points)
        ]
        if domain.dimension == 1 or not self._allows_grading or not any(map(len, singularities)):
            return self._uniform_rule.boundary(domain, rng)
        return self._build_graded_nodes(
            "boundary", domain.boundary_charts(), np.vstack(singularities), domain, rng
        )

    def _get_subdomains(self, domain: Domain) -> Sequence[Domain]:
        return [domain] if self._network.subdomains is None else self._network.subdomains.subdomains

    def _find_singularities(self, domain: Domain, subdomain_index: int) -> np.ndarray:
        """Return one row for each singularity of a subdomain's neurons: its d coordinates and its width."""
        singularities = [np.zeros((0, domain.dimension + 1))]
        for subnetwork in split_by_family(self._network):
            rows = subnetwork.elements.get_singular_points(
                np.asarray(subnetwork.parameters, float), subdomain_index
            )
            if rows is not None:
                singularities.append(rows)
        return np.vstack(singularities)

    def _build_graded_nodes(
        self,
        key: int | str,
        charts: Sequence[Chart],
        singularities: np.ndarray,
        domain: Domain,
        rng: np.random.Generator,
    ) -> Nodes:
        if (key, domain) not in self._subdivisions:
            self._subdivisions[key, domain] = self._build_subdivision(charts, singularities, domain)
        subdivision = self._subdivisions[key, domain]
        suits_gauss = (
            domain.dimension < 3
            and not any(chart.masked for chart in charts)
            and len(subdivision) * GRADED_NODE_COUNTS[0] ** subdivision.axes <= MAX_GAUSS_POINTS
        )
        if suits_gauss and self._graded_node_count is not None:
            return subdivision.build_gauss_nodes(self._graded_node_count)
        return subdivision.sample_nodes(self._graded_sobol_count, rng)

    def _build_subdivision(
        self, charts: Sequence[Chart], singularities: np.ndarray, domain: Domain
    ) -> Subdivision:
        neurons_per_axis = len(self._network.coefficients) ** (1 / domain.dimension)
        length_scale = domain.half_diagonal / max(1, neurons_per_axis / REFERENCE_NEURONS_PER_AXIS)
        min_width = UNRESOLVED_MEASURE_FRACTION ** (1 / len(charts[0].lengths)) * length_scale
        centers = RefinementCenters(singularities[:, :-1], np.maximum(singularities[:, -1], min_width))
        chart_quotas = np.full(len(charts), len(singularities) / len(charts))
        return Subdivision(charts, chart_quotas, centers, float(length_scale))
