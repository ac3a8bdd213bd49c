"""Sufficient statistics for each arm (baseline or learner) over a block of consecutive steps."""

import math
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from rhostream_agents.array_specs import ArraySpec
from rhostream_agents.features.fields import Field, FieldKind
from rhostream_agents.jit import jit
from rhostream_agents.schemas import Schema
from rhostream_agents.streams import count_streams, ensure_row_capacity
from rhostream_agents.transitions import (
    ACTOR,
    BY_LEARNER,
    EPISODE_END,
    TERMINATED,
    Array,
    Transitions,
)

BASELINE = 0
LEARNER = 1
# Time constants, in steps, of the filter cascade that delays a stream's exposure to the learner.
LAG_TIME_CONSTANTS = (10.0, 70.0, 150.0, 150.0, 150.0, 150.0, 200.0, 300.0, 1000.0)
MAX_FIELDS = 8
MAX_COVARIATES = 6
MAX_COVARIATE_Z_SCORE = 10.0
OFFSET_PRIOR_STEPS = 4  # the pseudo-count that shrinks a stream's offset toward 0
# A field whose net change exceeds this fraction of its total variation is a cumulative meter,
# which stores no value.
MAX_NET_CHANGE_FRACTION = 0.5

# The columns of an arm's sums.
STEPS = 0
TIME = 1
REWARD = 2
SQUARED_REWARD = 3
EPISODE_ENDS = 4
TERMINATIONS = 5
PAUSES = 6  # a pause is an isolated step that took far longer than the mean
PAUSE_TIME = 7
PAUSE_REWARD = 8
EXPOSURE = 9  # one column for each lag stage
STREAM_OFFSET = EXPOSURE + len(LAG_TIME_CONSTANTS)  # the stream's baseline reward minus the fleet's
FIELD_CHANGES = STREAM_OFFSET + 1  # one column for each field; the covariates' terms follow

# The columns of a stream's statistics.
BASELINE_STEPS = 0
BASELINE_REWARD = 1
HAS_LAST_STATE = 2
WAS_LONG_STEP = 3
STREAM_EXPOSURE = 4  # one column for each lag stage
LAST_STATE = STREAM_EXPOSURE + len(LAG_TIME_CONSTANTS)  # one column for each field

# The fleet's totals are BASELINE_STEPS, BASELINE_REWARD and SQUARED_OFFSET.
SQUARED_OFFSET = 2

# The rows of the field statistics, which have a column for each field.
VALUE_SUM = 0
SQUARED_VALUE = 1
NET_CHANGE = 2
TOTAL_VARIATION = 3
SQUARED_CHANGE = 4


class Covariate(Schema, array_like=True):
    """An exogenous field as a regressor: `(x - center) / scale`, or a sine if it has a period."""

    field_index: int
    center: float
    scale: float
    period: float


class BlockLimits(NamedTuple):
    """A block is full when it reaches `max_steps` or `max_learner_steps`."""

    max_steps: int
    max_learner_steps: int
    pause_threshold: float  # the duration above which a step is a pause


