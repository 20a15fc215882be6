# CartPole as tensor functions, with thousands of copies. On a GPU, nothing leaves the device.
env: CartPole-v1
run: PPO
stop: {env_steps: 2_000_000}
config:
  gym_env_vectorize_mode: tensor
  num_envs_per_env_runner: 1024
  train_batch_size_per_learner: 32768
  minibatch_size: 4096
  num_epochs: 4
  gamma: 0.98
  lambda: 0.8
  lr: {schedule: linear, start: 2e-3}
  evaluation_interval: 20
