"""Single CartPole requests from 64 clients on loopback. The clients share the server's machine."""

import asyncio
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time

import aiohttp

import acting
import workloads

CLIENTS = 64
SERVERS = {"In process": ([], 50_000), "Ray Serve, 1 replica": (["--replicas", "1"], 5_000)}


@contextlib.contextmanager
def server(path, flags):
    command = [sys.executable, "-m", "rollcast", "serve", path, "--port", "0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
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


def report(seconds):
    algorithm, rows = workloads.rollcast_config(acting.CARTPOLE).build_algo(), {}
    cases = [
        (json.dumps({"observation": obs.tolist()}), algorithm.compute_single_action(obs))
        for obs in acting.OBSERVATIONS
    ]
    with tempfile.TemporaryDirectory() as folder:
        algorithm.save_to_path(folder)
        for name, (flags, count) in SERVERS.items():
            with server(folder, flags) as url:
                asyncio.run(load(url, cases, 500))  # warm-up
                rows[name] = asyncio.run(load(url, cases, count))
    print("| Server | Requests | Failed | Per second | 99th percentile, ms | Against Ray Serve |")
    print("|---|---|---|---|---|---|")
    baseline = list(rows.values())[-1][0]
    for name, (rate, times, failures) in rows.items():
        slow_ms = 1000 * statistics.quantiles(times, n=100)[-1]
        cells = f"{len(times):,} | {failures} | {rate:,.0f} | {slow_ms:.0f}"
        print(f"| {name} | {cells} | {rate / baseline:.1f}× |")
