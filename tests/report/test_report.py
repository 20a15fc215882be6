import base64
import html.parser
import os
import re
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest

from helpers import pays
from rollcast.storage import locks
from sweep_helpers import direct

HOSTILE = '</td><script>document.title="x"</script><img src=x onerror=alert(1)> $\\frac$ {{7*7}}'


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.images, self.text = set(), [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.images += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += re.sub(r"\s+", " ", data)


@pytest.fixture
def hostile(study_of, tmp_path):
    config = {"env_config": {**pays(1, -1, 4)["env_config"], "label": {"choice": [HOSTILE]}}}
    run = tmp_path / "<b>run & co"
    direct(study_of(config=config, sweep={"confirm": {"top": 2, "seeds": 2}}), run)
    return run


def report(cli, *arguments):
    done = cli("report", *arguments)
    assert done.status == 0, done.err
    return Page(Path(done.out.strip()).read_text())


def test_a_sweeps_report_is_self_contained_and_keeps_text_as_text(cli, hostile):
    page = report(cli, hostile)
    assert not page.tags & {"script", "link", "iframe"}
    assert len(page.images) == 4  # two sets of curves, the intervals and the searched settings
    for image in page.images:
        ElementTree.fromstring(base64.b64decode(image.removeprefix("data:image/svg+xml;base64,")))
    for expected in (
        "<b>run & co",
        f"Confirmed winner: env_config.pay=4 env_config.label={HOSTILE}",
        "episode_return 4 (95% interval 4 to 4, 2 seeds)",
        "6 finished",
        "1 failed",
        "cannot pay that",
        f"rollcast train '{hostile}/experiment.yaml'",
        f"To repeat it alone: rollcast train '{hostile}/trials/00001'",
    ):
        assert expected in re.sub(" +", " ", page.text)


def test_a_running_sweep_a_comparison_and_pbts_schedule(cli, study_of, hostile, tmp_path):
    sweep = {"scheduler": "pbt", "num_samples": 3, "interval_steps": 32, "seed": 0}
    config = {"lr": {"loguniform": [1e-4, 1]}, "max_episode_steps": 4}
    study = study_of(env="Pendulum-v1", config=config, sweep=sweep)
    running, empty = tmp_path / "running", tmp_path / "empty"
    direct(study, running, until=lambda d: d.trials["00000"].generation == 2)
    direct(study_of(config={"env_config": {"pay": -1}}), empty)
    with (running / "trials/00000/metrics.jsonl").open("a") as file:
        file.write('{"half a row')
    with locks.acquire(running, 0):
        page = report(cli, running, hostile, empty, "--out", "pages/all.html")
    for expected in (
        "Comparison of 3 runs",
        "still training",
        "PBT's schedule",
        "0 of 1 seeds count (1 failed)",
    ):
        assert expected in page.text


def test_a_report_replaces_only_a_report(cli, hostile, tmp_path):
    assert [cli("report", hostile).status for _ in range(2)] == [0, 0]
    (tmp_path / "thesis.html").write_text("mine")
    assert cli("report", hostile, "--out", "thesis.html").status == 2
    assert (tmp_path / "thesis.html").read_text() == "mine"


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_in_a_browser(cli, hostile, tmp_path):
    cli("report", hostile, "--out", "page.html")
    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    flags = [*(f"--disable-{name}" for name in quiet), "--no-first-run", "--headless", "--dump-dom"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path / 'profile'}"]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []
    command = ["chromium", *flags, (tmp_path / "page.html").as_uri()]
    page = Page(subprocess.run(command, capture_output=True, text=True, timeout=120).stdout)
    assert "<b>run & co · Rollcast" in page.text
    assert HOSTILE in page.text
    assert len(page.images) == 4
