"""Find what would stop a trial, before a cluster starts or a file is written."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from rollcast.algorithms.dt import spec as transformer
from rollcast.algorithms.dt.model import prepare
from rollcast.algorithms.dt.settings import DTSettings
from rollcast.algorithms.dynamics import builders
from rollcast.algorithms.dynamics.model import check_same_source
from rollcast.algorithms.dynamics.model import prepare as prepare_dynamics
from rollcast.algorithms.dynamics.settings import ForwardDynamicsSettings
from rollcast.algorithms.dynamics.spec import DynamicsSpec
from rollcast.algorithms.on_policy.settings import OnPolicySettings
from rollcast.data.dataset import check_same_data
from rollcast.envs.factory import probe
from rollcast.envs.recipe import EnvRecipe
from rollcast.envs.steps import EnvReader, checked_reset
from rollcast.envs.wrappers import begin_task
from rollcast.errors import InputError
from rollcast.evaluation import video
from rollcast.evaluation.episodes import check_fits
from rollcast.experiment.trial_spec import TrialSpec
from rollcast.nn.actor_critic import ActorCritic
from rollcast.policy.actor import Actor
from rollcast.policy.policy import read_policy
from rollcast.preprocessing.spec import PolicySpec
from rollcast.settings.algorithm import AlgorithmSettings
from rollcast.settings.compiler import require_compiler
from rollcast.settings.section_keys import keys_by_section
from rollcast.storage.formats import CHECKPOINT

_MOST_ENVS_BUILT = 32


def check_all(plans: Sequence[TrialSpec]) -> None:
    """Check each env and network that the plans hold, once."""
    distinct: dict[str, TrialSpec] = {}
    for plan in plans:
        training = set(keys_by_section(type(plan.settings))["training"])
        training -= {"before_learn_on_batch", "curiosity", "window_length"}
        others = {
            key: value for key, value in plan.settings.as_dict().items() if key not in training
        }
        distinct.setdefault(repr(others), plan)
    crashes = []
    checked = list(distinct.values())[:_MOST_ENVS_BUILT]
    for plan in checked:
        try:
            check(plan.settings, plan.initial_weights)
        except InputError:
            raise
        except Exception as crash:  # that of some settings only is a failed trial, not the sweep's
            crashes.append(crash)
    if len(crashes) == len(checked):
        raise crashes[0]


def check_videos(settings: AlgorithmSettings) -> None:
    if not settings.evaluates:
        raise InputError("`wandb.log_videos` needs an `env` and `config.evaluation_interval`.")
    video.check(EnvRecipe(settings.evaluation_env()))


def check(settings: AlgorithmSettings, weights_from: Path | None, resumes: bool = False) -> None:
    """With `resumes`, `weights_from` is the checkpoint that training is to go on from."""
    if settings.compile is True and not settings.num_gpus_per_learner:
        require_compiler()
    if isinstance(settings, OnPolicySettings):
        _check_on_policy(settings, weights_from, resumes)
    if isinstance(settings, ForwardDynamicsSettings):
        _check_dynamics(settings, weights_from, resumes)
    if isinstance(settings, DTSettings):
        recipe = EnvRecipe(settings.evaluation_env()) if settings.env else None
        prepared = prepare(settings, recipe)
        if weights_from and resumes:
            saved = CHECKPOINT.read(weights_from)["state"]["data_sha256"]
            check_same_data(saved, prepared.sha256, settings)
        if weights_from:
            transformer.check_fits(
                prepared.specs, read_policy(weights_from), any_horizon=not resumes
            )


def _check_dynamics(
    settings: ForwardDynamicsSettings, weights_from: Path | None, resumes: bool
) -> None:
    recipe = EnvRecipe(settings.training_env()) if settings.env else None
    source = prepare_dynamics(settings, recipe)
    if weights_from and resumes:
        saved = CHECKPOINT.read(weights_from)["state"]["data_sha256"]
        check_same_source(saved, source.sha256, settings)
    if weights_from:
        source.network.spec.check_fits(DynamicsSpec.saved_in(read_policy(weights_from)))


def _check_on_policy(settings: OnPolicySettings, weights_from: Path | None, resumes: bool) -> None:
    recipe = EnvRecipe(settings.training_env())
    spec = probe(recipe, settings)
    Actor(spec, ActorCritic(spec)).network.use_bf16(settings.bf16)
    if settings.curiosity:
        model = builders.build_for_env(settings.curiosity, spec, settings.run_seed, recipe).spec
        learned = (
            CHECKPOINT.read(weights_from)["state"]["learner"] if weights_from and resumes else {}
        )
        if "curiosity" in learned:
            model.check_fits(DynamicsSpec.from_dict(learned["curiosity"]["spec"]))
    recipes = [recipe]
    if settings.evaluation_env() != recipe.settings:
        recipes.append(EnvRecipe(settings.evaluation_env()))
    for recipe in recipes:
        with contextlib.closing(recipe.make()) as env:
            check_fits(spec, env)
            for task in range(max(len(recipe.settings.tasks), 1)):
                begin_task(env, task)
                EnvReader(env, spec, recipe.name)(*checked_reset(env, None, recipe.name), step=0)
    if weights_from:
        spec.check_fits(PolicySpec.saved_in(read_policy(weights_from)))
