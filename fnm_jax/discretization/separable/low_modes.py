"""The response of the solution to an error in its loads or its Dirichlet values, by the lowest modes.

The error of a compressed function oscillates, and the operator damps it far more than its worst load.
"""

import math

import numpy as np

from fnm_jax.discretization.separable.assembly import ProductSpace
from fnm_jax.linalg.trains.cross import Approximation
from fnm_jax.linalg.trains.sampling import WeightedPoints, draw_mixture


class LowModes:
    """The lowest eigenfunctions of the preconditioner. Errors are projected on them by sampling.

    Args:
        space: the space of the solution.
        power: 2 for the L² norm, and 1 for the energy norm. The norms are per volume.

    Attributes:
        eigenvalues: ascending. All other modes have larger ones.
        mode_count: the largest number of modes.
        point_count: the number of uniform points for each function, which its faces share.
        noise_factor: a projection is raised by this many of its standard errors.
    """

    mode_count = 128
    point_count = 2048
    noise_factor = 2.0

    def __init__(self, space: ProductSpace, power: int) -> None:
        self._space = space
        self._power = power
        self.eigenvalues, self._indices = space.system.preconditioner.list_lowest_modes(self.mode_count)
        self.eigenvalues = self.eigenvalues.clip(space.system.preconditioner.min_eigenvalue)

    def measure_interior_response(self, approximation: Approximation, rng: np.random.Generator) -> float:
        """Return the norm of these modes' response to the error of a source."""
        sample = draw_mixture(approximation.target.boxes, [approximation.train], self.point_count, rng)
        return self._measure([self._sample_loads(approximation, sample)])

    def measure_face_response(
        self, approximation: Approximation, faces: np.ndarray, rng: np.random.Generator, *, is_essential: bool
    ) -> float:
        """Return the norm of these modes' response to the error of fluxes or values on `faces`."""
        loads = []
        point_count = self.point_count // int(faces.sum())
        for axis, side in np.argwhere(faces).tolist():
            sample = draw_mixture(approximation.target.boxes, (), point_count, rng)
            sample.points[:, axis] = approximation.target.boxes[0][side, axis]
            face_loads = self._space.axes[axis].compute_face_loads(side, is_essential=is_essential)
            loads.append(self._sample_loads(approximation, sample, axis) * face_loads[self._indices[:, axis]])
        return self._measure(loads)

    def _sample_loads(
        self, approximation: Approximation, sample: WeightedPoints, normal_axis: int | None = None
    ) -> np.ndarray:
        """Return the weighted error times each mode's factors off `normal_axis`, of shape (points, modes)."""
        errors = approximation.target.function(sample.points) - approximation.train.evaluate(sample.points)
        loads = (sample.weights * errors)[:, None]
        for axis, table in enumerate(self._space.evaluate_eigenfunctions(sample.points)):
            if axis != normal_axis:
                loads = loads * table[:, self._indices[:, axis]]
        return loads

    def _measure(self, loads: list[np.ndarray]) -> float:
        responses = np.vstack(loads) / self.eigenvalues ** (self._power / 2)
        noise = math.sqrt((responses**2).sum())
        return float(np.linalg.norm(responses.sum(axis=0))) + self.noise_factor * noise
