"""One client's network connection: batched writes, backpressure, the idle timeout and closing."""

import asyncio
import time

from rhostream.mqtt.embedded.packets import MAX_PACKET_ID, MQTT_3_1_1, UNLIMITED_PACKET_SIZE

# The timeout for a client's CONNECT, and for closing its socket after the broker's half-close.
HANDSHAKE_TIMEOUT_SECONDS = 10


class NetworkConnection:
    def __init__(self, transport: asyncio.Transport) -> None:
        # The next three attributes come from the client's CONNECT.
        self.version = MQTT_3_1_1
        self.receive_maximum = MAX_PACKET_ID
        self.maximum_packet_size = UNLIMITED_PACKET_SIZE
        self.is_open = True
        self.is_writable = True
        self.idle_timeout_seconds: float = HANDSHAKE_TIMEOUT_SECONDS  # 0 disables the timeout
        self._transport = transport
        self._last_activity_time = time.monotonic()
        self._write_buffer = bytearray()
        self._pause_owners: set[object] = set()

    @property
    def unsent_bytes(self) -> int:
        return len(self._write_buffer) + self._transport.get_write_buffer_size()

    def write_packet(self, packet: bytes) -> None:
        if self.is_open:
            if not self._write_buffer:
                asyncio.get_running_loop().call_soon(self._flush_buffer)
            self._write_buffer += packet

    def _flush_buffer(self) -> None:
        data = self._write_buffer.take_bytes()
        if data and not self._transport.is_closing():
            self._transport.write(data)

    def pause_reading(self, owner: object) -> None:
        """Stop reading until every `owner` that paused has called `resume_reading`."""
        self._pause_owners.add(owner)
        self._transport.pause_reading()

    def resume_reading(self, owner: object) -> None:
        if owner in self._pause_owners:
            self._pause_owners.remove(owner)
            if not self._pause_owners:
                self.record_activity()
                self._transport.resume_reading()

    def record_activity(self) -> None:
        self._last_activity_time = time.monotonic()

    def has_timed_out(self, now: float) -> bool:
        return (
            not self._pause_owners
            and 0 < self.idle_timeout_seconds < now - self._last_activity_time
        )

    def abort_socket(self) -> None:
        self.is_open = False
        self._transport.abort()

    def close(self) -> None:
        """Half-close the socket. A full close could reset it before the client has read."""
        self._flush_buffer()
        self.is_open = False
        self.idle_timeout_seconds = HANDSHAKE_TIMEOUT_SECONDS
        self.record_activity()
        self._pause_owners.clear()
        self._transport.resume_reading()
        try:
            self._transport.write_eof()
        except OSError:
            self.abort_socket()
