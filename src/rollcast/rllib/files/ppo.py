"""The rules for RLlib's experiment files with `run: PPO`."""

import math
from typing import Any

from rollcast.algorithms.ppo.settings import PPOSettings
from rollcast.errors import notices
from rollcast.rllib.files import rllib_model, rllib_policies
from rollcast.rllib.files.networks import (
    ITERATION_LENGTH,
    MODEL_RLLIB_ONLY,
    NetworkTranslation,
    map_options,
    options_of,
)
from rollcast.settings import rllib_keys as keys
from rollcast.settings import search, spellings
from rollcast.settings.multi_agent import OVERRIDES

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
_ENV_COUNTS = ("num_env_runners", "num_envs_per_env_runner")


class PPOTranslation(NetworkTranslation):
    settings_class = PPOSettings

    def _translate_config(self, values: dict[str, Any], config: dict[str, Any]) -> None:
        is_new_stack = self._is_for_the_new_stack(config)
        lengths = {
            key
            for key in ITERATION_LENGTH
            if not ("iterations" in values["stop"] and config.get(key))
        }
        self._drop_execution_keys(config, keys.EXECUTION_ONLY | lengths)
        self._translate_policies(config)
        if not self._translate_atari(values, config):
            config.pop("preprocessor_pref", None)  # it only chose how Atari's frames are prepared
        self._respell(config)
        fixed = {k: v for k, v in PPOSettings.fixed.items() if not PPOSettings.accepts(k)}
        self._require_values(config, fixed, "config")
        self._check_clip_actions(config)
        self._translate_gpus(config)
        self._tell_evaluation_is_greedy(config, "PPO")
        self._translate_evaluation(config)
        self._translate_stop(values["stop"], config)
        self._fill_in_defaults(config)
        self._translate_model(config, is_new_stack)

    def _respell(self, config: dict[str, Any]) -> None:
        super()._respell(config)
        for schedule, constant in keys.SCHEDULES.items():
            if (points := config.pop(schedule, None)) is not None:
                usual = config.get(constant, PPO_DEFAULTS.get(constant, 0.0))
                config[constant] = _replaced(points, None, usual)

    def _translate_policies(self, config: dict[str, Any]) -> None:
        section = config.pop("multiagent", {})
        if isinstance(section, dict):
            own = ("policies", "policy_mapping_fn", *rllib_policies.WITHOUT_EFFECT)
            section = section | {key: config.pop(key) for key in own if key in config}
        config |= rllib_policies.translated(section, config.get(OVERRIDES) or {})
        if config.get("policies") and "agent" in self._as_written.get("env_steps", ""):
            notices.warning("`stop.%s` counts env steps here.", self._as_written["env_steps"])

    def _translate_gpus(self, config: dict[str, Any]) -> None:
        """RLlib's `num_gpus` split each minibatch over the GPUs, so each becomes a learner."""
        if config.get("num_gpus") and {"num_learners", "num_gpus_per_learner"} & config.keys():
            self._drop(config, "num_gpus")
        gpus, are_real = config.pop("num_gpus", None), not config.pop("_fake_gpus", False)
        if not gpus:
            if gpus is not None:
                config.setdefault("num_gpus_per_learner", 0)
            return
        minibatch = config.get("minibatch_size", PPO_DEFAULTS["minibatch_size"])
        runners, envs = (config.get(key, PPO_DEFAULTS[key]) for key in _ENV_COUNTS)
        are_fixed = all(isinstance(count, int) for count in (gpus, runners, envs))
        if are_fixed and max(runners, 1) * envs < gpus:
            notices.warning("One learner trains, as there are too few envs for %s of them.", gpus)
            gpus = 1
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
        config["vf_clip_param"] = _replaced(config["vf_clip_param"], math.inf, None)
        if config["use_kl_loss"] is False:  # RLlib does not read these then
            for key in config.keys() & {"kl_coeff", "kl_target"}:
                del config[key]
        if name := config.get("observation_filter"):
            config["observation_filter"] = _replaced(
                name, "ConcurrentMeanStdFilter", "MeanStdFilter"
            )
            config.setdefault("observation_clip", None)
        if config.get("use_gae") is False and not search.is_space(config["lambda"]):
            config["lambda"] = 1.0  # RLlib does not read it then

    def _translate_model(self, config: dict[str, Any], is_new_stack: bool) -> None:
        written = config.pop("model", None) or {}
        if "rl_module_spec" in PPOSettings.needs_rllib(config):  # the module reads its own keys
            model = written
        else:
            model = map_options(written, lambda each: self._default_model(each, is_new_stack))
        models = [each for each in options_of(model) if isinstance(each, dict)]
        if PPOSettings.needs_rllib(config) or any(MODEL_RLLIB_ONLY.keys() & m for m in models):
            config["model_config"] = model
            if config["adam_epsilon"] == PPO_DEFAULTS["adam_epsilon"]:  # RLlib's PPO has no other
                del config["adam_epsilon"]
            return
        padding = {"conv_padding": "same" if is_new_stack else "same_but_last"}
        for each in models:
            each |= rllib_model.with_rllibs_encoders(padding | each)
            each["conv_filters"] = map_options(each["conv_filters"], lambda f: f or "auto")
        config["model"] = model


def _replaced(value: Any, old: Any, new: Any) -> Any:
    return map_options(value, lambda option: new if option == old else option)
