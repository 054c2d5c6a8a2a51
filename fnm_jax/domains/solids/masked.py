"""Results of Boolean operations that have no exact cells, represented by masking the operands' charts."""

import copy
import math
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fnm_jax.domains.cell_chart import assign_allocation_weights
from fnm_jax.domains.domain import Chart, EmptyDomainError, Image
from fnm_jax.domains.names import Names
from fnm_jax.domains.shape import Shape
from fnm_jax.domains.solids.solid import (
    PROBE_OFFSET_IN_TOLERANCES,
    CsgOperation,
    CsgSolid,
    compute_bounding_box,
    is_near_box,
)

# The number of Sobol points that estimate a masked chart's measure. If none remains, the chart is empty.
PILOT_POINT_COUNT = 2**14
# After this many rejection sampling trials per requested point, accepted points are reused.
MAX_TRIALS_PER_POINT = 256


class _Mask(NamedTuple):
    """A mask keeps the points whose membership in `shape` equals `inside`.

    Membership is tested after a shift along the normal by each of `normal_offsets`.
    """

    shape: Shape
    inside: bool
    normal_offsets: tuple[float, ...] = (0,)
    sign: int = 1  # −1 reverses the normals and curvatures of a subtracted operand

    def keeps_box(self, bounding_box: np.ndarray) -> bool:
        """Return True only if the mask keeps every point of `bounding_box`, shape (2, d)."""
        return not (self.inside or is_near_box(self.shape, bounding_box, max(map(abs, self.normal_offsets))))

    def apply(self, image: Image) -> Image:
        """Return `image` with a zero Jacobian at the points that the mask removes."""
        jacobian = image.jacobian.copy()
        for offset in self.normal_offsets:
            remaining = np.flatnonzero(jacobian)
            jacobian[remaining] *= (
                self.shape.inside(image.points[remaining] + offset * image.normals[remaining]) == self.inside
            )
        return Image(image.points, jacobian, self.sign * image.normals, self.sign * image.curvatures)


class MaskedSolid(CsgSolid):
    """This solid reuses the charts of its operands with masks. Its measures are Sobol estimates."""

    def __init__(self, operation: CsgOperation) -> None:
        first, operator, second = operation
        lower = first.lower
        upper = first.upper
        if operator == "-":
            charts = _apply_mask(first.interior_charts(), _Mask(second, False))
        elif operator == "|":
            lower = np.minimum(lower, second.lower)
            upper = np.maximum(upper, second.upper)
            charts = first.interior_charts() + _apply_mask(second.interior_charts(), _Mask(first, False))
        else:
            lower = np.maximum(lower, second.lower)
            upper = np.minimum(upper, second.upper)
            smaller, larger = sorted([first, second], key=lambda shape: shape.volume)
            charts = _apply_mask(smaller.interior_charts(), _Mask(larger, True))
        if not charts:
            raise EmptyDomainError
        super().__init__(operation, lower, upper)
        self._masked_interior_charts = assign_allocation_weights(charts)

    def _interior_charts(self) -> list[Chart]:
        return self._masked_interior_charts

    def _build_named_charts(self) -> list[tuple[Names, Chart]]:
        """Mask the boundary charts of both operands. Where they coincide, keep the first operand's."""
        for solid in self.operation.get_operand_chain():
            if isinstance(solid, MaskedSolid):
                solid.boundary_charts()  # fill the caches in order, to avoid deep recursion
        first, operator, second = self.operation
        offset = PROBE_OFFSET_IN_TOLERANCES * self.operation.tolerance
        first_mask = _Mask(second, operator == "&", (offset if operator == "|" else -offset,))
        second_mask = _Mask(first, operator != "|", (-offset, offset), -1 if operator == "-" else 1)
        return [
            (names, masked_chart)
            for shape, chart_names, mask in [
                (first, first.chart_names, first_mask),
                (second, self.operation.rename_second_charts(second.chart_names), second_mask),
            ]
            for names, chart in zip(chart_names, shape.boundary_charts(), strict=True)
            for masked_chart in _apply_mask([chart], mask)
        ]


def _apply_mask(charts: list[Chart], mask: _Mask) -> list[Chart]:
    """Return `charts` with `mask` applied, omitting those that become empty."""
    masked_charts = (
        (chart if isinstance(chart, MaskedChart) else MaskedChart(chart)).with_mask(mask) for chart in charts
    )
    return [masked_chart for masked_chart in masked_charts if masked_chart.measure > 0]


