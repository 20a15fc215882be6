env: CartPole-v1
stop: {env_steps: 100_000, episode_return: 300}
config:
  train_batch_size_per_learner: 512
  lr: 1e-3
  normalize_observations: true
  normalize_rewards: true
  model:
    custom_encoder: fourier.py:FourierEncoder
    custom_encoder_config: {frequencies: 16}
