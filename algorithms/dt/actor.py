"""How a Decision Transformer chooses actions for a batch of episodes, and its ONNX export."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollcast.algorithms.dt.network import DecisionTransformer
from rollcast.algorithms.dt.numpy_forward import NumpyTransformer
from rollcast.errors import InputError
from rollcast.policy.actor import ActorStep, BatchActor
from rollcast.policy.onnx.graphs import PolicyGraph, Signature, float_tensor
from rollcast.preprocessing.features import VECTOR, Features
from rollcast.preprocessing.memory import State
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


class DTActor(BatchActor):
    def __init__(self, network: DecisionTransformer) -> None:
        self.network, self.spec, self.coding = network, network.spec, network.coding
        self.flatten = flattener(self.spec.observation_space)
        self.reader_spec, self.target_return = None, self.spec.target_return
        self.refresh()

    def refresh(self) -> None:
        """Act with the network's weights as they are now."""
        self._outputs = NumpyTransformer(self.network)

    def initial_state(self, episodes: int, target_return: float | None = None) -> State:
        """The fields of the `Context` before the first step."""
        shape = (episodes, self.spec.max_seq_len)
        context = Context(
            np.zeros((*shape, self.flatten.size), np.float32),
            np.zeros((*shape, len(self.coding.low)), np.float32),
            np.zeros(shape, np.float32),
            np.full(shape, -1),
        )
        context.returns_to_go[:, -1] = self._target(target_return)
        return context._asdict()

    def step(
        self,
        observations: Features,
        state: State,
        rewards: Array,
        rng: np.random.Generator | None = None,
    ) -> ActorStep:
        """With `rng`, the actions are sampled."""
        return self.choose(Context(**state).advanced(observations[VECTOR], rewards), rng)

    def choose(self, context: Context, rng: np.random.Generator | None = None) -> ActorStep:
        """Choose the actions of the context's newest step, and write them into it."""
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
        if coding.is_discrete:
            noise = rng.gumbel(size=outputs.shape) if rng else 0
            chosen = (outputs + noise).argmax(-1)
        else:
            chosen = outputs
        actions = coding.decode(chosen)
        context.actions[:, -1] = actions.reshape(len(actions), -1)
        env_actions = actions.reshape(len(actions), *coding.space.shape or ())
        return ActorStep(env_actions, context._asdict(), {VECTOR: context.obs}, outputs, chosen)

    def _target(self, given: float | None) -> float:
        if given is None:
            return self.spec.target_return or 0.0
        if not self.spec.return_conditioning:
            raise InputError(
                "This policy was trained without `return_conditioning`, so `target_return` would "
                "have no effect."
            )
        return float(checked_numbers(given, (), "`target_return`"))


class DTGraph(PolicyGraph):
    """The state is the last steps and their count, and is all zeros before the first."""

    def __init__(self, actor: DTActor) -> None:
        spec, length = actor.spec, actor.spec.max_seq_len
        others: Signature = {
            "state.obs": ((length, actor.flatten.size), np.float32),
            "state.actions": ((length, len(actor.coding.low)), np.float32),
            "state.steps": ((), np.int64),
        }
        if spec.return_conditioning:
            others["state.returns_to_go"] = ((length,), np.float32)
            others |= {"reward": ((), np.float32), "target_return": ((), np.float32)}
        super().__init__(spec.observation_space, others)
        self.context_length = length
        self.network, self._coding = actor.network, actor.coding
        mean, deviation = actor.network.observation_mean, actor.network.observation_deviation
        self.statistics = (mean.numpy(), deviation.numpy())

    def act(self, obs: Any, others: dict[str, Tensor]) -> tuple[Tensor, ...]:
        earlier_obs, earlier_actions, steps, *conditioning = others.values()
        t = steps[:, None] + torch.arange(1 - self.network.spec.max_seq_len, 1)
        returns = []
        if conditioning:
            earlier, reward, target = conditioning
            returns = [_shifted(earlier, torch.where(steps > 0, earlier[:, -1] - reward, target))]
        batch = {
            "obs": _shifted(earlier_obs, obs),
            "actions": self._encoded(_shifted(earlier_actions, earlier_actions[:, -1])),
            "returns_to_go": (returns[0] if returns else t.float())[..., None],
            "t": t,
            "attention_masks": (t >= 0).float(),
        }
        action = self._decoded(self.network(batch)["actions"][:, -1])
        actions = _shifted(earlier_actions, action.float())
        shaped = action.reshape(-1, *self._coding.space.shape or ())
        return shaped, batch["obs"], actions, steps + 1, *returns

    def _encoded(self, actions: Tensor) -> Tensor:
        coding = self._coding
        if coding.is_discrete:
            return (actions[..., 0].long() - int(coding.low[0])).clamp(0, coding.size - 1)
        center, radius = map(float_tensor, coding.scaling)
        return (actions - center) / radius

    def _decoded(self, outputs: Tensor) -> Tensor:
        coding = self._coding
        if coding.is_discrete:
            return outputs.argmax(1, keepdim=True) + int(coding.low[0])
        center, radius, low, high = map(float_tensor, (*coding.scaling, coding.low, coding.high))
        return torch.minimum(torch.maximum(center + radius * outputs, low), high)


def _shifted(earlier: Tensor, newest: Tensor) -> Tensor:
    return torch.cat([earlier, newest[:, None]], 1)[:, 1:]
