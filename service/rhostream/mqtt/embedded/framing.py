"""The broker's parser, which splits a client's byte stream into packets.

The client's `Framer` does not suit a broker: it separates PUBLISH from the other packets, which
loses their order, and it discards properties.
"""

from collections.abc import Iterator

from rhostream.mqtt.embedded.data_types import decode_variable_integer
from rhostream.mqtt.embedded.packets import PacketError, ReasonCode


class PacketSplitter:
    """An incremental parser. `maximum_packet_size` may change between two packets of one read."""

    def __init__(self, maximum_packet_size: int) -> None:
        self.maximum_packet_size = maximum_packet_size
        self._partial_packet = bytearray()
        self._required_size = 0  # parsing resumes when `_partial_packet` reaches this size

    def split_packets(self, data: bytes) -> Iterator[tuple[int, bytes]]:
        """Yield the first byte and the body of each packet that `data` completes.

        Parsing is lazy, so that the packets before a malformed packet take effect.
        """
        if self._partial_packet:
            self._partial_packet += data
            if len(self._partial_packet) < self._required_size:
                return
            data = self._partial_packet.take_bytes()
        self._required_size = 0
        packet_start = 0
        data_end = len(data)
        while decoded := decode_variable_integer(data, packet_start + 1):
            remaining_length, body_start = decoded
            packet_end = body_start + remaining_length
            packet_size = packet_end - packet_start
            if packet_size > self.maximum_packet_size:
                raise PacketError(
                    f"the packet has {packet_size} bytes; the limit is {self.maximum_packet_size}",
                    ReasonCode.PACKET_TOO_LARGE,
                )
            if packet_end > data_end:
                self._required_size = packet_size
                break
            yield data[packet_start], data[body_start:packet_end]
            packet_start = packet_end
        self._partial_packet += data[packet_start:]
