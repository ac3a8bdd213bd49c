"""Upload of a log to a running agent, which stores each step exactly once."""

import asyncio
import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np

from rhostream import limits
from rhostream.core.step_index import Overlap
from rhostream.log_import.import_client import ImportClient
from rhostream.log_import.legacy_uploads import find_legacy_uploads
from rhostream.log_import.log_reader import ParsedLog
from rhostream.log_import.step_ids import identify_steps
from rhostream.mqtt.broker import BrokerConfig
from rhostream.protocol.batches import pack_batch, to_wire_columns
from rhostream.protocol.imports import (
    BOUND_SYSTEM_LOG,
    FLOAT_DTYPE,
    SOURCE_PREFIX,
    ImportQuery,
    ImportUpload,
    StepIds,
)
from rhostream.protocol.topics import Topics, resolve_prefix, validate_source_name
from rhostream.settings.agents import AgentSettings
from rhostream_agents.transitions import FIRST, Array

# The overhead is tripled to include the column names.
MAX_MESSAGE_BYTES = limits.MAX_PORTABLE_PACKET_BYTES - 3 * limits.PACKET_OVERHEAD_BYTES
MAX_CORRECTED_STEPS = 2
MAX_MISMATCH_FRACTION = 0.1
RUNS_PER_QUERY = 1000
NO_STEPS = StepIds(b"", {}, b"", None)


def upload_log(
    log: ParsedLog,
    settings: AgentSettings,
    broker: BrokerConfig,
    prefix: str | None,
    on_progress: Callable[[float], None],
    source: str | None = None,
) -> int:
    """Return how many transitions were new to the agent. `source` names the log's system."""
    uploader = _Uploader(log, settings, broker, Topics(resolve_prefix(prefix), settings.name))
    return asyncio.run(uploader.upload_steps(source and validate_source_name(source), on_progress))


class _Uploader:
    def __init__(
        self, log: ParsedLog, settings: AgentSettings, broker: BrokerConfig, topics: Topics
    ) -> None:
        self._log = log
        self._settings = settings
        self._steps = steps = identify_steps(log, settings)
        digest = hashlib.sha256(b"".join(steps.checksums.values()) or steps.times).hexdigest()[:24]
        names = [f"{digest}-timed", digest]
        # The alternative name identifies the same file, uploaded with --time toggled.
        self._name, self._alternative_name = names if log.time.any() else reversed(names)
        self._client = ImportClient(broker, topics, SOURCE_PREFIX + self._name)

    async def upload_steps(self, source: str | None, on_progress: Callable[[float], None]) -> int:
        async with self._client.open_connection():
            query = ImportQuery(0, NO_STEPS, [], self._alternative_name)
            if not source and (await self._client.send_request(query))["size"] >= len(self._steps):
                return 0
            is_pending = await self._exclude_legacy_steps()
            log_names = [source] if source else await self._find_matching_logs()
            return await self._send_steps(log_names, is_pending, on_progress)

    async def _exclude_legacy_steps(self) -> Array:
        is_pending = np.ones(len(self._steps), bool)
        uploads = list(find_legacy_uploads(self._log, self._settings))
        for start in range(0, len(uploads), RUNS_PER_QUERY):
            batch = uploads[start : start + RUNS_PER_QUERY]
            query = ImportQuery(0, NO_STEPS, [upload.run for upload in batch])
            stored_counts = (await self._client.send_request(query))["runs"]
            for upload in batch:
                is_pending[upload.rows[upload.sequence_numbers < stored_counts[upload.run]]] = False
        return is_pending

    async def _find_matching_logs(self) -> list[str]:
        """Return the names of this system's stored logs. New steps are added to the first."""
        if not self._steps.keys:
            return [BOUND_SYSTEM_LOG]
        totals: dict[str, Array] = defaultdict(lambda: np.zeros(len(Overlap._fields), int))
        for chunk in self._split_rows(len(self._steps), extra_row_bytes=0):
            reply = await self._client.send_request(
                ImportQuery(0, self._steps.select_rows(chunk), [])
            )
            for name, counts in reply["overlaps"].items():
                totals[name] += counts
        overlaps = {name: Overlap(*counts) for name, counts in totals.items()}
        names = [name for name, overlap in overlaps.items() if _is_same_system(overlap)]
        names.sort(key=lambda name: -overlaps[name].step_count)
        return [*(names or [self._name]), BOUND_SYSTEM_LOG]

    async def _send_steps(
        self, log_names: list[str], is_pending: Array, on_progress: Callable[[float], None]
    ) -> int:
        spaces = self._settings.spaces
        log = self._log
        transitions = log.transitions[is_pending]
        steps = self._steps.select_rows(is_pending)
        transitions.set_flag(np.append(True, ~is_pending[:-1])[is_pending], FIRST)
        inputs = {
            name: column[is_pending].astype(FLOAT_DTYPE) for name, column in log.inputs.items()
        }
        columns = to_wire_columns(spaces, transitions)
        row_bytes = sum(column[:1].nbytes for column in (*columns.values(), *inputs.values()))
        stored_count = 0
        for chunk in self._split_rows(len(transitions), row_bytes):
            chunk_columns = {name: column[chunk] for name, column in columns.items()}
            batch = pack_batch(spaces, chunk_columns, run=self._name, seq=0)
            encoded_inputs = {name: column[chunk].tobytes() for name, column in inputs.items()}
            request = ImportUpload(0, steps.select_rows(chunk), log_names, batch, encoded_inputs)
            reply = await self._client.send_request(request)
            stored_count += reply["stored"]
            if not reply["last_is_new"]:
                columns["flags"][chunk.stop : chunk.stop + 1] |= FIRST
            on_progress(chunk.start / len(transitions))
        return stored_count

    def _split_rows(self, row_count: int, extra_row_bytes: int) -> Iterator[slice]:
        id_bytes = 2 * FLOAT_DTYPE.itemsize + len(self._steps.checksums)
        rows_per_message = max(MAX_MESSAGE_BYTES // (id_bytes + extra_row_bytes), 1)
        return (
            slice(start, start + rows_per_message)
            for start in range(0, row_count, rows_per_message)
        )


def _is_same_system(overlap: Overlap) -> bool:
    """Return whether few common steps differ, absolutely or compared with unrelated logs."""
    is_corrected = (
        overlap.mismatch_count <= MAX_CORRECTED_STEPS
        and 2 * overlap.mismatch_count < overlap.step_count
    )
    return (
        is_corrected
        or overlap.mismatch_count <= MAX_MISMATCH_FRACTION * overlap.shifted_mismatch_count
    )
