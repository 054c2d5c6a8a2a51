"""Bounds on the error in the solution that the compression of the data causes."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from fnm_jax.discretization.separable.assembly import ProductSpace
from fnm_jax.discretization.separable.low_modes import LowModes
from fnm_jax.discretization.separable.terms import FACE_INTEGRALS, Integral, SeparableTerm
from fnm_jax.linalg.trains import algebra
from fnm_jax.linalg.trains.cross import Approximation
from fnm_jax.linalg.trains.functions import FunctionTrain
from fnm_jax.linalg.trains.sampling import draw_mixture

# A validation has this many uniform points, beside those where the data or the solution is large.
UNIFORM_COUNT = 512


class DataErrorEstimator:
    """Multiplies the error of each compressed function by the sensitivity of the solution `function` to it.

    Args:
        space: the space of the solution.
        function: the solution.
        power: 2 for the L² norm, and 1 for the energy norm. The norms are per volume.
        min_eigenvalue: the least ratio of a load to its response.
    """

    def __init__(
        self, space: ProductSpace, function: FunctionTrain, power: int, min_eigenvalue: float
    ) -> None:
        self._space = space
        self._function = function
        self._power = power
        self._min_eigenvalue = min_eigenvalue

    def estimate(
        self, rng: np.random.Generator | None = None, modes: LowModes | None = None
    ) -> tuple[float, str]:
        """Return the bound, and the name of the argument that contributes most.

        With `rng`, each function is validated again, on new points that include those where u is large.
        With `modes` too, the response of those is sampled, and only that of the higher ones is bounded.
        """
        space = self._space
        bounds = [
            (space.load_error / self._min_eigenvalue ** (self._power / 2), "boundary"),
            (space.boundary_error * self._compute_boundary_sensitivity(), "boundary"),
            *self._iterate_load_bounds(rng, modes),
            *self._iterate_value_bounds(rng, modes),
        ]
        for name, approximation, sensitivity in self._iterate_sensitivities():
            error = approximation.error
            if rng is not None and not approximation.train.is_constant:
                error = measure_guided_error(approximation, self._function, rng)
            bounds.append((error * sensitivity, name))
        return sum(bound for bound, _ in bounds), max(bounds)[1]

    def _iterate_load_bounds(
        self, rng: np.random.Generator | None, modes: LowModes | None
    ) -> Iterator[tuple[float, str]]:
        for term in self._space.form.load_terms:
            approximation, faces = term.approximation, term.weights[:, FACE_INTEGRALS] != 0
            if approximation is None:
                continue
            error = approximation.error
            if rng is not None and not (faces.any() or approximation.train.is_constant):
                sample = draw_mixture(approximation.target.boxes, [self._function], UNIFORM_COUNT, rng)
                error = max(error, sample.compute_norm(approximation.compute_errors(sample.points)))
            bound = error * self._compute_load_sensitivity(term, self._min_eigenvalue)
            if rng is not None and modes is not None and not approximation.train.is_constant:
                if faces.any():
                    low = modes.measure_face_response(approximation, faces, rng, is_essential=False)
                else:
                    low = modes.measure_interior_response(approximation, rng)
                high = error * self._compute_load_sensitivity(term, modes.eigenvalues[-1])
                bound = min(bound, math.hypot(low, high))
            yield bound, term.name

    def _iterate_value_bounds(
        self, rng: np.random.Generator | None, modes: LowModes | None
    ) -> Iterator[tuple[float, str]]:
        for faces, approximation in self._space.form.dirichlet:
            bound = approximation.error * math.sqrt(faces.sum()) * self._compute_boundary_sensitivity()
            if rng is not None and modes is not None and self._power == 2 and bound:
                low = modes.measure_face_response(approximation, faces, rng, is_essential=True)
                highs = self._compute_face_sensitivities(faces, modes.eigenvalues[-1], is_essential=True)
                bound = min(bound, math.hypot(low, approximation.error * math.hypot(*highs)))
            yield bound, "value"

    def _iterate_sensitivities(self) -> Iterator[tuple[str, Approximation, float]]:
        form = self._space.form
        yield from self._iterate_operator_sensitivities(form.operator_terms, self._function)
        if form.known_function is not None:
            yield from self._iterate_operator_sensitivities(form.known_terms, form.known_function)

    def _compute_boundary_sensitivity(self) -> float:
        """An error in the Dirichlet values decays inward, but its energy grows with its frequency."""
        frequency = math.sqrt(max(np.median(space.eigenvalues) for space in self._space.axes))
        return frequency ** (2 - self._power)

    def _compute_load_sensitivity(self, term: SeparableTerm, cutoff: float) -> float:
        """Return the response of the eigenvalues from `cutoff` on to the worst load of norm 1 in `term`."""
        interior = abs(term.weights[:, Integral.MASS]).sum() / cutoff ** (self._power / 2)
        faces = term.weights[:, FACE_INTEGRALS]
        return float(interior + sum(self._compute_face_sensitivities(faces, cutoff, is_essential=False)))

    def _compute_face_sensitivities(
        self, faces: np.ndarray, cutoff: float, *, is_essential: bool
    ) -> Iterator[float]:
        """Yield that response for each of `faces`, to the worst flux or value of norm 1 there."""
        for axis, side in np.argwhere(faces).tolist():
            space = self._space.axes[axis]
            offset = 0 if self._space.form.has_null_space else self._min_eigenvalue - space.eigenvalues[0]
            eigenvalues = np.maximum(space.eigenvalues + offset, cutoff)
            loads = space.compute_face_loads(side, is_essential=is_essential)
            yield float(np.linalg.norm(loads / eigenvalues ** (self._power / 2)))

    def _iterate_operator_sensitivities(
        self, terms: Sequence[SeparableTerm], operand: FunctionTrain
    ) -> Iterator[tuple[str, Approximation, float]]:
        if all(term.approximation is None for term in terms):
            return
        pairs = zip(operand.meshes, algebra.iterate_centers(operand.cores), strict=True)
        gradient_norms = np.array([np.linalg.norm(mesh.derivative_matrix @ center) for mesh, center in pairs])
        norm = operand.compute_norm()
        for term in terms:
            if term.approximation is None:
                continue
            weights = term.weights[:, Integral.TRIAL_DERIVATIVE] + term.weights[:, Integral.STIFFNESS]
            sensitivity = norm * self._compute_load_sensitivity(term, self._min_eigenvalue)
            sensitivity += np.linalg.norm(weights * gradient_norms) / self._min_eigenvalue ** (
                self._power / 2
            )
            if term.name == "diffusion":
                sensitivity *= math.sqrt(self._min_eigenvalue / self._space.form.min_diffusion)
            yield term.name, term.approximation, float(sensitivity)


def measure_guided_error(
    approximation: Approximation, function: FunctionTrain, rng: np.random.Generator
) -> float:
    """Return the larger of the known error, and the root mean square error where `function`² has its mass."""
    points = draw_mixture(approximation.target.boxes[:1], [function], 1, rng).points[1:]
    return max(approximation.error, float(np.sqrt(np.mean(approximation.compute_errors(points) ** 2))))


def describe_data_failure(name: str) -> str:
    """Return the cause of a failure that is due to the compression of the argument `name`."""
    return (
        f"`{name}` does not compress to products of one-dimensional functions at this tolerance. It may "
        "couple too many axes, or jump or kink along a surface that is not parallel to the faces. Loosen the "
        "tolerance, or use another `dictionary`."
    )
