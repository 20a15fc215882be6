"""What the keys of RLlib's experiment files mean here. Ray 1.x to 2.61 spell them differently."""

RENAMED = {
    "num_workers": "num_env_runners",
    "num_rollout_workers": "num_env_runners",
    "num_envs_per_worker": "num_envs_per_env_runner",
    "num_cpus_per_worker": "num_cpus_per_env_runner",
    "num_gpus_per_worker": "num_gpus_per_env_runner",
    "num_learner_workers": "num_learners",
    "num_cpus_per_learner_worker": "num_cpus_per_learner",
    "num_gpus_per_learner_worker": "num_gpus_per_learner",
    "num_cpus_for_driver": "num_cpus_for_main_process",
    "num_cpus_for_local_worker": "num_cpus_for_main_process",
    "num_sgd_iter": "num_epochs",
    "sgd_minibatch_size": "minibatch_size",
    "mini_batch_size_per_learner": "minibatch_size",
    "lambda_": "lambda",
    "horizon": "max_episode_steps",
    "sample_batch_size": "rollout_fragment_length",
    "evaluation_num_episodes": "evaluation_duration",
    "metrics_smoothing_episodes": "metrics_num_episodes_for_smoothing",
    "model_config": "model",
    "model_config_dict": "model",
    "_model_config": "model",
    "_model_config_dict": "model",
}

# A schedule takes the place of its constant, as in RLlib.
SCHEDULES = {"lr_schedule": "lr", "entropy_coeff_schedule": "entropy_coeff"}

# Keys about execution or logging. They change nothing that is learned, so they get a notice.
EXECUTION_ONLY = {
    "framework", "use_pytorch", "eager", "eager_tracing", "eager_max_retraces",
    "tf_session_args", "local_tf_session_args", "enable_tf1_exec_eagerly",
    "enable_connectors", "_enable_learner_api", "_enable_rl_module_api",
    "_enable_new_api_stack", "enable_rl_module_and_learner",
    "enable_env_runner_and_connector_v2", "_disable_execution_plan_api",
    "_disable_preprocessor_api", "_disable_action_flattening",
    "simple_optimizer", "compress_observations", "placement_strategy", "episodes_to_numpy",
    "remote_worker_envs", "remote_env_batch_wait_ms", "sample_timeout_s",
    "create_env_on_driver", "create_env_on_local_worker", "create_local_env_runner",
    "disable_env_checking", "auto_wrap_old_gym_envs", "render_env", "record_env", "monitor",
    "log_level", "log_sys_usage", "log_gradients", "keep_per_episode_custom_metrics",
    "collect_metrics_timeout", "metrics_episode_collection_timeout_s",
    "ignore_worker_failures", "recreate_failed_workers", "max_num_worker_restarts",
    "ignore_env_runner_failures", "restart_failed_env_runners", "recreate_failed_env_runners",
    "max_num_env_runner_restarts", "restart_failed_sub_environments",
    "validate_workers_after_construction", "validate_env_runners_after_construction",
    "evaluation_num_workers", "evaluation_num_env_runners", "evaluation_sample_timeout_s",
    "evaluation_parallel_to_training", "always_attach_evaluation_results",
    "enable_async_evaluation", "export_native_model_files",
    "torch_compile_learner", "torch_compile_worker",
    "torch_compile_learner_dynamo_backend", "torch_compile_learner_dynamo_mode",
    "torch_compile_worker_dynamo_backend", "torch_compile_worker_dynamo_mode",
}  # fmt: skip
ENTRY_EXECUTION_ONLY = {
    "local_dir", "storage_path", "upload_dir", "sync_config", "name", "verbose",
    "log_to_file", "reuse_actors", "checkpoint_at_end",
}  # fmt: skip

# The `stop` key for each of RLlib's metrics, by the last part of the metric's name.
STOP_METRICS = {
    "episode_reward_mean": "training_return",
    "episode_return_mean": "training_return",
    "timesteps_total": "env_steps",
    "agent_timesteps_total": "env_steps",
    "num_steps_sampled": "env_steps",
    "num_env_steps_sampled": "env_steps",
    "num_agent_steps_sampled": "env_steps",
    "num_env_steps_sampled_lifetime": "env_steps",
    "num_agent_steps_sampled_lifetime": "env_steps",
    "time_total_s": "time_s",
    "training_iteration": "iterations",
}
