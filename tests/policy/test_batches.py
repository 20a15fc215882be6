"""`Policy.compute_actions`, and the server's batches, which use it."""

import numpy as np
import pytest
from gymnasium import spaces

from helpers import LSTM, network_for
from mixed_actions import ACTIONS, ORDERS
from rollcast import InputError, Policy
from rollcast.algorithms.dt.actor import DTActor
from rollcast.algorithms.dt.policy import DTPolicy
from rollcast.policy.actor import Actor
from rollcast.policy.actor_critic import ActorCriticPolicy
from rollcast.policy.documents import read_policy
from rollcast.policy.policy import BatchPolicy
from rollcast.serving.handlers import ActHandler
from small_transformers import OBSERVATIONS, transformer

SEEN = np.random.default_rng(0).normal(size=(3, 5, 3)).astype(np.float32)


def policy_of(kind):
    rng = np.random.default_rng(0)
    if kind == "transformer":
        return DTPolicy({"default_policy": DTActor(transformer(ACTIONS))}, rng)
    changes = {"model": LSTM, "frame_stack": 2} if kind == "lstm" else {}
    return ActorCriticPolicy(Actor(*network_for(OBSERVATIONS, ACTIONS, **changes)), rng)


def count_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(a) or original(*a, **k))
    return calls


def test_one_action_for_each_observation():
    policy = policy_of("mlp")
    expected = [policy.compute_single_action(each) for each in SEEN[0]]
    for observations in (SEEN[0], SEEN[0].tolist()):
        np.testing.assert_equal(policy.compute_actions(observations), expected)
    assert policy.compute_actions([]) == []
    sampled = policy.compute_actions([SEEN[0, 0]] * 30, explore=True)
    assert {action["supplier"] for action in sampled} == {1, 2, 3}


@pytest.mark.parametrize("kind", ["lstm", "transformer"])
def test_each_row_has_its_own_episode(monkeypatch, kind):
    policy, states, previous = policy_of(kind), [None] * 5, [None] * 5
    calls = count_calls(monkeypatch, policy.actor, "step")
    for observations in SEEN:
        rewards = [None if state is None else index for index, state in enumerate(states)]
        rows = zip(observations, states, previous, rewards, strict=True)
        expected = [
            policy.compute_single_action(o, s, prev_action=a, prev_reward=r, full_fetch=True)
            for o, s, a, r in rows
        ]
        calls.clear()
        found = policy.compute_actions(
            observations, states, prev_action=previous, prev_reward=rewards, full_fetch=True
        )
        assert len(calls) == 1
        np.testing.assert_equal(list(zip(*found, strict=True)), expected)
        states, previous[1] = [*found[1][:4], None], ACTIONS.sample()


def test_images_take_one_pass_of_the_network(monkeypatch):
    images, model = spaces.Box(0, 255, (8, 8, 3), np.uint8), {"conv_filters": [[4, 3, 2]]}
    actor = Actor(*network_for(images, OBSERVATIONS, model=model))
    policy, seen = ActorCriticPolicy(actor, None), [images.sample() for _ in range(3)]
    expected = [policy.compute_single_action(each) for each in seen]
    calls = count_calls(monkeypatch, actor, "forward")
    np.testing.assert_allclose(policy.compute_actions(seen), expected, rtol=0, atol=1e-5)
    assert len(calls) == 1


@pytest.mark.slow
@pytest.mark.usefixtures("cluster")
def test_a_policy_that_cannot_batch_loops(build, tmp_path):
    algorithm = build(env_to_module_connector=lambda *_, **__: [])
    policy = Policy.load(algorithm.save_to_path(tmp_path), allow_code=True)
    assert not policy.acts_in_batches
    seen = np.random.default_rng(0).normal(size=(8, 4))
    assert policy.compute_actions(seen) == list(map(policy.compute_single_action, seen))
    with pytest.raises(InputError, match="At index 1 of the batch"):
        policy.compute_actions([seen[0], [1]])


@pytest.mark.parametrize(
    ("observations", "options", "message"),
    [
        ({"a": [0, 0, 0]}, {}, "should be a list"),
        ([[0, 0, 0], [0, 0]], {}, r"At index 1 of the batch: The observation has shape \(2,\)"),
        ([[0, 0, 0]] * 2, {"prev_reward": 1}, "`prev_reward` should be a list of 2"),
        ([[0, 0, 0]] * 2, {"state": [None]}, "`state` should be a list of 2"),
        ([[0, 0, 0]], {"action_mask": [[1]]}, "At index 0 .* trained with no masks"),
    ],
)
def test_bad_batches(observations, options, message):
    with pytest.raises(InputError, match=message):
        policy_of("mlp").compute_actions(observations, **options)


def test_the_server_answers_a_batch_with_it(build, tmp_path, monkeypatch):
    saved = build(env=ORDERS, env_config={"source": "info"}, model=LSTM).save_to_path(tmp_path)
    server, calls = (
        ActHandler(read_policy(saved)),
        count_calls(monkeypatch, BatchPolicy, "_steps"),
    )
    masks = [{"supplier": np.eye(3)[index % 3].tolist()} for index in range(70)]
    body = {"observation": np.linspace([-1], [1], 70).tolist(), "action_mask": masks}
    answers = list(server.answer_batch(body))
    assert [len(call[2]) for call in calls] == [64, 6]
    assert [answer["action"]["supplier"] for answer in answers] == [i % 3 + 1 for i in range(70)]
    assert answers[68] == server.answer({name: column[68] for name, column in body.items()})
    masks[68] = {"supplier": [0, 0, 0]}
    with pytest.raises(InputError, match=r"At index 68 of the batch: .* no legal action"):
        list(server.answer_batch(body))
