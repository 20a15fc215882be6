"""Translate one of RLlib's experiment files into Rollcast's layout."""

import math
from collections.abc import Callable
from typing import Any

from rollcast.algorithms.dt.settings import DTSettings
from rollcast.algorithms.on_policy.settings import PPOSettings
from rollcast.errors import InputError, notices, suggestion
from rollcast.settings import overrides as overriding
from rollcast.settings import rllib_keys as keys
from rollcast.settings import search, spellings
from rollcast.settings.experiment import Experiment, Stop
from rollcast.settings.model import ModelSettings
from rollcast.settings.overrides import Overrides

_MOVED: dict[tuple[str, ...], tuple[str, ...]] = {
    ("num_samples",): ("sweep", "num_samples"),
    ("time_budget_s",): ("sweep", "time_budget_s"),
    ("max_concurrent_trials",): ("sweep", "max_concurrent_trials"),
    ("checkpoint_freq",): ("checkpoint", "interval"),
    ("keep_checkpoints_num",): ("checkpoint", "keep_best"),
    ("checkpoint_config", "checkpoint_frequency"): ("checkpoint", "interval"),
    ("checkpoint_config", "num_to_keep"): ("checkpoint", "keep_best"),
    ("checkpoint_config", "checkpoint_at_end"): ("checkpoint_at_end",),
    ("config", "env"): ("env",),
    ("config", "vf_share_layers"): ("config", "model", "vf_share_layers"),
    **{("config", old): ("config", new) for old, new in keys.RENAMED.items()},
}


def entry_of(values: dict[str, Any]) -> dict[str, Any] | None:
    """The one named experiment of a file in RLlib's layout. None for Rollcast's own layout."""
    entries = {
        name: entry
        for name, entry in values.items()
        if isinstance(entry, dict) and {"run", "env", "config"} & entry.keys()
    }
    if len(entries) < len(values) or entries.keys() & set(Experiment.names()) or not entries:
        return None
    if len(entries) > 1:
        names = ", ".join(map(str, entries))
        raise InputError(f"The file holds {len(entries)} experiments ({names}). Give each a file.")
    return next(iter(entries.values()))


def translate(entry: dict[str, Any], overrides: Overrides) -> dict[str, Any]:
    """Overrides may use either spelling. They come first, so they can mend a refused key."""
    translation = _Translation(overrides.get(("run",), entry.get("run", "PPO")))
    written, given = translation.renamed(_leaves(entry)), translation.renamed(overrides)
    for schedule, constant in keys.SCHEDULES.items():
        if any(path[:2] == ("config", constant) for path in given):
            written.pop(("config", schedule), None)
    values = translation.finish(overriding.apply(overriding.apply({}, written), given))
    if translation.refusals:
        raise InputError("\n".join(translation.refusals))
    if translation.dropped:
        dropped = ", ".join(f"`{key}`" for key in translation.dropped)
        notices.warning("Left out, as they only steer RLlib's execution: %s.", dropped)
    return values


def _leaves(entry: dict[str, Any]) -> Overrides:
    """The entry as overrides, one for each key of a section."""
    leaves: Overrides = {}
    for key, value in entry.items():
        if key in ("config", "stop", "checkpoint_config") and isinstance(value, dict | None):
            leaves |= {(key, str(name)): item for name, item in (value or {}).items()}
        else:
            leaves[(str(key),)] = value
    return leaves


def _options(value: Any) -> list[Any]:
    """The values of a grid or a choice, or the one value that is written."""
    kind = next((k for k in search.LISTED if isinstance(value, dict) and k in value), None)
    return value[kind] if kind and isinstance(value[kind], list) else [value]


def _each(value: Any, translate: Callable[[Any], Any]) -> Any:
    if not search.is_space(value):
        return translate(value)
    return {k: list(map(translate, v)) if v is _options(value) else v for k, v in value.items()}


def _replaced(value: Any, old: Any, new: Any) -> Any:
    return _each(value, lambda option: new if option == old else option)


