"""Off-policy evaluation: what a policy would earn, estimated from logs of another."""
