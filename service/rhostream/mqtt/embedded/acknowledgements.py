"""A publisher's PUBACKs and PUBRECs, which are sent in the order of its PUBLISH packets."""

from collections import deque

from rhostream.mqtt.embedded import packets
from rhostream.mqtt.embedded.encoding import encode_acknowledgement
from rhostream.mqtt.embedded.network_connection import NetworkConnection
from rhostream.mqtt.embedded.packets import ReasonCode


class Acknowledgement:
    """A pending PUBACK or PUBREC, which is ready to send when `reference_count` reaches 0.

    The broker holds one reference, and so does each agent that must store the message.
    """

    __slots__ = ("packet_id", "qos", "queue", "reason_code", "reference_count")

    def __init__(self, queue: AcknowledgementQueue, packet_id: int, qos: int) -> None:
        self.queue = queue
        self.packet_id = packet_id
        self.qos = qos
        self.reference_count = 1
        self.reason_code = 0

    def release_reference(self, has_failed: bool = False) -> None:
        if has_failed:
            self.reason_code = ReasonCode.UNSPECIFIED_ERROR
        self.reference_count -= 1
        if not self.reference_count:
            self.queue.send_ready_acknowledgements()


class AcknowledgementQueue:
    def __init__(self, connection: NetworkConnection) -> None:
        self.connection = connection
        self._unsent_acknowledgements: deque[Acknowledgement] = deque()
        self._unsent_ids: set[int] = set()
        self._unreleased_ids: set[int] = set()  # at QoS 2, from the PUBLISH until the PUBREL

    def add_acknowledgement(self, packet_id: int, qos: int) -> Acknowledgement:
        """Append and return an acknowledgement. The caller must release one reference to it."""
        if qos == 2:
            self._unreleased_ids.add(packet_id)
        self._unsent_acknowledgements.append(
            acknowledgement := Acknowledgement(self, packet_id, qos)
        )
        self._unsent_ids.add(packet_id)
        # Bound the queue. Only a client that reuses packet identifiers exceeds `MAX_PACKET_ID`.
        if len(self._unsent_acknowledgements) > packets.MAX_PACKET_ID:
            self.connection.pause_reading(self)
        return acknowledgement

    def handle_duplicate(self, packet_id: int, qos: int, has_dup_flag: bool) -> bool:
        """Return whether a PUBLISH is a duplicate, which must not be delivered.

        A QoS 2 duplicate whose PUBREC was already sent gets another PUBREC.
        """
        # Some devices retransmit after a second or two, while the agent is storing the message.
        if packet_id in self._unsent_ids:
            return has_dup_flag or qos == 2
        if qos == 2 and packet_id in self._unreleased_ids:
            self.add_acknowledgement(packet_id, qos).release_reference()
            return True
        return False

    def send_ready_acknowledgements(self) -> None:
        unsent = self._unsent_acknowledgements
        connection = self.connection
        while unsent and not unsent[0].reference_count:
            acknowledgement = unsent.popleft()
            self._unsent_ids.discard(acknowledgement.packet_id)
            if acknowledgement.reason_code and connection.version == packets.MQTT_5:
                # No PUBREL follows a PUBREC that reports a failure.
                self._unreleased_ids.discard(acknowledgement.packet_id)
            packet_type = packets.PUBACK if acknowledgement.qos == 1 else packets.PUBREC
            connection.write_packet(
                encode_acknowledgement(
                    connection.version,
                    packet_type,
                    acknowledgement.packet_id,
                    acknowledgement.reason_code,
                )
            )
            if len(unsent) == packets.MAX_PACKET_ID:
                connection.resume_reading(self)

    def send_pubcomp(self, packet_id: int) -> None:
        is_unreleased = packet_id in self._unreleased_ids
        reason_code = (
            ReasonCode.SUCCESS if is_unreleased else ReasonCode.PACKET_IDENTIFIER_NOT_FOUND
        )
        self._unreleased_ids.discard(packet_id)
        self.connection.write_packet(
            encode_acknowledgement(self.connection.version, packets.PUBCOMP, packet_id, reason_code)
        )
