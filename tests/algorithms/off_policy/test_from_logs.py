"""Learning from a dataset, and going on from there in the env."""

import json

import numpy as np
import pytest

import rollcast
from helpers import ENVS, PIXELS, ROOT, SMALL, history, same_weights
from mixed_actions import ORDERS
from recordings import dial, pick, save_csv, save_npz, save_parquet, table
from replaying import (
    NARROW,
    all_transitions,
    drawn_batches,
    experiment,
    learned,
    modules_of,
    trainer_of,
)
from rollcast import Policy
from rollcast.algorithms import IQL, PPO
from rollcast.api.policies import collect
from rollcast.errors import InputError
from rollcast.experiment import resolve
from rollcast.storage.runs import find_checkpoint

DIAL, DRIFT = f"{ENVS}:Dial", f"{ENVS}:Drift"
STEPS = {
    "obs": np.float32([[1], [2], [3], [10], [11], [20]]),
    "next_obs": np.float32([[2], [3], [4], [11], [12], [21]]),
    "action": np.r_[0, 1, 0, 1, 0, 1],
    "reward": np.r_[1.0, 2, 3, 4, 5, 6],
    "terminated": np.r_[0, 0, 0, 0, 1, 0] > 0,
    "truncated": np.r_[0, 0, 1, 0, 0, 1] > 0,
    "episode_id": np.r_[0, 0, 0, 1, 1, 2],
    "t": np.r_[0, 1, 2, 0, 1, 0],
}
WITH_FINALS = [(1, 2, 1), (2, 3, 1), (3, 4, 1), (10, 11, 1), (11, 12, 0), (20, 21, 1)]
WITHOUT_FINALS = [(1, 2, 1), (2, 3, 1), (10, 11, 1), (11, 11, 0)]


def steps_in(algorithm):
    """Each transition of the data, as the observation, the next one and the latter's discount."""
    found = all_transitions(trainer_of(algorithm).experience.from_data)
    columns = (found.obs["vector"][:, 0], found.next_obs["vector"][:, 0], found.discounts)
    return sorted(zip(*(column.tolist() for column in columns), strict=True))


def recorded(tmp_path, env, name="log.parquet", **env_config):
    collect("random", tmp_path / name, episodes=3, seed=0, env=env, env_config=env_config)
    return str(tmp_path / name)


@pytest.mark.parametrize("save", [save_csv, save_parquet, save_npz])
@pytest.mark.parametrize("order", [np.arange(6), np.r_[2, 5, 4, 0, 3, 1]])
def test_an_episode_ends_in_its_final_observation(small, tmp_path, save, order):
    file = save(tmp_path / "log.npz", pick(STEPS, order))
    assert steps_in(small("IQL", input_=str(file), held_out_fraction=0)) == WITH_FINALS


@pytest.mark.parametrize("name", ["Next Obs 0", "nextObs0", "next-state[0]", "Obs Next 1"])
def test_the_next_observation_is_found_however_its_words_are_joined(small, tmp_path, name):
    steps = {name if key == "next_obs" else key: own.ravel() for key, own in STEPS.items()}
    file = save_csv(tmp_path / "log.csv", steps)
    assert steps_in(small("IQL", input_=str(file), held_out_fraction=0)) == WITH_FINALS


@pytest.mark.parametrize("spoilt", ["absent", "wider"])
def test_without_it_only_a_cut_off_episode_loses_its_last_step(small, tmp_path, caplog, spoilt):
    columns = pick(STEPS, without=["next_obs"])
    if spoilt == "wider":
        columns["next_obs"] = np.ones((6, 2))
    values = {"input_": str(save_csv(tmp_path / "log.csv", columns)), "held_out_fraction": 0}
    assert steps_in(small("IQL", **values)) == WITHOUT_FINALS
    assert ("`next_obs` is not read" in caplog.text) == (spoilt != "absent")
    assert len(steps_in(small("BC", **values))) == 6


@pytest.mark.parametrize("name", ["log.parquet", "log-v0"])
def test_a_recording_keeps_its_final_observations(small, tmp_path, name):
    file = recorded(tmp_path, DRIFT, name)
    found = steps_in(small("IQL", input_=file, env=DRIFT))
    assert [len(found), len({after for _, after, _ in found})] == [90, 90]
    assert all(before != after and discount for before, after, discount in found)


