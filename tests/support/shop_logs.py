"""A log as a shop keeps it: dates, texts, several shops and no episodes."""

import csv
import datetime
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

ORDER_FOR = {"sun": "large", "rain": "small", "fog": "none", "snow": "rush", "hail": "urgent"}
COLUMNS = {"obs": ["stock", "weather"], "action": "order", "reward": "profit", "env_id": "shop"}
READING = {"columns": COLUMNS, "horizon": 5}


def shop_rows(days=21, weathers=("sun", "rain", "fog"), shops=("North", "South")):
    """The order depends on the weather alone, and the profit numbers the rows."""
    rng, first = np.random.default_rng(0), datetime.date(2024, 1, 1)
    return [
        {
            "date": first + datetime.timedelta(day),
            "shop": shop,
            "stock": int(rng.integers(9)),
            "weather": (weather := weathers[rng.integers(len(weathers))]),
            "order": ORDER_FOR[weather],
            "profit": 100 * number + day,
        }
        for day in range(days)
        for number, shop in enumerate(shops)
    ]


def save(path, rows):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row, default=str) + "\n" for row in rows))
    else:
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
    return path
