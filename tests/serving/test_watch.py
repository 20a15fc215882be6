"""`serve --watch` goes over to a run's new best checkpoint, and loses no request."""

import concurrent.futures
import contextlib
import dataclasses
import shutil
import threading

import numpy as np
import pytest
import requests
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families

from rollcast import InputError, Policy
from rollcast.serving.app import RequestLimits, build_app
from rollcast.serving.served_policy import KEPT, ServedPolicy
from rollcast.serving.watching import Watcher
from rollcast.storage.checkpoints import Checkpoint
from rollcast.storage.records import TrialRecord
from rollcast.storage.runs import RunFolder
from servers import actors, kill, over_http, serving, wait_until

OBS = [100.0, 95.0, 104.0]


def name_of(iteration):
    return f"trials/00000/checkpoints/{iteration:06d}"


class LiveRun:
    """A run that gets checkpoints as a trial saves them, each with other weights."""

    def __init__(self, location, saved):
        self.location, self.policies, self.saved = str(location), {}, saved
        run = RunFolder.create(location, "{}", {})
        self.trial = run.add_trial(TrialRecord("00000", 0))
        self.save(1, score=0)

    def save(self, iteration, score):
        checkpoint, rng = Checkpoint.read(self.saved), np.random.default_rng(iteration)
        for weight in checkpoint.policy["weights"].values():
            weight += rng.normal(0, 0.02, weight.shape)
        progress = checkpoint.progress | {"iterations": iteration, "episode_return": score}
        self.trial.add_checkpoint(dataclasses.replace(checkpoint, progress=progress), keep_best=1)
        self.policies[iteration] = Policy.load(f"{self.location}/{name_of(iteration)}")

    def actions(self, iteration, steps=1):
        episode = self.policies[iteration].start_episode()
        return [episode.act(OBS, 0.5 if step else None).tolist() for step in range(steps)]


class Server:
    """The app and its watcher in this process, so that a test decides when it looks."""

    def __init__(self, run):
        self.watcher = Watcher(run.location, allow_code=False)
        self.served = ServedPolicy(self.watcher.document, is_watched=True)
        self.client = TestClient(build_app(self.served, RequestLimits.of(1, None)))

    def poll(self):
        self.watcher.poll(self.served.switch_to)
        return self.client.get("/healthz").json()["checkpoint"]

    def act(self, **body):
        return self.client.post("/act", json={"observation": OBS, **body})


def in_metrics(text):
    samples = (s for family in text_string_to_metric_families(text) for s in family.samples)
    return [s.labels["checkpoint"] for s in samples if s.name == "rollcast_checkpoint_info"]


@pytest.mark.parametrize("in_bucket", [False, True])
def test_only_a_better_checkpoint_takes_over(trained, tmp_path, request, in_bucket):
    if in_bucket:
        request.getfixturevalue("s3")
    run = LiveRun("s3://bucket/watched" if in_bucket else tmp_path / "run", trained("mlp").path)
    server = Server(run)
    for iteration, score, best in [(2, -1, 1), (3, 5, 3)]:
        run.save(iteration, score)
        assert server.poll() == name_of(best)
        assert in_metrics(server.client.get("/metrics").text) == [name_of(best)]
        assert [server.act().json()["action"]] == run.actions(best) != run.actions(2)


def test_what_cannot_be_served_leaves_the_server_as_it_is(trained, tmp_path, caplog):
    run = LiveRun(tmp_path / "run", trained("mlp").path)
    server = Server(run)

    def assert_still_serving(cause):
        assert server.poll() == server.poll() == name_of(1)
        assert [server.act().json()["action"]] == run.actions(1)
        assert [cause in record.getMessage() for record in caplog.records] == [True]
        caplog.clear()

    run.save(2, score=1)  # which prunes the one being served
    (weights := tmp_path / "run" / name_of(2) / "policy/weights.safetensors").write_bytes(b"cut")
    assert_still_serving("damaged")
    weights.unlink()
    assert_still_serving("Cannot read")
    run.saved = trained("multi_binary").path
    run.save(3, score=2)
    assert_still_serving("has the spaces")
    shutil.rmtree(tmp_path / "run")
    assert_still_serving("does not exist")
    # The same name, with other weights.
    again = LiveRun(tmp_path / "run", trained("squashed").path)
    assert server.poll() == name_of(1)
    assert [server.act().json()["action"]] == again.actions(1) != run.actions(1)


