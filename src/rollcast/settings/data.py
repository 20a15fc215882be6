"""Where a dataset is, and what cannot be told from its content."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from rollcast.settings.base import Items, Number, Positive, PositiveInt, Settings

FileFormat = Literal["minari", "hdf5", "npz", "json", "parquet", "csv", "served_log"]
_COLUMN_SPELLINGS = {
    "observation": "obs",
    "observations": "obs",
    "new_obs": "next_obs",
    "next_observations": "next_obs",
    "actions": "action",
    "rewards": "reward",
    "dones": "done",
    "terminateds": "terminated",
    "truncateds": "truncated",
    "eps_id": "episode_id",
}

_SAME_RETURNS = {
    *(f"columns.{role}" for role in ("obs", "next_obs", "action", "action_prob")),
    *("format", "categories", "kept_categories", "log_positions", "max_expansion"),
}


class ColumnMap(Settings):
    """A table's own column names. What is left out is looked for under its usual names."""

    obs: Any = None
    """The observation: one column, or a list of them in order."""
    action: Any = None
    """The action: one column, or a list of them in order."""
    reward: Any = None
    """The reward for that action."""
    done: Any = None
    """True in an episode's last row. Here and below, `false` leaves a usual column unread."""
    next_obs: Any = None
    """The observation after the step. It decides what follows a row, whatever their order."""
    terminated: Any = None
    """True where an episode ends by itself."""
    truncated: Any = None
    """True where an episode is cut off."""
    episode_id: Any = None
    """Which episode a row belongs to."""
    t: Any = None
    """The row's step within its episode, or its date or timestamp. A list joins a date and a time
    of day."""
    env_id: Any = None
    """Which of several envs wrote the row, or which of a log's streams it is in, such as a shop."""
    agent_id: Any = None
    """Which of an episode's agents wrote it."""
    policy_id: Any = None
    """Which policy the row trains."""
    action_prob: Any = None
    """The probability or density with which the action was chosen. A column with a name like
    `logp` or `log_prob` holds its logarithm."""

    @classmethod
    def resolve_aliases(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {_COLUMN_SPELLINGS.get(key, key): value for key, value in values.items()}

    @field_validator("*")
    @classmethod
    def _names_columns(cls, value: object, info: Any) -> object:
        takes_list = info.field_name in ("obs", "next_obs", "action", "t")
        is_list = isinstance(value, list) and value and all(isinstance(v, str) for v in value)
        is_off = value is False and info.field_name not in ("obs", "action", "reward")
        if not (value is None or isinstance(value, str) or is_off or (takes_list and is_list)):
            raise ValueError(f"should name a column, not be {value!r}.")
        return value


def _as_paths(value: object) -> object:
    paths = value if isinstance(value, list | tuple) else [value]
    return [os.fspath(path) if isinstance(path, os.PathLike) else path for path in paths]


def _as_vocabularies(value: object) -> object:
    """A list names columns without their texts. YAML reads a text such as 12 as a number."""
    if isinstance(value, str | list | tuple):
        value = {name: [] for name in ([value] if isinstance(value, str) else value)}
    if not isinstance(value, dict):
        return value
    from rollcast.settings import search  # only here, so that `--help` imports no NumPy

    # Names ignore case, and a column called `choice` must not be saved as a search space.
    return {
        name.title() if name in search.KINDS else name: (
            [str(t) if type(t) is int else t for t in texts] if type(texts) is list else texts
        )
        for name, texts in value.items()
    }


class DataSettings(Settings):
    paths: Annotated[Items[Annotated[str, Field(min_length=1)]], BeforeValidator(_as_paths)] = (
        Field(default_factory=list)
    )
    """Files, folders and globs: local, `s3://` or `gs://`. In a file, they start at its folder."""
    format: FileFormat | None = None
    """The format is recognised from the content. If one is stated, any other is refused."""
    columns: ColumnMap = Field(default_factory=ColumnMap)
    """Which column holds what, where the names are not the usual ones."""
    horizon: PositiveInt | None = None
    """Cut logs that go on into episodes of this many steps."""
    max_gap: Positive | None = None
    """An episode ends where more days than this lie between two rows' dates. By default none do."""
    day_first: bool | None = None
    """Whether 01/02/2024 is in February, where the dates leave it open."""
    categories: Annotated[dict[str, Items[str]], BeforeValidator(_as_vocabularies)] = Field(
        default_factory=dict
    )
    """Columns that hold categories, whatever they look like. A mapping also gives each one's first
    texts in order, as an env numbers them."""
    kept_categories: Annotated[dict[str, Items[str]], BeforeValidator(_as_vocabularies)] = Field(
        default_factory=dict
    )
    """Texts that count among a column's categories even if no row has them. A run fills it in from
    `init_from`."""
    decimal: Literal[".", ","] | None = None
    """CSV: the decimal mark, where the numbers leave it open."""
    episodes_span_files: bool | None = None
    """Whether an unfinished episode goes on in the next file, where the data leaves it open."""
    missing_reward: Number | None = None
    """A served log: the reward of a decision that got none. By default its episode stops there."""
    log_positions: dict[str, dict[str, int]] = Field(default_factory=dict)
    """How far each served log is read. A run fills it in, so a log can grow while it trains."""
    max_expansion: Annotated[Number, Field(ge=1)] = 100.0
    """Refuse a file that unpacks to more than this many times its size, and to over 256 MB."""


def what_is_earned(data: Mapping[str, Any]) -> dict[str, Any]:
    """Return, by name, the settings that decide which rewards make up the return of an episode.

    Returns that are estimated from logs compare only where these are the same.
    """
    values = DataSettings.defaults() | dict(data)
    columns = ColumnMap.defaults() | ColumnMap.resolve_aliases(values.pop("columns") or {})
    values |= {f"columns.{role}": name for role, name in columns.items()}
    return {f"data.{key}": value for key, value in values.items() if key not in _SAME_RETURNS}


def is_url(path: str) -> bool:
    return "://" in path


def anchor(path: str, folder: Path) -> str:
    """Make a path or a glob absolute, so that it holds in every process."""
    return path if is_url(path) or not path else str((folder / Path(path).expanduser()).resolve())
