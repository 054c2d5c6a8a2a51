"""The base class of dictionaries, and their union."""

import abc
from typing import Any

from fnm_jax.dictionaries.elements import Elements
from fnm_jax.dictionaries.union import build_union
from fnm_jax.domains.domain import Domain


class AbstractDictionary(abc.ABC):
    # Whether its span is known to be dense. If not, the error estimate also searches another dictionary.
    complete: bool = True
    # Whether its elements are analytic, so that high-order quadrature converges quickly.
    analytic: bool = False
    # Whether each element varies along one axis alone.
    axial: bool = False
    # Whether its elements are localized, which suits peaks and corners but not a whole solution.
    local: bool = False

    @property
    def parts(self) -> tuple["AbstractDictionary", ...]:
        return (self,)

    def __or__(self, other: Any) -> "AbstractDictionary":
        return Union(*self.parts, *other.parts) if isinstance(other, AbstractDictionary) else NotImplemented

    @abc.abstractmethod
    def build_elements(self, domain: Domain, derivatives: int, *, bounded: bool) -> Elements:
        """Return the elements on `domain`.

        Args:
            domain: The domain to which the elements are scaled.
            derivatives: The number of weak derivatives required. ValueError is raised if they have fewer.
            bounded: Whether the parameter set must be compact, as an ℓ¹ bound on the coefficients
                requires.
        """


class Union(AbstractDictionary):
    """The elements of several dictionaries: `a | b`."""

    def __init__(self, *parts: AbstractDictionary) -> None:
        self._parts = parts
        self.complete = any(part.complete for part in parts)
        self.analytic = all(part.analytic for part in parts)
        self.axial = all(part.axial for part in parts)

    def __repr__(self) -> str:
        return " | ".join(map(repr, self.parts))

    @property
    def parts(self) -> tuple[AbstractDictionary, ...]:
        return self._parts

    def build_elements(self, domain: Domain, derivatives: int, *, bounded: bool) -> Elements:
        return build_union(
            [part.build_elements(domain, derivatives, bounded=bounded) for part in self.parts], domain
        )
