"""Prepares a dataset for training: checks its spaces, holds episodes out and filters the rest."""

import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np
from gymnasium import spaces as gym_spaces

from rollcast import seeding
from rollcast.data.dataset import Dataset
from rollcast.data.episodes import Episodes, Steps, Summary
from rollcast.data.space_fit import ActionConverter, ObservationConverter, infer_spaces, parts_of
from rollcast.errors import InputError, notices
from rollcast.preprocessing import spaces
from rollcast.preprocessing.actions import ActionCoding
from rollcast.preprocessing.named_columns import ROLES, Field, PolicyColumns, listed, plain_name
from rollcast.preprocessing.observations import KeyPath, leaves
from rollcast.preprocessing.spaces import Array, Space
from rollcast.preprocessing.spec import layout
from rollcast.settings.sections import LearnerSettings, OfflineDataSettings

Spaces = tuple[Space, Space]
_STEADY = 0.01  # a range, in the units of a network's actions and of the widest entry's range


class TrainingSet:
    """One policy's episodes, split into the indices `trained_on` and `held_out`."""

    def __init__(
        self,
        episodes: Episodes,
        settings: OfflineDataSettings,
        spaces_: Spaces,
        notify: Callable[[str], None],
        scales_actions: bool,
    ) -> None:
        summary = episodes.summary
        self._episodes, self.summary = episodes, summary
        self.spaces = spaces_
        self.columns = PolicyColumns.of(column_names(summary, spaces_), *spaces_)
        self.lengths = summary.lengths
        self.return_scale = summary.largest_return_to_go or 1.0
        self.observations = ObservationConverter(summary, spaces_[0], notify)
        coding = ActionCoding(spaces_[1], scales_actions)
        are_normalized = settings.actions_in_input_normalized
        self._actions = ActionConverter(
            summary, coding, are_normalized, settings.clip_actions, notify
        )
        seen = summary.action_extremes
        spread = np.ptp(self._actions(np.array([seen.low, seen.high])), axis=0) * coding.is_real
        self.constant_actions: Array = coding.is_real & (spread <= _STEADY * min(spread.max(), 1))
        """Which real entries of an action all but keep one value."""
        has_box = any(isinstance(part.space, gym_spaces.Box) for part in coding.parts)
        applies = dict.fromkeys(("actions_in_input_normalized", "clip_actions"), has_box)
        for name, has_effect in (applies | {"normalize_actions": coding.is_real.any()}).items():
            # This is no error, since RLlib's own example files set these for Discrete actions.
            if not has_effect and name in settings.names() and not settings.is_default(name):
                notify(f"`{name}` has no effect on the action space {coding.space}.")

        if settings.top_fraction < 1:
            require_episodes(summary, "`top_fraction`", "Leave it out")
        fraction = settings.held_out_fraction
        total = len(episodes)
        count = min(max(round(fraction * total), 1), total - 1) if fraction else 0
        if fraction and not count:
            raise InputError(
                "`held_out_fraction` needs two episodes or more, and there is one. `data.horizon` "
                "cuts a log that goes on into episodes."
            )
        # A fixed seed, and no filter yet, so that all trials hold out the same episodes.
        shuffled = seeding.generator(0, seeding.Stream.HELD_OUT, 0).permutation(total)
        self.held_out, rest = np.sort(shuffled[:count]), np.sort(shuffled[count:])
        best_first = rest[np.argsort(-summary.returns[rest], kind="stable")]
        kept = max(math.ceil(settings.top_fraction * len(rest) - 1e-9), 1)
        self.trained_on = np.sort(best_first[:kept])
        if isinstance(settings, LearnerSettings) and len(self.trained_on) < settings.num_learners:
            raise InputError(
                f"{settings.num_learners} learners need an episode each, but there are "
                f"{len(self.trained_on)} to train on."
            )

    def shard(self, rank: int, learners: int) -> Array:
        """Return one learner's episodes, chosen so that each has about as many steps."""
        longest_first = np.argsort(-self.lengths[self.trained_on], kind="stable")
        return np.sort(self.trained_on[longest_first[rank::learners]])

    def read(self, episode: int) -> Steps:
        """Return an episode with its observations flattened and its actions encoded."""
        return self._converted(self._episodes[episode])

    def read_batches(self, episodes: Array) -> Iterator[tuple[Array, Steps]]:
        """Like `read` for many episodes. Yield some at a time, with all their steps in a row."""
        files = self._episodes.files
        return ((own, self._converted(files.take(own))) for own in files.batches(episodes))

    def _converted(self, stored: Steps) -> Steps:
        observations = self.observations(stored.observations)
        return Steps(observations, self._actions(stored.actions), stored.rewards)

    def rewards(self, episodes: Array) -> Array:
        files = self._episodes.files
        return np.concatenate([files.take(own).rewards for own in files.batches(episodes)])

    def action_probs(self, episodes: Array) -> Array | None:
        """Return how likely each step's action was under the logging policy, if the data says.

        With real entries it is a density in the env's units. It is NaN where it is unknown.
        """
        if not self.summary.has_action_probs:
            return None
        files, convert = self._episodes.files, self._actions.probabilities
        batches = files.batches(episodes)
        return np.concatenate(
            [convert(files.take(b).actions, files.action_probs(b)) for b in batches]
        )

    def final_observations(self, episodes: Array) -> Array:
        """Return the observation after the last step of episodes for which the data has it."""
        return self.observations(self._episodes.files.final_observations(episodes))


