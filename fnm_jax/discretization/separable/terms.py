"""The weak form of a problem on a box, as terms whose coefficients are tensor trains."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fnm_jax.linalg.trains import algebra
from fnm_jax.linalg.trains.cross import Approximation
from fnm_jax.linalg.trains.functions import AxisMesh, FunctionTrain, merge_meshes


class ProductsUnavailableError(Exception):
    """The dictionary of products cannot solve a problem. The message gives the reason."""


class Integral(enum.IntEnum):
    """A one-dimensional integral of a test function v and a trial function u. In a load, u is 1."""

    MASS = 0  # ∫ v u
    TRIAL_DERIVATIVE = 1  # ∫ v u′
    TEST_DERIVATIVE = 2  # ∫ v′ u
    STIFFNESS = 3  # ∫ v′ u′
    LOWER_FACE = 4  # v u at the lower end
    UPPER_FACE = 5


FACE_INTEGRALS = slice(Integral.LOWER_FACE, None)


class SeparableTerm(NamedTuple):
    """A coefficient times a sum of integrals, each of which is a mass integral on all axes but one.

    Attributes:
        name: the argument that the coefficient comes from.
        weights: the factor of each `Integral` on each axis, of shape (d, integrals).
        approximation: that of the coefficient, or None if the coefficient is exactly 1.
        test_axis: an axis without weights on which v is differentiated, for mixed derivatives.
    """

    name: str
    coefficient: FunctionTrain
    weights: np.ndarray
    approximation: Approximation | None = None
    test_axis: int | None = None

    def build_scaled_coefficient(self) -> FunctionTrain:
        """Return the coefficient times the weight of the mass integral, which holds a constant's value."""
        weight = self.weights[:, Integral.MASS].sum()
        return self.coefficient._replace(cores=algebra.scale_train(self.coefficient.cores, weight))

    def compute_mean(self) -> float:
        return self.build_scaled_coefficient().compute_mean()


class DirichletData(NamedTuple):
    """The values of u on `faces`, a mask of shape (d, 2)."""

    faces: np.ndarray
    approximation: Approximation


class SeparableForm(NamedTuple):
    """The terms of a problem.

    Attributes:
        periodic_axes: those whose faces are identified.
        has_null_space: whether constants cost no energy, so that the solution has mean zero.
        min_diffusion: the smallest sampled eigenvalue of the diffusion, or 0 for a fit.
        diffusion_contrast: the largest ratio of a diagonal entry's mean to its smallest sample.
        min_reaction: the smallest sample of the reaction.
        rtol: the relative tolerance of the compression.
        auxiliary_terms: others that the meshes and their rules must resolve, such as a mass.
        known_terms: operator terms that are applied to `known_function` and subtracted from the load.
    """

    operator_terms: list[SeparableTerm]
    load_terms: list[SeparableTerm]
    dirichlet: list[DirichletData]
    periodic_axes: tuple[int, ...]
    has_null_space: bool
    min_diffusion: float
    diffusion_contrast: float
    min_reaction: float
    rtol: float
    auxiliary_terms: Sequence[SeparableTerm] = ()
    known_terms: Sequence[SeparableTerm] = ()
    known_function: FunctionTrain | None = None

    @property
    def has_advection(self) -> bool:
        terms = (term for term in self.operator_terms if term.test_axis is None)
        return any(term.weights[:, Integral.TRIAL_DERIVATIVE].any() for term in terms)

    @property
    def has_dirichlet_values(self) -> bool:
        """Whether any Dirichlet condition is inhomogeneous."""
        return any(data.approximation.train.cores[0].any() for data in self.dirichlet)

    @property
    def is_kronecker_sum(self) -> bool:
        """Whether the operator equals its preconditioner."""
        is_diagonal = all(
            term.approximation is None and term.test_axis is None for term in self.operator_terms
        )
        return is_diagonal and not self.has_advection and self.min_reaction >= 0

    def get_essential_faces(self, axis: int) -> np.ndarray:
        """Return whether the lower and the upper face of `axis` have a Dirichlet condition."""
        return np.any([np.zeros(2, bool), *(data.faces[axis] for data in self.dirichlet)], axis=0)

    def measure_relative_error(self) -> float:
        """Return the largest relative error of a compressed function."""
        approximations = [term.approximation for term in self._list_terms() if term.approximation is not None]
        approximations += [data.approximation for data in self.dirichlet]
        norms = [item.train.compute_norm() for item in approximations]
        return max(
            (item.error / norm for item, norm in zip(approximations, norms, strict=True) if norm), default=0.0
        )

    def merge_data_meshes(self, axis: int) -> AxisMesh:
        """Return a mesh of `axis` that represents all data."""
        trains = [term.coefficient for term in self._list_terms()]
        trains += [data.approximation.train for data in self.dirichlet]
        trains += [] if self.known_function is None else [self.known_function]
        return merge_meshes([train.meshes[axis] for train in trains])

    def _list_terms(self) -> list[SeparableTerm]:
        return [*self.operator_terms, *self.load_terms, *self.auxiliary_terms, *self.known_terms]
