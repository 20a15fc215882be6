"""Submit, follow and manage Rollcast's jobs."""

import contextlib
import datetime
import itertools
import json
import logging
import os
import secrets
import shlex
import shutil
import tempfile
import time
import urllib.parse
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import requests
from ray.job_submission import JobDetails, JobStatus, JobSubmissionClient

from rollcast import registry
from rollcast.errors import InputError, notices
from rollcast.experiment.given_names import own_keys
from rollcast.experiment.spec import ExperimentSpec
from rollcast.jobs.bundle import JobBundle
from rollcast.jobs.overrides import check_config
from rollcast.settings import redaction
from rollcast.settings.overrides import parse
from rollcast.sweep.launchers.interruption import SIGTERM_GRACE_S

_EXPERIMENT = "experiment.yaml"
_POLL_S = 0.5
_REQUEST_TIMEOUT_S = 30.0
_PATIENCE_S = 120.0  # how long the dashboard may be away while a command waits for a job
_STOPPED = 130
# Ray would kill a stopped job after 3 s, before it has saved.
_VARIABLES = {"RAY_JOB_STOP_WAIT_TIME_S": f"{SIGTERM_GRACE_S + 15:.0f}", "PYTHONUNBUFFERED": "1"}


class JobClient:
    def __init__(self, address: str | None) -> None:
        self.url = url = _url_of(address or os.environ.get("RAY_API_SERVER_ADDRESS"))
        token = _token()
        self._headers = headers = {"Authorization": f"Bearer {token}"} if token else {}
        with self._as_input_errors():  # Ray's client would wait without a limit
            answer = requests.get(f"{url}/api/version", headers=headers, timeout=5)
        if answer.status_code in (401, 403):
            raise InputError(
                f"The cluster at {url} {'refuses this' if token else 'needs a'} token. Put its own "
                "in RAY_AUTH_TOKEN, or in the file that RAY_AUTH_TOKEN_PATH names."
            )
        if not answer.ok or "ray_version" not in answer.text:
            raise InputError(f"{url} is not a Ray dashboard: it answers {answer.status_code}.")
        logging.getLogger("ray.dashboard").setLevel(logging.ERROR)
        with self._as_input_errors(), contextlib.ExitStack() as stack:
            for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):  # these would override `url`
                if name in os.environ:
                    stack.callback(os.environ.__setitem__, name, os.environ.pop(name))
            self._client = JobSubmissionClient(url, headers=headers)

    def train(self, spec: ExperimentSpec, out: str, bundle: JobBundle) -> str:
        run = "" if spec.is_study else spec.experiment.run  # whose keys a resume's are checked with
        metadata = {"out": out, "run": run, "shipped": json.dumps(vars(bundle))}
        return self._submit(["train", _EXPERIMENT, "--out", out], metadata, spec.as_yaml())

    def resume(self, job_id: str, overrides: Sequence[str]) -> str:
        """Submit a job that resumes this one's run, with the same folders uploaded afresh."""
        job = self._details(job_id)
        if not job.status.is_terminal():
            raise InputError(f"The job {job_id} is still {job.status.value.lower()}.")
        own = job.metadata or {}
        changes = {keys: value for keys, value in parse(overrides).items() if keys[0] == "config"}
        if changes and (run := own.get("run")):  # the first release's jobs do not name it
            if run in registry.BUILT_IN:  # this spares the import of RLlib
                description = registry.describe(run)
            else:
                from rollcast.rllib.finding import algorithm_class

                description = algorithm_class(run, _bundle_of(own).paths).description
            schema = description.settings_class
            named = {
                keys if keys[1:] and schema.accepts(keys[1]) else own_keys(keys, description): value
                for keys, value in changes.items()
            }
            check_config(named, schema)
        return self._submit(["resume", own["out"], *overrides], own)

    def _submit(self, command: list[str], metadata: dict[str, str], yaml: str = "") -> str:
        with tempfile.TemporaryDirectory() as scratch:
            _bundle_of(metadata).pack(folder := Path(scratch, "job"))
            (folder / _EXPERIMENT).write_text(yaml, encoding="utf-8")
            words = ["exec", "python", "-m", "rollcast", *command, "--address", "auto"]
            entrypoint = " ".join(_for_shell(word, folder) for word in words)
            # From a folder, Ray would drop every path with a part such as `venv` or `.venv`.
            archive = shutil.make_archive(str(folder), "zip", folder)
            with self._as_input_errors():
                return self._client.submit_job(
                    entrypoint=entrypoint,
                    submission_id=f"rollcast-{secrets.token_hex(4)}",
                    runtime_env={"working_dir": archive, "env_vars": _VARIABLES},
                    metadata=metadata,
                )

    def all(self) -> list[dict[str, Any]]:
        with self._as_input_errors():
            jobs = [job for job in self._client.list_jobs() if "shipped" in (job.metadata or {})]
        return [_describe(job) for job in sorted(jobs, key=lambda job: job.start_time or 0)]

    def status(self, job_id: str) -> dict[str, Any]:
        return _describe(self._details(job_id))

    def logs(self, job_id: str, follow: bool) -> Iterator[str]:
        """Yield the job's output so far, and with `follow` the rest until it ends."""
        shown = 0
        while True:
            is_over = self._details(job_id).status.is_terminal()
            text = self._get(job_id, "/logs", _PATIENCE_S if follow else 0)["logs"]
            yield text[shown:]
            shown = len(text)
            if is_over or not follow:
                return
            time.sleep(_POLL_S + shown / 1e6)  # each call brings the whole log

    def stop(self, job_id: str) -> None:
        """Stop a job, and wait until it has saved and ended."""
        self._details(job_id)
        with self._as_input_errors():
            self._client.stop_job(job_id)
        while not self._details(job_id).status.is_terminal():
            time.sleep(_POLL_S)

    def _details(self, job_id: str) -> JobDetails:
        job = JobDetails(**self._get(job_id, "", _PATIENCE_S))
        if "shipped" not in (job.metadata or {}):
            raise _no_such_job(job_id)
        return job

    def _get(self, job_id: str, route: str, patience_s: float) -> Any:
        """Ask the REST API about a job. Ray's client has no timeout, and never asks again."""
        url = f"{self.url}/api/jobs/{urllib.parse.quote(job_id, safe='')}{route}"
        deadline = time.monotonic() + patience_s
        with self._as_input_errors():
            for failures in itertools.count():
                try:
                    answer = requests.get(url, headers=self._headers, timeout=_REQUEST_TIMEOUT_S)
                    if answer.status_code < 500 or time.monotonic() >= deadline:
                        break
                except requests.RequestException:
                    if time.monotonic() >= deadline:
                        raise
                if failures == 3:
                    notices.warning("%s does not answer. Trying again.", self.url)
                time.sleep(min(_POLL_S * (failures + 1), 5))
            if answer.status_code == 404:
                raise _no_such_job(job_id)
            if not answer.ok:
                raise RuntimeError(answer.text.strip() or answer.status_code)
            return answer.json()

    @contextlib.contextmanager
    def _as_input_errors(self) -> Iterator[None]:
        try:
            yield
        except (requests.RequestException, ConnectionError):
            raise InputError(f"No Ray dashboard answers at {self.url}.") from None
        except RuntimeError as error:
            cause = str(error).strip().splitlines()[-1]
            raise InputError(f"The cluster at {self.url} refused the request: {cause}") from None


