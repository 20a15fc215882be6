"""Train, resume and submit experiments."""

import contextlib
import dataclasses
import functools
import itertools
import os
import sys
import textwrap
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollcast.errors import InputError, notices

if TYPE_CHECKING:
    from rollcast.experiment.spec import ExperimentSpec
    from rollcast.experiment.trial_spec import TrialSpec
    from rollcast.jobs.client import JobClient
    from rollcast.settings.overrides import Overrides
    from rollcast.storage.runs import RunFolder
    from rollcast.sweep.controller import SweepController
    from rollcast.sweep.jobs import Observer
    from rollcast.sweep.launchers.base import LaunchResult
    from rollcast.sweep.launchers.trial_process import TrialProcess
    from rollcast.sweep.packs.plan import PackPlan

# Tune's searcher, scheduler, stopper and callbacks as a caller made them, by their key in `sweep`.
TuneObjects = dict[str, list[Any]]
_MOST_STARTED_EARLY = 4  # processes, before it is known that there will be packs for them


@dataclasses.dataclass(frozen=True)
class LaunchOptions:
    """How trials are launched. By default on this machine, with an embedded Ray if needed."""

    address: str | None = None
    cpus: int | None = None
    local: bool = False
    """In this process, one at a time."""
    progress: bool = True
    on_callers_ray: bool = False
    command: list[str] = dataclasses.field(default_factory=lambda: ["rollcast", *sys.argv[1:]])
    """What the run records as the command that launched it."""
    keeps_simulators: bool = False
    """Whether this process may need the ones that it checked again, and not be able to rebuild."""


@dataclasses.dataclass(frozen=True)
class TrainResult:
    location: str
    """The run's path or URL, as the caller gave it."""
    controller: "SweepController"
    """The controller has the experiment, the trials' records and their ranking."""
    launch: "LaunchResult"


def train(
    experiment: str | dict[str, Any],
    overrides: "Overrides",
    out: str | None,
    options: LaunchOptions,
    tune_objects: TuneObjects | None = None,
) -> TrainResult:
    """Train a preset, a file or a dict. Nothing is written until the checks pass and Ray is up."""
    spec, trial_specs, place = _loaded(experiment, overrides, out, tune_objects=tune_objects)
    with contextlib.ExitStack() as opened:
        processes = opened.enter_context(_processes(spec, trial_specs, options))
        plan = _check(spec, trial_specs, is_here=not (options.address or options.on_callers_ray))
        new_controller = _controller_class(spec, tune_objects)
        place.check_writable()

        from rollcast.experiment import users_code
        from rollcast.storage.runs import RunFolder
        from rollcast.tracking.client import WandbLogger

        code = users_code.texts_of(spec.values)
        logger = opened.enter_context(WandbLogger(spec.wandb))
        launcher = _launcher(spec, trial_specs, options, str(place), processes, plan)
        launch = opened.enter_context(launcher)
        run = RunFolder.create(place, spec.as_yaml(), _this_launch(place, options), code)
        with run.lock():
            spec.save_cells(run)
            logger.follow(run)
            controller = new_controller(spec, run)
            with _display(controller, options) as observer:
                controller.follow(plan)
                return TrainResult(str(place), controller, launch(controller, observer))


def dry_run(experiment: str, overrides: "Overrides", out: str | None, is_here: bool = True) -> str:
    """Check an experiment as `train` does, and return it as YAML with every default filled in."""
    from rollcast.experiment.spec import ExperimentSpec
    from rollcast.tracking.client import uploader_environment

    spec, trial_specs, _ = _loaded(experiment, overrides, out)
    _check(spec, trial_specs, is_here)
    if spec.uses_tune_parts:
        _controller_class(spec, None)
    if spec.wandb:
        uploader_environment(spec.wandb)  # refuses a bad key file
    text = spec.as_yaml()
    for cell in spec.cells if spec.is_study else ():  # as comments, so that it can be trained
        own = ExperimentSpec(spec.values_of(*cell)).as_yaml()
        text += "\n" + textwrap.indent(f"--- {cell.label} ---\n{own}", "# ")
    return text


