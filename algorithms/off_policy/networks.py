"""The networks of an off-policy algorithm, as the driver builds them and takes over saved ones."""

import copy
import dataclasses
from typing import Any

from rollcast.algorithms.off_policy.objective import OffPolicyObjective
from rollcast.algorithms.off_policy.settings import CriticSettings
from rollcast.algorithms.off_policy.trainer import build_objective
from rollcast.errors import InputError, notices
from rollcast.nn.actor_critic import ActorCritic
from rollcast.nn.weights import Weights, read_weights, write_weights
from rollcast.preprocessing.actions import ActionCoding
from rollcast.preprocessing.observation_reader import ObservationReader
from rollcast.preprocessing.spec import PolicySpec, check_same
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


class DriverObjective:
    """The driver's instance of the objective, which never learns.

    Building it refuses what the objective cannot learn before any learner starts. It also tells
    which of a saved policy's modules a run takes over.
    """

    def __init__(self, objective: ObjectiveClass, network: ActorCritic, settings: Any) -> None:
        self._objective = build_objective(objective, copy.deepcopy(network), settings)
        self._network, self._settings = network, settings
        self._modules = self._objective.modules()
        self._prepare_network()

    def _prepare_network(self) -> None:
        """Let the objective set how the network explores in the steps before the first update."""
        self._objective.after_update({})
        write_weights(self._network, read_weights(self._objective.network))

    def taken_from(self, document: dict[str, Any]) -> dict[str, Weights]:
        """Return the saved modules that `init_from` loads."""
        saved, values = document.get(MODULES, {}), self._settings.as_dict()
        old = document["trained_with"]["settings"]
        anew = [name for name, key in self._objective.set_by.items() if old.get(key) != values[key]]
        return {name: own for name, own in saved.items() if name in self._modules.keys() - anew}

    def after_load(self, document: dict[str, Any], resumes: bool) -> None:
        """Call this once the network has the document's weights. It refuses unfit modules."""
        old, values = document["trained_with"]["settings"], self._settings.as_dict()
        taken = self.taken_from(document)
        try:
            for key in old.keys() & values.keys() & set(CriticSettings.names()) - {"model"}:
                check_same(*(_by_dotted_key(key, each[key]) for each in (values, old)))
            for name, weights in taken.items():
                write_weights(self._modules[name], weights)
        except InputError as error:
            advice = "" if resumes else " Leave that setting out, and `carry: [model]` copies it."
            raise InputError(f"{error}{advice}") from None
        if resumes:
            return
        for key in (key for key in _SCALE_OF_VALUES if taken and old[key] != values[key]):
            notices.warning(
                f"The saved critics learned with `{key}` {old[key]}, so their values are on "
                "another scale than this run's rewards. `carry: [preprocessing]` copies it."
            )
        write_weights(self._objective.network, read_weights(self._network))
        self._prepare_network()


def _by_dotted_key(key: str, value: Any) -> dict[str, Any]:
    return {f"{key}.{k}": v for k, v in value.items()} if isinstance(value, dict) else {key: value}
