"""The driver's side of the Decision Transformer: from a dataset to networks, and evaluation."""

import functools
import statistics
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch
from gymnasium.spaces import Discrete

from rollcast import seeding
from rollcast.algorithms.dt.actor import DTActor
from rollcast.algorithms.dt.episode_loader import BatchHook
from rollcast.algorithms.dt.network import (
    KIND,
    DecisionTransformer,
    DropoutRates,
    DTSpec,
    specs_in,
)
from rollcast.algorithms.dt.policy import DTPolicy
from rollcast.algorithms.dt.settings import DTSettings
from rollcast.algorithms.dt.trainer import SEGMENTS, DTTrainer
from rollcast.algorithms.off_policy.evaluation.in_training import RunEstimator
from rollcast.data.dataset import Dataset, check_same_data
from rollcast.data.training_set import TrainingSet, require_episodes, training_sets
from rollcast.engine.description import MakeRecipe
from rollcast.engine.offline import OfflineSetup, default_held_out_fraction
from rollcast.engine.reordering import NO_ENV, Order, orders, rearrange
from rollcast.engine.state import DriverState
from rollcast.engine.trainer import TrainerSpec
from rollcast.errors import InputError, notices
from rollcast.evaluation.evaluator import MAX_ENVS
from rollcast.metrics import HELD_OUT_LOSS
from rollcast.nn.weights import Weights
from rollcast.preprocessing.masks import can_be_masked
from rollcast.preprocessing.named_columns import COLUMNS
from rollcast.preprocessing.spaces import Space, build
from rollcast.preprocessing.spec import check_same
from rollcast.settings.sections import MaskSource


class DTState(DriverState):
    """Holds one transformer for each policy id in the dataset."""

    networks: dict[str, DecisionTransformer]
    policy: DTPolicy

    def __init__(self, settings: DTSettings, make_recipe: MakeRecipe) -> None:
        settings = with_defaults_from_data(settings)
        super().__init__(settings)
        self.counters[SEGMENTS] = 0
        if settings.before_learn_on_batch:
            BatchHook(settings)  # refuses a hook that cannot be called
        self._setup = setup = OfflineSetup(settings, make_recipe)
        self._estimator = RunEstimator(settings, setup)
        dataset, spaces = setup.dataset, setup.spaces
        _check_against_data(settings, dataset)
        self._sha256 = dataset.sha256
        if setup.agents and any(len(settings.targets_of(name)) > 1 for name in spaces):
            raise InputError("Agents play together, so each policy takes one `target_return`.")
        self._specs = {
            name: DTSpec.of(settings, name, *pair, self._mask_source(name, pair[1]))
            for name, pair in spaces.items()
        }

        self.networks = {name: build().eval() for name, build in self._network_builders().items()}
        for name, data in training_sets(dataset, settings, spaces).items():
            _set_scales(self.networks[name], data)
        self._actors = {name: DTActor(network) for name, network in self.networks.items()}
        exploration = seeding.generator(settings.run_seed, seeding.Stream.EXPLORATION)
        self.policy = DTPolicy(self._actors, exploration, setup.policy_ids).with_columns(
            setup.columns
        )

    def _mask_source(self, policy_id: str, actions: Space) -> MaskSource:
        asked: Literal["auto", MaskSource] = self.settings.action_mask_source
        # Programs that call a Discrete policy with no mask must keep working.
        is_optional = isinstance(actions, Discrete) or not can_be_masked(actions)
        if asked == "none" or (asked == "auto" and is_optional):
            return "none"
        return self._setup.mask_source(policy_id)

    def _network_builders(self) -> dict[str, Callable[[], DecisionTransformer]]:
        settings = self.settings
        rates = DropoutRates(settings.embed_pdrop, settings.resid_pdrop, settings.attn_pdrop)
        rng = seeding.generator(settings.run_seed, seeding.Stream.WEIGHTS)
        return {
            name: functools.partial(DecisionTransformer, spec, seeding.draw_seed(rng), rates)
            for name, spec in self._specs.items()
        }

    def trainer_specs(self) -> dict[str, TrainerSpec]:
        networks = self._network_builders()
        trainer = functools.partial(DTTrainer.with_data, sha256=self._sha256)
        return {
            name: TrainerSpec(spec.observation_space, spec.action_space, networks[name], trainer)
            for name, spec in self._specs.items()
        }

    def set_weights(self, weights: dict[str, Weights]) -> None:
        super().set_weights(weights)
        for name in weights:
            self._actors[name].refresh()

    def after_update(self, learner_metrics: dict[str, Any]) -> dict[str, Any]:
        settings = self.settings
        self.counters[SEGMENTS] += settings.iteration_length * settings.segments_per_update
        losses = [each[HELD_OUT_LOSS] for each in learner_metrics.values() if HELD_OUT_LOSS in each]
        return {HELD_OUT_LOSS: statistics.fmean(losses)} if losses else {}

    def evaluate(self, seed: int) -> dict[str, Any]:
        if self.settings.estimates_return:
            return self._estimator.evaluate(self.policy, self.settings.targets_of)
        return self._setup.evaluate(self.policy, seed, MAX_ENVS, self.settings.targets_of)

    def record_video(self, seed: int, file: Path) -> None:
        self._setup.record_video(self.policy, seed, file)

    def document(self, trainer_states: dict[str, Any]) -> dict[str, Any]:
        specs = {name: spec.as_dict() for name, spec in self._specs.items()}
        pairs = list(map(list, self._setup.policy_ids.items()))
        agents = {"agents": pairs} if pairs else {}
        spec = {"kind": KIND, "policies": specs, **agents}
        return {"spec": spec, "weights": self.weights(), COLUMNS: self._setup.columns}

    def load(self, document: dict[str, Any], resumes: bool) -> None:
        saved = specs_in(document)
        check_same({"policy ids": sorted(self._specs)}, {"policy ids": sorted(saved)})
        by_policy = dict(document["weights"])
        for name, spec in self._specs.items():
            old = (saved[name].observation_space, saved[name].action_space)
            columns, spaces = self._setup.columns[name], self._setup.spaces[name]
            moves = () if resumes else orders(document, old, spaces, columns, name, self.settings)
            if any(moves):
                observations, actions = (build(order.saved_space()) for order in moves)
                saved[name] = replace(
                    saved[name], observation_space=observations, action_space=actions
                )
            # The target and the masks may always differ, and so may a new run's horizon.
            horizon = saved[name].horizon if resumes else spec.horizon
            own = {key: getattr(spec, key) for key in ("target_return", "action_mask_source")}
            spec.check_fits(replace(saved[name], horizon=horizon, **own))
            if any(moves):
                by_policy[name] = _in_order(by_policy[name], *moves)
        for name, weights in by_policy.items():
            # Timesteps past the saved horizon used its last embedding, so they start from that.
            steps = range(self._specs[name].horizon)
            times = weights["embed_time.weight"].take(steps, axis=0, mode="clip")
            self.set_weights({name: weights | {"embed_time.weight": times}})

    def state(self) -> dict[str, Any]:
        return {"data_sha256": self._sha256}

    def check_can_resume(self, state: dict[str, Any]) -> None:
        check_same_data(state["data_sha256"], self._sha256, self.settings)


