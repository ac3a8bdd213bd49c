"""Supervision of a worker for each configured agent that this instance owns.

An agent that cannot run is set aside until the next reload, and the others keep running.
"""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from contextlib import closing, suppress
from functools import partial
from itertools import filterfalse
from typing import Any

from rhostream.core.relearning import needs_relearning
from rhostream.errors import RhostreamError
from rhostream.mqtt.client import AccessDeniedError, TopicForbiddenError
from rhostream.server.context import WorkerContext
from rhostream.server.startup import load_agent, recover_and_check
from rhostream.server.tasks import cancel_tasks, get_task_error
from rhostream.server.worker import Worker
from rhostream.settings.agents import AgentSettings
from rhostream.storage.recovery import UnusableAgentError
from rhostream.storage.store import StoreError

logger = logging.getLogger(__name__)

SHUTDOWN_TIMEOUT_SECONDS = 5
REBALANCE_INTERVAL_SECONDS = 0.5
LEAVE_GROUP_TIMEOUT_SECONDS = 1
POLL_SECONDS = 0.05


class Supervisor:
    """Starts and stops workers. `on_fatal_error` ends the whole service."""

    def __init__(
        self,
        agents: dict[str, AgentSettings],
        context: WorkerContext,
        on_fatal_error: Callable[[BaseException], None],
        on_set_aside: Callable[[], None],
    ) -> None:
        self.agents = agents
        self._context = context
        self._on_fatal_error = on_fatal_error
        self._on_set_aside = on_set_aside
        self.workers: dict[str, Worker] = {}
        self.set_aside: dict[str, str] = {}  # the cause, by agent
        self.started = asyncio.Event()
        self.has_served = False
        self.store_problem: str | None = None
        self._tasks: dict[str, set[asyncio.Task[None]]] = {}
        self._store = context.committer.store
        self._call_store = context.committer.submit_call
        self._lock = asyncio.Lock()

    @property
    def unowned_agents(self) -> set[str]:
        """The configured agents that neither run here nor are set aside here."""
        return self.agents.keys() - self.workers.keys() - self.set_aside.keys()

    async def run(self) -> None:
        while True:
            async with self._lock:
                await self._reconcile_workers()
            self.started.set()
            await asyncio.sleep(REBALANCE_INTERVAL_SECONDS)

    async def _reconcile_workers(self) -> None:
        try:
            owned_agents = await self._call_store(
                partial(self._store.balance_agents, list(self.agents))
            )
            await asyncio.gather(
                *map(self._release_agent, {*self.workers, *self.set_aside} - owned_agents)
            )
            for agent_name in sorted(owned_agents.difference(self.workers, self.set_aside)):
                await self._start_worker(agent_name)
        except StoreError as error:
            if self.store_problem is None:
                logger.error("%s; retrying until the store recovers", error)
            self.store_problem = str(error)
            # Abort without publishing a status, since another instance may own these agents now.
            lost_agents = list(filterfalse(self._store.is_owner, self.workers))
            await asyncio.gather(*map(self._abort_worker, lost_agents))
        else:
            self.store_problem = None

    async def reload_settings(self, agents: dict[str, AgentSettings]) -> None:
        """Apply the settings of all `agents`, or raise and keep all of the old settings."""
        # Check without the lock, so that slow checks do not delay the renewal of the store's locks.
        for agent_name, settings in agents.items():
            await self._check_settings(agent_name, settings)
        async with self._lock:
            changes = [
                self._start_task(worker, worker.reconfigurer.apply_settings(agents[agent_name]))
                for agent_name, worker in self.workers.items()
                if agent_name in agents
            ]
            self.agents.clear()
            self.agents.update(agents)
            for agent_name in self.set_aside.keys() & agents.keys():
                del self.set_aside[agent_name]
            await self._reconcile_workers()
        # Wait without the lock, because a change may need `_reconcile_workers` to reconnect.
        if changes:
            await asyncio.wait(changes)

    async def _check_settings(self, agent_name: str, settings: AgentSettings) -> None:
        def check_stored_agent() -> None:
            with closing(self._context.open_store()) as store, store.open_read_transaction():
                recover_and_check(store, settings)

        active_agents = self.agents.keys() - self.set_aside.keys()
        if agent_name in self.workers:
            await self.workers[agent_name].reconfigurer.check_settings(settings)
        elif agent_name in active_agents and needs_relearning(self.agents[agent_name], settings):
            await asyncio.to_thread(check_stored_agent)

    async def stop_workers(self, gracefully: bool) -> None:
        """Stop all workers. Only the last instance to stop sends the agents' fallbacks."""
        if not gracefully:
            await asyncio.gather(*map(self._abort_worker, list(self._tasks)))
            return
        has_successor = False
        with suppress(StoreError, TimeoutError):
            async with asyncio.timeout(LEAVE_GROUP_TIMEOUT_SECONDS):
                has_successor = await self._call_store(self._store.leave_group)
        unowned_agents = self.unowned_agents
        shutdowns = [
            self._release_agent(agent_name, send_fallback=not has_successor)
            for agent_name in list(self._tasks)
        ]
        if self.started.is_set() and not has_successor:
            shutdowns += map(self._stop_orphan, unowned_agents)
        await asyncio.gather(*shutdowns)

    async def _stop_orphan(self, agent_name: str) -> None:
        """Send the fallback of an agent whose owner has just stopped, expecting a takeover."""
        settings = self.agents[agent_name]
        if settings.fallback_action is None or settings.binding is None:
            return
        with suppress(StoreError, TimeoutError):
            async with asyncio.timeout(SHUTDOWN_TIMEOUT_SECONDS):
                while not await self._try_to_claim(agent_name):
                    await asyncio.sleep(POLL_SECONDS)
                await self._start_worker(agent_name)
                while (worker := self.workers.get(agent_name)) and worker.problem:
                    await asyncio.sleep(POLL_SECONDS)
        await self._release_agent(agent_name, send_fallback=True)

    async def _try_to_claim(self, agent_name: str) -> bool:
        with suppress(StoreError):
            await self._call_store(partial(self._store.claim_agents, [agent_name]))
            return True
        return False

    async def get_uptime_seconds(self, agent_name: str) -> float | None:
        """Return None unless the agent is connected here, and the store confirms its ownership."""
        worker = self.workers.get(agent_name)
        if worker is None or worker.connection.client.error_message:
            return None
        try:
            await self._call_store(partial(self._store.confirm_ownership, agent_name))
        except StoreError:
            return None
        return worker.connection.uptime_seconds

    def surrender_agent(self, agent_name: str, error: Exception) -> None:
        if agent_name in self.workers:
            self.fail_worker(self.workers[agent_name], error)

    def read_workers[T](self, read: Callable[[Worker], T]) -> list[T]:
        """Return the result of `read` for each worker. If it raises, that agent is set aside."""
        results = []
        for worker in list(self.workers.values()):
            try:
                results.append(read(worker))
            except Exception as error:  # a plug-in's learner may raise anything
                self.fail_worker(worker, error)
        return results

    async def _start_worker(self, agent_name: str) -> None:
        await self._abort_worker(agent_name)  # the remaining tasks of an earlier worker
        load_task = asyncio.create_task(
            asyncio.to_thread(load_agent, self._store, self.agents[agent_name])
        )
        try:
            while not (await asyncio.wait([load_task], timeout=REBALANCE_INTERVAL_SECONDS))[0]:
                # Query the store during the load, because an idle session loses its locks.
                await self._call_store(partial(self._store.confirm_ownership, agent_name))
            startup = load_task.result()
            worker = Worker(startup, self._context)
        except Exception as error:
            if isinstance(error, StoreError) and not isinstance(error, UnusableAgentError):
                raise
            self._set_agent_aside(agent_name, error)
            return
        finally:
            # Discard the load's error if the store closes during shutdown.
            load_task.cancel()
        self.workers[agent_name] = worker
        self._start_task(worker, worker.run(startup.needs_snapshot, startup.needs_plans))
        if self.started.is_set():
            transition_count = worker.state.agent.statistics.transition_count
            logger.info("%s: acquired, at %s transitions", agent_name, f"{transition_count:,}")

    def _start_task(
        self, worker: Worker, coroutine: Coroutine[Any, Any, None]
    ) -> asyncio.Task[None]:
        task = asyncio.create_task(coroutine)
        tasks = self._tasks.setdefault(worker.name, set())
        tasks.add(task)

        def handle_task_done(task: asyncio.Task[None]) -> None:
            tasks.discard(task)
            if error := get_task_error(task):
                self.fail_worker(worker, error)

        task.add_done_callback(handle_task_done)
        return task

    def fail_worker(self, worker: Worker, error: BaseException) -> None:
        """Abort `worker` because of `error`, and set its agent aside."""
        if isinstance(error, AccessDeniedError) and not isinstance(error, TopicForbiddenError):
            self._on_fatal_error(error)  # every agent would get the same error
        elif self.workers.get(worker.name) is worker:
            del self.workers[worker.name]
            worker.connection.client.abort_connection()
            for task in self._tasks[worker.name]:
                task.cancel()
            self._set_agent_aside(worker.name, error)

    def _set_agent_aside(self, agent_name: str, error: BaseException) -> None:
        is_expected = isinstance(error, RhostreamError)
        cause = str(error) if is_expected else f"agent {agent_name!r} failed: {error!r}"
        self.set_aside[agent_name] = cause
        self._on_set_aside()
        if not self.has_served and self.set_aside.keys() == self.agents.keys():
            self._on_fatal_error(error)  # with no agent to serve, the service does not start
        else:
            logger.error(
                "%s: set aside: %s", agent_name, cause, exc_info=None if is_expected else error
            )

    async def _release_agent(self, agent_name: str, send_fallback: bool = False) -> None:
        # With a failing store this times out, but no unstored message was acknowledged.
        deadline = asyncio.get_running_loop().time() + SHUTDOWN_TIMEOUT_SECONDS
        if worker := self.workers.get(agent_name):
            shutdown = worker.shut_down(send_fallback or agent_name not in self.agents)
            await asyncio.wait(
                [self._start_task(worker, shutdown)], timeout=SHUTDOWN_TIMEOUT_SECONDS
            )
        await self._abort_worker(agent_name)
        self.set_aside.pop(agent_name, None)
        with suppress(StoreError, TimeoutError):
            async with asyncio.timeout_at(deadline):
                await self._call_store(partial(self._store.release_agent, agent_name))

    async def _abort_worker(self, agent_name: str) -> None:
        self.workers.pop(agent_name, None)
        await cancel_tasks(list(self._tasks.get(agent_name, ())))
        self._tasks.pop(agent_name, None)
