"""Startup and shutdown of the whole service."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Collection, Coroutine, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any

from rhostream import limits
from rhostream.mqtt.broker import BrokerConfig, format_address
from rhostream.mqtt.client import ReconnectingClient
from rhostream.mqtt.embedded.launcher import EmbeddedBroker, get_connectable_host
from rhostream.protocol.topics import Topics, resolve_prefix
from rhostream.reporting.health_issues import HealthIssue, IssueKind, WorkerFaults, create_issue
from rhostream.server.agent_connection import get_client_id, get_topic_filters
from rhostream.server.broker_drops import BrokerDropMonitor
from rhostream.server.clock import Clock
from rhostream.server.context import WorkerContext
from rhostream.server.discovery_cleanup import remove_stale_entities
from rhostream.server.http.api import Api
from rhostream.server.http.app import build_application, serve_application
from rhostream.server.metrics import AgentMetrics, ServiceMetrics
from rhostream.server.ownership import OwnershipChecker
from rhostream.server.supervisor import Supervisor
from rhostream.server.tasks import cancel_tasks, get_task_error
from rhostream.server.unknown_agents import UnknownAgentMonitor
from rhostream.settings.agents import AgentSettings
from rhostream.storage.atomic_files import remove_abandoned_temporary_files
from rhostream.storage.committer import Committer
from rhostream.storage.locations import get_backup_directory, open_store

logger = logging.getLogger(__name__)


class Service:
    """The store, the broker, the workers and HTTP. Enter `run`, and wait with `wait_for_any`."""

    def __init__(
        self,
        agents: dict[str, AgentSettings],
        prefix: str | None = None,
        max_packet_bytes: int = limits.MAX_PACKET_BYTES,
        clock: Clock | None = None,
    ) -> None:
        self.reload_error: str | None = None  # why the last reload changed nothing
        self._agents = dict(agents)
        self._prefix = resolve_prefix(prefix)
        self._max_packet_bytes = max_packet_bytes
        self._clock = clock or Clock()
        self._failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._logged_broker_problem: str | None = ""  # None means connected
        self._embedded_broker: EmbeddedBroker | None = None

    @asynccontextmanager
    async def run(
        self,
        broker: BrokerConfig | EmbeddedBroker,
        http_address: tuple[str, int],
        store_location: str | None,
        http_hosts: Collection[str] = (),
    ) -> AsyncIterator[None]:
        """Serve until exit. The agents load in the background, and set `supervisor.started`."""
        async with AsyncExitStack() as stack:
            self.store = open_store(store_location)
            self._committer = Committer(self.store)
            stack.callback(self._committer.close)
            self.store.claim_agents([])
            remove_abandoned_temporary_files(get_backup_directory(store_location))
            if isinstance(broker, EmbeddedBroker):
                self._embedded_broker = broker
                stack.callback(broker.stop_process)
                self._expect_sessions(self._agents)
            self.broker = (
                broker if isinstance(broker, BrokerConfig) else await broker.start_process()
            )

            metrics = ServiceMetrics(self.store.get_size_bytes)
            ownership = OwnershipChecker(self.broker, self._prefix)
            context = WorkerContext(
                broker=self.broker,
                prefix=self._prefix,
                max_packet_bytes=self._max_packet_bytes,
                committer=self._committer,
                backup_directory=get_backup_directory(store_location),
                open_store=partial(open_store, store_location, create=False),
                agents=self._agents,
                record_commit_seconds=metrics.commit_seconds.observe,
                on_connection_change=self._handle_connection_change,
                check_ownership=ownership.check_ownership,
                clock=self._clock,
            )
            self.supervisor = Supervisor(
                self._agents, context, self._fail_service, self._expect_running_agents
            )
            # An external broker queues the messages of agents that are set aside.
            rejected_agents = self.supervisor.set_aside if self._embedded_broker else {}
            self._unknown_agents = UnknownAgentMonitor(
                self.broker, self._prefix, self._agents, rejected_agents, self._clock.get_time
            )
            self._drops = BrokerDropMonitor(self.broker)
            metrics.registry.register(
                AgentMetrics(
                    self.supervisor, self._unknown_agents.rejections, self._drops, self.get_issues
                )
            )
            api = Api(self.supervisor, context, self._drops, self.get_issues)
            app = build_application(api, metrics.registry, self.get_problems, http_hosts)
            host, port = http_address
            port = await stack.enter_async_context(serve_application(app, host, port))
            self.url = f"http://{format_address(get_connectable_host(host), port)}"

            stack.push_async_callback(
                lambda: self.supervisor.stop_workers(gracefully=not self._failure.done())
            )
            coroutines = [
                self.supervisor.run(),
                self._unknown_agents.run(),
                ownership.run(self.supervisor),
                broker.supervise_process()
                if isinstance(broker, EmbeddedBroker)
                else self._drops.run(),
                self._committer.monitor_stalls(),
            ]
            self._tasks = list(map(self._start_task, coroutines))
            stack.push_async_callback(cancel_tasks, self._tasks)
            self._start_discovery_cleanup()
            yield

    async def reload_settings(self, agents: dict[str, AgentSettings]) -> None:
        self._expect_sessions([*self._agents, *agents])
        try:
            await self.supervisor.reload_settings(agents)
        finally:
            self._expect_running_agents()
        self._start_discovery_cleanup()

    async def wait_for_any(self, *awaitables: Awaitable[Any]) -> None:
        """Wait until one of `awaitables` completes, or raise if the service fails first."""
        tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
        try:
            done, _ = await asyncio.wait(
                [*tasks, self._failure], return_when=asyncio.FIRST_COMPLETED
            )
            (self._failure if self._failure.done() else done.pop()).result()
        finally:
            for task in tasks:
                task.cancel()

    def get_problems(self) -> list[str]:
        """Return the reasons why the service is not ready."""
        supervisor = self.supervisor
        problems = [f"{name}: set aside: {cause}" for name, cause in supervisor.set_aside.items()]
        problems += [
            f"{name}: {worker.problem}"
            for name, worker in supervisor.workers.items()
            if worker.problem
        ]
        shared_problem = self._store_problem or (
            self._unknown_agents.client.error_message if supervisor.started.is_set() else "starting"
        )
        return problems or ([shared_problem] if shared_problem else [])

    def get_issues(self) -> list[HealthIssue]:
        """Return the health issues that belong to no single agent."""
        problems = WorkerFaults(
            store=self._store_problem, broker=self._unknown_agents.client.error_message
        )
        issues = problems.get_issues()
        if self.reload_error:
            issues.append(create_issue(IssueKind.SETTINGS_REFUSED, self.reload_error))
        return [*issues, *self._unknown_agents.get_issues(), *self._drops.get_issues()]

    @property
    def _store_problem(self) -> str | None:
        return self.supervisor.store_problem or self._committer.stall_message

    def _start_discovery_cleanup(self) -> None:
        cleanup = remove_stale_entities(self.store, self.broker, self._prefix, self._agents)
        self._tasks[:] = [task for task in self._tasks if not task.done()]
        self._tasks.append(self._start_task(cleanup))

    def _expect_running_agents(self) -> None:
        # Exclude set-aside agents: a publisher that awaited their PUBACKs would stall the others.
        self._expect_sessions(self._agents.keys() - self.supervisor.set_aside.keys())

    def _expect_sessions(self, agent_names: Iterable[str]) -> None:
        """Make the embedded broker delay publishers' PUBACKs until `agent_names` acknowledge."""
        if self._embedded_broker:
            agent_topics = (Topics(self._prefix, name) for name in agent_names)
            self._embedded_broker.set_agent_filters(
                {get_client_id(topics): get_topic_filters(topics) for topics in agent_topics}
            )

    def _handle_connection_change(self, client: ReconnectingClient) -> None:
        """Log each change once, since all agents share the broker."""
        self.supervisor.has_served |= client.error_message is None
        if client.error_message == self._logged_broker_problem:
            return
        if client.error_message is not None:
            logger.warning("%s; retrying until the broker responds", client.error_message)
        else:
            logger.info("connected to the broker at %s", self.broker)
        self._logged_broker_problem = client.error_message

    def _start_task(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(coroutine)
        task.add_done_callback(self._handle_task_done)
        return task

    def _handle_task_done(self, task: asyncio.Task[None]) -> None:
        if error := get_task_error(task):
            self._fail_service(error)

    def _fail_service(self, error: BaseException) -> None:
        if not self._failure.done():
            self._failure.set_exception(error)
