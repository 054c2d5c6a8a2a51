"""Problem definitions, and their sampling into discrete weak forms."""
