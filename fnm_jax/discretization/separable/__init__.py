"""The Galerkin method on products of one-dimensional functions, with exact integrals."""
