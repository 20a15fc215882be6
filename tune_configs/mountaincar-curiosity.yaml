# Curiosity drives a car up a hill, where the reward is the same until it first gets there.
env: MountainCar-v0
run: PPO
stop: {env_steps: 150_000}
config:
  normalize_observations: true
  curiosity:
    weight: {schedule: linear, start: 0.5}
    max_epochs: 2
