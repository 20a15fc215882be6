"""A trained policy, usable without Ray: the base classes, and the checks of their arguments."""

import abc
import contextlib
import copy
import os
from collections.abc import Callable, Hashable, Mapping, Sequence, Sized
from typing import Any, ClassVar, Protocol, Self

import numpy as np

from rollcast.errors import InputError, suggestion
from rollcast.nn.custom_encoder import EncoderMisfit
from rollcast.policy import kinds
from rollcast.policy.actor import ActorStep, BatchActor
from rollcast.policy.documents import read_policy, specs_with_encoders, with_code
from rollcast.preprocessing.features import MASK, VECTOR, Features, concat_features, stack_features
from rollcast.preprocessing.masks import check_mask_argument
from rollcast.preprocessing.memory import State
from rollcast.preprocessing.named_columns import PolicyColumns, saved_fields
from rollcast.preprocessing.observations import checked_numbers
from rollcast.preprocessing.spaces import Array, Space
from rollcast.preprocessing.spec import DEFAULT_POLICY
from rollcast.settings import references

Row = tuple[Features, State, Array]  # one observation, and its state and reward as batches of one


class Checkpoint(Protocol):
    """What is needed of `ray.tune.Checkpoint`, which this module may not import."""

    def as_directory(self) -> contextlib.AbstractContextManager[str]: ...


class Result(Protocol):
    """What is needed of `ray.tune.Result`."""

    @property
    def checkpoint(self) -> Checkpoint | None: ...


