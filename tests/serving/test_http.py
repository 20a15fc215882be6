import concurrent.futures
import json
import socket

import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

from helpers import forked_command
from rollcast import Policy
from servers import over_http, play, running, serving, wait_until

OBS = [100.0, 95.0, 104.0]
TOKEN = {"Authorization": "Bearer s3cret"}


@pytest.fixture(scope="module")
def guarded(trained, tmp_path_factory):
    (file := tmp_path_factory.mktemp("token") / "token").write_text("s3cret\n")
    with serving(trained("mlp").path, "--token-file", file, "--max-body-mb", 0.1) as url:
        yield url


@pytest.fixture(scope="module")
def stateful(trained):
    with serving(trained("transformer").path) as url:
        yield url


def post(url, body, headers=TOKEN):
    text = body if isinstance(body, str | bytes) else json.dumps(body)
    return requests.post(f"{url}/act", text, headers=headers, timeout=30)


def counted(url):
    text = requests.get(f"{url}/metrics", headers=TOKEN).text
    samples = (s for family in text_string_to_metric_families(text) for s in family.samples)
    return {(s.name, s.labels.get("status")): s.value for s in samples}


def test_one_observation_a_batch_and_exploring(guarded, trained):
    policy, other = Policy.load(trained("mlp").path), [90.0, 101.0, 99.0]
    expected = [policy.compute_single_action(obs).tolist() for obs in (OBS, other)]
    assert post(guarded, {"observation": OBS}).json() == {"action": expected[0], "state": None}
    assert post(guarded, {"observation": [OBS, other]}).json()["action"] == expected
    sampled = post(guarded, {"observation": [OBS] * 9, "explore": True}).json()["action"]
    assert len(set(map(tuple, sampled))) > 1


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ({"observation": [1, 2]}, 422, "shape"),
        ({"observation": [[1, 2, 3], [1, 2]]}, 422, "index 1"),
        ({"observation": [1, [2], 3]}, 422, "observation"),
        ({"observation": "text"}, 422, "observation"),
        ({"observation": {"a": 1}}, 422, "observation"),
        ({"observation": None}, 422, "observation"),
        ({"observation": [1, None, 3]}, 422, "observation"),
        ({"observation": []}, 422, "shape"),
        ({"observation": [10**400, 0, 0]}, 422, "observation"),
        ('{"observation": [NaN, 0, 0]}', 422, "NaN"),
        ('{"observation": [1e999, 0, 0]}', 422, "infinity"),
        ({}, 422, "observation"),
        ({"observation": OBS, "\ud800": 1}, 422, "not a field of a request"),
        ({"observation": OBS, "explor": True}, 422, "Did you mean `explore`"),
        ({"observation": OBS, "state": "abc"}, 422, "no memory"),
        ({"observation": OBS, "target_return": 5}, 422, "target"),
        ({"observation": OBS, "reward": 10**400}, 422, "reward"),
        ({"observation": OBS, "policy_id": "other"}, 422, "other"),
        ({"observation": [OBS] * 1025}, 422, "the limit is 1,024"),
        ("{", 400, "not valid JSON"),
        (b"\xff\xfe\x00", 400, "not valid JSON"),
        ("[" * 50_000, 400, "not valid JSON"),
        ([OBS], 400, "JSON object"),
        (" " * 200_000, 413, "104,857 bytes"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_names_its_cause_and_harms_no_other(guarded, body, status, cause):
    before, answer = post(guarded, {"observation": OBS}).json(), post(guarded, body)
    assert answer.status_code == status, answer.text
    assert cause in answer.json()["detail"]
    assert post(guarded, {"observation": OBS}).json() == before


def test_all_but_the_health_check_needs_the_token(guarded):
    for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "s3cret"}):
        assert post(guarded, {"observation": OBS}, headers).status_code == 401
        for route in ("spaces", "metrics"):
            assert requests.get(f"{guarded}/{route}", headers=headers).status_code == 401
    assert requests.get(f"{guarded}/healthz").json() == {"status": "ok"}


def test_spaces_openapi_and_metrics(guarded):
    described = requests.get(f"{guarded}/spaces", headers=TOKEN).json()
    assert (described["action_space"]["type"], described["has_state"]) == ("Box", False)
    act = requests.get(f"{guarded}/openapi.json").json()["paths"]["/act"]["post"]
    assert act["requestBody"]["content"]["application/json"]["schema"]["required"] == [
        "observation"
    ]
    before = counted(guarded)
    for body in ({"observation": [OBS] * 3}, {}):
        post(guarded, body)
    added = {key: value - before.get(key, 0) for key, value in counted(guarded).items()}
    assert added["rollcast_actions_total", None] == 3
    assert added["rollcast_requests_total", "200"] == added["rollcast_requests_total", "422"] == 1
    assert added["rollcast_request_seconds_count", None] == 2


