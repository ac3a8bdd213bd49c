"""Home Assistant's MQTT discovery: retained messages that describe an agent as a device."""

import re
import zlib
from importlib.metadata import version
from typing import Any, NamedTuple

import orjson

from rhostream.protocol.topics import REPORT, SWITCH, SWITCH_LEVEL, Topics


class Entity(NamedTuple):
    component: str
    name: str
    options: dict[str, Any]


_MEASUREMENT = {"state_class": "measurement", "suggested_display_precision": 4}
ENTITIES = {  # by the key in the agent's report
    "rho": Entity("sensor", "Rho", _MEASUREMENT),
    "advantage": Entity("sensor", "Advantage", _MEASUREMENT),
    "cumulative_advantage": Entity(
        "sensor", "Saved so far", _MEASUREMENT | {"state_class": "total"}
    ),
    "advantage_verdict": Entity("sensor", "Verdict", {}),
    "acting": Entity("sensor", "Who acts", {}),
    "reason": Entity("sensor", "Why", {}),
    "learner": Entity("switch", "Learner", {}),
}


def build_discovery_messages(prefix: str, topics: Topics) -> dict[str, bytes]:
    """Return the configuration of each entity, by its topic under the discovery `prefix`."""
    base_topic = topics.get_topic("")
    # Replace characters that an id may not contain; the checksum keeps similar names distinct.
    node_id = f"{re.sub(r'[^a-zA-Z0-9_-]', '_', base_topic)}{zlib.crc32(base_topic.encode()):08x}"
    shared_options = {
        "state_topic": topics.get_topic(REPORT),
        "availability_topic": topics.get_topic("status"),
        "availability_template": "{{ 'online' if value_json.online else 'offline' }}",
        "device": {"identifiers": [node_id], "name": topics.agent, "model": "rhostream agent"},
        "origin": {"name": "rhostream", "sw_version": version("rhostream")},
    }
    messages = {}
    for key, entity in ENTITIES.items():
        config = {
            "name": entity.name,
            "unique_id": f"{node_id}_{key}",
            "value_template": f"{{{{ value_json.{key} }}}}",
            **shared_options,
            **entity.options,
        }
        if entity.component == "switch":
            config |= {"command_topic": topics.get_topic(SWITCH, SWITCH_LEVEL), "qos": 1}
        messages[f"{prefix}/{entity.component}/{node_id}/{key}/config"] = orjson.dumps(config)
    return messages
