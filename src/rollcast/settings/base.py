"""The base of every settings class: strict types, and errors that name the key."""

import contextlib
import copy
import functools
import numbers
import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, Self, TypeVar, get_args, get_origin

import pydantic
from pydantic import BeforeValidator, Field, Strict, WrapValidator

from rollcast.errors import InputError, suggestion
from rollcast.settings.rllib_keys import RENAMED

_PROBLEMS_SHOWN = 5


def _as_int(value: object) -> object:
    """Let `1e6` and NumPy's integers count as whole numbers, but not `1.5` or `true`."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool) and value % 1 == 0:
        return int(value)  # type: ignore[call-overload]
    return value


def _as_float(value: object) -> object:
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        with contextlib.suppress(OverflowError):
            return float(value)
    return value


def _checked_share(value: object, validate: Callable[[object], object]) -> object:
    try:
        return validate(value)
    except pydantic.ValidationError:  # which would complain once for each kind of value
        raise ValueError(f"should be `auto` or a number from 0 to 1, not {value!r}.") from None


_Item = TypeVar("_Item")
Items = Annotated[list[_Item], Strict(False)]  # a tuple will do for a list
Count = Annotated[int, Field(ge=0), BeforeValidator(_as_int)]
PositiveInt = Annotated[int, Field(gt=0), BeforeValidator(_as_int)]
Seed = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_as_int)]
Number = Annotated[float, BeforeValidator(_as_float)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_as_float)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(_as_float)]
Fraction = Annotated[float, Field(ge=0, le=1), BeforeValidator(_as_float)]
GpuShare = Annotated[Fraction | Literal["auto"], WrapValidator(_checked_share)]


class Settings(pydantic.BaseModel):
    """An immutable group of settings. Each field's docstring is its line in the manual."""

    model_config = pydantic.ConfigDict(
        strict=True,
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        protected_namespaces=(),
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any], where: str = "") -> Self:
        """Validate `values`. `where` is their place in the file, such as "config"."""
        try:
            return cls.model_validate(dict(values))
        except pydantic.ValidationError as error:
            problems = [_describe(problem, where) for problem in error.errors()]
            raise InputError("\n".join(problems[:_PROBLEMS_SHOWN])) from None

    @classmethod
    def names(cls) -> list[str]:
        """Return the fields' keys as they are spelled in a file."""
        return [field.alias or name for name, field in cls.model_fields.items()]

    @classmethod
    def known_keys(cls) -> list[str]:
        """Return the keys to suggest in place of a misspelt one."""
        return cls.names()

    @classmethod
    def accepts(cls, key: str) -> bool:
        return key in cls.names()

    @classmethod
    def group_at(cls, key: str) -> type["Settings"] | None:
        """Return the `Settings` class nested under `key`, or None for a value, list or schedule."""
        field = dict(zip(cls.names(), cls.model_fields.values(), strict=True)).get(key)
        if field is None or get_origin(field.annotation) is list:
            return None
        kinds = get_args(field.annotation) or (field.annotation,)
        groups = (kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Settings))
        return None if float in kinds else next(groups, None)

    @classmethod
    def check_has(cls, keys: Sequence[str], where: str = "") -> None:
        """Refuse a dotted key that the schema lacks. Below a free-form mapping, any will do."""
        if not cls.accepts(keys[0]):
            raise InputError(UnknownSettings(keys[:1], cls.names()).at(where))
        if keys[1:] and (group := cls.group_at(keys[0])):
            group.check_has(keys[1:], _join(where, keys[0]))

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        return copy.deepcopy(_defaults_of(cls))

    def as_dict(self) -> dict[str, Any]:
        return self.model_dump(by_alias=True, serialize_as_any=True)

    def replace(self, **changes: Any) -> Self:
        return self.parse({**self.as_dict(), **changes})

    def is_default(self, name: str) -> bool:
        return bool(getattr(self, name) == _default_of(type(self), name))

    @classmethod
    def resolve_aliases(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Replace aliases of keys, such as RLlib's older names, with the fields' own keys."""
        return values

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known_keys_only(cls, values: object) -> object:
        if not isinstance(values, dict):
            return values
        # In YAML, a heading with nothing under it is null.
        headings = {f.alias or name for name, f in cls.model_fields.items() if f.default_factory}
        values = {k: v for k, v in values.items() if v is not None or k not in headings}
        values = cls.resolve_aliases(values)
        known = cls.known_keys()
        if unknown := [key for key in values if key not in known and not cls.accepts(key)]:
            raise UnknownSettings(unknown, known)
        return values


@functools.cache
def _defaults_of(schema: type[Settings]) -> dict[str, Any]:
    return schema.model_construct().as_dict()


@functools.cache  # pydantic inspects a factory's signature in every call
def _default_of(schema: type[Settings], name: str) -> Any:
    return schema.model_fields[name].get_default(call_default_factory=True)


class UnknownSettings(InputError):
    def __init__(self, keys: Sequence[object], known: list[str]) -> None:
        super().__init__(keys, known)
        self.keys, self.known = keys, known

    def __str__(self) -> str:
        return self.at("")

    def at(self, where: str) -> str:
        return "\n".join(self._line(key, where) for key in self.keys[:_PROBLEMS_SHOWN])

    def _line(self, key: object, where: str) -> str:
        hint = suggestion(RENAMED.get(str(key), key), self.known)
        if not hint and len(self.known) <= 8:
            hint = f" Choose from: {', '.join(self.known)}."
        name = _join(where, key).encode(errors="backslashreplace").decode()
        return f"`{name}` is not a supported setting.{hint}"


def _join(*parts: object) -> str:
    return ".".join(str(part) for part in parts if part != "")


def _describe(problem: Mapping[str, Any], where: str) -> str:
    key = _join(where, *problem["loc"])
    cause = problem.get("ctx", {}).get("error")
    if isinstance(cause, UnknownSettings):
        return cause.at(key)
    if isinstance(cause, Exception):
        return f"`{key}`: {cause}" if key else str(cause)
    if problem["type"] == "missing":
        return f"`{key}` is required."
    expected = problem["msg"].removeprefix("Input ")
    if problem["type"] in ("model_type", "dict_type"):
        expected = "should be a mapping of keys to values"
    given = problem["input"]
    has_comma = isinstance(given, str) and re.fullmatch(r"[-+]?\d+(,\d+)+", given)
    hint = (
        " Write numbers with a decimal point, and with `_` between thousands." if has_comma else ""
    )
    return f"`{key}` {expected}, not {reprlib.repr(given)}.{hint}"
