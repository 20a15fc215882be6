"""The driver that every algorithm shares: sample, update, evaluate and save."""

import collections
import contextlib
import functools
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rollcast import metrics, seeding
from rollcast.collect.rollout import Shard
from rollcast.collect.sampling import Sampling
from rollcast.engine import memory
from rollcast.engine.description import AlgorithmDescription, MakeRecipe
from rollcast.engine.gpu_choice import GpuChoice
from rollcast.engine.runner import RunnerReport, StreamPosition
from rollcast.engine.runners import Runners
from rollcast.engine.scoring import ScoreBasis
from rollcast.engine.state import Progress
from rollcast.engine.trainer import UpdateRequest
from rollcast.engine.workers import EvaluationRunners, Workers
from rollcast.envs.recipe import EnvRecipe
from rollcast.nn.runtime import using_threads
from rollcast.nn.weights import Weights
from rollcast.optim.waiting import meanwhile
from rollcast.policy.documents import read_policy
from rollcast.settings import references, user_code
from rollcast.storage.checkpoints import Checkpoint

Metrics = dict[str, Any]


class Driver:
    """Trains one algorithm. Call `start`, then `train` for each iteration, and then `stop`."""

    def __init__(
        self, description: AlgorithmDescription, settings: Any, make_recipe: MakeRecipe = EnvRecipe
    ) -> None:
        self.name, self._make_recipe = description.name, make_recipe
        self._seed_was_drawn = settings.seed is None
        self.settings = user_code.anchored(settings.resolved(), [references.working_folder()])
        if (data := getattr(settings, "input_config", None)) and data.paths:
            from rollcast.data import sources  # only here, since it imports pyarrow

            data = sources.pinned(self.settings.input_config)  # so that the learners find the same
            self.settings = self.settings.model_copy(update={"input_config": data})
        build = functools.partial(description.build_state, self.settings, make_recipe)
        with self._own_generators():
            learners_here = 0 if settings.num_learners else 1
            self.state = memory.build_if_it_fits(build, self.settings, learners_here)
        self.settings = self.state.settings
        self.progress = Progress()
        self.after_sampling: Callable[[Sequence[RunnerReport]], None] = lambda reports: None
        self.after_new_weights: Callable[[], None] = lambda: None
        self.restart: Callable[[], None] = self._restart  # the workers, on other devices
        self._gpus = GpuChoice(self.state)
        self._score_basis = ScoreBasis(self.settings, make_recipe)
        self._next_batch_is_due = False  # whether training goes on after this evaluation

    def start(self, workers: Workers) -> None:
        state, self._workers = self.state, workers
        workers.prepare(self.settings)
        state.use_gpus(self._gpus.among(workers.gpus))
        self.settings = settings = self.settings.with_gpus(state.settings.gpus)
        self.runners: Runners | None = None
        self.evaluation_runners: EvaluationRunners | None = None
        self.learners = workers.learners(settings, state.trainer_specs())
        try:
            if state.sampling:
                self.runners = workers.runners(settings, state.sampling, self._make_recipe)
                self.runners.start()
            self.evaluation_runners = workers.evaluation_runners(state)
            if self.evaluation_runners:
                self.evaluation_runners.start()
            self.learners.start(state.weights())
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        if self.runners:
            self.runners.stop()
        if self.evaluation_runners:
            self.evaluation_runners.group.stop(lambda runner: runner.stop())
        self.learners.stop()

    def _restart(self) -> None:
        self.stop()
        self.start(self._workers)

    @property
    def iteration(self) -> int:
        return self.progress.iterations

    def reconfigure(self, settings: Any) -> None:
        """Change the settings that can change mid-run. No worker and no episode is restarted."""
        if settings.as_dict() == self.settings.as_dict():
            return
        if self.runners:
            self.runners.take_back()
        self.state.reconfigure(settings.with_gpus(self.settings.gpus))
        self.settings = self.state.settings
        self.learners.reconfigure(self.settings, self.state.trainer_specs())
        if self.runners:
            self.runners.reconfigure(self.settings)

    def train(
        self,
        training_step: Callable[[], Metrics] | None = None,
        evaluate: Callable[[], Metrics] | None = None,
    ) -> Metrics:
        """Run one iteration. The arguments stand in for the methods of those names."""
        self._gpus.tell()
        started = time.perf_counter()
        progress, interval = self.progress, self.settings.evaluation_interval
        with using_threads(self.learners.threads):  # for acting, which must also be repeatable
            result = (training_step or self.training_step)()
        progress.iterations += 1
        progress.episode_return = None if self.settings.evaluates else progress.training_return
        if interval and progress.iterations % interval == 0:
            self._next_batch_is_due = True
            try:
                result["evaluation"] = (evaluate or self.evaluate)()
            finally:
                self._next_batch_is_due = False
        progress.time_s += (seconds := time.perf_counter() - started)
        return result | {
            metrics.ENV_STEPS: progress.env_steps,
            metrics.UPDATES: progress.updates,
            "time_this_iter_s": seconds,
            metrics.ITERATION: progress.iterations,
            "timestamp": int(time.time()),
            metrics.TIME: progress.time_s,
        }

    def training_step(self) -> Metrics:
        """Sample if there are env runners, let the learners update, and return metrics."""
        state, progress, sampling = self.state, self.progress, self.state.sampling
        state.check_can_start()
        recent = sampling.recent if sampling else None
        steps_before, episodes_before = progress.env_steps, recent.lifetime_count if recent else 0
        timers: dict[str, float] = collections.defaultdict(float)
        updates = collections.Counter[str]()
        try:
            for batch in range(self.settings.batches_per_iteration):
                learner_metrics = self._sample_and_update(batch, timers)
                for name in learner_metrics.keys() & state.networks.keys():
                    updates[name] += learner_metrics[name]["num_updates"]
                    learner_metrics[name]["num_updates"] = updates[name]
        finally:
            if sampling and sampling.lent_weights:  # a batch has failed
                self._take_weights(sampling.lent_weights)

        result: Metrics = {}
        if sampling and recent:
            result["env_runners"] = sampling.metrics() | {
                "num_episodes": recent.lifetime_count - episodes_before,
                "num_episodes_lifetime": recent.lifetime_count,
                "num_env_steps_sampled": progress.env_steps - steps_before,
                metrics.ENV_STEPS: progress.env_steps,
            }
            mean_return = result["env_runners"]["episode_return_mean"]
            progress.training_return = None if math.isnan(mean_return) else mean_return
        if self.runners:
            result["fault_tolerance"] = {"num_remote_worker_restarts": self.runners.group.restarts}
        result |= {"timers": dict(timers), "learners": learner_metrics}
        return result | state.after_update(learner_metrics) | state.counters

    def _sample_and_update(self, batch: int, timers: dict[str, float]) -> Metrics:
        """Do one of the iteration's batches, and return the learners' metrics."""
        state, progress, started = self.state, self.progress, time.perf_counter()
        shards: Sequence[Shard | None] = [None] * len(self.learners.group)
        steps_before, new_steps = progress.env_steps, self.settings.steps_per_iteration
        if self.runners and state.sampling:
            shards, new_steps = self._sample(self.runners, state.sampling, self.first_batch + batch)
            timers["env_runner_sampling_timer"] += time.perf_counter() - started

        started = time.perf_counter()
        request = UpdateRequest(
            seed=self.settings.run_seed,
            iteration=progress.iterations,
            env_steps=steps_before,
            updates=progress.updates,
            counters=state.counters,
            batch=batch,
            new_env_steps=new_steps,
            normalizers=state.normalizers(),
            lends_weights=batch + 1 < self.settings.batches_per_iteration and self._can_lend,
        )
        with meanwhile(self.runners.work_ahead if self.runners else None):
            learner_metrics, weights = self.learners.update(shards, request)
        if request.lends_weights and state.sampling:
            state.sampling.lent_weights = weights
        else:
            self._take_weights(weights)
        timers["learner_update_timer"] += time.perf_counter() - started
        progress.updates += max(learner_metrics[name]["num_updates"] for name in weights)
        if not state.sampling:
            progress.env_steps += new_steps
        return learner_metrics

    def _take_weights(self, weights: dict[str, Weights]) -> None:
        self.state.set_weights(weights)
        if self.state.sampling:
            self.state.sampling.lent_weights = {}
        self.after_new_weights()

    @property
    def _can_lend(self) -> bool:
        """Whether the runner can take the next batch's weights straight from the learner."""
        runners, sampling = self.runners, self.state.sampling
        if not (runners and sampling) or runners.group.remote or self.learners.group.remote:
            return False
        return not (sampling.settings.sample_while_learning or self.settings.has_rllib_hooks)

    @property
    def first_batch(self) -> int:
        """The number of batches before this iteration, from which runners derive their seeds."""
        return self.progress.iterations * int(self.settings.batches_per_iteration)

    def _sample(self, runners: Runners, sampling: Sampling, number: int) -> tuple[list[Shard], int]:
        """Return each learner's share of a new batch, and its env steps without any warm-up."""
        seed, earlier = self.settings.run_seed, self.warm_up()
        batch = runners.sample(sampling.request(seed, number, False))
        steps = self._count(sampling, batch.reports)
        self.after_sampling([*earlier, *batch.reports])
        if sampling.settings.sample_while_learning:
            sampling.hold_weights()
            runners.sample_ahead(sampling.request(seed, number + 1, False))
        return batch.shards(len(self.learners.group)), steps

    def warm_up(self) -> list[RunnerReport]:
        """Take the random steps that initialise the normalisers, if those are still due."""
        sampling = self.state.sampling
        if not (self.runners and sampling and sampling.needs_warm_up):
            return []
        request = sampling.request(self.settings.run_seed, self.first_batch, True)
        self._count(sampling, reports := self.runners.sample(request).reports)
        return reports

    def _count(self, sampling: Sampling, reports: list[RunnerReport]) -> int:
        sampling.add([report.stats for report in reports])
        steps = sum(report.stats.env_steps for report in reports)
        self.progress.env_steps += steps
        return steps

    def evaluate(self, observed: Callable[[], Any] = contextlib.nullcontext) -> Metrics:
        """Play greedy episodes, in the context that `observed` makes, or with no env estimate their
        return. Every evaluation of a run starts from the same seed."""
        seed = self.evaluation_seed()
        with self._own_generators(), using_threads(self.learners.threads), observed():
            if self.evaluation_runners:
                result = self.evaluation_runners.evaluate(seed, meanwhile=self._sample_ahead)
            else:
                result = self.state.evaluate(seed)
        return self.scored(result)

    def scored(self, result: Metrics) -> Metrics:
        """Take the return that an evaluation played as the current weights', and pass it on."""
        if self.settings.evaluates and not self.settings.estimates_return:
            self.progress.episode_return = result["env_runners"]["episode_return_mean"]
        return result

    def _sample_ahead(self) -> None:
        """Sample the next iteration's batch, which needs only the weights being evaluated."""
        sampling, seed = self.state.sampling, self.settings.run_seed
        is_wanted = sampling and sampling.settings.evaluation_parallel_to_training
        if is_wanted and sampling and self.runners and self._next_batch_is_due:
            self.runners.sample_ahead(sampling.request(seed, self.first_batch, False))
            self.runners.work_ahead()

    def record_video(self, file: str | Path) -> None:
        """Write an evaluation's first episode to an .mp4 or a .gif file."""
        self.state.record_video(self.evaluation_seed(), Path(file))

    def evaluation_seed(self) -> int:
        rng = seeding.generator(self.settings.run_seed, seeding.Stream.EVALUATION)
        return seeding.draw_seed(rng)

    def _own_generators(self) -> contextlib.AbstractContextManager[None]:
        """Seed `random` and `np.random` for a block, since the driver's envs may use them."""
        rng = seeding.generator(self.settings.run_seed, seeding.Stream.DRIVER_GLOBALS)
        return seeding.GlobalGenerators(rng).active()

    def set_weights(self, weights: dict[str, Weights], trainer_states: dict[str, Any]) -> None:
        """Replace these policies' weights and, for those in `trainer_states`, the optimisers."""
        self.state.set_weights(weights)
        self.learners.load(self.state.weights(), trainer_states)
        if self.state.sampling:
            self.state.sampling.held_weights = {}
        self.after_new_weights()

    def init_from(self, path: str | Path) -> None:
        """Load the weights and normalisers of a run, trial, checkpoint or policy."""
        document = read_policy(path)
        self.state.load(document, resumes=False)
        self.set_weights({}, self.state.trainer_states_in(document))

    def inherit(self, donor: Checkpoint) -> None:
        """Load another trial's weights and optimiser for PBT, but no counter, env or buffer."""
        self.state.load(donor.policy, resumes=True)
        self.set_weights({}, donor.state["trainers"])
        if self.state.sampling:
            self.state.sampling.restore(donor.state, keeps_counts=True)

    @property
    def scored_on(self) -> str:
        """A hash that is equal for checkpoints whose scores can be compared."""
        return self._score_basis.of(self.settings)

    def to_checkpoint(self) -> Checkpoint:
        """Its `segments` are not copied, so write it before training goes on."""
        state, settings = self.state, user_code.storable(self.settings)
        saved = {**self.learners.state(), **state.state(), "counters": dict(state.counters)}
        saved |= self._gpus.state()
        if self.runners and state.sampling:
            saved |= self.runners.state() | state.sampling.state()
        policy, env = state.document(saved["trainers"]), self._score_basis.env
        policy["trained_with"] = {"algorithm": self.name, "settings": settings, "env": env}
        progress = vars(self.progress) | {"scored_on": self.scored_on}
        segments = self.learners.segments(saved["buffers"])
        return Checkpoint(self.name, progress, settings, saved, policy, segments)

    def resume_from(self, checkpoint: Checkpoint) -> None:
        state, saved = self.state, checkpoint.state
        state.check_can_resume(saved)
        if self._gpus.keep(checkpoint, self._workers.gpus):
            self.restart()
        settings = self.settings
        state.load(checkpoint.policy, resumes=True)
        state.counters = dict(saved["counters"])
        self.set_weights({}, saved["trainers"])
        self.learners.load_buffers(saved["buffers"], checkpoint.segments)
        cpus = settings.num_cpus_per_learner
        if settings.use_free_cores and cpus == checkpoint.settings["num_cpus_per_learner"]:
            self.learners.keep_threads(max(saved.get("threads", 1), math.ceil(cpus)))
        self.progress, is_same_task = self._score_basis.resume(checkpoint, settings)
        if self._seed_was_drawn:
            self.settings = settings.replace(seed=checkpoint.settings["seed"])
        if self.runners and (sampling := state.sampling):
            sampling.restore(saved)
            if sampling.recent and not is_same_task:
                sampling.recent.clear()
            seed, level = self.settings.run_seed, sampling.curriculum_level
            self.runners.restore(saved, StreamPosition(seed, self.first_batch, level))
