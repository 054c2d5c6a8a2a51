"""Empirical risk minimization on `Samples`, where no new points can be drawn."""
