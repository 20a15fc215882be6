# PPO with an LSTM balances CartPole without seeing its velocities.
env: rollcast/CartPoleNoVelocity-v0
run: PPO
stop: {env_steps: 200_000}
config:
  num_envs_per_env_runner: 16
  train_batch_size_per_learner: 512
  minibatch_size: 256
  num_epochs: 8
  lr: {schedule: linear, start: 2e-3}
  normalize_observations: true
  normalize_rewards: true
  evaluation_interval: 20
  model: {fcnet_hiddens: [64], use_lstm: true, lstm_cell_size: 64, max_seq_len: 16}
