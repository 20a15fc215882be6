import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from rollcast import InputError
from rollcast.envs.builtin.expressions import Kind, Node, Truth, draw_problem

EDITING = "rollcast/ExpressionEditing-v0"
UP, LEFT, RIGHT, FALSE, TRUE, AND, OR, XOR, DONE = range(9)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in gym.registry if name.startswith("rollcast/")),
        (EDITING, {"observation": "flat", "use_done": True, "depth": 5}),
    ],
)
def test_gymnasiums_checker(name, options):
    with warnings.catch_warnings(action="error"):
        warnings.filterwarnings("ignore", message=".*(symmetric and normalized|pkg_resources)")
        check_env(gym.make(name, **options).unwrapped)


@pytest.mark.parametrize(("name", "kept"), [("CartPole", [0, 2]), ("Pendulum", [0, 1])])
def test_only_the_velocities_are_hidden(name, kept):
    hidden, whole = gym.make(f"rollcast/{name}NoVelocity-v0"), gym.make(f"{name}-v1")
    action = whole.action_space.sample()
    assert np.array_equal(hidden.reset(seed=1)[0], whole.reset(seed=1)[0][kept])
    assert np.array_equal(hidden.step(action)[0], whole.step(action)[0][kept])
    assert hidden.spec.max_episode_steps == whole.spec.max_episode_steps


@pytest.mark.parametrize("recalls", [True, False])
def test_cue_recall_pays_for_the_cue_alone(recalls):
    env = gym.make("rollcast/CueRecall-v0", delay=2)
    for seed in range(10):
        observation, _ = env.reset(seed=seed)
        signs = [observation["sign"]]
        for _ in range(3):
            observation, *_ = env.step(observation["action_mask"].argmax())
            signs.append(observation["sign"])
        assert signs[1:] == [6, 6, 7]
        legal = np.flatnonzero(observation["action_mask"])
        assert env.step(signs[0] if recalls else legal[legal != signs[0]][0])[1:3] == (
            recalls,
            True,
        )
    mask = env.reset(seed=0)[0]["action_mask"]
    assert env.step(mask.argmin())[1:] == (-1, True, False, {"success": False, "illegal": True})


def test_following_the_ball_always_catches_it():
    env = gym.make("rollcast/Catch-v0")
    for seed in range(20):
        frame, _ = env.reset(seed=seed)
        for _ in range(7):
            ball, paddle = ((frame[..., colour] == 255).any(0).argmax() for colour in (0, 2))
            frame, reward, is_over, *_ = env.step(np.sign(ball - paddle))
        assert (reward, is_over) == (1, True)


def test_values_and_demands_by_hand():
    x, y, hole = Node(Kind.VARIABLE), Node(Kind.VARIABLE, variable=1), Node(Kind.HOLE)
    body = Node(Kind.XOR, [Node(Kind.AND, [x, hole]), y])
    assert str(body) == "((x and ?) xor y)"
    value = body.evaluate([Truth.of(0b11110000), Truth.of(0b11001100)])
    assert value == Truth(true=0b00001100, false=0b00000011)
    body.demand(Truth.of(0b01101100))
    assert hole.wanted == Truth(true=0b10100000, false=0b01010000)


def test_held_out_problems_never_appear_in_training():
    rng = np.random.default_rng(0)
    seen, held_out = ({str(draw_problem(rng, 1, own).body) for _ in range(1500)} for own in (0, 1))
    assert len(held_out) > 100
    assert not seen & held_out


def walk_to_the_hole(env, seed):
    observation, _ = env.reset(seed=seed)
    node, steps = env.unwrapped.problem.body, 0
    while node.kind != Kind.HOLE:
        side = "?" in str(node.children[1])
        node, steps, (observation, *_) = node.children[side], steps + 1, env.step(LEFT + side)
    assert observation["tree"].nodes[observation["cursor"], Kind.HOLE] == 1
    return observation["action_mask"], steps


@pytest.mark.parametrize("depth", [1, 4, 9])
def test_one_edit_at_the_hole_solves_every_problem_and_most_edits_do_not(depth):
    env, rewards = gym.make(EDITING, depth=depth), []
    for seed in range(20):
        mask, steps = walk_to_the_hole(env, seed)
        rewards.append([])
        for edit in np.flatnonzero(mask)[np.flatnonzero(mask) >= FALSE]:
            walk_to_the_hole(env, seed)
            rewards[-1].append(env.step(edit)[1])
        assert (steps, max(rewards[-1])) == (depth, 1)
    assert np.concatenate(rewards).mean() < 0.3


def test_legal_edits_change_something_and_illegal_ones_nothing():
    env, rng = (
        gym.make(EDITING, render_mode="ansi", use_done=True, max_episode_steps=-1),
        np.random.default_rng(0),
    )
    for seed in range(10):
        observation, _ = env.reset(seed=seed)
        for action in rng.choice([*range(DONE), 9, 10, 11], 60):
            before, is_legal = (
                (env.render(), observation["cursor"]),
                observation["action_mask"][action],
            )
            observation, *_ = env.step(action)
            assert observation in env.observation_space
            assert ((env.render(), observation["cursor"]) != before) == is_legal
            assert observation["action_mask"][-1] <= (observation["action_nodes"][-1] >= 0)


def test_with_done_only_saying_so_ends_the_episode():
    env, endings = gym.make(EDITING, use_done=True), set()
    for edit in (FALSE, TRUE, AND, OR, XOR, 9, 10, 11):
        walk_to_the_hole(env, 0)
        assert env.step(edit)[1:3] == (0, False)
        endings.add(env.step(DONE)[1:3])
    assert endings == {(0, True), (1, True)}


@pytest.mark.parametrize("options", [{"depth": 0}, {"depth": 99}, {"observation": "table"}])
def test_bad_options_are_named(options):
    with pytest.raises(InputError, match=f"`env_config.{min(options)}`"):
        gym.make(EDITING, **options)