def column_names(summary: Summary, spaces_: Spaces) -> dict[str, list[Field]]:
    """Return the columns of `obs` and `action` in the order of the spaces' entries.

    Parts that are matched by their keys are columns only if they are single numbers or texts.
    """
    stored, found = (summary.layout.observations, summary.layout.actions), {}
    for role, shapes, space in zip(ROLES, stored, spaces_, strict=True):
        if role not in summary.names:
            continue
        texts = summary.categories.get(role, {})
        wanted = {tuple(map(str, place)): leaf for place, leaf in leaves(space).items()}
        if () in shapes or (role == "obs" and () in wanted):
            names = summary.names[role]
            starts = itertools.accumulate((size for _, size in names), initial=0)
            found[role] = [
                Field(*own, texts.get(at)) for own, at in zip(names, starts, strict=False)
            ]
        elif shapes.keys() == wanted.keys() and (
            texts or any(not shapes[keys] and leaf.shape for keys, leaf in wanted.items())
        ):
            entries = {keys: own for keys, (own, _) in parts_of(summary, role).items()}
            found[role] = [
                Field(".".join(keys), len(entries[keys]), texts.get(entries[keys][0]), is_key=True)
                for keys in wanted
            ]
    unlisted = set(map(plain_name, summary.unlisted))
    return {
        role: [f._replace(is_unlisted=plain_name(f.column(role)) in unlisted) for f in fields]
        for role, fields in found.items()
    }


def _check_categories(summary: Summary, spaces_: Spaces, are_envs: bool) -> None:
    """Refuse texts whose numbers would mean something else in spaces that were not inferred."""
    if are_envs and summary.unlisted:
        name, (text, place) = next(iter(summary.unlisted.items()))
        raise InputError(
            f"{place}: `{name}` is {text!r}, and the env has only numbers. List the column's texts "
            f"in the order of the env's, as in `data.categories: {{{name}: [{text}, ...]}}`."
        )
    fields, entry = column_names(summary, spaces_).get("action", []), 0
    coding = ActionCoding(spaces_[1], False) if "action" in summary.categories else None
    for name, size, texts, *_ in fields:
        if coding and texts and entry < len(coding.low):
            bounds = (coding.low[entry], coding.high[entry])
            if coding.is_real[entry] or bounds != (0, len(texts) - 1):
                raise InputError(
                    f"`{name}` has the categories {listed(texts)}, which are not the choices of "
                    f"{spaces_[1]}. List all of them in `data.categories`."
                )
        entry += size


def require_episodes(summary: Summary, user: str, advice: str) -> None:
    if summary.is_loose:
        raise InputError(
            f"{user} needs whole episodes, but going by `next_obs`, the data from "
            f"{summary.first_place} on is loose transitions. {advice}, or give all rows an "
            "`episode_id` and a `t`, with no step left out."
        )


def training_sets(
    dataset: Dataset, settings: OfflineDataSettings, known: dict[str, Spaces], quietly: bool = False
) -> dict[str, TrainingSet]:
    notify: Callable[[str], None] = (lambda _: None) if quietly else notices.warning
    scales_actions = getattr(settings, "normalize_actions", False)
    return {
        policy_id: TrainingSet(episodes, settings, known[policy_id], notify, scales_actions)
        for policy_id, episodes in dataset.policies.items()
    }


def choose_spaces(
    dataset: Dataset,
    settings: OfflineDataSettings,
    env_spaces: Spaces | dict[str, Spaces] | None,
    bounds_actions: bool = True,
) -> dict[str, Spaces]:
    """Return each policy's spaces: the env's, or else the settings', or else the data's.

    An env with several agents has its spaces by policy id.
    """
    chosen = {}
    for policy_id, episodes in dataset.policies.items():
        summary = episodes.summary
        of_env = env_spaces.get(policy_id) if isinstance(env_spaces, dict) else env_spaces
        pair = list(
            of_env or infer_spaces(summary, settings.actions_in_input_normalized, bounds_actions)
        )
        for index, name in enumerate(("observation_space", "action_space")):
            if (stated := getattr(settings, name)) is None:
                continue
            try:
                space = spaces.build(stated)
            except (TypeError, ValueError, AssertionError) as error:
                raise InputError(f"`{name}`: {error}") from None
            if of_env and space != pair[index]:
                raise InputError(f"`{name}` is {space}, but the env has {pair[index]}.")
            pair[index] = space
        _check_categories(summary, (pair[0], pair[1]), bool(getattr(settings, "env", None)))
        # The numbers alone would not show that Discrete(2) actions are not meant for Discrete(3).
        texts = summary.categories.get("action", {})
        recorded = spaces.build(summary.spaces[1]) if summary.spaces and not texts else pair[1]
        if _layouts(recorded) != _layouts(pair[1]):
            raise InputError(
                f"{summary.first_place}: the actions are from {recorded}, which does not fit the "
                f"action space {pair[1]}."
            )
        is_guessed = not (of_env or summary.spaces or settings.action_space)
        for place, part in leaves(pair[1]).items() if is_guessed else ():
            if isinstance(part, gym_spaces.Discrete) and (count := int(part.n)) > 2:
                if (column := parts_of(summary, "action")[place][0][0]) in texts:
                    continue
                notices.warning(
                    f"The actions{' in `' + '.'.join(place) + '`' if place else ''} are whole "
                    f"numbers from {summary.action_extremes.low[column]:g} to {count - 1}, so "
                    f"they are taken as the choices of {part}. If they are quantities, state a Box "
                    "as `action_space`, or name the `env`."
                )
        chosen[policy_id] = (pair[0], pair[1])
    return chosen


def _layouts(space: Space) -> dict[KeyPath, str]:
    """Describe each part of a space. The order of a Dict's keys is left out: Minari sorts them."""
    return {place: layout(part) for place, part in leaves(space).items()}
