"""S3, with AWS's usual credentials, and giving up on an unreachable one within seconds."""

import functools
import os
from typing import Any


def filesystem(bucket: str) -> Any:
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    return _filesystem(bucket, endpoint)


@functools.cache
def _filesystem(bucket: str, endpoint: str | None) -> Any:
    from pyarrow import fs

    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    region = region or (None if endpoint else fs.resolve_s3_region(bucket))

    def connect(timeout_s: float, attempts: int) -> Any:
        return fs.S3FileSystem(
            endpoint_override=endpoint,
            region=region,
            connect_timeout=3,
            request_timeout=timeout_s,
            retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=attempts),
        )

    try:
        connect(timeout_s=4, attempts=2).get_file_info(bucket)
    except OSError as error:
        if "NETWORK_CONNECTION" in str(error):  # any answer will do, since rights may be narrow
            raise
    return connect(timeout_s=30, attempts=3)