def test_done_at_the_time_limit_is_no_termination(small, tmp_path, caplog):
    columns = pick(STEPS, without=["terminated", "truncated"]) | {"done": np.r_[0, 0, 1, 0, 1, 1]}
    values = {"env": f"{ENVS}:Counter", "max_episode_steps": 3}
    found = steps_in(small("IQL", input_=str(save_npz(tmp_path / "log.npz", columns)), **values))
    assert [discount for *_, discount in found] == [1, 1, 1, 1, 0, 0]
    assert "the env's time limit" in caplog.text


@pytest.mark.parametrize(
    ("name", "env", "env_config", "changes"),
    [
        ("IQL", f"{ENVS}:Camera", {}, PIXELS | {"normalize_observations": True}),
        ("IQL", f"{ENVS}:Locks", {"sizes": [4], "source": "observation"}, {"n_step": 2}),
        ("BC", ORDERS, {"source": "observation"}, {"normalize_rewards": True}),
        ("BC", f"{ENVS}:Nested", {}, {}),
    ],
)
def test_any_observation_is_learned_and_resumed(small, tmp_path, name, env, env_config, changes):
    data = {"input_": recorded(tmp_path, env, **env_config), "held_out_fraction": 0.3}
    algorithm = small(
        name, env=env, env_config=env_config, evaluation_duration=1, **data, **changes
    )
    assert 0 < abs(algorithm.train()["held_out_loss"]) < 100
    resumed = type(algorithm).from_checkpoint(algorithm.save_to_path(tmp_path / "saved"))
    for each in (algorithm, resumed):
        each.train()
    assert same_weights(learned(resumed), learned(algorithm))
    assert resumed.evaluate() == algorithm.evaluate()


def test_the_normalisers_are_those_of_the_data(small, tmp_path):
    values = {"normalize_observations": True, "normalize_rewards": True, "held_out_fraction": 0}
    algorithm = small("BC", input_=str(save_npz(tmp_path / "log.npz", STEPS)), gamma=0.5, **values)
    found = algorithm.get_state()["policy"]["normalizers"]
    assert found["observations"]["variance"] == pytest.approx([STEPS["obs"].var()])
    assert found["returns"]["variance"] == pytest.approx(np.var([1, 2.5, 4.25, 4, 7, 6]))
    algorithm.reconfigure(algorithm.config.settings().replace(reward_scale=10.0, gamma=0.0))
    found = algorithm.get_state()["policy"]["normalizers"]
    assert found["returns"]["variance"] == pytest.approx(np.var(10 * STEPS["reward"]))


def test_searched_schedules_get_their_length_from_the_updates(tmp_path):
    ramps = [{"schedule": "linear", "start": start} for start in (0.1, 0.2)]
    data, stop = str(save_npz(tmp_path / "log.npz", STEPS)), {"updates": 100}
    spec, _ = resolve.load(
        experiment("BC", {"lr": {"grid_search": ramps}}, data=data, stop=stop), {}
    )
    assert [ramp["env_steps"] for ramp in spec.values["config"]["lr"]["grid_search"]] == [800, 800]


def test_each_policy_in_the_data_gets_a_network(small, tmp_path):
    columns = table([4, 4]) | {"policy_id": np.repeat(["left", "right"], 4)}
    columns["action"] = np.r_[0, 0, 0, 1, 1, 1, 1, 0]
    values = {"input_": str(save_csv(tmp_path / "log.csv", columns)), "actor_lr": 0.05}
    algorithm = small("IQL", **values, normalize_observations=True, beta=0)
    for _ in range(8):
        algorithm.train()
    saved = algorithm.save_to_path(tmp_path / "saved")
    policy = Policy.load(saved)
    for name, row in (("left", 0), ("right", 4)):
        found = policy.compute_single_action(columns["obs"][row], policy_id=name)
        assert found == columns["action"][row]
    assert same_weights(learned(IQL.from_checkpoint(saved)), learned(algorithm))


def test_agents_that_were_cloned_play_together(cli, tmp_path):
    env = f"{ROOT}/tests/support/agent_envs.py:Signal"
    values = experiment("BC", env=env, data=recorded(tmp_path, env), stop={"iterations": 1})
    rollcast.train(values, out=tmp_path / "run", local=True, progress=False)
    assert cli("inspect", find_checkpoint(tmp_path / "run", "latest")).status == 0
    assert len(json.loads(cli("evaluate", "run", "--json").out)["agent_returns"]) == 3


