"""The counts since the system last changed.

Steps are buffered in a block. Blocks end at step counts that depend on the log alone; each is then
added to the counts and tested for drift.
"""

from functools import partial
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from rhostream_agents.array_specs import ArraySpec
from rhostream_agents.jit import jit
from rhostream_agents.model_based.config import DEFAULT_CONFIG, DriftConfig, ModelBasedConfig
from rhostream_agents.model_based.models.counts import GOLDEN_RATIO, MASK_BITS, NODE_BITS, Counts
from rhostream_agents.model_based.models.drift import compute_drift_score
from rhostream_agents.model_based.models.masks import MaskRegistry
from rhostream_agents.model_based.models.tabular import TabularModel
from rhostream_agents.problem import Problem
from rhostream_agents.schemas import Schema
from rhostream_agents.streams import count_streams, ensure_row_capacity
from rhostream_agents.transitions import FIRST, TERMINATED, Array, Transitions


class Block(NamedTuple):
    key: Annotated[Array, ArraySpec(np.int64, "steps")]
    reward: Annotated[Array, ArraySpec(np.float64, "steps")]
    duration: Annotated[Array, ArraySpec(np.float64, "steps")]
    starts_episode: Annotated[Array, ArraySpec(np.bool_, "steps")]

    def slice_rows(self, start: int, stop: int | None = None) -> Block:
        return Block(*[column[start:stop] for column in self])


class DriftWindow(Schema):
    counts: Counts
    step_count: int = msgspec.field(name="steps")
    mean_score: float = msgspec.field(
        name="usual_surprise"
    )  # the moving average of its drift scores


