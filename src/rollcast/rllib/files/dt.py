"""The rules for RLlib's experiment files of the Decision Transformer."""

from typing import Any, ClassVar

from rollcast.algorithms.dt.settings import DT_ONLY_VALUE, DT_WORKERS, DTSettings
from rollcast.errors import notices
from rollcast.rllib.files.translation import Translation
from rollcast.settings import rllib_keys as keys


class DTTranslation(Translation):
    settings_class = DTSettings
    # Its `horizon` is a size of the network, and not the env's time limit.
    moved: ClassVar = {old: new for old, new in Translation.moved.items() if old[-1] != "horizon"}

    def _translate_config(self, values: dict[str, Any], config: dict[str, Any]) -> None:
        """Unlike PPO's, DT's defaults are the same as RLlib's, so none is filled in."""
        for key in [key for key in config if key in keys.EXECUTION_ONLY | DT_WORKERS]:
            self._drop(config, key)
        if isinstance(data := values.get("data"), dict):
            for key in sorted(data.keys() & {"parallelism", "num_cpus_per_read_task"}):
                self._drop(data, key)
        if config.get("lr_schedule") and config.pop("lr", None):
            notices.warning("`lr` is left out: as in RLlib, `lr_schedule` takes its place.")
        self._require_values(config, DT_ONLY_VALUE, "config")
        if gpus := config.pop("num_gpus", None):
            config["num_gpus_per_learner"] = gpus
        elif gpus is not None:
            config.setdefault("num_gpus_per_learner", 0)
        self._translate_evaluation(config)
        self._translate_stop(values["stop"], config)
