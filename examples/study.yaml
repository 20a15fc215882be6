# Three methods on three envs, with five seeds each. See docs/studies.md.
seeds: [0, 1, 2, 3, 4]
stop: {env_steps: 61_440}
config:
  num_envs_per_env_runner: 8
  train_batch_size_per_learner: 2048
  minibatch_size: 256
  num_epochs: 8
  lr: 2e-3
  lambda: 0.95
  evaluation_interval: 5
envs:
  CartPole-v1: {}
  Acrobot-v1: {}
  Pendulum-v1: {config.gamma: 0.95}
methods:
  PPO: {run: PPO}
  PPG: {run: "ppg.py:PPG", config.policy_iterations: 8}
  RLlib PPO:
    run: ray.rllib.algorithms.ppo:PPO
    config:   # Rollcast's defaults in place of RLlib's
      num_env_runners: 0
      model: {fcnet_hiddens: [64, 64], vf_share_layers: false}
      grad_clip: 0.5
      clip_param: 0.2
      vf_loss_coeff: 0.5
      vf_clip_param: 1e9
      use_kl_loss: false
