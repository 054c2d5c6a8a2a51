"""Dictionaries: the families of pure functions that neurons are drawn from."""
