"""Print demand.csv. The data is synthetic: it describes no real shop."""

import datetime

import numpy as np

FIRST, LAST = datetime.date(2019, 1, 1), datetime.date(2023, 12, 31)
BY_WEEKDAY = [0.7, 0.7, 0.8, 0.9, 1.3, 1.7, 0.9]

rng = np.random.default_rng(0)
promotion_days_left = 0
print("date,promotion,demand")
for day in range((LAST - FIRST).days + 1):
    date = FIRST + datetime.timedelta(day)
    promotion_days_left = max(promotion_days_left - 1, 0) or 3 * (rng.random() < 0.05)
    growth = 1.03 ** (day / 365)
    season = 1 + 0.3 * np.sin(2 * np.pi * (day - 90) / 365)
    mean = 20 * growth * season * BY_WEEKDAY[date.weekday()] * (2.5 if promotion_days_left else 1)
    demand = rng.poisson(mean * rng.gamma(25, 1 / 25))
    print(f"{date},{int(promotion_days_left > 0)},{demand}")
