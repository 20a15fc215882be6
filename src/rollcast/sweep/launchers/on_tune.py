"""Run an experiment's trials under Tune, on an embedded Ray or on a cluster."""

import contextlib
import functools
import math
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rollcast import patching
from rollcast.distributed import cluster, gpu_shares, resources
from rollcast.distributed.gpu_shares import Machines
from rollcast.distributed.placement import Placement, local_resources
from rollcast.engine.gpu_choice import GpuGain
from rollcast.errors import InputError, notices
from rollcast.experiment import preflight
from rollcast.experiment.trial_spec import TrialSpec
from rollcast.settings.algorithm import AlgorithmSettings
from rollcast.storage.locations import is_url
from rollcast.storage.runs import StopRequest
from rollcast.sweep.controller import SweepController
from rollcast.sweep.jobs import Jobs, Observer
from rollcast.sweep.launchers.base import (
    LaunchResult,
    check_fits_this_machine,
    placements,
    quiet_tune_log,
)
from rollcast.sweep.launchers.interruption import Interruption
from rollcast.sweep.launchers.trainable import TrialTrainable
from rollcast.sweep.launchers.tune_adapters import (
    ResultCallback,
    SchedulerAdapter,
    SearcherAdapter,
    StopOnInterruption,
)

_TUNE_VARIABLES = {
    "RAY_AIR_NEW_OUTPUT": "0",  # the new output prints a banner even when silenced
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",  # trials write their own history
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # Tune's would stop without a checkpoint
    "TUNE_FORCE_TRIAL_CLEANUP_S": "5",
    "TUNE_MAX_PENDING_TRIALS_PG": "1000",  # `SearcherAdapter` sets the real limit
    "TUNE_GLOBAL_CHECKPOINT_S": "1e9",  # nobody reads Tune's own state back
}


@contextlib.contextmanager
def ray_for(
    trial_specs: Sequence[TrialSpec],
    address: str | None,
    cpus: int | None,
    out: str,
    on_callers_ray: bool = False,
) -> Iterator[None]:
    """Join or start a Ray that can hold each of these trials, and whose nodes all see `out`.

    With `on_callers_ray`, check the one that this process already uses, and leave it running.
    """
    if address and cpus:
        raise InputError("--cpus sizes the embedded Ray, so it has no effect with --address.")
    with contextlib.ExitStack() as cleanup:
        if not on_callers_ray:
            # Ray leaves this set to its own debugger, which fails once Ray is gone.
            debugger = {"PYTHONBREAKPOINT": os.environ.get("PYTHONBREAKPOINT", "")}
            cleanup.enter_context(patching.environment(debugger))
            cleanup.callback(ray.shutdown)
        if address:
            cluster.connect(address)
        if address or on_callers_ray:
            for placement in placements(trial_specs):
                resources.check_fits_cluster(placement)
            _check_is_shared(out)
        else:
            check_fits_this_machine(trial_specs, cpus)
            supply = local_resources(cpus)
            cluster.start_embedded(int(supply["CPU"]), int(supply["GPU"]))
        yield


def _check_is_shared(location: str) -> None:
    here = ray.get_runtime_context().get_node_id()
    others = [node for node in ray.nodes() if node["Alive"] and node["NodeID"] != here]
    if is_url(location) or not others:
        return
    out = Path(location).expanduser().absolute()
    existed = out.exists()
    with contextlib.ExitStack() as cleanup:
        try:
            out.mkdir(parents=True, exist_ok=True)
            if not existed:
                cleanup.callback(out.rmdir)
            file = cleanup.enter_context(tempfile.NamedTemporaryFile(dir=out, prefix=".probe-"))
        except OSError as error:
            raise InputError(f"Cannot write to {out}: {error.strerror}.") from None
        probe = Path(file.name)
        look: Any = ray.remote(num_cpus=0)(lambda: probe.exists())
        places = (NodeAffinitySchedulingStrategy(node["NodeID"], soft=True) for node in others)
        seen = ray.get([look.options(scheduling_strategy=place).remote() for place in places])
    if not all(seen):
        blind = others[seen.index(False)]["NodeManagerAddress"]
        raise InputError(
            f"The node {blind} cannot see {out}. On a cluster of several nodes, --out must be a "
            "folder that all share, or s3://BUCKET/NAME or gs://BUCKET/NAME."
        )


def machines() -> Machines:
    """Describe the cluster that this process has joined."""
    supply = ray.cluster_resources()

    @functools.cache
    def gpu_memory() -> int:
        ask: Any = ray.remote(num_cpus=0, num_gpus=0.001, max_calls=1)(gpu_shares.gpu_memory)
        return int(ray.get(ask.remote()))

    def given_to(settings: AlgorithmSettings, gain: GpuGain) -> AlgorithmSettings:
        return resources.GpuSharing(lambda: gain).given_to(settings)

    cores, gpus = (int(supply.get(name, 0)) for name in ("CPU", "GPU"))
    return Machines(cores, gpus, math.inf, gpu_memory, given_to)


def share_gpus(controller: SweepController) -> None:
    """Have each trial reserve what `auto` gives it. In its actor, it then takes just that."""
    if not ray.cluster_resources().get("GPU"):
        return
    spec, count = controller.spec, controller.expected_trials
    trial_specs = [own.trial_spec(p) for own in spec.cells.values() for p in own.extremes()]
    gain = functools.partial(preflight.gpu_gain, trial_specs, controller.run)
    sharing = resources.GpuSharing(gain, min(spec.sweep.max_concurrent_trials or count, count))
    controller.place = lambda settings: Placement.of(sharing.given_to(settings))
    first = trial_specs[0].settings
    if sharing.given_to(first).gpus != first.gpus:
        resources.check_fits_cluster(controller.place(first))
    elif sharing.leaves_out(first) and not controller.plan.uses_gpus:
        notices.warning(
            "Training on the CPUs, as too few GPUs are free for these trials to be faster there. "
            "For the GPUs, set `num_gpus_per_learner`."
        )


def launch(controller: SweepController, observer: Observer, code: bytes = b"") -> LaunchResult:
    """`code` is from `callers_code.pack`."""
    share_gpus(controller)
    interruption = Interruption(StopRequest(controller.run))
    jobs = Jobs(controller)
    with (
        interruption.listening(),
        quiet_tune_log(),
        patching.environment(_TUNE_VARIABLES),
        tempfile.TemporaryDirectory() as scratch,
    ):
        controller.start()
        try:
            tune.Tuner(
                type(TrialTrainable.__name__, (TrialTrainable,), {"code": code}),
                tune_config=tune.TuneConfig(
                    search_alg=SearcherAdapter(controller, jobs),
                    scheduler=SchedulerAdapter(jobs, observer, interruption),
                    num_samples=-1,
                    reuse_actors=True,
                ),
                run_config=tune.RunConfig(
                    storage_path=scratch,
                    stop=StopOnInterruption(controller, interruption),
                    callbacks=[ResultCallback(jobs, observer, interruption)],
                    checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                    verbose=0,
                ),
            ).fit()
        except tune.TuneError as error:
            # Tune wraps what the controller raises, such as a full disk, in a traceback's text.
            raise (error.__context__ or error) from None
        finally:
            controller.finish()
    return LaunchResult(
        has_trained=True, interrupted=interruption.requested, had_bad_input=jobs.had_bad_input
    )
