"""Weights & Biases. A process of its own follows the run folder, so training never waits for it."""
