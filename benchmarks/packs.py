"""Many seeds of PPO on CartPole in packs, beside Rejax under `vmap`."""

import atexit
import contextlib
import json
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import simulators
import turns
import workloads

CARTPOLE = workloads.WORKLOADS["cartpole"]
SEEDS, ITERATIONS = 64, 50
PEER = "Rejax under `vmap`"
_WARM_UP = 4  # iterations. A CUDA graph is captured in the third call


def rollcast(workload, seeds, device, changes=()):
    """One pack, whose trials write their histories, events and checkpoints as in a sweep."""
    from rollcast.experiment.messages import TrialRequest
    from rollcast.experiment.packed_trials import PackedTrials
    from rollcast.metrics import TRAINING_RETURN
    from rollcast.storage.records import TrialRecord
    from rollcast.storage.runs import RunFolder

    gpus = dict.fromkeys(("num_gpus_per_learner", "num_gpus_per_env_runner"), int(device == "cuda"))
    config, stack = workload.settings | gpus | dict(changes), contextlib.ExitStack()
    atexit.register(stack.close)
    run = RunFolder.create(f"{stack.enter_context(tempfile.TemporaryDirectory())}/run", "", {})
    trials = stack.enter_context(contextlib.closing(PackedTrials(seeds, device == "cuda")))
    env, steps = config.pop("env"), 0
    for seed in range(seeds):
        name = run.add_trial(TrialRecord(f"{seed:05d}", seed)).name
        experiment = {"env": env, "stop": {}, "config": config | {"seed": seed}}
        request = (str(run), name, Path.cwd(), experiment, [], TRAINING_RETURN, "max")
        trials.add(seed, TrialRequest(*request))

    def train(seconds=0.5):
        nonlocal steps
        before, steps = steps, 0
        for result in trials.run_for(seconds).values():
            if isinstance(result, Exception):
                raise result
            steps += result.progress["env_steps"]
        return steps - before

    for _ in range(_WARM_UP):
        train(0)
    return train


def steady_state(plan):
    """Rollcast has a pack on each core, as in a sweep, and JAX chooses its threads."""
    cores = max(turns.THREAD_COUNTS)
    libraries = {"Rollcast": [(rollcast, CARTPOLE, SEEDS // cores, "cpu")] * cores}
    if plan.with_peers:
        libraries[PEER] = [(simulators.rejax, CARTPOLE, "cpu", SEEDS)]
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(cores) as threads:
        running = {
            name: [stack.enter_context(contextlib.closing(turns.Contender(*how))) for how in own]
            for name, own in libraries.items()
        }
        for each in (each for own in running.values() for each in own):
            each.wait_until_ready()
        rates = {name: [] for name in running}
        for name in [*running] * plan.rounds:
            rates[name].append(sum(threads.map(lambda own: own.rate(plan.seconds), running[name])))
    return {name: statistics.median(own) for name, own in rates.items()}


def whole_command(pack):
    """With no compiled library on disk, as in a machine's first run."""
    config = {k: v for k, v in CARTPOLE.settings.items() if k not in ("env", "seed")}
    experiment = {
        "env": CARTPOLE.env,
        "seeds": [*range(SEEDS)],
        "stop": {"env_steps": ITERATIONS * CARTPOLE.batch},
        "sweep": {"pack": pack},
        "config": config | workloads.ON_THE_CPU,
    }
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "seeds.yaml")).write_text(json.dumps(experiment))
        return turns.seconds_of("-m", "rollcast", "train", file, TORCHINDUCTOR_CACHE_DIR=folder)


def table(plan):
    yield "Figure", "Library", "Value", "Ratio"
    yield from turns.rows(steady_state(plan), PEER, "Env steps/s, in the steady state")
    seconds = {f"Rollcast, `pack: {pack}`": whole_command(pack) for pack in ("auto", 1)}
    if plan.with_peers:
        seconds[PEER] = turns.seconds_of(Path(__file__).absolute())
    yield from turns.rows(seconds, "Rollcast, `pack: 1`", "Seconds, the whole command", digits=1)


def rejax_script():
    """It trains, and neither logs nor saves."""
    turns.jax_on("cpu")
    import jax

    ppo = simulators.rejax_ppo(CARTPOLE)

    def train(key):
        state = ppo.init_state(key)
        return jax.lax.fori_loop(0, ITERATIONS, lambda _, own: ppo.train_iteration(own), state)

    keys = jax.random.split(jax.random.PRNGKey(0), SEEDS)
    jax.block_until_ready(jax.jit(jax.vmap(train))(keys))


if __name__ == "__main__":
    rejax_script()
