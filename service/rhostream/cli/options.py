"""Arguments and options that several commands share."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from rhostream.errors import RhostreamError
from rhostream.mqtt.broker import AuthOptions
from rhostream_agents.registry import TILE_CODING_LEARNERS
lazy from rhostream.settings.agents import AgentSettings, parse_agent_settings

DEFAULT_HTTP_ADDRESS = "127.0.0.1:9180"


def make_option(name: str, description: str, metavar: str | None = None, **kwargs: Any) -> Any:
    """Return the option --NAME, which the environment variable RHOSTREAM_NAME also sets."""
    variable = "RHOSTREAM_" + name.upper().replace("-", "_")
    return Option(f"--{name}", help=description, metavar=metavar, envvar=variable, **kwargs)


ENV_HELP = "A built-in or plug-in name, a Gymnasium id, module:Class or file.py:Class."
EnvName = Annotated[str, Argument(metavar="ENV", help=ENV_HELP)]
EnvArgs = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="An argument for the simulator.")
]
Ranges = Annotated[
    list[str] | None, Option("--range", metavar="FIELD=LOW:HIGH", help="The range of a reading.")
]
Seed = Annotated[
    int | None, make_option("seed", "Seeds the simulator and the choices.", "N", min=0)
]
BrokerUrl = Annotated[
    str | None, make_option("broker", "mqtt://HOST:PORT or mqtts://HOST:PORT.", "URL")
]
Prefix = Annotated[
    str | None, make_option("prefix", "The topics' first part; rhostream by default.")
]
Username = Annotated[str | None, make_option("username", "The user at the broker.")]
PasswordFile = Annotated[
    Path | None, make_option("password-file", "Holds the password; or set RHOSTREAM_PASSWORD.")
]
CaFile = Annotated[
    Path | None, make_option("ca-file", "The CA that signed the broker's certificate.")
]
CertFile = Annotated[Path | None, make_option("cert-file", "A client certificate.")]
KeyFile = Annotated[Path | None, make_option("key-file", "The client certificate's key.")]
HttpAddress = Annotated[str, make_option("http", "The service's HTTP address.", "HOST:PORT")]
DataLocation = Annotated[
    str | None,
    make_option(
        "data", "A directory, or postgresql://...; by default, your data directory.", "DIR"
    ),
]


def build_access(
    username: str | None,
    password_file: Path | None,
    ca_file: Path | None,
    cert_file: Path | None,
    key_file: Path | None,
) -> AuthOptions:
    credentials = AuthOptions(username=username, password_file=password_file)
    return credentials | AuthOptions(ca_file=ca_file, cert_file=cert_file, key_file=key_file)


def parse_host_and_port(address: str, option_name: str) -> tuple[str, int]:
    host, _, port = address.removeprefix("http://").rstrip("/").rpartition(":")
    if not port.isdecimal() or int(port) > 65535:
        raise RhostreamError(
            f"{option_name} {address!r}: write HOST:PORT, such as {DEFAULT_HTTP_ADDRESS}"
        )
    return host.strip("[]") or "127.0.0.1", int(port)


def split_assignments(pairs: list[str] | None) -> dict[str, str]:
    for pair in pairs or []:
        if "=" not in pair:
            raise RhostreamError(f"{pair!r}: write KEY=VALUE")
    return dict(pair.split("=", 1) for pair in pairs or [])


def parse_assignments(pairs: list[str] | None) -> dict[str, Any]:
    """Parse KEY=VALUE `pairs`. A value that is not valid JSON stays a string."""
    values = {}
    for key, text in split_assignments(pairs).items():
        try:
            values[key] = json.loads(text.lower() if text in ("True", "False") else text)
        except ValueError:
            values[key] = text
    return values


def build_env_settings(
    name: str, env: str, arguments: list[str] | None, ranges: list[str] | None, **settings: Any
) -> AgentSettings:
    settings = {key: value for key, value in settings.items() if value is not None}
    uses_tiles = settings.get("algorithm") in TILE_CODING_LEARNERS
    state = {}
    for field, text in parse_assignments(ranges).items():
        try:
            low, high, *size_parts = str(text).split(":", 2)
            resolution = {
                "tiles" if uses_tiles else "bins": int(size_parts[0]) if size_parts else 8
            }
            state[field] = {"min": float(low), "max": float(high), **resolution}
        except ValueError:
            raise RhostreamError(
                f"--range {field}={text}: write LOW:HIGH or LOW:HIGH:COUNT"
            ) from None
    return parse_agent_settings(
        name, {"env": env, "env_args": parse_assignments(arguments), "state": state} | settings
    )
