"""Domains, and the charts that map quadrature rules from the unit cube onto them."""

# Importing `operations` registers the implementation of `-`, `|` and `&` for shapes.
from fnm_jax.domains import operations as operations
