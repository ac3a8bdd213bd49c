"""A dry run of bound agents: subscribes to their inputs and evaluates one tick."""

import asyncio
import difflib
import secrets
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rhostream import limits
from rhostream.controller.tick_controller import TickController, TickObservation
from rhostream.errors import Refusal, RhostreamError, format_value
from rhostream.mqtt.broker import BrokerConfig
from rhostream.mqtt.client import AccessDeniedError, ReconnectingClient
from rhostream.protocol.payloads import Message
from rhostream.reporting.wording import describe_actor
from rhostream.settings.agents import AgentSettings
from rhostream.spaces.rules import NEXT_PREFIX
from rhostream_agents.safety.action_selection import (
    ActionReason,
    SelectionContext,
    get_effective_mode,
    select_action,
)
from rhostream_agents.transitions import NO_ACTION

MAX_TRACKED_TOPICS = 10_000
MAX_SUGGESTED_TOPICS = 5
MAX_EVALUATED_ACTIONS = 8
CONNECT_TIMEOUT_SECONDS = 2


@dataclass(frozen=True)
class DryRunResult:
    name: str
    inputs: list[dict[str, Any]]  # as in a summary
    hints: list[str]
    state: dict[str, Any] | None
    formula_key: str  # "cost" or "reward"
    costs: dict[Any, float]  # by action
    allowed_actions: list[Any]
    action_description: str
    output_description: str

    @property
    def is_ready(self) -> bool:
        return self.state is not None and not any(summary["problem"] for summary in self.inputs)


async def check_bindings(
    broker: BrokerConfig, agents: list[AgentSettings], timeout_seconds: float
) -> list[DryRunResult]:
    """Return a result for each agent, once every input has a reading or after the timeout."""
    controllers = [TickController(settings, None) for settings in agents]
    topics = sorted({topic for controller in controllers for topic in controller.binding.topics})
    retain_flags: dict[str, bool] = {}  # by received topic
    complete_event = asyncio.Event()

    def receive_inputs(messages: list[Message]) -> None:
        for message in messages:
            retain_flags[message.topic] = message.retained
            for controller in controllers:
                controller.receive_message(message.topic, message.payload, time.time())
        if all(c.inputs.readings.keys() == c.binding.sensors.keys() for c in controllers):
            complete_event.set()

    def record_topics(messages: list[Message]) -> None:
        for message in messages if len(retain_flags) < MAX_TRACKED_TOPICS else ():
            retain_flags.setdefault(message.topic, message.retained)

    async def discover_topics() -> None:
        with suppress(AccessDeniedError):  # the broker may forbid the wildcard
            await create_client(["#"], record_topics).run()

    def create_client(filters: list[str], callback: Any) -> ReconnectingClient:
        client_id = f"rhostream:check:{secrets.token_hex(4)}"
        subscriptions = [(topic, 0) for topic in filters]
        return ReconnectingClient(
            broker, client_id, subscriptions, callback, lambda: None, limits.MAX_BATCH_BYTES
        )

    if topics:
        client = create_client(topics, receive_inputs)
        discovery_task = asyncio.create_task(discover_topics())
        try:
            await client.run_until(complete_event, max(timeout_seconds, CONNECT_TIMEOUT_SECONDS))
        finally:
            discovery_task.cancel()
        if client.error_message:
            raise RhostreamError(f"{client.error_message}; set its address with --broker")
    return [_build_result(a, c, retain_flags) for a, c in zip(agents, controllers, strict=True)]


def _build_result(
    settings: AgentSettings, controller: TickController, retain_flags: dict[str, bool]
) -> DryRunResult:
    spaces = settings.spaces
    binding = controller.binding
    now = time.time()
    controller.inputs.restart_meter_steps()
    observation = controller.read_inputs(now, now)
    values = observation.values.valid_values
    summaries = controller.inputs.describe_sensors(now)
    for summary in summaries:
        summary["retained"] = retain_flags.get(summary["topic"], False)
    for name in (*binding.clocks, *binding.derived_inputs):
        value = controller.inputs.decode_value(name, values[name]) if name in values else None
        error = observation.values.errors.get(name)
        summaries.append({"name": name, "value": value, "age": None, "problem": error})
    state = observation.state and {
        name: controller.inputs.decode_value(name, raw_value)
        for name, raw_value in zip(spaces.fields, observation.state, strict=True)
    }
    constraints = observation.constraints
    context = SelectionContext(observation.state, constraints, suspension=ActionReason.NO_OUTPUT)
    record = select_action(context)
    rule = "nothing would be commanded, since neither a baseline nor a fallback applies"
    if has_action := record.action != NO_ACTION:
        rule = (
            f"the {describe_actor(record)} would take {spaces.actions.get_label(record.action)!r}"
        )
    output = "there is none, so it would only watch"
    if binding.output:
        mode = get_effective_mode(settings.config.mode, spaces.rules.baseline is not None)
        payload = f", as {binding.payloads[record.action].decode()!r}" if has_action else ""
        output = f"{binding.output.topic}{payload}; the mode is {mode}. Nothing was sent."
    assert spaces.rules.reward is not None
    return DryRunResult(
        name=settings.name,
        inputs=summaries,
        hints=list(_generate_hints(settings, controller, summaries, list(retain_flags))),
        state=state or None,
        formula_key=spaces.rules.reward.key,
        costs=_compute_costs(settings, observation),
        allowed_actions=list(
            map(spaces.actions.get_label, constraints.allowed or range(spaces.actions.size))
        ),
        action_description=rule,
        output_description=output,
    )


def _compute_costs(settings: AgentSettings, observation: TickObservation) -> dict[Any, float]:
    """Return the formula's value for each action, assuming that no input changes."""
    if not (state := observation.state):
        return {}
    spaces = settings.spaces
    values = observation.values.valid_values
    inputs = values | {NEXT_PREFIX + name: value for name, value in values.items()}
    sign = -1 if spaces.rules.reward and spaces.rules.reward.key == "cost" else 1
    costs = {}
    for action in range(min(spaces.actions.size, MAX_EVALUATED_ACTIONS)):
        with suppress(Refusal):
            reward = spaces.compute_reward(state, action, state, inputs)
            costs[spaces.actions.get_label(action)] = sign * reward + 0.0  # avoids -0.0
    return costs


def _generate_hints(
    settings: AgentSettings,
    controller: TickController,
    summaries: list[dict[str, Any]],
    topics: list[str],
) -> Iterator[str]:
    for summary in summaries:
        if controller.inputs.is_awaiting_message(summary["name"]):
            topic = summary["topic"]
            matches = difflib.get_close_matches(topic, topics, MAX_SUGGESTED_TOPICS, cutoff=0)
            hint = f"the nearest that were seen are {', '.join(map(format_value, matches))}"
            yield f"nothing came on {topic!r}; {hint if matches else 'nor on any other'}"
    if controller.binding.output and settings.fallback_action is None:
        yield "there is no fallback, so the last command stands when the service stops"