def test_episodes_at_once_keep_their_own_targets(stateful, trained):
    policy, env_class = Policy.load(trained("transformer").path), type(trained("transformer").env)
    targets = [-6.0, -2.0, 2.0, 6.0]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        served = pool.map(
            lambda t: play(env_class(), over_http(stateful, target_return=t)), targets
        )
    totals = [total for _, total in served]
    assert totals == [play(env_class(), policy.start_episode(t).act)[1] for t in targets]
    assert len(set(totals)) == 4


def test_a_batch_carries_a_state_for_each_episode(stateful):
    first = post(stateful, {"observation": [OBS, OBS], "target_return": [1, 9]}).json()
    both = post(stateful, {"observation": [OBS, OBS], "state": first["state"], "reward": [0, 2]})
    alone = post(stateful, {"observation": OBS, "state": first["state"][1], "reward": 2})
    assert alone.json() == {key: values[1] for key, values in both.json().items()}


def test_a_state_must_come_back_whole_and_with_a_reward(stateful):
    state = post(stateful, {"observation": OBS}).json()["state"]
    changed = state[:40] + ("A" if state[40] != "A" else "B") + state[41:]
    for fields, cause in [
        *(({"state": bad, "reward": 0}, "state") for bad in (state[:-8], changed, "é", "", 5, [])),
        ({"state": state}, "needs the reward"),
        ({"state": state, "reward": 0, "target_return": 123}, "cannot change"),
        ({"state": state, "reward": 0, "prev_action": [1]}, "action"),
        ({"reward": 1}, "no step before it"),
    ]:
        answer = post(stateful, {"observation": OBS, **fields})
        assert (answer.status_code, cause in answer.text) == (422, True), (fields, answer.text)


@pytest.mark.parametrize("flags", [[], ["--replicas", 1]])
def test_a_port_in_use_is_one_line(trained, cli, flags):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = cli("serve", trained("mlp").path, "--port", taken.getsockname()[1], *flags)
    assert (done.status, done.err.count("\n"), "already in use" in done.err) == (2, 1, True)


def test_sigterm_is_a_normal_end(trained):
    with running(*forked_command(), "serve", trained("mlp").path, "--port", 0) as process:
        assert requests.get(f"{process.stdout.readline().strip()}/healthz").ok
        process.terminate()
        assert process.wait(60) == 0


def test_an_empty_token_does_not_leave_the_server_open(trained, cli, monkeypatch):
    monkeypatch.setenv("ROLLCAST_SERVE_TOKEN", " ")
    done = cli("serve", trained("mlp").path)
    assert (done.status, "is empty" in done.err) == (2, True)


@pytest.mark.parametrize("on_ray", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_clients_that_leave_or_stall_cause_no_traceback_and_no_hang(trained, tmp_path, on_ray):
    command = [*forked_command(), "serve", trained("mlp").path, "--port", 0]
    command += ["--replicas", 1] if on_ray else []
    with (tmp_path / "log").open("w") as log, running(*command, stderr=log) as process:
        url = process.stdout.readline().strip()
        address = ("127.0.0.1", int(url.rpartition(":")[2]))
        with socket.create_connection(address) as gone, socket.create_connection(address) as stuck:
            for client in (gone, stuck):
                client.sendall(b"POST /act HTTP/1.1\r\nHost: a\r\nContent-Length: 99\r\n\r\n{")
            assert post(url, {"observation": OBS}).ok
            gone.close()
            wait_until(lambda: counted(url).get(("rollcast_requests_total", "499")), 30)
            process.terminate()
            assert process.wait(60) == 0
    assert "Traceback" not in (tmp_path / "log").read_text()


def test_without_a_log_an_episode_id_is_taken_and_feedback_is_refused(guarded):
    assert post(guarded, {"observation": OBS, "episode_id": "a"}).json().keys() == {
        "action",
        "state",
    }
    answer = requests.post(f"{guarded}/feedback", '{"episode_id": "a", "reward": 1}', headers=TOKEN)
    assert (answer.status_code, "--log" in answer.text) == (404, True)
