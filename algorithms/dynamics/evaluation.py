"""A saved dynamics model's errors on a dataset."""

import math
from typing import Any

from rollcast.algorithms.dynamics import accuracy, datasets
from rollcast.algorithms.dynamics.prediction import network_from
from rollcast.algorithms.dynamics.settings import ForwardDynamicsSettings
from rollcast.errors import InputError
from rollcast.preprocessing.observation_reader import ObservationReader
from rollcast.settings import overrides as overriding
from rollcast.settings.overrides import Overrides

_OVERRIDABLE = ("actions_in_input_normalized", "clip_actions", "prediction_steps")


def errors_on_dataset(
    document: dict[str, Any], data: str, overrides: Overrides, policy_id: str | None
) -> dict[str, Any]:
    """Measure on all episodes. They are read as the training data was, unless overridden."""
    network, saved = network_from(document), document["trained_with"]["settings"]
    if ObservationReader(network.spec.reading).graphs:
        raise InputError("A dataset cannot hold the Graph observations of this model's env.")
    for keys in overrides:
        if keys[0] != "data" and keys not in [("config", name) for name in _OVERRIDABLE]:
            raise InputError(
                f"`{'.'.join(keys)}` does not change how a dataset is measured. Override `data.` "
                f"keys, or under `config.`: {', '.join(_OVERRIDABLE)}."
            )
    reading = {"data": saved["input_config"] | {"paths": [data], "format": None}}
    values = overriding.apply(reading | {"config": {k: saved[k] for k in _OVERRIDABLE}}, overrides)
    settings = ForwardDynamicsSettings.parse(
        values["config"] | {"input_config": values["data"], "policy_id": policy_id}
    )
    spaces = (network.spec.reading.observation_space, network.spec.action_space)
    dataset, _ = datasets.open_data(settings, spaces)
    episodes = (datasets.read_episode(dataset, e, network) for e in range(len(dataset.lengths)))
    errors = accuracy.errors(network, episodes, settings.prediction_steps)
    return {
        "data": data,
        "episodes": len(dataset.lengths),
        "steps": int(dataset.lengths.sum()),
        "k": settings.prediction_steps,
        **{name: None if math.isnan(error) else error for name, error in errors.items()},
    }
