"""The rules for RLlib's experiment files with `run: PPO`."""

import math
import re
from collections.abc import Callable
from typing import Any

from rollcast.algorithms.on_policy import rllib_policies
from rollcast.algorithms.ppo.settings import PPOSettings
from rollcast.errors import notices
from rollcast.settings import rllib_keys as keys
from rollcast.settings import rllib_model, search, spellings
from rollcast.settings.model import ModelSettings
from rollcast.settings.multi_agent import OVERRIDES
from rollcast.settings.rllib_files import Translation
from rollcast.settings.sections import EnvironmentSettings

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
    "min_time_s_per_iteration",
    "min_sample_timesteps_per_iteration",
    "min_train_timesteps_per_iteration",
}
EVALUATION_RUNNERS = {"evaluation_num_env_runners", "evaluation_parallel_to_training"}
NEW_STACK_SWITCHES = (
    "enable_rl_module_and_learner",
    "_enable_new_api_stack",
    "_enable_rl_module_api",
)

# Keys that affect learning, and the one value of each that Rollcast can honour.
ONLY_VALUE: dict[str, Any] = {
    "shuffle_sequences": True,
    "synchronize_filters": True,
    "sample_async": False,
    "soft_horizon": False,
    "no_done_at_end": False,
    "input": "sampler",
    "exploration_config": {"type": "StochasticSampling"},
    "preprocessor_pref": "deepmind",
    "optimizer": {},
    "env_task_fn": None,
}
MODEL_ONLY_VALUE: dict[str, Any] = {
    "use_attention": False,
    "custom_model": None,
    "custom_model_config": {},
    "custom_options": {},
    "custom_action_dist": None,
    "custom_preprocessor": None,
    "no_final_linear": False,
    "encoder_latent_dim": None,
    "state_shape": None,
}
# Keys of `model` about execution, or about preprocessing that only Atari's frames got.
MODEL_WITHOUT_EFFECT = (
    *("_time_major", "_disable_", "_use_default_native_models", "always_check_shapes"),
    *("uses_new_env_runners", "attention_", "conv_transpose_"),
    *("dim", "framestack", "grayscale", "zero_mean"),
)
# Keys of `model` that only RLlib's own module acts on, each with its value of no effect.
MODEL_RLLIB_ONLY: dict[str, Any] = {
    "fcnet_use_layernorm": False,
    "head_fcnet_use_layernorm": False,
    "log_std_clip_param": 20.0,
}
_ENV_COUNTS = ("num_env_runners", "num_envs_per_env_runner")
_OLD_ATARI_ID = re.compile(r"(?:ale_py:)?(\w+)NoFrameskip-v4")


