"""The policy's side of a rollout of CPU envs: it acts, and keeps what the network saw.

Envs' data arrives in NumPy arrays. On a GPU, observations stay on the device from then on.
"""

import abc
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollcast.arrays import namespace_of, to_numpy
from rollcast.collect.staging import Staging
from rollcast.optim.accelerate import captured
from rollcast.optim.nested import Nested
from rollcast.policy.actor import Actor, ActorStep
from rollcast.policy.tensor_actor import TensorActor
from rollcast.preprocessing.features import (
    Features,
    concat_features,
    index_features,
    stack_features,
)
from rollcast.preprocessing.memory import ACTION, HIDDEN, STARTED, State, reset_finished
from rollcast.preprocessing.spaces import Array
from rollcast.settings.sampling import SamplingSettings

_NOISE, _REWARD, _IS_OVER = "noise", "reward", "is_over"


class Acting(abc.ABC):
    """For each rollout, call `begin`, then `act` and `after_step` in turn, and then `finish`."""

    state: State
    """The policy's state in each env, in NumPy arrays."""
    normalize: Callable[[Features], Features]

    def __init__(self, actor: Actor) -> None:
        self._actor = actor

    def begin(self, steps: int, settings: SamplingSettings) -> None:
        self._seen: list[Features] = []
        self._outputs: list[Any] = []
        self.actions: list[Array] = []
        """Those of each step so far, before `to_env`."""

    @abc.abstractmethod
    def act(
        self, observations: Features, rewards: Array, noise: Array | None, at_random: bool
    ) -> Array:
        """Return the envs' actions. The arguments are those of `Actor.step`."""

    @abc.abstractmethod
    def after_step(self, ended: Array, valid: Array) -> None:
        """Clear the state of the episodes that are over. A policy with no state needs no call."""

    @abc.abstractmethod
    def finish(
        self, observations: Features, rewards: Array, ended: Array, finals: Features | None
    ) -> tuple[Features, Features]:
        """Return the rollout's `obs` and `tail_obs`, before normalising.

        `rewards` and `ended` are [time, env], and `finals` are the ended episodes' last
        observations. Those come first in `tail_obs`, and then the ones of the episodes that go on.
        """

    def log_probs(self) -> Array:
        """Return the log-probability of each action, in one row after another."""
        outputs = namespace_of(self._outputs[0]).concatenate(self._outputs)
        return self._actor.log_probs(outputs, np.concatenate(self.actions))


def acting_for(actor: Actor) -> Acting:
    """Graphs differ in size from step to step, so they are batched on the host."""
    is_on_gpu = actor.network.device.type == "cuda"
    return GpuActing(actor) if is_on_gpu and not actor.read.graphs else HostActing(actor)


class HostActing(Acting):
    def __init__(self, actor: Actor) -> None:
        super().__init__(actor)
        self.normalize = actor.normalize

    def begin(self, steps: int, settings: SamplingSettings) -> None:
        super().begin(steps, settings)
        self._last_states: list[State] = []
        self._steps = steps
        self._images: Features = {}  # [time, env, ...], into which frames are copied as they come

    def act(
        self, observations: Features, rewards: Array, noise: Array | None, at_random: bool
    ) -> Array:
        actor = self._actor
        if actor.read.images and actor.spec.frame_stack == 1:
            observations = observations | self._stored_images(observations)
        return self._keep(actor.step(observations, self.state, rewards, noise, at_random))

    def inputs(self, observations: Features, rewards: Array) -> Features:
        """With `take`, this is `act` for a caller that runs the network itself."""
        return self._actor.memory.add_to_inputs(observations, self.state, rewards)

    def take(self, inputs: Features, outputs: Array, actions: Array) -> Array:
        return self._keep(self._actor.step_with(inputs, self.state, outputs, None, actions))

    def _keep(self, step: ActorStep) -> Array:
        env_actions, self.state, inputs, outputs, actions = step
        self._seen.append(inputs)
        self._outputs.append(outputs)
        self.actions.append(actions)
        return env_actions

    def _stored_images(self, observations: Features) -> Features:
        images, row = self._images, len(self._seen)
        for key in self._actor.read.images:
            frames = observations[key]
            if not row:
                images[key] = np.empty((self._steps, *frames.shape), frames.dtype)
            elif row == len(images[key]):  # episodes go on past the rollout's steps
                images[key] = np.concatenate([images[key], images[key]])
            _copy_frames(frames, images[key][row])
        return index_features(images, row)

    def after_step(self, ended: Array, valid: Array) -> None:
        if ended.any():
            self._last_states.append(index_features(self.state, ended))
        self.state = reset_finished(self.state, ended | ~valid)

    def finish(
        self, observations: Features, rewards: Array, ended: Array, finals: Features | None
    ) -> tuple[Features, Features]:
        add_to_inputs, seen, images = self._actor.memory.add_to_inputs, self._seen, self._images
        tails = [index_features(add_to_inputs(observations, self.state, rewards[-1]), ~ended[-1])]
        if finals:
            state = concat_features(self._last_states) if self._last_states else {}
            tails.insert(0, add_to_inputs(finals, state, rewards[ended]))
        obs = {
            key: images[key][: len(seen)] if key in images else np.array([row[key] for row in seen])
            for key in seen[0]
        }
        self._seen, self._images = [], {}
        return obs, {k: np.ascontiguousarray(v) for k, v in concat_features(tails).items()}


