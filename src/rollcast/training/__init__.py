"""The maths of learning, and the loops that collect a batch and train on it. No Ray."""
