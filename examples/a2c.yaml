env: CartPole-v1
run: a2c.py:A2C
stop: {env_steps: 200_000, episode_return: 300}
config:
  train_batch_size_per_learner: 256
  minibatch_size: 256
  num_epochs: 1
  lr: 2e-3
  normalize_rewards: true
