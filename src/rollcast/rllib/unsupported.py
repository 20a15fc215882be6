"""The parts of RLlib's `Algorithm` that have no meaning here. Each says what to use instead."""

from typing import Any, NoReturn

from rollcast.errors import InputError

_FIXED_POLICIES = "An algorithm's policies are fixed when it is built."
_EXPORT = "Call `save_to_path`, and open that with `Policy.load` or `rollcast export`."
_OFFLINE = "Call `evaluate()`, which with no env estimates the return from the dataset."
_CONNECTORS = "There are no connectors: `get_module()` and `get_policy()` take raw observations."


def _refusing(name: str, advice: str) -> Any:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise InputError(f"`{name}` is not supported. {advice}")

    return refuse


class Unsupported:
    add_module = _refusing("add_module", _FIXED_POLICIES)
    remove_module = _refusing("remove_module", _FIXED_POLICIES)
    add_policy = _refusing("add_policy", _FIXED_POLICIES)
    remove_policy = _refusing("remove_policy", _FIXED_POLICIES)
    export_model = _refusing("export_model", _EXPORT)
    export_policy_model = _refusing("export_policy_model", _EXPORT)
    export_policy_checkpoint = _refusing("export_policy_checkpoint", _EXPORT)
    evaluate_offline = _refusing("evaluate_offline", _OFFLINE)
    restore_offline_eval_runners = _refusing("restore_offline_eval_runners", _OFFLINE)
    get_checkpointable_components = _refusing("get_checkpointable_components", "Use `get_state`.")
    workers = _refusing("workers", "Use `env_runner_group`.")
    evaluation_workers = _refusing("evaluation_workers", "Use `eval_env_runner_group`.")
    restore_workers = _refusing("restore_workers", "Use `restore_env_runners`.")
    env_to_module_connector: Any = property(_refusing("env_to_module_connector", _CONNECTORS))
    module_to_env_connector: Any = property(_refusing("module_to_env_connector", _CONNECTORS))
