"""The choice of time steps: each interval between output times is bisected as far as a local error asks."""

import bisect
import dataclasses
import itertools
import math
from typing import NamedTuple

import numpy as np
from numpy.polynomial import legendre

from fnm_jax.discretization.transient.events import TimeEvents
from fnm_jax.discretization.transient.pulses import compute_time_resolution
from fnm_jax.discretization.transient.radau import NewtonTolerance, RadauStepper, Step


class Integration(NamedTuple):
    """The steps of one pass through time.

    Attributes:
        steps: in order. They end early if the integration has failed.
        output_indices: the index of the step that ends at each output time that was reached.
        restart_indices: 0, and the index of the first step after each jump of the data.
        breakpoint_indices: the index of each step that ends at an output time or at an event.
    """

    steps: list[Step]
    output_indices: list[int]
    restart_indices: list[int]
    breakpoint_indices: list[int]


@dataclasses.dataclass(frozen=True)
class StepController:
    """Chooses steps by the last Legendre coefficient of their polynomial, which is only an indicator.

    The error at the output times is measured afterwards, by a pass with halved steps.

    Attributes:
        indicator_exponent: the indicator may be the relative tolerance to this power, since the error at the
            end of a step is of higher order.
        newton_fraction: the fraction of the tolerance that is left to the iteration error of one step.
        startup_exponent: diffusion damps the errors of an initial layer. So at first order in time, the
            indicator is multiplied by this power of the elapsed fraction of the time to the next output.
        min_step_fraction: a step of this fraction of its interval is accepted whatever its indicator.
        min_newton_fraction: the integration fails if Newton's method does on a step of this fraction.
        max_steps: it also fails after so many steps beyond one for each interval.
        growth_margin: a step is doubled if its indicator would still be this far below the limit.
        prediction_degree: the degree of the polynomial that extrapolates a step to the next one's stages.
        merge_factor: events within this multiple of the resolution of time count as one.
    """

    indicator_exponent: float = 0.6
    newton_fraction: float = 0.03
    startup_exponent: float = 3.0
    min_step_fraction: float = 2.0**-30
    min_newton_fraction: float = 2.0**-16
    max_steps: int = 4096
    growth_margin: float = 1.2
    prediction_degree: int = 2
    merge_factor: float = 8.0

    def integrate(
        self, stepper: RadauStepper, events: TimeEvents, rtol: float, scales: np.ndarray, model: list[Step]
    ) -> Integration:
        """Integrate to about the relative error `rtol`, where `scales` has the norm at each output time.

        `model` is empty, or an earlier pass in the basis of `stepper`. Its states start Newton's method, and
        a step that it has found too long is not tried again.
        """
        model_starts = [step.start for step in model]
        times, integration = stepper.system.evolution.times, Integration([], [], [0], [])
        steps, previous, length = integration.steps, stepper.build_initial_step(), (times[1] - times[0]) / 4
        resolution = self.merge_factor * compute_time_resolution(times)
        breakpoints, jumps = self._merge_events(times, events, resolution)
        restart_time = times[0]
        for begin, end in itertools.pairwise(breakpoints):
            if begin in jumps and steps:
                integration.restart_indices.append(len(steps))
                restart_time, length = begin, (end - begin) / 4
            output = len(integration.output_indices)
            is_startup = stepper.system.evolution.order == 1 and restart_time >= times[output] - resolution
            position, fraction = 0.0, min(1.0, 2.0 ** round(math.log2(length / (end - begin))))
            while position < 1:
                start, length = begin + position * (end - begin), fraction * (end - begin)
                is_smooth = bool(previous.start > restart_time)
                if model:
                    covering = model[bisect.bisect(model_starts, start + length / 2) - 1]
                    if length > 1.5 * covering.length:
                        fraction /= 2
                        continue
                    guess = self._interpolate_stages(stepper, covering, start, length)
                else:
                    guess = self._predict_stages(stepper, previous, length, is_smooth=is_smooth)
                tolerance = NewtonTolerance(self.newton_fraction * rtol, scales[output])
                step = stepper.take_step(previous, start, length, guess, tolerance)
                has_diverged = step is None and fraction < self.min_newton_fraction
                if has_diverged or len(steps) > self.max_steps + len(breakpoints):
                    return integration._replace(steps=steps or [previous._replace(length=length)])
                excess = (
                    math.inf
                    if step is None
                    else self._measure_excess(stepper, [previous] * is_smooth + [step], rtol, scales[output])
                )
                if is_startup:
                    excess *= (
                        (start + length - restart_time) / (times[output + 1] - restart_time)
                    ) ** self.startup_exponent
                if step is None or (excess > 1 and fraction > self.min_step_fraction):
                    fraction /= 2
                    continue
                steps.append(step)
                previous, position = step, position + fraction
                can_double = position % (2 * fraction) == 0 or position == 1
                if can_double and self.growth_margin * excess * 2**stepper.stage_count < 1:
                    fraction, length = 2 * fraction, 2 * length
            integration.breakpoint_indices.append(len(steps) - 1)
            if end >= times[output + 1] - resolution:
                integration.output_indices.append(len(steps) - 1)
        return integration

    def repeat(
        self, stepper: RadauStepper, model: Integration, tolerance: NewtonTolerance, *, refines: bool
    ) -> Integration | None:
        """Integrate on the steps of `model`, or on steps of half their length. None means a failure.

        If the data depends on time, the halved steps are staggered, so that the two passes do not miss the
        same kink between the start of a step and its first stage.
        """
        is_staggered = refines and not stepper.system.evolution.is_autonomous
        fractions = (0.25, 0.75) if is_staggered else (0.5,) * refines
        repeated, previous = Integration([], [], [0], []), stepper.build_initial_step()
        start = previous.start
        for index, coarse in enumerate(model.steps):
            is_output, is_restart = index in model.output_indices, index + 1 in model.restart_indices
            for fraction in fractions + (1.0,) * (index in model.breakpoint_indices or not is_staggered):
                length = coarse.start - start + fraction * coarse.length
                guess = self._interpolate_stages(stepper, coarse, start, length)
                step = stepper.take_step(previous, start, length, guess, tolerance)
                if step is None:
                    return None
                repeated.steps.append(step)
                previous, start = step, start + length
            repeated.output_indices.extend([len(repeated.steps) - 1] * is_output)
            repeated.restart_indices.extend([len(repeated.steps)] * is_restart)
        return repeated

    def _merge_events(
        self, times: np.ndarray, events: TimeEvents, resolution: float
    ) -> tuple[list[float], set[float]]:
        """Return all breakpoints, and those at jumps. An event is merged with a breakpoint next to it."""
        breakpoints, jumps = [*times], set[float]()
        for event in *events.jumps, *events.peaks:
            index = int(np.abs(np.subtract(breakpoints, event)).argmin())
            if abs(breakpoints[index] - event) > resolution:
                breakpoints.append(event)
                index = -1
            elif event in events.jumps and index:
                # The last stage of a step is at its end, which must not lie after the jump.
                breakpoints[index] = min(breakpoints[index], event)
            if event in events.jumps:
                jumps.add(breakpoints[index])
        return sorted(breakpoints), jumps

    def _measure_excess(self, stepper: RadauStepper, steps: list[Step], rtol: float, scale: float) -> float:
        """Return the ratio of the last step's indicator to its limit.

        With a step before it, a kink between the two counts too. It shows what precedes the first stage.
        """
        tableau, step, norm = stepper.tableau, steps[-1], stepper.system.norm
        indicators = [tableau.to_legendre[-1] @ step.coordinates]
        for earlier in steps[:-1]:
            slopes = legendre.legval(np.array([1, -1]), legendre.legder(tableau.to_legendre)).T
            kink = (
                slopes[0] @ earlier.coordinates / earlier.length - slopes[1] @ step.coordinates / step.length
            )
            indicators.append(kink * min(earlier.length, step.length) / stepper.stage_count**2)
        values = stepper.system.evaluate(np.vstack([step.coordinates[[0, -1]], *indicators]))
        # Before a scale is known, the centered norm of a state that is constant in space would be only noise.
        state_norms = (norm.compute_centered_norms if scale else norm.compute_norms)(values[:2])
        limit = rtol**self.indicator_exponent * max(scale, state_norms.max())
        return float(norm.compute_norms(values[2:]).max() / (limit or math.inf))

    def _interpolate_stages(
        self, stepper: RadauStepper, model: Step, start: float, length: float
    ) -> np.ndarray:
        """Return the coordinates of `model` at the stages of a step from `start` of this `length`."""
        offsets = start - model.start + length * stepper.tableau.nodes[1:]
        return stepper.tableau.interpolate(model.coordinates, offsets.clip(0) / model.length)

    def _predict_stages(
        self, stepper: RadauStepper, previous: Step, length: float, *, is_smooth: bool
    ) -> np.ndarray:
        last, nodes = previous.coordinates[-1], stepper.tableau.nodes
        if stepper.system.is_linear or not is_smooth:
            return np.tile(last, (stepper.stage_count, 1))
        fractions = 1 + nodes * length / previous.length
        extrapolated = stepper.tableau.interpolate(previous.coordinates, fractions, self.prediction_degree)
        return last + extrapolated[1:] - extrapolated[0]
