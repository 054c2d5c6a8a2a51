"""The Galerkin form on tensor-product splines, for data on a grid."""
