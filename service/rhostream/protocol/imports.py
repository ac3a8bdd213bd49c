"""The messages with which `replay` uploads a log. Replies use the source's `ack` topic."""

from typing import Annotated, Any

import msgspec
import numpy as np

from rhostream.errors import Refusal, RefusalReason
from rhostream_agents.schemas import Schema
from rhostream_agents.transitions import Array

IMPORT_KEY = "import"
SOURCE_PREFIX = "replay-"
KEY_DTYPE = np.dtype("<u8")
FLOAT_DTYPE = np.dtype("<f8")
BOUND_SYSTEM_LOG = ""  # the log name of the system that an agent is bound to

_Name = Annotated[str, msgspec.Meta(max_length=128)]


class StepIds(Schema, array_like=True):
    """Columns that identify steps. A tabular log has `keys`; a sensor history only `times`."""

    keys: bytes  # a hash of each step's unit and time
    checksums: dict[str, bytes]  # by column, one byte per step, to distinguish systems
    times: bytes  # the midpoint of each step, for a bound agent
    step_seconds: float | None  # set together with `times`

    def __len__(self) -> int:
        return max(len(self.keys), len(self.times)) // KEY_DTYPE.itemsize

    def select_rows(self, rows: slice | Array) -> StepIds:
        checksums = {name: _select_bytes(data, "u1", rows) for name, data in self.checksums.items()}
        keys = _select_bytes(self.keys, KEY_DTYPE, rows)
        times = _select_bytes(self.times, FLOAT_DTYPE, rows)
        return StepIds(keys, checksums, times, self.step_seconds)


class ImportQuery(Schema, tag_field=IMPORT_KEY, tag="query"):
    """A request for the overlap of `steps` with each stored log, and the next seq of `runs`."""

    echo: int
    steps: StepIds
    runs: list[_Name]
    log: _Name = ""  # the log whose step count the reply reports


class ImportUpload(Schema, tag_field=IMPORT_KEY, tag="upload"):
    """A request to store the steps that none of `logs` has, as part of `logs[0]`."""

    echo: int
    steps: StepIds
    logs: Annotated[list[_Name], msgspec.Meta(min_length=1)]
    rows: bytes  # an encoded batch
    inputs: dict[str, bytes]  # by name, each step's value for the cost formula


def _select_bytes(data: bytes, dtype: Any, rows: slice | Array) -> bytes:
    return np.frombuffer(data, dtype)[rows].tobytes() if data else b""


def select_inputs(inputs: dict[str, bytes], rows: slice | Array) -> dict[str, bytes]:
    return {name: _select_bytes(data, FLOAT_DTYPE, rows) for name, data in inputs.items()}


def decode_inputs(inputs: dict[str, bytes]) -> dict[str, Any]:
    return {name: np.frombuffer(data, FLOAT_DTYPE) for name, data in inputs.items()}


def read_import(message: dict[str, Any]) -> ImportQuery | ImportUpload:
    try:
        request: ImportQuery | ImportUpload = msgspec.convert(message, ImportQuery | ImportUpload)
    except msgspec.ValidationError as error:
        raise Refusal(RefusalReason.MALFORMED, f"{IMPORT_KEY}: {error}") from None
    steps = request.steps
    row_count = len(request.steps)
    columns = [*filter(None, [steps.keys, steps.times])]
    columns += request.inputs.values() if isinstance(request, ImportUpload) else ()
    if any(len(column) != row_count * KEY_DTYPE.itemsize for column in columns) or any(
        len(column) != row_count for column in steps.checksums.values()
    ):
        raise Refusal(RefusalReason.MALFORMED, f"{IMPORT_KEY}: its columns differ in length")
    if not np.isfinite(np.frombuffer(steps.times, FLOAT_DTYPE)).all():
        raise Refusal(RefusalReason.BAD_VALUE, f"{IMPORT_KEY}: a time is not a finite number")
    return request
