# Search CartPole's settings with Optuna and ASHA, then confirm the best three on fresh seeds.
env: CartPole-v1
run: PPO
stop: {env_steps: 60_000}
config:
  train_batch_size_per_learner: 1024
  minibatch_size: 256
  lr: {loguniform: [1e-4, 1e-2]}
  num_epochs: {randint: [2, 11]}
  lambda: {uniform: [0.8, 1.0]}
  metrics_num_episodes_for_smoothing: 30
sweep:
  num_samples: 24
  searcher: optuna
  scheduler: asha
  confirm: {top: 3, seeds: 5}
