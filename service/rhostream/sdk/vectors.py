"""Steps of Gymnasium's vector environments, which report for many copies at once."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rhostream.core.pending_actions import COPY_PREFIX
from rhostream.errors import Refusal, RefusalReason
from rhostream_agents.transitions import FIRST, Transition

type Segment = list[Callable[[], Transition]]

# Limits on the buffered steps of one copy, before and after the first episode has ended.
MAX_SEGMENT_STEPS = 32
MAX_EPISODE_STEPS = 2000


class CopyStep(NamedTuple):
    copy_index: int
    transition: tuple[Any, Any, Any, Any]  # as `observe` takes it
    optional: dict[str, Any]

    @property
    def is_final(self) -> bool:
        return bool(self.optional["terminated"] or self.optional["truncated"])


def split_batch(batch: Any, key: str) -> list[Any]:
    """Return a value for each copy. Gymnasium batches each member of a dict or tuple."""
    try:
        if isinstance(batch, Mapping):
            parts = zip(*(split_batch(part, key) for part in batch.values()), strict=True)
            return [dict(zip(batch, row, strict=True)) for row in parts]
        if isinstance(batch, tuple) and all(
            isinstance(x, np.ndarray | Mapping | tuple) for x in batch
        ):
            return list(zip(*(split_batch(part, key) for part in batch), strict=True))
        return list(batch.tolist() if isinstance(batch, np.ndarray) else batch)
    except TypeError, ValueError:
        raise Refusal(RefusalReason.MALFORMED, f"{key}: must have an entry for each copy") from None


def validate_equal_lengths(**columns: list[Any]) -> None:
    if len({len(column) for column in columns.values()}) > 1:
        lengths = ", ".join(f"{key} has {len(column)}" for key, column in columns.items())
        raise Refusal(
            RefusalReason.MALFORMED, f"each must have an entry for every copy, but {lengths}"
        )


def _get_info_value(info: Mapping[str, Any], key: str, index: int) -> Any:
    is_present = key in info and (f"_{key}" not in info or info[f"_{key}"][index])
    return info[key][index] if is_present else None


class AutoresetTracker:
    """The copies whose next step is only a reset, as by default after an episode's end."""

    def __init__(self) -> None:
        self.resetting_copies: set[int] = set()

    def split_steps(
        self, batches: dict[str, Any], info: Mapping[str, Any], autoreset: bool
    ) -> list[CopyStep]:
        """Split `batches`, the arguments of `observe_vector` up to `truncated`, by copy."""
        columns = {key: split_batch(batch, key) for key, batch in batches.items()}
        validate_equal_lengths(**columns)
        steps = []
        for index, row in enumerate(zip(*columns.values(), strict=True)):
            if index in self.resetting_copies:
                continue
            state, action, reward, next_state, terminated, truncated = row
            # After a same-step reset, the episode's last observation and info are nested in `info`.
            final_state = _get_info_value(info, "final_obs", index)
            step_info = info if final_state is None else info.get("final_info", {})
            optional = {"terminated": terminated, "truncated": truncated}
            if (mask := _get_info_value(step_info, "action_mask", index)) is not None:
                optional["next_allowed"] = np.asarray(mask).astype(np.int8)
            if (duration := _get_info_value(step_info, "duration", index)) is not None:
                optional["duration"] = duration
            transition = state, action, reward, next_state if final_state is None else final_state
            steps.append(CopyStep(index, transition, optional))
        resets_next_step = autoreset and "final_obs" not in info
        self.resetting_copies = {
            step.copy_index for step in steps if step.is_final and resets_next_step
        }
        return steps


class SegmentBuffer:
    """Consecutive steps of each copy, since a connection is one stream and cannot interleave."""

    def __init__(self) -> None:
        self.learner_count = 0  # the number of buffered steps with the flag BY_LEARNER
        self._segments: dict[int, Segment] = defaultdict(list)
        self._partly_sent_copies: set[int] = set()
        self._is_at_episode_start = True
        self._has_episodes = False

    def __len__(self) -> int:
        return sum(map(len, self._segments.values()))

    def add_step(self, step: CopyStep, factory: Callable[[], Transition]) -> Segment:
        """Buffer `factory`, and return its copy's segment if that is complete."""
        self._segments[step.copy_index].append(factory)
        self._has_episodes |= step.is_final
        max_steps = MAX_EPISODE_STEPS if self._has_episodes else MAX_SEGMENT_STEPS
        is_full = len(self._segments[step.copy_index]) >= max_steps
        return (
            self._take_segment(step.copy_index, step.is_final) if step.is_final or is_full else []
        )

    def take_all(self) -> Iterator[Callable[[], Transition]]:
        for index in list(self._segments):
            yield from self._take_segment(index, is_final=False)

    def _take_segment(self, index: int, is_final: bool) -> Segment:
        segment = self._segments.pop(index)
        if index in self._partly_sent_copies or not self._is_at_episode_start:
            segment[0] = partial(_build_discontinuous, segment[0])
        (self._partly_sent_copies.discard if is_final else self._partly_sent_copies.add)(index)
        self._is_at_episode_start = is_final
        return segment


def _build_discontinuous(factory: Callable[[], Transition]) -> Transition:
    transition = factory()
    transition.flags |= FIRST
    return transition


def get_copy_source(index: int) -> str:
    return f"{COPY_PREFIX}{index}"
