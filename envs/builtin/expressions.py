"""Boolean expressions with holes, evaluated on all test cases at once."""

import dataclasses
import enum
import itertools
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

CASES = 8
MAX_VARIABLES = 3
_ALL = (1 << CASES) - 1
_MIN_CASES_THAT_DEPEND_ON_THE_HOLE = 6  # so that few wrong edits pass by luck
_HELD_OUT_ONE_IN = 5


class Kind(enum.IntEnum):
    FUNCTION = 0
    PARAMETER = 1
    HOLE = 2  # for a leaf or, if it has children, for an operator
    VARIABLE = 3
    FALSE = 4
    TRUE = 5
    AND = 6
    OR = 7
    XOR = 8


OPERATORS = (Kind.AND, Kind.OR, Kind.XOR)


class Truth(NamedTuple):
    """Two bit sets of test cases. A case that is in neither is unknown, or does not matter."""

    true: int = 0
    false: int = 0

    @classmethod
    def of(cls, bits: int) -> "Truth":
        return cls(bits, ~bits & _ALL)

    def __xor__(self, other: "Truth") -> "Truth":
        return Truth(
            self.true & other.false | self.false & other.true,
            self.true & other.true | self.false & other.false,
        )

    def where(self, cases: int) -> "Truth":
        return Truth(self.true & cases, self.false & cases)

    @property
    def unknown(self) -> int:
        return CASES - (self.true | self.false).bit_count()


@dataclasses.dataclass(eq=False)
class Node:
    kind: Kind
    children: list["Node"] = dataclasses.field(default_factory=list)
    variable: int = 0
    value: Truth = Truth()  # noqa: RUF009
    wanted: Truth = Truth()  # noqa: RUF009

    def __str__(self) -> str:
        name = {Kind.VARIABLE: "xyz"[self.variable], Kind.HOLE: "?"}.get(self.kind)
        name = name or self.kind.name.lower()
        return f"({self.children[0]} {name} {self.children[1]})" if self.children else name

    def walk(self) -> Iterator["Node"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def evaluate(self, inputs: Sequence[Truth]) -> Truth:
        """Compute and store `value` for this node and its descendants."""
        parts = [child.evaluate(inputs) for child in self.children]
        match self.kind:
            case Kind.AND:
                self.value = Truth(parts[0].true & parts[1].true, parts[0].false | parts[1].false)
            case Kind.OR:
                self.value = Truth(parts[0].true | parts[1].true, parts[0].false & parts[1].false)
            case Kind.XOR:
                self.value = parts[0] ^ parts[1]
            case Kind.VARIABLE:
                self.value = inputs[self.variable]
            case Kind.TRUE | Kind.FALSE:
                self.value = Truth.of(_ALL if self.kind == Kind.TRUE else 0)
            case _:
                self.value = Truth()
        return self.value

    def demand(self, wanted: Truth) -> None:
        """Set `wanted` in this subtree: the value with which each node would pass the tests."""
        self.wanted = wanted
        for child, sibling in zip(self.children, reversed(self.children), strict=True):
            match self.kind:
                case Kind.AND:
                    child.demand(wanted.where(sibling.value.true))
                case Kind.OR:
                    child.demand(wanted.where(sibling.value.false))
                case Kind.XOR:
                    child.demand(wanted ^ sibling.value)
                case _:
                    child.demand(Truth())


class Problem(NamedTuple):
    body: Node
    inputs: list[Truth]
    outputs: Truth


def draw_problem(rng: np.random.Generator, depth: int, is_held_out: bool) -> Problem:
    """Draw a correct expression, and replace one node, `depth` below the root, with a hole.

    A hash of its text decides whether it is held out, so training never sees a held-out one.
    """
    draws = itertools.chain.from_iterable(
        rng.integers(3 << CASES, size=64).tolist() for _ in itertools.count()
    )
    while True:
        inputs = [Truth.of(next(draws) & _ALL) for _ in range(2 + next(draws) % 2)]
        gap = _small_expression(draws, len(inputs))
        missing, gap.kind = gap.kind, Kind.HOLE
        body = gap
        for _ in range(depth):
            body = _wrapped(body, draws, inputs)
        if is_held_out == (zlib.crc32(str(body).encode()) % _HELD_OUT_ONE_IN == 0):
            gap.kind = missing
            outputs = body.evaluate(inputs)
            gap.kind = Kind.HOLE
            return Problem(body, inputs, outputs)


def _wrapped(inner: Node, draws: Iterator[int], inputs: list[Truth]) -> Node:
    while True:
        pair = [inner, _small_expression(draws, len(inputs))]
        outer = Node(OPERATORS[next(draws) % 3], pair[:: 1 if next(draws) % 2 else -1])
        if outer.evaluate(inputs).unknown >= _MIN_CASES_THAT_DEPEND_ON_THE_HOLE:
            return outer


def _small_expression(draws: Iterator[int], variables: int) -> Node:
    def leaf() -> Node:
        choice = next(draws) % 12
        if choice < 2:
            return Node(Kind.TRUE if choice else Kind.FALSE)
        return Node(Kind.VARIABLE, variable=choice % variables)

    return leaf() if next(draws) % 3 else Node(OPERATORS[next(draws) % 3], [leaf(), leaf()])
