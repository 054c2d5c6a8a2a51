"""Least-squares collocation of the strong form."""
