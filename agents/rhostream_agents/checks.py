"""Conformance checks for learners. A plug-in's tests can call `check_learner`."""

import math
from collections.abc import Callable
from dataclasses import replace
from random import Random
from typing import Any

import msgspec

from rhostream_agents import schemas
from rhostream_agents.agent import Agent, AgentConfig, StoredAgent
from rhostream_agents.features.fields import Field, FieldKind
from rhostream_agents.learner import Learner, PlanningLearner, PlanType
from rhostream_agents.policy_view import PolicyView
from rhostream_agents.problem import Problem
from rhostream_agents.safety.loss_budget import LossLimit
from rhostream_agents.settings import parse_settings
from rhostream_agents.transitions import (
    BY_BASELINE,
    FIRST,
    NO_ACTION,
    TERMINATED,
    TRUNCATED,
    Transition,
    Transitions,
)

STATE_COUNT = 5
ACTION_COUNT = 3
STREAM_COUNT = 3
CHECK_STEPS = 2200  # passes the fixed step counts at which learners are reviewed
WARM_UP_STEPS = 1100  # passes the first review, and the first blocks of counts
FIRST_PLAN_STEP = 60
TABLE = Problem((Field("x", FieldKind.INTEGER, 0, STATE_COUNT - 1, STATE_COUNT),), ACTION_COUNT)
READINGS = Problem((Field("x", FieldKind.READING, 0, STATE_COUNT, 2),), ACTION_COUNT)
TILES = Problem((Field("x", FieldKind.READING, 0, STATE_COUNT, 3, is_tiled=True),), ACTION_COUNT)
_SERIALIZATION_RULE = "`state` must return a serializable `State`"


class ConformanceError(AssertionError):
    """A learner violates the `Learner` contract."""


def check_learner(learner_type: type[Learner], problem: Problem = TABLE, **settings: Any) -> None:
    """Raise ConformanceError for a violation on `problem`, which is TABLE, READINGS or TILES."""
    learner_settings = parse_settings(learner_type.Settings, settings)
    config = AgentConfig(learner_type, problem, learner_settings, None, LossLimit(0, 0, False), 0)
    transitions = generate_example_transitions(CHECK_STEPS)
    original_bytes = _serialize_value(transitions)
    reference = _train_agent(config, transitions, lambda: CHECK_STEPS)
    _require_condition(
        _serialize_value(transitions) == original_bytes, "`learn` must not modify `transitions`"
    )
    rng = Random(0)
    for with_restarts, rule in (
        (False, "the result of `learn` must not depend on the batch sizes"),
        (True, "all learned data must be in `state`, and be restored by `load`"),
    ):
        agent = _train_agent(
            config, transitions, lambda: rng.choice([1, 2, 30, 400]), with_restarts
        )
        _require_condition(
            _serialize_learner(agent.learner) == _serialize_learner(reference.learner), rule
        )
    _check_policy(reference, transitions)


def warm_up_kernels(config: AgentConfig) -> None:
    """Run every kernel of a built-in learner, so that none is compiled while devices wait."""
    problems = [TILES if config.problem.is_tiled else TABLE]
    if issubclass(config.learner_class, PlanningLearner) and config.problem.can_generalize:
        problems.append(READINGS)
    transitions = generate_example_transitions(WARM_UP_STEPS)
    prefix = transitions[:FIRST_PLAN_STEP]
    for problem in problems:
        agent = _train_agent(replace(config, problem=problem), prefix, lambda: 30)
        agent.learner.policy()
        agent.apply_transitions(transitions[FIRST_PLAN_STEP:], is_frozen=False)
        agent.apply_transitions(replace(prefix, flags=prefix.flags | BY_BASELINE), is_frozen=False)


