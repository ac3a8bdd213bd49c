"""The SDK's side of the protocol: it publishes batches, and receives acks and policies.

It runs in a thread, so that it continues while the caller computes or blocks. Each ack echoes its
message's number. Messages arrive in order, so an unconfirmed batch is lost once a later message is
acknowledged. A timeout may only mean a slow link, so it triggers a probe, never a retransmission.
"""

import logging
import secrets
import threading
import time
from collections.abc import Callable
from typing import Any

import msgpack

from rhostream.errors import Refusal, RefusalReason, RhostreamError
from rhostream.mqtt.client import ReconnectingClient
from rhostream.protocol import payloads
from rhostream.protocol.batches import build_probe_batch
from rhostream.protocol.payloads import Message
from rhostream.sdk.download import PolicySubscription
from rhostream.sdk.event_loop import ConditionWaiters, EventLoopThread
from rhostream.sdk.options import ConnectionOptions
from rhostream.sdk.outbox import Outbox
from rhostream.sdk.service_state import ServiceState, TimedLease, UnknownAgentReply

log = logging.getLogger("rhostream")

LINGER_SECONDS = 0.02
TICK_SECONDS = 0.1
# A lease is returned early, because the guard interprets its expiry as a crash.
LEASE_RETURN_MARGIN_SECONDS = 60
MAX_BROADCAST_BYTES = 2**14  # a larger policy is polled instead of subscribed to


