"""SAC's updates per second on Pendulum-v1, beside Stable-Baselines3 and SBX.

All have 256×256 networks and take one update of 256 rows for each env step. Each peer counts at its
better thread count, and with updates after each step or after each 20, whichever suits it.
"""

import turns

ENV, STEPS = "Pendulum-v1", 100
TRAIN_FREQUENCIES = (1, 20)


def rollcast(env=ENV, device="cpu"):
    import drivers

    return drivers.updates("SAC", {"env": env}, device)


def _peer(sac_class, every, env=ENV):
    turns_of = {"train_freq": every, "gradient_steps": every, "learning_starts": 100}
    model = sac_class("MlpPolicy", env, batch_size=256, seed=0, device="cpu", **turns_of)

    def iterate():
        before = model._n_updates
        model.learn(STEPS, reset_num_timesteps=False)
        return model._n_updates - before

    return iterate


def sb3(every):
    from stable_baselines3 import SAC

    return _peer(SAC, every)


def sbx(every, env=ENV, device="cpu"):
    turns.jax_on(device)
    from sbx import SAC

    return _peer(SAC, every, env)


def table(plan):
    yield "Library", "Updates/s", "Ratio"
    sb3s = {("Stable-Baselines3", every): (sb3, every) for every in TRAIN_FREQUENCIES}
    sbxs = {("SBX", every): (sbx, every) for every in TRAIN_FREQUENCIES}
    best = {}
    for (name, _), rate in turns.rates(plan, {("Rollcast", None): (rollcast,)}, sb3s, sbxs).items():
        best[name] = max(rate, best.get(name, 0))
    yield from turns.rows(best, "Stable-Baselines3")
