# PPO plays Pong on a GPU, with 64 games that step during each update. Needs the `atari` extra.
env: ALE/Pong-v5
run: PPO
stop: {env_steps: 10_000_000}
config:
  num_envs_per_env_runner: 64
  sample_while_learning: true
  train_batch_size_per_learner: 2048
  minibatch_size: 256
  num_epochs: 3
  lr: 4e-4
  clip_param: 0.2
  entropy_coeff: 0.01
  metrics_num_episodes_for_smoothing: 50