def resume(
    path: str,
    overrides: "Overrides",
    options: LaunchOptions,
    tune_objects: TuneObjects | None = None,
) -> TrainResult:
    """Continue a stopped run, or extend a finished one."""
    from rollcast.storage.runs import RunFolder

    with RunFolder.taken_over(path) as run, contextlib.ExitStack() as opened:
        from rollcast.experiment import users_code
        from rollcast.experiment.resume import resumed_spec
        from rollcast.settings.experiment import LABELS
        from rollcast.sweep.launchers import base
        from rollcast.sweep.packs.plan import PackPlan
        from rollcast.tracking.client import WandbLogger

        spec, trial_specs = resumed_spec(run, overrides, tune_objects)
        controller = _controller_class(spec, tune_objects, run)(spec, run)
        has_work = controller.would_train()
        if not has_work and any(keys[0] not in LABELS for keys in overrides):
            raise InputError(
                "The sweep has finished, and these overrides give it nothing to train. "
                + ("Add a method, an env or seeds, or raise " if spec.is_study else "Raise ")
                + "`sweep.num_samples`, `sweep.time_budget_s` or a limit in `stop`."
            )
        logger = opened.enter_context(WandbLogger(spec.wandb))
        if has_work:
            users_code.tell_of_changes(run, spec.values, since_first_launch=False)
            processes = opened.enter_context(_processes(spec, trial_specs, options))
            plan = PackPlan(spec, run)
            launcher = _launcher(spec, trial_specs, options, path, processes, plan)
            start = opened.enter_context(launcher)
        if has_work or overrides:
            code = users_code.texts_of(spec.values) if has_work else None
            spec.save_cells(run)
            run.relaunch(spec.as_yaml(), _this_launch(run, options), code)
        logger.follow(run)
        if has_work:
            controller.follow(plan)
            launch = start(controller, opened.enter_context(_display(controller, options)))
        else:
            launch = base.LaunchResult()
            controller.conclude()  # the last launch may have been killed before it did this
            notices.warning("The run has finished. To extend it, raise a limit in `stop`.")
        return TrainResult(str(RunFolder.at(path)), controller, launch)


def submit(client: "JobClient", experiment: str, overrides: "Overrides", out: str | None) -> str:
    """Check an experiment here, send it to a cluster as a Ray job, and return the job's id."""
    from rollcast.experiment.spec import ExperimentSpec
    from rollcast.jobs.bundle import JobBundle

    spec, trial_specs, run = _loaded(experiment, overrides, out, is_here=False)
    _check(spec, trial_specs, is_here=False)
    run.check_writable()
    key_file = spec.wandb.api_key_file if spec.wandb else None
    if key_file:
        notices.warning("`wandb.api_key_file` stays here. The job uses the head node's key.")
        wandb = spec.values["wandb"] | {"api_key_file": None}
        spec = ExperimentSpec(spec.values | {"wandb": wandb})
    location = run.store.name_of(run.path.absolute())
    named = (parts for own in spec.cells.values() for parts in own.sweep.tune_parts().values())
    tune_parts = [part.name for parts in named for part in parts]
    return client.train(spec, location, JobBundle.of(trial_specs, key_file, tune_parts))


def resume_job(
    address: str | None, job_id: str, overrides: Sequence[str]
) -> tuple["JobClient", str]:
    """Continue a job's run as a new job. Returns the client and the new job's id."""
    from rollcast.experiment import given_names
    from rollcast.jobs.client import JobClient
    from rollcast.settings.experiment import Experiment
    from rollcast.settings.overrides import parse

    for keys in parse(overrides):
        # Here, as a mistyped secret would show in the job's command.
        Experiment.check_has(given_names.own_keys(keys))
    client = JobClient(address)
    return client, client.resume(job_id, overrides)


def _controller_class(
    spec: "ExperimentSpec", tune_objects: TuneObjects | None, resumed: "RunFolder | None" = None
) -> Callable[["ExperimentSpec", "RunFolder"], "SweepController"]:
    """Return what makes the controller. Tune's classes are built, and so checked, now."""
    from rollcast.sweep.controller import SweepController

    if not spec.uses_tune_parts:
        return SweepController
    from rollcast.sweep.tune.controller import TuneParts, TuneSweepController

    parts = TuneParts.by_cell(spec, tune_objects or {}, resumed)
    return functools.partial(TuneSweepController, parts=parts)


def _processes(
    spec: "ExperimentSpec", trial_specs: list["TrialSpec"], options: LaunchOptions
) -> contextlib.AbstractContextManager[list["TrialProcess"]]:
    """Start the processes of a single trial or of packs, if nothing asks for a Ray."""
    from rollcast.settings.limits import available_cpus
    from rollcast.sweep.launchers import trial_process

    asks_for_ray = options.address or options.cpus or options.on_callers_ray
    if options.local or asks_for_ray or any(each.settings.needs_ray for each in trial_specs):
        return contextlib.nullcontext([])
    if not spec.is_sweep:
        return trial_process.opened(1, started=1, share_the_cores=False)
    trials = max(spec.num_search_trials, spec.num_score_trials)
    has_packs = any(t.description.pack_class for t in trial_specs)
    if not (has_packs and spec.may_pack(trials)):
        return contextlib.nullcontext([])
    started = min(max(trials // 4, 1), _MOST_STARTED_EARLY)
    return trial_process.opened(available_cpus(), started, share_the_cores=True)


def _for_packs(
    processes: list["TrialProcess"], plan: "PackPlan", trial_specs: list["TrialSpec"], gpus: int
) -> list["TrialProcess"]:
    """Return a process for each core or GPU, or none if Tune is to place the trials."""
    from rollcast.sweep.launchers.base import placements

    is_on_gpu = {bool(pack.bundles[0]["GPU"]) for pack in plan.packs}
    is_uniform = not gpus or (plan.packs_all and len(is_on_gpu) == 1)
    fit_a_core = all(each.main["CPU"] <= 1 for each in placements(trial_specs))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus))))
    devices = visible.split(",")[:gpus] if plan.uses_gpus else [""] * len(processes)
    used = processes[: len(devices)] if plan.total_size and is_uniform and fit_a_core else []
    for process, device in zip(used, devices, strict=False):
        process.variables = {"CUDA_VISIBLE_DEVICES": device} if gpus else {}
    for process in processes[len(used) :]:
        process.kill()
    return used


