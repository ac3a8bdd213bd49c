"""Download, in parts, of a policy that is too large for one message."""

from collections.abc import Callable
from typing import Any, NamedTuple

from rhostream import limits

PART_BYTES = limits.MAX_PORTABLE_PACKET_BYTES - 2 * limits.PACKET_OVERHEAD_BYTES
MAX_CACHED_VERSIONS = 3
IDLE_TIMEOUT_SECONDS = 30


class _PolicyVersion(NamedTuple):
    version: int
    content: bytes


class _Download(NamedTuple):
    policy: _PolicyVersion
    last_request_time: float


class PolicyParts:
    """Serves each reader one version to its end, even if the policy changes meanwhile."""

    def __init__(self) -> None:
        self._downloads: dict[str, _Download] = {}  # by reader

    def get_part(
        self, reader: str, offset: int, version: int, encode_policy: Callable[[], bytes], now: float
    ) -> dict[str, Any]:
        """Return the part at `offset`. `encode_policy` returns the current policy, of `version`."""
        download = self._downloads.pop(reader, None)
        if download is None or offset == 0:
            policy = self._select_version(version, encode_policy)
            offset = 0
        else:
            policy = download.policy
        data = policy.content[offset : offset + PART_BYTES]
        size = len(policy.content)
        if offset + len(data) < size:
            self._downloads[reader] = _Download(policy, now)
        return {"version": policy.version, "size": size, "offset": offset, "data": data}

    def _select_version(self, version: int, encode_policy: Callable[[], bytes]) -> _PolicyVersion:
        cache = {download.policy.version: download.policy for download in self._downloads.values()}
        if version in cache or len(cache) >= MAX_CACHED_VERSIONS:
            return cache[max(cache)]
        return _PolicyVersion(version, encode_policy())

    def expire_idle_downloads(self, now: float) -> None:
        self._downloads = {
            reader: download
            for reader, download in self._downloads.items()
            if now - download.last_request_time < IDLE_TIMEOUT_SECONDS
        }
