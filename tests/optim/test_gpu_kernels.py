"""The way in which a GPU's kernels are compiled, with Inductor's code for a CPU in their place."""

import pytest
import torch

from fake_gpu import FakeGpu
from helpers import ENVS, PIXELS, needs_compiler
from loops import learning, rng
from rollcast.algorithms.ppo.objective import PPOObjective
from rollcast.nn.runtime import GPU
from rollcast.optim import accelerate, compiled_step
from rollcast.settings.compiler import compile_cache, missing_for_gpu


def learned(device="cpu", *objective, **changes):
    trainer, rollout = learning(*objective, device=device, num_epochs=1, **changes)
    return trainer.learn(rollout, 0, rng()), trainer.optimizer.weights.cpu()


@needs_compiler
@pytest.mark.slow
def test_the_step_equals_the_plain_one_and_is_found_on_disk(monkeypatch, tmp_path, caplog):
    from torch._dynamo.utils import counters

    def for_a_gpu(function, _, *others):
        return compiled_step.CompiledFunction(function, GPU, *others)

    monkeypatch.setattr(accelerate, "CompiledFunction", for_a_gpu)
    monkeypatch.setattr(compiled_step, "missing_for_gpu", lambda: None)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    counters.clear()
    with torch._inductor.config.patch({"cpp.vec_isa_ok": True}):
        first, second = learned(compile=True), learned(compile=True)
    assert "cannot be compiled" not in caplog.text
    torch.testing.assert_close(first, learned(), rtol=1e-3, atol=1e-5)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert [counters["inductor"][f"fxgraph_cache_{what}"] for what in ("miss", "hit")] == [1, 1]
    assert any((compile_cache() / "kernels").iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [{"env": f"{ENVS}:Camera", **PIXELS}, {"bf16": True, **PIXELS, "env": f"{ENVS}:Camera"}],
)
def test_a_cnns_step_can_be_traced(changes, caplog):
    with FakeGpu(traces=True):
        found = learned(GPU, **changes, num_gpus_per_learner=1, compile=True)
        expected = learned(GPU, **changes, num_gpus_per_learner=1)
    assert not caplog.text
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)


def test_without_triton_the_plain_step_is_captured(monkeypatch, caplog):
    with FakeGpu() as gpu, monkeypatch.context() as patch:
        patch.setattr(compiled_step, "missing_for_gpu", missing_for_gpu)
        patch.setattr("importlib.util.find_spec", lambda _: None)
        patch.setattr("gc.collect", lambda: None)  # it takes most of the time
        total = torch.zeros(1, device=GPU)
        add = accelerate.captured(accelerate.fused(lambda: total.add_(1), GPU, "Adding"), GPU)
        assert [add().item() for _ in range(4)] == [1, 2, 3, 4]
    (notice,) = caplog.messages
    assert notice.startswith("Adding cannot be compiled")
    assert "`triton`" in notice
    assert gpu.total.replays == 2


@pytest.mark.parametrize("allowed", [True, False])
def test_dense_layers_learn_in_tf32_when_convolutions_may(allowed):
    class Watching(PPOObjective):
        def loss(self, batch):
            seen.add(torch.backends.cuda.matmul.allow_tf32)
            return super().loss(batch)

    seen = set()
    with FakeGpu(), torch.backends.cudnn.flags(enabled=True, allow_tf32=allowed):
        learned(GPU, Watching)
    assert (seen, torch.backends.cuda.matmul.allow_tf32) == ({allowed}, False)


def test_inductors_own_default_folder_does_not_move_the_cache(monkeypatch):
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR")
    before = compile_cache()
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", default_cache_dir())  # as importing it does
    assert compile_cache() == before
