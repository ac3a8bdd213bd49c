"""Formatting of an agent's settings as TOML."""

import json
import re
from typing import Any

from rhostream.settings.agents import AgentSettings


def format_settings(settings: AgentSettings) -> str:
    spaces = settings.spaces.to_settings()
    lines = [
        f"[agents.{_format_key(settings.name)}]",
        f"algorithm = {_format_value(settings.algorithm)}",
        *([f"discount = {settings.values['discount']}"] if "discount" in settings.values else []),
        f"actions = {_format_value(spaces['actions'])}",
        *(
            f"state.{_format_key(name)} = {_format_value(field)}"
            for name, field in spaces["state"].items()
        ),
        *([f"cost = {_format_value(spaces['cost'])}"] if "cost" in spaces else []),
    ]
    return "\n".join(lines) + "\n"


def _format_key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _format_value(name)


def _format_value(value: Any) -> str:
    if isinstance(value, dict):
        return (
            "{ " + ", ".join(f"{key} = {_format_value(item)}" for key, item in value.items()) + " }"
        )
    return json.dumps(value, ensure_ascii=False)
