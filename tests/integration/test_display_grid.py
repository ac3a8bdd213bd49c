"""The grid of a policy over all bins, which is computed on request and blocks nothing."""

import asyncio
import json
import time
from concurrent.futures import ThreadPoolExecutor

import msgpack
import numpy as np
import pytest

import rhostream
from rhostream.core.state import AgentState
from rhostream.server import display_grid
from rhostream.server.plan_scheduler import PlanRunner
from rhostream.settings.agents import parse_agent_settings
from rhostream_agents.learner import PlanType
from rhostream_agents.transitions import Transitions
from support.servers import TABULAR_SETTINGS, wait_until


def generate_columns(field_count, row_count, seed=0):
    """Return random transitions in which action 1 has reward x0, and action 0 has reward 0."""
    rng = np.random.default_rng(seed)
    states = rng.normal(size=(row_count + 1, field_count))
    actions = rng.integers(2, size=row_count)
    rewards = actions * states[:-1, 0] + rng.normal(scale=0.1, size=row_count)
    return {"state": states[:-1], "action": actions, "reward": rewards, "next_state": states[1:]}


def train_agent(field_count=12, seed=0):
    fields = {f"x{index}": "reading" for index in range(field_count)}
    state = AgentState(parse_agent_settings("wide", {"state": fields, "actions": 2}))
    state.agent.apply_transitions(
        Transitions.from_columns(**generate_columns(field_count, 1500, seed)), False
    )
    state.agent.planning.update_plan(PlanType.EVALUATION)
    return state


def assert_same_grid(actual, expected):
    np.testing.assert_allclose(actual.values, expected.values, rtol=1e-12, atol=1e-12)
    np.testing.assert_array_equal(actual.actions, expected.actions)
    np.testing.assert_array_equal(actual.unsure_rows, expected.unsure_rows)
    assert actual.notes == expected.notes


async def test_the_chunked_grid_equals_the_unchunked_grid():
    state = train_agent()
    agent = state.agent
    for _ in range(1000):  # the rewards of action 1 go missing, which gives the grid notes
        agent.missing_rewards.add_missing_reward(agent.problem, np.ones(12), 1, agent.statistics)
    lock = asyncio.Lock()
    yield_count = 0

    async def count_yield():
        nonlocal yield_count
        yield_count += 1

    grid = await display_grid.compute_grid_in_chunks(lambda: state, lambda: lock, count_yield)
    assert yield_count >= 4
    assert_same_grid(grid, display_grid.compute_grid(state))
    assert grid.notes == state.policy_view.get_demotion_notes() != {}


async def test_the_computation_restarts_if_the_state_is_replaced():
    old_state = train_agent()
    new_state = train_agent(field_count=11, seed=1)
    lock = asyncio.Lock()
    yield_count = 0

    async def count_yield():
        nonlocal yield_count
        yield_count += 1

    grid = await display_grid.compute_grid_in_chunks(
        lambda: old_state if yield_count < 3 else new_state, lambda: lock, count_yield
    )
    assert_same_grid(grid, display_grid.compute_grid(new_state))


async def test_a_plan_that_finishes_concurrently_is_adopted_after_the_last_chunk():
    state = train_agent()
    state.agent.apply_transitions(
        Transitions.from_columns(**generate_columns(12, 3000, seed=1)), False
    )
    expected = display_grid.compute_grid(state)
    adopt_plan = state.agent.planning.create_job(PlanType.EVALUATION)()
    state.agent.planning.create_job = lambda plan_type: (
        lambda: adopt_plan
    )  # finishes during the first yield
    runner = PlanRunner(state.agent, PlanType.EVALUATION)
    plan_task = runner.start_plan(only_if_due=False)
    grid = await display_grid.compute_grid_in_chunks(
        lambda: state, lambda: runner.adoption_lock, lambda: asyncio.sleep(0.02)
    )
    assert_same_grid(grid, expected)
    await plan_task
    assert not np.allclose(display_grid.compute_grid(state).values, expected.values)


@pytest.mark.parametrize("field", ["reading", {"min": 0, "max": 1}])
def test_periodic_sampling_evaluates_few_rows(monkeypatch, field):
    fields = {f"x{index}": field for index in range(16)}
    state = AgentState(parse_agent_settings("wide", {"state": fields, "actions": 2}))
    columns = generate_columns(16, 1500)
    if field != "reading":
        columns |= {key: (columns[key] > 0).astype(float) for key in ("state", "next_state")}
    state.agent.apply_transitions(Transitions.from_columns(**columns), False)
    state.agent.planning.update_plan(PlanType.EVALUATION)
    learner = state.agent.learner
    assert learner.has_linear_policy(PlanType.EVALUATION)
    get_values = learner.values
    row_counts = []

    def record_values(rows):
        values = get_values(rows)
        row_counts.append(len(values.values))
        return values

    monkeypatch.setattr(learner, "values", record_values)
    display_grid.sample_greedy_actions(state)
    assert 0 < sum(row_counts) <= display_grid.MAX_SAMPLE_ROWS < learner.problem.features.row_count


def test_19_readings_make_a_small_policy_and_their_details_delay_no_step(
    start_service, mosquitto, connect_device
):
    fields = "".join(f'state.x{index} = "reading"\n' for index in range(19))
    service = start_service(
        f"{TABULAR_SETTINGS}[agents.wide]\nactions = 2\n{fields}", mosquitto.url
    )
    with rhostream.connect_sync("wide", mosquitto.url) as agent:
        agent.observe_many(*generate_columns(19, 1500).values())
    subscriber = connect_device(mosquitto.port, "rhostream/wide/policy")

    def receive_trained_policy():
        payload = subscriber.receive_message().payload
        message = msgpack.unpackb(payload)
        return message.get("transitions") == 1500 and payload

    assert len(wait_until(receive_trained_policy)) < 20_000
    wait_until(lambda: service.get_metric("rho", agent="wide") is not None)

    client = connect_device(mosquitto.port, "rhostream/plain/action/pump")
    latencies = []
    with ThreadPoolExecutor(1) as pool:
        response = pool.submit(service.request_path, "/api/agents/wide")
        while not response.done():
            start_time = time.monotonic()
            client.publish_message(
                "rhostream/plain/step/pump", {"state": 0, "reward": 0}, wait=False
            )
            assert client.receive_json()["action"] in (0, 1)
            latencies.append(time.monotonic() - start_time)
    # If the grid blocked the event loop, one step would take nearly all of the time.
    assert max(latencies) < sum(latencies) / 3
    details = json.loads(response.result()[1])
    assert len(details["values"]) == 2**19
    assert details["policy"] == [0] * 2**18 + [1] * 2**18
