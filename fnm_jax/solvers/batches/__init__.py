"""The stages of `solve_batch`: a shared basis, vectorized traced solves, and then eager solves."""
