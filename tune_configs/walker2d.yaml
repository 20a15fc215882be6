# Walk on two legs. Needs the mujoco extra.
env: Walker2d-v5
run: PPO
stop: {env_steps: 1_000_000}
config:
  num_envs_per_env_runner: 16
  train_batch_size_per_learner: 2048
  minibatch_size: 256
  num_epochs: 10
  lr: {schedule: linear, start: 4e-4}
  vf_loss_coeff: 0.25
  recompute_advantages: true
  normalize_observations: true
  normalize_rewards: true
  normalizer_warmup_steps: 2048
  model: {log_std_init: -1}
  evaluation_interval: 50
  evaluation_duration: 5
