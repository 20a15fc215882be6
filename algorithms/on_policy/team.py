"""An algorithm's runners and learners: starting them, and passing work between them."""

from typing import TYPE_CHECKING, Any, cast

from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from rollcast.algorithms.base.env_runner_group import EnvRunners
from rollcast.algorithms.base.learner import load_memories, start_together
from rollcast.algorithms.base.workers import WorkerGroup, prepare_cluster
from rollcast.algorithms.dynamics.builders import build_for_env
from rollcast.algorithms.dynamics.spec import DynamicsSpec
from rollcast.algorithms.on_policy.learner import OnPolicyLearner, UpdateRequest
from rollcast.envs.recipe import EnvRecipe
from rollcast.nn.weights import Weights, read_weights

if TYPE_CHECKING:
    from rollcast.algorithms.on_policy.config import OnPolicyConfig


class Team:
    def __init__(
        self, config: "OnPolicyConfig", recipe: EnvRecipe, spec: RLModuleSpec, weights: Weights
    ) -> None:
        settings, self._curious_about, start = config.settings(), None, None
        if settings.curiosity:
            policy = cast(dict[str, Any], spec.model_config)["spec"]
            network = build_for_env(settings.curiosity, policy, settings.run_seed, recipe)
            self._curious_about, start = network.spec, (network.spec, read_weights(network))
        placement, runner_slots, learner_slots = prepare_cluster(settings)
        self.runners = EnvRunners(config, settings, recipe, spec, placement.runners, runner_slots)
        self.learners = WorkerGroup.launch(
            OnPolicyLearner, placement.learners, learner_slots, config=config, module_spec=spec
        )
        try:
            self.runners.start()
            start_together(self.learners, weights, start)
        except BaseException:
            self.stop()
            raise

    def update(self, rollouts: list[Any], request: UpdateRequest) -> tuple[dict[str, Any], Weights]:
        parts = self.runners.deal(rollouts, len(self.learners))
        metrics, weights = self.learners.map("update", [(part, request) for part in parts])[0]
        return metrics, weights

    def state(self) -> dict[str, Any]:
        state = {"learner": self.learners.call("snapshot", only_first=True)[0]}
        state |= {"memories": self.learners.call("memory")} if self._curious_about else {}
        return state | self.runners.state()

    def load(self, weights: Weights, state: dict[str, Any]) -> None:
        """Take over what was learned, but no envs and no steps."""
        if self._curious_about and (saved := state["learner"].get("curiosity")):
            self._curious_about.check_fits(DynamicsSpec.from_dict(saved["spec"]))
        self.learners.call("load", weights, state["learner"])

    def restore(self, state: dict[str, Any], weights: Weights, *position: int) -> None:
        self.load(weights, state)
        if self._curious_about and "memories" in state:
            load_memories(self.learners, state["memories"])
        self.runners.restore(state, *position)

    def stop(self) -> None:
        self.runners.workers.stop("stop")
        self.learners.stop("shutdown")