def _copy_frames(source: Array, target: Array) -> None:
    if source.flags.c_contiguous:
        target[...] = source
        return
    for channel in range(source.shape[-1]):  # NumPy would loop innermost over the few channels
        target[..., channel] = source[..., channel]


class GpuActing(Acting):
    """A step is one copy to the GPU, one CUDA graph, one copy of the actions back, and one wait."""

    def __init__(self, actor: Actor) -> None:
        super().__init__(actor)
        self._on_gpu, self._device = TensorActor(actor), actor.network.device
        self.normalize = self._on_gpu.normalize
        self._state: State = {}  # as the last step left it. The next clears the rows that are over
        self._staging: Staging | None = None
        self._uploaded: Features | None = None  # the observations that `_staging` holds
        self._chosen: Tensor | None = None  # pinned
        self._steps: dict[tuple[bool, bool, bool], Callable[[], Any]] = {}

    @property
    def state(self) -> State:
        return reset_finished({k: to_numpy(v) for k, v in self._state.items()}, self._is_over)

    @state.setter
    def state(self, state: State) -> None:
        for key, part in state.items():
            given = torch.tensor(part)
            self._state.setdefault(key, given.to(self._device)).copy_(given)
        self._is_over, self._uploaded = np.zeros(1, bool), None

    def begin(self, steps: int, settings: SamplingSettings) -> None:
        super().begin(steps, settings)
        self._later_states: list[State] = []
        self._on_gpu.follow_statistics()
        # A graph would skip the Python of the user's own encoder.
        self._captures = settings.compile is True or not (
            settings.compile is False or self._actor.network.trunk.custom
        )
        torch.cuda.current_stream().synchronize()  # an interrupted step may have left a copy going

    def act(
        self, observations: Features, rewards: Array, noise: Array | None, at_random: bool
    ) -> Array:
        self._upload(observations, rewards, noise)
        if (kind := (noise is not None, at_random, self._captures)) not in self._steps:
            step = functools.partial(self._step, *kind[:2])
            graph = functools.partial(captured, device=self._device, name="Acting")
            self._steps[kind] = Nested(step, graph) if self._captures else step
        actions, outputs, inputs, later_state = self._steps[kind]()
        if self._chosen is None:
            self._chosen = torch.empty(actions.shape, dtype=actions.dtype, pin_memory=True)
        self._chosen.copy_(actions, non_blocking=True)
        self._seen.append(inputs)
        self._outputs.append(outputs)
        self._later_states.append(later_state)
        torch.cuda.current_stream().synchronize()
        self.actions.append(self._chosen.numpy().copy())
        return self._actor.head.to_env(self.actions[-1])

    def _upload(self, observations: Features, rewards: Array, noise: Array | None) -> None:
        arrays = {_REWARD: rewards, _IS_OVER: self._is_over}
        if not self._staging:
            count = len(rewards)
            examples = {_NOISE: self._actor.head.noise(np.random.default_rng(0), (count,))}
            examples |= {_REWARD: rewards, _IS_OVER: np.zeros(count, bool), **observations}
            self._staging, self._keys = Staging(examples, self._device), list(observations)
        if noise is not None:
            arrays[_NOISE] = noise
        if observations is not self._uploaded:  # a rollout begins with those that ended the last
            arrays |= observations
        self._staging.upload(arrays)
        self._uploaded = observations

    def _staged(self) -> tuple[Features, State, Tensor]:
        """Return new tensors of the observations and the state, and the rewards."""
        assert self._staging
        staged = self._staging.tensors
        observations = {
            key: staged[key].clone(memory_format=torch.contiguous_format) for key in self._keys
        }
        return observations, reset_finished(self._state, staged[_IS_OVER]), staged[_REWARD]

    @torch.no_grad()
    def _step(self, explores: bool, at_random: bool) -> tuple[Tensor, Tensor, Features, State]:
        assert self._staging
        noise = self._staging.tensors[_NOISE] if explores else None
        step = self._on_gpu.step(*self._staged(), noise, at_random)
        for key, part in step.state.items():
            self._state[key].copy_(part)
        later = {key: part for key, part in step.state.items() if key not in step.inputs}
        return step.actions, step.outputs, step.inputs, later  # frames can be had from the inputs

    def after_step(self, ended: Array, valid: Array) -> None:
        self._is_over = ended | ~valid

    def finish(
        self, observations: Features, rewards: Array, ended: Array, finals: Features | None
    ) -> tuple[Features, Features]:
        memory, obs = self._actor.memory, stack_features(self._seen)
        self._upload(observations, rewards[-1], None)
        last = memory.add_to_inputs(*self._staged(), torch)
        tails = [index_features(last, self._put(np.flatnonzero(~ended[-1])))]
        if finals:
            state = stack_features(self._later_states)
            if state:
                rows = self._put(np.argwhere(ended)).unbind(1)
                own = index_features(state, rows)
                stacks = index_features({key: obs[key] for key in self._state if key in obs}, rows)
                state = memory.next_state(stacks, own.get(HIDDEN), own.get(ACTION), own[STARTED])
            finals = {key: self._put(part) for key, part in finals.items()}
            tails.insert(0, memory.add_to_inputs(finals, state, self._put(rewards[ended]), torch))
        self._seen, self._later_states = [], []
        return obs, {key: part.contiguous() for key, part in concat_features(tails).items()}

    def _put(self, array: Array) -> Tensor:
        """torch gives this pinned memory to nothing else until the copy is done."""
        return torch.from_numpy(array).pin_memory().to(self._device, non_blocking=True)