def transformers_for(document: dict[str, Any], columns: dict[str, Any]) -> dict[str, Any]:
    """Return all saved networks as if they had learned from these columns, by policy id."""
    weights = {}
    for name, spec in specs_in(document).items():
        spaces = (spec.observation_space, spec.action_space)
        moves = orders(document, spaces, spaces, columns[name], name, NO_ENV)
        weights[name] = _in_order(document["weights"][name], *moves)
    return document | {"weights": weights}


def _in_order(weights: Weights, obs: Order, action: Order) -> Weights:
    weights, features = dict(weights), obs.of_features()
    for key in ("observation_mean", "observation_deviation", "heads.obs.weight", "heads.obs.bias"):
        rearrange(weights, key, 0, features)
    rearrange(weights, "embed_obs.weight", 1, features)
    if action:
        is_table = isinstance(action.space, Discrete)  # which has a row for each action
        rearrange(weights, "embed_action.weight", 0 if is_table else 1, action.of_actions())
        for key in ("heads.actions.weight", "heads.actions.bias"):
            rearrange(weights, key, 0, action.of_actions())
    return weights


def _set_scales(network: DecisionTransformer, data: TrainingSet) -> None:
    mean, deviation = data.observations.mean_and_deviation()
    network.observation_mean.copy_(torch.from_numpy(mean))
    network.observation_deviation.copy_(torch.from_numpy(deviation))
    network.return_scale.fill_(data.return_scale)


def with_defaults_from_data(settings: DTSettings) -> DTSettings:
    """Fill in what the settings leave to the data, and say what was chosen."""
    needs_target = settings.return_conditioning and settings.target_return is None
    if settings.horizon and not needs_target and settings.held_out_fraction is not None:
        return settings
    dataset = Dataset.open(settings.input_config, quietly=True)
    summaries = {policy_id: episodes.summary for policy_id, episodes in dataset.policies.items()}
    _check_has_episodes(dataset)
    changes: dict[str, object] = {}
    if settings.horizon is None:
        longest = max(int(summary.lengths.max()) for summary in summaries.values())
        changes["horizon"] = settings.replay_buffer_config.max_ep_len or max(longest, 2)
        notices.warning(
            "`horizon` is %d. The longest episode has %d steps.", changes["horizon"], longest
        )
    if needs_target:
        best = {name: float(f"{s.returns.max():.7g}") for name, s in summaries.items()}
        changes["target_return"] = best if len(best) > 1 else next(iter(best.values()))
        notices.warning("`target_return` is %s, the best in the data.", changes["target_return"])
    if settings.held_out_fraction is None:
        changes["held_out_fraction"] = default_held_out_fraction(settings, dataset)
    return settings.replace(**changes)


def _check_has_episodes(dataset: Dataset) -> None:
    for episodes in dataset.policies.values():
        require_episodes(episodes.summary, "The Decision Transformer", "Train IQL or BC on it")


def _check_against_data(settings: DTSettings, dataset: Dataset) -> None:
    _check_has_episodes(dataset)
    longest = max(int(episodes.summary.lengths.max()) for episodes in dataset.policies.values())
    if settings.horizon and settings.horizon < longest:
        raise InputError(
            f"`horizon` ({settings.horizon}) is under the longest episode in the data, which has "
            f"{longest} steps."
        )
    targets = settings.target_return
    if isinstance(targets, dict) and targets.keys() != dataset.policies.keys():
        raise InputError(
            f"`target_return` names the policies {', '.join(targets)}, but the data has "
            f"{', '.join(dataset.policies)}."
        )
