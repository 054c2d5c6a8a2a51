"""`solve` under a `jax.vmap` that is not jitted. The members' values are known, so they share a basis."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from fnm_jax.inputs.programs import UNTRACEABLE
from fnm_jax.problems.problem import Problem
from fnm_jax.runtime.arrays import Array, is_traced, is_under_jit
from fnm_jax.runtime.batching import read_concrete_batch
from fnm_jax.runtime.compiled import get_working_dtype
from fnm_jax.runtime.jaxpr import eval_jaxpr, get_open_jaxpr
from fnm_jax.solution.solution import Result
from fnm_jax.solution.traced import TracedSolution
from fnm_jax.solvers.options import SolveOptions
from fnm_jax.solvers.parametric.derivatives import compute_coefficients
from fnm_jax.solvers.parametric.family import ProblemFamily, count_members, select_members
from fnm_jax.solvers.parametric.samples import SAMPLE_TOLERANCE_FRACTION, fit_samples
from fnm_jax.solvers.traced.partitioning import PartitionedProblem, is_data_function

# Fewer members keep the levels of a traced solve, whose compiled code does not depend on their values.
MIN_MEMBER_COUNT = 16
# So many perturbed members are added, so that the basis resolves derivatives in every traced value.
PERTURBED_MEMBER_COUNT = 8
RELATIVE_PERTURBATION = 0.2


def solve_concrete_batch(partitioned: PartitionedProblem, options: SolveOptions) -> TracedSolution | None:
    """Return this member's solution on a basis that is grown for all members, or None if there is none."""
    if is_under_jit() or is_traced(options.key) or options.mesh is not None or options.time_limit is not None:
        return None
    if partitioned.traced_domain is not None:
        return None
    build_problem, tracers = _lift_tracers(partitioned.problem)
    batch = read_concrete_batch(tracers) if tracers else None
    if batch is None or count_members(batch[1]) < MIN_MEMBER_COUNT:
        return None
    index, stacks = batch
    samples = tuple(map(_append_perturbed_members, stacks))
    with jax.core.eval_context():
        try:
            fit = fit_samples(
                ProblemFamily(build_problem), samples, dataclasses.replace(options, progress=False)
            )
        except (*UNTRACEABLE, TypeError, ValueError):
            return None  # the traced solve raises the error in its own terms, or flags the members
    if fit is None:
        return None
    solutions = fit.solutions
    is_accurate = (solutions.result == Result.width_reached) & (
        SAMPLE_TOLERANCE_FRACTION * solutions.error_ratio <= 1
    )
    results = np.where(is_accurate, Result.successful, solutions.result)
    arrays = jax.device_put((solutions.coordinates, solutions.error_estimate, results))
    coordinates, error_estimate, result = select_members(arrays, index)
    coefficients = compute_coefficients(fit.basis, fit.probe, tuple(tracers), coordinates)
    return fit.trial_space.build_solution(coefficients, error_estimate, result, partitioned.traced_problem)


def _append_perturbed_members(stack: np.ndarray) -> np.ndarray:
    rng = np.random.default_rng(0)
    members = stack[rng.integers(len(stack), size=PERTURBED_MEMBER_COUNT)]
    if stack.dtype.kind == "f":
        steps = RELATIVE_PERTURBATION * rng.standard_normal(members.shape)
        # Signs are kept, so that valid data stays valid.
        members = np.where(members == 0, abs(steps), members * np.exp(steps)).astype(stack.dtype)
    return np.concatenate([stack, members])


def _lift_tracers(problem: Problem) -> tuple[Callable[[Any], Problem], list[Array]]:
    """Return `problem` as a function of the tracers in it and in its functions' closures, and those tracers.

    The list is empty if a function that takes more than a point may read one.
    """
    leaves, structure = jax.tree.flatten(problem, is_leaf=is_data_function)
    point = np.zeros(problem.domain.dimension, get_working_dtype())
    programs = dict[int, Any]()
    for index, leaf in enumerate(leaves):
        if callable(leaf):
            try:
                programs[index] = jax.make_jaxpr(lambda x, leaf=leaf: jnp.asarray(leaf(x)))(point)
            except UNTRACEABLE:
                continue  # a NumPy function, which reads no tracer
            except TypeError:
                return lambda _: problem, []
    candidates = [*leaves, *(constant for program in programs.values() for constant in program.consts)]
    tracers = {id(value): value for value in candidates if isinstance(value, jax.core.Tracer)}

    def build_problem(values: Any) -> Problem:
        substitutes = dict(zip(tracers, values, strict=True))
        substitute = lambda value: substitutes.get(id(value), value)

        def build_leaf(index: int, leaf: Any) -> Any:
            program = programs.get(index)
            if program is None or not is_traced(program.consts):
                return substitute(leaf)
            constants = [*map(substitute, program.consts)]
            return lambda x: eval_jaxpr(get_open_jaxpr(program), constants, jnp.asarray(x, point.dtype))[0]

        return structure.unflatten([build_leaf(*pair) for pair in enumerate(leaves)])

    return build_problem, [*tracers.values()]
