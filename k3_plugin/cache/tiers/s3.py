"""Stores records in S3. The keys, region and endpoint are those that AWS's own tools would use."""

import asyncio
import re
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from itertools import groupby
from typing import Any
from urllib.parse import urlsplit

from botocore.session import Session
from obstore.store import S3Store

from k3_plugin.errors import K3Error

_CALLS_AT_ONCE = 64
# S3 answers 503 while it scales up, and asks for retries after growing, random pauses.
_RETRIES = 10
_BACKOFF: Any = {
    "init_backoff": timedelta(seconds=0.05),
    "max_backoff": timedelta(seconds=1),
    "base": 2,
}
# obstore asks again five minutes before this, and botocore renews keys ten before they expire.
_KEYS_LAST = timedelta(minutes=6)


class S3Client:
    def __init__(self, url: str, timeout: float, endpoints: Sequence[str]) -> None:
        parts, limit = urlsplit(url), timedelta(seconds=timeout)
        self._aws, self._asking_for_keys = Session(), threading.Lock()
        try:
            # obstore reads the variables itself, but not the profile.
            region = self._aws.get_config_variable("region")
            config: Any = {"default_region": region} if region else {}
            if not endpoints and (endpoint := self._profile_endpoint()):
                config["endpoint"], endpoints = endpoint, [endpoint]
            if not all(re.fullmatch(r"https?://[!-~]+", endpoint) for endpoint in endpoints):
                raise K3Error(
                    "AWS_ENDPOINT_URL must be a URL that starts with https:// or http://."
                )
            self._bucket = S3Store(
                parts.netloc,
                prefix=f"{parts.path.strip('/')}/v1".lstrip("/"),
                config=config,
                credential_provider=self._keys,
                client_options={
                    "timeout": limit,
                    "connect_timeout": limit,
                    "allow_http": any(endpoint.startswith("http:") for endpoint in endpoints),
                },
                retry_config={"max_retries": _RETRIES, "retry_timeout": limit, "backoff": _BACKOFF},
            )
        except K3Error:
            raise
        except Exception as error:
            raise K3Error(f"K3_CACHE_REMOTE or an AWS setting is not usable: {error}") from None

    def names(self, groups: Sequence[str]) -> Sequence[Sequence[str]]:
        async def names(group: str) -> list[str]:
            entries = await self._bucket.list(group).collect_async()
            return [entry["path"].rpartition("/")[2] for entry in entries]

        return _together(names, list(zip(groups)))

    def get(self, wanted: Sequence[tuple[str, str, int]]) -> Sequence[Any]:
        async def get(group: str, name: str, limit: int) -> Any:
            try:
                result = await self._bucket.get_async(f"{group}/{name}")
            except FileNotFoundError:
                return None
            return await result.bytes_async() if result.meta["size"] <= limit else b""

        return _together(get, wanted)

    def put(self, values: Sequence[tuple[str, str, memoryview]]) -> None:
        async def put(group: str, name: str, value: memoryview) -> None:
            # One PUT, so that a crash leaves no unfinished multipart upload to be paid for.
            await self._bucket.put_async(f"{group}/{name}", bytes(value), use_multipart=False)

        _together(put, values)

    def delete(self, values: Sequence[tuple[str, str]]) -> None:
        _together(lambda group, name: self._bucket.delete_async(f"{group}/{name}"), values)

    def scan(self) -> Iterator[tuple[str, Sequence[str]]]:
        paths = (entry["path"].rpartition("/") for chunk in self._bucket.list() for entry in chunk)
        for group, its_paths in groupby(paths, lambda path: path[0]):
            yield group, [name for _, _, name in its_paths]

    def _profile_endpoint(self) -> str | None:
        profile = self._aws.get_scoped_config()
        services = self._aws.full_config.get("services", {}).get(profile.get("services"), {})
        return services.get("s3", {}).get("endpoint_url") or profile.get("endpoint_url")

    def _keys(self) -> Any:
        """Ask AWS's credential chain. This waits for the first call, as it may use the network."""
        with self._asking_for_keys:
            if (credentials := self._aws.get_credentials()) is None:
                raise PermissionError("no AWS credentials were found")
            keys = credentials.get_frozen_credentials()
        return {
            "access_key_id": keys.access_key,
            "secret_access_key": keys.secret_key,
            "token": keys.token,
            "expires_at": datetime.now(UTC) + _KEYS_LAST,
        }


def _together(call: Callable[..., Awaitable[Any]], arguments: Sequence[Any]) -> list[Any]:
    """Make many calls at once, and return their results in order."""

    async def gather() -> list[Any]:
        turns = asyncio.Semaphore(_CALLS_AT_ONCE)

        async def in_turn(its_arguments: Any) -> Any:
            async with turns:
                return await call(*its_arguments)

        return await asyncio.gather(*map(in_turn, arguments))

    return asyncio.run(gather())
