"""Shops that ask a server for their orders, and tell it what each day has cost.

It stands in for the real world: `python -m inventory.client URL`, in examples/.
"""

import argparse
import json
import urllib.request
import uuid

import numpy as np

from inventory.shop import Shop


def post(url, **fields):
    body = json.dumps(fields, default=lambda array: array.tolist()).encode()
    with urllib.request.urlopen(url, body) as answer:
        return json.load(answer)


def run_shops(url, count, years):
    """Return each shop's cost over one episode. Every day, they all share two requests."""
    shops, names = [Shop(years) for _ in range(count)], [str(uuid.uuid4()) for _ in range(count)]
    seen, costs = [shop.reset()[0] for shop in shops], np.zeros(count)
    for day in range(shops[0].days):
        answer = post(f"{url}/act", observation=seen, episode_id=names, t=[day] * count)
        steps = [shop.step(order) for shop, order in zip(shops, answer["action"], strict=True)]
        seen, rewards, _, truncated, _ = zip(*steps, strict=True)
        news = {"reward": rewards, "truncated": [*map(bool, truncated)], "next_observation": seen}
        post(f"{url}/feedback", decision_id=answer["decision_id"], **news)
        costs -= rewards
    return costs


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--shops", type=int, default=1000, help="up to 1,024")
    arguments = parser.parse_args()
    print(f"Mean cost: {run_shops(arguments.url, arguments.shops, [2022]).mean():,.0f}")
