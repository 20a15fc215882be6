"""A structure editor: move a cursor over an expression's tree, and edit it until its tests pass."""

import enum
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rollcast.envs.builtin.expressions import (
    CASES,
    MAX_VARIABLES,
    OPERATORS,
    Kind,
    Node,
    draw_problem,
)
from rollcast.envs.options import one_of, whole_number
from rollcast.errors import InputError

_MOVES = ("up", "left", "right")
_WRITABLE = (Kind.FALSE, Kind.TRUE, *OPERATORS)
_MAX_ADDED_NODES = 4
_FLAT_NODES = 32
_MAX_DEPTH = 16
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
        if depth > (deepest := (_FLAT_NODES - 11) // 4 if self._is_flat else _MAX_DEPTH):
            raise InputError(f"`env_config.depth` is at most {deepest} here, not {depth}.")
        self._actions: list[Any] = [*_MOVES, *_WRITABLE]
        if use_done:
            self._actions.append("done")
        count = len(self._actions) + MAX_VARIABLES
        self.action_space = spaces.Discrete(count)
        parts: dict[str, spaces.Space[Any]] = {
            "tree": spaces.Graph(spaces.Box(-1, 1, (_FEATURES,)), spaces.Discrete(len(Edge))),
            "cursor": spaces.Box(0, 2**31, (), np.int64),
            "action_nodes": spaces.Box(-1, 2**31, (MAX_VARIABLES,), np.int64),
        }
        if self._is_flat:
            parts = {"table": spaces.Box(-1, 1, (_FLAT_NODES, _FEATURES + 1))}
        self.observation_space = spaces.Dict(parts | {"action_mask": spaces.MultiBinary(count)})

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.problem = draw_problem(self.np_random, self._depth, self._is_held_out)
        self._path = [self.problem.body]
        self._illegal = 0
        self._update_graph()
        self._max_nodes = len(self._nodes) + _MAX_ADDED_NODES
        return self._observation(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        variable = int(action) - len(self._actions)
        chosen = Kind.VARIABLE if variable >= 0 else self._actions[action]
        if not self._legal[action]:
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
        """Edit the cursor's node. Written on a leaf, an operator gets the leaf and a hole below."""
        node = self._path[-1]
        if kind not in OPERATORS:
            node.children = []
        elif not node.children:
            node.children = [Node(node.kind, variable=node.variable), Node(Kind.HOLE)]
        node.kind, node.variable = kind, variable
        self._update_graph()

    def _mask(self) -> list[bool]:
        node = self._path[-1]
        is_inner = bool(node.children)
        legal = [len(self._path) > 1, is_inner, is_inner]
        # A leaf may not replace a deep subtree, or one edit at the root could pass by luck.
        allows_leaf = not any(child.children for child in node.children)
        allows_operator = is_inner or len(self._nodes) + 2 <= self._max_nodes
        for kind in _WRITABLE:
            is_allowed = allows_operator if kind in OPERATORS else allows_leaf
            legal.append(is_allowed and kind != node.kind)
        if self._use_done:
            legal.append(True)
        current = node.variable if node.kind == Kind.VARIABLE else None
        in_scope = len(self.problem.inputs)
        legal += [allows_leaf and i != current and i < in_scope for i in range(MAX_VARIABLES)]
        return legal

    def _update_graph(self) -> None:
        """Rebuild the graph. Parameters come first, so variable i is declared by node i."""
        body, inputs, outputs = self.problem
        function = Node(Kind.FUNCTION, value=body.evaluate(inputs), wanted=outputs)
        body.demand(outputs)
        nodes = [*(Node(Kind.PARAMETER, value=value) for value in inputs), function, *body.walk()]
        number = {node: index for index, node in enumerate(nodes)}
        self._nodes = number
        edges: list[tuple[int, int, int]] = [
            (number[function], index, Edge.PARAMETER) for index in range(len(inputs))
        ]
        edges.append((number[function], number[body], Edge.BODY))
        for node, index in number.items():
            edges += [(index, number[c], side) for side, c in enumerate(node.children)]
            if node.kind == Kind.VARIABLE:
                edges.append((index, node.variable, Edge.DECLARATION))
        self._edges = np.array(edges)
        kinds, *bits = np.array([(node.kind, *node.value, *node.wanted) for node in nodes], int).T
        values, wanted = _BITS[bits[0]] - _BITS[bits[1]], _BITS[bits[2]] - _BITS[bits[3]]
        alerts = [cases.any(1, keepdims=True) for cases in (values == 0, values * wanted < 0)]
        self._features = np.concatenate([_KINDS[kinds], values, wanted, *alerts], axis=1)

    def _observation(self) -> dict[str, Any]:
        cursor = self._nodes[self._path[-1]]
        self._legal = self._mask()
        mask = np.array(self._legal, np.int8)
        if self._is_flat:
            table = np.zeros((_FLAT_NODES, _FEATURES + 1), np.float32)
            table[: len(self._nodes), :-1] = self._features
            table[cursor, -1] = 1
            return {"table": table, "action_mask": mask}
        edges = self._edges.copy()
        slots = np.arange(MAX_VARIABLES)
        return {
            "tree": spaces.GraphInstance(self._features.copy(), edges[:, 2], edges[:, :2]),
            "cursor": np.array(cursor),
            "action_nodes": np.where(slots < len(self.problem.inputs), slots, -1),
            "action_mask": mask,
        }
