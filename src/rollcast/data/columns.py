"""Finds the columns of a table that hold each role: observation, action, reward and so on."""

import dataclasses
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rollcast.data.cells import Column
from rollcast.data.chunks import Chunk, Leaves, Locate, Names, Times
from rollcast.data.files import File
from rollcast.errors import InputError, suggestion
from rollcast.preprocessing.spaces import Array
from rollcast.settings.data import ColumnMap

# For each role, groups of names. An earlier group wins; two names of one group are ambiguous.
USUAL_NAMES: dict[str, tuple[tuple[str, ...], ...]] = {
    "obs": (("obs", "observation", "observations"), ("state", "states")),
    "action": (("action", "actions"), ("act", "acts")),
    "reward": (("reward", "rewards"), ("rew", "rews")),
    "done": (("episode_terminals",), ("done", "dones"), ("is_done", "is_last")),
    "next_obs": (
        ("next_obs", "next_observation", "next_observations", "new_obs", "obs_next"),
        ("next_state", "next_states"),
    ),
    "terminated": (
        ("terminated", "terminateds", "termination", "terminations"),
        ("terminal", "terminals", "is_terminal", "is_terminated"),
    ),
    "truncated": (
        ("truncated", "truncateds", "truncation", "truncations"),
        ("timeout", "timeouts"),
        ("is_truncated", "timelimit.truncated", "time_limit.truncated"),
    ),
    "episode_id": (
        ("episode_id", "episode_ids", "eps_id", "ep_id", "episode_index"),
        ("trajectory_id", "traj_id"),
        ("episode", "trajectory"),
    ),
    "t": (("t",), ("timestep", "time_step", "timesteps"), ("step", "step_id", "step_index")),
    "env_id": (("env_id", "env_index"),),
    "agent_id": (("agent_id",), ("agent_index",)),
    "policy_id": (("policy_id",), ("module_id",)),
    "action_prob": (
        ("action_prob", "action_probability"),
        ("action_logp", "action_log_prob"),
        ("propensity", "propensity_score", "pscore"),
    ),
}
REQUIRED = ("obs", "action", "reward")
_OBSERVED = ("obs", "next_obs")
_NESTED = (*_OBSERVED, "action")
IDS = ("episode_id", "env_id", "agent_id", "policy_id")
# Suffixes that make a column something else, as in `obs_next` and `action_logp`.
_UNRELATED_SUFFIX = re.compile(
    r"(.*[\W_])?(next|new|prev|prime|tp1)([\W_\d].*)?|(in|out)(_\d+)?|logp|prob|dist_inputs(_\d+)?",
    re.IGNORECASE,
)
_DATE_NAMES = ("timestamp", "datetime", "date_time", "date", "time")  # the first that a file has
_NEXT_WORDS = ("next", "prime", "tp1")
_NUMBERED = re.compile(r"(.*?)[\s_./\[-]*(\d+)\]?")

Parts = dict[tuple[str, ...], list[str]]  # a key path, or () if not nested -> its column names


