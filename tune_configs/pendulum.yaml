# Swing a pendulum up and hold it, with continuous torque.
env: Pendulum-v1
run: PPO
stop: {env_steps: 100_000}
config:
  num_envs_per_env_runner: 8
  train_batch_size_per_learner: 1024
  minibatch_size: 128
  num_epochs: 10
  gamma: 0.95
  lr: {schedule: linear, start: 2e-3}
  normalize_observations: true
  normalize_rewards: true
  model: {log_std_init: -0.5}
