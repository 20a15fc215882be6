"""Dict, Tuple and integer-Box actions in PPO."""

import math

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import LSTM, needs_compiler, network_for, same_weights, weights_of
from loops import learning, rng
from mixed_actions import ACTIONS, ORDERS, Orders, action_spaces
from rollcast import InputError, Policy
from rollcast.envs.steps import checked_step
from rollcast.policy.actor import Actor
from rollcast.policy.documents import read_policy
from rollcast.policy.onnx.export import export
from rollcast.preprocessing.action_spaces import action_parts, flatten_action, unflatten_action
from rollcast.preprocessing.masks import ILLEGAL, MaskReader, can_be_masked
from rollcast.random_streams import Random, fold_in
from rollcast.serving.handlers import ActHandler

CUE = spaces.Box(-1, 1, (1,))
FEW = settings(max_examples=40, deadline=None, database=None)


def test_log_probability_entropy_and_kl_by_hand():
    amount = spaces.Box(3, 4, (1,), np.int32)
    space = spaces.Tuple([spaces.Discrete(2), spaces.Dict(x=CUE, n=amount), spaces.MultiBinary(1)])
    head = network_for(CUE, space, model={"free_log_std": False})[1].head
    ln = math.log
    # (1/4, 3/4); N(1, 2²); (4/5, 1/5); a bit that is 1 with probability 2/3
    new = head.distribution(torch.tensor([[0, ln(3), 1, ln(2), ln(4), 0, ln(2)]]))
    old = head.distribution(torch.zeros(1, 7))  # fair choices, and N(0, 1)
    action = np.float32([[1, 3, 1, 0]])
    density = math.exp(-0.5) / (2 * math.sqrt(2 * math.pi))
    expected = ln(3 / 4 * density * 1 / 5 * 1 / 3)
    assert new.log_prob(torch.from_numpy(action)).item() == pytest.approx(expected)
    assert new.entropy().item() == pytest.approx(0.562335 + 2.112086 + 0.500402 + 0.636514)
    kl = ln(4 / 3) / 2 + (ln(2) + 2 / 8 - 1 / 2) + ln(25 / 16) / 2 + ln(9 / 8) / 2
    assert new.kl_from(old.inputs()).item() == pytest.approx(kl)
    taken = unflatten_action(space, head.to_env(action)[0])
    np.testing.assert_equal(taken, (1, {"x": [1], "n": [4]}, [0]))


@FEW
@given(action_spaces)
def test_an_action_is_the_same_after_flattening(space):
    action = space.sample()
    again = unflatten_action(space, flatten_action(space, action))
    assert space.contains(again)
    np.testing.assert_equal(again, action)


@FEW
@given(action_spaces, st.booleans())
def test_any_space_is_sampled_as_it_is_learned_and_obeys_its_mask(space, free_log_std):
    head = network_for(CUE, space, model={"free_log_std": free_log_std})[1].head
    random, rows = rng(), 4000
    outputs = random.normal(size=head.linear.out_features).astype(np.float32)
    if can_be_masked(space):
        masks = MaskReader(space, "mask", free_log_std)
        sizes = [size for part in action_parts(space) for size in part.sizes]
        legal = masks(np.concatenate([random.permutation(size) < 2 for size in sizes]))
        outputs = np.where(legal, outputs, ILLEGAL)
        drawn = masks.draw(legal, random, space.sample())
        assert space.contains(drawn)
        assert masks.allows(legal, flatten_action(space, drawn))
    outputs = np.tile(outputs, (rows, 1))
    actions = head.sample(outputs, head.noise(random, (rows,)))
    distribution = head.distribution(torch.from_numpy(outputs))
    surprise = -distribution.log_prob(torch.from_numpy(actions)).detach()
    error = (surprise.mean() - distribution.entropy()[0]).abs()
    assert error <= 6 * surprise.std() / math.sqrt(rows) + 1e-5
    assert distribution.kl_from(distribution.inputs()).abs().max() < 1e-5
    for flat in head.to_env(actions[:20]).reshape(20, -1):
        assert space.contains(unflatten_action(space, flat))
        assert not can_be_masked(space) or masks.allows(legal, flat)
    drawn = head.sample(
        torch.from_numpy(outputs), head.draw(Random(fold_in(0, torch.arange(rows))))
    )
    surprise = -distribution.log_prob(drawn).detach()
    error = (surprise.mean() - distribution.entropy()[0]).abs()
    assert error <= 6 * surprise.std() / math.sqrt(rows) + 1e-5


def test_the_forms_of_a_mask():
    read, amounts = MaskReader(ACTIONS, "mask"), [[1, 0, 0, 0], [0, 0, 1, 1]]
    whole = [1, 0, 1, 0, 1, 1, 0, 0, 0, 0, 0, 1, 1]  # the price and the bit are always legal
    for mask in (
        [0, 1, 0, *amounts[0], *amounts[1]],
        {"price": None, "supplier": [0, 1, 0], "order": (None, amounts)},
        {"order": [np.ravel(amounts)], "supplier": np.array([False, True, False])},
    ):
        assert read(mask).tolist() == whole
    assert read({"supplier": [0, 1, 0]}).tolist() == whole[:5] + [1] * 8


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ({"suplier": [1, 1, 1]}, r"has a part \['suplier'\], but the action has only"),
        ({"price": [1]}, r"has a part \['price'\], but Box.* takes no mask"),
        ({"supplier": [1, 1]}, r"shape \(2,\) in \['supplier'\], but there are 3 actions"),
        ({"supplier": [1, 2, 1]}, "values of 0 or 1"),
        ({"order": (None, None, None)}, r"3 parts in \['order'\], but the action has 2"),
        ({"supplier": [0, 0, 0]}, r"no legal action for `action\['supplier'\]`"),
        ({"order": [[1] * 4 + [0] * 4]}, r"for part 1 of `action\['order'\]\[1\]`"),
        ([1] * 13, "there are 11 actions"),
        (None, "should be 11 values of 0 or 1"),
    ],
)
def test_bad_masks(mask, message):
    read = MaskReader(ACTIONS, "mask")
    with pytest.raises(InputError, match=message):
        read.require_a_legal_action(read(mask))


