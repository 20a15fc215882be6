# Learn to order better than the rule from its logs, with no env. Name them with data.paths=DATASET.
run: IQL
stop: {updates: 10_000}
config:
  beta: {grid_search: [0, 10, 30]}
  expectile: 0.8
  normalize_observations: true
  normalize_rewards: true
  gamma: 0.9
  tau: 0.02
  model: {fcnet_hiddens: [64, 64]}
  q_model_config: {fcnet_hiddens: [64, 64]}
  actor_lr: {schedule: linear, start: 3e-3}
  critic_lr: {schedule: linear, start: 3e-3}
  value_lr: {schedule: linear, start: 3e-3}
