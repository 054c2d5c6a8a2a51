"""This module holds the result of `solve_eigenproblem`."""

import dataclasses
import os
from typing import Any

from fnm_jax.runtime.arrays import Array
from fnm_jax.solution.records import Result
from fnm_jax.solution.solution import Solution


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Eigenpairs:
    """Eigenvalues in ascending order, each repeated by its multiplicity, and their eigenfunctions.

    Attributes:
        values: shape (count,).
        functions: one solution for each value. They are orthonormal in the mass. The `error_estimate` of
            each is that of the function, which is usually far above that of its eigenvalue.
        error_estimate: the largest estimated relative error of an eigenvalue.
        result: why the solve ended.
    """

    values: Array
    functions: tuple[Solution, ...]
    error_estimate: float
    result: Result = Result.successful

    @property
    def neurons(self) -> int:
        """The largest neuron count of an eigenfunction."""
        return max(function.neurons for function in tuple.__iter__(self.functions))

    def __repr__(self) -> str:
        return (
            f"Eigenpairs({len(self.functions)} values, {self.neurons} neurons, "
            f"error estimate {self.error_estimate:.1e}, {self.result.name})"
        )

    def plot(self, axs: Any = None, **options: Any) -> Any:
        """Plot each eigenfunction on one of `axs`, and return those axes. See `Solution.plot` for `options`."""
        from fnm_jax.plots.sequences import plot_modes  # a higher layer, which also loads matplotlib

        return plot_modes(self, axs, **options)

    def export(self, path: Any, **options: Any) -> None:
        """Write a ParaView collection (.pvd) with a VTK file for each mode. See `Solution.export`."""
        from fnm_jax.display.collections import export_collection

        export_collection(self.functions, range(len(self.functions)), path, **options)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the values and the functions to one .npz file at exactly `path`. See `load`."""
        from fnm_jax.storage.sequences import save_eigenpairs

        save_eigenpairs(self, path)
