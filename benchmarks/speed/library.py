"""The latency of the Python API, for local agents and through the SDK."""

import time
from collections import deque
from functools import partial

import numpy as np
from benchmarks.common import Table
from benchmarks.load_testing import start_service
from benchmarks.speed.suites import WORKLOADS

import rhostream
from support.workloads import (
    BATCH_SIZE,
    RECORDING_LENGTH,
    format_toml,
    get_rows,
    iter_batches,
    make_reading_settings,
    make_tabular_settings,
    record_access_control,
    record_random_mdp,
    record_readings,
)

ROUND_COUNT = 5
CALL_COUNT = 40_000
INCREMENTAL_LEARNERS = ("r-learning", "differential-q", "q-learning", "sarsa", "td", "actor-critic")


def _time_loops(loops, call_count=CALL_COUNT):
    """Return a cell for each of `loops`: its median time per call, and its ratio to `loops[0]`."""
    durations = np.zeros((1 + ROUND_COUNT, len(loops)))
    for round_durations in durations:
        for index, run_loop in enumerate(loops):
            start_time = time.perf_counter()
            run_loop()
            round_durations[index] = time.perf_counter() - start_time
    durations = durations[1:]  # the first round is a warm-up
    microseconds = np.median(durations, axis=0) / call_count * 1e6
    ratios = np.median(durations / durations[:, :1], axis=0)
    return [f"{us:.2f} µs, {ratio:.2f}x" for us, ratio in zip(microseconds, ratios, strict=True)]


def _make_reference_loop(rows, shape=(44, 2)):
    """Return a function that runs epsilon-greedy Q-learning on `rows` in NumPy."""

    def run_loop(q, rng):
        for state, _, reward, next_state in rows:
            action = rng.integers(q.shape[1]) if rng.random() < 0.1 else np.argmax(q[state])
            q[state, action] += 0.1 * (reward + 0.99 * q[next_state].max() - q[state, action])

    return partial(run_loop, np.zeros(shape), np.random.default_rng(0))


def _run_agent_loop(agent, rows):
    for state, _, reward, next_state in rows:
        agent.observe(state, agent.act(state), reward, next_state)


def _run_and_flush(run_loop, agent, rows):
    run_loop(agent, rows)
    agent.flush()


def measure_loops():
    """Time `act` and `observe` at every step, on recorded states so that no simulator is timed."""
    names = (*INCREMENTAL_LEARNERS, "reinforce", "model-based")
    recordings = {(44, 2): record_access_control(), (20_000, 3): record_random_mdp(20_000, 3)}
    cell_columns = []
    for shape, columns in recordings.items():
        rows = get_rows(columns, CALL_COUNT)
        agents = [rhostream.make_agent(**make_tabular_settings(name, *shape)) for name in names]
        loops = [partial(_run_agent_loop, agent, rows) for agent in agents]
        cell_columns.append(_time_loops([_make_reference_loop(rows, shape), *loops]))
    labels = ["a plain NumPy loop", *(f"`{name}`" for name in names)]
    headings = ["learner", "44 states", "20,000 states"]
    return Table(headings, zip(labels, *cell_columns, strict=True))


def measure_acting():
    """Time consecutive calls of `act`, without `observe`."""
    q = np.zeros((44, 2))
    state_indices = record_access_control()["states"][:CALL_COUNT].tolist()

    def run_argmax_loop():
        for state in state_indices:
            np.argmax(q[state])

    def run_act_loop(act, states):
        for state in states:
            act(state)

    cases = {
        "a table": (make_tabular_settings("r-learning"), record_access_control()),
        "tiles over four readings": (make_reading_settings("sarsa"), record_readings()),
        "four raw readings": (make_reading_settings("model-based"), record_readings()),
    }
    rows = []
    for label, (settings, columns) in cases.items():
        states = columns["states"][:CALL_COUNT].tolist()
        local_agent = rhostream.make_agent(**settings)
        with (
            start_service(format_toml(a0=settings)) as (broker, _),
            rhostream.connect_sync("a0", broker.url) as remote_agent,
        ):
            for batch, _ in iter_batches(columns, BATCH_SIZE):
                local_agent.observe_many(*batch)
                remote_agent.observe_many(*batch)
            remote_agent.flush()
            remote_agent.wait_for_plan()
            agents = local_agent, remote_agent
            loops = [partial(run_act_loop, agent.act, states) for agent in agents]
            rows.append([label, *_time_loops([run_argmax_loop, *loops])])
    return Table(["state", "`np.argmax(q[s])`", "`act` in process", "`act` in the SDK"], rows)


