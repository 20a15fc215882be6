"""The networks of an off-policy algorithm, as the driver builds them and takes over saved ones."""

import copy
import dataclasses
from typing import Any

from rollcast.algorithms.off_policy.objective import OffPolicyObjective
from rollcast.algorithms.off_policy.trainer import build_objective
from rollcast.errors import InputError, notices
from rollcast.nn.actor_critic import ActorCritic
from rollcast.nn.weights import Weights, write_weights
from rollcast.preprocessing.actions import ActionCoding
from rollcast.preprocessing.observation_reader import ObservationReader
from rollcast.preprocessing.spec import PolicySpec
from rollcast.settings.model import ModelSettings

ObjectiveClass = type[OffPolicyObjective[Any]]
MODULES = "modules"  # the key in a saved policy of what only training needs, such as critics
_SCALE_OF_VALUES = ("reward_scale", "normalize_rewards")


def network_spec(spec: PolicySpec, settings: Any, objective: ObjectiveClass) -> PolicySpec:
    """Leave out the model's defaults that the spaces have no use for, and ask the objective."""
    model, unused = spec.model, list[str]()
    if model.custom_encoder or not ObservationReader(spec).flatten.size:
        unused += ["fcnet_hiddens", "fcnet_activation"]
    if not ActionCoding(spec.action_space, spec.normalize_actions).is_real.any():
        unused += ["squash_actions", "free_log_std"]
    values = {k: v for k, v in model if not (k in unused and model.is_default(k))}
    plain = ModelSettings.parse(values, "model")
    spec = dataclasses.replace(spec, model=plain, has_critic=objective.has_critic)
    return objective.adapt_spec(spec, settings)


class SavedModules:
    """Checks the modules in a saved policy against those of this run's objective."""

    def __init__(self, objective: ObjectiveClass, network: ActorCritic, settings: Any) -> None:
        """Building the objective also refuses what it cannot learn, before any learner starts."""
        self._modules = build_objective(objective, copy.deepcopy(network), settings).modules()
        self._settings = settings

    def taken_from(self, saved: dict[str, Weights]) -> dict[str, Weights]:
        return {name: weights for name, weights in saved.items() if name in self._modules}

    def check(self, saved: dict[str, Weights], trained_with: dict[str, Any], resumes: bool) -> None:
        for name, weights in (taken := self.taken_from(saved)).items():
            try:
                write_weights(self._modules[name], weights)
            except InputError as error:
                raise InputError(
                    f"The saved `{name}` do not fit. {error} To take over the old run's sizes, "
                    "give `init_from` a `carry: [model]`."
                ) from None
        for key in _SCALE_OF_VALUES if taken and not resumes else ():
            if (old := trained_with["settings"][key]) != getattr(self._settings, key):
                notices.warning(
                    f"The saved critics learned with `{key}` {old}, so their values are on another "
                    "scale than this run's rewards. `carry: [preprocessing]` takes that over."
                )
