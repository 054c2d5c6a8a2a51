"""Compression of a problem's data functions into the terms of a `SeparableForm`."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np

from fnm_jax.context.solve_context import SolveContext
from fnm_jax.discretization.separable.faces import build_projection, find_faces, is_essential, sample_trace
from fnm_jax.discretization.separable.terms import (
    FACE_INTEGRALS,
    DirichletData,
    Integral,
    ProductsUnavailableError,
    SeparableForm,
    SeparableTerm,
)
from fnm_jax.domains.box import Box
from fnm_jax.inputs import data
from fnm_jax.inputs.data import Data
from fnm_jax.linalg.trains.cross import (
    Approximation,
    CompressionError,
    CrossApproximator,
    CrossTarget,
    PointFunction,
)
from fnm_jax.linalg.trains.functions import FunctionTrain
from fnm_jax.linalg.trains.sampling import draw_mixture
from fnm_jax.problems.conditions import Condition, Neumann
from fnm_jax.problems.elliptic import Elliptic
from fnm_jax.problems.features.search import SmallFeature
from fnm_jax.problems.fit import Fit
from fnm_jax.problems.problem import Problem
from fnm_jax.runtime.compiled import get_machine_epsilon

# Boundary data has fewer validation points, since larger features of it are reported as small.
BOUNDARY_UNIFORM_COUNT = 768
# Each varying entry of a matrix or a vector is a term of its own. More than this many are refused.
MAX_VARYING_ENTRIES = 128
# A load is noise below this many roundings of the largest load, which is measured at this many points.
NOISE_ROUNDINGS = 100
NOISE_PROBE_COUNT = 256


def require_separable_problem(problem: Problem, features: Sequence[SmallFeature] = ()) -> None:
    """Raise `ProductsUnavailableError` unless the problem's type suits products. This samples no data."""
    if not isinstance(problem.domain, Box):
        raise ProductsUnavailableError("the `domain` is not a Box")
    if not (type(problem) is Fit or (type(problem) is Elliptic and problem.half_order == 1)):
        raise ProductsUnavailableError("the `problem` is neither an Elliptic of order 2 nor a Fit")
    if problem.point_loads:
        raise ProductsUnavailableError("`source` has a PointLoad")
    if problem.boundary_energies:
        raise ProductsUnavailableError("`boundary` has a BoundaryEnergy")
    for feature in features:
        if feature.name == "where" or not feature.is_isolated:
            raise ProductsUnavailableError(str(feature))


def compress_form(context: SolveContext, approximator: CrossApproximator, rtol: float) -> SeparableForm:
    """Return the form of `context.problem`. See `FormCompressor`."""
    return FormCompressor(context, approximator, rtol).compress()


