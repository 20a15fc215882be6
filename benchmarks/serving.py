"""Single CartPole requests from 64 clients on loopback. The clients share the server's machine."""

import asyncio
import collections
import contextlib
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time

import aiohttp
import pyarrow.parquet as pq

import acting
import turns
import workloads

CLIENTS = 64
PEER = "Ray Serve, 1 replica"
ALONE, LOGGING = "In the command's process", "The same, with `--log`"
SERVERS = {
    ALONE: ([], 10_000),
    LOGGING: (["--log", "log"], 10_000),
    PEER: (["--replicas", "1"], 500),
}


@contextlib.contextmanager
def server(path, flags):
    command = [sys.executable, "-m", "rollcast", "serve", path, "--port", "0", *flags]
    with subprocess.Popen(command, cwd=path, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.terminate()


async def load(url, cases, count):
    """Return the rate, each request's time, and how many failed or gave a wrong action."""
    numbers, times, failures = iter(range(count)), [], 0

    async def client():
        nonlocal failures
        async with aiohttp.ClientSession() as session:
            for number in numbers:
                (body, expected), sent = cases[number % len(cases)], time.perf_counter()
                try:
                    async with session.post(f"{url}/act", data=body) as answer:
                        failures += (await answer.json()).get("action") != expected
                except (aiohttp.ClientError, TimeoutError):
                    failures += 1
                times.append(time.perf_counter() - sent)

    started = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(CLIENTS)))
    return count / (time.perf_counter() - started), times, failures


def table(plan):
    yield "Server", "Requests/s", "Ratio", "99th percentile, ms", "Failed"
    algorithm = workloads.rollcast_config(acting.CARTPOLE).build_algo()
    cases = [
        (
            json.dumps({"observation": obs.tolist(), "episode_id": f"episode-{n % CLIENTS}"}),
            algorithm.compute_single_action(obs),
        )
        for n, obs in enumerate(acting.OBSERVATIONS)
    ]
    measured = collections.defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        algorithm.save_to_path(folder)
        for names in [(ALONE, LOGGING), (PEER,)][: 1 + plan.with_peers]:
            with contextlib.ExitStack() as stack:
                urls = {n: stack.enter_context(server(folder, SERVERS[n][0])) for n in names}
                for name, url in urls.items():
                    asyncio.run(load(url, cases, SERVERS[name][1] // 2))  # warm-up
                for _, (name, url) in itertools.product(range(plan.rounds), urls.items()):
                    measured[name].append(asyncio.run(load(url, cases, SERVERS[name][1])))
        logged = pq.read_table(f"{folder}/log/decisions").num_rows
        assert logged == (plan.rounds + 0.5) * SERVERS[LOGGING][1], logged
    rates = {name: statistics.median(rate for rate, *_ in own) for name, own in measured.items()}
    for row, own in zip(turns.rows(rates, ALONE), measured.values(), strict=True):
        times, failures = [each for _, turn, _ in own for each in turn], sum(n for *_, n in own)
        slow_ms = 1000 * statistics.quantiles(times, n=100)[-1]
        yield *row, f"{slow_ms:.0f}", f"{failures} of {len(times):,}"
