"""From DT's settings and its dataset to what training needs. Whatever cannot work is refused."""

import contextlib
import dataclasses

import torch

from rollcast.algorithms.dt.batch_hook import BatchHook
from rollcast.algorithms.dt.network import DecisionTransformer
from rollcast.algorithms.dt.settings import DTSettings
from rollcast.algorithms.dt.spec import DTSpec
from rollcast.data.dataset import Dataset
from rollcast.data.training_set import TrainingSet, choose_spaces, training_sets
from rollcast.envs.recipe import EnvRecipe
from rollcast.errors import InputError, notices

_HELD_OUT_WITHOUT_ENV = 0.1


@dataclasses.dataclass(frozen=True)
class Prepared:
    """Each by policy id."""

    data: dict[str, TrainingSet]
    specs: dict[str, DTSpec]
    sha256: dict[str, str]

    def set_scales(self, policy_id: str, network: DecisionTransformer) -> None:
        mean, deviation = self.data[policy_id].observations.mean_and_deviation()
        network.observation_mean.copy_(torch.from_numpy(mean))
        network.observation_deviation.copy_(torch.from_numpy(deviation))
        network.return_scale.fill_(self.data[policy_id].return_scale)


def prepare(settings: DTSettings, recipe: EnvRecipe | None) -> Prepared:
    of_env = None
    if recipe:
        with contextlib.closing(recipe.make()) as env:
            of_env = (env.observation_space, env.action_space)
    if settings.before_learn_on_batch:
        BatchHook(settings)
    dataset = Dataset.open(settings.input_config)
    _check_against_data(settings, dataset)
    spaces = choose_spaces(dataset, settings, of_env)
    specs = {name: DTSpec.of(settings, name, *pair) for name, pair in spaces.items()}
    return Prepared(training_sets(dataset, settings, spaces), specs, dataset.sha256)


def with_defaults_from_data(settings: DTSettings) -> DTSettings:
    """Fill in what the settings leave to the data, and say what was chosen."""
    needs_target = settings.return_conditioning and settings.target_return is None
    if settings.horizon and not needs_target and settings.held_out_fraction is not None:
        return settings
    policies = Dataset.open(settings.input_config, quietly=True).policies
    summaries = {policy_id: episodes.summary for policy_id, episodes in policies.items()}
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
        fewest = min(len(episodes) for episodes in policies.values())
        holds_out = settings.env is None and fewest > max(settings.num_learners, 1)
        changes["held_out_fraction"] = _HELD_OUT_WITHOUT_ENV if holds_out else 0.0
        if holds_out:
            notices.warning("With no env, a tenth of the episodes is held out for `held_out_loss`.")
    return settings.replace(**changes)


def _check_against_data(settings: DTSettings, dataset: Dataset) -> None:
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