def test_the_previous_action_is_one_hot_or_scaled():
    memory = Actor(*network_for(CUE, ACTIONS, model=LSTM)).memory
    expected = [0.5, 0, 1, 0, 1, 1, 1 / 3]
    assert memory.encode_actions(Orders.best(1), ()) == pytest.approx(expected)
    assert memory.encode_actions(np.array([[3.0, 2, 1, 5, 4]]), (1,))[0] == pytest.approx(expected)


def test_ppo_learns_every_part(build):
    algorithm = build(env=ORDERS, lr=0.01, gamma=0, train_batch_size_per_learner=256, num_epochs=4)
    for _ in range(12):
        algorithm.train()
    for cue in (-0.75, 0.75):
        action = flatten_action(ACTIONS, algorithm.compute_single_action([cue]))
        assert action == pytest.approx(flatten_action(ACTIONS, Orders.best(cue)), abs=0.4)


def test_resuming_is_exact_with_masks_an_lstm_curiosity_and_subprocesses(build, tmp_path, caplog):
    changes = {"env": ORDERS, "env_config": {"source": "method"}, "num_envs_per_env_runner": 2}
    changes |= {
        "model": LSTM | {"free_log_std": False},
        "use_kl_loss": True,
        "curiosity": {"weight": 0.1},
    }
    unbroken = build(**changes)
    subprocesses = build(**changes, gym_env_vectorize_mode="async")
    unbroken.train()
    subprocesses.train()
    resumed = build(subprocesses.save_to_path(tmp_path))
    expected, found = unbroken.train(), resumed.train()
    assert same_weights(weights_of(resumed), weights_of(unbroken))
    assert found["learners"]["curiosity"]
    np.testing.assert_equal(found["learners"], expected["learners"])
    assert "restarted" not in caplog.text


@needs_compiler
@pytest.mark.slow
def test_the_compiled_step_equals_the_plain_one():
    changes = {"env": ORDERS, "env_config": {"source": "info"}, "use_kl_loss": True}
    weights = []
    for compiles in (False, True):
        trainer, rollout = learning(**changes, entropy_coeff=0.01, compile=compiles)
        trainer.learn(rollout, 0, rng())
        assert trainer.step.compiles_loss == compiles
        weights.append(trainer.optimizer.weights)
    torch.testing.assert_close(*weights, rtol=0, atol=1e-5)


@pytest.mark.parametrize("source", ["observation", pytest.param("info", marks=pytest.mark.slow)])
def test_evaluation_a_policy_the_server_and_onnx_agree(build, tmp_path, source):
    taken = []

    class Spied(Orders):
        def reset(self, **options):
            taken.clear()
            return super().reset(seed=0)

        def step(self, action):
            taken.append(flatten_action(ACTIONS, action))
            return super().step(action)

    algorithm = build(env=Spied, env_config={"source": source}, model=LSTM, evaluation_duration=1)
    weights = algorithm.get_weights()
    for weight in weights["default_policy"].values():  # a new policy always does the same
        weight += 0.5 * rng().standard_normal(weight.shape, np.float32)
    algorithm.set_weights(weights)
    algorithm.evaluate()
    assert len(np.unique(np.array(taken)[:, 1:], axis=0)) > 1

    saved = algorithm.save_to_path(tmp_path / "saved")
    policy, server = Policy.load(saved), ActHandler(read_policy(saved))
    names = export(policy, tmp_path / "policy.onnx")["outputs"]
    assert names[:4] == ["action.price", "action.supplier", "action.order.0", "action.order.1"]
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    types = {
        each.name: np.int64 if "int" in each.type else np.float32 for each in session.get_inputs()
    }
    feeds = {each.name: np.zeros((1, *each.shape[1:])) for each in session.get_inputs()}
    env, episode, state, reward = Orders(source), policy.start_episode(), None, 0.0
    observation, info = env.reset(seed=0)
    for expected in taken:
        mask = info.get("action_mask")
        action = episode.act(observation, reward, action_mask=mask)
        np.testing.assert_array_equal(flatten_action(ACTIONS, action), expected)

        request = {"observation": observation, "reward": reward, "action_mask": mask}
        answer = server.answer(request | {"state": state})
        price, supplier, rush, *amounts = expected.tolist()
        assert answer["action"] == {
            "price": [price],
            "supplier": supplier,
            "order": [[rush], amounts],
        }
        state = answer["state"]

        inputs = {"reward": reward, "observation": observation, "observation.cue": [env.cue]}
        inputs["action_mask"] = np.concatenate([env.suppliers, *env.amounts])
        inputs["observation.action_mask.supplier"] = env.suppliers
        inputs["observation.action_mask.order.0"] = env.amounts
        feeds |= {name: [value] for name, value in inputs.items() if name in types}
        outputs = session.run(None, {k: np.array(v, types[k]) for k, v in feeds.items()})
        assert np.concatenate(outputs[:4], axis=None) == pytest.approx(expected, abs=1e-5)
        feeds |= {k.removeprefix("next_"): v for k, v in zip(names[4:], outputs[4:], strict=True)}
        observation, reward, _, _, info = checked_step(env, action, "Orders")


def test_no_op_starts_are_refused(build):
    with pytest.raises(InputError, match="`noop_max` has no no-op"):
        build(env=ORDERS, noop_max=2)
