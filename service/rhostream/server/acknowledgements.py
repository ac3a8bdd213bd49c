"""The `ack` messages, which report to numbered sources which transitions are stored."""

from rhostream.core.deduplication import get_run_stream_name
from rhostream.core.ingestion import CommitBatch, MessageProcessor
from rhostream.protocol import payloads
from rhostream.server.agent_connection import AgentConnection
from rhostream.server.policy_publisher import PolicyPublisher

MAX_UNSENT_BYTES = 8 * 2**20  # over this limit, an `ack` omits the policy; the source retries


def send_acknowledgements(
    batch: CommitBatch,
    processor: MessageProcessor,
    publisher: PolicyPublisher,
    connection: AgentConnection,
) -> None:
    """Acknowledge each run in the committed `batch`, with any policy and lease it requested."""
    client = connection.client
    socket = client.connection
    free_bytes = MAX_UNSENT_BYTES - socket.unsent_bytes if socket and batch.acks else 0
    for (source, run), request in batch.acks.items():
        ack = processor.build_ack(source, run)
        if request.echo is not None:
            ack["echo"] = request.echo
        if request.offset is not None and free_bytes > 0:
            ack["part"] = publisher.get_policy_part(
                get_run_stream_name(source, run), request.offset
            )
        elif request.policy_version is not None and free_bytes > 0:
            ack["policy"] = publisher.get_policy_update(since=request.policy_version)
        if request.is_lease_requested:
            lease = processor.renew_lease(source, run, request.stored_count, batch.commit.time)
            ack |= {} if lease is None else {"lease": lease.steps, "share": lease.share}
        payload = payloads.encode_payload(ack, request.use_msgpack)
        client.publish_message(connection.topics.get_topic("ack", source), payload)
        free_bytes -= len(payload)
    if client.connection:
        client.connection.flush()
