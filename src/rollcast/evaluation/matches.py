"""Who won an episode that teams played against each other."""

import enum
import math
import statistics
from collections.abc import Iterable

from rollcast.envs.multi_agent.mapping import Teams
from rollcast.envs.outcomes import EpisodeResult
from rollcast.metrics import MATCH_RATES


class Outcome(enum.IntEnum):
    WIN = 0
    DRAW = 1
    LOSS = 2


def outcome_for(teams: Teams, index: int, result: EpisodeResult) -> Outcome | None:
    """A team wins if its agents' mean return is above every other team's.

    It is None if that team, or all the others, had no agent in the episode.
    """
    returns = {each.agent: each.episode_return for each in result.agents}
    present = ([returns[str(a)] for a in team if str(a) in returns] for team in teams)
    means = {number: statistics.fmean(own) for number, own in enumerate(present) if own}
    if (own := means.pop(index, None)) is None or not means:
        return None
    if math.isclose(own, best := max(means.values())):
        return Outcome.DRAW
    return Outcome.WIN if own > best else Outcome.LOSS


def rates(outcomes: Iterable[Outcome | None]) -> dict[str, float]:
    """Return the shares of wins, draws and losses, which are NaN before the first match."""
    decided = [outcome for outcome in outcomes if outcome is not None]
    shares = (decided.count(each) / len(decided) if decided else math.nan for each in Outcome)
    return dict(zip(MATCH_RATES, shares, strict=True))