class TransitionCounts(Schema):
    restart_state: int = msgspec.field(
        name="restart"
    )  # the state after a termination, whose one action leads to the start states
    action_count: int = msgspec.field(name="actions")
    counts: Counts
    windows: list[DriftWindow]
    pending_blocks: list[Block] = msgspec.field(name="waiting")
    remaining_steps: int = msgspec.field(name="due")  # steps until the block ends
    step_count: int = msgspec.field(name="steps")
    change_count: int = msgspec.field(name="changes")
    regime_steps: int = msgspec.field(
        name="age"
    )  # these three are since the last change: the steps, and the range of their rewards
    min_reward: float = msgspec.field(name="lowest")
    max_reward: float = msgspec.field(name="highest")

    def add_steps(self, block: Block, detect_changes: bool, config: DriftConfig) -> None:
        while len(block.key) > self.remaining_steps:
            head, block = (
                block.slice_rows(0, self.remaining_steps),
                block.slice_rows(self.remaining_steps),
            )
            self.add_steps(head, detect_changes, config)
        self.pending_blocks.append(block)
        self.step_count += len(block.key)
        self.regime_steps += len(block.key)
        self.remaining_steps -= len(block.key)
        if self.remaining_steps == 0:
            self._close_block(detect_changes, config)

    def join_pending(self) -> Block | None:
        if len(self.pending_blocks) > 1:
            self.pending_blocks = [
                Block(*map(np.concatenate, zip(*self.pending_blocks, strict=True)))
            ]
        return self.pending_blocks[0] if self.pending_blocks else None

    def count_block(self, block: Block | None, end_step: int) -> Counts:
        """Return the counts of `block`, which ends at `end_step`. Any thread may call this."""
        if block is None:
            return Counts.create_empty()
        key, reward, duration, is_start = block
        # Multiples of the golden ratio divide any periodic stream evenly into two folds.
        step_indices = np.arange(end_step - len(key), end_step, dtype=np.uint64)
        in_fold = (step_indices * GOLDEN_RATIO >> np.uint64(63)).astype(float)
        if is_start.any():
            starts = (key[is_start] >> NODE_BITS) // self.action_count
            key = np.append(
                key, self.restart_state * self.action_count << NODE_BITS | starts << MASK_BITS
            )
            in_fold = np.append(in_fold, in_fold[is_start])
            reward, duration = (np.pad(x, (0, len(starts))) for x in (reward, duration))
        return Counts.from_steps(key, reward, duration, in_fold)

    def _close_block(self, detect_changes: bool, config: DriftConfig) -> None:
        block = self.join_pending()
        assert block is not None
        self.pending_blocks = []
        size = len(block.key)
        previous, recent = self.counts, self.count_block(block, self.step_count)
        self.counts += recent
        if detect_changes and self._detect_change(recent, size, config):
            # The change lies somewhere in the block; its last quarter is very likely after it.
            block = block.slice_rows(-size // 4)
            retained = previous.limit_samples(config.retained_samples)
            self.counts = retained + self.count_block(block, self.step_count)
            self.windows = [
                DriftWindow(Counts.create_empty(), 0, w.mean_score) for w in self.windows
            ]
            self.change_count += 1
            self.regime_steps = len(block.key)
        if self.regime_steps <= size:
            self.min_reward = self.max_reward = float(block.reward[0])
        self.min_reward = min(self.min_reward, float(block.reward.min()))
        self.max_reward = max(self.max_reward, float(block.reward.max()))
        # Closing a block takes time in proportion to the edges, so large models do it less often.
        edges = len(self.counts)
        due = min(self.regime_steps // config.block_divisor, config.max_block_steps)
        cost = edges // 2 if edges < config.large_model_edges else edges
        self.remaining_steps = max(due, config.min_block_steps, cost)

    def _detect_change(self, recent: Counts, step_count: int, config: DriftConfig) -> bool:
        has_changed = False
        block_score = compute_drift_score(self.counts, recent, config)
        for window, length in zip(self.windows, config.window_steps, strict=True):
            window.counts += recent
            window.step_count += step_count
            if window.step_count >= length:
                score = block_score
                if window.counts is not recent:
                    score = compute_drift_score(self.counts, window.counts, config)
                # A system with hidden modes drifts all the time, so only an excess counts.
                threshold = max(1.0, config.background_factor * window.mean_score)
                has_changed |= score > threshold
                innovation = min(score, 2 * threshold) - window.mean_score
                window.mean_score += innovation / config.background_windows
                window.counts = Counts.create_empty()
                window.step_count = 0
        return has_changed


class TransitionCounter(Schema):
    """Encodes transitions as edges, and counts them."""

    counts: TransitionCounts = msgspec.field(name="experience")
    reward_offset: float | None = msgspec.field(
        name="centre"
    )  # the first reward, which is subtracted from all for precision
    masks: MaskRegistry
    has_terminated: Annotated[Array, ArraySpec(np.bool_, None)] = msgspec.field(
        name="ended"
    )  # by stream: its last step terminated

    @classmethod
    def from_problem(cls, problem: Problem, config: DriftConfig) -> TransitionCounter:
        empty = Counts.create_empty()
        windows = [DriftWindow(empty, 0, 0.0) for _ in config.window_steps]
        due = config.min_block_steps
        counts = TransitionCounts(*problem.shape, empty, windows, [], due, 0, 0, 0, 0.0, 0.0)
        return cls(counts, None, MaskRegistry.create_empty(*problem.shape), np.zeros(0, bool))

    def encode_block(self, batch: Transitions, row: Array, next_row: Array) -> Block:
        """Return the edges of `batch`, whose states have those rows in the table."""
        if self.reward_offset is None:
            self.reward_offset = batch.reward.item(0) if batch.duration[0] == 1 else 0.0
        self.has_terminated = ensure_row_capacity(self.has_terminated, count_streams(batch.stream))
        key = np.empty(len(row), np.int64)
        is_start = np.empty(len(row), bool)
        steps = row, batch.action, next_row, batch.flags, batch.stream
        shape = self.counts.restart_state, self.counts.action_count
        _encode_edges(steps, shape, self.has_terminated, key, is_start)
        if batch.next_allowed.shape[1]:
            continues = batch.flags & TERMINATED == 0 if batch.has_flag(TERMINATED) else slice(None)
            masks = batch.next_allowed[continues]
            key[continues] |= self.masks.assign_nodes(next_row[continues, 0], masks)
        reward = batch.reward - self.reward_offset * batch.duration
        return Block(key, reward, batch.duration.copy(), is_start)

    def build_model(
        self, problem: Problem, horizon: float | None, config: ModelBasedConfig = DEFAULT_CONFIG
    ) -> TabularModel:
        """Return the model of the current counts. With a `horizon`, its objective is episodic."""
        counts = self.counts
        block = counts.join_pending()
        rewards = np.append(block.reward if block else [], [counts.min_reward, counts.max_reward])
        return TabularModel(
            problem=problem,
            config=config.tabular_model,
            closed_counts=counts.counts,
            count_pending=partial(counts.count_block, block, counts.step_count),
            get_masks=self.masks.create_reader(),
            reward_offset=self.reward_offset or 0.0,
            reward_span=float(np.ptp(rewards)),
            horizon=horizon,
            step_count=counts.regime_steps,
            sampled_mask_fraction=self.masks.overwritten_count / max(counts.step_count, 1),
        )


@jit
def _encode_edges(
    steps: tuple[Array, ...], shape: tuple[int, int], has_ended: Array, key: Array, is_start: Array
) -> None:
    """Fill `is_start`, and `key` as if each next state allowed all actions."""
    row, action, next_row, flags, stream = steps
    restart_state, action_count = shape
    for t in range(len(key)):
        is_start[t] = has_ended[stream[t]] and not flags[t] & FIRST
        has_ended[stream[t]] = is_terminal = flags[t] & TERMINATED != 0
        arrival = restart_state if is_terminal else next_row[t, 0]
        key[t] = (row[t, 0] * action_count + action[t]) << NODE_BITS | arrival << MASK_BITS
