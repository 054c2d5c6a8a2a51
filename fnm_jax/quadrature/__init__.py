"""Quadrature rules, which give weighted points in a domain and on its boundary."""
