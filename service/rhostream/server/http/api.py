"""The JSON API. Handlers run between two steps of learning, so they read a consistent state."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

import orjson
from aiohttp import web

from rhostream import limits
from rhostream.errors import Refusal, RhostreamError, format_value
from rhostream.reporting.curves import build_curves
from rhostream.reporting.explanation import explain_state, parse_state
from rhostream.reporting.health_issues import HealthIssue, summarize_health
from rhostream.reporting.policy_slice import PolicySlice
from rhostream.server.broker_drops import BrokerDropMonitor
from rhostream.server.context import WorkerContext
from rhostream.server.http import reports
from rhostream.server.http.examples import build_example
from rhostream.server.http.history import InvalidQueryError, parse_timestamp, send_history
from rhostream.server.plan_scheduler import refresh_plans
from rhostream.server.supervisor import Supervisor
from rhostream.server.worker import Worker
from rhostream_agents.transitions import State

# A request's timeouts for up-to-date plans.
SUMMARY_TIMEOUT_SECONDS = 0.1
SLICE_TIMEOUT_SECONDS = 0.5
DETAILS_TIMEOUT_SECONDS = 5
FIELD_PARAMETER_PREFIX = "at."

type AgentHandler = Callable[[web.Request, Worker], Awaitable[web.StreamResponse]]


class Api:
    def __init__(
        self,
        supervisor: Supervisor,
        context: WorkerContext,
        drops: BrokerDropMonitor,
        get_service_issues: Callable[[], list[HealthIssue]],
    ) -> None:
        self._supervisor = supervisor
        self._context = context
        self._drops = drops
        self._get_service_issues = get_service_issues
        self._history_readers = asyncio.Semaphore(limits.MAX_HISTORY_READERS)

    def build_routes(self) -> list[web.RouteDef]:
        agent_handlers = {
            "": self._get_details,
            "/explain": self._get_explanation,
            "/history": self._get_history,
            "/timeline": self._get_timeline,
            "/picture": self._get_policy_slice,
            "/example": self._get_example,
        }
        return [
            web.get("/api/service", self._get_service),
            web.get("/api/agents", self._list_agents),
            *(
                web.get(f"/api/agents/{{name}}{suffix}", partial(self._dispatch_request, handler))
                for suffix, handler in agent_handlers.items()
            ),
        ]

    async def refresh_all_plans(self) -> None:
        schedulers = (worker.pipeline.plans for worker in self._supervisor.workers.values())
        await refresh_plans(schedulers, SUMMARY_TIMEOUT_SECONDS)

    async def _get_service(self, request: web.Request) -> web.Response:
        return _build_json_response(
            {
                "now": self._context.clock.get_time(),
                "health": summarize_health(self._get_service_issues()),
                "elsewhere": sorted(self._supervisor.unowned_agents),
            }
        )

    async def _list_agents(self, request: web.Request) -> web.Response:
        await self.refresh_all_plans()
        # Encode each summary separately, so that an encoding error fails only its agent.
        summaries = self._supervisor.read_workers(
            lambda worker: orjson.Fragment(self._encode_report(reports.build_summary(worker)))
        )
        failures = [
            reports.build_failure_summary(agent_name, cause)
            for agent_name, cause in self._supervisor.set_aside.items()
        ]
        return _build_json_response([*failures, *summaries])

    def _encode_report(self, report: dict[str, Any]) -> bytes:
        return reports.encode_json(report | {"broker_dropped": self._drops.count})

    async def _dispatch_request(
        self, handler: AgentHandler, request: web.Request
    ) -> web.StreamResponse:
        """Call `handler` with the worker that the path names, and turn errors into responses."""
        agent_name = request.match_info["name"]
        if (worker := self._supervisor.workers.get(agent_name)) is None:
            return self._build_no_worker_response(agent_name)
        try:
            return await handler(request, worker)
        except RhostreamError as error:
            is_client_error = isinstance(error, InvalidQueryError | Refusal)
            return _build_json_response({"error": str(error)}, 400 if is_client_error else 503)

    def _build_no_worker_response(self, agent_name: str) -> web.Response:
        if agent_name in self._supervisor.set_aside:
            return _build_json_response({"error": self._supervisor.set_aside[agent_name]}, 503)
        agents = ", ".join(self._supervisor.workers) or "none"
        message = f"there is no agent {format_value(agent_name)} here; the agents are: {agents}"
        return _build_json_response({"error": message}, 404)

    async def _get_details(self, request: web.Request, worker: Worker) -> web.StreamResponse:
        await refresh_plans([worker.pipeline.plans], DETAILS_TIMEOUT_SECONDS, include_slow=True)
        try:
            body = await reports.encode_details(
                worker, self._context.step_priority, self._encode_report
            )
            if self._supervisor.workers.get(worker.name) is worker:
                return _build_response(body)
        except Exception as error:  # a plug-in's learner may raise anything
            self._supervisor.fail_worker(worker, error)
        # The worker has been stopped or replaced meanwhile.
        return await self._dispatch_request(self._get_details, request)

    async def _get_explanation(self, request: web.Request, worker: Worker) -> web.Response:
        if request.headers.get("Prefer") != "wait=0":  # the page sends wait=0 to reduce latency
            await refresh_plans([worker.pipeline.plans], DETAILS_TIMEOUT_SECONDS, include_slow=True)
        state = _parse_state(worker, request.query)
        return _build_json_response(explain_state(worker.state, worker.get_status(), state))

    async def _get_history(self, request: web.Request, worker: Worker) -> web.StreamResponse:
        if self._history_readers.locked():
            raise RhostreamError(
                f"the limit of {limits.MAX_HISTORY_READERS} downloads is reached; retry"
            )
        async with self._history_readers:
            return await send_history(request, worker, self._context.committer.store)

    async def _get_timeline(self, request: web.Request, worker: Worker) -> web.Response:
        since = parse_timestamp(request, "since", 0.0)
        return _build_json_response(
            build_curves(worker.state, since, self._context.clock.get_time())
        )

    async def _get_policy_slice(self, request: web.Request, worker: Worker) -> web.Response:
        plans = worker.pipeline.plans
        # Bypass the CPU budget for the displayed agent; only the cooldown limits its slow plans.
        include_slow = plans.evaluation.has_cooled_down
        await refresh_plans([plans], SLICE_TIMEOUT_SECONDS, include_slow)
        field_values = {
            key.removeprefix(FIELD_PARAMETER_PREFIX): value
            for key, value in request.query.items()
            if key.startswith(FIELD_PARAMETER_PREFIX)
        }
        state = _parse_state(worker, field_values)
        policy_slice = PolicySlice(worker.state, state, request.query.getall("axis", []))
        rows = []
        for row in policy_slice.iter_rows():
            rows.append(row)
            await asyncio.sleep(0)
        return _build_json_response(policy_slice.build_header() | {"rows": rows})

    async def _get_example(self, request: web.Request, worker: Worker) -> web.Response:
        spaces = worker.state.settings.spaces
        example = build_example(spaces, worker.connection.topics, self._context.broker)
        return _build_json_response(example)


def _parse_state(worker: Worker, query: Mapping[str, str]) -> State:
    return parse_state(worker.state, query) if query else reports.get_default_state(worker)


def _build_json_response(value: Any, status: int = 200) -> web.Response:
    return _build_response(reports.encode_json(value), status)


def _build_response(body: bytes, status: int = 200) -> web.Response:
    return web.Response(body=body, status=status, content_type="application/json")
