"""What `serve --log` writes is a dataset, however the feedback comes."""

import datetime
import json
import shutil
import threading

import numpy as np
import pytest

import replaying
import shop_logs
from helpers import latest_weights, same_weights
from logging_servers import Server, decisions_in, steps_in
from recordings import opened
from rollcast import Policy
from rollcast.algorithms import DT
from rollcast.data import sources
from rollcast.data.training_set import choose_spaces, training_sets
from rollcast.errors import InputError
from rollcast.experiment import resolve
from rollcast.policy.documents import read_policy
from rollcast.settings import yaml_io
from rollcast.settings.caches import cache_folder
from rollcast.settings.data import DataSettings
from rollcast.settings.sections import OfflineDataSettings
from servers import as_json, wait_until


def probabilities_in(folder):
    dataset, settings = opened(folder), OfflineDataSettings()
    (own,) = training_sets(dataset, settings, choose_spaces(dataset, settings, None)).values()
    return own.action_probs(own.trained_on)


def test_a_decision_is_a_row(start, folder, trained):
    with start() as server:
        single = server.act(100, "../../x", t=0)
        batch = server.post("/act", observation=[[1, 2, 3]] * 2, episode_id=[7, None], explore=True)
        assert server.client.post("/act", json={"observation": [[1, 2, 3], [1]]}).status_code == 422
        server.served.switch_to(read_policy(trained("mlp").path) | {"checkpoint": "second"})
        server.act(5)
    rows = decisions_in(folder)
    assert rows["decision_id"][:3] == [single["decision_id"], *batch["decision_id"]]
    assert rows["episode_id"] == ["../../x", "7", None, "e"]
    assert rows["obs"] == [[100, 0, 0], [1, 2, 3], [1, 2, 3], [5, 0, 0]]
    assert rows["action"][:3] == [single["action"], *batch["action"]]
    assert [each is None for each in rows["action_prob"]] == [True, False, False, True]
    assert rows["checkpoint"] == ["first"] * 3 + ["second"]
    assert abs(datetime.datetime.now(datetime.UTC) - rows["time"][0]).total_seconds() < 600
    assert [each.name for each in folder.parent.iterdir()] == ["log"]


def test_feedback_may_come_late_twice_out_of_order_elsewhere_and_after_a_restart(start, folder):
    with start() as first, start() as second:
        names = [(first, second)[n % 2].act(n)["decision_id"] for n in range(4)]
        first.feedback(decision_id=names[3], terminated=True)
        for server in (first, second):
            server.feedback(decision_id=names[:0:-1], reward=[13, 12, 11])
    with start() as third:
        third.feedback(decision_id=names[0], reward=10)
    assert steps_in(folder) == [[(0, 10), (1, 11), (2, 12), (3, 13), "terminated"]]
    assert sorted(each.name for each in (folder / "writers").iterdir()) == ["0", "1"]


def test_each_way_to_send_a_reward(start, folder, caplog):
    with start() as server:
        server.act(0, "with act")
        server.act(10, "latest")
        server.act(1, "with act", reward=1)
        server.feedback(episode_id="with act", reward=2, truncated=True, next_observation=[2, 0, 0])
        for _ in range(2):
            server.feedback(episode_id="latest", reward=3)
        server.act(11, "latest", reward=3)
        server.feedback(episode_id="latest", reward=4)
        server.feedback(episode_id="latest", terminated=True)
        server.act(12, "latest")  # the id is used again
        server.feedback(episode_id="latest", reward=5)
        for mark, t in [(21, 1), (20, 0), (99, 2), (22, 2)]:  # out of order, and asked again
            server.act(mark, 5, t=t)
        server.feedback(episode_id=["5"] * 3, t=[2, 0, 1], reward=[8, 6, 7])
        server.act(30, 5, t=0)
        server.feedback(episode_id=5, t=0, reward=9, terminated=True)
    assert steps_in(folder) == [
        [(0, 1), (1, 2), "truncated"],
        [(10, 3), (11, 4), "terminated"],
        [(12, 5), "open"],
        [(20, 6), (21, 7), (22, 8), "open"],
        [(30, 9), "terminated"],
    ]
    episodes = opened(folder).policies["default_policy"]
    assert episodes.summary.has_final_observation.tolist() == [True, False, False, False, False]
    assert episodes.files.final_observations(np.array([0])).tolist() == [[2, 0, 0]]
    assert not caplog.text


