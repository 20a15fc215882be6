"""Score or record saved policies, `Policy` objects and functions, in an env that they share."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rollcast.envs.factory import probe
from rollcast.envs.multi_agent.agents import Agents, AgentSpec, is_multi_agent, probe_agents
from rollcast.envs.outcomes import EpisodeResults
from rollcast.envs.recipe import EnvRecipe
from rollcast.envs.simulators.orders import MOST_ENVS_TO_EVALUATE, Batch
from rollcast.errors import InputError, notices
from rollcast.evaluation import recording
from rollcast.evaluation.episodes import Played, check_fits, own_generators
from rollcast.evaluation.evaluator import Evaluator, MultiAgentEvaluator, SingleAgentEvaluator
from rollcast.evaluation.lineups import lineups_of
from rollcast.evaluation.matches import Outcome, rates
from rollcast.evaluation.options import PlayOptions
from rollcast.evaluation.players import FunctionPlayer
from rollcast.evaluation.saved_policy import SavedPolicy
from rollcast.metrics import AGENT_RETURNS
from rollcast.policy.documents import locate_policy, read_policy, with_code
from rollcast.policy.policy import Policy
from rollcast.preprocessing.named_columns import require_listed
from rollcast.preprocessing.observation_reader import ObservationReader
from rollcast.settings.info_metrics import key_of, reductions_in
from rollcast.settings.multi_agent import RANDOM
from rollcast.settings.sampling import SamplingSettings
from rollcast.settings.sections import EnvironmentSettings, EvaluationEnv, EvaluationSettings
from rollcast.storage import trees
from rollcast.storage.locations import is_url, locate

_Documents = list[dict[str, Any]]


@dataclasses.dataclass(frozen=True)
class Entrant:
    """One of the policies or functions that a command was given, ready to play."""

    name: str
    given: SavedPolicy | Policy | FunctionPlayer
    evaluator: Evaluator
    episodes: int
    options: PlayOptions
    target_return: float | None
    opponent: str | None = None

    @classmethod
    def among(
        cls,
        agents: Agents,
        given: Any,
        opponent: Any,
        recipe: EnvRecipe,
        episodes: int,
        options: PlayOptions,
    ) -> "Entrant":
        lineups = lineups_of(given, opponent, recipe, agents, options)
        evaluator = MultiAgentEvaluator(recipe, agents, lambda n, _: lineups[n % len(lineups)])
        other = None if opponent is None else _name(opponent)
        return cls(_name(given), given, evaluator, episodes, options, options.target_return, other)

    def play(self, render: bool = False) -> list[Played]:
        return self.evaluator.play(self.episodes, self.options.seed, render=render)

    def collect(self, out: Path, random_actions: float) -> dict[str, Any]:
        acting, seed = self._acting(random_actions), self.options.seed
        is_function = isinstance(self.given, FunctionPlayer)
        if self.options.explore and is_function:
            raise InputError(f"--explore has no effect on `{self.name}`. Use --random-actions.")
        spec = isinstance(self.evaluator, SingleAgentEvaluator) and self.evaluator.spec
        if spec and ObservationReader(spec).graphs:
            raise InputError("A dataset cannot hold the Graph observations of this policy's env.")
        who = f"The function {self.name}" if is_function else "A Rollcast policy"
        origin = f"{who} in {self.evaluator.recipe.name}: {acting}, from seed {seed}."
        played = recording.collect(self.evaluator, out, self.episodes, seed, random_actions, origin)
        return self.describe(played) | {"acting": acting}

    def describe(self, played: Sequence[Played]) -> dict[str, Any]:
        recipe, results = self.evaluator.recipe, self.evaluator.results(played)
        tasks = {name: results.of_task(name) for name in recipe.settings.task_names}
        described = {
            "policy": self.name,
            "env": recipe.name,
            "seed": self.options.seed,
            "target_return": self.target_return,
            **_summary(results),
            "return_std": float(np.std(results.returns)),
            "returns": results.returns,
            "lengths": results.lengths,
            "tasks": {name: _summary(own) for name, own in tasks.items() if own.returns},
        }
        if isinstance(self.evaluator, MultiAgentEvaluator):
            described["agent_returns"] = results.by_agent().get(AGENT_RETURNS, {})
        if self.opponent is not None:
            outcomes = [each.outcome for each in played]
            counts = zip(("wins", "draws", "losses"), map(outcomes.count, Outcome), strict=True)
            described |= {"acting": self._acting(0), "opponent": self.opponent, **dict(counts)}
            described |= rates(outcomes)
        return described

    def _acting(self, random_actions: float) -> str:
        if not 0 <= random_actions <= 1:
            raise InputError(f"--random-actions should be from 0 to 1, not {random_actions}.")
        acting = "sampling" if self.options.explore else "greedy"
        return acting + (f", {random_actions:.0%} random actions" if random_actions else "")


def _summary(results: EpisodeResults) -> dict[str, Any]:
    means = results.means()
    mean, info = means["episode_return_mean"], means.get("info", {})
    return {"episodes": len(results.returns), "return_mean": mean, "info": info}


def entrants(
    given: Sequence[Any], options: PlayOptions, edit: Callable[[_Documents], _Documents] = list
) -> list[Entrant]:
    """Open each policy or function. All get the env of the first saved policy among them.

    `edit` may change the saved policies as they were read.
    """
    everyone = [*given, options.opponent]
    folders = {n: locate_policy(each) for n, each in enumerate(everyone) if is_path(each)}
    documents = [with_code(read_policy(f), None, options.allow_code) for f in folders.values()]
    for (n, folder), document in zip(folders.items(), edit(documents), strict=True):
        everyone[n] = SavedPolicy.of(folder, document, options.seed)
    *opened, opponent = everyone
    settings, episodes = _shared_env([everyone[n] for n in folders], options)
    for each in everyone:
        _require_the_envs_numbers(each, options.policy_id if each is not opponent else None)
    recipe, episodes = EnvRecipe(settings), options.episodes or episodes
    recipe.batch = Batch(min(episodes, MOST_ENVS_TO_EVALUATE), options.seed)
    if options.agents and opponent is None:
        raise InputError("--agents says which side to take, and there is no --opponent.")
    path = settings.python_path
    opened = [_or_function(each, path) for each in opened]
    with own_generators(options.seed):
        agents = probe_agents(recipe) if is_multi_agent(recipe) else None
    if agents:
        opponent = None if opponent is None else _or_function(opponent, path)
        found = [Entrant.among(agents, e, opponent, recipe, episodes, options) for e in opened]
    elif opponent is not None:
        raise InputError(
            f"--opponent needs an env with several agents, and `{recipe.name}` has one."
        )
    else:
        found = _single_agent_entrants(opened, recipe, episodes, options)
    names = told_apart([each.name for each in found])
    return [dataclasses.replace(each, name=name) for each, name in zip(found, names, strict=True)]


def _require_the_envs_numbers(given: Any, policy_id: str | None) -> None:
    policy = given.policy if isinstance(given, SavedPolicy) else given
    if not isinstance(policy, Policy):
        return
    advice = "List their texts in the env's order, with an override"
    advice += " and the policy's path" if policy is given else ""
    for name in [policy_id] if policy_id in policy.policy_ids else policy.policy_ids:
        require_listed(policy.only(name).columns.fields, advice)


def told_apart(names: list[str]) -> list[str]:
    """Add its place in the list to each name that is there twice."""
    return [f"{own} ({n})" if names.count(own) > 1 else own for n, own in enumerate(names, start=1)]


def _single_agent_entrants(
    opened: list[Any], recipe: EnvRecipe, episodes: int, options: PlayOptions
) -> list[Entrant]:
    players = [each.policy if isinstance(each, SavedPolicy) else each for each in opened]
    chosen = where_it_fits(players, options, "policy_id", Policy.only)
    players = [
        own or (each.only(None) if isinstance(each, Policy) else each)
        for own, each in zip(chosen, players, strict=True)
    ]
    aimed = where_it_fits(players, options, "target_return", lambda p, t: p.start_episode(t))
    found = []
    for given, player, is_aimed in zip(opened, players, aimed, strict=True):
        with own_generators(options.seed):
            if isinstance(player, Policy):
                target = options.target_return if is_aimed else player.actor.target_return
                evaluator = SingleAgentEvaluator.of(
                    player,
                    recipe,
                    player.evaluation_envs,
                    explore=options.explore,
                    target_return=target,
                )
                if len(opened) > 1:  # before the others have played
                    with contextlib.closing(recipe.make()) as env:
                        check_fits(player, env, f"The env in which to play {_name(given)}")
            else:
                target, spec = None, probe(recipe, SamplingSettings.parse({}))
                agent = AgentSpec(
                    spec.observation_space, spec.action_space, (spec.action_mask_source,)
                )
                player.start(None, agent, 0)  # refuses what cannot be called
                evaluator = SingleAgentEvaluator(recipe, player, spec)
        found.append(Entrant(_name(given), given, evaluator, episodes, options, target))
    return found


def is_path(given: object) -> bool:
    """Tell a saved policy's path from a function's reference, and from objects."""
    if not isinstance(given, str) or is_url(given):
        return isinstance(given, str | os.PathLike)
    folder = locate(given).path
    if given == RANDOM and not folder.exists():
        return False
    if given.endswith(".py") and not folder.is_dir():
        raise InputError(f"Name the function in the file too, like `{given}:my_rule`.")
    return folder.exists() or not re.fullmatch(r"(.+\.py|[\w.]+):[^\W\d][\w.]*", given)


def _or_function(given: Any, python_path: Sequence[str]) -> Any:
    is_policy = isinstance(given, SavedPolicy | Policy)
    return given if is_policy else FunctionPlayer.of(given, python_path, "")


def _name(given: SavedPolicy | Policy | FunctionPlayer) -> str:
    if isinstance(given, SavedPolicy):
        return str(given.folder)
    return given.name if isinstance(given, FunctionPlayer) else type(given).__name__


def where_it_fits(
    players: Sequence[Any], options: PlayOptions, key: str, use: Callable[[Policy, Any], Any]
) -> list[Any]:
    """Return what `use` gives for each policy that takes this option. At least one must."""
    results, errors = [None] * len(players), []
    if (value := getattr(options, key)) is None:
        return results
    for index, player in enumerate(players):
        try:
            results[index] = use(player, value) if isinstance(player, Policy) else None
        except InputError as error:
            errors.append(error)
    if not any(results):
        raise errors[0] if errors else InputError(f"A function takes no `{key}`.")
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
