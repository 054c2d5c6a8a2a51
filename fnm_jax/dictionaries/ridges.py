"""Ridge dictionaries: functions of ω·x + b."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from fnm_jax.dictionaries.cosine import cos
from fnm_jax.dictionaries.dictionary import AbstractDictionary
from fnm_jax.dictionaries.elements import Elements, RidgeElements
from fnm_jax.dictionaries.manifolds import FreeRidge, SphereAndBias
from fnm_jax.domains.domain import Domain
from fnm_jax.inputs import arguments
from fnm_jax.runtime.arrays import Array

# The default bound on (ω, b), in the coordinates of the unit ball, where a compact set is required.
DEFAULT_BOUND = 20.0


@dataclasses.dataclass(frozen=True)
class RectifiedPower:
    """The activation max(0, z)^k. Instances with equal `k` compare equal, so they share compiled code."""

    k: int

    def __call__(self, z: Array) -> Array:
        return jnp.where(z > 0, z**self.k, 0.0)


class ReLU(AbstractDictionary):
    """max(0, ω·x + b)^k with |ω| = 1 and |b| ≤ 2, on the domain mapped into the unit ball.

    k = 0 is the Heaviside function. `directions="axes"` restricts ω to ±eᵢ.
    """

    def __init__(self, k: int = 1, directions: str = "sphere") -> None:
        self.k = arguments.validate_integer("k", k, minimum=0)
        self.directions = arguments.validate_choice("directions", directions, ("sphere", "axes"))
        self.axial = directions == "axes"
        self.complete = not self.axial

    def __repr__(self) -> str:
        return f"ReLU({self.k})" if self.complete else f"ReLU({self.k}, directions='axes')"

    def build_elements(self, domain: Domain, derivatives: int, *, bounded: bool) -> Elements:
        if self.k < derivatives:
            raise ValueError(
                f"`dictionary` {self} is not smooth enough for order {2 * derivatives}: "
                f"use ReLU({derivatives}) or a higher power."
            )
        manifold = SphereAndBias(domain.center, domain.scale, self.axial)
        jump_order = self.k if self.k == derivatives else None
        return RidgeElements(
            manifold, RectifiedPower(self.k), domain.center, domain.scale, jump_order=jump_order
        )


class FreeRidgeDictionary(AbstractDictionary):
    """σ(ω·x + b) at every scale. `bounds` confines each of ω and b, in the user's own coordinates."""

    activation: Callable[[Array], Array]
    decay = 0.0
    analytic = True

    def __init__(self, bounds: float | None = None) -> None:
        self.bounds = None if bounds is None else arguments.validate_positive("bounds", bounds)
        if bounds is not None:
            self.complete = False

    def __repr__(self) -> str:
        return f"{type(self).__name__}({'' if self.bounds is None else f'bounds={self.bounds}'})"

    def build_elements(self, domain: Domain, derivatives: int, *, bounded: bool) -> Elements:
        if self.bounds is None:
            center = domain.center
            scale = domain.scale
            bound = DEFAULT_BOUND if bounded else np.inf
        else:
            center = np.zeros(domain.dimension)
            scale = np.ones(domain.dimension)
            bound = self.bounds
        standard_deviation = domain.scale / scale / np.sqrt(domain.dimension + 2)
        manifold = FreeRidge(center, scale, standard_deviation, np.asarray(bound))
        return RidgeElements(manifold, self.activation, center, scale, self.decay)


class Sigmoid(FreeRidgeDictionary):
    """1 / (1 + exp(−ω·x − b))."""

    activation = staticmethod(jax.nn.sigmoid)


class Tanh(FreeRidgeDictionary):
    """tanh(ω·x + b)."""

    activation = staticmethod(jnp.tanh)


class Fourier(FreeRidgeDictionary):
    """cos(ω·x + b), times the Barron weight (1 + |ω|)^−smoothness."""

    activation = staticmethod(cos)

    def __init__(self, smoothness: float = 0, bounds: float | None = None) -> None:
        super().__init__(bounds)
        self.decay = arguments.validate_number("smoothness", smoothness, minimum=0)

    def __repr__(self) -> str:
        return f"Fourier(smoothness={self.decay}, bounds={self.bounds})"


class Power(FreeRidgeDictionary):
    """The ridges (ω·x + b)^k, which span the polynomials of degree k."""

    def __init__(self, k: int) -> None:
        super().__init__()
        self.activation = PlainPower(k)


@dataclasses.dataclass(frozen=True)
class PlainPower:
    k: int

    def __call__(self, z: Array) -> Array:
        return z**self.k
