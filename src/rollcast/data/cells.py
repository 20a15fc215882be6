"""Converts a column's cells to arrays. An error names the row of the first bad cell."""

import dataclasses
import re
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from rollcast.data import dates, rllib_arrays
from rollcast.data.categories import Categories, Texts, is_number, no_numbers
from rollcast.data.chunks import Leaves, Locate, Times, leaves_of
from rollcast.errors import InputError
from rollcast.preprocessing.named_columns import parse_bool, takes_indices
from rollcast.preprocessing.spaces import Array, as_array

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_LOGARITHM = re.compile(r"(?i)(?<![a-z])log[\W_]?(p|probs?|probability|propensity|pscore)$")


@dataclasses.dataclass(frozen=True)
class Column:
    name: str
    cells: Any
    """An array, a list, `Texts`, a mapping or tuple of those, or a string that RLlib packed."""
    locate: Locate
    max_unpacked_bytes: int
    may_be_blank: bool = False
    """Whether to read a cell with no numbers as NaN, in place of refusing it."""
    categories: Categories | None = None
    """Where texts are numbered, if the column may hold any."""
    role: str = ""
    key: str = ""
    """Its name among the `categories`. `next_obs` goes by the names of `obs`."""
    stem: str = ""
    """What the `key`s of its parts begin with."""

    def error(self, row: int, problem: str) -> InputError:
        return InputError(f"{self.locate(row)}: `{self.name}` {problem}.")

    def leaves(self) -> Leaves:
        if self.categories is not None and (codes := self._codes(self.categories)) is not None:
            return {(): codes}
        if isinstance(self.cells, Texts):
            return dataclasses.replace(self, cells=self._unpacked(), categories=None).leaves()
        if self.may_be_blank and isinstance(self.cells, list) and any(map(_is_blank, self.cells)):
            return self._leaves_with_blanks()
        cells = self._unpacked()
        if isinstance(cells, list) and cells and isinstance(cells[0], Mapping | tuple):
            parts = self._by_key(cells)
        elif isinstance(cells, Mapping | tuple):
            parts = leaves_of(cells)
        else:
            return {(): self._finite(self._array(cells))}
        return {
            keys + inner: leaf
            for keys, part in parts.items()
            for inner, leaf in self.part(keys, part).leaves().items()
        }

    def _codes(self, categories: Categories) -> Array | None:
        """Return the number of each row's category, or None if the column holds none."""
        cells, is_known = self.cells, self.key in categories
        if isinstance(cells, np.ndarray) and cells.ndim == 1:
            cells = cells.tolist() if is_known or cells.dtype.kind in "US" else cells
        if isinstance(cells, list) and cells and not rllib_arrays.is_packed(cells[0]):
            kinds = set(map(type, cells)) - {type(None)}
            if is_known and kinds == {int} and takes_indices(texts := categories.stated(self.key)):
                by_index = dict(enumerate(texts))
                cells = [by_index.get(cell, cell) for cell in cells]
            if kinds <= {str, bytes, int, float, bool} and (is_known or kinds & {str, bytes}):
                cells = Texts.of(cells)
        is_following = self.role == "next_obs"
        if not isinstance(cells, Texts) or not (
            is_known or (not is_following and categories.adopt(self.key, cells, are_typed=True))
        ):
            categories.note_numbers(self.key)
            return None
        if self.role == "action" and "" in cells.distinct and "" not in categories.stated(self.key):
            raise self.error(cells.first_row(cells.distinct.index("")), "is empty")
        return categories.code(self.key, cells, self.locate, is_following)

    def _leaves_with_blanks(self) -> Leaves:
        rows = [row for row, cell in enumerate(self.cells) if not _is_blank(cell)]
        cells = [self.cells[row] for row in rows]
        filled = dataclasses.replace(self, cells=cells, locate=lambda row: self.locate(rows[row]))
        leaves = {}
        for keys, leaf in filled.leaves().items():
            leaves[keys] = np.full((len(self.cells), *leaf.shape[1:]), np.nan, np.float32)
            leaves[keys][rows] = leaf
        return leaves

    def action_leaves(self) -> Leaves:
        """Like `leaves`, where a list whose items differ in shape is a Tuple, as in JSON."""
        cells = self.cells if isinstance(self.cells, Texts) else self._unpacked()
        if isinstance(cells, list) and as_array(cells).dtype == object:
            cells = list(map(_with_tuples, cells))
        if not (leaves := dataclasses.replace(self, cells=cells).leaves()):
            raise self.error(0, "is empty")
        return leaves

    def numbers(self) -> Array:
        leaves = self.leaves()
        if list(leaves) != [()]:
            raise self.error(0, "has named parts, but should be plain numbers")
        return leaves[()]

    def scalars(self) -> Array:
        array = self.numbers()
        if array.size != len(array):
            raise self.error(0, f"has shape {array.shape[1:]}, but should be one number")
        return array.reshape(-1)

    def whole_numbers(self) -> Array:
        array = self.scalars()
        self._require((array == np.floor(array)) & (abs(array) < 2.0**53), array, "a whole number")
        return array.astype(np.int64)

    def holds_dates(self) -> bool:
        if isinstance(cells := self.cells, np.ndarray):
            return bool(cells.dtype.kind == "M")
        texts = cells.distinct if isinstance(cells, Texts) else cells
        is_text = isinstance(texts, list) and any(map(dates.looks_like_date, texts[:3]))
        return is_text or isinstance(cells, pa.Array)

    def times(self, clock: "Column | None" = None) -> Times:
        """Return dates, or numbers that stand for times. `clock` has their times of day."""
        if not (clock or self.holds_dates()):
            numbers = self.scalars()
            numbers = numbers.astype(np.promote_types(numbers.dtype, np.int64))
            return dates.as_dates(numbers) or Times(numbers, numbers, are_dates=False)
        cells = self._in_arrow()
        return dates.parse(dates.joined(cells, clock._in_arrow()) if clock else cells, self.error)

    def _in_arrow(self) -> pa.Array:
        if isinstance(cells := self.cells, Texts):
            return pa.array(cells.distinct, pa.string()).take(cells.indices)
        if isinstance(cells, list) and set(map(type, cells)) != {str}:
            cells = [cell if cell is None else str(cell) for cell in cells]
        return cells if isinstance(cells, pa.Array) else pa.array(cells)

    def probabilities(self) -> Array:
        """Return probabilities or densities, which are NaN where a cell is blank."""
        cells = self._unpacked()
        if isinstance(cells, list):
            cells = [np.nan if cell is None or cell == "" else cell for cell in cells]
        column = dataclasses.replace(self, cells=self._array(cells), may_be_blank=True)
        array = column.scalars().astype(np.float64)
        if _LOGARITHM.search(self.name):
            self._require(~(array > np.log(_FLOAT32_MAX)), array, "a probability's logarithm")
            return np.asarray(np.exp(array))
        self._require(~((array < 0) | np.isinf(array)), array, "a probability")
        return array

    def flags(self) -> Array:
        cells = self._unpacked()
        if isinstance(cells, list):
            truths = {c: parse_bool(c) for c in cells if isinstance(c, str)}
            cells = [
                truths[c] if isinstance(c, str) and truths[c] is not None else c for c in cells
            ]
        array = dataclasses.replace(self, cells=cells).scalars()
        self._require((array == 0) | (array == 1), array, "true or false")
        return array.astype(bool)

    def labels(self) -> Array | None:
        """Return the cells as ids, whole numbers or text, or None if all of them are empty."""
        cells = self.cells if isinstance(self.cells, Texts) else self._unpacked()
        if not isinstance(cells, list | np.ndarray | Texts):
            raise self.error(0, "should hold an id for each row")
        if isinstance(cells, np.ndarray) and cells.dtype.kind in "iu" and cells.size == len(cells):
            return cells.reshape(-1)
        if not isinstance(cells, Texts):
            cells = cells if isinstance(cells, list) else cells.tolist()
            is_nested = set(map(type, cells)) & {list, dict, np.ndarray}
            cells = Texts.of(list(map(str, cells)) if is_nested else cells)
        if not any(cells.distinct):
            return None
        if "" in cells.distinct:
            raise self.error(cells.first_row(cells.distinct.index("")), "is empty")
        return cells.spread(cells.distinct)

    def part(self, keys: tuple[str, ...], cells: Any) -> "Column":
        name, key = (".".join((own, *keys)) for own in (self.name, self.stem))
        return dataclasses.replace(self, name=name, cells=cells, key=key, stem=key)

    def _unpacked(self) -> Any:
        """Undo RLlib's packing, which is applied to the whole column or to each cell."""
        if isinstance(self.cells, Texts):
            return self.cells.spread(self.cells.distinct).tolist()
        if isinstance(self.cells, list) and self.cells and rllib_arrays.is_packed(self.cells[0]):
            return [self._unpack(cell, row) for row, cell in enumerate(self.cells)]
        return self._unpack(self.cells, 0)

    def _unpack(self, value: Any, row: int) -> Any:
        if not rllib_arrays.is_packed(value):
            return value
        try:
            return rllib_arrays.unpack(value, self.max_unpacked_bytes)
        except rllib_arrays.PackingError as error:
            raise self.error(row, str(error)) from None

    def _by_key(self, cells: list[Any]) -> dict[tuple[str, ...], list[Any]]:
        rows = [leaves_of(cell) for cell in cells]
        for index, row in enumerate(rows):
            if row.keys() != rows[0].keys():
                raise self.error(index, "has other keys than the rows before")
        return {keys: [row[keys] for row in rows] for keys in rows[0]}

    def _array(self, cells: Any) -> Array:
        array = as_array(cells)
        if array.dtype.kind in "biuf" and array.ndim and (array.size or not len(array)):
            return array
        if not isinstance(cells, list) and np.ndim(cells) == 0:
            raise self.error(0, f"should hold a value for each row, not {reprlib.repr(cells)}")
        rows: list[Array] = []
        for index, cell in enumerate(cells):
            row = as_array(cell)
            if cell is None or (isinstance(cell, str) and not cell) or not row.size:
                raise self.error(index, "is empty")
            if isinstance(cell, str) and self.role in ("obs", "action"):
                texts = (c for c in cells if isinstance(c, str) and not is_number(c))
                cell = next(texts, cell)
                raise self.error(list(cells).index(cell), no_numbers(cell, self.key))
            if row.dtype.kind not in "biuf":
                raise self.error(index, f"should be numbers, not {reprlib.repr(cell)}")
            if rows and row.shape != rows[0].shape:
                problem = f"has shape {row.shape}, but {rows[0].shape} in the rows before"
                raise self.error(index, problem)
            rows.append(row)
        return np.stack(rows)

    def _finite(self, array: Array) -> Array:
        if array.dtype.kind == "f":
            limit = min(_FLOAT32_MAX, float(np.finfo(array.dtype).max))
            is_valid = np.abs(array) <= limit
            if self.may_be_blank:
                is_valid |= ~np.isfinite(array)
            self._require(is_valid, array, "a finite number")
        return array

    def _require(self, is_valid: Array, array: Array, expected: str) -> None:
        if not is_valid.all():
            where = tuple(np.argwhere(~is_valid)[0])
            value = "NaN" if np.isnan(array[where]) else f"{array[where]:g}"
            raise self.error(where[0], f"holds {value}, but should be {expected}")


def _is_blank(cell: Any) -> bool:
    if isinstance(cell, float):
        return not np.isfinite(cell)
    return cell is None or (isinstance(cell, str) and not rllib_arrays.is_packed(cell))


def _with_tuples(cell: Any) -> Any:
    if isinstance(cell, Mapping):
        return {key: _with_tuples(part) for key, part in cell.items()}
    has_parts = isinstance(cell, list) and not all(p is None or np.isscalar(p) for p in cell)
    if isinstance(cell, tuple) or (has_parts and as_array(cell).dtype == object):
        return tuple(map(_with_tuples, cell))
    return cell
