"""Loading of the TOML settings file."""

import tomllib
from pathlib import Path

from rhostream.errors import RhostreamError, SettingsError
from rhostream.settings.agents import AgentSettings, parse_agent_settings
from rhostream.settings.outputs import validate_outputs
from rhostream_agents.settings import format_suggestion


def read_settings(path: Path) -> dict[str, AgentSettings]:
    """Return each agent's validated settings by name, or raise SettingsError."""
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise SettingsError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SettingsError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise SettingsError(f"{path} is not valid TOML: {error}") from None
    agents = document.pop("agents", None)
    for key in document:
        hint = format_suggestion(key, ["agents"])
        raise SettingsError(f"{path}: {key!r} is unknown{hint}; settings go under [agents.NAME]")
    if not agents or not isinstance(agents, dict):
        raise SettingsError(f"{path} has no [agents.NAME] table; `rhostream init ENV` writes one")
    try:
        settings = {
            name: parse_agent_settings(name, table, path.parent) for name, table in agents.items()
        }
        validate_outputs(settings.values())
    except RhostreamError as error:
        raise SettingsError(f"{path}: {error}") from None
    return settings
