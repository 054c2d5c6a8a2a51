"""Source terms: distributed sources and point loads."""

from typing import Any

import numpy as np

from fnm_jax.domains.domain import Domain
from fnm_jax.domains.traced import TracedDomain
from fnm_jax.inputs import arguments, data
from fnm_jax.inputs.data import Data
from fnm_jax.problems.pytrees import PytreeNode
from fnm_jax.runtime.jaxpr import eval_context


class PointLoad(PytreeNode):
    """The source strength · δ(x − position). `position` may lie on the boundary."""

    _data_fields = ("strength",)

    def __init__(self, position: Any, strength: float) -> None:
        self._coordinates = tuple(arguments.validate_vector("position", position).tolist())
        self.strength = arguments.validate_traceable("strength", strength, arguments.validate_number)

    @property
    def position(self) -> np.ndarray:
        return np.array(self._coordinates)

    def __repr__(self) -> str:
        return f"PointLoad({self.position.tolist()}, {self.strength})"


def split_sources(name: str, source: Any, domain: Domain) -> tuple[tuple[Data, ...], tuple[PointLoad, ...]]:
    """Validate one source or a list of them, and split it into distributed sources and point loads."""
    entries = source if isinstance(source, list | tuple) else [source]
    loads = tuple(entry for entry in entries if isinstance(entry, PointLoad))
    for load in loads:
        if isinstance(domain, TracedDomain):
            raise TypeError(f"A PointLoad in `{name}` needs a `domain` whose size is not traced.")
        if len(load.position) != domain.dimension:
            raise ValueError(f"`position` of {load} in `{name}` must have {domain.dimension} coordinates.")
        with eval_context():
            is_inside = np.asarray(domain.contains(load.position[None])).all()
        if not is_inside:
            raise ValueError(f"`position` of {load} in `{name}` lies outside the domain.")
    distributed = (entry for entry in entries if not isinstance(entry, PointLoad))
    return tuple(data.validate_complex_data(name, entry) for entry in distributed), loads
