"""MQTT's packet types and reason codes, and the decoded forms of packets."""

from enum import IntEnum
from typing import NamedTuple

CONNECT, CONNACK, PUBLISH, PUBACK, PUBREC, PUBREL, PUBCOMP = range(1, 8)
SUBSCRIBE, SUBACK, UNSUBSCRIBE, UNSUBACK, PINGREQ, PINGRESP, DISCONNECT = range(8, 15)
MQTT_3_1, MQTT_3_1_1, MQTT_5 = 3, 4, 5  # protocol levels
MAX_PACKET_ID = 2**16 - 1
UNLIMITED_PACKET_SIZE = 2**32
_MESSAGE_OVERHEAD_BYTES = 400  # the memory of a message's Python objects


class ReasonCode(IntEnum):
    """The reason codes of MQTT 5. The encoders translate them for earlier versions."""

    SUCCESS = 0x00
    NO_SUBSCRIPTION_EXISTED = 0x11
    UNSPECIFIED_ERROR = 0x80
    MALFORMED_PACKET = 0x81
    PROTOCOL_ERROR = 0x82
    UNSUPPORTED_PROTOCOL_VERSION = 0x84
    CLIENT_IDENTIFIER_NOT_VALID = 0x85
    BAD_USER_NAME_OR_PASSWORD = 0x86
    SERVER_SHUTTING_DOWN = 0x8B
    BAD_AUTHENTICATION_METHOD = 0x8C
    KEEP_ALIVE_TIMEOUT = 0x8D
    SESSION_TAKEN_OVER = 0x8E
    TOPIC_FILTER_INVALID = 0x8F
    TOPIC_NAME_INVALID = 0x90
    PACKET_IDENTIFIER_NOT_FOUND = 0x92
    TOPIC_ALIAS_INVALID = 0x94
    PACKET_TOO_LARGE = 0x95
    QUOTA_EXCEEDED = 0x97
    SHARED_SUBSCRIPTIONS_NOT_SUPPORTED = 0x9E


class PacketError(Exception):
    """An error that closes the connection. An MQTT 5 client receives the code and the message."""

    def __init__(self, message: str, reason_code: ReasonCode = ReasonCode.MALFORMED_PACKET) -> None:
        super().__init__(message)
        self.reason_code = reason_code


class MessageExpiry(NamedTuple):
    """A Message Expiry Interval, and the time at which it started."""

    interval_seconds: int
    start_time: float  # from time.monotonic

    def get_remaining_seconds(self, now: float) -> int:
        return max(self.interval_seconds - int(now - self.start_time), 0)

    def has_expired(self, now: float) -> bool:
        # With an interval of 0, a message still reaches subscribers that can receive it at once.
        return now - self.start_time >= max(self.interval_seconds, 1)


class ApplicationMessage(NamedTuple):
    topic: str
    payload: bytes
    qos: int
    retain: bool
    properties: bytes = b""  # encoded; only the properties that are forwarded unaltered
    expiry: MessageExpiry | None = None

    @property
    def memory_bytes(self) -> int:
        return len(self.topic) + len(self.payload) + len(self.properties) + _MESSAGE_OVERHEAD_BYTES


class ConnectPacket(NamedTuple):
    client_id: str
    clean_start: bool
    keep_alive_seconds: int
    will: ApplicationMessage | None
    username: bytes
    password: bytes
    session_expiry_interval: int
    receive_maximum: int
    maximum_packet_size: int


class RetainHandling(IntEnum):
    SEND = 0
    SEND_IF_NEW = 1
    DO_NOT_SEND = 2


class Subscription(NamedTuple):
    qos: int
    no_local: bool = False
    retain_as_published: bool = False
    retain_handling: RetainHandling = RetainHandling.SEND
    identifiers: tuple[int, ...] = ()  # several only after `merge_options`

    def merge_options(self, other: Subscription) -> Subscription:
        """Return the options for the single copy that two overlapping subscriptions receive."""
        return Subscription(
            max(self.qos, other.qos),
            retain_as_published=self.retain_as_published or other.retain_as_published,
            identifiers=self.identifiers + other.identifiers,
        )
