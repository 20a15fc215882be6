"""The algorithm, `Policy`, both servers and ONNX choose the same actions."""

import json

import numpy as np
import onnxruntime
import pytest
from fastapi.testclient import TestClient

from rollcast import Policy
from rollcast.policy.documents import read_policy
from rollcast.policy.onnx import graphs
from rollcast.serving.app import RequestLimits, build_app
from servers import over_http, play, serving


def through(policy):
    state = []

    def act(observation, reward, **mask):
        nonlocal state
        action, state, _ = policy.compute_single_action(
            observation, state, prev_reward=reward, full_fetch=True, **mask
        )
        return action

    return act


def in_onnxruntime(file):
    """Uses only what the manual says about the file."""
    session = onnxruntime.InferenceSession(file)
    about = json.loads(session.get_modelmeta().custom_metadata_map["rollcast"])
    kinds = {"tensor(float)": np.float32, "tensor(int64)": np.int64, "tensor(uint8)": np.uint8}
    feeds = {i.name: np.zeros([1, *i.shape[1:]], kinds[i.type]) for i in session.get_inputs()}

    def leaves(value, name):
        if not isinstance(value, dict | tuple):
            return {name: value}
        parts = value.items() if isinstance(value, dict) else enumerate(value)
        return {k: v for key, part in parts for k, v in leaves(part, f"{name}.{key}").items()}

    def act(observation, reward, **mask):
        given = {**mask, "reward": reward or 0, "target_return": about["target_return"]}
        for name, value in (given | leaves(observation, "observation")).items():
            if name in feeds:
                feeds[name][0] = value
        action, *state = session.run(None, feeds)
        for output, value in zip(session.get_outputs()[1:], state, strict=True):
            feeds[output.name.removeprefix("next_")] = value
        return action[0]

    return act


def in_app(path):
    return over_http("", client=TestClient(build_app(read_policy(path), RequestLimits.of(1, None))))


def assert_same(actions, expected):
    np.testing.assert_allclose(actions, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "kind",
    [
        "mlp",
        pytest.param("transformer", marks=pytest.mark.slow),
        pytest.param("lstm", marks=pytest.mark.slow),
        pytest.param("pixels", marks=pytest.mark.slow),
    ],
)
def test_every_way_of_acting_agrees_on_a_whole_episode(trained, cluster, cli, kind):
    own = trained(kind)
    expected, _ = play(own.env, through(own.algorithm))
    assert expected.shape == (30, 2)
    assert np.ptp(expected, axis=0).min() > 0.01, "constant actions would agree too easily"

    assert cli("export", own.path, "--out", "policy.onnx").out == "policy.onnx\n"
    policy = Policy.load(own.path)
    for act in (through(policy), policy.start_episode().act, in_onnxruntime("policy.onnx")):
        assert_same(play(own.env, act)[0], expected)
    for flags in ([], ["--address", cluster, "--replicas", 2]):
        with serving(own.path, *flags) as url:
            assert_same(play(own.env, over_http(url))[0], expected)


@pytest.mark.parametrize(
    "kind",
    [
        "squashed",
        "nested",
        "discrete_transformer",
        *(
            pytest.param(kind, marks=pytest.mark.slow)
            for kind in ("multi_discrete", "multi_binary", "cloning")
        ),
    ],
)
def test_other_spaces_and_heads_export(trained, cli, kind):
    own = trained(kind)
    assert cli("export", own.path, "--out", "policy.onnx").status == 0
    for seed in range(4):
        expected, _ = play(own.env, through(own.algorithm), seed)
        assert_same(play(own.env, in_onnxruntime("policy.onnx"), seed)[0], expected)


@pytest.mark.parametrize(
    "kind",
    [
        "lstm",
        "pixels",
        "masked_parts",
        *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("curious", "cue_recall", "taxi")),
    ],
)
def test_variants_act_alike_when_loaded_served_and_exported(trained, cli, kind):
    own = trained(kind)
    assert cli("export", own.path, "--out", "policy.onnx").status == 0
    policy = Policy.load(own.path)
    for seed in range(2):
        expected, _ = play(own.env, through(own.algorithm), seed)
        assert len(np.unique(expected, axis=0)) > 1
        for act in (policy.start_episode().act, in_app(own.path), in_onnxruntime("policy.onnx")):
            assert_same(play(own.env, act, seed)[0], expected)


def test_a_graph_policy_is_served_and_its_export_is_refused(trained, cli):
    own = trained("graph")
    expected, _ = play(own.env, through(own.algorithm))
    for act in (Policy.load(own.path).start_episode().act, in_app(own.path)):
        assert_same(play(own.env, act)[0], expected)
    done = cli("export", own.path, "--out", "policy.onnx")
    assert (done.status, "Graph observation cannot be exported" in done.err) == (2, True)


def test_a_graph_that_acts_otherwise_is_not_written(trained, cli, tmp_path, monkeypatch):
    act = graphs.ActorCriticGraph.act
    monkeypatch.setattr(
        graphs.ActorCriticGraph, "act", lambda self, x, rest: act(self, x + 1, rest)
    )
    done = cli("export", trained("mlp").path, "--out", "policy.onnx")
    assert (done.status, list(tmp_path.iterdir())) == (1, [])
    assert done.err.startswith("error: In onnxruntime the graph chose")


def test_export_overwrites_nothing_and_names_an_unwritable_place(trained, cli, tmp_path):
    (tmp_path / "mine").write_text("kept")
    causes = {"mine": "exists already", "mine/p.onnx": "Cannot write", "s3://b/p.onnx": "a URL"}
    for out, message in causes.items():
        done = cli("export", trained("mlp").path, "--out", out)
        assert (done.status, message in done.err) == (2, True), done.err
    assert (tmp_path / "mine").read_text() == "kept"


@pytest.mark.slow
def test_ray_serve_on_an_embedded_ray(trained, tmp_path):
    own, log = trained("nested"), tmp_path / "stderr"
    with log.open("w") as stderr, serving(own.path, "--replicas", 1, stderr=stderr) as url:
        for seed in range(4):
            expected, _ = play(own.env, through(own.algorithm), seed)
            assert_same(play(own.env, over_http(url), seed)[0], expected)
    assert "ServeController" not in log.read_text()
