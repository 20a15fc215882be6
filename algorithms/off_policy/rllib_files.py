"""The rules for RLlib's experiment files that all off-policy algorithms share."""

from typing import Any, ClassVar

from rollcast.algorithms.off_policy.settings import PRIORITIZED, UNIFORM, ReplayBufferSettings
from rollcast.algorithms.stock.rllib_files import StockTranslation
from rollcast.errors import notices
from rollcast.settings import rllib_keys as keys
from rollcast.settings import rllib_model, search, spellings
from rollcast.settings.algorithm import AlgorithmSettings
from rollcast.settings.model import QModelSettings
from rollcast.settings.overrides import Overrides
from rollcast.settings.rllib_network_files import (
    ITERATION_LENGTH,
    ONLY_VALUE,
    NetworkTranslation,
    map_options,
    options_of,
)

# Keys that only steer how RLlib's workers read a dataset. Here the learners read it themselves.
READING_ONLY = {
    "input_read_method", "input_read_method_kwargs", "input_read_episodes", "input_read_batch_size",
    "input_read_sample_batches", "input_compress_columns", "map_batches_kwargs",
    "iter_batches_kwargs", "materialize_data", "materialize_mapped_data", "postprocess_inputs",
    "prelearner_buffer_kwargs", "prelearner_module_synch_period", "shuffle_buffer_size",
}  # fmt: skip
# Keys that only RLlib's own algorithm acts on, each with the values at which it has no effect.
_RLLIB_ONLY: dict[str, tuple[Any, ...]] = {
    "noisy": (False,),
    "num_atoms": (1,),
    **dict.fromkeys(("rl_module_spec", "learner_class", "env_runner_cls", "policies"), (None,)),
    **dict.fromkeys(
        ("env_to_module_connector", "module_to_env_connector", "learner_connector"), (None,)
    ),
}
_OLD_BUFFER_KEYS = {
    "buffer_size": "capacity",
    "prioritized_replay_alpha": "alpha",
    "prioritized_replay_beta": "beta",
}
_STARTS = "num_steps_sampled_before_learning_starts"
_OLD_STARTS = ("learning_starts", "min_size_for_sampling")
_BUFFER_ONLY_VALUE = {
    "prioritized_replay_eps": 1e-6,
    "replay_sequence_length": 1,
    "worker_side_prioritization": False,
    "_enable_replay_buffer_api": True,
}


def with_critics(model: dict[str, Any], schema: type[AlgorithmSettings]) -> dict[str, Any]:
    """Return the settings that stand for RLlib's one model, whose MLP the critics have too."""
    usual = schema.model_fields["model"].get_default(call_default_factory=True)
    if usual.squash_actions:  # so it is no actor-critic with a value head, as RLlib's keys assume
        model = {key: value for key, value in model.items() if key != "vf_share_layers"}
    if not schema.accepts("q_model_config"):
        return {"model": model}
    shared = {key: model[key] for key in QModelSettings.names() if key in model}
    return {"model": model, "q_model_config": shared}


class ReplayTranslation(NetworkTranslation):
    rllib_class: ClassVar[str]
    """RLlib's own algorithm, which runs a file that needs what Rollcast's lacks."""
    defaults: ClassVar[dict[str, Any]]
    """What that algorithm does when a file does not say."""

    def translate(self, entry: dict[str, Any], overrides: Overrides) -> dict[str, Any]:
        config = entry.get("config") if isinstance(entry.get("config"), dict) else {}
        config = (config or {}) | {path[1]: v for path, v in overrides.items() if len(path) == 2}
        needed = [k for k, usual in _RLLIB_ONLY.items() if config.get(k, usual[0]) not in usual]
        for name in ("model", "model_config"):
            if isinstance(model := config.get(name), dict) and model.get("use_lstm"):
                needed.append(f"{name}.use_lstm")
        if not needed:
            return super().translate(entry, overrides)
        notices.warning(
            "Because of `%s`, RLlib's own algorithm trains, which is slower.", needed[0]
        )
        own = {key: value for key, value in entry.items() if key != "run_or_experiment"}
        others = {path: value for path, value in overrides.items() if path != ("run",)}
        return StockTranslation().translate(own | {"run": self.rllib_class}, others)

    def _translate_config(self, values: dict[str, Any], config: dict[str, Any]) -> None:
        schema, is_new_stack = self.settings_class, self._is_for_the_new_stack(config)
        for key in config.keys() & _RLLIB_ONLY.keys():
            del config[key]
        lengths = {key for key in ITERATION_LENGTH if not schema.accepts(key)}
        self._drop_execution_keys(config, keys.EXECUTION_ONLY | READING_ONLY | lengths)
        if not self._translate_atari(values, config):
            config.pop("preprocessor_pref", None)
        if gpus := config.pop("num_gpus", 0):
            share = map_options(gpus, lambda count: min(count, 1))
            config.setdefault("num_gpus_per_learner", 0 if config.get("_fake_gpus") else share)
        config.pop("_fake_gpus", None)
        if (points := config.pop("lr_schedule", None)) is not None:
            config["lr"] = points
        self._translate_model(config, is_new_stack)
        self._translate_own_keys(config, is_new_stack)
        fixed = {key: value for key, value in schema.fixed.items() if not schema.accepts(key)}
        self._require_values(config, ONLY_VALUE | fixed, "config")
        self._translate_evaluation(config)
        self._translate_stop(values["stop"], config)
        for key, value in self.defaults.items():
            if not ({key} | spellings.other_spellings(key)) & config.keys():
                config[key] = value

    def _translate_own_keys(self, config: dict[str, Any], is_new_stack: bool) -> None:
        """Rewrite, in place, the keys that only this algorithm has. `model` is translated."""

    def _translate_model(self, config: dict[str, Any], is_new_stack: bool) -> None:
        written = config.pop("model", None) or {}
        if not isinstance(written, dict) or search.is_space(written):
            self.refusals.append(
                "`config.model` should be a mapping, whose values may be searched."
            )
            written = {}
        padding = {"conv_padding": "same" if is_new_stack else "same_but_last"}
        model = rllib_model.with_rllibs_encoders(
            padding | self._default_model(written, is_new_stack)
        )
        model.setdefault("fcnet_activation", "tanh")
        given = config.get("q_model_config")
        config |= with_critics(model, self.settings_class)
        if given is not None:
            config["q_model_config"] = given


