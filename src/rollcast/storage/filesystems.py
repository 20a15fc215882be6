"""Connect to S3 and Google Cloud Storage, and give up on an unreachable one within seconds."""

import contextlib
import datetime
import functools
import os
import re
from multiprocessing.pool import ThreadPool
from pathlib import PurePosixPath

from pyarrow import fs

_GCS_PROBE_TIMEOUT_S = 8.0
# pyarrow raises a plain OSError for all of these, so only the text tells them from a refusal.
_OUTAGE = re.compile(
    r"AWS Error (NETWORK_CONNECTION|REQUEST_TIMEOUT|INTERNAL_FAILURE|SERVICE_UNAVAILABLE|SLOW_DOWN"
    r"|THROTTLING|UNKNOWN \(HTTP status (408|429|5\d\d)\))"
    r"|google::cloud::Status\((UNAVAILABLE|DEADLINE_EXCEEDED|INTERNAL|RESOURCE_EXHAUSTED)"
)
_OTHER_REGION = re.compile(r"the bucket is located in '([\w-]+)'")


def connect(scheme: str, bucket: str, retries: bool = True) -> fs.FileSystem:
    """Without `retries`, a request fails soon, for a caller that repeats it by itself."""
    if scheme == "gs":
        return _gcs(bucket, os.environ.get("STORAGE_EMULATOR_HOST"), retries)
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    return _s3(bucket, endpoint, retries)


@functools.cache
def _s3(bucket: str, endpoint: str | None, retries: bool) -> fs.FileSystem:
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    region = region or (None if endpoint else fs.resolve_s3_region(bucket))

    def client(timeout_s: float, attempts: int) -> fs.FileSystem:
        return fs.S3FileSystem(
            endpoint_override=endpoint,
            region=region,
            connect_timeout=3,
            request_timeout=timeout_s,
            retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=attempts),
            allow_delayed_open=True,  # a small file then takes one request, and not three
        )

    # The variables only say where to ask first. S3's answer names the bucket's own region.
    if other := _OTHER_REGION.search(_probe(client(timeout_s=4, attempts=2), bucket)):
        region = other[1]
    return client(timeout_s=30, attempts=3) if retries else client(timeout_s=10, attempts=1)


@functools.cache
def _gcs(bucket: str, emulator: str | None, retries: bool) -> fs.FileSystem:
    options = {}
    if emulator:
        scheme, _, address = emulator.rstrip("/").rpartition("://")
        options = {"anonymous": True, "scheme": scheme or "http", "endpoint_override": address}

    def client(retry_s: int) -> fs.FileSystem:
        return fs.GcsFileSystem(retry_time_limit=datetime.timedelta(seconds=retry_s), **options)

    # This client takes no timeout, so the first request runs in a thread that can be abandoned.
    with contextlib.closing(ThreadPool(1)) as pool:
        probe = pool.apply_async(_probe, (client(retry_s=1), bucket))
    probe.wait(_GCS_PROBE_TIMEOUT_S)
    if not probe.ready():
        raise TimeoutError(f"Timeout: no answer in {_GCS_PROBE_TIMEOUT_S:g} s.")
    probe.get()
    return client(retry_s=30 if retries else 1)


def _probe(filesystem: fs.FileSystem, bucket: str) -> str:
    """Raise in an outage. A refusal is only returned, since rights may cover just one folder."""
    try:
        filesystem.get_file_info(bucket)
    except OSError as error:
        if is_outage(error):
            raise
        return str(error)
    return ""


def is_outage(error: OSError) -> bool:
    """Whether the same request may work later, unlike one that the service has refused."""
    return isinstance(error, TimeoutError) or bool(_OUTAGE.search(str(error)))


def list_folder(filesystem: fs.FileSystem, folder: str, recursive: bool) -> list[fs.FileInfo]:
    if filesystem.type_name != "gcs":
        return list(filesystem.get_file_info(fs.FileSelector(folder, recursive=recursive)))
    # On GCS, pyarrow lists no folder that exists only as a part of its files' names.
    found = {i.path: i for i in filesystem.get_file_info(fs.FileSelector(folder, recursive=True))}
    for parent in {str(parent) for path in found for parent in PurePosixPath(path).parents}:
        if parent.startswith(f"{folder}/"):
            found[parent] = fs.FileInfo(parent, fs.FileType.Directory)
    return [info for path, info in found.items() if recursive or path.rpartition("/")[0] == folder]


def cause_of(error: Exception) -> str:
    """The service's own message, without the details that its client adds."""
    message = str(error).rpartition("AWS Error ")[2].rpartition("google::cloud::Status(")[2]
    return " ".join(message.partition(" error_info=")[0].split())
