"""2D shapes, represented exactly by outlines of segments and circular arcs."""
