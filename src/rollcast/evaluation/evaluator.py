"""Score or record saved policies, `Policy` objects and functions, in an env that they share."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rollcast import seeding
from rollcast.data import writers
from rollcast.envs.multi_agent.agents import is_multi_agent, probe_agents
from rollcast.envs.outcomes import EpisodeResults
from rollcast.envs.recipe import Env, EnvRecipe
from rollcast.errors import InputError, notices
from rollcast.evaluation import video
from rollcast.evaluation.episodes import (
    EnvEpisode,
    check_fits,
    episode_seeds,
    own_generators,
    play,
    seed_of,
)
from rollcast.evaluation.function_policy import FunctionPolicy, load_function
from rollcast.evaluation.multi_agent_evaluator import MultiAgentEvaluator
from rollcast.evaluation.options import PlayOptions, acting_of, describe
from rollcast.evaluation.recording import record
from rollcast.evaluation.saved_policy import SavedPolicy
from rollcast.policy.policy import Policy
from rollcast.preprocessing.observation_reader import ObservationReader
from rollcast.settings.info_metrics import key_of, reductions_in
from rollcast.settings.multi_agent import RANDOM
from rollcast.settings.sections import EnvironmentSettings, EvaluationEnv, EvaluationSettings
from rollcast.storage import trees
from rollcast.storage.locations import is_url, locate


@dataclasses.dataclass(frozen=True)
class PolicyEvaluator:
    name: str
    policy: Policy
    recipe: EnvRecipe
    episodes: int
    seed: int
    target_return: float | None
    num_envs: int

    def evaluate(self, render: bool, video_file: Path | None) -> dict[str, Any]:
        policy, recipe, target = self.policy, self.recipe, self.target_return
        if video_file:
            video.record(policy, recipe, self.seed, video_file, target)
        num_envs, render_mode = (1, "human") if render else (self.num_envs, None)
        played = play(policy, recipe, self.episodes, self.seed, target, num_envs, render_mode)
        return self.describe(played)

    def check(self) -> None:
        with own_generators(self.seed), contextlib.closing(self.recipe.make()) as env:
            check_fits(self.policy, env, f"The env in which to play {self.name}")

    def play_for_comparison(self) -> tuple[EpisodeResults, dict[str, Any]]:
        """Play each episode from a seed of its own, so that none depends on an earlier one."""
        policy, outcomes, seeds = self.policy, [], episode_seeds(self.seed, self.episodes)
        with own_generators(self.seed), contextlib.closing(self.recipe.make()) as env:
            for index, seed in enumerate(seeds):
                env_episode = EnvEpisode(env, self.recipe, seed, policy.actor.reader_spec, index)
                env_episode.play_with(policy.start_episode(self.target_return))
                outcomes.append(env_episode.outcome())
        played = EpisodeResults(outcomes, self.recipe.settings)
        return played, self.describe(played)

    def collect(self, out: Path, explore: bool, random_actions: float) -> dict[str, Any]:
        """`random_actions` is the chance that a step replaces the policy's action at random."""
        acting = acting_of(explore, random_actions)
        is_function = isinstance(self.policy, FunctionPolicy)
        if explore and is_function:
            raise InputError(f"--explore has no effect on `{self.name}`. Use --random-actions.")
        played: list[EnvEpisode] = []
        spec = self.policy.actor.reader_spec
        if spec and ObservationReader(spec).graphs:
            raise InputError("A dataset cannot hold the Graph observations of this policy's env.")

        def recordings(env: Env) -> Iterator[writers.Recording]:
            rng = seeding.generator(self.seed, seeding.Stream.ACTIONS)
            env.action_space.seed(seeding.draw_seed(rng))
            for index in range(self.episodes):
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
            who = f"The function {self.name}" if is_function else "A Rollcast policy"
            origin = f"{who} in {self.recipe.name}: {acting}, from seed {self.seed}."
            writers.write(out, recordings(env), env.observation_space, env.action_space, origin)
        outcomes = [episode.outcome() for episode in played]
        return {**self.describe(EpisodeResults(outcomes, self.recipe.settings)), "acting": acting}

    def describe(self, played: EpisodeResults) -> dict[str, Any]:
        return describe(self.name, self.recipe, self.seed, self.target_return, played)


Evaluator = PolicyEvaluator | MultiAgentEvaluator


def evaluators(given: Sequence[Any], options: PlayOptions) -> Sequence[Evaluator]:
    """Open each policy or function. All get the env of the first saved policy among them."""
    if not given:
        raise InputError("The list of policies is empty.")
    *opened, opponent = (
        SavedPolicy.open(each, options.seed, options.allow_code) if _is_path(each) else each
        for each in (*given, options.opponent)
    )
    saved = [each for each in (*opened, opponent) if isinstance(each, SavedPolicy)]
    settings, episodes = _shared_env(saved, options)
    recipe, episodes = EnvRecipe(settings), options.episodes or episodes
    if options.agents and opponent is None:
        raise InputError("--agents says which side to take, and there is no --opponent.")
    with own_generators(options.seed):
        agents = probe_agents(recipe) if is_multi_agent(recipe) else None
    found: list[Evaluator]
    if agents:
        found = [
            MultiAgentEvaluator.of(e, opponent, recipe, agents, episodes, options) for e in opened
        ]
    elif opponent is not None:
        raise InputError(
            f"--opponent needs an env with several agents, and `{recipe.name}` has one."
        )
    else:
        found = [*_single_agent_evaluators(opened, recipe, episodes, options)]
    names = [each.name for each in found]
    return [
        each
        if names.count(each.name) == 1
        else dataclasses.replace(each, name=f"{each.name} ({n})")
        for n, each in enumerate(found, start=1)
    ]


