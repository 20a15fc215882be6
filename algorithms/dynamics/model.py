"""The driver's side of ForwardDynamics: the network, and its errors on held-out episodes."""

import functools
import math
from typing import Any

from rollcast.algorithms.description import MakeRecipe
from rollcast.algorithms.dynamics import accuracy, sources
from rollcast.algorithms.dynamics.buffer import Steps
from rollcast.algorithms.dynamics.network import DynamicsNetwork, DynamicsSpec
from rollcast.algorithms.dynamics.prediction import imagine
from rollcast.algorithms.dynamics.settings import ForwardDynamicsSettings
from rollcast.algorithms.dynamics.trainer import ForwardDynamicsTrainer
from rollcast.data.dataset import check_same_data
from rollcast.errors import InputError, notices
from rollcast.nn import runtime
from rollcast.nn.weights import Weights, read_weights
from rollcast.preprocessing.spec import DEFAULT_POLICY
from rollcast.training.model import Model
from rollcast.training.sampling import Sampling
from rollcast.training.trainer import TrainerSpec

_EXAMPLE_STEPS = 50


class ForwardDynamicsModel(Model):
    def __init__(self, settings: ForwardDynamicsSettings, make_recipe: MakeRecipe) -> None:
        super().__init__(settings)
        recipe = make_recipe(settings.training_env()) if settings.env else None
        source_class = sources.DatasetSource if settings.reads_data else sources.EnvSource
        source = source_class(settings, recipe)
        source.check_window(settings)
        self._source = source
        self.network = source.network
        self.networks = {DEFAULT_POLICY: source.network}
        if isinstance(source, sources.EnvSource):
            self.sampling = Sampling(
                settings.sampling(),
                source.recipe,
                source.actor,
                at_random=not settings.acting_policy,
                keeps_raw=True,
            )
        if math.isnan(self._errors()["k_step_mse"]):
            notices.warning("There is no `k_step_mse`: no held-out episode has `prediction_steps`.")

    def reconfigure(self, settings: ForwardDynamicsSettings) -> None:
        self._source.check_window(settings)
        super().reconfigure(settings)

    def trainer_specs(self) -> dict[str, TrainerSpec]:
        spec = self.network.spec
        trainer_spec = TrainerSpec(
            spec.reading.observation_space,
            spec.action_space,
            functools.partial(DynamicsNetwork, spec),
            functools.partial(ForwardDynamicsTrainer, sha256=self._source.sha256),
        )
        return {DEFAULT_POLICY: trainer_spec}

    def set_weights(self, weights: dict[str, Weights]) -> None:
        before = read_weights(self.network.embedding)
        super().set_weights(weights)
        after = read_weights(self.network.embedding)
        if any((before[name] != after[name]).any() for name in before):
            vars(self).pop("_held_out", None)  # they were embedded by the old encoder

    def after_update(self, learner_metrics: dict[str, Any]) -> dict[str, Any]:
        return self._errors()

    def evaluate(self, seed: int) -> dict[str, Any]:
        return self._errors()

    @functools.cached_property
    def _held_out(self) -> list[Steps]:
        return self._source.held_out()

    def _errors(self) -> dict[str, Any]:
        with runtime.reproducible(0):
            return accuracy.errors(self.network, self._held_out, self.settings.prediction_steps)

    def document(self, trainer_states: dict[str, Any]) -> dict[str, Any]:
        return {
            "spec": self.network.spec.as_dict(),
            "weights": read_weights(self.network),
            "normalizers": trainer_states[DEFAULT_POLICY]["moments"],
        }

    def load(self, document: dict[str, Any], resumes: bool) -> None:
        self.network.spec.check_fits(DynamicsSpec.saved_in(document))
        self.set_weights({DEFAULT_POLICY: document["weights"]})

    def trainer_states_in(self, document: dict[str, Any]) -> dict[str, Any]:
        return {DEFAULT_POLICY: {"moments": document["normalizers"]}}

    def state(self) -> dict[str, Any]:
        return {"data_sha256": self._source.sha256, "example": self._example()}

    def check_can_resume(self, state: dict[str, Any]) -> None:
        if self.settings.reads_data:
            check_same_data(state["data_sha256"], self._source.sha256, self.settings)
        elif state["data_sha256"] != self._source.sha256:
            raise InputError(
                "The checkpoint was trained on other data, or with another `acting_policy`. To go "
                "on with these actions, start a new run with `init_from`."
            )

    def _example(self) -> dict[str, Any]:
        """Return a held-out episode's start and its open-loop prediction, for the report."""
        with runtime.reproducible(0):
            steps = max(self._held_out, key=lambda episode: len(episode["obs"]))
            count = min(max(int(steps["observed"].sum()) - 1, 1), _EXAMPLE_STEPS)
            predicted = imagine(self.network, steps["obs"][0], steps["actions"][:count])
        real = {"observations": steps["obs"][1 : count + 1], "rewards": steps["rewards"][:count]}
        return {"real": real, "predicted": predicted._asdict()}
