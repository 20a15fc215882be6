"""The worked example in examples/inventory, by the commands on its page of the manual."""

import json
import re
import runpy
import shlex
import sys

import numpy as np
import pytest

from helpers import ROOT

EXAMPLE = ROOT / "examples/inventory"


def commands():
    page = (ROOT / "docs/inventory.md").read_text().replace(" examples/", f" {ROOT}/examples/")
    return [
        shlex.split(line)
        for line in re.findall(r"^(?:PYTHONPATH=examples )?rollcast (.*)", page, re.M)
    ]


def compared(cli, training, evaluation):
    """Run every command, with more arguments for two of them, and return the comparison."""
    more = {"train": ["--local", *training], "evaluate": ["--json", *evaluation]}
    done = {words[0]: cli(*words, *more.get(words[0], [])) for words in commands()}
    assert [each.err for each in done.values() if each.status] == []
    return json.loads(done["evaluate"].out)


def test_the_data_is_what_its_script_prints(capsys):
    runpy.run_path(EXAMPLE / "make_demand.py")
    assert capsys.readouterr().out == (EXAMPLE / "demand.csv").read_text()


def test_a_day_by_hand_and_no_episode_leaves_its_years(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(EXAMPLE.parent)])
    from inventory.shop import COURIER, TRUCK, Shop

    shop = Shop(years=[2023])
    assert {shop.dates[day + n].year for day in shop.first_days for n in (0, 55)} == {2023}
    shop.reset(seed=0)
    shop.demand[:] = 60
    orders = [(TRUCK, 90), (COURIER, 5), (0, 200)]
    steps = [shop.step({"supplier": who, "quantity": np.array([n])}) for who, n in orders]
    assert [step[1] for step in steps] == [-(20 + 0.2 * 40), -(15 + 3 * 20), -3 * 55]
    assert [step[0]["stock"][0] for step in steps] == [40, 5, 90]
    assert all(step[0] in shop.observation_space for step in steps)


def test_the_commands_run(cli):
    small = ["config.train_batch_size_per_learner=256", "config.evaluation_duration=1"]
    found = compared(cli, ["stop.env_steps=256", *small], ["--episodes", 2])
    for own in found["policies"]:
        assert own["info"]["cost"] == pytest.approx(-own["return_mean"])


@pytest.mark.slow
def test_the_policy_beats_the_rule_in_the_held_out_year(cli):
    found = compared(cli, [], [])
    rule, _ = found["policies"]
    _, least_saving = found["differences"][0]["info"]["cost"]["interval"]
    assert least_saving < -0.1 * rule["info"]["cost"]
