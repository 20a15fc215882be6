"""Measure Rollcast at its defaults on a GPU, beside the peers that are installed.

It needs no Ray and no network. All libraries of several workloads warm up at once, as compiling
takes most of the time, and are then timed one at a time. Nothing else should be running.
"""

import argparse
import contextlib
import dataclasses
import importlib.util
import itertools
import statistics
import sys
import time
from pathlib import Path

import atari
import packs
import sac
import simulators
import transformer
import turns
import workloads
from run import machine, markdown

ENV_ALONE = "The env alone"
NAMES = ("pong", "wide-pong", "wide-cartpole", "packs", "robot", "dt", "sac")
NEEDS = {"LeanRL": "tensordict", "Rejax": "rejax", "rsl_rl": "rsl_rl", "d3rlpy": "d3rlpy"}
NEEDS |= {"rsl_rl, bfloat16": "rsl_rl", "SBX": "sbx"}


@dataclasses.dataclass
class Comparison:
    label: str
    contenders: dict
    """Each library's `(build, *arguments)`, as for `turns.rates`."""
    peer: str
    """The library that ratios refer to."""
    needs: str = ""
    """Modules, with spaces between them."""


def comparisons(device, leanrl):
    def sized(workload):  # a CPU only tries the benchmark
        return workload if device == "cuda" else workload.shrunk()

    def pong(workload):
        own = (simulators.rollcast, workload, device)
        contenders = {
            "Rollcast": own,
            "Rollcast, `sample_while_learning`": (*own, {"sample_while_learning": True}),
            **({"LeanRL": (atari.leanrl, workload, device, leanrl)} if leanrl else {}),
            ENV_ALONE: (atari.env_alone, workload),
        }
        return Comparison(f"Pong, {workload.num_envs} envs", contenders, ENV_ALONE, "ale_py")

    wide, robot = sized(workloads.WIDE_CARTPOLE), sized(workloads.ROBOT)
    cartpoles = {"Rollcast": (simulators.rollcast, wide, device)}
    cartpoles["Rejax"] = (simulators.rejax, wide, device)
    narrow, seeds = sized(packs.CARTPOLE), 256 if device == "cuda" else 4
    own, tensors = (packs.rollcast, narrow, seeds, device), {"gym_env_vectorize_mode": "tensor"}
    packed = {"Rollcast": (*own, tensors), "Rollcast, `bf16`": (*own, tensors | {"bf16": True})}
    packed["Rejax"] = (simulators.rejax, narrow, device, seeds)
    robots = simulators.rollcast_on_drift(robot, device)
    robots |= {f"{k}, `bf16`": (*v[:-1], v[-1] | {"bf16": True}) for k, v in robots.items()}
    robots["rsl_rl"] = (simulators.rsl_rl, robot, device)
    robots["rsl_rl, bfloat16"] = (*robots["rsl_rl"], True)
    transformers = {"Rollcast": (transformer.rollcast_updates, device)}
    transformers["d3rlpy"] = (transformer.d3rlpy_updates, device)
    env = "HalfCheetah-v5" if importlib.util.find_spec("mujoco") else sac.ENV
    sacs = {"Rollcast": (sac.rollcast, env, device)}
    sacs["SBX"] = (sac.sbx, max(sac.TRAIN_FREQUENCIES), env, device)
    found = [
        pong(sized(workloads.WORKLOADS["pong"])),
        pong(sized(workloads.WIDE_PONG)),
        Comparison("Wide CartPole", cartpoles, "Rejax"),
        Comparison(f"CartPole, {seeds} seeds", packed, "Rejax", "tensorboardX google_crc32c"),
        Comparison("Robot sizes", robots, "rsl_rl"),
        Comparison("DT updates", transformers, "d3rlpy"),
        Comparison(f"SAC updates, {env}", sacs, "SBX"),
    ]
    return dict(zip(NAMES, found, strict=True))


def lacks(*modules):
    return next((name for name in modules if name and not importlib.util.find_spec(name)), None)


def measure(group, plan, deadline):
    """Return the rate of each comparison's libraries, or the reason why one has none."""
    results, running = {}, {}

    def attempt(key, action):
        try:
            return action(running[key])
        except turns.Failed as failure:
            results[key] = f"FAILED: {failure}"
            running.pop(key).close()

    with contextlib.ExitStack() as stack:
        for index, each in enumerate(group):
            for name, how in each.contenders.items():
                if missing := lacks(*each.needs.split(), NEEDS.get(name)):
                    results[index, name] = f"not run: it needs {missing}"
                else:
                    results[index, name] = []
                    contender = turns.Contender(*how, deadline=deadline)
                    running[index, name] = stack.enter_context(contextlib.closing(contender))
        for key in list(running):
            attempt(key, turns.Contender.wait_until_ready)
        for _, key in itertools.product(range(plan.rounds), list(running)):
            if key in running and (rate := attempt(key, lambda own: own.rate(plan.seconds))):
                results[key].append(rate)
    results |= {key: statistics.median(results[key]) for key in running}
    return [
        {name: results[index, name] for name in each.contenders} for index, each in enumerate(group)
    ]


def rows(comparison, results):
    rates = {name: rate for name, rate in results.items() if not isinstance(rate, str)}
    measured = {row[1]: row for row in turns.rows(rates, comparison.peer, comparison.label)}
    return [measured.get(name) or (comparison.label, name, results[name], "") for name in results]


def main(arguments=None):
    import torch

    from rollcast.settings.limits import available_cpus

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(NAMES)}; all by default")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--leanrl", type=Path, help="a checkout of pytorch-labs/LeanRL")
    parser.add_argument("--seconds", type=float, default=turns.Plan.seconds, help="of one turn")
    parser.add_argument("--rounds", type=int, default=turns.Plan.rounds, help="turns of each")
    parser.add_argument("--jobs", type=int, default=max(available_cpus() // 2, 1), help="workloads")
    parser.add_argument("--limit", type=float, default=300, help="seconds for a warm-up")
    options = parser.parse_args(arguments)
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"no such workload: {', '.join(unknown)}")
    if options.leanrl and not (options.leanrl / atari.LEANRL_SCRIPT).is_file():
        parser.error(f"{options.leanrl} has no {atari.LEANRL_SCRIPT}")
    if options.device == "cuda" and not torch.cuda.is_available():
        return f"FAILED: torch {torch.__version__} finds no GPU, so nothing was measured."

    known, started = comparisons(options.device, options.leanrl), time.monotonic()
    chosen = [known[name] for name in options.names or NAMES]
    plan, table = turns.Plan(options.seconds, options.rounds), []
    for first in range(0, len(chosen), options.jobs):
        group = chosen[first : first + options.jobs]
        results = measure(group, plan, time.monotonic() + options.limit)
        table += itertools.chain.from_iterable(map(rows, group, results))
    print(markdown([("Workload", "Library", "Per second", "Ratio"), *table]))
    gpu = torch.cuda.get_device_name() if options.device == "cuda" else "no GPU, at small sizes"
    took = time.monotonic() - started
    print(f"\n{machine()} With torch {torch.__version__} and {gpu}. It took {took:.0f} s.")
    return int(any(row[2].startswith("FAILED") for row in table))


if __name__ == "__main__":
    sys.exit(main())