class OffPolicyTranslation(ReplayTranslation):
    capacity: ClassVar[int]
    """That of RLlib's buffer, which by default has priorities."""
    old_fragment_length: ClassVar[int] = 1
    """The default `rollout_fragment_length` of RLlib's old API stack."""

    def _translate_own_keys(self, config: dict[str, Any], is_new_stack: bool) -> None:
        self._check_clip_actions(config)
        if config.pop("no_done_at_end", False):
            notices.warning(
                "`no_done_at_end` is left out: here the value is always bootstrapped at a time "
                "limit, and never after a termination."
            )
        self._translate_buffer(config)
        if config.get("training_intensity") is None and "updates_per_env_step" not in config:
            config.pop("training_intensity", None)
            config["updates_per_env_step"] = self._rllibs_update_ratio(config, is_new_stack)

    def _translate_buffer(self, config: dict[str, Any]) -> None:
        given = config.get("replay_buffer_config") or {}
        if not isinstance(given, dict) or search.is_space(given):
            return
        moved = (*_OLD_BUFFER_KEYS, *_BUFFER_ONLY_VALUE, "prioritized_replay")
        buffer = {key: config.pop(key) for key in moved if key in config} | given
        buffer = {_OLD_BUFFER_KEYS.get(key, key): value for key, value in buffer.items()}
        for section in (config, buffer):
            for key in section.keys() & _OLD_STARTS:
                config[_STARTS] = section.pop(key)
        has_priorities = buffer.pop("prioritized_replay", True)
        buffer.setdefault(
            "type", map_options(has_priorities, lambda on: PRIORITIZED if on else UNIFORM)
        )
        buffer.setdefault("capacity", self.capacity)
        if not any("Prioritized" in str(kind) for kind in options_of(buffer["type"])):
            for key in sorted(buffer.keys() & {"alpha", "beta"}):
                self._drop(buffer, key)
        self._require_values(buffer, _BUFFER_ONLY_VALUE, "config.replay_buffer_config")
        self._refuse_unknown(buffer, ReplayBufferSettings.names(), "config.replay_buffer_config")
        config["replay_buffer_config"] = buffer

    def _rllibs_update_ratio(self, config: dict[str, Any], is_new_stack: bool) -> float:
        """Without `training_intensity`, RLlib takes one update for each batch that it samples."""
        length = config.get(
            "rollout_fragment_length", "auto" if is_new_stack else self.old_fragment_length
        )
        if length == "auto":
            length = config.get("n_step", 1)
            length = length[-1] if isinstance(length, list) and length else length
        counts = [
            length,
            config.get("num_envs_per_env_runner", 1),
            config.get("num_env_runners") or 1,
        ]
        if not all(isinstance(count, int) and count > 0 for count in counts):
            self.refusals.append(
                "RLlib's number of updates follows from `rollout_fragment_length`, `n_step` and "
                "the number of envs. If those are no fixed numbers, set `training_intensity`."
            )
            return 1.0
        return float(1 / (counts[0] * counts[1] * counts[2]))


class OfflineTranslation(ReplayTranslation):
    def _translate_config(self, values: dict[str, Any], config: dict[str, Any]) -> None:
        workers = {"num_env_runners", "num_envs_per_env_runner", "num_cpus_per_env_runner"}
        for key in sorted(config.keys() & {*workers, "rollout_fragment_length", "explore"}):
            self._drop(config, key)
        if isinstance(data := values.get("data"), dict):
            for key in sorted(data.keys() & {"parallelism", "num_cpus_per_read_task"}):
                self._drop(data, key)
        self._require_values(config, {"off_policy_estimation_methods": {}}, "config")
        super()._translate_config(values, config)
