"""The Decision Transformer beside d3rlpy's: 11 observations, 3 actions, context 20, 3 layers of
width 128, dropout 0.1, 64 segments an update. d3rlpy is at its better thread count."""

import os
import tempfile
from pathlib import Path

import numpy as np

import turns

CONTEXT, SEGMENTS, HORIZON = 20, 64, 1000
_rng = np.random.default_rng(0)
OBSERVATIONS = _rng.normal(size=(20 * HORIZON, 11)).astype(np.float32)
ACTIONS = _rng.uniform(-1, 1, (len(OBSERVATIONS), 3)).astype(np.float32)
REWARDS = _rng.normal(size=len(OBSERVATIONS)).astype(np.float32)
ENDS = np.arange(len(OBSERVATIONS)) % HORIZON == HORIZON - 1


def _settings(folder):
    os.environ["ROLLCAST_CACHE"] = folder
    path = Path(folder, "data.npz")
    np.savez(path, observations=OBSERVATIONS, actions=ACTIONS, rewards=REWARDS, terminals=ENDS)
    return {
        **{"input": str(path), "held_out_fraction": 0, "target_return": 100, "horizon": HORIZON},
        **{"model": {"max_seq_len": CONTEXT}, "num_layers": 3, "embed_dim": 128},
        **{"train_batch_size": CONTEXT * SEGMENTS, "grad_clip": 0.25},
    }


def _d3rlpy(device="cpu"):
    import d3rlpy

    dataset = d3rlpy.dataset.MDPDataset(OBSERVATIONS, ACTIONS, REWARDS, ENDS)
    model = d3rlpy.algos.DecisionTransformerConfig(
        batch_size=SEGMENTS,
        context_size=CONTEXT,
        num_layers=3,
        num_heads=1,
        max_timestep=HORIZON,
        encoder_factory=d3rlpy.models.VectorEncoderFactory([128], exclude_last_activation=True),
        optim_factory=d3rlpy.optimizers.AdamWFactory(weight_decay=1e-4, clip_grad_norm=0.25),
    ).create(device=f"{device}:0")
    model.build_with_dataset(dataset)
    return model, dataset


def rollcast_updates(device="cpu"):
    import drivers

    with tempfile.TemporaryDirectory() as folder:
        return drivers.updates("DT", _settings(folder), device)


def d3rlpy_updates(device="cpu"):
    model, dataset = _d3rlpy(device)
    return lambda: len([model.update(dataset.sample_trajectory_batch(SEGMENTS, CONTEXT))])


def rollcast_actions():
    import drivers
    from rollcast import Policy

    with tempfile.TemporaryDirectory() as folder:
        drivers.started("DT", _settings(folder)).to_checkpoint().write(Path(folder, "saved"))
        policy = Policy.load(Path(folder, "saved"))

    def play():
        episode = policy.start_episode()
        return len([episode.act(obs, 0.0) for obs in OBSERVATIONS[:200]])

    return play


def d3rlpy_actions():
    actor = _d3rlpy()[0].as_stateful_wrapper(target_return=100)

    def play():
        actor.reset()
        return len([actor.predict(obs, 0.0) for obs in OBSERVATIONS[:200]])

    return play


def table(plan):
    yield "Work", "Library", "Per second", "Ratio"
    for work, own, peer in (
        ("Updates", rollcast_updates, d3rlpy_updates),
        ("Actions", rollcast_actions, d3rlpy_actions),
    ):
        rates = turns.rates(plan, {"Rollcast": (own,)}, {"d3rlpy": (peer,)})
        yield from turns.rows(rates, "d3rlpy", work, digits=1)
