"""The driver: it prepares the data, has the learners train, and evaluates and saves the result."""

import statistics
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ray.rllib.core import DEFAULT_MODULE_ID

from rollcast import seeding
from rollcast.algorithms.base import ray_private
from rollcast.algorithms.base.algorithm import RollcastAlgorithm, recipe_of
from rollcast.algorithms.base.learner import start_together
from rollcast.algorithms.base.workers import WorkerGroup, prepare_cluster
from rollcast.algorithms.dt.actor import DTActor
from rollcast.algorithms.dt.learner import DTLearner, IterationRequest
from rollcast.algorithms.dt.model import prepare, with_defaults_from_data
from rollcast.algorithms.dt.module import DTModule, module_specs
from rollcast.algorithms.dt.policy import DTPolicy
from rollcast.algorithms.dt.settings import DTSettings
from rollcast.algorithms.dt.spec import check_fits
from rollcast.data.dataset import check_same_data
from rollcast.envs.outcomes import Episodes
from rollcast.errors import InputError, notices
from rollcast.evaluation.episodes import play_together
from rollcast.nn.weights import read_weights, write_weights
from rollcast.policy.policy import read_policy
from rollcast.storage.checkpoints import Checkpoint

if TYPE_CHECKING:
    from rollcast.algorithms.dt.config import DTConfig


