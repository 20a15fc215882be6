"""RLlib's names for things that the schema spells differently or does not let vary."""

import numbers
from collections.abc import Callable, Mapping
from typing import Any

from rollcast.errors import InputError

# RLlib's switches of which one position describes Rollcast. Stating that position is no error.
FIXED: dict[str, object] = {
    "framework": "torch",
    "enable_rl_module_and_learner": True,
    "enable_env_runner_and_connector_v2": True,
    "batch_mode": "truncate_episodes",
    "rollout_fragment_length": "auto",
    "grad_clip_by": "global_norm",
    "shuffle_batch_per_epoch": True,
    "evaluation_duration_unit": "episodes",
    "evaluation_num_env_runners": 0,
    "evaluation_parallel_to_training": False,
}


def check_fixed(key: str, value: object) -> None:
    if value != FIXED[key]:
        raise InputError(f"`{key}` can only be {FIXED[key]!r} in Rollcast, not {value!r}.")


def _per_learner(total: Any, values: Mapping[str, Any]) -> object:
    learners = values.get("num_learners") or 1
    if isinstance(total, bool) or not all(isinstance(n, numbers.Real) for n in (total, learners)):
        raise ValueError("`train_batch_size` and `num_learners` should be whole numbers.")
    if total % learners:
        raise ValueError(f"`train_batch_size: {total}` does not divide among {learners} learners.")
    return total // learners


def _filter_is_on(name: Any, _: Mapping[str, Any]) -> bool:
    if name not in ("NoFilter", "MeanStdFilter"):
        raise ValueError(f"`observation_filter` should be NoFilter or MeanStdFilter, not {name!r}.")
    return bool(name == "MeanStdFilter")


# Another spelling -> the schema's key, and the value in the schema's terms.
ALIASES: dict[str, tuple[str, Callable[[Any, Mapping[str, Any]], object]]] = {
    "lambda_": ("lambda", lambda value, _: value),
    "train_batch_size": ("train_batch_size_per_learner", _per_learner),
    "observation_filter": ("normalize_observations", _filter_is_on),
}


def respell(values: dict[str, Any]) -> dict[str, Any]:
    """Return `values` in the schema's own spelling."""
    result = {}
    for key, value in values.items():
        if key in FIXED:
            check_fixed(key, value)
        elif key in ALIASES:
            own_key, convert = ALIASES[key]
            result[own_key] = convert(value, values)
            if values.get(own_key, result[own_key]) != result[own_key]:
                raise ValueError(f"`{key}` and `{own_key}` contradict each other. Give one.")
        else:
            result[key] = value
    return result


def other_spellings(key: str) -> set[str]:
    """The keys that set the same thing as `key`, and so give way when it is overridden."""
    own_key = own_spelling(key)
    return {own_key, *(alias for alias, (own, _) in ALIASES.items() if own == own_key)} - {key}


def own_spelling(key: str) -> str:
    return ALIASES[key][0] if key in ALIASES else key