def _for_shell(word: str, folder: Path) -> str:
    """Every user of a cluster can list a job's command, so a secret goes in the job's `folder`."""
    if not redaction.sets_a_secret(word):
        return shlex.quote(word)
    file = folder / f"override-{secrets.token_hex(4)}"
    file.write_bytes(os.fsencode(word))
    return f'"$(cat {file.name})"'


def _bundle_of(metadata: dict[str, str]) -> JobBundle:
    return JobBundle(**json.loads(metadata["shipped"]))


def _no_such_job(job_id: str) -> InputError:
    return InputError(f"There is no job `{job_id}`. `rollcast jobs list` shows them.")


def _describe(job: JobDetails) -> dict[str, Any]:
    ends = {JobStatus.SUCCEEDED: 0, JobStatus.STOPPED: _STOPPED, JobStatus.FAILED: 1}
    own_code = job.status == JobStatus.FAILED and job.driver_exit_code in (2, _STOPPED)
    started = datetime.datetime.fromtimestamp((job.start_time or 0) / 1000).astimezone()
    return {
        "id": job.submission_id,
        "status": job.status.value,
        "started": started.isoformat(timespec="seconds"),
        "out": (job.metadata or {})["out"],
        "exit_status": job.driver_exit_code if own_code else ends.get(job.status),
        "message": (job.message or "").partition(", last available logs")[0].partition("\n")[0],
    }


def _url_of(address: str | None) -> str:
    with contextlib.suppress(ValueError):
        parts = urllib.parse.urlsplit(address or "")
        is_http = parts.scheme in ("http", "https")
        if is_http and parts.hostname and parts.port != 0 and not parts.username:
            return parts.geturl().rstrip("/")
    raise InputError(
        "Give the URL of the cluster's dashboard, like http://127.0.0.1:8265, with no password in "
        "it, as --address or RAY_API_SERVER_ADDRESS."
    )


def _token() -> str | None:
    """Read the auth token from the places where Ray looks for it."""
    if os.environ.get("RAY_AUTH_MODE", "").lower() == "disabled":
        return None  # such a cluster refuses a request that has one
    token, named = os.environ.get("RAY_AUTH_TOKEN", ""), os.environ.get("RAY_AUTH_TOKEN_PATH")
    file = Path(named or "~/.ray/auth_token").expanduser()
    try:
        if not token and (named or file.exists()):
            token = file.read_text(encoding="utf-8-sig")
    except (OSError, ValueError):
        raise InputError(f"Cannot read Ray's token from {file}.") from None
    if not (token.strip().isascii() and token.strip().isprintable()):
        raise InputError("Ray's token should be one line of ASCII.")
    return token.strip() or None
