# Learn to order as the rule does, from its logs. Name them with data.paths=DATASET.
env: inventory.shop:Shop
run: BC
stop: {updates: 2000}
config:
  env_config: {years: [2022]}
  info_metrics: {cost: sum, fees: sum, lost_sales: sum, stock: mean}
  # PPO takes over these normalisers and the critic, so they match inventory.yaml.
  normalize_observations: true
  normalize_rewards: true
  gamma: 0.95
  n_step: 5
  lr: {schedule: linear, start: 5e-3}
  evaluation_duration: 50
