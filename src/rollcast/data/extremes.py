"""Tracks each column's minimum and maximum, so that a check against a space can name a row."""

import dataclasses

import numpy as np

from rollcast.data.chunks import Locate
from rollcast.preprocessing.spaces import Array


@dataclasses.dataclass
class Extremes:
    low: Array
    high: Array
    low_at: list[str]
    high_at: list[str]
    fraction_at: list[str | None]
    """The place of each column's first value that is not a whole number."""

    @classmethod
    def empty(cls, width: int) -> "Extremes":
        low = np.full(width, np.inf)
        return cls(low, -low, [""] * width, [""] * width, [None] * width)

    def add(self, rows: Array, locate: Locate) -> None:
        for column in np.flatnonzero(rows.min(0) < self.low):
            row = int(rows[:, column].argmin())
            self.low[column], self.low_at[column] = rows[row, column], locate(row)
        for column in np.flatnonzero(rows.max(0) > self.high):
            row = int(rows[:, column].argmax())
            self.high[column], self.high_at[column] = rows[row, column], locate(row)
        if rows.dtype.kind == "f":
            whole = [column for column, place in enumerate(self.fraction_at) if place is None]
            is_fraction = rows[:, whole] != np.floor(rows[:, whole])
            for index in np.flatnonzero(is_fraction.any(0)):
                self.fraction_at[whole[index]] = locate(int(is_fraction[:, index].argmax()))

    def outside(self, columns: Array, low: Array, high: Array) -> tuple[str, float] | None:
        """Return the place and value of an extreme of `columns` that is out of bounds, if any."""
        for values, places, is_out in (
            (self.high, self.high_at, self.high[columns] > high),
            (self.low, self.low_at, self.low[columns] < low),
        ):
            if is_out.any():
                column = columns[is_out.argmax()]
                return places[column], float(values[column])
        return None

    def first_fraction(self, columns: Array) -> str | None:
        return next(filter(None, (self.fraction_at[column] for column in columns)), None)
