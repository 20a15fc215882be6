"""The off-policy loop: sample a few steps, add them to a replay buffer, and learn from that."""
