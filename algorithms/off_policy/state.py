"""The driver's side of an off-policy algorithm that learns in an env."""

import dataclasses
import functools
from typing import Any

from rollcast import formatting
from rollcast.algorithms.off_policy.networks import DriverObjective, ObjectiveClass, network_spec
from rollcast.algorithms.off_policy.settings import OffPolicySettings
from rollcast.algorithms.off_policy.trainer import OffPolicyTrainer
from rollcast.data.dataset import Dataset, check_same_data
from rollcast.data.training_set import choose_spaces, column_names
from rollcast.engine.actor_critic import ActorCriticState, BuildTrainer
from rollcast.engine.description import MakeRecipe
from rollcast.engine.objective_trainer import MODULES
from rollcast.engine.scoring import hash_of_env_settings
from rollcast.engine.trainer import TrainerSpec
from rollcast.errors import InputError, notices
from rollcast.preprocessing.named_columns import COLUMNS
from rollcast.preprocessing.spec import DEFAULT_POLICY, PolicySpec
from rollcast.replay.buffer import ReplayBuffer
from rollcast.replay.from_data import DataReplay, DataSource, refuse_info_columns
from rollcast.replay.layout import Layout


class OffPolicyState(ActorCriticState):
    def __init__(
        self, settings: OffPolicySettings, make_recipe: MakeRecipe, objective: ObjectiveClass
    ) -> None:
        self._objective = objective
        super().__init__(settings, make_recipe)
        self.sampling.keeps_raw = True
        self.sampling.ask_for_info(objective.info_columns)
        layout = Layout.of(self.spec, settings, objective.info_columns)
        buffer = settings.replay_buffer_config
        self._on_driver = DriverObjective(objective, self.actor.network, settings)
        self._bytes = ReplayBuffer.bytes_for(
            layout, settings.capacity_per_learner, buffer.is_prioritized
        )
        total = formatting.size(self._bytes * max(settings.num_learners, 1))
        notices.warning("The replay buffer takes %s of memory when it is full.", total)
        self._source = None
        if settings.input_config.paths:
            data = self._open_data(settings)
            self._source, self._bytes = data.source, self._bytes + data.buffer_bytes

    def _adapted(self, spec: PolicySpec) -> PolicySpec:
        return network_spec(spec, self.settings, self._objective)

    def _open_data(self, settings: OffPolicySettings) -> DataReplay:
        refuse_info_columns(self._objective.info_columns)
        self._dataset = dataset = Dataset.open(settings.input_config)
        if len(dataset.policies) > 1:
            raise InputError(
                f"The data has the policies {', '.join(dataset.policies)}, and the env has one "
                "agent. To learn from all rows, set `data.columns.policy_id` to false."
            )
        spaces = (self.spec.observation_space, self.spec.action_space)
        choose_spaces(dataset, settings, spaces)
        ((name, sha256),) = dataset.sha256_with_endings.items()
        self.columns = column_names(dataset.policies[name].summary, spaces)
        self.policy = self.policy.with_columns({DEFAULT_POLICY: self.columns})
        source = DataSource(name, sha256, self.sampling.recipe.time_limit(), needs_next_obs=True)
        return DataReplay(source, dataset, settings, self.spec, quietly=False)

    def trainer_builder(self) -> BuildTrainer:
        return functools.partial(OffPolicyTrainer, self._objective, self._source)

    def trainer_specs(self) -> dict[str, TrainerSpec]:
        specs = super().trainer_specs().items()
        return {name: dataclasses.replace(spec, buffer_bytes=self._bytes) for name, spec in specs}

    def document(self, trainer_states: dict[str, Any]) -> dict[str, Any]:
        own = {MODULES: trainer_states[DEFAULT_POLICY]["modules"]}
        columns = {COLUMNS: {DEFAULT_POLICY: self.columns}} if self._source else {}
        return super().document(trainer_states) | own | columns

    def load(self, document: dict[str, Any], resumes: bool) -> None:
        super().load(document, resumes)
        self._on_driver.after_load(self._saved_network(document, resumes), resumes)

    def trainer_states_in(self, document: dict[str, Any]) -> dict[str, Any]:
        saved = self._saved_network(document, resumes=False)
        return {DEFAULT_POLICY: {"modules": self._on_driver.taken_from(saved)}}

    def state(self) -> dict[str, Any]:
        data = {"data_sha256": self._source.sha256} if self._source else {}
        return {"env_hash": hash_of_env_settings(self.settings), **data}

    def check_can_resume(self, state: dict[str, Any]) -> None:
        if "env_hash" not in state:
            raise InputError("A resume cannot change `offline_fraction` from 1. Use `init_from`.")
        saved = state.get("data_sha256")
        if self._source and saved and saved not in self._dataset.sha256_without_finals.values():
            check_same_data(saved, self._source.sha256, self.settings)
        if self.settings.store_buffer_in_checkpoints and state["env_hash"] != hash_of_env_settings(
            self.settings
        ):
            notices.warning(
                "The env's settings have changed, and the replay buffer keeps the old env's steps. "
                "To learn only from new ones, start a run with `init_from`."
            )
