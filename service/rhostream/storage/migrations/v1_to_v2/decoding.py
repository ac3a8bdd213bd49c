"""The byte encoding of format 1, and its two representations of transitions."""

from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import msgpack
import numpy as np

type Array = np.ndarray[Any, Any]
type PlainMap = dict[str, Any]

BATCH_EXTENSION = 2  # a msgpack extension code; the only other code is for arrays
NO_ACTION = -1
# The flags of a transition, which have the same values in format 2.
TERMINATED = 1
BY_BASELINE = 4
BY_LEARNER = 8
ACTOR_FLAGS = BY_BASELINE | BY_LEARNER


class Step(NamedTuple):
    """One transition. A state is a table row, or with tiles a point measured in tile widths."""

    state: Any
    action: int
    reward: float
    next_state: Any
    next_action: int = NO_ACTION
    next_allowed: tuple[int, ...] | None = None  # None allows every action
    flags: int = 0
    duration: float = 1.0


def is_snapshot(data: memoryview) -> bool:
    """Return whether `data` is a snapshot in format 1. Later formats start with their version."""
    return bytes(data[1:10]) == b"\xa8settings"


def decode_msgpack(data: bytes | memoryview) -> Any:
    """Return plain data, with sequences as tuples and each batch as a dict of columns."""
    return msgpack.unpackb(data, ext_hook=_decode_extension, use_list=False, strict_map_key=False)


def _decode_extension(code: int, data: bytes) -> Any:
    if code == BATCH_EXTENSION:
        return decode_msgpack(data)
    dtype, shape, content = decode_msgpack(data)
    return np.frombuffer(content, dtype).reshape(shape).copy()


def read_steps(stored: PlainMap | Sequence[Any] | None) -> list[Step]:
    """Return the steps of a batch of columns or of a sequence of tuples."""
    if not isinstance(stored, dict):
        return [Step(*step) for step in stored or ()]
    row_count = len(stored["reward"])
    columns = {name: [default] * row_count for name, default in Step._field_defaults.items()}
    columns |= {name: column.tolist() for name, column in stored.items()}
    if "next_allowed" in stored:
        columns["next_allowed"] = [
            None if all(mask) else tuple(compress(range(len(mask)), mask))
            for mask in columns["next_allowed"]
        ]
    return list(map(Step, *(columns[name] for name in Step._fields), strict=True))
