"""Sources that are stretched along the layers and fronts of a quasilinear problem's solution."""

import dataclasses
from collections.abc import Callable

import numpy as np

from fnm_jax import jets
from fnm_jax.dictionaries.fundamental_solutions import FundamentalSolutions
from fnm_jax.enrichment.singular.proposals import SourceProposal, Sources
from fnm_jax.quadrature.graded import RefinementCenters
from fnm_jax.strong_form.sampling import TILE_ROWS, ErrorIndicator


@dataclasses.dataclass(kw_only=True)
class StretchedSourceProposal(SourceProposal):
    """Each source is isotropic in the metric of the iterate's Hessian, raised to a random power.

    Attributes:
        evaluate_jets: takes points of shape (d, n) and an order, and returns the jets of the current iterate.
        exponent_range: that power is uniform in this.
        max_aspect_ratio: the largest ratio of a source's longest axis to its shortest.
        min_graded_aspect_ratio: from this ratio on, a source needs points along its longest axis.
        graded_offset: those lie around its center, and this fraction of that axis to either side.
        density_factor: these sources need so many times the equations of other local neurons.
    """

    evaluate_jets: Callable[[np.ndarray, int], np.ndarray]
    exponent_range: tuple[float, float] = (0.6, 1.2)
    max_aspect_ratio: float = 100.0
    min_graded_aspect_ratio: float = 3.0
    graded_offset: float = 0.6
    density_factor: float = 2.0

    def _build_family(self) -> FundamentalSolutions:
        super()._build_family()
        return FundamentalSolutions.from_domain(self.analysis.problem.domain, anisotropic=True)

    def draw(
        self, rng: np.random.Generator, count: int, indicator: ErrorIndicator, existing: np.ndarray
    ) -> np.ndarray:
        sources = self._draw_sources(rng, count, indicator, existing)
        return self.encode(sources, self._draw_maps(rng, sources))

    def locate_short_axes(self, parameters: np.ndarray, weight: float) -> RefinementCenters:
        """Return the centers that resolve the short axes of these sources. Each has this `weight`."""
        dimension = self.analysis.dimension
        positions, softenings = self.decode(parameters)
        maps = parameters[:, dimension + 2 : dimension + 2 + dimension**2].reshape(-1, dimension, dimension)
        _, stretches, axes = np.linalg.svd(maps)
        is_graded = (softenings > 0) & (stretches[:, 0] > self.min_graded_aspect_ratio * stretches[:, -1])
        offsets = (self.graded_offset * softenings / stretches[:, -1])[:, None] * axes[:, -1]
        points = np.vstack([(positions + sign * offsets)[is_graded] for sign in (-1, 0, 1)])
        widths = np.tile((softenings / stretches[:, 0])[is_graded], 3)
        return RefinementCenters(points, widths, weights=np.full(len(widths), weight))

    def _draw_maps(self, rng: np.random.Generator, sources: Sources) -> np.ndarray:
        """Return a matrix of determinant 1 for each source."""
        indices = jets.get_tensor_indices(self.analysis.dimension, 2)
        count = len(sources.feet)
        points = np.resize(sources.feet, (count + -count % TILE_ROWS, self.analysis.dimension))
        tiles = np.split(points, np.arange(TILE_ROWS, count, TILE_ROWS))  # each shape compiles a kernel
        iterate_jets = np.hstack([self.evaluate_jets(tile.T, 2) for tile in tiles])[:, :count]
        hessians = np.moveaxis(iterate_jets[indices], -1, 0)
        curvatures, axes = np.linalg.eigh(np.nan_to_num(hessians))
        exponents = rng.uniform(*self.exponent_range, (len(hessians), 1))
        log_stretches = exponents * np.log(np.maximum(abs(curvatures), np.finfo(curvatures.dtype).tiny)) / 2
        log_stretches -= log_stretches.max(axis=1, keepdims=True)
        log_stretches = np.maximum(log_stretches, -np.log(self.max_aspect_ratio))
        log_stretches -= log_stretches.mean(axis=1, keepdims=True)
        return np.exp(log_stretches)[:, :, None] * axes.swapaxes(1, 2)