class DT(RollcastAlgorithm[DTSettings]):
    settings_class = DTSettings
    _policy: DTPolicy

    @classmethod
    def get_default_config(cls) -> "DTConfig":
        from rollcast.algorithms.dt.config import DTConfig

        return DTConfig(cls)

    def _start(self) -> None:
        self._use_settings(with_defaults_from_data(self._settings))
        settings = self._settings
        self._recipe = recipe_of(settings.evaluation_env()) if settings.env else None
        prepared = prepare(settings, self._recipe)
        self._specs, self._sha256, self._segments = prepared.specs, prepared.sha256, 0

        # The driver's copy of the weights: what is evaluated and saved.
        spec = module_specs(prepared.specs, settings)
        built: Any = spec.build()
        self._modules: dict[str, DTModule] = {name: built[name].eval() for name in prepared.specs}
        for name, module in self._modules.items():
            prepared.set_scales(name, module.network)
        actors = {name: DTActor(module.network) for name, module in self._modules.items()}
        exploration = seeding.generator(settings.run_seed, seeding.Stream.EXPLORATION)
        self._policy = DTPolicy(actors, exploration)

        placement, _, slots = prepare_cluster(settings)
        self._learners = WorkerGroup.launch(
            DTLearner, placement.learners, slots, config=self.config, module_spec=spec
        )
        try:
            start_together(self._learners, self._weights(), self._sha256)
        except BaseException:
            self._stop_workers()
            raise
        self.learner_group = ray_private.learner_group(self.config, self._learners.members)

    def training_step(self) -> dict[str, Any]:  # type: ignore[override]
        """Take the updates of one iteration."""
        settings, progress, started = self._settings, self.progress, time.perf_counter()
        counters = (progress.iterations, progress.updates, self._segments)
        metrics, weights = self._learners.call(
            "update", IterationRequest(settings.run_seed, *counters)
        )[0]
        self._write(weights)
        progress.updates += settings.iteration_length
        progress.env_steps += settings.iteration_length * settings.train_batch_size
        self._segments += settings.iteration_length * settings.segments_per_update
        held_out = [own["held_out_loss"] for own in metrics.values() if "held_out_loss" in own]
        return {
            "learners": metrics,
            **({"held_out_loss": statistics.fmean(held_out)} if held_out else {}),
            "timers": {"learner_update_timer": time.perf_counter() - started},
            "num_segments_trained_lifetime": self._segments,
        }

    def _play(self, seed: int) -> dict[str, Any]:
        """The score is that of the first target, over the episodes of all policies."""
        if self._recipe is None:
            raise InputError("There is no `env` to evaluate in.")
        count, result = self._settings.evaluation_duration, dict[str, Any]()
        first_targets = []
        for name in self._specs:
            targets: list[Any] = self._settings.targets_of(name) or [None]
            actor = self._policy.actor(name)
            played = [play_together(actor, self._recipe, count, seed, t) for t in targets]
            first_targets.append(played[0])
            own = result
            if len(self._specs) > 1:
                own = result.setdefault("policies", {})[name] = played[0].metrics()
            if len(targets) > 1:
                own["targets"] = {
                    f"{t:.10g}": p.metrics() for t, p in zip(targets, played, strict=True)
                }
        outcomes = [outcome for episodes in first_targets for outcome in episodes.outcomes]
        pooled = Episodes(outcomes, self._recipe.settings)
        return {"env_runners": {**pooled.metrics(), "num_episodes": len(pooled.returns)}, **result}

    def get_policy(self, policy_id: str = DEFAULT_MODULE_ID) -> DTPolicy:  # type: ignore[override]
        """It acts with the current weights."""
        return self._policy.only(policy_id)

    def get_initial_input_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return self._policy.get_initial_input_dict(*args, **kwargs)

    def get_next_input_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return self._policy.get_next_input_dict(*args, **kwargs)

    def get_module(self, module_id: str = DEFAULT_MODULE_ID) -> DTModule | None:
        """The current weights, on the CPU. To change what is trained, use `set_weights`."""
        if module_id == DEFAULT_MODULE_ID and len(self._modules) == 1:
            (module_id,) = self._modules
        return self._modules.get(module_id)

    def get_weights(self, policies: list[str] | None = None) -> dict[str, Any]:
        wanted = [name for name in self._modules if policies is None or name in policies]
        return {name: read_weights(self._modules[name]) for name in wanted}

    def set_weights(self, weights: dict[str, Any]) -> None:
        for name, own in weights.items():
            write_weights(self._modules[name], own)
            self._policy.actor(name).refresh()
        self._learners.call("load", self._weights())

    def init_from(self, path: str | Path) -> None:
        document = read_policy(path)
        check_fits(self._specs, document, any_horizon=True)
        for name, weights in document["weights"].items():
            # Steps past the old horizon shared its last embedding, and so start from that.
            steps = range(self._specs[name].horizon)
            weights["embed_time.weight"] = weights["embed_time.weight"].take(steps, 0, mode="clip")
        self._write(document["weights"])
        self._learners.call("load", document["weights"])

    def inherit(self, donor: Checkpoint) -> None:
        self._load_policy(donor.policy, donor.state["optimizers"])

    def _weights(self) -> dict[str, Any]:
        return {name: read_weights(module.network) for name, module in self._modules.items()}

    def _write(self, weights: dict[str, Any]) -> None:
        for name, module in self._modules.items():
            write_weights(module.network, weights[name])
            self._policy.actor(name).refresh()

    def _load_policy(self, document: dict[str, Any], optimizers: Any = None) -> None:
        check_fits(self._specs, document)
        self._write(document["weights"])
        self._learners.call("load", document["weights"], optimizers)

    def _state_and_policy(self, trained_with: dict[str, Any]) -> tuple[dict[str, Any], ...]:
        state = {
            "optimizers": self._learners.call("optimizer_states", only_first=True)[0],
            "feeds": self._learners.call("feed_states"),
            "segments": self._segments,
            "data_sha256": self._sha256,
        }
        return state, self._policy.document(trained_with)

    def _restore(self, checkpoint: Checkpoint, seed: int) -> None:
        state = checkpoint.state
        check_same_data(state["data_sha256"], self._sha256, self._settings)
        self._load_policy(checkpoint.policy, state["optimizers"])
        self._segments, feeds = state["segments"], state["feeds"]
        if len(feeds) != len(self._learners):
            feeds = [None] * len(self._learners)
        if not all(self._learners.map("restore_feeds", [(own,) for own in feeds])):
            notices.warning(
                "The data streams from its start again, since the learners, the buffer's capacity "
                "or the episodes to train on have changed."
            )

    def _stop_workers(self) -> None:
        self._learners.stop("shutdown")


def __getattr__(name: str) -> object:
    from rollcast.algorithms.dt.config import DTConfig

    if name != "DTConfig":
        raise AttributeError(name)
    return DTConfig
