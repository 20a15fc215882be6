"""PPO with curiosity beside plain PPO on HalfCheetah, and its memory once the buffer is full."""

import multiprocessing
import os

import psutil

import turns
import workloads

HALFCHEETAH = workloads.WORKLOADS["halfcheetah"]
CURIOUS = {"curiosity": {"weight": 0.1}}
ITERATIONS = (1, 20, 100)  # the default buffer is full after 16


def _megabytes():
    os.dup2(2, 1)
    iterate, sizes = workloads.rollcast(HALFCHEETAH, CURIOUS), []
    for iteration in range(1, max(ITERATIONS) + 1):
        iterate()
        sizes += [psutil.Process().memory_full_info().pss / 1e6] * (iteration in ITERATIONS)
    return sizes


def report(seconds):
    print("| Env steps/s | Plain | With curiosity | Kept |\n|---|---|---|---|")
    for label, mode in (("Not compiled", {"compile": False}), ("Compiled", {"compile": True})):
        both = enumerate((mode, mode | CURIOUS))
        contenders = {index: (1, workloads.rollcast, HALFCHEETAH, own) for index, own in both}
        plain, curious = turns.rates(contenders, seconds).values()
        print(f"| {label} | {plain:,.0f} | {curious:,.0f} | {curious / plain:.0%} |", flush=True)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        sizes = zip(ITERATIONS, pool.apply(_megabytes), strict=True)
    print(f"\nMB after so many iterations: {', '.join(f'{n}: {mb:,.0f}' for n, mb in sizes)}")
