"""The driver's side of ForwardDynamics: the network, and its errors on episodes or a dataset."""

import collections
import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from rollcast.algorithms.dynamics import sources
from rollcast.algorithms.dynamics.buffer import Steps, has_successor
from rollcast.algorithms.dynamics.network import DynamicsNetwork, DynamicsSpec, deviation_of
from rollcast.algorithms.dynamics.prediction import imagine, network_from
from rollcast.algorithms.dynamics.settings import ForwardDynamicsSettings
from rollcast.algorithms.dynamics.trainer import ForwardDynamicsTrainer
from rollcast.collect.sampling import Sampling
from rollcast.data.dataset import check_same_data
from rollcast.data.training_set import column_names
from rollcast.engine.description import MakeRecipe
from rollcast.engine.reordering import orders, rearrange
from rollcast.engine.saved_data import categories_in, reading_of
from rollcast.engine.state import DriverState
from rollcast.engine.trainer import TrainerSpec
from rollcast.errors import InputError, notices
from rollcast.nn import runtime
from rollcast.nn.weights import Weights, read_weights
from rollcast.preprocessing.features import concat_features
from rollcast.preprocessing.named_columns import COLUMNS, saved_fields
from rollcast.preprocessing.observation_reader import ObservationReader
from rollcast.preprocessing.running_mean_std import RunningMeanStd
from rollcast.preprocessing.spaces import Array
from rollcast.preprocessing.spec import DEFAULT_POLICY
from rollcast.settings import overrides as overriding
from rollcast.settings.overrides import Overrides

_EXAMPLE_STEPS = 50
ERROR_NAMES = ("one_step_mse", "baseline_one_step_mse", "k_step_mse", "baseline_k_step_mse")
_ROWS_AT_ONCE = 16_384
_OVERRIDABLE = ("actions_in_input_normalized", "clip_actions", "prediction_steps")


