"""Detection of steps that were uploaded into a store of format 1 or 2.

Such a store records only the stored length of each upload's run. The run's name is a hash of the
log's content, and a receipt in the uploader's data directory lists the run's steps.
"""

import hashlib
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rhostream.errors import RhostreamError
from rhostream.log_import.log_reader import ParsedLog
from rhostream.log_import.step_ids import compute_step_positions
from rhostream.settings.agents import AgentSettings
from rhostream.storage.locations import get_data_directory
from rhostream_agents.transitions import COMPUTED_REWARD, Array

RECEIPT_DTYPE = np.dtype([("position", "S24"), ("checksum", "<u4")])


class LegacyUpload(NamedTuple):
    run: str
    rows: Array  # indices into the log
    sequence_numbers: Array  # of the same steps in `run`


def find_legacy_uploads(log: ParsedLog, settings: AgentSettings) -> Iterator[LegacyUpload]:
    all_rows = np.arange(len(log.transitions))
    yield from (LegacyUpload(run, all_rows, all_rows) for run in _compute_run_names(log, settings))
    if paths := list((get_data_directory(None) / "replayed" / settings.name).glob("*.npz")):
        yield from _match_receipts(log, paths)


def _compute_run_names(log: ParsedLog, settings: AgentSettings) -> Iterator[str]:
    transitions = log.transitions
    spaces = settings.spaces
    flags = transitions.flags & ~np.uint16(COMPUTED_REWARD * spaces.rules.has_reward_inputs)
    durations = [transitions.duration] * bool((transitions.duration != 1).any())
    states = [] if spaces.is_discrete else [(transitions.state, transitions.next_state)]
    if spaces.is_discrete or spaces.has_ranges:  # format 1 hashed the states' indices
        states.append(spaces.problem.encode_transitions(transitions))
    for state, next_state in states:
        columns = [state, transitions.action, transitions.reward, next_state, flags, *durations]
        content = b"".join(column.astype("<f8").tobytes() for column in columns)
        yield hashlib.sha256(content).hexdigest()[:24]


def _match_receipts(log: ParsedLog, paths: list[Path]) -> Iterator[LegacyUpload]:
    """Yield an upload for each receipt that shares steps with `log` and agrees on all of them."""
    transitions = log.transitions
    positions = compute_step_positions(log).view(RECEIPT_DTYPE["position"])[:, 0]
    contents = np.column_stack([transitions.state, transitions.action, transitions.reward]).astype(
        "<f8"
    )
    checksums = np.fromiter(map(zlib.crc32, contents), np.uint32, len(transitions))
    order = positions.argsort()
    for path in paths:
        receipt = _read_receipt(path)
        nearest = order[positions[order].searchsorted(receipt["position"]).clip(max=len(order) - 1)]
        sequence_numbers = np.flatnonzero(positions[nearest] == receipt["position"])
        if (
            len(sequence_numbers)
            and (checksums[nearest] == receipt["checksum"])[sequence_numbers].all()
        ):
            yield LegacyUpload(path.stem, nearest[sequence_numbers], sequence_numbers)


def _read_receipt(path: Path) -> Array:
    try:
        with np.load(path) as arrays:
            return np.asarray(arrays["stamps"], RECEIPT_DTYPE)
    except Exception as error:  # np.load propagates any exception of its readers
        raise RhostreamError(
            f"cannot read {path}, which lists steps that were sent before: {error}. "
            "If you remove it, they may be learned twice."
        ) from None
