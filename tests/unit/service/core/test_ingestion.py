import itertools
import json

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rhostream import limits
from rhostream.core import deduplication
from rhostream.protocol.batches import pack_batch, split_into_packets, to_wire_columns
from rhostream.storage.encoding import unpack_entry
from rhostream_agents.transitions import Transitions
from support.harness import AgentHarness, make_transitions

VALID_MESSAGE = {"state": 0, "action": 1, "reward": 2, "next_state": 3}
TRANSITIONS = make_transitions([0, 1], [1, 0], [1, 2], [1, 2])
BATCH_MESSAGE = msgpack.unpackb(AgentHarness().encode_batch(TRANSITIONS))


def encode_modified_batch(**overrides):
    return msgpack.packb(BATCH_MESSAGE | overrides)


def encode_with_reward(text):
    return b'{"state":0,"action":1,"next_state":3,"reward":%s}' % text


INVALID_CASES = [
    (encode_modified_batch(chained=True), "malformed", "in a chained batch, it has just one row"),
    (b"", "malformed", "not valid JSON"),
    (b'{"state": 0,', "malformed", "at character 12"),
    (b"\xff\xfe\x00", "malformed", "not valid JSON"),
    (b"[" * 100_000, "malformed", "nested too deeply"),
    (b"\x91" * 100_000, "malformed", "nested too deeply"),
    (b"\xdd\xff\xff\xff\xff", "malformed", "not valid msgpack"),
    (b"\x81\x90\x01", "malformed", "not valid msgpack"),
    (b"7", "malformed", "a transition is a map or"),
    ([VALID_MESSAGE] * 4, "malformed", "a message of its own"),
    ([0, 1, 2], "malformed", "a transition is a map or"),
    (encode_with_reward(b"NaN"), "bad_reward", "reward: nan is not a finite number"),
    (encode_with_reward(b"-Infinity"), "bad_reward", "reward: -inf"),
    (encode_with_reward(b"1e999"), "bad_reward", "reward: inf"),
    (encode_with_reward(b'"inf"'), "bad_reward", "reward: 'inf'"),
    (encode_with_reward(b'"1e999"'), "bad_reward", "reward: inf"),
    (encode_with_reward(b"nan"), "malformed", '"reward":nan'),
    (encode_with_reward(b"1e308"), "bad_reward", "outside -1e+15 to 1e+15"),
    (encode_with_reward(b"9" * 400), "bad_reward", "too large"),
    (encode_with_reward(b"true"), "bad_reward", "reward: true"),
    (encode_with_reward(b"null"), "bad_reward", "reward: null"),
    (msgpack.packb([0, 1, float("nan"), 3]), "bad_reward", "reward: nan"),
    (VALID_MESSAGE | {"state": 4}, "bad_state", "state: 4 is not a whole number from 0 to 3"),
    (VALID_MESSAGE | {"state": True}, "bad_state", "state: true"),
    (VALID_MESSAGE | {"next_state": -1}, "bad_state", "next_state: -1"),
    (VALID_MESSAGE | {"next_state": None}, "bad_state", "next_state: null"),
    (VALID_MESSAGE | {"action": 0.5}, "bad_action", "action: 0.5"),
    (VALID_MESSAGE | {"next_allowed": []}, "bad_action", "next_allowed: allows no action"),
    (VALID_MESSAGE | {"duration": 0}, "bad_value", "duration: 0 is outside"),
    (VALID_MESSAGE | {"terminated": "no"}, "bad_value", "terminated: 'no'"),
    (VALID_MESSAGE | {"done": True}, "unknown_key", "'done' is not a known key (use 'terminated'"),
    (VALID_MESSAGE | {"seq": 1}, "missing_key", "run: is missing"),
    (VALID_MESSAGE | {"run": "r", "seq": -1}, "bad_value", "seq: -1"),
    (VALID_MESSAGE | {"run": "\ud800", "seq": 0}, "bad_value", "run:"),
    ({"state": 0, "action": 1, "reward": 2}, "missing_key", "next_state: is missing"),
    (VALID_MESSAGE | {"meta": "x" * limits.MAX_MESSAGE_BYTES}, "too_large", "the limit is 262,144"),
    (encode_modified_batch(action=b"\0\0"), "malformed", "action: has 1 rows, reward has 2"),
    (encode_modified_batch(state=b"\0\0\0"), "malformed", "state: must be binary, 4 bytes"),
    (
        encode_modified_batch(state=np.array([0, 4], "<u4").tobytes()),
        "bad_state",
        "state: 4 in row 1",
    ),
    (
        encode_modified_batch(reward=np.array([0, np.nan]).tobytes()),
        "bad_reward",
        "reward: nan in row 1",
    ),
    (
        encode_modified_batch(reward=bytes(8 * 70_000)),
        "too_large",
        "the limit is 65,536",
    ),
    (encode_modified_batch(batch=2), "malformed", "version 2 is not known"),
    (
        encode_modified_batch(probability=np.array([0.5, 2]).tobytes()),
        "bad_value",
        "probability: 2.0 in row 1",
    ),
    (
        encode_modified_batch(raw=True, state=bytes(16), next_state=b"\x3f" * 16),
        "bad_state",
        "next_state.state: 0.0",
    ),
    (encode_modified_batch(spaces=1), "spaces_changed", "other states or actions"),
]


