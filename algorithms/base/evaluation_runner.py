"""The env runner of evaluation. It has envs only while it plays."""

import contextlib
from collections.abc import Iterator
from typing import Any

from rollcast import seeding
from rollcast.algorithms.base import callbacks
from rollcast.algorithms.base.env_runner import RollcastEnvRunner
from rollcast.algorithms.base.rl_module import ActorCriticModule
from rollcast.envs.outcomes import EpisodeResult
from rollcast.envs.recipe import EnvRecipe
from rollcast.evaluation.episodes import observed_by
from rollcast.nn.weights import Weights
from rollcast.policy.policy import ActorCriticPolicy
from rollcast.preprocessing.running_mean_std import RunningMeanStd
from rollcast.preprocessing.spec import PolicySpec
from rollcast.settings.sampling import SamplingSettings
from rollcast.training.actor_critic_model import play_evaluation


class EvaluationRunner(RollcastEnvRunner):
    without_envs = (
        "Each `evaluate()` builds envs of its own, as `evaluation_config` says. The hook "
        "`on_environment_created` gets them."
    )

    def start(
        self, worker_index: int, spec: PolicySpec, recipe: EnvRecipe, settings: SamplingSettings
    ) -> None:
        """Prepare a remote runner. The local one has the algorithm's module instead."""
        self.worker_index, self._settings = worker_index, settings
        self.module = ActorCriticModule.acting(spec, settings.run_seed)
        rng = seeding.generator(settings.run_seed, seeding.Stream.EXPLORATION)
        self._policy = ActorCriticPolicy(self.module.actor, rng)
        self._recipe = recipe.among_runners(settings.num_env_runners)
        self._recipe.worker_index = settings.num_env_runners + worker_index  # no other env has it

    def evaluate(
        self, weights: Weights, stats: RunningMeanStd, seed: int
    ) -> tuple[list[EpisodeResult], dict[str, Any]]:
        """Play this runner's share of the episodes. Also returns what the hooks logged."""
        self.load_policy(weights, stats)
        share = slice(self.worker_index - 1, None, self._settings.evaluation_num_env_runners)
        with self.calling_hooks():
            played = play_evaluation(self._policy, self._recipe, self._settings, seed, share)
        return list(played.outcomes), self.get_metrics()

    @contextlib.contextmanager
    def calling_hooks(self) -> Iterator[None]:
        """Call the hooks for what is played in this block, which counts as one sample."""
        if not callbacks.in_use(self, callbacks.RUNNER_EVENTS):
            yield
            return
        self._hooks.begin_sample()
        try:
            with observed_by(self._hooks):
                yield
        finally:
            self._hooks.env = None
        self._hooks.end_sample()
