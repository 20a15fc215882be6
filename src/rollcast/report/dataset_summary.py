"""Summarise a dataset as plain data, for `rollcast inspect`."""

from typing import Any

import numpy as np

from rollcast.data.dataset import Dataset
from rollcast.data.episodes import Summary
from rollcast.data.space_fit import infer_spaces
from rollcast.data.training_set import column_names
from rollcast.errors import InputError
from rollcast.preprocessing import spaces
from rollcast.preprocessing.named_columns import PolicyColumns
from rollcast.settings import overrides as overriding
from rollcast.settings.data import DataSettings

_BINS = 10


def describe(path: str, overrides: overriding.Overrides) -> dict[str, Any]:
    """`overrides` are those of an experiment's `data`, such as `data.columns.reward=r`."""
    for keys in overrides:
        if keys[0] != "data" or keys[1:2] in ((), ("paths",)):
            raise InputError(
                f"`{'.'.join(keys)}` does not say how to read a dataset. Write it like "
                "`data.columns.reward=r`."
            )
    values = overriding.apply({"data": {"paths": [path]}}, overrides)["data"]
    dataset = Dataset.open(DataSettings.parse(values, "data"))
    summaries = {name: episodes.summary for name, episodes in dataset.policies.items()}
    policies = {name: _statistics([own]) | _spaces(own) for name, own in summaries.items()}
    first, *others = policies.values()
    overall = _statistics(list(summaries.values())) if others else first
    return {
        "kind": "dataset",
        "files": dataset.files,
        "formats": dataset.formats,
        **overall,
        "policies": policies,
    }


def _statistics(summaries: list[Summary]) -> dict[str, Any]:
    lengths, returns, terminated = (
        np.concatenate([getattr(summary, name) for summary in summaries])
        for name in ("lengths", "returns", "terminated")
    )
    low, high = float(returns.min()), float(returns.max())
    edges = np.unique(np.linspace(low, high, _BINS + 1)) if low < high else np.array([low, high])
    of_episodes = {
        "episodes": len(lengths),
        "truncated": int((~terminated).sum()),
        "length_max": int(lengths.max()),
        "return_mean": float(returns.mean()),
        "return_min": low,
        "return_max": high,
        "histogram": {"edges": edges.tolist(), "counts": np.histogram(returns, edges)[0].tolist()},
    }
    is_loose = any(summary.is_loose for summary in summaries)
    steps = {"steps": int(lengths.sum()), "terminated": int(terminated.sum())}
    return steps | (dict.fromkeys(of_episodes) if is_loose else of_episodes)


def _spaces(summary: Summary) -> dict[str, Any]:
    inferred = infer_spaces(summary)
    return {
        "observation_space": spaces.describe(inferred[0]),
        "action_space": spaces.describe(inferred[1]),
        **PolicyColumns.of(column_names(summary, inferred), *inferred).describe(),
        "has_action_probs": summary.has_action_probs,
        "sha256": summary.sha256,
    }
