"""The Kirchhoff plate problem."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fnm_jax.domains.domain import Domain
from fnm_jax.inputs import arguments
from fnm_jax.inputs.data import Data
from fnm_jax.problems.elliptic import Elliptic
from fnm_jax.runtime.arrays import is_traced, xp


class Plate(Elliptic):
    """The minimization of ∫½D[(1 − ν)|D²u|² + ν(Δu)²] − load · u, with D = `rigidity` and ν = `poisson`.

    `Dirichlet` is a simply supported edge, `Clamped` a clamped one, and an edge with no condition is free.
    """

    _data_fields = (*Elliptic._data_fields, "poisson")
    source_name = "load"
    diffusion_name = "rigidity"

    def __init__(
        self, domain: Domain, load: Data = 0, *, rigidity: Data, poisson: float, boundary: Any
    ) -> None:
        if isinstance(domain, Domain) and domain.dimension != 2:
            raise ValueError(
                f"`domain` of a Plate must have 2 dimensions, not {domain.dimension}. "
                "A beam is Elliptic with order=4."
            )
        if isinstance(rigidity, Mapping):
            raise TypeError("`rigidity` must be a number or a function of the point, not a mapping.")
        super().__init__(domain, load, order=4, diffusion=rigidity, boundary=boundary)
        self.poisson = arguments.validate_traceable("poisson", poisson, arguments.validate_number)
        is_admissible = (self.poisson > -1) & (self.poisson <= 0.5)
        if is_traced(is_admissible):
            self.poisson = xp.where(is_admissible, self.poisson, np.nan)
        elif not is_admissible:
            raise ValueError(f"`poisson` must be above -1 and at most 0.5, not {poisson}.")

    def sample_diffusion_factor(self, points: np.ndarray) -> np.ndarray:
        # The partials are ∂₀², ∂₀∂₁ and ∂₁².
        ratio = self.poisson
        material_factor = xp.array([[1, 0, ratio], [0, (1 - ratio) ** 0.5, 0], [0, 0, (1 - ratio**2) ** 0.5]])
        return material_factor[:, :, None] * super().sample_diffusion_factor(points)[None]
