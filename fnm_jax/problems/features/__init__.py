"""The search for features of the data that are small enough to fall between the points of a rule."""
