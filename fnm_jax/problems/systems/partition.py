"""The subdomains and components of a vector-valued or complex function."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fnm_jax.dictionaries.components import ComponentElements, ElasticWaves, PapkovichNeuberElements
from fnm_jax.dictionaries.cosine import cos
from fnm_jax.dictionaries.elements import Elements, RidgeElements
from fnm_jax.dictionaries.scaled import ScaledElements
from fnm_jax.domains.domain import Domain
from fnm_jax.problems.partition import Partition


class ComponentPartition(Partition):
    """One or more subdomains, each of which has `component_count` consecutive point labels.

    Attributes:
        is_complex: whether the two components are the real and the imaginary part.
        couplings: for a displacement, κ of `ElasticElements` in each subdomain. Otherwise None.
    """

    def __init__(
        self,
        domain: Domain,
        subdomains: Sequence[Domain],
        component_count: int,
        *,
        is_complex: bool = False,
        couplings: np.ndarray | None = None,
    ) -> None:
        super().__init__(domain, subdomains)
        self.component_count = component_count
        self.is_complex = is_complex
        self.couplings = couplings

    def labels(self, points: np.ndarray) -> np.ndarray:
        return super().labels(points) if len(self) > 1 else np.zeros(len(points), int)

    def restrict_elements(self, elements: Elements) -> Elements:
        count = self.component_count
        if self.couplings is not None and isinstance(elements, ScaledElements):
            return PapkovichNeuberElements.build(elements, count + 1, self.couplings)
        if self.couplings is not None and isinstance(elements, RidgeElements) and elements.activation is cos:
            return ElasticWaves.build(elements, count, self.couplings)
        return ComponentElements.build(elements, count)


def combine_components(partition: Any, values: Any, axis: int = 0) -> Any:
    """Convert `values`, whose `axis` indexes the real components, to the shape and dtype of the solution.

    That axis is kept for a vector, and removed for a scalar or complex solution.
    """
    if isinstance(partition, ComponentPartition) and not partition.is_complex:
        return values
    get_component = lambda index: values[(slice(None),) * axis + (index,)]
    is_scalar = not isinstance(partition, ComponentPartition)
    return get_component(0) if is_scalar else get_component(0) + 1j * get_component(1)


def describe_values(partition: Any) -> str:
    """Return what kind of function has this `partition`, which may be None, for messages."""
    if not isinstance(partition, ComponentPartition):
        return "a real scalar"
    return (
        "a complex scalar" if partition.is_complex else f"a vector of {partition.component_count} components"
    )
