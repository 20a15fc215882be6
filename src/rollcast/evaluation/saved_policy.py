"""Play a saved policy in the env that it was evaluated in during training."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rollcast import registry, seeding
from rollcast.data import writers
from rollcast.envs.outcomes import EpisodeResults
from rollcast.envs.recipe import Env, EnvRecipe
from rollcast.errors import InputError
from rollcast.evaluation import video
from rollcast.evaluation.episodes import EnvEpisode, check_fits, own_generators, play, seed_of
from rollcast.evaluation.recording import record
from rollcast.nn.custom_encoder import with_code
from rollcast.policy.policy import Policy, locate_policy, policy_from, read_policy
from rollcast.preprocessing.observation_reader import ObservationReader
from rollcast.settings.sections import EnvironmentSettings, EvaluationSettings
from rollcast.storage import trees
from rollcast.storage.locations import Location, PathOrUrl
from rollcast.storage.relocation import Relocation


@dataclasses.dataclass(frozen=True)
class PolicyEvaluator:
    folder: Location
    policy: Policy
    recipe: EnvRecipe
    default_episodes: int
    seed: int
    target_return: float | None
    num_envs: int

    @classmethod
    def of(
        cls,
        path: PathOrUrl,
        seed: int,
        target_return: float | None,
        policy_id: str | None,
        env_override: str | None,
        allow_code: bool,
    ) -> "PolicyEvaluator":
        folder = locate_policy(path)
        document = with_code(read_policy(folder), None, allow_code)
        exploration = seeding.generator(seed, seeding.Stream.EXPLORATION)
        policy = policy_from(document, exploration).only(policy_id)
        policy.start_episode(target_return)  # refuses a target that it cannot take
        saved = document["trained_with"]["settings"]
        saved = Relocation(folder.path).settings(saved | ({"env": None} if env_override else {}))
        env, evaluation = (
            {key: saved[key] for key in section.names()}
            for section in (EnvironmentSettings, EvaluationSettings)
        )
        env["env"] = env_override or env["env"]
        if env["env"] is None:
            raise InputError("This policy was trained with no `env`. Name one with --env.")
        if trees.holds_unsaved([env, evaluation]):
            raise InputError(
                "This policy's env was configured with a Python object, which is not stored. "
                "Evaluate it from Python, with `Policy.load`."
            )
        own = EvaluationSettings.parse(evaluation)
        recipe = EnvRecipe(own.evaluation_config.laid_over(EnvironmentSettings.parse(env)))
        if target_return is None:
            target_return = policy.actor.target_return
        num_envs = registry.describe_policy(document["spec"]["kind"]).evaluation_envs
        return cls(folder, policy, recipe, own.evaluation_duration, seed, target_return, num_envs)

    def evaluate(
        self, episodes: int | None, render: bool, video_file: Path | None
    ) -> dict[str, Any]:
        policy, count = self.policy, episodes or self.default_episodes
        if video_file:
            video.record(policy, self.recipe, self.seed, video_file, self.target_return)
        num_envs, render_mode = (1, "human") if render else (self.num_envs, None)
        played = play(
            policy, self.recipe, count, self.seed, self.target_return, num_envs, render_mode
        )
        return {"policy": str(self.folder), **self._outcome(played)}

    def collect(
        self, out: Path, episodes: int, explore: bool, random_actions: float
    ) -> dict[str, Any]:
        """`random_actions` is the chance that a step replaces the policy's action at random."""
        if not 0 <= random_actions <= 1:
            raise InputError(f"--random-actions should be from 0 to 1, not {random_actions}.")
        acting = "sampling" if explore else "greedy"
        acting += f", {random_actions:.0%} random actions" if random_actions else ""
        played: list[EnvEpisode] = []
        spec = self.policy.actor.reader_spec
        if spec and ObservationReader(spec).graphs:
            raise InputError("A dataset cannot hold the Graph observations of this policy's env.")

        def recordings(env: Env) -> Iterator[writers.Recording]:
            rng = seeding.generator(self.seed, seeding.Stream.ACTIONS)
            env.action_space.seed(seeding.draw_seed(rng))
            for index in range(episodes):
                seed = seed_of(index, self.seed, self.recipe, played)
                env_episode = EnvEpisode(env, self.recipe, seed, spec, index)
                yield record(
                    self.policy.start_episode(self.target_return),
                    env_episode,
                    env,
                    explore,
                    random_actions,
                    rng,
                )
                played.append(env_episode)

        with own_generators(self.seed), contextlib.closing(self.recipe.make()) as env:
            check_fits(self.policy, env)
            origin = f"A Rollcast policy in {self.recipe.name}: {acting}, from seed {self.seed}."
            writers.write(out, recordings(env), env.observation_space, env.action_space, origin)
        outcomes = [episode.outcome() for episode in played]
        outcome = self._outcome(EpisodeResults(outcomes, self.recipe.settings))
        return {"policy": str(self.folder), **outcome, "acting": acting}

    def _outcome(self, played: EpisodeResults) -> dict[str, Any]:
        tasks = {name: played.of_task(name) for name in self.recipe.settings.task_names}
        return {
            "env": self.recipe.name,
            "seed": self.seed,
            "target_return": self.target_return,
            "episodes": len(played.returns),
            "return_mean": float(np.mean(played.returns)),
            "return_std": float(np.std(played.returns)),
            "returns": played.returns,
            "lengths": played.lengths,
            "info": played.means().get("info", {}),
            "tasks": {
                name: {
                    "episodes": len(own.returns),
                    "return_mean": float(np.mean(own.returns)),
                    "info": own.means().get("info", {}),
                }
                for name, own in tasks.items()
                if own.returns
            },
        }
