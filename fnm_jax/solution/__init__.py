"""This package holds the results of solves, and the evaluations and integrals that they offer."""
