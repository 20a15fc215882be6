"""Open a saved policy together with the env that it was evaluated in during training."""

import dataclasses
from typing import Any

from rollcast import seeding
from rollcast.envs.recipe import EnvRecipe
from rollcast.errors import notices
from rollcast.policy.policy import Policy, policy_from
from rollcast.settings.sections import EnvironmentSettings, EvaluationSettings
from rollcast.storage import saved_code
from rollcast.storage.locations import Location
from rollcast.storage.relocation import Relocation
from rollcast.storage.runs import RunFolder


@dataclasses.dataclass(frozen=True)
class SavedPolicy:
    folder: Location
    policy: Policy
    settings: dict[str, Any]
    """Those that it was trained with, as they were stored."""
    functions: dict[str, str]
    """The policies of a multi-agent run that were `random` or a function, by their ids."""
    teams: list[list[Any]]
    registration: dict[str, Any] | None
    """What its env's id stood for, if it had one and that was stored."""

    @classmethod
    def of(cls, folder: Location, document: dict[str, Any], seed: int) -> "SavedPolicy":
        policy = policy_from(document, seeding.generator(seed, seeding.Stream.EXPLORATION))
        functions, teams = document["spec"].get("functions", {}), document["spec"].get("teams", [])
        trained_with = document["trained_with"]
        registration = trained_with.get("env", {}).get("registration")
        return cls(folder, policy, trained_with["settings"], functions, teams, registration)

    def evaluation(self, env: Any) -> tuple[EnvironmentSettings, int]:
        """Return its evaluation env, with `env` if that is given, and the number of episodes."""
        saved = self.settings | ({} if env is None else {"env": None})
        saved = Relocation(self.folder.path).settings(saved)
        training, evaluation = (
            {key: saved[key] for key in section.names()}
            for section in (EnvironmentSettings, EvaluationSettings)
        )
        training["env"] = training["env"] if env is None else env
        own = EvaluationSettings.parse(evaluation)
        settings = own.evaluation_config.laid_over(EnvironmentSettings.parse(training))
        if env is None and settings.env is not None:
            self._tell_of_changes(settings)
        return settings, own.evaluation_duration

    def _tell_of_changes(self, settings: EnvironmentSettings) -> None:
        if self.registration:
            EnvRecipe(settings).compare_registration(self.registration, self.folder)
        if run := RunFolder.around(self.folder):
            texts = saved_code.read(settings.as_dict(), settings.python_path)
            for change in saved_code.changes(run, texts, run.launches()[-1:]):
                notices.warning("%s", change)
