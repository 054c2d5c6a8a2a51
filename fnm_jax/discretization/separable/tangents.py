"""The form of the derivative of a solution with respect to one parameter of the data."""

from fnm_jax.context.solve_context import SolveContext
from fnm_jax.discretization.separable.compression import FormCompressor, compress_form
from fnm_jax.discretization.separable.terms import SeparableForm
from fnm_jax.linalg.trains.cross import CrossApproximator
from fnm_jax.linalg.trains.functions import FunctionTrain
from fnm_jax.problems.problem import Problem


def compress_tangent_form(
    tangent_problem: Problem,
    solution: FunctionTrain,
    context: SolveContext,
    approximator: CrossApproximator,
    rtol: float,
) -> SeparableForm:
    """Return the form of A u′ = f′ − A′ u.

    Args:
        tangent_problem: `context.problem` with each datum replaced by its derivative.
        solution: u.
        context, approximator, rtol: as for `compress_form`.
    """
    form = compress_form(context, approximator, rtol)
    operator_terms, load_terms, dirichlet = FormCompressor(context, approximator, rtol).compress_terms(
        tangent_problem
    )
    known_terms = operator_terms if tangent_problem.half_order else []
    return form._replace(
        load_terms=load_terms, dirichlet=dirichlet, known_terms=known_terms, known_function=solution
    )
