"""The rules for RLlib's experiment files with `run: DT`."""

from typing import Any, ClassVar

from rollcast.algorithms.dt.settings import DTSettings
from rollcast.errors import notices
from rollcast.settings import rllib_keys as keys
from rollcast.settings.rllib_files import Translation

# DT's learners read the data themselves, and its evaluation runs in the trial's own process.
DT_WORKERS = {
    *("num_workers", "num_rollout_workers", "num_env_runners", "num_cpus_per_env_runner"),
    *("evaluation_num_workers", "evaluation_num_env_runners", "evaluation_parallel_to_training"),
    *("num_envs_per_worker", "num_envs_per_env_runner", "shuffle_buffer_size"),
}
DT_ONLY_VALUE: dict[str, Any] = {
    "output": None,
    "count_steps_by": "env_steps",
    "postprocess_inputs": True,
    "off_policy_estimation_methods": {},
    "min_time_s_per_iteration": None,
    "min_sample_timesteps_per_iteration": 0,
}


class DTTranslation(Translation):
    settings_class = DTSettings
    # Its `horizon` is a size of the network, and not the env's time limit.
    moved: ClassVar = {old: new for old, new in Translation.moved.items() if old[-1] != "horizon"}

    def _translate_config(self, values: dict[str, Any], config: dict[str, Any]) -> None:
        """No defaults need filling in, since DT's are RLlib's."""
        for key in [key for key in config if key in keys.EXECUTION_ONLY | DT_WORKERS]:
            self._drop(config, key)
        if isinstance(data := values.get("data"), dict):
            for key in sorted(data.keys() & {"parallelism", "num_cpus_per_read_task"}):
                self._drop(data, key)
        if config.get("lr_schedule") and config.pop("lr", None):
            notices.warning("`lr` is left out: as in RLlib, `lr_schedule` takes its place.")
        self._keep_to(config, DT_ONLY_VALUE, "config")
        if gpus := config.pop("num_gpus", 0):
            config["num_gpus_per_learner"] = gpus
        self._evaluation(config)
        self._stop(values["stop"], config)
