"""The collocation equations, null space and stability of problems with several components."""
