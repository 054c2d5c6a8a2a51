"""The Galerkin discretizations, which minimize the sampled energy and so need no smoothness of the data."""
