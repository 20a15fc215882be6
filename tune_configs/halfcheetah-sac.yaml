# Run fast after a tenth of the steps that the halfcheetah preset takes. Needs the mujoco extra.
env: HalfCheetah-v5
run: SAC
stop: {env_steps: 100_000}
config:
  normalize_observations: true
  q_model_config: {fcnet_use_layernorm: true}
  updates_per_env_step: 2
  policy_delay: 2
  train_batch_size_per_learner: 128
  num_steps_sampled_before_learning_starts: 5000
  gamma: 0.97
  actor_lr: 1e-3
  critic_lr: 1e-3
  alpha_lr: 1e-3
  initial_alpha: 0.2
  evaluation_interval: 10
  evaluation_duration: 5
