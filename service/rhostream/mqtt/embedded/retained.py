"""The retained messages, within a limit on their total size."""

import time

from paho.mqtt.client import topic_matches_sub

from rhostream.mqtt.embedded.packets import ApplicationMessage
from rhostream.mqtt.embedded.topics import has_wildcard

MAX_RETAINED_BYTES = 64 * 2**20  # only agents may exceed this limit


class RetainedMessages:
    def __init__(self) -> None:
        self._messages: dict[str, ApplicationMessage] = {}  # by topic
        self._total_bytes = 0

    def store_message(self, message: ApplicationMessage, is_from_agent: bool) -> bool:
        """Store `message`, or return False if it does not fit.

        An empty payload deletes the topic's retained message.
        """
        if not (is_from_agent or self._has_capacity(message)):
            self._delete_expired_messages()
            if not self._has_capacity(message):
                return False
        self._total_bytes += self._compute_size_change(message)
        self._messages[message.topic] = message
        if not message.payload:
            del self._messages[message.topic]
        return True

    def find_messages(self, topic_filter: str) -> list[ApplicationMessage]:
        """Return the matching messages, even if expired: each transmission checks the expiry."""
        topics = (
            self._messages if has_wildcard(topic_filter) else self._messages.keys() & {topic_filter}
        )
        return [self._messages[topic] for topic in topics if topic_matches_sub(topic_filter, topic)]

    def _compute_size_change(self, message: ApplicationMessage) -> int:
        return _get_retained_size(message) - _get_retained_size(self._messages.get(message.topic))

    def _has_capacity(self, message: ApplicationMessage) -> bool:
        size_change = self._compute_size_change(message)
        return size_change <= 0 or self._total_bytes + size_change <= MAX_RETAINED_BYTES

    def _delete_expired_messages(self) -> None:
        now = time.monotonic()
        for message in list(self._messages.values()):
            if message.expiry and message.expiry.has_expired(now):
                self._total_bytes -= self._messages.pop(message.topic).memory_bytes


def _get_retained_size(message: ApplicationMessage | None) -> int:
    return message.memory_bytes if message and message.payload else 0
