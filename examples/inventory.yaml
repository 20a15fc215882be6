env: inventory.shop:Shop
stop: {env_steps: 300_000}
config:
  env_config: {years: [2019, 2020, 2021]}
  info_metrics: {cost: sum, fees: sum, lost_sales: sum, stock: mean}
  normalize_observations: true
  normalize_rewards: true
  gamma: 0.95
  lambda: 0.9
  lr: {schedule: linear, start: 2e-3}
  entropy_coeff: {schedule: linear, start: 0.02}
  minibatch_size: 256
  num_epochs: 5
  # The best checkpoint is chosen on 2022, which leaves 2023 unseen.
  evaluation_interval: 25
  evaluation_duration: 50
  evaluation_config: {env_config: {years: [2022]}}
