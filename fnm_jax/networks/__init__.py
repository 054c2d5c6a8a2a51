"""Shallow networks, which are sums of dictionary elements."""
