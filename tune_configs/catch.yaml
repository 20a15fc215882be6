# PPO catches a ball from pixels, in about a minute.
env: rollcast/Catch-v0
run: PPO
stop: {env_steps: 30_000}
config:
  grayscale: true
  train_batch_size_per_learner: 512
  lr: {schedule: linear, start: 1e-3}
  entropy_coeff: 0.01
  evaluation_duration: 100