@dataclasses.dataclass(frozen=True)
class ColumnRoles:
    parts: dict[str, Parts]
    aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The name that a column has for the user, where that is not its name in the table."""

    @classmethod
    def among(cls, names: Sequence[str], file: File) -> "ColumnRoles":
        given = file.settings.columns
        parts = {}
        for role, named in given:
            if named:
                wanted = [named] if isinstance(named, str) else named
                parts[role] = _find_configured(wanted, names, role, file.name)
        taken = {name for found in parts.values() for group in found.values() for name in group}
        free = [name for name in names if name not in taken]
        for role, named in given:
            if role == "next_obs" and given.obs:  # the usual columns may not match the chosen ones
                continue
            if named is None and (found := _find_usual(role, free, file)):
                parts[role] = found
        if given.next_obs is None and "obs" in parts and "next_obs" not in parts:
            parts |= _find_following(parts["obs"], free, file)
        if given.t is None and "t" not in parts:
            parts |= _find_dates(free, "next_obs" in parts, file)
        for role in ("obs", "action"):
            if role in parts and getattr(given, role) is None:
                _notify_of_unread(role, parts[role], free, file)
        for role in REQUIRED:
            if role not in parts:
                shown = ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")
                raise InputError(
                    f"{file.name} has no `{role}` column. If it is among {shown or 'none'}, name "
                    f"it in `data.columns.{role}`."
                )
        if len(times := parts.get("t", {}).get((), ())) > 2:
            raise InputError(f"`data.columns.t` lists {len(times)} columns, not a date and a time.")
        return cls(dict(sorted(parts.items(), key=lambda pair: pair[0] != "obs")))

    def category_keys(self) -> dict[str, tuple[str, str, str]]:
        """For each column that may hold texts, return a `Column`'s `role`, `key` and `stem`."""
        found: dict[str, tuple[str, str, str]] = {}
        for role in _NESTED:
            own = "action" if role == "action" else "obs"
            for keys, names in self.parts.get(role, {}).items():
                stem, partners = ".".join((own, *keys)), self.parts[own].get(keys, ())
                if len(partners) == len(names) and not (keys and len(names) > 1):
                    for name, partner in zip(names, partners, strict=True):
                        key = stem if keys else self.aliases.get(partner, partner)
                        found.setdefault(name, (role, key, stem))
        return found

    def names(self, *roles: str) -> list[str]:
        """Return the column names of these roles, or of all roles if none is given."""
        found = [parts for role, parts in self.parts.items() if not roles or role in roles]
        return list(dict.fromkeys(n for parts in found for group in parts.values() for n in group))

    def chunks(
        self,
        table: Mapping[str, Any],
        locate: Locate,
        file: File,
        actor_ids: tuple[Array, ...] = (),
        **fields: Any,
    ) -> Iterator[Chunk]:
        """Yield a chunk for each policy id in `table`. `fields` are passed on to `Chunk`."""
        limit, optional = file.max_unpacked_bytes, {*self.names("next_obs")} - {*self.names("obs")}
        columns = {
            n: Column(self.aliases.get(n, n), table[n], locate, limit, n in optional)
            for n in self.names()
        }
        with_texts = columns | {
            name: dataclasses.replace(
                columns[name], categories=file.categories, role=role, key=key, stem=stem
            )
            for name, (role, key, stem) in self.category_keys().items()
        }
        names: dict[str, Names] = {}
        texts: dict[str, dict[int, str]] = {}
        times = self._times(columns, file)
        read: dict[str, Any] = dict.fromkeys(USUAL_NAMES)
        lengths: dict[int, str] = {}
        for role, parts in self.parts.items():
            if role in _NESTED:
                read[role], names[role], texts[role] = _read_nested(role, parts, with_texts)
            elif not (role == "t" and times):
                read[role] = _read(role, columns[parts[()][0]])
            arrays = read[role].values() if role in _NESTED else [read[role]]
            lengths |= {len(array): self.names(role)[0] for array in arrays if array is not None}
        if len(lengths) > 1:
            (few, short), *_, (many, long) = sorted(lengths.items())
            raise InputError(f"{locate(few)}: `{short}` has {few} rows, but `{long}` has {many}.")

        flags = [read[r] for r in ("done", "terminated", "truncated") if read[r] is not None]
        ends = np.logical_or.reduce(flags) if flags else None
        if [_normalized(name) for name in self.names("done")] == ["episode_terminals"]:
            ends = read["done"]  # beside it, `terminals` may be set a step early
        terminated = read["terminated"]
        if terminated is None and read["done"] is not None:
            terminated = read["done"] if read["truncated"] is None else ends & ~read["truncated"]
        chunk = Chunk(
            locate,
            observations=read["obs"],
            actions=read["action"],
            rewards=read["reward"],
            ends=ends,
            terminated=terminated,
            episode_ids=read["episode_id"],
            t=read["t"],
            actor_ids=(
                *actor_ids,
                *(read[r] for r in ("env_id", "agent_id") if read[r] is not None),
            ),
            names={role: names[role] for role in ("obs", "action")},
            next_observations=read["next_obs"],
            action_probs=read["action_prob"],
            times=times,
            texts={role: texts[role] for role in ("obs", "action") if texts[role]},
            mixes_endings=read["terminated"] is None and read["truncated"] is None,
            **fields,
        )
        if (policies := read["policy_id"]) is None:
            yield chunk
            return
        for policy in dict.fromkeys(policies.tolist()):
            yield chunk.take(np.flatnonzero(policies == policy), str(policy))

    def _times(self, columns: dict[str, Column], file: File) -> Times | None:
        """In a log that goes on, numbers too are times, which only say in what order rows are."""
        if "t" not in self.parts:
            return None
        first, *clock = (columns[name] for name in self.parts["t"][()])
        has_flags = self.names("done", "terminated", "truncated")
        is_cut = file.settings.horizon or file.settings.max_gap
        is_timestep = has_flags and _normalized(first.name) not in _DATE_NAMES
        if clock or first.holds_dates() or (is_cut and not is_timestep):
            return first.times(*clock)
        return None


def _find_dates(names: Sequence[str], has_next_obs: bool, file: File) -> dict[str, Parts]:
    """Dates order a log that goes on. Episodes are read by them only if the user says so."""
    by_name = {_normalized(name): name for name in names}
    if not (found := [by_name[name] for name in _DATE_NAMES if name in by_name]):
        return {}
    if file.settings.horizon or file.settings.max_gap:
        return {"t": {(): found[:1]}}
    if not has_next_obs and _normalized(found[0]) != "time":
        file.notify(
            "unread dates",
            f"{file.name}: `{found[0]}` is not read, so the rows must be in the order of their "
            "steps. To order them by it, name it in `data.columns.t`.",
        )
    return {}


