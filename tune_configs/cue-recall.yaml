# PPO with masks and an LSTM recalls a cue.
env: rollcast/CueRecall-v0
run: PPO
stop: {env_steps: 60_000}
config:
  info_metrics: [success, illegal]
  train_batch_size_per_learner: 1024
  minibatch_size: 128
  lr: {schedule: linear, start: 2e-3}
  entropy_coeff: 0.02
  evaluation_duration: 100
  model: {fcnet_hiddens: [64], use_lstm: true, lstm_cell_size: 64, vf_share_layers: true}
