"""The rules for RLlib's experiment files that all off-policy algorithms share."""

import math
from typing import Any, ClassVar, cast

from rollcast.algorithms.off_policy.settings import (
    FEW_ENVS,
    PRIORITIZED,
    SAMPLING_KEYS,
    UNIFORM,
    ReplayBufferSettings,
)
from rollcast.errors import notices
from rollcast.rllib.files import rllib_model
from rollcast.rllib.files.networks import (
    ITERATION_LENGTH,
    NetworkTranslation,
    map_options,
    options_of,
)
from rollcast.rllib.files.stock import StockTranslation
from rollcast.settings import rllib_keys as keys
from rollcast.settings import search, spellings
from rollcast.settings.algorithm import AlgorithmSettings
from rollcast.settings.data import DataSettings
from rollcast.settings.model import QModelSettings
from rollcast.settings.overrides import Overrides

# Keys that only steer how RLlib's workers read a dataset. Here the learners read it themselves.
READING_ONLY = {
    "input_read_method", "input_read_method_kwargs", "input_read_episodes", "input_read_batch_size",
    "input_read_sample_batches", "input_compress_columns", "map_batches_kwargs",
    "iter_batches_kwargs", "materialize_data", "materialize_mapped_data", "postprocess_inputs",
    "prelearner_buffer_kwargs", "prelearner_module_synch_period", "shuffle_buffer_size",
}  # fmt: skip
_NEW_STACK_READING = {"dataset_num_iters_per_learner", *READING_ONLY} - {
    "postprocess_inputs",
    "shuffle_buffer_size",
}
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
_BUFFER = ("config", "replay_buffer_config")
_MOVED_TO_BUFFER = {
    **{old: (*_BUFFER, new) for old, new in _OLD_BUFFER_KEYS.items()},
    **{key: (*_BUFFER, key) for key in (*_BUFFER_ONLY_VALUE, "prioritized_replay")},
    **dict.fromkeys(_OLD_STARTS, ("config", _STARTS)),
}
_BATCH = "train_batch_size_per_learner"
_UNSET = -1  # what RLlib's configs hold for a key that has moved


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
    batch_size: ClassVar[int | None] = None
    """Its default `train_batch_size`, if its learners share that and have no default each."""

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

    def _respell(self, config: dict[str, Any]) -> None:
        for key, usual in _RLLIB_ONLY.items():
            if config.get(key, ...) in usual:
                del config[key]
        for key in [key for key in config if key in READING_ONLY]:
            self._drop(config, key)
        if (gpus := config.pop("num_gpus", None)) is not None:
            share = map_options(gpus, lambda count: min(count, 1))
            config.setdefault("num_gpus_per_learner", 0 if config.get("_fake_gpus") else share)
        config.pop("_fake_gpus", None)
        if (points := config.pop("lr_schedule", None)) is not None:
            config["lr"] = points
        super()._respell(config)

    def _translate_config(self, values: dict[str, Any], config: dict[str, Any]) -> None:
        schema, is_new_stack = self.settings_class, self._is_for_the_new_stack(config)
        lengths = {key for key in ITERATION_LENGTH if not schema.accepts(key)}
        self._drop_execution_keys(config, keys.EXECUTION_ONLY | lengths)
        if not self._translate_atari(values, config):
            config.pop("preprocessor_pref", None)
        self._respell(config)
        self._translate_model(config, is_new_stack)
        defaults, learners = dict(self.defaults), config.get("num_learners") or 1
        if self.batch_size and isinstance(learners, int):
            defaults[_BATCH] = self.batch_size // learners
        elif self.batch_size:
            defaults["train_batch_size"] = self.batch_size
        for key, value in defaults.items():
            if not ({key} | spellings.other_spellings(key)) & config.keys():
                config[key] = value
        self._translate_own_keys(values, config, is_new_stack)
        fixed = {key: value for key, value in schema.fixed.items() if not schema.accepts(key)}
        self._require_values(config, fixed, "config")
        self._translate_evaluation(config)
        self._translate_stop(values["stop"], config)

    def _translate_own_keys(
        self, values: dict[str, Any], config: dict[str, Any], is_new_stack: bool
    ) -> None:
        """Fill in, in place, what follows from several keys. `model` is translated."""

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
    moved: ClassVar = (
        ReplayTranslation.moved
        | {("config", old): new for old, new in _MOVED_TO_BUFFER.items()}
        | {(*_BUFFER, old): _MOVED_TO_BUFFER[old] for old in (*_OLD_BUFFER_KEYS, *_OLD_STARTS)}
    )

    def _renamed(self, changes: Overrides) -> Overrides:
        unset = [(("config", key), _UNSET) for key in _MOVED_TO_BUFFER]
        return super()._renamed({k: v for k, v in changes.items() if (k, v) not in unset})

    def _respell(self, config: dict[str, Any]) -> None:
        if config.pop("no_done_at_end", False):
            notices.warning(
                "`no_done_at_end` is left out: here the value is always bootstrapped at a time "
                "limit, and never after a termination."
            )
        super()._respell(config)
        given = config.get("replay_buffer_config")
        if not isinstance(given, dict) or search.is_space(given):
            return
        buffer = {str(_OLD_BUFFER_KEYS.get(key, key)): value for key, value in given.items()}
        for key in buffer.keys() & _OLD_STARTS:
            config[_STARTS] = buffer.pop(key)
        if "prioritized_replay" in buffer:
            kind = map_options(
                buffer.pop("prioritized_replay"), lambda on: PRIORITIZED if on else UNIFORM
            )
            buffer.setdefault("type", kind)
        kinds = options_of(buffer.get("type", PRIORITIZED))
        if not any("Prioritized" in str(kind) for kind in kinds):
            for key in sorted(buffer.keys() & {"alpha", "beta"}):
                self._drop(buffer, key)
        self._require_values(buffer, _BUFFER_ONLY_VALUE, "config.replay_buffer_config")
        self._refuse_unknown(buffer, ReplayBufferSettings.names(), "config.replay_buffer_config")
        config["replay_buffer_config"] = buffer

    def _translate_config(self, values: dict[str, Any], config: dict[str, Any]) -> None:
        super()._translate_config(values, config)
        envs = config.get("num_envs_per_env_runner", 1), config.get("num_env_runners") or 1
        if (_product(*envs) or math.inf) > FEW_ENVS:  # RLlib's defaults do not follow the envs
            for key, value in cast(Any, self.settings_class).defaults_for(1).items():
                if not spellings.other_spellings(key) & config.keys():
                    config.setdefault(key, value)

    def _translate_own_keys(
        self, values: dict[str, Any], config: dict[str, Any], is_new_stack: bool
    ) -> None:
        if "clip_actions" in config and not values.get("data"):  # no action leaves the bounds here
            self._drop(config, "clip_actions")
        if "updates_per_env_step" not in config:
            self._translate_update_ratio(config, is_new_stack)
        if values.get("data") and config.setdefault("offline_fraction", 1) == 1:
            # With `input`, RLlib's workers read the logs in place of stepping their envs.
            for key in [key for key in SAMPLING_KEYS if key in config]:
                self._drop(config, key)
            if "explore" in config:
                self._drop(config, "explore")
            return
        given = config.get("replay_buffer_config") or {}
        if isinstance(given, dict) and not search.is_space(given):
            usual = {"type": PRIORITIZED, "capacity": self.capacity}
            config["replay_buffer_config"] = usual | given

    def _translate_update_ratio(self, config: dict[str, Any], is_new_stack: bool) -> None:
        """RLlib takes turns at sampling and updating. See its `calculate_rr_weights`."""
        length = config.get(
            "rollout_fragment_length", "auto" if is_new_stack else self.old_fragment_length
        )
        if length == "auto":
            length = config.get("n_step", 1)
            length = length[-1] if isinstance(length, list) and length else length
        envs, runners = config.get("num_envs_per_env_runner", 1), config.get("num_env_runners", 0)
        steps = _product(length, envs, runners or 1)  # of one turn at sampling
        if not (intensity := config.pop("training_intensity", None)):
            config["updates_per_env_step"] = 1 / (steps or 1)
            if not steps:
                self.refusals.append(
                    "RLlib's number of updates follows from `rollout_fragment_length`, `n_step` "
                    "and the number of envs. If those are no fixed numbers, set "
                    "`training_intensity`."
                )
            return
        if not isinstance(runners, int):
            config["training_intensity"] = intensity
            notices.warning(
                "As `num_env_runners` is searched, `training_intensity` is taken as it is. With N "
                "runners, RLlib would train (N + 1) / N times as much."
            )
            return
        rows = _rows_per_update(config)
        counted = (runners + 1) / max(runners, 1)  # RLlib counts a local runner that is idle

        def as_in_rllib(given: Any) -> Any:
            if isinstance(given, bool) or not isinstance(given, int | float) or given <= 0:
                return given  # for the settings to refuse
            if not (steps and rows):
                return given * counted
            updates = given * counted * steps / rows
            return (round(updates) if updates >= 1 else 1 / round(1 / updates)) * rows / steps

        def scaled(space: Any) -> Any:
            if not search.is_space(space):
                return as_in_rllib(space)
            ((kind, own),) = space.items()
            if not isinstance(own, list):
                return space
            if kind in search.LISTED:
                return {kind: list(map(scaled, own))}
            ends = [each * counted if isinstance(each, int | float) else each for each in own]
            return {kind: list(map(round, ends)) if "int" in kind and runners else ends}

        config["training_intensity"] = scaled(intensity)


