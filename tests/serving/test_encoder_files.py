"""A replica on another machine gets the files that a custom encoder needs."""

import shutil

import pytest
import ray
import requests

from helpers import python, write_experiment
from rollcast import Policy
from rollcast.experiment import resolve
from rollcast.serving import encoder_files
from rollcast.serving.encoder_files import EncoderFiles
from rollcast.serving.handlers import read_servable
from servers import actors, kill, serving, wait_until
from sweep_helpers import direct

ENCODER = """
import pathlib, torch

class Scaled(torch.nn.Linear):
    def __init__(self, shapes):
        from {name}_sizes import WIDTH
        super().__init__(shapes["vector"][0], WIDTH)
        self.scale = float((pathlib.Path(__file__).parent / "tables/scale.txt").read_text())

    def forward(self, obs):
        return super().forward(obs["vector"]) * self.scale
"""
REPLICA = """
import pathlib, pickle, sys
from rollcast.serving.handlers import ActHandler

document, encoder = pickle.loads(pathlib.Path(sys.argv[1]).read_bytes())
handler = ActHandler(encoder.install(document, sys.argv[2]))
print(handler.answer({"observation": [1.0, 0.0, 0.2]})["action"])
"""
OBS = [1.0, 0.0, 0.2]


def trained_with(reference, tmp_path):
    """Return a project folder that holds an encoder, a run of it, and that run's action."""
    name = reference.partition(":")[0].removesuffix(".py")
    (project := tmp_path / "project").mkdir()
    (project / "tables").mkdir()
    files = {f"{name}.py": ENCODER.format(name=name), f"{name}_sizes.py": "WIDTH = 5"}
    for file, text in (files | {"tables/scale.txt": "7", "key": "k", "token": "t"}).items():
        (project / file).write_text(text)
    changes = {"env": "Pendulum-v1", "stop": {"iterations": 1}, "wandb": {"api_key_file": "key"}}
    file = write_experiment(project, {"model": {"custom_encoder": reference}}, **changes)
    direct(resolve.load(file, {})[0], run := tmp_path / "run")
    return project, run, Policy.load(run, allow_code=True).compute_single_action(OBS).tolist()


@pytest.mark.parametrize("reference", ["in_file.py:Scaled", "in_module:Scaled"])
def test_the_encoders_folder_is_sent_without_its_secrets(tmp_path, reference):
    project, run, action = trained_with(reference, tmp_path)
    document = read_servable(run, allow_code=True)
    encoder = EncoderFiles.of(document).read(run, project / "token")
    assert not {"key", "token"} & {file.name for file in encoder.contents}
    (tmp_path / "sent").write_bytes(ray.cloudpickle.dumps((document, encoder)))
    shutil.rmtree(project)
    assert python(REPLICA, tmp_path / "sent", tmp_path / "node", forked=True) == f"{action}\n"


def test_a_large_folder_sends_its_code_and_the_originals_come_first(tmp_path, monkeypatch, caplog):
    _, run, _ = trained_with("large.py:Scaled", tmp_path)
    monkeypatch.setattr(encoder_files, "SIZE_LIMIT", 100)
    document = read_servable(run, allow_code=True)
    encoder = EncoderFiles.of(document).read(run, None)
    assert {file.name for file in encoder.contents} == {"large.py", "large_sizes.py"}
    assert "only the .py files" in caplog.text
    assert encoder.install(document, str(tmp_path / "node"))["spec"] == document["spec"]


@pytest.mark.slow
def test_a_replica_starts_where_the_encoders_folder_is_missing(cluster, tmp_path):
    project, run, action = trained_with("served.py:Scaled", tmp_path)
    with serving(run, "--allow-code", "--address", cluster) as url:
        shutil.rmtree(project)
        (replica,) = actors("ServeReplica")
        kill(replica)
        answer = wait_until(lambda: requests.post(f"{url}/act", json={"observation": OBS}), 90)
        assert answer.json()["action"] == action