def _read_nested(
    role: str, parts: Parts, columns: dict[str, Column]
) -> tuple[Leaves, Names, dict[int, str]]:
    """Also return the columns' names, and the key of each entry that stands for a category."""
    leaves: Leaves = {}
    sizes: Names = []
    texts: dict[int, str] = {}
    entry = 0
    leaves_in = Column.leaves if role in _OBSERVED else Column.action_leaves
    for keys, names in parts.items():
        if len(names) == 1:
            found = leaves_in(columns[names[0]])
            whole = columns[names[0]]
            named = [(whole.part(k, leaf) if k else whole, leaf) for k, leaf in found.items()]
        else:
            named = [(columns[name], columns[name].numbers()) for name in names]
            found = {(): _join(named)}
        leaves |= {keys + inner: leaf for inner, leaf in found.items()}
        for column, array in named:
            sizes.append((column.name, math.prod(array.shape[1:])))
            if column.categories is not None and column.key in column.categories:
                if array.ndim > 1:
                    raise column.error(0, "should hold one category in each row")
                texts[entry] = column.key
            entry += sizes[-1][1]
    if not leaves:
        raise columns[parts[next(iter(parts))][0]].error(0, "is empty")
    return leaves, sizes, texts


def _read(role: str, column: Column) -> Any:
    if role in IDS:
        return column.labels()
    if role == "action_prob":
        return column.probabilities()
    if role == "t":
        return column.whole_numbers()
    return column.scalars() if role == "reward" else column.flags()


def _join(named: list[tuple[Column, Array]]) -> Array:
    first, rows = named[0][0].name, len(named[0][1])
    for column, array in named:
        if len(array) != rows:
            problem = f"has {len(array)} rows, but `{first}` has {rows}"
            raise column.error(min(len(array), rows), problem)
    return np.concatenate([a.reshape(rows, math.prod(a.shape[1:])) for _, a in named], axis=1)


def _find_following(obs: Parts, names: Sequence[str], file: File) -> dict[str, Parts]:
    """Find each observation column's partner, as `next_x` or `x_next` is that of `x`."""
    stems = [stem for group in USUAL_NAMES["obs"] for stem in group]

    def words(name: str) -> list[str]:
        found = re.findall(r"[^\W\d_]+|\d+", _normalized(name))
        return ["obs" if word in stems else word for word in found]

    partners: dict[tuple[str, ...], str] = {}
    for name in names:
        own = words(name)
        for at, word in enumerate(own):
            if word in _NEXT_WORDS or own[at : at + 2] == ["new", "obs"]:
                partners.setdefault((*own[:at], *own[at + 1 :]), name)
    try:
        parts = {k: [partners[tuple(words(name))] for name in own] for k, own in obs.items()}
    except KeyError:
        if unread := [name for key, name in partners.items() if key[:1] == ("obs",)]:
            file.notify(
                "unread next_obs",
                f"{file.name}: `{unread[0]}` is not read, so the rows must be in the order of "
                "their steps. Name the columns that match `obs` in `data.columns.next_obs`.",
            )
        return {}
    return {"next_obs": parts}


def _notify_of_unread(role: str, parts: Parts, names: Sequence[str], file: File) -> None:
    read = [name for group in parts.values() for name in group]
    stem = re.split(r"[\W_\d]", _normalized(read[0]))[0]
    unread = [name for name in names if name not in read and _suffix(stem, name)]
    if unread:
        others = " and others like it" if len(unread) > 1 else ""
        file.notify(
            f"unread {role}",
            f"{file.name}: `{unread[0]}`{others} is not read. "
            f"If it is part of the `{role}`, list all its columns in `data.columns.{role}`.",
        )


def _suffix(stem: str, name: str) -> tuple[str, str] | None:
    """Split a name like `stem_0` into ("_", "0"). Return None if it is no part of `stem`."""
    words = r"[\s_-]*".join(map(re.escape, stem.split("_")))  # `next_obs` may be `Next Obs`
    match = re.fullmatch(rf"(?i){words}([\s_./\[-]+|(?=\d))(.+)", _uncommented(name))
    return (match[1], match[2]) if match and not _UNRELATED_SUFFIX.fullmatch(match[2]) else None


def _uncommented(name: str) -> str:
    return name.lstrip("# ").strip()  # `numpy.savetxt` writes its header as a comment


def _normalized(name: str) -> str:
    """Normalise a name: `Episode ID`, `episode-id` and `episodeId` all give `episode_id`."""
    return re.sub(r"[\s-]+|(?<=[a-z])(?=[A-Z][a-zA-Z])", "_", _uncommented(name)).lower()


