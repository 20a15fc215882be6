"""Env steps per second of PPO on thousands of envs that are tensors, beside Rejax and rsl_rl."""

from pathlib import Path

import turns
from workloads import ROBOT, WIDE_CARTPOLE

DRIFT = Path(__file__).with_name("drift.py")
FORMS = {"`TensorEnv`": f"{DRIFT}:Drift", "torch simulator": f"{DRIFT}:DriftSimulator"}


def rollcast(workload, device, changes=()):
    import drivers

    return drivers.env_steps(workload.settings | dict(changes), device)


def rejax_ppo(workload):
    """Its `init_state` and `train_iteration` are pure, so `jax.vmap` can batch them over seeds."""
    from rejax import PPO

    return PPO.create(
        env=workload.env,
        agent_kwargs={"hidden_layer_sizes": workload.hiddens, "activation": workload.activation},
        num_envs=workload.num_envs,
        num_steps=workload.steps_per_env,
        num_epochs=workload.epochs,
        num_minibatches=workload.minibatches,
        max_grad_norm=0.5,
    )


def rejax(workload, device, seeds=None):
    turns.jax_on(device)
    import jax

    ppo = rejax_ppo(workload)
    begin, iteration, key = ppo.init_state, ppo.train_iteration, jax.random.PRNGKey(0)
    if seeds:
        begin, iteration, key = jax.vmap(begin), jax.vmap(iteration), jax.random.split(key, seeds)
    state, iteration = begin(key), jax.jit(iteration)

    def iterate():
        nonlocal state
        state = jax.block_until_ready(iteration(state))
        return workload.batch * (seeds or 1)

    iterate()  # the first state has other types than the later ones, so it compiles twice
    return iterate


def rsl_rl(workload, device, bf16=False):
    """With TF32, as Isaac Lab's scripts run it, and with no logging."""
    import torch
    from rsl_rl.env import VecEnv
    from rsl_rl.runners import OnPolicyRunner
    from tensordict import TensorDict

    import drift

    class Env(VecEnv):
        def __init__(self):
            self.num_envs, self.num_actions, self.cfg = workload.num_envs, drift.ACTIONS, {}
            self.simulator, self.device = drift.DriftSimulator(self.num_envs, device), device
            self.simulator.reset(seed=0)

        def get_observations(self):
            return TensorDict({"policy": self.simulator.state}, [self.num_envs])

        def step(self, actions):
            _, rewards, _, truncated, _ = self.simulator.step(actions)
            return self.get_observations(), rewards, truncated, {"time_outs": truncated}

    torch.backends.cuda.matmul.allow_tf32 = True
    mlp = {"class_name": "MLPModel", "hidden_dims": workload.hiddens}
    mlp["activation"] = workload.activation
    config = {
        "num_steps_per_env": workload.steps_per_env,
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
        "actor": mlp | {"distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": mlp,
        "algorithm": {
            "class_name": "PPO",
            "num_learning_epochs": workload.epochs,
            "num_mini_batches": workload.minibatches,
            "schedule": "fixed",
            "learning_rate": 3e-4,
            "use_mixed_precision": bf16,
        },
    }
    runner = OnPolicyRunner(Env(), config, device=device)
    return lambda: runner.learn(1) or workload.batch


def rollcast_on_drift(workload, device):
    return {f"Rollcast, {k}": (rollcast, workload, device, {"env": v}) for k, v in FORMS.items()}


def table(plan):
    yield "Workload", "Library", "Env steps/s", "Ratio"
    own, peer = (rollcast, WIDE_CARTPOLE, "cpu"), (rejax, WIDE_CARTPOLE, "cpu")
    rates = turns.rates(plan, {"Rollcast": own}, {}, {"Rejax": peer})
    yield from turns.rows(rates, "Rejax", "Wide CartPole")
    rates = turns.rates(plan, rollcast_on_drift(ROBOT, "cpu"), {"rsl_rl": (rsl_rl, ROBOT, "cpu")})
    yield from turns.rows(rates, "rsl_rl", "Robot sizes")