class ForwardDynamicsState(DriverState):
    def __init__(self, settings: ForwardDynamicsSettings, make_recipe: MakeRecipe) -> None:
        super().__init__(settings)
        recipe = None
        if settings.env:
            recipe = make_recipe(settings.training_env()).among_runners(settings.num_env_runners)
        source_class = sources.DatasetSource if settings.reads_data else sources.EnvSource
        source = source_class(settings, recipe)
        source.check_window(settings)
        self._source = source
        self._columns = {}
        if isinstance(source, sources.DatasetSource):
            self._columns = column_names(source.data.summary, source.data.spaces)
        self.network = source.network
        self.networks = {DEFAULT_POLICY: source.network}
        if isinstance(source, sources.EnvSource):
            self.sampling = Sampling(
                settings.sampling(),
                source.recipe,
                {DEFAULT_POLICY: source.actor},
                at_random=not settings.acting_policy,
                keeps_raw=True,
            )
        if math.isnan(self._errors()["k_step_mse"]):
            notices.warning("There is no `k_step_mse`: no held-out episode has `prediction_steps`.")

    def reconfigure(self, settings: ForwardDynamicsSettings) -> None:
        self._source.check_window(settings)
        super().reconfigure(settings)

    def trainer_specs(self) -> dict[str, TrainerSpec]:
        spec = self.network.spec
        trainer_spec = TrainerSpec(
            spec.reading.observation_space,
            spec.action_space,
            functools.partial(DynamicsNetwork, spec),
            functools.partial(ForwardDynamicsTrainer, sha256=self._source.sha256),
        )
        return {DEFAULT_POLICY: trainer_spec}

    def set_weights(self, weights: dict[str, Weights]) -> None:
        before = read_weights(self.network.embedding)
        super().set_weights(weights)
        after = read_weights(self.network.embedding)
        if any((before[name] != after[name]).any() for name in before):
            vars(self).pop("_held_out", None)  # they were embedded by the old encoder

    def after_update(self, learner_metrics: dict[str, Any]) -> dict[str, Any]:
        return self._errors()

    def evaluate(self, seed: int) -> dict[str, Any]:
        return self._errors()

    @functools.cached_property
    def _held_out(self) -> list[Steps]:
        return self._source.held_out()

    def _errors(self) -> dict[str, Any]:
        with runtime.reproducible(0):
            return errors(self.network, self._held_out, self.settings.prediction_steps)

    def document(self, trainer_states: dict[str, Any]) -> dict[str, Any]:
        return {
            "spec": self.network.spec.as_dict(),
            "weights": read_weights(self.network),
            "normalizers": trainer_states[DEFAULT_POLICY]["moments"],
            COLUMNS: {DEFAULT_POLICY: self._columns},
        }

    def load(self, document: dict[str, Any], resumes: bool) -> None:
        document = document if resumes else self._in_order(document)
        self.network.spec.check_fits(DynamicsSpec.saved_in(document))
        self.set_weights({DEFAULT_POLICY: document["weights"]})

    def trainer_states_in(self, document: dict[str, Any]) -> dict[str, Any]:
        return {DEFAULT_POLICY: {"moments": self._in_order(document)["normalizers"]}}

    def _in_order(self, document: dict[str, Any]) -> dict[str, Any]:
        """Return a saved model as if it had learned in the order of this run's spaces."""
        saved, spec = DynamicsSpec.saved_in(document), self.network.spec
        old, new = ((each.reading.observation_space, each.action_space) for each in (saved, spec))
        obs, action = orders(document, old, new, self._columns, DEFAULT_POLICY, self.settings)
        if not (obs or action):
            return document
        if saved.has_encoder:
            raise (obs or action).refuse("a model with an `encoder` is not rearranged")
        actions = {"action_space": action.saved_space()}
        reading = document["spec"]["reading"] | actions | {"observation_space": obs.saved_space()}
        features = obs.of_features(ObservationReader(saved.reading).unflattened)
        weights = dict(document["weights"])
        moments = {name: dict(own) for name, own in document["normalizers"].items()}
        rearrange(weights, "before.layers.0.weight", 1, features, action.of_actions())
        for key in ("heads.weight", "heads.bias"):
            rearrange(weights, key, 0, features, action.of_actions(with_scales=True))
        if "obs_scale" in weights:
            rearrange(weights, "obs_scale", 0, features)
        for name, layer, order in (
            ("obs", "obs", features),
            ("change", "change", features),
            ("actions", "actions.scale", action.of_entries()),
        ):
            for in_layer, in_moments in (("mean", "mean"), ("deviation", "variance")):
                rearrange(weights, f"{layer}.{in_layer}", 0, order)
                rearrange(moments[name], in_moments, 0, order)
        described = document["spec"] | actions | {"reading": reading}
        return document | {"spec": described, "weights": weights, "normalizers": moments}

    def state(self) -> dict[str, Any]:
        return {"data_sha256": self._source.sha256, "example": self._example()}

    def check_can_resume(self, state: dict[str, Any]) -> None:
        if self.settings.reads_data:
            check_same_data(state["data_sha256"], self._source.sha256, self.settings)
        elif state["data_sha256"] != self._source.sha256:
            raise InputError(
                "The checkpoint was trained on other data, or with another `acting_policy`. To go "
                "on with these actions, start a new run with `init_from`."
            )

    def _example(self) -> dict[str, Any]:
        """Return a held-out episode's start and its open-loop prediction, for the report."""
        with runtime.reproducible(0):
            steps = max(self._held_out, key=lambda episode: len(episode["obs"]))
            count = min(max(int(steps["observed"].sum()) - 1, 1), _EXAMPLE_STEPS)
            predicted = imagine(self.network, steps["obs"][0], steps["actions"][:count])
        real = {"observations": steps["obs"][1 : count + 1], "rewards": steps["rewards"][:count]}
        return {"real": real, "predicted": predicted._asdict()}


