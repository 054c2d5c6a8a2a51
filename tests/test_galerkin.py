"""The Galerkin discretizations under the adaptive solver, and the plans of their stages."""

import dataclasses

import pytest

import fnm_jax as fnm
from benchmarks.published import build_cosine_problem
from fnm_jax.discretization.galerkin import relaxed, workspace
from fnm_jax.discretization.galerkin.plan import StagePlan
from tests.solver_cases import SOLVER_CASES, build_screened_case

pytestmark = pytest.mark.slow

ORTHOGONAL = SOLVER_CASES["weak"].options
RELAXED = SOLVER_CASES["relaxed"].options


@pytest.mark.parametrize("options", [ORTHOGONAL, RELAXED], ids=["orthogonal", "relaxed"])
def test_statistics_name_the_formulation_and_count_the_points(options):
    stats = fnm.solve(build_screened_case(0).problem, neurons=16, **options).stats
    assert stats["formulation"] == "Galerkin"
    assert stats["points"] > 16
    assert stats["steps"] >= 1


def test_time_limit_keeps_the_first_stage():
    u = fnm.solve(build_screened_case(0).problem, neurons=256, time_limit=1e-9, **ORTHOGONAL)
    assert u.result == fnm.Result.time_reached
    assert u.neurons == 128
    assert build_screened_case(0).compute_error(u) < 3 * u.error_estimate


def test_interrupt_keeps_the_steps_of_an_unfinished_bound_search(monkeypatch):
    run_steps = relaxed.run_steps
    calls = []

    def interrupt_sixth_call(*arguments):
        calls.append(None)
        if len(calls) == 6:
            raise KeyboardInterrupt
        return run_steps(*arguments)

    monkeypatch.setattr(relaxed, "run_steps", interrupt_sixth_call)
    with pytest.raises(fnm.Interrupted) as caught:
        fnm.solve(
            build_screened_case(0).problem, neurons=64, dictionary=fnm.Tanh(), method=fnm.RelaxedGreedy()
        )
    u = caught.value.solution
    assert build_screened_case(0).compute_error(u) < 3 * u.error_estimate


def test_interrupt_on_a_given_rule_keeps_the_last_finished_stage(monkeypatch):
    add_neurons = workspace.StageWorkspace.add_neurons

    def interrupt_second_stage(stage, width):
        if width == 256 and not stage.context.is_auxiliary:
            raise KeyboardInterrupt
        return add_neurons(stage, width)

    monkeypatch.setattr(workspace.StageWorkspace, "add_neurons", interrupt_second_stage)
    with pytest.raises(fnm.Interrupted) as caught:
        fnm.solve(build_screened_case(0).problem, neurons=256, quadrature=fnm.Gauss(1024, 4), **ORTHOGONAL)
    u = caught.value.solution
    assert u.history.neurons[-1] == 128
    assert build_screened_case(0).compute_error(u) < 3 * u.error_estimate


@pytest.mark.parametrize(
    ("final_width", "expected_step_counts"), [(0, [4, 4]), (512, [4, 4]), (1024, [2, 0]), (2048, [4, 2])]
)
def test_early_stages_refine_for_no_more_flops_than_the_last_stage_takes(final_width, expected_step_counts):
    plan = StagePlan(
        build_cosine_problem(3, 1)[0], fnm.ReLU(3), fnm.OrthogonalGreedy(), False, final_width=final_width
    )
    step_counts = [dataclasses.replace(plan, width=width).refinement_step_count for width in (256, 512)]
    assert step_counts == expected_step_counts
