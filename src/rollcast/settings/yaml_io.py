"""Reads and writes YAML files that hold only plain data, within limits on their size."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from rollcast.errors import InputError

MAX_BYTES = 1_000_000
MAX_VALUES = 100_000  # with aliases expanded
MAX_DEPTH = 50

_TAG = "tag:yaml.org,2002:"
_INT = re.compile(r"[-+]?(\d[\d_]*|0x[\da-fA-F][\da-fA-F_]*)$", re.ASCII)
_FLOAT = re.compile(
    r"([-+]?(\d[\d_]*\.?[\d_]*|\.\d[\d_]*)([eE][-+]?\d+)?|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN))$",
    re.ASCII,
)


class _Loader(yaml.SafeLoader):
    """Unlike PyYAML's own, reads `3e-4` and `010` as decimal numbers, and `1:30` as text."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = 0
        self._values = 0
        self._extents: dict[int, tuple[int, int]] = {}  # node id -> (value count, height)

    def compose_node(self, parent: Any, index: Any) -> Any:
        # Counted as the file is read, so that a huge document is refused before it is built.
        is_alias = self.check_event(yaml.AliasEvent)
        before = self._values
        self._depth += 1
        self._check_extent(self._depth)
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if is_alias and id(node) not in self._extents:
            raise yaml.YAMLError("an alias refers to the value that holds it")
        if is_alias:
            self._values += self._extents[id(node)][0]
        else:
            self._values += 1
            heights = [self._extents[id(child)][1] for child in _children(node)]
            self._extents[id(node)] = (self._values - before, 1 + max(heights, default=0))
            _refuse_duplicate_keys(node)
        self._check_extent(self._depth + self._extents[id(node)][1])
        return node

    def _check_extent(self, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise yaml.YAMLError(f"it is nested more than {MAX_DEPTH} levels deep")
        if self._values > MAX_VALUES:
            raise yaml.YAMLError(f"with aliases expanded it holds over {MAX_VALUES:,} values")

    def construct_int(self, node: yaml.ScalarNode) -> int:
        digits = node.value.replace("_", "")
        return int(digits, 16 if "x" in digits else 10)

    def refuse_tag(self, node: yaml.Node) -> None:
        tag = node.tag.replace(_TAG, "!!")
        raise yaml.MarkedYAMLError(
            problem=f"the tag {tag} is not allowed: only plain data is",
            problem_mark=node.start_mark,
        )


def _children(node: yaml.Node) -> list[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [child for pair in node.value for child in pair]
    return list(node.value) if isinstance(node, yaml.SequenceNode) else []


def _refuse_duplicate_keys(node: yaml.Node) -> None:
    if not isinstance(node, yaml.MappingNode):
        return
    first_lines: dict[tuple[str, str], int] = {}
    for key, _ in node.value:
        if not isinstance(key, yaml.ScalarNode):
            continue
        if (key.tag, key.value) in first_lines:
            line = first_lines[key.tag, key.value]
            raise yaml.MarkedYAMLError(
                problem=f"duplicate key `{key.value}`, first given on line {line}",
                problem_mark=key.start_mark,
            )
        first_lines[key.tag, key.value] = key.start_mark.line + 1


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_list(self, data: Any) -> Any:
        inline = not any(isinstance(item, dict) for item in data)
        return self.represent_sequence(_TAG + "seq", data, flow_style=inline)


_Loader.yaml_implicit_resolvers = {
    first: [(tag, rule) for tag, rule in rules if tag.endswith(("bool", "null", "merge"))]
    for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.yaml_constructors = {
    **{
        _TAG + kind: yaml.SafeLoader.yaml_constructors[_TAG + kind]
        for kind in ("null", "bool", "float", "str", "seq", "map")
    },
    _TAG + "int": _Loader.construct_int,
    None: _Loader.refuse_tag,
}
_Dumper.add_representer(list, _Dumper.represent_list)
for _class in (_Loader, _Dumper):  # the dumper must quote text that the loader takes for a number
    _class.add_implicit_resolver(_TAG + "int", _INT, list("-+0123456789"))
    _class.add_implicit_resolver(_TAG + "float", _FLOAT, list("-+.0123456789"))


def loads(text: str, source: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        cause = ", ".join(part for part in (error.context, error.problem) if part)
        raise InputError(f"{source}{line}: {cause}.") from None
    except (yaml.YAMLError, ValueError, KeyError) as error:  # `!!int x` raises a ValueError
        raise InputError(f"{source} cannot be read: {' '.join(str(error).split())}.") from None


def load(path: Path, name: str | None = None) -> dict[str, Any]:
    """Errors call the file `name`, if that is given."""
    name = name or str(path)
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}.") from None
    if len(raw) > MAX_BYTES:
        raise InputError(f"{name} is larger than 1 MB, the limit for an experiment file.")
    try:
        # YAML marks its encodings as JSON does. PyYAML itself would miss UTF-16 with no BOM.
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{name}, line {line}: not UTF-8 or UTF-16. Save it as UTF-8.") from None
    values = loads(text, name)
    if values is None:
        raise InputError(f"{name} is empty.")
    if not isinstance(values, dict):
        raise InputError(f"{name} should hold keys and values, such as `env: CartPole-v1`.")
    return values


def dumps(values: dict[str, Any]) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