def measure_observing():
    """Time `observe_many` in process, which is an upper bound on the service's throughput."""
    rows = []
    for workload in WORKLOADS:
        agent = rhostream.make_agent(**workload.settings)
        batches = list(iter_batches(workload.record_columns(), RECORDING_LENGTH))
        durations = []
        for _ in range(1 + ROUND_COUNT):
            start_time = time.perf_counter()
            for columns, optional_columns in batches:
                agent.observe_many(*columns, **optional_columns)
            durations.append(time.perf_counter() - start_time)
        rows.append([workload.label, f"{RECORDING_LENGTH / np.median(durations[1:]):,.0f}"])
    return Table(["agent", "transitions a second"], rows)


def measure_streaming():
    """Time the SDK's `act` and `observe` at every step, until all transitions are stored."""
    rows = get_rows(record_access_control(), CALL_COUNT)
    names = ("r-learning", "model-based")
    settings = format_toml(a0=make_tabular_settings(names[0]), a1=make_tabular_settings(names[1]))
    with (
        start_service(settings) as (broker, _),
        rhostream.connect_sync("a0", broker.url) as first_agent,
        rhostream.connect_sync("a1", broker.url) as second_agent,
    ):
        agents = first_agent, second_agent
        loops = [partial(_run_and_flush, _run_agent_loop, agent, rows) for agent in agents]
        cells = _time_loops([_make_reference_loop(rows), *loops])
    labels = ["a plain NumPy loop", *(f"`{name}`" for name in names)]
    return Table(["learner", "a step"], zip(labels, cells, strict=True))


def _run_baseline_loop(agent, rows, pending_count):
    """Keep `pending_count` steps in flight: each `observe` is followed by a new `act`."""
    pending_steps = deque((row, agent.act(row[0], baseline=0)) for row in rows[:pending_count])
    for row in [*rows[pending_count:], *[None] * pending_count]:
        (state, _, reward, next_state), action = pending_steps.popleft()
        agent.observe(state, action, reward + action / 10, next_state)
        if row:
            pending_steps.append((row, agent.act(row[0], baseline=0)))


def _run_decision_loop(agent, rows):
    for state, _, reward, _ in rows:
        agent.decide(state).reward(reward)


def _run_vector_loop(agent, rows, env_count):
    columns = zip(*rows, strict=True)
    states, _, rewards, next_states = (np.reshape(column, (env_count, -1)).T for column in columns)
    is_done = np.zeros(env_count, bool)
    for state, reward, next_state in zip(states, rewards, next_states, strict=True):
        agent.observe_vector(state, agent.act_many(state), reward, next_state, is_done, is_done)


def measure_other_calls():
    """Time the other APIs with the default learner; in the SDK, until all is stored."""
    rows = get_rows(record_access_control(), CALL_COUNT // 5)
    settings = make_tabular_settings("model-based")
    reference_loop = _make_reference_loop(rows)
    table_rows = []
    for label, run_loop in {
        "with a baseline": partial(_run_baseline_loop, pending_count=1),
        "with a baseline, and 500 steps under way": partial(_run_baseline_loop, pending_count=500),
        "`decide` and its reward": _run_decision_loop,
        "a vector of 8 copies": partial(_run_vector_loop, env_count=8),
        "a vector of 500 copies": partial(_run_vector_loop, env_count=500),
    }.items():
        local_loop = partial(run_loop, rhostream.make_agent(**settings), rows)
        with (
            start_service(format_toml(a0=settings)) as (broker, _),
            rhostream.connect_sync("a0", broker.url) as remote_agent,
        ):
            remote_loop = partial(_run_and_flush, run_loop, remote_agent, rows)
            cells = _time_loops([reference_loop, local_loop, remote_loop], len(rows))
            table_rows.append([label, *cells[1:]])
    return Table(["a step", "in process", "in the SDK"], table_rows)


PARTS = [measure_observing, measure_loops, measure_acting, measure_streaming, measure_other_calls]
