"""The rules for RLlib's experiment files with `run: PPO`."""

import math
from collections.abc import Callable
from typing import Any

from rollcast.algorithms.ppo.settings import PPOSettings
from rollcast.errors import notices
from rollcast.settings import rllib_keys as keys
from rollcast.settings import search, spellings
from rollcast.settings.model import ModelSettings
from rollcast.settings.rllib_files import Translation

# What PPO does in RLlib when a file does not say.
PPO_DEFAULTS: dict[str, Any] = {
    "num_env_runners": 2,
    "num_envs_per_env_runner": 1,
    "train_batch_size": 4000,
    "minibatch_size": 128,
    "num_epochs": 30,
    "lr": 5e-5,
    "adam_epsilon": 1e-8,
    "grad_clip": None,
    "gamma": 0.99,
    "lambda": 1.0,
    "clip_param": 0.3,
    "vf_clip_param": 10.0,
    "vf_loss_coeff": 1.0,
    "use_kl_loss": True,
}
MODEL_DEFAULTS: dict[str, Any] = {
    "fcnet_hiddens": [256, 256],
    "free_log_std": False,
    "vf_share_layers": False,
}

# These keys group batches into reported iterations, which matters only to a stop on those.
ITERATION_LENGTH = {
    "min_time_s_per_iteration", "min_time_s_per_reporting", "min_iter_time_s",
    "min_sample_timesteps_per_iteration", "min_sample_timesteps_per_reporting",
    "min_train_timesteps_per_iteration", "min_train_timesteps_per_reporting",
    "timesteps_per_iteration",
}  # fmt: skip

# Keys that affect learning, and the one value of each that Rollcast can honour.
ONLY_VALUE: dict[str, Any] = {
    "use_gae": True,
    "use_critic": True,
    "explore": True,
    "shuffle_sequences": True,
    "synchronize_filters": True,
    "sample_async": False,
    "soft_horizon": False,
    "no_done_at_end": False,
    "input": "sampler",
    "output": None,
    "count_steps_by": "env_steps",
    "exploration_config": {"type": "StochasticSampling"},
    "preprocessor_pref": "deepmind",
    "batch_mode": "truncate_episodes",
    "optimizer": {},
}
MODEL_ONLY_VALUE: dict[str, Any] = {
    "use_attention": False,
    "custom_model": None,
    "custom_model_config": {},
    "custom_action_dist": None,
    "conv_filters": None,
    "no_final_linear": False,
    "post_fcnet_hiddens": [],
}

# Keys that only a recurrent network reads.
MEMORY_ONLY = {"max_seq_len", "lstm_cell_size", "lstm_use_prev_action", "lstm_use_prev_reward"}