def test_a_missing_reward_is_no_zero(start, folder, caplog):
    with start() as server:
        names = [server.act(n)["decision_id"] for n in range(5)]
        server.settle()
        with pytest.raises(InputError, match="5 decisions, and no episode whose first step has a"):
            opened(folder)
        server.feedback(decision_id=names[:4], reward=[1, None, 3, 4], truncated=False)
    assert steps_in(folder) == [[(0, 1), "open"]]
    files = opened(folder).policies["default_policy"].files
    assert files.final_observations(np.array([0])).tolist() == [[1, 0, 0]]
    assert "1 of 5 decisions have no reward" in caplog.text
    assert "1 episodes are waiting" in caplog.text
    assert "2 decisions are left out, since an earlier step" in caplog.text
    assert steps_in(folder, missing_reward=-1) == [[(0, 1), (1, -1), (2, 3), (3, 4), "open"]]
    assert [(2, 3), (3, 4)] in [each[:-1] for each in steps_in(folder, horizon=2)]


def test_a_missing_step_is_not_bridged(start, folder):
    with start() as server:
        for t in (0, 1, 3):
            server.act(t, t=t, reward=100 + t if t else None)
        server.feedback(episode_id="e", reward=1, terminated=True)
        server.act(50, "began before the log", t=7)
        server.feedback(episode_id="began before the log", reward=1, terminated=True)
    assert steps_in(folder) == [[(0, 101), "open"]]


def test_without_an_episode_a_decision_is_one_of_its_own(start, folder, caplog):
    with start() as server:
        names = [server.act(n, None, reward=9)["decision_id"] for n in range(3)]
        server.feedback(decision_id=[names[0], names[0], names[2]], reward=[1, 2, 3])
        server.feedback(episode_id="unknown", reward=1)
    assert steps_in(folder) == [[(0, 2), "terminated"], [(2, 3), "terminated"]]
    for notice in ("3 decisions have no `episode_id`", "1 decisions got rewards that", "1 pieces"):
        assert notice in caplog.text


def test_the_dataset_has_the_action_that_the_env_got(start, folder):
    with start(random_actions=1) as server:
        first = server.act(0)["action"]
        server.act(1, reward=0, prev_action=first)
        server.act(2, reward=0, prev_action=[11, 12])
        server.feedback(episode_id="e", reward=0, action=[13, 14], terminated=True)
    assert opened(folder).policies["default_policy"][0].actions.tolist() == [
        first,
        [11, 12],
        [13, 14],
    ]
    np.testing.assert_allclose(probabilities_in(folder), [0.01, np.nan, np.nan])


def test_random_actions_obey_masks_and_are_logged_with_their_probability(start, folder, trained):
    seen = {"x": [0.5, -0.5], "action_mask": [[1, 0, 1], [0, 1, 1, 0]]}
    greedy = Policy.load(trained("masked_parts").path).compute_single_action(seen).tolist()
    with start("masked_parts", random_actions=0.4) as server:
        answer = server.post("/act", observation=[seen] * 1000)
        server.feedback(decision_id=answer["decision_id"], reward=[0] * 1000)
    assert set(map(tuple, answer["action"])) == {(0, 1), (0, 2), (2, 1), (2, 2)}
    assert answer["action"].count(greedy) == pytest.approx(700, abs=80)
    expected = [0.7 if action == greedy else 0.1 for action in answer["action"]]
    np.testing.assert_allclose(probabilities_in(folder), expected)


@pytest.mark.parametrize("kind", ["lstm", pytest.param("transformer", marks=pytest.mark.slow)])
def test_a_policy_remembers_the_random_action_and_not_its_own(kind, start, trained):
    first = start(kind, random_actions=1).act(100)
    second = start(kind).act(101, state=first["state"], reward=1)
    expected = []
    for previous in (first["action"], None):
        episode = Policy.load(trained(kind).path).start_episode()
        episode.act([100, 0, 0])
        expected.append(episode.act([101, 0, 0], 1, prev_action=previous).tolist())
    assert second["action"] == expected[0] != expected[1]


