"""MQTT's data types: integers, Variable Byte Integers, UTF-8 strings and Binary Data."""

from rhostream.mqtt.embedded.packets import PacketError, ReasonCode


def encode_variable_integer(value: int) -> bytes:
    encoded = b""
    while value > 127:
        encoded += (value & 127 | 128).to_bytes()
        value >>= 7
    return encoded + value.to_bytes()


def encode_string(text: str) -> bytes:
    encoded = text.encode()
    return len(encoded).to_bytes(2) + encoded


def decode_variable_integer(data: bytes, offset: int) -> tuple[int, int] | None:
    """Return the value and its end offset, or None if `data` is truncated."""
    value = shift = 0
    for byte in data[offset : offset + 4]:
        value |= (byte & 127) << shift
        shift += 7
        offset += 1
        if byte < 128:
            return value, offset
    if shift == 28:
        raise PacketError("a variable byte integer is longer than 4 bytes")
    return None


class FieldReader:
    """A sequential reader of the fields in `data`. It is truthy while unread bytes remain."""

    __slots__ = ("data", "offset")

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.offset = 0

    def __bool__(self) -> bool:
        return self.offset < len(self.data)

    def read_bytes(self, size: int) -> bytes:
        start = self.offset
        end = self.offset = start + size
        if end > len(self.data):
            raise PacketError(f"the packet ends inside a field of {size} bytes")
        return self.data[start:end]

    def read_remainder(self) -> bytes:
        start = self.offset
        self.offset = len(self.data)
        return self.data[start:]

    def read_integer(self, size: int) -> int:
        return int.from_bytes(self.read_bytes(size))

    def read_variable_integer(self) -> int:
        if (decoded := decode_variable_integer(self.data, self.offset)) is None:
            raise PacketError("the packet ends inside a variable byte integer")
        value, self.offset = decoded
        return value

    def read_binary(self) -> bytes:
        return self.read_bytes(self.read_integer(2))

    def read_string(self) -> str:
        try:
            text = self.read_binary().decode()
        except UnicodeDecodeError:
            raise PacketError("a string is not valid UTF-8") from None
        if "\0" in text:
            raise PacketError("a string contains U+0000")
        return text

    def read_packet_id(self) -> int:
        if not (packet_id := self.read_integer(2)):
            raise PacketError("the packet identifier is 0", ReasonCode.PROTOCOL_ERROR)
        return packet_id

    def require_end(self) -> None:
        if self.offset < len(self.data):
            raise PacketError(f"{len(self.data) - self.offset} bytes follow the last field")