class MaskedChart(Chart):
    """This chart is `base_chart` restricted by a sequence of masks."""

    masked = True

    def __init__(self, base_chart: Chart) -> None:
        self.base_chart = base_chart
        self.masks = list[_Mask]()
        self.lengths = base_chart.lengths
        self.cell_count = base_chart.cell_count
        self.curved = base_chart.curved
        # The mask of the pilot points that no `_Mask` has removed, and their bounding box.
        self._is_pilot_retained = np.ones(PILOT_POINT_COUNT, bool)
        self._pilot_bounding_box = np.array([[-np.inf], [np.inf]])

    def with_mask(self, mask: _Mask) -> "MaskedChart":
        """Return a copy with `mask` added, and update the measure if it can remove pilot points."""
        result = copy.copy(self)
        result.masks = [*self.masks, mask]
        if not mask.keeps_box(self._pilot_bounding_box):
            pilot = next(self._generate_sobol_batches(PILOT_POINT_COUNT, 0))
            sign = math.prod(previous.sign for previous in self.masks)
            pilot = pilot._replace(
                jacobian=pilot.jacobian * self._is_pilot_retained, normals=sign * pilot.normals
            )
            pilot = mask.apply(pilot)
            result.measure = float(pilot.jacobian.mean())
            result._is_pilot_retained = pilot.jacobian != 0
            result._pilot_bounding_box = compute_bounding_box(pilot.points[result._is_pilot_retained])
        return result

    def locate_remainder(self) -> tuple[np.ndarray, float]:
        """Return a point that no mask removes, and the fraction of `base_chart` that remains."""
        pilot = next(self._generate_sobol_batches(PILOT_POINT_COUNT, 0))
        return pilot.points[self._is_pilot_retained.argmax()], self.measure / self.base_chart.measure

    def _apply_masks(self, image: Image) -> Image:
        for mask in self.masks:
            image = mask.apply(image)
        return image

    def _generate_sobol_batches(self, count: int, seed: int) -> Iterator[Image]:
        """Yield images of successive Sobol batches, with `count` rounded up to a power of two."""
        from scipy.stats import qmc  # slow to import, and not always needed

        sequence = qmc.Sobol(self.uniform_dimension, rng=np.random.default_rng(seed))
        while True:
            yield self.base_chart.map_uniform(sequence.random(1 << (count - 1).bit_length()))

    def get_cell_spans(self) -> np.ndarray:
        return self.base_chart.get_cell_spans()

    def smooth(self, reference: np.ndarray) -> Image:
        return self._apply_masks(self.base_chart.smooth(reference))

    def map_cells(self, reference: np.ndarray, cells: np.ndarray) -> Image:
        return self._apply_masks(self.base_chart.map_cells(reference, cells))

    @property
    def uniform_dimension(self) -> int:
        return self.base_chart.uniform_dimension

    @property
    def bounded_axis_count(self) -> int:
        return 0

    def map_uniform(self, reference: np.ndarray) -> Image:
        """Replace masked points by rejection sampling, so that the number of points is unchanged."""
        image = self._apply_masks(self.base_chart.map_uniform(reference))
        rejected = np.flatnonzero(image.jacobian == 0)
        trial_count = len(reference)
        if not len(rejected):
            return image
        replacements = list[Image]()
        accepted_count = 0
        batches = self._generate_sobol_batches(max(len(reference), 2**10), zlib.crc32(reference.tobytes()))
        for batch in map(self._apply_masks, batches):
            accepted = np.flatnonzero(batch.jacobian)[: len(rejected) - accepted_count]
            replacements.append(Image(*(field[accepted] for field in batch)))
            accepted_count += len(accepted)
            trial_count += accepted[-1] + 1 if accepted_count == len(rejected) else len(batch.points)
            if accepted_count == len(rejected) or (
                accepted_count and trial_count > MAX_TRIALS_PER_POINT * len(reference)
            ):
                break
        replacement_indices = np.arange(len(rejected)) % accepted_count
        for field, *parts in zip(image, *replacements, strict=True):
            field[rejected] = np.concatenate(parts)[replacement_indices]
        image.jacobian[rejected] /= np.bincount(replacement_indices)[replacement_indices]
        return image._replace(jacobian=image.jacobian * len(reference) / trial_count)
