"""Remote env runners of training. Their rollouts stay in the object store for the learners."""

import contextlib
import functools
import math
from typing import Any

import ray

from rollcast.collect.rollout import FetchRollouts
from rollcast.collect.sampling import SampleRequest, Sampling
from rollcast.distributed.actors import result_of
from rollcast.distributed.replacing import Calls, Replacement, ReplacingGroup
from rollcast.distributed.stragglers import Stragglers
from rollcast.engine.runner import Runner, StreamPosition
from rollcast.engine.runners import Runners, Sampled, SampledAhead
from rollcast.errors import WorkerLost
from rollcast.settings.algorithm import AlgorithmSettings

_LEAST_TIMEOUT_S = 15.0
_FIRST_TIMEOUT_S = 600.0  # until a call has shown how long one takes
_TIMEOUT_PER_SLOWEST_CALL = 10


class RemoteRunners(Runners):
    group: ReplacingGroup[Runner]

    def __init__(
        self, group: ReplacingGroup[Runner], sampling: Sampling, settings: AlgorithmSettings
    ) -> None:
        super().__init__(group, sampling)
        limit = sampling.settings.max_num_env_runner_restarts
        group.replacement = Replacement("Env runner", limit, self._start_one, self._timeout_s)
        self._settings = settings
        self._slowest_s: float | None = None
        self._stragglers = Stragglers()

    def reconfigure(self, settings: AlgorithmSettings) -> None:
        self._settings = settings
        super().reconfigure(settings)
        self._slowest_s, self._stragglers = None, Stragglers()  # a batch may have another length

    def _sample(self, request: SampleRequest) -> Sampled:
        return self._wait(self._start_sampling(request, saves_envs=False), request)[0]

    def _start_ahead(self, request: SampleRequest) -> None:
        calls = self._start_sampling(request, saves_envs=True)
        finished = functools.cache(functools.partial(self._wait, calls, request))

        def snapshots() -> list[Any]:
            if not finished.cache_info().currsize:
                with contextlib.suppress(WorkerLost):  # they are ready long before the batch
                    return [result_of(own[0]) for own in calls.references]
            return list(map(result_of, finished()[1]))

        self._ahead = SampledAhead(request, lambda: finished()[0], snapshots)

    def _start_sampling(self, request: SampleRequest, saves_envs: bool) -> Calls:
        self._position, settings = StreamPosition.of(request), self._sampling.settings
        stored = ray.put(request)  # so the weights are copied once for each node
        limit_s = math.inf if request.is_warm_up else self._stragglers.limit_s(settings)

        def call(index: int) -> list[Any]:
            actor = self.group.members[index]
            snapshot = actor.snapshot.remote() if saves_envs else None
            return [snapshot, *actor.collect.options(num_returns=2).remote(stored, limit_s)]

        return self.group.start_calls(call)

    def _wait(self, calls: Calls, request: SampleRequest) -> tuple[Sampled, list[Any]]:
        """Also returns the references to the runners' snapshots."""
        references, reports = map(list, zip(*self.group.finish(calls), strict=True))
        if not request.is_warm_up:
            seconds = [report.seconds for report in reports]
            self._slowest_s = max(self._slowest_s or 0, *seconds)
            self._stragglers.add(seconds, self._sampling.settings)
        self._env_changes = [report.env_changes for report in reports]
        rollouts: list[FetchRollouts] = [functools.partial(_get, own[1]) for own in references]
        return Sampled(rollouts, reports), [own[0] for own in references]

    def _timeout_s(self, failures: int) -> float:
        """Return how long to wait. It doubles at each failure, as the env may just be slower."""
        given = self._sampling.settings.sample_timeout_s
        if given or self._slowest_s is None:
            return given or _FIRST_TIMEOUT_S
        return max(_TIMEOUT_PER_SLOWEST_CALL * self._slowest_s, _LEAST_TIMEOUT_S) * 2.0**failures

    def _start_one(self, index: int) -> Any:
        actor = self.group.members[index]
        started = actor.start.remote(index + 1, self._position, self._env_changes[index])
        # It was built with the first settings.
        actor.reconfigure.remote(self._settings, self._sampling.settings)
        return started


def _get(reference: Any) -> Any:
    return ray.get(reference)
