"""A client for a running service's HTTP API."""

import io
import json
from collections.abc import Iterator, Mapping
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from typing import Any
from urllib.parse import quote, urlencode

from rhostream.cli.options import parse_host_and_port
from rhostream.errors import RhostreamError

TIMEOUT_SECONDS = 30


def fetch_json(address: str, *path: str, query: Mapping[str, str] = {}) -> Any:
    return json.loads(b"".join(fetch_lines(address, *path, query=query)))


def fetch_lines(address: str, *path: str, query: Mapping[str, str]) -> Iterator[bytes]:
    target = "/api/" + "/".join(quote(part, safe="") for part in path) + "?" + urlencode(query)
    try:
        with closing(
            HTTPConnection(*parse_host_and_port(address, "--http"), TIMEOUT_SECONDS)
        ) as connection:
            connection.request("GET", target)
            response = connection.getresponse()
            if response.headers.get_content_type() != "application/json":
                raise ValueError("the response is not JSON")
            if response.status != 200:
                raise RhostreamError(json.load(response)["error"])
            yield from io.BufferedReader(response)  # splits lines much faster than `response`
    except (OSError, HTTPException, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise RhostreamError(
            f"no rhostream service answers at {address}: {cause}. Set its address with --http."
        ) from None
