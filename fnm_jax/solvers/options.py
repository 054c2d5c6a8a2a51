"""The validated options of one solve."""

import dataclasses
from typing import Any

from jax.sharding import Mesh

from fnm_jax.context.criteria import StoppingCriteria, build_stopping_criteria
from fnm_jax.context.methods import MAX_RELAXED_NEURONS, Method, RelaxedGreedy
from fnm_jax.dictionaries.dictionary import AbstractDictionary
from fnm_jax.inputs import arguments
from fnm_jax.quadrature.rule import Rule
from fnm_jax.runtime.device_profile import get_device_profile
from fnm_jax.runtime.devices import build_device_mesh
from fnm_jax.solution.solution import Solution


@dataclasses.dataclass(frozen=True)
class SolveOptions:
    """The arguments of `solve`, which documents them. None selects the default; `mesh` holds `devices`."""

    criteria: StoppingCriteria
    dictionary: AbstractDictionary | None = None
    method: Method | None = None
    quadrature: Rule | None = None
    start: Solution | None = None
    time_limit: float | None = None
    keep: str = "best"
    key: Any = 0
    progress: bool | None = None
    throw: bool = True
    mesh: Mesh | None = None

    def __post_init__(self) -> None:
        arguments.validate_instance(
            "dictionary", self.dictionary, AbstractDictionary | None, "a dictionary such as ReLU(3)"
        )
        arguments.validate_instance(
            "method", self.method, Method | None, "OrthogonalGreedy() or RelaxedGreedy()"
        )
        arguments.validate_instance("quadrature", self.quadrature, Rule | None, "a rule such as Sobol(4096)")
        arguments.validate_instance("start", self.start, Solution | None, "an earlier solution")
        arguments.validate_choice("keep", self.keep, ("best", "last"))
        arguments.validate_choice("progress", self.progress, (None, True, False))
        arguments.validate_choice("throw", self.throw, (True, False))
        if self.time_limit is not None:
            arguments.validate_positive("time_limit", self.time_limit)

    @property
    def chosen(self) -> list[str]:
        """The names of the options with which the user has overridden the automatic choice of method."""
        values = {"dictionary": self.dictionary, "method": self.method, "quadrature": self.quadrature}
        return [name for name, value in (values | {"devices": self.mesh}).items() if value is not None]


def get_max_neurons(method: Method | None) -> int:
    """Return the largest valid value of `neurons` for `method` on the default device."""
    return MAX_RELAXED_NEURONS if isinstance(method, RelaxedGreedy) else get_device_profile().max_neurons


def validate_options(
    rtol: Any = None,
    atol: Any = None,
    norm: Any = "L2",
    neurons: Any = None,
    devices: Any = None,
    **other_options: Any,
) -> SolveOptions:
    """Validate the keyword arguments of `solve`, and apply their defaults."""
    criteria = build_stopping_criteria(
        rtol, atol, norm, neurons, get_max_neurons(other_options.get("method"))
    )
    return SolveOptions(
        criteria, mesh=None if devices is None else build_device_mesh(devices), **other_options
    )