class _Translation:
    def __init__(self, run: object) -> None:
        if run not in ("PPO", "DT"):
            raise InputError(f"`run: {run}` is not available. RLlib's files can run PPO and DT.")
        self._is_offline = run == "DT"
        self.refusals: list[str] = []
        self.dropped: list[str] = []
        self._as_written: dict[str, str] = {}
        self._stops_on_evaluation = False

    def renamed(self, given: Overrides) -> Overrides:
        result: Overrides = {}
        spelt: dict[tuple[str, ...], tuple[str, ...]] = {}
        for path, value in given.items():
            new = self._new_path(path)
            pair: tuple[Any, Any] = (result.get(new), value)
            if new[0] == "stop" and all(isinstance(limit, int | float) for limit in pair):
                value = min(pair)  # two names for one count: the lower limit comes first
            elif new in result and result[new] != value:
                both = " and ".join(f"`{'.'.join(each)}`" for each in (spelt[new], path))
                self.refusals.append(f"{both} contradict each other. Give one.")
            is_off = value in (0, None) and new != path and new[0] == "checkpoint"
            if not is_off:
                result[new], spelt[new] = value, path
                self._as_written[new[-1]] = path[-1]
        return dict(sorted(result.items(), key=lambda item: len(item[0]) > 2))  # wholes first

    def _new_path(self, path: tuple[str, ...]) -> tuple[str, ...]:
        if len(path) == 2 and path[0] == "stop":
            name = keys.STOP_METRICS.get(path[1].rpartition("/")[2])
            if path[1].startswith("evaluation/"):
                self._stops_on_evaluation = True
                name = "episode_return" if name == "training_return" else None
            return ("stop", name) if name else path
        if self._is_offline and path == ("config", "horizon"):  # the model's, not a time limit
            return path
        for length in (2, 1):
            if path[:length] in _MOVED:
                return _MOVED[path[:length]] + path[length:]
        return path

    def finish(self, values: dict[str, Any]) -> dict[str, Any]:
        for key in ("config", "stop"):
            if not isinstance(values.setdefault(key, {}), dict):
                raise InputError(f"`{key}` should be a mapping of keys to values.")
        for key in [key for key in values if key in keys.ENTRY_EXECUTION_ONLY]:
            self._drop(values, key)
        if values.get("sweep") == {"num_samples": 1}:
            del values["sweep"]
        config, schema = values["config"], DTSettings if self._is_offline else PPOSettings
        (self._finish_dt if self._is_offline else self._finish_ppo)(values, config)
        self._refuse_unknown(config, [*schema.names(), *schema.aliases, *schema.fixed], "config")
        return values

    def _finish_dt(self, values: dict[str, Any], config: dict[str, Any]) -> None:
        """Its defaults are RLlib's already."""
        for key in [key for key in config if key in keys.EXECUTION_ONLY | keys.DT_WORKERS]:
            self._drop(config, key)
        if isinstance(data := values.get("data"), dict):
            for key in sorted(data.keys() & {"parallelism", "num_cpus_per_read_task"}):
                self._drop(data, key)
        if config.get("lr_schedule") and config.pop("lr", None):
            notices.warning("`lr` is left out: as in RLlib, `lr_schedule` takes its place.")
        self._keep_to(config, keys.DT_ONLY_VALUE, "config")
        if gpus := config.pop("num_gpus", 0):
            config["num_gpus_per_learner"] = gpus
        self._evaluation(config)
        self._stop(values["stop"], config)

    def _finish_ppo(self, values: dict[str, Any], config: dict[str, Any]) -> None:
        self._drop_execution_keys(config, "iterations" in values["stop"])
        self._keep_to(config, keys.ONLY_VALUE, "config")
        self._actions(config)
        self._gpus(config)
        self._evaluation(config)
        self._stop(values["stop"], config)
        self._defaults(config)
        self._fragment_length(config)

    def _drop(self, section: dict[str, Any], key: str) -> None:
        if search.has_space(section.pop(key)):
            self.refusals.append(f"`{key}` has no effect here, so it cannot be searched.")
        self.dropped.append(self._as_written.get(key, key))

    def _drop_execution_keys(self, config: dict[str, Any], stops_on_iterations: bool) -> None:
        for key in list(config):
            if key in keys.ITERATION_LENGTH and config[key] and stops_on_iterations:
                self.refusals.append(
                    f"`config.{key}` makes an iteration longer than one batch, which changes what "
                    "`training_iteration` stops at. Stop on `timesteps_total`."
                )
            if key in keys.EXECUTION_ONLY or key in keys.ITERATION_LENGTH:
                self._drop(config, key)
        if config.get("num_cpus_per_learner") in ("auto", 0):
            del config["num_cpus_per_learner"]
        if config.get("num_env_runners") == 0 and "num_cpus_per_env_runner" in config:
            self._drop(config, "num_cpus_per_env_runner")

    def _keep_to(self, section: dict[str, Any], only: dict[str, Any], where: str) -> None:
        for key in [key for key in section if key in only]:
            if (value := section.pop(key)) != only[key]:
                self.refusals.append(
                    f"`{where}.{key}: {value}` changes learning in a way that Rollcast does not "
                    f"offer. It can only be {only[key]}."
                )

    def _refuse_unknown(self, section: dict[str, Any], known: list[str], where: str) -> None:
        self.refusals += [
            f"`{where}.{key}` is not a supported setting.{suggestion(key, [*known, *keys.RENAMED])}"
            for key in section
            if key not in known
        ]

    def _actions(self, config: dict[str, Any]) -> None:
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

    def _gpus(self, config: dict[str, Any]) -> None:
        """`num_gpus` split each minibatch over the GPUs, as learners split theirs."""
        if config.get("num_gpus") and {"num_learners", "num_gpus_per_learner"} & config.keys():
            self._drop(config, "num_gpus")
        gpus, are_real = config.pop("num_gpus", 0), not config.pop("_fake_gpus", False)
        if not gpus:
            return
        minibatch = config.get("minibatch_size", keys.PPO_DEFAULTS["minibatch_size"])
        if not isinstance(gpus, int | float) or gpus <= 1:
            config["num_gpus_per_learner"] = gpus if are_real else 0
        elif gpus % 1 or not isinstance(minibatch, int | float) or minibatch % gpus:
            self.refusals.append(f"`config.num_gpus: {gpus}` must divide a fixed minibatch size.")
        else:
            share = minibatch // gpus
            config.update(
                num_learners=gpus, num_gpus_per_learner=int(are_real), minibatch_size=share
            )

    def _evaluation(self, config: dict[str, Any]) -> None:
        if config.get("evaluation_interval") == 0:
            config["evaluation_interval"] = None
        own = config.pop("evaluation_config", None) or {}
        if isinstance(own, dict):
            if config.get("evaluation_interval") and "explore" not in own and not self._is_offline:
                notices.warning("Evaluation is greedy here. RLlib's PPO would sample its actions.")
            own = dict(own)
            self._keep_to(own, {"explore": False, "input": "sampler"}, "config.evaluation_config")
            for key in [key for key in own if key in keys.EXECUTION_ONLY]:
                self._drop(own, key)
        config["evaluation_config"] = own

    def _stop(self, stop: dict[str, Any], config: dict[str, Any]) -> None:
        self._refuse_unknown(stop, Stop.names(), "stop")
        if config.get("evaluation_interval"):
            return
        if self._stops_on_evaluation:
            self.refusals.append(
                "`stop` names an evaluation metric, but `evaluation_interval` is off."
            )
        if "training_return" in stop:  # the same thing, without evaluation
            stop.setdefault("episode_return", stop.pop("training_return"))

    def _defaults(self, config: dict[str, Any]) -> None:
        for key, value in keys.PPO_DEFAULTS.items():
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
        config["model"] = _each(config.get("model") or {}, self._model)

    def _model(self, written: Any) -> Any:
        if not isinstance(written, dict):
            return written
        model = keys.MODEL_DEFAULTS | written
        model["fcnet_activation"] = _replaced(model.get("fcnet_activation", "tanh"), None, "linear")
        for key in [key for key in model if key in keys.MEMORY_ONLY]:
            if not (model.get("use_lstm") or model.get("use_gru")):
                self._drop(model, key)
        self._keep_to(model, keys.MODEL_ONLY_VALUE, "config.model")
        self._refuse_unknown(model, ModelSettings.names(), "config.model")
        return model

    def _fragment_length(self, config: dict[str, Any]) -> None:
        """Advantages are cut at a fragment's end, so only the length that Rollcast uses will do."""
        length = config.pop("rollout_fragment_length", "auto")
        names = ("num_env_runners", "num_envs_per_env_runner", "num_learners")
        sizes = (*names, "train_batch_size", "train_batch_size_per_learner")
        given = {key: config[key] for key in sizes if key in config}
        if length == "auto":
            return
        own = None if search.has_space(given) else PPOSettings.parse(given, "config").steps_per_env
        if length != own:
            self.refusals.append(
                f"`config.rollout_fragment_length: {length}` cuts advantages elsewhere than "
                "Rollcast, which samples a batch in one fragment per env"
                f"{f' ({own} steps here)' if own else ''}. Set it to auto."
            )
