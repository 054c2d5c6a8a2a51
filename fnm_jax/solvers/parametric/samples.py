"""One differentiable basis that serves all rows of some sample parameters."""

import dataclasses
import logging
from typing import Any, NamedTuple

import jax
import numpy as np

from fnm_jax.context.criteria import SolveMonitor
from fnm_jax.inputs.pointwise import cache_traces
from fnm_jax.runtime import threads
from fnm_jax.solution.solution import Result
from fnm_jax.solvers.options import SolveOptions
from fnm_jax.solvers.parametric.basis import MemberSolutions, SharedBasis
from fnm_jax.solvers.parametric.derivatives import TangentProbe
from fnm_jax.solvers.parametric.family import ProblemFamily, count_members, select_members
from fnm_jax.solvers.parametric.growth import FamilyTraits
from fnm_jax.solvers.parametric.rounds import SharedRounds, analyze_family
from fnm_jax.solvers.parametric.trial_space import SharedTrialSpace
from fnm_jax.solvers.progress import open_progress_bar
from fnm_jax.strong_form.analysis import CollocationUnavailableError

# The samples are solved to this fraction of the tolerance, so that most other parameters meet it too.
SAMPLE_TOLERANCE_FRACTION = 0.4

log = logging.getLogger(__name__)


class SampleFit(NamedTuple):
    """A basis, and the samples' solutions on it. Their results are for the tightened tolerance."""

    trial_space: SharedTrialSpace
    basis: SharedBasis
    probe: TangentProbe | None
    solutions: MemberSolutions


def fit_samples(family: ProblemFamily, parameters: Any, options: SolveOptions) -> SampleFit | None:
    """Grow a basis until it serves every row of `parameters`, or cannot. Return None if they share none."""
    analysis = analyze_family(family, parameters, dataclasses.replace(options, time_limit=None))
    if not analysis.can_share_basis:
        return None
    criteria = options.criteria
    tolerances = np.array([criteria.rtol, criteria.atol])
    rtol, atol = (SAMPLE_TOLERANCE_FRACTION * tolerances).tolist()
    sample_options = dataclasses.replace(
        options, criteria=dataclasses.replace(criteria, rtol=rtol, atol=atol)
    )
    monitor = SolveMonitor(options.time_limit)
    traits = FamilyTraits(analysis.anisotropic, is_differentiable=True)
    rounds = SharedRounds(family, parameters, sample_options, monitor, traits)
    with (
        threads.limit_blas_threads(),
        cache_traces(),
        open_progress_bar(options.progress, None, "neurons", rate=False) as bar,
    ):
        monitor.bar = None if bar.disable else bar
        try:
            solutions = _serve_all(rounds, np.arange(count_members(parameters)))
        except CollocationUnavailableError as error:
            log.info("The samples share no basis: %s", error)
            return None
    return SampleFit(
        dataclasses.replace(rounds.trial_space, options=options),
        dataclasses.replace(rounds.basis, tolerances=tolerances),
        _build_probe(rounds, parameters) if options.throw else None,
        solutions,
    )


def _serve_all(rounds: SharedRounds, members: np.ndarray) -> MemberSolutions:
    rounds.start(members)
    _require_served(rounds.block_solutions.is_supported, rounds.block_solutions)
    rounds.grow(1.0)
    while True:
        chunks = [
            select_members(padded._replace(residual=None), slice(len(chunk)))
            for chunk, padded in rounds.solve(members)
        ]
        solutions = jax.tree.map(lambda *parts: np.concatenate(parts), *chunks)
        _require_served(solutions.is_supported & solutions.has_converged, solutions)
        missed = members[(solutions.result != Result.successful) & (solutions.target_norm > 0)]
        if rounds.is_exhausted or not len(missed):
            return solutions
        # Other samples fill the block, which keeps the reference operator central.
        worst = missed[np.argsort(-solutions.error_estimate[missed])][: rounds.block_size // 2]
        rounds.replace_block(np.concatenate([worst, members]))
        if not rounds.grow(1.0):
            return solutions


def _require_served(is_served: Any, solutions: MemberSolutions) -> None:
    if not (is_served | (solutions.result == Result.invalid_data)).all():
        raise CollocationUnavailableError("some operators may be singular, or are too far from their mean")


def _build_probe(rounds: SharedRounds, parameters: Any) -> TangentProbe:
    rng, basis, solutions = np.random.default_rng(0), rounds.basis, rounds.block_solutions

    def draw_direction(leaf: np.ndarray) -> np.ndarray:
        values = np.nan_to_num(leaf.astype(float), posinf=0.0, neginf=0.0)
        scales, magnitude = values.std(axis=0), np.abs(values).mean() or 1.0
        return np.where(scales > 0, scales, magnitude) * rng.standard_normal(leaf.shape[1:])

    rtol, atol = basis.tolerances
    tolerances = atol + rtol * basis.compute_centered_norms(solutions.coordinates @ basis.values)
    is_measured = solutions.target_norm > 0
    ratios = tolerances[is_measured] / solutions.target_norm[is_measured]
    return TangentProbe(
        jax.tree.map(draw_direction, parameters), np.median(ratios) if len(ratios) else np.ones(())
    )