class FormCompressor:
    """Builds the form of `context.problem`, with each function compressed to the relative error `rtol`.

    With a strict `approximator`, a function that misses `rtol` raises `ProductsUnavailableError`.
    """

    def __init__(self, context: SolveContext, approximator: CrossApproximator, rtol: float) -> None:
        require_separable_problem(context.problem, context.features)
        self._context = context
        self._approximator = approximator
        self._rtol = rtol
        self._noise_levels: dict[str, float] = {}
        domain = context.problem.domain
        self._dimension = domain.dimension
        self._corners = np.array([domain.lower, domain.upper], float)

    def compress(self) -> SeparableForm:
        problem = self._context.problem
        terms = self.compress_terms(problem)
        if not isinstance(problem, Elliptic):
            return SeparableForm(*terms, (), False, 0.0, 1.0, 1.0, self._rtol)
        return SeparableForm(
            *terms,
            problem.periodic_axes,
            self._context.null_space is not None,
            *self._measure_diffusion(problem),
            float(data.sample("reaction", problem.reaction, self.draw_probes("reaction")).min()),
            self._rtol,
        )

    def compress_field(self, name: str, field: Data) -> SeparableTerm:
        """Return the term ∫ field · u v, for the argument `name`."""
        sample = functools.partial(data.sample, name, field)
        return self._compress_term(name, sample, self._build_weights(0, Integral.MASS))

    def compress_terms(
        self, problem: Problem
    ) -> tuple[list[SeparableTerm], list[SeparableTerm], list[DirichletData]]:
        """Return the operator's terms, the load's terms and the Dirichlet data, of any sign."""
        mass = self._build_weights(0, Integral.MASS)
        if isinstance(problem, Fit):
            target = self.compress_field("target", problem.target)
            return [self._build_exact_term("", mass)], self._merge_exact_terms([target]), []
        assert isinstance(problem, Elliptic)
        conditions = [
            (condition, find_faces(condition, problem.domain, self._context.rng))
            for condition in problem.boundary
        ]
        self._noise_levels = self._measure_noise_levels(problem, conditions)
        load_terms = [self._compress_term("source", problem.sample_source, mass)]
        operator_terms = [self.compress_field("reaction", problem.reaction)]
        operator_terms += self._iterate_diffusion_terms(problem)
        if problem.advection is not None:
            sample = lambda points: data.sample("advection", problem.advection, points, (self._dimension,))
            entries = [((axis,), axis, Integral.TRIAL_DERIVATIVE, None) for axis in range(self._dimension)]
            operator_terms += self._iterate_entry_terms("advection", sample, entries)
        dirichlet = []
        for condition, faces in conditions:
            if is_essential(condition):
                dirichlet += map(DirichletData._make, self._compress_trace(condition, faces, "value"))
                continue
            for terms, name in (operator_terms, "coefficient"), (load_terms, "flux"):
                for subset, approximation in self._compress_trace(condition, faces, name):
                    weights = np.zeros_like(mass)
                    weights[:, FACE_INTEGRALS] = subset
                    terms.append(self._build_term(name, approximation, weights))
        return self._merge_exact_terms(operator_terms), self._merge_exact_terms(load_terms), dirichlet

    def _compress_term(self, name: str, function: PointFunction, weights: np.ndarray) -> SeparableTerm:
        """Return the term whose coefficient is `function`, which is the argument `name`."""
        target = CrossTarget(function, self._list_interior_boxes(name))
        return self._build_term(name, self._approximate(name, target, self._approximator), weights)

    def _approximate(self, name: str, target: CrossTarget, approximator: CrossApproximator) -> Approximation:
        context, target = self._context, target._replace(noise_level=self._noise_levels.get(name, 0.0))
        try:
            return approximator.approximate(target, self._rtol, context.rng, context.monitor.check_deadline)
        except CompressionError as error:
            raise ProductsUnavailableError(f"`{name}` {error}") from None

    def _measure_noise_levels(
        self, problem: Elliptic, conditions: list[tuple[Condition, np.ndarray]]
    ) -> dict[str, float]:
        """Return the magnitude below which each kind of load is rounding error beside the others.

        Such noise has no low rank. It arises where a formula cancels, as for the Laplacian of a harmonic u.
        """
        primal = self._context.problem
        assert isinstance(primal, Elliptic)
        points = self._context.rng.uniform(*self._corners, (NOISE_PROBE_COUNT, self._dimension))
        diffusion = float(np.mean(primal.sample_diffusion_factor(points[:1]) ** 2))
        length = np.ptp(self._corners, axis=0).min() / self._dimension**0.5 / 2
        units = {"source": diffusion / length**2, "flux": diffusion / length, "value": 1.0}
        scale = abs(problem.sample_source(points)).max() / units["source"]
        for condition, faces in conditions:
            name = "value" if is_essential(condition) else "flux"
            values = sample_trace(
                condition, name, np.eye(self._dimension)[0], build_projection(self._corners, faces)(points)
            )
            scale = max(scale, abs(values).max() / units[name])
        return {name: NOISE_ROUNDINGS * get_machine_epsilon() * scale * unit for name, unit in units.items()}

    def _build_weights(self, axes: int | slice, integral: Integral) -> np.ndarray:
        weights = np.zeros((self._dimension, len(Integral)))
        weights[axes, integral] = 1
        return weights

    def _build_exact_term(
        self, name: str, weights: np.ndarray, test_axis: int | None = None
    ) -> SeparableTerm:
        lower, upper = self._corners
        return SeparableTerm(name, FunctionTrain.from_constant(lower, upper, 1), weights, None, test_axis)

    def _build_term(self, name: str, approximation: Approximation, weights: np.ndarray) -> SeparableTerm:
        if approximation.train.is_constant and not approximation.error:
            return self._build_exact_term(name, approximation.train.compute_mean() * weights)
        return SeparableTerm(name, approximation.train, weights, approximation)

    def _merge_exact_terms(self, terms: list[SeparableTerm]) -> list[SeparableTerm]:
        """Add the weights of the constant terms, so that their cost does not grow with their number."""
        weights_by_axis: dict[int | None, np.ndarray] = {}
        for term in terms:
            if term.approximation is None and term.weights.any():
                weights_by_axis[term.test_axis] = weights_by_axis.get(term.test_axis, 0) + term.weights
        exact_terms = [self._build_exact_term("", weights, axis) for axis, weights in weights_by_axis.items()]
        return exact_terms + [term for term in terms if term.approximation is not None]

    def _list_interior_boxes(self, name: str) -> list[np.ndarray]:
        features = (item for item in self._context.features if item.name == name and not item.is_boundary)
        return [self._corners, *(self._build_box(item.center, item.widths) for item in features)]

    def _build_box(self, center: np.ndarray, half_widths: np.ndarray) -> np.ndarray:
        return np.clip([center - half_widths, center + half_widths], *self._corners)

    def draw_probes(self, name: str) -> np.ndarray:
        """Return uniform points, and points in the small features of the argument `name`."""
        boxes = self._list_interior_boxes(name)
        points = draw_mixture(boxes, (), self._approximator.uniform_count, self._context.rng).points
        return np.vstack([points, np.mean(boxes, axis=1)])

    def _iterate_diffusion_terms(self, problem: Elliptic) -> Iterator[SeparableTerm]:
        d = self._dimension
        if isinstance(problem.diffusion, dict):
            for (axis,), entry in problem.diffusion.items():
                sample = functools.partial(data.sample, "diffusion", entry)
                yield self._compress_term("diffusion", sample, self._build_weights(axis, Integral.STIFFNESS))
            return
        sample = lambda points: data.sample("diffusion", problem.diffusion, points, (), (d, d))
        if sample(self._corners.mean(axis=0)[None]).ndim == 1:
            yield self._compress_term(
                "diffusion", sample, self._build_weights(slice(None), Integral.STIFFNESS)
            )
            return
        entries = [
            ((i, j), j, Integral.STIFFNESS, None) if i == j else ((i, j), j, Integral.TRIAL_DERIVATIVE, i)
            for i, j in np.ndindex(d, d)
        ]
        yield from self._iterate_entry_terms("diffusion", sample, entries)

    def _iterate_entry_terms(
        self,
        name: str,
        sample: PointFunction,
        entries: Sequence[tuple[tuple[int, ...], int, Integral, int | None]],
    ) -> Iterator[SeparableTerm]:
        """Yield the terms of array-valued data. An entry has its index, axis, integral and `test_axis`."""
        values = sample(self.draw_probes(name))
        is_varying = np.ptp(values, axis=0) > 0
        if is_varying.sum() > MAX_VARYING_ENTRIES:
            raise ProductsUnavailableError(f"more than {MAX_VARYING_ENTRIES} entries of `{name}` vary")
        for index, axis, integral, test_axis in entries:
            weights = self._build_weights(axis, integral)
            if is_varying[index]:
                sample_entry = lambda points, index=index: sample(points)[:, *index]
                yield self._compress_term(name, sample_entry, weights)._replace(test_axis=test_axis)
            elif values[0][index]:
                yield self._build_exact_term(name, values[0][index] * weights, test_axis)

    def _measure_diffusion(self, problem: Elliptic) -> tuple[float, float]:
        """Return `min_diffusion` and `diffusion_contrast` of the form."""
        points = self.draw_probes("diffusion")
        is_uniform = not (callable(problem.diffusion) or isinstance(problem.diffusion, dict))
        squares = problem.sample_diffusion_factor(points[:1] if is_uniform else points) ** 2
        if squares.ndim == 2:
            return float(squares.min()), float((squares.mean(axis=1) / squares.min(axis=1)).max())
        diagonals = squares.sum(axis=0)
        contrast = (diagonals.mean(axis=1) / diagonals.min(axis=1)).max()
        return float(squares.sum(axis=1).min()), float(contrast)

    def _compress_trace(
        self, condition: Condition, faces: np.ndarray, name: str
    ) -> list[tuple[np.ndarray, Approximation]]:
        """Compress one function of a condition. Return subsets of `faces`, each with its approximation.

        One train for all faces keeps the cost linear in d. It exists if the function is also smooth inside
        the box. Otherwise each face gets a train that is constant along its normal.
        """
        approximator = dataclasses.replace(self._approximator, uniform_count=BOUNDARY_UNIFORM_COUNT)
        features = [feature for feature in self._context.features if feature.is_boundary]
        depends_on_normal = isinstance(condition, Neumann) and condition.field is not None and name == "flux"
        if not (features or depends_on_normal) and faces.sum() > 1:
            sample = functools.partial(sample_trace, condition, name, np.eye(self._dimension)[0])
            target = CrossTarget(sample, [self._corners], build_projection(self._corners, faces))
            # The user has not promised valid values inside the box.
            with contextlib.suppress(ProductsUnavailableError, ValueError):
                strict = dataclasses.replace(
                    approximator, is_strict=True, max_rank=min(approximator.max_rank, 24)
                )
                return [(faces, self._approximate(name, target, strict))]
        results = []
        for axis, side in np.argwhere(faces):
            face = np.zeros_like(faces)
            face[axis, side] = True
            normal = (2 * side - 1) * np.eye(self._dimension)[axis]
            project = build_projection(self._corners, face)
            sample = lambda points, normal=normal, project=project: sample_trace(
                condition, name, normal, project(points)
            )
            boxes = [
                self._build_box(feature.center, np.insert(feature.widths, axis, np.inf))
                for feature in features
                if abs(feature.center - self._corners[side])[axis] < 1e-6 * np.ptp(self._corners[:, axis])
            ]
            target = CrossTarget(sample, [self._corners, *boxes])
            results.append((face, self._approximate(name, target, approximator)))
        return results