def generate_example_transitions(row_count: int, seed: int = 0) -> Transitions:
    """Return interleaved streams with gaps, episodes, masks, durations and next actions."""
    rng = Random(seed)
    stream = 0
    rows = []
    states: dict[int, float] = {}
    for _ in range(row_count):
        stream = rng.randrange(STREAM_COUNT) if rng.random() < 0.3 else stream
        flags = rng.choices([0, TERMINATED, TRUNCATED, FIRST], [90, 5, 2, 3])[0]
        flags |= 0 if stream in states else FIRST
        state = states.get(stream, 0.0)
        action = rng.randrange(ACTION_COUNT)
        states[stream] = float(rng.randrange(STATE_COUNT))
        row = Transition((state,), action, rng.gauss(action, 1), (states[stream],), stream=stream)
        row.next_action = rng.randrange(ACTION_COUNT) if rng.random() < 0.1 else NO_ACTION
        row.next_allowed = (0, 2) if rng.random() < 0.2 else None
        row.flags = flags
        row.duration = rng.uniform(0.5, 3) if rng.random() < 0.2 else 1.0
        rows.append(row)
    return Transitions.from_rows(rows, ACTION_COUNT)


def _train_agent(
    config: AgentConfig,
    rows: Transitions,
    get_batch_size: Callable[[], int],
    with_restarts: bool = False,
) -> Agent:
    agent = Agent(config)
    start = 0
    while start < len(rows):
        batch = rows[start : start + get_batch_size()]
        agent.apply_transitions(batch, is_frozen=False)
        start += len(batch)
        agent = _restart_agent(agent) if with_restarts else agent
    for plan_type in PlanType:
        agent.planning.update_plan(plan_type)
    return agent


def _restart_agent(agent: Agent) -> Agent:
    new_agent = Agent(agent.config)
    try:
        data = schemas.decode_parts(iter(list(schemas.encode_parts(agent.get_state()))).__next__)
        new_agent.load_state(schemas.validate_schema(data, StoredAgent))
    except (TypeError, msgspec.MsgspecError) as error:
        raise ConformanceError(f"{_SERIALIZATION_RULE}: {error}") from error
    return new_agent


def _check_policy(agent: Agent, transitions: Transitions) -> None:
    learner, problem = agent.learner, agent.problem
    policy, values = learner.policy(), learner.values()
    shapes = [table.shape for table in values]
    _require_condition(
        shapes == [problem.shape] * 2, f"`values` must be {problem.shape}, not {shapes}"
    )
    for state in [(float(index),) for index in range(STATE_COUNT)]:
        actual = PolicyView(agent).get_distribution(state).get_probabilities(None).values()
        expected = policy.get_distribution(problem, state).get_probabilities(None).values()
        is_close = all(map(math.isclose, actual, expected, strict=True))
        _require_condition(is_close, "`distribution` must match `policy`")
        rows = problem.features.active(state)
        expected_values = [table[rows] for table in values]
        is_equal = _serialize_value(learner.values(rows)) == _serialize_value(expected_values)
        _require_condition(is_equal, "`values` must return the selected `rows`")
    original_bytes = _serialize_value([policy, values])
    agent.apply_transitions(transitions, is_frozen=False)
    is_unchanged = _serialize_value([policy, values]) == original_bytes
    _require_condition(
        is_unchanged, "`policy` and `values` must share no array that `learn` modifies"
    )


def _serialize_learner(learner: Learner) -> list[bytes]:
    getters = learner.state, learner.values, learner.policy, lambda: learner.estimate().rho
    return [_serialize_value(get_part()) for get_part in getters]


def _serialize_value(value: Any) -> bytes:
    """Serialize `value` independently of the order of its dicts."""

    def sort_keys(data: Any) -> Any:
        if isinstance(data, dict):
            return [[key, sort_keys(data[key])] for key in sorted(data, key=repr)]
        return [sort_keys(item) for item in data] if isinstance(data, list) else data

    try:
        data = schemas.decode_parts(schemas.encode_parts(value).__next__)
        return b"".join(schemas.encode_parts(sort_keys(data)))
    except TypeError as error:
        raise ConformanceError(f"{_SERIALIZATION_RULE}: {error}") from error


def _require_condition(condition: bool, rule: str) -> None:
    if not condition:
        raise ConformanceError(rule)
