# Swing a two-link arm above a line with DQN.
env: Acrobot-v1
run: DQN
stop: {env_steps: 100_000}
config:
  model: {fcnet_hiddens: [128, 128]}
  normalize_observations: true
  lr: {schedule: linear, start: 1e-3}
  train_batch_size_per_learner: 128
  n_step: 5
  epsilon: [[0, 1.0], [10_000, 0.05]]
  target_network_update_freq: 250
  evaluation_interval: 10
  evaluation_duration: 20
