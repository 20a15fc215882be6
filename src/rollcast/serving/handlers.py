"""Handles the bodies of requests: checks them, acts, and builds the response."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rollcast.errors import InputError, NonFiniteError, prefixed
from rollcast.policy.actor import ActorStep
from rollcast.policy.documents import read_policy, with_code
from rollcast.policy.policy import checked_state, policy_from
from rollcast.serving import events
from rollcast.serving.bodies import Outcome, Step
from rollcast.serving.events import Decision, Feedback, Source
from rollcast.serving.states import StateCodec
from rollcast.storage import trees
from rollcast.storage.locations import is_url

CHECKPOINT = "checkpoint"
"""The key under which a policy's document names the checkpoint that it was read from."""
DECISION = "decision"
"""The key under which an answer holds its `Decision`, if the server logs."""
_ROWS_AT_ONCE = 64  # between these, other requests get their turn


class Acting(NamedTuple):
    random_actions: float = 0.0
    """The chance that an answer is a random action."""
    log: str | None = None
    """The folder of the log."""

    @classmethod
    def of(cls, random_actions: float, log: str | None) -> "Acting":
        if not 0 <= random_actions <= 1:
            raise InputError(f"--random-actions should be from 0 to 1, not {random_actions}.")
        if log is not None and (not log or is_url(log)):
            raise InputError(f"--log should be a local or mounted folder, not {log!r}.")
        return cls(random_actions, log and str(Path(log).expanduser().absolute()))


class _Row(NamedTuple):
    """What a policy takes for one step."""

    state: Any
    observation: Any
    prev_action: Any
    reward: float | None
    action_mask: Any


def read_servable(path: str | Path, allow_code: bool) -> dict[str, Any]:
    """Read a policy, and refuse one that cannot act or whose code is not allowed to run."""
    document = read_policy(path)
    policy_from(with_code(document, None, allow_code), np.random.default_rng())
    return document


