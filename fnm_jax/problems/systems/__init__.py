"""Problems that are stated by pointwise equations, for one or several components."""
