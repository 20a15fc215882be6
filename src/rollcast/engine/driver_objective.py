"""The driver's instance of an objective, which never learns."""

import copy
from typing import Any

from rollcast.engine.objective import BaseObjective, build_objective, modules_of
from rollcast.engine.objective_trainer import MODULES
from rollcast.errors import prefixed
from rollcast.nn.actor_critic import ActorCritic
from rollcast.nn.weights import Weights, write_weights


class DriverObjective:
    """Building it refuses what the objective cannot learn or save, before any learner starts. It
    also tells which of a saved policy's modules a run takes over."""

    def __init__(
        self, objective: type[BaseObjective[Any]], network: ActorCritic, settings: Any
    ) -> None:
        self._objective = build_objective(objective, copy.deepcopy(network), settings)
        self._settings, self._modules = settings, modules_of(self._objective)

    def taken_from(self, document: dict[str, Any]) -> dict[str, Weights]:
        """Return the saved modules that `init_from` loads."""
        if not (saved := document.get(MODULES)):
            return {}
        old, values = document["trained_with"]["settings"], self._settings.as_dict()
        anew = [name for name, key in self._objective.set_by.items() if old.get(key) != values[key]]
        return {name: own for name, own in saved.items() if name in self._modules.keys() - anew}

    def after_load(self, document: dict[str, Any], resumes: bool) -> None:
        """Refuse a saved policy whose modules do not fit."""
        for name, weights in self.taken_from(document).items():
            with prefixed(f"The saved `{name}` does not fit."):
                write_weights(self._modules[name], weights)
