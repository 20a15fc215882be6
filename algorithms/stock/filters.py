"""Makes RLlib evaluate with the connector state that it saves, so that a policy acts the same."""

from typing import Any

from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.connectors.env_to_module import MeanStdFilter


def freeze_filters(pipeline: Any) -> None:
    for connector in pipeline.connectors:
        if isinstance(connector, MeanStdFilter):
            connector._update_stats = False


class EvaluateWithTrainingFilters(RLlibCallback):
    """RLlib sends the state to remote evaluation runners only, and lets it adapt there."""

    def on_evaluate_start(self, *, algorithm: Any, **_: Any) -> None:
        trained = getattr(algorithm.env_runner, "_env_to_module", algorithm.env_to_module_connector)
        if trained is None or algorithm.eval_env_runner_group is None:
            return
        state = trained.get_state()

        def load(runner: Any) -> None:
            if (pipeline := getattr(runner, "_env_to_module", None)) is not None:
                pipeline.set_state(state)
                freeze_filters(pipeline)

        algorithm.eval_env_runner_group.foreach_env_runner(load)
