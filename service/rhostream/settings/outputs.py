"""Validation that no two agents command the same actuator."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import combinations

from rhostream.errors import SettingsError
from rhostream.protocol.sensor_payloads import get_value_at_path, iter_paths, parse_sensor_payload
from rhostream.settings.agents import AgentSettings


def validate_outputs(agents: Iterable[AgentSettings]) -> None:
    """Raise SettingsError if two of `agents` share an output topic and an actuator behind it."""
    payloads_by_topic: dict[str, dict[str, list[bytes]]] = defaultdict(dict)
    for agent in agents:
        if agent.binding and agent.binding.output:
            payloads_by_topic[agent.binding.output.topic][agent.name] = agent.binding.payloads
    for topic, payloads in payloads_by_topic.items():
        for first, second in combinations(payloads, 2):
            if not _has_distinct_actuators(payloads[first], payloads[second]):
                raise SettingsError(
                    f"agents {first!r} and {second!r} both have the output.topic {topic!r}, and "
                    "would override each other at every tick; keep the output of one"
                )


def _has_distinct_actuators(first: list[bytes], second: list[bytes]) -> bool:
    """Return whether the payload lists `first` and `second` address different channels.

    A multi-channel device has one topic, and selects the channel by a JSON key or id.
    """
    first_values = _collect_values(first)
    second_values = _collect_values(second)
    if not (first_values and second_values):
        return False
    shared_values = [
        (first_values[path], second_values[path]) for path in first_values if path in second_values
    ]
    has_distinct_ids = any(len(a) == len(b) == 1 and a != b for a, b in shared_values)
    return has_distinct_ids or not any(len(a) > 1 or len(b) > 1 for a, b in shared_values)


def _collect_values(payloads: list[bytes]) -> dict[str, set[str]]:
    """Return the values of each JSON path in `payloads`, or {} unless all are JSON objects."""
    contents = list(map(parse_sensor_payload, payloads))
    if not all(isinstance(content, dict) for content in contents):
        return {}
    paths = {path for content in contents for path in iter_paths(content)}
    return {
        path: {repr(get_value_at_path(content, path)) for content in contents} for path in paths
    }