@contextlib.contextmanager
def _launcher(
    spec: "ExperimentSpec",
    trial_specs: list["TrialSpec"],
    options: LaunchOptions,
    out: str,
    processes: list["TrialProcess"],
    plan: "PackPlan",
) -> Iterator[Callable[["SweepController", "Observer"], "LaunchResult"]]:
    """Start or join a Ray if the trials need one, and yield the function that trains them."""
    from rollcast.distributed.gpu_shares import Machines
    from rollcast.envs.simulators import pool
    from rollcast.experiment import callers_code
    from rollcast.sweep.launchers import base, in_turn

    def close_simulators() -> None:
        """Those that the checks and the plan have built."""
        if not (options.local or options.keeps_simulators):
            pool.close_idle()

    is_on_cluster = (options.address or options.on_callers_ray) and not options.local
    if spec.is_sweep and not is_on_cluster:
        machines = Machines.here(options.cpus)
        if options.local:
            machines = dataclasses.replace(machines, cores=1, gpus=min(machines.gpus, 1))
        plan.fit(machines)
        processes = processes and _for_packs(processes, plan, trial_specs, machines.gpus)
    close_simulators()
    if processes:
        base.check_fits_this_machine(trial_specs)
        yield functools.partial(in_turn.launch, processes=processes, code=callers_code.pack(spec))
        return
    if options.local and not in_turn.check(trial_specs):
        if options.address or options.cpus:
            option = "--address" if options.address else "--cpus"
            raise InputError(
                f"With --local this experiment uses no Ray, so {option} has no effect."
            )
        yield in_turn.launch
        return
    from rollcast.sweep.launchers import on_tune

    launch: Callable[[SweepController, Observer], LaunchResult] = in_turn.launch
    if not options.local:
        launch = functools.partial(on_tune.launch, code=callers_code.pack(spec))
    with on_tune.ray_for(trial_specs, options.address, options.cpus, out, options.on_callers_ray):
        if is_on_cluster:
            plan.fit(on_tune.machines())
            close_simulators()
        yield launch


def _display(
    controller: "SweepController", options: LaunchOptions
) -> contextlib.AbstractContextManager["Observer"]:
    from rollcast.api import progress

    if not options.progress:
        return contextlib.nullcontext(progress.Silent())
    return progress.start(controller, redraws=not options.local)  # a debugger needs the screen


def _loaded(
    experiment: str | dict[str, Any],
    overrides: "Overrides",
    out: str | None,
    is_here: bool = True,
    tune_objects: TuneObjects | None = None,
) -> tuple["ExperimentSpec", list["TrialSpec"], "RunFolder"]:
    """Load an experiment, and find a free folder for its run. `is_here` is false for a Ray job."""
    from rollcast.experiment import presets, repeat, resolve, users_code
    from rollcast.settings import yaml_io
    from rollcast.storage.formats import RUN, TRIAL
    from rollcast.storage.locations import Location, is_url
    from rollcast.storage.runs import RunFolder

    source: Location | dict[str, Any]
    if isinstance(experiment, dict):
        source, name = experiment, "experiment"
    elif TRIAL.is_in(experiment):
        source, name = repeat.experiment_of(experiment, overrides)
    else:
        source = presets.find_experiment(experiment)
        name = source.path.stem
    spec, trial_specs = resolve.load(source, overrides, objects=tune_objects)
    for cell, first in {each.cell: each for each in reversed(trial_specs)}.items():
        resolve.warn_of_replaced_choices(spec.cells.get(cell, spec), overrides, first)
    if not isinstance(source, dict) and RUN.is_in(source.parent):  # a run is being repeated
        users_code.tell_of_changes(
            RunFolder.at(source.parent), spec.values, since_first_launch=True
        )
    yaml_io.check_can_be_read(spec.as_yaml(), "The experiment")
    run = RunFolder.at(_unused_folder(name) if out is None else out)
    if is_here or is_url(run) or run.exists():  # a cluster's folder need not exist here
        run.check_free()
    return spec, trial_specs, run


def _check(spec: "ExperimentSpec", trial_specs: list["TrialSpec"], is_here: bool) -> "PackPlan":
    from rollcast.experiment import preflight
    from rollcast.sweep.packs.plan import PackPlan

    preflight.check_all(trial_specs, is_here)
    if spec.logs_videos:
        preflight.check_videos(trial_specs)
    (plan := PackPlan(spec)).check()
    return plan


def _this_launch(run: "RunFolder", options: LaunchOptions) -> dict[str, object]:
    from rollcast.storage.provenance import describe_launch

    return describe_launch(options.command, Path.cwd(), run)


def _unused_folder(name: str) -> Path:
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(Path("runs", each) for each in names if not Path("runs", each).exists())
