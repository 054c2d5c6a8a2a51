"""The growth of one stage: greedy rounds, with variable projection and pruning at each checkpoint."""

import jax
import numpy as np

from fnm_jax.discretization.galerkin.workspace import SpanSolution, StageWorkspace
from fnm_jax.enrichment.pruning import inspect_basis, select_retained_neurons
from fnm_jax.enrichment.variable_projection import (
    GaussNewtonModel,
    build_gauss_newton_model,
    take_damped_step,
)
from fnm_jax.estimators.report import Snapshot
from fnm_jax.linalg.levenberg_marquardt import LevenbergMarquardt
from fnm_jax.runtime.compiled import get_machine_epsilon

# The Levenberg–Marquardt damping at the start of a stage, relative to the Gauss–Newton matrix's diagonal.
INITIAL_DAMPING = 0.03


def grow_stage(workspace: StageWorkspace) -> list[Snapshot]:
    """Grow the workspace's network to the width of its plan, and return the iterates on the way."""
    plan = workspace.plan
    snapshots = list[Snapshot]()
    damping = INITIAL_DAMPING
    for checkpoint in plan.list_checkpoints(workspace.size):
        if snapshots:
            workspace.update_sketch(checkpoint)
        snapshots += workspace.add_neurons(checkpoint)
        if plan.refinement_step_count:
            workspace.solve_coefficients(refit=True, is_checkpoint=False)
            damping = _refine_and_replace_neurons(workspace, checkpoint, damping)
        workspace.solve_coefficients(refit=True, is_checkpoint=True)
        snapshots = append_snapshots(snapshots, [workspace.take_snapshot()])
        if workspace.size < checkpoint:
            break
    return snapshots


def append_snapshots(history: list[Snapshot], snapshots: list[Snapshot]) -> list[Snapshot]:
    """Return `history` followed by `snapshots`, which supersede its iterates that are at least as wide."""
    return [*(snapshot for snapshot in history if snapshot.size < snapshots[0].size), *snapshots]


def _refine_and_replace_neurons(workspace: StageWorkspace, checkpoint: int, damping: float) -> float:
    """Run variable projection in two halves, each followed by pruning and regrowth. Return the damping."""
    plan = workspace.plan
    step_count = plan.refinement_step_count
    if checkpoint < plan.width:
        step_count = -(-step_count // 3)
    for half_step_count, is_first_half in (step_count // 2, True), (step_count - step_count // 2, False):
        if not half_step_count:
            continue
        damping = _refine_parameters(workspace, half_step_count, damping)
        # After the last steps, new neurons would remain unrefined, so only unresolved ones are replaced.
        if _prune_neurons(workspace, workspace.marginal_decrease if is_first_half else 0.0):
            workspace.add_neurons(checkpoint)
            workspace.solve_coefficients(refit=False, is_checkpoint=False)
    return damping


def _refine_parameters(workspace: StageWorkspace, step_count: int, damping: float) -> float:
    """Take up to `step_count` Levenberg–Marquardt steps on the neurons' parameters. Return the damping."""
    elements = workspace.elements
    size = workspace.size
    if not size:
        return damping

    def linearize(solution: SpanSolution) -> GaussNewtonModel:
        # The workspace holds the last accepted solution, so that the previous basis is released.
        workspace.solution = solution
        return build_gauss_newton_model(
            workspace.form,
            workspace.sketch,
            elements,
            solution.basis,
            solution.iterate,
            workspace.get_step_scales(size),
            workspace.plan.padded_width,
        )

    def take_step(solution: SpanSolution, model: GaussNewtonModel, damping: float) -> SpanSolution | None:
        parameters, predicted_decrease = take_damped_step(
            elements, solution.basis.parameters, model, np.asarray(damping)
        )
        # A smaller decrease could not be distinguished from the rounding error of the energy.
        if not predicted_decrease > 10 * get_machine_epsilon() * abs(solution.sampled_energy):
            return None
        parameters = elements.manifold.separate_knots(
            np.asarray(parameters)[:size], workspace.form.interior_count
        )
        return workspace.solve_on_neurons(parameters, model.iterate_row)

    initial_energy = workspace.sampled_energy
    optimizer = LevenbergMarquardt(step_count, max_rejected_steps=3, damping_decrease=3, damping_increase=6)
    workspace.solution, damping = optimizer.minimize(
        workspace.solution,
        damping,
        objective=lambda solution: solution.sampled_energy,
        linearize=linearize,
        take_step=take_step,
    )
    # A damping at which every step was rejected is no guide to the next call.
    return damping if workspace.sampled_energy < initial_energy else INITIAL_DAMPING


def _prune_neurons(workspace: StageWorkspace, min_energy_increase: float) -> bool:
    """Remove the neurons that `select_retained_neurons` rejects, and return whether there were any."""
    network = workspace.network
    size = workspace.size
    expansion, is_resolved, iterate_row = inspect_basis(
        workspace.sketch, workspace.elements, workspace.basis, workspace.iterate.coefficients
    )
    expansion, is_resolved = jax.device_get((expansion, is_resolved))
    is_retained = select_retained_neurons(
        expansion[:size, :size], np.asarray(network.coefficients), is_resolved[:size], min_energy_increase
    )
    if is_retained.all():
        return False
    workspace.solution = workspace.solve_on_neurons(network.parameters[is_retained], iterate_row)
    return True
