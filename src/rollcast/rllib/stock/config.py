"""Build the `AlgorithmConfig` of one of RLlib's own algorithms from Rollcast's settings."""

import contextlib
import dataclasses
import inspect
import warnings
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import ray
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.rllib.env.wrappers.pettingzoo_env import ParallelPettingZooEnv, PettingZooEnv
from ray.rllib.utils import force_list, replay_buffers
from ray.rllib.utils.from_config import NotProvided

from rollcast.envs.apis import multi_agent_api
from rollcast.envs.recipe import EnvRecipe
from rollcast.errors import InputError
from rollcast.preprocessing import spaces
from rollcast.rllib.algorithm import recipe_of
from rollcast.rllib.stock.filters import EvaluateWithTrainingFilters
from rollcast.settings import arguments, overrides, references
from rollcast.settings.algorithm import AlgorithmSettings
from rollcast.settings.base import UnknownSettings
from rollcast.settings.rllib_keys import CODE_KEYS
from rollcast.settings.stock import StockSettings

# RLlib registers its env under this id each time that it builds one.
warnings.filterwarnings("ignore", ".*Overriding environment rllib-single-agent-env-v0")

_BUILDERS = (
    *("python_environment", "resources", "framework", "environment", "env_runners", "learners"),
    *("training", "evaluation", "offline_data", "reporting", "checkpointing", "debugging"),
    *("fault_tolerance", "rl_module", "experimental"),
)
# RLlib still takes these, but only its old API stack reads them.
_OLD_STACK = {
    *("num_gpus", "_fake_gpus", "observation_filter", "preprocessor_pref", "optimizer"),
    *("sample_collector", "compress_observations", "remote_worker_envs", "lr_schedule"),
}
_AS_IN_FILES = {"lambda_": "lambda", "input_": "input", "model_config": "model"}
MODEL_KEYS = [field.name for field in dataclasses.fields(DefaultModelConfig)]
_LEARNER_AND_EVALUATION = (
    *("num_learners", "num_gpus_per_learner", "evaluation_interval", "evaluation_duration"),
)


def settings_class_for(algorithm_class: Any) -> type[StockSettings]:
    """Return settings that take this algorithm's keys, and default to its values."""
    config = algorithm_class.get_default_config()
    names = {*_builder_by_key(config), *(vars(config).keys() - vars(AlgorithmConfig()).keys())}
    names = {name for name in names - _OLD_STACK if vars(config).get(name) != -1}
    attributes = {
        "algorithm_class": algorithm_class,
        "rllib_names": sorted({_AS_IN_FILES.get(name, name) for name in names}),
        "rllib_defaults": {key: getattr(config, key) for key in _LEARNER_AND_EVALUATION},
        "__module__": __name__,
    }
    return type(f"{algorithm_class.__name__}Settings", (StockSettings,), attributes)


def config_of(settings: StockSettings) -> AlgorithmConfig:
    config: AlgorithmConfig = settings.algorithm_class.get_default_config()  # type: ignore[attr-defined]
    config.algo_class = settings.algorithm_class
    config.log_sys_usage = False  # or every trial asks for gputil
    own_names = {written: name for name, written in _AS_IN_FILES.items()}
    values = {own_names.get(key, key): value for key, value in settings.rllib_values.items()}
    if isinstance(model := values.get("model_config"), dict) and "rl_module_spec" not in values:
        check_model_keys(model)
        values["model_config"] = {"max_seq_len": DefaultModelConfig.max_seq_len} | model
    _check_values(config, values)
    if data := values.pop("input_config", None):
        values["input_"] = data["paths"]
        if settings.env is not None and "action_space" not in values:  # with no runner to ask
            with contextlib.closing(recipe_of(settings.training_env()).make()) as env:
                values.update(
                    observation_space=env.observation_space, action_space=env.action_space
                )
    configured(config, settings, values)
    return config


def _check_values(config: AlgorithmConfig, values: dict[str, Any]) -> None:
    """Refuse the mistakes that RLlib would ignore, or meet only while it trains."""
    for key, value in values.items():
        takes_number = type(getattr(config, key, None)) in (int, float, bool)
        if takes_number and isinstance(value, str) and value != "auto":
            raise InputError(f"`config.{key}` should be like {config[key]}, not {value!r}.")
    if isinstance(given := values.get("replay_buffer_config"), dict):
        default = config["replay_buffer_config"]
        if buffer := getattr(replay_buffers, str((default | given).get("type")), None):
            takes = (inspect.signature(base.__init__).parameters for base in buffer.__mro__)
            known = [*default, *(key for parameters in takes for key in parameters)]
            _refuse_unknown(given, known, "config.replay_buffer_config")


def check_model_keys(model: dict[str, Any]) -> None:
    _refuse_unknown(model, MODEL_KEYS, "model")


def _refuse_unknown(given: dict[str, Any], known: list[str], where: str) -> None:
    if unknown := [key for key in given if key not in known]:
        raise InputError(UnknownSettings(unknown, known).at(where))


