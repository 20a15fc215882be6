# PPO with masks and an LSTM recalls a cue.
env: rollcast/CueRecall-v0
run: PPO
stop: {env_steps: 60_000}
config:
  info_metrics: [success, illegal]
  train_batch_size_per_learner: 1024
  lr: {schedule: linear, start: 5e-3}
  entropy_coeff: 0.01
  evaluation_duration: 100
  model: {fcnet_hiddens: [64], use_lstm: true, lstm_cell_size: 64, vf_share_layers: true}
