"""Elements defined in y = (x − center) / radius, which maps the domain isotropically into the unit ball."""

import abc
from typing import Self

import numpy as np

from fnm_jax.dictionaries.elements import Elements
from fnm_jax.dictionaries.manifolds import build_fixed_manifold
from fnm_jax.domains.domain import Domain
from fnm_jax.runtime.arrays import Array


class ScaledElements(Elements):
    center: Array
    radius: Array

    @staticmethod
    @abc.abstractmethod
    def parameter_count(dimension: int) -> int:
        """Return the number of parameters of an element on a domain of this `dimension`."""

    @classmethod
    def from_ball(cls, center: np.ndarray, radius: np.ndarray) -> Self:
        """Return the elements for a ball, with parameters that are prescribed and not optimized."""
        return cls(build_fixed_manifold(cls.parameter_count(len(center))), center, radius)

    @classmethod
    def from_domain(cls, domain: Domain) -> Self:
        """Return the elements for the ball that circumscribes the bounding box of `domain`."""
        return cls.from_ball(domain.center, np.asarray(domain.half_diagonal))

    def _map_to_unit_ball(self, points: Array) -> Array:
        return (points - self.center[:, None]) / self.radius
