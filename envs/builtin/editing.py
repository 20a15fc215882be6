"""A structure editor: move a cursor over an expression's tree, and edit it until its tests pass."""

import enum
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rollcast.envs.builtin.expressions import (
    CASES,
    MOST_VARIABLES,
    OPERATORS,
    Kind,
    Node,
    draw_problem,
)
from rollcast.envs.options import one_of, whole_number
from rollcast.errors import InputError

_MOVES = ("up", "left", "right")
_WRITTEN = (Kind.FALSE, Kind.TRUE, *OPERATORS)
_ROOM_TO_GROW, _FLAT_NODES, _DEEPEST = 4, 32, 16
_FEATURES = len(Kind) + 2 * CASES + 2
_BITS = (np.arange(1 << CASES)[:, None] >> np.arange(CASES) & 1).astype(np.float32)
_KINDS = np.eye(len(Kind), dtype=np.float32)


class Edge(enum.IntEnum):
    LEFT = 0
    RIGHT = 1
    BODY = 2
    PARAMETER = 3
    DECLARATION = 4


class ExpressionEditing(gym.Env[Any, Any]):
    """The actions are the moves, the constants and operators, `done` if `use_done`, and then one
    for each variable in scope. Passing the tests earns 1. An illegal action changes nothing."""

    metadata = {"render_modes": ["ansi"], "render_fps": 2}  # noqa: RUF012

    def __init__(
        self,
        depth: int = 2,
        held_out: bool = False,
        use_done: bool = False,
        observation: str = "graph",
        render_mode: str | None = None,
    ) -> None:
        self._depth = whole_number("depth", depth, 1)
        self._is_held_out = one_of("held_out", held_out, False, True)
        self._use_done = one_of("use_done", use_done, False, True)
        self._is_flat = one_of("observation", observation, "graph", "flat") == "flat"
        self.render_mode = one_of("render_mode", render_mode, None, "ansi")
        # A level adds up to four nodes to the eleven that the rest can have.
        if depth > (deepest := (_FLAT_NODES - 11) // 4 if self._is_flat else _DEEPEST):
            raise InputError(f"`env_config.depth` is at most {deepest} here, not {depth}.")
        self._actions: list[Any] = [*_MOVES, *_WRITTEN, *["done"] * use_done]
        self.action_space = spaces.Discrete(count := len(self._actions) + MOST_VARIABLES)
        parts: dict[str, spaces.Space[Any]] = {
            "tree": spaces.Graph(spaces.Box(-1, 1, (_FEATURES,)), spaces.Discrete(len(Edge))),
            "cursor": spaces.Box(0, 2**31, (), np.int64),
            "action_nodes": spaces.Box(-1, 2**31, (MOST_VARIABLES,), np.int64),
        }
        if self._is_flat:
            parts = {"table": spaces.Box(-1, 1, (_FLAT_NODES, _FEATURES + 1))}
        self.observation_space = spaces.Dict(parts | {"action_mask": spaces.MultiBinary(count)})

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.problem = draw_problem(self.np_random, self._depth, self._is_held_out)
        self._path, self._illegal = [self.problem.body], 0
        self._describe()
        self._most_nodes = len(self._nodes) + _ROOM_TO_GROW
        return self._observation(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        is_legal, variable = self._legal[action], int(action) - len(self._actions)
        chosen = Kind.VARIABLE if variable >= 0 else self._actions[action]
        if not is_legal:
            self._illegal += 1
        elif chosen == "up":
            self._path.pop()
        elif chosen in _MOVES:
            self._path.append(self._path[-1].children[chosen == "right"])
        elif chosen != "done":
            self._write(chosen, max(variable, 0))
        passes = self.problem.body.value == self.problem.outputs
        is_over = chosen == "done" if self._use_done else passes
        info = {"success": is_over and passes, "illegal": self._illegal}
        return self._observation(), float(info["success"]), is_over, False, info

    def render(self) -> Any:
        return f"{self.problem.body}, at {self._path[-1]}" if self.render_mode else None

    def _write(self, kind: Kind, variable: int) -> None:
        """A leaf replaces all below it. An operator on a leaf keeps it, beside a new hole."""
        node = self._path[-1]
        if kind not in OPERATORS:
            node.children = []
        elif not node.children:
            node.children = [Node(node.kind, variable=node.variable), Node(Kind.HOLE)]
        node.kind, node.variable = kind, variable
        self._describe()

    def _mask(self) -> list[bool]:
        node, has_room = self._path[-1], len(self._nodes) + 2 <= self._most_nodes
        is_inner, own = bool(node.children), node.variable if node.kind == Kind.VARIABLE else None
        legal = [len(self._path) > 1, is_inner, is_inner]
        # Or one variable could stand for a whole tree that happens to equal it, hole and all.
        is_small = not any(child.children for child in node.children)
        can_write = {False: is_small, True: is_inner or has_room}
        legal += [kind != node.kind and can_write[kind in OPERATORS] for kind in _WRITTEN]
        legal += [True] * self._use_done
        legal += [is_small and own != i < len(self.problem.inputs) for i in range(MOST_VARIABLES)]
        return legal

    def _describe(self) -> None:
        """The parameters come first, so a variable's number is that of its declaration's node."""
        body, inputs, outputs = self.problem
        function = Node(Kind.FUNCTION, value=body.evaluate(inputs), wanted=outputs)
        body.demand(outputs)
        nodes = [*(Node(Kind.PARAMETER, value=value) for value in inputs), function, *body.walk()]
        self._nodes = number = {node: index for index, node in enumerate(nodes)}
        edges: list[tuple[int, int, int]] = [
            (number[function], index, Edge.PARAMETER) for index in range(len(inputs))
        ]
        edges.append((number[function], number[body], Edge.BODY))
        for node, index in number.items():
            edges += [(index, number[c], side) for side, c in enumerate(node.children)]
            edges += [(index, node.variable, Edge.DECLARATION)] * (node.kind == Kind.VARIABLE)
        self._edges = np.array(edges)
        kinds, *bits = np.array([(node.kind, *node.value, *node.wanted) for node in nodes], int).T
        values, wanted = _BITS[bits[0]] - _BITS[bits[1]], _BITS[bits[2]] - _BITS[bits[3]]
        alerts = [cases.any(1, keepdims=True) for cases in (values == 0, values * wanted < 0)]
        self._features = np.concatenate([_KINDS[kinds], values, wanted, *alerts], axis=1)

    def _observation(self) -> dict[str, Any]:
        cursor, slots = self._nodes[self._path[-1]], np.arange(MOST_VARIABLES)
        self._legal = self._mask()
        mask = np.array(self._legal, np.int8)
        if self._is_flat:
            table = np.zeros((_FLAT_NODES, _FEATURES + 1), np.float32)
            table[: len(self._nodes), :-1], table[cursor, -1] = self._features, 1
            return {"table": table, "action_mask": mask}
        edges = self._edges.copy()
        return {
            "tree": spaces.GraphInstance(self._features.copy(), edges[:, 2], edges[:, :2]),
            "cursor": np.array(cursor),
            "action_nodes": np.where(slots < len(self.problem.inputs), slots, -1),
            "action_mask": mask,
        }
