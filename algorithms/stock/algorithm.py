"""Drives one of RLlib's own algorithms for a trial, as a Rollcast algorithm would be driven."""

import contextlib
import dataclasses
import math
import numbers
import pickle
import sys
from pathlib import Path
from typing import Any

import numpy as np
import ray
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.callbacks.utils import make_callback
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.utils.checkpoints import Checkpointable

from rollcast import metrics
from rollcast.algorithms.base.algorithm import recipe_of
from rollcast.algorithms.base.placement import Placement
from rollcast.algorithms.base.workers import ensure_cluster
from rollcast.algorithms.stock import checkpoints
from rollcast.algorithms.stock.checks import check_fits
from rollcast.algorithms.stock.policy import StockPolicy
from rollcast.errors import InputError, WorkerLost, notices
from rollcast.evaluation import video
from rollcast.policy.documents import read_policy
from rollcast.preprocessing import spaces
from rollcast.settings import overrides, references, shipped, user_code
from rollcast.settings.algorithm import AlgorithmSettings
from rollcast.storage import trees
from rollcast.storage.checkpoints import Checkpoint
from rollcast.training.model import Progress, score_basis

_BUFFER = "replay_buffer.pkl"
_MODULES = ("learner_group", "learner", "rl_module")
_STEPS_TRAINED = ("learners", "__all_modules__", "num_env_steps_trained_lifetime")


def prepare_ray(settings: AlgorithmSettings) -> None:
    """RLlib needs a cluster even with no remote workers, and they cannot import the user's code."""
    ensure_cluster(Placement.of(settings))
    folders = [Path(shipped.local_path(each)) for each in references.allowed_folders()]
    for module in list(sys.modules.values()):
        file = Path(vars(module).get("__file__") or "/") if module else Path("/")
        top = file.parents[module.__name__.count(".") + (file.stem == "__init__") :][:1]
        if top and top[0] in folders and module.__name__.partition(".")[0] != "rollcast":
            ray.cloudpickle.register_pickle_by_value(module)