class Policy(abc.ABC):
    """Maps raw observations to env actions, exactly as evaluation does. Get one with `load`."""

    onnx_graph_class: ClassVar[str]
    """The `PolicyGraph` that exports it, as "module:Class"."""
    acts_in_batches: ClassVar[bool] = True
    """Whether its actor has a `step`. Otherwise only an `Episode` can act, on raw observations."""
    evaluation_envs: ClassVar[int] = 1
    """The envs in which `rollcast evaluate` plays it at once."""

    def __init__(
        self,
        actors: Mapping[str, BatchActor],
        rng: np.random.Generator,
        agents: Mapping[Hashable, str] | None = None,
    ) -> None:
        self._actors, self._rng = actors, rng
        self.agents = dict(agents or {})
        """The policy id of each agent, if it was trained in an env with several."""
        self._columns: dict[Any, PolicyColumns] = {}  # by actor, if it learned from named columns

    @classmethod
    def load(
        cls,
        path: "str | os.PathLike[str] | Checkpoint | Result",
        *,
        seed: int | None = None,
        policy_id: str | None = None,
        encoder: Any = None,
        allow_code: bool = False,
    ) -> "Policy":
        """Open a run (its best trial's best checkpoint), a trial, a checkpoint or a policy folder.

        `path` can also be Tune's `Checkpoint`, or a `Result`, whose last checkpoint is opened.
        `seed` repeats the actions of `explore=True`. Where there are several policies,
        `policy_id` picks one now, so that later calls need not. A policy with a custom encoder
        needs its class as `encoder`, or `allow_code`, which imports the file that it names.
        """
        references.expect_edits()
        document = with_code(read_policy(path), encoder, allow_code)
        policy = policy_from(document, np.random.default_rng(seed))
        return policy if policy_id is None else policy.only(policy_id)

    @property
    def policy_ids(self) -> list[str]:
        return list(self._actors)

    def only(self, policy_id: str | None = None, agent_id: Any = None) -> Self:
        """Return the policy with this id, or this agent's. Neither is needed if there is one."""
        policy_id = self._checked_id(policy_id, agent_id)
        if len(self._actors) == 1:
            return self
        policy = copy.copy(self)
        policy._actors = {policy_id: self._actors[policy_id]}
        return policy

    def _checked_id(self, policy_id: str | None, agent_id: Any = None) -> str:
        if agent_id is not None:
            return self._policy_of(agent_id, policy_id)
        is_single = len(self._actors) == 1
        if is_single and policy_id in (None, DEFAULT_POLICY):
            return next(iter(self._actors))
        if policy_id is None or policy_id not in self._actors:
            needed = "`agent_id` or `policy_id`" if self.agents else "`policy_id`"
            problem = f"There is no policy `{policy_id}`" if policy_id else f"{needed} is needed"
            known = "the only one is" if is_single else "the policies are"
            hint = suggestion(policy_id or "", self._actors)
            raise InputError(f"{problem}: {known} {', '.join(self._actors)}.{hint}")
        return policy_id

    def _policy_of(self, agent_id: Any, policy_id: str | None) -> str:
        """Ids are compared as text, since JSON and the shell have no other keys."""
        by_name = {str(agent): own for agent, own in self.agents.items()}
        if not by_name:
            raise InputError("There is an `agent_id`, but this policy was trained with one agent.")
        if (own := by_name.get(str(agent_id))) is None:
            raise InputError(
                f"There is no agent `{agent_id}`: the agents are {', '.join(by_name)}."
                f"{suggestion(agent_id, by_name)}"
            )
        if policy_id not in (None, own):
            raise InputError(f"The agent `{agent_id}` has the policy `{own}`, not `{policy_id}`.")
        if own not in self._actors:
            raise InputError(
                f"The agent `{agent_id}` is played by `{own}`, which is none of the networks here: "
                f"{', '.join(self._actors)}."
            )
        return own

    def _actor_of(self, policy_id: str | None, agent_id: Any = None) -> Any:
        return self._actors[self._checked_id(policy_id, agent_id)]

    @property
    def actor(self) -> BatchActor:
        """The actor chooses actions in batches. With several policies, call `only` first."""
        return self._actors[self._checked_id(None)]

    @property
    def observation_space(self) -> Space:
        """With `observation_groups`, it has only the actor's keys."""
        return self.actor.spec.actor_space

    @property
    def action_space(self) -> Space:
        return self.actor.spec.action_space

    @property
    def columns(self) -> PolicyColumns:
        """The names and the categories of the columns that it learned from, if it knows any."""
        actor = self.actor
        return self._columns.get(actor) or PolicyColumns.of(
            {}, self.observation_space, self.action_space
        )

    def with_columns(self, fields: Mapping[str, Mapping[str, Any]]) -> Self:
        """Return the policy with these columns, which are by policy id and then by role."""
        policy = copy.copy(self)
        policy._columns = {}
        for name, actor in self._actors.items():
            if fields.get(name):
                spec = actor.spec
                obs, action = PolicyColumns.of(
                    fields[name], spec.observation_space, spec.action_space
                )
                policy._columns[actor] = PolicyColumns(obs.within(spec.actor_space), action)
        return policy

    def without_columns(self) -> Self:
        """Return the policy for an env: it takes and gives only what its spaces hold."""
        return self.with_columns({})

    def _action_of(self, actor: Any, step: ActorStep) -> Any:
        action, columns = step.action_of(0, actor.spec.action_space), self._columns.get(actor)
        return columns.action.from_space(action) if columns else action

    def _in_spaces(self, actor: Any, observation: Any, action: Any) -> tuple[Any, Any]:
        """Turn an observation and an action by name, or with texts, into what the spaces hold."""
        if columns := self._columns.get(actor):
            return columns.obs.to_space(observation), columns.action.to_space(action)
        return observation, action

    def get_initial_state(
        self,
        *,
        target_return: float | None = None,
        policy_id: str | None = None,
        agent_id: Any = None,
    ) -> list[Array]:
        """Return the state for an episode's first observation. It is empty without memory."""
        state = self._actor_of(policy_id, agent_id).initial_state(1, target_return)
        return [part[0] for part in state.values()]

    def start_episode(
        self,
        target_return: float | None = None,
        *,
        policy_id: str | None = None,
        agent_id: Any = None,
    ) -> "Episode":
        return Episode(self.only(policy_id, agent_id), target_return)

    def compute_single_action(
        self,
        observation: Any = None,
        state: list[Array] | None = None,
        *,
        prev_action: Any = None,
        prev_reward: float | None = None,
        explore: bool | None = False,
        full_fetch: bool = False,
        policy_id: str | None = None,
        agent_id: Any = None,
        action_mask: Any = None,
    ) -> Any:
        """Return the action, or `(action, state, extra)` if there is state or with `full_fetch`.

        A policy that learned from named columns takes them by name, and gives a category as text.
        The action is greedy unless `explore=True`. A policy that was trained with masks from
        `info` or from `action_masks()` needs the current one as `action_mask`. With no state, the
        observation is an episode's first. `prev_action` is only needed if the env got another
        action than the one returned. Every policy accepts it and `prev_reward`, so that one loop
        can drive any of them. Among several policies, `agent_id` or `policy_id` picks one.
        """
        actor = self._actor_of(policy_id, agent_id)
        batch = checked_state(actor, state)
        step = self._step(actor, batch, observation, prev_action, prev_reward, action_mask, explore)
        action = self._action_of(actor, step)
        if not (step.state or full_fetch):
            return action
        extra = self._extra(actor, step) if full_fetch else {}
        return action, [part[0] for part in step.state.values()], extra

    def compute_actions(
        self,
        observations: Sequence[Any] | Array,
        state: Sequence[list[Array] | None] | None = None,
        *,
        prev_action: Sequence[Any] | Array | None = None,
        prev_reward: Sequence[float | None] | Array | None = None,
        explore: bool | None = False,
        full_fetch: bool = False,
        policy_id: str | None = None,
        agent_id: Any = None,
        action_mask: Sequence[Any] | Array | None = None,
    ) -> Any:
        """Return a list with an action for each observation, as `compute_single_action` would.

        `state`, `prev_action`, `prev_reward` and `action_mask` are lists of what
        `compute_single_action` takes, with an item for each observation. If there is state, or
        with `full_fetch`, the result is three lists: `(actions, states, extras)`.
        """
        actor, count = self._actor_of(policy_id, agent_id), _length(observations)
        if count is None:
            raise InputError(
                "`observations` should be a list. For one observation, use `compute_single_action`."
            )
        named = {"prev_action": prev_action, "prev_reward": prev_reward, "action_mask": action_mask}
        columns: list[Any] = []
        for name, column in {"state": state, "observations": observations, **named}.items():
            if column is not None and _length(column) != count:
                raise InputError(f"For {count} observations, `{name}` should be a list of {count}.")
            columns.append([None] * count if column is None else column)
        steps = self._steps(actor, list(zip(*columns, strict=True)), explore) if count else []
        actions = [self._action_of(actor, step) for step in steps]
        if not (full_fetch or actor.initial_state(1)):
            return actions
        states = [[part[0] for part in step.state.values()] for step in steps]
        return actions, states, [self._extra(actor, step) if full_fetch else {} for step in steps]

    def _steps(self, actor: Any, rows: list[Any], explore: bool | None) -> list[ActorStep]:
        """Act on each row: a caller's state, observation, previous action and reward, and mask."""

        def step(state: Any, obs: Any, action: Any, reward: Any, mask: Any) -> ActorStep:
            return self._step(
                actor, checked_state(actor, state), obs, action, reward, mask, explore
            )

        return _for_each(step, rows)

    @abc.abstractmethod
    def _step(
        self,
        actor: Any,
        state: State,
        observation: Any,
        prev_action: Any,
        prev_reward: float | None,
        action_mask: Any,
        explore: bool | None,
    ) -> ActorStep:
        """Check what a caller passed for one episode, and act. `state` is a batch of one."""

    @abc.abstractmethod
    def _extra(self, actor: Any, step: ActorStep) -> dict[str, Any]:
        """Return the third value of `compute_single_action`."""


