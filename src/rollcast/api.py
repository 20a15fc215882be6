"""What each `rollcast` command does. The command line only parses arguments and prints results.

Each function imports what it needs when it runs, so that `--help` waits for neither torch nor Ray.
"""

import contextlib
import dataclasses
import itertools
import secrets
import sys
import time
from collections.abc import Callable, Sequence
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
    from rollcast.sweep.launcher import LaunchResult
    from rollcast.sweep.tune_adapters import Observer

# Makes the progress display, which is told of each result while the trials train.
Display = Callable[["SweepController"], contextlib.AbstractContextManager["Observer"]]


@dataclasses.dataclass(frozen=True)
class TrainResult:
    location: str
    """The run's path or URL, as the caller gave it."""
    controller: "SweepController"
    """The controller has the experiment, the trials' records and their ranking."""
    launch: "LaunchResult"


@dataclasses.dataclass(frozen=True)
class PolicyChoice:
    """Which saved policy to play, and what to change about how it was evaluated in training."""

    path: str
    policy_id: str | None = None
    target_return: float | None = None
    env_override: str | None = None
    allow_code: bool = False


def train(
    experiment: str,
    overrides: "Overrides",
    out: str | None,
    address: str | None,
    cpus: int | None,
    display: Display,
) -> TrainResult:
    """Train a preset or a file. Nothing is written until the checks pass and Ray has started."""
    spec, trial_specs, place = _checked(experiment, overrides, out)
    place.check_writable()

    from rollcast.storage.runs import RunFolder
    from rollcast.sweep import launcher
    from rollcast.sweep.controller import SweepController
    from rollcast.tracking.client import WandbLogger

    with (
        WandbLogger(spec.wandb) as logger,
        launcher.ray_for(trial_specs, address, cpus, str(place)),
    ):
        run = RunFolder.create(place, spec.as_yaml(), _this_launch(place))
        with run.lock():
            logger.follow(run)
            controller = SweepController(spec, run)
            with display(controller) as observer:
                return TrainResult(str(place), controller, launcher.launch(controller, observer))


def dry_run(experiment: str, overrides: "Overrides", out: str | None) -> str:
    """Check an experiment as `train` does, and return it as YAML with every default filled in."""
    from rollcast.tracking.client import uploader_environment

    spec, _, _ = _checked(experiment, overrides, out)
    if spec.wandb:
        uploader_environment(spec.wandb)  # refuses a bad key file
    return spec.as_yaml()


def resume(
    path: str, overrides: "Overrides", address: str | None, cpus: int | None, display: Display
) -> TrainResult:
    """Continue a stopped run, or extend a finished one."""
    from rollcast.storage.runs import RunFolder

    with RunFolder.taken_over(path) as run, contextlib.ExitStack() as opened:
        from rollcast.experiment.resume import resumed_spec
        from rollcast.sweep import launcher
        from rollcast.sweep.controller import SweepController
        from rollcast.tracking.client import WandbLogger

        spec, trial_specs = resumed_spec(run, overrides)
        controller = SweepController(spec, run)
        has_work = controller.would_train()
        if not has_work and any(keys[0] != "wandb" for keys in overrides):
            raise InputError(
                "The sweep has finished, and these overrides give it nothing to train. Raise "
                "`sweep.num_samples`, `sweep.time_budget_s` or a limit in `stop`."
            )
        logger = opened.enter_context(WandbLogger(spec.wandb))
        if has_work:
            opened.enter_context(launcher.ray_for(trial_specs, address, cpus, path))
        if has_work or overrides:
            run.relaunch(spec.as_yaml(), _this_launch(run))
        logger.follow(run)
        if has_work:
            launch = launcher.launch(controller, opened.enter_context(display(controller)))
        else:
            launch = launcher.LaunchResult()
            controller.finish()  # the last launch may have been killed before it did this
            notices.warning("The run has finished. To extend it, raise a limit in `stop`.")
        return TrainResult(str(RunFolder.at(path)), controller, launch)


def submit(client: "JobClient", experiment: str, overrides: "Overrides", out: str | None) -> str:
    """Check an experiment here, send it to a cluster as a Ray job, and return the job's id."""
    from rollcast.experiment.spec import ExperimentSpec
    from rollcast.jobs.bundle import JobBundle

    spec, trial_specs, run = _checked(experiment, overrides, out, is_here=False)
    run.check_writable()
    key_file = spec.wandb.api_key_file if spec.wandb else None
    if key_file:
        notices.warning("`wandb.api_key_file` stays here. The job uses the head node's key.")
        wandb = spec.values["wandb"] | {"api_key_file": None}
        spec = ExperimentSpec(spec.values | {"wandb": wandb})
    location = run.store.name_of(run.path.absolute())
    return client.train(spec, location, JobBundle.of(trial_specs, key_file))


