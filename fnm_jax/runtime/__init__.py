"""This package holds the JAX runtime support: arrays, compilation, batching, devices and threads."""