class BatchPolicy(Policy):
    """A policy whose actor has a `step`, which takes any number of checked rows at once."""

    def _step(
        self,
        actor: Any,
        state: State,
        observation: Any,
        prev_action: Any,
        prev_reward: float | None,
        action_mask: Any,
        explore: bool | None,
    ) -> ActorStep:
        observation, prev_action = self._in_spaces(actor, observation, prev_action)
        features, state, reward = self._checked(
            actor, state, observation, prev_action, prev_reward, action_mask
        )
        batch = {key: np.asarray(part)[None] for key, part in features.items()}
        step = self._act(actor, batch, state, reward, explore)
        step.require_finite()
        return step

    def _steps(self, actor: Any, rows: list[Any], explore: bool | None) -> list[ActorStep]:
        def check(state: Any, observation: Any, action: Any, *others: Any) -> Row:
            given = self._in_spaces(actor, observation, action)
            return self._checked(actor, checked_state(actor, state), *given, *others)

        features, states, rewards = zip(*_for_each(check, rows), strict=True)
        batch = (stack_features(features), concat_features(states), np.concatenate(rewards))
        step = self._act(actor, *batch, explore)
        step.require_finite()
        return [step.only(index) for index in range(len(rows))]

    @abc.abstractmethod
    def _checked(
        self,
        actor: Any,
        state: State,
        observation: Any,
        prev_action: Any,
        prev_reward: float | None,
        action_mask: Any,
    ) -> Row:
        """Check and preprocess what a caller passed for one episode."""

    @abc.abstractmethod
    def _act(
        self, actor: Any, features: Features, state: State, rewards: Array, explore: bool | None
    ) -> ActorStep:
        """Call the actor's `step` on a batch."""


