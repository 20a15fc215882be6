"""Log to Weights & Biases from a separate process, so that training never waits for it."""
