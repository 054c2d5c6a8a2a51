"""Best approximation of a function, and regression."""

from typing import Any

import numpy as np

from fnm_jax.domains.domain import Domain
from fnm_jax.domains.samples import Samples, validate_per_point, validate_points
from fnm_jax.forms.terms import Square
from fnm_jax.inputs import data
from fnm_jax.inputs.data import Data
from fnm_jax.problems.problem import Problem, SampledInterior
from fnm_jax.problems.smoothness import has_branches
from fnm_jax.quadrature.rule import Nodes


class Fit(Problem):
    """The minimization of ½∫(u − target)²."""

    _data_fields = ("target",)

    def __init__(self, domain: Domain, target: Data) -> None:
        super().__init__(domain, 0, ())
        self.target = data.validate_data("target", target)
        self._require_overlapping_regions("target", self.target)

    @staticmethod
    def samples(x: Any, y: Any, weights: Any = None, groups: Any = None) -> "Regression":
        """Build the regression of `y` on the rows of `x`. `weights` and `groups` are those of `Samples`.

        With no tolerance, `solve` stops at the minimum held-out error. The error that it estimates, and that
        a tolerance bounds, is that of predicting `y`, so it includes the noise in `y`.
        """
        x = validate_points("x", x)
        samples = Samples(x, weights, groups)
        return Regression(samples, validate_per_point("y", y, len(x))[samples.kept])

    def sample_target(self, points: np.ndarray) -> np.ndarray:
        """Sample `target` at `points` of shape (points, d)."""
        return data.sample("target", self.target, points)

    def measure_roughness(self) -> float:
        return 0.0

    def has_branches(self) -> bool:
        return has_branches(self.target, self.domain.dimension)

    def _sample_interior(self, nodes: Nodes) -> SampledInterior:
        target = self.sample_target(nodes.points)[None]
        squared_error = Square(nodes.weights, 0, self.domain.dimension, 0, np.ones_like(target), target)
        return SampledInterior([squared_error], 0.0, 1.0)


class Regression(Fit):
    """A fit whose `target` is an array with one value per sample, which may be noisy."""

    def sample_target(self, points: np.ndarray) -> np.ndarray:
        """Return `target`. `points` are always the samples, since `Samples` has no other quadrature rule."""
        return self.target
