"""Incoming MQTT messages, and the JSON and msgpack codecs for their payloads."""

import json
from typing import Any, NamedTuple

import msgpack
import orjson

from rhostream import limits
from rhostream.errors import Refusal, RefusalReason, format_value

DUP_FLAG = 8
_MSGPACK_CONTAINER_MARKERS = frozenset([*range(0x80, 0xA0), *range(0xDC, 0xE0)])
_MAX_ITEMS = 4096  # limits each list and map, so that a length prefix cannot exhaust memory


class Message(NamedTuple):
    topic: str
    payload: bytes  # empty if `size` is over the limit
    size: int
    packet_id: int  # 0 at QoS 0
    retained: bool
    header: int = 0  # the packet's first byte

    @property
    def qos(self) -> int:
        return self.header >> 1 & 3

    @property
    def is_resent(self) -> bool:
        return bool(self.header & DUP_FLAG)


def is_msgpack(payload: bytes) -> bool:
    return bool(payload) and payload[0] in _MSGPACK_CONTAINER_MARKERS


def build_size_refusal(size: int, limit: int) -> Refusal:
    return Refusal(
        RefusalReason.TOO_LARGE, f"the payload has {size:,} bytes; the limit is {limit:,}"
    )


def decode_payload(payload: bytes) -> Any:
    """Decode an untrusted JSON or msgpack `payload`, or raise Refusal."""
    if len(payload) > limits.MAX_MESSAGE_BYTES:
        return _decode_large(payload)
    try:
        if is_msgpack(payload):
            return msgpack.unpackb(
                payload, max_array_len=_MAX_ITEMS, max_map_len=_MAX_ITEMS, strict_map_key=False
            )
        try:
            return orjson.loads(payload)
        except orjson.JSONDecodeError:
            return json.loads(payload)  # accepts NaN, so that the refusal can name the field
    except RecursionError, msgpack.StackError:
        problem = "the payload is nested too deeply"
    except json.JSONDecodeError as error:
        excerpt = format_value(error.doc[max(0, error.pos - 20) : error.pos + 20])
        problem = f"not valid JSON: {error.msg} at character {error.pos}, near {excerpt}"
    except (ValueError, TypeError, OverflowError) as error:
        format_name = "msgpack" if is_msgpack(payload) else "JSON"
        problem = f"not valid {format_name}: {str(error)[:100] or type(error).__name__}"
    raise Refusal(RefusalReason.MALFORMED, problem)


def _decode_large(payload: bytes) -> Any:
    """Decode a large `payload`. Only a batch, one flat map, is accepted, to bound memory use."""
    if len(payload) > limits.MAX_BATCH_BYTES:
        raise build_size_refusal(len(payload), limits.MAX_BATCH_BYTES)
    is_first_map = iter([True])

    def require_single_batch(message: dict[str, Any]) -> dict[str, Any]:
        if not next(is_first_map, False) or "batch" not in message:
            raise ValueError
        return message

    try:
        return msgpack.unpackb(
            payload, max_array_len=0, max_map_len=32, object_hook=require_single_batch
        )
    except ValueError, TypeError, OverflowError:
        raise build_size_refusal(len(payload), limits.MAX_MESSAGE_BYTES) from None


def encode_payload(message: Any, use_msgpack: bool) -> bytes:
    """Encode `message` as msgpack if `use_msgpack`, and otherwise as JSON."""
    if use_msgpack:
        return bytes(msgpack.packb(message))
    return orjson.dumps(message, option=orjson.OPT_SERIALIZE_NUMPY)
