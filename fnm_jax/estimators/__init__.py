"""A posteriori error estimators."""