class BlockAccumulator(Schema):
    """The sums of the open block, and the running statistics that its regressors need."""

    sums: Annotated[Array, ArraySpec(np.float64, 2, None)]  # arms x columns
    # Streams x columns.
    stream_statistics: Annotated[Array, ArraySpec(np.float64, None, None)] = msgspec.field(
        name="sources"
    )
    fleet_totals: Annotated[Array, ArraySpec(np.float64, SQUARED_OFFSET + 1)] = msgspec.field(
        name="fleet"
    )
    field_statistics: Annotated[Array, ArraySpec(np.float64, SQUARED_CHANGE + 1, None)] = (
        msgspec.field(name="seen")
    )
    total_steps: int = msgspec.field(name="count")  # over all blocks
    # By arm, in the open block.
    min_rewards: Annotated[Array, ArraySpec(np.float64, 2)] = msgspec.field(name="lows")
    covariates: list[Covariate]

    @classmethod
    def create_empty(cls, field_count: int) -> BlockAccumulator:
        field_count = min(field_count, MAX_FIELDS)
        return cls(
            sums=np.zeros((2, FIELD_CHANGES + field_count)),
            stream_statistics=np.zeros((0, LAST_STATE + field_count)),
            fleet_totals=np.zeros(SQUARED_OFFSET + 1),
            field_statistics=np.zeros((SQUARED_CHANGE + 1, field_count)),
            total_steps=0,
            min_rewards=np.full(2, math.inf),
            covariates=[],
        )

    @property
    def field_count(self) -> int:
        return len(self.field_statistics[VALUE_SUM])

    def add_rows(self, rows: Transitions, start: int, limits: BlockLimits) -> int:
        """Add `rows` from index `start` until the block is full, and return the next index."""
        stream_count = count_streams(rows.stream)
        self.stream_statistics = ensure_row_capacity(self.stream_statistics, stream_count)
        covariates = np.array(
            [[c.field_index, c.center, c.scale, c.period] for c in self.covariates]
        )
        previous_step_count = self.step_count
        end = _accumulate_rows(
            rows.state,
            rows.next_state,
            rows.reward,
            rows.duration,
            rows.flags,
            rows.stream,
            start,
            limits.max_steps,
            limits.max_learner_steps,
            float(limits.pause_threshold),
            covariates.reshape(-1, 4),
            np.empty(len(covariates)),
            self.sums,
            self.stream_statistics,
            self.fleet_totals,
            self.field_statistics,
            self.min_rewards,
        )
        self.total_steps += self.step_count - previous_step_count
        return int(end)

    @property
    def step_count(self) -> int:
        """The number of steps in the open block, including pauses."""
        return self._count_steps(BASELINE) + self._count_steps(LEARNER)

    def _count_steps(self, arm: int) -> int:
        return int(self.sums.item(arm, STEPS) + self.sums.item(arm, PAUSES))

    def is_full(self, limits: BlockLimits) -> bool:
        return (
            self.step_count >= limits.max_steps
            or self._count_steps(LEARNER) >= limits.max_learner_steps
        )

    def pop_sums(self) -> Array:
        """Return the sums of the open block, and start a new block."""
        sums, self.sums = self.sums, np.zeros_like(self.sums)
        self.min_rewards = np.full(2, math.inf)
        max_net_change = MAX_NET_CHANGE_FRACTION * self.field_statistics[TOTAL_VARIATION]
        is_reversible = abs(self.field_statistics[NET_CHANGE]) < max_net_change
        sums[:, FIELD_CHANGES : FIELD_CHANGES + self.field_count] *= is_reversible
        return sums

    @property
    def regressor_scales(self) -> Array:
        """The root mean square of one step's stream offset, and of each field's change."""
        squares = np.append(
            self.fleet_totals[SQUARED_OFFSET], self.field_statistics[SQUARED_CHANGE]
        )
        return np.asarray(np.sqrt(squares / max(self.total_steps, 1)))

    def set_covariates(self, fields: Sequence[Field], field_indices: Sequence[int]) -> int:
        """Use `field_indices` as covariates, and return the term count. Call between blocks."""
        step_count = max(self.total_steps, 1)
        means, squares = self.field_statistics[[VALUE_SUM, SQUARED_VALUE]] / step_count
        covariates = []
        for index in (index for index in field_indices if index < self.field_count):
            if fields[index].kind == FieldKind.PERIODIC:
                period = fields[index].high
                covariates += [Covariate(index, phase, 1.0, period) for phase in (0.0, period / 4)]
            elif (variance := squares[index] - means[index] ** 2) > 1e-12 * squares[index]:
                covariates.append(Covariate(index, float(means[index]), math.sqrt(variance), 0.0))
        self.covariates = covariates[:MAX_COVARIATES]
        covariate_count = len(self.covariates)
        # Each value, its absolute value, and every product of two.
        term_count = 2 * covariate_count + covariate_count * (covariate_count + 1) // 2
        self.sums = np.zeros((2, FIELD_CHANGES + self.field_count + term_count))
        return term_count

    def reset_stream(self, stream: int) -> None:
        self.stream_statistics[stream : stream + 1] = 0


