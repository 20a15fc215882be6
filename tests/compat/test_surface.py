"""What earlier releases offered is still there. See `fixtures/surface.py`."""

import importlib

import pytest
import requests

from fixtures import freeze, surface
from rollcast import Policy

*EARLIER, LATEST = freeze.VERSIONS
VERSIONS = [*(pytest.param(version, marks=pytest.mark.slow) for version in EARLIER), LATEST]
pytestmark = [
    pytest.mark.parametrize("version", VERSIONS, ids=lambda version: version.name),
    pytest.mark.usefixtures("frozen_runs"),
]
# Changed on purpose, as the changelog says. They change nothing on a machine with no GPU.
NEW_DEFAULTS = dict.fromkeys(
    ("num_gpus_per_learner", "num_gpus_per_env_runner", "deterministic_cuda"), "auto"
)


def assert_contains(found, expected, where):
    """Dicts may have gained keys, at any depth. All else is equal."""
    if isinstance(expected, dict) and isinstance(found, dict):
        for key, part in expected.items():
            assert key in found, f"{where}: {key} is gone"
            assert_contains(found[key], part, f"{where}: {key}")
    else:
        assert found == expected, where


def test_commands_keep_their_arguments_and_flags(command, released):
    found = surface.commands(command)
    for name, old in released["commands"].items():
        new, count = found[name], len(old["arguments"])
        assert new["arguments"][:count] == old["arguments"], name
        assert_contains(new["flags"], old["flags"], name)
        added = [about for flag, about in new["flags"].items() if flag not in old["flags"]]
        assert not any(new["arguments"][count:]), f"{name} requires another argument"
        assert not any(about["required"] for about in added), f"{name} requires another flag"


@pytest.mark.parametrize("name", surface.EXPERIMENTS)
def test_settings_keep_their_defaults(command, released, name):
    stored = released["defaults"][name]
    expected = {key: value for key, value in stored.items() if key != "format_version"}
    now = {**expected, "config": {k: NEW_DEFAULTS.get(k, v) for k, v in expected["config"].items()}}
    assert_contains(surface.dry_run(command, surface.EXPERIMENTS[name]), now, name)
    # A file that spells out every released key still means the same.
    assert_contains(surface.dry_run(command, stored), expected, name)


def test_the_schema_keeps_every_key(released):
    found = surface.schema_keys()
    for name, keys in released["keys"].items():
        assert set(keys) - set(found[name]) == set(), name


def test_public_names_can_be_imported(released):
    for module_name, names in released["names"].items():
        module = importlib.import_module(module_name)
        assert set(names) - set(module.__all__) == set()
        assert [name for name in names if not hasattr(module, name)] == []


def test_the_server_answers_on_every_route(released):
    observation, expected = [0.0, 0.1, 0.02, -0.1], released["http"]
    episode = Policy.load("streaming").start_episode(20, policy_id="left")
    with surface.server("streaming") as url, requests.Session() as client:
        found = surface.routes(url)
        assert set(expected["routes"]) <= set(found["routes"])
        assert set(expected["fields"]) <= set(found["fields"])
        assert_contains(found["spaces"], expected["spaces"], "/spaces")

        assert client.get(f"{url}/healthz").json() == {"status": "ok"}
        assert client.get(f"{url}/openapi.json").status_code == 200
        assert client.get(f"{url}/spaces").status_code == 401
        client.headers["Authorization"] = f"Bearer {surface.TOKEN}"

        def act(**body):
            return client.post(f"{url}/act", json={"policy_id": "left", **body})

        first = act(observation=observation, target_return=20, explore=False).json()
        assert first["action"] == episode.act(observation)
        second = act(observation=observation, state=first["state"], reward=1, prev_action=0).json()
        assert second["action"] == episode.act(observation, reward=1, prev_action=0)
        batch = act(observation=[observation] * 2, target_return=20).json()
        assert batch["action"] == [first["action"]] * 2
        assert len(batch["state"]) == 2

        refusals = [
            client.post(f"{url}/act", data="[]"),
            act(observation=[observation] * 1000),
            act(observation=[0.0]),
        ]
        assert [refusal.status_code for refusal in refusals] == [400, 413, 422]
        assert all(refusal.json()["detail"] for refusal in refusals)

        metrics = client.get(f"{url}/metrics").text
        for name in ("requests_total", "actions_total", "request_seconds"):
            assert f"rollcast_{name}" in metrics
