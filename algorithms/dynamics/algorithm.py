"""The driver: it feeds the learners, and measures and saves the model."""

import functools
import math
import time
from pathlib import Path
from typing import Any, cast

from ray.rllib.core import DEFAULT_MODULE_ID

from rollcast.algorithms.base import ray_private
from rollcast.algorithms.base.algorithm import OneModuleAlgorithm, recipe_of
from rollcast.algorithms.base.config import DatasetConfig
from rollcast.algorithms.base.env_runner import SampleRequest
from rollcast.algorithms.base.env_runner_group import EnvRunners
from rollcast.algorithms.base.learner import load_memories, start_together
from rollcast.algorithms.base.workers import WorkerGroup, prepare_cluster
from rollcast.algorithms.dynamics import accuracy, module
from rollcast.algorithms.dynamics.learner import DynamicsLearner, UpdateRequest
from rollcast.algorithms.dynamics.model import FromEnv, check_same_source, prepare
from rollcast.algorithms.dynamics.prediction import DynamicsModel, imagine
from rollcast.algorithms.dynamics.settings import ForwardDynamicsSettings
from rollcast.algorithms.dynamics.spec import DynamicsSpec
from rollcast.algorithms.dynamics.steps import Steps
from rollcast.algorithms.on_policy.module import module_spec
from rollcast.errors import InputError, notices
from rollcast.nn import runtime
from rollcast.nn.weights import read_weights, write_weights
from rollcast.policy.policy import read_policy
from rollcast.storage.checkpoints import Checkpoint

_EXAMPLE_STEPS = 50


