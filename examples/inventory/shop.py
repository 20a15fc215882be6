"""Each morning, a shop may order stock from one of two suppliers. Then the day's customers come."""

import csv
import datetime
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

NOBODY, TRUCK, COURIER = range(3)
# The days until it delivers, its fee for an order, and its fee for each unit.
SUPPLIERS = {TRUCK: (3, 20.0, 0.0), COURIER: (1, 10.0, 1.0)}
LARGEST_ORDER = 200
HOLDING_COST = 0.2  # for a unit that stays overnight
LOST_SALE_COST = 3.0
WEEK = 7


class Shop(gym.Env):
    """An episode is `days` days of demand.csv, from a random date in one of the `years`."""

    observation_space = spaces.Dict(
        stock=spaces.Box(0, np.inf, (1,)),
        arriving=spaces.Box(0, np.inf, (2,)),  # tomorrow, and the day after
        recent_demand=spaces.Box(0, np.inf, (1,)),  # the mean of the last four weeks
        weekday=spaces.Discrete(WEEK),
        promotions=spaces.MultiBinary(WEEK),  # from today on
    )
    action_space = spaces.Dict(
        supplier=spaces.Discrete(3), quantity=spaces.Box(0, LARGEST_ORDER, (1,))
    )

    def __init__(self, years, days=56):
        with Path(__file__).with_name("demand.csv").open() as file:
            rows = list(csv.DictReader(file))
        self.dates = [datetime.date.fromisoformat(row["date"]) for row in rows]
        self.promotions = np.array([row["promotion"] for row in rows], np.int8)
        self.demand = np.array([row["demand"] for row in rows], int)
        self.days = days
        self.first_days = [
            day
            for day in range(4 * WEEK, len(rows) - days - WEEK)
            if self.dates[day].year in years and self.dates[day + days - 1].year in years
        ]
        if not self.first_days:
            raise ValueError(f"demand.csv has no {days} days in a row in {years}.")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.today = self.first_day = self.np_random.choice(self.first_days)
        self.stock, self.arriving = 100, [0, 0, 0]
        return self._observe(), {}

    def step(self, action):
        fees = 0.0
        if action["supplier"] != NOBODY:
            lead_time, order_fee, unit_fee = SUPPLIERS[action["supplier"]]
            quantity = round(float(action["quantity"][0]))
            self.arriving[lead_time - 1] += quantity
            fees = order_fee + unit_fee * quantity
        lost_sales = max(int(self.demand[self.today]) - self.stock, 0)
        self.stock -= int(self.demand[self.today]) - lost_sales
        cost = fees + HOLDING_COST * self.stock + LOST_SALE_COST * lost_sales
        info = {"cost": cost, "fees": fees, "lost_sales": lost_sales, "stock": self.stock}

        self.today += 1
        self.stock += self.arriving.pop(0)
        self.arriving.append(0)
        return self._observe(), -cost, False, self.today == self.first_day + self.days, info

    def _observe(self):
        recent_demand = self.demand[self.today - 4 * WEEK : self.today].mean()
        return {
            "stock": np.array([self.stock], np.float32),
            "arriving": np.array(self.arriving[:2], np.float32),
            "recent_demand": np.array([recent_demand], np.float32),
            "weekday": self.dates[self.today].weekday(),
            "promotions": self.promotions[self.today : self.today + WEEK].copy(),
        }
