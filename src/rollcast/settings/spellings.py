"""RLlib's aliases for Rollcast's settings, and its settings that have only one value here."""

import numbers
from collections.abc import Callable, Mapping
from typing import Any

from rollcast.errors import InputError

# Maps an alias to Rollcast's key, and to a function that converts its value.
Aliases = dict[str, tuple[str, Callable[[Any, Mapping[str, Any]], object]]]

# RLlib's settings that can have only this value in Rollcast. Stating it is no error.
FIXED: dict[str, object] = {
    "framework": "torch",
    "enable_rl_module_and_learner": True,
    "enable_env_runner_and_connector_v2": True,
    "grad_clip_by": "global_norm",
    "evaluation_duration_unit": "episodes",
    "evaluation_num_env_runners": 0,
    "evaluation_parallel_to_training": False,
}
ON_POLICY_FIXED = FIXED | {
    "batch_mode": "truncate_episodes",
    "rollout_fragment_length": "auto",
    "shuffle_batch_per_epoch": True,
}
INPUT_KEYS = ("input_", "input")


def check_fixed(key: str, value: object, fixed: Mapping[str, object]) -> None:
    if value != fixed[key]:
        raise InputError(f"`{key}` can only be {fixed[key]!r} in Rollcast, not {value!r}.")


def _learners(size: Any, values: Mapping[str, Any]) -> Any:
    learners = values.get("num_learners") or 1
    if isinstance(size, bool) or not all(isinstance(n, numbers.Real) for n in (size, learners)):
        raise ValueError("`train_batch_size` and `num_learners` should be whole numbers.")
    return learners


def _per_learner(total: Any, values: Mapping[str, Any]) -> object:
    if total % (learners := _learners(total, values)):
        raise ValueError(f"`train_batch_size: {total}` does not divide among {learners} learners.")
    return total // learners


def _filter_is_on(name: Any, _: Mapping[str, Any]) -> bool:
    if name not in ("NoFilter", "MeanStdFilter"):
        raise ValueError(f"`observation_filter` should be NoFilter or MeanStdFilter, not {name!r}.")
    return bool(name == "MeanStdFilter")


ON_POLICY_ALIASES: Aliases = {
    "lambda_": ("lambda", lambda value, _: value),
    "train_batch_size": ("train_batch_size_per_learner", _per_learner),
    "observation_filter": ("normalize_observations", _filter_is_on),
}
OFFLINE_ALIASES: Aliases = {
    "train_batch_size_per_learner": (
        "train_batch_size",
        lambda n, values: _learners(n, values) * n,
    ),
}


def _rows_per_update(values: Mapping[str, Any]) -> Any:
    size = values.get("train_batch_size") or values["train_batch_size_per_learner"]
    learners = _learners(size, values)
    return size if values.get("train_batch_size") else size * learners


def _number(value: Any, key: str) -> Any:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise ValueError(f"`{key}` should be a number, not {value!r}.")
    return value


_ALIASES_BESIDE_A_BATCH = {
    k: ON_POLICY_ALIASES[k] for k in ("train_batch_size", "observation_filter")
}
OFF_POLICY_ALIASES: Aliases = _ALIASES_BESIDE_A_BATCH | {
    "training_intensity": (
        "updates_per_env_step",
        lambda rows, values: _number(rows, "training_intensity") / _rows_per_update(values),
    ),
}
OFFLINE_REPLAY_ALIASES: Aliases = _ALIASES_BESIDE_A_BATCH | {
    "dataset_num_iters_per_learner": (
        "min_train_timesteps_per_iteration",
        lambda n, values: _number(n, "dataset_num_iters_per_learner") * _rows_per_update(values),
    ),
}
_ALL_ALIASES = ON_POLICY_ALIASES | OFFLINE_ALIASES | OFF_POLICY_ALIASES | OFFLINE_REPLAY_ALIASES


def resolve_aliases(
    values: dict[str, Any], aliases: Aliases, fixed: dict[str, object]
) -> dict[str, Any]:
    """Return `values` with aliases replaced by Rollcast's keys, and fixed settings removed."""
    result = {}
    for key, value in values.items():
        if key in fixed:
            check_fixed(key, value, fixed)
        elif key in aliases:
            new_key, convert = aliases[key]
            result[new_key] = convert(value, values)
            if values.get(new_key, result[new_key]) != result[new_key]:
                raise ValueError(f"`{key}` and `{new_key}` contradict each other. Give one.")
        else:
            result[key] = value
    return result


def with_one_input(values: dict[str, Any]) -> dict[str, Any]:
    """Move RLlib's `input` into `input_config`. It holds the paths, or the word "dataset"."""
    result = {key: value for key, value in values.items() if key not in INPUT_KEYS}
    for key in INPUT_KEYS:
        paths, others = values.get(key, "dataset"), result.get("input_config") or {}
        if paths == "sampler" or callable(paths) or not isinstance(others, dict):
            if key in values:
                raise InputError(f"`{key}` should be the paths of a dataset, not {paths!r}.")
        elif paths != "dataset":
            if others.get("paths") not in (None, [], paths):
                raise InputError(f"`{key}` and `input_config.paths` both name data. Give one.")
            result["input_config"] = {**others, "paths": paths}
    return result


def other_spellings(key: str) -> set[str]:
    """Return the keys that set the same thing as `key`, which an override of it removes."""
    pairs = [{alias, name} for alias, (name, _) in _ALL_ALIASES.items()]
    return {other for pair in pairs if key in pair for other in pair} - {key}
