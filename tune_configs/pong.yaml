# PPO plays Pong from pixels, with the settings of its paper. Needs the `atari` extra.
env: ALE/Pong-v5
run: PPO
stop: {env_steps: 10_000_000}
config:
  num_envs_per_env_runner: 8
  train_batch_size_per_learner: 1024
  minibatch_size: 256
  num_epochs: 4
  lr: {schedule: linear, start: 2.5e-4}
  clip_param: 0.1
  entropy_coeff: 0.01
  metrics_num_episodes_for_smoothing: 20
