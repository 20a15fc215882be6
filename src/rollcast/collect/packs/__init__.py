"""Sampling for a pack: many trials whose networks act in one call."""
