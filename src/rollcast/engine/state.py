"""What the driver keeps of a run: its copy of what the algorithm learns, and the run's progress."""

import abc
import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from rollcast.collect.sampling import Normalizers, Sampling
from rollcast.engine.evaluation import Evaluation
from rollcast.engine.trainer import TrainerSpec
from rollcast.errors import InputError
from rollcast.nn.weights import Weights, read_weights, write_weights
from rollcast.policy.policy import Policy
from rollcast.settings.algorithm import Gpus


class DriverState(abc.ABC):
    """Holds the networks that are evaluated, saved and sent to env runners. It needs no Ray.

    Learners train copies of the networks, and send the weights back after each update. Building a
    model refuses the settings that cannot work, so an experiment is checked by building one.
    """

    networks: Mapping[str, nn.Module]  # by policy id, on the CPU
    policy: Policy | None = None  # acts with the current weights
    sampling: Sampling | None = None  # None if the learners read a dataset, with no env runners
    evaluation: Evaluation | None = None  # if `evaluate` plays the actors of `sampling`

    def __init__(self, settings: Any) -> None:
        self.settings = settings
        self.counters: dict[str, int] = {}  # any further lifetime counts to save and report

    @abc.abstractmethod
    def trainer_specs(self) -> dict[str, TrainerSpec]:
        """Say how to train each policy under the current settings."""

    def spaces(self) -> Mapping[str, Any]:
        """Return, for each network, something with its `observation_space` and `action_space`."""
        return self.trainer_specs()

    def evaluate(self, seed: int) -> dict[str, Any]:
        """Return the metrics of one evaluation."""
        assert self.evaluation, "a state without an `evaluation` overrides this"
        assert self.sampling
        return self.evaluation.metrics(self.evaluation.play(self.sampling.actors, seed))

    def record_video(self, seed: int, file: Path) -> None:
        """Write the first episode of `evaluate`."""
        if not (self.evaluation and self.sampling):
            raise InputError("This algorithm plays no episodes to record.")
        self.evaluation.evaluator(self.sampling.actors).record_video(seed, file)

    @abc.abstractmethod
    def document(self, trainer_states: dict[str, Any]) -> dict[str, Any]:
        """Return what a policy folder stores: the `spec`, the `weights` and any normalisers."""

    @abc.abstractmethod
    def load(self, document: dict[str, Any], resumes: bool) -> None:
        """Take over a saved policy, or refuse one that does not fit.

        `resumes` is false for `init_from`, which may accept a policy that a resume would not.
        """

    def trainer_states_in(self, document: dict[str, Any]) -> dict[str, Any]:
        """Return what the trainers take from a saved policy on `init_from`, besides weights."""
        return {}

    def weights(self) -> dict[str, Weights]:
        return {policy_id: read_weights(network) for policy_id, network in self.networks.items()}

    def set_weights(self, weights: dict[str, Weights]) -> None:
        for policy_id, arrays in weights.items():
            write_weights(self.networks[policy_id], arrays)

    def normalizers(self) -> dict[str, Normalizers]:
        return self.sampling.normalizers() if self.sampling else {}

    def after_update(self, learner_metrics: dict[str, Any]) -> dict[str, Any]:
        """Count the update in `counters`, and return any top-level metrics of the iteration."""
        return {}

    def reconfigure(self, settings: Any) -> None:
        """Go on with settings that differ only in keys that can change mid-run."""
        self.settings = settings
        if self.sampling:
            self.sampling.settings = settings.sampling()

    def use_gpus(self, chosen: Gpus) -> None:
        """Have `auto` stand for these shares, in the settings that workers get."""
        DriverState.reconfigure(self, self.settings.with_gpus(chosen))

    def state(self) -> dict[str, Any]:
        """Return what a checkpoint stores besides the policy, such as the dataset's hash."""
        return {}

    def check_can_resume(self, state: dict[str, Any]) -> None:
        """Refuse a checkpoint's `state` if training could not go on from it."""

    def check_can_start(self) -> None:
        """Refuse to train from the start if first weights that the settings name were not read."""

    def check_envs(self) -> None:
        """Reset the envs and read an observation, to find a fault before a cluster starts."""


@dataclasses.dataclass
class Progress:
    """The quantities that an experiment's `stop` can name."""

    iterations: int = 0
    env_steps: int = 0
    updates: int = 0
    time_s: float = 0.0
    training_return: float | None = None
    episode_return: float | None = None
    """The score of the current weights. It is None between evaluations, if there are any."""
    scored_on: str = ""  # the `ScoreBasis` of `episode_return`
    score_metric: str | None = None
    """The history's key by which checkpoints are compared, if that is not the highest return."""
    score: float | None = None
    """Its value for the current weights, negated if lower is better."""
