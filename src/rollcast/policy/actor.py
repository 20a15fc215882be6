"""The one definition of "raw observation in, env action out".

Runners, evaluation and `Policy` all go read -> recall -> normalize -> act -> head through this.
"""

import numpy as np

from rollcast.policy.features import VECTOR, Features
from rollcast.policy.memory import Memory, State
from rollcast.policy.moments import Moments
from rollcast.policy.networks import ActorCritic
from rollcast.policy.networks.twin import fastest_act
from rollcast.policy.reading import Reader
from rollcast.policy.spaces import Array
from rollcast.policy.spec import PolicySpec


class Actor:
    def __init__(self, spec: PolicySpec, network: ActorCritic) -> None:
        self.spec, self.network, self.head = spec, network.eval(), network.head
        self.read = Reader(spec)
        self.memory = Memory(spec, self.read, network.state_size)
        self.act = fastest_act(network)
        self._continuous = np.tile(self.read.flatten.continuous, spec.frame_stack)
        self.set_moments(Moments.empty(self._continuous.shape))

    def set_moments(self, moments: Moments) -> None:
        """Set the statistics of `normalize`. Acting never changes them."""
        continuous, self.moments = self._continuous, moments
        mean = np.where(continuous, moments.mean, 0)
        deviation = np.where(continuous, moments.deviation, 1)
        limit = np.where(continuous, self.spec.observation_clip or np.inf, 1)
        self.normalizer = [array.astype(np.float32) for array in (mean, deviation, limit)]

    def normalize(self, inputs: Features) -> Features:
        if not self.spec.normalize_observations:
            return inputs
        mean, deviation, limit = self.normalizer
        standardized = (inputs[VECTOR] - mean) / deviation
        return {**inputs, VECTOR: np.minimum(np.maximum(standardized, -limit), limit)}

    def state_after(self, inputs: Features, hidden: Array | None, env_actions: Array) -> State:
        memory, count = self.memory, len(env_actions)
        if not memory.layout:
            return {}
        started = np.ones((count, 1), np.float32)
        return memory.after(inputs, hidden, memory.coded(env_actions, (count,)), started)

    def __reduce__(self) -> tuple[object, ...]:
        # A copy needs views of its own weights, not copies of this one's views.
        return _rebuild, (self.spec, self.network, self.moments)


def _rebuild(spec: PolicySpec, network: ActorCritic, moments: Moments) -> Actor:
    actor = Actor(spec, network)
    actor.set_moments(moments)
    return actor