def resume_job(
    address: str | None, job_id: str, overrides: Sequence[str]
) -> tuple["JobClient", str]:
    """Continue a job's run as a new job. Returns the client and the new job's id."""
    from rollcast.jobs.client import JobClient
    from rollcast.settings.experiment import Experiment
    from rollcast.settings.overrides import parse

    for keys in parse(overrides):
        Experiment.check_has(keys)  # here, as a mistyped secret would show in the job's command
    client = JobClient(address)
    return client, client.resume(job_id, overrides)


def _checked(
    experiment: str, overrides: "Overrides", out: str | None, is_here: bool = True
) -> tuple["ExperimentSpec", list["TrialSpec"], "RunFolder"]:
    """Load an experiment and check it before training. `is_here` is false for a Ray job."""
    from rollcast.experiment import presets, resolve
    from rollcast.storage.locations import is_url
    from rollcast.storage.runs import RunFolder

    file = presets.find_experiment(experiment)
    spec, trial_specs = resolve.load(file, overrides, is_here)
    resolve.warn_of_replaced_choices(spec, overrides, trial_specs[0])
    run = RunFolder.at(_unused_folder(file.path.stem) if out is None else out)
    if is_here or is_url(run) or run.exists():  # a cluster's folder need not exist here
        run.check_free()

    from rollcast.experiment import preflight

    preflight.check_all(trial_specs)
    if spec.logs_videos:
        preflight.check_videos(trial_specs[0].settings)
    return spec, trial_specs, run


def _this_launch(run: "RunFolder") -> dict[str, object]:
    from rollcast.storage.provenance import describe_launch

    return describe_launch(["rollcast", *sys.argv[1:]], Path.cwd(), run)


def _unused_folder(name: str) -> Path:
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(Path("runs", each) for each in names if not Path("runs", each).exists())


def evaluate(
    choice: PolicyChoice, episodes: int | None, seed: int, render: bool, video: Path | None
) -> dict[str, Any]:
    """Play greedy episodes with a saved policy."""
    from rollcast.evaluation.saved_policy import PolicyEvaluator

    return PolicyEvaluator.of(seed=seed, **vars(choice)).evaluate(episodes, render, video)


def evaluate_on_data(
    path: str, data: str, overrides: "Overrides", policy_id: str | None, allow_code: bool
) -> dict[str, Any]:
    """Measure the predictions of a saved model on a dataset."""
    from rollcast import registry
    from rollcast.nn.custom_encoder import with_code
    from rollcast.policy.policy import read_policy
    from rollcast.storage.runs import find_policy

    folder = find_policy(path)
    document = with_code(read_policy(folder), None, allow_code)
    description = registry.describe_policy(document["spec"]["kind"])
    errors = description.evaluate_on_data(document, data, overrides, policy_id)
    return {"model": str(folder), **errors}


def collect(
    choice: PolicyChoice,
    out: Path,
    episodes: int,
    seed: int | None,
    explore: bool,
    random_actions: float,
) -> dict[str, Any]:
    """Record a saved policy's episodes as a dataset, and summarise them as `evaluate` does."""
    from rollcast.evaluation.saved_policy import PolicyEvaluator

    seed = secrets.randbits(31) if seed is None else seed
    evaluator = PolicyEvaluator.of(seed=seed, **vars(choice))
    return evaluator.collect(out, episodes, explore, random_actions)


def inspect(path: str, overrides: "Overrides") -> dict[str, Any]:
    """Describe a run, a trial, a checkpoint, a policy or a dataset, as plain data."""
    from rollcast.report import summary

    return summary.inspect(path, overrides)


def report(runs: Sequence[str], out: Path | None) -> Path:
    """Write one HTML page about the runs, and return its path."""
    from rollcast.report import page

    return page.write(runs, out)


def export(path: str, out: Path, policy_id: str | None, allow_code: bool) -> dict[str, Any]:
    """Write a policy as an ONNX file, and return the graph's inputs and outputs."""
    from rollcast.policy.onnx.export import export
    from rollcast.policy.policy import Policy

    return export(Policy.load(path, allow_code=allow_code).only(policy_id), out)


def serve(
    path: str,
    host: str,
    port: int,
    address: str | None,
    replicas: int | None,
    token_file: Path | None,
    max_body_mb: float,
    allow_code: bool,
    announce: Callable[[str], None],
) -> None:
    """Serve a policy until Ctrl-C or SIGTERM. `announce` gets the URL once requests can be sent."""
    from rollcast.serving import in_process
    from rollcast.serving.app import RequestLimits
    from rollcast.serving.handlers import read_servable

    document = read_servable(path, allow_code)
    limits = RequestLimits.of(max_body_mb, in_process.read_token(token_file))
    if limits.token_sha256 is None and host not in ("127.0.0.1", "localhost", "::1"):
        notices.warning("Whoever can reach %s can use the policy. --token-file limits that.", host)
    if address or replicas:
        from rollcast.serving import on_ray
        from rollcast.serving.encoder_files import EncoderFiles

        encoder = EncoderFiles.of(document)
        if encoder and address:
            encoder = encoder.read(path, token_file)
        on_ray.serve(document, encoder, limits, (host, port), announce, address, replicas or 1)
    else:
        in_process.serve(document, limits, host, port, announce)
