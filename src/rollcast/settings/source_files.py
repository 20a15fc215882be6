"""Find the user's Python files behind a reference, by reading their imports and running none."""

import ast
import contextlib
import functools
import importlib.machinery
import importlib.util
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

Imports = dict[Path, list[Path]]  # each file with those that it imports, which come before it
_INSTALLED = re.compile(r"/(site|dist)-packages/")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_ENTRY_POINT = re.compile(r"([\w.]+):[\w.]+")  # as in `gym.register(entry_point="shop:Shop")`


def is_users(module: str, file: object) -> bool:
    """Whether a module is source that its user may edit, and no installed library or Rollcast."""
    if not (isinstance(file, str) and file.endswith(".py")):
        return False
    is_installed = _INSTALLED.search(file) or file.startswith(_STANDARD_LIBRARY)
    if is_installed or module.partition(".")[0] in ("rollcast", "__main__"):
        return False
    path = Path(file)
    return not any(each.name in _installed_in(each.parent) for each in (path, *path.parents))


@functools.cache
def _installed_in(folder: Path) -> set[str]:
    """Return the packages and modules that `pip install --target` has put in this folder."""
    records = (record.read_text("utf-8") for record in folder.glob("*.dist-info/RECORD"))
    return {name for text in records for name in re.findall(r"^[^/,\n]+", text, re.M)}


def behind(sources: Iterable[str], folders: Sequence[str]) -> Imports:
    """Each source is a module's name or a file's path. Modules are also looked for in `folders`."""
    found: Imports = {}
    entered: set[Path] = set()

    def visit(file: Path, search: Sequence[str]) -> None:
        if file not in entered:
            entered.add(file)
            imported = list(dict.fromkeys(_imported_by(file, search)))
            for each in imported:
                visit(each, search)
            found[file] = imported

    for source in sources:
        if not source.endswith(".py"):
            for file in _files_of(source, folders):
                visit(file, folders)
        elif Path(source).is_file():
            visit(Path(source).resolve(), [str(Path(source).parent), *folders])
    return found


def syntax_of(file: Path) -> ast.Module:
    """A file that cannot be parsed counts as empty, since importing it gives the better error."""
    try:
        return ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return ast.Module([], [])


def _imported_by(file: Path, folders: Sequence[str]) -> Iterator[Path]:
    for node in ast.walk(syntax_of(file)):
        match node:
            case ast.Import(names):
                for alias in names:
                    yield from _files_of(alias.name, folders)
            case ast.ImportFrom(module, names, level):
                for name in (f"{module or ''}.{alias.name}".lstrip(".") for alias in names):
                    if level:
                        yield from _files_in(name, list(map(str, file.parents[level - 1 : level])))
                    else:
                        yield from _files_of(name, folders)
            case ast.Constant(str(text)) if named := _ENTRY_POINT.fullmatch(text):
                yield from _files_of(named[1], folders)


def _files_of(module: str, folders: Sequence[str]) -> Iterator[Path]:
    """Yield the user's files that importing the module runs: its own, and its packages'."""
    top, _, rest = module.partition(".")
    if not top.isidentifier() or top in sys.stdlib_module_names or top in ("rollcast", "__main__"):
        return
    spec = None
    with contextlib.suppress(ValueError):  # a module that was made by hand has no spec
        spec = importlib.util.find_spec(top)
    if spec is None or is_users(top, spec.origin):  # it may be another project's, by the same name
        spec = importlib.machinery.PathFinder.find_spec(top, folders) or spec
    yield from _files_from(spec, rest)


def _files_in(module: str, folders: Sequence[str]) -> Iterator[Path]:
    top, _, rest = module.partition(".")
    yield from _files_from(importlib.machinery.PathFinder.find_spec(top, folders), rest)


def _files_from(spec: importlib.machinery.ModuleSpec | None, rest: str) -> Iterator[Path]:
    if spec is None or (spec.origin and not is_users("", spec.origin)):
        return
    if spec.origin:  # a namespace package has none
        yield Path(spec.origin).resolve()
    if rest and spec.submodule_search_locations:
        # A namespace package's own list would look itself up again on `sys.path`.
        yield from _files_in(rest, list(spec.submodule_search_locations))