def count_known(names: Sequence[str], given: ColumnMap) -> int:
    """Count the roles that a row of text names, to tell a CSV header from a title."""
    stems = {_normalized(name) for name in names}
    stems |= {re.split(r"[_./\[\d]", stem)[0] for stem in stems}
    count = 0
    for role, named in given:
        usual = [name for group in USUAL_NAMES[role] for name in group]
        wanted = [named] if isinstance(named, str) else named or usual
        count += any(_normalized(name) in stems for name in wanted)
    return count


def is_usual(name: str) -> bool:
    """Whether a column of the observation or the action is found without being named."""
    stems = [stem for role in ("obs", "action") for group in USUAL_NAMES[role] for stem in group]
    return any(_normalized(name) == stem or _suffix(stem, name) for stem in stems)


def is_among(name: str, names: Sequence[str]) -> bool:
    return _normalized(name) in map(_normalized, names)


def _find_configured(wanted: list[str], names: Sequence[str], role: str, file: str) -> Parts:
    found = []
    for name in wanted:
        key = _normalized(name)
        matches = [n for n in names if n == name] or [n for n in names if _normalized(n) == key]
        if not matches and len(wanted) == 1:
            parts = _find_by_stem(key, role, names, file)
            if parts := parts or (_find_action_parts(key, names) if role == "action" else {}):
                return parts
        if not matches:
            raise InputError(
                f"{file} has no column `{name}`, which `data.columns.{role}` names."
                f"{suggestion(name, names)}"
            )
        found.append(_only(matches, role, file))
    return {(): found}


def _find_usual(role: str, names: Sequence[str], file: File) -> Parts:
    if role == "action_prob" and {*map(_normalized, names)} & {*sum(USUAL_NAMES[role], ())}:
        file.found.add(role)
    for group in USUAL_NAMES[role]:
        found = [parts for stem in group if (parts := _find_by_stem(stem, role, names, file.name))]
        if found:
            _only([next(iter(parts.values()))[0] for parts in found], role, file.name)
            return found[0]
    stems = [stem for group in USUAL_NAMES[role] for stem in group if role == "action"]
    return next(filter(None, (_find_action_parts(stem, names) for stem in stems)), {})


def _find_by_stem(stem: str, role: str, names: Sequence[str], file: str) -> Parts:
    """Find the column named `stem`, or those like `stem_0` and, for observations, `stem.key`."""
    if exact := [name for name in names if _normalized(name) == stem]:
        return {(): [_only(exact, role, file)]}
    if role not in _NESTED:
        return {}
    if role == "action":
        paths = _find_action_parts(stem, names)
        if any(len(keys) > 1 and keys[0].isdecimal() for keys in paths):
            return paths  # a Tuple, as in `action.0`, `action.1.0` and `action.1.1`
    numbered: dict[tuple[str, ...], dict[int, list[str]]] = {}
    for name in names:
        if not (found := _suffix(stem, name)):
            continue
        separator, rest = found
        # In a path such as `obs/arm/joint1`, a number belongs to the key.
        split = None if separator in (".", "/") and rest[-1] != "]" else _NUMBERED.fullmatch(rest)
        key, index = (split[1], int(split[2])) if split else (rest, 0)
        if rest.isdecimal():
            key, index = "", int(rest)
        if role in _OBSERVED or not key:
            keys = tuple(re.split("[./]", key)) if key else ()
            numbered.setdefault(keys, {}).setdefault(index, []).append(name)
    # Beside `obs_0`, a column `obs_time` is no part of the observation.
    kept = [keys for keys in numbered if not any(keys[:n] in numbered for n in range(len(keys)))]
    return {keys: _in_order(numbered[keys], role, file) for keys in kept}


def _find_action_parts(stem: str, names: Sequence[str]) -> Parts:
    """Find columns like `action.key` and `action/key[0]`. `action_key` is too often no part."""
    found = {name: _suffix(stem, name) for name in names}
    return {
        tuple(re.findall(r"[^./\[\]]+", suffix[1])): [name]
        for name, suffix in found.items()
        if suffix and suffix[0] in (".", "/")
    }


def _in_order(numbered: dict[int, list[str]], role: str, file: str) -> list[str]:
    indices = sorted(numbered)
    for expected, index in enumerate(indices, start=min(indices[0], 1)):
        if index != expected:
            raise InputError(
                f"{file} has the column `{numbered[index][0]}`, but none like it with the number "
                f"{expected}."
            )
    return [_only(numbered[index], role, file) for index in indices]


def _only(candidates: list[str], role: str, file: str) -> str:
    if len(candidates) > 1:
        raise InputError(
            f"{file}: `{candidates[0]}` and `{candidates[1]}` could both be the `{role}` column. "
            f"Rename one, or name the right one in `data.columns.{role}`."
        )
    return candidates[0]
