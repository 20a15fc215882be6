"""A trained policy, usable without Ray."""

import abc
import os
from typing import Any, ClassVar

import numpy as np

from rollcast import registry
from rollcast.errors import InputError
from rollcast.nn.custom_encoder import EncoderMisfit, with_code
from rollcast.policy.actor import BatchActor
from rollcast.preprocessing.spaces import Array, Space
from rollcast.storage.formats import POLICY
from rollcast.storage.runs import find_policy


class Policy(abc.ABC):
    """Maps raw observations to env actions, exactly as evaluation does. Get one with `load`."""

    onnx_graph_class: ClassVar[str]
    """The `PolicyGraph` that exports it, as "module:Class"."""

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        seed: int | None = None,
        policy_id: str | None = None,
        encoder: Any = None,
        allow_code: bool = False,
    ) -> "Policy":
        """Open a run (its best trial's best checkpoint), a trial, a checkpoint or a policy folder.

        `seed` repeats the actions of `explore=True`. Where there are several policies,
        `policy_id` picks one now, so that later calls need not. A policy with a custom encoder
        needs its class as `encoder`, or `allow_code`, which imports the file that it names.
        """
        policy = policy_from(
            with_code(read_policy(path), encoder, allow_code), np.random.default_rng(seed)
        )
        return policy if policy_id is None else policy.only(policy_id)

    @property
    @abc.abstractmethod
    def actor(self) -> BatchActor:
        """What chooses its actions, in batches. With several policies, call `only` first."""

    @property
    @abc.abstractmethod
    def policy_ids(self) -> list[str]: ...

    @abc.abstractmethod
    def only(self, policy_id: str | None) -> "Policy":
        """Return the policy with this id. None will do if there is just one."""

    @property
    @abc.abstractmethod
    def observation_space(self) -> Space: ...

    @property
    @abc.abstractmethod
    def action_space(self) -> Space: ...

    @abc.abstractmethod
    def get_initial_state(
        self, *, target_return: float | None = None, policy_id: str | None = None
    ) -> list[Array]:
        """The state to pass with an episode's first observation: empty if there is no memory."""

    @abc.abstractmethod
    def start_episode(
        self, target_return: float | None = None, *, policy_id: str | None = None
    ) -> "Episode": ...

    @abc.abstractmethod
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
        action_mask: Any = None,
    ) -> Any:
        """Return the action, or `(action, state, extra)` if there is state or with `full_fetch`.

        The action is greedy unless `explore=True`. A policy that was trained with masks from
        `info` or from `action_masks()` needs the present one as `action_mask`.
        """


class Episode(abc.ABC):
    """Acts for one episode, and carries the policy's state from step to step."""

    @abc.abstractmethod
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


def read_policy(path: str | os.PathLike[str]) -> dict[str, Any]:
    return POLICY.read(find_policy(path))


def policy_from(document: dict[str, Any], rng: np.random.Generator) -> Policy:
    if isinstance(document["spec"].get("model", {}).get("custom_encoder"), str):
        with_code(document, None, False)  # which says what is missing
    try:
        description = registry.describe_policy(document["spec"]["kind"])
        if description.policy_class:
            return description.load_policy(document, rng)
    except EncoderMisfit:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"The saved policy is damaged: {error}") from None
    return description.load_policy(document, rng)  # which says why it cannot act