class StockAlgorithm:
    def __init__(self, settings: AlgorithmSettings) -> None:
        self.progress = Progress()
        self._start(settings)

    def _start(self, settings: AlgorithmSettings) -> None:
        self._settings = settings
        config: AlgorithmConfig = settings.rllib_config()
        prepare_ray(settings)
        self.algorithm: Any = config.build_algo()
        self._first_rates = self._on_learners(_learning_rates)

    @property
    def iteration(self) -> int:
        return self.progress.iterations

    def train(self) -> dict[str, Any]:
        try:
            result = _numbers_in(self.algorithm.train())
        except ray.exceptions.RayActorError as error:
            raise WorkerLost(f"One of RLlib's workers died. {error}") from None
        progress = self.progress
        progress.iterations += 1
        progress.time_s += result["time_this_iter_s"]
        steps = result[metrics.ENV_STEPS] or overrides.get(result, _STEPS_TRAINED) or 0
        progress.env_steps = max(progress.env_steps, int(steps))
        if (training_return := _mean_return(result)) is not None:
            progress.training_return = training_return
        progress.episode_return = progress.training_return
        if interval := self._settings.evaluation_interval:
            if progress.iterations % interval:  # RLlib repeats the last evaluation
                result.pop("evaluation", None)
            progress.episode_return = _mean_return(result.get("evaluation", {}))
        counters = {metrics.ENV_STEPS: progress.env_steps, metrics.TIME: progress.time_s}
        return result | counters | {metrics.ITERATION: progress.iterations}

    def evaluate(self) -> dict[str, Any]:
        result = _numbers_in(self.algorithm.evaluate())
        self.progress.episode_return = _mean_return(result)
        return result

    def record_video(self, file: str | Path) -> None:
        document = StockPolicy.unpickled(self.get_state()["policy"])
        policy = StockPolicy.from_document(document, np.random.default_rng(0))
        recipe = recipe_of(self._settings.evaluation_env())
        video.record(policy, recipe, self._settings.run_seed, Path(file))

    def get_state(self) -> dict[str, Any]:
        return dict(vars(self.to_checkpoint()))

    def to_checkpoint(self) -> Checkpoint:
        """Return a Rollcast checkpoint, with RLlib's own inside."""
        buffer = self.algorithm.local_replay_buffer
        with checkpoints.written({}) as folder:
            self.algorithm.save_to_path(folder)
            # On the new API stack, RLlib itself ignores this setting.
            if buffer is not None and self.algorithm.config.get("store_buffer_in_checkpoints"):
                (folder / _BUFFER).write_bytes(pickle.dumps(buffer))
            files = checkpoints.read_files(folder)
        name, settings = type(self.algorithm).__name__, user_code.storable(self._settings)
        policy = checkpoints.policy_document(files, name, settings)
        policy["spec"] |= self._describe_module()
        # Plain copies, so that `inspect` and `init_from` need not unpickle.
        policy |= {"weights": self._weights(), "connectors": self._connector_states()}
        basis = score_basis(settings, self._settings.evaluates)
        state = {"files": files, "first_learning_rates": self._first_rates}
        progress = dataclasses.asdict(self.progress) | {"scored_on": basis}
        return Checkpoint(name, progress, settings, state, policy)

    def set_state(self, state: dict[str, Any]) -> None:
        checkpoint = Checkpoint(**state)
        self._restore(checkpoint, with_buffer=True)
        self.progress = Progress(**checkpoint.progress)

    def reconfigure(self, settings: AlgorithmSettings) -> None:
        """RLlib cannot change a setting in place, so the algorithm is built again."""
        if settings.as_dict() != self._settings.as_dict():
            saved, old = self.to_checkpoint(), self.algorithm
            self.stop()
            self._start(settings)
            self._restore(saved)
            if old.config.get("replay_buffer_config") == self.algorithm.config.get(
                "replay_buffer_config"
            ):
                self.algorithm.local_replay_buffer = old.local_replay_buffer

    def inherit(self, donor: Checkpoint) -> None:
        """Load another trial's weights and optimiser for PBT, keeping the counters."""
        own = self.algorithm.get_state(components=["metrics_logger"])
        self._restore(donor)
        self.algorithm.set_state(own)

    def init_from(self, path: str | Path) -> None:
        document = read_policy(path)
        if document["spec"]["kind"] != checkpoints.KIND or not document["weights"]:
            raise InputError(
                f"`init_from` needs a run that RLlib's own algorithm trained in Rollcast, and "
                f"{path} is none."
            )
        saved = document["weights"]
        check_fits(self._weights(), saved)
        state = overrides.apply({}, {(*_MODULES, DEFAULT_MODULE_ID): saved})
        if trees.holds_unsaved(document["connectors"]):
            notices.warning("`init_from` leaves out the connectors' state, which is a pickle.")
        elif document["connectors"]:
            state["env_runner"] = document["connectors"]
        self.algorithm.set_state(state)

    def stop(self) -> None:
        self.algorithm.stop()
        with contextlib.suppress(OSError):  # RLlib leaves an empty folder in ~/ray_results
            Path(self.algorithm.logdir).rmdir()

    def _restore(self, checkpoint: Checkpoint, with_buffer: bool = False) -> None:
        with checkpoints.written(checkpoint.state["files"]) as folder:
            if self.algorithm.env_runner_group is None:  # RLlib's own method fails without one
                Checkpointable.restore_from_path(self.algorithm, folder)
                arguments = {"algorithm": self.algorithm}
                make_callback("on_checkpoint_loaded", self.algorithm.callbacks, kwargs=arguments)
            else:
                self.algorithm.load_checkpoint(str(folder))
            if with_buffer and (folder / _BUFFER).is_file():
                self.algorithm.local_replay_buffer = pickle.loads((folder / _BUFFER).read_bytes())
            elif with_buffer and self.algorithm.local_replay_buffer is not None:
                notices.warning(
                    "The replay buffer starts empty. `store_buffer_in_checkpoints: true` saves it."
                )
        # RLlib restores the old learning rates with the optimisers, whatever the config says.
        if (rates := self._first_rates) != checkpoint.state["first_learning_rates"]:
            self._on_learners(lambda learner: _set_learning_rates(learner, rates))

    def _on_learners(self, call: Any) -> Any:
        return next(iter(self.algorithm.learner_group.foreach_learner(call))).get()

    def _weights(self) -> dict[str, Any]:
        state = self.algorithm.get_state(components="/".join(_MODULES))
        return dict(overrides.get(state, (*_MODULES, DEFAULT_MODULE_ID)))

    def _connector_states(self) -> dict[str, Any]:
        state = self.algorithm.get_state(not_components=["learner_group", "eval_env_runner"])
        state = state.get("env_runner", state)
        return {name: state[name] for name in checkpoints.CONNECTORS if name in state}

    def _describe_module(self) -> dict[str, Any]:
        name = self._on_learners(lambda each: type(each.module[DEFAULT_MODULE_ID].unwrapped()))
        described = {"module": name.__name__}
        with contextlib.suppress(InputError, KeyError, TypeError):  # RLlib takes any space
            pair = map(spaces.describe, self.algorithm.spaces["__env_single__"])
            described |= dict(zip(("observation_space", "action_space"), pair, strict=True))
        return described


def _optimizer_groups(learner: Any) -> list[dict[str, Any]]:
    optimizers = learner.get_optimizers_for_module(DEFAULT_MODULE_ID)
    return [group for _, optimizer in optimizers for group in optimizer.param_groups]


def _learning_rates(learner: Any) -> list[float]:
    return [float(group["lr"]) for group in _optimizer_groups(learner)]


def _set_learning_rates(learner: Any, rates: list[float]) -> None:
    for group, rate in zip(_optimizer_groups(learner), rates, strict=True):
        group["lr"] = rate


def _mean_return(result: dict[str, Any]) -> float | None:
    value: float | None = result.get("env_runners", {}).get("episode_return_mean")
    return value


def _numbers_in(result: dict[Any, Any]) -> dict[str, Any]:
    """Leave out what a history cannot hold, such as the config and videos.

    RLlib gives NaN for a mean that has no new values. Without it, the last real one counts.
    """
    kept: dict[str, Any] = {}
    for key, value in result.items():
        is_number = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
        if isinstance(value, dict) and key != "config":
            kept[str(key)] = _numbers_in(value)
        elif is_number and not math.isnan(number := np.asarray(value).item()):
            kept[str(key)] = number
    return kept
