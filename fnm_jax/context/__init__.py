"""What every discretization of one solve shares: criteria, methods, monitor and warm start."""
