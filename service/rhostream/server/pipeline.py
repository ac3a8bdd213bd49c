"""The path of a batch of messages: validate, commit, learn, acknowledge."""

import asyncio
import logging
import time

from rhostream.core.events import LogEntry
from rhostream.core.ingestion import TOPIC_KINDS, CommitBatch, MessageProcessor
from rhostream.core.state import AgentState
from rhostream.protocol.payloads import Message
from rhostream.server.acknowledgements import send_acknowledgements
from rhostream.server.agent_connection import AgentConnection
from rhostream.server.context import WorkerContext
from rhostream.server.equipment import EquipmentConnection
from rhostream.server.plan_scheduler import PlanScheduler
from rhostream.server.policy_publisher import PolicyPublisher
from rhostream.server.startup import Startup
from rhostream.storage.write_ahead_log import WriteAheadLog
from rhostream_agents.learner import DIVERGENCE_MESSAGE
from rhostream_agents.safety.action_selection import ActionReason

logger = logging.getLogger(__name__)

MAX_HOLD_WAIT_SECONDS = 3.0  # shutdown waits for the output's hold only if it ends sooner


class CommitPipeline:
    """The only writer of an agent's state and log."""

    def __init__(
        self, startup: Startup, connection: AgentConnection, context: WorkerContext
    ) -> None:
        self.processor = MessageProcessor(startup.state)
        self.log = WriteAheadLog(
            connection.topics.agent, context.committer, context.record_commit_seconds, startup.tail
        )
        self.lock = asyncio.Lock()  # held from the validation of a batch to its acknowledgement
        self.plans = PlanScheduler(startup.state.agent, context.agents)
        self.publisher = PolicyPublisher(startup.state, connection, context.agents)
        self.equipment = EquipmentConnection(
            connection.topics,
            context,
            get_controller=lambda: self.processor.controller,
            on_tick_due=connection.inbox.wake_consumer,
        )
        self._connection = connection
        self._context = context

    async def run(self) -> None:
        while True:
            messages = await self._connection.receive_messages()
            async with self.lock:
                # 1. Validate the messages, drop duplicates, and choose the actions.
                batch = self._validate_messages(messages)
                await self._process_batch(messages, batch)

    async def _process_batch(self, messages: list[Message], batch: CommitBatch) -> None:
        state = self.processor.state
        connection = self._connection
        # 2. Commit: append the entry to the log, and wait until it is on disk.
        if entry := self.processor.finish_batch(batch):
            priority = self._context.step_priority
            is_urgent = len(messages) == 1 and priority.is_only_waiter(connection.topics.agent)
            await self.log.append_entry(entry, state.history.position + 1, is_urgent)
        else:
            await asyncio.sleep(0)
        # 3. Release: only now may equipment and devices act, and the broker discard the messages.
        self.equipment.send_command(batch.command)
        connection.send_replies(messages, batch.replies)
        # 4. Learn.
        if entry:
            await self._learn_entry(entry)
        # 5. Acknowledge numbered sources, with a policy that includes what they sent.
        await self.plans.plan_after_batch(batch, has_backlog=bool(connection.inbox))
        send_acknowledgements(batch, self.processor, self.publisher, connection)
        # 6. Snapshot, to bound the time that a restart would take.
        if self.log.is_snapshot_due(state):
            await self.log.write_snapshot(state)

    def _validate_messages(self, messages: list[Message]) -> CommitBatch:
        processor = self.processor
        connection = self._connection
        batch = processor.begin_batch(self._context.clock.get_time())
        topic_prefix = connection.topics.get_topic("")
        new_messages = connection.redeliveries.drop_redeliveries(messages)
        processor.duplicate_count += len(messages) - len(new_messages)
        for message in new_messages:
            kind, _, source = message.topic.removeprefix(topic_prefix).partition("/")
            if kind in TOPIC_KINDS and message.topic.startswith(topic_prefix):
                processor.process_message(batch, kind, source, message)
        tick_time = self.equipment.timer.get_due_tick(batch.commit.time)
        if tick_time is not None and not (connection.is_closing or connection.client.error_message):
            processor.process_tick(batch, tick_time)
        return batch

    async def _learn_entry(self, entry: LogEntry) -> None:
        state = self.processor.state
        priority = self._context.step_priority
        was_diverged = state.agent.has_diverged
        start_time = time.perf_counter()
        for _ in state.learn_in_slices(entry, priority.batch_limits.learning_steps):
            self.log.add_learning_time(time.perf_counter() - start_time)
            await priority.yield_to_steps(state.settings.name)
            start_time = time.perf_counter()
        self.log.add_learning_time(time.perf_counter() - start_time)
        if state.agent.has_diverged and not was_diverged:
            logger.error("%s: %s", state.settings.name, DIVERGENCE_MESSAGE)

    async def replace_state(self, state: AgentState) -> None:
        """Continue from `state`, whose policy is published only once it is stored.

        The caller must hold `lock`.
        """
        controller = self.processor.controller
        if (
            controller
            and _get_output_topic(state) != _get_output_topic(self.processor.state)
            and (
                tick := controller.switch_to_fallback(
                    self._context.clock.get_time(), ActionReason.STOPPED
                )
            )
        ):
            self.equipment.send_command(tick.action_record.action if tick.action_record else None)
        self.processor.set_state(state)
        self.equipment.update_subscriptions()
        self.plans = PlanScheduler(state.agent, self._context.agents)
        await self.log.write_snapshot(state)
        self.publisher = PolicyPublisher(state, self._connection, self._context.agents)

    async def shut_down(self, send_fallback: bool) -> None:
        """Process all received messages, optionally command the fallback, and take a snapshot."""
        await self._connection.drain_inbox()
        async with self.lock:
            if send_fallback:
                await self._commit_fallback()
            self.equipment.send_heartbeat()
            if not self.log.has_readers:
                await self.log.write_snapshot(self.processor.state)

    async def _commit_fallback(self) -> None:
        if (controller := self.processor.controller) is None:
            return
        clock = self._context.clock
        hold_seconds = (
            controller.actuator.get_hold_end_time(controller.actuator.latest_run) - clock.get_time()
        )
        if 0 < hold_seconds < MAX_HOLD_WAIT_SECONDS:
            await asyncio.sleep(hold_seconds)
        batch = self.processor.begin_batch(clock.get_time())
        self.processor.command_fallback(batch)
        await self._process_batch([], batch)


def _get_output_topic(state: AgentState) -> str | None:
    binding = state.settings.binding
    return binding.output.topic if binding and binding.output else None
