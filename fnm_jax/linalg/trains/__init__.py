"""Tensor trains: sums of products that share their factors. They are NumPy arrays, since ranks adapt."""