@pytest.mark.parametrize(
    ("message", "reason", "expected_text"), INVALID_CASES, ids=[case[2] for case in INVALID_CASES]
)
def test_invalid_message_is_refused_and_counted_without_changing_state(
    message, reason, expected_text
):
    harness = AgentHarness()
    harness.send_messages(VALID_MESSAGE)
    initial_state = harness.serialize_state()
    (reply,) = harness.send_messages(message)
    assert reply["reason"] == reason
    assert expected_text in reply["message"]
    assert harness.processor.refusals.counts == {reason: 1}
    assert harness.serialize_state() == initial_state


def test_reward_range_refuses_outliers():
    harness = AgentHarness(reward_range=[0, 8])
    assert (
        harness.send_messages([0, 0, 8, 0], [0, 0, 9, 0])[0]["message"]
        == "reward: 9 is outside 0 to 8"
    )
    assert harness.agent.statistics.total_reward == 8


json_values = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 5) | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=6,
)
MESSAGE_KEYS = [
    *BATCH_MESSAGE,
    "next_action",
    "next_allowed",
    "duration",
    "terminated",
    "flags",
    "raw",
    "probability",
]
overrides = st.dictionaries(
    st.sampled_from(MESSAGE_KEYS), json_values | st.binary(max_size=16), max_size=3
)


@settings(max_examples=600)
@given(
    st.binary(max_size=40)
    | overrides.map(lambda override: msgpack.packb(VALID_MESSAGE | override))
    | overrides.map(lambda override: msgpack.packb(BATCH_MESSAGE | override))
    | st.lists(json_values, min_size=4, max_size=4).map(lambda row: json.dumps(row).encode())
)
def test_arbitrary_payload_gives_valid_transitions_or_a_refusal(payload):
    harness = AgentHarness()
    initial_state = harness.serialize_state()
    if harness.send_messages(payload):
        assert harness.serialize_state() == initial_state
    else:
        agent = harness.agent
        assert not np.isinf(harness.values).any()
        assert np.isfinite([agent.statistics.total_reward, agent.learner.estimate().rho or 0]).all()
        harness.simulate_crash()


def make_numbered_message(seq, run="r"):
    return VALID_MESSAGE | {"run": run, "seq": seq}


def test_duplicates_are_dropped_gaps_counted_and_late_transitions_learned_once():
    harness = AgentHarness()
    harness.send_messages(*map(make_numbered_message, [0, 1, 1, 5, 0]))
    assert harness.processor.build_ack("s", "r") == {"run": "r", "next": 6, "missing": ((2, 5),)}
    harness.simulate_crash()
    harness.send_messages(
        *map(make_numbered_message, [3, 3, 5]),
        make_numbered_message(0, "second"),
        make_numbered_message(1),
    )
    assert (harness.agent.statistics.transition_count, harness.state.missing_count) == (5, 3)
    assert harness.processor.duplicate_count == 3


def test_batch_is_ignored_until_its_predecessor_arrives():
    harness = AgentHarness()
    first = harness.encode_batch(TRANSITIONS)
    second = harness.encode_batch(TRANSITIONS, seq=2, after=2)
    harness.send_messages(second)
    assert harness.processor.build_ack("s", "r")["next"] == 0
    harness.send_messages(first, second, first)
    assert (harness.agent.statistics.transition_count, harness.state.missing_count) == (4, 0)


def test_late_batch_fills_its_gap():
    harness = AgentHarness()
    rows = TRANSITIONS[np.array([0, 1, 0, 1, 0])]
    harness.send_messages(
        *(harness.encode_batch(rows[seq : seq + 2], seq=seq) for seq in (3, 2, 0))
    )
    assert (harness.agent.statistics.transition_count, harness.processor.duplicate_count) == (5, 1)
    assert harness.processor.build_ack("s", "r") == {"run": "r", "next": 5}