class OfflineTranslation(ReplayTranslation):
    batch_size = 2000

    def _is_for_the_new_stack(self, config: dict[str, Any]) -> bool:
        return super()._is_for_the_new_stack(config) or bool(config.keys() & _NEW_STACK_READING)

    def _respell(self, config: dict[str, Any]) -> None:
        workers = {"num_env_runners", "num_envs_per_env_runner", "num_cpus_per_env_runner"}
        for key in sorted(config.keys() & {*workers, "rollout_fragment_length", "explore"}):
            self._drop(config, key)
        self._require_values(config, {"off_policy_estimation_methods": {}}, "config")
        super()._respell(config)

    def _translate_own_keys(
        self, values: dict[str, Any], config: dict[str, Any], is_new_stack: bool
    ) -> None:
        if isinstance(data := values.get("data"), dict):
            for key in sorted(data.keys() & {"parallelism", "num_cpus_per_read_task"}):
                self._drop(data, key)
        if config.get("dataset_num_iters_per_learner") is not None:
            return
        config.pop("dataset_num_iters_per_learner", None)
        if "min_train_timesteps_per_iteration" in config:
            return
        if is_new_stack and isinstance(data, dict) and data.get("paths"):
            config["min_train_timesteps_per_iteration"] = _steps_in(data)  # an epoch
        else:
            config["dataset_num_iters_per_learner"] = 1


