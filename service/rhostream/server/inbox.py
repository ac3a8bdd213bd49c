"""The bounded queue between an agent's socket and its commit pipeline."""

import asyncio
from collections import deque

from rhostream.protocol.payloads import Message

MESSAGE_OVERHEAD_BYTES = 300  # the memory of a `Message` beyond its topic and payload
MAX_BATCH_MESSAGES = 400


class Inbox:
    def __init__(self, capacity_bytes: int) -> None:
        self._capacity_bytes = capacity_bytes
        self._messages: deque[Message] = deque()
        self._size_bytes = 0
        self.ready = asyncio.Event()  # set while the consumer has a batch to process
        self.drained = asyncio.Event()  # set by the consumer, once it has processed every message
        self.drained.set()

    def __len__(self) -> int:
        return len(self._messages)

    @property
    def is_full(self) -> bool:
        return self._size_bytes >= self._capacity_bytes

    def push_messages(self, messages: list[Message]) -> None:
        self._messages.extend(messages)
        self._size_bytes += sum(
            [len(message.payload) + len(message.topic) for message in messages],
            MESSAGE_OVERHEAD_BYTES * len(messages),
        )
        self.ready.set()
        self.drained.clear()

    def wake_consumer(self) -> None:
        """Make the consumer process a batch, even an empty one, to run whatever is due."""
        self.ready.set()

    def pop_messages(self, max_bytes: int) -> list[Message]:
        """Remove and return the oldest messages, up to the one that reaches `max_bytes`."""
        batch: list[Message] = []
        batch_bytes = 0
        while self._messages and batch_bytes < max_bytes and len(batch) < MAX_BATCH_MESSAGES:
            batch.append(message := self._messages.popleft())
            batch_bytes += len(message.payload) + len(message.topic) + MESSAGE_OVERHEAD_BYTES
        self._size_bytes -= batch_bytes
        if not self._messages:
            self.ready.clear()
        return batch