class PPOTranslation(Translation):
    settings_class = PPOSettings

    def _translate_config(self, values: dict[str, Any], config: dict[str, Any]) -> None:
        is_new_stack = self._is_for_the_new_stack(config)
        self._drop_execution_keys(config, "iterations" in values["stop"])
        self._translate_policies(config)
        if not self._translate_atari(values, config):
            config.pop("preprocessor_pref", None)  # it only chose how Atari's frames are prepared
        if config.get("exploration_config") == {}:  # RLlib merges it into its default
            del config["exploration_config"]
        fixed = {k: v for k, v in PPOSettings.fixed.items() if not PPOSettings.accepts(k)}
        self._require_values(config, ONLY_VALUE | fixed, "config")
        self._check_clip_actions(config)
        self._translate_gpus(config)
        evaluation = config.get("evaluation_config") or {}
        has_default_explore = isinstance(evaluation, dict) and "explore" not in evaluation
        if config.get("evaluation_interval") and has_default_explore:
            notices.warning("Evaluation is greedy here. RLlib's PPO would sample its actions.")
        self._translate_evaluation(config)
        self._translate_stop(values["stop"], config)
        self._fill_in_defaults(config)
        self._translate_model(config, is_new_stack)

    def _is_for_the_new_stack(self, config: dict[str, Any]) -> bool:
        if stated := [config[key] for key in NEW_STACK_SWITCHES if key in config]:
            return any(stated)
        has_new_name = "model_config" in self._as_written.get("model", "")
        return has_new_name or bool(
            config.keys() & {"num_learners", "train_batch_size_per_learner"}
        )

    def _drop_execution_keys(self, config: dict[str, Any], stops_on_iterations: bool) -> None:
        kept = EVALUATION_RUNNERS if config.get("evaluation_interval") else set()
        unused = keys.EXECUTION_ONLY - kept
        for key in list(config):
            if key in unused or (
                key in ITERATION_LENGTH and not (stops_on_iterations and config[key])
            ):
                self._drop(config, key)
        # Old files list these with nothing in them.
        named = ["policies", "policy_graphs", "policy_mapping_fn"]
        for key, parts in (("multiagent", named), ("callbacks", None)):
            group = config.get(key)
            if isinstance(group, dict) and not any(map(group.get, parts or group)):
                self._drop(config, key)
        if config.get("num_cpus_per_learner") in ("auto", 0):
            del config["num_cpus_per_learner"]
        if config.get("num_env_runners") == 0 and "num_cpus_per_env_runner" in config:
            self._drop(config, "num_cpus_per_env_runner")

    def _translate_policies(self, config: dict[str, Any]) -> None:
        section = config.pop("multiagent", {})
        if isinstance(section, dict):
            own = ("policies", "policy_mapping_fn", *rllib_policies.WITHOUT_EFFECT)
            section = section | {key: config.pop(key) for key in own if key in config}
        config |= rllib_policies.translated(section, config.get(OVERRIDES) or {})
        if config.get("policies") and "agent" in self._as_written.get("env_steps", ""):
            notices.warning("`stop.%s` counts env steps here.", self._as_written["env_steps"])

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
        if config.get("use_gae") is False and not search.is_space(config["lambda"]):
            config["lambda"] = 1.0  # RLlib does not read it then

    def _translate_atari(self, values: dict[str, Any], config: dict[str, Any]) -> bool:
        """Ask ALE's vector env for the frames that RLlib's wrappers made, if the env is Atari."""
        old_ids = [_OLD_ATARI_ID.fullmatch(str(each)) for each in _options(values.get("env"))]
        if all(old_ids):
            values["env"] = _map_options(
                values["env"], lambda name: _OLD_ATARI_ID.sub(r"ALE/\1-v5", name)
            )
        elif not all(
            EnvironmentSettings(env=each).is_atari for each in _options(values.get("env"))
        ):
            return False
        env_config, model = config.get("env_config") or {}, config.get("model") or {}
        if not isinstance(env_config, dict) or not isinstance(model, dict):
            return True
        own = {"frameskip": 1, "repeat_action_probability": 0.0} if all(old_ids) else {}
        env_config = own | env_config
        # RLlib skips 4 frames and takes the maximum of the last two only if the env skips none.
        if (skip := env_config.pop("frameskip", 4)) != 1:
            config.setdefault("frame_skip", skip)
            env_config.setdefault("maxpool", False)
        if search.has_space([model.get("dim"), model.get("framestack"), skip]):
            self.refusals.append("Atari's `dim`, `framestack` and `frameskip` cannot be searched.")
        if "dim" in model:
            env_config |= dict.fromkeys(("img_height", "img_width"), model.pop("dim"))
        if not model.pop("framestack", True):
            env_config["stack_num"] = 1
        config["env_config"] = env_config
        notices.warning("An episode is a whole game here. RLlib ended one at each lost life.")
        return True

    def _translate_model(self, config: dict[str, Any], is_new_stack: bool) -> None:
        written = config.pop("model", None) or {}
        if "rl_module_spec" in PPOSettings.needs_rllib(config):  # the module reads its own keys
            model = written
        else:
            model = _map_options(written, lambda each: self._default_model(each, is_new_stack))
        models = [each for each in _options(model) if isinstance(each, dict)]
        if PPOSettings.needs_rllib(config) or any(MODEL_RLLIB_ONLY.keys() & m for m in models):
            config["model_config"] = model
            if config["adam_epsilon"] == PPO_DEFAULTS["adam_epsilon"]:  # RLlib's PPO has no other
                del config["adam_epsilon"]
            return
        padding = {"conv_padding": "same" if is_new_stack else "same_but_last"}
        for each in models:
            each |= rllib_model.with_rllibs_encoders(padding | each)
            each["conv_filters"] = _map_options(each["conv_filters"], lambda f: f or "auto")
        config["model"] = model

    def _default_model(self, written: Any, is_new_stack: bool) -> Any:
        """Return the keys of RLlib's default model as `DefaultModelConfig` names them."""
        if not isinstance(written, dict):
            return written
        if written.get("post_fcnet_hiddens") and not is_new_stack:
            notices.warning(
                "`post_fcnet_hiddens` becomes `head_fcnet_hiddens`, as on RLlib's new API stack: "
                "the actor and the critic each get these layers."
            )
        names = {key: str(keys.MODEL_RENAMED.get(key, key)) for key in written}
        self._as_written |= {new: old for old, new in names.items()}
        model = MODEL_DEFAULTS | {names[key]: value for key, value in written.items()}
        if (both := model.pop("lstm_use_prev_action_reward", -1)) != -1:  # -1 is RLlib's "unset"
            model |= {"lstm_use_prev_action": both, "lstm_use_prev_reward": both}
        model = {k: v for k, v in model.items() if (k, v) not in MODEL_RLLIB_ONLY.items()}
        unread = rllib_model.unread_keys(model)
        for key in list(model):
            if key in unread or key.startswith(MODEL_WITHOUT_EFFECT):
                self._drop(model, key)
        self._require_values(model, MODEL_ONLY_VALUE, "config.model")
        self._refuse_unknown(model, [*ModelSettings.names(), *MODEL_RLLIB_ONLY], "config.model")
        return model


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
