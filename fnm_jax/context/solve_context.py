"""A validated problem, with the options and the analysis that every part of one solve shares."""

import dataclasses
from typing import Any

import numpy as np

from fnm_jax.context.criteria import SolveMonitor, StoppingCriteria
from fnm_jax.context.warm_start import WarmStart
from fnm_jax.forms.form import Form
from fnm_jax.forms.null_space import (
    NullSpace,
    add_null_space_constraint,
    compute_load_on_modes,
    find_null_space,
)
from fnm_jax.forms.stability import Stability
from fnm_jax.networks.network import Network, evaluate_network_jets
from fnm_jax.problems.features.problem_search import find_small_features
from fnm_jax.problems.features.search import SmallFeature, build_feature_rule
from fnm_jax.problems.problem import Problem
from fnm_jax.problems.regularity import measure_stability
from fnm_jax.problems.systems.problem import SystemProblem
from fnm_jax.quadrature.automatic import PROBE_RULE, AutomaticRule
from fnm_jax.quadrature.rule import Rule
from fnm_jax.runtime.compiled import get_machine_epsilon
from fnm_jax.strong_form.analysis import StrongFormAnalysis
from fnm_jax.strong_form.systems.analysis import analyze_system

# The leading coefficient is searched for discontinuities if its roughness exceeds this value.
MIN_JUMP_ROUGHNESS = 1e-6
# The compatibility condition is integrated on independent draws of this rule, whose scatter is its error.
COMPATIBILITY_RULE = AutomaticRule(2**15)
COMPATIBILITY_DRAW_COUNT = 4


@dataclasses.dataclass(frozen=True)
class SolveContext:
    """What is constant during one solve.

    Attributes:
        null_space: the polynomials that cost no energy, or None if there are none.
        roughness: that of the leading coefficient.
        has_jumps: whether a discontinuity was found in the leading coefficient.
        base: a fixed network that the unknown function is added to.
        stability: the distance of the operator from singularity.
        is_auxiliary: whether this solve only serves another's error estimate, and so shows no progress.
        features: those of the data that uniform points may miss.
        system_analysis: the strong form of a `SystemProblem`, which has no weak form to fall back on.
    """

    problem: Problem
    criteria: StoppingCriteria
    monitor: SolveMonitor
    rng: np.random.Generator
    null_space: NullSpace | None
    roughness: float
    has_jumps: bool
    base: Network | None = None
    stability: Stability = Stability(1.0, 1.0)
    start: WarmStart | None = None
    is_auxiliary: bool = False
    features: tuple[SmallFeature, ...] = ()
    system_analysis: StrongFormAnalysis | None = None

    @property
    def stability_margin(self) -> float:
        """The estimated smallest singular value of the operator. It is 1 for a convex problem."""
        return min(1.0, self.stability.margin)

    def sample(self, rule: Rule, *, whole_boundary: bool = False) -> Form:
        """Return the weak form on a draw of `rule`, with the base and the null space constraint."""
        form = self.problem.sample(rule, self.rng, whole_boundary=whole_boundary)
        if self.base is not None:
            form = dataclasses.replace(form, offset=evaluate_network_jets(self.base, form.points, form.order))
        return form if self.null_space is None else add_null_space_constraint(form, self.null_space)

    def update_progress(self, neuron_count: int, estimate: float | None = None) -> None:
        """Update the progress bar, unless this solve is auxiliary."""
        if not self.is_auxiliary:
            self.monitor.update_progress(neuron_count, estimate)

    def reseed(self, label: int) -> "SolveContext":
        """Return a copy whose random numbers depend only on the solve's key and on `label`."""
        seed: Any = self.rng.bit_generator.seed_seq
        return dataclasses.replace(self, rng=np.random.default_rng([*np.ravel(seed.entropy), label, 1]))

    def build_auxiliary(self, atol: float = 0.0, base: Network | None = None) -> "SolveContext":
        """Return the context of a solve to `atol` of the same problem, on independent random numbers."""
        criteria = dataclasses.replace(self.criteria, rtol=0.0, atol=atol)
        return dataclasses.replace(
            self, criteria=criteria, rng=self.rng.spawn(1)[0], base=base, start=None, is_auxiliary=True
        )


def build_context(
    problem: Problem, criteria: StoppingCriteria, monitor: SolveMonitor, rng: np.random.Generator
) -> SolveContext:
    """Sample and analyze the problem's data, so that invalid data raises before any kernel compiles."""
    problem.validate_boundary()
    if isinstance(problem, SystemProblem):
        return _build_system_context(problem, criteria, monitor, rng)
    if criteria.norm == "energy" and not problem.has_finite_energy:
        raise ValueError("`norm` cannot be 'energy' here: under a PointLoad the solution's is infinite.")
    probe = problem.sample(PROBE_RULE, rng)
    features = find_small_features(problem)
    feature_rule = build_feature_rule(problem.domain, features, COMPATIBILITY_RULE.points)
    if feature_rule is not None:
        probe = problem.sample(feature_rule, rng)
    null_space = find_null_space(probe, problem.domain)
    stability = measure_stability(problem, probe, null_space is None, rng)
    if null_space is not None:
        _require_compatibility(problem, null_space, feature_rule or COMPATIBILITY_RULE, rng)
    roughness = problem.measure_roughness()
    has_jumps = roughness > MIN_JUMP_ROUGHNESS and problem.has_jumps()
    return SolveContext(
        problem,
        criteria,
        monitor,
        rng,
        null_space,
        roughness,
        has_jumps,
        stability=stability,
        features=features,
    )


def _build_system_context(
    problem: SystemProblem, criteria: StoppingCriteria, monitor: SolveMonitor, rng: np.random.Generator
) -> SolveContext:
    if criteria.norm != "L2":
        raise ValueError(f"`norm` must be 'L2' for a system or for complex data, not {criteria.norm!r}.")
    features = find_small_features(problem)
    analysis = analyze_system(problem, criteria.rtol, features)
    assert analysis.structure is not None
    context = SolveContext(problem, criteria, monitor, rng, None, 0.0, False, features=features)
    return dataclasses.replace(context, stability=analysis.structure.stability, system_analysis=analysis)


def _require_compatibility(
    problem: Problem, null_space: NullSpace, rule: Rule, rng: np.random.Generator
) -> None:
    """Raise a ValueError if the load does work on the null space, beyond the quadrature error."""
    forms = (problem.sample(rule, rng) for _ in range(COMPATIBILITY_DRAW_COUNT))
    draws = np.array([compute_load_on_modes(null_space, form) for form in forms])
    work, absolute_work = draws.mean(axis=0)
    tolerance = 10 * draws[:, 0].std(axis=0) + np.sqrt(get_machine_epsilon()) * absolute_work.max()
    if (np.abs(work) <= tolerance).all():
        return
    if problem.half_order == 1:
        total = work[0] / null_space.coefficients[0, 0]
        cause = f"`source` and the boundary flux must balance, but ∫f + ∮g = {total:.6g}"
    else:
        cause = "`source` and the boundary loads must do no work on the polynomials that cost no energy"
    raise ValueError(
        f"The problem has no solution: it violates the compatibility condition of its null space. {cause}. "
        "Correct the data, or add a `reaction` or a Dirichlet, Clamped or Robin condition."
    )
