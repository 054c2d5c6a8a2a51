"""Computational tools for the theory: norms, approximation rates, error bounds and convergence studies."""

from fnm_jax.theory.approximation import Approximation
from fnm_jax.theory.bernstein import Hat, bernstein_counterexample
from fnm_jax.theory.bounds import (
    complexity_bound,
    deviation_bound,
    monte_carlo_bound,
    monte_carlo_dirichlet_bound,
    penalty_bound,
    quadrature_bound,
    quadrature_dirichlet_bound,
    quadrature_penalty_bound,
    rademacher_bound,
    relaxed_bound,
    sampled_energy_bound,
)
from fnm_jax.theory.complexity import rademacher
from fnm_jax.theory.convergence_study import convergence
from fnm_jax.theory.encodability import ThreeParameters, three_parameters
from fnm_jax.theory.greedy import jones, orthogonal_greedy
from fnm_jax.theory.integrals import Integral, peano, radon
from fnm_jax.theory.networks import coefficient_norm
from fnm_jax.theory.rates import (
    analytic_entropy_exponent,
    barron_order,
    cube_entropy,
    entropy_order,
    relu_order,
    relu_smoothness,
    smooth_dictionary_order,
    sobolev_entropy_order,
    sobolev_order,
)
from fnm_jax.theory.representation import Representation
from fnm_jax.theory.sampling import interpolated_sampling, maurey, sharp_example
from fnm_jax.theory.schedules import Schedule, monte_carlo_schedule, quadrature_schedule
from fnm_jax.theory.spectrum import barron_norm
from fnm_jax.theory.study import Study
from fnm_jax.theory.suprema import dictionary_norm
from fnm_jax.theory.variation import VariationNorm, variation_norm

__all__ = [
    "Approximation",
    "Hat",
    "Integral",
    "Representation",
    "Schedule",
    "Study",
    "ThreeParameters",
    "VariationNorm",
    "analytic_entropy_exponent",
    "barron_norm",
    "barron_order",
    "bernstein_counterexample",
    "coefficient_norm",
    "complexity_bound",
    "convergence",
    "cube_entropy",
    "deviation_bound",
    "dictionary_norm",
    "entropy_order",
    "interpolated_sampling",
    "jones",
    "maurey",
    "monte_carlo_bound",
    "monte_carlo_dirichlet_bound",
    "monte_carlo_schedule",
    "orthogonal_greedy",
    "peano",
    "penalty_bound",
    "quadrature_bound",
    "quadrature_dirichlet_bound",
    "quadrature_penalty_bound",
    "quadrature_schedule",
    "rademacher",
    "rademacher_bound",
    "radon",
    "relaxed_bound",
    "relu_order",
    "relu_smoothness",
    "sampled_energy_bound",
    "sharp_example",
    "smooth_dictionary_order",
    "sobolev_entropy_order",
    "sobolev_order",
    "three_parameters",
    "variation_norm",
]
