env: Pendulum-v1
run: td3.py:TD3
stop: {env_steps: 10_000}
config:
  gamma: 0.98
  model: {free_log_std: true, log_std_init: -1}
  evaluation_interval: 5
