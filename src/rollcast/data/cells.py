"""Turn one column's cells into arrays, and name the row of a cell that does not fit."""

import dataclasses
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from rollcast.data import rllib_arrays
from rollcast.data.chunks import Leaves, Locate, leaves_of
from rollcast.errors import InputError
from rollcast.preprocessing.spaces import Array

_LARGEST = float(np.finfo(np.float32).max)
_WORDS = {
    **dict.fromkeys(("true", "t", "yes", "y", "wahr", "vrai", "verdadero", "vero"), 1),
    **dict.fromkeys(("false", "f", "no", "n", "falsch", "faux", "falso"), 0),
}


def truth_of(text: str) -> int | None:
    return _WORDS.get(text.strip().lower())


@dataclasses.dataclass(frozen=True)
class Column:
    name: str
    cells: Any
    """An array, a list, a mapping or tuple of those, or all of that packed into one text."""
    locate: Locate
    limit: int
    """The most bytes that packed cells may expand to."""

    def refuse(self, row: int, problem: str) -> InputError:
        return InputError(f"{self.locate(row)}: `{self.name}` {problem}.")

    def leaves(self) -> Leaves:
        cells = self._unpacked()
        if isinstance(cells, list) and cells and isinstance(cells[0], Mapping | tuple):
            cells = self._by_key(cells)
        if not isinstance(cells, Mapping | tuple):
            return {(): self._finite(self._array(cells))}
        return {
            keys + inner: leaf
            for keys, part in leaves_of(cells).items()
            for inner, leaf in self._part(keys, part).leaves().items()
        }

    def numbers(self) -> Array:
        leaves = self.leaves()
        if list(leaves) != [()]:
            raise self.refuse(0, "has named parts, but should be plain numbers")
        return leaves[()]

    def scalars(self) -> Array:
        array = self.numbers()
        if array.size != len(array):
            raise self.refuse(0, f"has shape {array.shape[1:]}, but should be one number")
        return array.reshape(-1)

    def whole_numbers(self) -> Array:
        array = self.scalars()
        self._require((array == np.floor(array)) & (abs(array) < 2.0**53), array, "a whole number")
        return array.astype(np.int64)

    def flags(self) -> Array:
        cells = self.cells
        if isinstance(cells, list):
            words = [truth_of(cell) if isinstance(cell, str) else None for cell in cells]
            cells = [
                cell if word is None else word for cell, word in zip(cells, words, strict=True)
            ]
        array = dataclasses.replace(self, cells=cells).scalars()
        self._require((array == 0) | (array == 1), array, "true or false")
        return array.astype(bool)

    def labels(self) -> Array | None:
        """Ids, as whole numbers or as text. None if the column is left empty throughout."""
        cells = self._unpacked()
        if not isinstance(cells, list | np.ndarray):
            raise self.refuse(0, "should hold an id for each row")
        if isinstance(cells, np.ndarray) and cells.dtype.kind in "iu" and cells.size == len(cells):
            return cells.reshape(-1)
        labels = [_label(cell) for cell in (cells if isinstance(cells, list) else cells.tolist())]
        if not any(labels):
            return None
        if "" in labels:
            raise self.refuse(labels.index(""), "is empty")
        return np.array(labels, object)

    def _part(self, keys: tuple[str, ...], cells: Any) -> "Column":
        return dataclasses.replace(self, name=".".join((self.name, *keys)), cells=cells)

    def _unpacked(self) -> Any:
        cells, row = self.cells, 0
        try:
            if rllib_arrays.is_packed(cells):
                return rllib_arrays.unpack(cells, self.limit)
            if isinstance(cells, list) and cells and rllib_arrays.is_packed(cells[0]):
                cells = list(cells)
                for row, cell in enumerate(cells):
                    cells[row] = (
                        rllib_arrays.unpack(cell, self.limit)
                        if rllib_arrays.is_packed(cell)
                        else cell
                    )
        except rllib_arrays.PackingError as error:
            raise self.refuse(row, str(error)) from None
        return cells

    def _by_key(self, cells: list[Any]) -> dict[str, list[Any]]:
        rows = [leaves_of(cell) for cell in cells]
        for index, row in enumerate(rows):
            if row.keys() != rows[0].keys():
                raise self.refuse(index, "has other keys than the rows before")
        tree: dict[str, Any] = {}
        for keys in rows[0]:
            parent = tree
            for key in keys[:-1]:
                parent = parent.setdefault(key, {})
            parent[keys[-1]] = [row[keys] for row in rows]
        return tree

    def _array(self, cells: Any) -> Array:
        array = _numeric(cells)
        if array is not None and array.ndim and (array.size or not len(array)):
            return array
        if not isinstance(cells, list) and np.ndim(cells) == 0:
            raise self.refuse(0, f"should hold a value for each row, not {reprlib.repr(cells)}")
        rows: list[Array] = []
        for index, cell in enumerate(cells):
            row = _numeric(cell)
            if (
                cell is None
                or (isinstance(cell, str) and not cell)
                or (row is not None and not row.size)
            ):
                raise self.refuse(index, "is empty")
            if row is None:
                raise self.refuse(index, f"should be numbers, not {reprlib.repr(cell)}")
            if rows and row.shape != rows[0].shape:
                problem = f"has shape {row.shape}, but {rows[0].shape} in the rows before"
                raise self.refuse(index, problem)
            rows.append(row)
        return np.stack(rows)

    def _finite(self, array: Array) -> Array:
        if array.dtype.kind == "f":
            limit = min(_LARGEST, float(np.finfo(array.dtype).max))
            self._require(np.abs(array) <= limit, array, "a finite number")
        return array

    def _require(self, is_fine: Array, array: Array, expected: str) -> None:
        if not is_fine.all():
            where = tuple(np.argwhere(~is_fine)[0])
            value = "NaN" if np.isnan(array[where]) else f"{array[where]:g}"
            raise self.refuse(where[0], f"holds {value}, but should be {expected}")


def _numeric(cells: Any) -> Array | None:
    try:
        array = np.asarray(cells)
    except (ValueError, TypeError):
        return None
    return array if array.dtype.kind in "biuf" else None


def _label(cell: Any) -> str:
    if isinstance(cell, bytes):
        return cell.decode(errors="replace")
    if isinstance(cell, float):
        return "" if np.isnan(cell) else str(int(cell) if cell.is_integer() else cell)
    return "" if cell is None else str(cell).strip()