class ForwardDynamics(OneModuleAlgorithm[ForwardDynamicsSettings]):
    settings_class = ForwardDynamicsSettings

    @classmethod
    def get_default_config(cls) -> "ForwardDynamicsConfig":
        return ForwardDynamicsConfig(cls)

    def _start(self) -> None:
        settings = self._settings
        recipe = recipe_of(settings.training_env()) if settings.env else None
        self._source = source = prepare(settings, recipe)

        # The driver's copy of the weights: what is measured and saved.
        spec = module.module_spec(source.network.spec)
        self._module = own = cast(module.DynamicsModule, spec.build())
        own.network = self._network = source.network
        if math.isnan(self._errors()["k_step_mse"]):
            notices.warning("There is no `k_step_mse`: no held-out episode has `prediction_steps`.")

        placement, runner_slots, learner_slots = prepare_cluster(settings)
        self._runners = None
        if isinstance(source, FromEnv):
            acting = (settings.sampling(), source.recipe, module_spec(source.actor.spec, 0))
            self._runners = EnvRunners(self.config, *acting, placement.runners, runner_slots)
        self._learners = WorkerGroup.launch(
            DynamicsLearner, placement.learners, learner_slots, config=self.config, module_spec=spec
        )
        try:
            if self._runners:
                self._runners.start()
                self.env_runner_group = self._runners.group()
            start_together(self._learners, read_weights(self._network), source.sha256)
        except BaseException:
            self._stop_workers()
            raise
        self.learner_group = ray_private.learner_group(self.config, self._learners.members)

    def training_step(self) -> dict[str, Any]:  # type: ignore[override]
        """Bring one batch of new steps into the buffers, and train if that is due."""
        progress, started = self.progress, time.perf_counter()
        request = UpdateRequest(self._settings.run_seed, progress.iterations, progress.env_steps)
        shards, steps = self._sample()
        sampled = time.perf_counter()
        metrics, weights = self._learners.map("update", [(each, request) for each in shards])[0]
        write_weights(self._network, weights)
        progress.env_steps += steps
        progress.updates += metrics["num_updates"]
        timers = {"learner_update_timer": time.perf_counter() - sampled}
        timers |= {"env_runner_sampling_timer": sampled - started} if self._runners else {}
        return {"learners": {DEFAULT_MODULE_ID: metrics}, "timers": timers, **self._errors()}

    def _sample(self) -> tuple[list[Any], int]:
        settings, source, runners = self._settings, self._source, self._runners
        if not (runners and isinstance(source, FromEnv)):
            return [[]] * len(self._learners), settings.iteration_length
        request = SampleRequest(
            *(settings.sampling().steps_per_env, settings.run_seed, self.progress.iterations),
            *(read_weights(source.actor.network), source.actor.moments),
            at_random=not settings.acting_policy,
            for_dynamics=True,
        )
        rollouts, reports = runners.sample(request)
        self.env_runner_group = runners.group()
        return runners.deal(rollouts, len(self._learners)), sum(r.env_steps for r in reports)

    @functools.cached_property
    def _held_out(self) -> list[Steps]:
        return self._source.held_out()

    def _errors(self) -> dict[str, Any]:
        with runtime.reproducible(0):
            return accuracy.errors(self._network, self._held_out, self._settings.prediction_steps)

    def _play(self, seed: int) -> dict[str, Any]:
        return self._errors()

    def get_model(self) -> DynamicsModel:
        """It predicts with the current weights."""
        return DynamicsModel(self._network)

    def compute_single_action(self, *args: Any, **kwargs: Any) -> Any:
        raise InputError("A dynamics model chooses no actions. Use `get_model().predict`.")

    def init_from(self, path: str | Path) -> None:
        self._load_model(read_policy(path))

    def inherit(self, donor: Checkpoint) -> None:
        self._load_model(donor.policy, donor.state["learner"])

    def _load_model(self, document: dict[str, Any], snapshot: Any = None) -> None:
        self._network.spec.check_fits(DynamicsSpec.saved_in(document))
        write_weights(self._network, document["weights"])
        self._share_weights(snapshot)
        if snapshot is None:
            self._learners.call("load_moments", document["normalizers"])

    def _share_weights(self, snapshot: Any = None) -> None:
        self._learners.call("load", read_weights(self._network), snapshot)
        if self._network.spec.has_encoder:  # which embedded them
            self.__dict__.pop("_held_out", None)

    def _state_and_policy(self, trained_with: dict[str, Any]) -> tuple[dict[str, Any], ...]:
        state = {
            "learner": self._learners.call("snapshot", only_first=True)[0],
            "memories": self._learners.call("memory"),
            "data_sha256": self._source.sha256,
            "example": self._example(),
            **(self._runners.state() if self._runners else {}),
        }
        model = {"spec": self._network.spec.as_dict(), "weights": read_weights(self._network)}
        return state, model | {
            "trained_with": trained_with,
            "normalizers": state["learner"]["moments"],
        }

    def _example(self) -> dict[str, Any]:
        """For the report: a held-out episode's start, and what is predicted from its first step."""
        with runtime.reproducible(0):
            steps = max(self._held_out, key=lambda episode: len(episode["obs"]))
            count = min(max(int(steps["observed"].sum()) - 1, 1), _EXAMPLE_STEPS)
            predicted = imagine(self._network, steps["obs"][0], steps["actions"][:count])
        real = {"observations": steps["obs"][1 : count + 1], "rewards": steps["rewards"][:count]}
        return {"real": real, "predicted": predicted._asdict()}

    def _restore(self, checkpoint: Checkpoint, seed: int) -> None:
        state = checkpoint.state
        check_same_source(state["data_sha256"], self._source.sha256, self._settings)
        self._load_model(checkpoint.policy, state["learner"])
        load_memories(self._learners, state["memories"])
        if self._runners:
            self._runners.restore(state, seed, checkpoint.progress["iterations"])

    def _stop_workers(self) -> None:
        if self._runners:
            self._runners.workers.stop("stop")
        self._learners.stop("shutdown")


class ForwardDynamicsConfig(DatasetConfig[ForwardDynamicsSettings]):
    def __init__(self, algo_class: type[ForwardDynamics] = ForwardDynamics) -> None:
        super().__init__(algo_class)

    @property
    def total_train_batch_size(self) -> int:
        return self.settings().iteration_length

    def get_default_learner_class(self) -> type[DynamicsLearner]:
        return DynamicsLearner