def errors(network: DynamicsNetwork, episodes: Iterable[Steps], k: int) -> dict[str, float]:
    """Return the mean squared errors of predicting 1 and `k` steps ahead from every step.

    The baseline predicts no change. Each feature is scaled by its standard deviation in these
    episodes, so that models can be compared. An error is NaN if no episode is long enough.
    """
    obs_stats = RunningMeanStd.empty((network.features,))
    squares = collections.defaultdict[str, RunningMeanStd](RunningMeanStd.empty)
    for steps in _chunks(episodes):
        obs = steps["obs"]
        obs_stats += RunningMeanStd.of(obs[steps["observed"]])
        for ahead, (rows, predicted) in enumerate(_open_loop(network, steps, k), start=1):
            for name, distance in (("one_step_mse", 1), ("k_step_mse", k)):
                if ahead == distance:
                    actual = obs[rows + ahead]
                    squares[name] += RunningMeanStd.of((predicted - actual) ** 2)
                    squares[f"baseline_{name}"] += RunningMeanStd.of((obs[rows] - actual) ** 2)
    variance = deviation_of(obs_stats, network.embedding.continuous) ** 2
    return {
        name: float((squares[name].mean / variance).mean()) if squares[name].count else np.nan
        for name in ERROR_NAMES
    }


@torch.no_grad()
def _open_loop(network: DynamicsNetwork, steps: Steps, k: int) -> Iterator[tuple[Array, Array]]:
    """For 1 to `k` steps ahead, yield the rows that have such a step, and its prediction."""
    obs, actions = network.tensor(steps["obs"]), network.tensor(steps["actions"])
    starts, continues = np.flatnonzero(steps["first"]), has_successor(steps)
    hidden, _ = network.hidden_states(obs, actions, starts, network.initial_hidden(len(starts)))
    rows = np.arange(len(obs))
    for ahead in range(k):
        kept = continues[rows + ahead]
        if not kept.any():
            return
        rows = rows[kept]
        prediction = network.step(obs[kept], actions[rows + ahead], hidden[kept])
        obs, hidden = prediction.observation.mean, prediction.hidden
        yield rows, obs.numpy()


def _chunks(episodes: Iterable[Steps]) -> Iterator[Steps]:
    block, rows = [], 0
    for episode in episodes:
        block.append(episode)
        if (rows := rows + len(episode["obs"])) >= _ROWS_AT_ONCE:
            yield concat_features(block)
            block, rows = [], 0
    if block:
        yield concat_features(block)


def errors_on_dataset(
    document: dict[str, Any], paths: list[str], overrides: Overrides, policy_id: str | None
) -> dict[str, Any]:
    """Measure a saved model on a whole dataset, read like its training data unless overridden."""
    network, saved = network_from(document), document["trained_with"]["settings"]
    if ObservationReader(network.spec.reading).graphs:
        raise InputError("A dataset cannot hold the Graph observations of this model's env.")
    for keys in overrides:
        if keys[0] != "data" and keys not in [("config", name) for name in _OVERRIDABLE]:
            raise InputError(
                f"`{'.'.join(keys)}` does not change how a dataset is measured. Override `data.` "
                f"keys, or under `config.`: {', '.join(_OVERRIDABLE)}."
            )
    reading = {"data": reading_of(saved, fields := saved_fields(document, None), paths)}
    reading["data"]["categories"] = categories_in(fields)
    values = overriding.apply(reading | {"config": {k: saved[k] for k in _OVERRIDABLE}}, overrides)
    settings = ForwardDynamicsSettings.parse(
        values["config"] | {"input_config": values["data"], "policy_id": policy_id}
    )
    spaces = (network.spec.reading.observation_space, network.spec.action_space)
    dataset, _ = sources.open_data(settings, spaces)
    columns = column_names(dataset.summary, spaces)
    for order in filter(None, orders(document, spaces, spaces, columns, DEFAULT_POLICY, settings)):
        raise order.refuse("a model is measured as it was saved")
    episodes = (sources.read_episode(dataset, e, network) for e in range(len(dataset.lengths)))
    measured = errors(network, episodes, settings.prediction_steps)
    return {
        "data": paths[0] if len(paths) == 1 else paths,
        "episodes": len(dataset.lengths),
        "steps": int(dataset.lengths.sum()),
        "k": settings.prediction_steps,
        **{name: None if math.isnan(error) else error for name, error in measured.items()},
    }