def configured(
    config: Any, settings: AlgorithmSettings, values: dict[str, Any], is_multi_agent: bool = False
) -> Any:
    """Set `values` on `config`, and the settings that all of Rollcast's algorithms share."""
    for base in config.algo_class.__mro__:  # RLlib would warn of its own default on every run
        ray.util.log_once(f"{base.__name__}_on_new_api_stack")
    shared = {key: getattr(settings, key) for key in (*_LEARNER_AND_EVALUATION, "seed")}
    shared["num_gpus_per_learner"] = settings.gpus.learner  # `auto` is RLlib's default, the CPU
    for key in ("num_cpus_per_learner", "num_cpus_for_main_process"):
        if not settings.is_default(key):
            shared[key] = getattr(settings, key)
    # Otherwise RLlib only logs an env's exception, and starts the runner again for ever.
    shared["restart_failed_env_runners"] = False
    shared["evaluation_config"] = {"explore": False}
    if settings.env is not None:
        training, evaluation = settings.training_env(), settings.evaluation_env()
        if training.tasks or evaluation.tasks or training.info_metrics:
            raise InputError("`tasks` and `info_metrics` need Rollcast's own env runners.")
        for target, env in ((shared, training), (shared["evaluation_config"], evaluation)):
            target["env"] = _env_class(recipe_of(env), is_multi_agent)
            target["env_config"] = arguments.with_python_values(env.env_config, "env_config")
    with as_input_error():
        set_values(config, shared | _with_objects(values, settings.python_path))
        named = [references.load(each, settings.python_path) for each in settings.callbacks]
        config.callbacks([EvaluateWithTrainingFilters, *force_list(config.callbacks_class), *named])
    return config


def set_values(config: AlgorithmConfig, values: dict[str, Any]) -> None:
    """Use the builder methods, since they merge dicts and store some keys under other names."""
    builders = _builder_by_key(config)
    for key, value in values.items():
        if key in builders:
            getattr(config, builders[key])(**{key: value})
        else:
            setattr(config, key, value)


@contextlib.contextmanager
def as_input_error() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, AssertionError) as error:
        if isinstance(error, InputError):
            raise
        cause = str(error).partition("\nTo suppress all validation errors")[0]
        raise InputError(f"RLlib refuses these settings: {cause}") from error


def _builder_by_key(config: AlgorithmConfig) -> dict[str, str]:
    methods = (
        (name, vars(base)[name])
        for base in type(config).__mro__
        for name in _BUILDERS
        if name in vars(base)
    )
    return {
        key: name
        for name, method in methods
        for key, parameter in inspect.signature(method).parameters.items()
        if parameter.default is NotProvided
    }


def _with_objects(values: dict[str, Any], python_path: list[str]) -> dict[str, Any]:
    """Replace what a file gives by reference or as a mapping with the objects that RLlib takes."""

    def load(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(load, value))
        return references.load(value, python_path) if isinstance(value, str) else value

    values = dict(values)
    if isinstance(values.get("rl_module_spec"), str | type):
        raise InputError("`rl_module_spec` should be like `{module_class: my_module.py:MyModule}`.")
    named = {path: found for path in CODE_KEYS if (found := overrides.get(values, path))}
    values = overrides.apply(values, {path: load(found) for path, found in named.items()})
    if isinstance(spec := values.get("rl_module_spec"), dict):
        known = [field.name for field in dataclasses.fields(RLModuleSpec)]
        _refuse_unknown(spec, known, "rl_module_spec")
        values["rl_module_spec"] = RLModuleSpec(**spec)
    for key in ("observation_space", "action_space"):
        if isinstance(values.get(key), dict):
            values[key] = spaces.build(values[key])
    return values


def _env_class(recipe: EnvRecipe, is_multi_agent: bool) -> type:
    """Return a class, as RLlib wants one, that builds the env with Rollcast's wrappers."""

    def build(_: type, context: Any) -> Any:
        settings = recipe.settings.model_copy(update={"env_config": dict(context)})
        own = recipe.with_settings(settings).among_runners(getattr(context, "num_workers", 0) or 0)
        if not is_multi_agent:
            return own.make(getattr(context, "worker_index", 0))
        env = own.make_multi_agent(getattr(context, "worker_index", 0))
        wrapper = {"parallel": ParallelPettingZooEnv, "aec": PettingZooEnv}.get(
            multi_agent_api(env) or ""
        )
        return wrapper(env) if wrapper else env

    for name in ("noop_max", "frame_skip", "render_observations", "max_episode_steps"):
        if is_multi_agent and not recipe.settings.is_default(name):
            raise InputError(f"With several agents, RLlib's own env runners have no `{name}`.")
    base = MultiAgentEnv if is_multi_agent else gym.Env
    return type(recipe.name, (base,), {"__new__": build, "recipe": recipe})
