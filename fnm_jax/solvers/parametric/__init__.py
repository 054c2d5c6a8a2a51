"""Many problems of one structure on one shared basis, by a preconditioned Krylov iteration."""
