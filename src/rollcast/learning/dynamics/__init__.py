"""Training a dynamics model: from a dataset, from rollouts, or beside a policy as its curiosity."""
