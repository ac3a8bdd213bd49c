"""Memory stays bounded, and estimates stay accurate, on streams that never repeat."""

import tracemalloc

import numpy as np
import psutil
import pytest

import rhostream
from rhostream.protocol import policies
from rhostream.sdk.distribution_cache import DistributionCache
from rhostream_agents.checks import warm_up_kernels
from rhostream_agents.model_based.models import masks
from rhostream_agents.td.rare_action_correction import BUFFER_CAPACITY
from support.harness import AgentHarness, make_transitions
from support.servers import run_cli as run_cli
from support.streams import generate_random_columns


def generate_masks(count, action_count):
    allowed = np.random.default_rng(0).random((count, action_count)) < 0.3
    allowed[:, 0] = True
    return allowed


def train_on_masks(agent, allowed):
    """Observe random allowed actions in one state, with the reward `action / action_count`."""
    count, action_count = allowed.shape
    scores = np.random.default_rng(0).random(allowed.shape) * np.roll(allowed, 1, 0)
    action = scores.argmax(axis=1)
    state = np.zeros(count, int)
    agent.observe_many(state, action, action / action_count, state, next_allowed=allowed)


def compute_optimal_gain(allowed):
    return (allowed * np.arange(allowed.shape[1])).max(axis=1).mean() / allowed.shape[1]


def test_unique_masks_of_a_thousand_actions_use_bounded_memory():
    agent = rhostream.make_agent(states=1, actions=1000)
    allowed = generate_masks(48_000, 1000)
    warm_up_kernels(agent._agent.config)  # compiling takes memory too
    initial_rss = psutil.Process().memory_info().rss
    for batch in np.split(allowed, 48):
        train_on_masks(agent, batch)
    rho = agent.rho
    assert psutil.Process().memory_info().rss - initial_rss < 200e6
    assert rho == pytest.approx(compute_optimal_gain(allowed), rel=0.01)


def test_rho_is_accurate_but_not_settled_beyond_the_mask_capacity():
    agent = rhostream.make_agent(states=1, actions=30)
    allowed = generate_masks(200_000, 30)
    train_on_masks(agent, allowed)
    assert agent.rho == pytest.approx(compute_optimal_gain(allowed), rel=0.005)  # 3 standard errors
    assert (agent.rho_settled, agent.rho_interval) == (False, None)


def test_a_state_with_a_constant_mask_is_counted_exactly(monkeypatch):
    state_masks = generate_masks(60, 12)
    state, _, reward, next_state = generate_random_columns(20_000, state_count=60)
    action = (np.random.default_rng(1).random((20_000, 12)) * state_masks[state]).argmax(axis=1)
    estimates = []
    for capacity in (masks.MAX_INDEXED_MASKS, 4):
        monkeypatch.setattr(masks, "MAX_INDEXED_MASKS", capacity)
        agent = rhostream.make_agent(states=60, actions=12)
        agent.observe_many(state, action, reward, next_state, next_allowed=state_masks[next_state])
        estimates.append([agent.rho, *agent.rho_interval])
    assert estimates[1] == pytest.approx(estimates[0])


def test_sampled_masks_depend_on_neither_batches_nor_crashes(monkeypatch):
    monkeypatch.setattr(masks, "MAX_INDEXED_MASKS", 16)
    columns = generate_random_columns(1500, state_count=4, action_count=9)
    steps = make_transitions(*columns, next_allowed=generate_masks(1500, 9))
    harness = AgentHarness(algorithm="model-based", actions=9)
    reference = rhostream.make_agent(states=4, actions=9)
    for start in range(0, 1500, 300):
        harness.write_snapshot()
        harness.send_messages(harness.encode_batch(steps[start : start + 300], seq=start))
        harness.simulate_crash()
    for *step, mask in zip(*columns, steps.next_allowed, strict=True):
        reference.observe(*step, next_allowed=mask)
    assert harness.agent.learner.state().counter.masks.overwritten_count > 1000
    np.testing.assert_array_equal(harness.values, reference.values)


def test_the_distribution_cache_is_bounded():
    agent = rhostream.make_agent("r-learning", states=1, actions=1000)
    feed = policies.PolicyFeed(agent.spaces, agent._state.policy_view.get_policy(), {})
    cache = DistributionCache(policies.apply_message(None, feed.build_message(None, 0).to_dict()))
    entry_counts = []
    for mask in generate_masks(1000, 1000):
        actions = [action for action, _ in cache.get_distribution(0, mask)[1]]
        assert actions == np.flatnonzero(mask).tolist()
        entry_counts.append(len(cache._entries))
    assert 200 < max(entry_counts) < 230  # about 110 masks, with two keys each


def test_the_early_visit_buffer_is_bounded_between_reviews():
    agent = rhostream.make_agent("r-learning", states=250_000, actions=2)
    for seed in range(2):
        agent.observe_many(*generate_random_columns(100_000, seed, state_count=250_000))
        assert len(agent._agent.learner.state().early_visits.reward) == BUFFER_CAPACITY


@pytest.mark.parametrize("division", ["tiles", "bins"])
def test_too_many_bins_or_tiles_are_rejected(division):
    state = {str(n): {"min": 0, "max": 1, division: 1_000_000} for n in range(64)}

    with pytest.raises(rhostream.SettingsError, match="64,000,000 bins and tiles; the limit"):
        rhostream.make_agent(state=state, actions=2)


SIXTY_FOUR_FIELDS = {f"f{n}": 2 if n > 60 else 1 for n in range(64)}


def test_sixty_four_fields_work_in_batches():
    agent = rhostream.make_agent("q-learning", state=SIXTY_FOUR_FIELDS, actions=1)
    states = np.zeros((2, 64))
    states[1, [61, 63]] = 1
    agent.observe_many(states, [0, 0], [1, 2], states[::-1])
    assert np.flatnonzero(~np.isnan(agent.values)).tolist() == [0, 0b101]


def test_sixty_four_fields_work_in_the_service_and_in_replay(start_service, tmp_path):
    fields = "".join(f"state.{name} = {size}\n" for name, size in SIXTY_FOUR_FIELDS.items())
    tiled = fields.replace("f0 = 1", "f0 = { min = 0, max = 1, tiles = 2 }")
    service = start_service(
        f"[agents.a]\nactions = 1\n{fields}[agents.tiled]\nactions = 1\n{tiled}"
    )
    assert len(service.get_report("tiled")["policy"]) == 16
    (log := tmp_path / "log.csv").write_text(
        ",".join([*SIXTY_FOUR_FIELDS, "a", "r\n"]) + ("0," * 65 + "2\n") * 3
    )
    replay = ["replay", log, "--config", service.config_path, "--agent", "a", "--action", "a"]
    assert run_cli(*replay, "--reward", "r").stdout.startswith("2 transitions")


def test_single_step_commits_retain_little_memory():
    harness = AgentHarness(states=None, state={"room": "reading"})
    rng = np.random.default_rng(0)

    def send_steps(count):
        for room in rng.random(count).tolist():
            harness.send_messages([room, 0, 1, room])
            harness.log.clear()

    send_steps(2100)
    tracemalloc.start()
    send_steps(3000)
    retained_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert retained_bytes < 3000 * 400
