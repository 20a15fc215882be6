"""Run a policy in an env, to score it, record a dataset or make a video."""
