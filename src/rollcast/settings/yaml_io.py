"""Reads and writes YAML files that hold only plain data, within limits on their size."""

import functools
import itertools
import json
import math
import re
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from yaml._yaml import CParser

from rollcast.errors import InputError, notices
from rollcast.settings.arguments import FREE_FORM

MAX_BYTES = 1_000_000
MAX_VALUES = 100_000  # with aliases expanded
MAX_CHARACTERS = 2_000_000  # likewise
MAX_DEPTH = 50

_TAG = "tag:yaml.org,2002:"
_INT = re.compile(r"[-+]?(\d[\d_]*|0x[\da-fA-F][\da-fA-F_]*)$", re.ASCII)
_FLOAT = re.compile(
    r"([-+]?(\d[\d_]*\.?[\d_]*|\.\d[\d_]*)([eE][-+]?\d+)?|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN))$",
    re.ASCII,
)


# Keys whose values are text even if they look like numbers, as in `tags: [2026]`.
_TEXT_KEYS = re.compile(r"tags|wandb\.(project|entity|group|notes|tags)|(.*\.)?tasks\.name")
_NAMED = re.compile(r"methods|envs|methods\..+\.envs")  # their keys are names, such as `0.10`
_LOOKS_LIKE_A_VALUE = re.compile(r"(None|NONE|none|\(.*,.*\)|[-+]?\d+,\d+)$")
_NO_BREAK_SPACE = re.compile("[\u00a0\u2007\u202f]")


