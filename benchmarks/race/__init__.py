"""This package compares fnm_jax with other solvers. `docs/race.md` describes the method."""
