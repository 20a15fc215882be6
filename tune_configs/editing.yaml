# A graph policy learns to complete expressions, with a curriculum of depths.
env: rollcast/ExpressionEditing-v0
run: PPO
stop: {env_steps: 150_000}
config:
  tasks:
    - {name: depth-1, env_config: {depth: 1}, max_episode_steps: 4}
    - {name: depth-2, env_config: {depth: 2}, max_episode_steps: 5}
    - {name: depth-3, env_config: {depth: 3}, max_episode_steps: 6}
    - {name: depth-4, env_config: {depth: 4}, max_episode_steps: 7}
  task_weights: [1, 1, 2, 4]
  curriculum: {threshold: 0.7}
  info_metrics: [success]
  num_envs_per_env_runner: 32
  train_batch_size_per_learner: 1024
  minibatch_size: 128
  num_epochs: 3
  gamma: 0.9
  lr: {schedule: linear, start: 2e-3}
  entropy_coeff: {schedule: linear, start: 0.02}
  model: {graph_layers: 2, graph_features: 48, head_fcnet_hiddens: [64]}
  evaluation_interval: 25
  evaluation_duration: 200
  evaluation_config:
    tasks:
      - {name: held-out, env_config: {depth: 4, held_out: true}, max_episode_steps: 7}
