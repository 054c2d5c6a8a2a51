"""Validation, sampling and tracing of user input: arguments, data and functions."""