class ActHandler:
    def __init__(self, document: dict[str, Any], acting: Acting | None = None) -> None:
        """`document` comes from `read_servable`, which has asked for permission to run its code."""
        self._policy = policy_from(with_code(document, None, True), np.random.default_rng())
        self._trained_with = document["trained_with"]
        self.checkpoint: str = document.get(CHECKPOINT, "")
        share, self._log = acting or Acting()
        self.sources = {
            name: Source(self._policy.only(name), number, self.checkpoint, share)
            for number, name in enumerate(self._policy.policy_ids)
        }
        digest = hashlib.sha256()
        for weight in trees.split(document["weights"])[1].values():
            digest.update(weight.tobytes())
        self._codecs = {
            name: StateCodec(state, digest.digest() + name.encode())
            for name in self._policy.policy_ids
            if (state := self._policy.only(name).get_initial_state())
        }

    def describe(self) -> dict[str, Any]:
        """Describe the policies. An infinite bound is written as {"$float": "inf"}."""
        policies = {
            name: source.describe() | {"has_state": name in self._codecs}
            for name, source in self.sources.items()
        }
        only = next(iter(policies.values())) if len(policies) == 1 else {}
        origin = {
            "algorithm": self._trained_with["algorithm"],
            "env": self._trained_with["settings"]["env"],
        }
        agents = {str(agent): name for agent, name in self._policy.agents.items()}
        described = {
            **origin,
            **only,
            "policies": policies,
            **({"agents": agents} if agents else {}),
        }
        return dict(trees.split(described)[0])

    def is_batch(self, body: dict[str, Any]) -> bool:
        """A batch is nested one list deeper than an observation, or has a list of agents."""
        policy_id, agent_id = body.get("policy_id"), body.get("agent_id")
        if isinstance(agent_id, list):
            return True
        source = self._source_of(policy_id if isinstance(policy_id, str) else None, agent_id)
        return source.columns.obs.is_batch(body.get("observation"))

    def answer_batch(self, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
        if not isinstance(body.get("observation"), list):
            raise InputError("For a list of `agent_id`s, `observation` should be a list too.")
        count = len(body["observation"])
        rows = Step.rows_of(body, count, "observations")
        has_one_policy = not isinstance(body.get("agent_id"), list) or len(self.sources) == 1
        size = _ROWS_AT_ONCE if self._policy.acts_in_batches and has_one_policy else 1
        for start in range(0, count, size):
            part = rows[start : start + size]
            try:
                answers = self._answer_together(part)
            except (InputError, NonFiniteError):  # singly, the error names its row
                answers = [self._answer_row(row, index) for index, row in enumerate(part, start)]
            yield from answers

    def _answer_together(self, bodies: list[dict[str, Any]]) -> list[dict[str, Any]]:
        steps = list(map(Step.of, bodies))
        source, *_ = (self._source_of(step.policy_id, step.agent_id) for step in steps)
        rows, targets = zip(*(self._row_of(step, source) for step in steps), strict=True)
        with np.errstate(all="ignore"):
            results = source.policy._steps(source.actor, list(rows), steps[0].explore)
        return [
            self._answer_to(source, *own) for own in zip(steps, rows, results, targets, strict=True)
        ]

    def _answer_row(self, body: dict[str, Any], index: int) -> dict[str, Any]:
        with prefixed(f"At index {index} of the batch:"):
            return self.answer(body)

    def answer(self, body: dict[str, Any]) -> dict[str, Any]:
        step = Step.of(body)
        source = self._source_of(step.policy_id, step.agent_id)
        row, target = self._row_of(step, source)
        try:
            with np.errstate(all="ignore"):  # an overflow is reported as the NaN that it leads to
                state = checked_state(source.actor, row.state)
                result = source.policy._step(source.actor, state, *row[1:], step.explore)
        except NonFiniteError as error:
            raise InputError(str(error)) from None
        return self._answer_to(source, step, row, result, target)

    def _source_of(self, policy_id: str | None, agent_id: Any) -> Source:
        return self.sources[self._policy._checked_id(policy_id, agent_id)]

    def _row_of(self, step: Step, source: Source) -> tuple[_Row, float | None]:
        """Also return the target return of the step's episode."""
        target, previous = step.target_return, step.prev_action
        if step.state is None:
            state = source.policy.get_initial_state(target_return=target)
        elif codec := self._codecs.get(source.policy_id):
            state, target, answered = codec.decode(step.state)
            previous = answered if previous is None else previous
            if step.target_return not in (None, target):
                raise InputError("`target_return` cannot change in the middle of an episode.")
        else:
            raise InputError("This policy has no memory, so `state` should be null.")
        obs, action = source.columns
        given = (obs.to_space(step.observation), action.to_space(previous))
        return _Row(state, *given, step.reward, step.action_mask), target

    def _answer_to(
        self, source: Source, step: Step, row: _Row, result: ActorStep, target: float | None
    ) -> dict[str, Any]:
        chosen = result.action_of(0, source.action_space)
        taken = source.random_action(result.outputs) if source.share else None
        action = chosen if taken is None else taken
        answer = {"action": _as_json(source.columns.action.from_space(action)), "state": None}
        if codec := self._codecs.get(source.policy_id):
            state = [part[0] for part in result.state.values()]
            answer["state"] = codec.encode(
                state, target, None if taken is None else answer["action"]
            )
        if self._log:
            answer[DECISION] = Decision(
                source,
                step.episode_id,
                step.agent_id,
                step.t,
                row.observation,
                action,
                events.checked_reward(step.reward),
                source.checked_action(step.prev_action, "prev_action"),
                step.explore,
                result.outputs if step.explore or source.share else None,
                chosen,
            )
        return answer

    def feedback_in(self, body: dict[str, Any]) -> list[Feedback]:
        """Check the body of `POST /feedback`. It is a batch if it names decisions in a list."""
        names = (body.get(key) for key in ("decision_id", "episode_id", "agent_id"))
        if (listed := next((each for each in names if isinstance(each, list)), None)) is None:
            return [self._feedback(Outcome.of(body))]
        pieces = []
        for index, row in enumerate(Outcome.rows_of(body, len(listed), "decisions")):
            with prefixed(f"At index {index} of the batch:"):
                pieces.append(self._feedback(Outcome.of(row)))
        return pieces

    def _feedback(self, given: Outcome) -> Feedback:
        if given.decision_id is not None:
            sources = list(self.sources.values())
            source = sources[events.policy_number_in(given.decision_id, len(sources))]
        elif given.episode_id is not None:
            source = self._source_of(given.policy_id, given.agent_id)
        else:
            raise InputError("Feedback needs the `decision_id` of an answer, or an `episode_id`.")
        facts = (given.reward, given.terminated, given.truncated, given.action)
        if all(each is None for each in (*facts, given.next_observation)):
            raise InputError("Feedback needs a `reward`, or `terminated` or `truncated`.")
        is_named = given.decision_id is not None
        return Feedback(
            source,
            given.episode_id,
            None if is_named else given.agent_id,
            given.t,
            given.decision_id,
            events.checked_reward(given.reward),
            bool(given.terminated),
            bool(given.truncated),
            source.checked_action(given.action, "action"),
            source.checked_observation(given.next_observation),
        )


def _as_json(action: Any) -> Any:
    if isinstance(action, dict):
        return {key: _as_json(part) for key, part in action.items()}
    return list(map(_as_json, action)) if isinstance(action, tuple) else np.asarray(action).tolist()
