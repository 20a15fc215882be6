"""A run that is extended equals an unbroken one, also across the update at which it compiles."""

import pytest

from helpers import needs_compiler
from rollcast import registry
from setting_changes import CURIOUS
from walked_runs import SMALL, Runs

BOX = {"env_config.box": True}
CASES = {run: (run, BOX) for run in SMALL} | {
    "DQN": ("DQN", {"env_config.box": False}),
    "curiosity": ("PPO", BOX | CURIOUS),
}
# Each is in the third of four iterations, or at its start.
DUE = {"PPO": 16, "SAC": 8, "DQN": 8, "IQL": 7, "BC": 7, "DT": 6, "ForwardDynamics": 4}


@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=[] if c in ("SAC", "DT") else [pytest.mark.slow]) for c in CASES]
)
def test_auto_compiles_from_the_same_update_on(tmp_path, monkeypatch, case):
    def compiled(function, *_):
        """Rounds differently, as a library does, but takes no time to build."""
        return lambda *parts: function(*(p * 1.001 if p.is_floating_point() else p for p in parts))

    (run, scene), runs = CASES[case], Runs(tmp_path)
    monkeypatch.setattr("rollcast.optim.accelerate.CompiledFunction", compiled)
    monkeypatch.setattr("rollcast.settings.algorithm.missing_requirement", lambda: None)
    schema = registry.describe(run).settings_class
    monkeypatch.setattr(schema, "updates_to_repay_compiling", DUE[run])
    auto = scene | {"compile": "auto"}
    assert runs.start(run, auto) == runs.start(run, scene)
    assert runs.resume(run, auto, {}) == runs.start(run, auto, 4) != runs.start(run, scene, 4)


@needs_compiler
@pytest.mark.slow
@pytest.mark.parametrize("case", ["SAC", "DT", "curiosity"])
def test_so_does_the_real_compiler(tmp_path, monkeypatch, case):
    (run, scene), runs = CASES[case], Runs(tmp_path)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    scene = scene | {"compile": DUE[run]}
    runs.start(run, scene)
    assert not list(tmp_path.rglob("step.so"))
    assert runs.resume(run, scene, {}) == runs.start(run, scene, 4)
    assert len(list(tmp_path.rglob("step.so"))) == (2 if case == "curiosity" else 1)
