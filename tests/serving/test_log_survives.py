"""The log outlasts a crash, a full disk, bad requests and a long time, and the answers go on."""

import concurrent.futures
import contextlib
import errno
import itertools
import os
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import requests

from helpers import COMMAND
from logging_servers import Server, decisions_in, steps_in
from recordings import opened
from rollcast.errors import InputError
from rollcast.serving import log, log_files, on_ray
from rollcast.storage import atomic
from servers import as_json, namespace, running, serving, wait_until

OBS = [100.0, 95.0, 104.0]


@pytest.fixture
def disk(monkeypatch, folder):
    """While `disk["is_full"]`, writes fail."""
    state, sync = {"is_full": False}, atomic._sync

    def failing(path):
        if state["is_full"] and folder in path.parents:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(path)

    monkeypatch.setattr(atomic, "_sync", failing)
    return state


def test_a_full_disk_stops_no_answer_and_the_log_recovers(start, folder, disk, monkeypatch, caplog):
    monkeypatch.setattr(log, "_MEMORY_BYTES", 10_000)
    server = start()

    def health():
        return server.client.get("/healthz").json()

    server.act(0)
    server.act(1, reward=1)
    server.settle()
    disk["is_full"] = True
    server.act(2, reward=2)
    wait_until(lambda: health()["status"] == "degraded", 10)
    for mark in range(3, 20):
        server.act(mark, reward=mark)
    state = {"error": "No space left on device", "written": 2, "waiting": 7, "dropped": 11}
    assert health() == {"status": "degraded", "log": state}
    assert server.client.post("/feedback", json={"episode_id": "e", "reward": 0}).status_code == 503
    metrics = server.client.get("/metrics").text
    assert all(each in metrics for each in ('state="dropped"} 11.0', 'status="503"} 1.0'))
    assert steps_in(folder) == [[(0, 1), "open"]]

    disk["is_full"] = False
    server.settle()
    server.act(20, reward=20)
    server.act(30, "later")
    server.feedback(episode_id=["e", "later"], reward=[21, 31], terminated=True)
    server.settle()
    assert health()["status"] == "ok"
    kept = [(mark, mark + 1) for mark in range(8)]  # 8 must not lead to 20, nor get its reward
    assert steps_in(folder) == [[*kept, "open"], [(30, 31), "terminated"]]
    assert [caplog.text.count(each) for each in ("Cannot log to", "again.")] == [1, 1]


def test_what_a_killed_server_had_not_written_is_not_bridged(start, folder, disk):
    with start() as killed:
        killed.act(0)
        killed.act(1, reward=1)
        killed.settle()
        disk["is_full"] = True
        killed.act(2, reward=2)
    disk["is_full"] = False
    with start() as server:
        server.act(3, reward=3)
        server.feedback(episode_id="e", reward=4, terminated=True)
    assert steps_in(folder) == [[(0, 1), "open"]]


