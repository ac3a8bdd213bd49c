"""Topic names, and validation that keeps users' names from altering a topic's structure."""

import os
import re
from dataclasses import dataclass

from rhostream import limits
from rhostream.errors import RhostreamError, format_value

DEFAULT_PREFIX = "rhostream"
SWITCH = "learner"
SWITCH_LEVEL = "set"  # ON or OFF on `learner/set` enables or disables the learner's actions
REPORT = "report"
HEARTBEAT = "heartbeat"
_AGENT_NAME_PATTERN = re.compile(r"\w[\w.-]{0,63}")
_RESERVED_CHARACTERS = frozenset("/+#")


def is_valid_level(name: str) -> bool:
    """Return whether `name` is valid as a single topic level."""
    return (
        0 < len(name) <= limits.MAX_NAME_LENGTH
        and name.isprintable()
        and _RESERVED_CHARACTERS.isdisjoint(name)
    )


def validate_agent_name(name: str) -> str:
    if not isinstance(name, str) or not _AGENT_NAME_PATTERN.fullmatch(name):
        raise RhostreamError(
            f"agent name {format_value(name)}: use up to 64 letters, digits, '_', '.' and '-', "
            "starting with a letter or digit"
        )
    return name


def validate_source_name(name: str) -> str:
    if not isinstance(name, str) or not is_valid_level(name):
        raise RhostreamError(
            f"source name {format_value(name)}: "
            f"use 1 to {limits.MAX_NAME_LENGTH} printable characters, "
            "without '/', '+' or '#'"
        )
    return name


def resolve_prefix(prefix: str | None) -> str:
    """Return the validated `prefix`, defaulting to $RHOSTREAM_PREFIX and then DEFAULT_PREFIX."""
    prefix = prefix or os.environ.get("RHOSTREAM_PREFIX") or DEFAULT_PREFIX
    if prefix.startswith("$") or not all(map(is_valid_level, prefix.split("/"))):
        raise RhostreamError(
            f"prefix {format_value(prefix)}: use topic levels without '+' or '#', "
            "as in 'plant/rhostream'"
        )
    return prefix


@dataclass(frozen=True)
class Topics:
    prefix: str
    agent: str

    def get_topic(self, kind: str, source: str | None = None) -> str:
        topic = f"{self.prefix}/{self.agent}/{kind}"
        return topic if source is None else f"{topic}/{source}"


def split_topic(prefix: str, topic: str) -> tuple[str, str, str]:
    """Return the agent, kind and source of `topic`, with "" for each missing part."""
    if not topic.startswith(prefix + "/"):
        return "", "", ""
    agent, _, rest = topic[len(prefix) + 1 :].partition("/")
    kind, _, source = rest.partition("/")
    return agent, kind, source


def derive_agent_name(text: str) -> str:
    """Derive a valid agent name from `text`, a simulator's or file's name."""
    name = re.sub(r"[^\w.-]+", "-", text.rpartition(":")[2], flags=re.ASCII)
    return name.strip("-.")[:64] or "agent"
