"""Scheduling of a learner's plans, which run in threads so that they never block the event loop."""

import asyncio
import math
import time
from collections.abc import Callable, Iterable, Sized
from contextlib import suppress

from rhostream.core.ingestion import CommitBatch
from rhostream_agents.agent import Agent
from rhostream_agents.learner import PlanType

FAST_PLAN_SECONDS = 0.05
MIN_IDLE_TO_PLAN_TIME_RATIO = 4
BACKGROUND_CPU_FRACTION = 0.1  # the budget of all agents' plans that no request waits for
# A burst is a commit of `MIN_BURST_ROWS` or more, with a backlog. Regression fits are deferred
# until the burst pauses, since they would halve its throughput and be stale immediately.
MIN_BURST_ROWS = 1000
BURST_PAUSE_SECONDS = 0.3
MAX_DEFERRAL_SECONDS = 5.0


class PlanRunner:
    """Computes an agent's plans of one type, one at a time."""

    def __init__(self, agent: Agent, plan_type: PlanType) -> None:
        self._agent = agent
        self._plan_type = plan_type
        self._task: asyncio.Task[None] | None = None
        self._last_end_time = 0.0
        self.last_duration = 0.0  # in seconds
        self.adoption_lock = asyncio.Lock()  # while held, the current plan is not replaced

    @property
    def is_fast(self) -> bool:
        return self.last_duration < FAST_PLAN_SECONDS

    @property
    def has_cooled_down(self) -> bool:
        cooldown_seconds = MIN_IDLE_TO_PLAN_TIME_RATIO * self.last_duration
        return time.monotonic() > self._last_end_time + cooldown_seconds

    def start_plan(self, only_if_due: bool = True) -> asyncio.Task[None] | None:
        """Start a plan unless one is running, and return the running task, if there is one."""
        if self._task is not None and self._task.done():
            finished_task = self._task
            self._task = None
            finished_task.result()
        is_due = not only_if_due or self._agent.planning.get_steps_until_due(self._plan_type) <= 0
        if (
            self._task is None
            and is_due
            and (job := self._agent.planning.create_job(self._plan_type))
        ):
            self._task = asyncio.create_task(self._run_job(job))
        return self._task

    def start_within_budget(self, agent_count: int) -> None:
        """Start a due plan, unless the agent has used up its part of `BACKGROUND_CPU_FRACTION`."""
        delay_seconds = (agent_count - 1) * self.last_duration / BACKGROUND_CPU_FRACTION
        if time.monotonic() > self._last_end_time + delay_seconds:
            self.start_plan()

    async def wait_until_current(self) -> None:
        """Wait for a plan that includes all transitions learned before this call."""
        if self._task is not None and not self._task.done():
            await self.update_plan()  # that plan may have started before the last transition
        await self.update_plan()

    async def update_plan(self) -> float:
        """Wait for the running plan or a new one, and return its duration; 0 if none is needed."""
        if (task := self.start_plan(only_if_due=False)) is None:
            return 0.0
        await asyncio.shield(task)
        return self.last_duration

    async def _run_job(self, job: Callable[[], Callable[[], None]]) -> None:
        start_time = time.perf_counter()
        adopt_plan = await asyncio.to_thread(job)
        duration = time.perf_counter() - start_time
        async with self.adoption_lock:
            adopt_plan()
        self.last_duration = duration
        self._last_end_time = time.monotonic()


class PlanScheduler:
    """Decides when an agent plans. `agents` are all those that share the service's CPU."""

    def __init__(self, agent: Agent, agents: Sized) -> None:
        self.behavior = PlanRunner(agent, PlanType.BEHAVIOR)
        self.evaluation = PlanRunner(agent, PlanType.EVALUATION)
        self._agents = agents
        self._can_fit_regression = agent.problem.can_generalize
        self._last_burst_time = -math.inf

    @property
    def is_deferred(self) -> bool:
        burst_end_time = self._last_burst_time + BURST_PAUSE_SECONDS
        return self._can_fit_regression and time.monotonic() < burst_end_time

    async def plan_after_batch(self, batch: CommitBatch, has_backlog: bool) -> None:
        """Start a due behavior plan if `batch` uses the policy, and wait briefly if it sends it."""
        if batch.commit.row_count >= MIN_BURST_ROWS and has_backlog:
            self._last_burst_time = time.monotonic()
        has_policy_request = any(ack.policy_version is not None for ack in batch.acks.values())
        has_action = any(reply.kind == "action" for reply in batch.replies)
        task = self.behavior.start_plan() if has_policy_request or has_action else None
        if batch.command is not None:
            self.behavior.start_within_budget(len(self._agents))
        if has_policy_request and task and self.behavior.is_fast:
            await asyncio.wait([task], timeout=FAST_PLAN_SECONDS)

    async def update_plans(self) -> float:
        """Update both plans, and return the seconds that they took."""
        total_seconds = 0.0
        for runner in (self.behavior, self.evaluation):
            with suppress(TimeoutError):
                async with asyncio.timeout(MAX_DEFERRAL_SECONDS):
                    while self.is_deferred:
                        await asyncio.sleep(BURST_PAUSE_SECONDS / 4)
            total_seconds += await runner.update_plan()
        return total_seconds

    def get_idle_seconds(self, has_ticks: bool) -> float:
        """Return the delay before the next `update_plans` that keeps its CPU share small."""
        duration = self.behavior.last_duration + self.evaluation.last_duration
        agent_count = len(self._agents)
        # Apply the CPU budget only to agents with ticks, which always have new transitions.
        budget_delay = (agent_count - 1) * duration / BACKGROUND_CPU_FRACTION if has_ticks else 0.0
        shared_delay = min(10 * agent_count * duration, 15)
        return max(1, MIN_IDLE_TO_PLAN_TIME_RATIO * duration, shared_delay, budget_delay)


async def refresh_plans(
    schedulers: Iterable[PlanScheduler], timeout_seconds: float, include_slow: bool = False
) -> None:
    """Bring the evaluation plans up to date for a report, within `timeout_seconds` in total."""
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_seconds):
            for scheduler in list(schedulers):
                if include_slow or (scheduler.evaluation.is_fast and not scheduler.is_deferred):
                    with suppress(Exception):  # its worker gets the same error, and is set aside
                        await scheduler.evaluation.wait_until_current()
