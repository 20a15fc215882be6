"""What the algorithms share: the base algorithm, its config, runner, learner and module."""