@pytest.mark.parametrize(
    "kind",
    ["nested", *(pytest.param(k, marks=pytest.mark.slow) for k in ("pixels", "taxi", "cloning"))],
)
def test_the_log_states_the_policys_spaces(kind, start, folder, trained):
    env, answer = trained(kind).env, {"state": None}
    seen, info = env.reset(seed=0)
    mask = {"action_mask": as_json(info["action_mask"])} if kind == "taxi" else {}
    with start(kind) as server:
        for name in "aab":
            fields = {"observation": as_json(seen), "episode_id": name, "explore": True, **mask}
            answer = server.post("/act", **fields)
            server.feedback(decision_id=answer["decision_id"], reward=1)
        server.feedback(episode_id="b", truncated=True, next_observation=as_json(seen))
    dataset = opened(folder)
    found = choose_spaces(dataset, OfflineDataSettings(), None)["default_policy"]
    assert found == (env.observation_space, env.action_space)
    assert dataset.policies["default_policy"].summary.lengths.tolist() == [2, 1]
    assert (probabilities_in(folder) > 0).all()


def play(server, episodes, first=0):
    names = list(range(first, first + episodes))
    for t in range(3):
        seen = [[100 + name, t, 100] for name in names]
        server.post("/act", observation=seen, episode_id=names, reward=[t] * episodes, explore=True)
    server.feedback(episode_id=names, reward=[1] * episodes, terminated=True)


@pytest.mark.slow
def test_a_run_resumes_on_the_log_as_it_was(start, folder, cli, tmp_path):
    server = start()
    play(server, 12)
    server.settle()
    values = replaying.experiment("BC", data={"paths": str(folder)}, stop={"iterations": 2})
    (tmp_path / "bc.yaml").write_text(yaml_io.dumps(values))
    for name, iterations in (("whole", 2), ("broken", 1)):
        done = cli("train", "bc.yaml", f"stop.iterations={iterations}", "--out", name)
        assert done.status == 0, done.err
    for first in range(20, 40, 2):  # enough to merge the files that the run has read
        play(server, 2, first)
        server.settle()
    wait_until(lambda: not list(folder.glob("decisions/*/*/*1-*01.parquet")), 10)
    shutil.rmtree(cache_folder("datasets"))
    done = cli("resume", "broken", "stop.iterations=2")
    assert done.status == 0, done.err
    assert same_weights(latest_weights(tmp_path / "whole"), latest_weights(tmp_path / "broken"))
    assert (
        json.loads(cli("inspect", folder, "--json").out)["policies"]["default_policy"]["episodes"]
        == 32
    )


def test_an_experiment_and_an_algorithm_fix_how_far_they_read(start, folder, small):
    server = start()
    play(server, 12)
    server.settle()
    methods = {"bc": {}, "iql": {"run": "IQL"}}
    values = replaying.experiment("BC", data={"paths": str(folder)}, methods=methods)
    spec, _ = resolve.load(values, {})
    algorithm = small("BC", input_config={"paths": str(folder)})
    play(server, 2, first=12)
    server.settle()
    fixed = [cell.values["data"] for cell in spec.cells.values()]
    fixed.append(algorithm.get_state()["policy"]["trained_with"]["settings"]["input_config"])
    for data in fixed:
        assert len(steps_in(folder, log_positions=data["log_positions"])) == 12
    values = replaying.experiment("BC", data=fixed[0])
    again, _ = resolve.load(values, {("data", "log_positions"): None})
    assert len(steps_in(folder, log_positions=again.values["data"]["log_positions"])) == 14


