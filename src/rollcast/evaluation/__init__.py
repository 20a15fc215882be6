"""Playing episodes with a policy, to score it, record a dataset or make a video."""
