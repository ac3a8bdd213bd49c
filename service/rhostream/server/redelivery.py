"""Detection of messages that were committed but, as the connection was lost, got no PUBACK."""

from rhostream.protocol.payloads import Message


class RedeliveryFilter:
    """A broker redelivers an unacknowledged message with the same packet id and the DUP flag."""

    def __init__(self) -> None:
        self._hashes_by_packet_id: dict[int, int] = {}

    def expect_messages(self, messages: list[Message]) -> None:
        self._hashes_by_packet_id |= {
            message.packet_id: _hash_message(message) for message in messages if message.packet_id
        }

    def drop_redeliveries(self, messages: list[Message]) -> list[Message]:
        if not self._hashes_by_packet_id:
            return messages
        return [message for message in messages if not self._is_redelivery(message)]

    def _is_redelivery(self, message: Message) -> bool:
        expected_hash = self._hashes_by_packet_id.pop(message.packet_id, None)
        return message.is_resent and expected_hash == _hash_message(message)


def _hash_message(message: Message) -> int:
    return hash((message.topic, message.payload))
