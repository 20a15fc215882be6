"""These tests use public names only, so that they stay as they are when the code moves."""

import json

import pytest

from fixtures.freeze import extract


@pytest.fixture
def command(cli):
    """Run the command in this process, check that it succeeds, and return its stdout."""

    def command(*arguments):
        done = cli(*arguments)
        assert done.status == 0, done.err
        return done.out

    return command


@pytest.fixture
def frozen_runs(cli, tmp_path, version):
    """Unpack a version's runs into the working folder."""
    extract(version, tmp_path)


@pytest.fixture
def released(version):
    return json.loads((version / "surface.json").read_text())


@pytest.fixture
def address(cluster, monkeypatch):
    """For `--address`. This process has joined the cluster already, and Ray cannot join twice."""
    monkeypatch.setattr("ray.init", lambda *args, **kwargs: None)
    return cluster