class PPOTranslation(Translation):
    settings_class = PPOSettings

    def _translate_config(self, values: dict[str, Any], config: dict[str, Any]) -> None:
        self._drop_execution_keys(config, "iterations" in values["stop"])
        self._require_values(config, ONLY_VALUE, "config")
        self._check_clip_actions(config)
        self._translate_gpus(config)
        evaluation = config.get("evaluation_config") or {}
        has_default_explore = isinstance(evaluation, dict) and "explore" not in evaluation
        if config.get("evaluation_interval") and has_default_explore:
            notices.warning("Evaluation is greedy here. RLlib's PPO would sample its actions.")
        self._translate_evaluation(config)
        self._translate_stop(values["stop"], config)
        self._fill_in_defaults(config)
        self._check_fragment_length(config)

    def _drop_execution_keys(self, config: dict[str, Any], stops_on_iterations: bool) -> None:
        for key in list(config):
            if key in ITERATION_LENGTH and config[key] and stops_on_iterations:
                self.refusals.append(
                    f"`config.{key}` makes an iteration longer than one batch, which changes what "
                    "`training_iteration` stops at. Stop on `timesteps_total`."
                )
            if key in keys.EXECUTION_ONLY or key in ITERATION_LENGTH:
                self._drop(config, key)
        if config.get("num_cpus_per_learner") in ("auto", 0):
            del config["num_cpus_per_learner"]
        if config.get("num_env_runners") == 0 and "num_cpus_per_env_runner" in config:
            self._drop(config, "num_cpus_per_env_runner")

    def _check_clip_actions(self, config: dict[str, Any]) -> None:
        # Normalised actions are clipped in RLlib too, whatever `clip_actions` says.
        clips = config.pop("clip_actions", False)
        if search.is_space(clips):
            self.refusals.append(
                "`config.clip_actions` cannot be searched: actions are always clipped."
            )
        elif not clips and False in _options(config.get("normalize_actions", True)):
            self.refusals.append(
                "`config.normalize_actions: false` needs `clip_actions: true`: Rollcast never "
                "sends an action outside the bounds."
            )

    def _translate_gpus(self, config: dict[str, Any]) -> None:
        """RLlib's `num_gpus` split each minibatch over the GPUs, so each becomes a learner."""
        if config.get("num_gpus") and {"num_learners", "num_gpus_per_learner"} & config.keys():
            self._drop(config, "num_gpus")
        gpus, are_real = config.pop("num_gpus", 0), not config.pop("_fake_gpus", False)
        if not gpus:
            return
        minibatch = config.get("minibatch_size", PPO_DEFAULTS["minibatch_size"])
        if not isinstance(gpus, int | float) or gpus <= 1:
            config["num_gpus_per_learner"] = gpus if are_real else 0
        elif gpus % 1 or not isinstance(minibatch, int | float) or minibatch % gpus:
            self.refusals.append(f"`config.num_gpus: {gpus}` must divide a fixed minibatch size.")
        else:
            config.update(num_learners=gpus, num_gpus_per_learner=int(are_real))
            config["minibatch_size"] = minibatch // gpus

    def _fill_in_defaults(self, config: dict[str, Any]) -> None:
        for key, value in PPO_DEFAULTS.items():
            if not ({key} | spellings.other_spellings(key)) & config.keys():
                config[key] = value
        for schedule, constant in keys.SCHEDULES.items():
            if (points := config.pop(schedule, None)) is not None:
                config[constant] = _replaced(points, None, config.get(constant, 0.0))
        config["vf_clip_param"] = _replaced(config["vf_clip_param"], math.inf, None)
        if config["use_kl_loss"] is False:  # RLlib does not read these then
            for key in config.keys() & {"kl_coeff", "kl_target"}:
                del config[key]
        if name := config.get("observation_filter"):
            config["observation_filter"] = _replaced(
                name, "ConcurrentMeanStdFilter", "MeanStdFilter"
            )
            config.setdefault("observation_clip", None)
        config["model"] = _map_options(config.get("model") or {}, self._translate_model)

    def _translate_model(self, written: Any) -> Any:
        if not isinstance(written, dict):
            return written
        model = MODEL_DEFAULTS | written
        model["fcnet_activation"] = _replaced(model.get("fcnet_activation", "tanh"), None, "linear")
        for key in [key for key in model if key in MEMORY_ONLY]:
            if not (model.get("use_lstm") or model.get("use_gru")):
                self._drop(model, key)
        self._require_values(model, MODEL_ONLY_VALUE, "config.model")
        self._refuse_unknown(model, ModelSettings.names(), "config.model")
        return model

    def _check_fragment_length(self, config: dict[str, Any]) -> None:
        """Advantages are cut at a fragment's end, so only the length that Rollcast uses will do."""
        length = config.pop("rollout_fragment_length", "auto")
        names = ("num_env_runners", "num_envs_per_env_runner", "num_learners")
        sizes = (*names, "train_batch_size", "train_batch_size_per_learner")
        stated = {key: config[key] for key in sizes if key in config}
        if length == "auto":
            return
        steps = None
        if not search.has_space(stated):
            steps = PPOSettings.parse(stated, "config").steps_per_env
        if length != steps:
            self.refusals.append(
                f"`config.rollout_fragment_length: {length}` cuts advantages elsewhere than "
                "Rollcast, which samples a batch in one fragment per env"
                f"{f' ({steps} steps here)' if steps else ''}. Set it to auto."
            )


def _options(value: Any) -> list[Any]:
    """Return the values of a grid or a choice, or else the single value in a list."""
    kind = next((k for k in search.LISTED if isinstance(value, dict) and k in value), None)
    return value[kind] if kind and isinstance(value[kind], list) else [value]


def _map_options(value: Any, translate: Callable[[Any], Any]) -> Any:
    if not search.is_space(value):
        return translate(value)
    return {k: list(map(translate, v)) if v is _options(value) else v for k, v in value.items()}


def _replaced(value: Any, old: Any, new: Any) -> Any:
    return _map_options(value, lambda option: new if option == old else option)
