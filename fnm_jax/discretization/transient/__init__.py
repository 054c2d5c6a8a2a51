"""Time-dependent problems, as an outer iteration on least-squares collocation."""