def _single_agent_evaluators(
    opened: list[Any], recipe: EnvRecipe, episodes: int, options: PlayOptions
) -> list[PolicyEvaluator]:
    names, policies = zip(*(_as_policy(e, recipe, options.seed) for e in opened), strict=True)
    chosen = _where_it_fits(policies, options.policy_id, Policy.only)
    policies = tuple(own or policy.only(None) for own, policy in zip(chosen, policies, strict=True))
    aimed = _where_it_fits(policies, options.target_return, lambda p, t: p.start_episode(t))
    return [
        PolicyEvaluator(
            name=name,
            policy=policy,
            recipe=recipe,
            episodes=episodes,
            seed=options.seed,
            target_return=options.target_return if aimed[index] else policy.actor.target_return,
            num_envs=opened[index].num_envs if isinstance(opened[index], SavedPolicy) else 1,
        )
        for index, (name, policy) in enumerate(zip(names, policies, strict=True))
    ]


def _is_path(given: object) -> bool:
    """Tell a saved policy's path from a function's reference, and from objects."""
    if not isinstance(given, str) or is_url(given):
        return isinstance(given, str | os.PathLike)
    folder = locate(given).path
    if given == RANDOM and not folder.exists():
        return False
    if given.endswith(".py") and not folder.is_dir():
        raise InputError(f"Name the function in the file too, like `{given}:my_rule`.")
    return folder.exists() or not re.fullmatch(r"(.+\.py|[\w.]+):[^\W\d][\w.]*", given)


def _as_policy(given: Any, recipe: EnvRecipe, seed: int) -> tuple[str, Policy]:
    if isinstance(given, SavedPolicy):
        return str(given.folder), given.policy
    if isinstance(given, Policy):
        return type(given).__name__, given
    given, name = load_function(given, recipe.settings.python_path)
    rng = seeding.generator(seed, seeding.Stream.EXPLORATION)
    policy = FunctionPolicy(given, name, recipe, rng)
    policy.start_episode()  # refuses what cannot be called, before anything is played
    return name, policy


def _where_it_fits(
    policies: Sequence[Policy], option: Any, use: Callable[[Policy, Any], Any]
) -> list[Any]:
    """Return what `use` gives for each policy that takes the option. At least one must."""
    results, errors = [None] * len(policies), []
    for index, policy in enumerate(policies if option is not None else ()):
        try:
            results[index] = use(policy, option)
        except InputError as error:
            errors.append(error)
    if len(errors) == len(policies):
        raise errors[0]
    return results


def _shared_env(saved: list[SavedPolicy], options: PlayOptions) -> tuple[EnvironmentSettings, int]:
    """Return the env to play in, and the number of episodes to play by default."""
    found = [(_changed(s, options), n) for s, n in (e.evaluation(options.env) for e in saved)]
    if not saved:
        settings = _changed(EnvironmentSettings(env=options.env), options)
        found = [(settings, EvaluationSettings().evaluation_duration)]
    settings, episodes = next((pair for pair in found if pair[0].env is not None), found[0])
    if settings.env is None:
        cause = "This policy was trained with" if saved else "A function or a `Policy` comes with"
        raise InputError(f"{cause} no `env`. Name one with --env, or from Python with `env=`.")
    groups = (settings, *settings.tasks, *settings.wrappers)
    if trees.holds_unsaved([dict(group) for group in groups]):
        raise InputError(
            "This policy's env was configured with a Python object, which is not stored. "
            "Evaluate it from Python, and pass the object in `env_config` of `rollcast.evaluate`."
        )
    for each, (own, _) in zip(saved, found, strict=False):
        keys = [
            key for key, value in own if key != "python_path" and _differs(value, settings, key)
        ]
        if keys and own.env is not None:
            notices.warning(
                "%s was trained with another `%s`. It is played in the first policy's env.",
                *(each.folder, keys[0]),
            )
    return settings, episodes


def _differs(value: Any, settings: EnvironmentSettings, key: str) -> bool:
    return repr(value) != repr(getattr(settings, key))  # `==` fails on a dict that holds arrays


def _changed(settings: EnvironmentSettings, options: PlayOptions) -> EnvironmentSettings:
    changes: dict[str, Any] = {}
    for key, value in options.env_config.items():
        top, *below = key if isinstance(key, tuple) else (key,)
        changes[top] = _with(changes.get(top, settings.env_config.get(top)), below, value)
    settings = EvaluationEnv.parse({"env_config": changes}).laid_over(settings)
    reductions = settings.info_reductions | reductions_in(options.info_metrics)
    keys = [key_of(*pair) for pair in reductions.items()]
    return settings.model_copy(update={"info_metrics": keys})


def _with(values: Any, path: Sequence[str], value: Any) -> Any:
    """Return a copy of nested dicts in which `path` leads to `value`."""
    if not path:
        return value
    if not isinstance(values, Mapping | None):
        raise InputError(f"Cannot set `{path[0]}` in `env_config`: {values!r} has no keys.")
    return {**(values or {}), path[0]: _with((values or {}).get(path[0]), path[1:], value)}
