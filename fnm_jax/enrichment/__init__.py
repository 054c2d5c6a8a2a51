"""The greedy methods, as compiled loops over a sampled form."""
