"""The description that every on-policy algorithm starts from."""

import dataclasses
import pkgutil
from typing import TYPE_CHECKING, Any

from rollcast import metrics
from rollcast.algorithms.description import AlgorithmDescription, MakeRecipe
from rollcast.errors import InputError

if TYPE_CHECKING:
    from rollcast.training.model import Model


@dataclasses.dataclass(frozen=True, kw_only=True)
class OnPolicyDescription(AlgorithmDescription):
    model_class: str = "rollcast.algorithms.on_policy.model:OnPolicyModel"
    objective_class: str | type | None = None

    def check_complete(self) -> None:
        if self.objective_class is None:
            raise InputError(f"{self.name} needs an `objective_class`.")

    def build_model(self, settings: Any, make_recipe: MakeRecipe) -> "Model":
        self.check_complete()
        objective = self.objective_class
        if isinstance(objective, str):
            objective = pkgutil.resolve_name(objective)
        model: Model = pkgutil.resolve_name(self.model_class)(settings, make_recipe, objective)
        return model

    def metric_keys(self, settings: Any) -> list[str]:
        return [*super().metric_keys(settings), f"{metrics.LEARNER}vf_explained_var"]
