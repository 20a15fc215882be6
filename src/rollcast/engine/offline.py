"""The dataset of an algorithm that learns offline, matched with the env that it is evaluated in."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

from gymnasium.spaces import Dict

from rollcast.data.dataset import Dataset
from rollcast.data.training_set import choose_spaces, column_names
from rollcast.engine.evaluation import evaluation_metrics
from rollcast.envs.apis import MultiAgentEnvError
from rollcast.envs.factory import probe
from rollcast.envs.multi_agent import mapping
from rollcast.envs.multi_agent.agents import Agents, probe_agents
from rollcast.envs.recipe import EnvRecipe
from rollcast.envs.simulators.orders import Batch
from rollcast.errors import InputError, notices
from rollcast.evaluation.episodes import Played
from rollcast.evaluation.evaluator import MultiAgentEvaluator, SingleAgentEvaluator
from rollcast.evaluation.games import Lineup
from rollcast.evaluation.players import PolicyPlayer
from rollcast.policy.policy import Policy
from rollcast.preprocessing.groups import refuse_for_several_agents, with_groups
from rollcast.preprocessing.masks import MASK_KEY, can_be_masked
from rollcast.preprocessing.spec import PolicySpec
from rollcast.settings.sampling import SamplingSettings
from rollcast.settings.sections import EnvironmentSettings, MaskSource

_HELD_OUT_WITHOUT_ENV = 0.1
_Found = TypeVar("_Found")
TargetsOf = Callable[[str], Sequence[float]]  # a policy id's target returns, if it takes any


class OfflineSetup:
    """Has the `spaces` of each policy id in the `dataset`, and the `policy_ids` of any `agents`."""

    def __init__(
        self,
        settings: Any,
        make_recipe: Callable[[EnvironmentSettings], EnvRecipe],
    ) -> None:
        self._settings = settings
        self.recipe = make_recipe(settings.evaluation_env()) if settings.env else None
        env_spaces: Any = None
        self.agents: Agents = {}
        if self.recipe:
            self.recipe.batch = Batch.for_evaluation(settings)
            try:
                with contextlib.closing(self.recipe.make()) as env:
                    env_spaces = (env.observation_space, env.action_space)
            except MultiAgentEnvError:
                self.agents = probe_agents(self.recipe)
        if settings.policy_mapping and not self.agents:
            raise InputError("`policy_mapping` needs an `env` with several agents.")
        self.dataset = Dataset.open(settings.input_config)
        self.policy_ids = {}
        if self.agents:
            known = self.dataset.policies
            self.policy_ids = mapping.among(known, self.agents, settings.policy_mapping, "the data")
            env_spaces = {
                name: (own.observation_space, own.action_space)
                for name, own in mapping.first_agents(self.policy_ids, self.agents).items()
            }
        self.spaces = choose_spaces(self.dataset, settings, env_spaces)
        self.columns = {
            name: column_names(episodes.summary, self.spaces[name])
            for name, episodes in self.dataset.policies.items()
        }

    def mask_source(self, policy_id: str) -> MaskSource:
        """Return where this policy's masks come from when it acts."""
        asked: Literal["auto", MaskSource] = self._settings.action_mask_source
        observations, actions = self.spaces[policy_id]
        if asked == "none" or (asked == "auto" and not can_be_masked(actions)):
            return "none"
        if agents := [agent for agent, own in self.policy_ids.items() if own == policy_id]:
            return self.agents[agents[0]].mask_source(asked, agents[0])
        if self.recipe and not self.agents:
            env = self.recipe.settings
            sampling = SamplingSettings.model_construct(**dict(env), action_mask_source=asked)
            return probe(self.recipe, sampling).action_mask_source
        is_observed = isinstance(observations, Dict) and MASK_KEY in observations.spaces
        if not can_be_masked(actions):
            raise InputError(f"`action_mask_source` has no effect on the action space {actions}.")
        if asked == "observation" and not is_observed:
            raise InputError(f"`action_mask_source`: the observations have no `{MASK_KEY}`.")
        if asked == "auto":
            return "observation" if is_observed else "none"
        return asked

    def policy_spec(self, policy_id: str) -> PolicySpec:
        """Return the spec of an actor-critic for this policy's data."""
        settings, recipe = self._settings, self.recipe
        spec = PolicySpec.of(settings, *self.spaces[policy_id], self.mask_source(policy_id))
        if self.agents:
            refuse_for_several_agents(settings.observation_groups)
        simulator = recipe.name if recipe and recipe.is_simulator() else ""
        return with_groups(spec, settings.observation_groups, simulator)

    def recipe_to(self, purpose: str) -> EnvRecipe:
        if self.recipe is None:
            raise InputError(f"There is no `env` to {purpose}.")
        return self.recipe

    def evaluate(
        self,
        policy: Policy,
        seed: int,
        num_envs: int,
        targets_of: TargetsOf = lambda _: (),
    ) -> dict[str, Any]:
        """Agents play together. Otherwise each policy plays alone, at each of its target returns,
        and the score pools the episodes at their first."""
        recipe, count = self.recipe_to("evaluate in"), self._settings.evaluation_duration
        if self.agents:
            return evaluation_metrics(self._together(policy, recipe).play(count, seed), recipe)

        def play(name: str, target: float | None) -> tuple[list[Played], dict[str, Any]]:
            own = SingleAgentEvaluator.of(policy.only(name), recipe, num_envs, target_return=target)
            return (played := own.play(count, seed)), own.results(played).metrics()

        scored, sections = at_each_target(policy.policy_ids, targets_of, play)
        return evaluation_metrics([*itertools.chain(*scored.values())], recipe) | sections

    def record_video(self, policy: Policy, seed: int, file: Path) -> None:
        recipe, first = self.recipe_to("record"), policy.only(policy.policy_ids[0])
        own = (
            self._together(policy, recipe)
            if self.agents
            else SingleAgentEvaluator.of(first, recipe)
        )
        own.record_video(seed, file)

    def _together(self, policy: Policy, recipe: EnvRecipe) -> MultiAgentEvaluator:
        own = self.policy_ids.items()
        lineup = Lineup({agent: PolicyPlayer(name, policy.only(name)) for agent, name in own})
        return MultiAgentEvaluator(recipe, self.agents, lambda *_: lineup)


