# Curiosity drives a car up a hill, where the reward is the same until it first gets there.
env: MountainCar-v0
run: PPO
stop: {env_steps: 40_000}
config:
  num_epochs: 10
  gamma: 0.98
  lr: 1e-3
  normalize_observations: true
  curiosity:
    weight: {schedule: linear, start: 0.5, end: 0.25}
    max_epochs: 2