def _length(batch: Any) -> int | None:
    is_list = isinstance(batch, list | tuple) or (isinstance(batch, np.ndarray) and batch.ndim)
    return len(batch) if is_list else None


def _for_each(function: Callable[..., Any], rows: list[Any]) -> list[Any]:
    results = []
    for index, row in enumerate(rows):
        try:
            results.append(function(*row))
        except InputError as error:
            raise InputError(f"At index {index} of the batch: {error}") from None
    return results


class Episode:
    """Acts for one episode, and carries the policy's state from step to step."""

    def __init__(self, policy: Policy, target_return: float | None) -> None:
        self._policy, self._actor = policy, policy.actor
        self._state = self._actor.initial_state(1, target_return)
        self.last_step: ActorStep | None = None

    def act(
        self,
        observation: Any,
        reward: float | None = None,
        *,
        explore: bool = False,
        prev_action: Any = None,
        action_mask: Any = None,
    ) -> Any:
        """`reward` is what the previous action earned. Give `prev_action` if you replaced it."""
        step = self._policy._step(
            self._actor, self._state, observation, prev_action, reward, action_mask, explore
        )
        self._state, self.last_step = step.state, step
        return self._policy._action_of(self._actor, step)


def checked_state(actor: BatchActor, state: Any) -> State:
    """Turn the state that a caller passed into a batch of one."""
    batch = actor.initial_state(1)
    if state is None or (isinstance(state, Sized) and not len(state)):
        return batch
    if not batch:
        raise InputError("This policy has no memory, so `state` should be empty or None.")
    if not isinstance(state, list | tuple) or len(state) != len(batch):
        raise InputError("`state` should be what the last call or `get_initial_state` returned.")
    for (name, column), part in zip(batch.items(), state, strict=True):
        column[0] = checked_numbers(part, column.shape[1:], f"The `{name}` in `state`")
    return batch


def checked_features(actor: Any, observation: Any, action_mask: Any) -> Features:
    """Preprocess the observation and the mask that a caller passed, with `actor.read`."""
    check_mask_argument(action_mask, actor.spec.action_mask_source)
    features: Features = actor.read(actor.read.for_acting(observation), action_mask)
    check_finite_observation(features[VECTOR])
    if actor.read.masks:
        actor.read.masks.require_a_legal_action(features[MASK])
    return features


def check_finite_observation(observation: Array) -> None:
    if not np.isfinite(observation).all():
        raise InputError("The observation holds a NaN or an infinity.")


def policy_from(document: dict[str, Any], rng: np.random.Generator) -> Policy:
    named = [own["model"]["custom_encoder"] for own in specs_with_encoders(document["spec"])]
    if "reading" not in document["spec"] and any(isinstance(each, str) for each in named):
        with_code(document, None, False)  # raises, and says how to allow the encoder
    if document["spec"].get("kind") == "dynamics":
        raise InputError(
            "This is a dynamics model, which chooses no actions. Open it with "
            "`rollcast.DynamicsModel.load`, or measure it with `rollcast evaluate --data`."
        )
    try:
        policy: Policy = kinds.policy_class(document["spec"]["kind"]).from_document(document, rng)
        policy = policy.with_columns({n: saved_fields(document, n) for n in policy.policy_ids})
    except EncoderMisfit:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"The saved policy is damaged: {error}") from None
    return policy