class _Loader(
    yaml.composer.Composer,
    CParser,
    yaml.constructor.SafeConstructor,
    yaml.resolver.Resolver,
):
    """Unlike PyYAML's own, reads `3e-4` and `010` as decimal numbers, and `1:30` as text.

    It parses with libyaml, since PyYAML's own parser refuses tabs where YAML allows them.
    """

    def __init__(self, text: str, keys: Sequence[str]) -> None:
        CParser.__init__(self, text)
        yaml.composer.Composer.__init__(self)
        yaml.constructor.SafeConstructor.__init__(self)
        yaml.resolver.Resolver.__init__(self)
        self.doubts: list[tuple[int, str]] = []  # a line, and what may not be read as it was meant
        self._keys = list(keys)  # of the mappings around the node that is being read
        self._depth = 0
        self._values = self._characters = 0
        self._extents: dict[int, tuple[int, int, int]] = {}  # node id -> values, characters, height

    def compose_node(self, parent: Any, index: Any) -> Any:
        # Counted as the file is read, so that a huge document is refused before it is built.
        is_alias = self.check_event(yaml.AliasEvent)
        values, characters = self._values, self._characters
        outer_keys = self._keys
        if isinstance(index, yaml.ScalarNode):
            self._keys = [*outer_keys, index.value]
        self._depth += 1
        self._check_extent(self._depth)
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if is_alias and id(node) not in self._extents:
            raise yaml.YAMLError("an alias refers to the value that holds it")
        if is_alias:
            self._values += self._extents[id(node)][0]
            self._characters += self._extents[id(node)][1]
        else:
            self._values += 1
            if isinstance(node, yaml.ScalarNode):
                self._characters += len(node.value)
            if isinstance(node, yaml.ScalarNode) and not node.style:  # not in quotes
                self._review(node, is_key=isinstance(parent, yaml.MappingNode) and index is None)
            height = 1 + max((self._extents[id(child)][2] for child in _children(node)), default=0)
            self._extents[id(node)] = (self._values - values, self._characters - characters, height)
            _refuse_duplicate_keys(node)
            _refuse_decimal_commas(node)
        self._check_extent(self._depth + self._extents[id(node)][2])
        self._keys = outer_keys
        return node

    def _check_extent(self, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise yaml.YAMLError(f"it is nested more than {MAX_DEPTH} levels deep")
        if self._values > MAX_VALUES:
            raise yaml.YAMLError(f"with aliases expanded it holds over {MAX_VALUES:,} values")
        if self._characters > MAX_CHARACTERS:
            raise yaml.YAMLError("with aliases expanded it holds over 2 MB of text")

    def _review(self, node: yaml.ScalarNode, is_key: bool) -> None:
        """Keep as text what can only be text, and note what may have been meant another way."""
        text, kind, keys = node.value, node.tag.removeprefix(_TAG), self._keys
        is_free_form = bool(FREE_FORM.intersection(keys))
        always_text, doubt = _NAMED if is_key else _TEXT_KEYS, None
        if is_key and kind == "bool" and (not is_free_form or keys[-1] in FREE_FORM):
            node.tag = _TAG + "str"  # the name of a setting or an argument, such as `on`
        elif kind not in ("null", "merge") and always_text.fullmatch(".".join(keys)):
            node.tag = _TAG + "str"
        elif _NO_BREAK_SPACE.search(text):
            doubt = f"{text!r} holds a no-break space, which YAML does not take for a space"
        elif is_free_form and (meaning := _surprising_meaning(text, kind)):
            doubt = f"`{text}` is read as {meaning}. If it is text, put it in quotes"
        if doubt:
            self.doubts.append((node.start_mark.line + 1, doubt))

    def construct_int(self, node: yaml.ScalarNode) -> int:
        digits = node.value.replace("_", "")
        return int(digits, 16 if "x" in digits else 10)

    def refuse_tag(self, node: yaml.Node) -> None:
        tag = node.tag.replace(_TAG, "!!")
        raise yaml.MarkedYAMLError(
            problem=f"the tag {tag} is not allowed: only plain data is",
            problem_mark=node.start_mark,
        )


def _surprising_meaning(text: str, kind: str) -> str | None:
    if kind == "bool" and text.lower() not in ("true", "false"):
        return "true" if text.lower() in ("yes", "on") else "false"
    if kind == "int" and re.fullmatch(r"0\d+", text):
        return f"the number {int(text)}"
    if kind == "float" and text[-1].isdigit() and math.isinf(float(text.replace("_", ""))):
        return "infinity"
    if kind == "str" and _LOOKS_LIKE_A_VALUE.match(text):
        return "text. YAML writes `null`, `[4, 4]` and `1.5`"
    return None


def _refuse_decimal_commas(node: yaml.Node) -> None:
    """`{gamma: 0,99}` is valid YAML, for a `gamma` of 0 and a key 99 that has no value."""
    pairs = node.value if isinstance(node, yaml.MappingNode) and node.flow_style else []
    for (_, whole), (key, value) in itertools.pairwise(pairs):
        if (
            whole.tag == _TAG + "int"
            and key.tag in (_TAG + "int", _TAG + "float")
            and value.value == ""
        ):
            raise yaml.MarkedYAMLError(
                problem=f"the comma in `{whole.value},{key.value}` ends the value. Write numbers "
                "with a decimal point, and with `_` between thousands",
                problem_mark=key.start_mark,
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
_Dumper.add_implicit_resolver(_TAG + "null", _LOOKS_LIKE_A_VALUE, None)  # so that these get quotes
for _class in (_Loader, _Dumper):  # the dumper must quote text that the loader takes for a number
    _class.add_implicit_resolver(_TAG + "int", _INT, list("-+0123456789"))
    _class.add_implicit_resolver(_TAG + "float", _FLOAT, list("-+.0123456789"))


def loads(text: str, source: str, keys: Sequence[str] = (), notify: bool = False) -> Any:
    """`keys` say where in an experiment the text belongs, if it is not a whole file.

    With `notify`, there is a notice for each value that YAML may not read as its writer meant.
    """
    try:
        loader = _Loader(text, keys)
        values = loader.get_single_data()
    except yaml.MarkedYAMLError as error:
        cause = ", ".join(part for part in (error.context, error.problem) if part)
        mark = error.problem_mark
        if mark and mark.line >= len(text.splitlines()):  # what was opened there never ended
            mark = error.context_mark or mark
        line = f", line {mark.line + 1}" if mark else ""
        raise InputError(f"{source}{line}: {cause}.{_invisible_cause(text, error)}") from None
    except (yaml.YAMLError, ValueError, KeyError) as error:  # `!!int x` raises a ValueError
        raise InputError(f"{source} cannot be read: {' '.join(str(error).split())}.") from None
    for number, doubt in loader.doubts if notify else ():
        notices.warning("%s%s: %s.", source, "" if keys else f", line {number}", doubt)
    return values


def _invisible_cause(text: str, error: yaml.MarkedYAMLError) -> str:
    """Name a character that looks like a space, in the lines that the error is about."""
    marked = [mark.line for mark in (error.context_mark, error.problem_mark) if mark] or [0]
    first = max(min(marked) - 1, 0)
    for number, line in enumerate(text.splitlines()[first : max(marked) + 1], start=first + 1):
        if _NO_BREAK_SPACE.search(line):
            return f" Line {number} has a no-break space. Type a plain space in its place."
        if re.match(r" *\t", line):
            return f" Line {number} is indented with a tab, and YAML needs spaces."
    return ""


def load(path: Path, name: str | None = None, notify: bool = False) -> dict[str, Any]:
    """Errors call the file `name`, if that is given."""
    name = name or str(path)
    values = loads(read_text(path, name), name, notify=notify)
    if values is None:
        raise InputError(f"{name} is empty.")
    if not isinstance(values, dict):
        raise InputError(f"{name} should hold keys and values, such as `env: CartPole-v1`.")
    return values


def read_text(path: Path, name: str) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}.") from None
    if len(raw) > MAX_BYTES:
        raise InputError(f"{name} is larger than 1 MB, the limit for an experiment file.")
    try:
        # YAML marks its encodings as JSON does. PyYAML itself would miss UTF-16 with no BOM.
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{name}, line {line}: not UTF-8 or UTF-16. Save it as UTF-8.") from None


def value_in(dumped: str, key: str, *inner: str) -> Any:
    """Return the value at these keys in a text from `dumps`, or None. It must not be changed.

    Only that entry's lines are parsed, since a whole saved experiment takes milliseconds.
    """
    entry = re.search(rf"\n({key}:(.*)((?:\n(?:[ #-].*)?$)*))", f"\n{dumped}", re.MULTILINE)
    if entry and inner and not entry[2].strip():
        return value_in(textwrap.dedent(entry[3]), *inner)
    value = _entry(entry[1])[key] if entry else None
    for name in inner:
        value = value and value.get(name)
    return value


@functools.lru_cache(1024)
def _entry(text: str) -> Any:
    return loads(text, f"`{text.partition(':')[0]}`")


def check_can_be_read(text: str, name: str) -> None:
    """Refuse what `load` would, before a run stores it: a large array from Python, for one."""
    if len(text.encode(errors="replace")) > MAX_BYTES or text.count(",") > MAX_VALUES // 2:
        raise InputError(
            f"{name} is too large to store, with over 1 MB or {MAX_VALUES // 2:,} values. Keep "
            "large arrays in a file, and give its path."
        )


def dumps(values: dict[str, Any]) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