@jit
def _accumulate_rows(
    state: Array,
    next_state: Array,
    reward: Array,
    duration: Array,
    flags: Array,
    stream: Array,
    start: int,
    max_steps: int,
    max_learner_steps: int,
    pause_threshold: float,
    covariates: Array,
    covariate_values: Array,
    arm_sums: Array,
    stream_statistics: Array,
    fleet: Array,
    field_statistics: Array,
    min_rewards: Array,
) -> int:
    """Implement `add_rows`. `covariates` has a `Covariate` in each row."""
    field_count = field_statistics.shape[1]
    for t in range(start, len(reward)):
        learner_steps = arm_sums[LEARNER, STEPS] + arm_sums[LEARNER, PAUSES]
        step_count = learner_steps + arm_sums[BASELINE, STEPS] + arm_sums[BASELINE, PAUSES]
        if step_count >= max_steps or learner_steps >= max_learner_steps:
            return t
        if not flags[t] & ACTOR:
            continue
        arm = LEARNER if flags[t] & BY_LEARNER else BASELINE
        sums = arm_sums[arm]
        source = stream_statistics[stream[t]]
        is_long = duration[t] > pause_threshold
        is_pause = is_long and not source[WAS_LONG_STEP]
        source[WAS_LONG_STEP] = is_long
        if is_pause:
            sums[PAUSES] += 1
            sums[PAUSE_TIME] += duration[t]
            sums[PAUSE_REWARD] += reward[t]
            continue
        min_rewards[arm] = min(min_rewards[arm], reward[t])
        sums[STEPS] += 1
        sums[TIME] += duration[t]
        sums[REWARD] += reward[t]
        sums[SQUARED_REWARD] += reward[t] ** 2
        sums[EPISODE_ENDS] += flags[t] & EPISODE_END != 0
        sums[TERMINATIONS] += flags[t] & TERMINATED != 0
        if source[BASELINE_STEPS] and source[BASELINE_STEPS] < fleet[BASELINE_STEPS]:
            fleet_reward = source[BASELINE_STEPS] * fleet[BASELINE_REWARD] / fleet[BASELINE_STEPS]
            excess = source[BASELINE_REWARD] - fleet_reward
            offset = excess / (source[BASELINE_STEPS] + OFFSET_PRIOR_STEPS)
            sums[STREAM_OFFSET] += offset
            fleet[SQUARED_OFFSET] += offset**2
        for totals in (source, fleet):
            totals[BASELINE_STEPS] += arm == BASELINE
            totals[BASELINE_REWARD] += reward[t] * (arm == BASELINE)
        stage_input = float(arm)
        for stage in range(len(LAG_TIME_CONSTANTS)):
            level = source[STREAM_EXPOSURE + stage]
            sums[EXPOSURE + stage] += level
            increment = (stage_input - level) / LAG_TIME_CONSTANTS[stage]
            source[STREAM_EXPOSURE + stage] = level + increment
            stage_input = level
        for field in range(field_count):
            # Start from the stream's last state, so that changes telescope across episodes too.
            previous = source[LAST_STATE + field] if source[HAS_LAST_STATE] else state[t, field]
            change = next_state[t, field] - previous
            source[LAST_STATE + field] = next_state[t, field]
            sums[FIELD_CHANGES + field] += change
            field_statistics[VALUE_SUM, field] += state[t, field]
            field_statistics[SQUARED_VALUE, field] += state[t, field] ** 2
            field_statistics[NET_CHANGE, field] += change
            field_statistics[TOTAL_VARIATION, field] += abs(change)
            field_statistics[SQUARED_CHANGE, field] += change**2
        source[HAS_LAST_STATE] = 1
        column = FIELD_CHANGES + field_count
        for i in range(len(covariates)):
            x = (state[t, int(covariates[i, 0])] - covariates[i, 1]) / covariates[i, 2]
            period = covariates[i, 3]
            if period:
                covariate_values[i] = math.sin(math.tau * x / period)
            else:
                covariate_values[i] = min(max(x, -MAX_COVARIATE_Z_SCORE), MAX_COVARIATE_Z_SCORE)
            sums[column] += covariate_values[i]
            sums[column + 1] += abs(covariate_values[i])
            for j in range(i + 1):
                sums[column + 2 + j] += covariate_values[i] * covariate_values[j]
            column += i + 3
    return len(reward)
