# Balance a pole with DQN.
env: CartPole-v1
run: DQN
stop: {env_steps: 50_000}
config:
  model: {fcnet_hiddens: [128, 128]}
  lr: {schedule: linear, start: 1e-3}
  n_step: 5
  epsilon: [[0, 1.0], [10_000, 0.05]]
  target_network_update_freq: 200
  evaluation_interval: 5
