"""Collocation, Galerkin and empirical risk discretizations, behind one interface."""
