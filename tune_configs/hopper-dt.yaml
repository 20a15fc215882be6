# The Decision Transformer paper's recipe, for one of Minari's MuJoCo datasets.
# Get the data with `minari download mujoco/hopper/medium-v0`. For another task, override env,
# data.paths and config.target_return: the paper asks for 6,000 in HalfCheetah and 5,000 in Walker2d.
env: Hopper-v5
run: DT
stop: {updates: 100_000}
data: {paths: [~/.minari/datasets/mujoco/hopper/medium-v0]}
config:
  model: {max_seq_len: 20}
  embed_dim: 128
  num_layers: 3
  num_heads: 1
  horizon: 1000
  train_batch_size: 1280
  min_train_timesteps_per_iteration: 128_000
  lr: 1e-4
  warmup_updates: 10_000
  optimizer: {weight_decay: 1e-4, betas: [0.9, 0.999]}
  grad_clip: 0.25
  target_return: [3600, 1800]
  evaluation_interval: 50
