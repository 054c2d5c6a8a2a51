"""The implementation of `Mesh`: file readers, cell topology, and tetrahedral geometry."""
