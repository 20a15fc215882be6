"""Connect to S3 and Google Cloud Storage, and give up on an unreachable one within seconds."""

import contextlib
import datetime
import functools
import os
from multiprocessing.pool import ThreadPool
from pathlib import PurePosixPath

from pyarrow import fs

_GCS_PROBE_TIMEOUT_S = 8.0


def connect(scheme: str, bucket: str) -> fs.FileSystem:
    if scheme == "gs":
        return _gcs(bucket, os.environ.get("STORAGE_EMULATOR_HOST"))
    return _s3(bucket, os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL"))


@functools.cache
def _s3(bucket: str, endpoint: str | None) -> fs.FileSystem:
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    region = region or (None if endpoint else fs.resolve_s3_region(bucket))

    def client(timeout_s: float, attempts: int) -> fs.FileSystem:
        return fs.S3FileSystem(
            endpoint_override=endpoint,
            region=region,
            connect_timeout=3,
            request_timeout=timeout_s,
            retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=attempts),
        )

    _check_answers(client(timeout_s=4, attempts=2), bucket, no_answer="NETWORK_CONNECTION")
    return client(timeout_s=30, attempts=3)


@functools.cache
def _gcs(bucket: str, emulator: str | None) -> fs.FileSystem:
    options = {}
    if emulator:
        scheme, _, address = emulator.rstrip("/").rpartition("://")
        options = {"anonymous": True, "scheme": scheme or "http", "endpoint_override": address}

    def client(retry_s: int) -> fs.FileSystem:
        return fs.GcsFileSystem(retry_time_limit=datetime.timedelta(seconds=retry_s), **options)

    # This client takes no timeout, so the first request runs in a thread that can be abandoned.
    with contextlib.closing(ThreadPool(1)) as pool:
        probe = pool.apply_async(_check_answers, (client(retry_s=1), bucket, "UNAVAILABLE"))
    probe.wait(_GCS_PROBE_TIMEOUT_S)
    if not probe.ready():
        raise OSError(f"Timeout: no answer in {_GCS_PROBE_TIMEOUT_S:g} s.")
    probe.get()
    return client(retry_s=30)


def _check_answers(filesystem: fs.FileSystem, bucket: str, no_answer: str) -> None:
    try:
        filesystem.get_file_info(bucket)
    except OSError as error:
        if no_answer in str(error):  # a refusal will do, since rights may cover only one folder
            raise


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
