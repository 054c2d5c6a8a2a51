"""The strong form of each problem type, as weighted collocation equations."""
