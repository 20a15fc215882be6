"""The one definition of how a Decision Transformer acts, for one episode or a batch of them."""

from typing import Any, NamedTuple

import numpy as np

from rollcast.algorithms.dt.network import DecisionTransformer
from rollcast.algorithms.dt.numpy_forward import NumpyTransformer
from rollcast.errors import InputError, NonFiniteError
from rollcast.preprocessing.observations import checked_numbers, flattener
from rollcast.preprocessing.spaces import Array


class Context(NamedTuple):
    """The latest steps of some episodes, each [episode, step, ...], oldest first."""

    obs: Array
    """Flattened."""
    actions: Array
    """Flattened, in the env's terms."""
    returns_to_go: Array
    """Before each step's reward. Until the first step, the last one is the target."""
    t: Array
    """-1 for padding."""

    def advanced(self, obs: Array, rewards: Array) -> "Context":
        """With a new step, whose action is still to be chosen. `rewards` are the step before's."""
        returns_to_go = self.returns_to_go[:, -1] - rewards.astype(np.float32)
        newest = (obs, np.zeros_like(self.actions[:, 0]), returns_to_go, self.t[:, -1] + 1)
        pairs = zip(self, newest, strict=True)
        return Context(*(np.concatenate([old[:, 1:], new[:, None]], 1) for old, new in pairs))

    def of(self, episodes: Any) -> "Context":
        return Context(*(column[episodes] for column in self))


class DTActor:
    def __init__(self, network: DecisionTransformer) -> None:
        self.network, self.spec, self.coding = network, network.spec, network.coding
        self.flatten = flattener(self.spec.observation_space)
        self.refresh()

    def refresh(self) -> None:
        """Act with the network's weights as they are now."""
        self._outputs = NumpyTransformer(self.network)

    def begin(self, episodes: int, target_return: float | None) -> Context:
        """The context before the first step."""
        shape = (episodes, self.spec.max_seq_len)
        context = Context(
            np.zeros((*shape, self.flatten.size), np.float32),
            np.zeros((*shape, len(self.coding.low)), np.float32),
            np.zeros(shape, np.float32),
            np.full(shape, -1),
        )
        context.returns_to_go[:, -1] = self._target(target_return)
        return context

    def choose(
        self, context: Context, rng: np.random.Generator | None = None
    ) -> tuple[Array, Array]:
        """Return the newest step's env actions, and the network's outputs. With `rng`, sample.

        The actions are also written into the context.
        """
        coding = self.coding
        if rng and not coding.is_discrete:
            raise InputError(
                "A Decision Transformer predicts one Box action, not a distribution, so it cannot "
                "explore."
            )
        earlier = context.actions
        if coding.is_discrete:
            earlier = earlier[..., 0].clip(coding.low, coding.high)  # padding is 0
        outputs = self._outputs(context.obs, coding.encode(earlier), *context[2:])
        if not np.isfinite(outputs).all():
            raise NonFiniteError("The network's output for this observation is not finite.")
        if coding.is_discrete:
            noise = rng.gumbel(size=outputs.shape) if rng else 0
            actions = coding.decode((outputs + noise).argmax(-1))
        else:
            actions = coding.decode(outputs)
        context.actions[:, -1] = actions.reshape(len(actions), -1)
        return actions.reshape(len(actions), *coding.space.shape or ()), outputs

    def _target(self, given: float | None) -> float:
        if given is None:
            return self.spec.target_return or 0.0
        if not self.spec.return_conditioning:
            raise InputError(
                "This policy was trained without `return_conditioning`, so `target_return` would "
                "have no effect."
            )
        return float(checked_numbers(given, (), "`target_return`"))
