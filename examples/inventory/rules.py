"""The rule to beat. `python -m inventory.rules`, in examples/, searches for its two levels."""

import functools
import itertools

from inventory.shop import LARGEST_ORDER, NOBODY, TRUCK, Shop


def reorder(observation, below=4.0, up_to=7.0):
    """An (s, S) rule, whose levels are in days of recent demand."""
    daily = observation["recent_demand"][0]
    position = observation["stock"][0] + observation["arriving"].sum()
    if position >= below * daily:
        return {"supplier": NOBODY, "quantity": 0}
    return {"supplier": TRUCK, "quantity": min(up_to * daily - position, LARGEST_ORDER)}


if __name__ == "__main__":
    import rollcast

    def training_return(levels):
        rule = functools.partial(reorder, below=levels[0], up_to=levels[1])
        found = rollcast.evaluate(rule, Shop, {"years": [2019, 2020, 2021]}, episodes=100)
        return found["return_mean"]

    days = [half / 2 for half in range(6, 19)]
    print(max(itertools.combinations(days, 2), key=training_return))