def test_max_sources_evicts_only_idle_sources():
    harness = AgentHarness(max_sources=2)
    harness.send_messages(VALID_MESSAGE, source="a")
    harness.now = 90_000
    harness.send_messages(VALID_MESSAGE, source="b")
    assert harness.send_messages(VALID_MESSAGE, source="c") == []
    assert harness.send_messages(VALID_MESSAGE, source="d")[0]["reason"] == "too_many_sources"
    harness.simulate_crash()
    assert list(harness.state.sources) == ["b", "c"]


@pytest.mark.parametrize("as_batch", [False, True])
def test_timestamp_as_seq_is_refused(as_batch):
    harness = AgentHarness()
    seq = 1_800_000_000_000
    (reply,) = harness.send_messages(
        harness.encode_batch(TRANSITIONS, seq=seq) if as_batch else make_numbered_message(seq)
    )
    assert (reply["reason"], reply["seq"]) == ("bad_value", seq)
    assert "not by a clock" in reply["message"]
    assert (harness.agent.statistics.transition_count, harness.state.missing_count) == (0, 0)


def test_meta_may_have_keys_that_are_not_strings():
    harness = AgentHarness()
    assert (
        harness.send_messages(msgpack.packb(VALID_MESSAGE | {"meta": {1: "a", 2.5: {None: 0}}}))
        == []
    )
    assert harness.agent.statistics.transition_count == 1
    assert (
        harness.send_messages(msgpack.packb(VALID_MESSAGE | {1: 2}))[0]["message"]
        == "1 is not a known key"
    )


def test_interleaved_runs_of_one_source_are_separate_streams():
    """SARSA needs the next step of the same stream, so interleaving would prevent updates."""
    harness = AgentHarness(algorithm="sarsa")
    for seq, run in itertools.product(range(50), map(str, range(40))):
        harness.send_messages(*[make_numbered_message(seq, run) | {"next_state": 0}] * 2)
        if seq % 10 == 0 and run == "7":
            harness.write_snapshot()
    harness.simulate_crash()
    assert (harness.agent.statistics.transition_count, harness.state.missing_count) == (2000, 0)
    assert (
        harness.agent.learner.progress.update_count == 40 * 48
    )  # each lacks its first and its last


def test_eviction_keeps_active_runs_and_the_last_eight_of_each_source(monkeypatch):
    monkeypatch.setattr(deduplication, "SPARE_RUNS", 20)
    harness = AgentHarness()
    harness.send_messages(*(make_numbered_message(0, str(run)) for run in range(8)), source="quiet")
    for boot in range(200):
        harness.send_messages(make_numbered_message(0, str(boot)), source="restarting")
        harness.send_messages(
            *(make_numbered_message(boot, str(worker)) for worker in range(12)), source="shared"
        )
    harness.simulate_crash()
    windows = harness.state.deduplicator.get_state().windows
    assert (len(windows["quiet"]), len(windows["shared"]), harness.state.missing_count) == (
        8,
        12,
        0,
    )
    assert len(windows["restarting"]) == 24


@pytest.mark.parametrize("discontinuity_index", [None, 4000])
def test_chained_next_states_are_sent_and_stored_once(discontinuity_index):
    path = np.random.default_rng(0).normal(size=20_001)
    next_states = path[1:].copy()
    if discontinuity_index:
        next_states[discontinuity_index] = -0.0
    transitions = make_transitions(path[:-1], np.zeros(20_000), np.ones(20_000), next_states)
    harness = AgentHarness(states=None, state={"x": "reading"})
    seq = 0
    for part in split_into_packets(to_wire_columns(harness.spaces, transitions)):
        payload = pack_batch(harness.spaces, part, run="r", seq=seq)
        assert len(payload) < limits.MAX_PORTABLE_PACKET_BYTES
        assert harness.send_messages(payload) == []
        assert len(part["next_state"]) == (len(part["state"]) if discontinuity_index else 1)
        seq += len(part["state"])
    logged_transitions = Transitions.from_batches(
        [unpack_entry(row.data).transitions for row in harness.log]
    )
    assert logged_transitions.next_state.tobytes() == next_states.tobytes()
    assert sum(len(row.data) for row in harness.log) < (11 if discontinuity_index else 9) * 20_000
