"""Finds the columns of a table that hold each role: observation, action, reward and so on."""

import re
from collections.abc import Sequence

from rollcast.data.files import File
from rollcast.errors import InputError, suggestion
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
OBSERVED = ("obs", "next_obs")
NESTED = (*OBSERVED, "action")
IDS = ("episode_id", "env_id", "agent_id", "policy_id")
# Suffixes that make a column something else, as in `obs_next` and `action_logp`.
_UNRELATED_SUFFIX = re.compile(
    r"(.*[\W_])?(next|new|prev|prime|tp1)([\W_\d].*)?|(in|out)(_\d+)?|logp|prob|dist_inputs(_\d+)?",
    re.IGNORECASE,
)
DATE_NAMES = ("timestamp", "datetime", "date_time", "date", "time")  # the first that a file has
_NEXT_WORDS = ("next", "prime", "tp1")
_NUMBERED = re.compile(r"(.*?)[\s_./\[-]*(\d+)\]?")

Parts = dict[tuple[str, ...], list[str]]  # a key path, or () if not nested -> its column names


def find_roles(names: Sequence[str], file: File) -> dict[str, Parts]:
    """Return the columns of each role that the table has, the observation's first."""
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
    return dict(sorted(parts.items(), key=lambda pair: pair[0] != "obs"))


def _find_dates(names: Sequence[str], has_next_obs: bool, file: File) -> dict[str, Parts]:
    """Dates order a log that goes on. Episodes are read by them only if the user says so."""
    by_name = {normalized(name): name for name in names}
    if not (found := [by_name[name] for name in DATE_NAMES if name in by_name]):
        return {}
    if file.settings.horizon or file.settings.max_gap:
        return {"t": {(): found[:1]}}
    if not has_next_obs and normalized(found[0]) != "time":
        file.notify(
            "unread dates",
            f"{file.name}: `{found[0]}` is not read, so the rows must be in the order of their "
            "steps. To order them by it, name it in `data.columns.t`.",
        )
    return {}


def _find_following(obs: Parts, names: Sequence[str], file: File) -> dict[str, Parts]:
    """Find each observation column's partner, as `next_x` or `x_next` is that of `x`."""
    stems = [stem for group in USUAL_NAMES["obs"] for stem in group]

    def words(name: str) -> list[str]:
        found = re.findall(r"[^\W\d_]+|\d+", normalized(name))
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
    stem = re.split(r"[\W_\d]", normalized(read[0]))[0]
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


def normalized(name: str) -> str:
    """Normalise a name: `Episode ID`, `episode-id` and `episodeId` all give `episode_id`."""
    return re.sub(r"[\s-]+|(?<=[a-z])(?=[A-Z][a-zA-Z])", "_", _uncommented(name)).lower()


def count_known(names: Sequence[str], given: ColumnMap) -> int:
    """Count the roles that a row of text names, to tell a CSV header from a title."""
    stems = {normalized(name) for name in names}
    stems |= {re.split(r"[_./\[\d]", stem)[0] for stem in stems}
    count = 0
    for role, named in given:
        usual = [name for group in USUAL_NAMES[role] for name in group]
        wanted = [named] if isinstance(named, str) else named or usual
        count += any(normalized(name) in stems for name in wanted)
    return count


def is_usual(name: str) -> bool:
    """Whether a column of the observation or the action is found without being named."""
    stems = [stem for role in ("obs", "action") for group in USUAL_NAMES[role] for stem in group]
    return any(normalized(name) == stem or _suffix(stem, name) for stem in stems)


def is_among(name: str, names: Sequence[str]) -> bool:
    return normalized(name) in map(normalized, names)


def _find_configured(wanted: list[str], names: Sequence[str], role: str, file: str) -> Parts:
    found = []
    for name in wanted:
        key = normalized(name)
        matches = [n for n in names if n == name] or [n for n in names if normalized(n) == key]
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
    if role == "action_prob" and {*map(normalized, names)} & {*sum(USUAL_NAMES[role], ())}:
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
    if exact := [name for name in names if normalized(name) == stem]:
        return {(): [_only(exact, role, file)]}
    if role not in NESTED:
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
        if role in OBSERVED or not key:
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
