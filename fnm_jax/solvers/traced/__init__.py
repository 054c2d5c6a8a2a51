"""The solver that JAX can trace: all shapes are static, and a result code replaces exceptions."""
