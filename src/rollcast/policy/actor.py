"""The one definition of "raw observation in, env action out".

Runners, evaluation and `Policy` all go read -> recall -> normalize -> act -> head through this.
"""

import numpy as np

from rollcast.nn.actor_critic import ActorCritic
from rollcast.nn.numpy_forward import fastest_act
from rollcast.preprocessing.features import VECTOR, Features
from rollcast.preprocessing.memory import Memory, State
from rollcast.preprocessing.observation_reader import ObservationReader
from rollcast.preprocessing.running_mean_std import RunningMeanStd
from rollcast.preprocessing.spaces import Array
from rollcast.preprocessing.spec import PolicySpec


class Actor:
    def __init__(self, spec: PolicySpec, network: ActorCritic) -> None:
        self.spec, self.network, self.head = spec, network.eval(), network.head
        self.read = ObservationReader(spec)
        self.memory = Memory(spec, self.read, network.state_size)
        self.act = fastest_act(network)
        self._continuous = np.tile(self.read.flatten.continuous, spec.frame_stack)
        self.set_observation_stats(RunningMeanStd.empty(self._continuous.shape))

    def set_observation_stats(self, moments: RunningMeanStd) -> None:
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


def _rebuild(spec: PolicySpec, network: ActorCritic, moments: RunningMeanStd) -> Actor:
    actor = Actor(spec, network)
    actor.set_observation_stats(moments)
    return actor