def test_a_server_starts_on_a_full_disk_and_follows_a_moved_folder(
    start, folder, disk, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(atomic, "write_synced", lambda path, _: atomic._sync(path))
        disk["is_full"] = True
        server = start()
        server.act(0)
        assert server.client.get("/healthz").json()["status"] == "degraded"
    disk["is_full"] = False
    wait_until(lambda: server.log.written, 10)
    old = folder.rename(folder.with_name("old"))
    server.act(1)
    wait_until(lambda: server.log.written == 2, 10)
    assert [decisions_in(each)["obs"] for each in (old, folder)] == [[[0, 0, 0]], [[1, 0, 0]]]


def test_files_stay_few_and_hold_each_row_once(folder):
    folder.mkdir()
    counts = []
    for first in (0, 70):  # with a restart, after a crash in the middle of a merge
        files = log_files.LogFiles(folder)
        for number in range(first, first + 70):
            files.append("decisions", pa.table({"time": [number]}))
            if number == 69:
                merged = next(folder.glob("decisions/0/*01-*64.parquet"))
                pq.write_table(
                    pq.read_table(merged)[:1], merged.with_name(f"{1:010}-{1:010}.parquet")
                )
                merged.with_name(".unfinished-1234").write_bytes(b"PAR1")
            else:
                files.merge()
            counts.append(len(list((folder / "decisions/0").iterdir())))
        files.close()
    assert (max(counts), counts[-1]) == (15, 2 + 1 + 4)  # of 64 writes, of 8, and of 1
    assert decisions_in(folder)["time"] == list(range(140))


def test_bad_requests_are_refused_and_spoil_nothing(start, folder):
    with start(token="s3cret") as server:
        assert server.client.post("/feedback", json={}).status_code == 401
        server.client.headers["Authorization"] = "Bearer s3cret"
        name = server.act(0, "a/../\0é")["decision_id"]
        for route, body, cause in [
            ("feedback", '{"reward": 1}', "needs the `decision_id`"),
            ("feedback", '{"episode_id": "e"}', "needs a `reward`"),
            ("feedback", '{"episode_id": "e", "reward": NaN}', "reward"),
            ("feedback", '{"episode_id": "e", "reward": 1e39}', "reward"),
            ("feedback", '{"episode_id": "e", "rewrd": 1}', "Did you mean `reward`"),
            ("feedback", '{"episode_id": "e", "terminated": "no"}', "terminated"),
            ("feedback", '{"episode_id": "e", "action": [0, 0]}', "`action` is not in Box"),
            ("feedback", '{"episode_id": "e", "next_observation": [1]}', "next_observation"),
            ("feedback", '{"episode_id": "e", "next_observation": [1e39, 0, 0]}', "infinity"),
            ("feedback", '{"episode_id": "e", "agent_id": "x", "reward": 1}', "one agent"),
            ("feedback", '{"decision_id": "7", "reward": 1}', "malformed"),
            ("feedback", f'{{"decision_id": ["{name}", 5], "reward": [9, 9]}}', "index 1"),
            ("feedback", '{"episode_id": ["a", "b"], "reward": 1}', "a list of 2"),
            ("act", '{"observation": [0, 0, 0], "episode_id": "\\ud800"}', "episode_id"),
            ("act", '{"observation": [0, 0, 0], "episode_id": ""}', "episode_id"),
            ("act", f'{{"observation": [0, 0, 0], "episode_id": "{"x" * 257}"}}', "256"),
            ("act", '{"observation": [0, 0, 0], "t": -1}', "`t`"),
            ("act", '{"observation": [0, 0, 0], "prev_action": "left"}', "prev_action"),
            ("act", '{"observation": [[0, 0, 0]], "episode_id": "e"}', "a list of 1"),
        ]:
            answer = server.client.post(f"/{route}", content=body)
            assert (answer.status_code, cause in answer.text) == (422, True), (body, answer.text)
        assert server.feedback(episode_id="a/../\0é", reward=1) == {"accepted": 1}
        routes = server.client.get("/openapi.json").json()["paths"]
    assert "decision_id" in str(routes["/feedback"]["post"]["requestBody"])
    assert steps_in(folder) == [[(0, 1), "open"]]


def test_a_part_that_the_policy_does_not_check_costs_only_its_own_row(start, folder):
    good = {"x": [0, 0], "action_mask": [[1, 1, 1], [1, 1, 1, 1]]}
    with start("masked_parts") as server:
        server.post("/act", observation=[good, good | {"action_mask": [1] * 7}, good])
    assert (server.log.written, server.log.dropped) == (2, 1)


def test_a_folder_that_cannot_be_the_log_is_refused(start, folder, trained, cli, tmp_path):
    start()
    (tmp_path / "file").write_text("mine")
    for kind, flags, cause in [
        ("masked_parts", ["--log", folder], "other spaces"),
        ("masked_parts", ["--log", folder, "--replicas", 1], "other spaces"),
        ("mlp", ["--log", tmp_path], "holds other files"),
        ("mlp", ["--log", "file/log"], "Not a directory"),
        ("mlp", ["--log", "s3://bucket/log"], "local or mounted"),
        ("mlp", ["--random-actions", 2], "from 0 to 1"),
    ]:
        done = cli("serve", trained(kind).path, "--port", 0, *flags)
        assert (done.status, cause in done.err) == (2, True), done.err


@pytest.mark.slow
def test_each_policy_and_agent_has_its_own_episodes(team, folder, tmp_path):
    import agent_envs

    env = agent_envs.Signal()
    algorithm = team(policy_mapping={agent: agent for agent in env.possible_agents})
    seen, _ = env.reset(seed=0)
    with Server(algorithm.save_to_path(tmp_path / "saved"), folder) as server:
        step = {"agent_id": list(seen), "observation": list(map(as_json, seen.values()))}
        names = server.post("/act", **step, episode_id="e", t=0)["decision_id"]
        server.post("/act", **step, episode_id="e", t=1)
        numbers = list(range(len(seen)))
        server.feedback(decision_id=names, reward=numbers)
        server.feedback(agent_id=list(seen), episode_id="e", reward=numbers, terminated=True)
    found = {name: own.summary.returns.tolist() for name, own in opened(folder).policies.items()}
    assert found == {agent: [2 * number] for number, agent in enumerate(seen)}
    assert len(found) > 1


def keep_asking(url, client):
    """Return when each decision was answered, until the server is gone."""
    answered = {}
    with requests.Session() as session, contextlib.suppress(requests.RequestException):
        for t in itertools.count():
            step = {"observation": OBS, "episode_id": client, "t": t, "reward": 1}
            name = session.post(f"{url}/act", json=step).json()["decision_id"]
            answered[name] = time.time()
    return answered


@pytest.mark.slow
def test_after_kill_9_the_log_lacks_at_most_a_second(trained, folder):
    command = [*COMMAND, "serve", trained("mlp").path, "--port", 0, "--log", folder]
    with running(*command) as process, concurrent.futures.ThreadPoolExecutor() as pool:
        url = process.stdout.readline().strip()
        clients = [pool.submit(keep_asking, url, client) for client in range(2)]
        time.sleep(2.3)
        process.kill()
        killed = time.time()
    due = {name for each in clients for name, at in each.result().items() if at < killed - 1}
    logged = decisions_in(folder)["decision_id"]
    assert set() < due <= set(logged)
    assert opened(folder).policies["default_policy"].summary.lengths.sum() == len(logged) - 2


@pytest.mark.slow
def test_on_a_disk_that_is_really_full(trained, tmp_path):
    script = 'mount -t tmpfs -o size=256k none "$0" && exec "$@"'
    serve = [*COMMAND, "serve", trained("mlp").path, "--port", 0, "--log", tmp_path / "log"]
    with running(*namespace("--mount"), "sh", "-c", script, tmp_path, *serve) as process:
        url = process.stdout.readline().strip()
        filler = f"/proc/{process.pid}/root{tmp_path}/filler"

        def is_(status):
            assert requests.post(f"{url}/act", json={"observation": OBS}).ok
            return requests.get(f"{url}/healthz").json()["status"] == status

        with pytest.raises(OSError, match="No space"), open(filler, "wb") as file:  # noqa: PTH123
            file.write(bytes(1 << 20))
        wait_until(lambda: is_("degraded"), 10)
        os.unlink(filler)  # noqa: PTH108
        wait_until(lambda: is_("ok"), 10)
        assert requests.get(f"{url}/healthz").json()["log"]["dropped"] == 0


@pytest.mark.slow
def test_replicas_write_one_log_and_finish_it_when_they_stop(trained, folder, cluster):
    flags = ["--address", cluster, "--replicas", 2, "--log", folder, "--random-actions", 1]
    with serving(trained("mlp").path, *flags) as url:
        for mark in range(40):
            step = {"observation": [mark, 0, 0], "episode_id": "e"}
            name = requests.post(f"{url}/act", json=step).json()["decision_id"]
            told = {"decision_id": name, "reward": mark, "terminated": mark == 39}
            assert all(requests.post(f"{url}/feedback", json=told).ok for _ in range(2))
    assert steps_in(folder) == [[*((mark, mark) for mark in range(40)), "terminated"]]
    assert len(list(folder.glob("decisions/*/*"))) == 2
    assert decisions_in(folder)["action_prob"] == pytest.approx([0.01] * 40)


@pytest.mark.slow
def test_a_serve_config_begins_the_log_and_a_node_must_see_it(trained, folder):
    built = on_ray.application({"path": str(trained("mlp").path), "log": str(folder)})
    *arguments, _ = built._bound_deployment.init_args
    on_ray._Replica(*arguments, "another machine")
    (folder / "served_log.json").unlink()
    with pytest.raises(InputError, match="needs a shared folder"):
        on_ray._Replica(*arguments, "another machine")