def _steps_in(data: dict[str, Any]) -> int:
    """Return the size of the dataset, or of the largest one if its paths are searched."""
    from rollcast.data.dataset import Dataset

    fixed = {key: value for key, value in data.items() if not search.has_space(value)}
    choices = (DataSettings.parse(fixed | {"paths": p}, "data") for p in options_of(data["paths"]))
    datasets = (Dataset.open(each, quietly=True) for each in choices)
    return max(
        int(own.summary.lengths.sum()) for each in datasets for own in each.policies.values()
    )


def _product(*counts: Any) -> int | None:
    """Return None unless all are fixed numbers."""
    are_fixed = all(isinstance(count, int) and count > 0 for count in counts)
    return math.prod(counts) if are_fixed else None


def _rows_per_update(config: dict[str, Any]) -> int | None:
    if "train_batch_size" in config:
        return _product(config["train_batch_size"])
    return _product(config.get(_BATCH), config.get("num_learners") or 1)


def target_period(config: dict[str, Any]) -> int | None:
    """Return the steps between an offline learner's target updates, if those are a fixed number.

    RLlib looks at the target once after all of an iteration's updates, and counts that as a batch.
    """
    rows, given = _rows_per_update(config), config.get("target_network_update_freq", 0)
    updates = config.get("dataset_num_iters_per_learner")
    if rows and isinstance(steps := config.get("min_train_timesteps_per_iteration"), int):
        updates = updates or math.ceil(steps / rows)
    if not (rows and isinstance(given, int)):
        return None
    return _product(updates, rows, max(math.ceil(given / rows), 1))
