"""Plots of solutions and problems. Each function takes matplotlib axes `ax`, and returns the axes."""

from fnm_jax.plots.convergence import history
from fnm_jax.plots.fields import error, solution
from fnm_jax.plots.networks import neurons
from fnm_jax.plots.problems import problem

__all__ = ["error", "history", "neurons", "problem", "solution"]