@pytest.mark.parametrize("name", ["BC", pytest.param("DT", marks=pytest.mark.slow)])
def test_named_columns_and_texts_go_the_whole_way_round(name, folder, tmp_path, small):
    old = shop_logs.save(tmp_path / "old.csv", shop_logs.shop_rows())
    data = {"paths": [str(old)], **shop_logs.READING}
    if name == "BC":
        learned = small("BC", input_config=data)
    else:
        learned = DT({"input_config": data, "embed_dim": 8, "num_heads": 2})
    seen = [{"weather": "rain", "stock": 0.1}, {"stock": 2, "weather": "sun"}]
    with Server(learned.save_to_path(tmp_path / "saved"), folder, random_actions=0.5) as server:
        columns = server.client.get("/spaces").json()["columns"]
        assert [each["name"] for each in columns["obs"]] == ["stock", "weather"]
        answers = [server.post("/act", observation=seen, episode_id=["a", "b"])]
        for _ in range(5):
            step = {"observation": seen[0], "episode_id": "a", "reward": 1}
            state = answers[-1]["state"]
            answers.append(
                server.post("/act", **step, state=state[0] if len(answers) == 1 else state)
            )
        server.feedback(episode_id="b", reward=2, action="none", next_observation=seen[0])
        refused = server.client.post("/act", json={"observation": seen[0] | {"weather": "hail"}})
        assert (refused.status_code, "hail" in refused.text) == (422, True)
    rows, given = decisions_in(folder), [*answers[0]["action"], *(a["action"] for a in answers[1:])]
    assert set(given) <= {"large", "none", "small"}
    assert (rows["obs"][:2], rows["action"]) == (seen, [{"order": each} for each in given])
    before = opened(old, **shop_logs.READING).policies["default_policy"]
    for paths in ([folder], [old, folder]):
        again = opened(*paths, **shop_logs.READING).policies["default_policy"]
        assert again.summary.categories == before.summary.categories
        assert len(again) == 1 + len(before) * (old in paths)
    policy = small("BC", input_config={"paths": str(folder)}).get_policy()
    assert policy.compute_single_action(seen[0]) in {"large", "none", "small"}


def test_a_reader_sees_each_row_once_while_files_are_written_and_merged(start, folder):
    server, is_over, counts = start(), threading.Event(), []
    play(server, 1)
    server.settle()

    def keep_playing():
        for first in range(1, 100_000):
            if is_over.is_set():
                return
            play(server, 1, first)

    (player := threading.Thread(target=keep_playing)).start()
    try:
        for _ in range(3):
            pinned = sources.pinned(DataSettings.parse({"paths": [folder]}))
            episodes = steps_in(folder, log_positions=pinned.log_positions)
            whole = [
                [(100 + n, 1), (100 + n, 2), (100 + n, 1), "terminated"]
                for n in range(len(episodes) - 1)
            ]
            assert episodes[:-1] == whole
            counts.append((pinned.log_positions, episodes))
    finally:
        is_over.set()
        player.join()
    shutil.rmtree(cache_folder("datasets"))
    assert steps_in(folder, log_positions=counts[0][0]) == counts[0][1] != counts[-1][1]


@pytest.mark.slow
def test_a_log_is_read_beside_other_files_by_a_glob_and_in_a_bucket(start, folder, s3):
    with start() as server:
        play(server, 2)
    expected = steps_in(folder)
    for file in folder.rglob("*"):
        if file.is_file():
            s3.upload_file(str(file), "bucket", f"served/{file.relative_to(folder)}")
    for path in (folder.parent, f"{folder}/*", "s3://bucket/served"):
        assert steps_in(path) == expected
    np.savez(
        folder.parent / "old.npz",
        obs=np.ones((2, 3)),
        action=np.full((2, 2), 11),
        reward=[5, 5],
        episode_id=[0, 0],
    )
    assert steps_in(folder.parent) == [*expected, [(1, 5), (1, 5), "open"]]


def test_a_newer_or_damaged_log_is_refused_by_name(start, folder):
    with start() as server:
        play(server, 1)
    (file := next(folder.glob("feedback/*/*/*"))).write_bytes(b"PAR1")
    with pytest.raises(InputError, match=f"{file} is damaged"):
        opened(folder)
    manifest = folder / "served_log.json"
    manifest.write_text(manifest.read_text().replace('"format_version": 1', '"format_version": 2'))
    for use in (lambda: opened(folder), start):
        with pytest.raises(InputError, match=f"{manifest} has format version 2"):
            use()
