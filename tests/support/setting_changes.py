"""For each setting, another value to try, or the reason why it changes no result.

`tests/settings/test_every_setting_acts.py` trains with each. A key without an algorithm's name
before it stands for every algorithm that has it. `{data}` and the like are paths of that test.
"""

import dataclasses
from pathlib import Path
from typing import Any

CODE = Path(__file__).with_name("walked_envs.py")


@dataclasses.dataclass
class Change:
    value: Any
    beside: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The other settings with which it can act. It is also tried without them."""
    on_resume: Any = None
    """Another value for a resume, if a run has by then passed the one for the start."""


BOX = {"env_config.box": True}
IMAGES = {"env_config.sees": "image"}
GRAPHS = {"env_config.sees": "graph"}
PARTS = {"env_config.sees": "parts"}
GROUPS = PARTS | {"observation_groups.actor": ["rest"]}
LSTM = {"model.use_lstm": True, "model.lstm_cell_size": 4}
HEAD = {"model.head_fcnet_hiddens": [4]}
TASKS = {"tasks": [{"name": "easy"}, {"name": "rich", "env_config": {"pay": 2}}]}
WRAPPED = [{"name": f"{CODE}:Raise"}]
DATA = {"input_config.paths": ["{data}"]}
PRIORITIES = {"replay_buffer_config.type": "PrioritizedEpisodeReplayBuffer"}
AGENTS = {"env": f"{CODE}:Trio"}
TWO_POLICIES = AGENTS | {"policy_mapping": {"a": "first", "[bc]": "others"}}
SELF_PLAY = AGENTS | {"self_play": {"snapshot_interval": 1, "current_fraction": 0.1}}
KL = {"use_kl_loss": True}
FOUR_WIDE = {"type": "Box", "shape": [4], "low": -9, "high": 9, "dtype": "float32"}


def _initializers():
    parts = {"fcnet": {}, "conv": IMAGES, "head_fcnet": HEAD, "lstm": LSTM}
    for part, beside in parts.items():
        for kind in ("kernel", "bias"):
            key = f"model.{part}_{kind}_initializer"
            yield key, Change("normal_", beside)
            yield f"{key}_kwargs", Change({"std": 0.1}, beside | {key: "normal_"})


def _tasks(key):
    yield key, Change(TASKS["tasks"])
    for name, value in {"name": "x", "env_config": {"pay": 3}, "max_episode_steps": 2}.items():
        yield f"{key}.0.{name}", Change(value, {key: TASKS["tasks"]})


def _wrappers(key):
    yield key, Change(WRAPPED)
    yield f"{key}.0.name", Change(f"{CODE}:Raise", {key: [{"name": "PassiveEnvChecker"}]})
    yield f"{key}.0.kwargs", Change({"pay": 3}, {key: WRAPPED})


DYNAMICS = {
    "model.fcnet_hiddens": Change([5]),
    "model.cell_size": Change(5),
    "model.obs_scale": Change(0.5),
    "model.reward_components": Change(2),
    "encoder": Change({"features": 4}),
    "encoder.path": Change("{policy}"),
    "encoder.features": Change(5, {"encoder.features": 4}),
    "encoder.conv_filters": Change([[2, 9, 9]], IMAGES),
    "obs_loss_coef": Change(0.3),
    "action_loss_coef": Change(0.3),
    "reward_loss_coef": Change(0.3),
    "buffer_size": Change(16),
    "window_length": Change(2),
    "minimum_dataset_size": Change(60, on_resume=200),
    "minimum_new_data_count": Change(40),
    "max_epochs": Change(2),
    "windows_per_epoch": Change(4),
    "windows_per_update": Change(2),
    "lr": Change(0.02),
    "grad_clip": Change(1e-3),
}
SMALL_DYNAMICS = {
    **{"model.fcnet_hiddens": [4], "model.cell_size": 4, "window_length": 3, "max_epochs": 1},
    **{"minimum_dataset_size": 8, "windows_per_epoch": 8, "windows_per_update": 4},
}


def _as_curiosity(values):
    return {key if key in IMAGES else f"curiosity.{key}": value for key, value in values.items()}


CURIOUS = _as_curiosity(SMALL_DYNAMICS | {"weight": 1})

CHANGES = {
    "env": Change("{other_env}"),
    "env_config": Change({"pay": 2}),
    "noop_max": Change(2),
    "frame_skip": Change(2),
    "render_observations": Change(True),
    "max_episode_steps": Change(3),
    **dict(_wrappers("wrappers")),
    **dict(_tasks("tasks")),
    "info_metrics": Change(["cost"]),
    "task_weights": Change([1, 9], TASKS),
    "curriculum": Change({"threshold": 1e9}, TASKS),
    "curriculum.threshold": Change(
        -1e9, TASKS | {"curriculum.threshold": 1e9, "metrics_num_episodes_for_smoothing": 2}
    ),
    "action_mask_source": Change("none", {"env_config.masks": True}),
    "DT action_mask_source": Change("info", {"env_config.masks": True}),
    "grayscale": Change(True, IMAGES),
    "resize": Change([40, 40], IMAGES),
    "observation_groups": Change({"actor": ["rest"]}, PARTS),
    "observation_groups.actor": Change(["near"], GROUPS),
    "observation_groups.critic": Change(["near", "rest"], GROUPS),
    "frame_stack": Change(2),
    "standardize_images": Change(True, IMAGES),
    "normalize_observations": Change(True),
    "observation_clip": Change(0.5, {"normalize_observations": True}),
    "normalize_actions": Change(False, BOX),
    "reward_scale": Change(0.1),
    "clip_rewards": Change(True),
    "normalize_rewards": Change(True),
    "normalizer_warmup_steps": Change(8, {"normalize_observations": True}),
    "num_envs_per_env_runner": Change(4),
    "metrics_num_episodes_for_smoothing": Change(1),
    "bf16": Change(True, IMAGES),
    "evaluation_interval": Change(2),
    "evaluation_duration": Change(3),
    "evaluation_config.env_config": Change({"pay": 2}),
    "evaluation_config.max_episode_steps": Change(2),
    **dict(_wrappers("evaluation_config.wrappers")),
    **dict(_tasks("evaluation_config.tasks")),
    "callbacks": Change([f"{CODE}:Counting"]),
    "seed": Change(1),
    "train_batch_size_per_learner": Change(24),
    "gamma": Change(0.5),
    "batch_mode": Change("complete_episodes"),
    "adam_epsilon": Change(0.1),
    "grad_clip": Change(1e-3),
    "lr": Change(0.02),
    # The actor-critic
    "model.fcnet_hiddens": Change([5]),
    "model.fcnet_activation": Change("elu"),
    "model.vf_share_layers": Change(True),
    "model.head_fcnet_hiddens": Change([4]),
    "model.head_fcnet_activation": Change("elu", HEAD),
    "model.squash_actions": Change(False),
    **dict.fromkeys(("PPO model.squash_actions", "BC model.squash_actions"), Change(True)),
    "model.free_log_std": Change(True),
    **dict.fromkeys(("PPO model.free_log_std", "BC model.free_log_std"), Change(False)),
    "model.log_std_init": Change(-1),
    "model.conv_filters": Change([[2, 9, 9]], IMAGES),
    "model.conv_padding": Change("same", IMAGES),
    "model.conv_activation": Change("elu", IMAGES),
    "model.conv_features": Change(4, IMAGES),
    "model.custom_encoder": Change(f"{CODE}:Encoder", {"model.fcnet_hiddens": None}),
    "model.custom_encoder_config": Change(
        {"width": 2}, {"model.fcnet_hiddens": None, "model.custom_encoder": f"{CODE}:Encoder"}
    ),
    "model.use_lstm": Change(True),
    "model.use_gru": Change(True),
    "model.lstm_cell_size": Change(5, LSTM),
    "model.max_seq_len": Change(2, LSTM),
    "model.lstm_use_prev_action": Change(True, LSTM),
    "model.lstm_use_prev_reward": Change(True, LSTM),
    "model.graph_layers": Change(1, GRAPHS),
    "model.graph_features": Change(8, GRAPHS),
    "model.graph_heads": Change(2, GRAPHS),
    "model.graph_reverse_edges": Change(False, GRAPHS),
    "model.graph_readout": Change("max", GRAPHS),
    **dict(_initializers()),
    # Several agents
    "policy_mapping": Change(TWO_POLICIES["policy_mapping"], AGENTS),
    "policy_mapping_fn": Change(f"{CODE}:policy_of", AGENTS),
    "policies": Change({"first": "random"}, TWO_POLICIES),
    "policies.first.function": Change("random", TWO_POLICIES),
    "policies.first.init_from": Change("{policy}", TWO_POLICIES),
    "policies.first.policy_id": Change(
        "others", TWO_POLICIES | {"policies.first.init_from": "{policies}"}
    ),
    "policies.first.observation_space": Change(FOUR_WIDE, TWO_POLICIES),
    "policies.first.action_space": Change(FOUR_WIDE, TWO_POLICIES),
    "policies_to_train": Change(["first"], TWO_POLICIES),
    "algorithm_config_overrides_per_module": Change({"first": {"lr": 0.02}}, TWO_POLICIES),
    "count_steps_by": Change("agent_steps", AGENTS),
    "central_critic": Change(True, AGENTS),
    "self_play": Change(SELF_PLAY["self_play"], AGENTS),
    "self_play.opponents": Change("latest", SELF_PLAY),
    "self_play.pool_size": Change(1, SELF_PLAY),
    "self_play.snapshot_interval": Change(3, SELF_PLAY),
    "self_play.current_fraction": Change(0.9, SELF_PLAY),
    "self_play.teams": Change([["a"], ["b", "c"]], SELF_PLAY),
    "self_play.evaluation_opponent": Change(
        f"{CODE}:stand_still", SELF_PLAY | {"env_config.box": False}
    ),
    # PPO
    "minibatch_size": Change(16),
    "num_epochs": Change(3),
    "lambda": Change(0.5),
    "use_gae": Change(False),
    "rollout_fragment_length": Change(4),
    "recompute_advantages": Change(True),
    "normalize_advantages": Change(False),
    "weight_decay": Change(0.1),
    "clip_param": Change(1e-3),
    "dual_clip": Change(1.0001),
    "ewma_decay": Change(0.5, {"clip_param": 1e-3}),
    "entropy_coeff": Change(0.1),
    "vf_loss_coeff": Change(0.1),
    "value_loss": Change("huber"),
    "huber_delta": Change(0.1, {"value_loss": "huber"}),
    "value_clip_range": Change(1e-3),
    "vf_clip_param": Change(1.0),
    "use_kl_loss": Change(True),
    "kl_coeff": Change(5.0, KL),
    "kl_target": Change(1e-9, KL),
    "target_kl": Change(1e-9),
    "desired_kl": Change(1e-9),
    "curiosity": Change({"weight": 1}),
    "curiosity.weight": Change(2, CURIOUS),
    "curiosity.env_reward_weight": Change(0.1, CURIOUS),
    **{
        f"curiosity.{key}": Change(
            change.value, CURIOUS | _as_curiosity(change.beside), change.on_resume
        )
        for key, change in DYNAMICS.items()
    },
    # Learning from a replay buffer
    "n_step": Change(3),
    "tau": Change(0.5),
    "target_network_update_freq": Change(24),
    "min_sample_timesteps_per_iteration": Change(48),
    "min_train_timesteps_per_iteration": Change(96),
    "updates_per_env_step": Change(0.5),
    "num_steps_sampled_before_learning_starts": Change(24, on_resume=100),
    "replay_buffer_config.type": Change("PrioritizedEpisodeReplayBuffer"),
    "DQN replay_buffer_config.type": Change("EpisodeReplayBuffer"),
    "replay_buffer_config.capacity": Change(24),
    "replay_buffer_config.alpha": Change(0.1, PRIORITIES),
    "replay_buffer_config.beta": Change(1.0, PRIORITIES),
    "store_buffer_in_checkpoints": Change(False),
    "offline_fraction": Change(0.25, DATA),
    "q_model_config.fcnet_hiddens": Change([5]),
    "q_model_config.fcnet_activation": Change("elu"),
    "q_model_config.fcnet_use_layernorm": Change(True),
    "twin_q": Change(False),
    **dict.fromkeys(("actor_lr", "critic_lr", "alpha_lr", "value_lr"), Change(0.02)),
    "initial_alpha": Change(0.1),
    "target_entropy": Change(5.0),
    "policy_delay": Change(2),
    "epsilon": Change(0.1),
    "double_q": Change(False),
    "dueling": Change(False),
    "DQN td_error_loss_fn": Change("mse"),
    "td_error_loss_fn": Change("huber"),
    "expectile": Change(0.9),
    "beta": Change(0.5),
    "max_weight": Change(0.1),
    # Datasets
    "input_config.paths": Change(["{other_data}"]),
    "input_config.format": Change("csv", DATA),
    **{
        f"input_config.columns.{name}": Change(f"other_{name}", DATA)
        for name in ("obs", "action", "reward", "next_obs")
    },
    **{
        f"input_config.columns.{name}": Change("other_end", DATA)
        for name in ("done", "terminated", "truncated")
    },
    **{
        f"input_config.columns.{name}": Change("lane", DATA)
        for name in ("episode_id", "t", "env_id", "agent_id")
    },
    "input_config.columns.policy_id": Change("parity", DATA),
    "input_config.horizon": Change(4, DATA),
    "observation_space": Change(FOUR_WIDE, DATA),
    "action_space": Change(FOUR_WIDE, DATA),
    "actions_in_input_normalized": Change(True, DATA | BOX),
    "top_fraction": Change(0.5, DATA),
    "held_out_fraction": Change(0.3, DATA),
    # The Decision Transformer
    "DT model.max_seq_len": Change(2),
    "DT bf16": Change(True),
    "embed_dim": Change(4),
    "num_layers": Change(2),
    "num_heads": Change(2),
    "horizon": Change(20),
    "return_conditioning": Change(False),
    "DT replay_buffer_config.capacity": Change(2),
    "replay_buffer_config.sampling": Change("uniform"),
    "replay_buffer_config.max_seq_len": Change(2),
    "replay_buffer_config.max_ep_len": Change(20),
    "target_return": Change([-50, 50]),
    "train_batch_size": Change(10),
    "lr_schedule": Change([[0, 0.01], [10, 0.02]]),
    "warmup_updates": Change(100),
    "optimizer.weight_decay": Change(0.5),
    "optimizer.betas": Change([0.5, 0.5]),
    **dict.fromkeys(("embed_pdrop", "resid_pdrop", "attn_pdrop"), Change(0.5)),
    **{f"loss_coef_{head}": Change(0.5) for head in ("actions", "obs", "returns_to_go")},
    "before_learn_on_batch": Change(f"{CODE}:halve_returns"),
    # ForwardDynamics
    **{f"ForwardDynamics {key}": change for key, change in DYNAMICS.items()},
    "acting_policy": Change("{policy}"),
    "policy_id": Change("1", DATA | {"input_config.columns.policy_id": "parity", "policy_id": "0"}),
    "prediction_steps": Change(2),
}

_WORKERS = "It needs Ray or a GPU. tests/distributed and tests/cluster show what it does."
_CONSENT = "It only allows an import, which is refused without it."
NOT_TRIED = {
    **dict.fromkeys(
        (
            *("num_env_runners", "num_cpus_per_env_runner", "num_gpus_per_env_runner"),
            *("sample_timeout_s", "max_num_env_runner_restarts", "preempt_stragglers_after"),
            *("num_learners", "num_gpus_per_learner", "deterministic_cuda"),
            *("sample_while_learning", "evaluation_num_env_runners"),
            "evaluation_parallel_to_training",
        ),
        _WORKERS,
    ),
    **dict.fromkeys(
        ("num_cpus_per_learner", "num_cpus_for_main_process", "use_free_cores", "compile"),
        "It changes the speed, and results at most by rounding.",
    ),
    **dict.fromkeys(("allow_code", "encoder.allow_code", "curiosity.encoder.allow_code"), _CONSENT),
    **dict.fromkeys(
        ("input_config.missing_reward", "input_config.log_positions"),
        "It is for the log of a server. See tests/serving/test_log_as_dataset.py.",
    ),
    "gym_env_vectorize_mode": "It chooses how the same envs are stepped. See tests/envs.",
    **dict.fromkeys(
        ("DT input_config.columns.next_obs", "ForwardDynamics input_config.columns.next_obs"),
        "It describes the data, so that one `data` serves algorithms that read that column too.",
    ),
    **dict.fromkeys(
        ("ForwardDynamics tasks.0.name", "ForwardDynamics evaluation_config.tasks.0.name"),
        "It is a label, so that one list of tasks also serves algorithms that report on each.",
    ),
    "DQN normalize_actions": "RLlib's files set it. It gets a notice, as DQN has no Box actions.",
    "input_config.columns.action_prob": "Only the estimates from logs read it. See tests/data.",
    **dict.fromkeys(
        ("input_config.max_gap", "input_config.day_first", "input_config.categories"),
        "It is for logs with dates or texts. See tests/data/test_business_logs.py.",
    ),
    "input_config.kept_categories": "It is for `init_from`. See tests/policy/test_env_numbers.py.",
    "python_path": "It only says where modules are found.",
    **dict.fromkeys(
        (
            *("input_config.decimal", "input_config.episodes_span_files"),
            *("input_config.max_expansion", "clip_actions"),
        ),
        "It settles what to do with files that are refused without it. See tests/data.",
    ),
}

# These are accepted where they do nothing, and must act beside the settings of their `Change`.
_FROM_RLLIB = "RLlib's files and configs set it for any env."
ONLY_BESIDE = {
    "action_mask_source": "`none` is true of an env without masks.",
    "count_steps_by": "With one agent, an agent's step is an env step.",
    "model.conv_padding": _FROM_RLLIB,
    "normalize_actions": f"{_FROM_RLLIB} It gets a notice.",
    "actions_in_input_normalized": f"{_FROM_RLLIB} It gets a notice.",
}
# These only state a fact, so any value other than the true one is refused.
ONLY_CHECKED = {
    *("observation_space", "action_space", "input_config.format"),
    *("policies.first.observation_space", "policies.first.action_space"),
    "replay_buffer_config.max_seq_len",
}