class Sender:
    """Other threads hold `lock` to use `outbox` or clear the failure, and may read the rest."""

    def __init__(
        self,
        options: ConnectionOptions,
        source: str,
        run: str,
        policy: PolicySubscription,
        on_tick: Callable[[], None],
    ) -> None:
        self.lock = threading.RLock()
        self.outbox = Outbox(run)
        self.policy = policy
        self.service = ServiceState()
        self.thread = EventLoopThread(self._run_client, self._on_thread_exit)
        self.waiters = ConditionWaiters(self.lock, self._has_failed)
        self._on_tick = on_tick
        self._batch_topic = options.topics.get_topic("transitions", source)
        self._handlers: dict[str, Callable[[dict[str, Any]], None]] = {
            options.topics.get_topic("ack", source): self._on_ack,
            options.topics.get_topic("error", source): self._on_error,
            policy.topic: policy.download.apply_broadcast,
            options.topics.get_topic("status"): self._on_status,
        }
        self.client = ReconnectingClient(
            options.broker,
            client_id=f"rhostream:{secrets.token_hex(6)}",
            subscriptions=[(topic, 0) for topic in self._handlers],
            on_messages=self._on_messages,
            on_state_change=self._on_connection_change,
        )

    def stop_thread(self) -> None:
        self.thread.stop_loop(final_callback=self._return_lease)

    def schedule_send(self) -> None:
        self.thread.call_soon(self._send_batches)

    def schedule_linger(self) -> None:
        """Close and send the open batch after `LINGER_SECONDS`."""
        self.thread.call_soon(self.thread.loop.call_later, LINGER_SECONDS, self._send_open_batch)

    def schedule_policy_request(self) -> None:
        self.thread.call_soon(self._request_policy)

    def raise_failure(self) -> None:
        """Raise a pending failure once; or on every call, after the thread has stopped."""
        if self._has_failed():
            with self.lock:
                failure = self.service.failure
                if not self.thread.is_stopped:
                    self.service.failure = None
            raise failure or RhostreamError("the agent has been disconnected")

    def describe_stall(self) -> str:
        broker = self.client.broker
        if self.client.error_message:
            return self.client.error_message
        if self.service.unknown_agent:
            return self.service.unknown_agent.message
        if self.service.is_responsive:
            return f"the service answers, but its batches do not get through {broker}"
        advice = "see that `rhostream serve` runs, and what its /readyz says"
        return f"no service answers for it at {broker}; {advice}"

    def _has_failed(self) -> bool:
        return self.service.failure is not None or self.thread.is_stopped

    async def _run_client(self) -> None:
        self._run_tick()
        await self.client.run()

    def _run_tick(self) -> None:
        self.thread.loop.call_later(TICK_SECONDS, self._run_tick)
        now = time.monotonic()
        with self.lock:
            self._on_tick()
            if now > self.service.lease.expiry_time - LEASE_RETURN_MARGIN_SECONDS:
                self._return_lease()
            if self.policy.request_number is None and self.policy.download.is_request_due(now):
                self._request_policy()
            elif self._is_awaiting_ack() and now > self.service.probe_time:
                self.service.is_responsive = False
                self._send_probe()
            self._send_batches()
            self.waiters.notify_all()

    def _is_awaiting_ack(self) -> bool:
        return bool(self.outbox.in_flight_count or self.policy.request_number)

    def _restart_handshake(self) -> None:
        """Probe again, since messages may be lost when the broker or the service reconnects."""
        self.service.is_responsive = self.client.error_message is None
        self.service.has_replied = False
        self.policy.download.is_stale = True
        self._request_policy()
        self.waiters.notify_all()

    def _return_lease(self) -> None:
        """Send a probe, whose ack replaces the lease with an empty one."""
        with self.lock:
            if self.service.lease.steps:
                self.service.lease = TimedLease()
                self._send_probe(policy=self.policy.download.version)

    def _request_policy(self) -> None:
        download = self.policy.download
        if download.offset is None:
            self.policy.request_number = self._send_probe(since=download.version)
        else:
            self.policy.request_number = self._send_probe(offset=download.offset)

    def _send_probe(self, **request: int) -> int:
        """Publish an empty batch, and return its message number."""
        message_number = self.outbox.allocate_message_number()
        self.service.postpone_probe()
        self.client.publish_message(
            self._batch_topic, build_probe_batch(self.outbox.run, message_number, **request)
        )
        return message_number

    def _send_open_batch(self) -> None:
        with self.lock:
            if self.policy.replica and not self.outbox.is_window_full:
                self.outbox.close_batch(self.policy.replica.spaces)
            self._send_batches()

    def _send_batches(self) -> None:
        policy = self.policy
        if not self.service.has_replied or self.client.connection is None or policy.replica is None:
            return
        with self.lock:
            if not self._is_awaiting_ack():
                self.service.postpone_probe()
            needs_update = policy.needs_updates and policy.download.offset is None
            version = policy.download.version if needs_update else None
            for payload in self.outbox.encode_unsent_batches(version):
                self.client.publish_message(self._batch_topic, payload)
        self.client.connection.flush()

    def _on_thread_exit(self, error: RhostreamError | None) -> None:
        if error:
            self.service.failure = error
        with self.lock:
            self.waiters.notify_all()

    def _on_connection_change(self) -> None:
        with self.lock:
            self.service.has_attempted_contact = True
            self._restart_handshake()

    def _on_messages(self, messages: list[Message]) -> None:
        policy = self.policy
        with self.lock:
            was_window_full = self.outbox.is_window_full
            for message in messages:
                try:
                    if message.topic in self._handlers and message.payload:
                        is_msgpack = payloads.is_msgpack(message.payload)
                        parse_payload = msgpack.unpackb if is_msgpack else payloads.decode_payload
                        self._handlers[message.topic](parse_payload(message.payload))
                except (ValueError, TypeError, LookupError) as error:
                    log.warning("ignored a message on %s: %r", message.topic, error)
                if message.topic == policy.topic and message.size > MAX_BROADCAST_BYTES:
                    # Large broadcasts would saturate a slow link, and delay the acks.
                    self.client.remove_subscription(policy.topic)
                    policy.download.is_polling = True
            policy.activate_download()
            if policy.download.offset is not None and policy.request_number is None:
                self._request_policy()
            if was_window_full:
                self._send_open_batch()
            self._send_batches()
            self.waiters.notify_all()

    def _on_ack(self, ack: dict[str, Any]) -> None:
        if ack["run"] != self.outbox.run:
            return
        policy = self.policy
        now = time.monotonic()
        echo = ack.get("echo", 0)
        if policy.request_number is not None and echo >= policy.request_number:
            policy.request_number = None
        if "policy" in ack:
            policy.download.apply_reply(ack["policy"])
        if "part" in ack:
            policy.download.apply_part(ack["part"])
        self.service.record_ack(ack, now)
        if self.outbox.confirm_batches(ack["next"], echo) or ("part" in ack and not policy.replica):
            self.service.progress_time = now
        self.outbox.rewind_if_lost(echo, now)

    def _on_status(self, status: dict[str, Any]) -> None:
        service = self.service
        was_online, service.is_online = service.is_online, status["online"]
        self.policy.download.may_have_changed = service.is_online
        if not service.is_online:
            service.is_responsive = False
        elif not was_online and not service.is_responsive:
            self._restart_handshake()

    def _on_error(self, error: dict[str, Any]) -> None:
        service = self.service
        if error["reason"] == RefusalReason.UNKNOWN_AGENT:
            # Another service may have replied while the owner is offline, so discard nothing.
            if service.unknown_agent is None:
                service.unknown_agent = UnknownAgentReply(time.monotonic(), error["message"])
        elif error.get("run") == self.outbox.run:
            row_count = self.outbox.discard_batch(error["seq"]) if service.has_replied else 0
            if row_count or not service.has_replied:
                subject = f"{row_count:,} transitions" if row_count else "this source"
                message = f"the service refused {subject}: {error['message']}"
                service.failure = Refusal(error["reason"], message)
            if not service.has_replied:
                service.has_replied = True
                self.policy.request_number = None
                self.policy.download.is_stale = False
