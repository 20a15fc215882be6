"""Open a saved policy together with the env that it was evaluated in during training."""

import dataclasses
from typing import Any

from rollcast import registry, seeding
from rollcast.nn.custom_encoder import with_code
from rollcast.policy.documents import locate_policy, read_policy
from rollcast.policy.policy import Policy, policy_from
from rollcast.settings.sections import EnvironmentSettings, EvaluationSettings
from rollcast.storage.locations import Location, PathOrUrl
from rollcast.storage.relocation import Relocation


@dataclasses.dataclass(frozen=True)
class SavedPolicy:
    folder: Location
    policy: Policy
    settings: dict[str, Any]
    """Those that it was trained with, as they were stored."""
    num_envs: int
    """How many envs it plays at once."""
    functions: dict[str, str]
    """The policies of a multi-agent run that were `random` or a function, by their ids."""
    teams: list[list[Any]]

    @classmethod
    def open(cls, path: PathOrUrl, seed: int, allow_code: bool) -> "SavedPolicy":
        folder = locate_policy(path)
        document = with_code(read_policy(folder), None, allow_code)
        policy = policy_from(document, seeding.generator(seed, seeding.Stream.EXPLORATION))
        num_envs = registry.describe_policy(document["spec"]["kind"]).evaluation_envs
        functions, teams = document["spec"].get("functions", {}), document["spec"].get("teams", [])
        return cls(folder, policy, document["trained_with"]["settings"], num_envs, functions, teams)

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
        return settings, own.evaluation_duration
