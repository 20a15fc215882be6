"""The inventory example with no env, by the commands on its page of the manual."""

import json
import re
import shlex
import sys

import pytest

from helpers import ROOT, forked_command
from servers import running


def go_round(cli, monkeypatch, tmp_path, smaller=(), shops=500):
    """Run the page's commands, and return what each `evaluate` found."""
    monkeypatch.setattr(sys, "path", [*sys.path, str(ROOT / "examples")])
    from inventory.client import run_shops

    page = (ROOT / "docs/round-trip.md").read_text().replace(" examples/", f" {ROOT}/examples/")
    more = {"train": ["--local", *smaller], "evaluate": ["--json"]}
    found = []
    for words in map(shlex.split, re.findall(r"^rollcast (.*)", page, re.M)):
        if words[0] == "serve":
            with running(*forked_command(), *words, "--port", 0, cwd=tmp_path) as server:
                costs = run_shops(server.stdout.readline().strip(), 2 * shops, [2022])
            continue
        episodes = ["--episodes", shops] * ("--episodes" in words)
        done = cli(*words, *more.get(words[0], []), *episodes)
        assert not done.status, done.err
        found += [json.loads(done.out)] if words[0] == "evaluate" else []
    assert found[1]["data_return_mean"] == pytest.approx(-costs.mean())
    return found


def test_the_commands_run(cli, monkeypatch, tmp_path):
    smaller = ["stop.updates=2", "config.min_train_timesteps_per_iteration=1", "config.beta=0"]
    first, second, played = go_round(cli, monkeypatch, tmp_path, smaller, shops=10)
    assert (first["steps"], second["steps"], len(played["policies"])) == (560, 1120, 3)


@pytest.mark.slow
def test_both_decisions_are_right(cli, monkeypatch, tmp_path):
    *estimated, played = go_round(cli, monkeypatch, tmp_path)
    assert all(own["differences"][0]["return"]["interval"][0] > 0 for own in estimated)
    rule, first, second = (own["return_mean"] for own in played["policies"])
    assert rule < first < second
    assert second > 0.92 * rule
