"""Factorizations and nonlinear least squares, independent of any problem."""