@pytest.mark.parametrize("online", ["PPO", "SAC"])
def test_the_first_online_evaluation_is_the_offline_policys(tmp_path, online):
    shared = {"env": DRIFT, "normalize_observations": True, "evaluation_interval": 1}
    shared |= {"evaluation_duration": 2, "normalize_rewards": True}
    offline = experiment("BC" if online == "PPO" else "IQL", shared, data=recorded(tmp_path, DRIFT))
    offline["stop"] = {"iterations": 1}
    rollcast.train(offline, out=tmp_path / "offline", local=True, progress=False)
    values = experiment("SAC", shared, init_from=str(tmp_path / "offline"), stop={"iterations": 1})
    if online == "PPO":
        config = {key: value for key, value in (SMALL | shared).items() if key != "env"}
        values |= {"run": "PPO", "config": config | {"model": NARROW}}
    rollcast.train(values, out=tmp_path / "online", local=True, progress=False)
    (before,), (after,) = history(tmp_path / "offline"), history(tmp_path / "online")
    key = "evaluation/env_runners/episode_return_mean"
    assert after[f"initial_{key}"] == before[key] != after[key]


def test_sac_takes_over_iqls_critics_or_says_why_not(small, tmp_path, caplog):
    iql = small("IQL", input_=recorded(tmp_path, DRIFT), held_out_fraction=0)
    iql.train()
    saved, sac = iql.save_to_path(tmp_path / "saved"), small("SAC", reward_scale=2.0)
    sac.init_from(saved)
    assert same_weights(modules_of(sac)["critics"], modules_of(iql)["critics"])
    (target,) = trainer_of(sac).state()["targets"]["weights"]
    assert same_weights(target, modules_of(iql)["critics"])
    assert "on another scale" in caplog.text
    with pytest.raises(InputError, match="`q_model_config.fcnet_activation` relu.*carry"):
        small("SAC", q_model_config=NARROW | {"fcnet_activation": "tanh"}).init_from(saved)
    model = NARROW | {"fcnet_activation": "relu", "squash_actions": True, "free_log_std": False}
    ppo = PPO(SMALL | {"env": DRIFT, "model": model})
    ppo.init_from(saved)  # it keeps its own critic
    assert np.array_equal(*(each.compute_single_action([1, 2, 3]) for each in (ppo, iql)))


def test_actions_whose_bounds_were_guessed_get_a_notice(small, tmp_path, caplog):
    columns = dial(box=True)
    columns["action"] = columns["action"] / 2
    iql = small("IQL", input_=str(save_npz(tmp_path / "log.npz", columns)))
    small("SAC", env=DIAL, env_config={"box": True}).init_from(iql.save_to_path(tmp_path / "saved"))
    assert "Its actions are now scaled to Box(0.0, 2.0" in caplog.text


@pytest.mark.parametrize("name", ["SAC", "DQN"])
def test_data_fills_its_share_of_each_batch_and_must_not_change(small, tmp_path, name):
    file = save_npz(tmp_path / "log.npz", STEPS | {"reward": np.full(6, -5.0)})
    values = {"env": f"{ENVS}:Counter", "input_": str(file), "offline_fraction": 0.15}
    algorithm = small(name, **values)
    algorithm.train()
    (normalizers,) = algorithm._driver.state.normalizers().values()
    drawn = drawn_batches(trainer_of(algorithm).experience, 3, normalizers)
    assert drawn["rewards"].tolist() == [[1] * 6 + [-5] * 2] * 3
    state = algorithm.get_state()
    save_npz(file, STEPS | {"reward": np.full(6, -5.0), "next_obs": STEPS["next_obs"] + 1})
    with pytest.raises(InputError, match="not what the checkpoint was trained on"):
        type(algorithm).from_state(state)


def test_an_action_that_its_mask_forbids_is_refused(small, tmp_path):
    columns = pick(STEPS, without=["obs", "next_obs"])
    columns |= {"obs/x": STEPS["obs"], "obs/action_mask": np.tile([1, 0], (6, 1))}
    algorithm = small(
        "BC", input_=str(save_npz(tmp_path / "log.npz", columns)), held_out_fraction=0
    )
    with pytest.raises(InputError, match="Episode 1 of the data takes an action at step 2"):
        algorithm.train()


def test_rllibs_public_data_is_read_whole(small, public):
    values = {"env": "Pendulum-v1", "actions_in_input_normalized": True}
    algorithm = small("IQL", input_=f"{public}/rllib/pendulum/*expert*.zip", **values)
    found = all_transitions(trainer_of(algorithm).experience.from_data)
    assert found.discounts.tolist() == [1] * 10_000
    assert found.rewards.sum() / 50 == pytest.approx(-174.7, abs=0.05)
