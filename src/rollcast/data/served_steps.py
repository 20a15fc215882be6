"""Joins a server's decisions and feedback into the steps of episodes.

A step needs its reward. An episode is read up to the first step that lacks one, or that may be
missing from the log, since what follows would pass for an episode of its own.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pandas as pd  # type: ignore[import-untyped]
import pyarrow as pa
import pyarrow.compute as pc

from rollcast.data.served_log import Gap
from rollcast.preprocessing.spaces import Array

NONE = -1  # in place of a row's number


@dataclasses.dataclass(frozen=True)
class Joined:
    steps: pd.DataFrame
    """In order, with `episode`, `t`, `reward`, `terminated`, `truncated`, and the rows of their
    `decision`, of the `next` one, and of the feedback that has their `action` and `next_obs`."""
    unrewarded: int
    waiting: int
    """How many more decisions have no reward, but are the latest of an episode that goes on."""
    cut_off: int
    """How many decisions have a reward, but come after a step that is missing."""
    unmatched: int
    """How many pieces of feedback are for no decision in the log."""
    corrected: int
    """How many decisions got rewards that differ."""
    alone: int
    """How many of the decisions are of no episode."""


def join(
    decisions: pd.DataFrame,
    feedback: pd.DataFrame,
    gaps: Sequence[Gap],
    missing_reward: float | None,
    keeps_stretches: bool,
) -> Joined:
    """Both tables are indexed by their rows. With `keeps_stretches`, a cut loses no later step."""
    decisions, feedback = _with_keys(decisions, feedback)
    feedback = _with_targets(feedback, decisions, gaps)
    decisions = decisions.drop(columns="decision_id")
    rows = _in_order(_with_feedback(decisions, feedback[feedback.target != NONE]))

    later = rows[["run", "t", "prev_reward"]].shift(-1)
    is_ended = rows.terminated | rows.truncated
    goes_on = (later.run == rows.run) & ~is_ended
    is_next = np.where(
        rows.t.notna() & later.t.notna(),
        later.t == rows.t + 1,
        ~_spans_gap(rows.time.to_numpy(), np.roll(rows.time, -1), gaps),
    )
    is_linked = goes_on & is_next
    rewards = rows.named_reward.fillna(later.prev_reward.where(is_linked)).fillna(rows.reward)
    is_past = goes_on | is_ended
    if missing_reward is not None:
        rewards = rewards.mask(rewards.isna() & is_past, missing_reward)

    is_known = rewards.notna()
    begins_stretch = ~(is_linked & is_known).shift(fill_value=False)
    # A log may begin in the middle of an episode, which `t` shows. Some clients count from 1.
    is_late = (rows.t > rows.t.min()) & (rows.t.min() <= 1)
    begins_episode = ~goes_on.shift(fill_value=False) & ~is_late
    stretch = begins_stretch.cumsum()
    is_kept = is_known & (begins_episode.groupby(stretch).transform("first") | keeps_stretches)
    steps = rows[["decision", "terminated", "truncated", "action", "next_obs"]].assign(
        reward=rewards,
        next=np.where(is_linked, np.roll(rows.decision, -1), NONE),
        stretch=stretch,
        began=rows.time.groupby(stretch).transform("first"),
        t=stretch.groupby(stretch).cumcount(),
    )
    steps = steps[is_kept].sort_values(["began", "stretch", "t"], ignore_index=True)
    rewarded = feedback[feedback.target != NONE].groupby("target").reward
    return Joined(
        steps.assign(episode=(steps.t == 0).cumsum() - 1),
        unrewarded=int((~is_known & is_past).sum()),
        waiting=int((~is_known & ~is_past).sum()),
        cut_off=int((is_known & ~is_kept).sum()),
        unmatched=int((feedback.target == NONE).sum()),
        corrected=int((rewarded.max() > rewarded.min()).sum()),
        alone=int(rows.is_alone.sum()),
    )


def _with_keys(decisions: pd.DataFrame, feedback: pd.DataFrame) -> list[pd.DataFrame]:
    """Number the episodes of each agent. A decision with no episode is one of its own."""
    names = ["episode_id", "agent_id"]
    both = pd.concat([decisions[names], feedback[names]])
    keys = both.groupby(names, dropna=False, sort=False).ngroup().to_numpy()
    is_alone = both.episode_id.isna().to_numpy()
    keys = np.where(is_alone, len(keys) + np.arange(len(keys)), keys)
    count = len(decisions)
    decisions = decisions.assign(decision=decisions.index, is_alone=is_alone[:count])
    pairs = ((decisions, keys[:count]), (feedback, keys[count:]))
    return [
        table.drop(columns=names).assign(key=own).sort_values("time", kind="stable")
        for table, own in pairs
    ]


def _with_targets(
    feedback: pd.DataFrame, decisions: pd.DataFrame, gaps: Sequence[Gap]
) -> pd.DataFrame:
    """Add the row of the decision that each piece of feedback is for."""
    targets = pd.Series(NONE, feedback.index)
    has_id = feedback.decision_id.notna()
    names = (pa.array(each) for each in (feedback.decision_id[has_id], decisions.decision_id))
    places = pc.index_in(*names).fill_null(NONE).to_numpy()  # pandas would make objects
    targets[has_id] = np.where(places == NONE, NONE, decisions.decision.to_numpy()[places])

    def latest(asked: pd.DataFrame, by: list[str], direction: str) -> pd.DataFrame:
        kinds = dict.fromkeys(by, np.int64)
        known = decisions[["time", *by, "decision"]].assign(made=decisions.time).dropna()
        left, right = asked[["time", *by]].astype(kinds), known.astype(kinds | {"time": np.int64})
        return pd.merge_asof(left, right, on="time", by=by, direction=direction)

    has_t = ~has_id & feedback.t.notna()
    for direction in ("forward", "backward"):  # the first, for replicas whose clocks differ
        found = latest(feedback[has_t], ["key", "t"], direction).decision
        targets[has_t] = np.where(found.notna(), found, targets[has_t]).astype(np.int64)
    is_unnamed = ~has_id & ~has_t
    found = latest(feedback[is_unnamed], ["key"], "backward")
    is_sure = found.decision.notna() & ~_spans_gap(
        found.made.to_numpy(), found.time.to_numpy(), gaps
    )
    targets[is_unnamed] = np.where(is_sure, found.decision, NONE).astype(np.int64)
    return feedback.assign(target=targets, is_named=~is_unnamed)


def _with_feedback(decisions: pd.DataFrame, feedback: pd.DataFrame) -> pd.DataFrame:
    """Of each fact, the last one sent counts, so a duplicate changes nothing."""
    facts = feedback.assign(
        named_reward=feedback.reward.where(feedback.is_named),
        action=feedback.index.to_series().where(feedback.has_action),
        next_obs=feedback.index.to_series().where(feedback.has_next_obs),
    ).groupby("target")
    last = facts[["reward", "named_reward", "action", "next_obs"]].last().reindex(decisions.index)
    flags = facts[["terminated", "truncated"]].any().reindex(decisions.index, fill_value=False)
    terminated = flags.terminated | (decisions.is_alone & ~flags.truncated)
    return decisions.assign(
        **{name: last[name] for name in ("reward", "named_reward")},
        **{name: last[name].fillna(NONE).astype(np.int64) for name in ("action", "next_obs")},
        terminated=terminated,
        truncated=flags.truncated & ~terminated,
        has_feedback=decisions.index.isin(feedback.target),
    )


def _in_order(decisions: pd.DataFrame) -> pd.DataFrame:
    """Sort by `run`, which is one use of an episode's id, and then by `t` or else by time.

    Where a client asked again for the same `t`, one answer stays: that with feedback, or the last.
    """
    rows = decisions.sort_values(["key", "time"], kind="stable", ignore_index=True)
    has_t = rows.t.notna().groupby(rows.key).transform("all")
    is_repeated = (rows.key == rows.key.shift()) & (rows.t == rows.t.shift())
    is_repeated &= ~(rows.terminated | rows.truncated).shift(fill_value=False)
    is_first = has_t & (rows.t == rows.t.groupby(rows.key).transform("min")) & ~is_repeated
    begins_again = is_first & (is_first.groupby(rows.key).cumsum() > 1)
    rows = rows.assign(
        run=((rows.key != rows.key.shift()) | begins_again).cumsum(),
        place=rows.t.where(has_t, rows.index.to_series()),
    )
    rows = rows.sort_values(["run", "place", "has_feedback", "time"], kind="stable")
    return rows.drop_duplicates(["run", "place"], keep="last", ignore_index=True)


def _spans_gap(earlier: Array, later: Array, gaps: Sequence[Gap]) -> Array:
    """Say for each pair of times whether a request between them may be missing."""
    since, until = np.array(sorted([(0, 0), *gaps]), np.int64).T
    begun = np.maximum(since.searchsorted(later) - 1, 0)
    return np.asarray(np.maximum.accumulate(until)[begun] > earlier)
