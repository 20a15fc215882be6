# A Decision Transformer for recorded CartPole episodes. Name them with data.paths=DATASET.
env: CartPole-v1
run: DT
stop: {updates: 1500}
config:
  model: {max_seq_len: 3}
  embed_dim: 64
  train_batch_size: 384
  min_train_timesteps_per_iteration: 38_400
  lr_schedule: [[0, 3e-3], [192_000, 0]]
  warmup_updates: 100
  grad_clip: 1
  evaluation_interval: 5
