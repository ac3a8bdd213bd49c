"""The lifecycle of one running agent. `pipeline.py` has the path that its messages take."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from rhostream.core.state import AgentState
from rhostream.reporting.health_issues import WorkerFaults
from rhostream.reporting.status import Status, WorkerStatus, build_status
from rhostream.server.agent_connection import AgentConnection
from rhostream.server.context import WorkerContext
from rhostream.server.pipeline import CommitPipeline
from rhostream.server.reconfigurer import Reconfigurer
from rhostream.server.rejection_logger import RejectionLogger
from rhostream.server.report_publisher import ReportPublisher
from rhostream.server.sampler import StatisticsSampler
from rhostream.server.startup import Startup

# Startup does not wait for a slower plan. Such a plan is stored, for use after a restart.
SLOW_PLAN_SECONDS = 1.0
FULL_JITTER_AGENT_COUNT = 50  # the agent count at which the maximum jitter reaches 1 second


class Worker:
    """Builds an agent's components, and runs their tasks."""

    def __init__(self, startup: Startup, context: WorkerContext) -> None:
        self.name = startup.target_settings.name
        self.connection = AgentConnection(self.name, context, on_connect=self._publish_all)
        self.pipeline = CommitPipeline(startup, self.connection, context)
        self.reconfigurer = Reconfigurer(
            startup.target_settings, self.pipeline, context, self._replace_state
        )
        self.sampler = StatisticsSampler()
        self._report_publisher = ReportPublisher(
            self.connection, self.get_status, startup.stored_discovery_prefix
        )
        self._context = context
        self._start_time = context.clock.get_time()

    @property
    def state(self) -> AgentState:
        return self.pipeline.processor.state

    @property
    def problems(self) -> WorkerFaults:
        return WorkerFaults(
            store=self.pipeline.log.error_message or self._context.committer.stall_message,
            broker=self.connection.client.error_message or self.pipeline.equipment.problem,
            settings=self.reconfigurer.problem,
        )

    @property
    def problem(self) -> str | None:
        """The first of `problems`, if there is any."""
        return next(filter(None, self.problems), None)

    def get_status(self) -> Status:
        runtime = WorkerStatus(
            problems=self.problems,
            counted_since=self._start_time,
            rate=self.sampler.transitions_per_second,
            relearning=self.reconfigurer.progress,
            exploration=self.sampler.exploration_rate,
            policy_changes=self.sampler.policy_change_count,
            waiting_messages=len(self.connection.inbox),
        )
        return build_status(self.pipeline.processor, runtime, self._context.clock.get_time())

    async def run(self, needs_snapshot: bool, needs_plans: bool) -> None:
        """Run until cancelled. The parameters are those of the agent's `Startup`."""
        if needs_snapshot:  # a log is replayed under the settings of the snapshot before it
            async with self.pipeline.lock:
                await self.pipeline.log.write_snapshot(self.state)
        has_plans = asyncio.Event()
        try:
            async with asyncio.TaskGroup() as tasks:
                for run_task in (
                    partial(self._plan_periodically, has_plans),
                    partial(
                        self._run_client, has_plans, None if needs_plans else SLOW_PLAN_SECONDS
                    ),
                    self._report_periodically,
                    self._run_equipment,
                    self.pipeline.run,
                    self.reconfigurer.run,
                ):
                    tasks.create_task(self._disconnect_on_error(run_task))
        finally:
            self._context.step_priority.end_step(self.name)

    async def shut_down(self, send_fallback: bool) -> None:
        """Store all received messages, and publish the offline status. Cancel `run` afterwards.

        `send_fallback` is false if another instance is about to take the agent over.
        """
        await self.pipeline.shut_down(send_fallback)
        self.pipeline.publisher.publish_changes(force=True)
        self.pipeline.publisher.publish_status(is_online=False)

    async def _disconnect_on_error(self, run_task: Callable[[], Awaitable[None]]) -> None:
        """Abort the connection if `run_task` raises, so that the broker publishes the will."""
        try:
            await run_task()
        except Exception:
            self.connection.client.abort_connection()
            raise

    async def _run_client(self, has_plans: asyncio.Event, timeout_seconds: float | None) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_seconds):
                await has_plans.wait()
        await self.connection.client.run()

    async def _run_equipment(self) -> None:
        await self.connection.has_connected.wait()  # by then, the ownership check has passed
        await self.pipeline.equipment.run()

    async def _plan_periodically(self, has_plans: asyncio.Event) -> None:
        pipeline = self.pipeline
        while True:
            planning_seconds = await pipeline.plans.update_plans()
            has_plans.set()
            if planning_seconds > SLOW_PLAN_SECONDS:
                pipeline.log.add_learning_time(planning_seconds)  # a restart would plan again
                self.connection.inbox.wake_consumer()
            has_ticks = pipeline.processor.controller is not None
            await asyncio.sleep(pipeline.plans.get_idle_seconds(has_ticks))

    async def _report_periodically(self) -> None:
        processor = self.pipeline.processor
        agents = self._context.agents
        rejection_logger = RejectionLogger(self.name, processor.refusals)
        # Stagger the agents' reports, which could delay all ticks if they ran simultaneously.
        jitter_seconds = random.random() * min(len(agents) / FULL_JITTER_AGENT_COUNT, 1)
        while True:
            self.sampler.record_sample(self.state, len(agents))
            rejection_logger.log_new_rejections(time.monotonic())
            if self.connection.client.error_message is None and not self.connection.is_closing:
                self.pipeline.publisher.publish_changes()
                self._report_publisher.publish_report(self.state, len(agents))
                if processor.is_sweep_due(self._context.clock.get_time()):
                    self.connection.inbox.wake_consumer()  # any batch times out idle sources
            await asyncio.sleep(1 + jitter_seconds)
            jitter_seconds = 0.0

    async def _replace_state(self, state: AgentState) -> None:
        self.sampler.reset_policy()
        await self.pipeline.replace_state(state)
        self._publish_all()

    def _publish_all(self) -> None:
        self.pipeline.publisher.publish_changes(force=True)
        self._report_publisher.publish_discovery(self.state.settings.discovery_prefix)
        self._report_publisher.publish_report(self.state, len(self._context.agents))