def test_an_episode_ends_with_the_checkpoint_that_began_it(trained, tmp_path):
    run = LiveRun(tmp_path / "run", trained("lstm").path)
    server, states = Server(run), []
    for iteration in range(2, KEPT + 3):
        states.append(server.act().json()["state"])
        run.save(iteration, score=iteration)
        server.poll()
    held = range(3, KEPT + 2)
    batch = {"observation": [OBS] * KEPT, "reward": [0.5] * len(held) + [None]}
    answer = server.act(**batch, state=[*states[2:], None]).json()
    expected = [*(run.actions(each, steps=2)[1] for each in held), *run.actions(KEPT + 2)]
    assert answer["action"] == expected
    too_old = server.act(state=states[1], reward=0.5)
    assert (too_old.status_code, "null to begin an episode" in too_old.text) == (422, True)


def test_a_replica_that_is_behind_catches_up_before_it_refuses_a_state(trained, tmp_path):
    run = LiveRun(tmp_path / "run", trained("lstm").path)
    ahead, behind = Server(run), Server(run)

    async def catch_up():
        behind.watcher.poll(behind.served.switch_to)

    behind.served.catch_up = catch_up
    run.save(2, score=1)
    ahead.poll()
    answer = behind.act(state=ahead.act().json()["state"], reward=0.5)
    assert answer.json()["action"] == run.actions(2, steps=2)[1]


def test_one_checkpoint_cannot_be_watched(trained):
    with pytest.raises(InputError, match="needs a run or a trial"):
        Watcher(str(trained("mlp").path), allow_code=False)


@contextlib.contextmanager
def playing(url, clients=2):
    """Yield the actions of episodes of four steps, which are played until the block ends."""
    episodes, is_over = [], threading.Event()

    def play():
        while not is_over.is_set():
            act = over_http(url)  # it fails on any status but 200
            episodes.append([act(OBS, 0.5 if step else None) for step in range(4)])

    with concurrent.futures.ThreadPoolExecutor(clients) as pool:
        players = [pool.submit(play) for _ in range(clients)]
        try:
            yield episodes
        finally:
            is_over.set()
            for player in players:
                player.result()


@pytest.mark.parametrize("on_ray", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_no_request_is_lost_while_checkpoints_take_over(trained, tmp_path, request, on_ray):
    run = LiveRun(tmp_path / "run", trained("lstm").path)
    flags = ["--address", request.getfixturevalue("cluster"), "--replicas", 2] if on_ray else []
    last = 4 if on_ray else 2
    with serving(run.location, "--watch", *flags) as url:
        with playing(url) as episodes:
            for iteration in range(1, last + 1):
                if iteration > 1:
                    run.save(iteration, score=iteration)
                expected = run.actions(iteration, steps=4)
                wait_until(lambda expected=expected: expected in episodes, 60)
        possible = [run.actions(iteration, steps=4) for iteration in run.policies]
        assert all(episode in possible for episode in episodes)
        if on_ray:  # what starts again must not go back to the first checkpoint
            kill(*actors("_LatestUpdates"))
            run.save(last := last + 1, score=last)
            wait_until(lambda: name_of(last) in requests.get(f"{url}/healthz").text, 60)
            kill(*actors("ServeReplica"))
        health = wait_until(lambda: requests.get(f"{url}/healthz"))
        assert health.json() == {"status": "ok", "checkpoint": name_of(last)}
        assert in_metrics(requests.get(f"{url}/metrics").text) == [name_of(last)]
