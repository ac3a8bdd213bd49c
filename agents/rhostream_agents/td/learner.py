"""The base class of the temporal-difference learners. A subclass adds the update rule."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, ClassVar

import msgspec
import numpy as np

from rhostream_agents.jit import EntryPointCache
from rhostream_agents.learner import DivergenceError, Estimate, IterativeLearner, RowLearner
from rhostream_agents.problem import Problem
from rhostream_agents.schedules import Decay, Power, build_schedule
from rhostream_agents.schemas import Schema, deep_copy, to_record_array
from rhostream_agents.settings import SettingError
from rhostream_agents.streams import count_streams
from rhostream_agents.td.loop import LoopState
from rhostream_agents.td.pending import PendingState, PendingSteps
from rhostream_agents.td.progress import Hyperparameters, Progress
from rhostream_agents.td.row_buffer import RowBuffer
from rhostream_agents.td.steps import allocate_steps, encode_steps
from rhostream_agents.td.weights import Weights, compute_coverage, create_weights, get_visit_counts
from rhostream_agents.transitions import Array, Transition, Transitions
from rhostream_agents.uncertainty import Support

TABLE_STEP_SIZE = Power(power=1, scale=10, offset=9, min=0.01)
TILES_STEP_SIZE = 0.2
ETA = 0.01
MIN_RHO_STEP_SIZE = 1e-3  # without it, rho would take 100,000 steps to track a change
STD_PER_MEAN_ABS_ERROR = math.sqrt(math.pi / 2)  # for a normal distribution


class TdState(Schema):
    weights: Weights
    progress: Progress
    pending: PendingState = msgspec.field(name="held")


def get_or_default[T](setting: T | None, default: T) -> T:
    return default if setting is None else setting


class TemporalDifference(IterativeLearner):
    State: ClassVar[type[Schema]] = TdState
    has_action_values: ClassVar[bool] = False  # Q(s, a) instead of V(s)
    needs_next_action: ClassVar[bool] = False
    loop: ClassVar[Any]  # from `compile_loop`

    def __init__(self, problem: Problem, settings: Any) -> None:
        super().__init__(problem, settings)
        self.settings = settings
        self.initial_value = settings.initial_value
        self.discount: float | None = getattr(settings, "discount", None)
        default_step_size = TILES_STEP_SIZE if problem.is_tiled else TABLE_STEP_SIZE
        rho_step_size, eta = (0.0, 0.0) if self.discount is not None else self._get_rho_rates()
        self._parameters = Hyperparameters(
            step_size=build_schedule(
                "step_size", get_or_default(settings.step_size, default_step_size)
            ),
            rho_step_size=build_schedule("rho_step_size", rho_step_size),
            eta=float(eta),
            discount=float(get_or_default(self.discount, math.nan)),
            is_textbook=settings.is_textbook,
            initializes_rho=self.initial_value is None,
        )
        # Tiles generalize, so only a table can mark a pair as unvisited.
        initial_value = get_or_default(self.initial_value, 0.0 if problem.is_tiled else math.nan)
        self._initial_weight = initial_value * (1 / problem.features.active_count)
        column_count = problem.actions if self.has_action_values else 1
        self.weights = create_weights(
            (problem.features.row_count, column_count), self._initial_weight
        )
        self._progress = to_record_array(Progress(0, 0.0, 0.0, 1.0, 0.0))
        self._step_size = np.empty(problem.features.active_count)
        self._entry_points = EntryPointCache()
        self._pending = self._build_pending(PendingState({}, allocate_steps(0, problem)))
        self._row_buffer: RowBuffer | None = None

    @property
    def progress(self) -> Progress:
        """A copy of the record that the kernel updates."""
        return Progress(*self._progress.item())

    def _get_rho_rates(self) -> tuple[float | Decay | Power, float]:
        """Return `rho_step_size` and `eta` for `Hyperparameters`."""
        rho_step_size, eta = self.settings.rho_step_size, self.settings.eta
        if rho_step_size is not None and eta is not None:
            raise SettingError("eta: cannot be combined with rho_step_size; keep one")
        if rho_step_size is not None:
            return rho_step_size, 0.0
        if eta is not None or self.settings.is_textbook:
            return 0.0, get_or_default(eta, ETA)
        return MIN_RHO_STEP_SIZE, ETA

    def _prepare_context(self, stream_count: int, step_count: int) -> Any:
        """Return the rule's last argument, with capacity for `step_count` more steps."""

    def _iter_segments(self, streams: Array) -> Iterator[slice]:
        """Yield the rows for each call of `loop`, after preparing the context for them."""
        yield slice(0, len(streams))

    def _select_stream(self, stream: int) -> None:
        """Prepare the context for steps of `stream`."""

    def _prepare_loop_state(self, stream_count: int) -> LoopState:
        pending = self._pending = self._pending.ensure_capacity(stream_count)
        return LoopState(self.weights, self._parameters, self._progress, self._step_size, pending)

    def learn(self, transitions: Transitions) -> None:
        steps = encode_steps(transitions, self.problem)
        stream_count = count_streams(transitions.stream)
        loop_state = self._prepare_loop_state(stream_count)
        context = self._prepare_context(stream_count, len(transitions))
        for rows in self._iter_segments(steps.stream):
            if not self.loop(loop_state, context, steps, rows.start, rows.stop):
                raise DivergenceError

    def create_row_learner(self, stream_count: int, row_count: int) -> RowLearner:
        if type(self).learn is not TemporalDifference.learn:  # a plug-in must see every row
            return super().create_row_learner(stream_count, row_count)
        buffer = self._row_buffer = self._row_buffer or RowBuffer(self.problem)
        loop_state = self._prepare_loop_state(stream_count)
        # Each stream may also have a pending step.
        context = self._prepare_context(stream_count, row_count + stream_count)
        bound_args = loop_state, context, buffer.steps
        run_loop = self._entry_points.bind_kernel(self.loop, bound_args, (0, 1))
        current_stream = None

        def learn_rows(rows: Sequence[Transition]) -> None:
            nonlocal current_stream
            buffer.write_rows(rows)
            start = 0
            for index, row in enumerate(rows):
                if row.stream != current_stream:
                    run_loop(start, index)
                    start = index
                    current_stream = row.stream
                    self._select_stream(row.stream)
            if not run_loop(start, len(rows)):
                raise DivergenceError

        return learn_rows

    def review_values(self, is_thorough: bool) -> None:
        pass

    def estimate(self) -> Estimate:
        progress = self.progress
        learns_rho = self.discount is None
        rho = iterate = None
        if learns_rho and progress.update_count:
            is_averaged = get_or_default(self.settings.averaging, not self.settings.is_textbook)
            rho = progress.average_rho if is_averaged else progress.rho
            iterate = progress.rho
        visits = self.weights.visits[: 0 if self.problem.is_tiled else None]
        coverage = partial(compute_coverage, visits)
        return Estimate(
            learns_rho, rho, iterate, td_error=progress.mean_abs_error, coverage=coverage
        )

    def support(self, states: Array) -> Support:
        visit_counts = get_visit_counts(self.weights, self.problem, states)
        # A step size that stays above 0 limits the effective sample size.
        final_step_size = self._parameters.step_size.end
        max_sample_size = 2 / final_step_size if final_step_size else math.inf
        noise = STD_PER_MEAN_ABS_ERROR * self.progress.mean_abs_error
        return Support.from_noise(visit_counts, noise, self.problem.is_tiled, max_sample_size)

    def state(self) -> Any:
        return TdState(self.weights, self.progress, self._pending.get_state())

    def load(self, state: Any) -> None:
        self.weights = state.weights
        np.copyto(self.weights.cells, self._initial_weight, where=self.weights.visits == 0)
        self._progress = to_record_array(state.progress)
        self._entry_points = EntryPointCache()
        self._pending = self._build_pending(state.pending)

    def _build_pending(self, state: PendingState) -> PendingSteps:
        return PendingSteps.from_state(
            state, self.problem, self.discount is None, self.needs_next_action
        )

    def create_checkpoint(self) -> Any:
        state = self.state()
        self._clear_streams(state)
        return deep_copy(state)

    def _clear_streams(self, state: Any) -> None:
        state.pending = PendingState({}, allocate_steps(0, self.problem))