def at_each_target(
    policy_ids: Sequence[str],
    targets_of: TargetsOf,
    measure: Callable[[str, float | None], tuple[_Found, dict[str, Any]]],
) -> tuple[dict[str, _Found], dict[str, Any]]:
    """Have `measure` give a finding and its metrics for each policy id at each target return.

    Returns each policy's finding at its first target, which is what scores it, and an evaluation's
    sections `policies` and `targets`, where there are several.
    """
    firsts, sections = {}, dict[str, Any]()
    for name in policy_ids:
        targets, section = targets_of(name), sections
        found = [measure(name, target) for target in targets] or [measure(name, None)]
        firsts[name], metrics = found[0]
        if len(policy_ids) > 1:
            section = sections.setdefault("policies", {})[name] = dict(metrics)
        if len(targets) > 1:
            pairs = zip(targets, found, strict=True)
            section["targets"] = {f"{target:.10g}": own for target, (_, own) in pairs}
    return firsts, sections


def default_held_out_fraction(settings: Any, dataset: Dataset) -> float:
    """Hold episodes out if there is no env to score a policy in, and say so."""
    fewest = min(len(episodes) for episodes in dataset.policies.values())
    if settings.env is not None or fewest <= max(settings.num_learners, 1):
        return 0.0
    notices.warning("With no env, a tenth of the episodes is held out for `held_out_loss`.")
    return _HELD_OUT_WITHOUT_ENV
