"""Sampled energies and collocation equations: the discrete problems that the solvers work on."""
