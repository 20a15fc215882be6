"""Plain values in modules, and in containers made after `__init__`, are resumed or refused."""

import collections
import dataclasses
import enum
import types

import numpy as np
import pytest
import torch
from torch import nn

from helpers import SMALL, same_weights, weights_of
from rollcast.algorithms import PPO, PPOObjective
from rollcast.errors import InputError


class Warming(nn.Module):
    def __init__(self, shapes):
        super().__init__()
        self.layer, self.steps, self.seen = nn.Linear(shapes["vector"][0], 8), 0, {}

    def forward(self, obs):
        self.last = self.layer(obs["vector"])
        if not self.training:
            return self.last
        self.steps += 1
        self.seen[self.steps % 2] = self.steps
        return self.last * (1 + (self.steps + sum(self.seen.values())) / 100)


class Keeping(PPOObjective):
    def __init__(self, network, settings):
        super().__init__(network, settings)
        self.head = nn.Sequential(nn.Dropout(0.5), nn.Linear(network.num_features, 1))
        self.replaced, self.shrinking, self.history = {"a": 1}, {"a": 1, "b": 2}, []

    def after_update(self, metrics):
        self.head[0].p /= 2
        self.shrinking.pop("a", None)
        self.replaced = {"a": self.replaced["a"] + 1}
        self.history.append({"loss": metrics["total_loss"], "pair": (torch.ones(2), np.ones(1))})
        if not hasattr(self, "late"):
            counts = collections.defaultdict(list)
            self.late = types.SimpleNamespace(counts=counts, last=collections.deque(maxlen=2))
        self.late.counts[1, "x"].append(len(self.history))
        self.late.last.append({len(self.history)})

    def values(self):
        kept = (self.replaced, self.shrinking, self.history, getattr(self, "late", None))
        return repr((self.head[0].p, *kept))

    def loss(self, batch):
        self.scratch = self.network(batch["obs"])  # a distribution and values, for this loss only
        extra = self.head(self.network.features(batch["obs"])).square().mean()
        return super().loss(batch) | {"head_loss": extra}


@pytest.fixture
def made(request):
    def made(objective, encoder=None):
        parts = {"objective_class": objective, "encoder_class": encoder}
        algorithm = type("Own", (PPO,), parts)(SMALL)
        request.addfinalizer(algorithm.stop)
        return algorithm, algorithm._driver.learners.group[0].trainers["default_policy"].objective

    return made


def test_they_are_resumed_from_modules_the_encoder_and_late_containers(made, tmp_path):
    (whole, objective), (resumed, other) = made(Keeping, Warming), made(Keeping, Warming)
    first, start = objective.values(), whole.save_to_path(tmp_path / "start")
    whole.train()
    resumed.restore_from_path(whole.save_to_path(tmp_path / "later"))
    assert other.values() == objective.values() != first
    whole.train()
    resumed.train()
    assert same_weights(weights_of(whole), weights_of(resumed))
    resumed.restore_from_path(start)
    assert (other.head[0].p, other.replaced, other.history) == (0.5, {"a": 1}, [])
    assert other.shrinking == {"a": 1, "b": 2}
    assert not hasattr(other, "late")


@dataclasses.dataclass
class Tracker:
    mean: float = 0.0


Stage = enum.Enum("Stage", "EARLY LATE")


@pytest.mark.parametrize(
    ("first", "later"),
    [
        (None, Tracker(1.0)),
        (Tracker(), Tracker(1.0)),
        (Stage.EARLY, Stage.LATE),
        ([print, 1], [print, 2]),
    ],
)
def test_what_cannot_be_put_back_is_refused_in_the_first_update(made, first, later):
    class Changing(PPOObjective):
        def __init__(self, network, settings):
            super().__init__(network, settings)
            self.own = first

        def after_update(self, metrics):
            self.own = later

    with pytest.raises(InputError, match="`own` has changed in a way that cannot be saved"):
        made(Changing)[0].train()
