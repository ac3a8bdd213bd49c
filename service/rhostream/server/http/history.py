"""The download of an agent's history, as JSON with one record on each line."""

import asyncio
import math
import re
import tempfile
from collections.abc import Iterator
from typing import IO

import orjson
from aiohttp import web

from rhostream.core.history import History, LogOffset
from rhostream.errors import RhostreamError, format_value
from rhostream.reporting.records import get_field_names, iter_record_chunks
from rhostream.server.worker import Worker
from rhostream.storage import agent_files
from rhostream.storage.encoding import unpack_entry
from rhostream.storage.recovery import read_entries, read_history_rows, report_corruption
from rhostream.storage.store import Store

CHUNK_BYTES = 2**18
WRITE_TIMEOUT_SECONDS = 60


class InvalidQueryError(RhostreamError):
    """A query parameter has an invalid value."""


async def send_history(request: web.Request, worker: Worker, store: Store) -> web.StreamResponse:
    since = parse_timestamp(request, "since", -math.inf)
    until = parse_timestamp(request, "until", math.inf)
    # Stream from a temporary copy, so that a slow client does not block trimming of the log.
    with tempfile.TemporaryFile() as log_copy:
        with worker.pipeline.log.suspend_trimming():
            history = worker.state.history.create_snapshot()
            if "last" in request.query:
                await asyncio.to_thread(
                    _truncate_to_last, store, worker.name, history, _parse_row_count(request)
                )
            await asyncio.to_thread(_copy_entries, store, worker.name, history, log_copy)
        response = web.StreamResponse(headers={"Content-Type": "application/json"})
        await response.prepare(request)
        chunks = _encode_chunks(log_copy, history, since, until)
        while chunk := await asyncio.to_thread(next, chunks, b""):
            try:
                async with asyncio.timeout(WRITE_TIMEOUT_SECONDS):
                    await response.write(chunk)
            except TimeoutError, ConnectionError:
                if request.transport:
                    request.transport.abort()
                break
    return response


def parse_timestamp(request: web.Request, key: str, default: float) -> float:
    try:
        if not math.isnan(timestamp := float(request.query.get(key, default))):
            return timestamp
    except ValueError:
        pass
    raise InvalidQueryError(
        f"{key}: {format_value(request.query[key])} is not a number of seconds since 1970"
    )


def _parse_row_count(request: web.Request) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text := request.query["last"]):
        raise InvalidQueryError(f"last: {format_value(text)} is not a number of transitions")
    return int(text)


def _truncate_to_last(store: Store, agent_name: str, history: History, row_count: int) -> None:
    """Shorten `history` to its last `row_count` rows, finding their entry by exponential search."""
    history.first_row = max(history.first_row, history.row_count - row_count)
    distance = 1
    while (position := history.position - distance) > history.start.position:
        (entry,) = read_entries(store, agent_name, position, position + 1)
        if entry.first_row <= history.first_row:
            history.start = LogOffset(position, entry.first_row)
            return
        distance *= 2


def _copy_entries(store: Store, agent_name: str, history: History, log_copy: IO[bytes]) -> None:
    with report_corruption(store, agent_name):
        agent_files.write_frames(
            log_copy, (row.data for row in read_history_rows(store, agent_name, history))
        )
    agent_files.write_frames(log_copy, [b""])
    log_copy.seek(0)


def _encode_chunks(
    log_copy: IO[bytes], history: History, since: float, until: float
) -> Iterator[bytes]:
    chunk = bytearray(b'{"fields":%s,"records":[' % orjson.dumps(get_field_names(history)))
    # Round times to microseconds, as records do, so that a record's time selects that record.
    entries = map(unpack_entry, agent_files.read_section(log_copy))
    selected_entries = (entry for entry in entries if since <= round(entry.time, 6) < until)
    separator = b"\n"
    for entry_records in iter_record_chunks(selected_entries, history):
        for record in entry_records:
            chunk += separator + orjson.dumps(record)
            separator = b",\n"
        if len(chunk) >= CHUNK_BYTES:
            yield bytes(chunk)
            chunk.clear()
    yield bytes(chunk + b"\n]}\n")
