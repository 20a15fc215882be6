env: corridor.py:Corridor
stop: {env_steps: 20_000}
config:
  env_config: {length: 10}
  max_episode_steps: 100
  num_env_runners: 2
