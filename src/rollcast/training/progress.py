"""The counters and scores of a run, which the driver keeps."""

import dataclasses
import hashlib
import json
from typing import Any

from rollcast.settings.sections import EnvironmentSettings
from rollcast.storage import trees


@dataclasses.dataclass
class Progress:
    """The quantities that an experiment's `stop` can name."""

    iterations: int = 0
    env_steps: int = 0
    updates: int = 0
    time_s: float = 0.0
    training_return: float | None = None
    episode_return: float | None = None
    """The score of the current weights. It is None between evaluations, if there are any."""
    scored_on: str = ""  # the `score_basis` of `episode_return`


def score_basis(stored: dict[str, Any], evaluates: bool) -> str:
    """Hash the settings that decide what a return means. Scores compare only if this is equal."""
    keys = [key for key in EnvironmentSettings.names() if key != "python_path"]
    basis = [stored[key] for key in (*keys, "evaluation_config")]
    if target := stored.get("target_return"):
        basis.append(target[0] if isinstance(target, list) else target)
    text = json.dumps(trees.split([evaluates, *basis])[0])
    return hashlib.sha256(text.encode()).hexdigest()[:12]
