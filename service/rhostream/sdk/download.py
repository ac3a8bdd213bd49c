"""A source's replica of the policy, and its download, in parts if it is large. No I/O."""

from collections.abc import Callable
from typing import Any

import msgpack

from rhostream.protocol import policies
from rhostream.sdk.distribution_cache import DistributionCache
from rhostream.spaces.spaces import Spaces

POLL_DELAY_FACTOR = 10


class PolicyDownload:
    def __init__(self, replica: policies.PolicyReplica | None) -> None:
        self.replica = replica
        self.is_stale = True  # the service may have a newer version
        self.is_polling = False  # instead of subscribing to the policy topic
        self.may_have_changed = False  # the service has published its status since the last poll
        self.offset: int | None = None  # of the next part, during a multipart download
        self._poll_start_time: float | None = None
        self._next_poll_time = 0.0
        self._offered_version = 0  # the version that was too large for one message
        self._buffer_version = 0
        self._buffer = bytearray()

    @property
    def version(self) -> int:
        return self.replica.version if self.replica else 0

    def is_request_due(self, now: float) -> bool:
        """Return whether to request the policy. Call it only while no request is outstanding."""
        if self._poll_start_time is not None and not self.is_stale:
            download_seconds = now - self._poll_start_time
            self._next_poll_time = now + POLL_DELAY_FACTOR * download_seconds
            self._poll_start_time = None
        can_poll = self.is_polling and self.may_have_changed and now >= self._next_poll_time
        if can_poll and not self.is_stale:
            self.is_stale = True
            self.may_have_changed = False
            self._poll_start_time = now
        return self.is_stale

    def apply_broadcast(self, message: dict[str, Any]) -> None:
        if policies.is_notice(message):
            self.is_stale |= policies.is_newer(message["version"], self.replica)
        else:
            self.replica = policies.apply_message(self.replica, message)

    def apply_reply(self, message: dict[str, Any]) -> None:
        if not policies.is_notice(message):
            self.replica = policies.apply_message(self.replica, message)
            self.is_stale = self.offset is not None
        elif self.offset is None and policies.is_newer(message["version"], self.replica):
            self.is_stale = True
            self.offset = 0
            self._offered_version = message["version"]

    def apply_part(self, part: dict[str, Any]) -> None:
        if self.offset is None:
            return
        if part["offset"] == 0:
            self._buffer_version = part["version"]
            self._buffer = bytearray()
        elif (part["version"], part["offset"]) != (self._buffer_version, self.offset):
            self.offset = 0
            return
        self._buffer += part["data"]
        self.offset = len(self._buffer)
        is_newer = policies.is_newer(self._buffer_version, self.replica)
        if is_newer and self.offset < part["size"]:
            return
        payload, self._buffer = self._buffer, bytearray()
        self.offset = None
        if is_newer:
            self.replica = policies.apply_message(self.replica, msgpack.unpackb(payload))
        self.is_stale = policies.is_newer(self._offered_version, self.replica)


class PolicySubscription:
    """The replica that `act` reads without the lock, and the download that replaces it."""

    def __init__(
        self,
        topic: str,
        replica: policies.PolicyReplica | None,
        on_new_spaces: Callable[[Spaces], None],  # gets the previous spaces
    ) -> None:
        self.topic = topic
        self.replica = replica
        self.distributions = DistributionCache(replica)
        self.download = PolicyDownload(replica)
        self.needs_updates = False  # the source acts, so each batch requests the policy
        self.request_number: int | None = None  # of the outstanding request for the policy
        self._on_new_spaces = on_new_spaces

    def activate_download(self) -> None:
        previous = self.replica
        replica = self.download.replica
        if replica is previous:
            return
        self.replica, self.distributions = replica, DistributionCache(replica)
        if replica and previous and replica.spaces is not previous.spaces:
            self._on_new_spaces(previous.spaces)
