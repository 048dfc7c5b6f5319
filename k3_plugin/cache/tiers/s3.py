"""Stores records in S3. Its client library finds the endpoint and keys in `AWS_*` variables."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from urllib.parse import urlsplit

from obstore.store import S3Store

from k3_plugin.errors import K3Error

_LISTERS = 16


class S3Client:
    def __init__(self, url: str, timeout: float, endpoints: Sequence[str]) -> None:
        parts, limit = urlsplit(url), timedelta(seconds=timeout)
        if not all(re.fullmatch(r"https?://[!-~]+", endpoint) for endpoint in endpoints):
            raise K3Error("AWS_ENDPOINT_URL must be a URL that starts with https:// or http://.")
        try:
            self._bucket = S3Store(
                parts.netloc,
                prefix=f"{parts.path.strip('/')}/v1".lstrip("/"),
                client_options={
                    "timeout": limit,
                    "connect_timeout": limit,
                    "allow_http": any(endpoint.startswith("http:") for endpoint in endpoints),
                },
                retry_config={"max_retries": 1, "retry_timeout": limit},
            )
        except Exception as error:
            raise K3Error(f"K3_CACHE_REMOTE or an AWS_* variable is not usable: {error}") from None

    def names(self, groups: Sequence[str]) -> Sequence[Sequence[str]]:
        if len(groups) == 1:
            return [self._list(groups[0])]
        with ThreadPoolExecutor(_LISTERS) as listers:
            return list(listers.map(self._list, groups))

    def get(self, group: str, name: str, limit: int) -> bytes | None:
        try:
            result = self._bucket.get(f"{group}/{name}")
        except FileNotFoundError:
            return None
        return bytes(result.bytes()) if result.meta["size"] <= limit else b""

    def put(self, group: str, name: str, value: memoryview) -> None:
        # One PUT, so that a crash leaves no unfinished multipart upload to be paid for.
        self._bucket.put(f"{group}/{name}", bytes(value), use_multipart=False)

    def delete(self, group: str, name: str) -> None:
        self._bucket.delete(f"{group}/{name}")

    def _list(self, group: str) -> list[str]:
        return [entry["path"].rpartition("/")[2] for entry in self._bucket.list(group).collect()]
