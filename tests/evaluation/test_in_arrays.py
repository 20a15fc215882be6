"""Episodes that are played in arrays are those of separate envs, whoever plays beside them."""

from pathlib import Path

import numpy as np
import pytest
import torch

import tensor_envs
from helpers import LSTM
from packing import started
from rollcast.engine.pack_evaluation import evaluate_together
from rollcast.errors import NonFiniteError
from rollcast.evaluation import in_arrays
from rollcast.evaluation.evaluator import Evaluator, episode_seeds

ENVS = Path(tensor_envs.__file__)
NORMALIZED = {"normalize_observations": True, "normalizer_warmup_steps": 32}


def lively(**changes):
    """A driver whose actions depend much on what it observes."""
    driver = started(evaluation_interval=1, **NORMALIZED, **changes)
    driver.warm_up()
    with torch.no_grad():
        driver.state.actor.network.head.linear.weight.mul_(100)
    return driver


def separately(driver, episodes, seed):
    """Play as `Policy` does, one episode at a time."""
    evaluator = driver.state.evaluation.evaluator(driver.state.sampling.actors)
    return Evaluator.play(evaluator.of(evaluator.player.policy, evaluator.recipe), episodes, seed)


@pytest.mark.parametrize(
    ("changes", "episodes"),
    [
        ({"frame_stack": 2, "max_episode_steps": 30}, 70),
        ({"env": f"{ENVS}:Mixed"}, 5),
    ],
)
def test_each_actor_plays_its_own_episodes(changes, episodes):
    drivers = [lively(seed=seed, **changes) for seed in range(3)]
    actors, recipe = [each.state.actor for each in drivers], drivers[0].state.evaluation.recipe
    seeds = [episode_seeds(seed, episodes) for seed in range(3)]
    together = in_arrays.play(recipe, actors, seeds, 0)
    assert len({repr(each) for each in together}) == 3
    for seed, (driver, played) in enumerate(zip(drivers, together, strict=True)):
        assert [played] == in_arrays.play(recipe, [actors[seed]], [seeds[seed]], seed)
        assert played == separately(driver, episodes, seed)


def test_a_recurrent_actor_plays_in_arrays_too():
    driver = lively(model=LSTM)
    recipe, seeds = driver.state.evaluation.recipe, episode_seeds(7, 4)
    assert in_arrays.play(recipe, [driver.state.actor], [seeds], 7) == [separately(driver, 4, 7)]


def test_a_member_whose_network_is_broken_is_left_to_say_so():
    drivers = {slot: lively(seed=slot) for slot in (0, 5)}
    with torch.no_grad():
        drivers[0].state.actor.network.head.linear.bias.fill_(np.nan)
    results = evaluate_together(drivers)
    assert drivers[5].progress.episode_return == results[5]["env_runners"]["episode_return_mean"]
    assert results == {5: drivers[5].evaluate()}
    with pytest.raises(NonFiniteError, match="not finite"):
        drivers[0].evaluate()


class Drawn(tensor_envs.Count):
    def __init__(self):
        self.pay = np.random.random()

    def step(self, state, actions, random):
        state, rewards, terminated, _ = super().step(state, actions, random)
        return state, rewards * self.pay, terminated


def test_members_do_not_share_an_env_that_is_built_at_random():
    drivers = {slot: lively(seed=slot, env=Drawn) for slot in range(2)}
    assert evaluate_together(drivers) == {}


def test_a_fault_that_only_a_batch_has_is_told_and_changes_no_result(monkeypatch, caplog):
    driver = lively()
    whole = driver.evaluate()
    assert not caplog.text
    monkeypatch.setattr(in_arrays._CartPoles, "step", lambda *_: 1 / 0)
    assert driver.evaluate() == whole
    assert "slower, since in one batch it raised ZeroDivisionError" in caplog.text
