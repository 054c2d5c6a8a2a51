"""Proposals for corners, edges, holes, fronts and boundary layers, and the points that resolve them."""
