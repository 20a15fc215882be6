env: reach.py:Reach
stop: {env_steps: 500_000}
config:
  num_envs_per_env_runner: 1024
  train_batch_size_per_learner: 16384
  minibatch_size: 2048
  num_epochs: 4
  lr: 1e-3
  info_metrics: [distance]
  evaluation_interval: 10
