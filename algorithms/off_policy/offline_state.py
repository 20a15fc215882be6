"""The driver's side of an off-policy algorithm that learns from a dataset alone."""

import functools
import statistics
from pathlib import Path
from typing import Any

from rollcast import seeding
from rollcast.algorithms.off_policy.evaluation.in_training import RunEstimator
from rollcast.algorithms.off_policy.networks import DriverObjective, ObjectiveClass, network_spec
from rollcast.algorithms.off_policy.settings import OfflineSettings
from rollcast.algorithms.off_policy.trainer import OffPolicyTrainer
from rollcast.collect.sampling import Normalizers, network_builder
from rollcast.data.dataset import Dataset, check_same_data
from rollcast.engine.actor_critic import load_network
from rollcast.engine.description import MakeRecipe
from rollcast.engine.objective_trainer import MODULES
from rollcast.engine.offline import OfflineSetup, default_held_out_fraction
from rollcast.engine.reordering import actor_critic_in_order
from rollcast.engine.state import DriverState
from rollcast.engine.trainer import TrainerSpec
from rollcast.errors import InputError
from rollcast.metrics import HELD_OUT_LOSS
from rollcast.policy.actor import Actor
from rollcast.policy.actor_critic import ActorCriticPolicy
from rollcast.policy.documents import network_in
from rollcast.preprocessing.named_columns import COLUMNS
from rollcast.preprocessing.running_mean_std import RunningMeanStd
from rollcast.preprocessing.spec import DEFAULT_POLICY, KIND
from rollcast.replay.from_data import DataReplay, DataSource, refuse_info_columns


class OfflineState(DriverState):
    """Holds one network for each policy id in the dataset, whose statistics set its normalisers."""

    policy: ActorCriticPolicy

    def __init__(
        self, settings: OfflineSettings, make_recipe: MakeRecipe, objective: ObjectiveClass
    ) -> None:
        refuse_info_columns(objective.info_columns)
        super().__init__(settings := with_held_out_fraction(settings))
        self._setup = setup = OfflineSetup(settings, make_recipe)
        self._estimator = RunEstimator(settings, setup)
        self._sha256 = setup.dataset.sha256_with_endings
        self._actors: dict[str, Actor] = {}
        self._data: dict[str, DataReplay] = {}
        self._trainer_specs: dict[str, TrainerSpec] = {}
        self._on_driver: dict[str, DriverObjective] = {}
        for name in setup.spaces:
            self._add_policy(name, objective)
        self.networks = {name: actor.network for name, actor in self._actors.items()}
        exploration = seeding.generator(settings.run_seed, seeding.Stream.EXPLORATION)
        policy = ActorCriticPolicy(self._actors, exploration, setup.policy_ids)
        self.policy = policy.with_columns(setup.columns)
        self.reconfigure(settings)

    def reconfigure(self, settings: OfflineSettings) -> None:
        super().reconfigure(settings)
        self._return_stats = {
            name: data.return_stats(settings)
            if settings.normalize_rewards
            else RunningMeanStd.empty()
            for name, data in self._data.items()
        }

    def _add_policy(self, name: str, objective: ObjectiveClass) -> None:
        settings, setup = self.settings, self._setup
        spec = setup.policy_spec(name)
        spec = network_spec(spec, settings, objective)
        limit = setup.recipe.time_limit() if setup.recipe else None
        source = DataSource(name, self._sha256[name], limit, settings.needs_next_obs)
        self._data[name] = data = DataReplay(source, setup.dataset, settings, spec, quietly=False)
        build_network = network_builder(spec, settings.run_seed)
        stats = data.observation_stats() if settings.normalize_observations else None
        self._actors[name] = actor = Actor(spec, build_network(), stats)
        actor.network.check_bf16(settings.bf16)
        self._on_driver[name] = DriverObjective(objective, actor.network, settings)
        self._trainer_specs[name] = TrainerSpec(
            observation_space=spec.observation_space,
            action_space=spec.action_space,
            build_network=build_network,
            build_trainer=functools.partial(OffPolicyTrainer, objective, source),
            buffer_bytes=data.buffer_bytes,
        )

    def trainer_specs(self) -> dict[str, TrainerSpec]:
        return self._trainer_specs

    def normalizers(self) -> dict[str, Normalizers]:
        returns = self._return_stats if self.settings.normalize_rewards else {}
        actors = self._actors.items()
        return {name: Normalizers(own.observation_stats, returns.get(name)) for name, own in actors}

    def after_update(self, learner_metrics: dict[str, Any]) -> dict[str, Any]:
        losses = [each[HELD_OUT_LOSS] for each in learner_metrics.values() if HELD_OUT_LOSS in each]
        return {HELD_OUT_LOSS: statistics.fmean(losses)} if losses else {}

    def evaluate(self, seed: int) -> dict[str, Any]:
        if self.settings.estimates_return:
            return self._estimator.evaluate(self.policy)
        return self._setup.evaluate(self.policy, seed, self.settings.evaluation_envs)

    def record_video(self, seed: int, file: Path) -> None:
        self._setup.record_video(self.policy, seed, file)

    def document(self, trainer_states: dict[str, Any]) -> dict[str, Any]:
        parts: dict[str, dict[str, Any]] = {
            "spec": {name: actor.spec.as_dict() for name, actor in self._actors.items()},
            "weights": self.weights(),
            "normalizers": {
                name: {
                    "observations": actor.observation_stats.as_dict(),
                    "returns": self._return_stats[name].as_dict(),
                }
                for name, actor in self._actors.items()
            },
            MODULES: {name: state["modules"] for name, state in trainer_states.items()},
        }
        columns = {COLUMNS: self._setup.columns}
        if list(self._actors) == [DEFAULT_POLICY] and not self._setup.agents:
            return {key: by_policy[DEFAULT_POLICY] for key, by_policy in parts.items()} | columns
        agents = list(map(list, self._setup.policy_ids.items()))
        spec = {"kind": KIND, "policies": parts["spec"], "functions": {}, "agents": agents}
        return parts | {"spec": spec} | columns

    def load(self, document: dict[str, Any], resumes: bool) -> None:
        for name, actor in self._actors.items():
            saved = self._network_for(name, document, resumes)
            load_network(actor, saved, resumes)
            self._on_driver[name].after_load(saved, resumes)

    def trainer_states_in(self, document: dict[str, Any]) -> dict[str, Any]:
        return {
            name: {"modules": own.taken_from(self._network_for(name, document, resumes=False))}
            for name, own in self._on_driver.items()
        }

    def _network_for(self, name: str, document: dict[str, Any], resumes: bool) -> dict[str, Any]:
        """Return the saved network of this policy id, or the only one."""
        saved = network_in(
            document, name if len(document["spec"].get("policies", ())) > 1 else None
        )
        if resumes:
            return saved
        spec, columns = self._actors[name].spec, self._setup.columns[name]
        return actor_critic_in_order(saved, spec, columns, name, self.settings)

    def state(self) -> dict[str, Any]:
        return {"data_sha256": self._sha256}

    def check_can_resume(self, state: dict[str, Any]) -> None:
        if "env_hash" in state:
            raise InputError("A resume cannot change `offline_fraction` to 1. Use `init_from`.")
        if state["data_sha256"] != self._setup.dataset.sha256_without_finals:
            check_same_data(state["data_sha256"], self._sha256, self.settings)


def with_held_out_fraction(settings: OfflineSettings) -> OfflineSettings:
    if settings.held_out_fraction is not None:
        return settings
    dataset = Dataset.open(settings.input_config, quietly=True)
    return settings.replace(held_out_fraction=default_held_out_fraction(settings, dataset))
