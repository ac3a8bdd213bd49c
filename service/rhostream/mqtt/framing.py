"""The client's parser, which splits an MQTT byte stream into packets.

paho needs three system calls and a lock object for each message, and buffers a payload of any
size. This parser handles many messages per read, and discards oversized payloads unbuffered.
"""

from rhostream.protocol.payloads import Message

_PUBLISH = 3
_QOS_MASK = 6
_MAX_NON_PUBLISH_BYTES = 2**20


class Framer:
    """An incremental packet parser. With `has_properties` (MQTT 5), it skips PUBLISH properties."""

    def __init__(self, max_payload_bytes: int, has_properties: bool = False) -> None:
        self._max_payload_bytes = max_payload_bytes
        self._has_properties = has_properties
        self._partial_packet_chunks: list[bytes] = []
        self._missing_bytes = 0  # parsing resumes once these have arrived
        self._bytes_to_skip = 0  # the remainder of an oversized payload

    def feed_data(self, data: bytes) -> tuple[list[Message], list[bytes]]:
        """Return the messages that `data` completes, and all other complete packets undecoded."""
        if skip_count := self._bytes_to_skip:
            self._bytes_to_skip = max(0, skip_count - len(data))
            data = data[skip_count:]
        if self._partial_packet_chunks:
            self._partial_packet_chunks.append(data)
            self._missing_bytes -= len(data)
            if self._missing_bytes > 0:
                return [], []
            data = b"".join(self._partial_packet_chunks)
            self._partial_packet_chunks = []
        messages: list[Message] = []
        other_packets: list[bytes] = []
        start = 0
        data_end = len(data)
        while start < data_end:
            header = data[start]
            is_publish = header >> 4 == _PUBLISH
            remaining_length, body_start = _decode_variable_integer(data, start + 1)
            packet_end = body_start + remaining_length
            required_end = body_start  # advances as each length field becomes available
            if required_end <= data_end:
                if not is_publish and remaining_length > _MAX_NON_PUBLISH_BYTES:
                    raise ValueError(
                        f"packet type {header >> 4} has a Remaining Length of {remaining_length}; "
                        f"the limit is {_MAX_NON_PUBLISH_BYTES}"
                    )
                required_end = body_start + 2 if is_publish else packet_end
            if is_publish and required_end <= data_end:
                topic_end = body_start + 2 + (data[body_start] << 8 | data[body_start + 1])
                payload_start = topic_end + 2 if header & _QOS_MASK else topic_end
                if self._has_properties:
                    property_length, property_start = _decode_variable_integer(data, payload_start)
                    payload_start = property_start + property_length
                payload_size = packet_end - payload_start
                if payload_size < 0:
                    raise ValueError(
                        f"a PUBLISH variable header exceeds the Remaining Length {remaining_length}"
                    )
                is_oversized = payload_size > self._max_payload_bytes
                required_end = payload_start if is_oversized else packet_end
            if required_end > data_end:
                self._partial_packet_chunks = [data[start:]]
                self._missing_bytes = required_end - data_end
                break
            if is_publish:
                topic = data[body_start + 2 : topic_end].decode(errors="replace")
                payload = data[payload_start:required_end]
                packet_id = data[topic_end] << 8 | data[topic_end + 1] if header & _QOS_MASK else 0
                retain = header & 1 == 1
                messages.append(Message(topic, payload, payload_size, packet_id, retain, header))
                if packet_end > data_end:
                    self._bytes_to_skip = packet_end - data_end
            else:
                other_packets.append(data[start:packet_end])
            start = packet_end
        return messages, other_packets


def _decode_variable_integer(data: bytes, offset: int) -> tuple[int, int]:
    """Return the value and its end offset, which exceeds `len(data)` if `data` is truncated."""
    value = shift = 0
    while offset < len(data):
        byte = data[offset]
        value |= (byte & 127) << shift
        offset += 1
        if byte < 128:
            return value, offset
        shift += 7
        if shift > 21:
            raise ValueError("a Variable Byte Integer is longer than 4 bytes")
    return 0, offset + 1
